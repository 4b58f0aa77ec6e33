"""The elementwise functions."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.core.dtypes import DType, float32
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.numerics import exact
from tilewright.ir.numerics.conversions import cast
from tilewright.ir.numerics.formats import Array, host_dtype

Implementation = Callable[..., Array]


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (a.astype(np.uint64) * b.astype(np.uint64) >> 8 * a.itemsize).astype(a.dtype)
    low = 0xFFFFFFFF
    carried = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    middle = (a & low) * (b >> 32) + (carried & low)
    return (a >> 32) * (b >> 32) + (carried >> 32) + (middle >> 32)


def _extremum(host: np.ufunc, greatest: bool, keeps_nan: bool) -> Implementation:
    """`host` is right unless it meets zeros, whose signs it ignores, or a signalling NaN."""

    def choose(a: Array, b: Array) -> Array:
        result = host(a, b)
        if (np.abs(result) > 0).all():
            return result
        wins = (a > b if greatest else a < b) | ((a == b) & (np.signbit(a) != greatest))
        return np.where(wins | np.isnan(a if keeps_nan else b), a, b)

    return choose


def _erf(values: Array) -> Array:
    return np.fromiter(map(math.erf, values.ravel().tolist()), values.dtype, values.size).reshape(values.shape)


_COMMON: dict[str, Implementation] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "rem": np.fmod,
    "mod": np.mod,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}
_INTEGER: dict[str, Implementation] = {
    **_COMMON,
    "mulhi": _high_product,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "floordiv": np.floor_divide,
    "cdiv": lambda a, b: a // b + (a % b != 0),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_NAMED_ALIKE = "floor ceil sqrt exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh"
_FLOAT: dict[str, Implementation] = {
    **_COMMON,
    **{name: getattr(np, name) for name in _NAMED_ALIKE.split()},
    "div": np.divide,
    "min": _extremum(np.fmin, greatest=False, keeps_nan=False),
    "max": _extremum(np.fmax, greatest=True, keeps_nan=False),
    "nan_min": _extremum(np.minimum, greatest=False, keeps_nan=True),
    "nan_max": _extremum(np.maximum, greatest=True, keeps_nan=True),
    "fma": functools.partial(exact.rounded, "fma", RoundingMode.RN),
    "pow": np.power,
    "atan2": np.arctan2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
}
_DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


@functools.cache
def implementation(
    function: str, dtype: DType, rounding: RoundingMode | None = None, flush: bool = False
) -> Implementation:
    """What `elementwise` calls, for callers that have silenced NumPy's warnings themselves.

    It may give a NumPy scalar in place of a 0-D array.
    """
    if not dtype.is_float:
        return _INTEGER[function]
    directed = rounding if rounding in _DIRECTED and function in exact.FUNCTIONS else None
    compute = functools.partial(exact.rounded, function, directed) if directed else _FLOAT[function]
    if dtype.bitwidth >= 32 and not (flush and dtype is float32):
        return compute

    def adapted(*args: Array) -> Array:
        if dtype is float32:
            result = compute(*map(_flushed, args))
            return result if FUNCTIONS[function].predicate else _flushed(result)
        result = compute(*[arg.astype(np.float32) for arg in args])
        if FUNCTIONS[function].predicate:
            return result
        return cast(result, float32, dtype, directed) if directed else result.astype(host_dtype(dtype))

    return adapted


def elementwise(
    function: str,
    args: Sequence[Array],
    dtype: DType,
    rounding: RoundingMode | None = None,
    flush: bool = False,
) -> Array:
    """A row of `arith.FUNCTIONS` on operands of `dtype`, whose shapes broadcast."""
    with np.errstate(all="ignore"):
        return np.asarray(implementation(function, dtype, rounding, flush)(*args))
