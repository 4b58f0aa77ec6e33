"""How elements are held on the host, and rounding to each floating-point format."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, float8_e5m3fnu, tfloat32
from tilewright.core.modes import RoundingMode

Array = np.ndarray[Any, np.dtype[Any]]

_E5M3 = np.array([(code & 7 | 8 * (code > 7)) * 2.0 ** (max(code >> 3, 1) - 18) for code in range(256)], np.float32)
_E5M3[0xFF] = np.nan


@functools.cache
def host_dtype(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that holds one element. A pointer is a uint64 and a tfloat32 a float32.

    Few versions of `ml_dtypes` have float8_e5m3fnu, so it is an opaque byte, which only `cast` can read.
    """
    if dtype is float8_e5m3fnu:
        return np.dtype("V1")
    if dtype.is_pointer:
        return np.dtype(np.uint64)
    if dtype is tfloat32:
        return np.dtype(np.float32)
    return np.dtype(getattr(np, dtype.name, None) or getattr(_ml_dtypes(), dtype.name))


def _ml_dtypes() -> Any:
    """Imported on use, as that is slow and NumPy's own types do not need it."""
    import ml_dtypes

    return ml_dtypes


def bits_of(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(f"u{array.itemsize}")


@dataclass(frozen=True)
class Format:
    """The numbers that a floating-point type has."""

    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float
    saturates: bool  # whether overflow, and infinity too, gives `largest`
    signed: bool


@functools.cache
def format_of(dtype: DType) -> Format:
    if dtype is tfloat32:
        return Format(10, -126, (2 - 2.0**-10) * 2.0**127, saturates=False, signed=True)
    if dtype is float8_e5m3fnu:
        return Format(3, -14, float(_E5M3[0xFE]), saturates=True, signed=False)
    info = (np if hasattr(np, dtype.name) else _ml_dtypes()).finfo(host_dtype(dtype))
    return Format(info.nmant, info.minexp, float(info.max), dtype.bitwidth < 16, float(info.min) < 0)


def widened(array: Array, dtype: DType) -> Array:
    """A narrow float as float32, which is exact."""
    return np.asarray(_E5M3[bits_of(array)]) if dtype is float8_e5m3fnu else array.astype(np.float32)


def to_integral(values: Array, mode: RoundingMode) -> Array:
    """Floats rounded to whole numbers."""
    match mode:
        case RoundingMode.RZ | RoundingMode.RZI:
            return np.trunc(values)
        case RoundingMode.RM:
            return np.floor(values)
        case RoundingMode.RP:
            return np.ceil(values)
        case RoundingMode.RA:
            whole = np.trunc(values)
            return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)
    return np.rint(values)


def round_to(values: Array, dtype: DType, mode: RoundingMode) -> Array:
    """float64 values, rounded once to a narrower floating-point type.

    A type without a sign takes the magnitude, one without zero its least number, and one without
    NaN its largest.
    """
    form = format_of(dtype)
    if not form.signed:
        values = np.abs(values)
    spacing = np.maximum(np.frexp(values)[1] - 1, form.least_exponent) - form.fraction_bits
    rounded = np.ldexp(to_integral(np.ldexp(values, -spacing), mode), spacing)

    if form.saturates:
        rounded = np.clip(rounded, -form.largest, form.largest)
    else:
        high = form.largest if mode in (RoundingMode.RZ, RoundingMode.RM) else np.inf
        low = -form.largest if mode in (RoundingMode.RZ, RoundingMode.RP) else -np.inf
        rounded = np.where(rounded > form.largest, high, np.where(rounded < -form.largest, low, rounded))
        rounded = np.where(np.isinf(values), values, rounded)
    if form.fraction_bits == 0:
        exponents = np.frexp(np.maximum(rounded, 2.0**form.least_exponent))[1] - 1 - form.least_exponent
        return np.where(np.isnan(values), 0xFF, exponents).astype(np.uint8).view(host_dtype(dtype))
    if dtype is float8_e5m3fnu:
        return np.asarray(np.searchsorted(_E5M3, rounded), np.uint8).view(host_dtype(dtype))
    if dtype.bitwidth == 4:
        rounded = np.where(np.isnan(values), form.largest, rounded)
    return rounded.astype(host_dtype(dtype))
