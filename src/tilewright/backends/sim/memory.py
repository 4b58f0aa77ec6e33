"""A block's shared memory, and its view of global memory."""

import bisect
import ctypes
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.backends.sim.clocks import FENCED_SHARED, Agents
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.journal import Journal
from tilewright.backends.sim.ledger import Ledger
from tilewright.backends.sim.records import Access, Sites, unit_type
from tilewright.backends.sim.shadow import Shadow
from tilewright.ir.numerics import Array

RESERVED_SHARED = 1024  # the system's bytes, before the kernel's
RANK_SHIFT = 24  # in a cluster, shared addresses carry the block's rank


def _units(addresses: Array, size: int, space: str) -> Array:
    if np.bitwise_or.reduce(addresses) & (size - 1):
        address = int(addresses[np.flatnonzero(addresses % size)[0]])
        raise Fault(f"misaligned access: {space} address {address:#x} is not a multiple of {size}")
    return addresses >> (size.bit_length() - 1)


class SharedMemory(Shadow):
    def __init__(self, size: int, rank: int, granule: int, agents: Agents, sites: Sites) -> None:
        super().__init__(size, granule, agents, sites, FENCED_SHARED + rank, "shared offset {}".format)
        self.size = size
        self.base = rank << RANK_SHIFT | RESERVED_SHARED

    def units(self, addresses: Array, size: int) -> Array:
        offsets = addresses - self.base
        if int(offsets.view(np.uint64).max()) + size > self.size:
            offset = offsets[(offsets < 0) | (offsets + size > self.size)][0]
            raise Fault(f"out of bounds: {size} bytes at shared offset {offset}, in a block that has {self.size}")
        return _units(offsets, size, "shared")


@dataclass
class Region:
    """Host memory that the kernel may touch."""

    start: int
    stop: int
    name: str

    @functools.cached_property
    def bytes(self) -> Array:
        """The memory, widened to whole 16-byte units. That never leaves its pages."""
        origin = self.start & -16
        size = (self.stop + 15 & -16) - origin
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(origin)), np.uint8)

    def index(self, units: Array, size: int) -> tuple[Array, Array]:
        return self.bytes.view(unit_type(size)), units - (self.start & -16) // size


def process_regions() -> Iterator[Region]:
    """All that this process can write, so that a wild address is reported instead of crashing it."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        yield Region(1 << 12, 1 << 47, "the process's memory")
        return
    for line in maps.read_text().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        if permissions.startswith("rw"):
            start, stop = span.split("-")
            yield Region(int(start, 16), int(stop, 16), "the process's memory")


class AddressSpace:
    """The regions of one launch. They are `exact` if they are just its arguments."""

    def __init__(self, regions: Iterable[Region], exact: bool) -> None:
        self.exact = exact
        self.regions: list[Region] = []
        for region in sorted(regions, key=lambda region: region.start):
            if self.regions and region.start <= self.regions[-1].stop:
                self.regions[-1].stop = max(self.regions[-1].stop, region.stop)
            else:
                self.regions.append(region)
        self.starts = [region.start for region in self.regions]

    def holding(self, address: int, size: int) -> Region:
        number = bisect.bisect(self.starts, address) - 1
        if number < 0 or address + size > self.regions[number].stop:
            raise Fault(f"out of bounds: {size} bytes at {self.name(address)}")
        return self.regions[number]

    def name(self, address: int) -> str:
        name = f"global address {address % (1 << 64):#x}"
        if not self.exact or not self.regions:
            return name
        nearest = min(self.regions, key=lambda region: max(region.start - address, address + 1 - region.stop))
        offset, size = address - nearest.start, nearest.stop - nearest.start
        return f"{name} (byte {offset} of {nearest.name}, which spans {size})"

    def split(self, units: Array, size: int) -> Iterator[tuple[Region, Array | slice]]:
        """The regions that hold the units, each with its share of them."""
        region = self.holding(int(units.min()) * size, size)
        if (int(units.max()) + 1) * size <= region.stop:
            yield region, slice(None)
            return
        left = np.arange(units.size)
        while left.size:
            region = self.holding(int(units[left].min()) * size, size)
            inside = units[left] < region.stop // size
            yield region, left[inside]
            left = left[~inside]

    def fetch(self, units: Array, size: int) -> Array:
        data = np.empty(units.size, unit_type(size))
        for region, share in self.split(units, size):
            memory, index = region.index(units[share], size)
            data[share] = memory.take(index)
        return data

    def put(self, units: Array, size: int, data: Array) -> bool:
        """Returns whether any byte changed."""
        changed = False
        for region, share in self.split(units, size):
            memory, index = region.index(units[share], size)
            changed = changed or memory.take(index).tobytes() != data[share].tobytes()
            memory[index] = data[share]
        return changed


class GlobalMemory:
    """Accesses are written down in the block's journal and in the launch's ledger, and checked later."""

    def __init__(self, space: AddressSpace, ledger: Ledger) -> None:
        self.space, self.ledger = space, ledger
        self.journal = Journal(ledger.agents, ledger.sites, space.name)

    def units(self, addresses: Array, size: int) -> Array:
        return _units(addresses, size, "global")

    def record(self, access: Access) -> None:
        self.journal.add(access)
        self.ledger.add(access)

    def read(self, access: Access) -> Array:
        self.record(access)
        return self.space.fetch(access.units, access.size)

    def read_for_update(self, access: Access) -> Array:
        """The first half of an atomic. Its write conflicts with all that this read does."""
        return self.space.fetch(access.units, access.size)

    def write(self, access: Access) -> bool:
        """Returns whether any byte changed."""
        assert access.data is not None
        self.record(access)
        return self.space.put(access.units, access.size, access.data)
