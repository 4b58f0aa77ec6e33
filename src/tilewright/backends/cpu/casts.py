"""Conversions between element types, bit for bit as `ir.numerics` has them."""

import math

from tilewright.backends.cpu.code import Code
from tilewright.backends.cpu.vectors import Number, Vec
from tilewright.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    signed,
    tfloat32,
    uint16,
    uint32,
    unsigned,
)
from tilewright.core.modes import RoundingMode
from tilewright.ir import numerics
from tilewright.ir.numerics.formats import Format, format_of

RN, RZ, RM, RP, RA = RoundingMode.RN, RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP, RoundingMode.RA
_TO_INTEGRAL = {RM: "floor", RP: "ceil", RA: "round", RN: "rint"}


def constant(code: Code, value: Number, dtype: DType) -> Vec:
    """A number, rounded to `dtype`."""
    if not dtype.is_float:
        return code.constant(value, dtype)
    rounded = numerics.constant(value, dtype)
    return code.constant(float(rounded) if dtype.bitwidth >= 32 else int(numerics.bits_of(rounded)), dtype)


def cast(x: Vec, target: DType, rounding: RoundingMode | None = None) -> Vec:
    if x.dtype is target:
        return x
    x = widen(x)
    if target is bool_:
        return x.ne(0)
    if not target.is_float:
        return _to_integer(x, target, rounding) if x.dtype.is_float else x.to(target)
    mode = RZ if rounding is RoundingMode.RZI else rounding if rounding in (RZ, RM, RP, RA) else RN
    if not x.dtype.is_float:
        if mode is RN and target in (float32, float64):
            return x.to(target)
        x = _from_integer(x, target, mode)
    return x.to(target) if target is float64 or x.dtype is target else _narrow(x, target, mode)


def widen(x: Vec) -> Vec:
    """A float that the processor cannot compute with, as a float32. Other values stay as they are."""
    dtype = x.dtype
    if not dtype.is_float or dtype in (float32, float64):
        return x
    if dtype is tfloat32:
        return x.view(float32)
    if dtype is float16 and x.code.machine.converts_float16:
        half = x.code.pure(dtype, x.lanes, f"bitcast {x} to {x.type.replace('i16', 'half')}", x)
        wide = x.type.replace("i16", "float")
        return x.code.pure(float32, x.lanes, f"fpext {x.type.replace('i16', 'half')} {half.text} to {wide}", half)
    bits = x.bits().to(int32)
    if dtype is bfloat16:
        return (bits << 16).view(float32)
    form = format_of(dtype)
    if form.fraction_bits == 0:
        return bits.eq(0xFF).where(math.nan, (bits << 23).at_least(1 << 22).view(float32))

    sign = dtype.bitwidth - form.signed
    magnitude = bits & (1 << sign) - 1
    normal = ((magnitude << 23 - form.fraction_bits) + (form.least_exponent + 126 << 23)).view(float32)
    subnormal = magnitude.to(float32) * 2.0 ** (form.least_exponent - form.fraction_bits)
    value = (magnitude < 1 << form.fraction_bits).where(subnormal, normal)
    largest = _largest_code(form)
    value = (magnitude > largest).where(math.nan, value)
    if largest + 2 < 1 << sign:  # There is room for an infinity below the NaNs.
        value = magnitude.eq(largest + 1).where(math.inf, value)
    return (value.view(int32) | bits >> sign << 31).view(float32)


def _largest_code(form: Format) -> int:
    exponent = math.frexp(form.largest)[1] - 1
    significand = int(math.ldexp(form.largest, form.fraction_bits - exponent))
    return (exponent - form.least_exponent << form.fraction_bits) + significand


def _to_integer(x: Vec, target: DType, rounding: RoundingMode | None) -> Vec:
    if rounding in _TO_INTEGRAL:
        x = x.intrinsic(_TO_INTEGRAL[rounding])
    low, high = target.limits
    inside = x.at_least(float(low)).to(target if target.bitwidth >= 32 else int32).to(target)
    return x.is_nan().where(0, (x >= float(high + 1)).where(high, inside))


