"""The shape of a launch, which a kernel is compiled for."""

import math
from dataclasses import dataclass

from tilewright.backends.base import Grid

WARP = 32
MOST_THREADS = 1024


@dataclass(frozen=True)
class Geometry:
    """The hardware gets blocks and clusters of one axis, and the kernel works out its place in these.

    Threads and blocks are numbered with x fastest, as CUDA does, so warps and ranks are the same
    either way. Code without a `block` is for any launch, and asks the hardware.
    """

    block: Grid | None = None
    cluster: Grid = (1, 1, 1)
    cooperative: bool = False

    @property
    def threads(self) -> int:
        return math.prod(self.block) if self.block else MOST_THREADS

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    def hardware_grid(self, grid: Grid) -> Grid:
        (x, y, z), (_, height, depth) = grid, self.cluster
        return x * height * depth, y // height, z // depth
