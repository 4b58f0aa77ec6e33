"""How an access to memory is written down.

A *site* is an operation's number and traits. A *stamp* is an int64 that holds, from the top, a
time, a site and an agent.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.backends.sim.clocks import Clock
from tilewright.backends.sim.faults import Place
from tilewright.backends.sim.timeline import Knowledge
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.thread import ops

AGENT = (1 << 16) - 1
_OP_SHIFT, TIME_SHIFT = 20, 36
SITE = (1 << TIME_SHIFT) - 1 - AGENT


class Trait:
    """The low bits of a site."""

    ATOMIC = 1 << 16  # is strong, so it does not race with its like
    ASYNC = 1 << 17  # goes through the async proxy
    SCATTER = 1 << 18  # any of its writes may win
    NARROW = 1 << 19  # is strong only within its own block


class Sites:
    """Numbers the operations that access memory."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(self, op: Op, traits: int = 0) -> int:
        self.ops.append(op)
        return (len(self.ops) - 1) << _OP_SHIFT | traits

    def __getitem__(self, stamp: int) -> Op:
        return self.ops[(stamp & SITE) >> _OP_SHIFT]

    def is_read_only(self, site: int) -> bool:
        """Whether it is a load of memory that nothing may write while the kernel runs."""
        op = self[site]
        return isinstance(op, ops.Load) and op.read_only


def stamp(time: int, site: int, agents: Any) -> Any:
    return (time << TIME_SHIFT | site) + agents


def made_at(stamp: int, site: int) -> bool:
    return stamp & SITE == site


@functools.cache
def unit_type(size: int) -> np.dtype[Any]:
    """A NumPy type that moves `size` bytes unchanged."""
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


@dataclass(slots=True)
class Access:
    """One operation's reads or writes of aligned units of `size` bytes."""

    place: Place
    knowledge: Knowledge
    site: int
    size: int
    units: Array  # the addresses, divided by the size
    threads: Array | None  # the agent that asks for each unit; None if the whole warp does
    agent: int | None  # who carries it out; None if those threads do
    time: int
    data: Array | None = None  # what is written

    @property
    def verb(self) -> str:
        return "read" if self.data is None else "write"

    @property
    def stamps(self) -> Array:
        """A column with the stamp of each unit, or one for all."""
        agents = np.array([self.agent]) if self.agent is not None or self.threads is None else self.threads
        return stamp(self.time, self.site, agents)[:, None]

    def unknown(self, stamps: Array, row: Callable[[Clock], Array]) -> Array:
        """Which `stamps`, a row of them for each unit, are later than that row of its thread's clock."""
        lanes = self.threads - self.place.agent if self.knowledge.private and self.threads is not None else None
        return stamps >> TIME_SHIFT > self.knowledge.times(row, lanes, stamps & AGENT)

    def part(self, chosen: Array, units: Array) -> "Access":
        """The chosen units alone, renumbered as `units`."""
        threads = None if self.threads is None else self.threads[chosen]
        return replace(self, units=units, threads=threads, data=None if self.data is None else self.data[chosen])

    def in_granules(self, granule: int) -> "Access":
        """The same access, in smaller units."""
        parts = self.size // granule
        if parts == 1:
            return self
        return replace(
            self,
            size=granule,
            units=(self.units[:, None] * parts + np.arange(parts)).ravel(),
            threads=None if self.threads is None else self.threads.repeat(parts),
            data=None if self.data is None else self.data.view(unit_type(granule)),
        )

    def within(self, sorted_units: Array) -> "Access":
        """The part that falls on some units, numbered by their positions among those."""
        positions = sorted_units.searchsorted(self.units).clip(max=sorted_units.size - 1)
        kept = sorted_units[positions] == self.units
        return self.part(kept, positions[kept])


def near_writes(accesses: Sequence[Access]) -> list[Access]:
    """The accesses whose span of addresses meets that of a write. No other can race."""
    writes = np.array([access.data is not None for access in accesses])
    if not writes.any():
        return []
    sizes = np.array([access.size for access in accesses])
    units = np.concatenate([access.units for access in accesses])
    firsts = np.cumsum([0, *(access.units.size for access in accesses[:-1])])
    starts = np.minimum.reduceat(units, firsts) * sizes
    stops = (np.maximum.reduceat(units, firsts) + 1) * sizes
    begun = np.sort(starts[writes]).searchsorted(stops)
    ended = np.sort(stops[writes]).searchsorted(starts, "right")
    return [accesses[number] for number in np.flatnonzero(begun > ended).tolist()]


def contested(pieces: Sequence[Access], owners: Callable[[], Array], nobody: int = -1) -> Array:
    """The units that are written, and that more than one owner touches, in order.

    The pieces have one size, and `owners` gives one for each of their units. `nobody` differs even from itself.
    """
    units = np.concatenate([piece.units for piece in pieces])
    order = units.argsort(kind="stable")
    units = units[order]
    again = units[1:] == units[:-1]
    if not again.any():
        return units[:0]
    owner = owners()[order]
    shared = again & ((owner[1:] != owner[:-1]) | (owner[1:] == nobody))
    if not shared.any():
        return units[:0]
    written = np.repeat([piece.data is not None for piece in pieces], [piece.units.size for piece in pieces])
    return np.intersect1d(units[1:][shared], units[written[order]])
