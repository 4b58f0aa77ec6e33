"""Positions, control flow, vectors, pointers, arrays and mathematics."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pytest
from simt.machines import BF16, zeros

import tilewright as ct
import tilewright.simt as cl

LANES = np.arange(32)


def test_every_thread_knows_its_place(machine):
    @cl.kernel
    def kernel(out):
        place = (*[cl.block_index(a) for a in (2, 1, 0)], *[cl.thread_index(a) for a in (2, 1, 0)])
        out[(*place, 0)] = cl.warp_index() * cl.lane_count() + cl.lane_index()
        out[(*place, 1)] = cl.block_count(0) * 100 + cl.block_count(1) * 10 + cl.block_count(2)
        out[(*place, 2)] = cl.thread_count(0) * 100 + cl.thread_count(1) * 10 + cl.thread_count(2)
        out[(*place, 3)] = cl.warp_count()

    out = zeros(2, 1, 3, 3, 4, 5, 4)
    machine.launch((3, 1, 2), (5, 4, 3), kernel, out)
    assert (out[..., 0] == np.arange(60).reshape(3, 4, 5)).all()
    assert (out[..., 1:] == [312, 543, 2]).all()


def wander(n):
    total = 0
    for i in range(n % 7, -3, -2):
        if i == 1:
            continue
        while True:
            total += i
            if total % 3 == 0 or total > 9:
                break
            if total < -6:
                return 100
            total += 1 - i
    return total


def test_threads_branch_and_loop_as_python_does(machine):
    @cl.kernel
    def kernel(out):
        if (i := cl.thread_index(0)) >= out.shape[0]:
            return
        out[i] = wander(i)

    machine.launch((1,), (64,), kernel, out := zeros(40))
    assert out.tolist() == [wander(i) for i in range(40)]


@dataclass(frozen=True)
class Line:
    slope: float
    offset: ct.Constant[int]


def test_arguments_are_those_of_tile_kernels(machine):
    @cl.kernel
    def kernel(arrays, line, pair, *rest):
        i = cl.thread_index(0)
        for at in range(len(arrays)):
            if i < len(arrays[at]):
                arrays[at][i] += line.slope * i + line.offset + pair[0] + rest[1] + pair[1][i, 1]

    arrays, matrix = [zeros(n, dtype=np.float32) for n in (3, 5)], np.arange(10, dtype=np.int32).reshape(2, 5).T
    machine.launch((1,), (8,), kernel, arrays, Line(0.5, 100), (1000, matrix), 1, 20)
    for array in arrays:
        assert array.tolist() == [1125 + 1.5 * i for i in range(len(array))]


def test_an_augmented_element_is_located_once(machine):
    @cl.kernel
    def kernel(counter, out):
        out[cl.atomic_add(counter.get_base_pointer(), 1)] += 5

    machine.launch((1,), (32,), kernel, counter := zeros(1), out := np.ones(32, np.int32))
    assert counter[0] == 32 and (out == 6).all()


def test_vectors(machine):
    @cl.kernel
    def kernel(out):
        i = cl.thread_index(0)
        v = cl.Vector(i, 2, 3 * i) * 2 + 1
        a, _, c = v
        w = v.with_item(i % 3, -1).with_item(0, 7)
        halves = cl.Vector(1.0, i, dtype=cl.float16)
        results = (
            a + c,
            v[i % 3],
            v[-1] + v[::2][1] + len(v) + v.element_count,
            w.reduce(cl.VectorReduction.ADD),
            v.reduce(cl.VectorReduction.MAX, reassociate=True),
            halves.reinterpret_as_scalar(cl.int32),
            v.reinterpret_as_vector(cl.uint8, 12)[8],
            (v > 4).astype(cl.int32).reduce(cl.VectorReduction.ADD),
            cl.full_vector(5, i, cl.float32).bitcast(cl.int32)[4],
            isinstance(v, cl.Vector) and isinstance(a, cl.Scalar) and cl.dtype_of(halves) == cl.float16,
        )
        out.get_element_pointer((i, 0)).store(cl.Vector(*results, dtype=cl.int32))

    machine.launch((1,), (32,), kernel, out := zeros(32, 10))
    for i, row in enumerate(out.tolist()):
        v = [2 * i + 1, 5, 6 * i + 1]
        w = [7, *(-1 if at == i % 3 else v[at] for at in (1, 2))]
        bits = np.array([1, i], np.float16).view(np.int32)[0], np.float32(i).view(np.int32)
        wanted = v[0] + v[2], v[i % 3], 2 * v[2] + 6, sum(w), max(v), bits[0], v[2] % 256, sum(x > 4 for x in v)
        assert row == [*wanted, bits[1], 1]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, BF16, np.float32, np.int64])
@pytest.mark.parametrize(("count", "alignment"), [(3, None), (16, 16)])
def test_vectors_move_through_pointers(machine, dtype, count, alignment):
    @cl.kernel
    def kernel(source, out):
        at = cl.thread_index(0) * count
        (out.get_base_pointer() + at).store(source.get_element_pointer(at).load(count=count, alignment=alignment)[::-1])

    source = np.random.default_rng(0).integers(0, 3, 32 * count).astype(dtype)
    machine.launch((1,), (32,), kernel, source, out := np.zeros_like(source))
    np.testing.assert_array_equal(out.reshape(32, -1), source.reshape(32, -1)[:, ::-1])


def test_a_promised_alignment_widens_the_access():
    @cl.kernel
    def kernel(x):
        x.get_base_pointer().store(x.get_element_pointer(8).load(count=8, alignment=16))

    ptx = cl.compile_simt(kernel, [(zeros(16),)]).ptx
    assert (ptx.count("ld.global.v4"), len(re.findall(r"st.global.[ub]32", ptx))) == (2, 8)


def test_pointers_pass_through_control_flow_and_casts(machine):
    @cl.kernel
    def kernel(first, second, out):
        i = cl.thread_index(0)
        p = (first if i % 2 else second).get_base_pointer()
        for _ in range(i):
            p += 1
        number = cl.bitcast(p + 3 - 2, cl.uint64)
        octets = cl.bitcast(number, cl.pointer_dtype(cl.uint8, cl.MemorySpace.GLOBAL))
        shared = cl.address_space_cast(cl.shared_array(32, cl.int32).get_base_pointer(), cl.MemorySpace.GENERIC)
        shared[i] = p[0]
        words = cl.reinterpret_pointer_as_array(shared, cl.int16, (32, 2))
        cl.static_assert(cl.PointerInfo(cl.dtype_of(octets)).pointee_dtype == cl.uint8 and not p.opaque)
        out[i, 0], out[i, 1], out[i, 2] = words[i, 0], octets[0], p == first.get_element_pointer(i)

    first = np.arange(33, dtype=np.int32)
    machine.launch((1,), (32,), kernel, first, first + 100, out := zeros(32, 3))
    own = LANES + 100 * (1 - LANES % 2)
    np.testing.assert_array_equal(out.T, [own, own + 1, LANES % 2])


def test_a_local_array_is_each_threads_own(machine):
    @cl.kernel
    def kernel(out):
        i = cl.thread_index(0)
        with cl.local_array((2, 3), cl.int16) as own:
            for at in range(6):
                own[at // 3, at % 3] = at * i
            own[1, i % 3] += 1
            out[i] = own.get_element_pointer((1, 0)).load(count=3).reduce(cl.VectorReduction.ADD) + own[0, i % 3]

    machine.launch((1,), (32,), kernel, out := zeros(32))
    np.testing.assert_array_equal(out, 12 * LANES + 1 + LANES % 3 * LANES)


def test_shared_arrays_can_be_sized_by_the_launch(machine):
    @cl.kernel
    def kernel(x, out):
        n, i = x.shape[0], cl.thread_index(0)
        flags = cl.shared_array(n, cl.int8, dynamic=True)
        copy = cl.shared_array((n, 2), cl.float64, dynamic=True)
        fixed = cl.shared_array(cl.thread_count(0), cl.int32)
        fixed[i] = i
        for at in range(i, n, cl.thread_count(0)):
            flags[at], copy[at, 1] = at % 2, x[at]
        cl.syncthreads()
        for at in range(i, n, cl.thread_count(0)):
            out[at] = copy[n - 1 - at, 1] + flags[at] + fixed[63]

    for n in (5, 5001 if machine.is_gpu else 201):
        x = np.arange(n, dtype=np.float64)
        machine.launch((1,), (64,), kernel, x, out := np.zeros_like(x))
        np.testing.assert_array_equal(out, x[::-1] + x % 2 + 63)


FORMULAS = (
    (lambda x: cl.exp(x) + cl.log(x) + cl.log2(x), lambda x: np.exp(x) + np.log(x) + np.log2(x)),
    (lambda x: cl.exp(x, approx=True) + cl.log(x, approx=True), lambda x: np.exp(x) + np.log(x)),
    (lambda x: sum(cl.sincos(x, approx=True)), lambda x: np.sin(x) + np.cos(x)),
    (lambda x: cl.tan(x / 4, approx=True), lambda x: np.tan(x / 4)),
    (lambda x: cl.pow(x, 1.5, approx=True) + cl.truediv(1, x, approx=True), lambda x: x**1.5 + 1 / x),
    (lambda x: cl.fma(x, x, -1, relu=True), lambda x: np.maximum(x * x - 1, 0)),
    (lambda x: cl.fma(x, 1, -1, saturation_mode=cl.SaturationMode.SAT), lambda x: np.clip(x - 1, 0, 1)),
    (lambda x: cl.integer_remainder(-int(x * 8), 5), lambda x: -((x * 8).astype(int) % 5)),
    (lambda x: cl.isinf(x * 2e38), lambda x: x * np.float64(2e38) > np.finfo(np.float32).max),
    (lambda x: cl.isfinite(cl.sqrt(x - 1)), lambda x: x >= 1),
    (lambda x: cl.isnormal(x * 1e-38), lambda x: x * np.float64(1e-38) >= 2.0**-126),
    (lambda x: ct.where(x > 1, ct.erf(x), max(x, 0.5)), lambda x: np.where(x > 1, [*map(math.erf, x)], x.clip(0.5))),
    (lambda x: cl.cdiv(int(x * 8), 3) + cl.floor(x), lambda x: -(-(x * 8).astype(int) // 3) + np.floor(x)),
)  # fmt: skip


def test_mathematics(machine):
    formulas = tuple(ours for ours, _ in FORMULAS)

    @cl.kernel
    def kernel(x, out):
        for row, formula in enumerate(formulas):
            out[row, cl.thread_index(0)] = formula(x[cl.thread_index(0)])

    x = (LANES + 1).astype(np.float32) / 8
    machine.launch((1,), (32,), kernel, x, out := zeros(len(FORMULAS), 32, dtype=np.float32))
    np.testing.assert_allclose(out, [reference(x) for _, reference in FORMULAS], rtol=1e-5, atol=1e-5)


def test_a_static_def_runs_as_python(machine):
    @cl.static_def
    def primes(limit):
        return tuple(sorted({n for n in range(2, limit) if all(n % d for d in range(2, n))}))

    @cl.kernel
    def kernel(out):
        out.get_base_pointer().store(cl.Vector(*primes(10)))

    machine.launch((1,), (1,), kernel, out := zeros(4))
    assert out.tolist() == [2, 3, 5, 7]


def test_each_thread_prints(capsys):
    @cl.kernel
    def kernel():
        i = cl.thread_index(0)
        print(f"{i}: 100% {i / 2:.1f}", cl.Vector(i, -1, dtype=cl.int64), i > 0)

    cl.launch(None, (1,), (2,), kernel, ())
    assert capsys.readouterr().out == "0: 100% 0.0 [0, -1] 0\n1: 100% 0.5 [1, -1] 1\n"
    assert "vprintf" in cl.compile_simt(kernel, [()]).ptx


def test_hints_to_the_hardware_change_no_result(hopper):
    @cl.kernel(min_blocks_per_sm=2, max_registers_per_thread=64)
    def kernel(x, out):
        start = cl.clock(cl.int64)
        cl.ptx_comment("a $0 comment\nof 100% two lines")
        cl.prefetch(x.get_base_pointer(), level=cl.PrefetchLevel.L1)
        cl.prefetch(x, level=cl.PrefetchLevel.L2, eviction_priority=cl.CachePolicy.L2_EVICT_LAST)
        cl.prefetch_uniform(x)
        cl.grid_dependency_control_wait()
        cl.nanosleep(100)
        cl.memory_barrier(cl.MemoryScope.DEVICE)
        cl.fence(cl.MemoryOrder.ACQUIRE, cl.MemoryScope.BLOCK, to_proxy=cl.FenceProxy.ASYNC)
        cl.fence_proxy_bidirectional(cl.FenceProxy.ALIAS)
        out[1] = cl.create_fractional_cache_policy(cl.CachePolicy.L2_EVICT_LAST, fraction=0.5)
        out[2] = cl.create_range_cache_policy(x, 16, 32, cl.CachePolicy.L2_EVICT_FIRST)
        out[0] = x[3] + (cl.clock(cl.int64) > start)
        cl.grid_dependency_control_launch_dependents()

    hopper.launch((1,), (1,), kernel, np.arange(8, dtype=np.int32), out := zeros(3, dtype=np.int64))
    assert out[0] == 4
