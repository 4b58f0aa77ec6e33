"""Arithmetic on elements, the same in both IRs.

In the tile IR all operands of an operation have its result's shape. In the thread IR a scalar
operand also stands for a vector of copies.
"""

from dataclasses import dataclass

from tilewright.core.modes import RoundingMode
from tilewright.ir.nodes import Op, Value, Values, operation


@dataclass(frozen=True)
class Signature:
    """A row of the elementwise table."""

    arity: int
    kinds: str  # the letters of the `dtypes.Kind`s that it takes
    predicate: bool = False  # whether it gives a bool
    commutative: bool = False


def _rows(names: str, arity: int, kinds: str, **traits: bool) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(arity, kinds, **traits))


FUNCTIONS: dict[str, Signature] = {
    # Integers wrap. Unary functions keep the type, so abs(-128) is -128 in int8.
    **_rows("add mul", 2, "iuf", commutative=True),
    **_rows("sub", 2, "iuf"),
    **_rows("neg abs", 1, "iuf"),
    **_rows("mulhi", 2, "u", commutative=True),  # the high half of the double-width product
    # div and rem truncate, as C's / and fmod do; floordiv and mod are Python's; cdiv rounds up.
    # Integer division by zero gives some value and never traps.
    **_rows("div rem mod", 2, "iuf"),
    **_rows("floordiv cdiv", 2, "iu"),
    # min and max ignore a NaN; the nan_ forms return it. -0.0 is less than 0.0.
    **_rows("min max", 2, "iuf", commutative=True),
    **_rows("nan_min nan_max", 2, "f", commutative=True),
    **_rows("and or xor", 2, "biu", commutative=True),
    **_rows("not", 1, "biu"),
    # The amount counts as unsigned; from the width up, every bit is shifted out.
    **_rows("shl shr", 2, "iu"),
    **_rows("eq ne", 2, "biuf", predicate=True, commutative=True),  # with a NaN, only ne holds
    **_rows("lt le", 2, "biuf", predicate=True),
    **_rows("fma", 3, "f"),
    **_rows("pow atan2", 2, "f"),
    **_rows("floor ceil sqrt rsqrt exp exp2 expm1 log log2 log1p erf", 1, "f"),
    **_rows("sin cos tan sinh cosh tanh", 1, "f"),
}


@operation("constant")
class Constant(Op):
    """One value in every element. A float is rounded to the result's type; an integer is in its range."""

    value: bool | int | float


@operation("map")
class Elementwise(Op):
    """Applies a row of FUNCTIONS to operands of one dtype, which is not storage-only.

    16-bit floats are computed as float32 and rounded. Without a `rounding`, the result is rounded
    to nearest (transcendental functions: to within a few ulps), and a product may fuse with a sum.
    """

    function: str
    args: Values
    rounding: RoundingMode | None = None
    flush: bool = False  # float32 subnormals, in and out, become zero


@operation("select")
class Select(Op):
    condition: Value
    if_true: Value
    if_false: Value


@operation("cast")
class Cast(Op):
    """Converts by value. To bool it tests for non-zero; from float to integer it truncates."""

    source: Value
    rounding: RoundingMode | None = None


@operation("bitcast")
class Bitcast(Op):
    """Reads the same bits as another type. Neither type is bool; pointers convert with 64-bit integers.

    Between types of different widths, source and result are 1-D (or, in the thread IR, scalars) and
    hold the same bits in all, the first element lowest.
    """

    source: Value


def constant_of(value: Value) -> bool | int | float | None:
    """The number in every element of `value`, if it is a constant."""
    return value.op.value if isinstance(value.op, Constant) else None
