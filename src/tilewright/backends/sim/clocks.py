"""Vector clocks: what a thread knows to have happened before it.

An *agent* is anything whose accesses have an order of their own: a thread, a warp's copies, an
mbarrier's phases. A clock has a column for each agent of a cluster, holding the latest time of
that agent that is known. Other clusters are known only through their numbered releases (see
`releases.py`). Clocks are never changed in place, so an access can keep the one it had.
"""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.numerics import Array

LANES = 32

# A clock's rows.
SEEN = 0  # what comes before, in the PTX ISA's base causality order
SIGNALLED = 1  # what comes before an arrival from another block that has only a block's scope
FENCED_GLOBAL = 2  # what also has a proxy fence for global memory between it and now
FENCED_SHARED = 3  # the same for the shared memory of rank 0; the other ranks' rows follow

NOBODY = 0
NEVER = (1 << 27) - 1  # the time of something that has not finished


class Role(enum.IntEnum):
    """The agents of a warp, after its lanes."""

    WARP = LANES  # all its lanes: known up to a time only if each of them is
    PROGRESS = enum.auto()  # how far the warp has run, which says nothing of its loads and stores
    INITS = enum.auto()  # of mbarriers, which have a fence of their own
    COPIES = enum.auto()
    STORE_READS = enum.auto()
    STORE_WRITES = enum.auto()
    WGMMAS = enum.auto()  # of the warpgroup that this warp leads


PER_WARP = LANES + len(Role)


@dataclass(slots=True, eq=False)
class Clock:
    """`a | b` knows what either does. A set of releases is an int, with a bit for each."""

    times: Array
    releases: int = 0
    fenced_releases: int = 0  # those with a proxy fence for global memory between them and now

    def __or__(self, other: "Clock") -> "Clock":
        return Clock(
            np.maximum(self.times, other.times),
            self.releases | other.releases,
            self.fenced_releases | other.fenced_releases,
        )

    def seen(self) -> Array:
        return self.times[SEEN]

    def signalled(self) -> Array:
        """What is seen, or has been handed over by another block's arrival of too narrow a scope."""
        return np.maximum(self.times[SEEN], self.times[SIGNALLED])

    def advanced(self, agents: Array | int, time: Array | int) -> "Clock":
        """This clock, also knowing `agents` up to `time`."""
        times = self.times.copy()
        times[SEEN, agents] = np.maximum(times[SEEN, agents], time)
        return Clock(times, self.releases, self.fenced_releases)

    def fenced(self, rows: Sequence[int], done: "Clock") -> "Clock":
        """This clock after a proxy fence for the memories of `rows`, which all of `done` comes before."""
        times, fenced_releases = self.times.copy(), self.fenced_releases
        for row in rows:
            if row == FENCED_GLOBAL:
                np.maximum(times[row], done.seen(), out=times[row])
                fenced_releases |= done.releases
            else:
                np.maximum(times[row], done.signalled(), out=times[row])
        return Clock(times, self.releases, fenced_releases)

    def as_signal(self) -> "Clock":
        """What another block learns from an arrival that has only a block's scope.

        By the letter of the PTX ISA that is nothing. But it is how CUTLASS hands a pipeline's stage
        back to the block that refills it by multicast, so it counts for copies into shared memory.
        """
        times = self.times.copy()
        times[SIGNALLED] = self.signalled()
        times[SEEN] = times[FENCED_GLOBAL] = 0
        return Clock(times)


@dataclass(frozen=True)
class Agents:
    """Numbers the agents of a cluster: for each block, those of its warps and then its mbarriers."""

    blocks: int
    warps: int
    mbarriers: int

    @property
    def per_block(self) -> int:
        return self.warps * PER_WARP + self.mbarriers

    @functools.cached_property
    def progress(self) -> Array:
        """The Role.PROGRESS of every warp."""
        warps = [self.of_warp(rank, warp) for rank in range(self.blocks) for warp in range(self.warps)]
        return np.array(warps) + Role.PROGRESS

    @functools.cached_property
    def beginning(self) -> Clock:
        """The clock that knows nothing."""
        return Clock(np.zeros((FENCED_SHARED + self.blocks, 1 + self.blocks * self.per_block), np.int32))

    def of_warp(self, rank: int, warp: int) -> int:
        """The agent of the warp's first lane."""
        return 1 + rank * self.per_block + warp * PER_WARP

    def of_mbarrier(self, rank: int, number: int) -> int:
        return self.of_warp(rank, self.warps) + number

    def ranks(self, agents: Array) -> Array:
        return (agents - 1) // self.per_block

    def split(self, agents: Array) -> tuple[Array, Array]:
        """Each agent's warp within its block, and its lane or Role."""
        return np.divmod((agents - 1) % self.per_block, PER_WARP)

    def describe(self, agent: int) -> str:
        rank, within = divmod(agent - 1, self.per_block)
        warp, role = divmod(within, PER_WARP)
        if warp >= self.warps:
            return "the TMA unit"
        name = f"warpgroup {warp // 4}" if role == Role.WGMMAS else f"warp {warp}"
        lane = f"lane {role} of " if role < LANES else ""
        return lane + name + (f" of cluster rank {rank}" if self.blocks > 1 else "")
