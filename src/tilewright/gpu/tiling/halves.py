"""Cutting a function's tiles in half along a class of axes, which strip-mining and splitting the K tile both do."""

from tilewright.gpu.analysis.contiguity import Tiled, tile_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Type
from tilewright.tile import ops


def take_half(body: Block, axes: dict[Value, int], half: Value) -> None:
    """Halves each tile along its axis, in place. The scalar `half`, 0 or 1, says which half each tile then is.

    Only the operations that know where a tile starts have to change: tiled accesses, and ranges.
    """
    for op in body.walk():
        _halve_sides(op, axes)
    for tile, axis in axes.items():
        tile.type = Type(tile.dtype, _halved(tile.shape, axis))
    b = Builder(body)
    moved: dict[Value, Value] = {}

    def shift(block: Block) -> None:
        original, block.ops = block.ops, []
        with b.inside(block):
            for op in original:
                op.substitute(moved)
                for region in op.regions():
                    shift(region)
                b.loc = op.loc
                if isinstance(op, Tiled) and (axis := axes.get(tile_of(op))) is not None:
                    op.index = (*op.index[:axis], doubled(b, op.index[axis], half), *op.index[axis + 1 :])
                    op.steps = _halved(op.steps, axis)
                block.ops.append(op)
                if isinstance(op, ops.Iota) and (tile := op.result) in axes:
                    start = b.cast(b.apply("mul", half, tile.size), tile.dtype)
                    moved[tile] = b.apply("add", tile, b.value(ops.Broadcast(start), tile.dtype, tile.shape))
                    axes[moved[tile]] = 0

    shift(body)


def _halve_sides(op: Op, axes: dict[Value, int]) -> None:
    """An axis that is halved has no padding, so its real side halves with it."""
    if isinstance(op, Tiled) and op.sides and tile_of(op) in axes:
        op.sides = _halved(op.sides, axes[tile_of(op)])
    elif isinstance(op, ops.Mma) and op.sides and op.result in axes:
        op.sides = _halved(op.sides, axes[op.result])
    elif isinstance(op, ops.Mma) and op.sides and axes.get(op.a) == len(op.a.shape) - 1:
        op.sides = _halved(op.sides, len(op.sides) - 1)


def _halved(sides: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*sides[:axis], sides[axis] // 2, *sides[axis + 1 :])


def doubled(b: Builder, index: Value, half: Value) -> Value:
    """The index of a half. One far outside the array is pulled in first, so that doubling cannot wrap it inside."""
    _, highest = index.dtype.limits
    index = b.apply("min", b.apply("max", index, -1), highest // 2)
    return b.apply("add", b.apply("mul", index, 2), b.cast(half, index.dtype))
