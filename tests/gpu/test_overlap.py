"""Wgmmas that overlap the work of threads, which prepare their operands or add up their results."""

import ml_dtypes
import numpy as np
import pytest
from gpu.ir_text import run_pass, text_before
from gpu.running import HOPPER, empty
from gpu.test_packed import assert_same_bits, whole_numbers

import tilewright as ct
from tilewright.core.errors import TileInternalError
from tilewright.gpu.ir.text import parse_module
from tilewright.gpu.passes.pingpong import pingpong
from tilewright.gpu.passes.schedule_waits import schedule_waits
from tilewright.gpu.verify import verify

How = ct.Constant[str]
f32, fp8 = np.float32, ml_dtypes.float8_e4m3fn


def scheduled(kernel, args):
    return run_pass(schedule_waits, text_before(schedule_waits, kernel, args))


# ---- Left operands in registers


@ct.kernel
def prepared(a, b, out, how: How):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(a.shape[1] // 64):
        left = ct.cat((ct.load(a, (0, 2 * k), (64, 32)), ct.load(a, (0, 2 * k + 1), (64, 32))), 1)
        if how == "scaled":
            left *= 3
        elif how == "masked":
            left *= (ct.arange(64, dtype=ct.int32) < 9).astype(a.dtype)
        acc = ct.mma(left, ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)


def prepared_arguments(how="scaled"):
    return whole_numbers(64, 192), whole_numbers(192, 64), empty(64, 64, dtype=f32), how


def prepared_case():
    a, b, out, _ = args = prepared_arguments()
    return prepared, (1,), args, out, 3 * a.astype(np.float64) @ b.astype(np.float64), 0


def test_the_wait_stands_before_the_last_step_of_the_next_operand():
    result = scheduled(prepared, prepared_arguments())
    assert result.has_in_order("""
        g.shared_load
        cat
        g.wgmma_wait 0 accumulators=[%acc…, %
        g.release…%held
        map mul
        g.wgmma %
        yield
    """)
    assert result.count("g.wgmma_wait") == 2  # the other follows the loop


@pytest.mark.parametrize("how", ["joined", "masked"])
def test_a_last_step_that_may_be_a_mere_copy_is_not_relied_on(how):
    result = scheduled(prepared, prepared_arguments(how))
    assert result.has_in_order("g.shared_load\ng.wgmma %\ng.wgmma_wait 0\nyield")
    assert "moved straight into the registers" in result.report


def test_the_verifier_finds_an_operand_that_is_written_too_early():
    lines = scheduled(prepared, prepared_arguments()).text.splitlines()
    wait = next(i for i, line in enumerate(lines) if "g.wgmma_wait" in line)
    step = next(i for i in range(wait, len(lines)) if "map mul" in lines[i])
    before = lines[wait].rstrip("]").split(", ")[-1]
    after = lines[wait].split(" = ")[0].split(", ")[-1].split(":")[0]
    between = lines[wait + 1 : step]
    constants = [line for line in between if "constant" in line]
    moved = [*constants, lines[step].replace(after, before), lines[wait], *(x for x in between if x not in constants)]
    with pytest.raises(TileInternalError, match="a left operand is written while"):
        verify(parse_module("\n".join([*lines[:wait], *moved, *lines[step + 1 :]])))


@ct.kernel
def with_a_narrow_matmul(a, b, out):
    wide, narrow = ct.zeros((64, 64), ct.float32), ct.zeros((64, 16), ct.float32)
    for k in range(a.shape[1] // 64):
        left = ct.load(a, (0, k), (64, 64))
        wide = ct.mma(left, ct.load(b, (k, 0), (64, 64)), wide)
        narrow = ct.mma(left, ct.load(b, (k, 4), (64, 16)), narrow)
    ct.store(out, (0, 0), wide)
    ct.store(out, (0, 4), narrow)


@pytest.mark.parametrize("place", HOPPER)
def test_stages_are_released_before_a_narrow_matmul_is_issued(place):
    args = whole_numbers(64, 192), whole_numbers(192, 80), (out := empty(64, 80, dtype=f32))
    assert scheduled(with_a_narrow_matmul, args).has_in_order("g.wgmma %\ng.wgmma_wait 1\ng.release\ng.wgmma %\nyield")
    assert_same_bits(place, with_a_narrow_matmul, args, out)


# ---- Chains in float8


@ct.kernel
def chain_in_float8(q, k, v, out, steps):
    query, acc = ct.load(q, (0, 0), (128, 32)), ct.zeros((128, 32), ct.float32)
    for n in range(steps):
        scores = ct.mma(query, ct.load(k, (n, 0), (32, 32)).transpose(), ct.zeros((128, 32), ct.float32))
        weights, decay = (scores % 4).astype(v.dtype), ct.max(scores, 1, keepdims=True) % 3 - 1
        values = ct.load(v, (0, n), (32, 32)).transpose()
        acc = ct.mma(weights, values, acc * decay)
    ct.store(out, (0, 0), acc + 1)


def chain_arguments():
    q, k, v = (whole_numbers(*shape, dtype=fp8) for shape in ((128, 32), (96, 32), (32, 96)))
    return q, k, v, empty(128, 32, dtype=f32), 3


def test_the_weights_are_shuffled_before_the_values_are_waited_for():
    assert scheduled(chain_in_float8, chain_arguments()).has_in_order("e4m3…cast\ng.convert_layout\ng.wait\ng.wgmma %")


def test_a_sum_within_its_iteration_takes_no_second_turn():
    result = run_pass(pingpong, text_before(pingpong, chain_in_float8, chain_arguments()))
    assert result.count("g.take_turn") == 3  # before the loop, in it, and at the kernel's end


@pytest.mark.parametrize("place", HOPPER)
def test_a_chain_in_float8_gives_the_interpreters_sums(place):
    args = chain_arguments()
    assert_same_bits(place, chain_in_float8, args, args[3])
