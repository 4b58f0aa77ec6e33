"""Kernels with recorded results: all on the interpreter and a GPU, and a sample on the slower back ends."""

import hashlib
import itertools
import json
import lzma
import math
import os
import random
import sys
from pathlib import Path
from types import ModuleType

import ml_dtypes
import numpy as np
import pytest

import tilewright as ct

PRELUDE = """\
import contextlib, dataclasses, enum, functools, math, operator, typing
import numpy as np
import tilewright as ct
"""

with lzma.open(Path(__file__).with_name("cases.jsonl.xz"), "rt") as lines:
    HEADER, *CASES = map(json.loads, lines)
assert HEADER == {"version": 1}


def sample(seed, per_family):
    """Some valid cases of each family, or all of them if CONFORMANCE=all."""
    valid = [case for case in CASES if "raises" not in case]
    if os.environ.get("CONFORMANCE") == "all":
        return valid
    families = [list(cases) for _, cases in itertools.groupby(valid, lambda case: case["name"].split("/")[0])]
    choose = random.Random(seed).sample
    return [case for family in families for case in choose(family, min(per_family, len(family)))]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def scrambled(count, seed, low, high):
    """Integers that depend on no library's generator."""
    mixed = (np.arange(count, dtype=np.uint64) + (seed * 7919 + 1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> 31) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed >> 33) % (high - low + 1)).astype(np.int64) + low


def is_float(dtype):
    return "float" in dtype.name


def new_buffer(spec):
    """Aligned as PyTorch's are, since the code that is compiled depends on it."""
    dtype, count = np.dtype(getattr(ml_dtypes, spec["dtype"], spec["dtype"])), math.prod(spec["shape"])
    values = scrambled(count, *spec["scrambled"]) if "scrambled" in spec else spec["values"]
    room = np.empty(count * dtype.itemsize + 64, np.uint8)
    buffer = room[-room.ctypes.data % 64 :][: count * dtype.itemsize].view(dtype)
    with np.errstate(over="ignore"):
        buffer[:] = np.resize(np.array(values, np.float64 if is_float(dtype) else dtype), count)
    return buffer


class Host:
    """Where a case's arrays live."""

    def __init__(self):
        self.buffers = []

    def argument(self, spec):
        if not isinstance(spec, dict):
            return spec
        for kind in (list, tuple):
            if kind.__name__ in spec:
                return kind(map(self.argument, spec[kind.__name__]))
        buffer = new_buffer(spec)
        return self.place(buffer, eval(spec.get("view", "x"), {"np": np, "x": buffer.reshape(spec["shape"])}))

    def place(self, buffer, view):
        self.buffers.append(buffer)
        return view

    def results(self):
        return self.buffers


class Gpu(Host):
    def place(self, buffer, view):
        torch = pytest.importorskip("torch")
        copy = torch.from_numpy(buffer.view(np.uint8)).cuda()
        self.buffers.append((copy, buffer.dtype))
        *strides, offset = (n // view.itemsize for n in (*view.strides, view.ctypes.data - buffer.ctypes.data))
        return copy.view(getattr(torch, buffer.dtype.name)).as_strided(view.shape, strides, offset)

    def results(self):
        return [copy.cpu().numpy().view(dtype) for copy, dtype in self.buffers]


def compare(got, expected, case):
    got = got.astype(np.float64) if is_float(got.dtype) else got
    head = np.array(expected["values"], got.dtype)
    if is_float(got.dtype):
        np.testing.assert_allclose(got[: head.size], head, case.get("rtol", 0), case.get("atol", 0))
    else:
        np.testing.assert_array_equal(got[: head.size], head)
    if "digest" in expected:
        digest = hashlib.sha256((got.astype(np.float64) + 0.0).tobytes()).hexdigest()
        assert digest.startswith(expected["digest"]), f"the array differs after its first {head.size} elements"


@pytest.fixture
def replay(case, tmp_path_factory, monkeypatch):
    def launch(backend, home):
        module, path = ModuleType("case"), tmp_path_factory.getbasetemp() / f"case_{id(case)}.py"
        path.write_text(PRELUDE + case["source"])
        monkeypatch.setitem(sys.modules, "case", module)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        with ct.backend(backend):
            ct.launch(None, tuple(case["grid"]), module.kernel, tuple(map(home.argument, case["args"])))

    def check(backend, arch=""):
        monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
        home = Gpu() if backend == "cuda" else Host()
        print(case["source"])
        if "raises" in case:
            with pytest.raises(getattr(ct, case["raises"])):
                launch(backend, home)
            return
        launch(backend, home)
        for got, expected in zip(home.results(), case["after"], strict=True):
            compare(got, expected, case)

    return check


@each(CASES)
def test_interp(replay):
    replay("interp")


@each(sample(seed=1, per_family=12))
def test_cpu(replay):
    replay("cpu")


@each(sample(seed=2, per_family=16))
def test_sim_sm_90(replay):
    replay("sim", "sm_90")


@each(sample(seed=3, per_family=12))
def test_sim_sm_80(replay):
    replay("sim", "sm_80")


@each(sample(seed=4, per_family=8))
def test_sim_sm_75(replay):
    replay("sim", "sm_75")


@each([case for case in sample(seed=5, per_family=8) if not case["name"].startswith("rounding/")])
def test_triton(replay):
    """In Triton's interpreter. Triton has no arithmetic with directed rounding."""
    pytest.importorskip("triton")
    replay("triton")


@pytest.mark.gpu
@each(CASES)
def test_cuda(replay):
    replay("cuda")
