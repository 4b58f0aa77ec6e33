import collections
import dataclasses
import doctest
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as ct
import tilewright.tune
from tilewright.core.signature import Hints
from tilewright.core.target import Target
from tilewright.runtime import pipeline


@ct.kernel
def copy(x, out):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), 4))


def fresh():
    return ct.kernel(copy._pyfunc)


@pytest.mark.parametrize(
    "subject",
    [
        ct.kernel,
        ct.launch,
        ct.backend,
        ct.compiler_timeout,
        ct.explain,
        ct.profile,
        ct.tune.exhaustive_search,
        ct.tune.autotune,
        ct.jax.cutile_call,
    ],
    ids=lambda subject: subject.__name__,
)
def test_docstring_examples(subject):
    if subject is ct.explain:
        pytest.importorskip("cuda.bindings")
    if subject is ct.jax.cutile_call:
        pytest.importorskip("jax")
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(subject, globs={"ct": ct, "np": np, "__name__": "example"}):
        runner.run(test)
    assert runner.tries and not runner.failures


def test_strided_views_are_used_in_place():
    x, parent = np.arange(14.0), np.zeros((7, 3))
    ct.launch(None, (2,), copy, (x[::-2], parent[:, 1]))
    np.testing.assert_array_equal(parent, np.outer(x[::-2], [0, 1, 0]))


@dataclasses.dataclass(frozen=True)
class Affine:
    scale: float
    tile: ct.Constant[int]


def test_lists_tuples_dataclasses_and_star_arguments():
    @ct.kernel
    def combine(parts, config, *rest):
        out, (shift,) = rest
        total = ct.zeros(config.tile, ct.float32)
        for number in range(len(parts)):
            total += ct.load(parts[number], 0, config.tile)
        ct.store(out, 0, total * config.scale + shift)

    x, out = np.arange(8, dtype=np.float32), np.zeros(4, np.float32)
    ct.launch(None, (1,), combine, ([x[:4], x[1::2]], Affine(0.5, 4), out, (3,)))
    np.testing.assert_array_equal(out, (x[:4] + x[1::2]) * 0.5 + 3)


class Job(NamedTuple):
    out: np.ndarray
    tile: ct.Constant[int]

    def fill(self, value):
        ct.store(self.out, 0, ct.full(self.tile, value, self.out.dtype))


def test_named_tuples_keep_their_fields_methods_and_annotations():
    Pair = collections.namedtuple("Pair", "low high")

    @ct.kernel
    def fill(job, fixed: ct.Constant, mixed: tuple[ct.Constant[int], int]):
        low, _ = fixed
        job.fill(low + ct.ensure_constant(fixed.high + mixed.low) + mixed[1])

    out = np.zeros(4, np.int32)
    ct.launch(None, (1,), fill, (Job(out, 2), Pair(1, 20), Pair(300, 4000)))
    assert out.tolist() == [4321, 4321, 0, 0]
    with pytest.raises(TypeError, match=r"`job\.out` of kernel fill: expected an array"):
        ct.launch(None, (1,), fill, (Job("out", 2), Pair(1, 2), Pair(3, 4)))


def test_overlapping_arguments_see_each_others_stores():
    @ct.kernel
    def relay(a, b, out):
        before = ct.load(b, 0, 4)
        ct.store(a, 0, before + 1)
        ct.store(out, 0, ct.load(b, 0, 4))

    x, out = np.zeros(4), np.zeros(4)
    ct.launch(None, (1,), relay, (x, np.zeros(4), out))
    assert not out.any()
    ct.launch(None, (1,), relay, (x, x[:], out))
    assert (out == 2).all()


def test_sizes_of_one_class_share_their_code(translations):
    kernel = fresh()
    for size in (3, 7, 1001, 16, 160):
        ct.launch(None, (1,), kernel, (np.zeros(size), np.zeros(size)))
    assert len(translations) == 2


