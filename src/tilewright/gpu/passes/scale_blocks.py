"""Gives the tensor cores a matmul's narrow elements and their scales, in place of the products of the two.

Four-bit elements go in pairs along K. The instruction's fragments of such bytes are those of any 8-bit matmul, so the
later passes treat both alike, and bytes that the kernel has only unpacked are read as they lie in their stage.
"""

from tilewright.core.dtypes import float4_e2m1fn, uint8
from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.scaling import DEPTH_AXES, Factor, ScaledOperand, scaled_operands
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.transpose_chains import transposed
from tilewright.ir.arith import Bitcast
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Shape, with_side
from tilewright.tile import ops


def scale_blocks(module: Module, context: Context) -> None:
    if not module.target.has(Feature.BLOCK_SCALING):
        return
    program = Program(module)
    for op in program.all(ops.Mma):
        operands = scaled_operands(op)
        if isinstance(operands, str):
            context.explain(op, f"no block scaling: {operands}")
        elif operands and context.allows("block_scaling", op):
            with instead_of(program.blocks[op], op) as b:
                b.block.ops.append(g.in_place_of(op, _scaled_matmul(b, op, operands)))
    remove_dead(module.body)


def _scaled_matmul(b: Builder, op: ops.Mma, operands: dict[str, ScaledOperand]) -> g.ScaledMma:
    elements, scales = [], []
    for name, operand in operands.items():
        shape = getattr(op, name).shape
        axis = len(shape) + DEPTH_AXES[name]
        runs = with_side(shape, axis, shape[axis] // operand.run)
        scales.append(_repeated(b, _shaped(b, operand.scales), runs))
        tile = _shaped(b, operand.elements)
        if tile.dtype is float4_e2m1fn:
            tile, shape = _in_pairs(b, tile, axis), with_side(shape, axis, shape[axis] // 2)
        elements.append(_repeated(b, tile, shape))
    left, right = elements
    per_byte = op.a.shape[-1] // left.shape[-1]
    sides = op.sides and (*op.sides[:-1], op.sides[-1] // per_byte)
    return g.ScaledMma(left, right, op.acc, sides=sides, scales=tuple(scales))


def _shaped(b: Builder, factor: Factor) -> Value:
    if not factor.is_transposed:
        return _reshaped(b, factor.tile, factor.shape)
    *batch, rows, columns = factor.shape
    return transposed(b, _reshaped(b, factor.tile, (*batch, columns, rows)))


def _repeated(b: Builder, tile: Value, shape: Shape) -> Value:
    """Repeats each element along each axis, to fill `shape`."""
    if tile.shape == shape:
        return tile
    single = tuple(count for side in tile.shape for count in (side, 1))
    repeated = tuple(count for side, whole in zip(tile.shape, shape) for count in (side, whole // side))
    return _reshaped(b, b.value(ops.Broadcast(_reshaped(b, tile, single)), tile.dtype, repeated), shape)


def _in_pairs(b: Builder, tile: Value, axis: int) -> Value:
    """Bytes, each of which holds two neighbours along `axis`: the last, or the one before it."""
    if axis < len(tile.shape) - 1:
        return transposed(b, _in_pairs(b, transposed(b, tile), axis + 1))
    flat = _reshaped(b, tile, (tile.size,))
    packed = b.bitcast(flat.op.source if isinstance(flat.op, Bitcast) else flat, uint8)
    return _reshaped(b, packed, with_side(tile.shape, axis, tile.shape[axis] // 2))


def _reshaped(b: Builder, tile: Value, shape: Shape) -> Value:
    while tile.shape != shape and isinstance(tile.op, ops.Reshape):
        tile = tile.op.source
    return tile if tile.shape == shape else b.value(ops.Reshape(tile), tile.dtype, shape)
