"""The benchmark's kernels give NumPy's results, at small and ragged sizes, on every code path."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, bf16, distance, empty, normal, run

from tilewright import cdiv
from tilewright.bench.kernels import classic as kernels

f32, f64 = np.float32, np.float64


def add():
    x, y, out = (normal(2500, dtype=f32, seed=seed) for seed in range(3))
    return kernels.add, (3,), (x, y, out, 1024), out, x + y, 0


def bias_gelu():
    x, bias, out = normal(37, 200), normal(200), empty(37, 200)
    v = x.astype(f64) + bias.astype(f64)
    expected = 0.5 * v * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3)))
    return kernels.bias_gelu, (2, 2), (x, bias, out, 32, 128), out, expected, 4e-3


def softmax(columns, tm, tn, rows=5):
    x, out = normal(rows, columns), empty(rows, columns)
    e = np.exp(x.astype(f64))
    return kernels.softmax, (cdiv(rows, tm),), (x, out, tm, tn), out, e / e.sum(1, keepdims=True), 4e-3


def rms_norm():
    x, weight, out = normal(3, 5120), normal(5120), empty(3, 5120)
    v = x.astype(f64)
    expected = v / np.sqrt((v * v).mean(1, keepdims=True) + 1e-5) * weight.astype(f64)
    return kernels.rms_norm, (3,), (x, weight, out, 1e-5, 1, 8192), out, expected, 4e-3


def transpose():
    x, out = normal(136, 72), empty(72, 136)
    return kernels.transpose, (3, 2), (x, out, 64, 64), out, x.T, 0


def row_cumsum():
    x, out = normal(3, 4000, dtype=f32), empty(3, 4000, dtype=f32)
    return kernels.row_cumsum, (2,), (x, out, 2, 4096), out, x.astype(f64).cumsum(1), 1e-5


def embedding():
    table, ids, out = normal(50, 304), np.arange(21, dtype=np.int32) * 7 % 50, empty(21, 304)
    return kernels.embedding, (2, 2), (table, ids, out, 16, 256), out, table[ids], 0


def matmul(tm, tn, dtype=bf16, k=208, resident=None, **hints):
    m, n, size = 2 * tm + 24, tn + 40, np.dtype(dtype).itemsize
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype) if size in (2, 8) else normal(n, k, dtype=dtype).T
    out = empty(m, n, dtype=bf16 if size == 1 else dtype)
    kernel = (kernels.persistent_matmul if resident else kernels.matmul).replace_hints(**hints)
    tolerance = {1: 2e-2, 2: 4e-3, 4: 2e-3, 8: 1e-12}[size]
    return kernel, (resident or 6,), (a, b, out, tm, tn, 128 // size), out, a.astype(f64) @ b.astype(f64), tolerance


def gated_matmul():
    x, gate, up, out = normal(136, 144), normal(144, 72), normal(144, 72, seed=1), empty(136, 72)
    left, right = (x.astype(f64) @ w.astype(f64) for w in (gate, up))
    return kernels.gated_matmul, (4,), (x, gate, up, out, 128, 64, 64), out, left / (1 + np.exp(-left)) * right, 4e-3


def attention(d, tm, tn, causal, length=384):
    q, k, v, out = (normal(1, 2, length, d, seed=seed) for seed in range(4))
    weights = np.exp(q.astype(f64) @ k.astype(f64).swapaxes(2, 3) / d**0.5)
    weights = np.tril(weights) if causal else weights
    expected = weights / weights.sum(3, keepdims=True) @ v.astype(f64)
    return kernels.attention, (cdiv(length, tm), 2, 1), (q, k, v, out, d**-0.5, d, tm, tn, causal), out, expected, 6e-3


EVERYWHERE = {
    "add": add,
    "bias_gelu": bias_gelu,
    "softmax": partial(softmax, 4000, 2, 4096),
    "softmax of odd rows": partial(softmax, 1531, 1, 2048),
    "softmax of long rows": partial(softmax, 32000, 1, 32768, rows=2),
    "rms_norm": rms_norm,
    "transpose": transpose,
    "row_cumsum": row_cumsum,
    "embedding": embedding,
    "matmul": partial(matmul, 64, 64, np.float16, k=136),
    "matmul of odd rows": partial(matmul, 64, 64, np.float16, k=131),
    "matmul in float64": partial(matmul, 64, 64, f64, k=40),
    "attention": partial(attention, 64, 64, 64, True, length=128),
}
ON_HOPPER = {
    "wide matmul": partial(matmul, 128, 256),
    "matmul in pairs": partial(matmul, 128, 128, num_ctas=2),
    "matmul that splits sectors": partial(matmul, 128, 128, k=200),
    "matmul in halves": partial(matmul, 256, 256, k=80),
    "persistent matmul": partial(matmul, 64, 128, resident=4),
    "persistent matmul in pairs": partial(matmul, 128, 128, resident=3, num_ctas=2),
    "matmul in float8": partial(matmul, 128, 128, ml_dtypes.float8_e4m3fn, k=304),
    "matmul in tfloat32": partial(matmul, 128, 128, f32, k=80),
    "gated matmul": gated_matmul,
    "full attention": partial(attention, 128, 128, 128, False),
    "causal attention": partial(attention, 128, 128, 128, True),
    "attention with one stage": partial(attention, 256, 128, 128, True),
    "attention with like products": partial(attention, 64, 64, 64, False, length=192),
    "tall attention": partial(attention, 64, 256, 64, True, length=256),
}


def check(place, workload, start=np.nan):
    kernel, grid, args, out, expected, tolerance = workload()
    out[...] = start
    run(place, kernel, grid, args)
    assert distance(out, expected) <= tolerance


@pytest.mark.parametrize("place", ["interp", *PLACES])
@pytest.mark.parametrize("name", EVERYWHERE)
def test_on_every_path(name, place):
    check(place, EVERYWHERE[name])


@pytest.mark.parametrize("place", ["interp", *HOPPER])
@pytest.mark.parametrize("name", ON_HOPPER)
def test_with_hoppers_instructions(name, place):
    check(place, ON_HOPPER[name])
