"""Inline PTX and CUDA C++. The same cases run on a GPU, which holds the simulator's PTX to the hardware's."""

import math

import numpy as np
import pytest
from simt.machines import refused, zeros

import tilewright as ct
import tilewright.simt as cl

LANES = np.arange(32)
WORD = (1 << 32) - 1


def signed(x):
    return x - (x >> 31 << 32)


def permuted(a, b, c):
    octets = [(a | b << 32) >> 8 * (c >> 4 * n & 7) & 255 for n in range(4)]
    return sum((255 * (octet >> 7) if c >> 4 * n & 8 else octet) << 8 * n for n, octet in enumerate(octets))


def field(a, start, length):
    return signed(a) >> start & (1 << length) - 1


INSTRUCTIONS = {
    "mad.hi.s32 %0, %1, %2, %3;": lambda a, b, c: (signed(a) * signed(b) >> 32) + c,
    "mul.hi.u32 %0, %1, %2;": lambda a, b, c: a * b >> 32,
    "{ .reg .b64 x; mov.b64 x, {%1, %2}; mul.hi.s64 x, x, -3; mov.b64 {%0, _}, x; }": (
        lambda a, b, c: (a + (signed(b) << 32)) * -3 >> 64
    ),
    "popc.b32 %0, %1;": lambda a, b, c: a.bit_count(),
    "clz.b32 %0, %3;": lambda a, b, c: 32 - c.bit_length(),
    "bfind.s32 %0, %1;": lambda a, b, c: max(signed(a), ~signed(a)).bit_length() - 1,
    "brev.b32 %0, %1;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "bfe.u32 %0, %1, %3, 5;": lambda a, b, c: a >> c & 31,
    "bfe.s32 %0, %1, %3, 5;": lambda a, b, c: (field(a, c, 5) ^ 16) - 16,
    "bfi.b32 %0, %1, %2, %3, 7;": lambda a, b, c: b & ~(127 << c) | (a & 127) << c,
    "shf.l.wrap.b32 %0, %1, %2, %3;": lambda a, b, c: (a | b << 32) << c % 32 >> 32,
    "shf.r.clamp.b32 %0, %1, %2, %3;": lambda a, b, c: (a | b << 32) >> min(c, 32),
    "shr.s32 %0, %1, %3;": lambda a, b, c: signed(a) >> c,
    "prmt.b32 %0, %1, %2, %1;": lambda a, b, c: permuted(a, b, a),
    "lop3.b32 %0, %1, %2, %3, 0xd8;": lambda a, b, c: b & c | a & ~c,
    "dp4a.u32.u32 %0, %1, %2, %3;": lambda a, b, c: c + sum((a >> n & 255) * (b >> n & 255) for n in (0, 8, 16, 24)),
    "cvt.sat.s8.s32 %0, %1;": lambda a, b, c: min(max(signed(a), -128), 127),
    "{ .reg .pred p, q; setp.lt.s32 p|q, %1, %2; selp.b32 %0, 3, 4, q; @!p add.u32 %0, %0, 0x10; }": (
        lambda a, b, c: 4 if signed(a) < signed(b) else 19
    ),
    "{ .reg .f32 x; cvt.rn.f32.u32 x, %3; mul.f32 x, x, 0f3F000000; cvt.rni.f32.f32 x, x; cvt.rzi.s32.f32 %0, x; }": (
        lambda a, b, c: round(c / 2)
    ),
    "{ .reg .pred p; .reg .u32 n; mov.u32 n, %3; mov.u32 %0, 0; AGAIN: setp.eq.u32 p, n, 0; @p bra DONE; "
    "add.u32 %0, %0, n; sub.u32 n, n, 1; bra AGAIN; DONE: }": lambda a, b, c: c * (c + 1) // 2,
}


def test_instructions(machine):
    codes = tuple(INSTRUCTIONS)

    @cl.kernel
    def kernel(inputs, out):
        i = cl.thread_index(0)
        for row, code in enumerate(codes):
            (out[row, i],) = cl.inline_ptx(code, ("=r", cl.uint32), *[("r", inputs[n, i]) for n in (0, 1, 2)])

    inputs = np.random.default_rng(0).integers(0, 1 << 32, (3, 32), np.uint32)
    inputs[0, :3], inputs[2] = (0, WORD, 5), np.r_[0:29, 31, 32, 40]
    machine.launch((1,), (32,), kernel, inputs, out := zeros(len(codes), 32, dtype=np.uint32))
    for code, row in zip(codes, out.tolist()):
        assert row == [INSTRUCTIONS[code](*column) & WORD for column in inputs.T.tolist()], code


def test_operands_of_every_kind(machine):
    @cl.kernel
    def kernel(x, out):
        i, shared = cl.thread_index(0), cl.shared_array(32, cl.float32)
        code = "ld.global.f32 %1, [%0]; add.s32 %2, %2, %3; st.shared.f32 [%4], %1; mov.u32 %5, %%laneid;"
        pairs = ("l", x.get_element_pointer(i)), ("=f", cl.float32), ("+r", i), ("n", 7)
        loaded, moved, lane = cl._inline_ptx(code, *pairs, ("r", shared.get_element_pointer(i)), ("=r", cl.int32))
        (half,) = cl.inline_ptx(f"cvt.rn.f{16}.f32 %0, %1;", ("=h", cl.float16), ("f", 1.5), pure=True)
        out[i] = loaded + shared[i] + moved + 100 * lane + half

    machine.launch((1,), (32,), kernel, LANES.astype(np.float32), out := zeros(32, dtype=np.float32))
    np.testing.assert_array_equal(out, 103 * LANES + 8.5)


