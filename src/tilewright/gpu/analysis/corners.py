"""How much of each padded tile is needed: the leading corner outside which no element reaches any effect.

This is liveness, by elements. It starts from the `sides` of stores and matmuls, and from the masks that keep padding
out of reductions, and runs backwards through the tile IR or the GPU IR. An operation that it does not know needs all
of its operands.
"""

import math
from collections.abc import Iterator

from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Shape, with_side
from tilewright.layout import linear
from tilewright.layout.linear import Bases, twos
from tilewright.tile import ops

Need = tuple[Value, Shape]
KeepsPositions = Elementwise | Cast | Select | g.ConvertLayout | g.ToShared | g.SharedLoad | g.ElementsAt
FollowsResult = KeepsPositions | ops.Reshape | ops.Permute | ops.Broadcast | ops.Reduce | ops.Scan


class Corners:
    """In a kernel that has no `sides`, every tile is needed whole."""

    def __init__(self, operations: list[Op]) -> None:
        self._needed: dict[Value, Shape] = {}
        self.has_sides = any(
            isinstance(op, ops.Load | ops.Store | ops.Mma | g.TileAt) and op.sides for op in operations
        )
        has_grown = self.has_sides
        while has_grown:
            has_grown = any([self._add(*need) for op in reversed(operations) for need in self._needs(op)])

    def __getitem__(self, tile: Value) -> Shape:
        return self._needed.get(tile, tile.shape)

    def size(self, tile: Value) -> int:
        return math.prod(self[tile])

    def count(self, tile: Value, registers: Bases) -> int:
        """How many of the registers that these index bits count hold a needed element, in the first thread."""
        count = 1 << len(registers)
        for axis, side in enumerate(self[tile]):
            if side < tile.shape[axis]:
                steps = linear.without(linear.compose(linear.coordinate(tile.shape, axis), registers), ())
                count = (count >> len(steps)) * sum(position < side for position in linear.span(steps))
        return count

    def unmasked(self, tile: Value) -> Value:
        """The tile that this one is, but for a constant in its padding. They share their registers."""
        match tile.op:
            case Select(mask, kept, filler) if self.has_sides and constant_of(filler) is not None:
                return kept if true_within(mask) != mask.shape else tile
        return tile

    def _add(self, tile: Value, sides: Shape) -> bool:
        """Whether that is more than was known."""
        old = self._needed.get(tile)
        self._needed[tile] = tuple(map(max, old or sides, sides))
        return self._needed[tile] != old

    def _needs(self, op: Op) -> Iterator[Need]:
        if isinstance(op, If | For | Loop):
            reached = ((value, sources) for value, sources in joins(op) if value in self._needed)
            yield from ((source, self[value]) for value, sources in reached for source in sources)
        elif isinstance(op, ops.Mma):
            *batch, m, n, k = op.multiplied
            yield from ((op.a, (*batch, m, k)), (op.b, (*batch, k, n)), (op.acc, (*batch, m, n)))
            yield from ((tile, tile.shape) for tile in g.scales_of(op).values())
        elif isinstance(op, ops.Store):
            yield op.tile, op.accessed
        elif isinstance(op, g.Store | g.TmaStore) and isinstance(op.where, g.TileAt):
            yield from ((op.tile, op.where.accessed), (op.at, op.where.accessed))
        elif isinstance(op, FollowsResult):
            for result in filter(self._needed.__contains__, op.results):
                yield from _behind(op, result, self[result])
        elif isinstance(op, g.Load) and op.order is g.MemoryOrder.WEAK:
            if op.result in self._needed:
                yield from ((tile, self[op.result]) for tile in op.operands())
        elif not isinstance(op, Yield):
            yield from ((tile, tile.shape) for tile in op.operands())


def odd_bits(where: g.Locate) -> Bases:
    """The index bits that count the odd factors of a tile's real sides. The others never lead into the padding."""
    sides = where.accessed if isinstance(where, g.TileAt) else where.result.shape
    return tuple(bit for bits, side in zip(linear.axis_bits(where.result.shape), sides) for bit in bits[twos(side) :])


def is_padding(where: g.Locate, index: int) -> bool:
    """Whether the element at this index of the tile lies beyond a real side."""
    shape = where.result.shape
    sides = where.accessed if isinstance(where, g.TileAt) else shape
    return any(linear.compose(linear.coordinate(shape, axis), (index,))[0] >= side for axis, side in enumerate(sides))


def _behind(op: Op, result: Value, sides: Shape) -> list[Need]:
    """What of its operands an operation needs for this corner of a result."""
    match op:
        case Select(condition, if_true, if_false):
            return [(condition, sides), (if_true, tuple(map(min, sides, true_within(condition)))), (if_false, sides)]
        case ops.Reshape(source):
            return [(source, _reshaped(sides, result.shape, source.shape))]
        case ops.Permute(source, axes):
            return [(source, tuple(sides[axes.index(axis)] for axis in range(len(axes))))]
        case ops.Broadcast(source):
            return [(source, tuple(map(min, sides, source.shape)))]
        case ops.Reduce(sources, axis) | ops.Scan(sources, axis):
            return [(source, with_side(sides, axis, source.shape[axis])) for source in sources]
    return [(tile, sides if tile.shape == result.shape else tile.shape) for tile in op.operands()]


def true_within(mask: Value) -> Shape:
    """A corner outside which the mask is false."""
    match mask.op:
        case Elementwise("lt", (index, bound)) if isinstance(index.op, ops.Iota) and (side := constant_of(bound)):
            return (min(max(int(side), 1), mask.size),) if mask.size <= index.dtype.limits[1] else mask.shape
        case ops.Reshape(source):
            return _reshaped(true_within(source), source.shape, mask.shape)
        case ops.Broadcast(source) if source.shape:
            triples = zip(true_within(source), source.shape, mask.shape)
            return tuple(side if own > 1 else whole for side, own, whole in triples)
        case g.ConvertLayout(source):
            return true_within(source)
    return mask.shape


def _reshaped(sides: Shape, old: Shape, new: Shape) -> Shape:
    """A corner of the shape `new` that covers one of the shape `old`. Axes that start at one bit are as full.

    >>> _reshaped((1, 176, 96), (1, 256, 128), (256, 16, 8))
    (176, 12, 8)
    """
    by_top_bit = {bits[-1]: (side, whole) for bits, side, whole in zip(linear.axis_bits(old), sides, old) if bits}
    found = []
    for bits, length in zip(linear.axis_bits(new), new):
        side, whole = by_top_bit.get(bits[-1], (1, 1)) if bits else (1, 1)
        found.append(-(-length * side // whole))
    return tuple(found)
