"""Which elements a realigned access moves: a range of each segment, in place of a predicate for each element."""

from dataclasses import dataclass
from functools import partial, reduce

from tilewright.core.dtypes import DType, int32, int64, unsigned
from tilewright.gpu.emit.addresses import BELOW, position_in_segment, range_within, validity_along
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases


@dataclass(frozen=True)
class Range:
    """The int32 positions from `start` to before `stop`, if the row `exists`. None stands for no restriction."""

    start: Value | None
    stop: Value | None
    exists: Value | None


def accessed_range(e: Emitter, where: g.Locate, registers: Bases, unit: Bases) -> Range:
    """For each of the `registers`, within the part of its segment that the leading bits `unit` count.

    The range lies between 0 and the size of that part, and does not stop before it starts.
    """
    segment, size = where.footprint.segment_bits, 1 << len(unit)
    rows = linear.without(registers, segment)
    whole = _of_tile(e, where, rows) if isinstance(where, g.TileAt) else _of_elements(e, where, rows)
    to_first = tuple(position & -size for position in position_in_segment(where))
    own, constant = e.own(e.layout(where.result), to_first), e.linear(linear.compose(to_first, registers))

    def spread(of_rows: Value) -> Value:
        return e.arrange(of_rows, rows, registers) if of_rows.size > 1 else of_rows

    def within_unit(position: Value, least: Value | int) -> Value:
        from_own = spread(e.apply("sub", position, own))
        return e.apply("max", e.apply("min", e.apply("sub", from_own, constant), size), least)

    start = whole.start and within_unit(whole.start, 0)
    return Range(start, whole.stop and within_unit(whole.stop, start or 0), whole.exists and spread(whole.exists))


def _first(e: Emitter, where: g.Locate, ramp: Value, rows: Bases) -> Value:
    """A ramp's value at the start of each segment."""
    layout = e.layout(where.result)
    own = e.own(layout, position_in_segment(where))
    return e.apply("sub", e.arrange(e[ramp], layout.registers, rows), e.cast(own, ramp.dtype))


def _of_tile(e: Emitter, where: g.TileAt, rows: Bases) -> Range:
    assert where.footprint.rows
    along = where.footprint.rows.axis
    exists, side = _has_row(e, where, along, rows), where.accessed[along]
    if where.checked:
        return Range(*range_within(e, where, along), exists)
    return Range(None, e.int32(side) if side < where.result.shape[along] else None, exists)


def _of_elements(e: Emitter, where: g.Locate, rows: Bases) -> Range:
    assert isinstance(where, g.ElementsAt) and where.along is not None
    layout, length = e.layout(where.result), 1 << where.footprint.segment

    def of_rows(tile: Value) -> Value:
        return e.arrange(e[tile], layout.registers, rows)

    def crossing(ramp: Value, comparison: str, limit: Value) -> Value:
        return _count_below(e, _first(e, where, ramp, rows), comparison, limit, length)

    starts: list[Value] = []
    stops: list[Value] = []
    for ramp, relation, limit in zip(where.ramps, where.relations, where.limits):
        (stops if relation == BELOW[relation] else starts).append(crossing(ramp, BELOW[relation], of_rows(limit)))
    if where.checked:
        index = where.indices[where.along]
        starts.append(crossing(index, "lt", e.constant(0, index.dtype)))
        stops.append(crossing(index, "le", _last_index(e, e[where.array.extents[where.along]], index.dtype)))
    start = reduce(partial(e.apply, "max"), starts) if starts else None
    stop = reduce(partial(e.apply, "min"), stops) if stops else None
    exists = e.all(where.mask and of_rows(where.mask), _has_row(e, where, where.along, rows))
    return Range(start, stop, exists)


def _last_index(e: Emitter, extent: Value, dtype: DType) -> Value:
    """The greatest index of this type that is in bounds, or -1."""
    if extent.dtype.limits[1] <= dtype.limits[1]:
        return e.apply("sub", e.cast(extent, dtype), 1)
    return e.cast(e.apply("min", e.apply("sub", e.cast(extent, int64), 1), dtype.limits[1]), dtype)


def _count_below(e: Emitter, first: Value, comparison: str, limit: Value, most: int) -> Value:
    """How many of the `most` signed numbers from `first` on are "lt" or "le" the `limit`."""
    extra = int(comparison == "le")
    distance = e.cast(e.apply("sub", limit, first), unsigned(first.dtype.bitwidth))  # exact, unless it is negative
    count = e.add(e.cast(e.apply("min", distance, most - extra), int32), extra)
    return e.select(e.apply(comparison, first, limit), count, e.int32(0))


def _has_row(e: Emitter, where: g.Locate, along: int, rows: Bases) -> Value | None:
    others = (axis for axis in range(len(where.array.strides)) if axis != along)
    return e.all(*(validity_along(e, where, axis, rows) for axis in others))
