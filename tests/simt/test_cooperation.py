"""Threads that work together: warps, atomics, barriers, clusters and grids."""

import numpy as np
import pytest
from simt.machines import zeros

import tilewright.simt as cl

LANES = np.arange(32)
CLUSTER = cl.MbarrierScope.CLUSTER


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
def test_shuffles(machine, dtype):
    @cl.kernel
    def kernel(x, out):
        i = cl.lane_index()
        out[0, i] = cl.shfl_sync(x[i], 31 - i)
        out[1, i] = cl.shfl_sync(x[i], 9, width=8)
        out[2, i] = cl.shfl_up_sync(x[i], 3, 16)
        out[3, i] = cl.shfl_down_sync(x[i], 3, 16)
        out[4, i] = cl.shfl_xor_sync(cl.Vector(x[0], x[i]), 5)[1]
        out[5, i] = cl.shfl_xor_sync(x[i], 8, 8)
        if i % 2:
            out[6, i] = cl.shfl_xor_sync(x[i], 2, mask=0xAAAAAAAA)

    machine.launch((1,), (32,), kernel, LANES.astype(dtype), out := zeros(7, 32, dtype=dtype))
    up, down = np.where(LANES % 16 < 3, LANES, LANES - 3), np.where(LANES % 16 > 12, LANES, LANES + 3)
    np.testing.assert_array_equal(
        out, [31 - LANES, LANES & ~7 | 1, up, down, LANES ^ 5, LANES & ~8, (LANES ^ 2) * (LANES % 2)]
    )


def test_votes(machine):
    @cl.kernel
    def kernel(out):
        i = cl.lane_index()
        half = 0xFFFF << (i & 16)
        out[0, i] = cl.vote_ballot_sync(i % 3 == 0)
        out[1, i] = cl.vote_any_sync(i == 20, half)
        out[2, i] = cl.vote_all_sync(i != 20, half)
        out[3, i] = cl.vote_uniform_sync(i < 8, half) + 2 * cl.vote_uniform_sync(True, cl.full_mask()).astype(cl.int32)
        out[4, i] = cl.elect_sync()
        if i >= 4:
            out[5, i] = cl.elect_sync(0xFFFFFFF0)
            cl.syncwarp(0xFFFFFFF0)

    machine.launch((1,), (32,), kernel, out := zeros(6, 32))
    assert (out[0] == 0x49249249).all()
    np.testing.assert_array_equal(out[1:4], [LANES >= 16, LANES < 16, 2 + (LANES >= 16)])
    assert out[4:].sum(1).tolist() == [1, 1]


