"""Keeps a table of up to 32 numbers in the lanes of each warp, so that a gather from it is a shuffle.

    weights = ct.gather(levels, codes & 15)

The table is loaded once, and `g.look_up` takes the codes straight out of their words. No element needs an address or
a test of its bounds. Entries that lie outside the array are its padding, as they would have been.
"""

from tilewright.core.dtypes import DType, int32, uint8
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.bit_fields import BYTE, BitFields, Tracer
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.ranges import Ranges
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Footprint
from tilewright.gpu.ir.editing import after, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Addresses
from tilewright.gpu.options import Context
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.layout import linear
from tilewright.layout.registers import LANE_BITS
from tilewright.tile import ops


def look_up_tables(module: Module, context: Context) -> None:
    program = Program(module)
    gathers = {op: index for op in program.all(g.Load) if (index := _index_into_table(program, op))}
    if not gathers:
        return
    tracer, ranges = Tracer(), Ranges(program.ops)
    for op, index in gathers.items():
        for codes in filter(None, (tracer.fields(index), BitFields.within(index, ranges[index]))):
            is_small = codes.range and codes.range.fits(int32) and codes.width <= LANE_BITS
            places = codes.within_bytes() if is_small else None
            if places and context.allows("table_lookups", op):
                with after(program.blocks[op.array], op.array) as b:
                    b.loc = op.loc
                    table = _load_table(b, op, codes)
                with instead_of(program.blocks[op], op) as b:
                    look_up = g.LookUp(codes.source, *places, codes.width, uint8, table=table)
                    b.block.ops.append(g.in_place_of(op, look_up))
                context.explain(op, f"a table of {table.size} entries, held by each warp's lanes and read by shuffles")
                break
    remove_dead(module.body)


def _index_into_table(program: Program, op: g.Load) -> Value | None:
    """If `op` gathers by data from a vector that does not change, and so may be read at any time."""
    where = op.where
    if not isinstance(where, g.ElementsAt) or len(where.indices) != 1 or where.mask or op.order is not MemoryOrder.WEAK:
        return None
    (index,) = where.indices
    if index.size == 1 or index in program.rematerialised or not _fits_a_shuffle(op.result.dtype):
        return None
    if (op.fill and constant_of(op.fill) is None) or program.whole_array(op.array) is None:
        return None
    return index if program.aliasing.is_read_only(op) and not program.synchronises else None


def _fits_a_shuffle(dtype: DType) -> bool:
    return BYTE <= dtype.bitwidth <= 32 and (dtype.is_float or dtype.is_integer)


def _load_table(b: Builder, gather: g.Load, codes: BitFields) -> Value:
    """What `gather` gives for each pattern of a code's bits."""
    dtype, shape = gather.result.dtype, (1 << codes.width,)
    indices = b.apply("add", b.apply("xor", b.value(ops.Iota(), int32, shape), codes.sign), codes.addend - codes.sign)
    scattered = Footprint(dtype.bytes, (None,) * codes.width, linear.index_bits(shape), run=0, vector=0, uniform=0)
    (at,) = b.emit(g.ElementsAt(gather.where.view, (indices,), None, scattered), Addresses(dtype, shape))
    padding = constant_of(gather.fill) if gather.fill else None
    return b.value(g.Load(at, None if padding is None else b.constant(padding, dtype, shape)), dtype, shape)
