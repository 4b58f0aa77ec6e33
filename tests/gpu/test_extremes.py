"""Kernels at the edges of what the passes expect keep their meaning, and fit every target."""

import ctypes
import re

import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, empty, run
from gpu.test_workloads import attention

import tilewright as ct
from tilewright.backends.cuda import nvrtc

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


@ct.kernel
def sort_row(x, out, WIDTH: ct.Constant[int]):
    ct.store(out, 0, ct.sort(ct.load(x, 0, WIDTH)))


def source(kernel, args, arch, monkeypatch):
    """The CUDA C++, without the wait for NVRTC."""
    monkeypatch.setattr(nvrtc, "compile", lambda *_: nvrtc.Compiled(b"", "", ""))
    return report(kernel, args, arch).cuda


def test_a_long_sort_has_real_loops(monkeypatch):
    cuda = source(sort_row, (counting(WIDE), counting(WIDE), WIDE), "sm_90", monkeypatch)
    assert "LOOP(i, 64)" in cuda and "UNROLLED(i, 64)" not in cuda


@pytest.mark.parametrize(("arch", "cut"), [("sm_80", True), ("sm_90", False)])
def test_long_runs_of_shuffles_are_cut_where_ptxas_is_slow_on_them(arch, cut, monkeypatch):
    assert ("__trap" in source(sort_row, (counting(8192), counting(8192), 8192), arch, monkeypatch)) == cut


@ct.kernel
def outer_product(column, row, out):
    tile = ct.mma(ct.load(column, (0, 0), (16384, 1)), ct.load(row, (0, 0), (1, 2)), ct.load(out, (0, 0), (16384, 2)))
    ct.store(out, (0, 0), tile)


@pytest.mark.parametrize("place", PLACES)
def test_an_outer_product_larger_than_shared_memory(place):
    column, row, out = (counting(*shape, dtype=np.float32) for shape in ((16384, 1), (1, 2), (16384, 2)))
    row += 2
    expected = column @ row + out
    run(place, outer_product, (1,), (column, row, out))
    np.testing.assert_array_equal(out, expected)


@ct.kernel
def centre_often(x, out):
    tile = ct.load(x, (0, 0), (512, 16))
    for i in ct.static_iter(range(70)):
        tile = tile ^ (ct.sum(tile, 0, keepdims=True) + i)
    ct.store(out, (0, 0), tile.transpose() + tile.reshape((16, 512)))


def test_many_small_exchanges_leave_room_for_a_large_one(monkeypatch):
    monkeypatch.setattr(nvrtc, "compile", lambda *_: nvrtc.Compiled(b"", "", ""))
    assert 32 * 1024 < report(centre_often, (counting(512, 16), counting(16, 512)), "sm_75").shared_bytes <= 36 * 1024


@ct.kernel
def print_products(a, b):
    acc = ct.zeros((64, 8), ct.int32)
    for k in range(2):
        acc = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(b, (k, 0), (32, 8)), acc)
        ct.print(k, acc.transpose(), ct.arange(64, dtype=ct.int64) << 40, "done")


@pytest.mark.parametrize("place", PLACES)
def test_printing_tiles_that_many_threads_hold(place, capfd):
    a, b = counting(64, 64, dtype=np.int8), counting(64, 8, dtype=np.int8)
    run(place, print_products, (1,), (a, b))
    ctypes.CDLL(None).fflush(None)
    sums = [a[:, :depth].astype(int) @ b[:depth] for depth in (32, 64)]
    lines = [f"{k} {each.T.tolist()} {[i << 40 for i in range(64)]} done" for k, each in enumerate(sums)]
    assert capfd.readouterr().out.splitlines() == lines


@ct.kernel
def print_tile(x):
    ct.print(ct.load(x, (0, 0), (64, 128)))


def test_a_printed_tile_is_not_copied_into_every_thread():
    depot = re.search(r"__local_depot\d+\[(\d+)\]", report(print_tile, (counting(64, 128),)).ptx)
    assert int(depot[1]) <= 512


@ct.kernel
def load_by_long_sum(x, out):
    for i in range(ct.bid(0), x.shape[0] // 1024):
        j = i
        for _ in ct.static_iter(range(600)):
            j = min(j + 3, x.shape[0])
        ct.store(out, i, ct.load(x, j % 3, 1024))


@ct.kernel
def multiply_until_long_sum(a, out):
    stop, acc = ct.bid(0), ct.zeros((64, 64), ct.int32)
    for _ in ct.static_iter(range(600)):
        stop = min(stop + 1, a.shape[1] // 64)
    for k in range(stop):
        tile = ct.load(a, (0, k), (64, 64))
        acc = ct.mma(tile, tile.transpose(), acc)
    ct.store(out, (0, 0), acc)


def test_long_chains_of_arithmetic_in_addresses_and_bounds():
    x, out = counting(3072), counting(3072) + 1
    run("sim sm_90", load_by_long_sum, (1,), (x, out))
    np.testing.assert_array_equal(out, x)
    a, out = counting(64, 128, dtype=np.int8), counting(64, 64)
    run("sim sm_90", multiply_until_long_sum, (1,), (a, out))
    np.testing.assert_array_equal(out, a.astype(int) @ a.T)


@pytest.mark.parametrize("causal", [True, False])
def test_blocks_are_renumbered_only_if_their_trips_grow(causal, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile", lambda *_: nvrtc.Compiled(b"", "", ""))
    kernel, _, args, *_ = attention(128, 128, 128, causal)
    assert ("more iterations start first" in str(report(kernel, args))) == causal
