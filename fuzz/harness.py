"""Running one case on a back end and on the interpreter, and comparing every buffer."""

import linecache
import re
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

import tilewright as ct
from fuzz.arrays import GUARD, Array, allocate
from tilewright.backends import interp
from tilewright.backends.cuda import driver, memory
from tilewright.core import dtypes
from tilewright.core.errors import TileCheckWarning
from tilewright.ir import numerics
from tilewright.runtime.choice import BACKENDS
from tilewright.runtime.launch import prepare
from tilewright.tile.passes import PASSES
from tilewright.tile.verifier import verify

SUBJECTS = ["passes", "nvrtc", *(name for name in BACKENDS if name != "interp")]
"""Back ends; the interpreter after each pass; and compiling for a GPU, with nothing to compare."""
INVALID = "the interpreter refuses it"

Buffers = dict[str, np.ndarray]


@dataclass(frozen=True)
class Failure:
    kind: str
    """The same for failures that probably have one cause."""
    detail: str = ""


class Case:
    """The text of a case, loaded."""

    def __init__(self, text: str) -> None:
        file, names = f"<case {zlib.crc32(text.encode()):08x}>", dict[str, Any](__name__="case")
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        exec(compile(text, file, "exec"), names)
        self.kernel, self.grid, self.args = names["kernel"], names["GRID"], names["ARGS"]
        flat = [item for arg in self.args for item in (arg if isinstance(arg, list) else [arg])]
        self.arrays = [item for item in flat if isinstance(item, Array)]

    def bound(self, view: Callable[[Array], Any]) -> tuple[Any, ...]:
        def bind(arg: Any) -> Any:
            return list(map(view, arg)) if isinstance(arg, list) else view(arg) if isinstance(arg, Array) else arg

        return tuple(map(bind, self.args))

    def run(self, backend: str) -> Buffers:
        buffers = allocate(self.arrays)
        on_host = BACKENDS[backend].on_host or (backend == "triton" and not driver.available())
        with ct.backend(backend), (_on_host if on_host else _on_device)(buffers) as view:
            ct.launch(None, self.grid, self.kernel, self.bound(view))
        return buffers

    def results(self, subject: str) -> Iterator[tuple[str, Buffers]]:
        if subject == "passes":
            yield from self._after_each_pass()
        elif subject == "nvrtc":
            with _on_host(allocate(self.arrays)) as view:
                ct.explain(self.kernel, self.bound(view))
        else:
            yield subject, self.run(subject)

    def _after_each_pass(self) -> Iterator[tuple[str, Buffers]]:
        fresh, buffers = allocate(self.arrays), allocate(self.arrays)
        with ct.backend("interp"), _on_host(buffers) as view:
            launch = prepare(None, self.grid, self.kernel, self.bound(view))
        function = launch.compiled.ir.clone()
        for name, run_pass in PASSES:
            run_pass(function.body)
            verify(function)
            for buffer, contents in fresh.items():
                buffers[buffer][:] = contents
            executable = interp.build(function, launch.choice.target)
            replace(launch, compiled=replace(launch.compiled, executable=executable)).run()
            yield name, buffers

    def difference(self, got: Buffers, expected: Buffers) -> str | None:
        for array in self.arrays:
            ours, theirs, dtype = got[array.buffer], expected[array.buffer], dtypes.named(array.dtype)
            if dtype.is_float:
                ours, theirs = (numerics.cast(values, dtype, dtypes.float64) for values in (ours, theirs))
                wrong = ~np.isclose(ours, theirs, array.tolerance, array.tolerance, equal_nan=True)
            else:
                wrong = numerics.bits_of(ours) != numerics.bits_of(theirs)
            if wrong.any():
                inside, at = array.view(wrong), int(wrong.argmax())
                where = f"offset {at - GUARD}, outside the array,"
                if inside.any():
                    index = np.argwhere(inside)[0].tolist()
                    at, where = GUARD + array.offset + int(np.dot(index, array.strides)), f"element {index}"
                return f"{wrong.sum()} differ in {array.buffer}: {where} is {ours[at]}, not {theirs[at]}"
        return None


@contextmanager
def _on_host(buffers: Buffers) -> Iterator[Callable[[Array], Any]]:
    yield lambda array: array.view(buffers[array.buffer])


@contextmanager
def _on_device(buffers: Buffers) -> Iterator[Callable[[Array], Any]]:
    """Copies the buffers there and back. The CUDA Array Interface lets a view have negative strides."""

    def view(array: Array) -> Any:
        host = array.view(buffers[array.buffer])
        address = addresses[array.buffer] + (GUARD + array.offset) * host.itemsize
        interface = {"shape": host.shape, "strides": host.strides, "typestr": host.dtype.name}
        return SimpleNamespace(__cuda_array_interface__={**interface, "data": (address, False), "version": 3})

    with driver.using(0):
        addresses = {name: int(driver.call("cuMemAlloc", buffer.nbytes)) for name, buffer in buffers.items()}
        for name, buffer in buffers.items():
            memory.copy_to_device(addresses[name], buffer.ctypes.data, buffer.nbytes)
        yield view
        for name, buffer in buffers.items():
            memory.copy_to_host(buffer.ctypes.data, addresses[name], buffer.nbytes)
            driver.call("cuMemFree", addresses[name])


def examine(text: str, subject: str) -> Failure | None:
    """What is wrong with one of SUBJECTS on this case, if anything."""
    try:
        case = Case(text)
        expected = case.run("interp")
    except Exception as error:
        return Failure(INVALID, _raised(error).detail)
    try:
        with warnings.catch_warnings(action="ignore", category=TileCheckWarning):
            for name, got in case.results(subject):
                if found := case.difference(got, expected):
                    return Failure(f"wrong result from {name}", found)
    except Exception as error:
        return _raised(error)
    return None


def _raised(error: Exception) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)
    gist = re.sub(r"\b\w*\d\w*", "#", str(error).partition("\n")[0])[:40]
    detail = "".join([*traceback.format_list(frames[-4:]), f"{type(error).__name__}: {str(error)[:2000]}"])
    return Failure(f"{type(error).__name__} in {frames[-1].name}: {gist}", detail)
