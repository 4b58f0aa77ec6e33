"""Cutting a function's tiles into equal parts along a class of axes, for strip-mining and for splitting the K tile.

Of a padded side, the real elements are cut: 192, held as 256, gives two parts of 96, held as 128, or three of 64.
"""

from collections.abc import Iterable
from typing import TypeGuard

from tilewright.gpu.analysis.contiguity import Indexed, Tiled, tile_of
from tilewright.gpu.analysis.corners import true_within
from tilewright.ir.arith import Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Shape, Type, next_power_of_two, with_side
from tilewright.tile import ops
from tilewright.tile.aliasing import writes
from tilewright.tile.passes.padding.moves import Mover

VECTOR_ELEMENTS = 16
"""The most in one access. A part of a padded row must be a multiple of it, so that all parts stay aligned."""


def can_cut(operations: list[Op], axes: dict[Value, int], parts: int = 2) -> bool:
    """Whether a class of axes has no padding, or else one real side that divides and every operation keeps to."""
    real = real_side(operations, axes)
    lengths = {tile.shape[axis] for tile, axis in axes.items()}
    if real and len(lengths) > 1:
        return False  # A reshape splits the axis, and its outer factor need not divide.

    def keeps_to_side(op: Op) -> bool:
        if _sums_along(op, axes):
            return op.multiplied[-1] == (real or op.a.shape[-1])
        if isinstance(op, ops.Mma) and (axis := axes.get(op.result)) is not None:
            return op.multiplied[axis] >= (real or op.result.shape[axis])
        if real and isinstance(op, Tiled) and (axis := axes.get(tile_of(op))) is not None:
            granule = VECTOR_ELEMENTS if axis == len(op.accessed) - 1 else 1
            return op.accessed[axis] == real and real % (parts * granule) == 0
        if real and isinstance(op, Indexed) and (axis := axes.get(tile_of(op))) is not None:
            return writes(op) and op.mask is not None and real % parts == 0 and _true_along(op.mask, axis) <= real
        if real and isinstance(op, ops.Assert) and (axis := axes.get(op.condition)) is not None:
            return real % parts == 0 and _false_along(op.condition, axis) <= real
        return True

    return all(map(keeps_to_side, operations))


def _true_along(mask: Value, axis: int) -> int:
    """How far along an axis the mask may be true."""
    match mask.op:
        case Elementwise("and", conditions):
            return min(_true_along(condition, axis) for condition in conditions)
        case ops.Broadcast(source) if source.shape and source.shape[axis] > 1:
            return _true_along(source, axis)
    return true_within(mask)[axis]


def _false_along(condition: Value, axis: int) -> int:
    """How far along an axis the condition may be false."""
    match condition.op:
        case Elementwise("or", conditions):
            return min(_false_along(each, axis) for each in conditions)
        case Elementwise("not", (mask,)):
            return _true_along(mask, axis)
    return condition.shape[axis]


def real_side(operations: Iterable[Op], axes: dict[Value, int]) -> int | None:
    """That of the first tiled access which has padding along the axes."""
    for op in operations:
        if isinstance(op, Tiled) and (tile := tile_of(op)) in axes and op.accessed[axes[tile]] < tile.shape[axes[tile]]:
            return op.accessed[axes[tile]]
    return None


def _sums_along(op: Op, axes: dict[Value, int]) -> TypeGuard[ops.Mma]:
    return isinstance(op, ops.Mma) and axes.get(op.a) == len(op.a.shape) - 1


def take_part(body: Block, axes: dict[Value, int], number: Value, parts: int = 2) -> None:
    """Cuts each tile along its axis, in place. The scalar `number` says which of the parts each tile then is.

    Only the operations that know where a tile starts have to change: tiled accesses, ranges, and masks of padding.
    """
    real = real_side(body.walk(), axes)
    for tile, axis in axes.items():
        side = next_power_of_two((real or tile.shape[axis]) // parts)
        tile.type = Type(tile.dtype, with_side(tile.shape, axis, side))
    b = Mover(body)
    moved: dict[Value, Value] = {}

    def shift(block: Block) -> None:
        original, block.ops = block.ops, []
        with b.inside(block):
            for op in original:
                _cut_sides(op, axes, parts)
                op.substitute(moved)
                for region in op.regions():
                    shift(region)
                b.loc = op.loc
                if isinstance(op, Tiled) and (axis := axes.get(tile_of(op))) is not None:
                    index = index_of_part(b, op.index[axis], number, parts)
                    op.index = (*op.index[:axis], index, *op.index[axis + 1 :])
                    op.steps = _cut(op.steps, axis, parts)
                elif real and isinstance(op, Indexed) and op.mask and tile_of(op) in axes:
                    # The old mask would take one part's padding for the start of the next.
                    op.mask = b.apply("and", op.mask, b.below(op.mask.shape, axes[tile_of(op)], real // parts))
                elif real and isinstance(op, ops.Assert) and op.condition in axes:
                    is_real = b.below(op.condition.shape, axes[op.condition], real // parts)
                    op.condition = b.apply("or", op.condition, b.apply("not", is_real))
                block.ops.append(op)
                if isinstance(op, ops.Iota) and (tile := op.result) in axes:
                    start = b.cast(b.apply("mul", number, real // parts if real else tile.size), tile.dtype)
                    moved[tile] = b.apply("add", tile, b.value(ops.Broadcast(start), tile.dtype, tile.shape))
                    axes[moved[tile]] = 0

    shift(body)


def _cut_sides(op: Op, axes: dict[Value, int], parts: int) -> None:
    if isinstance(op, Tiled) and op.sides and tile_of(op) in axes:
        op.sides = _cut(op.sides, axes[tile_of(op)], parts)
    elif isinstance(op, ops.Mma) and op.sides and op.result in axes:
        op.sides = _cut(op.sides, axes[op.result], parts)
    elif _sums_along(op, axes) and op.sides:
        op.sides = _cut(op.sides, len(op.sides) - 1, parts)


def _cut(sides: Shape, axis: int, parts: int) -> Shape:
    return with_side(sides, axis, sides[axis] // parts)


def index_of_part(b: Builder, index: Value, number: Value, parts: int = 2) -> Value:
    """A tile far outside the array is pulled in first, so that multiplying its index cannot wrap it inside."""
    _, highest = index.dtype.limits
    index = b.apply("min", b.apply("max", index, -1), (highest + 1) // parts - 1)
    return b.apply("add", b.apply("mul", index, parts), b.cast(number, index.dtype))
