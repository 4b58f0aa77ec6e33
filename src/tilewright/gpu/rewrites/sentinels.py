"""Turning `where(inside, index, -1)`, which hides that elements are consecutive, into a mask.

The sentinel may be any scalar. Whether it lies outside the array is tested when the kernel runs.
"""

from dataclasses import replace

from tilewright.gpu.survey import Survey, origin
from tilewright.ir.arith import Constant, Select
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value, types_of
from tilewright.tile import ops


def mask_sentinels(survey: Survey) -> list[Op]:
    """Rewrites the survey's function in place, and gives the accesses that it changed."""
    changed: list[Op] = []
    for op, footprint in survey.footprints.items():
        if not isinstance(op, ops.Gather | ops.Scatter) or not op.checked or footprint.run:
            continue
        if isinstance(op, ops.Gather) and survey.mmas:  # under a branch, it could not be loaded ahead
            continue
        for axis, index in enumerate(op.indices):
            if isinstance(index.op, Select) and _rewrite(survey, op, axis, index.op):
                changed.append(op)
                break
    return changed


def _rewrite(survey: Survey, op: ops.Gather | ops.Scatter, axis: int, select: Select) -> bool:
    inside, index, other = select.operands()
    b = Builder(Block())
    b.loc = op.loc
    if 1 not in survey.facts[index].steps or (sentinel := _scalar(b, other)) is None:
        return False
    extent = op.array.extents[axis]
    wide = max(sentinel.dtype, extent.dtype, key=lambda dtype: dtype.bytes)
    sentinel, extent = b.cast(sentinel, wide), b.cast(extent, wide)
    outside = b.apply("or", b.apply("lt", sentinel, 0), b.apply("le", extent, sentinel))
    mask = b.apply("and", op.mask, inside) if op.mask else inside
    masked = replace(op, indices=(*op.indices[:axis], index, *op.indices[axis + 1 :]), mask=mask)
    types = types_of(op.results)
    b.if_(outside, lambda: b.emit(masked, *types), lambda: b.emit(replace(op), *types))
    branch = b.block.ops[-1]
    branch.results = op.results
    for result in op.results:
        result.op = branch
    block = survey.blocks[op]
    position = block.ops.index(op)
    block.ops[position : position + 1] = b.block.ops
    return True


def _scalar(b: Builder, tile: Value) -> Value | None:
    """The one value that fills `tile`, if that is plain to see."""
    match origin(tile).op:
        case Constant(value):
            return b.constant(value, tile.dtype)
        case ops.Broadcast(source) if source.size == 1:
            return b.value(ops.Reshape(source), tile.dtype) if source.shape else source
    return None
