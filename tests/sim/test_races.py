"""Each kernel is run with the synchronisation that it needs, and without."""

import numpy as np
import pytest
from sim.threads import Threads, reported

from tilewright.thread import ops

SEEDS = range(4)


def exchange(space, distance, before_read, before_overwrite=Threads.barrier, seed=0):
    """Each thread reads the cell of the thread at an XOR distance, then overwrites its own."""
    cells, out = np.zeros(64, np.int32), np.zeros(64, np.int32)
    k = Threads(cells, out, threads=64)

    def cell(index):
        return k.shared((index, 4)) if space == "shared" else k.element(0, index)

    k.store(cell(k.tid), k.tid)
    before_read(k)
    k.give(1, k.load(cell(k.apply("xor", k.tid, distance))))
    before_overwrite(k)
    k.store(cell(k.tid), k.int(-5))
    k.run(seed=seed)
    assert (out == np.arange(64) ^ distance).all()


def nothing(k):
    pass


def warp_sync(k):
    k.emit(ops.WarpSync())


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("seed", SEEDS)
def test_accesses_need_a_barrier_that_spans_both_threads(space, seed):
    exchange(space, 0, nothing, nothing, seed)
    exchange(space, 1, warp_sync, warp_sync, seed)
    exchange(space, 32, Threads.barrier, seed=seed)
    with reported(rf"this read of {space} .* by lane 0 after the write by lane 1 .*test_races.py:\d+", "k.load"):
        exchange(space, 1, nothing, seed=seed)
    with reported("race: .* after the read by lane 0 of warp"):
        exchange(space, 32, warp_sync, seed=seed)
    with reported("race"):
        exchange(space, 32, Threads.barrier, nothing, seed)


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("seed", SEEDS)
def test_many_threads_may_write_one_value_but_not_two(space, seed):
    def broadcast(value):
        cell, out = np.zeros(1, np.int32), np.zeros(96, np.int32)
        k = Threads(cell, out, threads=96)
        address = k.shared() if space == "shared" else k.element(0)
        k.store(address, value(k))
        k.barrier(k.sum(k.warp, 1), 32)
        k.give(1, k.load(address))
        k.run(seed=seed)
        return out

    assert (broadcast(lambda k: k.int(7)) == 7).all()
    for value in (lambda k: k.lane, lambda k: k.warp):
        with reported("this write of .* after the write by lane", "k.store"):
            broadcast(value)


def test_a_read_only_load_must_not_see_the_kernels_writes():
    k = Threads(np.zeros(32, np.int32))
    k.give(0, k.tid)
    k.load(k.element(0, k.tid), read_only=True)
    with reported("marked read-only", "k.load"):
        k.run()


@pytest.mark.parametrize("seed", SEEDS)
def test_an_arrival_publishes_only_its_own_lanes_writes(seed):
    def mailbox(sync):
        out = np.zeros(64, np.int32)
        k = Threads(out, threads=64)
        (full,) = k.mbarriers(512, 1)

        def send():
            k.store(k.shared((k.lane, 4)), k.lane)
            sync(k)
            k.emit(ops.MbarrierArrive(full, k.equals(k.lane, 0)))

        def receive():
            k.wait(full, 0)
            k.give(0, k.load(k.shared((k.lane, 4))))

        k.if_(k.equals(k.warp, 0), send, receive)
        k.run(seed=seed)
        return out[32:]

    assert (mailbox(warp_sync) == np.arange(32)).all()
    with reported("after the write by lane 1 of warp 0"):
        mailbox(nothing)


def test_a_barrier_under_divergence():
    k = Threads()
    k.when(k.apply("lt", k.tid, 3), lambda: k.barrier())
    with reported(r"divergence: .* only lanes \[0, 1, 2\]", "k.barrier"):
        k.run()


def test_a_barrier_that_a_warp_skips():
    k = Threads(threads=96)
    k.when(k.apply("lt", k.warp, 2), lambda: k.barrier(3))
    with reported(r"warps \[0, 1\] .* barrier 3, which has 2 of its 3 warps \(warps \[2\] have exited", "k.barrier"):
        k.run()


def test_an_arrival_that_nobody_meets():
    k = Threads(threads=64)
    k.when(k.equals(k.warp, 0), lambda: k.barrier(2, wait=False))
    with reported("nothing has waited on barrier 2", "k.barrier"):
        k.run()


@pytest.mark.parametrize("seed", SEEDS)
def test_phases_must_not_run_ahead_of_a_waiter(seed):
    k = Threads(threads=64)
    (full,) = k.mbarriers(0, 32)
    send, receive = lambda i: k.emit(ops.MbarrierArrive(full)), lambda i: k.wait(full, k.bits(i, 0, 1))
    k.if_(k.equals(k.warp, 0), lambda: k.repeat(2, send), lambda: k.repeat(2, receive))
    with reported("phase overrun|(?s:deadlock.*phase 2 of the mbarrier)"):
        k.run(seed=seed)


def test_an_mbarrier_must_be_initialised_visibly_and_left_alone():
    k = Threads()
    k.wait(k.shared(8), 1)
    with reported("no mbarrier has been initialised at shared offset 8", "k.wait"):
        k.run()

    k = Threads()
    k.elected(lambda: k.emit(ops.MbarrierInit(k.shared(), 1)))
    k.wait(k.shared(), 1)
    with reported("race: .*t.mbarrier_init", "k.wait"):
        k.run()

    k = Threads()
    (barrier,) = k.mbarriers(0, 1)
    k.store(k.shared(4), k.int(0))
    k.wait(barrier, 1)
    with reported("overwritten by `t.store`", "k.wait"):
        k.run()


def staged_copy(pending=0, sync=Threads.barrier, signal=False, seed=0):
    """Two groups of cp.async, of which the second is read by other threads; its last lanes are zeros."""
    x, out = np.arange(1, 513, dtype=np.int32), np.zeros(64, np.int32)
    k = Threads(x, out, threads=64, arch=80, shared_bytes=4096)
    (full,) = k.mbarriers(2048, 64)
    for stage in range(2):
        valid = k.apply("lt", k.tid, 60)
        source = k.select(valid, k.element(0, 256 * stage, (k.tid, 4)), k.constant(3, k.args[0].dtype))
        k.emit(ops.AsyncCopy(k.shared(1024 * stage, (k.tid, 16)), source, 16, valid))
        k.emit(ops.AsyncCommit())
    if signal:
        k.emit(ops.AsyncArrive(full))
        k.wait(full, 0)
    else:
        k.emit(ops.AsyncWait(pending))
        sync(k)
    k.give(1, k.load(k.shared(2048 - 16, (k.tid, -16))))
    k.run(seed=seed)
    assert out.tolist() == [0] * 4 + x[256:496:4].tolist()[::-1]


@pytest.mark.parametrize("seed", SEEDS)
def test_copies_land_at_their_wait_and_for_their_own_thread(seed):
    staged_copy(seed=seed)
    staged_copy(signal=True, seed=seed)
    with reported("race: .*t.async_copy", "k.load"):
        staged_copy(pending=1, seed=seed)
    with reported("race"):
        staged_copy(sync=warp_sync, seed=seed)
