"""The types of IR values."""

import math
from dataclasses import dataclass

from tilewright.core.dtypes import DType

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Type:
    """Elements in a shape: a scalar if the shape is empty.

    In the tile IR every side is a power of two. In the thread IR the shape is `()` or `(n,)`:
    n registers of one thread.
    """

    dtype: DType
    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return self.dtype.short + (f"[{'x'.join(map(str, self.shape))}]" if self.shape else "")


@dataclass(frozen=True, slots=True)
class Handle(Type):
    """Something that holds elements and never crosses control flow: an array view, a variable.

    A view has one 0 in its shape for each axis, since its extents are run-time values.
    """

    def __str__(self) -> str:
        return f"&{Type.__str__(self)}"