ATOMICS = [
    (cl.atomic_add, np.float32, 10, 10 + 64 * 65 // 2),
    (cl.atomic_add, np.float16, -2048, 32),
    (cl.atomic_sub, np.int64, 10, 10 - 64 * 65 // 2),
    (cl.atomic_sub, np.uint32, 3000, 3000 - 64 * 65 // 2),
    (cl.atomic_and, np.int32, -1, 0),
    (cl.atomic_or, np.int64, 256, 256 + 127),
    (cl.atomic_xor, np.uint8, 1, 65),
    (cl.atomic_min, np.float32, 7, 1),
    (cl.atomic_max, np.int16, 7, 64),
]


@pytest.mark.parametrize(("atomic", "dtype", "start", "end"), ATOMICS)
def test_atomics_in_global_and_shared_memory(machine, atomic, dtype, start, end):
    @cl.kernel
    def kernel(cells):
        i, shared = cl.thread_index(0), cl.shared_array(8, cells.dtype)
        if i < 8:
            shared[i] = cells[1]
        cl.syncthreads()
        atomic(cells.get_base_pointer(), i + 1)
        atomic(shared.get_element_pointer(1), i + 1, memory_order=cl.MemoryOrder.SEQ_CST)
        cl.syncthreads()
        if i == 0:
            cells[1] = shared[1]

    machine.launch((1,), (64,), kernel, cells := np.full(4, start, dtype))
    assert cells.tolist() == [end, end, start, start]


def test_atomics_give_the_old_value(machine):
    @cl.kernel
    def kernel(cells, olds):
        i, p = cl.thread_index(0), cells.get_base_pointer()
        olds[0, i], olds[1, i] = cl.atomic_inc(p, 4), cl.atomic_dec(p + 1, 4)
        olds[2, i], olds[3, i] = cl.atomic_xchg(p + 2, i + 1), cl.atomic_cas(p + 3, 0, i + 1)

    machine.launch((1,), (8,), kernel, cells := zeros(4, dtype=np.uint32), olds := zeros(4, 8))
    assert sorted(olds[0]) == [0, 0, 1, 1, 2, 2, 3, 4] and sorted(olds[1]) == [0, 0, 1, 2, 3, 3, 4, 4]
    assert cells[:2].tolist() == [3, 2] and sorted([*olds[2], cells[2]]) == [*range(9)]
    assert sorted(olds[3]) == [0, *[cells[3]] * 7] and olds[3, cells[3] - 1] == 0


def test_a_block_waits_for_another(machine):
    @cl.kernel
    def kernel(flag, data):
        if cl.block_index(0) == 1:
            data[0] = 42
            flag.get_base_pointer().atomic_store(1)
        else:
            for _ in range(1_000_000):
                if flag.get_base_pointer().atomic_load():
                    break
            data[1] = data[0]

    machine.launch((2,), (1,), kernel, zeros(1), data := zeros(2))
    assert data.tolist() == [42, 42]


@pytest.mark.parametrize("aligned", [True, False])
def test_barriers_count_and_can_be_named(machine, aligned):
    @cl.kernel
    def kernel(out, pair):
        i, mail = cl.thread_index(0), cl.shared_array(32, cl.int32)
        out[0, i] = cl.syncthreads_count(i % 3 == 0)
        out[1, i] = cl.syncthreads_and(i < 99).astype(cl.int32) + 2 * cl.syncthreads_and(i < 100).astype(cl.int32)
        out[2, i] = cl.syncthreads_or(i == 99).astype(cl.int32) + 2 * cl.syncthreads_or(i > 99).astype(cl.int32)
        cl.barrier_sync_block(aligned=aligned)
        if cl.warp_index() == 0:
            mail[i] = i + 7
            cl.barrier_arrive_block(pair, 1, aligned=aligned)
        elif cl.warp_index() == 2:
            cl.barrier_sync_block(64, 1, aligned=aligned)
            out[3, i] = mail[31 - cl.lane_index()] + cl.barrier_reduce_block(
                cl.BarrierReductionKind.POP_COUNT, i, 32, 2, aligned=aligned
            )

    machine.launch((1,), (100,), kernel, out := zeros(4, 100), 64)
    assert (out[:3].T == [34, 2, 1]).all()
    np.testing.assert_array_equal(out[3, 64:96], 70 - LANES)


def test_a_cooperative_grid_has_a_barrier(machine):
    @cl.kernel
    def kernel(x, out):
        i = cl.block_index(0)
        if cl.thread_index(0) == 0:
            x[i] = i + 1
        cl.barrier_sync_grid()
        out[i, cl.thread_index(0)] = x[(i + 1) % 3]

    machine.launch((3,), (40,), kernel, zeros(3), out := zeros(3, 40), cooperative=True)
    assert (out.T == [2, 3, 1]).all()


def test_clusters_of_any_shape(hopper):
    @cl.kernel
    def kernel(out):
        own = cl.shared_array(2, cl.int32)
        x, y = cl.block_index(0), cl.block_index(1)
        own[0], own[1] = 10 * y + x, 0
        cl.barrier_sync_cluster()
        rank = cl.block_in_cluster_index(0) + cl.block_in_cluster_count(0) * cl.block_in_cluster_index(1)
        out[y, x, 0] = cl.map_shared_to_cluster(own, (rank + 1) % 4).load()
        cl.atomic_add(cl.map_shared_to_cluster(own.get_element_pointer(1), 0), 1 << rank)
        cl.barrier_arrive_cluster()
        out[y, x, 1] = cl.cluster_index(1) * 10 + cl.cluster_index(0)
        out[y, x, 2] = (
            cl.cluster_count(1) * 1000 + cl.cluster_count(0) * 100 + cl.block_count(1) * 10 + cl.block_count(0)
        )
        cl.barrier_wait_cluster()
        out[y, x, 3] = own[1]

    hopper.launch((6, 4), (1,), kernel, out := zeros(4, 6, 4), block_in_cluster_count=(2, 2))
    for y, x in np.ndindex(4, 6):
        dy, dx = divmod((y % 2 * 2 + x % 2 + 1) % 4, 2)
        following = 10 * (y - y % 2 + dy) + x - x % 2 + dx
        assert out[y, x].tolist() == [following, y // 2 * 10 + x // 2, 2346, 15 * (x % 2 == y % 2 == 0)]


def test_mbarriers_by_state_and_by_parity(hopper):
    @cl.kernel
    def kernel(out):
        i, data = cl.thread_index(0), cl.shared_array((2, 64), cl.int32)
        barrier = cl.shared_array(1, cl.mbarrier).get_base_pointer()
        if i == 0:
            cl.mbarrier_initialize(barrier, out.shape[1] + 1)
            cl.mbarrier_expect_transaction(barrier, 16)
        cl.syncthreads()
        out[0, i] = cl.mbarrier_test_wait_parity(barrier, 0) or not cl.mbarrier_try_wait_parity(barrier, True)
        data[0, i] = i
        if i == 0:
            cl.mbarrier_complete_transaction(barrier, 16)
            cl.mbarrier_arrive(barrier, drop=True)
        state = cl.mbarrier_arrive(barrier)
        cl.mbarrier_wait(barrier, state)
        data[1, i] = data[0, 63 - i] + cl.mbarrier_test_wait(barrier, state).astype(cl.int32)
        cl.syncwarp()
        if cl.elect_sync():
            cl.mbarrier_arrive(barrier, 32)
        cl.mbarrier_wait_parity(barrier, 1, scope=CLUSTER)
        cl.syncthreads()
        out[1, i] = data[1, (i + 32) % 64]
        if i == 0:
            cl.mbarrier_invalidate(barrier)

    hopper.launch((1,), (64,), kernel, out := zeros(2, 64))
    np.testing.assert_array_equal(out, [[0] * 64, 64 - (np.arange(64) + 32) % 64])


def test_a_block_mails_its_neighbour(hopper):
    @cl.kernel
    def kernel(out):
        i, me = cl.thread_index(0), cl.block_index(0)
        box = cl.shared_array((32, 2), cl.float32, alignment=8)
        barrier = cl.shared_array(1, cl.mbarrier).get_base_pointer()
        if i == 0:
            cl.mbarrier_initialize(barrier, 1)
        cl.barrier_sync_cluster()
        theirs = cl.map_shared_to_cluster(barrier, 1 - me)
        if i == 0:
            cl.mbarrier_arrive_expect_transaction(theirs, 256, scope=CLUSTER)
        to = cl.map_shared_to_cluster(box.get_element_pointer((i, 0)), 1 - me)
        cl.store_async_cluster(to, cl.Vector(i, me, dtype=cl.float32), theirs)
        cl.mbarrier_wait_parity(barrier, 0, scope=CLUSTER)
        out[me, i] = box[31 - i, 0] + 100 * box[i, 1]
        cl.barrier_sync_cluster()

    hopper.launch((2,), (32,), kernel, out := zeros(2, 32), block_in_cluster_count=(2,))
    np.testing.assert_array_equal(out, [131 - LANES, 31 - LANES])


def test_ballots_and_masks_are_unsigned(machine):
    @cl.kernel
    def kernel(out):
        i = cl.lane_index()
        odd = cl.vote_ballot_sync(i % 2 == 1)
        out[0, i], out[1, i], out[2, i] = odd, odd >> 31, cl.full_mask()
        out[3, i], out[4, i] = odd & ((1 << i) - 1), (odd >> i) & ~2
        out[5, i] = cl.vote_ballot_sync(True) == -1

    machine.launch((1,), (32,), kernel, out := zeros(6, 32, dtype=np.int64))
    odd = 0xAAAAAAAA
    assert out.T.tolist() == [[odd, 1, 2**32 - 1, odd & ((1 << i) - 1), (odd >> i) & ~2, 1] for i in range(32)]


@pytest.mark.parametrize(("order", "expected"), [("RELEASE", "PF"), ("ACQUIRE", "FP"), ("ACQ_REL", "PFP")])
def test_a_proxy_fence_precedes_a_release_and_follows_an_acquire(order, expected):
    order = cl.MemoryOrder[order]

    @cl.kernel
    def kernel():
        cl.fence(order, cl.MemoryScope.DEVICE, to_proxy=cl.FenceProxy.ASYNC)

    lines = cl.compile_simt(kernel, [()], "sm_90").ptx.split()
    assert "".join("P" if "proxy" in word else "F" for word in lines if word.startswith("fence.")) == expected
