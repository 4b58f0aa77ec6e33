"""What Tilewright adds to cuTile, against NumPy, on each back end."""

import math

import ml_dtypes
import numpy as np
import pytest
from frontend.snippets import kernel_of

import tilewright as ct


@pytest.fixture(params=["interp", "cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def launch(request):
    def run(kernel, *arrays, blocks=1):
        """Returns the arrays as the kernel leaves them."""
        if request.param != "cuda":
            with ct.backend(request.param):
                ct.launch(None, (blocks,), kernel, arrays)
            return arrays
        torch = pytest.importorskip("torch")
        copies = [torch.from_numpy(a.view(np.uint8)).cuda().view(getattr(torch, a.dtype.name)) for a in arrays]
        ct.launch(torch.cuda.current_stream(), (blocks,), kernel, tuple(copies))
        return [copy.view(torch.uint8).cpu().numpy().view(a.dtype) for copy, a in zip(copies, arrays)]

    return run


@pytest.fixture
def check(launch):
    def compare(expression, x, *expected, **tolerances):
        """`expression` sees the whole of `x` as the tile `t`, and a run-time zero as `z`."""
        names = [f"out{n}" for n in range(len(expected))]
        lines = [f"t, z = ct.load(x, (0,) * x.ndim, {x.shape}), ct.bid(0)", f"results = {expression}"]
        lines += ["results = (results,)"] * (len(expected) == 1)
        for n, (name, want) in enumerate(zip(names, expected)):
            lines.append(f"ct.static_assert((results[{n}].shape, results[{n}].dtype) == ({want.shape}, {name}.dtype))")
            lines.append(f"ct.store({name}, (0,) * {name}.ndim, results[{n}])")
        kernel = kernel_of("\n".join(lines), ", ".join(["x", *names]))
        _, *results = launch(kernel, x, *(np.zeros(want.shape, want.dtype) for want in expected))
        for got, want in zip(results, expected):
            if want.dtype.kind in "iu":
                np.testing.assert_array_equal(got, want)
            else:
                np.testing.assert_allclose(got.astype(float), want.astype(float), **({"rtol": 0} | tolerances))

    return compare


def numbers(shape, dtype, high=20):
    """With many ties."""
    return np.random.default_rng(0).integers(0 if np.dtype(dtype).kind == "u" else -high, high, shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float16, 2e-3), (np.float32, 1e-6), (np.float64, 1e-14)])
def test_maths(check, dtype, rtol):
    x = np.array([-0.99, -0.5, -1e-4, 0, 1e-4, 0.3, 2, 9], dtype)
    wide = x.astype(np.float64)
    expected = np.vectorize(math.erf)(wide), 1 / (1 + np.exp(-wide)), np.log1p(wide), np.expm1(wide)
    expression = "ct.erf(t), ct.sigmoid(t), ct.log1p(t), ct.expm1(t)"
    check(expression, x, *(want.astype(dtype) for want in expected), rtol=rtol)


def test_sigmoid_saturates(check):
    x = np.array([-np.inf, -1000, 1000, np.inf], np.float32)
    check("ct.sigmoid(t)", x, np.array([0, 0, 1, 1], np.float32))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "descending"),
    [
        ((256,), 0, np.float32, False),
        ((4, 32), -1, ml_dtypes.bfloat16, True),
        ((16, 8), 0, np.int8, True),
        ((2, 8, 2), 1, np.uint64, False),
        ((4, 1), 1, np.float64, False),
    ],
)
def test_sort_and_argsort(check, shape, axis, dtype, descending):
    x = numbers(shape, dtype)
    order = np.argsort(x.astype(float) * (-1 if descending else 1), axis, kind="stable")
    expression = f"ct.sort(t, {axis}, descending={descending}), ct.argsort(t, {axis}, descending={descending})"
    check(expression, x, np.take_along_axis(x, order, axis), order.astype(np.int32))


def test_sort_puts_nan_last_and_negative_zero_first(check):
    x = np.array([-np.nan, 0.0, np.inf, -0.0, -np.inf, np.nan, -1, 1], np.float32)
    check("ct.sort(t), ct.argsort(t)", x, np.sort(x), np.array([4, 6, 3, 1, 7, 2, 0, 5], np.int32))


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest"),
    [((4, 128), 1, 8, True), ((64,), 0, 1, True), ((32, 2), 0, 2, False), ((16,), 0, 16, False)],
)
def test_topk(check, shape, axis, k, largest):
    x = numbers(shape, np.float32)
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
    check(f"ct.topk(t, {k}, {axis}, largest={largest})", x, np.take_along_axis(x, order, axis), order.astype(np.int32))


