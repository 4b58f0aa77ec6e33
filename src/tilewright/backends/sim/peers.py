"""The shared memory of a whole cluster, as one of its blocks reaches it."""

from collections.abc import Iterator

import numpy as np

from tilewright.backends.sim.machine import Warp
from tilewright.backends.sim.memory import RANK_SHIFT, SharedMemory
from tilewright.backends.sim.records import Access, unit_type
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array


class ClusterMemory:
    """Its units are the addresses themselves, since each block numbers its own."""

    def __init__(self, warp: Warp, op: Op) -> None:
        self.warp, self.op = warp, op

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
        ranks = access.units >> RANK_SHIFT
        for rank in np.unique(ranks).tolist():
            block, share = self.warp.block.cluster.peer(rank), ranks == rank
            self.warp.visit(block, self.op)
            yield block.shared, share, access.part(share, block.shared.units(access.units[share], access.size))
