"""Flash attention. A block streams the keys past its queries, and rescales a running softmax as it goes."""

import math

import numpy as np

import tilewright as ct

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO


@ct.kernel
def attention_kernel(q, k, v, out, scale: float, M: Int, N: Int, D: Int):
    m, head, batch = ct.bid(0), ct.bid(1), ct.bid(2)

    def rows(array, index, count):
        return ct.load(array, (batch, head, index, 0), (1, 1, count, D), padding_mode=ZERO).reshape((count, D))

    queries, length = rows(q, m, M), k.shape[2]
    peak = ct.full((M, 1), -math.inf, ct.float32)  # each query's highest score so far
    total = ct.zeros((M, 1), ct.float32)  # the sum of its weights
    result = ct.zeros((M, D), ct.float32)
    for n in range(ct.cdiv(length, N)):
        scores = ct.mma(queries, rows(k, n, N).transpose(), ct.zeros((M, N), ct.float32))
        if n >= length // N:  # the last tile of keys may be partial
            scores = ct.where(n * N + ct.arange(N, dtype=ct.int32) < length, scores, -math.inf)
        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * scale)
        weights = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * decay + ct.sum(weights, axis=1, keepdims=True)
        result = ct.mma(weights.astype(v.dtype), rows(v, n, N), result * decay)
        peak = new_peak
    ct.store(out, (batch, head, m, 0), (result * (1 / total)).reshape((1, 1, M, D)).astype(out.dtype))


def attention(stream, q, k, v, out):
    """The arrays are [batch, head, position, feature]."""
    batches, heads, length, features = q.shape
    scale = math.log2(math.e) / math.sqrt(features)  # so that exp2 can stand in for exp
    grid = ct.cdiv(length, 128), heads, batches
    ct.launch(stream, grid, attention_kernel, (q, k, v, out, scale, 128, 128, features))


def reference(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 300, 64), np.float32)
    out = np.empty_like(q)
    attention(None, q, k, v, out)
    np.testing.assert_allclose(out, reference(q, k, v), atol=1e-5)
    print("flash attention matches NumPy")
