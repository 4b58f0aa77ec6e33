"""Races on global memory between blocks.

A launch writes down its accesses in the order in which they are made. At its end, those to bytes
that several blocks touch become the rows of a table, sorted by address. Of the pairs of rows that
conflict, enough are checked for the order of the rest to follow.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tilewright.backends.sim.clocks import FENCED_GLOBAL, SEEN, Agents, Clock
from tilewright.backends.sim.dependents import Primary
from tilewright.backends.sim.faults import Fault, Place, mention
from tilewright.backends.sim.records import (
    AGENT,
    TIME_SHIFT,
    Access,
    Sites,
    Trait,
    contested,
    near_writes,
    unit_type,
)
from tilewright.backends.sim.releases import Reach, Releases
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.thread import ops

# The ledger is checked and emptied when it holds about so many bytes: an access keeps 16 for each unit, and a clock.
MOST_BYTES = 1 << 29
ACCESS_BYTES = 4096

Pairs = tuple[Array, Array]  # the earlier rows, and the later


class Ledger:
    def __init__(self, agents: Agents, sites: Sites, releases: Releases, name: Callable[[int], str]) -> None:
        self.agents, self.sites, self.releases, self.name = agents, sites, releases, name
        self.primary: Primary | None = None  # the launch before, if this one may overlap with it
        self.accesses: list[Access] = []
        self._bytes = 0

    def add(self, access: Access) -> None:
        if self.primary and (address := self.primary.conflict(access)) is not None:
            raise Fault(
                f"race: this {access.verb} of {self.name(address)} is not after a griddepcontrol.wait, "
                f"so it may overlap with the launch of {self.primary.name} before it"
            )
        self.accesses.append(access)
        self._bytes += ACCESS_BYTES + 16 * access.units.size
        if self._bytes > MOST_BYTES:
            self.check()
            self.accesses, self._bytes = [], 0

    def check(self) -> None:
        """Raises TileCheckError at the first access that races with another block's."""
        if len({access.place.position for access in self.accesses}) < 2:
            return
        accesses = near_writes(self.accesses)
        if all(self.reach(access) is Reach.DEVICE for access in accesses):
            return
        granule = min(access.size for access in accesses)
        pieces = [access.in_granules(granule) for access in accesses]
        units = contested(pieces, lambda: _column(pieces, lambda piece: self.block(piece.place)))
        if units.size:
            parts = (piece.within(units) for piece in pieces)
            _Table(self, [part for part in parts if part.units.size], units).check()

    def block(self, place: Place) -> int:
        return place.cluster * self.agents.blocks + place.rank

    def reach(self, access: Access) -> Reach:
        """How far away a strong access may be that it does not race with. A weak one counts as a block's."""
        op = self.sites[access.site]
        if access.site & Trait.ATOMIC and isinstance(op, ops.Load | ops.Store | ops.Atomic):
            return Reach.of(op.scope)
        return Reach.DEVICE if access.site & Trait.ATOMIC else Reach.BLOCK


def _column(accesses: list[Access], of: Callable[[Access], int]) -> Array:
    """A number for each access, repeated for each of its units."""
    return np.repeat([of(access) for access in accesses], [access.units.size for access in accesses])


def _lanes(access: Access) -> Array:
    return np.zeros(1, np.int64) if access.threads is None else access.threads - access.place.agent


def observes(op: Op) -> bool:
    """Whether a strong access reads in the memory model's sense. An atomic that is only a `red` does not."""
    return isinstance(op, ops.Load) or (isinstance(op, ops.Atomic) and bool(op.results or op.order.acquires))


