"""Printed kernels compile, to the instructions that they should."""

import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from source import sweeps
from source.loops import GLOBAL, SHARED, Draft, pipelined_product

import tilewright as ct
from tilewright.backends.cuda import nvrtc, source
from tilewright.core import dtypes
from tilewright.core.dtypes import bfloat16, bool_, float16, float32, float64, int32, uint32, uint64
from tilewright.core.errors import TileCompilerExecutionError, TileUnsupportedFeatureError
from tilewright.core.location import Location
from tilewright.core.modes import MemoryOrder, MemoryScope, RoundingMode
from tilewright.core.target import Target
from tilewright.ir.nodes import OPERATIONS
from tilewright.thread import ops

pytest.importorskip("cuda.bindings.nvrtc")

CAPABILITIES = [75, 80, 89, 90, 100, 120]


def compiled(kernel, **options):
    return nvrtc.compile(source.emit(kernel, **options), kernel.target)


def opcodes(draft):
    return re.findall(r"(?m)^\s*(?:\{.*@p )?([a-z][\w.:]+)\s", compiled(draft.kernel()).ptx)


def test_every_operation_has_a_rule():
    shared = ("tilewright.thread.", "tilewright.ir.")
    wanted = {cls for name, cls in OPERATIONS.items() if cls.__module__.startswith(shared) and name != "yield"}
    assert wanted == set(source.RULES.table)


