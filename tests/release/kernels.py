"""The kernels of the stored files. Tuning results name a digest of their text, so it must stay as it is."""

import dataclasses
import enum
import functools
import math

import numpy as np

import tilewright as ct


@ct.kernel(occupancy=2)
def matmul(a, b, c):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 32)):
        left = ct.load(a, (ct.bid(0), k), (64, 32), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, 0), (32, 64), padding_mode=ct.PaddingMode.ZERO, latency=3)
        total = ct.mma(left, right, total)
    ct.store(c, (ct.bid(0), 0), total)


def matmul_arguments():
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(np.float16)
    return a, b, np.zeros((64, 64), np.float32)


@ct.kernel
def medley(x, counts, factor: float):
    """Has the kinds of operation that a matmul lacks."""
    places = ct.arange(8, dtype=ct.int32)
    tile = ct.gather(x, 7 - places)
    ct.assert_(factor > 0, "the factor must be positive")
    while ct.max(tile) < 100:
        tile = ct.cumsum(tile, 0) * factor
    if ct.argmax(tile) == 7:
        tile = ct.cat((ct.extract(tile, 1, 4), ct.extract(tile, 0, 4)), 0)
    ct.scatter(x, places, ct.transpose(tile.reshape((2, 4))).reshape((8,)))
    ct.atomic_add(counts, places % 3, 1)
    print(f"{factor:.1f}", places)


def medley_arguments():
    return np.arange(8, dtype=np.float32), np.zeros(3, np.int32), 2.0


class Mode(enum.Enum):
    PLAIN = 1


@dataclasses.dataclass(frozen=True)
class Affine:
    slope: int

    def __call__(self, tile):
        return tile * self.slope + OFFSET


def shifted(tile, by=3):
    return tile + by + OFFSET


@ct.function
def scaled(tile, factor):
    return tile * factor * SHAPE[0]


OFFSET, SHAPE = 5, (2, 4)
AFFINE, HALVED, TABLE = Affine(2), functools.partial(scaled, factor=0.5), (shifted,)


@ct.kernel(occupancy=ct.ByTarget(sm_90=2))
def indirect(x, affine: Affine, MODE: ct.Constant, TILE: ct.Constant[int]):
    """Reaches helpers and numbers in many ways, only some of which count towards the digest."""
    tile = ct.load(x, ct.bid(0), TILE) * math.pi
    tile = AFFINE(HALVED(TABLE[0](tile)))
    ct.store(x, ct.bid(0), scaled(affine(tile), OFFSET))


CONFIGS = [{"TILE": 1}, {"TILE": 64}]


def tuned_winner(directory):
    tune = ct.tune.autotune(CONFIGS, grid=lambda x, TILE: (ct.cdiv(len(x), TILE),), directory=directory)
    with ct.backend("interp"):
        return tune(indirect).best(None, (np.zeros(50, np.float32), Affine(3), Mode.PLAIN))
