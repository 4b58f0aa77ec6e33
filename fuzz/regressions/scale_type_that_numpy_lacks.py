"""float8_e5m3fnu as a cast, a folded constant and a choice."""

import tilewright as ct
from fuzz.arrays import Array

GRID = (1,)
ARGS = [Array("x", "float32", (256,), (1,), values=None), Array("out", "float32", (256,), (1,))]


@ct.kernel
def kernel(x, out):
    tile = ct.load(x, 0, 256)
    folded = ct.full(256, 100.0, ct.float32).astype(ct.float8_e5m3fnu)
    chosen = ct.where(tile < -1, folded, tile.astype(ct.float8_e5m3fnu))
    ct.store(out, 0, chosen.astype(ct.float32))
