"""Moving a tile from one layout to another, and into and out of shared memory."""

from tilewright.core.dtypes import int32
from tilewright.core.target import Feature
from tilewright.gpu.emit.builder import register_type, vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch, SharedTile
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import memory_layout_of
from tilewright.ir.nodes import Value
from tilewright.layout import conversion, linear
from tilewright.layout.conversion import Method, Table
from tilewright.layout.registers import Layout
from tilewright.thread import ops as t
from tilewright.thread.simt import MapShared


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


def exchange(
    e: Emitter, value: Value, source: Layout, target: Layout, scratch: Scratch, writer: Value | None = None
) -> Value:
    """Converts through shared memory. Only one replica is written: the first, or the `writer`."""
    stmatrix = e.target.has(Feature.STMATRIX)
    for step in conversion.exchanges(source, target, value.dtype.bytes, e.config.scratch_bytes, stmatrix):
        written, read = step.source.without(step.rounds), step.target.without(step.rounds)
        parts = []
        for at in linear.span(step.rounds):
            tile = SharedTile(scratch.take(step.memory.bytes), step.memory, value.dtype)
            tile.write(e, e.arrange(value, step.source.registers, written.registers, at), written, writer)
            e.barrier()
            parts.append(tile.read(e, read))
        value, writer = e.arrange(e.concat(parts), read.registers + step.rounds, step.target.registers), None
    return value


def look_up(e: Emitter, value: Value, source: Layout, wanted: Value, scratch: Scratch) -> Value:
    """The elements with the indices `wanted` of a tile in the layout `source`, from whichever block holds each."""
    table = Table.of(source, value.dtype.bytes, e.config.scratch_bytes)
    found = None
    for at in linear.span(table.rounds):
        tile = SharedTile(scratch.take(table.memory.bytes), table.memory, value.dtype)
        tile.write(e, e.arrange(value, source.registers, table.part.registers, at), table.part)
        e.barrier()
        space, addresses = t.Space.SHARED, e.add(tile.address, e.image(wanted, table.memory.plain))
        if source.blocks:
            index_bits = linear.identity(max(source.blocks).bit_length())
            ranks = e.image(wanted, linear.positions(source.blocks, index_bits))
            pairs = zip(e.split(addresses, wanted.size), e.split(ranks, wanted.size))
            space, addresses = t.Space.CLUSTER, e.concat([e.value(MapShared(*pair), int32) for pair in pairs])
        in_this_round = e.apply("eq", e.apply("and", wanted, sum(table.rounds)), at) if table.rounds else None
        found = e.value(t.Load(space, addresses, 1, in_this_round, found), value.dtype, vector(wanted.size))
    assert found is not None
    return found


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
