"""The machine code for each elementwise function and each cast, against `ir.numerics`."""

import ctypes
import functools

import numpy as np
import pytest

from tilewright.backends.cpu import arithmetic, casts, machine
from tilewright.backends.cpu.code import ADDRESS, Code, Module
from tilewright.backends.cpu.transcendental import FUNCTIONS as TRANSCENDENTAL
from tilewright.core import dtypes
from tilewright.core.dtypes import bfloat16, bool_, float16, float32, float64, tfloat32
from tilewright.core.modes import RoundingMode
from tilewright.ir import numerics
from tilewright.ir.arith import FUNCTIONS

COUNT = 4096
HOST = machine.host()
BASELINE = machine.Machine(HOST.triple, "generic")
DIRECTED = [RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP]
ARITHMETIC = [dtype for dtype in dtypes.ALL if not dtype.is_storage_only]


def evaluate(jobs, arrays, dtype, processor=HOST):
    """Applies each job to vectors from the arrays, in one compiled loop."""
    code, outputs = Code(Module(processor)), []

    def body(index):
        def place(array, kind):
            return code.constant(array.ctypes.data, ADDRESS).offset(index * processor.lanes, kind)

        args = [code.load(place(array, dtype), dtype, processor.lanes) for array in arrays]
        for job in jobs:
            result = job(*args).splat(processor.lanes)
            outputs.append(np.empty(COUNT, numerics.host_dtype(result.dtype)))
            code.store(place(outputs[-1], result.dtype), result)

    code.repeat(COUNT // processor.lanes, body)
    code.finish("run", linkage="")
    library = machine.link(processor.compile(str(code.module)), "run")
    ctypes.CFUNCTYPE(None)(library["run"])()
    return outputs


def samples(dtype, position=0):
    """Special values, of which two positions give every pair; then ties, ordinary numbers and random bits."""
    random = np.random.default_rng(position)
    host = numerics.host_dtype(dtype)
    if dtype is bool_:
        return random.random(COUNT) < 0.5
    bits = random.integers(0, 2**dtype.bitwidth, COUNT, f"u{dtype.bytes}")
    bits[2048:3072] &= ~bits.dtype.type(0) << random.integers(0, dtype.bitwidth, 1024, bits.dtype)
    values = (bits & 0xFFFFE000 if dtype is tfloat32 else bits).view(host)
    special = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 7, 8, 31, 32, 64, 88.5, -100, 448, 65520, 1e-40]
    special += [np.inf, -np.inf, np.nan, 1e-310, 2.0**31, -(2.0**31), 2.0**63, 3.4e38, 1.7e308, 709.5, -740]
    pairs = np.tile(special, 32) if position else np.repeat(special, 32)
    ordinary = random.normal(size=1024) * 10.0 ** random.integers(-2, 3, 1024)
    values[:2048] = numerics.cast(np.concatenate([pairs, ordinary]), float64, dtype)
    return values


def assert_same(got, expected, args, name, ulps=0):
    with np.errstate(all="ignore"):
        same = numerics.bits_of(got) == numerics.bits_of(expected)
        if got.dtype.kind not in "biu" and got.dtype != "V1":
            a, b = got.astype(np.float64), expected.astype(np.float64)
            same |= np.isnan(a) & np.isnan(b)
            if ulps:
                distance = np.abs(numerics.bits_of(got).astype(np.int64) - numerics.bits_of(expected).astype(np.int64))
                same |= (distance <= ulps) & (np.signbit(a) == np.signbit(b)) & ~np.isnan(a) & ~np.isnan(b)
    at = int(np.argmin(same))
    assert same.all(), f"{name}{[arg[at] for arg in args]} is {got[at]!r}, not {expected[at]!r}"


def check_functions(dtype, variants, processor=HOST):
    args = [samples(dtype, position) for position in range(3)]

    def job(name, rounding, flush, *vectors):
        return arithmetic.apply(name, *vectors[: FUNCTIONS[name].arity], rounding=rounding, flush=flush)

    results = evaluate([functools.partial(job, *variant) for variant in variants], args, dtype, processor)
    for (name, rounding, flush), got in zip(variants, results):
        used = args[: FUNCTIONS[name].arity]
        if name in TRANSCENDENTAL:
            exact = numerics.elementwise(name, [numerics.cast(a, dtype, float64) for a in used], float64)
            assert_same(got, numerics.cast(exact, float64, dtype), used, name, ulps=4 if dtype.bytes > 2 else 1)
        else:
            assert_same(got, numerics.elementwise(name, used, dtype, rounding, flush), used, (name, rounding))


def plain(dtype):
    return [(name, None, False) for name, row in FUNCTIONS.items() if dtype.kind.value in row.kinds]


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_functions(dtype):
    check_functions(dtype, plain(dtype))


@pytest.mark.parametrize("dtype", [float16, float32, float64], ids=str)
def test_functions_without_extensions(dtype):
    check_functions(dtype, plain(dtype), BASELINE)


@pytest.mark.parametrize("dtype", [bfloat16, float32, float64], ids=str)
def test_directed_rounding(dtype):
    names = ["add", "sub", "mul", "div", "sqrt", "fma"]
    check_functions(dtype, [(name, mode, False) for name in names for mode in DIRECTED])


def test_flush_to_zero():
    check_functions(float32, [(name, None, True) for name in ["add", "mul", "div", "sqrt", "max", "lt"]])


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_casts(source):
    modes = [None, RoundingMode.RA, *DIRECTED] if source.bitwidth >= 32 and source is not tfloat32 else [None]
    variants = [(target, mode) for target in dtypes.ALL for mode in modes]
    values = samples(source)
    jobs = [functools.partial(casts.cast, target=target, rounding=mode) for target, mode in variants]
    for (target, mode), got in zip(variants, evaluate(jobs, [values], source)):
        assert_same(got, numerics.cast(values, source, target, mode), [values], f"{target} {mode} of ")
