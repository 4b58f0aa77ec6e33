"""The pull of every body on every other. A block takes the bodies through shared memory, a batch at a time."""

import numpy as np

import tilewright.simt as cl

THREADS = 128
SOFTENING = 0.01


def body(bodies, i):
    """x, y, z and the mass, in one access."""
    return bodies.get_element_pointer((i, 0)).load(count=4, alignment=16)


def body_or_nothing(bodies, i):
    return body(bodies, i) if i < bodies.shape[0] else cl.full_vector(4, 0, cl.float32)


@cl.kernel
def nbody_kernel(bodies, accelerations):
    batch = cl.shared_array((THREADS, 4), cl.float32, alignment=16)
    thread = cl.thread_index(0)
    me = cl.block_index(0) * THREADS + thread
    x, y, z, _ = body_or_nothing(bodies, me)
    ax, ay, az = 0.0, 0.0, 0.0
    for first in range(0, bodies.shape[0], THREADS):
        batch.get_element_pointer((thread, 0)).store(body_or_nothing(bodies, first + thread), alignment=16)
        cl.syncthreads()
        for j in range(THREADS):
            other = body(batch, j)
            dx, dy, dz = other[0] - x, other[1] - y, other[2] - z
            nearness = cl.rsqrt(SOFTENING + dx * dx + dy * dy + dz * dz)
            pull = other[3] * nearness * nearness * nearness
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        cl.syncthreads()
    if me < bodies.shape[0]:
        accelerations[me, 0], accelerations[me, 1], accelerations[me, 2] = ax, ay, az


def accelerate(stream, bodies, accelerations):
    """From contiguous float32 rows of (x, y, z, mass), to rows of three."""
    cl.launch(stream, (cl.cdiv(bodies.shape[0], THREADS),), (THREADS,), nbody_kernel, (bodies, accelerations))


def expected(bodies):
    apart = bodies[None, :, :3].astype(np.float64) - bodies[:, None, :3]
    return (apart * (bodies[:, 3] / ((apart**2).sum(2) + SOFTENING) ** 1.5)[:, :, None]).sum(1)


if __name__ == "__main__":
    bodies, accelerations = np.random.default_rng(0).random((150, 4), np.float32), np.empty((150, 3), np.float32)
    accelerate(None, bodies, accelerations)
    np.testing.assert_allclose(accelerations, expected(bodies), rtol=1e-4, atol=1e-3)
    print("n-body matches NumPy")
