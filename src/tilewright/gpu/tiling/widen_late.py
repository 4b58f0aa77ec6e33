"""Moves each widening cast down to its first use, so that the tile waits in fewer registers."""

from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops
from tilewright.tile.function import Function


def widen_late(function: Function, context: Context) -> None:
    _sink_casts(function.body)


def _sink_casts(block: Block) -> None:
    waiting: dict[Value, Op] = {}
    original, block.ops = block.ops, []

    def place(op: Op) -> None:
        for operand in (operand for inner in op.walk() for operand in inner.operands()):
            if operand in waiting:
                place(waiting.pop(operand))
        block.ops.append(op)

    for op in original:
        for region in op.regions():
            _sink_casts(region)
        widens = isinstance(op, Cast) and op.result.size > 1 and op.result.dtype.bytes > op.source.dtype.bytes
        if widens or (isinstance(op, ops.Reshape | ops.Broadcast) and op.source in waiting):
            waiting[op.result] = op
        else:
            place(op)
