"""Whole kernels, on the paths that only realistic tiles and particular values take."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as ct
from tilewright.backends.cpu import kernel as translator
from tilewright.backends.cpu import machine
from tilewright.backends.cpu.lowering import rules
from tilewright.bench.kernels import classic as kernels
from tilewright.ir.nodes import OPERATIONS
from tilewright.runtime.launch import prepare
from tilewright.tile.passes import optimize


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_BACKEND", raising=False)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def test_it_is_the_default_for_host_arrays():
    x = np.ones(16, np.float32)
    assert prepare(None, (1,), kernels.add, (x, x, x, 16)).choice.backend.name == "cpu"


def test_every_operation_has_a_rule():
    homes = ("tilewright.tile.ops", "tilewright.ir.arith", "tilewright.ir.control")
    declared = {cls for cls in OPERATIONS.values() if cls.__module__ in homes}
    assert {cls.mnemonic for cls in declared - set(rules.table)} == {"yield"}


@pytest.mark.parametrize("columns", [1024, 777])
def test_softmax(columns):
    x, out = normal(50, columns) * 30, np.empty((50, columns), np.float32)
    ct.launch(None, (13,), kernels.softmax, (x, out, 4, 1024))
    np.testing.assert_allclose(out, softmax(x), rtol=1e-5, atol=1e-38)


@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_matmul_with_ragged_edges(order):
    a, b = (np.asarray((x * 4).round(), order=o) for x, o in zip((normal(300, 200), normal(200, 260)), order))
    out = np.empty((300, 260), np.float32)
    ct.launch(None, (9,), kernels.matmul, (a, b, out, 128, 128, 64))
    np.testing.assert_array_equal(out, a @ b)


def test_causal_attention():
    q, k, v, out = normal(4, 1, 2, 256, 64)
    ct.launch(None, (2, 2, 1), kernels.attention, (q, k, v, out, 0.125, 64, 128, 64, True))
    scores = np.where(np.tri(256, dtype=bool), q @ k.swapaxes(2, 3) / 8, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v, atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_extrema_of_zeros_infinities_and_nans(dtype):
    @ct.kernel
    def extrema(x, out):
        row = ct.load(x, (ct.bid(0), 0), (1, 512))
        ct.store(out, (ct.bid(0), 0), ct.min(row, 1, keepdims=True))
        ct.store(out, (ct.bid(0), 1), ct.max(row, 1, keepdims=True))
        ct.store(out, (ct.bid(0), 2), ct.min(row, 1, keepdims=True, propagate_nan=True))
        ct.store(out, (ct.bid(0), 3), ct.max(row, 1, keepdims=True, propagate_nan=True))

    special = [0.0, -0.0, 1.5, -1.5, np.inf, -np.inf, np.nan, -np.nan]
    x = np.repeat(special, 8 * 512).reshape(64, 512).astype(dtype)
    x[:, 301] = special * 8
    got, expected = np.empty((2, 64, 4), dtype)
    ct.launch(None, (64,), extrema, (x, got))
    with ct.backend("interp"):
        ct.launch(None, (64,), extrema, (x, expected))
    assert str(got.astype(float).tolist()) == str(expected.astype(float).tolist())


def test_indices_that_wrap_around_are_outside():
    @ct.kernel
    def window(x, out, start: int):
        ct.store(out, (0,), ct.gather(x, start + ct.arange(64, dtype=ct.int32), padding_value=-1))

    x, out = np.arange(40, dtype=np.int32), np.empty(64, np.int32)
    for start in (0, -21, 2**31 - 5, -(2**31)):
        ct.launch(None, (1,), window, (x, out, start))
        assert out.tolist() == [at if 0 <= at < 40 else -1 for at in range(start, start + 64)]


@pytest.mark.parametrize(
    "processor",
    [
        machine.Machine("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
        machine.Machine("aarch64-unknown-linux-gnu", "generic"),
    ],
    ids=lambda processor: processor.triple.split("-")[0],
)
def test_attention_compiles_for_other_processors(processor):
    arrays = normal(4, 1, 1, 64, 64).astype(np.float16)
    ir = prepare(None, (1,), kernels.attention, (*arrays, 0.125, 64, 64, 64, True)).compiled.ir
    image = processor.compile(translator.translate(optimize(ir), processor).assembly)
    assert image[:4] == b"\x7fELF" and image[18] == (183 if processor.is_arm else 62)


def test_the_largest_tiles_take_no_more_code_than_small_ones():
    """So they compile as quickly."""

    @ct.kernel
    def mixed(x, SIDE: ct.Constant[int]):
        tile = ct.load(x, (0, 0), (SIDE, SIDE))
        rows = ct.gather(x, (ct.argmax(tile, 1, keepdims=True), ct.arange(SIDE, dtype=ct.int32)))
        ct.store(x, (0, 0), ct.cumsum(ct.exp(tile @ rows.transpose()), 0))

    def lines(side):
        ir = optimize(prepare(None, (1,), mixed, (normal(8, 8), side)).compiled.ir)
        return translator.translate(ir, machine.host()).assembly.count("\n")

    assert lines(4096) < 1.5 * lines(128)
