"""Unrolls short loops over small tiles, so that all their loads can be under way at once."""

from tilewright.gpu.analysis.program import Program, is_load
from tilewright.gpu.options import Context
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block
from tilewright.ir.passes import fold, merge_common, remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.tile import ops
from tilewright.tile.function import Function

MOST_ITERATIONS = 4
MOST_BYTES = 16 * 1024
"""That the iterations of one load fetch together: 32 registers in each of 128 threads."""
LONGEST_BODY = 100
"""Operations. Beyond that, the arithmetic hides the loads' latency anyway."""


def unroll(function: Function, context: Context) -> None:
    loops = [op for op in Program(function).all(For) if _is_short(op) and context.allows("unrolling", op)]
    for loop in loops:
        context.explain(loop, "unrolled, so that its loads start together")
    if loops:
        Unroller(function.body, loops).run()
        for tidy in (fold, merge_common, remove_dead):
            tidy(function.body)


def _is_short(loop: For) -> bool:
    """A loop with a matmul is left to the pipeline."""
    inside, indices = list(loop.body.walk()), loop.constant_range
    if indices is None or len(inside) > LONGEST_BODY or any(isinstance(op, For | Loop | ops.Mma) for op in inside):
        return False
    largest = max((op.result.size * op.result.dtype.bytes for op in inside if is_load(op)), default=0)
    count = len(indices[: MOST_ITERATIONS + 1])
    return count <= MOST_ITERATIONS and 0 < count * largest <= MOST_BYTES


class Unroller(Rewriter):
    def __init__(self, block: Block, loops: list[For]) -> None:
        super().__init__(block)
        self.loops = loops

    def rewrite_For(self, op: For) -> Replacement:
        if op not in self.loops:
            return None
        carried = op.initial
        for index in op.constant_range or ():
            carried = self.inline(op.body.clone({}), (self.constant(index, op.index.dtype), *carried))
        return carried
