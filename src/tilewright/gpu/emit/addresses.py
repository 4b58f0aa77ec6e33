"""The global addresses of a tile's elements, and whether each is to be accessed.

An access asks for those of its instructions' first elements: one for each combination of some of its layout's
`registers`, with the other registers at 0.
"""

from tilewright.core.dtypes import int32, int64, uint64, unsigned
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Op, Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.tile import ops

LARGEST_IMMEDIATE = 1 << 20
"""In elements. An instruction's offset has 24 bits with its sign, and an element up to eight bytes."""

BELOW = {"lt": "lt", "le": "le", "ge": "lt", "gt": "le"}
"""For each relation of a ramp to its limit, the comparison that is true before the ramp crosses the limit."""


@rules(ops.View, g.TileAt, g.ElementsAt)
def left_to_the_access(e: Emitter, op: Op) -> None:
    """An access reads their operands itself."""


def addresses(e: Emitter, where: g.Locate, registers: Bases) -> Value:
    """Registers that are a known distance apart share the arithmetic, and differ by a constant."""
    footprint, layout, shape = where.footprint, e.layout(where.result), where.result.shape
    distances = {bit: footprint.steps[log2(bit)] or 0 for bit in registers}
    immediates = {bit: distance for bit, distance in distances.items() if 0 < distance < LARGEST_IMMEDIATE}
    computed = linear.without(registers, immediates)

    start, spread = e.constant(0, int64), e.constant(0, int64)
    narrow: tuple[int, ...] = ()
    if isinstance(where, g.ElementsAt) and where.narrow:
        narrow, spread = where.narrow, e.cast(_narrow_offsets(e, where, computed), int64)
    for axis, stride in enumerate(e.cast(e[stride], int64) for stride in where.array.strides):
        if axis in narrow:
            continue
        if isinstance(where, g.TileAt):
            along = linear.coordinate(shape, axis)
            first = e.apply("mul", e.cast(e[where.index[axis]], int64), where.steps[axis])
            start = e.add(start, e.apply("mul", e.add(first, e.cast(e.own(layout, along), int64)), stride))
            index = e.linear(linear.compose(along, computed))
        else:
            assert isinstance(where, g.ElementsAt)
            index = e.arrange(e[where.indices[axis]], layout.registers, computed)
            if axis == where.along:  # Lanes store for each other, so even one whose index has overflowed must agree.
                own = e.own(layout, position_in_segment(where))
                index = e.add(e.cast(e.apply("sub", index, e.cast(own, index.dtype)), int64), e.cast(own, int64))
        spread = e.add(spread, e.apply("mul", e.cast(index, int64), stride))

    def in_bytes(elements: Value) -> Value:
        return e.cast(e.apply("mul", e.cast(elements, int64), footprint.element), uint64)

    result = e.arrange(e.add(e[where.array.base], in_bytes(start), in_bytes(spread)), computed, registers)
    # A linear map XORs its bases, which is their sum if each is a bit of its own. Otherwise each gets a map.
    are_distinct_bits = sum(immediates.values()).bit_count() == sum(each.bit_count() for each in immediates.values())
    terms = [immediates] if are_distinct_bits else [{bit: distance} for bit, distance in immediates.items()]
    return e.add(result, *(in_bytes(e.linear(tuple(term.get(bit, 0) for bit in registers))) for term in terms))


def position_in_segment(where: g.Locate) -> Bases:
    """The map from an element's index in the tile to its place in its segment."""
    return linear.positions(where.footprint.segment_bits, linear.index_bits(where.result.shape))


def _narrow_offsets(e: Emitter, where: g.ElementsAt, registers: Bases) -> Value:
    """The sum, in 32 bits, of the terms of the `narrow` axes."""
    held, strides = e.layout(where.result).registers, where.array.strides
    indices = {axis: e.cast(e.arrange(e[where.indices[axis]], held, registers), int32) for axis in where.narrow}
    return e.add(*(e.apply("mul", index, e[strides[axis]]) for axis, index in indices.items()))


