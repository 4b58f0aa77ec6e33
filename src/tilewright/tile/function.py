"""A kernel in the tile IR."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.core.location import Location
from tilewright.core.signature import Hints, Parameter
from tilewright.ir.nodes import Block, Values


@dataclass(eq=False)
class Function:
    """What one block does. The body's arguments are the parameters' slots, in order; it yields nothing."""

    name: str
    parameters: tuple[Parameter, ...]
    body: Block
    hints: Hints = Hints()  # noqa: RUF009 (frozen)
    loc: Location | None = None

    def slots(self) -> Iterator[tuple[Parameter, Values]]:
        """Each parameter with its share of the body's arguments."""
        start = 0
        for parameter in self.parameters:
            stop = start + len(parameter.spec.slots)
            yield parameter, self.body.args[start:stop]
            start = stop

    def clone(self) -> "Function":
        return replace(self, body=self.body.clone({}))
