"""TMA on views that the host does not know: it must pad and clip at the view's ends, and not at the array's."""

import math

import numpy as np
import pytest
from gpu.running import HOPPER, bf16, distance, normal, run

import tilewright as ct
from tilewright.gpu.passes import budget

Int, ZERO = ct.Constant[int], ct.PaddingMode.ZERO
PLACES = [*HOPPER, "sim sm_120", pytest.param("cuda sm_120", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def always_stage_stores(monkeypatch):
    """Tiles this small would rather have the staging's memory for another stage."""
    monkeypatch.setattr(budget, "TMA_STORE_GAIN", math.inf)


def decisions(kernel, args):
    pytest.importorskip("cuda.bindings.nvrtc")
    return str(ct.explain(kernel, args, gpu_code="sm_90"))


def assert_all_by_tma(kernel, args):
    report = decisions(kernel, args)
    assert "no TMA" not in report and "loaded ahead by TMA" in report
    assert "stored by TMA" in report or "reduced by TMA" in report


def wide(array):
    return array.astype(np.float32)


@ct.kernel
def groups_of_rows(a, b, starts, out, SHIFT: Int):
    i, group = ct.bid(0) - SHIFT, ct.bid(1)
    start, stop = ct.load(starts, (group,), ()), ct.load(starts, (group + 1,), ())
    acc = ct.ones((64, 64), ct.float32)
    for k in range(2):
        left = ct.load(a.slice(0, start, stop), (i, k), (64, 64), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b[group], (k, 0), (64, 64)), acc)
    ct.store(out.slice(0, start, stop), (i, 0), acc.astype(out.dtype))


@pytest.mark.parametrize("place", PLACES)
def test_stores_stay_inside_their_slice(place):
    """The first slice is so short that its window starts before the array. One is empty, and tile -1 is outside."""
    starts = np.array([0, 3, 3, 80, 144], np.int32)
    a, b, out = normal(150, 128), normal(4, 128, 64), normal(150, 64)
    expected = wide(out)
    for group, rows in enumerate(map(slice, starts, starts[1:])):
        expected[rows] = 1 + wide(a[rows]) @ wide(b[group])
    run(place, groups_of_rows, (3, 4), (a, b, starts, out, 1))
    np.testing.assert_allclose(wide(out), expected, rtol=1e-2, atol=1e-2)
    assert_all_by_tma(groups_of_rows, (a, b, starts, out, 1))


@ct.kernel
def gram_of_part(x, out, top: int, bottom: int, left: int, right: int, head: int):
    left, right = ct.assume_divisible_by(left, 8), ct.assume_divisible_by(right, 8)
    part, acc = x.slice(0, top, bottom).slice(2, left, right), ct.zeros((64, 64), ct.float32)
    for i in range(-1, 3):
        tile = ct.load(part, (i, head, 0), (64, 1, 64), padding_mode=ZERO).reshape((64, 64))
        acc = ct.mma(tile.transpose(), tile, acc)
    out.slice(0, 1, 2).tiled_view((1, 64, 64)).atomic_store_add((0, 0, 0), acc[None])


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("head", [-1, 1, 2])
def test_loads_are_padded_at_the_ends_of_their_slice(place, head):
    x, out = normal(200, 2, 96), normal(3, 64, 64, dtype=np.float32)
    expected = out.copy()
    if head == 1:
        part = wide(x[70:141, head, 16:56])
        expected[1, :40, :40] += part.T @ part
    args = x, out, 70, 141, 16, 56, head
    run(place, gram_of_part, (1,), args)
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-4)
    assert_all_by_tma(gram_of_part, args)


@ct.kernel
def sliding_stores(a, b, out, count: int):
    for k in range(count):
        acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        ct.store(out.slice(0, 24 * k, 24 * k + 50), (0, 0), acc)


@pytest.mark.parametrize("place", HOPPER)
def test_overlapping_slices_are_stored_in_order(place):
    a, b, out = normal(64, 192), normal(192, 64), normal(128, 64, dtype=np.float32)
    expected = out.copy()
    for k in range(3):
        expected[24 * k :][:50] = wide(a[:50, 64 * k :][:, :64]) @ wide(b[64 * k :][:64])
    run(place, sliding_stores, (1,), (a, b, out, 3))
    assert distance(out, expected) < 1e-5
    assert_all_by_tma(sliding_stores, (a, b, out, 3))


