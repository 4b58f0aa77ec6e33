"""The estimate of a launch's time: its counts against closed forms, its bounds, and its advice."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright as ct
from tilewright import cli
from tilewright.backends.cuda import disassembly, nvrtc
from tilewright.cli.examples.matmul import matmul_kernel
from tilewright.core.target import Target
from tilewright.gpu.estimate import report
from tilewright.gpu.estimate.cards import H100, card_for
from tilewright.ir.nodes import OPERATIONS, Op, operation
from tilewright.runtime import estimating
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST, Buffer, row_major

Int = ct.Constant[int]
WITH_NVRTC = nvrtc.version


def in_memory(read, written):
    """Microseconds."""
    return (read / H100.memory_bytes + written / H100.memory_store_bytes) / H100.megahertz


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    def missing(*args):
        raise ct.TileUnsupportedFeatureError("compiling for a GPU needs NVRTC")

    monkeypatch.setattr(nvrtc, "version", missing)


def arrays(*shapes, dtype=ct.float16):
    """Without any memory."""
    return tuple(Buffer((n + 1) << 40, dtype, shape, row_major(shape), HOST, None) for n, shape in enumerate(shapes))


def estimate(kernel, args, grid, gpu_code="sm_90"):
    return ct.explain(kernel, args, gpu_code=gpu_code, grid=grid).estimate


def matmul(m, n, k, tile, **options):
    grid = (ct.cdiv(m, tile[0]) * ct.cdiv(n, tile[1]),)
    return estimate(matmul_kernel, (*arrays((m, k), (k, n), (m, n)), *tile), grid, **options)


def advice(found):
    return "\n".join(each.text for each in found.advice)


@ct.kernel
def copy(x, out, TILE: Int):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE))


def test_a_copy_takes_what_memory_does():
    found = estimate(copy, (*arrays((1 << 27,), (1 << 27,)), 2048), (1 << 16,))
    assert found.bound == "memory" and not found.advice and not found.assumptions
    assert found.busy["memory"] == pytest.approx(in_memory(2 << 27, 2 << 27))
    assert found.busy["memory"] < found.microseconds < 1.1 * found.busy["memory"]


def test_short_blocks_and_short_launches():
    found = estimate(copy, (*arrays((1 << 24,), (1 << 24,)), 32), (1 << 19,))
    assert found.bound == "latency" and "larger tiles" in advice(found)
    assert estimate(copy, (*arrays((4096,), (4096,)), 1024), (4,)).bound == "launch"
    assert estimate(copy, (*arrays((0,), (0,)), 1024), (0,)).microseconds == 0


def test_a_large_matmul_keeps_the_tensor_cores_busy_and_reads_little_twice():
    found = matmul(4224, 4096, 4096, (128, 256, 64))
    peak = H100.wgmma_flops * H100.multiprocessors * H100.throttled_megahertz
    assert found.bound == "tensor cores" and found.waves == 4 and not found.advice
    assert found.busy["tensor cores"] == pytest.approx(2 * 4224 * 4096**2 / peak)
    assert 1 <= found.busy["memory"] / in_memory(4 * 4096**2, 2 * 4096**2) < 3
    assert [loop.iterations for loop in found.loops if loop.loc] == [64]


def test_a_wave_that_is_nearly_empty():
    full, over = matmul(1408, 1536, 4096, (128, 128, 64)), matmul(1536, 1536, 4096, (128, 128, 64))
    assert over.advice[0].text.startswith("144 blocks on 132 multiprocessors: the second wave is 9% full")
    assert over.microseconds > 1.7 * full.microseconds


def test_small_tiles_and_older_cards_are_slower():
    best, small = matmul(4096, 4096, 4096, (128, 256, 64)), matmul(4096, 4096, 4096, (32, 32, 64))
    older = matmul(4096, 4096, 4096, (128, 128, 32), gpu_code="sm_80")
    assert small.microseconds > 2 * best.microseconds and "Larger tiles" in advice(small)
    assert older.card == "A100" and older.microseconds > 2 * best.microseconds
    assert card_for(Target(90), "NVIDIA H100 PCIe", 114).multiprocessors == 114


def iterations(kernel, args, grid):
    found = estimate(kernel, args, grid)
    return [loop.iterations for loop in found.loops if loop.loc], found


def test_loops_that_depend_on_the_block_and_on_each_other():
    @ct.kernel
    def triangle(x):
        for i in range(ct.bid(0) + 1):
            for j in range(0, x.shape[1] // 256, 2):
                ct.store(x, (i, j), ct.zeros((1, 256), x.dtype))

    assert iterations(triangle, arrays((99, 5120)), (99,))[0] == pytest.approx([50, 500])


def test_a_while_loop_and_a_queue_of_work():
    @ct.kernel
    def queued(x, counter):
        i = ct.atomic_add(counter, 0, 1)
        while i < x.shape[0] // 1024:
            ct.store(x, i, ct.zeros(1024, x.dtype))
            i = ct.atomic_add(counter, 0, 1)

    counts, found = iterations(queued, (*arrays((1024 * 2640,)), np.zeros(1, np.int32)), (264,))
    assert counts == [11] and not found.assumptions  # the last iteration only tests the condition


@ct.kernel
def ragged(x, lengths, out):
    total = ct.zeros((1, 1024), ct.float32)
    for j in range(ct.load(lengths, ct.bid(0), ()).item()):
        total += ct.load(x, (ct.bid(0), j), (1, 1024)).astype(ct.float32)
    ct.store(out, (ct.bid(0), 0), total.astype(out.dtype))


def test_lengths_are_read_if_they_can_be_and_else_assumed():
    x, out, unknown = arrays((100, 40 * 1024), (100, 1024), (100,))
    counts, found = iterations(ragged, (x, np.arange(100, dtype=np.int32) % 5, out), (100,))
    assert counts == pytest.approx([2]) and not found.assumptions
    counts, found = iterations(ragged, (x, replace(unknown, dtype=ct.int32), out), (100,))
    assert counts == pytest.approx([40]) and "runs to the end of its arrays" in found.assumptions[0].text


def test_the_longest_block_decides():
    x, out = arrays((100, 4000 * 1024), (100, 1024))
    even, uneven = np.full(100, 40, np.int32), np.array([3901] + [1] * 99, np.int32)
    times = [estimate(ragged, (x, lengths, out), (100,)).microseconds for lengths in (even, uneven)]
    assert times[1] > 20 * times[0]


def test_a_list_of_arrays():
    @ct.kernel
    def clear(many):
        x = many[ct.bid(0)]
        for i in range(ct.cdiv(x.shape[0], 1024)):
            ct.store(x, i, ct.zeros(1024, x.dtype))

    assert iterations(clear, (list(arrays((1024,), (5120,))),), (2,))[0] == [3]


def test_a_stride_that_only_the_launch_knows():
    @ct.kernel
    def every(x, out, step: int):
        at = ct.bid(0) * 1024 + ct.arange(1024, dtype=ct.int32)
        ct.store(out, ct.bid(0), ct.gather(x, at * step))

    dense, sparse = (estimate(every, (*arrays((1 << 30,), (1 << 24,)), step), (1 << 14,)) for step in (1, 64))
    assert dense.busy["memory"] == pytest.approx(in_memory(2 << 24, 2 << 24))
    assert sparse.busy["memory"] == pytest.approx(in_memory(32 << 24, 2 << 24))  # a sector for each element
    assert "touches 32 lines of `x`" in sparse.advice[0].text


def test_advice_names_the_line_with_the_divisions():
    @ct.kernel
    def digits(x, out, base: int):
        rest = ct.load(x, ct.bid(0), 1024)
        for _ in range(base):
            rest = rest // base + 1000
        ct.store(out, ct.bid(0), rest)

    explanation = ct.explain(digits, (*arrays((1 << 24,), (1 << 24,), dtype=ct.int32), 9), grid=(1 << 14,))
    first = explanation.estimate.advice[0]
    assert explanation.estimate.bound == "arithmetic" and "ct.Constant" in first.text
    assert first.loc.line == digits._pyfunc.__code__.co_firstlineno + 4
    assert "| rest = rest // base + 1000\n      - costs: arithmetic " in str(explanation)


def test_an_operation_without_a_rule_costs_an_instruction_a_register(monkeypatch):
    monkeypatch.setattr(sys.modules[Op.__module__], "OPERATIONS", dict(OPERATIONS))

    @operation("g.novel")
    class Novel(Op):
        pass

    binding = bind(copy, (*arrays((1 << 24,), (1 << 24,)), 2048))
    module = estimating.lowered(copy, binding, Target(90))[1].module
    launch = estimating.launch_of(binding, (1 << 13, 1, 1), Target(90))
    before = report.estimate(module, launch).busy["arithmetic"]
    body = module.partitions[0].body.ops
    (load,) = (op for op in body if op.mnemonic == "g.load")
    body.insert(-1, Novel().define(load.result.type))
    added = report.estimate(module, launch).busy["arithmetic"] - before
    assert added == pytest.approx((1 << 24) / 128 / H100.multiprocessors / H100.megahertz)


def test_the_report_without_nvrtc():
    explanation = ct.explain(matmul_kernel, (*arrays(*[(4096, 4096)] * 3), 128, 256, 64), grid=(512,))
    text = str(explanation)
    assert not explanation.ptx and not explanation.sass and "wgmma" in explanation.cuda
    assert "168 a thread, no spills (estimated without NVRTC)" in text and "M=128, N=256, K=64" in text
    assert "128  total float32[128, 256]" in text and "131,072  4 stages of float16[64, 256], from line" in text
    assert ct.explain(copy, (*arrays((8,), (8,)), 8)).estimate is None
    with pytest.raises(TypeError, match="the grid must be a tuple"):
        ct.explain(copy, (*arrays((8,), (8,)), 8), grid=1)


def test_the_command(capsys):
    subject = f"{__file__}:copy", "float32[16777216]", "float32[16777216]", "1024"
    assert cli.main(["explain", "--grid", "16384", *subject]) == 0
    assert "us, bound by memory" in capsys.readouterr().out
    assert cli.main(["explain", "--stage", "sass", *subject]) != 0
    assert "needs NVRTC" in capsys.readouterr().err


def test_the_lines_that_spill(monkeypatch):
    pytest.importorskip("cuda.bindings")
    if not disassembly.disassembler():
        pytest.skip("nvdisasm is not installed")
    monkeypatch.setattr(nvrtc, "version", WITH_NVRTC)
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "strip_loops")

    @ct.kernel
    def crowded(x, out):
        a, b = ct.load(x, 0, 32768), ct.load(x, 1, 32768)
        ct.store(out, 0, (a - ct.sum(b)) * (b - ct.sum(a)))

    explanation = ct.explain(crowded, arrays((1 << 16,), (1 << 16,), dtype=ct.float32), "sm_80", grid=(999,))
    assert explanation.spill_bytes and "STL" in explanation.sass
    assert " spills, in " in str(explanation) and "so it spills" in advice(explanation.estimate)


@pytest.mark.parametrize(("tile", "gives_up_staging"), [((16, 64, 128), True), ((128, 256, 64), False)])
def test_the_compiler_gives_up_tma_stores_only_for_a_loop_that_would_starve(tile, gives_up_staging):
    text = str(ct.explain(matmul_kernel, (*arrays(*[(4096, 4096)] * 3), *tile)))
    assert ("the loop gets the stages that keep it fed" in text) == gives_up_staging
    assert ("stored by TMA" in text) != gives_up_staging


def test_a_tile_number_that_the_producer_draws_and_hands_on():
    @ct.kernel
    def queued(a, b, out, counter):
        i = ct.atomic_add(counter, 0, 1, memory_order=ct.MemoryOrder.RELAXED)
        while i < out.shape[0] // 128:
            total = ct.zeros((128, 128), ct.float32)
            for k in range(a.shape[1] // 64):
                total = ct.mma(ct.load(a, (i, k), (128, 64)), ct.load(b, (k, 0), (64, 128)), total)
            ct.store(out, (i, 0), total.astype(out.dtype))
            i = ct.atomic_add(counter, 0, 1, memory_order=ct.MemoryOrder.RELAXED)

    rows = 128 * 132 * 3
    args = *arrays((rows, 640), (640, 128), (rows, 128)), np.zeros(1, np.int32)
    counts, found = iterations(queued, args, (132,))
    assert counts == [4, 30] and not found.assumptions
