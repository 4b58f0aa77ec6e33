"""Memory that remembers who touched it last, and so finds races.

Each granule has a *stamp* for its last write, and one for its last read by each agent. A stamp is
an int64 that holds, from the top, a time, a site and an agent.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.backends.sim.clocks import LANES, NEVER, SEEN, Agents, Role
from tilewright.backends.sim.faults import Fault, mention
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array

if TYPE_CHECKING:
    from tilewright.backends.sim.machine import Warp

POISON = 0xFF  # a NaN in every float type that has a sign and a NaN

_AGENT = (1 << 16) - 1
_OP_SHIFT, _TIME_SHIFT = 19, 36
_SITE = (1 << _TIME_SHIFT) - 1 - _AGENT


class Trait:
    """The low bits of a site."""

    ATOMIC = 1 << 16  # does not race with its like
    ASYNC = 1 << 17  # goes through the async proxy
    SCATTER = 1 << 18  # any of its writes may win


class Sites:
    """Numbers the operations that access memory."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, op: Op, traits: int = 0) -> int:
        self.ops.append(op)
        return (len(self.ops) - 1) << _OP_SHIFT | traits

    def __getitem__(self, stamp: int) -> Op:
        return self.ops[(stamp & _SITE) >> _OP_SHIFT]


class Verb(enum.Enum):
    READ = "read"
    WRITE = "write"


def stamp(time: int, site: int, agents: Any) -> Any:
    return (time << _TIME_SHIFT | site) + agents


def made_at(stamp: int, site: int) -> bool:
    return stamp & _SITE == site


@functools.cache
def unit_type(size: int) -> np.dtype[Any]:
    """A NumPy type that moves `size` bytes unchanged."""
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


@dataclass(slots=True)
class Access:
    """One operation's reads or writes of aligned units of `size` bytes."""

    warp: "Warp"
    clock: Array
    site: int
    size: int
    units: Array  # the addresses, divided by the size
    threads: Array | None  # the agent that asks for each unit; None if the whole warp does
    agent: int | None  # who carries it out; None if those threads do
    time: int
    data: Array | None = None  # what is written

    @property
    def stamps(self) -> Array:
        """A column with the stamp of each unit, or one for all."""
        agents = np.array([self.agent]) if self.agent is not None or self.threads is None else self.threads
        return stamp(self.time, self.site, agents)[:, None]


