"""Printing and assertions."""

from collections.abc import Callable

from tilewright.core import dtypes
from tilewright.gpu.lowering import Lowering, statements
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.thread import ops as t
from tilewright.tile import ops

MOST_ARGUMENTS = 32  # of the device's printf


@statements(ops.Assert)
def assert_(lw: Lowering, op: ops.Assert) -> None:
    b, holds = lw.b, lw.get(op.condition, lw.current(op.condition))
    while holds.size > 1:
        holds = b.apply("and", *b.split(holds, 2))
    b.if_(b.apply("not", holds), lambda: b.emit(t.Fail(op.message)))


@statements(ops.Print)
def print_(lw: Lowering, op: ops.Print) -> None:
    """The first thread prints everything. Short messages are one printf, so blocks do not mix them up."""
    pieces: list[str] = []
    pending: list[Value] = []

    def flush() -> None:
        _say(lw, "".join(pieces), *pending)
        pieces.clear()
        pending.clear()

    for text, conversion, tile in zip(op.texts, op.conversions, op.args):
        pieces.append(text.replace("%", "%%"))
        if not tile.dtype.is_float and tile.dtype.bitwidth == 64:
            conversion = f"{conversion[:-1]}ll{conversion[-1]}"
        if len(pending) + tile.size > MOST_ARGUMENTS:
            flush()
        if tile.size > MOST_ARGUMENTS:
            _print_in_loops(lw, _reader(lw, tile), tile.shape, lw.b.int32(0), conversion)
        else:
            whole = lw.get(tile, Layout(linear.index_bits(tile.shape), lw.team.uniform.threads))
            pieces.append(_nested(tile.shape, conversion))
            pending += lw.b.split(_promoted(lw, whole), tile.size)
    pieces.append(op.texts[-1].replace("%", "%%"))
    flush()


def _is_thread(lw: Lowering, number: Value | int) -> Value:
    return lw.b.apply("eq", lw.team.position(linear.identity(lw.team.bits)), number)


def _say(lw: Lowering, template: str, *values: Value) -> None:
    lw.b.if_(_is_thread(lw, 0), lambda: lw.b.emit(t.Printf(template, values)))


def _reader(lw: Lowering, tile: Value) -> Callable[[Value], Value]:
    """Hands round one element at a time. A copy of the tile in every thread would take gigabytes of local memory."""
    b, team, layout, bits = lw.b, lw.team, lw.current(tile), linear.index_bits(tile.shape)
    own = _promoted(lw, lw.get(tile, layout))
    registers, slot = b.variable(own), team.scratch(own.dtype.bytes)
    team.sync()

    def read(position: Value) -> Value:
        holder, register = (b.image(position, linear.positions(of, bits)) for of in (layout.threads, layout.registers))
        element = b.value(t.Get(registers, register), own.dtype) if own.shape else own
        b.emit(t.Store(t.Space.SHARED, slot, element, 1, _is_thread(lw, holder)))
        team.sync()
        element = b.value(t.Load(t.Space.SHARED, slot), own.dtype)
        team.sync()
        return element

    return read


def _promoted(lw: Lowering, value: Value) -> Value:
    """As C passes it to printf."""
    if value.dtype.is_float:
        return lw.b.cast(value, dtypes.float64)
    return lw.b.cast(value, dtypes.int32) if value.dtype.bitwidth < 32 else value


def _nested(shape: Shape, conversion: str) -> str:
    return f"[{', '.join([_nested(shape[1:], conversion)] * shape[0])}]" if shape else conversion


def _print_in_loops(
    lw: Lowering, read: Callable[[Value], Value], shape: Shape, position: Value, conversion: str
) -> None:
    b = lw.b
    if not shape:
        _say(lw, conversion, read(position))
        return

    def item(index: Value) -> None:
        b.if_(b.apply("ne", index, 0), lambda: _say(lw, ", "))
        _print_in_loops(lw, read, shape[1:], b.add(b.apply("mul", position, shape[0]), index), conversion)

    _say(lw, "[")
    b.for_(b.int32(0), b.int32(shape[0]), b.int32(1), (), item)
    _say(lw, "]")
