"""Finds the atomics that can update many elements with one instruction.

The tile IR gives every atomic an index for each element, even `atomic_store_add`. One whose result is unused and whose
indices cover a whole tile gets the addresses of a tiled store instead, so that `select_stores` can hand it to TMA:

    %at = g.elements_at %c [128 * i + rows, 256 * j + columns]      becomes      %at = g.tile_at %c [i, j]

Other sums of floats move up to 16 bytes at a time. Either way, each element is still updated atomically by itself.
"""

from dataclasses import replace

from tilewright.core.dtypes import bfloat16, float16, float32
from tilewright.gpu.analysis import tma
from tilewright.gpu.analysis.contiguity import footprint_of
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Addresses
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Shape
from tilewright.layout import linear
from tilewright.tile import ops

VECTOR_TYPES = (float32, float16, bfloat16)
"""What `atom` and `red` add in vectors."""


def widen_atomics(module: Module, context: Context) -> None:
    program = Program(module)
    atomics = [op for op in program.all(g.Atomic) if op.at.size > 1 and not op.array.multicast]
    if not atomics:
        return
    from_matmuls = program.downstream(op.result for op in major_matmuls(program))
    for op in atomics:
        suits_tma = op.update in from_matmuls and context.allows("tma_reductions", op)
        if suits_tma and (reason := tma.reduction_obstacle(op) or _address_as_tile(program, op)):
            context.explain(op, f"no TMA: {reason}")
        footprint = op.where.footprint
        is_sum = op.function == "add" and op.update.dtype in VECTOR_TYPES
        if is_sum and footprint.vector and context.allows("vector_atomics", op):
            op.vector = footprint.order[: footprint.vector]
    remove_dead(module.body)


def _address_as_tile(program: Program, op: g.Atomic) -> str | None:
    """Gives the atomic a `g.tile_at` for its addresses, or says why it cannot have one."""
    where = op.where
    assert isinstance(where, g.ElementsAt)
    shape = _covered_shape(program, where)
    if shape is None:
        return "its indices are not known to cover one whole tile of the array"
    if where.mask and any(step != 0 for step in program.facts[where.mask].steps):
        return "its mask may differ between elements"

    with before(program.blocks[op], op) as b:
        firsts = FirstElements(b)
        starts, when = [firsts.of(index) for index in where.indices], where.mask and firsts.of(where.mask)
        if not all(starts) or (where.mask and not when):
            return "where its tile starts is not computed from scalars"
        index = tuple(b.apply("shr", start, linear.log2(side)) for start, side in zip(filter(None, starts), shape))
        if op.update.shape != shape:
            op.update = b.value(ops.Reshape(op.update), op.update.dtype, shape)
        footprint = footprint_of(ops.Store(where.view, index, shape, op.update, where.checked), program.facts)
        tile_at = g.TileAt(where.view, index, shape, footprint, where.checked)
        (op.at,), op.when = b.emit(tile_at, Addresses(op.update.dtype, shape)), when
    return None


def _covered_shape(program: Program, where: g.ElementsAt) -> Shape | None:
    """The shape of the tile that the indices count through in order, if it starts at a multiple of that shape."""
    known = [program.facts[index] for index in where.indices]
    shape = tuple(1 << sum(step != 0 for step in each.steps) for each in known)
    if len(linear.index_bits(shape)) != len(linear.index_bits(where.result.shape)):
        return None
    for axis, (index, each) in enumerate(zip(where.indices, known)):
        counts_in_order = each.steps == linear.coordinate(shape, axis)
        if not counts_in_order or each.divisor % shape[axis] or index.dtype is not where.array.extents[axis].dtype:
            return None
    return shape


class FirstElements:
    """Computes the first element of a tile as a scalar, by repeating on scalars the arithmetic that made the tile."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._found: dict[Value, Value | None] = {}

    def of(self, tile: Value) -> Value | None:
        if tile not in self._found:
            self._found[tile] = self._compute(tile)
        return self._found[tile]

    def _compute(self, tile: Value) -> Value | None:
        b, op = self.b, tile.op
        if tile.size == 1:
            return b.value(ops.Reshape(tile), tile.dtype) if tile.shape else tile
        if isinstance(op, Constant | ops.Iota):
            return b.constant(op.value if isinstance(op, Constant) else 0, tile.dtype)
        if isinstance(op, ops.Broadcast | ops.Reshape | ops.Permute):
            return self.of(op.source)
        if isinstance(op, Elementwise | Cast | Select):
            scalars = {operand: first for operand in op.operands() if (first := self.of(operand))}
            if scalars.keys() == set(op.operands()):
                twin = replace(op)
                twin.substitute(scalars)
                return b.value(twin, tile.dtype)
        return None
