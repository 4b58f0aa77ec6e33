"""Arithmetic on elements, and the scalars that describe arrays."""

import copy

from tilewright.core.dtypes import int64, uint64
from tilewright.gpu.emit.builder import register_type, vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout import linear
from tilewright.thread import ops as t
from tilewright.tile import ops


def on_registers(e: Emitter, op: Op, operands: dict[Value, Value], count: int) -> Value:
    """An operation of `ir.arith`, on vectors of `count` registers in place of its operands."""
    twin = copy.copy(op)
    twin.substitute(operands)
    return e.value(twin, register_type(op.result.dtype), vector(count))


def body_on_registers(e: Emitter, body: Block, args: list[Value]) -> list[Value]:
    """A function of scalars, such as a reduction's, on vectors of one length."""
    known, count = dict(zip(body.args, args)), args[0].size

    def find(value: Value) -> Value:
        return known.get(value) or e.arrange(e[value], (), (0,) * linear.log2(count))

    for op in body.ops[:-1]:
        known[op.result] = on_registers(e, op, {operand: find(operand) for operand in op.operands()}, count)
    return [find(value) for value in body.yielded]


@rules(Constant, Elementwise, Cast, Select)
def elementwise(e: Emitter, op: Op) -> Value:
    return on_registers(e, op, {operand: e[operand] for operand in op.operands()}, e.layout(op.result).count)


@rules(Bitcast)
def bitcast(e: Emitter, op: Bitcast) -> Value:
    return e.bitcast(e[op.source], register_type(op.result.dtype))


@rules(ops.Iota)
def iota(e: Emitter, op: ops.Iota) -> Value:
    return e.cast(e.indices(e.layout(op.result), linear.index_bits(op.result.shape)), op.result.dtype)


@rules(ops.Assume)
def assume(e: Emitter, op: ops.Assume) -> Value:
    return e[op.source]


@rules(ops.Advance)
def advance(e: Emitter, op: ops.Advance) -> Value:
    assert op.pointer.dtype.pointee
    return e.add(e[op.pointer], e.apply("mul", e.cast(e[op.offset], uint64), op.pointer.dtype.pointee.bytes))


@rules(ops.ListItem)
def list_item(e: Emitter, op: ops.ListItem) -> list[Value]:
    row = e.add(e[op.table], e.apply("mul", e.cast(e[op.index], uint64), int64.bytes * len(op.results)))
    slots = (e.value(t.Load(t.Space.GLOBAL, e.add(row, int64.bytes * i)), int64) for i in range(len(op.results)))
    return [e.cast(slot, register_type(result.dtype)) for slot, result in zip(slots, op.results)]
