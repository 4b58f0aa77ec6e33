"""Loops without matmuls, whose threads load iterations ahead into registers."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import run_pass, text_before, tile_ir
from gpu.running import HOPPER, empty, normal, run

import tilewright as ct
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.gpu.passes.pipeline_in_registers import pipeline_in_registers

f32, ROW = np.float32, (1, 128)


def alone(kernel, args):
    return run_pass(pipeline_in_registers, text_before(pipeline_in_registers, kernel, args))


@ct.kernel
def recurrence(x, out, start: int, stop: int, step: int):
    h = ct.zeros(ROW, ct.float32)
    for t in range(start, stop, step):
        row = (t - start) // step
        h = h * 0.5 + ct.load(x, (row, 0), ROW, check_bounds=False)
        ct.store(out, (row, 0), h)


def recurring(start=0, stop=19, step=1):
    """`x` has just the rows that the loop reads, so the simulator would see a load of any other."""
    rows = len(range(start, stop, step))
    x, out = normal(rows, 128, dtype=f32), empty(rows, 128, dtype=f32)
    decays = np.tril(0.5 ** np.subtract.outer(np.arange(rows), np.arange(rows)))
    return recurrence, (1,), (x, out, start, stop, step), out, decays @ x, 1e-6


def test_a_batch_is_loaded_while_the_one_before_is_worked_on():
    kernel, _, args, *_ = recurring()
    result = alone(kernel, args)
    assert result.has_in_order("for \nif \ng.load\ng.load\nif \ng.store\ng.store\nif \ng.load\nfor \ng.store")
    assert "iterations ahead, into registers" in result.report


def test_the_stores_of_a_batch_need_no_barriers():
    kernel, _, args, *_ = recurring()
    assert not any(isinstance(op, g.Barrier) for op in lower(tile_ir(kernel, args), TARGET).module.body.walk())


@pytest.mark.parametrize(("shape", "barriers"), [(ROW, 0), ((2, 64), 1)])
def test_two_stores_need_a_barrier_unless_threads_share_them_alike(shape, barriers):
    @ct.kernel
    def kernel(out, i: int, j: int):
        ct.store(out, (i, 0), ct.zeros(ROW, ct.float32))
        ct.store(out, (j, 0), ct.ones(shape, ct.float32))

    module = lower(tile_ir(kernel, (empty(8, 128, dtype=f32), 2, 2)), TARGET).module
    assert sum(isinstance(op, g.Barrier) for op in module.body.walk()) == barriers


def test_the_estimate_counts_the_kernels_own_iterations_and_hides_their_latency(monkeypatch):
    kernel, grid, args, *_ = recurring(stop=203)
    ahead = ct.explain(kernel, args, gpu_code="sm_90", grid=grid).estimate
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "register_pipeline")
    plain = ct.explain(kernel, args, gpu_code="sm_90", grid=grid).estimate
    assert [loop.iterations for loop in ahead.loops if loop.loc] == pytest.approx([203])
    assert ahead.microseconds < plain.microseconds / 2


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(
    "bounds",
    [(0, 0, 1), (5, 2, 1), (0, 1, 1), (0, 16, 1), (-9, 60, 3), (9, -9, -2), (2**31 - 26, 2**31 - 1, 3)],
    ids=str,
)
def test_only_the_loops_own_tiles_are_loaded(bounds, place):
    kernel, grid, args, out, expected, _ = recurring(*bounds)
    out[...] = np.nan
    run(place, kernel, grid, args)
    assert np.allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize("place", HOPPER)
def test_a_range_that_is_wider_than_its_type(place):
    @ct.kernel
    def kernel(x, out, start: int, stop: int):
        h, row = ct.zeros(ROW, ct.float32), 0
        for t in range(start, stop, 1 << 28):
            h += ct.load(x, (row, 0), ROW, check_bounds=False) * (t >> 28)
            ct.store(out, (row, 0), h)
            row = row + 1

    x, out = normal(15, 128, dtype=f32), empty(15, 128, dtype=f32)
    args = x, out, -7 << 28, 2**31 - 1
    assert "into registers" in alone(kernel, args).report
    run(place, kernel, (1,), args)
    assert np.allclose(out, (x * np.arange(-7, 8)[:, None]).cumsum(0), atol=1e-4)


@ct.kernel
def paged(x, table, out):
    h, at = ct.zeros(ROW, ct.float32), 1
    for _ in range(table.shape[0]):
        h = h * 0.5 + ct.load(x, (ct.load(table, (at,), ()), ct.bid(0)), ROW) + at
        at = (at + 3) % table.shape[0]
    ct.store(out, (0, 0), h)


@pytest.mark.parametrize("place", HOPPER)
def test_counters_and_loaded_indices_run_ahead_too(place):
    x, table, out = normal(7, 128, dtype=f32), np.arange(19, dtype=np.int32) * 5 % 7, empty(1, 128, dtype=f32)
    report = alone(paged, (x, table, out)).report
    assert "into registers" in report and "not loaded ahead" not in report
    run(place, paged, (1,), (x, table, out))
    places = (1 + 3 * np.arange(19)) % 19
    assert np.allclose(out, 0.5 ** np.arange(19)[::-1] @ (x[table[places]] + places[:, None]), atol=1e-4)


def looping(step):
    @ct.kernel
    def kernel(x, flags):
        h = ct.zeros(ROW, ct.float32)
        for t in range(x.shape[0] - 1):
            h = step(x, flags, t, h)
        ct.store(flags, (0,), ct.sum(h).astype(ct.int32))

    return kernel


def in_place(x, flags, t, h):
    h += ct.load(x, (t, 0), ROW)
    ct.store(x, (t, 0), h)
    return h


def into_the_next_row(x, flags, t, h):
    h += ct.load(x, (t, 0), ROW)
    ct.store(x, (t + 1, 0), h)
    return h


def in_overlapping_tiles(x, flags, t, h):
    tiles = x.tiled_view((2, 128), traversal_steps=(1, 128))
    tiles.store((t, 0), tiles.load((t, 0)) + 1)
    return h


def after_its_store(x, flags, t, h):
    ct.store(x, (t, 0), h + 1)
    return ct.load(x, (t, 0), (1, 128)) * 2 + ct.load(x, (t, 1), ROW)


def after_an_acquire(x, flags, t, h):
    ct.atomic_add(flags, 1, 1)
    return h + ct.load(x, (t, 0), ROW)


def after_an_assertion(x, flags, t, h):
    ct.assert_(t < 99)
    return h + ct.load(x, (t, 0), ROW, check_bounds=False)


def by_a_computed_index(x, flags, t, h):
    return h + ct.load(x, (ct.sum(h).astype(ct.int32), 0), ROW)


def under_a_branch(x, flags, t, h):
    return h + ct.load(x, (t, 0), ROW, check_bounds=False) if t % 3 else h


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (into_the_next_row, "may write the same memory"),
        (in_overlapping_tiles, "may write the same memory"),
        (after_its_store, "may write the same memory"),
        (after_an_acquire, "acquires or releases"),
        (after_an_assertion, "overtake the loop's `assert`"),
        (by_a_computed_index, "depends on what the iteration computes"),
        (under_a_branch, "under a branch"),
    ],
)
def test_a_load_that_must_stay(step, reason):
    result = alone(looping(step), (empty(20, 128, dtype=f32), empty(2, dtype=np.int32)))
    assert reason in result.report and result.count("for") == 1 and "into registers" not in result.report


@pytest.mark.parametrize("place", HOPPER)
def test_nothing_is_loaded_beyond_a_break(place):
    @ct.kernel
    def kernel(x, out, n: int):
        h = ct.zeros(ROW, ct.float32)
        for t in range(n):
            h += ct.load(x, (t, 0), ROW, check_bounds=False)
            ct.store(out, (t, 0), h)
            if ct.sum(h) >= 3 * 128:
                break

    x, out = np.ones((3, 128), f32), empty(3, 128, dtype=f32)
    run(place, kernel, (1,), (x, out, 99))
    assert np.array_equal(out, x.cumsum(0))


@pytest.mark.parametrize("place", HOPPER)
def test_an_update_in_place(place):
    x, flags = normal(20, 128, dtype=f32), empty(2, dtype=np.int32)
    expected = x[:-1].cumsum(0)
    assert "into registers" in alone(looping(in_place), (x, flags)).report
    run(place, looping(in_place), (1,), (x, flags))
    assert np.allclose(x[:-1], expected, atol=1e-5)


def summing(index, shape, is_repeated=False):
    @ct.kernel
    def kernel(x, out, n: int):
        total = ct.zeros(shape, ct.float32)
        for _ in range(n if is_repeated else 1):
            for i in range(n):
                total += ct.load(x, index(ct.bid(0), i), shape)
        ct.store(out, (ct.bid(0), 0), total)

    return kernel


KINDS = {
    "down narrow columns": (summing(lambda block, i: (i, block), ROW), "loaded 8 iterations ahead"),
    "down wide columns": (summing(lambda block, i: (i, block), (1, 1024)), "loaded 2 iterations ahead"),
    "down very wide columns": (summing(lambda block, i: (i, block), (1, 4096)), "its tiles are too large"),
    "along a row": (summing(lambda block, i: (block, i), ROW), "it may be short"),
    "through a window": (summing(lambda block, i: (block + i, 0), ROW), "it may be short"),
    "over what all blocks load": (summing(lambda block, i: (i, 0), ROW), "it may be short"),
    "within another loop": (summing(lambda block, i: (i, block), ROW, is_repeated=True), "it may be short"),
}


@pytest.mark.parametrize("name", KINDS)
def test_the_kind_of_loop_decides(name):
    kernel, expected = KINDS[name]
    assert expected in alone(kernel, (empty(8, 4096, dtype=f32), empty(8, 4096, dtype=f32), 5)).report


def test_a_realigned_load_stays():
    @ct.kernel
    def kernel(x, out):
        h = ct.zeros((1, 2048), ct.uint8)
        for t in range(x.shape[0]):
            h ^= ct.load(x, (t, ct.bid(0)), (1, 2048))
            ct.store(out, (t, ct.bid(0)), h)

    report = alone(kernel, (empty(8, 4099, dtype=np.uint8), empty(8, 4096, dtype=np.uint8))).report
    assert "a realigned load" in report and "into registers" not in report


def test_l2_is_not_asked_for_what_is_loaded_ahead():
    args = empty(8, 4096, dtype=f32), empty(8, 4096, dtype=f32), 5
    for name, asks in ("down wide columns", False), ("down very wide columns", True):
        lowered = lower(tile_ir(KINDS[name][0], args), TARGET)
        assert any(isinstance(op, g.Prefetch) for op in lowered.module.body.walk()) == asks
        assert any("L2" in decision.text for decision in lowered.kernel.decisions) == asks


def test_the_blocks_that_a_hint_asks_for_keep_their_room():
    kernel, _, args, *_ = recurring()
    assert "no registers" in alone(kernel.replace_hints(occupancy=16, num_worker_warps=4), args).report
