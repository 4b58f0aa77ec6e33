"""Tiles that no registers hold, taken in strips. The interpreter runs each kernel before and after the rewrite."""

import numpy as np
import pytest
from frontend.snippets import kernel_of
from gpu.ir_text import tile_ir
from gpu.running import bf16, distance, empty, normal, run
from gpu.test_workloads import check, softmax

import tilewright as ct
from tilewright.compilation import ir
from tilewright.core.target import Target
from tilewright.gpu.analysis.matmuls import largest_tile
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.cross_reductions import cross_reductions
from tilewright.tile.verifier import verify

f32 = np.float32
WHOLE, ODD = 65536, 70001

START = """
def first_and_last(a, b, c, d):
    return a, d
---
at, columns = (ct.bid(0), 0), ct.arange(N, dtype=ct.int32)[None, :]
row = ct.load(x, at, (1, N), padding_mode=ct.PaddingMode.ZERO)
"""
SOFTMAX = "e = ct.exp(row - ct.max(row, 1, keepdims=True))\np = e / ct.sum(e, 1, keepdims=True)\n"

KERNELS = {
    "softmax": (3, SOFTMAX + "ct.store(out, at, p)"),
    "in place": (3, SOFTMAX + "ct.store(x, at, p)"),
    "a store that must wait": (
        2,
        "row += ct.load(out, at, (1, N))\nct.store(out, at, row)\nct.store(x, at, row / ct.sum(row * row))",
    ),
    "two sums in one loop": (1, "ct.store(out, at, ct.sum(row * row) - ct.sum(row))"),
    "a load of what was stored": (2, "ct.store(out, at, row - 1)\nct.store(x, at, ct.max(ct.load(out, at, (1, N))))"),
    "argmax": (2, "ct.store(out, at, ct.argmax(row * 3 + 1, 1, keepdims=True).astype(ct.float32))"),
    "gather and scatter": (
        2,
        "g = ct.gather(x, (at[0], columns))\nct.scatter(x, (at[0], columns), g - ct.max(g))",
    ),
    "order matters": (
        1,
        "a, b = ct.reduce((row, row), 1, first_and_last, (0.0, 0.0))\nct.store(out, at, (a - 2 * b)[None, :])",
    ),
    "scan": (1, "ct.store(x, at, ct.cumsum(row * row, 1))"),
    "reverse scan": (1, "ct.store(out, at, ct.cumsum(row * row, 1, reverse=True))"),
    "extract": (2, "ct.store(out, at, ct.extract(row - ct.max(row), (0, 40000 + at[0]), (1, 1)))"),
    "take": (1, "ct.store(out, at, ct.take_along_axis(row, ct.arange(8, dtype=ct.int32)[None, :] * 9001, 1))"),
    "atomics": (2, "out.tiled_view((1, N)).atomic_store_add((0, 0), row - ct.max(row))"),
    "a branch that loads": (2, "if at[0]:\n    row += ct.load(out, at, (1, N))\nct.store(out, at, row - ct.max(row))"),
    "a branch that stores": (2, "if at[0]:\n    ct.store(x, at, row - ct.max(row))"),
    "a branch that reduces": (3, "if at[0]:\n    row -= ct.max(row)\nct.store(x, at, row)"),
    "a loop": (2, "for j in range(2):\n    ct.store(out, (at[0], j - 1), row - ct.max(row * (j - 0.5)))"),
    "a second tile": (
        2,
        "row = ct.load(x, (at[0], 1), (1, N), padding_mode=ct.PaddingMode.ZERO)\n"
        "ct.store(out, (at[0], 1), row - ct.min(row))",
    ),
}
DECLINED = {
    "reversed": ("ct.scatter(x, (at[0], N - 1 - columns), row - ct.max(row))", "may change before its last strip"),
    "released": ("ct.atomic_add(out, at, ct.max(row))\nct.store(x, at, row - ct.load(out, at, (1, 1)))", "may change"),
    "overwritten in a loop": (
        "for j in range(out.shape[0]):\n    ct.store(x, at, row - ct.max(row + j))",
        "may change",
    ),
    "carried": ("for j in range(out.shape[0]):\n    row -= ct.max(row)\nct.store(out, at, row)", "from a `for`"),
    "old values": ("ct.store(x, at, ct.atomic_add(out, (at[0], columns), row - ct.max(row)))", "old values"),
    "permuted": (
        "ct.store(out, at, ct.take_along_axis(row, columns * 3 + row.astype(ct.int32), 1))",
        "from one strip to another",
    ),
    "compared sums": ("ct.store(out, at, ct.argmax(ct.cumsum(row, 1)).astype(ct.float32))", "round differently"),
}


