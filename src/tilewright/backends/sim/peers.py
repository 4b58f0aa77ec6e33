"""The shared memory of a whole cluster, as one of its blocks reaches it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewright.backends.sim.memory import RANK_SHIFT, SharedMemory
from tilewright.backends.sim.shadow import Access, unit_type
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array


class ClusterMemory:
    """Its units are the addresses themselves, since each block numbers its own."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def units(self, addresses: Array, size: int) -> Array:
        return addresses

    def read(self, access: Access) -> Array:
        data = np.empty(access.units.size, unit_type(access.size))
        for memory, share, part in self._split(access):
            data[share] = memory.read(part)
        return data

    def write(self, access: Access) -> bool:
        """Returns whether any byte changed."""
        return sum(memory.write(part) for memory, _, part in self._split(access)) > 0

    def _split(self, access: Access) -> Iterator[tuple[SharedMemory, Array, Access]]:
        warp, ranks = access.warp, access.units >> RANK_SHIFT
        for rank in np.unique(ranks).tolist():
            block, share = warp.block.cluster.peer(rank), ranks == rank
            if block is not warp.block:
                block.visits[warp] = (warp.now, self.op)
            threads, data = (None if held is None else held[share] for held in (access.threads, access.data))
            units = block.shared.units(access.units[share], access.size)
            yield block.shared, share, replace(access, units=units, threads=threads, data=data)
