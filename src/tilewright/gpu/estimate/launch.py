"""What an estimate knows of one launch."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.gpu.estimate.cards import Card
from tilewright.ir.numerics import Array, host_dtype


@dataclass(frozen=True, eq=False)
class Region:
    """The bytes of global memory that an array spans, and their `contents`, if those are known."""

    name: str
    start: int
    size: int
    contents: bytes | None = None

    def read(self, addresses: Array, dtype: DType) -> Array | None:
        """An address outside the region gives zero."""
        if self.contents is None or self.size < dtype.bytes:
            return None
        elements = np.frombuffer(self.contents, host_dtype(dtype), self.size // dtype.bytes)
        positions = (addresses - self.start) // dtype.bytes
        is_inside = (positions >= 0) & (positions < elements.size)
        return elements.take(positions, mode="clip") * is_inside


@dataclass(frozen=True)
class Launch:
    """`slots` has a number for each argument of the module's body."""

    card: Card
    grid: tuple[int, int, int]
    slots: tuple[bool | int | float, ...]
    regions: tuple[Region, ...]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def region_at(self, address: int) -> Region | None:
        """Of arrays that overlap, the one that starts nearest."""
        around = [region for region in self.regions if 0 <= address - region.start < region.size]
        return max(around, key=lambda region: region.start, default=None)
