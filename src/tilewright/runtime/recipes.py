"""A launch in a traced graph: a text, the recipe, that says how to make its arguments from the graph's operands.

A recipe's first line is its name, under which the process that traced it finds the kernel itself. A portable recipe
has a second line, of JSON, that carries the kernel's IR for any other process. docs/frameworks.md has the format.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.jobs import forking
from tilewright.runtime import carried, fastpath
from tilewright.runtime.kernel import kernel
from tilewright.runtime.tracing import Tuned, substituted

FORMAT, VERSION = "tilewright-launch", 1

FORMS: dict[str, Callable[[Any], Any]] = {
    "itself": lambda operand: operand,
    "truth": bool,  # of an integer
    "item": lambda operand: operand.item(),  # the one element of an array in host memory
    "extent": lambda operand: operand.shape[-1],  # of an empty array
}
"""How an argument comes from its operand. Not every framework's graphs can hold every kind of number."""


class Operand:
    """In a recipe, the place of an argument that the graph supplies."""

    __slots__ = ("form", "number")

    def __init__(self, number: int, form: str = "itself") -> None:
        self.number, self.form = number, form

    def __repr__(self) -> str:
        return f"{self.form} {self.number}"


@dataclass(frozen=True)
class Recipe:
    """A launch with `Operand`s in its grid and its arguments. A tuned kernel has its own grid."""

    function: kernel | Tuned
    grid: Any
    args: Any
    dependent: bool
    is_current: Callable[[], bool] = lambda: True
    """Whether the kernel still means what it did when it was traced."""

    def filled(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """The grid and the arguments."""
        return substituted((self.grid, self.args), Operand, lambda each: FORMS[each.form](operands[each.number]))

    def launch(self, stream: Any, operands: Sequence[Any]) -> None:
        function, (grid, args) = self.function, self.filled(operands)
        if not isinstance(function, kernel):
            function.launch(stream, args, programmatic_dependent_launch=self.dependent)
        elif not fastpath.launch(stream, grid, function, args, self.dependent):
            fastpath.launch_and_teach(stream, grid, function, args, self.dependent)


_MOST_PORTABLE = 1024
_local: dict[str, Recipe] = {}
_portable: dict[str, Recipe] = {}
"""The latest of them. The others can be revived from their text."""
_filing = forking.Lock()


def file(name: str, recipe: Recipe, payload: str | None) -> str:
    """Keeps a recipe for this process, and gives its text. `payload` comes from `payload_of`."""
    heading = f"{FORMAT} {VERSION} {name}"
    if payload is None:
        _local[heading] = recipe
        return heading
    with _filing:
        if len(_portable) >= _MOST_PORTABLE:
            del _portable[next(iter(_portable))]
        _portable[heading] = recipe
    return f"{heading}\n{payload}"


def payload_of(code: dict[str, str], grid: Any, arguments: Sequence[Any], dependent: bool) -> str:
    """`arguments` has a number, an `Operand` or a list of those for each parameter of `code`."""
    launch = {"code": code, "grid": grid, "arguments": arguments, "dependent": dependent}
    return json.dumps(launch, default=lambda each: {"operand": each.number, "form": each.form})


def find(text: str) -> Recipe:
    """The recipe that a text stands for."""
    end = text.find("\n")
    heading = text if end < 0 else text[:end]
    recipe = _local.get(heading) or _portable.get(heading)
    return recipe if recipe and recipe.is_current() else _revived(text)


@functools.lru_cache(_MOST_PORTABLE)
def _revived(text: str) -> Recipe:
    heading, _, payload = text.partition("\n")
    if not heading.startswith(f"{FORMAT} {VERSION} "):
        raise TileUnsupportedFeatureError(
            f"this graph's launch starts with {heading[:40]!r}, but this Tilewright reads `{FORMAT} {VERSION}`"
        )
    if not payload:
        raise TileUnsupportedFeatureError(
            f"the launch {heading.split()[2]} was traced in another process, and does not carry its kernel. A graph "
            "carries it if it was exported, and if all the kernel's arrays are the framework's own"
        )

    def operand(fields: dict[str, Any]) -> Any:
        return Operand(fields["operand"], fields["form"]) if "operand" in fields else fields

    launch = json.loads(payload, object_hook=operand)
    return Recipe(carried.kernel_from(launch["code"]), launch["grid"], tuple(launch["arguments"]), launch["dependent"])
