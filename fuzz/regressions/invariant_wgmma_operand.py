"""ptxas 13.0 reused the registers of a loop-invariant wgmma operand for a later product's."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (1,)
ARGS = [
    Array("q", "float16", (64, 128), (128, 1), values=(-1, 1)),
    Array("k", "float16", (256, 128), (128, 1), values=(-1, 1)),
    Array("v", "float16", (56, 256), (256, 1), values=(-1, 1)),
    Array("out", "float32", (512, 64), (64, 1), values=(-2, 2)),
    4,
]
ZERO = ct.PaddingMode.ZERO


@ct.kernel
def kernel(q, k, v, out, trips):
    b = ct.bid(0)
    queries = ct.load(q, (0, 0), (64, 128), padding_mode=ZERO).transpose()
    peak = ct.full((128, 1), -66, ct.float32)
    result = ct.zeros((128, 64), ct.float32)
    for n in range(trips):
        keys = ct.load(k, (n, b % 2), (64, 64), padding_mode=ZERO).transpose()
        scores = ct.mma(queries, keys, ct.zeros((128, 64), ct.float32))
        higher = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
        weights = ct.maximum(scores - higher + 2, 0)
        decay = ct.where(higher > peak, -1.0, 1.0)
        values = ct.load(v, (b % 1, n), (64, 64), padding_mode=ZERO).transpose()
        result = ct.mma(weights.astype(ct.float16), values, result * decay)
        peak = higher
    ct.store(out, (b, 0), result + ct.zeros((128, 1), ct.float32))
