"""Small kernels for the tests of launches, real and mocked."""

import tilewright as ct

ZERO = ct.PaddingMode.ZERO


@ct.kernel
def add(x, y, out, T: ct.Constant[int]):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), T) + ct.load(y, ct.bid(0), T))


@ct.kernel
def matmul(a, b, out):
    i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((128, 128), ct.float32)
    for k in range(ct.num_tiles(a, 1, (128, 64))):
        left, right = ct.load(a, (i, k), (128, 64), padding_mode=ZERO), ct.load(b, (k, j), (64, 128), padding_mode=ZERO)
        acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def number_blocks(out):
    ct.store(
        out,
        (ct.bid(2), ct.bid(1), ct.bid(0)),
        (ct.bid(2) * ct.num_blocks(1) + ct.bid(1)) * ct.num_blocks(0) + ct.bid(0),
    )


@ct.kernel
def sum_list(arrays, out):
    total = ct.zeros((64,), out.dtype)
    for n in range(len(arrays)):
        total += ct.load(arrays[n], 0, 64)
    ct.store(out, 0, total)