class Shadow:
    """`size` poisoned bytes, which are accessed in multiples of `granule`."""

    def __init__(
        self, size: int, granule: int, agents: Agents, sites: Sites, fenced: int, name: Callable[[int], str]
    ) -> None:
        self.granule, self.agents, self.sites = granule, agents, sites
        self.fenced = fenced  # the clocks' row that reads through the async proxy go by
        self.name = name  # of an offset
        self.bytes = np.full(-(-size // 16) * 16, POISON, np.uint8)
        self.written = np.zeros(self.bytes.size // granule, np.int64)
        self.reads: dict[int, Array] = {}
        self.last_read: dict[int, int] = {}
        # Where several threads wrote one value in no order: a bit for each warp, over one for each lane.
        self.authors: Array | None = None

    def read(self, access: Access) -> Array:
        self.check_read(access)
        reader = access.agent or access.warp.agent + Role.READS
        if reader not in self.reads:
            self.reads[reader] = np.zeros_like(self.written)
        self._by_unit(self.reads[reader], access)[access.units] = stamp(access.time, access.site, reader)
        self.last_read[reader] = max(self.last_read.get(reader, 0), access.time)
        return self.bytes.view(unit_type(access.size)).take(access.units)

    def check_read(self, access: Access) -> None:
        stamps = self._at(self.written, access)
        racing = self._unordered(stamps, access)
        if racing is not None:
            self._forbid(racing & ~self._coauthored(stamps, access), access, Verb.READ, stamps, Verb.WRITE)
        if access.site & Trait.ASYNC and not np.bitwise_and.reduce(stamps, None) & Trait.ASYNC:
            unfenced = stamps >> _TIME_SHIFT > access.clock[self.fenced].take(stamps & _AGENT)
            if (unfenced := unfenced & (stamps & Trait.ASYNC == 0)).any():
                place, other = self._first(unfenced, access, stamps, Verb.WRITE)
                raise Fault(f"missing proxy fence: no fence.proxy.async lies between {other} and this read of {place}")

    def write(self, access: Access) -> bool:
        """Returns whether any byte changed."""
        assert access.data is not None
        memory = self.bytes.view(unit_type(access.size))
        before, stamps = memory.take(access.units), self._at(self.written, access)
        repeats = self._unordered(stamps, access)
        if repeats is not None:
            self._forbid(repeats & ~self._agrees(before, stamps, access), access, Verb.WRITE, stamps, Verb.WRITE)
        self._check_readers(access, repeats)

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

    def _unordered(self, stamps: Array, access: Access) -> Array | None:
        """Which stamps are not known to come before the access; None if all are."""
        agents = stamps & _AGENT
        racing = stamps >> _TIME_SHIFT > access.clock[SEEN].take(agents)
        if not np.count_nonzero(racing):
            return None
        if access.threads is not None:
            racing &= agents != access.threads[:, None]
        if access.site & Trait.ATOMIC:
            racing &= stamps & Trait.ATOMIC == 0
        return racing if np.count_nonzero(racing) else None

    def _check_readers(self, access: Access, repeats: Array | None) -> None:
        seen, own = access.clock[SEEN], access.warp.agent + Role.READS
        for reader, time in self.last_read.items():
            if reader != own and time > seen[reader]:
                stamps = self._at(self.reads[reader], access)
                if (racing := self._unordered(stamps, access)) is not None:
                    racing = racing if repeats is None else racing & ~repeats
                    self._forbid(racing, access, Verb.WRITE, stamps, Verb.READ)

    # ---- Several threads may write one value

    def _agrees(self, others: Array, stamps: Array, access: Access) -> Array:
        """Which granules it does no harm to write in no order with the writes that left `others`."""
        assert access.data is not None
        if access.site & Trait.ASYNC:
            return np.zeros(stamps.shape, bool)
        granules = unit_type(self.granule)
        same = (others.view(granules) == access.data.view(granules)).reshape(stamps.shape)
        return same | (stamps & _SITE == access.site) if access.site & Trait.SCATTER else same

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
            self._forbid(lost, access, Verb.WRITE, stamps, Verb.WRITE)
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
        both = self._author_bits(stamps & _AGENT) | self._author_bits(access.threads)[:, None]
        authors[access.units] = np.where(repeats, authors.take(access.units, 0) | both, np.uint64(0))

    def _coauthored(self, stamps: Array, access: Access) -> Array:
        """Which granules hold a value that the reader wrote too."""
        if self.authors is None:
            return np.zeros(stamps.shape, bool)
        authors = self._at(self.authors, access)
        writers, roles = self.agents.split(stamps & _AGENT)
        wrote = writers != access.warp.index
        if access.threads is not None:
            wrote |= authors >> (access.threads[:, None] - access.warp.agent).view(np.uint64) & 1 == 1
        return wrote & (roles < LANES) & (authors >> (LANES + access.warp.index) & 1 == 1)

    # ---- Reports

    def _first(self, wrong: Array, access: Access, stamps: Array, verb: Verb) -> tuple[str, str]:
        """Names the first place that is wrong, and the other access to it."""
        unit, granule = np.argwhere(wrong)[0]
        other = int(stamps[unit, granule])
        place = self.name(int(access.units[unit] * access.size + granule * self.granule))
        if access.threads is not None:
            place += f" by lane {access.threads[unit] - access.warp.agent}"
        state = "unfinished " if other >> _TIME_SHIFT == NEVER else ""
        who = self.agents.describe(other & _AGENT)
        return place, f"the {state}{verb.value} by {who} ({mention(self.sites[other])})"

    def _forbid(self, racing: Array, access: Access, verb: Verb, stamps: Array, other_verb: Verb) -> None:
        if racing.any():
            place, other = self._first(racing, access, stamps, other_verb)
            raise Fault(f"race: nothing orders this {verb.value} of {place} after {other}")
