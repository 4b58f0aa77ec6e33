"""Vector clocks: what a warp knows to have happened.

An *agent* is anything whose accesses have an order of their own: a thread, a warp's copies, an
mbarrier's phases. A clock has a column for each agent of a cluster, holding the latest time of
that agent that is known. Clocks are never changed in place, so an access can keep the one it had.
"""

import enum
from dataclasses import dataclass

import numpy as np

from tilewright.ir.numerics import Array

LANES = 32

# A clock's rows: what happened before, and what also had a proxy fence for that memory after it.
SEEN, FENCED_SHARED, FENCED_GLOBAL = range(3)

NOBODY = 0
NEVER = (1 << 27) - 1  # the time of something that has not finished


class Role(enum.IntEnum):
    """The agents of a warp, after its lanes."""

    READS = LANES  # converged lanes read in order, so they count as one
    COPIES = enum.auto()
    STORE_READS = enum.auto()
    STORE_WRITES = enum.auto()
    WGMMAS = enum.auto()  # of the warpgroup that this warp leads


PER_WARP = LANES + len(Role)


@dataclass(frozen=True)
class Agents:
    """Numbers the agents of a cluster: for each block, those of its warps and then its mbarriers."""

    blocks: int
    warps: int
    mbarriers: int

    @property
    def per_block(self) -> int:
        return self.warps * PER_WARP + self.mbarriers

    def beginning(self) -> Array:
        """The clock that knows nothing."""
        return np.zeros((3, 1 + self.blocks * self.per_block), np.int32)

    def of_warp(self, rank: int, warp: int) -> int:
        """The agent of the warp's first lane."""
        return 1 + rank * self.per_block + warp * PER_WARP

    def of_mbarrier(self, rank: int, number: int) -> int:
        return self.of_warp(rank, self.warps) + number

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


def advanced(clock: Array, agents: Array | int, time: int) -> Array:
    """`clock`, also knowing `agents` up to `time`."""
    later = clock.copy()
    later[SEEN, agents] = np.maximum(clock[SEEN, agents], time)
    return later