def test_threads_share_one_compilation(monkeypatch, translations):
    translate, kernel, outs = pipeline.translate, fresh(), np.zeros((8, 4))
    monkeypatch.setattr(pipeline, "translate", lambda *args: (time.sleep(0.05), translate(*args))[1])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out: ct.launch(None, (1,), kernel, (np.ones(4), out)), outs))
    assert len(translations) == 1 and outs.all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_launching_after_fork():
    def child():
        out = np.zeros(64)
        for kernel in (copy, fresh()):
            ct.launch(None, (16,), kernel, (out + 1, out))
        sys.exit(int(out.sum() != 128))

    ct.launch(None, (16,), copy, (np.ones(64), np.zeros(64)))
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_nothing_outlives_a_launch():
    kernel, x = fresh(), np.ones(4)
    ct.launch(None, (1,), kernel, (x, x))
    references = weakref.ref(kernel), weakref.ref(x)
    del kernel, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_launches_leak_nothing():
    def held_after(count):
        for size in range(count):
            ct.launch(None, (2,), copy, (np.ones(2 * size + 1), np.ones(7)))
        gc.collect()
        sys._clear_type_cache()  # which holds the names of attributes
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before = held_after(50)
        assert held_after(1000) - before < 4000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
def test_offsets_past_32_bits(backend):
    @ct.kernel
    def last_row(x, out):
        ct.store(out, (0, 0), ct.load(x, (x.shape[0] - 1, 0), (1, 4)))

    x = np.zeros((2**17 + 1, 2**15), np.int8)  # of which the system provides only the pages that are touched
    out = np.zeros((1, 4), np.int8)
    x[-1, :4] = 7
    with ct.backend(backend):
        ct.launch(None, (1,), last_row, (x, out))
    assert (out == 7).all()


def test_empty_grids_and_arrays_do_nothing():
    out = np.zeros(4)
    ct.launch(None, (3, 0), copy, (np.ones(4), out))
    ct.launch(None, (1,), copy, (np.ones(4), out[:0]))
    ct.launch(None, (1,), copy, (np.ones(0), np.ones(0)))
    assert not out.any()


def test_stores_to_read_only_and_broadcast_arrays_are_refused():
    x, frozen = np.ones(4), np.zeros(4)
    frozen.flags.writeable = False
    with pytest.raises(ct.TileValueError, match=r"(?s)`out`.*read-only.*test_launch.py:\d+.*ct.store"):
        ct.launch(None, (1,), copy, (x, frozen))
    with pytest.raises(ct.TileValueError, match="broadcast"):
        ct.launch(None, (1,), copy, (frozen, np.lib.stride_tricks.as_strided(x, (4,), (0,))))
    assert x.all() and not frozen.any()


def test_a_read_only_view_of_an_output_may_be_read():
    x = np.arange(4.0)
    ct.launch(None, (1,), copy, (np.broadcast_to(x[3:], (4,)), x))
    assert (x == 3).all()


@pytest.mark.parametrize(
    ("stream", "grid", "kernel", "count", "error", "text"),
    [
        (None, 1, copy, 2, TypeError, "tuple of integers"),
        (None, (1.0,), copy, 2, TypeError, "tuple of integers"),
        (None, (1, 1, 1, 1), copy, 2, ValueError, "three axes"),
        (None, (-1,), copy, 2, ValueError, "from 0 to"),
        (None, (2**31,), copy, 2, ValueError, "from 0 to"),
        (None, (1,), copy, 1, TypeError, r"copy\(x, out\) takes 2 arguments, but was given 1"),
        (None, (1,), copy._pyfunc, 2, TypeError, "@ct.kernel"),
        ("main", (1,), copy, 2, TypeError, "stream"),
    ],
)
def test_bad_launches(stream, grid, kernel, count, error, text):
    with pytest.raises(error, match=text):
        ct.launch(stream, grid, kernel, (np.ones(4),) * count)


def test_hints():
    kernel = ct.kernel(copy._pyfunc, occupancy=2, num_ctas=ct.ByTarget(sm_90=4))
    assert kernel._hints_for(Target(90)) == Hints(num_ctas=4, occupancy=2)
    changed = kernel.replace_hints(occupancy=ct.ByTarget(sm_90=1, default=3))
    assert changed._hints_for(Target(80)) == Hints(occupancy=3)
    assert kernel.replace_hints(occupancy=ct.ByTarget(sm_90=1, default=3)) is changed
    with pytest.raises(ValueError, match="power of two"):
        kernel.replace_hints(num_ctas=ct.ByTarget(sm_120=3))
    with pytest.raises(TypeError, match="not a kernel hint"):
        ct.kernel(num_warps=4)
    with pytest.raises(TypeError, match=r"use ct\.launch"):
        kernel()


def test_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(copy)) is copy
    assert pickle.loads(pickle.dumps(copy.replace_hints(occupancy=2))) is copy.replace_hints(occupancy=2)


def test_importing_loads_nothing_heavy():
    code = "import sys, tilewright; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "triton", "jax", "llvmlite", "rich", "ml_dtypes"} & set(loaded.split())
