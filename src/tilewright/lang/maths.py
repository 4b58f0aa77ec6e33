"""Mathematical functions of floats. Integers and bools are taken as float32, unless a function says not."""

import builtins
import math
from collections.abc import Collection
from typing import Any

from tilewright.core.dtypes import float32, float64
from tilewright.core.modes import RoundingMode
from tilewright.lang.arithmetic import Rounding, not_equal
from tilewright.lang.elementwise import APPROXIMATE, DIRECTED, apply, is_loose, modes, require
from tilewright.lang.operands import as_tile, convert, expected, operand, unify
from tilewright.lang.rounding import whole
from tilewright.lang.tiles import Tile


def _floating(x: Any) -> Tile:
    x = operand(x)
    return x if isinstance(x, Tile) and x.dtype.is_float else convert(x, float32)


def _function(
    name: str, x: Any, rounding: Rounding = None, flush: bool = False, allowed: Collection[RoundingMode] = ()
) -> Any:
    tile = convert(x, float64) if is_loose(x) and not (rounding or flush) else _floating(x)
    result = apply(name, tile, **modes(name, tile.dtype, rounding, flush, allowed))
    return float(result) if is_loose(x) else result


def _only_floats(name: str, x: Any) -> Tile:
    if not (tile := as_tile(x)).dtype.is_float:
        raise expected(f"The operand of {name}()", "of a floating-point type", x)
    return tile


def _to_whole(name: str, x: Any) -> Any:
    return getattr(math, name)(x) if is_loose(x) and math.isfinite(x) else apply(name, _only_floats(name, x))


def exp(x: Any, /, *, rounding_mode: Rounding = None) -> Tile:
    """e to the power of `x`. For float32, the mode APPROX is faster and less exact.

    >>> ct.exp(ct.float32(1.0))
    2.718282
    """
    return _function("exp", x, rounding_mode, allowed=APPROXIMATE)


def exp2(x: Any, /, *, flush_to_zero: bool = False) -> Tile:
    """2 to the power of `x`.

    >>> ct.exp2(ct.float32(-2.0))
    0.250000
    """
    return _function("exp2", x, flush=flush_to_zero)


def expm1(x: Any, /) -> Tile:
    """`exp(x) - 1`, without the loss of digits near zero. An extension.

    >>> ct.expm1(ct.float32(0.5))
    0.648721
    """
    return _function("expm1", x)


def log(x: Any, /) -> Tile:
    """The natural logarithm.

    >>> ct.log(ct.float32(2.0))
    0.693147
    """
    return _function("log", x)


def log2(x: Any, /) -> Tile:
    """The logarithm to base 2.

    >>> ct.log2(ct.float32(32.0))
    5.000000
    """
    return _function("log2", x)


def log1p(x: Any, /) -> Tile:
    """`log(1 + x)`, without the loss of digits near zero. An extension.

    >>> ct.log1p(ct.float32(0.5))
    0.405465
    """
    return _function("log1p", x)


def sqrt(x: Any, /, *, rounding_mode: Rounding = None, flush_to_zero: bool = False) -> Tile:
    """The square root. For float32, the mode APPROX is faster and less exact.

    >>> ct.sqrt(ct.float32(2.25))
    1.500000
    """
    return _function("sqrt", x, rounding_mode, flush_to_zero, (*DIRECTED, RoundingMode.APPROX))


def rsqrt(x: Any, /, *, flush_to_zero: bool = False) -> Tile:
    """`1 / sqrt(x)`, as one operation.

    >>> ct.rsqrt(ct.float32(16.0))
    0.250000
    """
    return _function("rsqrt", x, flush=flush_to_zero)


def sin(x: Any, /) -> Tile:
    """The sine of an angle in radians.

    >>> ct.sin(ct.float32(0.5))
    0.479426
    """
    return _function("sin", x)


def cos(x: Any, /) -> Tile:
    """The cosine of an angle in radians.

    >>> ct.cos(ct.float32(0.5))
    0.877583
    """
    return _function("cos", x)


def tan(x: Any, /) -> Tile:
    """The tangent of an angle in radians.

    >>> ct.tan(ct.float32(0.25))
    0.255342
    """
    return _function("tan", x)


def sinh(x: Any, /) -> Tile:
    """The hyperbolic sine.

    >>> ct.sinh(ct.float32(0.5))
    0.521095
    """
    return _function("sinh", x)


def cosh(x: Any, /) -> Tile:
    """The hyperbolic cosine.

    >>> ct.cosh(ct.float32(0.5))
    1.127626
    """
    return _function("cosh", x)


def tanh(x: Any, /, *, rounding_mode: Rounding = None) -> Tile:
    """The hyperbolic tangent. For float32, the mode APPROX is faster and less exact.

    >>> ct.tanh(ct.float32(0.5))
    0.462117
    """
    return _function("tanh", x, rounding_mode, allowed=APPROXIMATE)


def erf(x: Any, /) -> Tile:
    """The error function. An extension.

    >>> ct.erf(ct.float32(0.5))
    0.520500
    """
    return _function("erf", x)


def sigmoid(x: Any, /) -> Tile:
    """`1 / (1 + exp(-x))`. An extension.

    >>> ct.sigmoid(ct.astile((-200, 0), dtype=ct.float32))
    [0.000000, 0.500000]
    """
    x = _floating(x)
    wide = x if x.dtype.bitwidth > 32 else convert(x, float32)
    return convert(1 / (1 + exp(-wide)), x.dtype)


def atan2(x1: Any, x2: Any, /) -> Tile:
    """The angle of the point (`x2`, `x1`), from -pi to pi. One operand at least must be a float.

    >>> ct.atan2(ct.float32(1), 1)
    0.785398
    """
    if is_loose(x1, x2):
        return math.atan2(x1, x2)  # type: ignore[return-value]
    x1, x2 = unify(x1, x2)
    require("atan2", x1.dtype, "f")
    return apply("atan2", x1, x2)


def floor(x: Any, /) -> Tile:
    """Floats rounded down to whole numbers, in the same type.

    >>> ct.floor(ct.float32(-1.5))
    -2.000000
    """
    return _to_whole("floor", x)


def ceil(x: Any, /) -> Tile:
    """Floats rounded up to whole numbers, in the same type.

    >>> ct.ceil(ct.float32(-1.5))
    -1.000000
    """
    return _to_whole("ceil", x)


def round(x: Any, /, ndigits: int | None = None) -> Tile:
    """The nearest whole numbers, with ties to even, in the same type; the built-in does the same. An extension.

    Anything but a tile is rounded as Python does it, and only then may there be `ndigits`.

    >>> ct.round(ct.astile((0.5, 1.5, -2.5, 2.6), dtype=ct.float32))
    [0.000000, 2.000000, -2.000000, 3.000000]
    """
    if not hasattr(x, "__round__"):
        raise expected("The operand of round()", "a tile or a number", x)
    if not isinstance(x, Tile):
        return builtins.round(x, ndigits)
    if ndigits is not None:
        raise expected("For a tile, `ndigits`", "None", ndigits)
    if not x.dtype.is_float:
        require("round", x.dtype, "iuf")
        return x
    return convert(whole(x, RoundingMode.RN), x.dtype)


def isnan(x: Any, /) -> Tile:
    """Whether each float is a NaN.

    >>> ct.isnan(ct.sqrt(ct.astile((-1, 1), dtype=ct.float32)))
    [1, 0]
    """
    x = x if is_loose(x) else _only_floats("isnan", x)
    return not_equal(x, x)
