"""Softmax along the rows of a matrix. A block holds one whole row, so memory is read once."""

import numpy as np

import tilewright as ct


@ct.kernel
def softmax_kernel(x, out, WIDTH: ct.Constant[int]):
    at = ct.bid(0), 0
    row = ct.load(x, at, (1, WIDTH), padding_mode=ct.PaddingMode.NEG_INF).astype(ct.float32)
    weights = ct.exp(row - ct.max(row))  # the padding becomes zero
    ct.store(out, at, (weights * (1 / ct.sum(weights))).astype(out.dtype))


def softmax(stream, x, out):
    width = 1 << (x.shape[1] - 1).bit_length()  # so that rows of like lengths share one compilation
    ct.launch(stream, (x.shape[0],), softmax_kernel, (x, out, width))


def reference(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((60, 1000), np.float32)
    out = np.empty_like(x)
    softmax(None, x, out)
    np.testing.assert_allclose(out, reference(x), rtol=1e-5)
    print("softmax matches NumPy")
