"""Merges the shallow K tiles of a matmul in float64 or by ordinary arithmetic, to spread its barriers over more work.

    for k in range(n):                          for k in range(n // 4):
        mma(tiles of depth 4)      becomes          mma(tiles of depth 16)
                                                for k in range(n // 4 * 4, n):
                                                    mma(tiles of depth 4)

A matmul that is written as a broadcast has to be shallow, or its tile of M x K x N would be huge.
"""

from tilewright.core.dtypes import float32, float64
from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.instructions import MOST_UNROLLED_FMAS
from tilewright.gpu.ir.editing import before
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.split_k_tile import STAGES_OF_ROOM, depth_axes, loaded_bytes
from tilewright.ir.arith import Elementwise, Select, constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type, with_side
from tilewright.layout.linear import log2
from tilewright.tile import ops
from tilewright.tile.contraction import Contract
from tilewright.tile.function import Function

STAGE_BYTES = 16 * 1024
"""On an H100, float32 in tiles of 128 x 128 gets 48 TFLOP/s with such stages, and 37 with a quarter of them."""
MOST_STEPS = 256 * MOST_UNROLLED_FMAS
"""Of arithmetic in an iteration, for two warpgroups."""
FLOAT64_DEPTH = 32
"""The tensor cores idle while an iteration loads its first fragments. On an H100, tiles of 128 x 128 get 63 TFLOP/s
at this depth, and 61 at half of it."""


def merge_k_tiles(function: Function, context: Context) -> None:
    for loop in Program(function).all(For):
        matmuls = [op for op in loop.body.ops if isinstance(op, ops.Mma)]
        if not matmuls or any(op.sides for op in matmuls):  # Those have a real depth of their own.
            continue
        room = _room(context, loop, matmuls)
        if loop.constant_range is not None:
            room = min(room, len(loop.constant_range[:room]))
        if room < 2:
            continue
        program = Program(function)
        axes = depth_axes(program, loop)
        if isinstance(axes, dict) and _only_steps_along(program, loop, axes) and context.allows("merged_k_tiles", loop):
            _merge(program.blocks[loop], loop, axes, 1 << log2(room))
            context.explain(loop, f"it takes {1 << log2(room)} of its K tiles at a time")


def _room(context: Context, loop: For, matmuls: list[ops.Mma]) -> int:
    """How many of the loop's K tiles are worth taking at a time."""
    size = max(loaded_bytes(loop), 1)
    if all(isinstance(op, Contract) or op.a.dtype is float32 for op in matmuls):
        return min(STAGE_BYTES // size, MOST_STEPS // sum(map(_steps, matmuls)))
    if context.target.has(Feature.WIDE_FP64_MMA) and all(op.a.dtype is float64 for op in matmuls):
        deepest = max(op.a.shape[-1] for op in matmuls)
        return min(int(context.shared_bytes / STAGES_OF_ROOM) // size, FLOAT64_DEPTH // deepest)
    return 1


def _steps(op: ops.Mma) -> int:
    each = sum(isinstance(step, Elementwise | Select) for step in op.body.ops) if isinstance(op, Contract) else 1
    return op.acc.size * op.a.shape[-1] * max(each, 1)


def _only_steps_along(program: Program, loop: For, axes: dict[Value, int]) -> bool:
    """Whether the loop counts from zero, and its index only chooses the tiles that it loads along `axes`."""
    if (constant_of(loop.start), constant_of(loop.step)) != (0, 1):
        return False
    if any(isinstance(tile.op, ops.Iota | ops.Gather) for tile in axes):
        return False
    loads = {tile.op: axis for tile, axis in axes.items() if isinstance(tile.op, ops.Load)}
    steps_along = all(op.index[axis] is loop.index and op.index.count(loop.index) == 1 for op, axis in loads.items())
    return steps_along and not any(op.sides for op in loads) and set(program.users.get(loop.index, ())) == set(loads)


def _merge(outer: Block, loop: For, axes: dict[Value, int], factor: int) -> None:
    """A copy of the loop takes the whole groups of tiles, and the loop itself what is left."""
    twins: dict[Value, Value] = {}
    body = loop.body.clone(twins)
    for tile, axis in axes.items():
        twin = twins[tile]
        twin.type = Type(tile.dtype, with_side(tile.shape, axis, factor * tile.shape[axis]))
        if isinstance(twin.op, ops.Load):
            twin.op.steps = with_side(twin.op.steps, axis, twin.shape[axis])
    with before(outer, loop) as b:
        groups = b.apply("floordiv", b.apply("max", loop.stop, 0), factor)
        merged = For(loop.start, groups, loop.step, loop.initial, body)
        loop.initial = b.emit(merged, *(result.type for result in loop.results))
        loop.start = b.apply("mul", groups, factor)
