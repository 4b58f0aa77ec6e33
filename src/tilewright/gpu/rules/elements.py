"""Arithmetic, and the scalars that describe the grid and the arguments."""

import copy

from tilewright.core.dtypes import int64, uint64
from tilewright.gpu.emitter import register_type, vector
from tilewright.gpu.lowering import Lowering, expressions, statements
from tilewright.gpu.rewrites.halving import Part
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.thread import ops as t
from tilewright.tile import ops


def on_registers(lw: Lowering, op: Op, operands: dict[Value, Value], count: int) -> Value:
    """An operation of `ir.arith`, on vectors of `count` registers in place of its operands."""
    twin = copy.copy(op)
    twin.substitute(operands)
    return lw.b.value(twin, register_type(op.result.dtype), vector(count))


@expressions(Constant, Elementwise, Cast, Select)
def elementwise(lw: Lowering, op: Op, layout: Layout) -> Value:
    return on_registers(lw, op, {operand: lw.get(operand, layout) for operand in op.operands()}, layout.count)


@expressions(ops.Iota)
def iota(lw: Lowering, op: ops.Iota, layout: Layout) -> Value:
    return lw.b.cast(lw.team.index(layout, linear.index_bits(op.result.shape)), op.result.dtype)


@statements(Bitcast)
def bitcast(lw: Lowering, op: Bitcast) -> None:
    """The narrow elements that make up a wide one must be neighbouring registers."""
    wide, narrow = sorted((op.source, op.result), key=lambda value: value.size)
    parts = linear.identity(linear.log2(narrow.size // wide.size))
    if wide is op.source:
        coarse = lw.layout(op.result) if wide.size == narrow.size else lw.current(wide)
    else:
        coarse = lw.current(narrow).through((0,) * len(parts) + linear.index_bits(wide.shape))
    fine = coarse.through(linear.index_bits(narrow.shape)[len(parts) :])
    fine = Layout(parts + fine.registers, fine.threads)
    source, result = (coarse, fine) if wide is op.source else (fine, coarse)
    lw.define(op.result, lw.b.bitcast(lw.get(op.source, source), register_type(op.result.dtype)), result)


@statements(ops.BlockId, ops.NumBlocks)
def grid(lw: Lowering, op: ops.BlockId | ops.NumBlocks) -> None:
    lw.define(op.result, (lw.block_id if isinstance(op, ops.BlockId) else lw.num_blocks)[op.axis])


@statements(Part)
def part(lw: Lowering, op: Part) -> None:
    assert lw.part is not None
    lw.define(op.result, lw.b.apply("and", lw.b.apply("shr", lw.part, op.bit), 1))


@statements(ops.GridBarrier)
def grid_barrier(lw: Lowering, op: ops.GridBarrier) -> None:
    lw.b.emit(t.GridSync())


@statements(ops.AwaitGrid, ops.LaunchDependents)
def grid_dependency(lw: Lowering, op: Op) -> None:
    lw.b.emit(t.GridDependency("wait" if isinstance(op, ops.AwaitGrid) else "launch_dependents"))


@statements(ops.Assume)
def assume(lw: Lowering, op: ops.Assume) -> None:
    lw.define(op.result, lw.get(op.source))


@statements(ops.View)
def view(lw: Lowering, op: ops.View) -> None:
    """Accesses read a View's operands themselves."""


@statements(ops.Advance)
def advance(lw: Lowering, op: ops.Advance) -> None:
    assert op.pointer.dtype.pointee
    distance = lw.b.apply("mul", lw.b.cast(lw.get(op.offset), uint64), op.pointer.dtype.pointee.bytes)
    lw.define(op.result, lw.b.add(lw.get(op.pointer), distance))


@statements(ops.ListItem)
def list_item(lw: Lowering, op: ops.ListItem) -> None:
    b = lw.b
    row = b.add(lw.get(op.table), b.apply("mul", b.cast(lw.get(op.index), uint64), 8 * len(op.results)))
    for i, result in enumerate(op.results):
        slot = b.value(t.Load(t.Space.GLOBAL, b.add(row, 8 * i)), int64)
        lw.define(result, b.cast(slot, register_type(result.dtype)))
