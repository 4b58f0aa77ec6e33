"""Matrix multiplication. The compiler turns the loop into a pipeline that feeds the tensor cores."""

import numpy as np

import tilewright as ct

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


def tile_of(block, rows, columns, band=8):
    """Walks the output in bands of rows, so that blocks that run together share their inputs in cache."""
    first = block // (band * columns) * band
    height = min(band, rows - first)
    within = block % (band * columns)
    return first + within % height, within // height


@ct.kernel
def matmul_kernel(a, b, out, M: Int, N: Int, K: Int):
    i, j = tile_of(ct.bid(0), ct.cdiv(out.shape[0], M), ct.cdiv(out.shape[1], N))
    total = ct.zeros((M, N), ct.float32)
    for k in range(ct.cdiv(a.shape[1], K)):
        left = ct.load(a, (i, k), (M, K), padding_mode=ZERO)
        right = ct.load(b, (k, j), (K, N), padding_mode=ZERO)
        total = ct.mma(left, right, total)
    ct.store(out, (i, j), total.astype(out.dtype))


def matmul(stream, a, b, out):
    m, n, k = 128, 256, 64
    blocks = ct.cdiv(out.shape[0], m) * ct.cdiv(out.shape[1], n)
    ct.launch(stream, (blocks,), matmul_kernel, (a, b, out, m, n, k))


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = random.standard_normal((300, 200), np.float32), random.standard_normal((200, 500), np.float32)
    out = np.empty((300, 500), np.float32)
    matmul(None, a, b, out)
    np.testing.assert_allclose(out, a @ b, atol=1e-3)
    print("matmul matches NumPy")
