"""Operations that move elements. Most only ask for their source in another layout."""

from tilewright.gpu.convert import exchange
from tilewright.gpu.emitter import vector
from tilewright.gpu.lowering import Lowering, expressions, statements
from tilewright.gpu.team import SharedTile
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout
from tilewright.thread import ops as t
from tilewright.tile import ops


def repeated(lw: Lowering, small: Value, large: Value, layout: Layout) -> Value:
    """`small`, repeated along each axis to the shape of `large`."""
    mapping = linear.project(large.shape, small.shape)
    source = layout.through(mapping)
    return lw.b.arrange(lw.get(small, source), source.registers, linear.compose(mapping, layout.registers))


@expressions(ops.Reshape)
def reshape(lw: Lowering, op: ops.Reshape, layout: Layout) -> Value:
    return lw.get(op.source, layout)


@expressions(ops.Permute)
def permute(lw: Lowering, op: ops.Permute, layout: Layout) -> Value:
    return lw.get(op.source, layout.through(linear.unpermute(op.source.shape, op.axes)))


@expressions(ops.Broadcast)
def broadcast(lw: Lowering, op: ops.Broadcast, layout: Layout) -> Value:
    return repeated(lw, op.source, op.result, layout)


@expressions(ops.Cat)
def cat(lw: Lowering, op: ops.Cat, layout: Layout) -> Value:
    shape = op.result.shape
    top = linear.axis_bits(shape)[op.axis][-1]
    second = lw.b.test(lw.team.index(layout, linear.index_bits(shape)), top)
    return lw.b.select(second, repeated(lw, op.second, op.result, layout), repeated(lw, op.first, op.result, layout))


def _selection(lw: Lowering, whole: Value, part: Value, index: Values) -> tuple[linear.Bases, Value, int | None]:
    """The bits of `whole`'s index that choose a part, their value, and that again if it is a constant."""
    b, chosen, known = lw.b, lw.b.int32(0), 0
    choosing: linear.Bases = ()
    fixed = True
    for bits, side, number in zip(linear.axis_bits(whole.shape), part.shape, index):
        if high := bits[linear.log2(side) :]:
            choosing += high
            chosen = b.add(chosen, b.image(lw.get(number), high))
            constant = constant_of(number)
            fixed &= constant is not None
            known |= linear.apply(high, int(constant or 0) % (1 << len(high)))
    return choosing, chosen, known if fixed else None


@expressions(ops.Insert)
def insert(lw: Lowering, op: ops.Insert, layout: Layout) -> Value:
    b = lw.b
    choosing, chosen, _ = _selection(lw, op.source, op.part, op.index)
    own = b.apply("and", lw.team.index(layout, linear.index_bits(op.result.shape)), sum(choosing))
    return b.select(b.apply("eq", own, chosen), repeated(lw, op.part, op.result, layout), lw.get(op.source, layout))


@statements(ops.Extract)
def extract(lw: Lowering, op: ops.Extract) -> None:
    b, team, layout = lw.b, lw.team, lw.current(op.source)
    choosing, chosen, known = _selection(lw, op.source, op.result, op.index)
    value, registers = lw.get(op.source, layout), layout.registers
    if known is not None:
        value = b.arrange(value, registers, linear.without(registers, choosing), known)
    else:
        for bit in (bit for bit in layout.registers if bit in choosing):
            value = b.choose(value, registers, bit, b.test(chosen, bit))
            registers = linear.without(registers, (bit,))

    result = layout.through(linear.project(op.source.shape, op.result.shape))
    if spread := [bit for bit in layout.threads if bit in choosing]:
        holder = b.image(chosen, linear.positions(layout.threads, linear.index_bits(op.source.shape)))
        if set(spread) <= set(layout.lanes):
            kept = b.apply("and", team.thread, 31 & ~sum(linear.positions(layout.threads, spread)))
            value = b.shuffle("idx", value, b.add(kept, holder))
        else:
            owner = b.apply("eq", b.apply("and", team.thread, result.replicas), holder)
            value, result = exchange(team, value, result, lw.layout(op.result), owner), lw.layout(op.result)
    lw.define(op.result, value, result)


@statements(ops.Take)
def take(lw: Lowering, op: ops.Take) -> None:
    """Goes through shared memory, a part of the source at a time if it is large."""
    b, team, dtype = lw.b, lw.team, op.source.dtype
    layout, held = lw.layout(op.result), lw.current(op.source)
    sources, results = linear.axis_bits(op.source.shape), linear.axis_bits(op.result.shape)
    kept = [(*bits, *[0] * len(own))[: len(own)] for bits, own in zip(sources, results)]
    kept[op.axis] = (0,) * len(results[op.axis])
    wanted = team.index(layout, tuple(bit for bits in reversed(kept) for bit in bits))
    wanted = b.add(wanted, b.image(lw.get(op.indices, layout), sources[op.axis]))

    excess = max(len(held.bits) - linear.log2(team.scratch_limit // dtype.bytes), 0)
    rounds = held.registers[len(held.registers) - excess :]
    part = held.without(rounds)
    shared = SharedLayout.ordered(tuple(sorted(part.bits)), dtype.bytes)
    source, value = lw.get(op.source, held), None
    for at in linear.span(rounds):
        tile = SharedTile(team.scratch(shared.bytes), shared, dtype)
        team.write(tile, b.arrange(source, held.registers, part.registers, at), part)
        team.sync()
        here = b.apply("eq", b.apply("and", wanted, sum(rounds)), at) if rounds else None
        load = t.Load(t.Space.SHARED, b.add(tile.address, b.image(wanted, shared.plain)), 1, here, value)
        value = b.value(load, dtype, vector(layout.count))
    assert value is not None
    lw.define(op.result, value, layout)
