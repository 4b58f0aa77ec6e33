"""Makes a gather that a constant shifts off its alignment out of the two aligned ones that it lies between.

With vectors of eight elements, each thread's share of `gather(x, at - 3)` is a renaming of its registers:

    gather(x, at - 8)    a b c d e f g h
    gather(x, at)                        i j k l m n o p
    gather(x, at - 3)              f g h i j k l m

The taps of a convolution or a stencil then share the same few wide loads. The aligned gathers check their bounds, so
nothing outside the array is read.
"""

from dataclasses import replace

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.contiguity import Indexed, Tiled, footprint_of
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import LONGEST_REMATERIALISATION, Program
from tilewright.gpu.analysis.registers import overflows
from tilewright.gpu.ir.attributes import Footprint
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.ops import in_place_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.layout.linear import Bases
from tilewright.layout.shared import CHUNK
from tilewright.tile import ops
from tilewright.tile.facts import Facts
from tilewright.tile.function import Function


def align_gathers(function: Function, context: Context) -> None:
    program = Program(function)
    gathers = [op for op in program.all(ops.Gather) if _is_candidate(program, op)]
    if not gathers or major_matmuls(program) or program.synchronises or overflows(program):
        return
    unshifted = {op: found for op in gathers if (found := _without_shift(program, op))}
    facts, has_cut = Facts(function), False
    for op, (twin, axis, shift) in unshifted.items():
        footprint = footprint_of(replace(twin, mask=None).define(op.result.type), facts)
        if _can_be_cut(twin, axis, footprint, facts) and context.allows("aligned_gathers", op):
            with instead_of(program.blocks[op], op) as b:
                tile = _cut_from_aligned(b, twin, axis, shift, footprint.order[: footprint.vector], facts)
                b.block.ops.append(in_place_of(op, ops.Reshape(tile)))
            context.explain(op, f"its shift by {shift} is made in registers, from aligned loads")
            has_cut = True
    if has_cut:
        program = Program(function)
        merge_common(function.body, {op for op in program.all(ops.Gather) if _reads_constants(program, op)})
    remove_dead(function.body)


def _reads_constants(program: Program, op: ops.Gather) -> bool:
    return op.order is MemoryOrder.WEAK and program.aliasing.is_read_only(op)


def _is_candidate(program: Program, op: ops.Gather) -> bool:
    """Whether more of the array may be read than the gather asks for, and wide loads would suit what is stored."""
    is_raw_memory = any(constant_of(extent) == 0 for extent in op.array.extents)
    if is_raw_memory or not _reads_constants(program, op):
        return False
    footprint = footprint_of(op, program.facts)
    if footprint.element << footprint.run < CHUNK:
        return False
    later = program.downstream([op.result])
    stores = [each for each in program.ops if isinstance(each, ops.Store | ops.Scatter) and each.tile in later]
    return not any(_is_narrow(program, each) for each in stores if each.tile.size >= op.result.size)


def _is_narrow(program: Program, op: Tiled | Indexed) -> bool:
    footprint = footprint_of(op, program.facts)
    return footprint.run > footprint.vector == 0


def _without_shift(program: Program, op: ops.Gather) -> tuple[ops.Gather, int, int] | None:
    """The gather without the constant in its index along the contiguous axis; that axis; and the constant."""
    for axis, (index, stride) in enumerate(zip(op.indices, op.array.strides)):
        if constant_of(stride) == 1 and 1 in program.facts[index].steps:
            with before(program.blocks[op], op) as b:
                rest, shift = _split_off_constant(b, index, LONGEST_REMATERIALISATION)
            twin = replace(op, indices=(*op.indices[:axis], rest, *op.indices[axis + 1 :]), checked=True)
            return (twin.define(op.result.type), axis, shift) if rest is not index else None
    return None


def _split_off_constant(b: Builder, index: Value, budget: int) -> tuple[Value, int]:
    """`index` as the sum of a tile and a number. It looks through no more than `budget` operations."""
    match op := index.op:
        case ops.Broadcast(source) | ops.Reshape(source) if budget:
            rest, shift = _split_off_constant(b, source, budget - 1)
            return index if rest is source else b.value(type(op)(rest), index.dtype, index.shape), shift
        case Elementwise("add" | "sub" as function, (first, second)) if budget:
            sign = 1 if function == "add" else -1
            if function == "add" and constant_of(first) is not None:
                first, second = second, first
            if (number := constant_of(second)) is not None:
                rest, shift = _split_off_constant(b, first, budget - 1)
                return rest, shift + sign * int(number)
            (left, shift), (right, more) = (_split_off_constant(b, each, budget // 2) for each in (first, second))
            return index if (left, right) == (first, second) else b.apply(function, left, right), shift + sign * more
    return index, 0


def _can_be_cut(op: ops.Gather, axis: int, footprint: Footprint, facts: Facts) -> bool:
    """Whether the unshifted gather has whole vectors, along which nothing changes but the index along `axis`."""
    vector = footprint.order[: footprint.vector]
    if footprint.element << len(vector) < CHUNK or vector != tuple(vector[0] << i for i in range(len(vector))):
        return False
    others = *op.indices[:axis], *op.indices[axis + 1 :], op.fill
    return all(_is_uniform(other, vector, facts) for other in others)


def _is_uniform(tile: Value, vector: Bases, facts: Facts) -> bool:
    return all(facts[tile].step(bit) == 0 for bit in vector)


def _cut_from_aligned(b: Builder, op: ops.Gather, axis: int, shift: int, vector: Bases, facts: Facts) -> Value:
    """What `op` would give with `shift` added to its index. A mask that cuts through vectors is applied afterwards."""
    tile, length, inner = op.result, 1 << len(vector), vector[0]
    outer, zero = tile.size // (length * inner), b.constant(0, int32)
    late_mask = op.mask if op.mask and not _is_uniform(op.mask, vector, facts) else None

    def aligned(number: int) -> Value:
        index = b.apply("add", op.indices[axis], number * length) if number else op.indices[axis]
        indices = *op.indices[:axis], index, *op.indices[axis + 1 :]
        (loaded,) = b.emit(replace(op, indices=indices, mask=None if late_mask else op.mask), tile.type)
        return b.value(ops.Reshape(loaded), tile.dtype, (outer, length, inner))

    vectors = {number: aligned(number) for number in sorted({shift // length, (shift + length - 1) // length})}

    def window(start: int, count: int) -> Value:
        shape = outer, count, inner
        if start % count:
            return b.value(
                ops.Cat(window(start, count // 2), window(start + count // 2, count // 2), 1), tile.dtype, shape
            )
        source = vectors[start // length]
        if count == length:
            return source
        return b.value(ops.Extract(source, (zero, b.constant(start % length // count, int32), zero)), tile.dtype, shape)

    shifted = b.value(ops.Reshape(window(shift, length)), tile.dtype, tile.shape)
    return b.select(late_mask, shifted, op.fill) if late_mask else shifted
