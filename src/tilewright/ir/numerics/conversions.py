"""Making elements, and turning them into other types."""

import math

import numpy as np

from tilewright.core.dtypes import DType, bool_, float8_e5m2, float16, float32, float64, tfloat32
from tilewright.core.modes import RoundingMode
from tilewright.ir.numerics.exact import step, to_odd, two_sum
from tilewright.ir.numerics.formats import Array, bits_of, host_dtype, round_to, to_integral, widened


def constant(value: bool | int | float, dtype: DType) -> Array:
    """A number as a 0-D array. A float is rounded to nearest and an integer wraps.

    Of the types whose casts saturate, float8_e5m2 alone has infinities. As constants, they stay what they are.
    """
    if dtype is float8_e5m2 and math.isinf(value):
        return np.array(value, host_dtype(dtype))
    if dtype.is_float:
        return cast(np.array(float(value)), float64, dtype)
    return np.array(bool(value) if dtype is bool_ else dtype.wrap(int(value)), host_dtype(dtype))


def number_of(element: Array, dtype: DType) -> bool | int | float:
    """The Python number that one element stands for."""
    return (cast(element, dtype, float64) if dtype.is_float else element).item()


def cast(array: Array, source: DType, target: DType, rounding: RoundingMode | None = None) -> Array:
    """Converts by value, rounding once.

    Integers wrap. From a float to an integer, the value is truncated and clamped to the integer's
    range, and NaN gives 0. Floats of fewer than 16 bits saturate instead of overflowing.
    """
    array = np.asarray(array)
    if source is target:
        return array
    if not source.is_float and not target.is_float:
        return array.astype(host_dtype(target))
    with np.errstate(all="ignore"):
        if source.is_float and source.bitwidth < 32:
            array, source = widened(array, source), float32
        if target is bool_:
            return np.asarray(array != 0)
        if not target.is_float:
            return _to_integer(to_integral(array, rounding or RoundingMode.RZ), target)
        return np.asarray(_to_float(array, source, target, rounding or RoundingMode.RN))


def _to_integer(whole: Array, target: DType) -> Array:
    low, high = target.limits
    whole = whole.astype(np.float64)
    too_large = whole >= float(high + 1)
    inside = np.where(too_large | np.isnan(whole), 0, np.maximum(whole, float(low)))
    return np.where(too_large, constant(high, target), inside.astype(host_dtype(target)))


def _to_float(array: Array, source: DType, target: DType, mode: RoundingMode) -> Array:
    if source is target:
        return array
    host_rounds_once = target in (float32, float64) or (target.bitwidth == 16 and source is float32)
    if mode is RoundingMode.RN and (host_rounds_once or (target is float16 and source is float64)):
        return array.astype(host_dtype(target))
    if mode is RoundingMode.RN and source is float32 and target is tfloat32:
        bits = bits_of(array)
        nearest = np.asarray((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(np.float32)
        return np.where(np.isnan(array), np.float32("nan"), nearest)
    if source.is_float or source.bitwidth < 64:
        wide = array.astype(np.float64)
        return wide if target is float64 else round_to(wide, target, mode)
    nearest, lost = two_sum((array >> 32).astype(np.float64) * 2.0**32, (array & 0xFFFFFFFF).astype(np.float64))
    return step(nearest, lost, mode) if target is float64 else round_to(to_odd(nearest, lost), target, mode)


def bitcast(array: Array, source: DType, target: DType) -> Array:
    """The same bits as another type. If the widths differ, the last axis changes its length.

    The first element is the lowest. A 0-D array counts as one element.
    """
    array = np.asarray(array)
    if source.bitwidth == target.bitwidth:
        return array.view(host_dtype(target))
    octets: Array = np.ascontiguousarray(array).view(np.uint8)
    if source.bitwidth == 4:
        octets = (octets[..., 0::2] & 0xF) | (octets[..., 1::2] << 4)
    if target.bitwidth == 4:
        octets = np.stack([octets & 0xF, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)
    return octets.view(host_dtype(target))
