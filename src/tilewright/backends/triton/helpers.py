"""What Triton lacks, or defines otherwise than the tile IR does.

This module is read, not imported: a kernel's source gets a copy of the functions that it calls.
"""
# mypy: ignore-errors

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def distinct(x):
    """Triton takes a loop's variable for constant if its first trip assigns the very value that it began with."""
    return x


@triton.jit
def later(a, b):
    return b


@triton.jit
def tidy(x, axis: tl.constexpr):
    """`x` in a plain layout, which a scan insists on. Triton 3.6 reduces wrongly if threads hold an axis in pieces."""
    return tl.associative_scan(x, axis, later)


# ---- Integers


@triton.jit
def divide(a, b):
    """Truncates. It divides magnitudes, since Triton optimises `//` and `%` as if nothing were negative."""
    word: tl.constexpr = tl.core.get_int_dtype(a.dtype.primitive_bitwidth, False)
    quotient = (tl.abs(a).to(word) // tl.maximum(tl.abs(b).to(word), 1).to(word)).to(a.dtype)
    return tl.where((a < 0) != (b < 0), -quotient, quotient)


@triton.jit
def remainder(a, b):
    return a - divide(a, b) * b


@triton.jit
def floor_divide(a, b):
    quotient = divide(a, b)
    return quotient - ((quotient * b != a) & ((a < 0) != (b < 0))).to(a.dtype)


@triton.jit
def ceil_divide(a, b):
    quotient = divide(a, b)
    return quotient + ((quotient * b != a) & ((a < 0) == (b < 0))).to(a.dtype)


@triton.jit
def modulo(a, b):
    return a - floor_divide(a, b) * b


@triton.jit
def shift_left(a, amount):
    return tl.where(amount.to(tl.uint64) < a.dtype.primitive_bitwidth, a << amount, 0)


@triton.jit
def shift_right(a, amount):
    width: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where(amount.to(tl.uint64) < width, a >> amount, a >> (width - 1) >> 1)


@triton.jit
def high_product(a, b):
    if a.dtype.primitive_bitwidth < 32:
        return ((a.to(tl.uint32) * b.to(tl.uint32)) >> a.dtype.primitive_bitwidth).to(a.dtype)
    else:
        return tl.umulhi(a, b)


@triton.jit
def trips(start, stop, step):
    count = (stop.to(tl.uint64) - start.to(tl.uint64) - 1) // step.to(tl.uint64) + 1
    return tl.where((start < stop) & (step > 0), count, 0).to(tl.int64)


@triton.jit
def inside(at, size):
    return (at >= 0) & (at < size)


# ---- Floats


@triton.jit
def float_modulo(a, b):
    rest = libdevice.fmod(a, b)
    return tl.where(rest == 0, libdevice.copysign(rest, b), tl.where((rest < 0) != (b < 0), rest + b, rest))


@triton.jit
def flush(x):
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where((bits & 0x7F800000) == 0, bits >> 31 << 31, bits).to(tl.float32, bitcast=True)


# ---- Conversions


@triton.jit
def to_integer(x, dtype: tl.constexpr, low: tl.constexpr, high: tl.constexpr):
    """Truncates and clamps. NaN gives 0."""
    too_large = x >= high + 1.0
    inside = tl.where(too_large | (x != x), 0, tl.maximum(x, low * 1.0)).to(dtype)
    return tl.where(too_large, high, inside)


@triton.jit
def to_odd(x):
    """A 64-bit integer as a float64 that rounds to any narrower type as the integer does."""
    sticky = (x >> 11 << 11) | (((x & 0x7FF) != 0).to(x.dtype) << 11)
    return tl.where(tl.abs(x.to(tl.float64)) < 2.0**53, x, sticky).to(tl.float64)


@triton.jit
def round_to_tfloat32(x):
    bits = x.to(tl.uint32, bitcast=True)
    bits = tl.where(x != x, 0x7FC00000, bits + 0xFFF + ((bits >> 13) & 1))
    return (bits >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def decode(code, fraction: tl.constexpr, least: tl.constexpr, largest: tl.constexpr, sign: tl.constexpr):
    """A float of up to 8 bits as a float32. See `encode`."""
    bits = code.to(tl.int32)
    magnitude = bits & ((1 << sign) - 1)
    if fraction == 0:
        wide = tl.maximum(magnitude << 23, 1 << 22)
    else:
        subnormal = (magnitude.to(tl.float32) * 2.0 ** (least - fraction)).to(tl.int32, bitcast=True)
        normal = (magnitude << (23 - fraction)) + ((least + 126) << 23)
        wide = tl.where(magnitude < (1 << fraction), subnormal, normal)
    wide = tl.where(magnitude > largest, 0x7FC00000, wide)
    if largest + 2 < (1 << sign):
        wide = tl.where(magnitude == largest + 1, 0x7F800000, wide)
    return (wide | (bits >> sign << 31)).to(tl.float32, bitcast=True)


@triton.jit
def encode(
    x,
    fraction: tl.constexpr,
    least: tl.constexpr,
    largest: tl.constexpr,
    sign: tl.constexpr,
    nan: tl.constexpr,
    saturates: tl.constexpr,
    mode: tl.constexpr,
):
    """A float64 rounded to a narrower format, as that format's bits.

    The format has `fraction` bits after the point, and its least normal number is 2 ** least.
    `largest` and `nan` are codes, and `sign` is the place of the sign bit, or the width without one.
    """
    bits = x.to(tl.int64, bitcast=True)
    negative = (bits < 0) & (sign != 8)
    magnitude = bits & 0x7FFFFFFFFFFFFFFF
    exponent = tl.maximum(magnitude >> 52, 1) - 1
    significand = magnitude - (exponent << 52)
    exponent -= least + 1022
    drop = tl.minimum(52 - fraction - tl.minimum(exponent, 0), 54)
    half = tl.full((), 1, tl.int64) << (drop - 1)
    away = (negative & (mode == "RM")) | (~negative & (mode == "RP"))
    if mode == "RN":
        significand += half - 1 + ((significand >> drop) & 1)
    elif mode == "RA":
        significand += half
    else:
        significand += tl.where(away, 2 * half - 1, 0)
    code = (tl.maximum(exponent, 0) << fraction) + (significand >> drop)
    if fraction == 0:
        code = tl.maximum(code, 1) - 1
    overflows = away | (magnitude == 0x7FF0000000000000) | (mode == "RN" or mode == "RA")
    code = tl.minimum(code, largest + (overflows & (not saturates)).to(tl.int64))
    return tl.where(x != x, nan, code | (negative.to(tl.int64) << sign))