def validity(e: Emitter, where: g.Locate, registers: Bases) -> Value | None:
    """Whether the same elements are real, in bounds and not masked. None if they always are."""
    held = e.layout(where.result).registers
    extents = [e[extent] for extent in where.array.extents] if where.checked else []
    if isinstance(where, g.TileAt):
        bounds = [_within(e, where, axis, extent, registers) for axis, extent in enumerate(extents)]
        return e.all(*bounds, reality(e, where, registers))

    assert isinstance(where, g.ElementsAt)
    conditions = [e.arrange(e[where.mask], held, registers)] if where.mask else []
    conditions += [_in_bounds(e, where, axis, registers) for axis in range(len(extents))]
    for ramp, relation, limit in zip(where.ramps, where.relations, where.limits):
        below = e.apply(BELOW[relation], *(e.arrange(e[tile], held, registers) for tile in (ramp, limit)))
        conditions.append(below if relation == BELOW[relation] else e.apply("not", below))
    return e.all(*conditions)


def _in_bounds(e: Emitter, where: g.ElementsAt, axis: int, registers: Bases) -> Value:
    index, extent = where.indices[axis], e[where.array.extents[axis]]
    wide = unsigned(max(index.dtype.bitwidth, extent.dtype.bitwidth))  # so a negative index is too large
    own = e.arrange(e[index], e.layout(where.result).registers, registers)
    return e.apply("lt", e.cast(own, wide), e.cast(extent, wide))


def reality(e: Emitter, where: g.Locate, registers: Bases) -> Value | None:
    """Whether they are not padding. That is a constant for each register, unless the threads count an odd factor."""
    if not isinstance(where, g.TileAt):
        return None
    return e.all(*(each for axis in range(len(where.steps)) for each in _before_padding(e, where, axis, registers)))


def validity_along(e: Emitter, where: g.Locate, axis: int, registers: Bases) -> Value | None:
    """The part of `validity` that depends on the coordinates along one axis."""
    if isinstance(where, g.ElementsAt):
        return _in_bounds(e, where, axis, registers) if where.checked else None
    assert isinstance(where, g.TileAt)
    bound = _within(e, where, axis, e[where.array.extents[axis]], registers) if where.checked else None
    return e.all(bound, *_before_padding(e, where, axis, registers))


def _before_padding(e: Emitter, where: g.TileAt, axis: int, registers: Bases) -> list[Value]:
    shape, side = where.result.shape, where.accessed[axis]
    if side == shape[axis]:
        return []
    along = tuple(bit & -(side & -side) for bit in linear.coordinate(shape, axis))
    coordinates = e.linear(linear.compose(along, registers))
    own = e.own(e.layout(where.result), along)
    return [e.apply("lt", each, side) for each in (coordinates, e.add(coordinates, own))]


def _within(e: Emitter, where: g.TileAt, axis: int, extent: Value, registers: Bases) -> Value:
    """Compares each register's constant coordinate with the room that this thread has."""
    shape = where.result.shape
    along, side = linear.coordinate(shape, axis), where.accessed[axis]
    index, step, natural = e[where.index[axis]], where.steps[axis], unsigned(extent.dtype.bitwidth)
    if step == side == 1:
        return e.apply("lt", e.cast(index, natural), e.cast(extent, natural))
    own, coordinates = e.own(e.layout(where.result), along), e.linear(linear.compose(along, registers))
    start, stop = range_within(e, where, axis)
    has_started = start and e.apply("le", e.apply("sub", start, own), coordinates)
    is_before_end = e.apply("lt", coordinates, e.apply("sub", stop, own))
    return e.apply("and", has_started, is_before_end) if has_started else is_before_end


def range_within(e: Emitter, where: g.TileAt, axis: int) -> tuple[Value | None, Value]:
    """The tile's coordinates along an axis at which the array starts and stops. It starts at 0 if that is None."""
    extent, index = e[where.array.extents[axis]], e[where.index[axis]]
    side, step, natural = where.accessed[axis], where.steps[axis], unsigned(extent.dtype.bitwidth)
    if side <= step <= extent.dtype.limits[1]:  # A tile that starts before the array also ends before it.
        starts_inside = e.apply("le", e.cast(index, natural), e.apply("div", e.cast(extent, natural), step))
        room = e.cast(e.apply("min", e.apply("sub", extent, e.apply("mul", index, step)), side), int32)
        return None, e.select(starts_inside, room, e.int32(0))

    def clamped(distance: Value) -> Value:
        return e.cast(e.apply("max", e.apply("min", distance, side), 0), int32)

    first = e.apply("mul", e.cast(index, int64), step)
    stop = clamped(e.apply("sub", e.cast(extent, int64), first))
    return clamped(e.apply("neg", first)), stop
