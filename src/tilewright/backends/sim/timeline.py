"""What each lane of a warp knows to have happened, and how it tells others.

Lanes are threads of their own, as in the PTX ISA: running in step orders nothing, and a load may
finish long after its instruction. So a lane's access comes before another thread's only through
a barrier, or a release by that lane and an acquire by that thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.backends.sim.clocks import LANES, SEEN, Agents, Clock, Role
from tilewright.backends.sim.faults import Place
from tilewright.backends.sim.releases import Reach, Releases
from tilewright.core.modes import MemoryOrder
from tilewright.ir.numerics import Array


@dataclass(slots=True)
class Knowledge:
    """The clock that all lanes of a warp share, and what some lanes know besides. It is never changed in place."""

    common: Clock
    private: tuple[tuple[Array, Clock], ...] = ()

    def of_any(self, lanes: Array) -> Clock:
        clock = self.common
        for owners, extra in self.private:
            if np.count_nonzero(owners & lanes):
                clock |= extra
        return clock

    def among(self, lanes: Array) -> "Knowledge":
        """The same for those lanes, with all that they share in the common clock."""
        common, private = self.common, []
        for owners, extra in self.private:
            if np.count_nonzero(lanes & ~owners):
                private.append((owners, extra))
            else:
                common |= extra
        return Knowledge(common, tuple(private))

    def times(self, row: Callable[[Clock], Array], lanes: Array | None, agents: Array) -> Array:
        """Up to when each of `lanes` knows the agents in its row of `agents`. None stands for the whole warp."""
        known = row(self.common).take(agents)
        if lanes is not None:
            for owners, extra in self.private:
                known = np.maximum(known, row(extra).take(agents) * owners[lanes, None])
        return known


@dataclass(slots=True)
class _Fence:
    """The first half of a release pattern. A strong write by one of its lanes is the second."""

    lanes: Array
    reach: Reach
    released: Callable[[Array], Clock]  # by some of those lanes
    messages: dict[tuple[bytes, Reach], int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Signal:
    """What an arrival brings to a barrier: a clock for any waiter, and releases for those with the scope."""

    clock: Clock
    message: int = 0

    def __or__(self, other: "Signal") -> "Signal":
        return Signal(self.clock | other.clock, self.message | other.message)


class Timeline:
    """`lanes` are always masks of 32, and `present` is that of the lanes which the warp has."""

    def __init__(self, place: Place, present: Array, agents: Agents, releases: Releases) -> None:
        self.place, self.present, self.agents, self.releases = place, present, agents, releases
        self.beginning = agents.beginning
        self.knowledge = Knowledge(self.beginning)
        self.now = 1
        self.published = 0  # the releases that it has made
        self._fences: dict[tuple[bytes, Reach, str], _Fence] = {}
        self._observed: dict[bytes, tuple[Array, int]] = {}  # by strong reads, and not yet acquired

    def _is_everyone(self, lanes: Array) -> bool:
        return lanes is self.present or lanes.tobytes() == self.present.tobytes()

    def tick(self) -> int:
        """The time of all that the warp has done so far. What it does next is later."""
        self.now += 1
        return self.now - 1

    # ---- Barriers

    def release(self, lanes: Array) -> Clock:
        """A clock that knows all that the lanes have done, and all that they know."""
        return self._released(self.knowledge, lanes, self.tick())

    def _released(self, knowledge: Knowledge, lanes: Array, time: int) -> Clock:
        known = knowledge.of_any(lanes)
        times = known.times.copy()
        own = times[SEEN, self.place.agent :]
        if self._is_everyone(lanes):
            own[: Role.PROGRESS + 1] = time
        else:
            own[:LANES][lanes] = own[Role.PROGRESS] = time
        return Clock(times, known.releases, known.fenced_releases)

    def learn(self, clock: Clock, lanes: Array) -> None:
        common, private = self.knowledge.common, self.knowledge.private
        if self._is_everyone(lanes):
            self.knowledge = Knowledge(common | clock, private)
            return
        others = []
        for owners, extra in private:
            if owners.tobytes() == lanes.tobytes():
                clock |= extra
            else:
                others.append((owners, extra))
        self.knowledge = Knowledge(common, (*others, (lanes, clock)))

    def meet(self, clock: Clock) -> None:
        """The whole warp passes a barrier, whose `clock` has what it released there."""
        self.knowledge = Knowledge(clock)

    def synchronise(self, lanes: Array) -> None:
        """A barrier among some lanes, or all."""
        if self._is_everyone(lanes):
            self.meet(self.release(lanes))
        else:
            self.learn(self.release(lanes), lanes)

    def advance(self, agents: Array | int, time: Array | int, lanes: Array) -> None:
        """The lanes have waited for asynchronous agents' work up to `time`."""
        self.learn(self.beginning.advanced(agents, time), lanes)

    def progress(self, lanes: Array) -> Clock:
        """All that a relaxed arrival tells: how far this warp has come, and those that it has waited for."""
        warps = self.agents.progress
        return self.beginning.advanced(warps, self.release(lanes).signalled()[warps])

    # ---- Fences

    def proxy_fence(self, rows: Sequence[int], lanes: Array) -> None:
        """Orders all that comes before the lanes, in the memories of `rows`, with the async proxy."""
        knowledge = self.knowledge.among(lanes)
        done = self._released(Knowledge(knowledge.common), lanes, self.tick())
        self.learn(self.beginning.fenced(rows, done), lanes)
        for owners, extra in knowledge.private:
            if np.count_nonzero(both := owners & lanes):
                self.learn(self.beginning.fenced(rows, extra), both)

    def release_fence(self, reach: Reach, lanes: Array) -> None:
        knowledge, time = self.knowledge, self.tick()
        fence = _Fence(lanes, reach, lambda writers: self._released(knowledge, writers, time))
        self._fences[lanes.tobytes(), reach, "memory"] = fence

    def initialisation_fence(self, lanes: Array) -> None:
        """A release fence for the cluster that covers only this warp's `mbarrier.init`s."""
        agent = self.place.agent + Role.INITS
        clock = self.beginning.advanced(agent, self.knowledge.of_any(lanes).seen()[agent])
        self._fences[lanes.tobytes(), Reach.CLUSTER, "mbarriers"] = _Fence(lanes, Reach.CLUSTER, lambda writers: clock)

    def acquire_fence(self, reach: Reach, lanes: Array) -> None:
        for readers, message in self._observed.values():
            if np.count_nonzero(both := readers & lanes):
                self._acquire(self.releases.in_scope(message, self.place, reach), both)

    # ---- Strong accesses

    def send(self, order: MemoryOrder, reach: Reach, lanes: Array) -> int:
        """The message that a strong write by the lanes carries."""
        if order.releases:
            message = self.releases.publish(self.place, self.release(lanes), reach)
            self.published |= message
            return message
        message = 0
        for fence in self._fences.values():
            if np.count_nonzero(writers := fence.lanes & lanes):
                key = writers.tobytes(), min(reach, fence.reach)
                if key not in fence.messages:
                    fence.messages[key] = self.releases.publish(self.place, fence.released(writers), key[1])
                message |= fence.messages[key]
        return message

    def receive(self, message: int, order: MemoryOrder, reach: Reach, lanes: Array) -> None:
        """A strong read by the lanes finds `message`. Unless it acquires, that waits for a fence."""
        if not message:
            return
        message = self.releases.in_scope(message, self.place, reach)
        if order.acquires:
            self._acquire(message, lanes)
        else:
            _, earlier = self._observed.get(lanes.tobytes(), (lanes, 0))
            self._observed[lanes.tobytes()] = (lanes, earlier | message)

    def _acquire(self, message: int, lanes: Array) -> None:
        known = self.knowledge.among(lanes).common
        if message & ~known.releases:
            self.learn(self.releases.acquired(known, message, self.place), lanes)

    # ---- Barriers that have a memory order and a scope

    def arrive(self, order: MemoryOrder, reach: Reach, lanes: Array, remote: bool) -> Signal:
        """An arrival at an mbarrier, which is another block's if `remote`."""
        if not order.releases:
            return Signal(self.progress(lanes), self.send(order, reach, lanes))
        if not remote:
            return Signal(self.release(lanes))
        return Signal(self.release(lanes).as_signal(), self.send(order, reach, lanes) if reach > Reach.BLOCK else 0)

    def depart(self, signal: Signal, order: MemoryOrder, reach: Reach, lanes: Array) -> None:
        """The lanes see a barrier's phase complete, in which `signal` was gathered."""
        message = signal.message
        if order.acquires:
            self.learn(signal.clock, lanes)
        else:
            message |= self.releases.publish(self.place, signal.clock, Reach.BLOCK)
        self.receive(message, order, reach, lanes)
