"""Orders, scopes and proxies: each kernel is run with what the PTX ISA asks for, and with something less."""

from contextlib import nullcontext

import numpy as np
import pytest
from sim.threads import GLOBAL, Threads, reported

import tilewright as ct
from tilewright.backends.sim import ledger
from tilewright.core.dtypes import bool_, int32, uint32
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.thread import ops, simt
from tilewright.thread.kernel import Slot, TensorMap

RELAXED, ACQUIRE, RELEASE, ACQ_REL = (MemoryOrder[name] for name in ("RELAXED", "ACQUIRE", "RELEASE", "ACQ_REL"))
BLOCK, CLUSTER, DEVICE, SYS = (MemoryScope[name] for name in ("BLOCK", "CLUSTER", "DEVICE", "SYS"))
OWN_SHARED, ALL_SHARED = "proxy.async.shared::cta", "proxy.async.shared::cluster"


def verdict(pattern):
    return reported(pattern) if pattern else nullcontext()


def fences(k, *kinds):
    for kind in filter(None, kinds):
        k.emit(ops.WarpSync() if kind == "sync" else ops.Fence(kind))


def spin(k, read):
    k.loop([], lambda: [k.equals(read(), 0)])


def add(k, address, number, order, scope=DEVICE, returns=True):
    op = ops.Atomic("add", GLOBAL, address, k.int(number), order=order, scope=scope)
    return k.value(op, int32) if returns else k.emit(op)


def row_map(slot=0):
    return TensorMap(int32, Slot(slot), (32, 1), (32,), (32, 1), 0)


def tma_load(k, full, multicast=0):
    k.emit(ops.TensorLoad(0, (k.int(0), k.int(0)), k.shared(), full, multicast))


# ---- Between blocks


def pass_message(
    release=(RELEASE, DEVICE),
    acquire=(ACQUIRE, DEVICE),
    before=("sync",),
    after=("sync",),
    first="write",
    second="read",
    other_flag=False,
    cluster=1,
):
    """Block 1 accesses some data and raises a flag. Block 0 waits for the flag, and accesses the data."""
    data, flags = np.zeros((1, 32), np.int32), np.zeros(2, np.int32)
    k = Threads(data, flags, cluster=cluster, tensor_maps=[row_map()])
    (full,) = k.mbarriers(512, 1)

    def access(kind, value):
        if kind == "read":
            k.take(0, int32, 1)
        elif kind == "write":
            k.give(0, k.int(value))
        else:
            k.elected(lambda: [k.emit(ops.MbarrierArrive(full, expect=128)), tma_load(k, full)])
            k.wait(full, 0)

    def send():
        access(first, 1)
        fences(k, *before)
        k.elected(lambda: k.store(k.element(1, 0), k.int(1), order=release[0], scope=release[1]))

    def wait():
        spin(k, lambda: k.load(k.element(1, 0), order=RELAXED, scope=acquire[1]))
        k.load(k.element(1, int(other_flag)), order=acquire[0], scope=acquire[1])

    def receive():
        k.elected(wait)
        fences(k, *after)
        access(second, 2)

    k.if_(k.equals(k.special("ctaid.x"), 1), send, receive)
    k.run(2)


@pytest.mark.parametrize(("first", "second"), [("write", "read"), ("read", "write"), ("write", "write")])
@pytest.mark.parametrize(
    ("changes", "ordered"),
    [
        ({}, True),
        ({"release": (RELEASE, SYS)}, True),
        ({"release": (RELAXED, DEVICE)}, False),
        ({"acquire": (RELAXED, DEVICE)}, False),
        ({"other_flag": True}, False),
        ({"before": ()}, False),
        ({"after": ()}, False),
        ({"release": (RELAXED, DEVICE), "before": ("sync", "acq_rel.gpu")}, True),
        ({"release": (RELAXED, DEVICE), "before": ("acq_rel.gpu",)}, False),
        ({"release": (RELAXED, DEVICE), "before": ("sync", "acquire.gpu")}, False),
        ({"release": (RELAXED, DEVICE), "before": ("sync", "acq_rel.cta")}, False),
        ({"acquire": (RELAXED, DEVICE), "after": ("acq_rel.gpu", "sync")}, True),
        ({"acquire": (RELAXED, DEVICE), "after": ("acq_rel.cluster", "sync")}, False),
        ({"acquire": (RELAXED, DEVICE), "after": ("acq_rel.cluster", "sync"), "cluster": 2}, True),
        ({"acquire": (RELAXED, DEVICE), "after": ("release.gpu", "sync")}, False),
    ],
)
def test_a_message_needs_a_release_and_an_acquire_of_its_flag(changes, ordered, first, second):
    with verdict(not ordered and rf"this {second} of global .* after the {first} by lane .* of block \(1, 0, 0\)"):
        pass_message(first=first, second=second, **changes)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("acquiring", [BLOCK, CLUSTER, DEVICE])
