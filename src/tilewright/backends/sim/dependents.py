"""Races between a programmatic dependent launch and the launch before it.

Launches run one after the other here. But once a kernel has let its dependents start, all that
it does may overlap with whatever the next one does before its `griddepcontrol.wait`. An acquire
of any of its releases counts as that wait too.
"""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.backends.sim.records import Access, Trait
from tilewright.backends.sim.releases import PREVIOUS_LAUNCH
from tilewright.ir.numerics import Array

Span = tuple[int, int]  # of addresses


@dataclass(frozen=True)
class _Bytes:
    """A set of addresses, as spans that are sorted by their starts. No span's stop is before an earlier one's."""

    starts: Array
    stops: Array

    @staticmethod
    def of(accesses: Sequence[Access]) -> "_Bytes":
        nothing = np.zeros(1, np.int64)  # an empty span, before all others
        starts = np.concatenate([nothing, *(access.units * access.size for access in accesses)])
        stops = np.concatenate([nothing, *((access.units + 1) * access.size for access in accesses)])
        order = starts.argsort(kind="stable")
        return _Bytes(starts[order], np.maximum.accumulate(stops[order]))

    def met_by(self, access: Access) -> Array:
        """For each unit."""
        starts = access.units * access.size
        return self.stops[self.starts.searchsorted(starts + access.size) - 1] > starts


class Primary:
    """What a launch that lets its dependents start has touched."""

    def __init__(self, name: str, accesses: Sequence[Access], flags: Array, spans: Sequence[Span]) -> None:
        """The `spans` are those of its arguments."""
        self.name = name
        self.flags = flags  # the addresses that it has released
        self._contents = [(start, ctypes.string_at(start, stop - start)) for start, stop in spans]
        self._touched = _Bytes.of(accesses)
        self._written = _Bytes.of([access for access in accesses if access.data is not None])

    def is_untouched(self, spans: Sequence[Span]) -> bool:
        """Whether the next launch's arguments hold what this one left in them.

        If not, the host has written there or reused the memory, and so has waited for this launch.
        """
        for (first, contents), (start, stop) in itertools.product(self._contents, spans):
            start, stop = max(start, first), min(stop, first + len(contents))
            if start < stop and ctypes.string_at(start, stop - start) != contents[start - first : stop - first]:
                return False
        return True

    def conflict(self, access: Access) -> int | None:
        """An address at which a dependent's access races with this launch, if there is one."""
        knowledge = access.knowledge
        clocks = [knowledge.common, *(clock for _, clock in knowledge.private)]
        if access.site & Trait.ATOMIC or any(clock.releases & PREVIOUS_LAUNCH for clock in clocks):
            return None
        met = (self._written if access.data is None else self._touched).met_by(access)
        return int(access.units[met][0]) * access.size if met.any() else None


class _Latest(threading.local):
    primary: Primary | None = None


latest = _Latest()
"""This thread's last launch, if that let its dependents start."""
