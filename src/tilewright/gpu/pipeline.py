"""Rings of buffers between a producer team, which loads, and a consumer team, which computes.

Each stage of a ring has two mbarriers. The producer waits on *empty*, fills the stage and signals
*full*. Each consumer warp waits on *full*, and arrives on *empty* when it has finished reading.
"""

from dataclasses import dataclass, field
from functools import partial

from tilewright.gpu import tma
from tilewright.gpu.addressing import addresses, validity
from tilewright.gpu.assign import coalescing
from tilewright.gpu.emitter import Emitter, fix
from tilewright.gpu.lowering import Lowering
from tilewright.gpu.rules.memory import fetch
from tilewright.gpu.streams import Ring, Route, Send, Stream
from tilewright.gpu.survey import Survey
from tilewright.gpu.team import SharedMemory, SharedTile
from tilewright.ir.arith import Cast
from tilewright.ir.nodes import Value
from tilewright.layout.registers import Layout
from tilewright.thread import ops as t
from tilewright.tile import ops

PRODUCER_THREADS = 128
BARRIER_BYTES = 8


@dataclass(eq=False)
class Buffers:
    """The memory of rings that are never in use together. It is placed last, in the room that is left."""

    rings: list[Ring]
    stages: Value
    data: Value
    barriers: Value
    depth: int = field(init=False, default=0)

    @property
    def stage_bytes(self) -> int:
        return max(ring.offset() for ring in self.rings)

    def place(self, memory: SharedMemory) -> None:
        fix(self.stages, self.depth)
        fix(self.data, memory.reserve(self.depth * self.stage_bytes, 1024))

    def initialise(self, b: Emitter, memory: SharedMemory, readers: int) -> None:
        start = memory.reserve(2 * BARRIER_BYTES * self.depth)
        fix(self.barriers, start)
        for i, count in enumerate([_writers(self.rings[0]), readers] * self.depth):
            b.emit(t.MbarrierInit(b.add(memory.base, start + i * BARRIER_BYTES), count))


def _writers(ring: Ring) -> int:
    """How many arrivals make a stage full."""
    return ring.uses(Route.TMA) + PRODUCER_THREADS * (ring.uses(Route.COPY) + ring.uses(Route.REGISTERS))


def allot(b: Emitter, survey: Survey, rings: list[Ring], crowded: bool) -> list[Buffers]:
    """A loop's ring carries on in the buffers of an earlier loop's, which the producer then fills without a gap.

    If `crowded`, rings of like size also take turns within a trip. No wgmma may then stay in flight between trips.
    """

    def takes_turns(ring: Ring, earlier: Ring) -> bool:
        position, (small, large) = ring.block.ops.index, sorted((ring.offset(), earlier.offset()))
        return large <= 2 * small and position(earlier.last) < position(ring.streams[0].op)

    def follows(ring: Ring, earlier: Ring) -> bool:
        if crowded and ring.block is earlier.block:
            return takes_turns(ring, earlier) and _writers(ring) == _writers(earlier)
        nested = any(one.first in other.block.walk() for one, other in ((ring, earlier), (earlier, ring)))
        level = survey.loop_depth(ring.first) == survey.loop_depth(earlier.first)
        return level and not nested and _writers(ring) == _writers(earlier)

    allotted: list[Buffers] = []
    for ring in rings:
        free = [buffers for buffers in allotted if all(follows(ring, earlier) for earlier in buffers.rings)]
        if free:
            min(free, key=lambda buffers: abs(buffers.stage_bytes - ring.offset())).rings.append(ring)
        else:
            allotted.append(Buffers([ring], b.int32(0), b.int32(0), b.int32(0)))
    return allotted


class Cursor:
    """One team's position in some buffers."""

    def __init__(self, lw: Lowering, buffers: Buffers, parity: int) -> None:
        self.lw, self.b, self.buffers = lw, lw.b, buffers
        self._stage, self._parity = (self.b.variable(self.b.int32(start)) for start in (0, parity))

    def _address(self, start: Value, stride: int) -> Value:
        return self.b.add(self.lw.team.memory.base, start, self.b.apply("mul", self.b.get(self._stage), stride))

    def full(self) -> Value:
        return self._address(self.buffers.barriers, 2 * BARRIER_BYTES)

    def empty(self) -> Value:
        return self.b.add(self.full(), BARRIER_BYTES)

    def tile(self, ring: Ring, stream: Stream) -> SharedTile:
        address = self.b.add(self._address(self.buffers.data, self.buffers.stage_bytes), ring.offset(stream))
        return SharedTile(address, stream.layout, (stream.rounding or stream.op).result.dtype)

    def wait(self, barrier: Value) -> None:
        self.b.emit(t.MbarrierWait(barrier, self.b.get(self._parity)))

    def advance(self) -> None:
        b = self.b
        stage, parity = b.add(b.get(self._stage), 1), b.get(self._parity)
        wraps = b.apply("eq", stage, self.buffers.stages)
        b.emit(t.Set(self._stage, b.select(wraps, b.int32(0), stage)))
        b.emit(t.Set(self._parity, b.select(wraps, b.apply("xor", parity, 1), parity)))


