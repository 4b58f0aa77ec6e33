"""Memory that remembers who touched it last, and so finds races and missing proxy fences.

Each granule has a stamp for its last write, and one for its last read by each agent.
"""

from collections.abc import Callable

import numpy as np

from tilewright.backends.sim.clocks import LANES, NEVER, Agents, Clock, Role
from tilewright.backends.sim.faults import Fault, mention
from tilewright.backends.sim.records import AGENT, SITE, TIME_SHIFT, Access, Sites, Trait, stamp, unit_type
from tilewright.ir.numerics import Array

POISON = 0xFF  # a NaN in every float type that has a sign and a NaN


class _Reads:
    """The last read of each granule by one asynchronous agent, or by the lanes of one warp.

    Most writes come after all that a warp has read, so its lanes are told apart only on demand.
    """

    def __init__(self, granules: int, agent: int, by_lanes: bool, is_async: bool) -> None:
        self.agent, self.by_lanes, self.is_async = agent, by_lanes, is_async
        self.stamps = np.zeros(granules, np.int64)
        self.latest = 0
        self._unsorted: list[Access] = []
        self._lanes: Array | None = None

    def add(self, access: Access, granules_per_unit: int) -> None:
        self.stamps.reshape(-1, granules_per_unit)[access.units] = stamp(access.time, access.site, self.agent)
        self.latest = max(self.latest, access.time)
        if self.by_lanes:
            self._unsorted.append(access)

    def of_each_lane(self, access: Access, granule: int) -> Array:
        """For each unit of `access`, the stamp of each granule for each lane."""
        if self._lanes is None:
            self._lanes = np.zeros((self.stamps.size, LANES), np.int64)
        for read in self._unsorted:
            assert read.threads is not None
            by_unit = self._lanes.reshape(-1, read.size // granule, LANES)
            by_unit[read.units, :, read.threads - read.place.agent] = read.stamps
        self._unsorted.clear()
        return self._lanes.reshape(-1, access.size // granule * LANES).take(access.units, 0)


class Shadow:
    """`size` poisoned bytes, which are accessed in multiples of `granule`."""

    def __init__(
        self, size: int, granule: int, agents: Agents, sites: Sites, fenced: int, name: Callable[[int], str]
    ) -> None:
        self.granule, self.agents, self.sites = granule, agents, sites
        self.fenced = fenced  # the clocks' row that the async proxy goes by
        self.name = name  # of an offset
        self.bytes = np.full(-(-size // 16) * 16, POISON, np.uint8)
        self.written = np.zeros(self.bytes.size // granule, np.int64)
        self.reads: dict[tuple[int, bool], _Reads] = {}
        # Where several threads wrote one value in no order: a bit for each warp, over one for each lane.
        self.authors: Array | None = None

    def read(self, access: Access) -> Array:
        self.check_read(access)
        agent = access.agent or access.place.agent + Role.WARP
        by_lanes = access.agent is None and access.threads is not None
        if (reads := self.reads.get((agent, by_lanes))) is None:
            reads = _Reads(self.written.size, agent, by_lanes, bool(access.site & Trait.ASYNC))
            self.reads[agent, by_lanes] = reads
        reads.add(access, access.size // self.granule)
        return self.bytes.view(unit_type(access.size)).take(access.units)

    def check_read(self, access: Access) -> None:
        stamps = self._at(self.written, access)
        racing = self._unordered(stamps, access)
        if racing is not None:
            self._forbid(racing & ~self._coauthored(stamps, access), access, stamps, "write")
        self._check_proxy(stamps, access, "write")

    def write(self, access: Access) -> bool:
        """Returns whether any byte changed."""
        assert access.data is not None
        memory = self.bytes.view(unit_type(access.size))
        before, stamps = memory.take(access.units), self._at(self.written, access)
        repeats = self._unordered(stamps, access)
        if repeats is not None:
            self._forbid(repeats & ~self._agrees(before, stamps, access), access, stamps, "write")
        self._check_readers(access, repeats)
        self._check_proxy(stamps, access, "write")

        memory[access.units] = access.data
        self.restamp(access)
        if self.authors is not None or repeats is not None:
            self._credit(access, stamps, repeats)
        if access.threads is not None and not access.site & Trait.ASYNC:
            self._check_duplicates(access, memory)
        return before.tobytes() != access.data.tobytes()

    def restamp(self, access: Access) -> None:
        self._by_unit(self.written, access)[access.units] = access.stamps

    def _by_unit(self, table: Array, access: Access) -> Array:
        return table.reshape(-1, access.size // self.granule)

    def _at(self, table: Array, access: Access) -> Array:
        return self._by_unit(table, access).take(access.units, 0)

    # ---- Order

    def _ordering_row(self, access: Access) -> Callable[[Clock], Array]:
        """A copy into shared memory may also rely on a signal: see `Clock.as_signal`."""
        is_copy_in = access.time == NEVER and access.data is not None
        return Clock.signalled if is_copy_in else Clock.seen

    def _fenced_row(self, clock: Clock) -> Array:
        return clock.times[self.fenced]

    def _unordered(self, stamps: Array, access: Access) -> Array | None:
        """Which stamps are not known to come before the access; None if all are."""
        racing = access.unknown(stamps, self._ordering_row(access))
        if not np.count_nonzero(racing):
            return None
        if access.threads is not None:  # Program order, which includes what the warp did as one, such as ldmatrix.
            agents = stamps & AGENT
            racing &= (agents != access.threads[:, None]) & (agents != access.place.agent + Role.WARP)
        if access.site & Trait.ATOMIC:
            elsewhere = self.agents.ranks(stamps & AGENT) != access.place.rank
            too_narrow = elsewhere & ((stamps | access.site) & Trait.NARROW != 0)
            racing &= (stamps & Trait.ATOMIC == 0) | too_narrow
        return racing if np.count_nonzero(racing) else None

    def _check_proxy(self, stamps: Array, access: Access, other_verb: str) -> None:
        """The async proxy needs a fence after an ordinary access. The other way, its completion implies one."""
        if not access.site & Trait.ASYNC or np.bitwise_and.reduce(stamps, None) & Trait.ASYNC:
            return
        unfenced = access.unknown(stamps, self._fenced_row) & (stamps & Trait.ASYNC == 0)
        if np.count_nonzero(unfenced):
            place, other = self._first(unfenced, access, stamps, other_verb)
            raise Fault(
                f"missing proxy fence: no fence.proxy.async lies between {other} and this {access.verb} of {place}"
            )

    def _check_readers(self, access: Access, repeats: Array | None) -> None:
        clock, crosses = access.knowledge.common, bool(access.site & Trait.ASYNC)
        ordered = self._ordering_row(access)(clock)
        settled = np.minimum(ordered, self._fenced_row(clock)) if crosses else ordered
        for reads in self.reads.values():
            known = (ordered if reads.is_async else settled)[reads.agent]
            if reads.latest <= known:
                continue
            stamps = self._at(reads.stamps, access)
            if stamps.max() >> TIME_SHIFT <= known:
                continue
            if reads.by_lanes:
                stamps = reads.of_each_lane(access, self.granule)
            if (racing := self._unordered(stamps, access)) is not None:
                if repeats is not None:
                    racing &= ~repeats.repeat(racing.shape[1] // repeats.shape[1], 1)
                self._forbid(racing, access, stamps, "read")
            self._check_proxy(stamps, access, "read")

    # ---- Several threads may write one value

    def _agrees(self, others: Array, stamps: Array, access: Access) -> Array:
        """Which granules it does no harm to write in no order with the writes that left `others`."""
        assert access.data is not None
        if access.site & Trait.ASYNC:
            return np.zeros(stamps.shape, bool)
        granules = unit_type(self.granule)
        same = (others.view(granules) == access.data.view(granules)).reshape(stamps.shape)
        return same | (stamps & SITE == access.site) if access.site & Trait.SCATTER else same

    def _check_duplicates(self, access: Access, memory: Array) -> None:
        """Looks for lanes of this one access that wrote the same unit."""
        assert access.threads is not None
        order = np.sort(access.units)
        if not np.count_nonzero(order[1:] == order[:-1]):
            return
        distinct, inverse, counts = np.unique(access.units, return_inverse=True, return_counts=True)
        winners = np.empty(distinct.size, np.int64)
        winners[inverse] = access.threads
        shape = (access.units.size, access.size // self.granule)
        rivals = np.broadcast_to((winners[inverse] != access.threads)[:, None], shape)
        stamps = np.broadcast_to(stamp(access.time, access.site, winners[inverse])[:, None], shape)
        if not access.site & Trait.ATOMIC:
            lost = rivals & ~self._agrees(memory.take(access.units), stamps, access)
            self._forbid(lost, access, stamps, "write")
        shared = counts[inverse] > 1
        bits = self._author_bits(access.threads[shared])[:, None]
        np.bitwise_or.at(self._by_unit(self._authors(), access), access.units[shared], bits)

    def _authors(self) -> Array:
        if self.authors is None:
            self.authors = np.zeros(self.written.size, np.uint64)
        return self.authors

    def _author_bits(self, agents: Array) -> Array:
        warps, lanes = self.agents.split(agents)
        return (1 << (LANES + warps % LANES) | np.where(lanes < LANES, 1 << lanes, (1 << LANES) - 1)).view(np.uint64)

    def _credit(self, access: Access, stamps: Array, repeats: Array | None) -> None:
        authors = self._by_unit(self._authors(), access)
        if repeats is None or access.threads is None:
            authors[access.units] = 0
            return
        both = self._author_bits(stamps & AGENT) | self._author_bits(access.threads)[:, None]
        authors[access.units] = np.where(repeats, authors.take(access.units, 0) | both, np.uint64(0))

    def _coauthored(self, stamps: Array, access: Access) -> Array:
        """Which granules hold a value that the reader wrote too."""
        if self.authors is None:
            return np.zeros(stamps.shape, bool)
        authors = self._at(self.authors, access)
        writers, roles = self.agents.split(stamps & AGENT)
        wrote = writers != access.place.warp
        if access.threads is not None:
            wrote |= authors >> (access.threads[:, None] - access.place.agent).view(np.uint64) & 1 == 1
        return wrote & (roles < LANES) & (authors >> (LANES + access.place.warp) & 1 == 1)

    # ---- Reports

    def _first(self, wrong: Array, access: Access, stamps: Array, verb: str) -> tuple[str, str]:
        """Names the first place that is wrong, and the other access to it."""
        unit, column = np.argwhere(wrong)[0]
        other, granule = int(stamps[unit, column]), column * (access.size // self.granule) // stamps.shape[1]
        place = self.name(int(access.units[unit] * access.size + granule * self.granule))
        if access.threads is not None:
            place += f" by lane {access.threads[unit] - access.place.agent}"
        state = "unfinished " if other >> TIME_SHIFT == NEVER else ""
        who = self.agents.describe(other & AGENT)
        return place, f"the {state}{verb} by {who} ({mention(self.sites[other])})"

    def _forbid(self, racing: Array, access: Access, stamps: Array, other_verb: str) -> None:
        if racing.any():
            place, other = self._first(racing, access, stamps, other_verb)
            raise Fault(f"race: nothing orders this {access.verb} of {place} after {other}")
