"""Kernels of the shapes that each need a path of their own through the lowering."""

import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, distance, empty, normal, run

import tilewright as ct

f16, f32, i32 = np.float16, np.float32, np.int32
Int, ZERO = ct.Constant[int], ct.PaddingMode.ZERO


@ct.kernel
def normalise(x, out, TM: Int, TN: Int):
    tile = ct.load(x, (ct.bid(0), 0), (TM, TN), padding_mode=ZERO)
    ct.store(out, (ct.bid(0), 0), tile / ct.sum(tile * tile, 1, keepdims=True))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("tm", "tn"), [(1, 131072), (256, 1024)])
def test_tiles_larger_than_the_registers(tm, tn, place):
    x, out = (normal(tm, tn - 24, dtype=f32) for _ in "xy")
    run(place, normalise, (1,), (x, out, tm, tn))
    assert distance(out, x / (x.astype(float) ** 2).sum(1, keepdims=True)) < 1e-5


@ct.kernel
def column_sums(x, out, TN: Int):
    total = ct.zeros((4, TN), ct.float32)
    for i in range(ct.bid(0), ct.num_tiles(x, 0, (4, TN)), ct.num_blocks(0)):
        total += ct.load(x, (i, 0), (4, TN), padding_mode=ZERO)
    ct.store(out, (ct.bid(0), 0), ct.sum(total, 0, keepdims=True))


@pytest.mark.parametrize("place", PLACES)
def test_a_striding_loop_that_prefetches(place):
    x, out = normal(37, 1000, dtype=f32), empty(3, 1000, dtype=f32)
    run(place, column_sums, (3,), (x, out, 1024))
    assert distance(out.sum(0), x.astype(float).sum(0)) < 1e-6


@ct.kernel
def gathered_product(x, ids, w, out):
    rows, acc = ct.load(ids, (ct.bid(0),), (64,)), ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(x, 1, (64, 32))):
        left = ct.gather(x, (rows[:, None], k * 32 + ct.arange(32, dtype=ct.int32)[None, :]))
        acc = ct.mma(left, ct.load(w, (k, 0), (32, 64), padding_mode=ZERO), acc)
    ct.store(out, (ct.bid(0), 0), acc)


@pytest.mark.parametrize("place", PLACES)
def test_a_gathered_operand(place):
    x, w, out = normal(50, 112, dtype=f16), normal(112, 64, dtype=f16), empty(128, 64, dtype=f32)
    ids = np.arange(128, dtype=i32) * 11 % 50
    run(place, gathered_product, (2,), (x, ids, w, out))
    assert distance(out, x[ids].astype(float) @ w.astype(float)) < 1e-5


@ct.kernel
def product(a, b, out, start: int, step: int, TK: Int):
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(start, ct.num_tiles(a, 1, (128, TK)), step):
        left = ct.load(a, (ct.bid(0), k), (128, TK), padding_mode=ZERO)
        right = ct.load(b, (k, 0), (TK, 128), padding_mode=ZERO)
        operand = ct.tfloat32 if a.dtype == ct.float32 else a.dtype
        acc = ct.mma(left.astype(operand), right.astype(operand), acc)
    ct.store(out, (ct.bid(0), 0), acc)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("start", "step"), [(0, 1), (1, 2), (9, 1)])
def test_tiles_too_deep_for_three_stages(start, step, place):
    a, b, out = normal(128, 816, dtype=f16), normal(816, 128, dtype=f16), normal(128, 128, dtype=f32)
    args = a, b, out, start, step, 256
    run(place, product, (1,), args)
    taken = np.isin(np.arange(816) // 256, range(start, 4, step))
    np.testing.assert_allclose(out, a[:, taken].astype(float) @ b[taken].astype(float), atol=1e-2)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("left", "right"), [(f32, f32), (f16, np.int8)])
def test_a_right_operand_that_wgmma_cannot_read_as_it_arrives(left, right, place):
    a, b, out = normal(512, 160, dtype=left), empty(160, 128, dtype=right), empty(512, 128, dtype=f32)
    b[...] = 20 * normal(160, 128, dtype=f32)
    run(place, product, (4,), (a, b, out, 0, 1, 32))
    assert distance(out, a.astype(float) @ b.astype(float)) < 1e-3


