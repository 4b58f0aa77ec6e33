"""Unrolling short loops over small tiles, so that all their loads can be under way at once."""

from tilewright.gpu.survey import Survey
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Op
from tilewright.ir.passes import fold, merge_common, remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.tile import ops

MOST_TRIPS = 4
MOST_BYTES = 16 * 1024  # that the trips of one load fetch together
LONGEST_BODY = 100  # operations


def unroll(survey: Survey) -> list[Op]:
    """Unrolls the survey's function in place, and gives the loops that are gone."""
    if loops := [op for op in survey.ops if isinstance(op, For) and _is_short(op)]:
        body = survey.function.body
        Unroller(body, loops).run()
        for tidy in (fold, merge_common, remove_dead):
            tidy(body)
    return list(loops)


def _trips(loop: For) -> range:
    """None at all, unless the bounds are known."""
    start, stop, step = map(constant_of, (loop.start, loop.stop, loop.step))
    return range(0) if start is None or stop is None or not step else range(int(start), int(stop), int(step))


def _is_short(loop: For) -> bool:
    inside = list(loop.body.walk())
    if len(inside) > LONGEST_BODY or any(isinstance(op, For | Loop) for op in inside):
        return False
    sizes = [op.result.size * op.result.dtype.bytes for op in inside if isinstance(op, ops.Load | ops.Gather)]
    count = len(_trips(loop)[: MOST_TRIPS + 1])
    return 0 < count <= MOST_TRIPS and 0 < count * max(sizes, default=0) <= MOST_BYTES


class Unroller(Rewriter):
    def __init__(self, block: Block, loops: list[For]) -> None:
        super().__init__(block)
        self.loops = loops

    def rewrite_For(self, op: For) -> Replacement:
        if op not in self.loops:
            return None
        carried = op.initial
        for index in _trips(op):
            carried = self.inline(op.body.clone({}), (self.constant(index, op.index.dtype), *carried))
        return carried
