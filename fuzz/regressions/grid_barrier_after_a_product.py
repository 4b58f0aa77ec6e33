"""A producer of pipelined loads never reached the barrier."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (2,)
ARGS = [Array("x", "float16", (64, 64), (64, 1), values=(-3, 3)), Array("out", "float32", (128, 64), (64, 1))]


@ct.kernel
def kernel(x, out):
    tile = ct.load(x, (0, 0), (64, 64))
    ct.store(out, (ct.bid(0), 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)))
    ct.grid_barrier()
