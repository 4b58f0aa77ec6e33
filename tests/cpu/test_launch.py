"""Threads, blocks that wait for each other, and everything that calls back into Python."""

import _thread
import math
import multiprocessing
import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as ct
from tilewright.backends.cpu import launch
from tilewright.backends.cpu.threads import pool, wanted
from tilewright.core.errors import TileAssertionError

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_THREADS", str(request.param))
    with ct.backend("cpu"):
        yield request.param


@ct.kernel
def count(visits):
    ct.atomic_add(visits, (ct.bid(2), ct.bid(1), ct.bid(0)), 1)


def test_every_block_runs_once():
    visits = np.zeros((7, 61, 257), np.int32)
    ct.launch(None, visits.shape[::-1], count, (visits,))
    assert (visits == 1).all()


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_atomics_lose_no_update(dtype):
    @ct.kernel
    def hammer(bins):
        ct.atomic_add(bins, ct.arange(64, dtype=ct.int32) % 4, 1)

    bins = np.zeros(4, dtype)
    ct.launch(None, (20_000,), hammer, (bins,))
    assert bins.tolist() == [320_000] * 4


def test_a_lock_protects_plain_accesses():
    @ct.kernel
    def add_under_lock(lock, total):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) == 1:
            pass
        ct.store(total, (0,), ct.load(total, (0,), (256,)) + 1)
        ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)

    total = np.zeros(256, np.int32)
    ct.launch(None, (5000,), add_under_lock, (np.zeros(1, np.int32), total))
    assert (total == 5000).all()


@ct.kernel
def wait_for_next(flags):
    i = ct.bid(0)
    while ct.atomic_add(flags, i + 1, 0) == 0:
        pass
    ct.atomic_xchg(flags, i, ct.atomic_add(flags, i + 1, 0) + 1)


def test_blocks_may_wait_for_later_ones():
    flags = np.array([0] * 50 + [1], np.int32)
    ct.launch(None, (50,), wait_for_next, (flags,))
    assert flags.tolist() == list(range(51, 0, -1))


def test_too_many_waiting_blocks_are_refused(monkeypatch):
    monkeypatch.setattr(launch, "MOST_THREADS", 8)
    monkeypatch.setattr(launch, "_HOPELESS", 0.1)
    with pytest.raises(ct.TileUnsupportedFeatureError, match="50 blocks of this grid wait"):
        ct.launch(None, (50,), wait_for_next, (np.zeros(51, np.int32),))


def test_long_loops_that_only_seem_to_wait_are_not_refused(monkeypatch):
    @ct.kernel
    def count_up(counts):
        while ct.atomic_add(counts, ct.bid(0), 1) < 99_999:
            pass

    monkeypatch.setattr(launch, "MOST_THREADS", 4)
    counts = np.zeros(40, np.int32)
    ct.launch(None, (40,), count_up, (counts,))
    assert (counts == 100_000).all()


def test_a_barrier_made_of_atomics():
    @ct.kernel
    def rotate(arrived, values):
        for turn in range(5):
            mine = ct.load(values, (turn, (ct.bid(0) + 1) % 40), (1, 1))
            ct.store(values, (turn + 1, ct.bid(0)), mine)
            ct.atomic_add(arrived, turn, 1)
            while ct.atomic_add(arrived, turn, 0) < ct.num_blocks(0):
                pass

    values = np.zeros((6, 40), np.int32)
    values[0] = np.arange(40)
    ct.launch(None, (40,), rotate, (np.zeros(5, np.int32), values))
    assert values[5].tolist() == np.roll(np.arange(40), -5).tolist()


@ct.kernel
def meet_unless(absent: int, values):
    ct.store(values, (0, ct.bid(0)), ct.bid(0))
    if ct.bid(0) != absent:
        ct.grid_barrier()
    ct.store(values, (1, ct.bid(0)), ct.sum(ct.load(values, (0, 0), (1, 32))))


def test_a_barrier_over_the_grid():
    values = np.zeros((2, 32), np.int32)
    ct.launch(None, (32,), meet_unless, (-1, values))
    assert (values[1] == 496).all()


@pytest.mark.parametrize("absent", [0, 31])
def test_a_skipped_barrier_is_a_deadlock(absent):
    with pytest.raises(ct.TileCheckError, match="Deadlock"):
        ct.launch(None, (32,), meet_unless, (absent, np.zeros((2, 32), np.int32)))


def test_launches_from_several_threads_share_the_helpers():
    def launch_often():
        visits = np.zeros((1, 100, 100), np.int32)
        for _ in range(300):
            with ct.backend("cpu"):
                ct.launch(None, (100, 100, 1), count, (visits,))
        return np.unique(visits).tolist()

    with ThreadPoolExecutor(3) as callers:
        assert [job.result() for job in [callers.submit(launch_often) for _ in range(3)]] == [[300]] * 3


