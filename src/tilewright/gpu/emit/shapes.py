"""Operations that move elements. Their operands' layouts are such that most only rename registers."""

from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.scratch import choosing_bits, crosses_warps
from tilewright.gpu.emit.conversions import exchange, look_up
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch
from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.tile import ops


def _repeated(e: Emitter, small: Value, large: Value) -> Value:
    """`small`, repeated along each axis to the shape of `large`."""
    wanted = linear.compose(linear.project(large.shape, small.shape), e.layout(large).registers)
    return e.arrange(e[small], e.layout(small).registers, wanted)


@rules(ops.Reshape, ops.Permute)
def reindex(e: Emitter, op: ops.Reshape | ops.Permute) -> Value:
    return e[op.source]


@rules(ops.Broadcast)
def broadcast(e: Emitter, op: ops.Broadcast) -> Value:
    return _repeated(e, op.source, op.result)


@rules(ops.Cat)
def cat(e: Emitter, op: ops.Cat) -> Value:
    shape = op.result.shape
    in_second = e.test(e.indices(e.layout(op.result), linear.index_bits(shape)), linear.axis_bits(shape)[op.axis][-1])
    return e.select(in_second, _repeated(e, op.second, op.result), _repeated(e, op.first, op.result))


def _numbering_bits(whole: Value, part: Value) -> list[Bases]:
    """For each axis, the bits of `whole`'s index that count the parts along it."""
    return [bits[log2(side) :] for bits, side in zip(linear.axis_bits(whole.shape), part.shape)]


def _start_of_part(e: Emitter, whole: Value, part: Value, index: Values) -> Value:
    """The index in `whole` of the part's first element."""
    terms = (e.image(e[number], bits) for number, bits in zip(index, _numbering_bits(whole, part)) if bits)
    return e.add(e.int32(0), *terms)


def _constant_start(op: ops.Extract) -> int | None:
    start = 0
    for number, bits in zip(map(constant_of, op.index), _numbering_bits(op.source, op.result)):
        if bits and number is None:
            return None
        start |= linear.apply(bits, int(number or 0) % (1 << len(bits)))
    return start


@rules(ops.Insert)
def insert(e: Emitter, op: ops.Insert) -> Value:
    indices = e.indices(e.layout(op.result), linear.index_bits(op.result.shape))
    own_part = e.apply("and", indices, sum(choosing_bits(op.source, op.part)))
    is_replaced = e.apply("eq", own_part, _start_of_part(e, op.source, op.part, op.index))
    return e.select(is_replaced, _repeated(e, op.part, op.result), e[op.source])


@rules(g.Extract)
def extract(e: Emitter, op: g.Extract) -> Value:
    """Each thread takes the part from its own registers, and then gets it from the thread that really holds it."""
    layout, choosing = e.layout(op.source), choosing_bits(op.source, op.result)
    value, registers, start = e[op.source], layout.registers, _start_of_part(e, op.source, op.result, op.index)
    if (known := _constant_start(op)) is not None:
        value = e.arrange(value, registers, linear.without(registers, choosing), known)
    else:
        for bit in (bit for bit in layout.registers if bit in choosing):
            value = e.choose(value, registers, bit, e.test(start, bit))
            registers = linear.without(registers, (bit,))

    among_threads = sum(linear.positions(layout.threads, choosing))
    holder = e.image(start, linear.positions(layout.threads, linear.index_bits(op.source.shape)))
    if crosses_warps(op, layout):
        part = layout.through(linear.project(op.source.shape, op.result.shape))
        holds_it = e.apply("eq", e.apply("and", e.thread, part.replicas), holder)
        return exchange(e, value, part, e.layout(op.result), Scratch(e, op.scratch), holds_it)
    if among_threads:
        return e.shuffle("idx", value, e.add(e.apply("and", e.thread, (WARP_THREADS - 1) & ~among_threads), holder))
    return value


@rules(g.Take)
def take(e: Emitter, op: g.Take) -> Value:
    """An element's index in the source is its own, but along the axis."""
    sources, results = linear.axis_bits(op.source.shape), linear.axis_bits(op.result.shape)
    kept = [*sources[: op.axis], (0,) * len(results[op.axis]), *sources[op.axis + 1 :]]
    wanted = e.indices(e.layout(op.result), tuple(bit for bits in reversed(kept) for bit in bits))
    wanted = e.add(wanted, e.image(e[op.indices], sources[op.axis]))
    return look_up(e, e[op.source], e.layout(op.source), wanted, Scratch(e, op.scratch))
