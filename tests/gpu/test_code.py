"""What makes kernels fast is in their code: the right instructions, no spills and no serialised wgmma."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
from gpu.ir_text import tile_ir
from gpu.running import bf16, empty

import tilewright as ct
from tilewright.backends.cuda import nvrtc
from tilewright.bench.kernels import classic as kernels
from tilewright.core.target import Target
from tilewright.gpu.compile import lower

pytest.importorskip("cuda.bindings.nvrtc")

f16, f32, f64, fp8 = np.float16, np.float32, np.float64, ml_dtypes.float8_e4m3fn
TMA, WGMMA = "cp.async.bulk.tensor", "wgmma.mma_async.sync.aligned"
WIDE_LOAD, WIDE_STORE = r"ld\.global\.nc\.v4\.\w32", r"st\.global\.v4\.\w32"


def rows(kernel, columns, *more, dtype=bf16):
    x, out = (empty(64, columns, dtype=dtype) for _ in "xy")
    return kernel, (x, *more[:1], out, *more[1:], 1, 1 << (columns - 1).bit_length())


def matmul(tm, tn, dtype=bf16, k=512, kernel=kernels.matmul, **hints):
    size = np.dtype(dtype).itemsize
    right = empty(k, 512, dtype=dtype) if size in (2, 8) else empty(512, k, dtype=dtype).T
    out = empty(512, 512, dtype=bf16 if size == 1 else dtype)
    return kernel.replace_hints(**hints), (empty(512, k, dtype=dtype), right, out, tm, tn, 128 // size)


def attention(d, tm, tn, causal):
    return kernels.attention, (*(empty(1, 2, 256, d) for _ in "qkvo"), 0.1, d, tm, tn, causal)


EXPECTED = {
    "add": ((kernels.add, (*(empty(4096, dtype=f32) for _ in "xyz"), 1024)), [WIDE_LOAD, WIDE_STORE]),
    "softmax": (rows(kernels.softmax, 4096), [WIDE_LOAD, "shfl.sync.bfly", WIDE_STORE]),
    "softmax of long rows": (rows(kernels.softmax, 32000), [WIDE_LOAD, "prefetch.global.L2", WIDE_STORE]),
    "rms_norm": (rows(kernels.rms_norm, 5120, empty(5120), 1e-5), [WIDE_LOAD, WIDE_STORE]),
    "transpose": ((kernels.transpose, (empty(256, 256), empty(256, 256), 128, 128)), [WIDE_LOAD, WIDE_STORE]),
    "embedding": ((kernels.embedding, (empty(9, 512), empty(4, dtype=np.int32), empty(4, 512), 4, 512)), [WIDE_LOAD]),
    "matmul": (matmul(128, 256), [f"{WGMMA}.m64n256k16", "wgmma.wait_group.sync.aligned 1", "stmatrix", TMA]),
    "matmul that splits sectors": (matmul(128, 256, k=520), ["multicast::cluster"]),
    "matmul of odd rows": (matmul(128, 128, k=515), [WGMMA, "setmaxnreg"]),
    "persistent matmul": (matmul(256, 256, kernel=kernels.persistent_matmul, num_ctas=2), ["multicast::cluster"]),
    "matmul in float8": (matmul(128, 256, fp8), [f"{WGMMA}.m64n256k32.f32.e4m3"]),
    "matmul in tfloat32": (matmul(128, 256, f32), [f"{WGMMA}.m64n256k8.f32.tf32"]),
    "matmul in float64": (matmul(128, 128, f64), ["mma.sync.aligned.m16n8k8.row.col.f64", TMA]),
    "attention": (attention(128, 128, 128, False), [WGMMA, "bar.arrive", "ex2.approx.ftz", WGMMA, TMA]),
    "causal attention": (attention(128, 128, 128, True), [WGMMA, "bar.arrive", WGMMA, TMA]),
    "small attention": (attention(64, 64, 64, True), [WGMMA, "setmaxnreg"]),
    "attention too tall for the registers": (attention(128, 256, 64, False), [WGMMA, TMA]),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_on_hopper(name):
    (kernel, args), patterns = EXPECTED[name]
    explained = ct.explain(kernel, args, gpu_code="sm_90")
    assert [pattern for pattern in patterns if not re.search(pattern, explained.ptx)] == []
    assert explained.spill_bytes == 0
    assert "C75" not in str(explained)


@pytest.mark.parametrize(
    ("arch", "present", "absent"),
    [
        ("sm_75", ["mma.sync.aligned.m16n8k8", "ldmatrix"], ["cp.async"]),
        *((arch, ["m16n8k16", "cp.async.cg"], [TMA]) for arch in ("sm_80", "sm_89")),
        ("sm_100", ["m16n8k16", TMA, "stmatrix", "setmaxnreg"], ["cp.async.cg", "wgmma"]),
        ("sm_120", ["m16n8k16", TMA, "stmatrix", "setmaxnreg"], ["cp.async.cg", "wgmma", "shared::cluster"]),
    ],
)
def test_on_other_architectures(arch, present, absent):
    explained = ct.explain(*matmul(128, 128, f16), gpu_code=arch)
    assert [text for text in present + absent if text in explained.ptx] == present
    assert explained.spill_bytes == 0


@pytest.mark.parametrize(("case", "stages"), [(matmul(128, 256), 3), (attention(128, 128, 64, False), 2)])
def test_in_99_kib_stages_come_before_the_staging_of_stores(case, stages):
    assert f"TMA, into a pipeline of {stages} stages" in str(ct.explain(*case, gpu_code="sm_120"))


@pytest.mark.parametrize(("features", "is_held"), [(64, False), (128, True), (256, False)])
def test_in_99_kib_queries_stay_in_registers_if_stages_are_short_and_registers_are_not(features, is_held):
    target = Target(120)
    decisions = lower(tile_ir(*attention(features, 128, 64, False), target), target).kernel.decisions
    assert any("it stays in registers" in decision.text for decision in decisions) == is_held


@ct.kernel
def two_like_products(q, k, v, out, trips: int, CAST_INSIDE: ct.Constant[bool]):
    query, acc = ct.load(q, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)
    narrow = query.astype(ct.float16)
    for n in range(trips):
        left = (query + 1).astype(ct.float16) if CAST_INSIDE else narrow
        score = ct.mma(left, ct.load(k, (n, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        acc = ct.mma(ct.exp2(score).astype(ct.float16), ct.load(v, (n, 0), (64, 64)), acc)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("inside", [False, True])
def test_a_loop_invariant_operand_is_not_taken_from_registers(inside):
    args = empty(64, 64, dtype=f32), *(empty(256, 64, dtype=f16) for _ in "kv"), empty(64, 64, dtype=f32), 4, inside
    ptx = ct.explain(two_like_products, args, gpu_code="sm_90").ptx
    assert re.findall(WGMMA + r"\S+ \{[^}]*\}, (.)", ptx) == ["%"] * 4 + ["{"] * 4


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_ptx_never_has_the_pattern_in_which_ptxas_loses_a_sign(capability):
    """A driver compiles the PTX of an older path for a newer card."""
    source = 'extern "C" __global__ void k(int* x) { x[4] = max(max(SIGN x[0], SIGN x[1]), max(x[2], x[3])); }'
    negated, plain = (nvrtc.compile(source.replace("SIGN", sign), Target(capability)).ptx for sign in ("-", ""))
    assert "max.s32" in plain and not nvrtc.may_lose_a_sign(plain)
    assert "selp.b32" in negated and "max.s32" not in negated and "min.s32" not in negated


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_cuda_12_compiles_the_source_too(arch):
    library = ctypes.CDLL(f"{pytest.importorskip('nvidia.cuda_nvrtc').__path__[0]}/lib/libnvrtc.so.12")
    option = ctypes.c_char_p(f"-arch={nvrtc.architecture(Target.parse(arch))}".encode())
    for kernel, args in attention(64, 64, 64, False), matmul(64, 64, fp8):
        program, source = ctypes.c_void_p(), ct.explain(kernel, args, gpu_code=arch).cuda.encode()
        assert library.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None) == 0
        assert library.nvrtcCompileProgram(program, 1, ctypes.byref(option)) == 0
        library.nvrtcDestroyProgram(ctypes.byref(program))
