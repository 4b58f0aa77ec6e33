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
    """A ring's place in shared memory. It is chosen last, from the room that everything else has left."""

    ring: Ring
    stages: Value
    data: Value
    barriers: Value
    depth: int = field(init=False, default=0)

    @staticmethod
    def unplaced(b: Emitter, ring: Ring) -> "Buffers":
        return Buffers(ring, b.int32(0), b.int32(0), b.int32(0))

    def place(self, memory: SharedMemory) -> None:
        fix(self.stages, self.depth)
        fix(self.data, memory.reserve(self.depth * self.ring.offset(), 1024))

    def initialise(self, b: Emitter, memory: SharedMemory, readers: int) -> None:
        start, ring = memory.reserve(2 * BARRIER_BYTES * self.depth), self.ring
        fix(self.barriers, start)
        writers = ring.uses(Route.TMA) + PRODUCER_THREADS * (ring.uses(Route.COPY) + ring.uses(Route.REGISTERS))
        for i, count in enumerate([writers, readers] * self.depth):
            b.emit(t.MbarrierInit(b.add(memory.base, start + i * BARRIER_BYTES), count))


class Cursor:
    """One team's position in a ring."""

    def __init__(self, lw: Lowering, buffers: Buffers, parity: int) -> None:
        self.lw, self.b, self.buffers, self.ring = lw, lw.b, buffers, buffers.ring
        self._stage, self._parity = (self.b.variable(self.b.int32(start)) for start in (0, parity))

    def _address(self, start: Value, stride: int) -> Value:
        return self.b.add(self.lw.team.memory.base, start, self.b.apply("mul", self.b.get(self._stage), stride))

    def full(self) -> Value:
        return self._address(self.buffers.barriers, 2 * BARRIER_BYTES)

    def empty(self) -> Value:
        return self.b.add(self.full(), BARRIER_BYTES)

    def tile(self, stream: Stream) -> SharedTile:
        address = self.b.add(self._address(self.buffers.data, self.ring.offset()), self.ring.offset(stream))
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
    """Takes the place of a ring's loads in the consumer."""

    def __init__(self, lw: Lowering, buffers: Buffers, cluster: int) -> None:
        super().__init__(lw, buffers, parity=0)
        self.cluster = cluster
        self._owed = self.b.variable(self.b.int32(-1))
        for stream in self.ring.streams:
            lw.replaced[stream.op] = partial(self._receive, stream)
            if stream.rounding:
                lw.replaced[stream.rounding] = partial(self._rounded, stream.rounding)
        lw.before[self.ring.first].append(self._acquire)
        lw.after[self.ring.last].append(self._finish)
        lw.lenders[self.ring.block].append(self)

    def _receive(self, stream: Stream) -> None:
        self.lw.define_shared(stream.op.result, self.tile(stream))

    def _rounded(self, cast: Cast) -> None:
        tile = self.lw.shared(cast.source)
        assert tile is not None
        self.lw.define_shared(cast.result, tile)

    def _acquire(self) -> None:
        self.wait(self.full())
        if self.ring.uses(Route.COPY) and self.lw.plan.target.has_hopper:
            self.b.emit(t.Fence("proxy.async.shared::cta"))

    def _finish(self) -> None:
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
    """Lowers a ring's sends in the producer. Its first wait on each stage passes at once."""

    def __init__(
        self, lw: Lowering, buffers: Buffers, sends: list[Send], leader: Value | None, rank: Value | None
    ) -> None:
        super().__init__(lw, buffers, parity=1)
        self.leader, self.rank = leader, rank
        for send in sends:
            assert isinstance(send.tile.op, ops.Load | ops.Gather)
            lw.replaced[send.tile.op] = lambda: None
            lw.replaced[send] = partial(self._send, send.tile.op, self.ring.streams[send.stream])
        lw.before[sends[0]].append(self._acquire)
        lw.after[sends[-1]].append(self._publish)

    def _acquire(self) -> None:
        # A thread that the stage does not wait for could fall a whole lap behind, so it does not wait either.
        if self.leader and all(stream.route is Route.TMA for stream in self.ring.streams):
            self.b.if_(self.leader, lambda: self.wait(self.empty()))
        else:
            self.wait(self.empty())
        if expected := sum(stream.layout.bytes for stream in self.ring.streams if stream.route is Route.TMA):
            self.b.emit(t.MbarrierArrive(self.full(), self.leader, expected))

    def _send(self, op: ops.Load | ops.Gather, stream: Stream) -> None:
        lw, b, team, tile = self.lw, self.b, self.lw.team, self.tile(stream)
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

    def _publish(self) -> None:
        if self.ring.uses(Route.COPY):
            self.b.emit(t.AsyncArrive(self.full()))
        if self.ring.uses(Route.REGISTERS):
            if self.lw.plan.target.has_hopper:
                self.b.emit(t.Fence("proxy.async.shared::cta"))
            self.b.emit(t.MbarrierArrive(self.full()))
        self.advance()
