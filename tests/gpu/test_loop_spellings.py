"""A wgmma stays in flight from one iteration into the next, however the loop is spelled."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import run_pass, run_tile_pass, text_before, tile_ir
from gpu.running import HOPPER, run
from gpu.test_handshakes import report, signs
from gpu.test_workloads import check

import tilewright as ct
from tilewright.core.errors import TileInternalError
from tilewright.gpu.compile import lower
from tilewright.gpu.ir import ops as g
from tilewright.gpu.passes.allocate import allocate
from tilewright.gpu.passes.schedule_waits import schedule_waits
from tilewright.gpu.tiling.count_loops import count_loops
from tilewright.gpu.verify import verify
from tilewright.ir.control import If

SPELLINGS = ["while", "break", "continue", "break after", "if"]


def operands(a, b, k, rows):
    return ct.load(a, (0, k), (rows, 32), latency=1), ct.load(b, (k, 0), (32, 32), latency=1)


def step(a, b, k, acc, chained):
    left, right = operands(a, b, k, acc.shape[0])
    if chained:
        left = ct.mma(left, right, ct.zeros(acc.shape, ct.float32)).astype(a.dtype)
    return ct.mma(left, right, acc)


@ct.kernel
def masked_sum(a, b, wanted, out, how: ct.Constant, rows: ct.Constant, chained: ct.Constant):
    """Each block has a row of `wanted`, which says which steps to take or where to stop."""
    acc, me = ct.full((rows, 32), 1, ct.float32), ct.bid(0)
    if how == "while":
        k = 0
        while ct.load(wanted, (me, k), (), padding_mode=ct.PaddingMode.ZERO):
            acc, k = step(a, b, k, acc, chained), k + 1
    elif how == "if":
        for k in range(wanted.shape[1]):
            left, right = operands(a, b, k, rows)
            if ct.load(wanted, (me, k), ()):
                acc = ct.mma(left, right, acc)
    else:
        for k in range(wanted.shape[1]):
            if how == "break" and not ct.load(wanted, (me, k), ()):
                break
            if how == "continue" and not ct.load(wanted, (me, k), ()):
                continue
            acc = step(a, b, k, acc, chained)
            if how == "break after" and not ct.load(wanted, (me, k), ()):
                break
    ct.store(out, (me, 0), acc)


def arguments(how, rows=64, chained=False):
    wanted = np.array([[1, 1, 1, 1, 1, 0, 1], [0] * 7, [1, 0, 0, 1, 0, 1, 1]], np.int32)
    return signs(rows, 224), signs(224, 32), wanted, signs(3 * rows, 32, dtype="f"), how, rows, chained


def masked(how="if", chained=False):
    a, b, wanted, out, *_ = args = arguments(how, 128 if chained else 64, chained)
    taken = wanted if how in ("continue", "if") else wanted.cumprod(1)
    if how == "break after":
        taken = np.pad(taken, ((0, 0), (1, 0)), constant_values=1)[:, :-1]
    lefts, rights = a.astype("f").reshape(-1, 7, 32).swapaxes(0, 1), b.astype("f").reshape(7, 32, 32)
    terms = lefts @ rights @ rights if chained else lefts @ rights
    return masked_sum, (3,), args, out, 1 + np.tensordot(taken, terms, 1).reshape(out.shape), 0


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("how", "chained"), [*((how, False) for how in SPELLINGS), ("continue", True)])
def test_the_sum_is_right_whichever_iterations_run(place, how, chained):
    check(place, lambda: masked(how, chained))


@pytest.mark.parametrize("how", SPELLINGS)
def test_the_wgmma_stays_in_flight(how):
    result = run_pass(schedule_waits, text_before(schedule_waits, masked_sum, arguments(how)))
    assert result.has_in_order("g.wgmma %\ng.wgmma_wait 1\ng.release %pipe %held\ng.wgmma_wait 0")


def test_warpgroups_take_turns_under_a_branch():
    assert "take turns" in report(masked_sum, arguments("break", 128, chained=True))


def test_the_verifier_sees_a_stage_that_a_skipped_iteration_loses():
    module = run_pass(allocate, text_before(allocate, masked_sum, arguments("continue"))).module
    *_, branch = (op for op in module.partitions[0].walk() if isinstance(op, If))
    no_stage = next(op for op in module.body.walk() if isinstance(op, g.NoStage))
    skipping = min(branch.regions(), key=lambda arm: len(arm.ops)).ops[-1]
    skipping.values = (*skipping.values[:-1], no_stage.result)
    with pytest.raises(TileInternalError, match="must hand on what is in use"):
        verify(module)


@pytest.mark.parametrize("how", ["while", "continue"])
def test_ptxas_does_not_serialise_it(how):
    pytest.importorskip("cuda.bindings")
    from tilewright.backends.cuda import nvrtc, source

    kernel = lower(tile_ir(masked_sum, arguments(how, 128, chained=how == "while")), TARGET).kernel
    assert not nvrtc.compile(source.emit(kernel), TARGET).diagnostics


@ct.kernel
def asserting(a, b, out):
    ct.assert_(a.shape[1] > 0)
    acc = ct.zeros((256, 256), ct.float32)
    for k in range(a.shape[1] // 64):
        acc = ct.mma(ct.load(a, (0, k), (256, 64)), ct.load(b, (k, 0), (64, 256)), acc)
    ct.assert_(acc < 1e9)
    ct.store(out, (0, 0), acc)


def test_an_assertion_prevents_neither_strip_mining_nor_wgmma():
    said = report(asserting, (signs(256, 64), signs(64, 256), signs(256, 256, dtype="f")))
    assert "runs in 2 parts" in said and "matmul by wgmma" in said and "a kernel that makes a call" in said


@ct.kernel
def divide_while_multiplying(a, b, numbers, divisors, out, product):
    acc, divisor = ct.zeros((64, 32), ct.float32), ct.load(divisors, ct.bid(0), ())
    for k in range(numbers.shape[0]):
        acc = ct.mma(ct.load(a, (0, 0), (64, 32)), ct.load(b, (0, 0), (32, 32)), acc)
        ct.store(out, (0, ct.bid(0), k), (ct.load(numbers, k, ()) // divisor).astype(out.dtype))
        ct.store(out, (1, ct.bid(0), k), (ct.load(numbers, k, ()) % divisor).astype(out.dtype))
    ct.store(product, (ct.bid(0), 0), acc)


def divisions():
    least, most = -(2**31), 2**31 - 1
    numbers, divisors = np.int32([least, -7, -1, 0, 6, 7, most]), np.int32([[least], [-7], [1], [3], [most]])
    out, expected = np.zeros((2, 5, 7)), np.array(np.divmod(numbers, divisors))
    args = signs(64, 32), signs(32, 32), numbers, divisors[:, 0], out, signs(320, 32, dtype="f")
    return divide_while_multiplying, (5,), args, out, expected, 0


@pytest.mark.parametrize("place", HOPPER)
def test_a_division_by_a_reciprocal_is_exact(place):
    kernel, _, args, out, expected, _ = divisions()
    run(place, kernel, (5,), args)
    assert (out == expected).all() and "divides by a reciprocal" in report(kernel, args)


@ct.kernel
def count_while(x, out, start, stop):
    k, total = start, ct.zeros((32,), ct.float32)
    while k < stop:
        total += ct.load(x, (k, 0), (1, 32)).reshape((32,))
        k += 1
    ct.store(out, 0, total + k)


def counting(start=1, stop=4):
    x, out = signs(4, 32, dtype="f"), signs(32, dtype="f")
    return count_while, (1,), (x, out, start, stop), out, x[start:stop].sum(0) + max(start, stop), 0


@pytest.mark.parametrize("bounds", [(1, 4), (3, 2)])
def test_a_while_loop_that_counts_becomes_a_for_and_keeps_its_counter(bounds):
    kernel, _, args, *_ = counting(*bounds)
    result = run_tile_pass(count_loops, text_before(count_loops, kernel, args))
    assert (result.count("for"), result.count("loop")) == (1, 0)
    check("sim sm_90", lambda: counting(*bounds))


@ct.kernel
def rotate(x, rotation, out):
    tile = ct.load(x, (ct.bid(0), 0), (128, 32))
    ct.store(out, (ct.bid(0), 0), ct.mma(tile, ct.load(rotation, (0, 0), (32, 32)), ct.zeros((128, 32), ct.float32)))


def test_without_a_loop_small_tiles_are_loaded_many_blocks_ahead():
    assert "a pipeline of 8 stages" in report(rotate, (signs(256, 32), signs(32, 32), signs(256, 32, dtype="f")))
