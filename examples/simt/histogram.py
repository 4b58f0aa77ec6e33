"""A histogram of bytes. Each block counts in shared memory, and adds its counts to the result once."""

import numpy as np

import tilewright.simt as cl

BINS, MOST_BLOCKS = 256, 1024
RELAXED = cl.MemoryOrder.RELAXED


@cl.kernel
def histogram_kernel(data, counts):
    own = cl.shared_array(BINS, cl.int32)
    thread = cl.thread_index(0)
    own[thread] = 0
    cl.syncthreads()
    for i in range(cl.block_index(0) * BINS + thread, data.shape[0], cl.block_count(0) * BINS):
        cl.atomic_add(own.get_element_pointer(data[i]), 1, memory_order=RELAXED, memory_scope=cl.MemoryScope.BLOCK)
    cl.syncthreads()
    cl.atomic_add(counts.get_element_pointer(thread), own[thread], memory_order=RELAXED)


def add_histogram(stream, data, counts):
    """Adds to 256 int32 `counts` how often each value occurs in a uint8 vector."""
    blocks = min(cl.cdiv(data.shape[0], BINS), MOST_BLOCKS)
    cl.launch(stream, (blocks,), (BINS,), histogram_kernel, (data, counts))


if __name__ == "__main__":
    data, counts = np.random.default_rng(0).integers(0, 256, 3000, np.uint8), np.zeros(BINS, np.int32)
    add_histogram(None, data, counts)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=BINS))
    print("histogram matches NumPy")