def _from_integer(x: Vec, target: DType, mode: RoundingMode) -> Vec:
    """A float that rounds to `target` as the integer does."""
    if x.dtype.bitwidth < 64:
        return x.to(float32 if x.dtype.bitwidth <= 16 else float64)
    high, low = (x >> 32).to(float64) * 2.0**32, (x & 0xFFFFFFFF).to(float64)
    nearest = high + low
    lost = (high - nearest) + low
    inexact, bits = lost.ne(0), nearest.view(int64)
    truncated = bits - (inexact & ((lost < 0) ^ (nearest < 0))).to(int64)
    if target is not float64:
        return (truncated | inexact.to(int64)).view(float64)  # rounded to odd
    return nearest if mode is RA else (truncated + (inexact & _away(nearest, mode)).to(int64)).view(float64)


def _away(x: Vec, mode: RoundingMode) -> Vec:
    """Whether a directed rounding takes `x` away from zero."""
    return x < 0 if mode is RM else x > 0 if mode is RP else x.code.constant(False, bool_)


def _narrow(x: Vec, target: DType, mode: RoundingMode) -> Vec:
    """Rounds a float32 or a float64."""
    if mode is RN and target is float32:
        return x.to(float32)
    if mode is RN and x.dtype is float32:
        if target is float16 and x.code.machine.converts_float16:
            halves = x.type.replace("float", "half")
            half = x.code.pure(target, x.lanes, f"fptrunc {x} to {halves}", x)
            return x.code.pure(target, x.lanes, f"bitcast {halves} {half.text} to {half.type}", half)
        if target in (bfloat16, tfloat32):
            bits, drop = x.bits(), 23 - format_of(target).fraction_bits
            bits = x.is_nan().where(0x7FC00000, bits + ((1 << drop - 1) - 1) + (bits >> drop & 1))
            return ((bits >> 16).to(uint16) if target is bfloat16 else bits & -(1 << drop)).view(target)
    return _encode(x, target, mode)


def _encode(x: Vec, target: DType, mode: RoundingMode) -> Vec:
    """Any format and any mode, in integer arithmetic."""
    form = format_of(target)
    if form.fraction_bits == 0:
        x = x.to(float64)  # Its least number is subnormal in float32.
    if not form.signed:
        x = abs(x)
    source = format_of(x.dtype)
    magnitude = abs(x).view(signed(x.dtype.bitwidth))
    exponent = (magnitude >> source.fraction_bits).at_least(1) - 1
    significand = magnitude - (exponent << source.fraction_bits)
    exponent -= form.least_exponent - source.least_exponent  # now 0 for the target's least normal numbers
    drop = (source.fraction_bits - form.fraction_bits - exponent.at_most(0)).at_most(source.fraction_bits + 2)
    half = 1 << drop - 1
    if mode in (RN, RA):
        significand += half if mode is RA else half - 1 + (significand >> drop & 1)
        overflows = x.code.constant(True, bool_)
    else:
        significand += _away(x, mode).where(half + half - 1, 0)
        overflows = _away(x, mode) | abs(x).eq(math.inf)
    code = (exponent.at_least(0) << form.fraction_bits) + (significand >> drop)
    code = code.at_most(_largest_code(form) + (0 if form.saturates else overflows.to(code.dtype)))
    if form.fraction_bits == 0:
        code = code.at_least(1) - 1  # It has no zero.

    code = code.to(uint32) << (13 if target is tfloat32 else 0)
    if form.signed:
        code |= x.sign_bit().to(uint32) << target.bitwidth - 1
    return x.is_nan().where(constant(x.code, math.nan, target), code.to(unsigned(8 * target.bytes)).view(target))
