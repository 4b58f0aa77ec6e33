"""Range analysis: the least and the greatest whole number that a tile can hold."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from tilewright.core import dtypes
from tilewright.core.dtypes import FRACTION_BITS, DType
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.tile import ops

Rearranging = ops.Reshape | ops.Permute | ops.Broadcast | ops.Cat
"""The operations whose elements are those of their operands."""


class Range(NamedTuple):
    """Both ends belong to it."""

    low: int
    high: int

    @staticmethod
    def around(numbers: Iterable[int]) -> "Range":
        ordered = sorted(numbers)
        return Range(ordered[0], ordered[-1])

    def fits(self, dtype: DType) -> bool:
        """Whether a type holds each of these numbers exactly.

        >>> Range(-128, 255).fits(dtypes.bfloat16), Range(0, 257).fits(dtypes.bfloat16)
        (True, False)
        """
        if dtype in FRACTION_BITS:
            return max(-self.low, self.high) <= 2 << FRACTION_BITS[dtype]
        return dtype.is_integer and dtype.limits[0] <= self.low and self.high <= dtype.limits[1]


class Ranges:
    """Of integers, and of floats that are made from integers without rounding. Loops and branches are not followed."""

    def __init__(self, operations: Iterable[Op] = ()) -> None:
        self._exact: dict[Value, Range] = {}
        for op in operations:
            self.add(op)

    def add(self, op: Op) -> None:
        """Operations come in program order."""
        if (found := self._derive(op)) and found.fits(op.result.dtype):
            self._exact[op.result] = found

    def __getitem__(self, value: Value) -> Range | None:
        return self._exact.get(value) or (Range(*value.dtype.limits) if value.dtype.is_integer else None)

    def is_exact(self, value: Value) -> bool:
        """Whether the operation that gives `value` is known neither to wrap around nor to round."""
        return value in self._exact

    def _derive(self, op: Op) -> Range | None:
        """The range that the result would have in a type without limits."""
        if isinstance(op, Constant):
            is_whole = isinstance(op.value, int) or op.value.is_integer()
            return Range(int(op.value), int(op.value)) if is_whole else None
        if isinstance(op, ops.Iota):
            return Range(0, op.result.size - 1)
        if not isinstance(op, Rearranging | Cast | Select | Elementwise):
            return None
        operands = (op.if_true, op.if_false) if isinstance(op, Select) else list(op.operands())
        known = [found for operand in operands if (found := self[operand])]
        if len(known) < len(operands):
            return None
        if not isinstance(op, Elementwise):
            return Range.around(end for each in known for end in each)
        return _of_function(op.function, *known) if len(known) == 2 and rounds_to_nearest(op) else None


def rounds_to_nearest(op: Cast | Elementwise) -> bool:
    return op.rounding in (None, RoundingMode.RN) and not (isinstance(op, Elementwise) and op.flush)


def _of_function(function: str, x: Range, y: Range) -> Range | None:
    is_shift = y.low >= 0 and y.high < dtypes.int64.bitwidth
    match function:
        case "add":
            return Range(x.low + y.low, x.high + y.high)
        case "sub":
            return Range(x.low - y.high, x.high - y.low)
        case "mul":
            return Range.around(a * b for a, b in product(x, y))
        case "shl" if is_shift:
            return Range.around(a << b for a, b in product(x, y))
        case "shr" if is_shift:
            return Range.around(a >> b for a, b in product(x, y))
        case "floordiv" if y.low > 0:
            return Range.around(a // b for a, b in product(x, y))
        case "mod" if y.low > 0:
            return Range(0, y.high - 1)
        case "min":
            return Range(*map(min, x, y))
        case "max":
            return Range(*map(max, x, y))
        case "and" if x.low >= 0 or y.low >= 0:
            return Range(0, min(each.high for each in (x, y) if each.low >= 0))
        case "or" | "xor" if x.low >= 0 and y.low >= 0:
            return Range(0, (1 << max(x.high, y.high).bit_length()) - 1)
    return None