def multiply(b, shape, factor, total):
    m, n, k = shape
    operands = (b.load(factor, 64), m * k), (b.load(factor, 64, b.y), k * n), (b.load(total, 64), m * n)
    parts = [b.first(values, count // 32) for values, count in operands]
    result = b.value(ops.Mma(shape, *parts), total, parts[2].shape)
    b.emit(ops.Store(GLOBAL, b.y, result, result.size))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_hardware_operations_compile(capability):
    b = Draft()
    shared, elected = b.value(ops.SharedBase(), int32), b.value(ops.Elect(), bool_)
    for dtype in (bool_, dtypes.int8, float16, float64):
        b.store(b.value(ops.Shuffle("bfly", b.load(dtype, 16), b.n), dtype, (16,)))
        b.store(b.value(ops.Shuffle("idx", b.load(dtype, 16), b.steps(1, 16)), dtype, (16,)))
    for scope in MemoryScope:
        flag = b.value(ops.Load(GLOBAL, b.x, order=MemoryOrder.ACQUIRE, scope=scope), int32)
        b.emit(ops.Store(SHARED, shared, flag, order=MemoryOrder.RELEASE, scope=scope))
        b.emit(ops.Atomic("add", SHARED, shared, flag, order=MemoryOrder.ACQ_REL, scope=scope))
    b.emit(ops.Prefetch(b.addresses(b.x, 2), elected))
    b.store(b.value(ops.LoadMatrix(b.addresses(shared, 2), 4, transposed=True), uint32, (8,)))
    b.emit(ops.Barrier(b.value(ops.Special("laneid"), int32), 64, wait=False))
    b.emit(ops.GridSync())
    b.emit(ops.GridDependency("wait"))
    b.emit(ops.Printf("%d %llu\n", (b.n, b.x)))
    b.if_(elected, lambda: b.emit(ops.Fail("no")))
    multiply(b, (16, 8, 8), float16, float16)
    if capability >= 80:
        b.emit(ops.AsyncCopy(b.addresses(shared, 2), b.addresses(b.x, 2), 16, elected, elected))
        b.emit(ops.AsyncArrive(shared))
        b.emit(ops.AsyncCommit())
        b.emit(ops.AsyncWait(1))
        b.emit(ops.MbarrierInit(shared, 1))
        b.emit(ops.MbarrierArrive(shared, elected))
        b.emit(ops.MbarrierWait(shared, b.n))
        multiply(b, (16, 8, 16), bfloat16, float32)
        multiply(b, (16, 8, 8), dtypes.tfloat32, float32)
        multiply(b, (16, 8, 32), dtypes.int8, int32)
        multiply(b, (8, 8, 4), float64, float64)
    if capability >= 89:
        multiply(b, (16, 8, 32), dtypes.float8_e4m3fn, float32)
    if capability == 90:
        b.emit(ops.ClusterSync())
        b.emit(ops.MbarrierArrive(shared, elected, expect=16, rank=b.n))
    cluster = {"cluster": 2, "persistent": True} if capability == 90 else {}
    ptx = compiled(b.kernel(capability, **cluster), watchdog=True).ptx
    assert ptx.count("mma.sync") == 1 + 4 * (capability >= 80) + (capability >= 89)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_arithmetic_compiles(capability):
    made = [sweeps.casts(dtypes.float8_e4m3fn, capability), sweeps.functions(bfloat16, capability)]
    for sweep in (*made, sweeps.atomics(bfloat16, capability)):
        assert compiled(sweep.kernel()).cubin


@pytest.mark.parametrize(
    ("factor", "total", "transposed"),
    [
        (float16, float16, True),
        (dtypes.tfloat32, float32, False),
        (dtypes.float8_e5m2, float32, False),
        (dtypes.int8, int32, False),
    ],
)
def test_each_form_of_wgmma_compiles(factor, total, transposed):
    b = Draft()
    values = b.load(total, 16), b.load(uint32, 4)
    acc, fragment = b.emit(ops.WgmmaFence(values), *(value.type for value in values))
    for a in (b.x, fragment):
        accumulate = b.apply("ne", b.n, 0)
        (acc,) = b.emit(ops.Wgmma(a, b.y, acc, accumulate, factor, factor, False, transposed), acc.type)
    b.emit(ops.WgmmaCommit())
    b.store(*b.emit(ops.WgmmaWait(0, (acc,)), acc.type))
    result = compiled(b.kernel())
    assert result.ptx.count("wgmma.mma_async") == 2 and not result.diagnostics


@pytest.mark.parametrize("watchdog", [False, True])
def test_an_accumulator_stays_in_flight_around_a_loop(watchdog):
    result = compiled(pipelined_product(), watchdog=watchdog)
    assert (result.diagnostics, result.stack_bytes, result.registers) == ((), 0, 168)
    assert ("trap" in result.ptx) == watchdog


def test_serialisation_is_reported():
    kernel = pipelined_product()
    kernel.body.ops.insert(0, ops.Printf("hello"))
    assert "C7510" in compiled(kernel).diagnostics[0]


def test_a_masked_copy_neither_unpacks_nor_branches():
    b = Draft()
    inside = b.apply("lt", b.steps(128, 4), b.n)
    b.store(b.load(bfloat16, 32, when=inside, read_only=True), inside)
    found = opcodes(b)
    assert found.count("ld.global.nc.v4.b32") == found.count("st.global.v4.b32") == 4
    assert not [opcode for opcode in found if opcode.startswith(("bra", "prmt")) or "16" in opcode]


def test_narrowing_converts_pairs():
    b = Draft()
    b.store(b.cast(b.load(float32, 16), bfloat16))
    b.store(b.cast(b.load(float32, 16), dtypes.float8_e4m3fn))
    found = opcodes(b)
    assert found.count("cvt.rn.bf16x2.f32") == found.count("cvt.rn.satfinite.e4m3x2.f32") == 8


@pytest.mark.parametrize(("rounding", "fused"), [(None, 4), (RoundingMode.RN, 0)])
def test_a_product_fuses_with_a_sum_unless_it_is_rounded(rounding, fused):
    b = Draft()
    x = b.load(float32, 4)
    b.store(b.apply("add", b.apply("mul", x, x, rounding=rounding), 1.0))
    assert opcodes(b).count("fma.rn.f32") == fused


def test_a_long_vector_gets_real_loops():
    b = Draft()
    b.store(b.apply("exp", b.load(float32, 4096)))
    assert sum(opcode.startswith("ex2") for opcode in opcodes(b)) == 1


@pytest.mark.parametrize("directives", [True, False])
@pytest.mark.parametrize("name", ["sin", "float", "<lambda>", "größe", '"); //\\', ""])
def test_names_and_messages_stay_text(name, directives, tmp_path):
    file = tmp_path / 'ä "b\\.py'
    file.write_text("x = 1  # */ \\\n")
    b = Draft()
    b.loc = Location(str(file), 1)
    b.x.name = name
    b.emit(ops.Printf(message := f'{name}"\\n\n??/'))
    b.emit(ops.Store(GLOBAL, b.x, b.constant(7, uint64)))
    kernel = b.kernel(name=name)
    result = compiled(kernel, directives=directives)
    assert f".entry {source.symbol(kernel)}(" in result.ptx and "st.global" in result.ptx
    assert message.encode() + b"\0" in result.cubin


def test_instructions_point_at_the_python_line():
    b = Draft()
    b.loc = Location("/home/model.py", 41)
    b.store(b.load(float32, 4))
    ptx = compiled(b.kernel()).ptx
    file = re.search(r'\.file\s+(\d+) "/home/model.py"', ptx)[1]
    assert re.findall(r"\.loc\s+(\d+) (\d+)", ptx[: ptx.index("st.global")])[-1] == (file, "41")


def test_older_source_compiles_for_a_newer_device_in_many_threads():
    text = source.emit(sweeps.atomics(float32, 75).kernel())
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: nvrtc.compile(text, Target(90)), range(2))
    assert first.cubin == second.cubin and ".target sm_90a" in first.ptx


def test_nvrtc_says_what_is_wrong():
    with pytest.raises(TileCompilerExecutionError, match="missing"):
        nvrtc.compile("__global__ void f() { missing(); }", Target(80))
    with pytest.raises(TileUnsupportedFeatureError, match="sm_999"):
        nvrtc.compile("", Target(999))


@ct.kernel
def zeros_times_float8(b, out):
    zeros = ct.zeros((16, 64), ct.float32)
    ct.store(out, (0, 0), ct.mma(zeros.astype(b.dtype), ct.load(b, (0, 0), (64, 8)), ct.zeros((16, 8), ct.float32)))


@pytest.mark.gpu
def test_zeros_times_float8_are_zeros():
    torch = pytest.importorskip("torch")
    b, out = torch.ones(64, 8, device="cuda").to(torch.float8_e4m3fn), torch.ones(16, 8, device="cuda")
    ct.launch(None, (1,), zeros_times_float8, (b, out))
    assert not out.any()


def test_ptxas_sees_no_constant_in_a_float8_factor_that_it_converts():
    """It would convert 0x20 in place of the upper half of a word of zeros."""
    args = np.zeros((64, 8), ml_dtypes.float8_e4m3fn), np.zeros((16, 8), np.float32)
    if not (sass := ct.explain(zeros_times_float8, args, gpu_code="sm_90").sass):
        pytest.skip("needs a disassembler")
    sources = re.findall(r"UNPACK_B R\d+, ([^ .]+)", sass)
    assert sources and all(re.fullmatch(r"U?R\d+", source) for source in sources)
