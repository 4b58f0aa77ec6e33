"""Which matmuls the tensor cores can scale themselves.

`mma_scaled` reaches the tile IR as a matmul of bfloat16 tiles, each the product of narrow elements and their scales:

    %wide   = cast %elements                      # of 4 or 8 bits
    %spread = broadcast (cast %scales)            # along K, with reshapes and transpositions anywhere
    %a      = cast (map mul [%wide, %spread])

All of those steps are exact, so a block-scaled instruction sums the same products.
"""

from typing import NamedTuple

from tilewright.core.dtypes import bfloat16, float32
from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.instructions import SCALED_DEPTH_BYTES, SCALED_RUNS, is_oversized
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Elementwise
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.tile import ops
from tilewright.tile.contraction import Contract

DEPTH_AXES = {"a": -1, "b": -2}


class Factor(NamedTuple):
    """A tile that, reshaped to `shape` and with each element repeated along each axis, has an operand's shape."""

    tile: Value
    shape: Shape
    is_transposed: bool = False  # whether `tile` has the last two of those axes in the other order


class ScaledOperand(NamedTuple):
    elements: Factor
    scales: Factor
    run: int  # the elements along K that share a scale, in the instruction
    widened: set[Value]  # the tiles on the way to the operand, which the instruction does without


def scaled_operands(op: ops.Mma) -> dict[str, ScaledOperand] | str | None:
    """The operands by name, or why no instruction takes them. None if they are not made of narrow floats at all."""
    if isinstance(op, Contract) or op.a.dtype is not bfloat16:
        return None
    if not (_has_narrow_factor(op.a) and _has_narrow_factor(op.b)):
        return None
    operands = {}
    for name, axis in DEPTH_AXES.items():
        found = _as_scaled(getattr(op, name), axis)
        if isinstance(found, str):
            return found
        operands[name] = found
    left, right = ((each.elements.tile.dtype, each.scales.tile.dtype) for each in operands.values())
    if left != right:
        return "its operands, or their scales, differ in type"
    depth = SCALED_DEPTH_BYTES * 8 // left[0].bitwidth
    if op.multiplied[-1] % depth:
        return f"K is not a multiple of {depth}"
    if is_oversized(op):
        return "its tiles are far too large"
    return operands


def tiles_scaled_away(program: Program, context: Context) -> set[Value]:
    """The tiles that `scale_blocks` will remove, and that so take no registers."""
    if not context.target.has(Feature.BLOCK_SCALING) or context.obstacle("block_scaling"):
        return set()
    found = (scaled_operands(op) for op in program.all(ops.Mma))
    operands = (operand for each in found if isinstance(each, dict) for operand in each.values())
    return {tile for operand in operands for tile in operand.widened}


def _is_narrow(tile: Value) -> bool:
    return tile.dtype.is_float and tile.dtype.bitwidth <= 8


def _has_narrow_factor(tile: Value) -> bool:
    match tile.op:
        case Cast(source) | ops.Reshape(source) | ops.Broadcast(source) | ops.Permute(source) if not _is_narrow(tile):
            return _has_narrow_factor(source)
        case Elementwise("mul", factors):
            return any(_is_narrow(_source(each, (), set())[0]) for each in factors)
    return _is_narrow(tile)


def _as_scaled(operand: Value, axis: int) -> ScaledOperand | str:
    widened: set[Value] = set()
    product, bits = _source(operand, linear.index_bits(operand.shape), widened)
    if not isinstance(product.op, Elementwise) or product.op.function != "mul":
        return "an operand is not the product of two tiles"
    widened.add(product)
    sources = [_source(each, bits, widened) for each in product.op.args]
    if not all(_is_narrow(tile) for tile, _ in sources):
        return "an operand's elements or scales are constants, or wider than 8 bits"
    factors = [_as_factor(tile, bits, operand.shape) for tile, bits in sources]
    if not (factors[0] and factors[1]):
        return "an operand's elements are reordered, or repeated along only some of its batch axes"

    scales, elements = sorted((factors[0], factors[1]), key=lambda factor: factor.shape[axis])
    types, shared_by = (elements.tile.dtype, scales.tile.dtype), operand.shape[axis] // scales.shape[axis]
    run = SCALED_RUNS.get(types)
    if run is None or shared_by < run:
        return f"no instruction takes {types[0]} with a scale of {types[1]} for every {shared_by} elements"
    if elements.shape[axis] < operand.shape[axis]:
        return "an operand's elements are repeated along K"
    return ScaledOperand(elements, scales, run, widened)


def _source(tile: Value, bits: Bases, passed: set[Value]) -> tuple[Value, Bases]:
    """The first tile behind exact casts and changes of shape, and what becomes of the index bits `bits` in it."""
    while tile.dtype in (bfloat16, float32) and isinstance(tile.op, Cast | Reindexing | ops.Broadcast):
        if isinstance(tile.op, ops.Broadcast):
            bits = linear.compose(linear.project(tile.shape, tile.op.source.shape), bits)
        elif isinstance(tile.op, ops.Permute):
            bits = linear.compose(linear.unpermute(tile.op.source.shape, tile.op.axes), bits)
        passed.add(tile)
        tile = tile.op.source
    return tile, bits


def _as_factor(tile: Value, bits: Bases, shape: Shape) -> Factor | None:
    """`bits` maps an index into `shape` to one into `tile`. Along each axis, only neighbours may share an element."""
    images = [linear.compose(bits, axis) for axis in linear.axis_bits(shape)]
    kept = [linear.without(image, ()) for image in images]
    if any(image[len(image) - len(bases) :] != bases for image, bases in zip(images, kept)):
        return None
    *batch, rows, columns = kept
    for is_transposed, inner in (False, columns + rows), (True, rows + columns):
        if sum(reversed(batch), inner) == linear.index_bits(tile.shape):
            return Factor(tile, tuple(1 << len(bases) for bases in kept), is_transposed)
    return None
