"""Correctly rounded arithmetic in the rounding modes that the host's processor is not set to.

A float32 result is found in float64, *rounded to odd*: an inexact result has its last bit set, so
that rounding it again gives what rounding the exact result once would. A float64 result has no
wider type to go through, and is settled with fractions.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.core.dtypes import float32
from tilewright.core.modes import RoundingMode
from tilewright.ir.numerics.formats import Array, bits_of, round_to

_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "sqrt": np.sqrt,
}
FUNCTIONS = frozenset(_FORMULAS)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    shifted = total - a
    return total, (a - (total - shifted)) + (b - shifted)


def to_odd(nearest: Array, lost: Array) -> Array:
    """`nearest + lost` in float64, rounded to odd."""
    even = bits_of(np.asarray(nearest)) & 1 == 0
    return np.where(even & (np.abs(lost) > 0), np.nextafter(nearest, np.copysign(np.inf, lost)), nearest)


def step(nearest: Array, lost: Array, mode: RoundingMode) -> Array:
    """The result of a directed rounding, from the nearest number and the sign of what that lost."""
    down = (mode is RoundingMode.RM) | ((mode is RoundingMode.RZ) & (nearest > 0))
    up = (mode is RoundingMode.RP) | ((mode is RoundingMode.RZ) & (nearest < 0))
    moves = (down & (lost < 0)) | (up & (lost > 0))
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, lost)), nearest)


def rounded(function: str, mode: RoundingMode, *args: Array) -> Array:
    """One of FUNCTIONS on float32 or float64 operands."""
    if mode is RoundingMode.RM and function in ("add", "sub", "fma"):
        # The mirror image, because only in this mode do terms that cancel give -0.0.
        mirrored = (-args[0], args[1], -args[2]) if function == "fma" else (-args[0], -args[1])
        return -rounded(function, RoundingMode.RP, *mirrored)
    if args[0].dtype == np.float64:
        if function == "fma" and mode is RoundingMode.RN:
            return _fused(*np.broadcast_arrays(*args))
        return _by_fractions(function, mode, *args)

    a, *rest = (arg.astype(np.float64) for arg in args)
    if function == "fma":
        wide = to_odd(*two_sum(a * rest[0], rest[1]))
    elif function in ("add", "sub"):
        wide = to_odd(*two_sum(a, rest[0] if function == "add" else -rest[0]))
    else:  # A product is exact, and an inexact quotient or root is never that close to a float32.
        wide = _FORMULAS[function](a, *rest)
    return wide.astype(np.float32) if mode is RoundingMode.RN else round_to(wide, float32, mode)


def _fused(a: Array, b: Array, c: Array) -> Array:
    """A float64 `a * b + c` rounded once, by Dekker's product and Boldo and Melquiond's sum."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    product_lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, lost = two_sum(c, product)
    result = np.where(product_lost == 0, total, total + to_odd(*two_sum(lost, product_lost)))
    extreme = ~np.isfinite(product_lost + total) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if extreme.any():
        result[extreme] = _by_fractions("fma", RoundingMode.RN, a[extreme], b[extreme], c[extreme])
    return result


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _by_fractions(function: str, mode: RoundingMode, *args: Array) -> Array:
    each = np.broadcast(*args)
    pairs = np.array([_nearest_and_lost(function, *operands) for operands in each], np.float64)
    return step(pairs[:, 0], pairs[:, 1], mode).reshape(each.shape)


def _nearest_and_lost(function: str, *args: Any) -> tuple[float, int]:
    """The float64 nearest to the exact result, and the sign of their difference."""
    plain = _FORMULAS[function](*args)
    if function == "fma" and all(map(math.isfinite, args[:2])) and math.isinf(args[2]):
        return args[2], 0
    if not all(map(math.isfinite, args)) or (function == "div" and args[1] == 0):
        return plain, 0
    if function == "sqrt":
        return plain, _sign(Fraction(args[0]) - Fraction(plain) ** 2) if args[0] > 0 else 0
    exact = _FORMULAS[function](*map(Fraction, args))
    try:
        nearest = float(exact) if exact else plain
    except OverflowError:
        return _sign(exact) * math.inf, -_sign(exact)
    return nearest, _sign(exact - Fraction(nearest))


def _sign(value: Fraction) -> int:
    return (value > 0) - (value < 0)
