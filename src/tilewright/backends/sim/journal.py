"""Races on global memory between the threads of one block.

Global memory is too large to shadow, and few of its bytes are touched by two threads. So a block
writes its accesses down, and at its end replays only those to contested bytes through a Shadow.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.backends.sim.clocks import FENCED_GLOBAL, NOBODY, Agents
from tilewright.backends.sim.faults import Fault, mention
from tilewright.backends.sim.shadow import Access, Shadow, Sites, Trait, unit_type
from tilewright.ir.numerics import Array
from tilewright.thread import ops


class Journal:
    def __init__(self, agents: Agents, sites: Sites, name: Callable[[int], str]) -> None:
        self.agents, self.sites, self.name = agents, sites, name
        self.accesses: list[Access] = []
        self.add = self.accesses.append

    def check(self) -> None:
        """Raises TileCheckError at the first access that races with an earlier one."""
        accesses = self._near_writes()
        if not accesses or all(access.site & Trait.ATOMIC for access in accesses):
            return
        granule = min(access.size for access in accesses)
        pieces = [_in_granules(access, granule) for access in accesses]
        contested = self._contested(pieces)
        if not contested.size:
            return

        def name(offset: int) -> str:
            return self.name(int(contested[offset // granule]) * granule)

        shadow = Shadow(contested.size * granule, granule, self.agents, self.sites, FENCED_GLOBAL, name)
        for piece in pieces:
            places = contested.searchsorted(piece.units).clip(max=contested.size - 1)
            if (kept := contested[places] == piece.units).any():
                threads, data = (None if held is None else held[kept] for held in (piece.threads, piece.data))
                try:
                    self._replay(replace(piece, units=places[kept], threads=threads, data=data), shadow)
                except Fault as fault:
                    raise piece.warp.error(self.sites[piece.site], fault) from None

    def _replay(self, access: Access, shadow: Shadow) -> None:
        if access.data is not None:
            shadow.write(access)
            return
        shadow.read(access)
        if self._is_read_only(access) and (stamps := shadow.written[access.units]).any():
            first = np.flatnonzero(stamps)[0]
            place, writer = shadow.name(access.units[first] * access.size), self.sites[int(stamps[first])]
            raise Fault(f"this load is marked read-only, but {mention(writer)} wrote {place}")

    def _is_read_only(self, access: Access) -> bool:
        op = self.sites[access.site]
        return isinstance(op, ops.Load) and op.read_only

    def _near_writes(self) -> list[Access]:
        """The accesses whose span of addresses meets that of a write."""
        writes = np.array([access.data is not None for access in self.accesses])
        if not writes.any():
            return []
        sizes = np.array([access.size for access in self.accesses])
        units = np.concatenate([access.units for access in self.accesses])
        firsts = np.cumsum([0, *(access.units.size for access in self.accesses[:-1])])
        starts = np.minimum.reduceat(units, firsts) * sizes
        stops = (np.maximum.reduceat(units, firsts) + 1) * sizes
        begun = np.sort(starts[writes]).searchsorted(stops)
        ended = np.sort(stops[writes]).searchsorted(starts, "right")
        return [self.accesses[number] for number in np.flatnonzero(begun > ended)]

    def _contested(self, pieces: list[Access]) -> Array:
        """The granules that are written, and that more than one thread or copy touches."""
        units = np.concatenate([piece.units for piece in pieces])
        order = units.argsort(kind="stable")
        units = units[order]
        again = units[1:] == units[:-1]
        if not again.any():
            return units[:0]
        owners = np.concatenate([self._owners(piece) for piece in pieces])[order]
        written = np.repeat([piece.data is not None for piece in pieces], [piece.units.size for piece in pieces])
        shared = again & ((owners[1:] != owners[:-1]) | (owners[1:] == NOBODY))
        return np.intersect1d(units[1:][shared], units[written[order]]) if shared.any() else units[:0]

    def _owners(self, access: Access) -> Array:
        if access.threads is None or access.agent is not None or self._is_read_only(access):
            return np.full(access.units.size, NOBODY)
        return access.threads


def _in_granules(access: Access, granule: int) -> Access:
    parts = access.size // granule
    if parts == 1:
        return access
    return replace(
        access,
        size=granule,
        units=(access.units[:, None] * parts + np.arange(parts)).ravel(),
        threads=None if access.threads is None else access.threads.repeat(parts),
        data=None if access.data is None else access.data.view(unit_type(granule)),
    )
