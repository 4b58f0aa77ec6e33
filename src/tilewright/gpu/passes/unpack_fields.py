"""Makes one operation of all that takes small numbers out of a packed tile and converts them to 16-bit floats.

    codes = ct.cat((both & 15, both >> 4), axis=1).astype(bfloat16) - 8

becomes `g.unpack %both start=0 bits=[8, ..., 4, ...] width=4 encoding=u8 addend=-8`, which gives two elements in about
three instructions, and has no integer tile in between.
"""

from tilewright.core import dtypes
from tilewright.gpu.analysis.bit_fields import BitFields, Tracer
from tilewright.gpu.analysis.matmuls import feeds_matmul
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.analysis.ranges import Range, Ranges, Rearranging, rounds_to_nearest
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Elementwise
from tilewright.ir.nodes import Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.tile import ops

FLOATS = dtypes.float16, dtypes.bfloat16, dtypes.float32


def unpack_fields(module: Module, context: Context) -> None:
    program = Program(module)
    conversions = [op for op in program.all(Cast) if _converts_small_numbers(program, op)]
    if not conversions:
        return
    finder = Finder(program)
    found: dict[Op, g.Unpack] = {
        op: unpack
        for op in conversions
        if (unpack := finder.unpack_for(op)) and context.allows("packed_conversions", op)
    }
    if not found:
        return

    # What is then added to the floats, or joins them, may be part of the unpacking too.
    unpacked = {op.result for op in found}
    for op in program.ops:
        follows = isinstance(op, Rearranging | Elementwise) and not unpacked.isdisjoint(op.operands())
        if follows and op.result.dtype in FLOATS and (unpack := finder.unpack_for(op)):
            found[op] = unpack
            unpacked.add(op.result)

    for op, unpack in found.items():
        if not isinstance(op, Reindexing):
            _replace(program, op, unpack)
    remove_dead(module.body)
    program = Program(module)
    for op in program.all(g.Unpack):
        _merge_with_zero_points(program, finder.ranges, op)
        context.explain(op, f"{op.width}-bit numbers are unpacked and converted two at a time")
    remove_dead(module.body)


def _converts_small_numbers(program: Program, op: Cast) -> bool:
    old, new = op.source.dtype, op.result.dtype
    if new not in FLOATS or op.result.size == 1:
        return False
    if old in (dtypes.float8_e4m3fn, dtypes.float8_e5m2):  # These gain only in how a stage is read.
        return new is not dtypes.float32 and feeds_matmul(program, op.result)
    return old.is_integer or old is dtypes.float4_e2m1fn


class Finder:
    def __init__(self, program: Program) -> None:
        self.program, self.tracer, self.ranges = program, Tracer(), Ranges(program.ops)

    def unpack_for(self, op: Op) -> g.Unpack | None:
        """The operation that gives the same numbers, if there is one."""
        traced = self.tracer.fields(op.result)
        unpack = traced and _as_operation(traced, op.result)
        if not unpack and isinstance(op, Cast):
            computed = BitFields.within(op.source, self.ranges[op.source])
            unpack = computed and _as_operation(computed, op.result)
        if not unpack:
            return None
        if op.result.dtype is dtypes.float32 and unpack.source.size == op.result.size:
            return None  # With nothing to take apart, the way through float16 gains nothing.
        is_index = unpack.source in self.program.rematerialised and not feeds_matmul(self.program, op.result)
        return None if is_index else unpack


def _as_operation(fields: BitFields, result: Value) -> g.Unpack | None:
    half = dtypes.float16 if result.dtype is dtypes.float32 else result.dtype
    if not fields.encoding or not fields.fit(half) or not (places := fields.within_bytes()):
        return None
    return g.Unpack(fields.source, *places, fields.width, fields.encoding, fields.addend)


def _replace(program: Program, op: Op, unpack: g.Unpack) -> None:
    with instead_of(program.blocks[op], op) as b:
        if op.result.dtype is dtypes.float32:
            b.block.ops.append(g.in_place_of(op, Cast(b.value(unpack, dtypes.float16, op.result.shape))))
        else:
            b.block.ops.append(g.in_place_of(op, unpack))


def _merge_with_zero_points(program: Program, ranges: Ranges, op: g.Unpack) -> None:
    """Converting ends in a subtraction. If whole zero points are subtracted next, that one serves for both."""
    tile, half = op.result, op.result.dtype
    while len(users := program.users.get(tile, [])) == 1 and isinstance(users[0], Reindexing):
        tile = users[0].result
    if len(users) != 1 or not isinstance(difference := users[0], Elementwise) or difference.function != "sub":
        return
    zeros = difference.args[1].op
    if not (op.plain_addend and isinstance(zeros, ops.Broadcast) and rounds_to_nearest(difference)):
        return
    if not (known := ranges[zeros.source]):
        return
    excess = op.plain_addend - op.addend
    if Range.around((excess, known.low + excess, known.high + excess)).fits(half):
        with before(program.blocks[difference], difference) as b:
            raised = b.value(ops.Broadcast(b.apply("add", zeros.source, excess)), half, tile.shape)
        difference.args, op.addend = (tile, raised), op.plain_addend
