"""ptxas 13.0 dropped the sign of an operand when it fused two integer maxima or minima."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (1,)
ARGS = [Array(name, "int32", (2, 256), (256, 1), values=(-99, 99)) for name in ("x", "y", "z", "out")]


@ct.kernel
def kernel(x, y, z, out):
    a, b, c = ct.load(x, (0, 0), (1, 256)), ct.load(y, (0, 0), (1, 256)), ct.load(z, (0, 0), (1, 256))
    ct.store(out, (0, 0), ct.maximum(ct.maximum(a, -b), c))
    ct.store(out, (1, 0), ct.minimum(ct.minimum(a, -c), b))
