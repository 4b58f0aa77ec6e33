"""Printing and assertions."""

from collections.abc import Callable

from tilewright.core import dtypes
from tilewright.gpu.analysis.scratch import PRINTF_ARGUMENTS
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape
from tilewright.layout import linear
from tilewright.thread import ops as t
from tilewright.tile import ops


@rules(ops.Assert)
def assert_(e: Emitter, op: ops.Assert) -> None:
    e.if_(e.apply("not", e.every(e[op.condition])), lambda: e.emit(t.Fail(op.message)))


@rules(g.Print)
def print_(e: Emitter, op: g.Print) -> None:
    """The first thread prints everything. A short message is one printf, so that blocks do not mix theirs up."""
    scratch, pieces, pending = Scratch(e, op.scratch), list[str](), list[Value]()

    def flush() -> None:
        _say(e, "".join(pieces), *pending)
        pieces.clear()
        pending.clear()

    for text, conversion, tile in zip(op.texts, op.conversions, op.args):
        pieces.append(text.replace("%", "%%"))
        if not tile.dtype.is_float and tile.dtype.bitwidth == 64:
            conversion = f"{conversion[:-1]}ll{conversion[-1]}"
        if len(pending) + tile.size > PRINTF_ARGUMENTS:
            flush()
        if tile.size > PRINTF_ARGUMENTS:
            _print_in_loops(e, _reader(e, tile, scratch), tile.shape, e.int32(0), conversion)
        else:
            pieces.append(_nested(tile.shape, conversion))
            pending += e.split(_promoted(e, e[tile]), tile.size)
    pieces.append(op.texts[-1].replace("%", "%%"))
    flush()


def _say(e: Emitter, template: str, *values: Value) -> None:
    e.if_(e.apply("eq", e.thread, 0), lambda: e.emit(t.Printf(template, values)))


def _reader(e: Emitter, tile: Value, scratch: Scratch) -> Callable[[Value], Value]:
    """Hands round one element at a time. A copy of the tile in every thread would take gigabytes of local memory."""
    layout, bits = e.layout(tile), linear.index_bits(tile.shape)
    own = _promoted(e, e[tile])
    registers, slot = e.variable(own), scratch.take(own.dtype.bytes)

    def read(position: Value) -> Value:
        holder, register = (e.image(position, linear.positions(of, bits)) for of in (layout.threads, layout.registers))
        element = e.value(t.Get(registers, register), own.dtype) if own.shape else own
        e.emit(t.Store(t.Space.SHARED, slot, element, 1, e.apply("eq", e.thread, holder)))
        e.barrier()
        element = e.value(t.Load(t.Space.SHARED, slot), own.dtype)
        e.barrier()
        return element

    return read


def _promoted(e: Emitter, value: Value) -> Value:
    """As C passes it to printf."""
    if value.dtype.is_float:
        return e.cast(value, dtypes.float64)
    return e.cast(value, dtypes.int32) if value.dtype.bitwidth < 32 else value


def _nested(shape: Shape, conversion: str) -> str:
    return f"[{', '.join([_nested(shape[1:], conversion)] * shape[0])}]" if shape else conversion


def _print_in_loops(e: Emitter, read: Callable[[Value], Value], shape: Shape, position: Value, conversion: str) -> None:
    if not shape:
        _say(e, conversion, read(position))
        return

    def item(index: Value) -> None:
        e.if_(e.apply("ne", index, 0), lambda: _say(e, ", "))
        _print_in_loops(e, read, shape[1:], e.add(e.apply("mul", position, shape[0]), index), conversion)

    _say(e, "[")
    e.for_(e.int32(0), e.int32(shape[0]), e.int32(1), (), item)
    _say(e, "]")
