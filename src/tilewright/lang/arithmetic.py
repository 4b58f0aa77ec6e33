"""Arithmetic, comparisons and bit operations.

The operands of each function are broadcast to one shape and promoted to one type.
"""

import builtins
import math
import operator
from typing import Any, overload

from tilewright.core.dtypes import bool_, float32
from tilewright.core.errors import TileTypeError
from tilewright.core.modes import RoundingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.lang.elementwise import APPROXIMATE, DIRECTED, apply, is_loose, modes, require
from tilewright.lang.operands import (
    as_tile,
    broadcast,
    common_dtype,
    common_shape,
    constant,
    constant_flag,
    convert,
    counted,
    fitted,
    operand,
    unify,
    wrap,
)
from tilewright.lang.tiles import Tile

Rounding = RoundingMode | None


def _operands(name: str, kinds: str, x: Any, y: Any) -> tuple[Tile, ...]:
    tiles = unify(x, y)
    require(name, tiles[0].dtype, kinds)
    return tiles


def _rounded(name: str, x: Any, y: Any, rounding_mode: Rounding, flush_to_zero: bool) -> Any:
    if is_loose(x, y) and not (rounding_mode or flush_to_zero):
        return getattr(operator, name)(x, y)
    x, y = _operands(name, "iuf", x, y)
    return apply(name, x, y, **modes(name, x.dtype, rounding_mode, flush_to_zero))


