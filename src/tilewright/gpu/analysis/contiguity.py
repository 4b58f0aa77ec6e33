"""Which elements of an access are neighbours in global memory, from what is known of its indices and strides."""

import math

from tilewright.gpu.ir.attributes import Footprint, Rows
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.shared import CHUNK
from tilewright.tile import ops
from tilewright.tile.facts import ANY, Facts, Progression

LINE = 128  # bytes, of L2
SECTOR = 32  # bytes: the least that L2 reads or writes

Tiled = ops.Load | ops.Store
Indexed = ops.Gather | ops.Scatter | ops.Atomic


def tile_of(access: ops.Access) -> Value:
    """The tile that an access of the tile IR reads or writes."""
    return access.tile if isinstance(access, ops.Store | ops.Scatter) else access.results[0]


def footprint_of(access: Tiled | Indexed, facts: Facts) -> Footprint:
    tile, view = tile_of(access), access.array
    element, bits = tile.dtype.bytes, linear.index_bits(tile.shape)
    coordinates = _coordinates(access, facts)
    conditions = [facts[access.mask]] if isinstance(access, Indexed) and access.mask else []
    if access.checked:
        conditions += [index.below(facts.spread(extent, tile)) for index, extent in zip(coordinates, view.extents)]
    if isinstance(access, Tiled) and access.sides:
        within = (Progression(linear.coordinate(tile.shape, axis), ANY) for axis in range(len(tile.shape)))
        conditions += [index.below(Progression.of(side, len(bits))) for index, side in zip(within, access.sides)]

    offsets = Progression.of(0, len(bits))
    for index, stride in zip(coordinates, view.strides):
        known = constant_of(stride)
        offsets += index * facts.spread(stride, tile) if known is None else index.scaled(int(known))

    run: Bases = ()
    while 1 << len(run) in offsets.steps:
        run += (bits[offsets.steps.index(1 << len(run))],)

    def is_aligned(vector: Bases) -> bool:
        length = 1 << len(vector)
        return element * length <= min(CHUNK, facts.divisor(view.base)) and offsets.alignment(vector) >= length

    vector = next((count for count in range(len(run), 0, -1) if is_aligned(run[:count])), 0)
    straddling = (i for i, bit in enumerate(run[:vector]) if any(each.step(bit) != 0 for each in conditions))
    repeating_last = sorted(linear.without(bits, run), key=lambda bit: offsets.step(bit) == 0)
    order, rows = (*run, *repeating_last), _rows(access, facts) if isinstance(access, Tiled) else None
    return Footprint(element, offsets.steps, order, len(run), vector, next(straddling, vector), rows)


def _rows(access: Tiled, facts: Facts) -> Rows | None:
    view, tile = access.array, tile_of(access)
    contiguous = [axis for axis, stride in enumerate(view.strides) if constant_of(stride) == 1]
    if not contiguous:
        return None
    axis = max(contiguous, key=lambda each: tile.shape[each])

    def in_bytes(*divisors: int) -> int:
        return math.gcd(SECTOR, *(divisor * tile.dtype.bytes for divisor in divisors))

    pitch = in_bytes(*(facts.divisor(stride) for i, stride in enumerate(view.strides) if i != axis))
    start = in_bytes(access.steps[axis] * facts.divisor(access.index[axis]))
    return Rows(
        axis, math.gcd(SECTOR, facts.divisor(view.base)), pitch, start, in_bytes(facts.divisor(view.extents[axis]))
    )


def _coordinates(access: Tiled | Indexed, facts: Facts) -> list[Progression]:
    """How each element's coordinate along each axis of the array follows from its index in the tile."""
    if isinstance(access, Indexed):
        return [facts[index] for index in access.indices]
    shape = tile_of(access).shape
    starts = (facts[index].scaled(step).divisor for index, step in zip(access.index, access.steps))
    return [Progression(linear.coordinate(shape, axis), start) for axis, start in enumerate(starts)]
