"""The global addresses of a tile's elements, and whether each is to be accessed."""

from tilewright.core.dtypes import int32, int64, uint64, unsigned
from tilewright.gpu.footprint import Indexed, Tiled, tile_of
from tilewright.gpu.lowering import Lowering
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.tile import ops

LARGEST_IMMEDIATE = 1 << 20  # in elements


def addresses(lw: Lowering, op: ops.Access, layout: Layout, registers: Bases) -> Value:
    """An address for each combination of `registers`, with the layout's other registers at 0.

    Registers that are a known distance apart share the arithmetic, and differ by a constant.
    """
    assert isinstance(op, Tiled | Indexed)
    b, footprint, shape = lw.b, lw.survey.footprints[op], tile_of(op).shape
    steps = {bit: step for bit in registers if 0 < (step := footprint.offsets.step(bit) or 0) < LARGEST_IMMEDIATE}
    computed = linear.without(registers, steps)

    start, spread = b.constant(0, int64), b.constant(0, int64)
    for axis, stride in enumerate(b.cast(lw.get(stride), int64) for stride in op.array.strides):
        if isinstance(op, Tiled):
            along = linear.coordinate(shape, axis)
            first = b.apply("mul", b.cast(lw.get(op.index[axis]), int64), op.steps[axis])
            first = b.add(first, b.cast(lw.team.position(linear.compose(along, layout.threads)), int64))
            start = b.add(start, b.apply("mul", first, stride))
            index = b.linear(linear.compose(along, computed))
        else:
            index = b.arrange(lw.get(op.indices[axis], layout), layout.registers, computed)
        spread = b.add(spread, b.apply("mul", b.cast(index, int64), stride))

    def in_bytes(elements: Value) -> Value:
        return b.cast(b.apply("mul", b.cast(elements, int64), footprint.element), uint64)

    result = b.arrange(b.add(lw.get(op.array.base), in_bytes(start), in_bytes(spread)), computed, registers)
    if len(set(steps.values())) == len(steps) and all(step & step - 1 == 0 for step in steps.values()):
        return b.add(result, in_bytes(b.linear(tuple(steps.get(bit, 0) for bit in registers))))
    each = (b.linear(tuple(step * (bit == other) for other in registers)) for bit, step in steps.items())
    return b.add(result, *map(in_bytes, each))


def validity(lw: Lowering, op: ops.Access, layout: Layout, registers: Bases) -> Value | None:
    """For the same elements, whether they are in bounds and not masked. None if they always are."""
    assert isinstance(op, Tiled | Indexed)
    b = lw.b
    conditions: list[Value | None] = []
    if isinstance(op, Indexed) and op.mask:
        conditions.append(b.arrange(lw.get(op.mask, layout), layout.registers, registers))
    for axis, extent in enumerate(map(lw.get, op.array.extents) if op.checked else ()):
        if isinstance(op, Tiled):
            conditions.append(_within(lw, op, axis, extent, Layout(registers, layout.threads)))
        else:
            index = b.arrange(lw.get(op.indices[axis], layout), layout.registers, registers)
            wide = unsigned(max(index.dtype.bitwidth, extent.dtype.bitwidth))
            conditions.append(b.apply("lt", b.cast(index, wide), b.cast(extent, wide)))
    return b.all(*conditions)


def _within(lw: Lowering, op: Tiled, axis: int, extent: Value, layout: Layout) -> Value:
    """Compares each register's constant coordinate with the room that this thread has."""
    b, shape = lw.b, tile_of(op).shape
    along, side = linear.coordinate(shape, axis), shape[axis]
    index, step, natural = lw.get(op.index[axis]), op.steps[axis], unsigned(extent.dtype.bitwidth)
    if step == side == 1:
        return b.apply("lt", b.cast(index, natural), b.cast(extent, natural))
    own = lw.team.position(linear.compose(along, layout.threads))
    coordinates = b.linear(linear.compose(along, layout.registers))
    if side <= step <= extent.dtype.limits[1]:  # A tile that starts before the array also ends before it.
        starts = b.apply("le", b.cast(index, natural), b.apply("div", b.cast(extent, natural), step))
        room = b.cast(b.apply("min", b.apply("sub", extent, b.apply("mul", index, step)), side), int32)
        return b.apply("lt", coordinates, b.apply("sub", b.select(starts, room, b.int32(0)), own))

    def clamped(distance: Value) -> Value:
        return b.cast(b.apply("max", b.apply("min", distance, side), 0), int32)

    first = b.apply("mul", b.cast(index, int64), step)
    room = clamped(b.apply("sub", b.cast(extent, int64), first))
    started = b.apply("le", b.apply("sub", clamped(b.apply("neg", first)), own), coordinates)
    return b.apply("and", started, b.apply("lt", coordinates, b.apply("sub", room, own)))
