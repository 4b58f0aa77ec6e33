"""Races on global memory between the threads of one block.

Global memory is too large to shadow, and few of its bytes are touched by two threads. So a block
writes its accesses down, and at its end replays only those to contested bytes through a Shadow.
"""

from collections.abc import Callable

import numpy as np

from tilewright.backends.sim.clocks import FENCED_GLOBAL, NOBODY, Agents
from tilewright.backends.sim.faults import Fault, mention
from tilewright.backends.sim.records import Access, Sites, Trait, contested, near_writes
from tilewright.backends.sim.shadow import Shadow
from tilewright.ir.numerics import Array


class Journal:
    def __init__(self, agents: Agents, sites: Sites, name: Callable[[int], str]) -> None:
        self.agents, self.sites, self.name = agents, sites, name
        self.accesses: list[Access] = []
        self.add = self.accesses.append

    def check(self) -> None:
        """Raises TileCheckError at the first access that races with an earlier one."""
        accesses = near_writes(self.accesses)
        if all(access.site & Trait.ATOMIC for access in accesses):
            return
        granule = min(access.size for access in accesses)
        pieces = [access.in_granules(granule) for access in accesses]
        units = contested(pieces, lambda: np.concatenate([self._owners(piece) for piece in pieces]), NOBODY)
        if not units.size:
            return

        def name(offset: int) -> str:
            return self.name(int(units[offset // granule]) * granule)

        shadow = Shadow(units.size * granule, granule, self.agents, self.sites, FENCED_GLOBAL, name)
        for piece in (piece.within(units) for piece in pieces):
            if piece.units.size:
                try:
                    self._replay(piece, shadow)
                except Fault as fault:
                    raise piece.place.error(self.sites[piece.site], fault) from None

    def _replay(self, access: Access, shadow: Shadow) -> None:
        if access.data is not None:
            shadow.write(access)
            return
        shadow.read(access)
        if self.sites.is_read_only(access.site) and (stamps := shadow.written[access.units]).any():
            first = np.flatnonzero(stamps)[0]
            place, writer = shadow.name(access.units[first] * access.size), self.sites[int(stamps[first])]
            raise Fault(f"this load is marked read-only, but {mention(writer)} wrote {place}")

    def _owners(self, access: Access) -> Array:
        if access.threads is None or access.agent is not None or self.sites.is_read_only(access.site):
            return np.full(access.units.size, NOBODY)
        return access.threads
