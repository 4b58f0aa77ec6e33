"""What the simulator reports, and what the compiler and the launcher refuse: each with the Python line."""

import numpy as np
import pytest
from simt.machines import refused, zeros

import tilewright as ct
import tilewright.simt as cl


def run(body, threads=64, x=None, **options):
    @cl.kernel
    def kernel(x):
        body(x, cl.thread_index(0))

    cl.launch(None, (2,), (threads,), kernel, (zeros(8, 8) if x is None else x,), **options)


def missing_barrier(x, i):
    shared = cl.shared_array(64, cl.int32)
    shared[i] = i  # here, if the other warp has run first
    x[i // 8, i % 8] = shared[63 - i]  # here


def missing_second_barrier(x, i):
    shared = cl.shared_array(64, cl.int32)
    shared[i] = i
    cl.syncthreads()
    shared[i] = shared[63 - i]  # here


def missing_syncwarp(x, i):
    shared = cl.shared_array(64, cl.int32)
    shared[i] = i
    x[i // 8, i % 8] = shared[i ^ 1]  # here


def past_a_row(x, i):
    x[0, i] = 1  # here


def into_the_next_array(x, i):
    first, second = cl.shared_array(32, cl.int32), cl.shared_array(64, cl.int32)
    second[i] = 0
    first[i] = 1  # here


def past_the_end(x, i):
    x.get_base_pointer()[i + 1] = 1  # here


def past_a_local_array(x, i):
    with cl.local_array(4, cl.int32) as own:
        own[i] = 1  # here


def misaligned(x, i):
    x[0, 0] = x.get_element_pointer((0, 1)).load(count=4, alignment=16)[0]  # here


def barrier_in_a_branch(x, i):
    if i % 2:
        cl.syncthreads()  # here


def barrier_for_one_warp(x, i):
    if i < 32:
        cl.syncthreads()  # here


def shuffle_in_a_branch(x, i):
    if i < 16:
        cl.shfl_sync(i, 0)  # here


def never_arrives(x, i):
    barrier = cl.shared_array(1, cl.mbarrier)
    if i == 0:
        cl.mbarrier_initialize(barrier, 65)
    cl.syncthreads()
    cl.mbarrier_arrive(barrier)
    cl.mbarrier_wait_parity(barrier, 0)  # here


def spins_for_ever(x, i):
    while x.get_base_pointer().atomic_load() == 0:  # here
        pass


def reads_a_copy_early(x, i):
    shared = cl.shared_array(64, cl.int32)
    cl.copy_async(x.get_base_pointer() + i, shared.get_element_pointer(i), 4)
    cl.assert_(shared[i] == 0)  # here


def outlives_its_peer(x, i):
    shared = cl.shared_array(64, cl.int32)
    cl.barrier_sync_cluster()
    cl.map_shared_to_cluster(shared, 1 - cl.block_index(0))[i] = 1  # here


FAULTS = {
    missing_barrier: "race",
    missing_second_barrier: "race",
    missing_syncwarp: "race",
    past_a_row: "out of bounds: .* along axis 1, whose extent is 8",
    into_the_next_array: "out of bounds: lane 0 has the index 32",
    past_the_end: "out of bounds: .*byte 256 of `x`",
    past_a_local_array: "out of bounds",
    misaligned: "misaligned",
    barrier_in_a_branch: "divergence",
    barrier_for_one_warp: "deadlock(.|\n)*have exited",
    shuffle_in_a_branch: "divergence: the mask names lanes .16, ",
    never_arrives: "deadlock(.|\n)*lacks 1 of 65 arrivals",
    spins_for_ever: "deadlock",
    reads_a_copy_early: "race",
    outlives_its_peer: "exited peer",
}


@pytest.mark.parametrize("body", FAULTS, ids=lambda body: body.__name__)
def test_the_simulator_reports(body):
    with refused(ct.TileCheckError, f"^{FAULTS[body]}", "# here"):
        run(body, block_in_cluster_count=(2,) if body is outlives_its_peer else None)


def test_a_failed_assertion_names_its_line():
    with refused(ct.TileAssertionError, "too many", "cl.assert_"):
        run(lambda x, i: cl.assert_(i < 40, "too many"))


TYPE, VALUE, UNSUPPORTED = ct.TileTypeError, ct.TileValueError, ct.TileUnsupportedFeatureError
MISUSES = [
    (lambda x, i: x[i], TYPE, "takes 2 indices"),
    (lambda x, i: x[0, -1], VALUE, "indices start at 0"),
    (lambda x, i: x[0, 0.5], TYPE, "must be an integer"),
    (lambda x, i: cl.Vector(1, 2)[2], VALUE, "its extent is 2"),
    (lambda x, i: cl.Vector(1, 2).reshape(2), TYPE, "has no attribute"),
    (lambda x, i: cl.inline_ptx("add.f32 %0, 1.0;", ("=f", cl.float32)), UNSUPPORTED, "add.f32"),
    (lambda x, i: cl.thread_index(3), TYPE, "0, 1 or 2"),
    (lambda x, i: ct.load(x, (0, 0), (4, 4)), TYPE, "works on tiles"),
    (lambda x, i: cl.per_element(abs, i), TYPE, "is for tile code"),
    (lambda x, i: cl.shared_array(i, cl.int32), TYPE, "dynamic=True"),
    (lambda x, i: cl.shared_array(x[0, 0], cl.int32, dynamic=True), UNSUPPORTED, "before the launch"),
    (lambda x, i: cl.shared_array(1, cl.mbarrier)[0], TYPE, "cannot be read"),
    (lambda x, i: cl.shared_array(4, cl.int8, alignment=3), VALUE, "power of two"),
    (lambda x, i: cl.atomic_inc(x, 1), TYPE, "takes uint32"),
    (lambda x, i: cl.atomic_add(x[0, 0], 1), TYPE, "must be a pointer"),
    (lambda x, i: cl.atomic_add(x, 1, memory_order=cl.MemoryOrder.WEAK), VALUE, "memory order"),
    (lambda x, i: cl.mbarrier_arrive(x), TYPE, "into shared memory"),
    (lambda x, i: cl.address_space_cast(x, cl.MemorySpace.SHARED), TYPE, "does not point into"),
    (lambda x, i: cl.barrier_sync_block(48), VALUE, "whole warps"),
    (lambda x, i: cl.barrier_sync_grid(), VALUE, "cooperative=True"),
    (lambda x, i: cl.shfl_sync(i, 0, 3), VALUE, "power of two"),
    (lambda x, i: cl.tensor_map_tiled(x, (8, 2)), VALUE, "multiple of 16"),
    (lambda x, i: cl.mma_sync(i, i, i), TYPE, "cannot multiply"),
    (lambda x, i: cl.inline_ptx("mov.b32 %0, %1;", ("=r", cl.int32)), VALUE, "names %1"),
    (lambda x, i: cl.inline_ptx("", ("l", i)), TYPE, "of 64 bits"),
    (lambda x, i: cl.tcgen05_alloc(x, 32), UNSUPPORTED, "only on Blackwell"),
    (lambda x, i: cl.store_async_global(x, 1), UNSUPPORTED, "only on Blackwell"),
    (lambda x, i: cl.load_matrix(x, shape=cl.MatrixLoadShape.M16N16), UNSUPPORTED, "only on Blackwell"),
    (lambda x, i: cl.wgmma_descriptor(x, swizzle=cl.SwizzleMode(4)), UNSUPPORTED, "only on Blackwell"),
]


@pytest.mark.parametrize(("body", "kind", "text"), MISUSES, ids=[text for _, _, text in MISUSES])
def test_the_compiler_refuses(body, kind, text):
    with refused(kind, text, text):
        run(body)


def test_an_older_gpu_lacks_hoppers_features(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_80")
    with refused(UNSUPPORTED, "needs sm_90.*sm_80", "tensor_map_tiled"):
        run(lambda x, i: cl.tensor_map_tiled(x, (8, 8)))


def test_shared_memory_is_limited(machine):
    @cl.kernel
    def kernel(size):
        cl.shared_array(size, cl.float64, dynamic=True)[0] = 1

    with refused(UNSUPPORTED, "needs 800000 bytes of shared memory", "def kernel"):
        cl.launch(0 if machine.is_gpu else None, (1,), (1,), kernel, (100_000,))


def test_tma_refuses_rows_that_it_cannot_address(hopper):
    @cl.kernel
    def kernel(x):
        cl.prefetch_tensor_map(cl.tensor_map_tiled(x, (4, 4)))

    with refused(VALUE, "multiples of 16", "def kernel"):
        hopper.launch((1,), (1,), kernel, zeros(4, 5))


def test_a_store_to_a_read_only_array_is_refused_before_anything_runs():
    with refused(VALUE, "stores to `x`, but that array is read-only", "# here"):
        run(past_a_row, 8, np.broadcast_to(np.int32(0), (8, 8)))


@cl.kernel(max_threads_per_block=(16, 8))
def idle(): ...


@ct.kernel
def idle_tiles(): ...


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: idle(), TypeError, "cl.launch"),
        (lambda: ct.launch(None, (1,), idle, ()), TypeError, "cl.launch"),
        (lambda: cl.launch(None, (1,), (1,), idle_tiles, ()), TypeError, "ct.launch"),
        (lambda: cl.launch(None, (1,), (1,), print, ()), TypeError, "@cl.kernel"),
        (lambda: cl.launch(None, (1,), 32, idle, ()), TypeError, "thread count must be a tuple"),
        (lambda: cl.launch(None, (1,), (256,), idle, ()), ValueError, "1 to 128 threads"),
        (lambda: cl.launch(None, (1,), (0,), idle, ()), ValueError, "1 to 128 threads"),
        (lambda: cl.launch(None, (1, 70_000), (1,), idle, ()), ValueError, "along y or z"),
        (lambda: cl.launch(None, (3,), (1,), idle, (), block_in_cluster_count=(2,)), ValueError, "whole clusters"),
        (
            lambda: cl.launch(None, (2,), (1,), idle, (), preferred_block_in_cluster_count=(2,)),
            UNSUPPORTED,
            "Blackwell",
        ),
        (lambda: cl.kernel(occupancy=2), TypeError, "not an option"),
        (lambda: cl.kernel(min_blocks_per_sm=0), ValueError, "from 1 to 32"),
        (lambda: cl.compile_simt(idle, []), ValueError, "exactly one"),
        (lambda: cl.DeviceFunction("", "f(); g"), TypeError, "function's name"),
        (lambda: cl.syncthreads(), ct.TileError, "only inside a kernel"),
    ],
)
def test_the_host_refuses(call, kind, text):
    with pytest.raises(kind, match=text):
        call()
