"""Tile code and per-thread code, in one kernel and on one stream."""

import numpy as np
import pytest
from simt.machines import BF16, refused, zeros

import tilewright as ct
import tilewright.simt as cl

random = np.random.default_rng(0)


def leaky(x, slope):
    if x < 0:
        return slope * x, False
    return min(cl.sqrt(x), 2), True


@ct.kernel
def leaky_kernel(x, out, scale):
    y, positive = cl.per_element(leaky, ct.load(x, (0, 0), (4, 8)), ct.arange(8, dtype=ct.float32))
    ct.store(out, (0, 0), cl.per_element(lambda y, bonus: y * scale + 10 if bonus else y, y, positive))


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
def test_a_function_without_loops_is_tile_code_for_every_back_end(backend):
    x, out = random.standard_normal((4, 8), np.float32) * 4, zeros(4, 8, dtype=np.float32)
    with ct.backend(backend):
        ct.launch(None, (1,), leaky_kernel, (x, out, 3.0))
    np.testing.assert_allclose(out, np.where(x < 0, x * np.arange(8), np.sqrt(x.clip(0, 4)) * 3 + 10), rtol=1e-6)


def test_it_compiles_to_the_same_code_as_the_formula_in_tile_code():
    def instructions(formula):
        @ct.kernel
        def kernel(x):
            ct.store(x, ct.bid(0), formula(ct.load(x, ct.bid(0), 1024)))

        ptx = ct.explain(kernel, (zeros(1024, dtype=np.float32),), gpu_code="sm_90").ptx
        return sorted(line.split()[0] for line in ptx.splitlines() if line.startswith("\t") and line.endswith(";"))

    ours = instructions(lambda t: cl.per_element(lambda x: x if x > 20 else cl.log(1 + cl.exp(x)), t))
    assert len(ours) > 100 and ours == instructions(lambda t: ct.where(t > 20, t, ct.log(1 + ct.exp(t))))


def digits(n, base):
    with cl.local_array(2, cl.int32) as seen:
        seen[0], seen[1] = 0, 0
        while n:
            seen[n % base % 2] += 1
            n //= base
        return seen[0], seen[1].astype(cl.float16)


@pytest.mark.parametrize("shape", [(), (4,), (16, 16), (64, 128)], ids=str)
def test_each_element_runs_its_own_loop(machine, shape):
    """The largest tile has too many elements in a thread to copy the function for each."""

    @ct.kernel(num_worker_warps=1)
    def kernel(x, out, base):
        origin = (0,) * x.ndim
        evens, odds = cl.per_element(lambda n: digits(n, base), ct.load(x, origin, shape))
        ct.store(out, origin, 10 * evens + odds.astype(ct.int32))

    x = random.integers(0, 30, shape or 1, np.int32)
    machine.launch_tiles((1,), kernel, x, out := np.zeros_like(x), 3)
    wanted = [sum(1 if digit == "1" else 10 for digit in np.base_repr(n, 3).lstrip("0")) for n in x.ravel()]
    assert out.ravel().tolist() == wanted