@pytest.mark.parametrize("releasing", [BLOCK, CLUSTER, DEVICE])
def test_both_scopes_must_span_both_blocks(releasing, acquiring, cluster):
    enough = {DEVICE, CLUSTER} if cluster == 2 else {DEVICE}
    with verdict(not {releasing, acquiring} <= enough and "race"):
        pass_message((RELEASE, releasing), (ACQUIRE, acquiring), cluster=cluster)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize(
    ("before", "after", "pattern"),
    [
        ("proxy.async.global", "", ""),
        ("", "proxy.async", ""),
        ("", "", "missing proxy fence: .* the write by .* of block .* this read"),
        (OWN_SHARED, ALL_SHARED, "missing proxy fence"),
    ],
)
def test_tma_reads_another_blocks_write_through_a_fence_on_either_side(before, after, pattern, cluster):
    with verdict(pattern):
        pass_message(before=(before, "sync"), after=("sync", after), second="tma", cluster=cluster)


def test_a_tma_load_is_released_once_it_has_been_waited_for():
    pass_message(first="tma", second="write")
    with reported("after the read by the TMA unit"):
        pass_message(release=(RELAXED, DEVICE), first="tma", second="write")


def last_block_adds_up(order_of, blocks=4):
    """Each block adds to a total and counts itself. The last reads the total, and resets the count."""
    total, count, out = (np.zeros(1, np.int32) for _ in range(3))
    k = Threads(total, count, out, threads=1)

    def finish():
        k.give(2, k.load(k.element(0)))
        k.give(1, k.int(0))

    def arrive():
        add(k, k.element(0), 5, RELAXED, returns=False)
        k.when(k.equals(add(k, k.element(1), 1, order_of(block)), blocks - 1), finish)

    for block in range(blocks):
        k.when(k.equals(k.special("ctaid.x"), block), arrive)
    k.run(blocks)
    assert (out[0], count[0]) == (5 * blocks, 0)


def test_atomics_pass_on_the_releases_before_them():
    last_block_adds_up(lambda block: ACQUIRE if block == 3 else RELEASE)
    with reported(r"this read .* after the write by .* of block \(1, 0, 0\)"):
        last_block_adds_up(lambda block: RELAXED if block == 1 else ACQ_REL)


@pytest.mark.parametrize("returns", [True, False])
def test_only_an_atomic_that_returns_observes_the_writes_before_it(returns):
    k = Threads(np.zeros(1, np.int32), threads=1)
    add(k, k.element(0), 1, RELAXED, returns=returns)
    k.when(k.equals(k.special("ctaid.x"), 2), lambda: k.give(0, k.int(0)))
    with verdict(not returns and "race"):
        k.run(3)


@pytest.mark.parametrize("cluster", [1, 2])
def test_blocks_may_write_one_value_but_not_two(cluster):
    for value, pattern in ((lambda k: k.int(7), ""), (lambda k: k.special("ctaid.x"), "this write .* after the write")):
        k = Threads(np.zeros(32, np.int32), cluster=cluster)
        k.give(0, value(k))
        with verdict(pattern):
            k.run(2)


def test_a_read_only_load_must_not_see_another_blocks_write():
    k = Threads(np.zeros(32, np.int32), cooperative=True)
    block = k.special("ctaid.x")
    k.when(k.equals(block, 0), lambda: k.give(0, k.tid))
    k.emit(ops.GridSync())
    k.when(k.equals(block, 1), lambda: k.load(k.element(0, k.tid), read_only=True))
    with reported(r"marked read-only, but `t.store` .* of block \(0, 0, 0\)", "k.load"):
        k.run(2)


