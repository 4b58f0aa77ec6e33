"""Renumbers blocks so that those which stream the same tiles run at the same time, and share them through L2.

Attention's bias for `head % heads`, or a matrix for `batch % count`, is the same for blocks that are far apart in the
grid, so each of them would fetch it from memory. With 3 heads and 2 batches, they run in this order instead:

    0 3 1 4 2 5

The language promises no order among blocks, so any renumbering is right.
"""

from tilewright.core.dtypes import int32
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import Schedule
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import Constant, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.tile import ops


def group_blocks(module: Module, context: Context) -> None:
    if not module.config.pipelined or module.config.schedule is not Schedule.PERSISTENT:
        return
    program = Program(module)
    for op in program.all(Elementwise):
        match op:
            case Elementwise("mod", (Value(op=ops.BlockId(axis)), period)) if axis > 0 and _is_given(module, period):
                if _is_worth_it(program, op, axis) and context.allows("grouped_blocks", op):
                    _renumber(program, axis, period)
                    context.explain(op, "blocks for which this is the same run side by side, and share tiles in L2")
                    return


def _is_given(module: Module, value: Value) -> bool:
    """Whether a number is known before the kernel's first operation."""
    return value in module.body.args or isinstance(value.op, Constant)


def _is_worth_it(program: Program, remainder: Elementwise, axis: int) -> bool:
    """Whether a loop streams tiles that depend on the block only through this, and no neighbours share any others."""
    ids = [op.result for op in program.all(ops.BlockId) if op.axis == axis]
    users = (user for each in ids for user in program.users.get(each, ()))
    if any(isinstance(user, Elementwise) and user.function in ("floordiv", "div", "shr") for user in users):
        return False
    shared = program.downstream([remainder.result]) - program.downstream(ids, stopping_at=[remainder.result])
    return any(op.at in shared and program.loop_around(op) and op.at.size > 1 for op in program.all(g.Load))


def _renumber(program: Program, axis: int, period: Value) -> None:
    ids = [op.result for op in program.all(ops.BlockId) if op.axis == axis]
    with before(program.body, program.body.ops[0]) as b:
        if isinstance(period.op, Constant):
            period = b.constant(period.op.value, int32)
        renumbered = _transposed(b, b.value(ops.BlockId(axis), int32), b.value(ops.NumBlocks(axis), int32), period)
    for op in program.ops:
        op.substitute(dict.fromkeys(ids, renumbered))


def _transposed(b: Builder, number: Value, count: Value, period: Value) -> Value:
    """Reads the numbers below `count` by columns, as rows of `period`. A last row that is not full stays as it is."""
    period = b.apply("min", b.apply("max", period, 1), count)
    rows = b.apply("div", count, period)
    column, row = b.apply("div", number, rows), b.apply("rem", number, rows)
    return b.select(b.apply("lt", column, period), b.apply("add", b.apply("mul", row, period), column), number)
