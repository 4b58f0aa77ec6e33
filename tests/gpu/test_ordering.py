"""No optimisation weakens the memory model, or assumes more of an index or an array than is true."""

import re
import threading
import time

import numpy as np
import pytest
from gpu.running import HOPPER, PLACES, empty, run

import tilewright as ct

ORDER, SCOPE = ct.MemoryOrder, ct.MemoryScope
f16, f32, i32 = np.float16, np.float32, np.int32


def ptx_of(kernel, *args, arch="sm_90"):
    pytest.importorskip("cuda.bindings")
    return ct.explain(kernel, args, gpu_code=arch).ptx


def in_order(ptx, *patterns):
    return re.search("(?s:.*)".join(patterns), ptx) is not None


@ct.kernel
def matmul(a, b, c, ROWS: ct.Constant[int]):
    acc = ct.zeros((ROWS, 64), ct.float32)
    for k in range(a.shape[1] // 128):
        acc = ct.mma(ct.load(a, (ct.bid(0), k), (ROWS, 128)), ct.load(b, (k, ct.bid(1)), (128, 64)), acc)
    ct.store(c, (ct.bid(0), ct.bid(1)), acc)


def test_a_stage_that_threads_read_is_fenced_before_tma_refills_it(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "swapped_operands")  # or else wgmma reads the stage
    arrays = empty(64, 256, dtype=f16), empty(256, 64, dtype=f16), empty(64, 64, dtype=f32)
    assert in_order(ptx_of(matmul, *arrays, 32), "ldmatrix", r"fence\.proxy\.async", r"mbarrier\.arrive\.shared")


@pytest.mark.gpu
@pytest.mark.parametrize("disabled", ["", "swapped_operands"])
@pytest.mark.parametrize("rows", [16, 32])
def test_a_small_tile_matmul_is_right_every_time(rows, disabled, monkeypatch):
    import torch

    monkeypatch.setenv("TILEWRIGHT_DISABLE", disabled)
    a, b = torch.randint(-2, 3, (2, 2048, 2048), device="cuda").bfloat16()
    expected, c, wrong = a.float() @ b.T.float(), torch.empty(2048, 2048, device="cuda"), 0
    for _ in range(500):
        ct.launch(None, (2048 // rows, 32), matmul, (a, b.T, c, rows))
        wrong += not torch.equal(c, expected)
    assert wrong == 0


@ct.kernel
def wait_then_multiply(c, a, b, flag, count):
    polls = 0
    while ct.load(flag, 0, (), memory_order=ORDER.RELAXED, memory_scope=SCOPE.SYS) == 0:
        polls += 1
    ct.store(count, 0, polls)
    ct.load(flag, 0, (), memory_order=ORDER.ACQUIRE, memory_scope=SCOPE.SYS)
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(2):
        acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(c, (0, 0), acc)


def test_no_load_runs_past_an_acquire_whose_value_is_unused():
    a, b, c, flag = empty(64, 128, dtype=f16), empty(128, 64, dtype=f16), empty(64, 64, dtype=f32), np.ones(1, i32)
    a[:], b[:] = 0, 1
    run("sim sm_90", wait_then_multiply, (1,), (c, a, b, flag, np.zeros(1, i32)))

    def send():
        time.sleep(0.3)
        a[:], flag[0] = 1, 1

    flag[0] = 0
    threading.Thread(target=send).start()
    run("sim sm_90", wait_then_multiply, (1,), (c, a, b, flag, np.zeros(1, i32)))
    assert (c == 128).all()


@ct.kernel
def read_then_signal(x, done, out):
    tile = ct.load(x, 0, 4096)
    ct.atomic_add(done, 0, 1, memory_order=ORDER.RELEASE)
    ct.store(out, 0, tile)


def test_a_release_follows_the_loads_of_all_threads():
    ptx = ptx_of(read_then_signal, empty(4096, dtype=f32), np.zeros(1, i32), empty(4096, dtype=f32))
    assert in_order(ptx, r"ld\.global\.v4", r"bar\.sync", r"red\.release\.gpu") and ".nc" not in ptx


@ct.kernel
def signal_between_load_and_use(a, done, out):
    tile = ct.load(a, (0, 0), (64, 64))
    ct.atomic_add(done, 0, 1, memory_order=ORDER.RELEASE)
    ct.store(out, (0, 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)))


def test_an_asynchronous_load_does_not_finish_after_a_later_release():
    ptx = ptx_of(signal_between_load_and_use, empty(64, 64, dtype=f16), np.zeros(1, i32), empty(64, 64, dtype=f32))
    assert in_order(ptx, r"mbarrier\.try_wait", r"red\.release", r"wgmma\.mma_async")


@ct.kernel
def take_from_queue(queue, taken, a, out):
    at = ct.load(queue, 0, ())
    ct.store(taken, 0, 1, memory_order=ORDER.RELEASE, memory_scope=SCOPE.SYS)
    tile = ct.load(a, (at, 0), (64, 64))
    ct.store(out, (0, 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)))


@ct.kernel
def take_from_queue_and_signal_last(queue, taken, a, out):
    tile = ct.load(a, (ct.load(queue, 0, ()), 0), (64, 64))
    ct.store(out, (0, 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)))
    ct.store(taken, 0, 1, memory_order=ORDER.RELEASE, memory_scope=SCOPE.SYS)


