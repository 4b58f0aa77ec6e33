"""Mathematics. What tile code has too is taken from there; `approx` asks for the hardware's quick float32 form."""

import math
from typing import Any

from tilewright import lang
from tilewright.core import dtypes
from tilewright.core.dtypes import float32
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError
from tilewright.core.modes import RoundingMode
from tilewright.lang.elementwise import apply, modes, require
from tilewright.lang.operands import as_member, as_tile, constant_flag, convert, unify
from tilewright.lang.tiles import Tile
from tilewright.simt.enums import SaturationMode
from tilewright.simt.values import anywhere

_LIMITS = {
    dtypes.float16: (2.0**-14, 65504.0),
    dtypes.bfloat16: (2.0**-126, (2 - 2.0**-7) * 2.0**127),
    dtypes.float32: (2.0**-126, (2 - 2.0**-23) * 2.0**127),
    dtypes.float64: (2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
}
"""The least normal and the greatest finite number."""

SHARED_WITH_TILES = {
    name: anywhere(getattr(lang, name))
    for name in """
        abs add assert_ astype atan2 bitwise_and bitwise_lshift bitwise_not bitwise_or bitwise_rshift bitwise_xor ceil
        cosh divmod equal erf exp2 expm1 floor floordiv greater greater_equal isnan less less_equal log1p maximum
        minimum mod mul negative not_equal print printf rsqrt sigmoid sinh sqrt sub tanh where
        clamp fma next_power_of_2 round
        cdiv cos exp log log2 pow sin tan truediv wrapping_add wrapping_mul wrapping_sub
    """.split()  # noqa: SIM905 (a table)
}
"""Tile code's functions that work element by element, and so in per-thread code too."""


def _function(name: str, approx: Any, *operands: Any) -> Any:
    if not constant_flag(approx, "`approx`"):
        return getattr(lang, "truediv" if name == "div" else name)(*operands)
    tiles = unify(*operands)
    tiles = tiles if tiles[0].dtype.is_float else unify(*tiles, dtype=float32)
    if tiles[0].dtype is not float32:
        raise TileTypeError(f"`approx` applies to float32, not to {tiles[0].dtype}")
    return apply(name, *tiles, rounding=RoundingMode.APPROX)


@anywhere
def truediv(x: Any, y: Any, /, *, approx: bool = False) -> Any:
    """`x / y`."""
    return _function("div", approx, x, y)


@anywhere
def exp(x: Any, /, *, approx: bool = False) -> Any:
    """e to the power of `x`."""
    return _function("exp", approx, x)


@anywhere
def log(x: Any, /, *, approx: bool = False) -> Any:
    """The natural logarithm."""
    return _function("log", approx, x)


@anywhere
def log2(x: Any, /, *, approx: bool = False) -> Any:
    """The logarithm to the base 2."""
    return _function("log2", approx, x)


@anywhere
def sin(x: Any, /, *, approx: bool = False) -> Any:
    """The sine of an angle in radians."""
    return _function("sin", approx, x)


@anywhere
def cos(x: Any, /, *, approx: bool = False) -> Any:
    """The cosine of an angle in radians."""
    return _function("cos", approx, x)


@anywhere
def sincos(x: Any, /, *, approx: bool = False) -> tuple[Any, Any]:
    """The sine and the cosine."""
    return sin(x, approx=approx), cos(x, approx=approx)


@anywhere
def tan(x: Any, /, *, approx: bool = False) -> Any:
    """The tangent of an angle in radians."""
    return truediv(*sincos(x, approx=True), approx=True) if constant_flag(approx, "`approx`") else lang.tan(x)


@anywhere
def pow(x: Any, y: Any, /, *, approx: bool = False) -> Any:
    """`x ** y`. The approximate form needs a positive `x`."""
    return lang.exp2(y * log2(x, approx=True)) if constant_flag(approx, "`approx`") else lang.pow(x, y)


@anywhere
def fma(
    x: Any,
    y: Any,
    z: Any,
    /,
    *,
    rounding_mode: RoundingMode = RoundingMode.RN,
    saturation_mode: SaturationMode = SaturationMode.NONE,
    flush_to_zero: bool = False,
    relu: bool = False,
    oob: bool = False,
) -> Any:
    """`x * y + z`, rounded once. SAT clamps it to [0, 1], SATFINITE to finite numbers, and `relu` from below."""
    if constant_flag(oob, "`oob`"):
        raise TileUnsupportedFeatureError("`oob` is unsupported: tensor maps pad with zeros, never with that NaN")
    tiles = unify(x, y, z)
    require("fma", dtype := tiles[0].dtype, "f")
    result = apply("fma", *tiles, **modes("fma", dtype, rounding_mode, flush_to_zero))
    if as_member(saturation_mode, SaturationMode, "`saturation_mode`") is SaturationMode.SAT:
        result = lang.minimum(lang.maximum(result, 0), 1)
    elif saturation_mode is SaturationMode.SATFINITE:
        _, most = _LIMITS[dtype]
        result = lang.minimum(lang.maximum(result, -most, propagate_nan=True), most, propagate_nan=True)
    return lang.maximum(result, 0, propagate_nan=True) if constant_flag(relu, "`relu`") else result


@anywhere
def integer_remainder(x: Any, y: Any, /) -> Any:
    """C's `%`: the remainder has the sign of `x`."""
    tiles = unify(x, y)
    require("integer_remainder", tiles[0].dtype, "iu")
    return apply("rem", *tiles)


def _magnitude(name: str, x: Any) -> Tile:
    tile = as_tile(x)
    tile = convert(tile, float32) if tile.dtype is dtypes.tfloat32 else tile
    require(name, tile.dtype, "f")
    return lang.abs(tile)


@anywhere
def isinf(x: Any, /) -> Any:
    """Whether `x` is an infinity."""
    return _magnitude("isinf", x) == math.inf


@anywhere
def isfinite(x: Any, /) -> Any:
    """Whether `x` is neither an infinity nor a NaN."""
    return _magnitude("isfinite", x) < math.inf


@anywhere
def isnormal(x: Any, /) -> Any:
    """Whether `x` is finite, and neither zero nor subnormal."""
    magnitude = _magnitude("isnormal", x)
    return (magnitude >= _LIMITS[magnitude.dtype][0]) & (magnitude < math.inf)
