"""Finishes a row's reduction while the tensor cores work, if the next matmul does not need it.

The last steps of a reduction are shuffles, each of which waits for the one before. So it is split: the part within a
thread stays where it is, and the part between lanes moves behind the matmul.
"""

from dataclasses import replace

from tilewright.gpu.analysis.matmuls import is_chained, waits_for_matmul
from tilewright.gpu.analysis.program import Program, commutes
from tilewright.gpu.instructions import wgmma_obstacle
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Effect, Op
from tilewright.tile import ops
from tilewright.tile.function import Function

QUAD = 4
"""The lanes that share a row of an accumulator. Each has two neighbouring columns of every eight."""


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
                    _postpone(block, op, movable, matmul)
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


def _postpone(block: Block, reduce: ops.Reduce, late: list[Op], matmul: Op) -> None:
    b, (tile,) = Builder(Block()), reduce.sources
    b.loc = reduce.loc
    rows, columns = tile.shape
    tile = b.value(ops.Reshape(tile), tile.dtype, (rows, columns // (2 * QUAD), QUAD, 2))
    for axis in (1, 3):
        shape = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
        tile = b.value(replace(reduce, sources=(tile,), axis=axis, body=reduce.body.clone({})), tile.dtype, shape)
    reduce.sources = (b.value(ops.Reshape(tile), tile.dtype, (rows, QUAD)),)

    start, end = block.ops.index(reduce), block.ops.index(matmul) + 1
    block.ops[start:end] = b.block.ops + [op for op in block.ops[start:end] if op not in late] + late
