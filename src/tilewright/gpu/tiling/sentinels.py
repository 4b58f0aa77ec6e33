"""Turns `where(inside, index, -1)`, which hides that elements are consecutive, into a mask.

The sentinel may be any scalar. Whether it lies outside the array is tested when the kernel runs.
"""

from dataclasses import replace

from tilewright.gpu.analysis.contiguity import footprint_of
from tilewright.gpu.analysis.matmuls import feeds_matmul
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir.ops import in_place_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Constant, Select
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value, types_of
from tilewright.tile import ops
from tilewright.tile.function import Function


def mask_sentinels(function: Function, context: Context) -> None:
    program = Program(function)
    for op in program.ops:
        if not isinstance(op, ops.Gather | ops.Scatter) or not op.checked:
            continue
        axis = next((axis for axis, index in enumerate(op.indices) if _hides_a_run(program, index)), None)
        if axis is None or footprint_of(op, program.facts).run:
            continue
        if isinstance(op, ops.Gather) and feeds_matmul(program, op.result):
            context.explain(op, "its index's `where` stays: under a branch, it could not be pipelined")
        elif context.allows("sentinels", op):
            _branch_on_sentinel(program.blocks[op], op, axis)
            context.explain(op, "its index's `where` acts as a mask, if what it puts there is outside the array")


def _hides_a_run(program: Program, index: Value) -> bool:
    if not isinstance(index.op, Select):
        return False
    filler = origin(index.op.if_false).op
    is_scalar = isinstance(filler, Constant) or (isinstance(filler, ops.Broadcast) and filler.source.size == 1)
    return is_scalar and 1 in program.facts[index.op.if_true].steps


def _branch_on_sentinel(block: Block, op: ops.Gather | ops.Scatter, axis: int) -> None:
    select, b = op.indices[axis].op, Builder(Block())
    assert isinstance(select, Select)
    b.loc = op.loc
    sentinel, extent = _scalar(b, select.if_false), op.array.extents[axis]
    wide = max(sentinel.dtype, extent.dtype, key=lambda dtype: dtype.bytes)
    sentinel, extent = b.cast(sentinel, wide), b.cast(extent, wide)
    is_outside = b.apply("or", b.apply("lt", sentinel, 0), b.apply("le", extent, sentinel))

    mask = b.apply("and", op.mask, select.condition) if op.mask else select.condition
    masked = replace(op, indices=(*op.indices[:axis], select.if_true, *op.indices[axis + 1 :]), mask=mask)
    types = types_of(op.results)
    b.if_(is_outside, lambda: b.emit(masked, *types), lambda: b.emit(replace(op), *types))
    in_place_of(op, b.block.ops[-1])
    position = block.ops.index(op)
    block.ops[position : position + 1] = b.block.ops


def _scalar(b: Builder, tile: Value) -> Value:
    """The one value that fills `tile`."""
    filler = origin(tile).op
    if isinstance(filler, Constant):
        return b.constant(filler.value, tile.dtype)
    assert isinstance(filler, ops.Broadcast)
    return b.value(ops.Reshape(filler.source), tile.dtype) if filler.source.shape else filler.source
