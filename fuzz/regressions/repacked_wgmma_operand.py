"""ptxas 13.0 moved the packing of an invariant wgmma operand out of its loop, and reused the registers inside."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (5,)
ARGS = [
    Array("m10", "float8_e4m3fn", (128, 64), (192, 3), offset=3, values=(-1, 1)),  # a11
    2,  # n21
    Array("m22", "float32", (106, 256), (2, 212), offset=1, values=(-1, 1)),  # a23
    Array("m25", "float32", (64, 640), (641, 1), values=(-2, 2)),  # a26
    Array("m36", "float8_e4m3fn", (256, 64), (64, 1), values=(-1, 1)),  # a37
    Array("m38", "float16", (2, 64), (65, 1), offset=3, values=(-1, 1)),  # a39
    Array("m42", "float32", (264, 64), (3, 792), values=(-2, 2)),  # a43
]


@ct.kernel(occupancy=4)
def kernel(a11, n21, a23, a26, a37, a39, a43):
    b = ct.bid(0)
    q9 = ct.load(a11, (0, 0), (64, 64), padding_mode=ct.PaddingMode.ZERO)
    v12 = ct.full((64, 1), -66, ct.float32)
    v15 = ct.zeros((64, 1), ct.float32)
    v18 = ct.zeros((64, 64), ct.float32)
    for k8 in range(n21):
        keys = ct.load(a23, (k8, k8), (64, 128), padding_mode=ct.PaddingMode.ZERO)
        v24 = ct.mma(q9, keys.astype(ct.float8_e4m3fn), ct.zeros((64, 128), ct.float32))
        v27 = ct.maximum(v12, ct.max(v24, 1, keepdims=True))
        v30 = ct.maximum(v24 - v27 + 2, 0)
        v33 = ct.where(v27 > v12, -1.0, 1.0)
        v15 = v15 * v33 + ct.sum(v30, 1, keepdims=True)
        values = ct.load(a37, (k8, 0), (128, 64), padding_mode=ct.PaddingMode.ZERO).astype(ct.float16)
        values *= ct.load(a39, (k8, 0), (1, 64), padding_mode=ct.PaddingMode.ZERO)
        v18 = ct.mma(v30.astype(ct.float8_e4m3fn), values.astype(ct.float8_e4m3fn), v18 * v33)
        v12 = v27
        ct.store(a26, (0, b), v24)
    ct.store(a43, (b, 0), (v18 + v15))