Wide = ct.IndexedWithInt64


@ct.kernel
def wide_indices(a: Wide, b: Wide, out: Wide, far: ct.ScalarInt64):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(2):
        left = ct.load(a, (far * k, k), (64, 64), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b.slice(0, 8, 120), (k, 0), (64, 64), padding_mode=ZERO), acc)
    ct.store(out, (0, 0), acc.astype(out.dtype))


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("far", "depth"), [(0, 112), (1 << 32, 64)])
def test_64_bit_indices_do_not_wrap_into_the_array(place, far, depth):
    a, b, out = normal(64, 128), normal(128, 64), normal(64, 64, dtype=bf16)
    run(place, wide_indices, (1,), (a, b, out, far))
    assert distance(out, wide(a[:, :depth]) @ wide(b[8 : 8 + depth])) < 1e-2
    assert_all_by_tma(wide_indices, (a, b, out, far))


@ct.kernel
def list_of_products(lefts, rights, outs):
    for group in range(len(lefts)):
        a, b, acc = lefts[group], rights[group], ct.zeros((64, 64), ct.float32)
        for k in range(ct.num_tiles(a, 1, (64, 64))):
            left = ct.load(a, (ct.bid(0), k), (64, 64), padding_mode=ZERO)
            acc = ct.mma(left, ct.load(b, (k, 0), (64, 64), padding_mode=ZERO), acc)
        ct.store(outs[group], (ct.bid(0), 0), acc)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("depths", [(96, 96), (96, 32)], ids=["same strides", "other strides"])
def test_the_arrays_of_a_list(place, depths):
    lefts = [normal(rows, depth) for rows, depth in zip((70, 5), depths)]
    rights = [normal(depth, 48, seed=seed) for seed, depth in enumerate(depths)]
    outs = [normal(len(left), 48, dtype=np.float32) for left in lefts]
    run(place, list_of_products, (2,), (lefts, rights, outs))
    assert all(distance(out, wide(a) @ wide(b)) < 1e-5 for a, b, out in zip(lefts, rights, outs))
    assert_all_by_tma(list_of_products, (lefts, rights, outs))


def test_an_exported_launcher_has_no_tensor_maps_for_lists(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    args = [normal(64, 96)], [normal(96, 48)], [normal(64, 48, dtype=np.float32)]
    convention = ct.compilation.CallingConvention.cutile_python_v1()
    signature = ct.compilation.KernelSignature.from_kernel_args(list_of_products, args, convention, symbol="products")
    path = tmp_path / "products.c"
    ct.compilation.export_kernel(list_of_products, [signature], path, gpu_code="sm_90", output_format="c")
    assert "CUresult products(" in path.read_text() and "tw_encode(&maps" not in path.read_text()


@ct.kernel
def product_of_parts(a, b, out, start: int, stop: int, TM: Int, TN: Int, TK: Int):
    i, j, acc = ct.bid(1), ct.bid(0), ct.zeros((TM, TN), ct.float32)
    for k in range(ct.num_tiles(a, 1, (TM, TK))):
        left = ct.load(a.slice(0, start, stop), (i, k), (TM, TK), padding_mode=ZERO)
        acc = ct.mma(left, ct.load(b.slice(0, start, stop), (k, j), (TK, TN), padding_mode=ZERO), acc)
    ct.store(out.slice(0, start, stop), (i, j), acc)


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize(("tile", "blocks"), [((96, 48, 48), 1), ((64, 64, 64), 2)], ids=["odd sides", "multicast"])
def test_slices_with_other_boxes(place, tile, blocks):
    a, b, out = normal(130, 128), normal(130, 144), normal(130, 144, dtype=np.float32)
    expected = out.copy()
    expected[7:110] = wide(a[7:110, :103]) @ wide(b[7:110])
    kernel, args = product_of_parts.replace_hints(num_ctas=blocks), (a, b, out, 7, 110, *tile)
    run(place, kernel, (3, 2), args)
    assert distance(out, expected) < 1e-5
    report = decisions(kernel, args)
    assert "cp.async" not in report and "share tiles by multicast" in report  # odd boxes are paired without a hint
