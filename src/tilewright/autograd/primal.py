"""The copy of the forward program that is differentiated, and that the backward kernels recompute parts of."""

from dataclasses import dataclass, field

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import Custom
from tilewright.autograd.structure import Path, loops_on, paths_in
from tilewright.autograd.tapes import Tapes, iteration_of
from tilewright.core.dtypes import DType
from tilewright.ir.nodes import Block, Op, Value


@dataclass
class Primal:
    """Passes may rewrite it freely, as long as each value with an `origin` keeps the meaning that it has there."""

    body: Block
    origin: dict[Value, Value]
    """The forward program's own value, for each that has one."""
    tapes: Tapes
    bounded: set[Value] = field(default_factory=set)
    """The exponentials that are known to be at most 1."""

    @staticmethod
    def of(tapes: Tapes) -> "Primal":
        twins: dict[Value, Value] = {}
        body = tapes.body.clone(twins)
        return Primal(body, {twin: value for value, twin in twins.items()}, tapes)

    def executed(self) -> dict[Op, Path]:
        """The operations that the forward kernel runs, which those of a custom gradient are not."""
        return {
            op: path
            for op, path in paths_in(self.body).items()
            if not any(isinstance(each, Custom) for each, _ in path)
        }

    def recall(self, emitter: Emitter, value: Value, path: Path, dtype: DType | None = None) -> Value:
        """Loads what the forward kernel computed for a value that is defined at the end of the path."""
        iterations = [iteration_of(emitter, loop) for loop in loops_on(path)]
        recalled = self.tapes.load(emitter, self.origin[value], iterations, dtype)
        recalled.name = value.name
        return recalled
