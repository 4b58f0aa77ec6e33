"""Moving a tile from one layout to another, and into and out of shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.dtypes import bool_, int32, uint32
from tilewright.core.target import Feature
from tilewright.gpu.emit.builder import register_type, vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch, SharedTile
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import memory_layout_of
from tilewright.ir.builder import Body
from tilewright.ir.nodes import Value, Values
from tilewright.ir.types import Handle
from tilewright.layout import conversion, linear
from tilewright.layout.conversion import Exchange, Method, Table
from tilewright.layout.linear import Bases
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.thread import ops as t
from tilewright.thread.simt import MapShared

MOST_UNROLLED_ROUNDS = 8
"""Eight rounds of the largest scratch hold the whole register file. A larger tile lies in local memory anyway."""


@rules(g.ConvertLayout)
def convert_layout(e: Emitter, op: g.ConvertLayout) -> Value:
    return convert(e, e[op.source], e.layout(op.source), e.layout(op.result), Scratch(e, op.scratch))


@rules(g.Share)
def share(e: Emitter, op: g.Share) -> Value:
    layout = e.layout(op.source)
    return exchange(e, e[op.source], layout, layout, Scratch(e, op.scratch))


def convert(e: Emitter, value: Value, source: Layout, target: Layout, scratch: Scratch) -> Value:
    """`value`, which is laid out as `source`, in the layout `target`."""
    match conversion.method(source, target, value.dtype.bytes):
        case Method.RENAME:
            return e.arrange(value, source.registers, target.registers)
        case Method.SHUFFLE:
            return _shuffle(e, value, source, target)
        case Method.EXCHANGE:
            return exchange(e, value, source, target, scratch)
    index_bits = linear.identity(max(source.bits + target.bits).bit_length())
    return look_up(e, value, source, e.indices(target, index_bits), scratch)


def _shuffle(e: Emitter, value: Value, source: Layout, target: Layout) -> Value:
    """Each thread fetches every register that it may want, and then chooses."""
    if value.dtype.bitwidth == 8 and value.dtype is not bool_ and (traded := conversion.traded_bits(source, target)):
        return _trade(e, value, source, target, *traded)
    choices = conversion.chosen_at_run_time(source, target)
    fetched = target.registers + choices
    value = e.arrange(value, source.registers, fetched)
    if not conversion.holds(source.lanes, target.lanes):
        own = e.image(e.thread, linear.positions(source.lanes, target.threads))
        value = e.shuffle("idx", value, e.add(own, e.linear(linear.positions(source.lanes, fetched))))
    for bit in reversed(choices):
        value = e.choose(value, fetched, bit, e.test(e.thread, 1 << target.threads.index(bit)))
        fetched = fetched[:-1]
    return value


def _trade(e: Emitter, value: Value, source: Layout, target: Layout, leaving: int, arriving: int) -> Value:
    """Transposes 2 x 2 blocks of words between registers and lanes, in two rounds of shuffles.

    The first round moves the elements in which the two traded bits are equal, and the second the others. So in each,
    every thread has one half to send and one to fetch.
    """
    kept = linear.without(source.registers, (leaving,))
    low, high = (e.bitcast(e.arrange(value, source.registers, kept, at), uint32) for at in (0, leaving))
    sender_bit, fetcher_bit = 1 << source.lanes.index(arriving), 1 << target.lanes.index(leaving)
    senders = [sender_bit if bit == leaving else 1 << source.lanes.index(bit) for bit in target.lanes]
    sender, sends_high_first = e.image(e.thread, tuple(senders)), e.test(e.thread, sender_bit)
    first = e.shuffle("idx", e.select(sends_high_first, high, low), sender)
    second = e.shuffle("idx", e.select(sends_high_first, low, high), e.apply("xor", sender, sender_bit))

    # One byte permutation both puts the rounds in order and joins a pair of elements from each.
    swap = e.cast(e.image(e.thread, linear.positions((fetcher_bit,), linear.identity(LANE_BITS))), uint32)
    selectors = [e.apply("xor", e.apply("mul", swap, 0x4444), in_order) for in_order in (0x5410, 0x7632)]
    words = e.concat([e.value(t.PermuteBytes(first, second, each), uint32, first.shape) for each in selectors])
    return e.arrange(e.bitcast(words, value.dtype), (kept[0], arriving, *kept[2:], kept[1]), target.registers)


def exchange(
    e: Emitter, value: Value, source: Layout, target: Layout, scratch: Scratch, writer: Value | None = None
) -> Value:
    """Converts through shared memory. Only one replica is written: the first, or the `writer`."""
    stmatrix = e.target.has(Feature.STMATRIX)
    for step in conversion.exchanges(source, target, value.dtype.bytes, e.config.scratch_bytes, stmatrix):
        value, writer = _exchange_once(e, value, step, scratch, writer), None
    return value


def _exchange_once(e: Emitter, value: Value, step: Exchange, scratch: Scratch, writer: Value | None) -> Value:
    written, read = step.source.without(step.rounds), step.target.without(step.rounds)

    def one_round(part: Value, address: Value) -> Value:
        tile = SharedTile(address, step.memory, value.dtype)
        tile.write(e, part, written, writer)
        e.publish()
        return tile.read(e, read)

    rounds = Rounds(e, value, step.source.registers, step.rounds)
    if rounds.are_unrolled:
        result = e.concat([one_round(part, scratch.take(step.memory.bytes)) for _, part in rounds.unrolled()])
    else:
        (output,) = e.emit(t.Variable(), Handle(value.dtype, vector(step.target.count)))
        address = scratch.take(step.memory.bytes)

        def body(number: Value, part: Value) -> None:
            for i, element in enumerate(e.split(one_round(part, address), read.count)):
                e.emit(t.Set(output, element, e.add(e.apply("mul", number, read.count), i)))

        rounds.in_a_loop(body)
        result = e.get(output)
    return e.arrange(result, read.registers + step.rounds, step.target.registers)


def look_up(e: Emitter, value: Value, source: Layout, wanted: Value, scratch: Scratch) -> Value:
    """The elements with the indices `wanted` of a tile in the layout `source`, from whichever block holds each."""
    table = Table.of(source, value.dtype.bytes, e.config.scratch_bytes)

    def one_round(at: Value | int, part: Value, address: Value, found: Value | None) -> Value:
        SharedTile(address, table.memory, value.dtype).write(e, part, table.part)
        e.publish()
        space, addresses = t.Space.SHARED, e.add(address, e.image(wanted, table.memory.plain))
        if source.blocks:
            index_bits = linear.identity(max(source.blocks).bit_length())
            ranks = e.image(wanted, linear.positions(source.blocks, index_bits))
            pairs = zip(e.split(addresses, wanted.size), e.split(ranks, wanted.size))
            space, addresses = t.Space.CLUSTER, e.concat([e.value(MapShared(*pair), int32) for pair in pairs])
        in_this_round = e.apply("eq", e.apply("and", wanted, sum(table.rounds)), at) if table.rounds else None
        return e.value(t.Load(space, addresses, 1, in_this_round, found), value.dtype, vector(wanted.size))

    rounds, found = Rounds(e, value, source.registers, table.rounds), None
    if not rounds.are_unrolled:
        address, nothing = scratch.take(table.memory.bytes), e.constant(0, value.dtype, vector(wanted.size))

        def body(number: Value, part: Value, found: Value) -> list[Value]:
            return [one_round(e.image(number, table.rounds), part, address, found)]

        return rounds.in_a_loop(body, nothing)[0]
    for at, part in rounds.unrolled():
        found = one_round(at, part, scratch.take(table.memory.bytes), found)
    assert found is not None
    return found


@dataclass
class Rounds:
    """The parts of a vector of `registers` that go through shared memory one by one: one for each value of `bits`."""

    e: Emitter
    value: Value
    registers: Bases
    bits: Bases

    @property
    def are_unrolled(self) -> bool:
        return 1 << len(self.bits) <= MOST_UNROLLED_ROUNDS

    def unrolled(self) -> Iterator[tuple[int, Value]]:
        """Each part, after the index at which it starts."""
        rest = linear.without(self.registers, self.bits)
        return ((at, self.e.arrange(self.value, self.registers, rest, at)) for at in linear.span(self.bits))

    def in_a_loop(self, body: Body, *initial: Value) -> Values:
        """Runs `body(number, part, *carried)`, and then waits for the readers before the memory is written again."""
        e, rest = self.e, linear.without(self.registers, self.bits)
        parts, size = e.variable(e.arrange(self.value, self.registers, rest + self.bits)), 1 << len(rest)

        def iteration(number: Value, *carried: Value) -> Sequence[Value] | None:
            start = e.apply("mul", number, size)
            part = e.concat([e.value(t.Get(parts, e.add(start, i)), self.value.dtype) for i in range(size)])
            updated = body(number, part, *carried)
            e.barrier()
            return updated

        return e.for_(e.int32(0), e.int32(1 << len(self.bits)), e.int32(1), initial, iteration)


@rules(g.Alloc)
def alloc(e: Emitter, op: g.Alloc) -> Value:
    return e.add(e.shared_base, op.offset)


@rules(g.ToShared)
def to_shared(e: Emitter, op: g.ToShared) -> Value:
    assert op.memory is not None
    address, layout = e[op.memory], memory_layout_of(op.result)
    if turn := e.buffer_turns.get(op):
        offset = e.apply("xor", e.get(turn), layout.bytes)
        e.emit(t.Set(turn, offset))
        address = e.add(address, offset)
    SharedTile(address, layout, register_type(op.result.dtype)).write(e, e[op.source], e.layout(op.source))
    return address


@rules(g.SharedView)
def shared_view(e: Emitter, op: g.SharedView) -> Value:
    return e[op.source]


@rules(g.SharedLoad)
def shared_load(e: Emitter, op: g.SharedLoad) -> Value:
    return SharedTile.of(e, op.source).read(e, e.layout(op.result))


@rules(g.SharedStore)
def shared_store(e: Emitter, op: g.SharedStore) -> None:
    SharedTile.of(e, op.slot).write(e, e[op.tile], e.layout(op.tile))
