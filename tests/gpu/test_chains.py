"""Two matmuls with arithmetic between them: their transposition, their exponentials, and operands that they share."""

import numpy as np
import pytest
from gpu.ir_text import run_tile_pass, text_before
from gpu.running import HOPPER, empty, normal, run
from gpu.test_handshakes import signs
from gpu.test_workloads import check

import tilewright as ct
from tilewright.gpu.passes.budget import Budget
from tilewright.gpu.tiling.cut_depths import cut_depths
from tilewright.gpu.tiling.exponentials import shorten_exponentials
from tilewright.gpu.tiling.transpose_chains import transpose_chains

f32, f64 = np.float32, np.float64


@ct.kernel
def attend_by_columns(q, k, v, out, totals, QUERIES: ct.Constant[int], LEAKS: ct.Constant[bool]):
    """Keys count the rows of the scores. Every second tile of keys has a bias, and there is no running maximum."""
    query = ct.load(q, (0, 0), (QUERIES, 32))
    total, acc = ct.zeros((1, QUERIES), ct.float32), ct.zeros((64, QUERIES), ct.float32)
    for n in range(k.shape[0] // 128):
        score = ct.mma(ct.load(k, (n, 0), (128, 32)), query.T, ct.zeros((128, QUERIES), ct.float32)) / 8
        if n % 2:
            score = score - ct.cumsum(ct.abs(score), 0) / 64
        weight = ct.exp(score)
        total += ct.max(weight, 0, keepdims=True) if LEAKS else ct.sum(weight, 0, keepdims=True)
        acc = ct.mma(ct.load(v, (n, 0), (128, 64)).T, weight.astype(v.dtype), acc)
    ct.store(out, (0, 0), acc / total)
    ct.store(totals, (0, 0), total)


def keys_as_rows(queries=64, leaks=False):
    q, k, v = normal(queries, 32), normal(256, 32, seed=1), normal(256, 64, seed=2)
    out, totals = empty(64, queries, dtype=f32), empty(1, queries, dtype=f32)
    score = k.astype(f64) @ q.astype(f64).T / 8
    score[128:] -= np.cumsum(abs(score[128:]), 0) / 64
    expected = v.astype(f64).T @ np.exp(score) / np.exp(score).sum(0)
    return attend_by_columns, (1,), (q, k, v, out, totals, queries, leaks), out, expected, 5e-3


def after(a_pass, *options):
    kernel, _, args, *_ = keys_as_rows(*options)
    return run_tile_pass(a_pass, text_before(a_pass, kernel, args))


def test_the_weights_become_the_left_operand():
    assert after(transpose_chains).has_in_order("""
        f32[64x1]… = for
        f32[64x128] = mma %query
        scan…axis=1
        f32[64x1] = reduce…axis=1
        f16[64x128] = cast
        f32[64x64] = mma
    """)


def test_queries_that_are_too_few_for_wgmma_stay_columns():
    assert not after(transpose_chains, 16).report


@pytest.mark.parametrize("place", HOPPER)
def test_a_transposed_chain_may_have_any_sides(place):
    check(place, lambda: keys_as_rows(80))


def test_an_exponential_is_shortened_only_if_nothing_sees_its_last_bits():
    assert "map exp " not in after(shorten_exponentials).text
    assert "map exp " in after(shorten_exponentials, 64, True).text


@ct.kernel
def sum_exponentials(x, nothing, sums, out):
    zeros = ct.load(nothing, (0, 0), (64, 64))
    weight = ct.exp(ct.mma(zeros, zeros, ct.load(x, (0, 0), (64, 64))))
    ct.store(sums, 0, ct.sum(weight, 1))
    ct.store(out, (0, 0), ct.mma(weight.astype(zeros.dtype), zeros, ct.zeros((64, 64), ct.float32)))


@pytest.mark.parametrize("place", HOPPER)
def test_a_short_exponential_has_16_bits_over_the_whole_range(place):
    x, sums = np.full((64, 64), -np.inf, f32), empty(64, dtype=f32)
    x[:, 0] = [-np.inf, np.inf, np.nan, -1e30, 89, *np.linspace(-103, 88.7, 59)]
    args = x, np.zeros((64, 64), np.float16), sums, empty(64, 64, dtype=f32)
    assert run_tile_pass(shorten_exponentials, text_before(shorten_exponentials, sum_exponentials, args)).report
    run(place, sum_exponentials, (1,), args)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(sums, np.exp(x[:, 0].astype(f64)).astype(f32), rtol=2**-16, atol=2**-149)


@ct.kernel
def keys_as_values(q, k, out):
    acc, query = ct.zeros((128, 32), ct.float32), ct.load(q, (0, 0), (128, 32))
    for n in range(k.shape[0] // 32):
        key, zeros = ct.load(k, (n, 0), (32, 32)), ct.zeros((128, 32), ct.float32)
        part = ct.mma(ct.mma(query, key.transpose(), zeros).astype(k.dtype), key, zeros)
        acc += part * part
    ct.store(out, (0, 0), acc)


def test_no_warpgroup_keeps_its_turn_while_it_waits_for_the_only_stage(monkeypatch):
    monkeypatch.setattr(Budget, "_stages", lambda self, *_: dict.fromkeys(self.loop_depths, 1))
    q, k, out = signs(128, 32), signs(64, 32), empty(128, 32, dtype=np.float32)
    run("sim sm_90", keys_as_values, (1,), (q, k, out))
    assert (out == sum((q @ key.T @ key).astype(np.float32) ** 2 for key in k.reshape(2, 32, 32))).all()


@ct.kernel
def keys_hold_the_values(q, cache, out, FEATURES: ct.Constant[int], START: ct.Constant[int]):
    query, acc = ct.load(q, (0, 0), (64, FEATURES)), ct.zeros((64, 64), ct.float32)
    for n in range(cache.shape[2] // 48):
        key = ct.load(cache, (0, 0, n), (1, FEATURES, 48), padding_mode=ct.PaddingMode.ZERO).reshape((FEATURES, 48))
        weight = ct.tanh(ct.mma(query, key, ct.zeros((64, 48), ct.float32)) / 16)
        acc = ct.mma(weight.astype(q.dtype), key.T[:, START : START + 64], acc)
    ct.store(out, (0, 0), acc)


def latent(features, start):
    """The cache is a few features short, so the last part is padded."""
    q, cache, out = normal(64, features), normal(1, features - 8, 96), empty(64, 64, dtype=f32)
    keys = np.pad(cache[0].astype(f64), ((0, 8), (0, 0)))
    expected = np.tanh(q.astype(f64) @ keys / 16) @ keys.T[:, start : start + 64]
    return keys_hold_the_values, (1,), (q, cache, out, features, start), out, expected, 5e-3


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("features", "start", "matmuls"), [(80, 0, 3), (128, 64, 3), (160, 64, 4)])
def test_values_that_are_part_of_the_keys_are_loaded_once(features, start, matmuls, place):
    result = run_tile_pass(cut_depths, text_before(cut_depths, keys_hold_the_values, latent(features, start)[2]))
    assert (result.count("mma"), result.count("load"), result.count("extract")) == (matmuls, 2 * matmuls - 2, 0)
    check(place, lambda: latent(features, start))
