"""Kernels that are short of shared memory, of warps or of loads in flight still get fast code."""

import re

import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, distance, empty, normal, run
from gpu.test_workloads import attention, check

import tilewright as ct

f32, f64 = np.float32, np.float64


def explained(kernel, args, spill=0):
    pytest.importorskip("cuda.bindings")
    report = ct.explain(kernel, args, gpu_code="sm_90")
    assert report.spill_bytes <= spill and "ptxas" not in str(report)
    return report


@ct.kernel
def two_wide_products(a, b, x, out):
    """Each trip reads two operands of 128 KB, and its products do not wait for each other."""
    right = ct.load(x, (0, 0), (512, 16))
    first, second = ct.zeros((128, 16), ct.float32), ct.zeros((128, 16), ct.float32)
    for i in range(ct.num_tiles(a, 0, (128, 512))):
        later, sooner = ct.load(b, (0, i), (512, 128), order=(1, 0)).transpose(), ct.load(a, (i, 0), (128, 512))
        first = ct.mma(sooner, right, first)
        second = ct.mma(later, right, second)
    ct.store(out, (0, 0), first - second)


def wide_products():
    a, b, x, out = normal(384, 512), normal(384, 512, seed=1), normal(512, 16), empty(128, 16, dtype=f32)
    expected = ((a.astype(f64) - b.astype(f64)) @ x.astype(f64)).reshape(3, 128, 16).sum(0)
    return two_wide_products, (1,), (a, b, x, out), out, expected, 1e-5


@pytest.mark.parametrize("place", HOPPER)
def test_operands_take_turns_in_one_buffer(place):
    check(place, wide_products)


@pytest.mark.parametrize("place", HOPPER)
def test_shared_buffers_with_a_split_loop_and_two_warpgroups(place, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "in_flight,own_rings")
    check(place, lambda: attention(128, 128, 128, True))


def test_operands_that_take_turns_keep_tma_and_wgmma():
    kernel, _, args, *_ = wide_products()
    ptx = explained(kernel, args).ptx
    assert "cp.async.bulk.tensor" in ptx and "wgmma.mma_async" in ptx and "ld.global" not in ptx


@pytest.mark.parametrize("place", HOPPER)
def test_a_single_warpgroup_with_wide_tiles(place):
    check(place, lambda: attention(128, 64, 128, True))


def test_a_single_warpgroup_gets_company():
    kernel, _, args, *_ = attention(128, 64, 128, True)
    assert explained(kernel, args).blocks_per_multiprocessor == 2


@ct.kernel
def centre_rows(x, out, WIDTH: ct.Constant[int]):
    total = ct.zeros((1, 1024), ct.float32)
    for j in range(ct.cdiv(WIDTH, 1024)):
        total += ct.load(x, (ct.bid(0), j), (1, 1024), padding_mode=ct.PaddingMode.ZERO)
    for j in range(ct.cdiv(WIDTH, 1024) - 1, -1, -1):
        ct.store(out, (ct.bid(0), j), ct.load(x, (ct.bid(0), j), (1, 1024)) - ct.sum(total) / WIDTH)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("width", [1000, 3000, 9000])
def test_short_loops(place, width):
    x, out = normal(2, width, dtype=f32), empty(2, width, dtype=f32)
    run(place, centre_rows, (2,), (x, out, width))
    assert distance(out, x - x.mean(1, keepdims=True)) < 1e-6


@pytest.mark.parametrize(("width", "unrolled"), [(3072, True), (9216, False)])
def test_only_short_loops_are_unrolled(width, unrolled):
    report = explained(centre_rows, (empty(2, width, dtype=f32), empty(2, width, dtype=f32), width))
    assert ("unrolled" in str(report)) == unrolled


@ct.kernel
def sum_normalised_rows(x, out):
    total = ct.zeros((1, 4096), ct.float32)
    for i in range(ct.bid(0), ct.num_tiles(x, 0, (4, 4096)), ct.num_blocks(0)):
        rows = ct.load(x, (i, 0), (4, 4096), padding_mode=ct.PaddingMode.ZERO).astype(ct.float32)
        total += ct.sum(rows * ct.rsqrt(1 + ct.sum(rows * rows, 1, keepdims=True)), 0, keepdims=True)
    ct.store(out, (ct.bid(0), 0), total)


@pytest.mark.parametrize("place", PLACES)
def test_folds_along_both_axes(place):
    x, out = normal(14, 4096), empty(2, 4096, dtype=f32)
    run(place, sum_normalised_rows, (2,), (x, out))
    rows = x.astype(f64)
    assert distance(out.sum(0), (rows / np.sqrt(1 + (rows * rows).sum(1, keepdims=True))).sum(0)) < 1e-5


def test_a_thread_holds_whole_columns_of_a_few_long_rows():
    """So only the four sums of the rows cross between warps in the loop."""
    report = explained(sum_normalised_rows, (empty(16, 4096), empty(2, 4096, dtype=f32)))
    assert report.registers <= 80


@ct.kernel
def two_passes(x, y, out):
    total = ct.zeros(16384, ct.float32)
    for j in range(ct.num_tiles(x, 0, 16384)):
        total += ct.load(x, j, 16384) * ct.load(y, j, 16384)
    for j in range(ct.num_tiles(x, 0, 16384)):
        ct.store(out, j, ct.load(x, j, 16384) / ct.sum(total))


def test_a_pass_that_cannot_be_halved_is_not_repeated():
    assert "parts" not in str(explained(two_passes, [empty(1 << 16, dtype=f32) for _ in range(3)], spill=32))


def test_only_the_first_pass_over_a_blocks_own_data_is_prefetched():
    report = explained(centre_rows, (empty(2, 9216, dtype=f32), empty(2, 9216, dtype=f32), 9216))
    assert sum("L2" in decision.text for decision in report.decisions) == 1
    assert "L2" not in str(explained(two_passes, [empty(1 << 16, dtype=f32) for _ in range(3)], spill=32))


@ct.kernel
def copy_some(x, out, count, sentinel):
    index = ct.arange(1024, dtype=ct.int32)
    tile = ct.gather(x, ct.where(index < count, index, sentinel), padding_value=7)
    ct.scatter(out, ct.where(index < 1008, index, -1), tile, mask=index >= 16)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("sentinel", "found"), [(-1, 7), (1024, 7), (1023, 1023), (0, 0)])
def test_a_sentinel_inside_the_array_and_outside(place, sentinel, found):
    x, out = empty(1024, dtype=f32), empty(1024, dtype=f32)
    x[:], out[:] = range(1024), -5
    run(place, copy_some, (1,), (x, out, 601, sentinel))
    assert out.tolist() == [-5] * 16 + [*range(16, 601)] + [found] * 407 + [-5] * 16


def test_a_sentinel_does_not_prevent_wide_accesses():
    ptx = explained(copy_some, (empty(1024, dtype=f32), empty(1024, dtype=f32), 601, 1024)).ptx
    assert re.search(r"ld\.global\S*\.v4", ptx) and re.search(r"st\.global\S*\.v4", ptx)
