"""The NumPy meaning of arithmetic, against exact arithmetic on Python's integers and fractions."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tilewright.core import dtypes as dt
from tilewright.core.modes import RoundingMode as R
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.numerics import bitcast, bits_of, cast, constant, elementwise, host_dtype, number_of

INTEGERS = [dtype for dtype in dt.ALL if dtype.is_integer]
NARROW = [dtype for dtype in dt.ALL if dtype.is_float and dtype.bitwidth <= 16]
IEEE_MODES = [R.RN, R.RZ, R.RM, R.RP]


def array(values, dtype):
    return np.array(values, host_dtype(dtype))


def assert_same(got, expected):
    assert [repr(float(x)) for x in np.ravel(got)] == [repr(float(x)) for x in expected]


def assert_rounds(got, exact, mode):
    """`got` is the right one of the two numbers around `exact`."""
    below, above = (Fraction(float(np.nextafter(got, got.dtype.type(end)))) for end in (-np.inf, np.inf))
    value = Fraction(float(got))
    if mode is R.RN:
        assert abs(value - exact) <= min(abs(below - exact), abs(above - exact))
    elif mode is R.RM or (mode is R.RZ and exact > 0):
        assert value <= exact < above
    else:
        assert below < exact <= value


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_keeps_its_type_and_shape(function):
    row = FUNCTIONS[function]
    for dtype in dt.ALL:
        if dtype.kind.value in row.kinds and not dtype.is_storage_only:
            for shape in [(), (2, 4)]:
                args = [np.broadcast_to(constant(n, dtype), shape) for n in range(row.arity)]
                for mode, flush in [(None, False), (R.RM, True)]:
                    result = elementwise(function, args, dtype, mode, flush)
                    assert (result.shape, result.dtype) == (shape, bool if row.predicate else args[0].dtype)


def test_every_cast_keeps_a_one():
    for source in dt.ALL:
        for target in dt.ALL:
            for mode in (None, R.RZ, R.RP):
                result = cast(constant(1, source), source, target, mode)
                assert (result.shape, result.dtype, number_of(result, target)) == ((), host_dtype(target), 1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_functions_wrap(dtype):
    low, high = dtype.limits
    width = dtype.bitwidth
    edges = [dtype.wrap(n) for n in (low, low + 1, -7, -1, 0, 1, 2, 7, width - 1, width, high - 1, high)]
    a, b = zip(*[(a, b) for a in edges for b in edges if b])
    formulas = {
        "mul": operator.mul,
        "div": lambda a, b: math.trunc(Fraction(a, b)),
        "rem": lambda a, b: a - b * math.trunc(Fraction(a, b)),
        "floordiv": operator.floordiv,
        "mod": operator.mod,
        "cdiv": lambda a, b: -(-a // b),
        "shl": lambda a, b: a << min(b % 2**width, width),
        "shr": lambda a, b: a >> min(b % 2**width, width),
        "mulhi": lambda a, b: a * b >> width,
    }
    for function, formula in formulas.items():
        if dtype.kind.value in FUNCTIONS[function].kinds:
            got = elementwise(function, [array(a, dtype), array(b, dtype)], dtype)
            assert got.tolist() == [dtype.wrap(formula(*pair)) for pair in zip(a, b)], function


@pytest.mark.parametrize("mode", IEEE_MODES)
@pytest.mark.parametrize("dtype", [dt.float32, dt.float64], ids=str)
def test_arithmetic_is_rounded_once(dtype, mode):
    random = np.random.default_rng(0)
    a, b, c = array(random.normal(size=(3, 60)) * 2.0 ** random.integers(-40, 40, (3, 60)), dtype)
    c[:20] = -a[:20] * b[:20]
    formulas = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
    for function, formula in {**formulas, "fma": lambda a, b, c: a * b + c}.items():
        args = [a, b, c][: FUNCTIONS[function].arity]
        for got, *operands in zip(elementwise(function, args, dtype, mode), *args):
            assert_rounds(got, formula(*(Fraction(float(x)) for x in operands)), mode)


@pytest.mark.parametrize("dtype", [dt.float16, dt.float32, dt.float64], ids=str)
def test_directed_rounding_at_the_edges(dtype):
    top = np.finfo(host_dtype(dtype)).max
    a, b = array([top, -top, 1, np.inf], dtype), array([top, -top, -1, 1], dtype)
    assert_same(elementwise("add", [a, b], dtype, R.RZ), [top, -top, 0.0, np.inf])
    assert_same(elementwise("add", [a, b], dtype, R.RM), [top, -np.inf, -0.0, np.inf])
    down, up = (elementwise("sqrt", [constant(2, dtype)], dtype, mode) for mode in (R.RM, R.RP))
    assert Fraction(float(down)) ** 2 < 2 < Fraction(float(up)) ** 2 and np.nextafter(down, up) == up


def test_extrema_order_zeros_and_choose_what_to_do_with_nan():
    args = array([[0.0, -0.0, np.nan, 1], [-0.0, 0.0, 2, np.nan]], dt.float32)
    assert_same(elementwise("max", args, dt.float32), [0.0, 0.0, 2, 1])
    assert_same(elementwise("nan_min", args, dt.float32), [-0.0, -0.0, np.nan, np.nan])


def test_flushing_applies_to_operands_and_results():
    args = array([[1e-40, 1e-30, -1e-40], [1e30, 1e-10, 1]], dt.float32)
    assert_same(elementwise("mul", args, dt.float32, flush=True), [0.0, 0.0, -0.0])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_casts_choose_the_right_neighbour(dtype):
    every = np.arange(2**dtype.bitwidth).astype(f"u{dtype.bytes}").view(host_dtype(dtype))
    numbers = cast(every, dtype, dt.float64)
    numbers = np.unique(numbers[np.isfinite(numbers)])
    low, high = numbers[:-1], numbers[1:]
    middle = (low + high) / 2

    def rounded(values, mode):
        return cast(cast(values, dt.float64, dtype, mode), dtype, dt.float64)

    assert (rounded(numbers, None) == numbers).all()
    assert (rounded(np.nextafter(middle, np.inf), None) == high).all()
    assert (rounded(np.nextafter(middle, -np.inf), None) == low).all()
    assert (rounded(middle, R.RM) == low).all() and (rounded(middle, R.RP) == high).all()
    assert (rounded(middle, R.RZ) == np.where(middle > 0, low, high)).all()
    assert (rounded(middle, R.RA) == np.where(middle > 0, high, low)).all()
    assert rounded(np.array(1e300), None) == (np.inf if dtype.bitwidth == 16 else high[-1])


def test_tfloat32_rounds_ties_to_even():
    values = array([1 + 2**-11, 1 + 3 * 2**-11, np.nan, 3.4028e38], dt.float32)
    assert_same(cast(values, dt.float32, dt.tfloat32), [1, 1 + 2**-9, np.nan, np.inf])
    assert_same(cast(values.astype(float), dt.float64, dt.tfloat32), [1, 1 + 2**-9, np.nan, np.inf])


@pytest.mark.parametrize("mode", IEEE_MODES)
def test_wide_integers_are_rounded_once(mode):
    values = [2**60 + 2**36 + 1, -(2**60) - 2**52 - 1, 2**63 - 1, 2**53 + 1]
    for target in (dt.bfloat16, dt.float32, dt.float64):
        for got, exact in zip(cast(array(values, dt.int64), dt.int64, target, mode), values):
            assert_rounds(got, exact, mode)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_floats_truncate_and_clamp_to_integers(dtype):
    got = cast(array([2.9, -0.9, -1e30, np.inf, np.nan], dt.float32), dt.float32, dtype)
    assert got.tolist() == [2, 0, *dtype.limits, 0]


def test_bitcast_changes_the_last_axis():
    words = array([[0x04030201], [0x000000F7]], dt.uint32)
    assert bitcast(words, dt.uint32, dt.uint8).tolist() == [[1, 2, 3, 4], [0xF7, 0, 0, 0]]
    nibbles = bitcast(words, dt.uint32, dt.float4_e2m1fn)
    assert bits_of(nibbles)[1, :3].tolist() == [7, 15, 0]
    assert (bitcast(nibbles, dt.float4_e2m1fn, dt.uint32) == words).all()


def test_the_numbers_of_e5m3():
    codes = np.uint8([0, 1, 7, 8, 15 << 3, 0xFE, 0xFF]).view(host_dtype(dt.float8_e5m3fnu))
    assert_same(cast(codes, dt.float8_e5m3fnu, dt.float32), [0, 2**-17, 7 * 2**-17, 2**-14, 1, 114688, np.nan])
