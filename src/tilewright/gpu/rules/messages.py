"""Printing and assertions."""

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
    """The first thread collects everything. Short messages are one printf, so blocks do not mix them up."""
    b, team = lw.b, lw.team
    tiles = [_promoted(lw, lw.get(v, Layout(linear.index_bits(v.shape), team.uniform.threads))) for v in op.args]

    def emit() -> None:
        pieces: list[str] = []
        pending: list[Value] = []

        def flush() -> None:
            b.emit(t.Printf("".join(pieces), tuple(pending)))
            pieces.clear()
            pending.clear()

        for text, conversion, arg, tile in zip(op.texts, op.conversions, op.args, tiles):
            pieces.append(text.replace("%", "%%"))
            if tile.dtype.is_integer and tile.dtype.bitwidth == 64:
                conversion = f"{conversion[:-1]}ll{conversion[-1]}"
            if len(pending) + tile.size > MOST_ARGUMENTS:
                flush()
            if tile.size > MOST_ARGUMENTS:
                _print_in_loops(lw, b.variable(tile), arg.shape, b.int32(0), conversion)
            else:
                pieces.append(_nested(arg.shape, conversion))
                pending += b.split(tile, tile.size)
        pieces.append(op.texts[-1].replace("%", "%%"))
        flush()

    b.if_(b.apply("eq", team.position(linear.identity(team.bits)), 0), emit)


def _promoted(lw: Lowering, value: Value) -> Value:
    """As C passes it to printf."""
    if value.dtype.is_float:
        return lw.b.cast(value, dtypes.float64)
    return lw.b.cast(value, dtypes.int32) if value.dtype.bitwidth < 32 else value


def _nested(shape: Shape, conversion: str) -> str:
    return f"[{', '.join([_nested(shape[1:], conversion)] * shape[0])}]" if shape else conversion


def _print_in_loops(lw: Lowering, elements: Value, shape: Shape, position: Value, conversion: str) -> None:
    b = lw.b
    if not shape:
        b.emit(t.Printf(conversion, (b.value(t.Get(elements, position), elements.dtype),)))
        return

    def item(index: Value) -> None:
        b.if_(b.apply("ne", index, 0), lambda: b.emit(t.Printf(", ")))
        _print_in_loops(lw, elements, shape[1:], b.add(b.apply("mul", position, shape[0]), index), conversion)

    b.emit(t.Printf("["))
    b.for_(b.int32(0), b.int32(shape[0]), b.int32(1), (), item)
    b.emit(t.Printf("]"))