def rotate_rows(tile, shifts, extra):
    spare = cl.shared_array(tile.shape, tile.dtype, alignment=256)
    rows, columns = tile.shape
    for at in range(cl.thread_index(0), rows * columns, cl.thread_count(0)):
        spare[at // columns, (at + shifts[at // columns]) % columns] = tile[at // columns, at % columns]
    cl.syncthreads()
    for at in range(cl.thread_index(0), rows * columns, cl.thread_count(0)):
        tile[at // columns, at % columns] = spare[at // columns, at % columns] + extra + cl.block_index(0)


@pytest.mark.parametrize(("threads", "dtype"), [(32, np.int8), (128, np.float16), (256, np.int64)])
def test_a_block_works_on_tiles_in_a_loop(machine, threads, dtype):
    @ct.kernel
    def kernel(x, out):
        tile = ct.load(x, (0, ct.bid(0)), (16, 4)).transpose()
        for trip in range(2):
            tile, _ = cl.per_block(rotate_rows, tile, ct.arange(4, dtype=ct.int32), trip, threads=threads)
        ct.store(out, (ct.bid(0), 0), tile)

    x = random.integers(0, 50, (16, 8)).astype(dtype)
    machine.launch_tiles((2,), kernel, x, out := zeros(8, 16, dtype=dtype))
    np.testing.assert_array_equal(out, [np.roll(x[:, n], 2 * (n % 4)) + 1 + 2 * (n // 4) for n in range(8)])


def reverse_rows(tile):
    row, last = cl.thread_index(0), tile.shape[1] - 1
    if row < tile.shape[0]:
        for at in range(tile.shape[1] // 2):
            tile[row, at], tile[row, last - at] = tile[row, last - at], tile[row, at]


@pytest.mark.parametrize("threads", [64, 128, 256, 512])
def test_foreign_code_follows_a_matmul(machine, threads):
    @ct.kernel
    def kernel(a, b, out):
        total = ct.zeros((64, 16), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 16)), total)
        negated = cl.per_element(lambda x: cl.inline_ptx("neg.f32 %0, %1;", ("=f", x.dtype), ("f", x))[0], total)
        ct.store(out, (0, 0), cl.per_block(reverse_rows, negated, threads=threads))

    a, b = (random.integers(-3, 4, shape).astype(BF16) for shape in ((64, 128), (128, 16)))
    machine.launch_tiles((1,), kernel, a, b, out := zeros(64, 16, dtype=np.float32))
    np.testing.assert_array_equal(out, -(a.astype(np.float32) @ b.astype(np.float32))[:, ::-1])


def test_a_products_operand_can_be_placed_by_foreign_code(machine):
    def mirrored(k, count):
        while count > 1 and k >= count:
            k -= count
        return count - 1 - k

    @ct.kernel
    def kernel(a, b, out):
        total, count = ct.zeros((64, 64), ct.float32), a.shape[1] // 64
        for k in range(count):
            at = cl.per_element(mirrored, k + count, count)
            total = ct.mma(ct.load(a, (0, at), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
        ct.store(out, (0, 0), total)

    a, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in ((64, 128), (128, 64)))
    machine.launch_tiles((1,), kernel, a, b, out := zeros(64, 64, dtype=np.float32))
    np.testing.assert_array_equal(out, np.roll(a, 64, 1).astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("backend", ["interp", "check", "cpu"])
def test_other_back_ends_say_that_they_cannot(backend):
    @ct.kernel
    def kernel(x):
        ct.store(x, 0, cl.per_element(digits, ct.load(x, 0, 4), 3)[0])

    with ct.backend(backend), refused(ct.TileUnsupportedFeatureError, f"{backend} back end cannot run.*sim", "digits"):
        ct.launch(None, (1,), kernel, (zeros(4),))


def fill(tile):
    tile[0] = 1


MISUSES = [
    (lambda x, t: cl.thread_index(0), ct.TileTypeError, "is per-thread code"),
    (lambda x, t: cl.per_element(lambda e: e + cl.lane_index(), t), ct.TileUnsupportedFeatureError, "no position"),
    (lambda x, t: cl.per_element(lambda e: None, t), ct.TileTypeError, "must return scalars"),
    (lambda x, t: cl.per_element(lambda e: ct.sum(e), t), ct.TileTypeError, r"sum\(\) works on tiles"),
    (lambda x, t: cl.per_element(lambda e: e + t[0], t), ct.TileTypeError, "only scalars from tile code"),
    (lambda x, t: cl.per_element(lambda e, a: e, t, x), ct.TileTypeError, "not arrays"),
    (lambda x, t: cl.per_block(lambda a: a[0], t), ct.TileTypeError, "must not return"),
    (lambda x, t: cl.per_block(fill, t, threads=48), ct.TileValueError, "power of two"),
    (lambda x, t: cl.per_block(fill, cl.per_block(fill, t), threads=64), ct.TileValueError, "an earlier one of 128"),
]


@pytest.mark.parametrize(("misuse", "kind", "text"), MISUSES, ids=[text for _, _, text in MISUSES])
def test_misuse_is_located(misuse, kind, text):
    @ct.kernel
    def kernel(x):
        misuse(x, ct.load(x, 0, 4))

    with ct.backend("sim"), refused(kind, text, text):
        ct.launch(None, (1,), kernel, (zeros(4),))


@ct.kernel
def double_tiles(x):
    ct.store(x, ct.bid(0), 2 * ct.load(x, ct.bid(0), 64))


@cl.kernel
def add_index(x):
    i = cl.block_index(0) * cl.thread_count(0) + cl.thread_index(0)
    x[i] += i


def test_kernels_of_both_languages_take_turns_on_an_array(machine):
    def both(x):
        for _ in range(3):
            cl.launch(None, (2,), (64,), add_index, (x,))
            ct.launch(None, (2,), double_tiles, (x,))

    machine.call(both, x := zeros(128))
    np.testing.assert_array_equal(x, 14 * np.arange(128))


def cupy_increment(stream, monkeypatch):
    import cupy

    kernel = cupy.RawKernel('extern "C" __global__ void increment(int* x) { x[threadIdx.x]++; }', "increment")
    return lambda x: kernel((1,), (128,), (x,))


def numba_increment(stream, monkeypatch):
    monkeypatch.setitem(
        vars(np), "row_stack", np.vstack
    )  # Some releases of numba-cuda name it, and NumPy 2.5 lacks it.
    cuda = pytest.importorskip("numba.cuda")

    @cuda.jit
    def increment(x):
        x[cuda.grid(1)] += 1

    return increment[1, 128, cuda.external_stream(stream.ptr)]


@pytest.mark.gpu
@pytest.mark.parametrize("neighbour", [cupy_increment, numba_increment])
def test_they_share_a_stream_with_other_libraries(neighbour, monkeypatch):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, wanted, increment = cupy.zeros(128, np.int32), zeros(128), neighbour(stream, monkeypatch)
        for _ in range(3):
            cl.launch(stream, (2,), (64,), add_index, (x,))
            increment(x)
            ct.launch(stream, (2,), double_tiles, (x,))
            wanted = 2 * (wanted + np.arange(128) + 1)
        np.testing.assert_array_equal(x.get(), wanted)


def test_wgmma_in_a_routine_sees_the_tiles_that_it_is_given(hopper):
    def multiply(a, b, sums):
        plain = {"swizzle": cl.SwizzleMode.SWIZZLE_NONE, "stride_bytes": 256, "leading_bytes": 128}
        left, right = (cl.wgmma_descriptor(tile.get_base_pointer(), **plain) for tile in (a, b))
        total = cl.wgmma(left, right, cl.wgmma_fence(cl.full_vector(4, 0, cl.float32)), cl.float16)
        cl.wgmma_commit_group()
        sums[cl.thread_index(0)] = cl.wgmma_wait_group(0, total)[0]

    @ct.kernel
    def kernel(a, b, out):
        tiles = ct.load(a, 0, 1024), ct.load(b, 0, 128), ct.zeros(128, ct.float32)
        ct.store(out, 0, cl.per_block(multiply, *tiles)[2])

    args = np.full(1024, 2, np.float16), np.full(128, 3, np.float16), zeros(128, dtype=np.float32)
    hopper.launch_tiles((1,), kernel, *args)
    assert (args[2] == 2 * 3 * 16).all()
