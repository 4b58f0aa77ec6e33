"""The arrays that a generated kernel is given."""

import zlib
from dataclasses import MISSING, dataclass, fields
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.core import dtypes
from tilewright.ir import numerics

GUARD = 256
"""Elements on either side of an array, which show a stray write. It also keeps a buffer's alignment."""
PERIOD = 100_003
"""A buffer's contents repeat after so many elements, which no tile's side divides."""

Buffers = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class Array:
    """A strided view of a buffer. Arrays that name one buffer alias each other."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    values: tuple[int, int] | None = (0, 0)
    """The range of the whole numbers that fill the buffer. None fills it with awkward values."""
    tolerance: float = 0.0

    @property
    def end(self) -> int:
        return self.offset + 1 + sum(max((n - 1) * stride, 0) for n, stride in zip(self.shape, self.strides))

    def view(self, buffer: np.ndarray) -> np.ndarray:
        strides = [stride * buffer.itemsize for stride in self.strides]
        start = (GUARD + self.offset) * buffer.itemsize
        return np.ndarray(self.shape, buffer.dtype, buffer.view(np.uint8), start, strides)

    def device_view(self, address: int, like: np.ndarray) -> Any:
        """The same view of a copy of the buffer `like`. The CUDA Array Interface lets it have negative strides."""
        host = self.view(like)
        start = address + (GUARD + self.offset) * host.itemsize
        interface = {"shape": host.shape, "strides": host.strides, "typestr": host.dtype.name}
        return SimpleNamespace(__cuda_array_interface__={**interface, "data": (start, False), "version": 3})

    def __repr__(self) -> str:
        pairs = [(field, getattr(self, field.name)) for field in fields(self)]
        shown = [repr(v) if f.default is MISSING else f"{f.name}={v}" for f, v in pairs if v != f.default]
        return f"Array({', '.join(shown)})"


@dataclass(frozen=True)
class Alternating:
    """An argument that is one array in the even launches of a case, and another in the odd ones."""

    even: Array
    odd: Array


def allocate(arrays: list[Array]) -> Buffers:
    """Fresh buffers, the same on every call, aligned as a GPU's are."""
    buffers = {}
    for array in sorted(arrays, key=lambda array: array.end):
        count = array.end + 2 * GUARD
        contents = np.resize(_contents(array, min(count, PERIOD)), count)
        room = np.empty(contents.nbytes + 256, np.uint8)
        buffers[array.buffer] = room[-room.ctypes.data % 256 :][: contents.nbytes].view(contents.dtype)
        buffers[array.buffer][:] = contents
    return buffers


def _contents(array: Array, count: int) -> np.ndarray:
    random, dtype = np.random.default_rng(zlib.crc32(array.buffer.encode())), dtypes.named(array.dtype)
    if array.values:
        return numerics.cast(random.integers(*array.values, count, endpoint=True), dtypes.int64, dtype)
    if not dtype.is_float:
        wide = random.integers(-(2**63), 2**63, count) >> random.integers(0, 64, count)
        return numerics.cast(wide, dtypes.int64, dtype)
    special = random.choice([0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 6e-8, 65520, 3e38, 0.5, 2.5], count)
    plain = random.normal(size=count) * 2.0 ** random.integers(-12, 13, count)
    return numerics.cast(np.where(random.random(count) < 0.2, special, plain), dtypes.float64, dtype)