def test_a_full_ledger_is_checked_before_it_is_emptied(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_BYTES", 3 * ledger.ACCESS_BYTES)
    k = Threads(np.zeros(32, np.int32))
    k.give(0, k.special("ctaid.x"))
    with reported("race"):
        k.run(3)


# ---- A stage of a pipeline


def refill(use, consumer=("sync",), producer=(), order=RELEASE, cluster=1):
    """Warp 1 of each block uses a stage and hands it back. Warp 0 of the first block then fills them all by TMA."""
    x = np.arange(32, dtype=np.int32)
    k = Threads(x, threads=64, cluster=cluster, tensor_maps=[row_map()])
    full, empty = k.mbarriers(512, 1, cluster)
    k.emit(ops.ClusterSync())

    def consume():
        k.elected(lambda: k.emit(ops.MbarrierArrive(full, expect=128)))
        if use == "ldmatrix":
            k.value(ops.LoadMatrix(k.shared((k.bits(k.lane, 0, 3), 16)), 1), uint32)
        elif use == "read":
            k.load(k.shared((k.lane, 4)))
        else:
            k.store(k.shared((k.lane, 4)), k.lane)
        fences(k, *consumer)
        address = k.value(simt.MapShared(empty, k.int(0)), int32)
        k.elected(lambda: k.emit(simt.MbarrierSignal(address, remote=True, order=order)))
        k.wait(full, 0)

    def produce():
        k.wait(empty, 0)
        fences(k, *producer)
        tma_load(k, full, 3 if cluster == 2 else 0)

    first_thread = k.apply("and", k.equals(k.tid, 0), k.equals(k.special("cluster_ctarank"), 0))
    k.if_(k.equals(k.warp, 1), consume, lambda: k.when(first_thread, produce))
    k.emit(ops.ClusterSync())
    k.run(cluster)


@pytest.mark.parametrize("use", ["read", "ldmatrix", "write"])
@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"consumer": (OWN_SHARED, "sync")}, ""),
        ({"consumer": ("sync", OWN_SHARED)}, ""),
        ({"producer": (OWN_SHARED,)}, ""),
        ({}, "missing proxy fence: .* and this write of shared offset"),
        ({"consumer": ("proxy.async.global", "sync")}, "missing proxy fence"),
        ({"consumer": (OWN_SHARED,)}, "race"),
        ({"consumer": (OWN_SHARED, "sync"), "order": RELAXED}, "race"),
        ({"consumer": (OWN_SHARED, "sync", "acq_rel.cta"), "order": RELAXED}, ""),
        ({"cluster": 2, "consumer": (OWN_SHARED, "sync")}, ""),
        ({"cluster": 2, "producer": (ALL_SHARED,)}, ""),
        ({"cluster": 2, "producer": (OWN_SHARED,)}, "missing proxy fence: .* of cluster rank 1"),
    ],
)
def test_a_stage_that_threads_used_goes_back_to_tma_through_a_fence(use, changes, pattern):
    with verdict(pattern):
        refill(use, **changes)


@pytest.mark.parametrize("fence", ["proxy.async", OWN_SHARED])
def test_a_tma_store_follows_an_ordinary_read_of_its_target_through_a_fence(fence):
    k = Threads(np.zeros(32, np.int32), tensor_maps=[row_map()])
    k.store(k.shared((k.lane, 4)), k.take(0, int32, 1))
    fences(k, fence, "sync")
    k.elected(lambda: k.emit(ops.TensorStore(0, (k.int(0), k.int(0)), k.shared())))
    k.emit(ops.AsyncCommit(bulk=True))
    k.emit(ops.AsyncWait(0, bulk=True))
    with verdict(fence == OWN_SHARED and "missing proxy fence: .* the read .* this write of global"):
        k.run()


# ---- Within a cluster


