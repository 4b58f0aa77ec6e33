"""Masks of a padded tile's real elements, and the cheapest ways to move those elements."""

import functools
import math

from tilewright.core.dtypes import int32
from tilewright.ir.arith import Constant
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Shape, is_power_of_two, next_power_of_two, padded, with_side
from tilewright.tile import ops

MOST_PIECES = 4
"""A shift is put together from up to so many aligned pieces. Each `cat` of them is a selection for
every element, so beyond that one `take`, which goes through memory, is cheaper."""


def runs(shape: Shape) -> list[int]:
    """The lengths of a shape's runs: the stretches of axes that padding does not break apart.

    An axis whose side is a power of two has no padding, so it continues the axis before it. Two shapes
    with the same runs are padded alike, and a reshape between them moves nothing.

    >>> runs((1, 3, 32)), runs((96,)), runs((32, 3))
    ([96], [96], [32, 3])
    """
    found: list[int] = []
    for side in shape:
        if found and is_power_of_two(side):
            found[-1] *= side
        elif side > 1:
            found.append(side)
    return found


class Mover(Builder):
    """Rebuilds a block with operations on tiles whose sides are powers of two."""

    def sweep(self, block: Block) -> None:
        pending, block.ops = block.ops, []
        with self.inside(block):
            for op in pending:
                for region in op.regions():
                    self.sweep(region)
                self.loc = op.loc
                self.visit(op)

    def visit(self, op: Op) -> None:
        """Appends `op`, or what replaces it."""
        raise NotImplementedError

    def reshape(self, tile: Value, shape: Shape) -> Value:
        return tile if tile.shape == shape else self.value(ops.Reshape(tile), tile.dtype, shape)

    def broadcast(self, tile: Value, shape: Shape) -> Value:
        return tile if tile.shape == shape else self.value(ops.Broadcast(tile), tile.dtype, shape)

    def iota(self, side: int) -> Value:
        return self.value(ops.Iota(), int32, (side,))

    def along(self, line: Value, shape: Shape, axis: int) -> Value:
        """A 1-D tile laid along `axis`, and repeated to `shape`."""
        return self.broadcast(self.reshape(line, with_side((1,) * len(shape), axis, shape[axis])), shape)

    def counting(self, start: Value | int, side: int) -> Value:
        """`start`, `start + 1`, ... as a 1-D tile."""
        return self.apply("add", self.iota(side), start if isinstance(start, int) else self.broadcast(start, (side,)))

    # ---- Masks

    def below(self, shape: Shape, axis: int, side: int) -> Value:
        """True at the first `side` positions along `axis`."""
        return self.along(self.apply("lt", self.iota(shape[axis]), side), shape, axis)

    def corner(self, sides: Shape) -> Value:
        """True at the real elements of a tile with these sides, which must have some padding."""
        shape = padded(sides)
        return self.all_of([self.below(shape, axis, side) for axis, side in enumerate(sides) if side < shape[axis]])

    def all_of(self, masks: list[Value]) -> Value:
        return functools.reduce(functools.partial(self.apply, "and"), masks)

    def zero_beyond(self, tile: Value, axis: int, side: int) -> Value:
        return self.select(self.below(tile.shape, axis, side), tile, self.constant(0, tile.dtype, tile.shape))

    def zero_extra_depth(self, op: ops.Mma) -> None:
        """Lets a matmul sum over its padding. Both operands need zeros, since a NaN times zero is a NaN."""
        depth, last = op.multiplied[-1], len(op.acc.shape) - 1
        if depth < op.a.shape[last]:
            op.a, op.b = self.zero_beyond(op.a, last, depth), self.zero_beyond(op.b, last - 1, depth)

    # ---- Moving along one axis

    def take(self, tile: Value, axis: int, line: Value) -> Value:
        """The slices of `tile` at the positions along `axis` that a 1-D tile lists."""
        shape = with_side(tile.shape, axis, line.size)
        return self.value(ops.Take(tile, self.along(line, shape, axis), axis), tile.dtype, shape)

    def piece(self, tile: Value, axis: int, number: int, side: int) -> Value:
        """One of the aligned pieces of length `side`."""
        if side == tile.shape[axis]:
            return tile
        index = tuple(self.constant(each, int32) for each in with_side((0,) * len(tile.shape), axis, number))
        return self.value(ops.Extract(tile, index), tile.dtype, with_side(tile.shape, axis, side))

    def cat(self, first: Value, second: Value, axis: int) -> Value:
        return self.value(
            ops.Cat(first, second, axis), first.dtype, with_side(first.shape, axis, 2 * first.shape[axis])
        )

    def repeat(self, tile: Value, axis: int, side: int) -> Value:
        """Copies of `tile` end to end, up to a length of `side`."""
        shape, own = tile.shape, tile.shape[axis]
        if own == side:
            return tile
        one = self.reshape(tile, with_side(shape, axis, 1, own))
        copies = self.broadcast(one, with_side(shape, axis, side // own, own))
        return self.reshape(copies, with_side(shape, axis, side))

    def window(self, tile: Value, axis: int, start: Value | int, side: int) -> Value:
        """`side` elements along `axis`, from `start` on. Positions count modulo the tile's own side."""
        own = tile.shape[axis]
        if isinstance(tile.op, Constant):
            return self.constant(tile.op.value, tile.dtype, with_side(tile.shape, axis, side))
        if side > own:
            return self.repeat(self.window(tile, axis, start, own), axis, side)
        if isinstance(start, Value) or (length := math.gcd(start, side)) * MOST_PIECES < side:
            return self.take(tile, axis, self.counting(start, side))
        pieces = [self.piece(tile, axis, at % own // length, length) for at in range(start, start + side, length)]
        while len(pieces) > 1:
            pieces = [self.cat(first, second, axis) for first, second in zip(pieces[::2], pieces[1::2])]
        return pieces[0]

    # ---- Changing shape

    def repack(self, tile: Value, old: Shape, new: Shape) -> Value:
        """Reshapes the real elements of a padded tile from the sides `old` to the sides `new`.

        The runs that both shapes start or end with stay as they are. Those between become one axis,
        along which each element is taken from where it was.
        """
        before, after = runs(old), runs(new)
        if before == after:
            return self.reshape(tile, padded(new))
        outer = inner = 1
        while before[0] == after[0]:
            outer *= next_power_of_two(before.pop(0))
            after.pop(0)
        while before[-1] == after[-1]:
            inner *= next_power_of_two(before.pop())
            after.pop()
        source, target = tuple(before), tuple(after)
        positions = self.iota(math.prod(padded(target)))
        without_padding = self._renumber(positions, padded(target), target)
        origins = self._renumber(without_padding, source, padded(source))
        tile = self.reshape(tile, (outer, math.prod(padded(source)), inner))
        return self.reshape(self.take(tile, 1, origins), padded(new))

    def _renumber(self, positions: Value, old: Shape, new: Shape) -> Value:
        """Row-major positions in the shape `old`, as those of the same coordinates in the shape `new`."""
        total, stride = self.constant(0, int32, positions.shape), 1
        for old_side, new_side in zip(old[:0:-1], new[:0:-1]):
            coordinate = self.apply("mod", positions, old_side)
            total = self.apply("add", total, self.apply("mul", coordinate, stride))
            positions = self.apply("floordiv", positions, old_side)
            stride *= new_side
        return self.apply("add", total, self.apply("mul", positions, stride))
