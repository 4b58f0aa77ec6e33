"""Rounding, clamping, masked and floating-point atomics and their kin, against NumPy on every back end."""

import io

import ml_dtypes
import numpy as np
import pytest
from frontend.snippets import kernel_of

import tilewright as ct
from tilewright import compilation

HALVES = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.49999997, -0.2, 0.0, -0.0, 7.5, 8388607.5, 8388609, -3e9, np.inf, np.nan]


def through_tile_ir(kernel, args):
    """The kernel as written to NVIDIA's bytecode, and read back."""
    signature = compilation.KernelSignature.from_kernel_args(
        kernel, args, compilation.CallingConvention.cutile_python_v3(), symbol="kernel"
    )
    compilation.export_kernel(kernel, [signature], file := io.BytesIO(), output_format="tileir_bytecode")
    slots = [slot for array in args for slot in (array, *array.shape, *(n // array.itemsize for n in array.strides))]
    return compilation.load_kernels(file.getvalue())["kernel"], slots


@pytest.fixture(params=["interp", "cpu", "sim", "triton", "tileir", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    def launch(body, *args, blocks=1):
        kernel, backend = kernel_of(body, ", ".join("xyz"[: len(args)])), request.param
        if backend == "cuda":
            torch = pytest.importorskip("torch")
            bits = [torch.from_numpy(array.view(f"i{array.itemsize}")) for array in args]
            copies = [each.cuda().view(getattr(torch, array.dtype.name)) for each, array in zip(bits, args)]
            ct.launch(None, (blocks,), kernel, copies)
            for each, copy in zip(bits, copies):
                each.copy_(copy.view(each.dtype))
            return
        if backend == "triton":
            pytest.importorskip("triton")
        if backend == "tileir":
            (kernel, args), backend = through_tile_ir(kernel, args), "interp"
        with ct.backend(backend):
            ct.launch(None, (blocks,), kernel, args)

    return launch


def assert_same_bits(got, expected):
    got, expected = got.astype(np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_round_breaks_ties_to_even(run, dtype):
    x = np.array(HALVES, dtype)
    run("ct.store(y, 0, round(ct.load(x, 0, 16)))", x, y := np.zeros_like(x))
    assert_same_bits(y, np.rint(x.astype(np.float64)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("round(ct.load(x, 0, 4), 1)", "For a tile, `ndigits` must be None, not 1"),
        ("ct.round(x)", "must be a tile or a number, not <array"),
    ],
)
def test_round_says_what_it_takes(call, message):
    with pytest.raises(ct.TileTypeError, match=message):
        ct.launch(None, (1,), kernel_of(call, "x"), (np.zeros(4),))


def test_a_conversion_to_integers_takes_a_rounding_mode(run):
    x = np.array([*HALVES[:13], 100.7, -100.7, 1e9], np.float32)
    body = """
        for row, mode in enumerate(("RN", "RA", "RZ", "RM", "RP")):
            whole = ct.load(x, 0, 16).astype(ct.int32, rounding_mode=getattr(ct.RoundingMode, mode))
            ct.store(y, (row, 0), whole[None, :])"""
    run(body, x, y := np.zeros((5, 16), np.int32))
    x = x.astype(np.float64)
    away = np.trunc(x + np.copysign(0.5, x))
    np.testing.assert_array_equal(y, [np.rint(x), away, np.trunc(x), np.floor(x), np.ceil(x)])


def test_clamp_keeps_a_nan(run):
    body = """
        t = ct.load(x, 0, 16)
        for row, clamped in enumerate((ct.clamp(t, -1, 2), ct.clamp(t, min=1), ct.clamp(t, max=t * 2))):
            ct.store(y, (row, 0), clamped[None, :])"""
    run(body, x := np.array(HALVES, np.float32), y := np.zeros((3, 16), np.float32))
    np.testing.assert_array_equal(y, [x.clip(-1, 2), x.clip(1, None), x.clip(None, x * 2)])


def test_fma_rounds_once(run):
    x = np.full(4, 1 + 2.0**-13, np.float32)
    run("t = ct.load(x, 0, 4)\nct.store(x, 0, ct.fma(t, t, -(1 + 2.0**-12)))", x)
    assert (x == 2.0**-26).all()


def test_eye_transposes_and_likes(run):
    body = """
        t = ct.load(x, (0, 0), (4, 8))
        t += ct.eye((4, 8), t.dtype, k=ct.bid(0) - 1)
        ct.store(y, (0, 0), t.T + ct.zeros_like(t.T) + ct.eye(1, ct.int8))"""
    run(body, x := np.arange(32, dtype=np.int32).reshape(4, 8), y := np.zeros((8, 4), np.int32))
    np.testing.assert_array_equal(y, (x + np.eye(4, 8, -1)).T + 1)


def test_next_power_of_2_agrees_with_the_host(run):
    numbers = [-5, 0, 1, 2, 3, 80, 2**20 + 1, 2**30]
    run("ct.store(x, 0, ct.next_power_of_2(ct.load(x, 0, 8)))", x := np.array(numbers, np.int32))
    assert x.tolist() == [1, 1, 1, 2, 4, 128, 2**21, 2**30] == list(map(ct.next_power_of_2, numbers))


def test_masked_atomics_touch_nothing_else(run):
    body = """
        i = ct.arange(4, dtype=ct.int32)
        ct.store(y, 0, ct.atomic_add(x, i, 10, mask=i % 2 == 1))
        ct.store(y, 1, ct.atomic_cas(x, i + 4, 5, -1, mask=i < 2))"""
    run(body, x := np.full(8, 5, np.int32), y := np.zeros(8, np.int32))
    assert (x.tolist(), y.tolist()) == ([5, 15, 5, 15, -1, -1, 5, 5], [0, 5, 0, 5, 5, 5, 5, 5])


@pytest.mark.parametrize(("name", "dtype"), [("max", np.float32), ("min", np.float64)])
def test_atomic_extrema_of_floats(run, name, dtype):
    updates = np.random.default_rng(0).standard_normal(64).astype(dtype)
    updates[[0, 9]] = np.nan
    start = np.array([-np.inf, np.nan, 0.3, np.inf, -1, 0, 9], dtype)
    body = f"""
        i = ct.arange(32, dtype=ct.int32)
        ct.store(z, ct.bid(0), ct.atomic_{name}(y, i % 8, ct.load(x, ct.bid(0), 32), mask=i % 8 != 5))"""
    run(body, updates, result := start.copy(), olds := np.ones(64, dtype), blocks=2)
    expected = getattr(np, f"f{name}").reduce([start, *updates.reshape(8, 8)[:, :7]])
    expected[5] = start[5]
    np.testing.assert_array_equal(result, expected)
    olds = olds.reshape(8, 8)
    assert (olds[:, [5, 7]] == 0).all() and all(start[at] in olds[:, at] for at in (0, 2, 3, 4, 6))


def test_a_histogram_sums_weights(run):
    x, weights = np.array([3, 0, 3, 7, -1, 1, 1, 2], np.int32), np.array([1, 2, 4, np.nan, 8, 0.5, 0.25, 9], np.float32)
    body = "t = ct.load(x, 0, 8)\nct.store(z, 0, ct.histogram(t, 4, mask=t != 2, weights=ct.load(y, 0, 8)))"
    run(body, x, weights, sums := np.ones(4, np.float32))
    assert sums.tolist() == [2, 0.75, 0, 5]
