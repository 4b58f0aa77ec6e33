"""What follows a matmul loop: its loads run ahead, and it overlaps the next tile."""

import numpy as np
import pytest
from gpu.ir_text import run_pass, text_before, tile_ir
from gpu.running import HOPPER, empty, normal, run

import tilewright as ct
from tilewright.core.target import Target
from tilewright.gpu.compile import lower
from tilewright.gpu.passes.report_hints import report_hints
from tilewright.gpu.passes.stagger import stagger

Int, ZERO, f32 = ct.Constant[int], ct.PaddingMode.ZERO, np.float32


def tile_of_matmul(a, b, i, TM, TN):
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 32)):
        left = ct.load(a, (i, k), (TM, 32), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b, (k, 0), (32, TN), padding_mode=ZERO), acc)
    return acc


@ct.kernel
def add_residual(a, b, bias, residual, out, TM: Int, TN: Int):
    i = ct.bid(0)
    x = ct.maximum(tile_of_matmul(a, b, i, TM, TN) + ct.load(bias, 0, TN), 0)
    ct.store(out, (i, 0), (x + ct.load(residual, (i, 0), (TM, TN))).astype(out.dtype))


@ct.kernel
def accumulate(a, b, out, TM: Int, TN: Int):
    old = ct.load(out, (ct.bid(0), 0), (TM, TN))
    ct.store(out, (ct.bid(0), 0), (old + tile_of_matmul(a, b, ct.bid(0), TM, TN)).astype(out.dtype))


@ct.kernel
def accumulate_all(a, b, out, TM: Int, TN: Int):
    for i in range(ct.cdiv(out.shape[0], TM)):
        acc = tile_of_matmul(a, b, i, TM, TN)
        ct.store(out, (i, 0), (acc + ct.load(out, (i, 0), (TM, TN))).astype(out.dtype))


