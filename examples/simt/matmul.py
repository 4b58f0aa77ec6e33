"""A bfloat16 matmul for Hopper, by hand.

One thread feeds a ring of stages by TMA. Two warpgroups multiply out of it with wgmma, 64 rows each,
and every warp sends its results off by TMA. Blocks stay resident, and take the output's tiles in turn.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import tilewright.simt as cl

M, N, K = 128, 256, 64  # a tile of the output, and a step along the sum
PANEL = 64  # the elements in a swizzled row of 128 bytes
STAGES, BAND = 4, 8
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B


@dataclass(frozen=True)
class Place:
    """A stage of the ring, and the parity of the lap."""

    stage: int = 0
    lap: int = 0

    def next(self):
        return Place(0, self.lap ^ 1) if self.stage == STAGES - 1 else Place(self.stage + 1, self.lap)


def corner(tile, rows, columns):
    """Walks the output in bands of rows, so that tiles that are made together share their inputs in cache."""
    first = tile // (BAND * columns) * BAND
    height, within = min(BAND, rows - first), tile % (BAND * columns)
    return (first + within % height) * M, within // height * N


def send(result, buffer, out_map, top, left):
    """Stores a warp's 16 rows of one panel. The store before the last one has used the same buffer."""
    cl.copy_async_bulk_wait_group(1, read=True)
    cl.syncwarp()
    lane = cl.lane_index()
    for patch in cl.static_iter(range(PANEL // 16)):
        row = buffer + lane % 16 * PANEL + ((2 * patch + lane // 16) ^ lane % 8) * 8
        cl.store_matrix(row, result[8 * patch : 8 * patch + 8], shape=cl.MatrixStoreShape.M8N8)
    cl.fence_proxy_bidirectional(cl.FenceProxy.ASYNC, restriction=cl.FenceRestriction.shared_block())
    cl.syncwarp()
    if cl.elect_sync():
        cl.copy_async_bulk_tensor_shared_to_global(buffer, out_map, (top, left))
        cl.copy_async_bulk_commit_group()


@cl.kernel
def matmul_kernel(a, b, out):
    a_map = cl.tensor_map_tiled(a, (M, K), swizzle=SWIZZLE)
    b_map = cl.tensor_map_tiled(b, (K, PANEL), swizzle=SWIZZLE)
    out_map = cl.tensor_map_tiled(out, (16, PANEL), swizzle=SWIZZLE)
    a_ring = cl.shared_array((STAGES, M, K), a.dtype, alignment=1024)
    b_ring = cl.shared_array((STAGES, N // PANEL, K * PANEL), b.dtype, alignment=1024)
    buffers = cl.shared_array((8, 2, 16 * PANEL), out.dtype, alignment=1024)
    full = cl.shared_array(STAGES, cl.mbarrier).get_base_pointer()
    empty = cl.shared_array(STAGES, cl.mbarrier).get_base_pointer()

    rows, columns, steps = cl.cdiv(out.shape[0], M), cl.cdiv(out.shape[1], N), cl.cdiv(a.shape[1], K)
    tiles = range(cl.block_index(0), rows * columns, cl.block_count(0))
    warp = cl.shfl_sync(
        cl.warp_index(), 0
    )  # shows ptxas that the lanes agree, so descriptors stay in uniform registers
    if cl.thread_index(0) == 0:
        for stage in range(STAGES):
            cl.mbarrier_initialize(full + stage, 1)
            cl.mbarrier_initialize(empty + stage, 2)
        cl.fence(cl.MemoryOrder.RELEASE, cl.MemoryScope.CLUSTER, restriction=cl.FenceRestriction.mbarrier_initialize())
    cl.syncthreads()

    def produce():
        at = Place()
        for tile in tiles:
            top, left = corner(tile, rows, columns)
            for step in range(steps):
                cl.mbarrier_wait_parity(empty + at.stage, at.lap ^ 1)  # passes at once on the first lap
                cl.mbarrier_arrive_expect_transaction(full + at.stage, (M + N) * K * 2)
                to = a_ring.get_element_pointer((at.stage, 0, 0))
                cl.copy_async_bulk_tensor_global_to_shared(a_map, (top, step * K), to, full + at.stage)
                for panel in range(N // PANEL):
                    to = b_ring.get_element_pointer((at.stage, panel, 0))
                    cl.copy_async_bulk_tensor_global_to_shared(
                        b_map, (step * K, left + panel * PANEL), to, full + at.stage
                    )
                at = at.next()

    def release(stage):
        if cl.thread_index(0) % 128 == 0:
            cl.mbarrier_arrive(empty + stage)

    def multiply(total, at, accumulate):
        left = cl.wgmma_descriptor(a_ring.get_element_pointer((at.stage, warp // 4 * 64, 0)), swizzle=SWIZZLE)
        right = b_ring.get_element_pointer((at.stage, 0, 0))
        right = cl.wgmma_descriptor(right, swizzle=SWIZZLE, leading_bytes=K * PANEL * 2)
        cl.mbarrier_wait_parity(full + at.stage, at.lap)
        total = cl.wgmma_fence(total)
        for i in cl.static_iter(range(K // 16)):  # 16 columns of a are 32 bytes, and 16 rows of b are 2048
            total = cl.wgmma(
                left + 2 * i, right + 128 * i, total, a.dtype, accumulate=i > 0 or accumulate, transpose_b=True
            )
        cl.wgmma_commit_group()
        return total

    def consume():
        at = Place()
        for tile in tiles:
            total = multiply(cl.full_vector(N // 2, 0, cl.float32), at, accumulate=False)
            for _ in range(1, steps):
                total = multiply(total, at.next(), accumulate=True)
                cl.wgmma_wait_group(1)  # this step goes on; the one before has finished with its stage
                release(at.stage)
                at = at.next()
            result = cl.wgmma_wait_group(0, total).astype(out.dtype)
            release(at.stage)
            at = at.next()

            top, left = corner(tile, rows, columns)
            for panel in cl.static_iter(range(N // PANEL)):
                buffer = buffers.get_element_pointer((warp, panel % 2, 0))
                send(result[32 * panel : 32 * panel + 32], buffer, out_map, top + 16 * warp, left + panel * PANEL)
        cl.copy_async_bulk_wait_group(0, read=True)

    if warp < 8:
        cl.setmaxregister_increase(232)
        consume()
    else:
        cl.setmaxregister_decrease(40)
        if warp == 8 and cl.elect_sync():
            produce()


def matmul(stream, a, b, out, multiprocessors=132):
    """`out = a @ b`, for row-major matrices whose rows are multiples of 16 bytes."""
    tiles = cl.cdiv(out.shape[0], M) * cl.cdiv(out.shape[1], N)
    waves = cl.cdiv(tiles, multiprocessors)
    cl.launch(stream, (cl.cdiv(tiles, waves),), (384,), matmul_kernel, (a, b, out))


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((200, 328), (328, 264)))
    out = np.empty((200, 264), ml_dtypes.bfloat16)
    matmul(None, a, b, out, multiprocessors=2)
    np.testing.assert_allclose(
        out.astype(np.float32), a.astype(np.float32) @ b.astype(np.float32), rtol=1e-2, atol=1e-2
    )
    print("matmul matches NumPy")
