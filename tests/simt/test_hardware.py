"""TMA, cp.async, matrix moves and tensor cores."""

import numpy as np
import pytest
from simt.machines import BF16, zeros

import tilewright.simt as cl

M8N8 = cl.MatrixLoadShape.M8N8
random = np.random.default_rng(0)


def new_mbarrier(count=1):
    barrier = cl.shared_array(1, cl.mbarrier).get_base_pointer()
    if cl.thread_index(0) == 0:
        cl.mbarrier_initialize(barrier, count)
    cl.syncthreads()
    return barrier


@pytest.mark.parametrize("order", ["C", "F"])
def test_tma_pads_its_loads_and_clips_its_stores(hopper, order):
    listed = 1 if order == "C" else -1

    @cl.kernel
    def kernel(source, out):
        from_map, to_map = [cl.tensor_map_tiled(each, (4, 8)[::listed], order=order) for each in (source, out)]
        box, barrier = cl.shared_array((4, 8), cl.int32, alignment=128), new_mbarrier()
        i, corner = cl.thread_index(0), (4 * cl.block_index(1), 8 * cl.block_index(0))[::listed]
        cl.prefetch_tensor_map(from_map, predicate=i == 0)
        if i == 0:
            cl.mbarrier_arrive_expect_transaction(barrier, from_map.get_transaction_bytes())
        cl.copy_async_bulk_tensor_global_to_shared(from_map.as_opaque_ptr(), corner, box, barrier, predicate=i == 0)
        cl.mbarrier_wait_parity(barrier, 0)
        box[i // 8, i % 8] += 1000
        cl.fence_proxy_bidirectional(cl.FenceProxy.ASYNC)
        cl.syncthreads()
        if i == 0:
            cl.copy_async_bulk_tensor_shared_to_global(box, to_map, corner)
            cl.copy_async_bulk_commit_group()
            cl.copy_async_bulk_wait_group(0)

    source = np.arange(60, dtype=np.int32).reshape(5, 12)
    hopper.launch((2, 2), (32,), kernel, source, out := zeros(7, 16))
    np.testing.assert_array_equal(out, np.pad(source, ((0, 2), (0, 4))) + 1000)


@pytest.mark.parametrize("constant", [True, False])
def test_tma_multicasts(hopper, constant):
    @cl.kernel
    def kernel(source, out, mask):
        box, barrier, me = cl.shared_array((2, 32), cl.int32, alignment=128), new_mbarrier(), cl.block_index(0)
        cl.barrier_sync_cluster()
        if cl.elect_sync():
            cl.mbarrier_arrive_expect_transaction(barrier, 256)
            row, blocks = box.get_element_pointer((me, 0)), 3 if constant else mask
            tensor_map = cl.tensor_map_tiled(source, 32)
            cl.copy_async_bulk_tensor_global_to_shared(tensor_map, 32 * me, row, barrier, multicast_mask=blocks)
        cl.mbarrier_wait_parity(barrier, 0)
        out[me, cl.lane_index()] = box[0, cl.lane_index()] + box[1, 0]
        cl.barrier_sync_cluster()

    hopper.launch(
        (2,), (32,), kernel, np.arange(64, dtype=np.int32), out := zeros(2, 32), 3, block_in_cluster_count=(2,)
    )
    assert (out == np.arange(32, 64)).all()


def test_cp_async_lands_by_group_or_at_an_mbarrier(machine):
    @cl.kernel
    def kernel(x, out):
        i, stage, barrier = cl.thread_index(0), cl.shared_array((2, 128), cl.int32, alignment=16), new_mbarrier(32)
        cl.copy_async(x.get_element_pointer(4 * i), stage.get_element_pointer((0, 4 * i)), 16, valid=i < 30)
        cl.copy_async_commit_group()
        cl.copy_async_wait_group(0)
        cl.syncthreads()
        out[0, i] = stage[0, 127 - 4 * i]
        cl.copy_async(x.get_element_pointer(i), stage.get_element_pointer((1, i)), 4)
        cl.copy_async_mbarrier_arrive(barrier)
        cl.mbarrier_wait_parity(barrier, 0)
        out[1, i] = stage[1, 31 - i]

    machine.launch((1,), (32,), kernel, np.arange(120, dtype=np.int32), out := zeros(2, 32))
    assert out.tolist() == [[0, 0, *range(119, 0, -4)], [*range(31, -1, -1)]]


def staged(matrix, rows, columns):
    copy = cl.shared_array((rows, columns), matrix.dtype, alignment=128)
    for at in range(cl.thread_index(0), rows * columns, cl.thread_count(0)):
        copy[at // columns, at % columns] = matrix[at // columns, at % columns]
    cl.syncthreads()
    return copy


def scatter(out, fragment):
    row, column = 16 * cl.warp_index() + cl.lane_index() // 4, 2 * (cl.lane_index() % 4)
    for at, element in enumerate(fragment):
        out[row + at // 2 % 2 * 8, column + at // 4 * 8 + at % 2] = element


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_mma_sync_multiplies_what_load_matrix_reads(machine, dtype):
    @cl.kernel
    def kernel(a, b, out):
        lane = cl.lane_index()
        left = cl.load_matrix(staged(a, 16, 16).get_element_pointer((lane % 16, lane // 16 * 8)), shape=M8N8, count=4)
        right = cl.load_matrix(
            staged(b, 16, 8).get_element_pointer((lane % 16, 0)), shape=M8N8, count=2, transpose=True
        )
        left, right = left.reinterpret_as_vector(a.dtype, 8), right.reinterpret_as_vector(a.dtype, 4)
        scatter(out, cl.mma_sync(left, right, cl.full_vector(4, 1, cl.float32)))

    a, b = (random.integers(-4, 5, shape).astype(dtype) for shape in ((16, 16), (16, 8)))
    machine.launch((1,), (32,), kernel, a, b, out := zeros(16, 8, dtype=np.float32))
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32) + 1)


def test_store_matrix_transposes(hopper):
    @cl.kernel
    def kernel(x, out):
        lane, tile = cl.lane_index(), staged(x, 8, 8)
        row = tile.get_element_pointer((lane % 8, 0))
        cl.store_matrix(row, cl.load_matrix(row, shape=M8N8), shape=cl.MatrixStoreShape.M8N8, transpose=True)
        cl.syncwarp()
        for at in (lane, lane + 32):
            out[at // 8, at % 8] = tile[at // 8, at % 8]

    x = np.arange(64, dtype=np.int16).reshape(8, 8)
    hopper.launch((1,), (32,), kernel, x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, x.T)


def test_wgmma_takes_a_fragment_and_an_unswizzled_matrix(hopper):
    @cl.kernel
    def kernel(a, b, out):
        i, lane = cl.thread_index(0), cl.lane_index()
        columns = cl.shared_array((2, 8, 8), b.dtype, alignment=128)
        columns[i // 64, i // 8 % 8, i % 8] = b[i // 64 * 8 + i % 8, i // 8 % 8]
        cl.fence_proxy_bidirectional(cl.FenceProxy.ASYNC)
        rows = staged(a, 64, 16).get_element_pointer((16 * cl.warp_index() + lane % 16, lane // 16 * 8))
        left, total = cl.wgmma_fence(cl.load_matrix(rows, shape=M8N8, count=4), cl.full_vector(4, 1, cl.float32))
        right = cl.wgmma_descriptor(columns, swizzle=cl.SwizzleMode.SWIZZLE_NONE, leading_bytes=128)
        total = cl.wgmma(left, right, total, a.dtype)
        cl.wgmma_commit_group()
        scatter(out, cl.wgmma_wait_group(0, total))

    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in ((64, 16), (16, 8)))
    hopper.launch((1,), (128,), kernel, a, b, out := zeros(64, 8, dtype=np.float32))
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32) + 1)
