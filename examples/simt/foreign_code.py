"""A tile kernel that calls each kind of foreign code: on each element, and on a whole tile.

The sort needs CUB's headers: those of a CUDA toolkit, or `pip install 'tilewright[headers]'`.
"""

import math

import numpy as np

import tilewright as ct
import tilewright.simt as cl

TILE, THREADS = 512, 128

gcd = cl.DeviceFunction(
    """
    __device__ int gcd(int a, int b) {
        while (b) { int rest = a % b; a = b; b = rest; }
        return a;
    }
    """,
    "gcd",
    returns=ct.int32,
)

block_sort = cl.DeviceFunction(
    """
    #include <cub/block/block_radix_sort.cuh>

    template <int THREADS, int EACH> __device__ void block_sort(int* keys) {
        using Sort = cub::BlockRadixSort<int, THREADS, EACH>;
        __shared__ typename Sort::TempStorage storage;
        int own[EACH];
        for (int i = 0; i < EACH; i++) own[i] = keys[threadIdx.x * EACH + i];
        Sort(storage).Sort(own);
        for (int i = 0; i < EACH; i++) keys[threadIdx.x * EACH + i] = own[i];
    }
    """,
    f"block_sort<{THREADS}, {TILE // THREADS}>",
)


def collatz_steps(n):
    """Each element takes its own number of trips."""
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def count_ones(n):
    return cl.inline_ptx("popc.b32 %0, %1;", ("=r", cl.int32), ("r", n), pure=True)[0]


def differences(numbers, out):
    """Threads read their neighbours' elements."""
    for i in range(cl.thread_index(0), TILE, THREADS):
        out[i] = numbers[i] - numbers[i - 1] if i else numbers[0]


@ct.kernel
def foreign_kernel(numbers, out):
    n = ct.load(numbers, ct.bid(0), TILE)
    scores = cl.per_element(collatz_steps, n) + cl.per_element(gcd, n, 360) + cl.per_element(count_ones, n)
    ordered = cl.per_block(block_sort, scores, threads=THREADS)
    _, gaps = cl.per_block(differences, ordered, ct.zeros(TILE, ct.int32), threads=THREADS)
    ct.store(out, ct.bid(0), gaps)


def score_gaps(stream, numbers, out):
    """For whole tiles of positive int32."""
    ct.launch(stream, (numbers.shape[0] // TILE,), foreign_kernel, (numbers, out))


def expected(numbers):
    scores = [collatz_steps(n) + math.gcd(n, 360) + n.bit_count() for n in numbers.tolist()]
    return np.diff(np.sort(np.reshape(scores, (-1, TILE))), prepend=0).ravel()


if __name__ == "__main__":
    numbers, out = np.random.default_rng(0).integers(1, 25, TILE, np.int32), np.empty(TILE, np.int32)
    with ct.backend("sim"):
        score_gaps(None, numbers, out)
    np.testing.assert_array_equal(out, expected(numbers))
    print("the foreign code matches Python")
