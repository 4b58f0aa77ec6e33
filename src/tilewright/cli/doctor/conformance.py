"""Short kernels with recorded results, and the means to run one and judge it. `tests/conformance` has the format."""

import functools
import hashlib
import itertools
import json
import linecache
import lzma
import math
import random
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as ct
from tilewright.runtime.buffers import Buffer, Device, dtype_named
from tilewright.tune.rig import Rig

Case = dict[str, Any]

FORMAT = 1
PRELUDE = """\
import contextlib, dataclasses, enum, functools, math, operator, typing
import numpy as np
import tilewright as ct
"""
_ALIGNMENT = 64  # as of PyTorch's arrays; the code that is compiled depends on it


@functools.cache
def cases() -> list[Case]:
    with lzma.open(Path(__file__).with_name("cases.jsonl.xz"), "rt", encoding="utf-8") as lines:
        header, *found = map(json.loads, lines)
    assert header == {"version": FORMAT}
    return found


def families() -> list[list[Case]]:
    """The cases that are valid kernels, grouped by the first part of their names."""
    valid = (case for case in cases() if "raises" not in case)
    return [list(family) for _, family in itertools.groupby(valid, lambda case: case["name"].split("/")[0])]


def shuffled(seed: int) -> list[Case]:
    """The valid cases, in a random order that takes from each family in turn."""
    shuffle = random.Random(seed).sample
    turns = itertools.zip_longest(*(shuffle(family, len(family)) for family in families()))
    return [case for turn in turns for case in turn if case]


def kernel_of(case: Case, package: str = "tilewright") -> Any:
    """The case's kernel, defined as a notebook would define it, with `package` for `ct`."""
    module, file = ModuleType("conformance_case"), f"{package}/{case['name']}.py"
    text = PRELUDE.replace("tilewright", package) + case["source"]
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    sys.modules[module.__name__] = module  # where `dataclasses` looks for it
    try:
        exec(compile(text, file, "exec"), vars(module))
    finally:
        del sys.modules[module.__name__]
    return module.kernel


# ---- Arguments


class Host:
    """Makes a case's arguments in host memory, and gives its arrays' buffers back afterwards."""

    def __init__(self) -> None:
        self.buffers: list[np.ndarray] = []

    def argument(self, spec: Any) -> Any:
        if not isinstance(spec, dict):
            return spec
        for kind in (list, tuple):
            if kind.__name__ in spec:
                return kind(map(self.argument, spec[kind.__name__]))
        buffer = _new_buffer(spec)
        self.buffers.append(buffer)
        return self.place(buffer, eval(spec.get("view", "x"), {"np": np, "x": buffer.reshape(spec["shape"])}))

    def place(self, buffer: np.ndarray, view: np.ndarray) -> Any:
        return view

    def results(self) -> list[np.ndarray]:
        return self.buffers


class OnDevice(Host, ExitStack):
    """The same in a device's memory, which needs no array library. Leaving its block frees the memory."""

    def __init__(self, device: Device, rig: Rig) -> None:
        Host.__init__(self)
        ExitStack.__init__(self)
        self._device, self._rig = device, rig
        self._addresses: list[int] = []

    def place(self, buffer: np.ndarray, view: np.ndarray) -> Buffer:
        room = self.enter_context(self._rig.scratch(buffer.nbytes + _ALIGNMENT))
        address = room + -room % _ALIGNMENT
        self._addresses.append(address)
        self._rig.put(address, buffer)
        start = address + view.ctypes.data - buffer.ctypes.data
        strides = tuple(stride // view.itemsize for stride in view.strides)
        return Buffer(start, dtype_named(buffer.dtype.name), view.shape, strides, self._device, None)

    def results(self) -> list[np.ndarray]:
        placed = zip(self._addresses, self.buffers)
        return [self._rig.read(address, address + buffer.nbytes).view(buffer.dtype) for address, buffer in placed]


def _new_buffer(spec: dict[str, Any]) -> np.ndarray:
    dtype, count = np.dtype(getattr(ml_dtypes, spec["dtype"], spec["dtype"])), math.prod(spec["shape"])
    values = _scrambled(count, *spec["scrambled"]) if "scrambled" in spec else spec["values"]
    room = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    buffer = room[-room.ctypes.data % _ALIGNMENT :][: count * dtype.itemsize].view(dtype)
    with np.errstate(over="ignore"):
        buffer[:] = np.resize(np.array(values, np.float64 if _is_float(dtype) else dtype), count)
    return buffer


def _scrambled(count: int, seed: int, low: int, high: int) -> np.ndarray:
    """Integers that depend on no library's generator."""
    mixed = (np.arange(count, dtype=np.uint64) + (seed * 7919 + 1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> 31) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed >> 33) % (high - low + 1)).astype(np.int64) + low


def _is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


# ---- Running


def launch(case: Case, home: Host) -> None:
    ct.launch(None, tuple(case["grid"]), kernel_of(case), tuple(map(home.argument, case["args"])))


def compare(results: Sequence[np.ndarray], case: Case) -> None:
    """Raises AssertionError unless every array holds what the case has recorded."""
    for got, expected in zip(results, case["after"], strict=True):
        got = got.astype(np.float64) if _is_float(got.dtype) else got
        head = np.array(expected["values"], got.dtype)
        if _is_float(got.dtype):
            np.testing.assert_allclose(got[: head.size], head, case.get("rtol", 0), case.get("atol", 0))
        else:
            np.testing.assert_array_equal(got[: head.size], head)
        if "digest" in expected:
            digest = hashlib.sha256((got.astype(np.float64) + 0.0).tobytes()).hexdigest()
            if not digest.startswith(expected["digest"]):
                raise AssertionError(f"an array differs after its first {head.size} elements")
