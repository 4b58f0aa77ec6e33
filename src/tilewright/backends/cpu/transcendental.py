"""Transcendental functions on vectors of float32 or float64, to within a few ulps.

Each reduces its argument to a short interval and sums a truncated series there.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.backends.cpu.vectors import Vec, concatenate, type_name
from tilewright.core.dtypes import float32, float64, int16, int32, signed
from tilewright.ir.numerics.formats import format_of

_LN2 = math.log(2)
# Constants in two parts. The first has so few bits that its product with a whole number is exact.
_LN2_PARTS = {
    float32: (0.693359375, -2.1219444005469057e-4),
    float64: (0.6931471803691238, 1.9082149292705877e-10),
}
_HALF_PI_PARTS = 1.5707963267341256, 6.077100506506192e-11


def by_libm(name: str, *args: Vec) -> Vec:
    """Calls the C library for one lane after another."""
    first, *_ = args = tuple(args[0].beside(*args[1:]))
    code, dtype = first.code, first.dtype
    symbol = name + ("f" if dtype is float32 else "")

    def one(lane: Vec, results: Vec) -> list[Vec]:
        call = code.call_text(type_name(dtype), symbol, *[arg.lane(lane) for arg in args])
        return [results.with_lane(lane, code.emit(dtype, 1, call))]

    return code.repeat(first.lanes, one, [first])[0]


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _terms(x: Vec, single: int, double: int) -> range:
    return range(single if x.dtype is float32 else double)


def _nearest(x: Vec) -> tuple[Vec, Vec]:
    """The nearest whole number to a small `x`, as a float and as an integer."""
    magic, integer = x.like(1.5 * 2.0 ** format_of(x.dtype).fraction_bits), signed(x.dtype.bitwidth)
    shifted = x + magic
    return shifted - magic, shifted.view(integer) - magic.view(integer)


def _power_of_two(exponent: Vec) -> Vec:
    dtype = float32 if exponent.dtype is int32 else float64
    form = format_of(dtype)
    return (exponent + (1 - form.least_exponent) << form.fraction_bits).view(dtype)


def _split_exponent(x: Vec) -> tuple[Vec, Vec]:
    """`r` and the integer `n` in `x = r + n ln 2`."""
    whole, n = _nearest(x * (1 / _LN2))
    high, low = _LN2_PARTS[x.dtype]
    return x - whole * high - whole * low, n


def _exponential(x: Vec, natural: bool, halved: bool = False) -> Vec:
    form, unit = format_of(x.dtype), _LN2 if natural else 1.0
    # Computing with subnormals is slow, so a result that is sure to be zero is not computed at all.
    vanishes = x < (form.least_exponent - form.fraction_bits - 2) * unit
    x = vanishes.where(0, x.at_most((4 - form.least_exponent) * unit))
    whole, n = _nearest(x * (1 / _LN2) if natural else x)
    r = _split_exponent(x)[0] if natural else x - whole
    series = _polynomial(r, [(_LN2 / unit) ** k / math.factorial(k) for k in _terms(x, 8, 14)])
    return vanishes.where(0, _scaled(series, whole - 1, n - 1) if halved else _scaled(series, whole, n))


def _scaled(x: Vec, whole: Vec, n: Vec) -> Vec:
    """`x 2^n`, where `whole` is `n` as a float."""
    code = x.code
    if x.dtype is float32 and x.lanes > 16 and code.machine.has("avx512f"):
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        return concatenate([_scaled(*[value.shuffle(half) for value in (x, whole, n)]) for half in halves])
    if x.dtype is float32 and x.lanes == 16 and code.machine.has("avx512f"):
        every_lane, as_usual = code.constant(-1, int16), code.constant(4, int32)
        call = code.call_text(x.type, "llvm.x86.avx512.mask.scalef.ps.512", x, whole, x, every_lane, as_usual)
        return code.pure(float32, 16, call, x, whole)
    return x * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def _expm1_series(r: Vec) -> Vec:
    return r + r * r * _polynomial(r, [1 / math.factorial(k + 2) for k in _terms(r, 6, 12)])


def expm1(x: Vec) -> Vec:
    r, n = _split_exponent(x.at_least(-40).at_most((2.4 - format_of(x.dtype).least_exponent) * _LN2))
    half = _power_of_two(n - 1)
    return (abs(x) < 2.0**-60).where(x, (half * _expm1_series(r) + (half - 0.5)) * 2)


def tanh(x: Vec) -> Vec:
    r, n = _split_exponent(abs(x).at_most(20) * 2)
    scale = _power_of_two(n)
    grown = scale * _expm1_series(r) + (scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def cosh(x: Vec) -> Vec:
    half = _exponential(abs(x), natural=True, halved=True)
    return half + 0.25 / half


def sinh(x: Vec) -> Vec:
    half = _exponential(abs(x), natural=True, halved=True)
    near_zero = x * _polynomial(x * x, [1 / math.factorial(2 * k + 1) for k in _terms(x, 6, 10)])
    return (abs(x) < 1).where(near_zero, (half - 0.25 / half).intrinsic("copysign", x))


def _logarithm(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """`combine(n, ln m)`, where `x = m 2^n` and `m` is near 1."""
    form, integer = format_of(x.dtype), signed(x.dtype.bitwidth)
    subnormal = x < 2.0**form.least_exponent
    bits = subnormal.where(x * 2.0**64, x).view(integer)
    n = bits - x.like(math.sqrt(0.5)).view(integer) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).view(x.dtype) - 1
    s = f / (f + 2)  # ln(1 + f) = 2 atanh(s), and 2 s = f - s f
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in _terms(x, 4, 10)])
    result = combine(subnormal.where(n - 64, n).to(int32).to(x.dtype), f - s * (f - tail))
    return (x > 0).where(x.eq(math.inf).where(x, result), x.eq(0).where(-math.inf, x.like(math.nan)))


def log(x: Vec) -> Vec:
    high, low = _LN2_PARTS[x.dtype]
    return _logarithm(x, lambda n, rest: n * high + (n * low + rest))


def log2(x: Vec) -> Vec:
    return _logarithm(x, lambda n, rest: n + rest * (1 / _LN2))


def log1p(x: Vec) -> Vec:
    u = x + 1
    correction = ((u > 0) & (u < math.inf)).where((x - (u - 1)) / u, 0)
    return x.eq(0).where(x, log(u) + correction)


# ---- For float32 only


def erf(x: Vec) -> Vec:
    scale = 2 / math.sqrt(math.pi)
    near_zero = x * _polynomial(x * x, [scale * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(11)])
    a = abs(x).at_most(4)  # From 1 on: Abramowitz and Stegun, 7.1.26.
    t = 1 / (a * 0.3275911 + 1)
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (a < 1).where(near_zero, (1 - tail * _exponential(-a * a, natural=True)).intrinsic("copysign", x))


def _circular(name: str, combine: Callable[[Vec, Vec, Vec], Vec]) -> Callable[[Vec], Vec]:
    """`combine(sin r, cos r, n)`, where `x = r + n pi/2`."""

    def moderate(x: Vec) -> Vec:
        wide = x.to(float64)
        whole, n = _nearest(wide * (2 / math.pi))
        r = (wide - whole * _HALF_PI_PARTS[0] - whole * _HALF_PI_PARTS[1]).to(float32)
        sine = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
        cosine = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
        return combine(sine, cosine, n.to(int32))

    return lambda x: x.code.if_((abs(x) > 2.0**20).any(), lambda: [by_libm(name, x)], lambda: [moderate(x)])[0]


def _sine(sine: Vec, cosine: Vec, quadrant: Vec) -> Vec:
    value = (quadrant & 1).eq(0).where(sine, cosine)
    return (quadrant & 2).eq(0).where(value, -value)


def power(x: Vec, y: Vec) -> Vec:
    magnitude = _exponential(y.to(float64) * log2(abs(x).to(float64)), natural=False).to(float32)
    magnitude = (y.eq(0) | abs(x).eq(1)).where(1, magnitude)
    whole = y.intrinsic("floor").eq(y)
    odd = whole & ((y * 0.5).intrinsic("floor") * 2).ne(y)
    return ((x < 0) & (x > -math.inf) & ~whole).where(math.nan, (odd & x.sign_bit()).where(-magnitude, magnitude))


def atan2(y: Vec, x: Vec) -> Vec:
    a, b = abs(y), abs(x)
    steep = a > b
    t = a.eq(b).where(a.ne(0).to(float32), steep.where(b, a) / steep.where(a, b))
    far = t > math.tan(math.pi / 8)
    t = far.where((t - 1) / (t + 1), t)
    angle = t * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    angle = far.where(angle + math.pi / 4, angle)
    angle = steep.where(math.pi / 2 - angle, angle)
    return x.sign_bit().where(math.pi - angle, angle).intrinsic("copysign", y)


def _single(name: str, vectorised: Callable[..., Vec]) -> Callable[..., Vec]:
    return lambda *args: vectorised(*args) if args[0].dtype is float32 else by_libm(name, *args)


FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "exp": lambda x: _exponential(x, natural=True),
    "exp2": lambda x: _exponential(x, natural=False),
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log1p": log1p,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "erf": _single("erf", erf),
    "sin": _single("sin", _circular("sin", _sine)),
    "cos": _single("cos", _circular("cos", lambda s, c, n: _sine(s, c, n + 1))),
    "tan": _single("tan", _circular("tan", lambda s, c, n: _sine(s, c, n) / _sine(s, c, n + 1))),
    "pow": _single("pow", power),
    "atan2": _single("atan2", atan2),
}
