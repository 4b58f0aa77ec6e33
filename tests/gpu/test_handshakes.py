"""Loads keep their pipeline behind acquires, stores and computed numbers. The simulator checks their order."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import run_pass, text_before, tile_ir
from gpu.running import HOPPER, empty, run

import tilewright as ct
from tilewright.bench.kernels import spellings
from tilewright.gpu.compile import lower
from tilewright.gpu.passes.partition_warps import partition_warps

ACQUIRE, RELEASE = ct.MemoryOrder.ACQUIRE, ct.MemoryOrder.RELEASE
BOTH_ROUTES = [*HOPPER, "sim sm_80"]


def signs(*shape, dtype=np.float16):
    array = empty(*shape, dtype=dtype)
    array[...] = np.random.default_rng(shape).integers(-1, 2, shape)
    return array


def row_times(a, b, i, steps):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(steps):
        acc = ct.mma(ct.load(a, (i, k), (64, 32)), ct.load(b, (k, 0), (32, 64)), acc)
    return acc


def partitioned(kernel, args):
    return run_pass(partition_warps, text_before(partition_warps, kernel, args))


def report(kernel, args):
    return "\n".join(decision.text for decision in lower(tile_ir(kernel, args), TARGET).kernel.decisions)


@ct.kernel
def multiply_under_lock(state, lock, b):
    for _ in range(b.shape[0] // 32):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ACQUIRE) != 0:
            pass
        ct.store(state, (0, 0), (row_times(state, b, 0, state.shape[1] // 32) % 3 - 1).astype(state.dtype))
        ct.atomic_xchg(lock, 0, 0, memory_order=RELEASE)


@pytest.mark.parametrize("place", BOTH_ROUTES)
def test_an_operand_that_a_lock_guards(place):
    state, b = signs(64, 64), signs(64, 64)[::-1].copy()
    expected = state.astype(np.float32)
    for _ in range(4):
        expected = expected @ b % 3 - 1
    run(place, multiply_under_lock, (2,), (state, np.zeros(1, np.int32), b))
    assert (state == expected).all()


def test_the_producer_waits_for_the_lock_but_never_takes_it():
    result = partitioned(multiply_under_lock, (signs(64, 64), np.zeros(1, np.int32), signs(64, 64)))
    assert result.count("g.atomic") == 2 and result.has_in_order("""
        g.atomic cas
        g.global_proxy_fence
        g.send %to_producer
        g.partition producer
        g.receive %to_producer
        g.tma_load
    """)


@ct.kernel
def append_and_multiply(a, cache, new, out):
    if ct.bid(0) > 0:
        ct.store(cache, (ct.bid(0), 1), ct.load(new, (0, 0), (64, 32)))
    ct.store(out, (ct.bid(0), 0), row_times(cache, a, ct.bid(0), a.shape[0] // 32))


@pytest.mark.parametrize("place", BOTH_ROUTES)
def test_an_operand_that_the_block_has_just_stored(place):
    a, cache, new, out = signs(64, 64), signs(320, 64), signs(64, 32), empty(320, 64, dtype=np.float32)
    expected = cache.copy()
    expected[64:, 32:] = np.tile(new, (4, 1))
    run(place, append_and_multiply, (5,), (a, cache, new, out))
    assert (out == expected @ a).all()


def test_the_producer_waits_only_in_the_blocks_that_store():
    result = partitioned(append_and_multiply, (signs(64, 64), signs(320, 64), signs(64, 32), signs(320, 64, dtype="f")))
    assert result.count("g.tma_load") == 2 and result.has_in_order("g.partition producer\nif\ng.receive\n} else {")


@ct.kernel
def overwrite_before_use(x, b, out):
    tile = ct.load(x, (ct.bid(0), 0), (64, 64))
    ct.store(x, (ct.bid(0), 0), ct.zeros((64, 64), x.dtype))
    ct.store(out, (ct.bid(0), 0), ct.mma(tile, ct.load(b, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)))


@pytest.mark.parametrize("place", HOPPER)
def test_an_operand_lands_before_the_block_overwrites_it(place):
    x, b, out = signs(128, 64), signs(64, 64), empty(128, 64, dtype=np.float32)
    expected = x @ b
    run(place, overwrite_before_use, (2,), (x, b, out))
    assert (out == expected).all() and not x.any()


@ct.kernel
def follow_the_largest(a, b, out, dtype: ct.Constant):
    """Which row comes next, and whether there is one, depend on the last matmul."""
    row, rounds, again = 0, 0, True
    while again:
        acc = row_times(a, b, row, a.shape[1] // 32)
        ct.store(out, (rounds, 0), acc)
        row, rounds = ct.max(acc.astype(dtype)).astype(ct.int32) % 3, rounds + 1
        again = ct.min(acc) < 1000 and rounds < 3


@pytest.mark.parametrize(("place", "dtype"), [("sim sm_80", ct.int64), ("sim sm_90", ct.float16)])
def test_an_address_and_a_condition_that_the_consumer_computes(place, dtype):
    a, b, out = signs(192, 64), signs(64, 64), empty(192, 64, dtype=np.float32)
    run(place, follow_the_largest, (1,), (a, b, out, dtype))
    products, row = (a @ b).reshape(3, 64, 64), 0
    for found in out.reshape(3, 64, 64):
        assert (found == products[row]).all()
        row = int(found.max()) % 3
    assert "loaded ahead" in report(follow_the_largest, (a, b, out, dtype))


@ct.kernel
def signal_after_reading_a_length(lengths, arrived, a, b, out):
    ct.store(out, (ct.bid(0), 0), row_times(a, b, 0, ct.load(lengths, 0, ())))
    ct.atomic_add(arrived, 0, 1, memory_order=RELEASE)


def test_a_release_waits_for_the_producers_index_even_if_no_stage_follows_that():
    args = np.zeros(1, np.int32), np.zeros(1, np.int32), signs(64, 64), signs(64, 64), signs(64, 64, dtype="f")
    assert partitioned(signal_after_reading_a_length, args).has_in_order("""
        g.receive %to_consumer
        g.atomic add…order=release
        g.partition producer
        g.load
        g.send %to_consumer
    """)
    run("sim sm_90", signal_after_reading_a_length, (1,), args)
    assert not args[-1].any()


@ct.kernel
def skip_small_scores(q, k, v, out):
    acc, query = ct.zeros((64, 64), ct.float32), ct.load(q, (0, 0), (64, 64))
    for n in range(k.shape[0] // 64):
        scores = ct.mma(query, ct.load(k, (n, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        if ct.max(scores) > 8:
            acc = ct.mma(scores.astype(v.dtype), ct.load(v, (n, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)


@ct.kernel
def update_in_place(q, k, v, out):
    for n in range(k.shape[0] // 64):
        acc = ct.mma(ct.load(k, (n, 0), (64, 64)), ct.load(v, (n, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        ct.store(k, (n + 1, 0), acc.astype(k.dtype))


@ct.kernel
def gather_by_result(q, k, v, out):
    rows = ct.argmax(row_times(q, k, 0, 2), axis=1)
    picked = ct.gather(v, (rows[:, None], ct.arange(64, dtype=ct.int32)[None, :]))
    ct.store(out, (0, 0), ct.mma(picked, picked, ct.zeros((64, 64), ct.float32)))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (skip_small_scores, "would hold up the other operands"),
        (update_in_place, "its own loop may write the same memory"),
        (gather_by_result, "its indices are a tile that is computed"),
    ],
)
def test_a_load_that_stays_behind_says_why(kernel, reason):
    said = report(kernel, (signs(64, 64), signs(64, 64), signs(64, 64), signs(64, 64, dtype="f")))
    assert reason in said and "loaded ahead" in said and "the producer waits" not in said


@pytest.mark.parametrize(("occupancy", "is_pipelined"), [(3, True), (5, False)])
def test_blocks_that_wait_for_each_other_stay_resident_as_hinted(occupancy, is_pipelined):
    kernel = multiply_under_lock.replace_hints(occupancy=occupancy)
    module = lower(tile_ir(kernel, (signs(64, 64), np.zeros(1, np.int32), signs(64, 64))), TARGET).module
    assert (module.config.occupancy, bool(module.pipelines)) == (occupancy, is_pipelined)


def test_a_producer_crowds_out_no_block_that_others_may_wait_for_unless_a_hint_allows_it():
    a, out, partials = signs(128, 128), empty(128, 128, dtype=np.float16), empty(192, 64, dtype=np.float32)
    args = a, a.copy(), out, partials, np.zeros(3, np.int32), 64, 64, 32
    assert not lower(tile_ir(spellings.stream_k, args), TARGET).module.pipelines
    assert lower(tile_ir(spellings.stream_k.replace_hints(occupancy=1), args), TARGET).module.pipelines


@pytest.mark.parametrize("place", HOPPER)
def test_stream_k(place):
    """Of four tiles, three blocks take one each, and share the iterations of the last."""
    a, b, out, flags = signs(128, 160), signs(160, 128), empty(128, 128, dtype=np.float16), np.zeros(3, np.int32)
    args = a, b, out, empty(192, 64, dtype=np.float32), flags, 64, 64, 32
    run(place, spellings.stream_k.replace_hints(occupancy=1), (3,), args)
    assert (out == a @ b).all() and not flags.any()
