"""The profiler's probes. Amid a kernel's work they are predicated, as a branch may make ptxas serialise wgmma."""

import copy

from tilewright.core.dtypes import int32, uint32, uint64
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.core.target import WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.partitions import end_of_work, persist
from tilewright.gpu.ir import probes as p
from tilewright.ir.nodes import Block, Value
from tilewright.layout.linear import log2
from tilewright.thread import ops as t

NOT_RECORDING = (1 << 32) - 1


@rules(p.StartRecording)
def start_recording(e: Emitter, op: p.StartRecording) -> Value:
    place = _place(e, op)
    thread = e.cast(e.apply("sub", e.thread, e.first_warp * WARP_THREADS), uint32)
    leads = None if e.partition.threads == 1 else e.apply("eq", e.apply("and", thread, WARPGROUP_THREADS - 1), 0)
    records = e.all(e.apply("lt", place, op.log.blocks), leads)
    assert records is not None

    warpgroup = e.apply("shr", thread, log2(WARPGROUP_THREADS))
    track = e.add(e.apply("mul", place, op.log.tracks_per_block), warpgroup, op.first_track)
    offset = e.apply("mul", e.add(track, p.HEAD_RECORDS), p.RECORD_BYTES)
    second = _next_row(e, op, offset)
    e.if_(records, lambda: _record_with_nanoseconds(e, op, second, op.stretch, offset))
    return e.variable(e.select(records, _next_row(e, op, second), e.constant(NOT_RECORDING, uint32)))


@rules(p.Sampled)
def sampled(e: Emitter, op: p.Sampled) -> None:
    records = e.apply("lt", _place(e, op.start), op.start.log.blocks)
    e.if_(records, lambda: e.run(op.body), lambda: e.run(_without_probes(op.body)))


@rules(p.SampledLoop)
def sampled_loop(e: Emitter, op: p.SampledLoop) -> None:
    """Three loops in a row. With a branch in one loop, ptxas would keep the invariants of both copies in registers."""
    place, end = _place(e, op.start), end_of_work(e)
    first, step = e.special("ctaid.x"), e.special("nctaid.x")
    iterations = e.apply("cdiv", e.apply("sub", end, first), step)

    def start_of(portion: Value) -> Value:
        before = e.apply("cdiv", e.apply("mul", iterations, portion), p.PORTIONS)
        return e.select(e.apply("lt", before, iterations), e.add(first, e.apply("mul", before, step)), end)

    records = e.apply("lt", place, op.start.log.blocks)
    portion = e.cast(e.apply("and", place, p.PORTIONS - 1), int32)
    start, stop = (e.select(records, start_of(each), first) for each in (portion, e.add(portion, 1)))
    e.if_(e.apply("lt", first, start), lambda: _probe(e, op, p.SKIPPED))
    persist(e, _without_probes(op.body), first, start)
    persist(e, op.body, start, stop)
    e.if_(e.apply("lt", stop, end), lambda: _probe(e, op, p.SKIPPED))
    persist(e, _without_probes(op.body), stop, end)


def _without_probes(block: Block) -> Block:
    """It has the very same values and, but for control flow, operations. So both copies share a buffer's turns."""
    ops = []
    for op in block.ops:
        if any(isinstance(each, p.Recording) for region in op.regions() for each in region.walk()):
            op = copy.copy(op)
            for name in op.region_fields:
                setattr(op, name, _without_probes(getattr(op, name)))
        if not isinstance(op, p.Recording):
            ops.append(op)
    return Block(block.args, ops)


@rules(p.Probe)
def probe(e: Emitter, op: p.Probe) -> None:
    _probe(e, op, op.stretch)


def _probe(e: Emitter, op: p.Recording, stretch: int) -> None:
    offset, has_room = _position(e, op)
    _record(e, op.start, offset, stretch, has_room)
    e.emit(t.Set(e[op.cursor], e.select(has_room, _next_row(e, op.start, offset), offset)))


@rules(p.AwaitLoad)
def await_load(e: Emitter, op: p.AwaitLoad) -> None:
    """Stores the last element where the next record will overwrite it. A store waits for its operand in every warp."""
    registers = e.layout(op.tile).registers
    last = e.arrange(e[op.tile], registers, (), sum(registers))
    offset, has_room = _position(e, op)
    address = _address(e, op.start, offset)
    e.emit(t.Store(t.Space.GLOBAL, address, last, 1, has_room, MemoryOrder.RELAXED, MemoryScope.BLOCK))


@rules(p.StopRecording)
def stop_recording(e: Emitter, op: p.StopRecording) -> None:
    start, offset = op.start, e.get(e[op.cursor])

    def report_end() -> None:
        slot = e.cast(e.apply("and", e.special("ctaid.x"), p.END_SLOTS - 1), uint32)
        address = _address(e, start, e.apply("mul", slot, p.END_SLOT_RECORDS * p.RECORD_BYTES))
        e.emit(t.Atomic("max", t.Space.GLOBAL, address, _nanoseconds(e)))

    last = _next_row(e, start, offset)
    e.if_(e.apply("ne", offset, NOT_RECORDING), lambda: _record_with_nanoseconds(e, start, offset, p.END, last))
    if e.partition is e.module.partitions[0]:
        e.if_(e.apply("eq", e.thread, 0), report_end)


def _place(e: Emitter, start: p.StartRecording) -> Value:
    """The block's among those of the log, if it is below their number."""
    x, y, z, width, height = map(e.special, ("ctaid.x", "ctaid.y", "ctaid.z", "nctaid.x", "nctaid.y"))
    block = e.add(x, e.apply("mul", width, e.add(y, e.apply("mul", height, z))))
    return e.apply("and", e.apply("mul", e.cast(block, uint32), e[start.multiplier]), e[start.mask])


def _position(e: Emitter, op: p.Recording) -> tuple[Value, Value]:
    """The offset of the thread's next record, and whether it is to write one."""
    log, offset = op.start.log, e.get(e[op.cursor])
    return offset, e.apply("lt", offset, (log.records - p.CLOSING_ROWS * log.tracks) * p.RECORD_BYTES)


def _record(e: Emitter, start: p.StartRecording, offset: Value, stretch: int, when: Value | None) -> None:
    halves = e.concat([e.value(t.Time(), uint32), e.constant(stretch, uint32)])
    e.emit(t.Store(t.Space.GLOBAL, _address(e, start, offset), halves, 2, when))


def _record_with_nanoseconds(e: Emitter, start: p.StartRecording, offset: Value, stretch: int, other: Value) -> None:
    """Both clocks are read before either is stored, since a store may have to wait."""
    nanoseconds = _nanoseconds(e)
    _record(e, start, offset, stretch, None)
    e.emit(t.Store(t.Space.GLOBAL, _address(e, start, other), nanoseconds))


def _next_row(e: Emitter, start: p.StartRecording, offset: Value) -> Value:
    return e.add(offset, start.log.tracks * p.RECORD_BYTES)


def _address(e: Emitter, start: p.StartRecording, offset: Value) -> Value:
    return e.add(e[start.base], e.cast(offset, uint64))


def _nanoseconds(e: Emitter) -> Value:
    return e.value(t.Time(nanoseconds=True), uint64)