@ct.kernel
def normalise(a, b, out):
    acc = tile_of_matmul(a, b, ct.bid(0), 128, 64)
    ct.store(out, (ct.bid(0), 0), (acc / ct.max(acc)).astype(out.dtype))


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact."""
    array = normal(*shape, dtype=np.float16, seed=seed)
    return np.round(array, out=array)


def residual(tm=128, tn=128, rows=128, k=32, **hints):
    a, b, bias, old = whole(rows, k), whole(k, tn), whole(tn), whole(rows, tn, seed=1)
    out, expected = empty(rows, tn, dtype=np.float16), np.maximum(a.astype(f32) @ b + bias, 0) + old
    return add_residual.replace_hints(**hints), (ct.cdiv(rows, tm),), (a, b, bias, old, out, tm, tn), out, expected, 0


def lowered(kernel, args, a_pass=report_hints):
    return run_pass(a_pass, text_before(a_pass, kernel, args))


def report(kernel, args):
    return "\n".join(decision.text for decision in lower(tile_ir(kernel, args), Target(90)).kernel.decisions)


def test_a_residual_and_its_bias_come_in_one_stage():
    kernel, _, args, *_ = residual(128, 256)
    result = lowered(kernel, args)
    assert [(each.for_epilogue, each.stages > 1) for each in result.module.pipelines] == [(False, True), (True, False)]
    assert result.text.count("evict_first") == 1
    assert result.count("g.load") == 0 and result.has_in_order("g.wait %pipe.1\ng.tma_store")


def test_ptxas_takes_the_hint_that_a_residual_is_read_once():
    kernel, _, args, *_ = residual(64, 64, rows=64)
    assert "L2::evict_first" in ct.explain(kernel, args, gpu_code="sm_90").ptx


def test_accumulating_in_place_loads_and_stores_by_tma_without_fences():
    result = lowered(accumulate, (whole(128, 32), whole(32, 64), whole(128, 64), 128, 64))
    assert (result.count("g.tma_load"), result.count("g.tma_store"), result.count("g.barrier")) == (3, 1, 0)


def test_a_tile_that_an_earlier_iteration_may_have_stored_is_not_loaded_ahead():
    args = whole(128, 32), whole(32, 64), whole(128, 64), 64, 64
    assert "start late on the next tile" in report(accumulate_all, args)


def test_a_tile_that_would_starve_the_operands_is_not_loaded_ahead():
    kernel, _, (a, b, bias, _, *rest), *_ = residual(128, 256)
    assert "too few stages" in report(kernel, (a, b, bias, empty(128, 256, dtype=np.float64), *rest))


def test_the_second_warpgroup_stands_aside_near_the_end_of_the_loop():
    kernel, _, args, *_ = residual()
    assert lowered(kernel, args, stagger).has_in_order("""
        = for
        g.take_turn only=1 when=
        g.wgmma
        yield
        g.give_turn only=0 when=
        g.wgmma_wait 0
    """)


def test_warpgroups_that_meet_in_the_epilogue_are_not_staggered():
    result = lowered(normalise, (whole(128, 32), whole(32, 64), whole(128, 64)), stagger)
    assert result.count("g.take_turn") == 0 and "meet at a barrier" in result.report


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(
    "case",
    [
        {"tn": 64, "rows": 600, "k": 288},  # each resident block staggers several tiles, of which one is ragged
        {"tn": 64, "rows": 384, "k": 288, "num_ctas": 2},  # with an odd block out
        {"tm": 192, "tn": 96, "rows": 192},
        {"tm": 64, "tn": 128, "rows": 64, "k": 0},
    ],
    ids=str,
)
def test_the_result_is_exact(case, place):
    kernel, grid, args, out, expected, _ = residual(**case)
    run(place, kernel, grid, args)
    assert (out == expected).all()


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("kernel", "blocks"), [(accumulate, 3), (accumulate_all, 1)])
def test_accumulating_in_place_is_exact(kernel, blocks, place):
    a, b, out = whole(384, 32), whole(32, 64), whole(384, 64, seed=1)
    expected = a.astype(f32) @ b + out
    run(place, kernel, (blocks,), (a, b, out, 128, 64))
    assert (out == expected).all()


@ct.kernel
def follow_the_weights(a, b, weights, residual, out):
    row = 0
    for i in range(weights.shape[0]):
        acc, scales = tile_of_matmul(a, b, row, 64, 64), ct.load(weights, (i, 0), (1, 64))
        ct.store(out, (i, 0), acc * scales + ct.load(residual, (i, 0), (64, 64)))
        row = ct.argmax(scales) % 2


def test_a_row_that_the_producer_needs_for_an_address_stays_out_of_the_stage():
    a, b, old, out = whole(128, 32), whole(32, 64), whole(128, 64), empty(128, 64, dtype=f32)
    weights = empty(2, 64, dtype=f32)
    weights[...] = np.arange(64)
    run("sim sm_90", follow_the_weights, (1,), (a, b, weights, old, out))
    assert (out == a.astype(f32) @ b * weights[0] + old).all()


@ct.kernel
def rotate(a, b, cos, sin, out, TN: Int):
    """A projection into heads of 128, and their rotary embedding."""
    heads = tile_of_matmul(a, b, 0, 128, TN).reshape((128, TN // 128, 128))
    c, s = ct.load(cos, (0, 0), (128, 64))[:, None, :], ct.load(sin, (0, 0), (128, 64))[:, None, :]
    x, y = heads[:, :, :64], heads[:, :, 64:]
    ct.store(out, (0, 0), ct.cat((x * c - y * s, y * c + x * s), 2).reshape((128, TN)).astype(out.dtype))


def rotate_arguments(tn):
    cos, sin = (np.round(normal(128, 64, dtype=f32, seed=seed)) for seed in (1, 2))
    return whole(128, 64), whole(64, tn), cos, sin, empty(128, tn, dtype=np.float16), tn


def test_an_accumulator_that_is_cut_and_joined_stays_in_its_threads():
    result = lowered(rotate, rotate_arguments(256))
    assert result.count("g.wgmma") and result.count("g.tma_store") and not result.count("g.convert_layout")
    assert "parts" not in report(rotate, rotate_arguments(256))


def test_the_estimate_sees_no_spill_in_a_chain_of_elementwise_steps():
    estimate = ct.explain(rotate, rotate_arguments(256), "sm_90", grid=(1024,)).estimate
    assert estimate.microseconds > 0 and not any("spills" in str(each) for each in estimate.advice)


@pytest.mark.parametrize("place", HOPPER)
def test_a_rotary_epilogue_is_right(place):
    a, b, cos, sin, out, _ = args = rotate_arguments(128)
    run(place, rotate, (1,), args)
    x, y = np.split(a.astype(f32) @ b, 2, axis=1)
    np.testing.assert_array_equal(out, np.hstack([x * cos - y * sin, y * cos + x * sin]).astype(np.float16))


@ct.kernel
def gate_and_sum_columns(a, b, gate, out, sums):
    acc = ct.zeros((128, 256), ct.float32)
    for k in range(a.shape[1] // 64):
        acc = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(b, (k, 0), (64, 256)), acc)
    gated = acc * ct.load(gate, (0, 0), (128, 256))
    ct.store(out, (0, 0), gated.astype(out.dtype))
    ct.store(sums, 0, ct.sum(gated, axis=0))


def test_an_epilogues_tile_leaves_room_for_its_reduction_and_three_stages():
    args = whole(128, 128), whole(128, 256), whole(128, 256), whole(128, 256), empty(256, dtype=f32)
    assert lowered(gate_and_sum_columns, args).module.pipelines[0].stages >= 3