SOURCE = r"""
__constant__ short squares[4] = {0, 1, 4, -9};

namespace mine {
struct Pair { int low; double high; };
__noinline__ __device__ Pair split(long long x) { return {(int)x % 10, x / 10.0}; }

template <int SCALE> __device__ double mixture(int i, float x, bool flag, signed char small) {
    int own[8];
    for (int at = 0; at < 8; at++) own[at] = at * i;
    own[i % 8] += squares[i % 4];
    const Pair pair = split(own[(i * 3) % 8]);
    return SCALE * (pair.low + pair.high) + (flag ? sinf(x) : erff(x)) + log((double)x) + sinf(x * 1e6f) + small;
}
}

__noinline__ __device__ void bump(int* somewhere) { atomicAdd(somewhere, 1); }

__device__ int cooperate(int* global, int* shared) {
    __shared__ int mail[64];
    const int i = threadIdx.x;
    mail[i] = __shfl_up_sync(~0u, i, 2, 8) + __popc(__ballot_sync(~0u, i % 3 == 0)) + __reduce_max_sync(~0u, i);
    bump(i % 4 ? global : shared);
    const int odd = __syncthreads_count(i & 1);
    return mail[63 - i] + odd;
}

__device__ void race(int* shared) { shared[0] = threadIdx.x; }
__device__ void speak(int loud) { if (loud) printf("%d", loud); }
"""
mixture = cl.DeviceFunction(SOURCE, "mine::mixture<2>", cl.float64)
cooperate = cl.DeviceFunction(SOURCE, "cooperate", cl.int32)
race, speak = cl.DeviceFunction(SOURCE, "race"), cl.DeviceFunction(SOURCE, "speak")


def test_cpp_with_calls_tables_local_arrays_and_the_maths_library(machine):
    @cl.kernel
    def kernel(x, out):
        i = cl.thread_index(0)
        out[i] = mixture(i, x[i], i % 2 == 0, cl.int8(-3))

    x = (LANES + 1).astype(np.float32) / 16
    machine.launch((1,), (32,), kernel, x, out := zeros(32, dtype=np.float64))
    for i, number in enumerate(x.tolist()):
        own = [at * i + (at == i % 8) * (0, 1, 4, -9)[i % 4] for at in range(8)][i * 3 % 8]
        wanted = 2 * (math.fmod(own, 10) + own / 10) + (math.erf if i % 2 else math.sin)(number) + math.log(number)
        assert out[i] == pytest.approx(wanted + math.sin(number * 1e6) - 3, abs=1e-5)


def test_cpp_whose_threads_cooperate(machine):
    @cl.kernel
    def kernel(count, out):
        shared = cl.shared_array(1, cl.int32)
        shared[0] = 0
        cl.syncthreads()
        out[cl.thread_index(0)] = cooperate(count, shared) + 1000 * shared[0]

    machine.launch((1,), (64,), kernel, count := zeros(1), out := zeros(64))
    mail = [(i - 2 if i % 8 > 1 else i) + 11 + (i | 31) for i in range(64)]
    assert count[0] == 48 and out.tolist() == [16032 + each for each in reversed(mail)]


def test_cpp_gets_halves_as_cudas_type(machine):
    source = "#include <cuda_fp16.h>\n__device__ __half twice(__half x, const __half* p) { return __hadd(x, *p); }"
    twice = cl.DeviceFunction(source, "twice", cl.float16)

    @cl.kernel
    def kernel(x):
        x[cl.thread_index(0)] = twice(x[cl.thread_index(0)], x.get_element_pointer(cl.thread_index(0)))

    machine.launch((1,), (32,), kernel, x := LANES.astype(np.float16) / 4)
    np.testing.assert_array_equal(x, LANES / 2)


def test_the_simulator_finds_races_in_cpp():
    @cl.kernel
    def kernel():
        race(cl.shared_array(1, cl.int32))

    with refused(ct.TileCheckError, "^race", "race(cl.shared_array"):
        cl.launch(None, (1,), (32,), kernel, ())


def test_the_simulator_refuses_only_what_a_thread_reaches():
    @cl.kernel
    def kernel(loud, odd):
        speak(loud)
        if odd:
            cl.inline_ptx("sad.u32 %0, 1, 2, 3;", ("=r", cl.int32))

    cl.launch(None, (1,), (1,), kernel, (0, False))
    with refused(ct.TileUnsupportedFeatureError, "cannot run the foreign code `call.*vprintf", "speak(loud)"):
        cl.launch(None, (1,), (1,), kernel, (1, False))
    with refused(ct.TileUnsupportedFeatureError, "cannot run the foreign code `sad.u32", "sad.u32"):
        cl.launch(None, (1,), (1,), kernel, (0, True))


def test_a_fault_in_cpp_names_its_line():
    broken = cl.DeviceFunction("\n__device__ void broken() { missing(); }", "broken")

    @cl.kernel
    def kernel():
        broken()

    with refused(ct.TileCompilerExecutionError, r"<source of broken>\(2\).*missing", "broken()"):
        cl.launch(None, (1,), (1,), kernel, ())
