"""Rounds the real sides of each matmul up to what whole instructions cover.

Extra rows and columns only compute more padding. Extra depth would reach the sums, so the operands get zeros there.
"""

from tilewright.core.target import WARPGROUP_THREADS
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.instructions import (
    THREE_WARPGROUPS_ROWS,
    WGMMA_ROWS,
    column_granule,
    depth_granule,
    is_oversized,
    mma_sync_shape,
    wgmma_obstacle,
)
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op
from tilewright.layout.shared import aligned
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.padding.moves import Mover


def fit_sides(function: Function, context: Context) -> None:
    if any(op.sides for op in Program(function).all(ops.Mma)):
        Fitter(function, context).sweep(function.body)


class Fitter(Mover):
    def __init__(self, function: Function, context: Context) -> None:
        super().__init__(function.body)
        self.context = context

    def visit(self, op: Op) -> None:
        if isinstance(op, ops.Mma) and op.sides:
            self._fit(op)
        self.block.ops.append(op)

    def _fit(self, op: ops.Mma) -> None:
        if is_oversized(op) or not mma_sync_shape(op, self.context.target):
            self.context.explain(op, "its padding is multiplied too: only the tensor cores' instructions leave it out")
            self.zero_extra_depth(op)
            op.sides = None
            return

        *batch, m, n, k = op.multiplied
        if k % (granule := depth_granule(op.a.dtype)) and k < op.a.shape[-1]:
            self.context.explain(op, f"its operands are padded with zeros: K is not a multiple of {granule}")
            self.zero_extra_depth(op)
        if not wgmma_obstacle(op) and not self.context.obstacle("wgmma"):
            m = self._rows_of_warpgroups(op, m)
        rounded = *batch, m, aligned(n, column_granule(op.a.dtype)), aligned(k, granule)
        op.sides = tuple(map(min, rounded, (*op.acc.shape, op.a.shape[-1])))

    def _rows_of_warpgroups(self, op: ops.Mma, rows: int) -> int:
        """Each has 64 at a time, and they work in pairs unless there are three."""
        if aligned(rows, WGMMA_ROWS) == THREE_WARPGROUPS_ROWS and self.context.allows("three_warpgroups", op):
            return THREE_WARPGROUPS_ROWS
        return aligned(rows, WARPGROUP_THREADS)
