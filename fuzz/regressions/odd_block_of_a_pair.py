"""The odd block out of a multicast pair repeated its neighbour's stores, so those in a loop raced."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (1,)
ARGS = [
    Array("a", "float16", (64, 48), (48, 1), values=(-7, 7)),
    Array("b", "float16", (48, 8), (8, 1), values=(-7, 7)),
    Array("last", "float16", (16, 8), (8, 1)),
    Array("out", "float32", (64, 8), (8, 1)),
]


@ct.kernel(num_ctas=2)
def kernel(a, b, last, out):
    acc = ct.zeros((64, 8), ct.float32)
    for k in range(a.shape[1] // 16):
        right = ct.load(b, (k, 0), (16, 8))
        acc = ct.mma(ct.load(a, (ct.bid(0), k), (64, 16)), right, acc)
        ct.store(last, (ct.bid(0), 0), right)
    ct.store(out, (ct.bid(0), 0), acc)
