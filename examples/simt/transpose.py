"""A transpose through shared memory, so that both the reads and the writes are coalesced."""

import numpy as np

import tilewright.simt as cl

SIDE, ROWS = 32, 8


@cl.kernel
def transpose_kernel(source, out):
    tile = cl.shared_array(
        (SIDE, SIDE + 1), source.dtype
    )  # the spare column keeps a column's elements in different banks
    x, y = cl.thread_index(0), cl.thread_index(1)
    left, top = cl.block_index(0) * SIDE, cl.block_index(1) * SIDE
    for step in range(0, SIDE, ROWS):
        if top + y + step < source.shape[0] and left + x < source.shape[1]:
            tile[y + step, x] = source[top + y + step, left + x]
    cl.syncthreads()
    for step in range(0, SIDE, ROWS):
        if left + y + step < out.shape[0] and top + x < out.shape[1]:
            out[left + y + step, top + x] = tile[x, y + step]


def transpose(stream, source, out):
    blocks = cl.cdiv(source.shape[1], SIDE), cl.cdiv(source.shape[0], SIDE)
    cl.launch(stream, blocks, (SIDE, ROWS), transpose_kernel, (source, out))


if __name__ == "__main__":
    source = np.random.default_rng(0).standard_normal((70, 45), np.float32)
    out = np.empty((45, 70), np.float32)
    transpose(None, source, out)
    np.testing.assert_array_equal(out, source.T)
    print("transpose matches NumPy")