class _Table:
    """A row for each access to each contested unit. One unit's rows are together, in the order of their making."""

    def __init__(self, ledger: Ledger, accesses: list[Access], units: Array) -> None:
        self.ledger, self.accesses, self.units = ledger, accesses, units
        sizes = [access.units.size for access in accesses]
        unsorted = np.concatenate([access.units for access in accesses])
        order = unsorted.argsort(kind="stable")

        def column(of: Callable[[Access], int]) -> Array:
            return _column(accesses, of)[order]

        def by_unit(of: Callable[[Access], Array]) -> Array:
            return np.concatenate([np.broadcast_to(of(access), access.units.shape) for access in accesses])[order]

        nothing = np.zeros(1, unit_type(accesses[0].size))
        self.unit = unsorted[order]
        self.access = np.arange(len(accesses)).repeat(sizes)[order]
        self.block = column(lambda access: ledger.block(access.place))
        self.cluster = self.block // ledger.agents.blocks
        self.reach = column(ledger.reach)
        self.writes = column(lambda access: access.data is not None)
        self.read_only = column(lambda access: ledger.sites.is_read_only(access.site))
        self.observes = column(lambda access: bool(access.site & Trait.ATOMIC) and observes(ledger.sites[access.site]))
        self.stamp = by_unit(lambda access: access.stamps[:, 0])
        self.lane = by_unit(_lanes)
        self.value = by_unit(lambda access: nothing if access.data is None else access.data)

    def check(self) -> None:
        earlier, later = (np.concatenate(rows) for rows in zip(*self._candidates()))
        wanted = self._conflict(earlier, later)
        earlier, later = earlier[wanted], later[wanted]
        if (misread := np.flatnonzero(self.read_only[earlier] | self.read_only[later])).size:
            raise self._misread(earlier[misread[0]], later[misread[0]])

        # The pairs of one later access and one earlier cluster share a clock.
        groups = self.access[later] * (self.cluster.max() + 1) + self.cluster[earlier]
        order = groups.argsort(kind="stable")
        for pairs in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if order.size else ():
            self._check_group(earlier[pairs], later[pairs])

    # ---- Which pairs to check

    def _candidates(self) -> Iterator[Pairs]:
        """A weak write conflicts with every row, so the rows on its two sides are ordered through it."""
        rows, count = np.arange(self.unit.size), self.unit.size
        divides = self.writes & (self.reach == Reach.BLOCK)
        previous = np.maximum.accumulate(np.where(divides, rows, 0))
        following = np.minimum.accumulate(np.where(divides, rows, count - 1)[::-1])[::-1]
        yield previous[:-1], rows[1:]
        yield rows[~divides], following[~divides]

        stretch = np.cumsum(divides | (np.diff(self.unit, prepend=-1) != 0))
        narrow = ~divides & (self.reach < Reach.DEVICE)
        yield _within(stretch, rows[self.writes & ~divides], rows[narrow])
        yield _within(stretch, rows[self.writes & narrow], rows[~self.writes & ~narrow])

    def _conflict(self, earlier: Array, later: Array) -> Array:
        """Which pairs race unless something orders them. As within a block, two may write the same value."""
        distance = np.where(self.cluster[earlier] == self.cluster[later], Reach.CLUSTER, Reach.DEVICE)
        morally_strong = np.minimum(self.reach[earlier], self.reach[later]) >= distance
        both_write = self.writes[earlier] & self.writes[later]
        weak = (self.stamp[earlier] | self.stamp[later]) & Trait.ATOMIC == 0
        return (
            (self.unit[earlier] == self.unit[later])
            & (self.block[earlier] != self.block[later])
            & (self.writes[earlier] | self.writes[later])
            & ~morally_strong
            & ~(both_write & weak & (self.value[earlier] == self.value[later]))
        )

    # ---- Whether they are ordered

    def _check_group(self, earlier: Array, later: Array) -> None:
        access, cluster = self.accesses[self.access[later[0]]], int(self.cluster[earlier[0]])
        stamps, lanes = self.stamp[earlier, None], None if access.threads is None else self.lane[later]

        def unknown(fenced: bool) -> Array:
            row = partial(self._seen_of, cluster, access.place, fenced)
            return (stamps >> TIME_SHIFT > access.knowledge.times(row, lanes, stamps & AGENT))[:, 0]

        for pair in np.flatnonzero(unknown(fenced=False)):
            if not self._was_observed(earlier[pair], later[pair]):
                raise self._report("race: nothing orders this {this} after {other}", earlier[pair], later[pair])
        if access.site & Trait.ASYNC:
            for pair in np.flatnonzero(unknown(fenced=True) & (stamps[:, 0] & Trait.ASYNC == 0)):
                text = "missing proxy fence: no fence.proxy.async lies between {other} and this {this}"
                raise self._report(text, earlier[pair], later[pair])

    def _seen_of(self, cluster: int, place: Place, fenced: bool, clock: Clock) -> Array:
        if cluster == place.cluster:
            return clock.times[FENCED_GLOBAL if fenced else SEEN]
        return self.ledger.releases.seen_of(cluster, clock, fenced)

    def _was_observed(self, earlier: int, later: int) -> bool:
        """A strong write also comes before whatever follows a strong read that sees it, however relaxed both are.

        So the block that counts last may reset the counter with a weak store.
        """
        between = slice(earlier + 1, later)
        distance = Reach.CLUSTER if self.cluster[earlier] == self.cluster[later] else Reach.DEVICE
        readers = self.observes[between] & (self.block[between] == self.block[later])
        readers &= self.reach[between] >= distance
        return bool(self.writes[earlier] and self.reach[earlier] >= distance and readers.any())

    # ---- Reports

    def _address(self, row: int) -> str:
        return self.ledger.name(int(self.units[self.unit[row]]) * self.accesses[0].size)

    def _report(self, text: str, earlier: int, later: int) -> TileCheckError:
        first, second, sites = self.accesses[self.access[earlier]], self.accesses[self.access[later]], self.ledger.sites
        who = f"{self.ledger.agents.describe(int(self.stamp[earlier]) & AGENT)} of block {first.place.position}"
        other = f"the {first.verb} by {who} ({mention(sites[first.site])})"
        fault = text.format(this=f"{second.verb} of {self._address(later)}", other=other)
        return second.place.error(sites[second.site], fault)

    def _misread(self, *rows: int) -> TileCheckError:
        load, write = (self.accesses[self.access[row]] for row in sorted(rows, key=lambda row: self.writes[row]))
        writer = f"{mention(self.ledger.sites[write.site])} of block {write.place.position}"
        fault = f"this load is marked read-only, but {writer} wrote {self._address(rows[0])}"
        return load.place.error(self.ledger.sites[load.site], fault)


def _within(stretch: Array, some: Array, others: Array) -> Pairs:
    """Every pair of one of `some` rows and one of the `others` that lie in the same stretch."""
    starts = stretch[others].searchsorted(stretch[some])
    counts = stretch[others].searchsorted(stretch[some], "right") - starts
    offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    one, other = some.repeat(counts), others[starts.repeat(counts) + offsets]
    return np.minimum(one, other), np.maximum(one, other)
