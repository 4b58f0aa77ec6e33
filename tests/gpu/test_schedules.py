"""Which blocks run where and when, and what the two blocks of a pair share."""

import numpy as np
import pytest
from gpu.ir_text import run_pass, text_before
from gpu.running import HOPPER, empty, normal, run

import tilewright as ct
from tilewright.bench.kernels.classic import matmul
from tilewright.gpu.config import Schedule
from tilewright.gpu.ir import ops as g
from tilewright.gpu.passes.choose_schedule import choose_schedule
from tilewright.gpu.passes.group_blocks import group_blocks
from tilewright.gpu.passes.multicast_loads import multicast_loads

Int, f32 = ct.Constant[int], np.float32


def multiply(a, b, left, right):
    acc = ct.zeros((64, 16), ct.float32)
    for k in range(a.shape[1] // 16):
        acc = ct.mma(ct.load(a, (left, k), (64, 16)), ct.load(b, (k, right), (16, 16)), acc)
    return acc


@ct.kernel
def by_period(a, b, out, period: int, GROUP: Int):
    i = ct.bid(1)
    ct.store(out, (i, 0), multiply(a, b, i // GROUP if GROUP > 1 else i, i % period))


@ct.kernel
def skipping(a, b, counts, out, OWN: ct.Constant[bool]):
    if ct.bid(0) < ct.load(counts, (ct.bid(1) if OWN else 0,), ()):
        ct.store(out, (ct.bid(0), ct.bid(1)), multiply(a, b, ct.bid(0), ct.bid(1)))


@ct.kernel(num_ctas=2)
def by_table(a, b, table, out, CARRIED: ct.Constant[bool]):
    i, acc = ct.bid(0), ct.zeros((64, 128), ct.float32)
    column = ct.load(table, (i,), ())
    for k in range(a.shape[1] // 16):
        acc = ct.mma(ct.load(a, (i, k), (64, 16)), ct.load(b, (k, column), (16, 128)), acc)
        if CARRIED:
            column = (column * column + 1) % 2
    ct.store(out, (i, 0), acc)


def periodic(blocks=4, period=2, group=1):
    a, b, out = normal(64 * blocks, 16), normal(16, 16 * period), empty(64 * blocks, 16, dtype=f32)
    lefts, rights = np.split(a.astype(f32), blocks), np.split(b.astype(f32), period, 1)
    expected = np.concatenate([lefts[i // group] @ rights[i % period] for i in range(blocks)])
    return by_period, (1, blocks), (a, b, out, period, group), out, expected, 1e-5


def alone(a_pass, kernel, args):
    return run_pass(a_pass, text_before(a_pass, kernel, args))


@pytest.mark.parametrize(("group", "is_renumbered"), [(1, True), (2, False)])
def test_blocks_are_grouped_by_a_remainder_unless_neighbours_share_tiles_already(group, is_renumbered):
    kernel, _, args, *_ = periodic(group=group)
    assert ("side by side" in alone(group_blocks, kernel, args).report) == is_renumbered


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("blocks", "period"), [(6, 3), (5, 2), (2, 3)])
def test_each_block_still_runs(blocks, period, place):
    kernel, grid, args, out, expected, _ = periodic(blocks, period)
    out[...] = np.nan
    run(place, kernel, grid, args)
    assert np.allclose(out, expected, atol=1e-4)


@pytest.mark.parametrize(("own", "schedule"), [(True, Schedule.HARDWARE), (False, Schedule.PERSISTENT)])
def test_the_hardware_deals_out_blocks_whose_own_data_says_whether_they_work(own, schedule):
    args = empty(64, 16), empty(16, 16), empty(4, dtype=np.int32), empty(64, 16, dtype=f32), own
    assert alone(choose_schedule, skipping, args).module.config.schedule is schedule


def ranged(bounds):
    """Each block multiplies the K tiles in the ranges that `bounds(i, j, count, given)` lists."""

    @ct.kernel
    def kernel(a, b, out, given: int):
        i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((64, 16), ct.float32)
        spans = bounds(i, j, a.shape[1] // 16, given)
        for span in ct.static_iter(spans):
            for k in range(*span):
                acc = ct.mma(ct.load(a, (i, k), (64, 16)), ct.load(b, (k, j), (16, 16)), acc)
        ct.store(out, (i, j), acc)

    return kernel


RISING, FALLING = (Schedule.LONGEST_FIRST, 0, True), (Schedule.LONGEST_FIRST, 0, False)
EVEN, UNKNOWN = (Schedule.PERSISTENT, 0, True), (Schedule.HARDWARE, 0, True)
LENGTHS = {
    "a start that rises": (lambda i, j, n, w: ((i * 64 // 128, n),), FALLING),
    "a start that falls": (lambda i, j, n, w: ((n - 1 - i, n),), RISING),
    "an end that falls": (lambda i, j, n, w: ((0, n - j),), (Schedule.LONGEST_FIRST, 1, False)),
    "the diagonal first": (lambda i, j, n, w: ((i, i + 1), (i + 1, n)), FALLING),
    "equal shares": (lambda i, j, n, w: ((j * w, (j + 1) * w),), EVEN),
    "a short window": (lambda i, j, n, w: ((max(i - 2, 0), min(i + 1, n)),), EVEN),
    "a window of six": (lambda i, j, n, w: ((max(i - 5, 0), i + 1),), EVEN),
    "a window of seven": (lambda i, j, n, w: ((max(i - 6, 0), i + 1),), RISING),
    "a long window": (lambda i, j, n, w: ((max(i - 30, 0), i + 1),), RISING),
    "a window of any length": (lambda i, j, n, w: ((i, min(i + w, n)),), FALLING),
    "a triangle of known size": (lambda i, j, n, w: ((0, min(i + 1, 4)),), RISING),
    "a stride": (lambda i, j, n, w: ((i, n, 132),), UNKNOWN),
    "a remainder": (lambda i, j, n, w: ((0, i % 3),), UNKNOWN),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_the_schedule_follows_the_number_of_iterations(name):
    bounds, expected = LENGTHS[name]
    args = empty(64, 16), empty(16, 16), empty(64, 16, dtype=f32), 2
    config = alone(choose_schedule, ranged(bounds), args).module.config
    assert (config.schedule, config.uneven_axis, config.longest_last) == expected


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", ["an end that falls", "the diagonal first", "a short window"])
def test_each_block_runs_its_own_range(name, place):
    bounds, (a, b, out) = LENGTHS[name][0], (normal(256, 64), normal(64, 48), empty(256, 48, dtype=f32))
    out[...] = np.nan
    run(place, ranged(bounds), (4, 3), (a, b, out, 2))
    for i, j in np.ndindex(4, 3):
        is_summed = np.isin(np.arange(64) // 16, [k for span in bounds(i, j, 4, 2) for k in range(*span)])
        rows, columns = slice(64 * i, 64 * i + 64), slice(16 * j, 16 * j + 16)
        assert np.allclose(out[rows, columns], (a[rows].astype(f32) * is_summed) @ b[:, columns].astype(f32), atol=1e-4)


@pytest.mark.parametrize(("columns", "paired"), [(96, True), (144, True), (192, False), (32, False)])
def test_blocks_are_paired_where_the_rows_of_tiles_straddle_lines(columns, paired):
    args = empty(128, 64), empty(64, 576), empty(128, 576), 128, columns, 64
    assert alone(choose_schedule, matmul, args).module.config.paired == paired


def test_a_tile_that_a_pair_does_not_share_comes_in_one_box():
    args = empty(384, 64), empty(64, 576), empty(384, 576), 192, 96, 64
    left, _ = (op for op in alone(multicast_loads, matmul, args).module.body.walk() if isinstance(op, g.TmaLoad))
    assert (left.box.map.box, left.shared_box.map.box) == ((64, 192), (64, 64))


def tabled(carried):
    return normal(320, 16), normal(16, 256), np.array([0, 0, 0, 1, 1], np.int32), empty(320, 128, dtype=f32), carried


def test_the_producer_looks_up_its_neighbours_tile_before_the_loop():
    result = alone(multicast_loads, by_table, tabled(carried=False))
    assert result.has_in_order("g.partition producer\ng.neighbour_id\ng.load\ng.load\nfor \ng.tma_load…multicast=")


def test_a_place_that_the_loop_carries_is_not_compared():
    assert "its loop carries" in alone(multicast_loads, by_table, tabled(carried=True)).report


@pytest.mark.parametrize("place", HOPPER)
def test_pairs_that_share_a_tile_and_pairs_that_do_not(place):
    a, b, table, out, _ = args = tabled(carried=False)
    run(place, by_table, (5,), args)
    rights = np.split(b.astype(f32), 2, 1)
    expected = [left @ rights[column] for left, column in zip(np.split(a.astype(f32), 5), table)]
    assert np.allclose(out, np.concatenate(expected), atol=1e-4)
