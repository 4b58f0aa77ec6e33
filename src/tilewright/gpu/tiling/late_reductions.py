"""Finishes a row's reduction while the tensor cores work, if the next matmul does not need it.

The last steps of a reduction are shuffles, each of which waits for the one before. So it is split: the part within a
thread stays where it is, and the part between lanes moves behind the matmul.

Where the matmuls are too short to hide another warpgroup's arithmetic, the part within a thread moves too. On an H100
that takes attention in tiles of 128 x 128 from 427 to 460 TFLOP/s for heads of 64, and from 573 to 601 for heads of 96.
"""

from dataclasses import replace

from tilewright.gpu.analysis.matmuls import is_chained, waits_for_matmul
from tilewright.gpu.analysis.program import Program, commutes
from tilewright.gpu.analysis.registers import MOST_REORDERED_WORDS, peak_words
from tilewright.gpu.instructions import wgmma_obstacle
from tilewright.gpu.ir.editing import before
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Block, Effect, Op
from tilewright.ir.types import with_side
from tilewright.tile import ops
from tilewright.tile.function import Function

QUAD = 4
"""The lanes that share a row of an accumulator. Each has two neighbouring columns of every eight."""

TURN_ROWS = 128
"""Two warpgroups share these, and take turns. One alone, or three, have no registers to keep the tile longer."""

HIDING_BYTES = 256
"""A row of the result, counted in the operands' type, from which the matmuls take as long as a softmax between them.
There, with heads of 128 in 16 bits, moving the whole reduction loses 2%."""


def postpone_reductions(function: Function, context: Context) -> None:
    program = Program(function)
    for matmul in program.all(ops.Mma):
        if wgmma_obstacle(matmul) or not program.loop_around(matmul) or not is_chained(program, matmul):
            continue
        block = program.blocks[matmul]
        for op in block.ops[: block.ops.index(matmul)]:
            if isinstance(op, ops.Reduce) and _reduces_rows(program, op, matmul):
                movable = _with_dependents(block, op, matmul)
                if movable and context.allows("late_reductions", op):
                    within_threads = _split(block, op)
                    _move_behind(block, movable, matmul)
                    if _is_outlasted(function, matmul):
                        _try_to_move(function, block, within_threads + movable, matmul)
                    context.explain(op, "finished while the next matmul runs")


def _reduces_rows(program: Program, op: ops.Reduce, matmul: ops.Mma) -> bool:
    """Whether `op` works along the rows of something that has the layout of the left operand."""
    tile, *others = op.sources
    is_wide = tile.shape == matmul.a.shape and len(tile.shape) == 2 and tile.shape[1] > 2 * QUAD
    return is_wide and op.axis == 1 and not others and commutes(op) and waits_for_matmul(program, matmul, tile)


def _with_dependents(block: Block, reduce: ops.Reduce, matmul: Op) -> list[Op] | None:
    """The reduction and what needs it before the matmul, if all of that is small and may move behind the matmul."""
    late: list[Op] = [reduce]
    for op in block.ops[block.ops.index(reduce) + 1 : block.ops.index(matmul) + 1]:
        if any(operand.op in late for inner in op.walk() for operand in inner.operands()):
            is_small = op.effect is Effect.NONE and not op.regions() and op.result.size <= reduce.result.size
            if op is matmul or not is_small:
                return None
            late.append(op)
    return late


def _split(block: Block, reduce: ops.Reduce) -> list[Op]:
    """Leaves `reduce` the part between lanes. Gives the operations that now do the rest."""
    with before(block, reduce) as b:
        (tile,) = reduce.sources
        rows, columns = tile.shape
        tile = b.value(ops.Reshape(tile), tile.dtype, (rows, columns // (2 * QUAD), QUAD, 2))
        for axis in (1, 3):
            shape = with_side(tile.shape, axis, 1)
            tile = b.value(replace(reduce, sources=(tile,), axis=axis, body=reduce.body.clone({})), tile.dtype, shape)
        reduce.sources = (b.value(ops.Reshape(tile), tile.dtype, (rows, QUAD)),)
    return b.block.ops


def _is_outlasted(function: Function, matmul: ops.Mma) -> bool:
    """Whether two warpgroups take turns, and each one's arithmetic takes longer than the other's matmuls."""
    rows, columns, _ = matmul.multiplied
    has_the_registers = (function.hints.occupancy or 1) == 1
    return rows == TURN_ROWS and has_the_registers and columns * matmul.a.dtype.bytes < HIDING_BYTES


def _try_to_move(function: Function, block: Block, late: list[Op], matmul: Op) -> None:
    """The reduced tile then stays in registers beside the operand that is made of it, if both fit."""
    earlier = block.ops
    _move_behind(block, late, matmul)
    if peak_words(Program(function)) > MOST_REORDERED_WORDS:
        block.ops = earlier


def _move_behind(block: Block, late: list[Op], matmul: Op) -> None:
    rest = [op for op in block.ops if op not in late]
    place = rest.index(matmul) + 1
    block.ops = [*rest[:place], *late, *rest[place:]]
