"""Records that the GPU IR's operations hold."""

import enum
from dataclasses import dataclass
from itertools import takewhile

from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.thread.kernel import TensorMap


class Route(enum.Enum):
    """How a tile gets from global memory into a stage."""

    TMA = "tma"
    ASYNC_COPY = "cp.async"
    THREADS = "threads"  # ordinary loads and stores


@dataclass(frozen=True)
class Rows:
    """The contiguous axis of a tiled access, and known divisors, in bytes, of what TMA and L2 care about."""

    axis: int
    base: int  # the array's address
    pitch: int  # the distances between rows
    start: int  # where the tile starts in its rows
    length: int  # of the array's rows


@dataclass(frozen=True)
class Footprint:
    """Where the elements of an access lie in global memory, relative to each other.

    `order` has the tile's index bits, from the one that moves least in memory. Its first `run` bits count consecutive
    elements. Of those, the first `vector` make an aligned access of at most 16 bytes, and of those, the first
    `uniform` are all in bounds or all out. `steps` has the distance in elements for each index bit, where it is known.

    With a `segment`, the access is realigned: its vectors may start at any element. The first `segment` bits count
    elements of one row, among which those that are accessed are consecutive.
    """

    element: int
    steps: tuple[int | None, ...]
    order: Bases
    run: int
    vector: int
    uniform: int
    rows: Rows | None = None
    segment: int = 0

    @property
    def segment_bits(self) -> Bases:
        return self.order[: self.segment]

    def vector_in(self, layout: Layout) -> Bases:
        """The registers of `layout` that one instruction can move."""
        held = leading(self.order[: self.vector], among=layout.registers)
        return () if self.segment and len(held) < self.vector else held

    def lanes_in(self, layout: Layout) -> Bases:
        """The first lanes of `layout`, as far as they hold a segment's vectors in their order."""
        following = self.order[len(self.vector_in(layout)) : self.segment]
        return tuple(bit for bit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(following, layout.lanes)))

    def can_store(self, layout: Layout) -> bool:
        """Whether a realigned store has vectors in `layout`, and a lane for each element of its two narrow ends."""
        return 0 < len(self.vector_in(layout)) < len(self.lanes_in(layout))

    def coalesced(self, layout: Layout) -> int:
        """How many consecutive bytes one instruction of a warp covers."""
        together = leading(self.order[: self.run], among=self.vector_in(layout) + layout.lanes)
        return self.element << len(together)


@dataclass(frozen=True)
class Box:
    """What one TMA instruction moves: the elements of a tile that differ only in the index bits `bits`.

    `axes` are the tile's, in the order of the tensor map's: the contiguous one first. If the map `is_window`, the
    kernel moves it to a view of its own making, whose ends along the `clipped` axes the map does not know.
    """

    bits: Bases
    axes: tuple[int, ...]
    map: TensorMap
    is_window: bool = False
    clipped: tuple[int, ...] = ()


def leading(bits: Bases, among: Bases) -> Bases:
    """The longest start of `bits` that lies wholly `among` others."""
    return bits[: next((i for i, bit in enumerate(bits) if bit not in among), len(bits))]