def add(x: Any, y: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """`x + y`. Floats can be rounded in a given direction, and float32 subnormals flushed to zero.

    >>> ct.add(ct.arange(4, dtype=ct.int32), 5)
    [5, 6, 7, 8]
    """
    return _rounded("add", x, y, rounding_mode, flush_to_zero)


def sub(x: Any, y: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """`x - y`, with the options of `add`.

    >>> ct.sub(5, ct.arange(4, dtype=ct.int32))
    [5, 4, 3, 2]
    """
    return _rounded("sub", x, y, rounding_mode, flush_to_zero)


def mul(x: Any, y: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """`x * y`, with the options of `add`.

    >>> ct.mul(ct.arange(4, dtype=ct.int32), -2)
    [0, -2, -4, -6]
    """
    return _rounded("mul", x, y, rounding_mode, flush_to_zero)


def fma(x: Any, y: Any, z: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """`x * y + z` with one rounding, and the options of `add`. 16-bit floats go through float32. An extension.

    >>> ct.fma(ct.arange(2, dtype=ct.float32), 3, 0.5)
    [0.500000, 3.500000]
    """
    x, y, z = unify(x, y, z)
    require("fma", x.dtype, "iuf")
    options = modes("fma", x.dtype, rounding_mode, flush_to_zero)
    return apply("fma", x, y, z, **options) if x.dtype.is_float else x * y + z


def truediv(x: Any, y: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """`x / y`. Integers are divided as float32, which also has the faster modes APPROX and FULL.

    >>> ct.truediv(ct.arange(2, dtype=ct.int32), 4)
    [0.000000, 0.250000]
    """
    if is_loose(x, y) and not (rounding_mode or flush_to_zero):
        return x / y
    dtype = common_dtype(operand(x), operand(y))
    x, y = unify(x, y, dtype=dtype if dtype.is_float else float32)
    require("truediv", x.dtype, "f")
    options = modes("truediv", x.dtype, rounding_mode, flush_to_zero, DIRECTED + APPROXIMATE)
    return apply("div", x, y, **options)


def floordiv(x: Any, y: Any, /) -> Tile:
    """`x // y`: the quotient, rounded down.

    >>> ct.floordiv(ct.arange(4, dtype=ct.int32, start=-3), 2)
    [-2, -1, -1, 0]
    """
    if is_loose(x, y):
        return x // y
    x, y = _operands("floordiv", "iuf", x, y)
    return apply("floor", apply("div", x, y)) if x.dtype.is_float else apply("floordiv", x, y)


@overload
def cdiv(x: int, y: int, /) -> int: ...
@overload
def cdiv(x: Tile, y: Tile | float, /) -> Tile: ...
@overload
def cdiv(x: float, y: Tile, /) -> Tile: ...
@overload
def cdiv(x: Any, y: Any, /) -> Any: ...
def cdiv(x: Any, y: Any, /) -> Any:
    """The quotient, rounded up: how many tiles of length `y` cover `x`. It also works on the host.

    >>> ct.cdiv(vector.shape[0], 3)
    3
    """
    if not (isinstance(x, Tile) or isinstance(y, Tile)):
        return -(-x // y)
    x, y = _operands("cdiv", "iuf", x, y)
    return apply("ceil", apply("div", x, y)) if x.dtype.is_float else apply("cdiv", x, y)


@overload
def next_power_of_2(n: int, /) -> int: ...
@overload
def next_power_of_2(n: Tile, /) -> Tile: ...
def next_power_of_2(n: Any, /) -> Any:
    """The least power of two that is not below an integer. It also works on the host. An extension.

    >>> ct.next_power_of_2(80), ct.next_power_of_2(ct.arange(4, dtype=ct.int32) * 4)
    (128, [1, 4, 8, 16])
    """
    if not isinstance(n, Tile):
        return 1 << builtins.max(operator.index(n) - 1, 0).bit_length()
    require("next_power_of_2", n.dtype, "iu")
    below = maximum(n, 1) - 1
    for step in range(n.dtype.bitwidth.bit_length() - 1):  # fills all the bits under the highest
        below |= below >> (1 << step)
    return below + 1


def mod(x: Any, y: Any, /) -> Tile:
    """`x % y`. As in Python, the remainder has the sign of `y`.

    >>> ct.mod(ct.arange(4, dtype=ct.int32, start=-2), 3)
    [1, 2, 0, 1]
    """
    return x % y if is_loose(x, y) else apply("mod", *_operands("mod", "iuf", x, y))


def divmod(x: Any, y: Any, /) -> tuple[Tile, Tile]:
    """`(x // y, x % y)`.

    >>> ct.divmod(vector.shape[0], 3)
    (2, 2)
    """
    return floordiv(x, y), mod(x, y)


def pow(x: Any, y: Any, /) -> Tile:
    """`x ** y`. Unless both operands are constants, one at least must be a float.

    >>> ct.pow(3.0, ct.arange(2, dtype=ct.int32))
    [1.000000, 3.000000]
    """
    if is_loose(x, y):
        return x**y
    x, y = unify(x, y)
    base, exponent = known(x), known(y)
    if x.dtype.is_integer and isinstance(base, int) and isinstance(exponent, int) and exponent >= 0:
        return constant(builtins.pow(base, exponent, 1 << 64), x.dtype, x.shape)
    require("pow", x.dtype, "f")
    return apply("mul", x, x) if known(y) == 2 else apply("pow", x, y)


def negative(x: Any, /) -> Tile:
    """`-x`.

    >>> ct.negative(ct.arange(2, dtype=ct.int32, start=7))
    [-7, -8]
    """
    if is_loose(x):
        return -x
    x = counted(as_tile(x))
    if not x.dtype.is_float:
        require("negative", x.dtype, "iuf")
    return apply("neg", x)


def abs(x: Any, /) -> Tile:
    """The magnitude of each element.

    >>> ct.abs(ct.astile((-5, 6), dtype=ct.int32))
    [5, 6]
    """
    if is_loose(x):
        return builtins.abs(x)
    x = as_tile(x)
    return apply("abs", x) if x.dtype.is_float or x.dtype.is_signed else x


def _extremum(name: str, x: Any, y: Any, flush_to_zero: bool, propagate_nan: bool) -> Any:
    if is_loose(x, y) and not (flush_to_zero or math.isnan(x) or math.isnan(y)):
        return getattr(builtins, name)(x, y)
    x, y = _operands(f"{name}imum", "iuf", x, y)
    function = f"nan_{name}" if constant_flag(propagate_nan, "`propagate_nan`") and x.dtype.is_float else name
    return apply(function, x, y, **modes(name, x.dtype, None, flush_to_zero))


def minimum(x: Any, y: Any, /, *, flush_to_zero: bool = False, propagate_nan: bool = False) -> Tile:
    """The lesser of each pair, as the built-in `min` also gives. A NaN loses, unless `propagate_nan`.

    >>> ct.minimum(ct.arange(4, dtype=ct.int32), 1)
    [0, 1, 1, 1]
    """
    return _extremum("min", x, y, flush_to_zero, propagate_nan)


def maximum(x: Any, y: Any, /, *, flush_to_zero: bool = False, propagate_nan: bool = False) -> Tile:
    """The greater of each pair, as the built-in `max` also gives. A NaN loses, unless `propagate_nan`.

    >>> ct.maximum(ct.arange(4, dtype=ct.int32), 1)
    [1, 1, 2, 3]
    """
    return _extremum("max", x, y, flush_to_zero, propagate_nan)


def clamp(x: Any, /, min: Any = None, max: Any = None) -> Tile:
    """`x`, but at least `min` and at most `max`, of which either may be None. A NaN stays one. An extension.

    >>> ct.clamp(ct.arange(4, dtype=ct.int32), 1, 2)
    [1, 1, 2, 2]
    """
    x = operand(x)
    if min is not None:
        x = maximum(x, min, propagate_nan=True)
    return x if max is None else minimum(x, max, propagate_nan=True)


def _wrapping(name: str, x: Any, y: Any) -> Tile:
    x, y = operand(x), operand(y)
    typed = {value.dtype for value in (x, y) if isinstance(value, Tile)}
    if len(typed) != 1 or float in (type(x), type(y)):
        raise TileTypeError(f"wrapping_{name}() needs operands of one integer dtype, not {x!r} and {y!r}")
    dtype = typed.pop()
    require(f"wrapping_{name}", dtype, "iu")
    return apply(name, *unify(convert(x, dtype), convert(y, dtype)))


def wrapping_add(x: Any, y: Any, /) -> Tile:
    """`x + y` modulo the range of their one integer type. A Python integer wraps into it too.

    >>> ct.wrapping_add(ct.uint8(250), 262)
    0
    """
    return _wrapping("add", x, y)


def wrapping_sub(x: Any, y: Any, /) -> Tile:
    """`x - y`, with the rules of `wrapping_add`.

    >>> ct.wrapping_sub(ct.uint8(3), 5)
    254
    """
    return _wrapping("sub", x, y)


def wrapping_mul(x: Any, y: Any, /) -> Tile:
    """`x * y`, with the rules of `wrapping_add`.

    >>> ct.wrapping_mul(ct.int8(100), 2)
    -56
    """
    return _wrapping("mul", x, y)


def where(cond: Any, x: Any, y: Any, /) -> Tile:
    """`x` where `cond` is true, and `y` elsewhere. Both are always computed.

    >>> t = ct.arange(4, dtype=ct.int32)
    >>> ct.where(t % 2 == 1, t, -1)
    [-1, 1, -1, 3]
    """
    cond, x, y = convert(operand(cond, "The condition"), bool_), operand(x), operand(y)
    dtype = common_dtype(x, y)
    tiles = (cond, fitted(x, dtype), fitted(y, dtype))
    shape = common_shape(*(tile.shape for tile in tiles))
    if (choice := known(cond)) is not None:
        return broadcast(tiles[1 if choice else 2], shape)
    return wrap(builder().select(*(ir(broadcast(tile, shape)) for tile in tiles)))


# ---- Comparisons


def _compare(name: str, x: Any, y: Any) -> Any:
    if is_loose(x, y):
        return getattr(operator, name)(x, y)
    x, y = unify(x, y)
    if x.dtype.is_pointer:
        raise TileTypeError("Pointers cannot be compared")
    return apply(name, x, y)


def equal(x: Any, y: Any, /) -> Tile:
    """`x == y`.

    >>> ct.equal(ct.arange(4, dtype=ct.int32), 1)
    [0, 1, 0, 0]
    """
    return _compare("eq", x, y)


def not_equal(x: Any, y: Any, /) -> Tile:
    """`x != y`. Of all comparisons, only this one is true of a NaN.

    >>> ct.not_equal(ct.arange(4, dtype=ct.int32), 1)
    [1, 0, 1, 1]
    """
    return _compare("ne", x, y)


def less(x: Any, y: Any, /) -> Tile:
    """`x < y`.

    >>> ct.less(ct.arange(4, dtype=ct.int32), 1)
    [1, 0, 0, 0]
    """
    return _compare("lt", x, y)


def less_equal(x: Any, y: Any, /) -> Tile:
    """`x <= y`.

    >>> ct.less_equal(ct.arange(4, dtype=ct.int32), 1)
    [1, 1, 0, 0]
    """
    return _compare("le", x, y)


def greater(x: Any, y: Any, /) -> Tile:
    """`x > y`.

    >>> ct.greater(ct.arange(4, dtype=ct.int32), 1)
    [0, 0, 1, 1]
    """
    return _compare("lt", y, x)


def greater_equal(x: Any, y: Any, /) -> Tile:
    """`x >= y`.

    >>> ct.greater_equal(ct.arange(4, dtype=ct.int32), 1)
    [0, 1, 1, 1]
    """
    return _compare("le", y, x)


# ---- Bits


def _bitwise(name: str, x: Any, y: Any) -> Any:
    if is_loose(x, y):
        return getattr(operator, f"__{name}__")(x, y)
    return apply(name, *_operands(f"bitwise_{name}", "biu", x, y))


def bitwise_and(x: Any, y: Any, /) -> Tile:
    """`x & y`, on integers or bools.

    >>> ct.bitwise_and(ct.arange(4, dtype=ct.int32), 2)
    [0, 0, 2, 2]
    """
    return _bitwise("and", x, y)


def bitwise_or(x: Any, y: Any, /) -> Tile:
    """`x | y`, on integers or bools.

    >>> ct.bitwise_or(ct.arange(4, dtype=ct.int32), 2)
    [2, 3, 2, 3]
    """
    return _bitwise("or", x, y)


def bitwise_xor(x: Any, y: Any, /) -> Tile:
    """`x ^ y`, on integers or bools.

    >>> ct.bitwise_xor(ct.arange(4, dtype=ct.int32), 2)
    [2, 3, 0, 1]
    """
    return _bitwise("xor", x, y)


def bitwise_not(x: Any, /) -> Tile:
    """`~x`: each bit inverted, or each bool negated.

    >>> ct.bitwise_not(ct.arange(2, dtype=ct.uint8))
    [255, 254]
    """
    if isinstance(x, int):
        return not x if isinstance(x, bool) else ~x  # type: ignore[return-value]
    x = as_tile(x)
    require("bitwise_not", x.dtype, "biu")
    return apply("not", x)


def bitwise_lshift(x: Any, y: Any, /) -> Tile:
    """`x << y`. A shift by the type's width or more gives zero.

    >>> ct.bitwise_lshift(3, ct.arange(4, dtype=ct.int32))
    [3, 6, 12, 24]
    """
    return x << y if is_loose(x, y) else apply("shl", *_operands("bitwise_lshift", "iu", x, y))


def bitwise_rshift(x: Any, y: Any, /) -> Tile:
    """`x >> y`. A signed type keeps its sign.

    >>> ct.bitwise_rshift(-12, ct.arange(4, dtype=ct.int32))
    [-12, -6, -3, -2]
    """
    return x >> y if is_loose(x, y) else apply("shr", *_operands("bitwise_rshift", "iu", x, y))