@pytest.mark.parametrize(("shape", "bins", "dtype"), [((64,), 8, np.int8), ((4, 128), 64, np.int64)])
def test_histogram(check, shape, bins, dtype):
    x = numbers(shape, dtype, high=bins + 4)
    counts = [np.bincount(x[(x >= 0) & (x < bins) & mask], minlength=bins).astype(np.int32) for mask in (True, x != 3)]
    check(f"ct.histogram(t, {bins}), ct.histogram(t, {bins}, mask=t != 3)", x, *counts)


MATRIX = np.arange(16 * 64, dtype=np.int32).reshape(16, 64)


def test_roll_and_flip(check):
    expression = "ct.roll(t, 5), ct.roll(t, z - 19, 0), ct.flip(t), ct.flip(t, 0)"
    check(expression, MATRIX, np.roll(MATRIX, 5, 1), np.roll(MATRIX, -19, 0), np.flip(MATRIX), np.flip(MATRIX, 0))


def test_take_along_axis(check):
    picks = np.take_along_axis(MATRIX, (MATRIX[:, :4] ** 2 - 9) % 64, 1), MATRIX[MATRIX[:, 0] // 128]
    check("ct.take_along_axis(t, t[:, :4] * t[:, :4] - 9), ct.take_along_axis(t, t[:, :1] // 128, 0)", MATRIX, *picks)


@pytest.mark.parametrize("key", ["0:8, 32:", "3:7", "..., 1::2", "::-1, 5:37:8", "-1, None, :2", "z + 5"])
def test_subscript(check, key):
    check(f"t[{key}]", MATRIX, eval(f"t[{key}]", {"t": MATRIX, "z": 0}))


@pytest.mark.parametrize("bounds", ["z + 9, -1, -1", "10, z, -3", "z, 5, -1", "7, -8, z - 5"])
def test_negative_range_step(launch, bounds):
    source = f"z = ct.bid(0)\nat = 0\nfor i in range({bounds}):\n  ct.store(out, at, i)\n  at += 1"
    (out,) = launch(kernel_of(source, "out"), np.full(12, 99, np.int32))
    assert out[out != 99].tolist() == list(eval(f"range({bounds})", {"z": 0}))


def philox(seed, counter):
    """Philox-4x32-10, on Python's integers."""
    mask = 0xFFFFFFFF
    (k0, k1), words = (seed & mask, seed >> 32 & mask), [counter & mask, counter >> 32 & mask, 0, 0]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * words[0], 1 << 32), divmod(0xCD9E8D57 * words[2], 1 << 32)
        words = [high1 ^ words[1] ^ k0, low1, high0 ^ words[3] ^ k1, low0]
        k0, k1 = (k0 + 0x9E3779B9) & mask, (k1 + 0xBB67AE85) & mask
    return words


def test_reference_philox_gives_the_published_answer_for_zeros():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_random_numbers(check):
    seed, counters = 0x123456789ABCDEF, (np.arange(128, dtype=np.int64) - 3) * 0x10000001
    words = np.array([philox(seed, int(counter)) for counter in counters], np.uint32)
    first, second = (words[:, :2].T >> 8) / 2.0**24
    check(f"ct.random_bits({seed}, t), ct.random_uniform({seed}, t)", counters, words[:, 0], first.astype(np.float32))
    normal = np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
    check(f"ct.random_normal(ct.int64(z) + {seed}, t)", counters, normal.astype(np.float32), atol=1e-5)


def test_random_normal_has_the_moments_of_a_normal_distribution():
    out = np.zeros(1 << 16, np.float32)
    with ct.backend("interp"):
        source = "ct.store(out, 0, ct.random_normal(7, ct.arange(1 << 16, dtype=ct.int32)))"
        ct.launch(None, (1,), kernel_of(source, "out"), (out,))
    np.testing.assert_allclose([np.mean(out**n) for n in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.02, rtol=0.03)


@ct.kernel
def pass_around(x):
    for _ in range(3):
        neighbour = ct.load(x, (ct.bid(0) + 1) % ct.num_blocks(0), 64)
        ct.grid_barrier()
        ct.store(x, ct.bid(0), neighbour * 2)
        ct.grid_barrier()


def test_grid_barrier(launch):
    x = np.arange(5 * 64, dtype=np.int32)
    for _ in range(2):  # a launch leaves the barrier ready for the next
        np.testing.assert_array_equal(launch(pass_around, x.copy(), blocks=5)[0], 8 * np.roll(x, -3 * 64))


def test_atomic_store_of_a_tile_far_outside_does_not_wrap_into_the_array(launch):
    source = "for at in (1 << 30, -1 << 30, 1): x.tiled_view(4).atomic_store_add(ct.bid(0) + at, 1)"
    assert launch(kernel_of(source, "x"), np.zeros(6, np.int32))[0].tolist() == [0, 0, 0, 0, 1, 1]
