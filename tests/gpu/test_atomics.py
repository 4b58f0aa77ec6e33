"""Atomics on many elements at once, and stores by TMA to an array that the kernel also reads."""

import re

import numpy as np
import pytest
from gpu.running import HOPPER, bf16, distance, empty, normal, run

import tilewright as ct

Int, RELAXED = ct.Constant[int], ct.MemoryOrder.RELAXED
REDUCE, STORE = r"cp\.reduce\.async\.bulk\.tensor", r"cp\.async\.bulk\.tensor\.\dd\.global"


def explained(kernel, args):
    pytest.importorskip("cuda.bindings.nvrtc")
    return ct.explain(kernel, args, gpu_code="sm_90")


def product(a, b, i, j, k, dtype=ct.float32):
    zero = ct.PaddingMode.ZERO
    left, right = ct.load(a, (i, k), (64, 64), padding_mode=zero), ct.load(b, (k, j), (64, 64), padding_mode=zero)
    return ct.mma(left, right, ct.zeros((64, 64), dtype))


@ct.kernel
def split_sum(a, b, out, shift: int):
    i, j = ct.bid(0), ct.bid(1)
    for k in range(ct.bid(2), a.shape[1] // 64, 2):
        out.tiled_view((64, 64)).atomic_store_add((i + shift, j), product(a, b, i, j, k).astype(out.dtype))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("dtype", "shift"), [(np.float32, 0), (np.float32, -1), (bf16, 1), (np.float16, 0)])
def test_tma_adds_a_tile_and_clips_it(place, dtype, shift):
    a, b, out = normal(100, 192), normal(192, 80), normal(100, 80, dtype=dtype)
    whole = np.pad(a.astype(np.float32) @ b.astype(np.float32), ((64, 64), (0, 0)))
    expected = out.astype(np.float32) + whole[64 - 64 * shift :][:100]
    run(place, split_sum, (2, 2, 2), (a, b, out, shift))
    assert distance(out, expected) < (1e-5 if dtype is np.float32 else 1e-2)
    assert re.search(REDUCE, explained(split_sum, (a, b, out, shift)).ptx)


@ct.kernel
def integer_update(a, b, out, FUNCTION: ct.Constant[str]):
    where = 1, ct.arange(64, dtype=ct.int32)[:, None], ct.arange(64, dtype=ct.int32)[None, :]
    update = product(a, b, 0, 0, ct.bid(0), ct.int32).astype(out.dtype)
    ct.static_eval(getattr(ct, f"atomic_{FUNCTION}"))(out, where, update, memory_order=RELAXED)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("function", "combine"), [("add", np.add), ("min", np.minimum), ("xor", np.bitwise_xor)])
def test_indices_that_cover_a_tile_go_by_tma_too(place, dtype, function, combine):
    a, b, out = empty(64, 128, dtype=np.int8), empty(64, 128, dtype=np.int8).T, empty(2, 64, 64, dtype=dtype)
    for array in a, b, out:
        array[...] = np.random.default_rng(array.shape).integers(-99, 99, array.shape)
    expected = out.copy()
    for half in slice(0, 64), slice(64, 128):
        expected[1] = combine(expected[1], a[:, half].astype(dtype) @ b[half].astype(dtype))
    run(place, integer_update, (2,), (a, b, out, function))
    np.testing.assert_array_equal(out, expected)
    assert re.search(REDUCE, explained(integer_update, (a, b, out, function)).ptx)


@ct.kernel
def sum_and_more(a, b, out, flag, WHAT: ct.Constant[str]):
    out.tiled_view((64, 64)).atomic_store_add((0, 0), product(a, b, 0, 0, ct.bid(0)))
    if WHAT == "release":
        ct.atomic_add(flag, 0, 1, memory_order=ct.MemoryOrder.RELEASE)
    else:
        ct.atomic_add(out, (0, 0), 1.0, memory_order=RELAXED)


def sum_and_more_explained(what):
    a, b, out = normal(64, 128), normal(128, 64), normal(64, 64, dtype=np.float32)
    expected = out + a.astype(np.float32) @ b.astype(np.float32)
    expected[0, 0] += 2 * (what == "atomic")
    args = a, b, out, np.zeros(1, np.int32), what
    run("sim sm_90", sum_and_more, (2,), args)
    assert distance(out, expected) < 1e-5
    return explained(sum_and_more, args)


def test_a_release_waits_for_a_sum_by_tma():
    assert re.search(rf"(?s){REDUCE}.*wait_group 0.*bar\.sync.*red\.release", sum_and_more_explained("release").ptx)


def test_a_sum_that_others_could_tell_from_tma_goes_in_vectors():
    report = sum_and_more_explained("atomic")
    assert "other atomics" in str(report) and ".add.v2.f32" in report.ptx and not re.search(REDUCE, report.ptx)


@ct.kernel
def add_to_rows(table, ids, rows, olds, KEEP: ct.Constant[bool]):
    where = ct.load(ids, (0,), (4,))[:, None], ct.arange(512, dtype=ct.int32)[None, :]
    old = ct.atomic_add(table, where, ct.load(rows, (0, 0), (4, 512)), memory_order=RELAXED)
    if KEEP:
        ct.store(olds, (0, 0), old)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(("dtype", "form"), [(np.float32, "add.v4.f32"), (bf16, "add.noftz.v4.bf16x2")])
@pytest.mark.parametrize("columns", [512, 301])
def test_rows_are_added_in_vectors(place, keep, dtype, form, columns):
    table, rows, olds = (normal(count, 512, dtype=dtype, seed=count) for count in (6, 4, 5))
    ids, before = np.array([5, -1, 0, 2], np.int32), table.copy()
    args = table[:, :columns], ids, rows, olds, keep
    if place.startswith("cuda") and columns < 512:
        pytest.skip("a copy to the device would close the gaps between rows")
    run(place, add_to_rows, (1,), args)
    expected, inside = before.copy(), [0, 2, 3]
    expected[ids[inside], :columns] += rows[inside, :columns]
    np.testing.assert_array_equal(table, expected)
    if keep:
        np.testing.assert_array_equal(olds[inside, :columns], before[ids[inside], :columns])
        assert not olds[1].any() and not olds[:4, columns:].any()
    assert f"{'atom' if keep else 'red'}.relaxed.gpu.global.{form}" in explained(add_to_rows, args).ptx


@ct.kernel
def accumulate_in_place(a, b, c, steps: int):
    for k in range(steps):
        earlier = ct.load(c, (0, 0), (64, 64)).transpose()  # so that a warp overwrites what others have read
        ct.store(c, (0, 0), earlier + product(a, b, 0, 0, k))


@pytest.mark.parametrize("place", HOPPER)
def test_a_store_by_tma_keeps_its_order_with_loads_of_its_array(place):
    a, b, c = normal(64, 192), normal(192, 64), normal(64, 64, dtype=np.float32)
    expected = c.copy()
    for k in range(0, 192, 64):
        expected = expected.T + a[:, k : k + 64].astype(np.float32) @ b[k : k + 64].astype(np.float32)
    run(place, accumulate_in_place, (1,), (a, b, c, 3))
    assert distance(c, expected) < 1e-5
    assert re.search(STORE, explained(accumulate_in_place, (a, b, c, 3)).ptx)
