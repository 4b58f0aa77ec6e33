"""Host memory, reached through raw addresses."""

import ctypes
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.ir.numerics import Array, host_dtype
from tilewright.ir.types import Shape

# One buffer over the whole address space. It starts at 1 because NumPy refuses a null pointer.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(1))


@dataclass(frozen=True, slots=True)
class Window:
    """A strided array in memory: what a View is at run time. Strides count elements."""

    dtype: DType
    address: int
    extents: Shape
    strides: tuple[int, ...]

    @staticmethod
    def from_slots(dtype: DType, slots: Sequence[int | float]) -> "Window":
        """From an address, the extents and the strides."""
        address, *sizes = map(int, slots)
        rank = len(sizes) // 2
        return Window(dtype, address, tuple(sizes[:rank]), tuple(sizes[rank:]))

    @property
    def size(self) -> int:
        return math.prod(max(extent, 0) for extent in self.extents)

    @property
    def span(self) -> range:
        """The addresses from its first byte to its last."""
        if not self.size:
            return range(self.address, self.address)
        reaches = [(extent - 1) * stride * self.dtype.bytes for extent, stride in zip(self.extents, self.strides)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return range(self.address + below, self.address + above + self.dtype.bytes)

    def array(self) -> Array:
        """The memory itself, not a copy. The window must not be empty."""
        strides = [stride * self.dtype.bytes for stride in self.strides]
        return np.ndarray(self.extents, host_dtype(self.dtype), _ADDRESS_SPACE, self.address - 1, strides)

    def clip(self, origin: Sequence[int], shape: Shape) -> tuple["Window", tuple[slice, ...]]:
        """The part of this window under a tile, and where that part lies in the tile."""
        offset, extents, places = 0, [], []
        for start, side, extent, stride in zip(origin, shape, self.extents, self.strides):
            first = max(start, 0)
            count = max(min(start + side, extent) - first, 0)
            offset += first * stride
            extents.append(count)
            places.append(slice(first - start, first - start + count))
        address = self.address + offset * self.dtype.bytes
        return Window(self.dtype, address, tuple(extents), self.strides), tuple(places)

    def contains(self, indices: Sequence[Array]) -> Array:
        """For each position of the index tiles, whether it names an element."""
        inside = np.array(True)
        for index, extent in zip(indices, self.extents):
            inside = inside & (index >= 0) & (index < extent)
        return inside

    def addresses(self, indices: Sequence[Array] | None = None) -> Array:
        """Where the elements at `indices` are, or all elements, as int64."""
        found = np.array(self.address, np.int64)
        for index, stride in zip(indices or np.indices(self.extents, sparse=True), self.strides):
            found = found + index.astype(np.int64) * (stride * self.dtype.bytes)
        return np.asarray(found)


def cells(addresses: Array, dtype: DType) -> tuple[Array, Array]:
    """Memory as a flat array, and the positions in it of some addresses, of which there is at least one."""
    first = int(addresses.min())
    positions = (addresses - first) // dtype.bytes
    return Window(dtype, first, (int(positions.max()) + 1,), (1,)).array(), positions
