"""The profiler's probes. Amid a kernel's work they are predicated, as a branch may make ptxas serialise wgmma."""

from tilewright.core.dtypes import uint32, uint64
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.core.target import WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.ir import probes as p
from tilewright.ir.nodes import Value
from tilewright.layout.linear import log2
from tilewright.thread import ops as t

NOT_RECORDING = (1 << 32) - 1


@rules(p.StartRecording)
def start_recording(e: Emitter, op: p.StartRecording) -> Value:
    x, y, z, width, height = map(e.special, ("ctaid.x", "ctaid.y", "ctaid.z", "nctaid.x", "nctaid.y"))
    block = e.add(x, e.apply("mul", width, e.add(y, e.apply("mul", height, z))))
    place = e.apply("and", e.apply("mul", e.cast(block, uint32), e[op.multiplier]), e[op.mask])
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


@rules(p.Probe)
def probe(e: Emitter, op: p.Probe) -> None:
    offset, has_room = _position(e, op)
    _record(e, op.start, offset, op.stretch, has_room)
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
