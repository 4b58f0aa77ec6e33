"""Elementwise functions that Tile IR lacks, or defines less strictly, in terms of those that it has."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.core.dtypes import float32, float64, unsigned
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value

_ERF_RANGE = {float32: (4.0, 11, 9), float64: (6.0, 19, 20)}  # where erf reaches 1; terms near and far


def _like(build: Builder, number: float, model: Value) -> Value:
    return build.constant(number, model.dtype, model.shape)


def _horner(build: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = _like(build, coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = build.apply("fma", total, x, coefficient)
    return total


@functools.cache
def _erfc_fit(limit: float, degree: int) -> tuple[float, float, list[float]]:
    """x exp(x²) erfc(x) from 1 to `limit`, as a polynomial in `offset + scale / x`."""

    def scaled(inverses: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(1 / t) * math.exp(1 / t**2) / t for t in inverses])

    fit = np.polynomial.Chebyshev.interpolate(scaled, degree, (1 / limit, 1))
    return *fit.mapparms(), list(np.polynomial.chebyshev.cheb2poly(fit.coef))


def erf(build: Builder, x: Value) -> Value:
    limit, terms, degree = _ERF_RANGE[x.dtype]
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    near = build.apply("mul", x, _horner(build, build.apply("mul", x, x), series))
    size = build.apply("min", build.apply("abs", x), limit)
    offset, scale, fit = _erfc_fit(limit, degree)
    inverse = build.apply("div", 1.0, size)
    decay = build.apply("mul", inverse, build.apply("exp", build.apply("neg", build.apply("mul", size, size))))
    tail = _horner(build, build.apply("fma", inverse, scale, offset), fit)
    far = build.apply("fma", build.apply("neg", decay), tail, 1.0)
    return build.select(
        build.apply("le", 1.0, x), far, build.select(build.apply("le", x, -1.0), build.apply("neg", far), near)
    )


def expm1(build: Builder, x: Value) -> Value:
    series = [1 / math.factorial(n) for n in range(1, 16 if x.dtype is float64 else 9)]
    near = build.apply("mul", x, _horner(build, x, series))
    far = build.apply("sub", build.apply("exp", x), 1.0)
    return build.select(build.apply("lt", build.apply("abs", x), 0.5), near, far)


def log1p(build: Builder, x: Value) -> Value:
    """The logarithm of the rounded sum, scaled by how much of x the sum kept."""
    total = build.apply("add", x, 1.0)
    kept, log = build.apply("sub", total, 1.0), build.apply("log", total)
    scaled = build.select(build.apply("eq", kept, x), log, build.apply("mul", log, build.apply("div", x, kept)))
    return build.select(build.apply("eq", kept, 0.0), x, scaled)


def mod(build: Builder, a: Value, b: Value) -> Value:
    rest = build.apply("rem", a, b)
    if not (a.dtype.is_float or a.dtype.is_signed):
        return rest
    negative = build.apply("lt", b, 0)
    opposed = build.apply("xor", build.apply("lt", rest, 0), negative)
    zero = build.select(negative, _like(build, -0.0, a), _like(build, 0, a))
    return build.select(build.apply("eq", rest, 0), zero, build.select(opposed, build.apply("add", rest, b), rest))


def shift(build: Builder, function: str, value: Value, amount: Value) -> Value | None:
    """Tile IR leaves a shift by the width or more undefined. None if the amount is known to be less."""
    most = value.dtype.bitwidth - 1
    if constant_of(amount) in range(most + 1):
        return None
    count = build.cast(amount, unsigned(most + 1))
    shifted = build.apply(function, value, build.cast(build.apply("min", count, most), value.dtype))
    if function == "shr" and value.dtype.is_signed:
        return shifted
    return build.select(build.apply("le", count, most), shifted, _like(build, 0, value))


TRANSCENDENTAL: dict[str, Callable[[Builder, Value], Value]] = {"erf": erf, "expm1": expm1, "log1p": log1p}
