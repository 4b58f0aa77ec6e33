"""Expressions whose range is known.

Every tile that feeds another holds whole numbers that its type represents exactly, and so does
every partial sum. Neither the order of a sum nor a fused product can then change a result, and
back ends are compared for equality.
"""

import math
from dataclasses import dataclass, replace

from tilewright.core import dtypes as dt
from tilewright.core.dtypes import DType

Shape = tuple[int, ...]

INTEGERS = [dtype for dtype in dt.ALL if dtype.is_integer]
FLOATS = [dt.float16, dt.bfloat16, dt.float32, dt.float64]
FP8 = [dt.float8_e4m3fn, dt.float8_e5m2]
_WHOLE_UP_TO = {
    dt.float16: 2**11,
    dt.bfloat16: 2**8,
    dt.float32: 2**24,
    dt.float64: 2**30,
    dt.tfloat32: 2**11,
    dt.float8_e4m3fn: 16,
    dt.float8_e5m2: 8,
}


def exact_range(dtype: DType) -> tuple[int, int]:
    if dtype.is_float:
        return -_WHOLE_UP_TO[dtype], _WHOLE_UP_TO[dtype]
    return (0, 1) if dtype is dt.bool_ else dtype.limits


def small_range(dtype: DType, reach: int = 4) -> tuple[int, int]:
    low, high = exact_range(dtype)
    return max(low, -reach), min(high, reach)


def tuple_text(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


@dataclass(frozen=True)
class Tile:
    """An expression that can be followed by a method call. A scalar has the shape `()`."""

    text: str
    dtype: DType
    shape: Shape
    low: int
    high: int

    def __str__(self) -> str:
        return self.text

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def reach(self) -> int:
        return max(-self.low, self.high)

    def moved(self, text: str, shape: Shape) -> "Tile":
        """An expression that only moves these elements about."""
        return replace(self, text=text, shape=shape)

    def reshaped(self, shape: Shape) -> "Tile":
        return self if shape == self.shape else self.moved(f"{self}.reshape({shape})", shape)

    def computed(self, text: str, *ends: int, shape: Shape | None = None) -> "Tile":
        """An expression of this type that lies between the `ends`, unless it wraps."""
        low, high = exact_range(self.dtype)
        if low <= min(ends) and max(ends) <= high:
            low, high = min(ends), max(ends)
        else:
            assert not self.dtype.is_float, f"{text} may be inexact"
        return Tile(text, self.dtype, self.shape if shape is None else shape, low, high)

    def to(self, dtype: DType) -> "Tile":
        """Converted to `dtype`, and first folded into that type's range unless it may wrap."""
        if dtype is self.dtype:
            return self
        if dtype is dt.bool_:
            return Tile(f"{self}.astype(ct.bool_)", dtype, self.shape, 0, 1)
        source = self if self.dtype.is_integer and dtype.is_integer else self.within(*exact_range(dtype))
        return replace(source, dtype=dtype).computed(f"{source}.astype(ct.{dtype})", source.low, source.high)

    def within(self, low: int, high: int) -> "Tile":
        """Folded into a range that holds 0, with the same type."""
        if low <= self.low and self.high <= high:
            return self
        least, greatest = small_range(self.dtype, 7)
        low, high = max(low, least), min(high, greatest)
        whole = self if self.dtype.is_integer else self.to(dt.int32)
        text = f"({whole} % {high - low + 1}{f' - {-low}' if low else ''})"
        return Tile(text, whole.dtype, self.shape, low, high).to(self.dtype)

    def bounded(self, reach: int) -> "Tile":
        """If it is a float, no further than `reach` from zero. Integers may wrap."""
        return self.within(-reach, reach) if self.dtype.is_float else self

    def numeric(self) -> "Tile":
        """In a type that has arithmetic."""
        if self.dtype is dt.bool_:
            return self.to(dt.int32)
        return self.to(dt.float16) if self.dtype.is_storage_only else self