def test_a_failed_assertion_names_the_line_the_block_and_the_element():
    @ct.kernel
    def positive(x):
        ct.assert_(ct.load(x, (ct.bid(0),), (1024,)) > 0, "x must be positive")

    x = np.ones(1 << 22, np.float32)
    ct.launch(None, (4096,), positive, (x,))
    x[4000 * 1024 + 37] = 0
    with pytest.raises(TileAssertionError) as caught:
        ct.launch(None, (4096,), positive, (x,))
    assert "block (4000, 0, 0) at tile element [37]: x must be positive" in str(caught.value)
    assert "ct.assert_(ct.load" in str(caught.value)


def test_print_also_works_from_the_disk_cache(capsys):
    def greet():
        ct.printf("%d: %.1f\n", ct.bid(0), ct.arange(4, dtype=ct.int32).reshape((2, 2)).transpose() / 2)

    for _ in range(2):
        ct.launch(None, (1,), ct.kernel(greet), ())
        assert capsys.readouterr().out == "0: [[0.0, 1.0], [0.5, 1.5]]\n"


@ct.kernel
def forever(x):
    value = ct.load(x, (ct.bid(0),), (16,))
    while ct.sum(value) > 0:
        value = value + 1
        ct.store(x, (ct.bid(0),), value)


@pytest.mark.parametrize("kernel", [forever, wait_for_next])
def test_ctrl_c_stops_every_thread(kernel):
    x = np.ones(64, np.float64) if kernel is forever else np.zeros(64, np.int32)
    ct.launch(None, (0,), kernel, (x,))
    threading.Timer(0.1, _thread.interrupt_main).start()  # It could not run if the kernel held the GIL.
    with pytest.raises(KeyboardInterrupt):
        ct.launch(None, (4,), kernel, (x,))
    before = x.copy()
    time.sleep(0.05)
    assert (x == before).all()


def test_the_work_is_shared_among_the_threads(threads, monkeypatch):
    seen, tick = set(), launch.Worker.tick
    monkeypatch.setattr(launch.Worker, "tick", lambda worker: (seen.add(worker), tick(worker)))

    @ct.kernel
    def churn(x):
        value = ct.load(x, (ct.bid(0),), (1024,))
        for _ in range(20_000):
            value = value * 0.5 + 1
        ct.store(x, (ct.bid(0),), value)

    x = np.zeros(64 * 1024, np.float32)
    ct.launch(None, (64,), churn, (x,))
    assert len(seen) == threads
    assert (x == 2).all()


def test_extra_memory_does_not_grow_with_the_arrays(threads):
    @ct.kernel
    def flip(x):
        tile = ct.load(x, (ct.bid(0), ct.bid(1)), (64, 64))
        ct.store(x, (ct.bid(0), ct.bid(1)), ct.cumsum(tile.transpose(), 1))

    x = np.ones((4096, 4096), np.float32)[:, ::2]
    ct.launch(None, (1, 1), flip, (x,))
    pool.forget()
    tracemalloc.start()
    ct.launch(None, (64, 32), flip, (x,))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x[-1, -64:].tolist() == list(range(1, 65))
    assert 64 * 64 * 4 < peak < threads * 6 * 64 * 64 * 4


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", 64), ("250000 100000", 3), ("9000000 100000", 64)])
def test_a_container_limits_the_threads(limit, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr("tilewright.core.system._CPU_MAX", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("TILEWRIGHT_CPU_THREADS")
    assert wanted() == cores


def count_all():
    visits = np.zeros((4, 100, 100), np.int32)
    ct.launch(None, visits.shape[::-1], count, (visits,))
    assert visits.sum() == math.prod(visits.shape)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_threads():
    count_all()
    child = multiprocessing.get_context("fork").Process(target=count_all)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_load_is_over_before_a_later_release():
    """The host overwrites the array as soon as the flag allows it, while the kernel is kept waiting."""

    @ct.kernel
    def take(data, flags, out):
        tile = ct.load(data, 0, 16)
        gathered = ct.gather(data, ct.arange(16, dtype=ct.int32))
        ct.store(flags, 0, 1, memory_order=ct.MemoryOrder.RELEASE, memory_scope=ct.MemoryScope.SYS)
        while ct.load(flags, 1, (), memory_order=ct.MemoryOrder.ACQUIRE, memory_scope=ct.MemoryScope.SYS) == 0:
            pass
        ct.store(out, 0, tile + gathered)

    def overwrite():
        while not flags[0]:
            time.sleep(0.001)
        data[:] = 100
        flags[1] = 1

    data, flags, out = np.ones(16, np.int32), np.zeros(2, np.int32), np.zeros(16, np.int32)
    threading.Thread(target=overwrite, daemon=True).start()
    with ct.backend("cpu"):
        ct.launch(None, (1,), take, (data, flags, out))
    assert (out == 2).all()