@pytest.mark.parametrize("acquiring", [BLOCK, CLUSTER])
@pytest.mark.parametrize("releasing", [BLOCK, CLUSTER])
def test_a_write_to_a_peer_is_announced_at_the_clusters_scope(releasing, acquiring):
    k = Threads(threads=1, cluster=2)
    (full,) = k.mbarriers(512, 1)
    k.emit(ops.ClusterSync())
    other = k.apply("xor", k.special("cluster_ctarank"), 1)
    cell, barrier = (k.value(simt.MapShared(address, other), int32) for address in (k.shared(), full))
    k.emit(ops.Store(ops.Space.CLUSTER, cell, k.int(1)))
    k.emit(simt.MbarrierSignal(barrier, remote=True, scope=releasing))
    spin(k, lambda: k.cast(k.value(simt.MbarrierTest(full, k.int(0), scope=acquiring), bool_), int32))
    k.load(k.shared())
    with verdict(BLOCK in (releasing, acquiring) and "race: nothing orders this read"):
        k.run(2)


@pytest.mark.parametrize("fence", ["mbarrier_init.release.cluster", ""])
def test_a_relaxed_arrival_at_the_clusters_barrier_publishes_only_what_was_fenced(fence):
    k = Threads(cluster=2)
    k.elected(lambda: [k.emit(ops.MbarrierInit(k.shared(), 1)), fences(k, fence)])
    k.emit(simt.ClusterArrive(releases=False))
    k.emit(simt.ClusterWait())
    k.wait(k.shared(), 1)
    with verdict(not fence and "race: .*t.mbarrier_init"):
        k.run(2)


@pytest.mark.parametrize("scope", [BLOCK, CLUSTER])
def test_atomics_on_a_peers_shared_memory_need_the_clusters_scope(scope):
    k = Threads(cluster=2)
    cell = k.value(simt.MapShared(k.shared(), k.int(0)), int32)
    k.emit(ops.Atomic("add", ops.Space.CLUSTER, cell, k.int(1), scope=scope))
    k.emit(ops.ClusterSync())
    with verdict(scope is BLOCK and "race"):
        k.run(2)


# ---- Between launches


@ct.kernel
def copy_one_way(source, target):
    ct.grid_dependency_control_launch_dependents()
    ct.store(target, 0, ct.load(source, 0, 256))


@ct.kernel
def copy_around_a_wait(early_source, early_target, source, target):
    ct.store(early_target, 0, ct.load(early_source, 0, 256))
    ct.grid_dependency_control_wait()
    ct.store(target, 0, ct.load(source, 0, 256))


@pytest.mark.parametrize(
    ("names", "dependent", "pattern"),
    [
        ("acba", True, ""),
        ("bcab", True, "this read of .* not after a griddepcontrol.wait, .* copy_one_way"),
        ("cabc", True, "this write of"),
        ("bcab", False, ""),
    ],
)
def test_a_dependent_launch_waits_before_it_touches_the_last_ones_memory(names, dependent, pattern, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90")
    arrays = dict(zip("abc", np.zeros((3, 256), np.int32)))
    with ct.backend("sim"):
        ct.launch(None, (1,), copy_one_way, (arrays["a"], arrays["b"]))
        with verdict(pattern):
            args = [arrays[name] for name in names]
            ct.launch(None, (1,), copy_around_a_wait, args, programmatic_dependent_launch=dependent)


def test_a_launch_has_finished_once_the_host_has_changed_its_arrays(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90")
    a, b, c = np.zeros((3, 256), np.int32)
    with ct.backend("sim"):
        ct.launch(None, (1,), copy_one_way, (a, b))
        b[:] = 5
        ct.launch(None, (1,), copy_around_a_wait, (b, c, c, a), programmatic_dependent_launch=True)
    assert (a == 5).all()


@pytest.mark.parametrize(("releasing", "acquiring"), [(RELEASE, ACQUIRE), (RELAXED, ACQUIRE), (RELEASE, RELAXED)])
def test_a_flag_may_stand_in_for_the_wait(releasing, acquiring):
    data, flag = np.zeros((2, 1), np.int32)
    first, second = (Threads(data, flag, threads=1) for _ in range(2))
    first.emit(ops.GridDependency("launch_dependents"))
    first.give(0, first.int(7))
    add(first, first.element(1), 1, releasing)
    first.run()
    spin(second, lambda: add(second, second.element(1), 0, acquiring))
    second.load(second.element(0))
    with verdict(RELAXED in (releasing, acquiring) and "not after a griddepcontrol.wait"):
        second.run(dependent=True)
