"""A bias and a GELU in one pass over memory. Helper functions are plain Python, and are inlined."""

import math

import numpy as np

import tilewright as ct

SLOPE = math.sqrt(2 / math.pi)


def gelu(x, tanh):
    return 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * x * x * x)))


@ct.kernel
def bias_gelu_kernel(x, bias, out, ROWS: ct.Constant[int], COLUMNS: ct.Constant[int]):
    row, column = ct.bid(1), ct.bid(0)
    values = ct.load(x, (row, column), (ROWS, COLUMNS)).astype(ct.float32)
    values += ct.load(bias, column, COLUMNS)  # broadcast over the rows
    ct.store(out, (row, column), gelu(values, ct.tanh).astype(out.dtype))


def bias_gelu(stream, x, bias, out):
    rows, columns = 4, 1024
    grid = ct.cdiv(x.shape[1], columns), ct.cdiv(x.shape[0], rows)
    ct.launch(stream, grid, bias_gelu_kernel, (x, bias, out, rows, columns))


def reference(x, bias):
    return gelu(x + bias, np.tanh)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, bias = random.standard_normal((50, 1500), np.float32), random.standard_normal(1500, np.float32)
    out = np.empty_like(x)
    bias_gelu(None, x, bias, out)
    np.testing.assert_allclose(out, reference(x, bias), atol=1e-5)
    print("fused GELU matches NumPy")