def kernel_with(text, side):
    return kernel_of(f"N = {side}{START}{text}", "x, out")


def in_strips(kernel, args):
    function, context = tile_ir(kernel, args, Target(80)), Context(Target(80))
    cross_reductions(function, context)
    verify(function)
    return function, "\n".join(decision.text for decision in context.decisions)


def arrays(side):
    return normal(2, side + 30000, dtype=f32), normal(2, side + 30000, dtype=f32, seed=1)


def assert_same_meaning(kernel, make_arrays, blocks=2):
    expected, found = make_arrays(), make_arrays()
    function, report = in_strips(kernel, found)
    assert largest_tile(Program(function)) <= WHOLE // 2, report
    with ct.backend("interp"):
        ct.launch(None, (blocks,), kernel, expected)
        ct.launch(None, (blocks,), ir.kernel_of(function), found)
    for array, wanted in zip(found, expected):
        np.testing.assert_allclose(array, wanted, rtol=1e-4, atol=1e-9)
    return function


@pytest.mark.parametrize("side", [WHOLE, ODD])
@pytest.mark.parametrize("name", KERNELS)
def test_strips_keep_the_meaning(name, side):
    loops, text = KERNELS[name]
    function = assert_same_meaning(kernel_with(text, side), lambda: arrays(side))
    assert sum(op.mnemonic == "for" and op.index.name == "strip" for op in function.body.walk()) == loops


@pytest.mark.parametrize("name", DECLINED)
def test_what_strips_would_change_is_declined(name):
    text, reason = DECLINED[name]
    function, report = in_strips(kernel_with(text, WHOLE), arrays(WHOLE))
    assert largest_tile(Program(function)) == WHOLE and reason in report


@pytest.mark.parametrize("shift", [-5, 0, 5])
def test_arguments_may_overlap_at_any_shift(shift):
    def overlapping():
        memory = normal(1, ODD + 10, dtype=f32)
        return memory[:, 5:][:, :ODD], memory[:, 5 + shift :][:, :ODD]

    assert_same_meaning(kernel_with(KERNELS["softmax"][1], ODD), overlapping, blocks=1)


def test_a_square_is_cut_through_its_reshapes():
    text = "t = ct.load(x, (0, 0), (256, 256))\nct.store(out, (0, 0), t - ct.max(t, 0, keepdims=True) * ct.max(t))"
    assert_same_meaning(kernel_of(text, "x, out"), lambda: (normal(256, 256, dtype=f32), empty(256, 256, dtype=f32)), 1)


def test_a_tile_that_is_never_held_whole_is_cut_too():
    text = """
        a, b = ct.load(x, (0, 0), (1, 1024)), ct.load(x, (1, 0), (1, 1024))
        ct.store(out, (0, 0), ct.max(a * b.transpose(), 0, keepdims=True))
    """
    assert_same_meaning(kernel_of(text, "x, out"), lambda: arrays(0), blocks=1)


def test_a_sum_of_16_bits_is_carried_in_32():
    x, out = empty(1, 1 << 20), empty(1, 1)
    x[...] = 1.01
    function, _ = in_strips(kernel_with("ct.store(out, at, ct.sum(row))", 1 << 20), (x, out))
    with ct.backend("interp"):
        ct.launch(None, (1,), ir.kernel_of(function), (x, out))
    assert out[0, 0] == bf16(float(x[0, 0]) * x.size)


@pytest.mark.parametrize("place", ["sim sm_80", pytest.param("cuda sm_80", marks=pytest.mark.gpu)])
def test_compiled_strips(place):
    check(place, lambda: softmax(ODD, 1, ODD, rows=1))
    x, out = arrays(WHOLE)
    expected = (x[0, :WHOLE].astype(np.float64) ** 2).cumsum()
    run(place, kernel_with(KERNELS["scan"][1], WHOLE), (1,), (x, out))
    assert distance(x[0, :WHOLE], expected) < 1e-6


def test_a_row_in_local_memory_is_reported_as_spilled(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel, _, args, *_ = softmax(8, 1, 1 << 20)
    assert "no spills" in str(ct.explain(kernel, args, "sm_90"))
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "strip_loops")
    report = ct.explain(kernel, args, "sm_90")
    assert report.spill_bytes * report.threads >= 2 << 20 and "no spills" not in str(report)
