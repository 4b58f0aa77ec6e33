"""Kernels at the edges of what the passes expect keep their meaning, and fit every target."""

import numpy as np
import pytest
from gpu.running import HOPPER, empty, run

import tilewright as ct

WIDE = 65536


def counting(*shape, dtype=np.int32):
    array = empty(*shape, dtype=dtype)
    array[...] = np.arange(array.size).reshape(shape) % 1009
    return array


def report(kernel, args, arch="sm_90"):
    pytest.importorskip("cuda.bindings")
    return ct.explain(kernel, args, gpu_code=arch)


@ct.kernel
def scatter_rows(x, out, HOP: ct.Constant[int]):
    for i in range(x.shape[0]):
        ct.scatter(out, i * HOP + ct.arange(WIDE, dtype=ct.int32), ct.load(x, (i, 0), (1, WIDE)).reshape((WIDE,)))


@ct.kernel
def store_rows_in_slices(x, out, HOP: ct.Constant[int]):
    for i in range(x.shape[0]):
        ct.store(out.slice(0, i * HOP, i * HOP + WIDE), 0, ct.load(x, (i, 0), (1, WIDE)).reshape((WIDE,)))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("kernel", [scatter_rows, store_rows_in_slices])
def test_a_later_trip_overwrites_an_earlier_one(place, kernel):
    x, out, hop = counting(3, WIDE), counting(2 * WIDE), WIDE // 2
    run(place, kernel, (1,), (x, out, hop))
    np.testing.assert_array_equal(out, np.concatenate([x[0, :hop], x[1, :hop], x[2]]))


def test_trips_that_cannot_overlap_are_still_halved():
    assert "4 parts" in str(report(scatter_rows, (counting(3, WIDE), counting(3 * WIDE), WIDE)))
