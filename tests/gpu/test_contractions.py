"""Matmuls that are written as a broadcast and a reduction."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from gpu.ir_text import run_tile_pass, text_before
from gpu.running import HOPPER, bf16, empty, normal, run
from gpu.test_workloads import check

import tilewright as ct
from tilewright.gpu.tiling.contractions import find_contractions
from tilewright.gpu.tiling.merge_k_tiles import merge_k_tiles

f32, f64 = np.float32, np.float64


@ct.kernel
def shortest_paths(a, b, out):
    acc = ct.full((32, 64), np.inf, ct.float32)
    for k in range(a.shape[1] // 8):
        left, right = ct.load(a, (0, k), (32, 8)), ct.load(b, (k, 0), (8, 64))
        acc = ct.minimum(acc, ct.min(left[:, :, None] + right[None], axis=1))
    ct.store(out, (0, 0), acc)


def min_plus(depth=24):
    a, b, out = normal(32, depth, dtype=f32), normal(depth, 64, dtype=f32), empty(32, 64, dtype=f32)
    return shortest_paths, (1,), (a, b, out), out, (a[:, :, None] + b).min(1), 0


@ct.kernel
def pairwise_distances(x, y, out, scale):
    points, others = (ct.load(x, (0, 0), (32, 16)).astype(ct.float32), ct.load(y, (0, 0), (48, 16)).astype(ct.float32))
    ct.store(out, (0, 0), ct.sum(ct.abs(others[None] - points[:, None] * scale), axis=2))


def distances(dtype):
    x, y, out = normal(32, 16, dtype=dtype), normal(48, 16, dtype=dtype), empty(32, 48, dtype=f32)
    return pairwise_distances, (1,), (x, y, out, 0.5), out, abs(y.astype(f64) - x.astype(f64)[:, None] / 2).sum(2), 1e-6


@ct.kernel
def batched_matches(a, b, out):
    left, right = ct.load(a, (0, 0, 0), (4, 32, 2)), ct.load(b, (0, 0, 0), (4, 2, 16))
    ct.store(out, (0, 0, 0), ct.sum((left[:, :, :, None] == right[:, None]).astype(ct.int32), axis=0))


def matches():
    a, b = ((normal(*shape, dtype=f32) * 2).astype(np.int8) for shape in ((4, 32, 2), (4, 2, 16)))
    out = empty(32, 2, 16, dtype=np.int32)
    return batched_matches, (1,), (a, b, out), out, (a[..., None] == b[:, None]).sum(0), 0


@ct.kernel
def least_products(a, b, out):
    left, right = ct.load(a, (0, 0), (24, 12)), ct.load(b, (0, 0), (12, 40))
    ct.store(out, (0, 0), ct.min(left[:, :, None] * right[None], axis=1))


def odd_depth():
    a, b, out = abs(normal(24, 16, dtype=f32)), abs(normal(16, 40, dtype=f32)), empty(24, 40, dtype=f32)
    a[:, 12:] = 0
    return least_products, (1,), (a, b, out), out, (a[:, :12, None] * b[:12]).min(1), 0


CASES = {
    "a depth of 12": odd_depth,
    "min-plus": min_plus,
    "distances": partial(distances, f32),
    "distances in bfloat16": partial(distances, bf16),
    "matches, with a batch in the middle": matches,
}


def contracted(kernel, args):
    return run_tile_pass(find_contractions, text_before(find_contractions, kernel, args))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_the_reduction_becomes_a_contraction(name, place):
    check(place, CASES[name], start=0)
    kernel, _, args, *_ = CASES[name]()
    result = contracted(kernel, args)
    assert (result.count("contract"), result.count("reduce")) == (1, 0)


@pytest.mark.parametrize("place", HOPPER)
def test_shallow_tiles_are_merged_and_the_rest_follows(place):
    deep = partial(min_plus, depth=9 * 8)
    check(place, deep)
    kernel, _, args, *_ = deep()
    assert run_tile_pass(merge_k_tiles, text_before(merge_k_tiles, kernel, args)).has_in_order("""
        f32[32x32] = load … steps=[32, 32]
        f32[32x64] = load … steps=[32, 64]
        f32[32x8] = load … steps=[32, 8]
    """)


def test_a_running_total_is_the_accumulator():
    kernel, _, args, *_ = min_plus()
    assert contracted(kernel, args).has_in_order("""
        contract %left %right %acc.1
        yield
        yield [%acc.2]
    """)


@pytest.mark.parametrize("place", HOPPER)
def test_a_minimum_of_nothing_but_nans_stays_one(place):
    @ct.kernel
    def least_sums(a, b, out):
        ct.store(out, (0, 0), ct.min(ct.load(a, (0, 0), (32, 2))[:, :, None] + ct.load(b, (0, 0), (2, 32)), axis=1))

    a, b, out = normal(32, 2, dtype=f32), normal(2, 32, dtype=f32), empty(32, 32, dtype=f32)
    a[0], a[1, 0] = np.nan, np.nan
    run(place, least_sums, (1,), (a, b, out))
    np.testing.assert_array_equal(out, np.fmin.reduce(a[:, :, None] + b, axis=1))
    assert contracted(least_sums, (a, b, out)).count("contract") == 1


@ct.kernel
def sum_of_remainders(a, b, out):
    acc = ct.zeros((32, 32), ct.int32)
    for k in range(a.shape[1] // 8):
        acc += ct.sum(ct.load(a, (0, k), (32, 8))[:, :, None] % ct.load(b, (k, 0), (8, 32))[None], axis=1)
    ct.store(out, (0, 0), acc)


def test_an_element_of_an_operand_is_no_invariant_divisor():
    a, b, out = empty(32, 8, dtype=np.int32), empty(8, 32, dtype=np.int32), empty(32, 32, dtype=np.int32)
    a.flat, b.flat = np.arange(256) - 100, np.arange(256) % 7 + 1
    run("sim sm_90", sum_of_remainders, (1,), (a, b, out))
    assert (out == (a[:, :, None] % b).sum(1)).all()


@ct.kernel
def repeated_row_times(row, b, out):
    acc = ct.zeros((48, 64), ct.float32)
    for k in range(row.shape[1] // 4):
        acc = ct.mma(ct.broadcast_to(ct.load(row, (0, k), (1, 4)), (48, 4)), ct.load(b, (k, 0), (4, 64)), acc)
    ct.store(out, (0, 0), acc)


def test_a_padded_matmul_of_unpadded_loads_sums_all_of_its_depth():
    row, b, out = normal(1, 132, dtype=f32), normal(132, 64, dtype=f32), empty(48, 64, dtype=f32)
    run("sim sm_90", repeated_row_times, (1,), (row, b, out))
    np.testing.assert_allclose(out, np.tile(row @ b, (48, 1)), atol=1e-4)


@ct.kernel
def distances_of_scaled_points(x, scales, out):
    points = ct.load(x, (0, 0), (32, 32)).astype(ct.bfloat16) * ct.load(scales, (0, 0), (32, 1)).astype(ct.bfloat16)
    points = points.astype(ct.float32)
    ct.store(out, (0, 0), ct.sum(ct.abs(points[:, None] - points[None]), axis=2))


def test_no_block_scaled_instruction_stands_in_for_a_contraction():
    x, scales = normal(32, 32, dtype=ml_dtypes.float8_e4m3fn), np.full((32, 1), 2, ml_dtypes.float8_e8m0fnu)
    out, points = empty(32, 32, dtype=f32), 2 * x.astype(f32)
    run("sim sm_120", distances_of_scaled_points, (1,), (x, scales, out))
    assert (out == abs(points[:, None] - points).sum(2)).all()