def test_the_producer_loads_no_index_after_the_release_that_follows_it():
    args = np.zeros(1, i32), np.zeros(1, i32), empty(128, 64, dtype=f16), empty(64, 64, dtype=f32)
    for kernel in take_from_queue, take_from_queue_and_signal_last:
        text = ct.explain(kernel, args, gpu_code="sm_90").gpu_ir
        assert in_order(text, "g.receive", "order=release", "g.partition producer", "g.load", "g.send")


@ct.kernel
def acquire_by_tile(flags, x, out):
    ct.atomic_add(flags, ct.arange(64, dtype=ct.int32), 0, memory_order=ORDER.ACQUIRE)
    ct.store(out, 0, ct.load(x, 0, 1024))


def test_an_unused_acquire_is_not_a_red():
    """PTX's `red` does not form an acquire pattern with a fence."""
    ptx = ptx_of(acquire_by_tile, np.zeros(64, i32), empty(1024, dtype=f32), empty(1024, dtype=f32))
    assert in_order(ptx, r"atom\.relaxed", r"fence\.acq_rel\.gpu", r"ld\.global\.v4") and "red." not in ptx


@ct.kernel
def fill_each(ys, x):
    tile = ct.load(x, 0, 65536)
    for k in range(len(ys)):
        ct.store(ys[k], 0, tile + k + 1)


def test_stores_to_overlapping_arrays_of_a_list_keep_their_order():
    both = np.zeros(98304, i32)
    run("sim sm_90", fill_each, (1,), ([both[:65536], both[32768:]], np.zeros(65536, i32)))
    assert (both[:32768] == 1).all() and (both[32768:] == 2).all()


@ct.kernel
def fill_rows(y, x):
    tile, rows = ct.load(x, (0, 0), (1, 65536)), y.slice(0, 0, y.shape[0])
    for k in range(y.shape[0]):
        ct.store(rows, (k, 0), tile + k + 1)


def test_stores_to_a_slice_of_an_array_that_overlaps_itself_keep_their_order():
    both = np.zeros(98304, i32)
    rows = np.lib.stride_tricks.as_strided(both, (2, 65536), (4 * 32768, 4))
    run("sim sm_90", fill_rows, (1,), (rows, np.zeros((1, 65536), i32)))
    assert (both[:32768] == 1).all() and (both[32768:] == 2).all()


@ct.kernel
def gather_across_the_wrap(y, x, position, base: ct.ScalarInt64):
    at = position + ct.arange(512, dtype=ct.int32)
    ct.store(y, 0, ct.gather(x, at.astype(ct.int64) - base, padding_value=-7))


@pytest.mark.parametrize("place", PLACES)
def test_an_index_that_wraps_and_is_then_widened(place):
    y = np.zeros(512, i32)
    run(place, gather_across_the_wrap, (1,), (y, np.arange(400, dtype=i32), 2**31 - 256, -(2**31)))
    assert y.tolist() == [-7] * 256 + list(range(256))


def count_in_nested_loops(x, depth):
    if depth == 0:
        return 1
    total = 0
    for _ in range(x.shape[0]):
        total = total + count_in_nested_loops(x, depth - 1) + 1
    return total


@ct.kernel
def deep_loops(x, y):
    ct.store(y, 0, ct.load(x, count_in_nested_loops(x, 24) - 25, 1))


@pytest.mark.timeout(30)
@pytest.mark.parametrize("place", HOPPER)
def test_nested_loops_do_not_take_exponential_time(place):
    x, y = np.full(1, 5, f32), np.zeros(1, f32)
    run(place, deep_loops, (1,), (x, y))
    assert y[0] == 5


@ct.kernel
def greatest_of_three(x, out):
    a, b, c = ct.load(x, 0, ()), ct.load(x, 1, ()), ct.load(x, 2, ())
    ct.store(out, 0, ct.maximum(ct.maximum(a, -b), c))


@pytest.mark.parametrize("place", PLACES)
def test_every_path_keeps_the_minus_inside_a_maximum(place):
    out = np.zeros(1, i32)
    run(place, greatest_of_three, (1,), (np.array([1, -9, 2], i32), out))
    assert out[0] == 9
