"""The types of IR values."""

import math
from dataclasses import dataclass

from tilewright.core.dtypes import DType

Shape = tuple[int, ...]


def next_power_of_two(side: int) -> int:
    """The least power of two that is not less than `side`."""
    return 1 << (side - 1).bit_length()


def is_power_of_two(side: int) -> bool:
    return side.bit_count() == 1


def padded(shape: Shape) -> Shape:
    """The shape in which compiled code holds a tile: each side is rounded up to a power of two."""
    return tuple(map(next_power_of_two, shape))


def with_side(shape: Shape, axis: int, *sides: int) -> Shape:
    """`shape` with these sides in place of one."""
    return (*shape[:axis], *sides, *shape[axis + 1 :])


@dataclass(frozen=True, slots=True)
class Type:
    """Elements in a shape: a scalar if the shape is empty.

    In the tile IR a side is any positive number, until the first pass pads it to a power of two.
    In the thread IR the shape is `()` or `(n,)`: n registers of one thread.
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
