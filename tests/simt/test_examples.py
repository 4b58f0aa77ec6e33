"""The examples are right: at small sizes in the simulator, and at larger ones on a GPU."""

from functools import partial

import numpy as np
import pytest
from simt.machines import BF16, EXAMPLES, example, zeros

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.cuda import nvrtc
from tilewright.core.target import Target

random = np.random.default_rng(0)


def test_transpose(machine):
    source = random.standard_normal((1000, 777) if machine.is_gpu else (40, 70), np.float32)
    out = zeros(*source.T.shape, dtype=np.float32)
    machine.call(partial(example("transpose").transpose, None), source, out)
    np.testing.assert_array_equal(out, source.T)


def test_reduction(machine):
    values = random.integers(-4, 5, 1_000_003 if machine.is_gpu else 700).astype(np.float32)
    total = np.ones(1, np.float32)
    machine.call(partial(example("reduction").add_sum, None), values, total)
    assert total[0] == 1 + values.sum()


def test_histogram(machine):
    data, counts = random.integers(0, 256, 1_000_003 if machine.is_gpu else 700, np.uint8), zeros(256)
    machine.call(partial(example("histogram").add_histogram, None), data, counts)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))


def test_nbody(machine):
    nbody, bodies = example("nbody"), random.random((1000 if machine.is_gpu else 130, 4), np.float32)
    out = zeros(len(bodies), 3, dtype=np.float32)
    machine.call(partial(nbody.accelerate, None), bodies, out)
    np.testing.assert_allclose(out, nbody.expected(bodies), rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("k", [24, 328])
def test_matmul(hopper, k):
    m, n = (1100, 1000) if hopper.is_gpu else (130, 264)
    a, b = (random.integers(-2, 3, shape).astype(BF16) for shape in ((m, k), (k, n)))
    out = np.full((m, n), np.nan, BF16)
    hopper.call(partial(example("matmul").matmul, None, multiprocessors=3), a, b, out)
    np.testing.assert_array_equal(out, (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16))


def test_foreign_code(machine):
    foreign = example("foreign_code")
    numbers = random.integers(1, *((10_000, 4096) if machine.is_gpu else (7, 512)), np.int32)
    out = np.zeros_like(numbers)
    machine.call(partial(foreign.score_gaps, None), numbers, out)
    np.testing.assert_array_equal(out, foreign.expected(numbers))
    if not machine.is_gpu:
        assert "popc.b32" in ct.explain(foreign.foreign_kernel, (numbers, out), gpu_code="sm_90").ptx


FLOATS = zeros(64, 4, dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "kernel", "threads", "args"),
    [
        ("transpose", "transpose_kernel", (32, 8), (FLOATS, FLOATS)),
        ("reduction", "sum_kernel", (256,), (FLOATS[0], FLOATS[1])),
        ("histogram", "histogram_kernel", (256,), (zeros(64, dtype=np.uint8), zeros(256))),
        ("nbody", "nbody_kernel", (128,), (FLOATS, FLOATS)),
        ("matmul", "matmul_kernel", (384,), (zeros(256, 256, dtype=BF16),) * 3),
    ],
)
def test_machine_code_neither_spills_nor_serialises(name, kernel, threads, args):
    compiled = cl.compile_simt(getattr(example(name), kernel), [args], "sm_90", thread_count=threads)
    assert (compiled.spill_bytes, compiled.diagnostics) == (0, ())


def test_the_twins_compile():
    ptx = nvrtc.compile((EXAMPLES / "twins.cu").read_text(), Target(90)).ptx
    assert all(f".entry {name}(" in ptx for name in ("transpose", "reduction", "histogram", "nbody"))
