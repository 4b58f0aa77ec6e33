"""Finishing a row's fold while the tensor cores work, if the next product does not need it.

The last steps of a fold are shuffles, each of which waits for the one before.
"""

from dataclasses import replace

from tilewright.gpu.survey import Survey, commutes
from tilewright.gpu.tiling import suits_wgmma
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.tile import ops

QUAD = 4  # the lanes that share a row of a product; each has two neighbouring columns of every eight


def postpone_folds(survey: Survey) -> list[Op]:
    """Rewrites the survey's function in place, and gives the folds that now end after a product."""
    fed = survey.downstream({op.result for op in survey.mmas})
    postponed: list[Op] = []
    for product in survey.mmas:
        if product.a in fed and suits_wgmma(product) and survey.in_loop(product):
            block = survey.blocks[product]
            for op in block.ops[: block.ops.index(product)]:
                if isinstance(op, ops.Reduce) and _folds_rows(op, product.a, fed) and _postpone(block, op, product):
                    postponed.append(op)
    return postponed


def _folds_rows(op: ops.Reduce, like: Value, fed: set[Value]) -> bool:
    (tile, *others) = op.sources
    is_wide = tile.shape == like.shape and len(tile.shape) == 2 and tile.shape[1] > 2 * QUAD
    return is_wide and tile in fed and op.axis == 1 and not others and commutes(op)


def _postpone(block: Block, fold: ops.Reduce, product: Op) -> bool:
    start, end = block.ops.index(fold), block.ops.index(product) + 1
    late: list[Op] = [fold]
    for op in block.ops[start + 1 : end]:
        if any(operand.op in late for inner in op.walk() for operand in inner.operands()):
            late.append(op)
    small = (op.effect is Effect.NONE and not op.regions() and op.result.size <= fold.result.size for op in late[1:])
    if product in late or not all(small):
        return False

    b, (tile,) = Builder(Block()), fold.sources
    b.loc, (rows, columns) = fold.loc, tile.shape
    tile = b.value(ops.Reshape(tile), tile.dtype, (rows, columns // (2 * QUAD), QUAD, 2))
    for axis in (1, 3):
        shape = tuple(1 if i == axis else side for i, side in enumerate(tile.shape))
        tile = b.value(replace(fold, sources=(tile,), axis=axis, body=fold.body.clone({})), tile.dtype, shape)
    fold.sources = (b.value(ops.Reshape(tile), tile.dtype, (rows, QUAD)),)
    block.ops[start:end] = b.block.ops + [op for op in block.ops[start:end] if op not in late] + late
    return True