class Reader(Cursor):
    """Takes the place of the rings' loads in the consumer."""

    def __init__(self, lw: Lowering, buffers: Buffers, cluster: int) -> None:
        super().__init__(lw, buffers, parity=0)
        self.cluster = cluster
        self._owed = self.b.variable(self.b.int32(-1))
        self._addresses: dict[Stream, Value] = {}
        for ring in buffers.rings:
            for stream in ring.streams:
                lw.replaced[stream.op] = partial(self._receive, ring, stream)
                if stream.rounding:
                    lw.replaced[stream.rounding] = partial(self._rounded, stream.rounding)
            lw.before[ring.first].append(partial(self._acquire, ring))
            lw.after[ring.last].append(partial(self._finish, ring))
            lw.lenders[ring.block].append(self)

    def _receive(self, ring: Ring, stream: Stream) -> None:
        tile = self.tile(ring, stream)
        self._addresses[stream] = tile.address
        self.lw.define_shared(stream.op.result, tile)

    def _rounded(self, cast: Cast) -> None:
        tile = self.lw.shared(cast.source)
        assert tile is not None
        self.lw.define_shared(cast.result, tile)

    def _acquire(self, ring: Ring) -> None:
        # If rings take turns, the stage may be one that a wgmma of this trip still reads.
        self.lw.flight.settle(lambda group: any(lender is self and ticket for lender, ticket in group.loans))
        self.wait(self.full())
        if ring.uses(Route.COPY) and self.lw.plan.target.has_hopper:
            self.b.emit(t.Fence("proxy.async.shared::cta"))

    def _finish(self, ring: Ring) -> None:
        # An arrival alone does not order the threads' own loads before the TMA that refills the stage.
        read_by_threads = any(self._addresses[stream] in self.lw.team.has_read for stream in ring.streams)
        if read_by_threads and any(each.uses(Route.TMA) for each in self.buffers.rings):
            self.b.emit(t.Fence("proxy.async.shared::cta"))
        self.lw.flight.lend(self, self.empty())
        self.advance()

    def release(self, ticket: Value, maybe: bool = False) -> None:
        b = self.b
        lane = b.apply("and", self.lw.team.thread, 31)
        when = b.all(b.apply("lt", lane, self.cluster), b.apply("le", 0, ticket) if maybe else None)
        b.emit(t.WarpSync())
        b.emit(t.MbarrierArrive(ticket, when, rank=lane if self.cluster > 1 else None))

    def postpone(self, ticket: Value | None) -> None:
        self.b.emit(t.Set(self._owed, ticket or self.b.int32(-1)))

    def postponed(self) -> Value:
        return self.b.get(self._owed)


class Writer(Cursor):
    """Lowers the rings' sends in the producer. Its first wait on each stage passes at once."""

    def __init__(
        self, lw: Lowering, buffers: Buffers, sends: dict[Ring, list[Send]], leader: Value | None, rank: Value | None
    ) -> None:
        super().__init__(lw, buffers, parity=1)
        self.leader, self.rank = leader, rank
        for ring in buffers.rings:
            for send in sends[ring]:
                assert isinstance(send.tile.op, ops.Load | ops.Gather)
                lw.replaced[send.tile.op] = lambda: None
                lw.replaced[send] = partial(self._send, send.tile.op, ring, ring.streams[send.stream])
            lw.before[sends[ring][0]].append(partial(self._acquire, ring))
            lw.after[sends[ring][-1]].append(partial(self._publish, ring))

    def _acquire(self, ring: Ring) -> None:
        # A thread that the stage does not wait for could fall a whole lap behind, so it does not wait either.
        if self.leader and all(stream.route is Route.TMA for stream in ring.streams):
            self.b.if_(self.leader, lambda: self.wait(self.empty()))
        else:
            self.wait(self.empty())
        if expected := sum(stream.layout.bytes for stream in ring.streams if stream.route is Route.TMA):
            self.b.emit(t.MbarrierArrive(self.full(), self.leader, expected))

    def _send(self, op: ops.Load | ops.Gather, ring: Ring, stream: Stream) -> None:
        lw, b, team, tile = self.lw, self.b, self.lw.team, self.tile(ring, stream)
        if stream.route is Route.TMA:
            assert isinstance(op, ops.Load)
            tma.load(lw, op, tile, self.full(), self.leader, self.rank)
            return
        footprint = lw.survey.footprints[op]
        if stream.route is Route.REGISTERS:
            layout = coalescing(lw.survey, op, team.bits)
            team.write(tile, fetch(lw, op, layout, op.order, None), layout)
            return
        spread = Layout.blocked(footprint.order[stream.width :], 0, team.bits)
        layout, outer = Layout.around(spread.threads, footprint.order), spread.registers
        source, valid = addresses(lw, op, layout, outer), validity(lw, op, layout, outer)
        size, owner = footprint.element << stream.width, team.first_of(layout.replicas)
        b.emit(t.AsyncCopy(team.addresses(tile, outer, layout.threads), source, size, valid, owner))

    def _publish(self, ring: Ring) -> None:
        if ring.uses(Route.COPY):
            self.b.emit(t.AsyncArrive(self.full()))
        if ring.uses(Route.REGISTERS):
            if self.lw.plan.target.has_hopper:
                self.b.emit(t.Fence("proxy.async.shared::cta"))
            self.b.emit(t.MbarrierArrive(self.full()))
        self.advance()
