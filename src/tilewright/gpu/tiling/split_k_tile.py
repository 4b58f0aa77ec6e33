"""Splits the K tile of a matmul loop, so that more pipeline stages fit in shared memory.

The loop then takes twice the iterations, over operands of half the depth. A depth of odd x 2^k is first split by its
odd factor: 192 gives three of 64, whose rows are as wide in memory, where two of 96 would take TMA twice the boxes.
"""

import math
from collections.abc import Iterator

from tilewright.core.dtypes import unsigned
from tilewright.gpu.analysis.axes import WHOLE, Tie, classes, ties
from tilewright.gpu.analysis.program import Program, is_load
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.parts import can_cut, real_side, take_part
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.layout.linear import twos
from tilewright.tile import ops
from tilewright.tile.function import Function

STAGES_OF_ROOM = 3.5
"""Three stages keep the tensor cores fed, where two lose a third of the speed. The half is for staging stores."""
SHALLOWEST = 32
"""Elements: two instructions deep, for 16-bit operands."""


def split_k_tiles(function: Function, context: Context) -> None:
    largest_stage = context.shared_bytes / STAGES_OF_ROOM
    for loop in Program(function).all(For):
        while loaded_bytes(loop) > largest_stage and any(isinstance(op, ops.Mma) for op in loop.body.ops):
            if len(loop.carried) > sum(isinstance(op, ops.Mma) for op in loop.body.ops):
                break  # It carries more than sums, as attention does, and each of its operands has its own pipeline.
            program = Program(function)
            axes = _axes_to_split(program, loop)
            if isinstance(axes, str):
                context.explain(loop, f"its K tile is not split, though three stages may not fit: {axes}")
                break
            if not context.allows("split_k_tile", loop):
                break
            _multiply_iterations(program.blocks[loop], loop, axes, _parts(loop, axes))
            context.explain(loop, "its K tile is split, so that three stages fit in shared memory")


def loaded_bytes(loop: For) -> int:
    loads = [op for op in loop.body.ops if is_load(op)]
    shapes = (op.accessed if isinstance(op, ops.Load) else op.result.shape for op in loads)
    return sum(math.prod(shape) * op.result.dtype.bytes for op, shape in zip(loads, shapes))


def depth_axes(program: Program, loop: For) -> dict[Value, int] | str:
    """The axes that the loop's matmuls sum along, or why they cannot be cut or joined."""
    body = loop.body.ops
    matmuls = [op for op in body if isinstance(op, ops.Mma)]
    sums = {(op.acc, op.result) for op in matmuls}
    if sums != set(zip(loop.carried, loop.updated)) or any(len(program.users[v]) > 1 for pair in sums for v in pair):
        return "the loop does more than add up matmuls"
    if any((op.regions() and op not in matmuls) or op.effect not in (Effect.NONE, Effect.READ) for op in body):
        return "the loop has branches, reductions or stores"
    if loop.index.dtype.bitwidth < 32:
        return "the loop's index is too narrow to count further"

    def ties_but_for_depth(op: Op) -> Iterator[Tie]:
        return (tie for tie in ties(op) if op not in matmuls or tie[1] != WHOLE)

    depths = [axis for op in matmuls for axis in ((op.a, len(op.a.shape) - 1), (op.b, len(op.b.shape) - 2))]
    pairs = [(depths[0], depth) for depth in depths] + [tie for op in body for tie in ties_but_for_depth(op)]
    found = next(axes for axes in classes(pairs) if depths[0] in axes)
    axes = dict(found)
    if WHOLE in found or len(axes) < len(found) or any(op.result in axes for op in matmuls):
        return "something moves elements along K"
    if any(tile.op not in body for tile in axes):
        return "an operand comes from outside the loop"
    return axes


def _axes_to_split(program: Program, loop: For) -> dict[Value, int] | str:
    body, axes = loop.body.ops, depth_axes(program, loop)
    if isinstance(axes, str):
        return axes
    if any(tile.shape[axis] <= SHALLOWEST for tile, axis in axes.items()):
        return "it is shallow already"
    if (real_side(body, axes) or 0) % SHALLOWEST:
        return f"its depth is not a multiple of {SHALLOWEST}"
    if not can_cut(body, axes, _parts(loop, axes)):
        return "its operands are not all loaded as tiles of its depth"
    return axes


def _parts(loop: For, axes: dict[Value, int]) -> int:
    """The odd factor of a padded depth, and else two."""
    depth = real_side(loop.body.ops, axes)
    return depth >> twos(depth) if depth else 2


def _multiply_iterations(outer: Block, loop: For, axes: dict[Value, int], parts: int) -> None:
    """Counts the parts from zero. The arithmetic is unsigned, so that no range of the index overflows it."""
    before, inside = Builder(Block()), Builder(Block())
    before.loc = inside.loc = loop.loc
    counter, wide = Value(loop.index.type, name="step"), unsigned(loop.index.dtype.bitwidth)
    length = before.cast(before.apply("sub", before.apply("max", loop.start, loop.stop), loop.start), wide)
    iterations = before.cast(before.apply("cdiv", length, before.cast(loop.step, wide)), counter.dtype)

    iteration = inside.apply("shr", counter, 1) if parts == 2 else inside.apply("div", counter, parts)
    index = inside.apply("add", loop.start, inside.apply("mul", iteration, loop.step))
    for op in loop.body.ops:
        op.substitute({loop.index: index})
    number = inside.apply("and", counter, 1) if parts == 2 else inside.apply("rem", counter, parts)
    take_part(loop.body, axes, number, parts)
    loop.body.args = (counter, *loop.carried)
    loop.body.ops[:0] = inside.block.ops
    loop.start, loop.step = before.constant(0, counter.dtype), before.constant(1, counter.dtype)
    loop.stop = before.apply("mul", iterations, parts)
    position = outer.ops.index(loop)
    outer.ops[position:position] = before.block.ops
