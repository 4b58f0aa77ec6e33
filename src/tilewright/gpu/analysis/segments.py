"""Finds the segments of an access: runs of consecutive elements, in each of which one range is accessed.

A tiled access has one for each of its rows. So has a gather or scatter, if its mask is a conjunction of conditions that
do not change along the row, and of comparisons between such a value and a *ramp*, which counts up along the row.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.tile import ops
from tilewright.tile.facts import Facts

Spreading = ops.Broadcast | ops.Reshape

MIRRORED = {"lt": "gt", "le": "ge"}


@dataclass(frozen=True)
class Condition:
    """A part of a mask. The operations `spread`, in their order, give its tiles the mask's shape.

    With a `relation`, it compares the ramp `tile` with a `limit`. Otherwise `tile` is the condition itself.
    """

    spread: tuple[Spreading, ...]
    tile: Value
    relation: str | None = None
    limit: Value | None = None


@dataclass(frozen=True)
class Segment:
    """The index `bits` count consecutive elements along the array's `axis`."""

    bits: Bases
    axis: int
    conditions: tuple[Condition, ...] = ()


def segment_of(where: g.Locate, facts: Facts) -> Segment | None:
    """The longest that the access has."""
    footprint = where.footprint
    if isinstance(where, g.ElementsAt):
        runs = (footprint.order[:count] for count in range(footprint.run, 0, -1))
        return next(filter(None, (_indexed_segment(where, run, facts) for run in runs)), None)
    if footprint.rows is None:
        return None
    columns = linear.axis_bits(where.result.shape)[footprint.rows.axis]
    return Segment(columns, footprint.rows.axis) if footprint.order[: len(columns)] == columns else None


def _indexed_segment(where: g.ElementsAt, run: Bases, facts: Facts) -> Segment | None:
    changing = [axis for axis, index in enumerate(where.indices) if not _is_uniform(index, run, facts)]
    if len(changing) != 1:
        return None
    (axis,) = changing
    index = where.indices[axis]
    if constant_of(where.array.strides[axis]) != 1 or not _is_ramp(index, run, facts):
        return None
    conditions = tuple(_conditions(where.mask, run, (), index, facts)) if where.mask else ()
    return None if None in conditions else Segment(run, axis, tuple(filter(None, conditions)))


def _conditions(
    mask: Value, run: Bases, spread: tuple[Spreading, ...], index: Value, facts: Facts
) -> Iterator[Condition | None]:
    """The parts of a conjunction, with None for each that might not leave one range of the run."""
    if _is_uniform(mask, run, facts):
        yield Condition(spread, mask)
        return
    match op := mask.op:
        case ops.Reshape(source) | ops.Broadcast(source):
            yield from _conditions(source, _in_source(op, run), (op, *spread), index, facts)
        case Elementwise("and", parts):
            for part in parts:
                yield from _conditions(part, run, spread, index, facts)
        case Elementwise("lt" | "le", (ramp, limit)):
            relation = op.function
            if _is_uniform(ramp, run, facts):
                ramp, relation, limit = limit, MIRRORED[relation], ramp
            suits = _is_ramp(ramp, run, facts) and _is_uniform(limit, run, facts)
            suits = suits and not _may_overflow(ramp, run, index, facts)
            yield Condition(spread, ramp, relation, limit) if suits else None
        case _:
            yield None


def _is_uniform(tile: Value, run: Bases, facts: Facts) -> bool:
    return all(bit == 0 or facts[tile].step(bit) == 0 for bit in run)


def _is_ramp(tile: Value, run: Bases, facts: Facts) -> bool:
    is_index = tile.dtype.is_integer and tile.dtype.is_signed and tile.dtype.bitwidth >= 32
    return is_index and all(bit and facts[tile].step(bit) == 1 << i for i, bit in enumerate(run))


def _may_overflow(ramp: Value, run: Bases, index: Value, facts: Facts) -> bool:
    """An aligned run does not overflow. Where the access's own index does, the elements are outside the array."""
    return facts[ramp].alignment(run) < 1 << len(run) and _unspread(ramp) is not _unspread(index)


def _unspread(tile: Value) -> Value:
    """The tile of which `tile` is a broadcast or reshaped form."""
    while isinstance(tile.op, Spreading):
        tile = tile.op.source
    return tile


def _in_source(op: Spreading, run: Bases) -> Bases:
    is_broadcast = isinstance(op, ops.Broadcast)
    return linear.compose(linear.project(op.result.shape, op.source.shape), run) if is_broadcast else run