@ct.kernel
def two_loops(a, b, out, first: int, second: int):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(first):
        acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
    for k in range(second):
        acc = ct.mma(ct.load(a, (0, k), (64, 16)), ct.load(b, (k, 0), (16, 64)), acc)
    ct.store(out, (ct.bid(0), 0), acc)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 3), (3, 0), (5, 11)])
def test_loops_that_share_a_ring(first, second, place):
    a, b, out = normal(64, 320, dtype=f16), normal(320, 64, dtype=f16), normal(256, 64, dtype=f32)
    run(place, two_loops, (4,), (a, b, out, first, second))
    expected = sum(a[:, :k].astype(float) @ b[:k].astype(float) for k in (64 * first, 16 * second))
    np.testing.assert_allclose(out, np.tile(expected, (4, 1)), atol=1e-3)


@ct.kernel
def batched(a, b, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 2, (1, 64, 64))):
        left = ct.load(a, (ct.bid(0), 0, k), (1, 64, 64), padding_mode=ZERO).reshape((64, 64))
        acc = ct.mma(left, ct.load(b, (ct.bid(0), k, 0), (1, 64, 64), padding_mode=ZERO).reshape((64, 64)), acc)
    ct.store(out, (ct.bid(0), 0, 0), acc[None])


@pytest.mark.parametrize("place", HOPPER)
def test_broadcast_operands(place):
    a, b = np.broadcast_to(normal(3, 1, 144, dtype=f16), (3, 48, 144)), normal(144, 64, dtype=f16)
    run(place, batched, (3,), (a, np.broadcast_to(b, (3, 144, 64)), out := empty(3, 48, 64, dtype=f32)))
    assert distance(out, a.astype(float) @ b.astype(float)) < 1e-5


@ct.kernel
def update(a, b, c):
    product = ct.mma(ct.load(a, (0, 0), (256, 16)), ct.load(b, (0, 0), (16, 512)), ct.load(c, (0, 0), (256, 512)))
    ct.store(c, (0, 0), product)


@pytest.mark.parametrize("place", HOPPER)
def test_a_large_tile_that_is_updated_in_place(place):
    a, b, c = normal(256, 16, dtype=f16), normal(16, 512, dtype=f16), normal(256, 512, dtype=f32)
    expected = c + a.astype(float) @ b.astype(float)
    run(place, update, (1,), (a, b, c))
    assert distance(c, expected) < 1e-5
    assert ct.explain(update, (a, b, c), gpu_code="sm_90").spill_bytes == 0


@ct.kernel
def shuffle(x, out, TIMES: Int):
    tile = ct.load(x, (0, 0), (8, 16))
    for _ in ct.static_iter(range(TIMES)):
        tile = tile.reshape((2, 4, 16)).permute((2, 0, 1)).reshape((8, 16)).transpose()
    ct.store(out, (0, 0), tile)


@pytest.mark.parametrize("place", HOPPER)
def test_a_long_chain_of_permutations(place):
    expected = x = normal(8, 16, dtype=f32)
    for _ in range(601):
        expected = expected.reshape((2, 4, 16)).transpose((2, 0, 1)).reshape((8, 16)).T
    run(place, shuffle, (1,), (x, out := empty(16, 8, dtype=f32), 601))
    assert (out == expected).all()


@ct.kernel
def negated_peaks(x, out):
    tile = -ct.load(x, (0, 0), (128, 16))
    ct.store(out, (0, 0), tile)
    ct.store(out, (1, 0), tile - ct.max(tile, 1, keepdims=True))
    ct.store(out, (2, 0), ct.reduce(tile, 1, lambda a, b: ct.where(a < b, a, b), 1 << 30, keepdims=True) + tile)


@pytest.mark.parametrize("place", HOPPER)
def test_extremes_of_negated_integers(place):
    x, out = empty(128, 16, dtype=i32), empty(384, 16, dtype=i32)
    x[...] = np.random.default_rng(0).integers(-99, 99, x.shape)
    run(place, negated_peaks, (1,), (x, out))
    assert (out == np.concatenate([-x, x.min(1, keepdims=True) - x, -x.max(1, keepdims=True) - x])).all()
