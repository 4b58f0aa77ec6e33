"""A sum: each thread adds up its share, each warp combines by shuffles, and each block makes one atomic addition."""

import numpy as np

import tilewright.simt as cl

THREADS, MOST_BLOCKS = 256, 1024


def warp_sum(value):
    for distance in (16, 8, 4, 2, 1):
        value += cl.shfl_down_sync(value, distance)
    return value


@cl.kernel
def sum_kernel(values, total):
    partials = cl.shared_array(THREADS // 32, cl.float32)
    own = 0.0
    for i in range(cl.block_index(0) * THREADS + cl.thread_index(0), values.shape[0], cl.block_count(0) * THREADS):
        own += values[i]
    own = warp_sum(own)
    if cl.lane_index() == 0:
        partials[cl.warp_index()] = own
    cl.syncthreads()
    if cl.warp_index() == 0:
        own = warp_sum(partials[cl.lane_index()] if cl.lane_index() < cl.warp_count() else 0.0)
        if cl.lane_index() == 0:
            cl.atomic_add(total.get_base_pointer(), own, memory_order=cl.MemoryOrder.RELAXED)


def add_sum(stream, values, total):
    """Adds the sum of a float32 vector to `total[0]`."""
    blocks = min(cl.cdiv(values.shape[0], THREADS), MOST_BLOCKS)
    cl.launch(stream, (blocks,), (THREADS,), sum_kernel, (values, total))


if __name__ == "__main__":
    values, total = np.random.default_rng(0).random(3000, np.float32), np.zeros(1, np.float32)
    add_sum(None, values, total)
    np.testing.assert_allclose(total[0], values.sum(), rtol=1e-5)
    print("sum matches NumPy")
