"""One description for the arrays of every library."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core import dtypes
from tilewright.core.dtypes import DType


class Device(NamedTuple):
    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self == HOST else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")


@dataclass(slots=True)
class Buffer:
    """Strided memory that `owner` keeps alive. Strides count elements."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    owner: Any
    read_only: bool = False
    producer: int | None = None
    """The stream on which the array's library works on it, if a launch has to order itself with that."""
    ready_on: int | None = None
    """The stream for which the array's library made it ready, if it was asked to."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slots(self) -> tuple[int, ...]:
        return (self.address, *self.shape, *self.strides)

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of the lowest byte, and the one after the highest."""
        start = last = self.address
        for extent, stride in zip(self.shape, self.strides):
            if extent == 0:
                return self.address, self.address
            reach = (extent - 1) * stride * self.dtype.bytes
            start, last = start + min(reach, 0), last + max(reach, 0)
        return start, last + self.dtype.bytes

    @property
    def is_broadcast(self) -> bool:
        return self.size > 0 and any(stride == 0 and n > 1 for n, stride in zip(self.shape, self.strides))


def is_a(value: Any, library: str, name: str) -> bool:
    """An isinstance that does not import the library."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


_BY_NAME = {dtype.name.rstrip("_"): dtype for dtype in dtypes.ALL}


def dtype_named(name: str) -> DType:
    """The element type that NumPy, PyTorch and JAX call `name`."""
    if name not in _BY_NAME:
        raise TypeError(f"the dtype {name} is not supported; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]
