"""The choices that shape a whole kernel, as a value."""

import enum
from dataclasses import dataclass

from tilewright.core.target import WARP_THREADS, WARPGROUP_THREADS
from tilewright.layout.linear import log2

FED_STAGES = 3
"""On an H100, a third stage gains 45% for a 128 x 256 x 64 matmul, and a fourth under 1%."""

LARGEST_SCRATCH = 32 * 1024
"""Bytes. With it, four stages of a 128 x 256 x 64 matmul still fit in Hopper's shared memory."""
STAGING_BYTES = 4096
"""Two of the largest boxes: a warp fills one while TMA reads the other."""
NEIGHBOURS = 8
"""Rows of the grid that run side by side when the longest blocks go first. Eight heads' keys and values fit L2."""


class Schedule(enum.Enum):
    """Which of the grid's blocks each hardware block runs. The language promises no order among them."""

    HARDWARE = "hardware"  # its own
    LONGEST_FIRST = "longest_first"  # one, renumbered so that the longest start first
    PERSISTENT = "persistent"  # many in turn, so that the loads of one overlap the stores of the one before


@dataclass(frozen=True)
class Config:
    """`passes.configure` chooses all but the last group, from estimates that are upper bounds: what it chooses fits.

    `passes.budget` chooses the last group once layouts are known, by sharing out the memory that is left.
    """

    warps: int = 4
    """That compute."""
    has_hinted_warps: bool = False
    """Whether `num_worker_warps` has overruled the compiler's choice for a kernel with matmuls."""
    registers: int = 0
    """An estimate of what each of their threads needs."""
    wgmma: bool = False
    pipelined: bool = False
    side_tiles: bool = False
    """Whether there is room to pipeline the tiles that a matmul loop loads besides its operands."""
    shared_stages: bool = False
    """Whether operands that an iteration reads one after another take turns in the same stages."""
    stages_left_operands: bool = True
    """Whether there is room to hand wgmma a left operand through shared memory, where registers would also do."""
    reused_buffers: bool = False
    """Whether the operands that threads write to shared memory take turns in the same buffers."""
    scratch_bytes: int = LARGEST_SCRATCH
    """The most that one round of a conversion may take."""

    schedule: Schedule = Schedule.HARDWARE
    uneven_axis: int = 0
    """Of the grid, along which blocks get longer or shorter."""
    longest_last: bool = True
    """Whether they get longer, so that the longest has the highest index."""
    parts: int = 1
    """Each of the grid's blocks runs as this many, which are independent of each other."""
    paired: bool = False
    """Whether blocks run in clusters of two, and share the tiles that both load."""
    tile_blocks: int = 1
    """Each of the grid's blocks runs as a cluster of this many, over which its tiles are spread."""

    occupancy: int = 0
    """The blocks that must fit on a multiprocessor, which caps a thread's registers. At 0, ptxas chooses."""
    in_flight: bool = False
    """Whether a wgmma may stay in flight from one iteration into the next."""
    staging_bytes: int = 0
    """What each warp has for the boxes that it stores by TMA."""

    @property
    def tma_stores(self) -> bool:
        return self.staging_bytes > 0

    @property
    def threads(self) -> int:
        return self.warps * WARP_THREADS

    @property
    def thread_bits(self) -> int:
        """The length of a layout's `threads`."""
        return (self.threads - 1).bit_length()

    @property
    def has_absent_warps(self) -> bool:
        """Whether layouts count more threads than there are: three warpgroups have the layouts of four."""
        return self.threads < 1 << self.thread_bits

    @property
    def block_bits(self) -> int:
        """The length of a layout's `blocks`."""
        return log2(self.tile_blocks)

    @property
    def has_small_cluster_blocks(self) -> bool:
        """Whether tiles are spread over blocks of one warpgroup, at least three of which fit on a multiprocessor."""
        return self.tile_blocks > 1 and self.threads == WARPGROUP_THREADS

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.tile_blocks
