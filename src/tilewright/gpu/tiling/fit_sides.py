"""Rounds the real sides of each matmul up to what whole instructions cover.

Extra depth would reach the sums, so the operands get zeros there. Extra rows and columns only compute more padding,
and are added once it is settled which operand is on which side.
"""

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


def fit_depths(function: Function, context: Context) -> None:
    if any(op.sides for op in Program(function).all(ops.Mma)):
        DepthFitter(function, context).sweep(function.body)


class DepthFitter(Mover):
    def __init__(self, function: Function, context: Context) -> None:
        super().__init__(function.body)
        self.context = context

    def visit(self, op: Op) -> None:
        if isinstance(op, ops.Mma) and op.sides and _is_for_tensor_cores(op, self.context):
            self._fit(op)
        self.block.ops.append(op)

    def _fit(self, op: ops.Mma) -> None:
        *result, real = op.multiplied
        granule = depth_granule(op.a.dtype)
        if (depth := min(aligned(real, granule), op.a.shape[-1])) > real:
            self.context.explain(op, f"its operands are padded with zeros: K is not a multiple of {granule}")
            self.zero_extra_depth(op)
            op.sides = (*result, depth)


def fit_results(function: Function, context: Context) -> None:
    for op in Program(function).all(ops.Mma):
        if op.sides and _is_for_tensor_cores(op, context):
            *batch, m, n, k = op.sides
            if not wgmma_obstacle(op) and not context.obstacle("wgmma"):
                m = _rows_of_warpgroups(op, m, context)
            rounded = *batch, m, aligned(n, column_granule(op.a.dtype))
            op.sides = (*map(min, rounded, op.acc.shape), k)


def _is_for_tensor_cores(op: ops.Mma, context: Context) -> bool:
    """Ordinary arithmetic takes one element at a time, so any sides fit it."""
    return not is_oversized(op) and mma_sync_shape(op, context.target) is not None


def _rows_of_warpgroups(op: ops.Mma, rows: int, context: Context) -> int:
    """Each has 64 at a time, and they work in pairs unless there are three."""
    if aligned(rows, WGMMA_ROWS) == THREE_WARPGROUPS_ROWS and context.allows("three_warpgroups", op):
        return THREE_WARPGROUPS_ROWS
    return aligned(rows, 2 * WGMMA_ROWS)
