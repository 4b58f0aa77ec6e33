"""Running one case on a back end and on the interpreter, and comparing every buffer."""

import linecache
import math
import re
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewright as ct
from fuzz.arrays import GUARD, Alternating, Array, Buffers, allocate
from tilewright.backends import interp
from tilewright.backends.cuda import driver, memory
from tilewright.core import dtypes
from tilewright.core.errors import TileCheckWarning
from tilewright.gpu.analysis.axes import WHOLE, classes, ties_across_strips
from tilewright.gpu.analysis.strips import NoStrips
from tilewright.gpu.tiling.cross_reductions import in_strips
from tilewright.ir import numerics
from tilewright.runtime.choice import BACKENDS
from tilewright.runtime.launch import prepare
from tilewright.tile.function import Function
from tilewright.tile.passes import PASSES, optimize
from tilewright.tile.verifier import verify

SUBJECTS = ["passes", "strips", "nvrtc", *(name for name in BACKENDS if name != "interp")]
"""Back ends; the interpreter after each pass, or on strips; and compiling for a GPU, with nothing to compare."""
STRIPS = 4
INVALID = "the interpreter refuses it"
MOST_INTERPRETED = 32
"""A case with more blocks is first compared with the `cpu` back end, and only on a failure with the interpreter."""

Rewritten = Callable[[Function], Iterator[tuple[str, Function]]]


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
        self.launches, self.dependent = names.get("LAUNCHES", 1), names.get("DEPENDENT", False)
        self.arrays = [array for arg in self.args for array in _arrays_of(arg)]

    def bound(self, view: Callable[[Array], Any], launch: int = 0) -> tuple[Any, ...]:
        def bind(arg: Any) -> Any:
            if isinstance(arg, Alternating):
                arg = arg.odd if launch % 2 else arg.even
            return list(map(view, arg)) if isinstance(arg, list) else view(arg) if isinstance(arg, Array) else arg

        return tuple(map(bind, self.args))

    def launch(self, view: Callable[[Array], Any]) -> None:
        for number, args in enumerate([self.bound(view, number) for number in range(self.launches)]):
            ct.launch(None, self.grid, self.kernel, args, programmatic_dependent_launch=self.dependent and number > 0)

    def run(self, backend: str) -> Buffers:
        buffers = allocate(self.arrays)
        with ct.backend(backend), (_on_host if _runs_on_host(backend) else _on_device)(buffers) as view:
            self.launch(view)
        return buffers

    def results(self, subject: str, runs: int = 1) -> Iterator[tuple[str, Buffers]]:
        if subject == "passes":
            yield from self._interpreted(_after_each_pass)
        elif subject == "strips":
            yield from self._interpreted(_in_strips)
        elif subject == "nvrtc":
            with _on_host(allocate(self.arrays)) as view:
                ct.explain(self.kernel, self.bound(view))
        elif runs > 1:
            from fuzz.repeating import outcomes

            with ct.backend(subject):
                for run, buffers in outcomes(self.launch, allocate(self.arrays), runs, not _runs_on_host(subject)):
                    yield f"{subject}, in a later run" if run else subject, buffers
        else:
            yield subject, self.run(subject)

    def _interpreted(self, rewritten: Rewritten) -> Iterator[tuple[str, Buffers]]:
        fresh, buffers = allocate(self.arrays), allocate(self.arrays)
        with ct.backend("interp"), _on_host(buffers) as view:
            launches = [prepare(None, self.grid, self.kernel, self.bound(view, n)) for n in range(self.launches)]
        for name, function in rewritten(launches[0].compiled.ir.clone()):
            verify(function)
            for buffer, contents in fresh.items():
                buffers[buffer][:] = contents
            executable = interp.build(function, launches[0].choice.target)
            for launch in launches:
                replace(launch, compiled=replace(launch.compiled, executable=executable)).run()
            yield name, buffers

    def difference(self, got: Buffers, expected: Buffers) -> str | None:
        for array in self.arrays:
            ours, theirs, dtype = got[array.buffer], expected[array.buffer], dtypes.named(array.dtype)
            if np.array_equal(ours.view(np.uint8), theirs.view(np.uint8)):
                continue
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


def _after_each_pass(function: Function) -> Iterator[tuple[str, Function]]:
    for name, run_pass in PASSES:
        run_pass(function.body)
        yield name, function


def _in_strips(function: Function) -> Iterator[tuple[str, Function]]:
    """Cut along each class of axes in turn, however short. The compiler does so only to tiles that are slow to run."""
    function = optimize(function)
    places = {value: place for place, op in enumerate(function.body.walk()) for value in op.results}
    tied = classes(tie for op in function.body.walk() for tie in ties_across_strips(op))
    for axes in (axes for axes in tied if WHOLE not in axes):
        tile, axis = min(axes, key=lambda each: (places.get(each[0], math.inf), each[1]))
        with suppress(NoStrips):
            yield "strips", in_strips(function, tile, axis, STRIPS)


def _arrays_of(arg: Any) -> list[Array]:
    if isinstance(arg, Alternating):
        return [arg.even, arg.odd]
    return arg if isinstance(arg, list) else [arg] if isinstance(arg, Array) else []


def _runs_on_host(backend: str) -> bool:
    return BACKENDS[backend].on_host or (backend == "triton" and not driver.available())


@contextmanager
def _on_host(buffers: Buffers) -> Iterator[Callable[[Array], Any]]:
    yield lambda array: array.view(buffers[array.buffer])


@contextmanager
def _on_device(buffers: Buffers) -> Iterator[Callable[[Array], Any]]:
    """Copies the buffers there and back."""
    with driver.using(0):
        addresses = {name: int(driver.call("cuMemAlloc", buffer.nbytes)) for name, buffer in buffers.items()}
        for name, buffer in buffers.items():
            memory.copy_to_device(addresses[name], buffer.ctypes.data, buffer.nbytes)
        yield lambda array: array.device_view(addresses[array.buffer], buffers[array.buffer])
        for name, buffer in buffers.items():
            memory.copy_to_host(buffer.ctypes.data, addresses[name], buffer.nbytes)
            driver.call("cuMemFree", addresses[name])


def examine(text: str, subject: str, runs: int = 1) -> Failure | None:
    """What is wrong with one of SUBJECTS on this case, in any of so many runs, if anything."""
    try:
        case = Case(text)
        reference = "cpu" if math.prod(case.grid) > MOST_INTERPRETED and subject != "cpu" else "interp"
        expected = case.run(reference)
    except Exception as error:
        return Failure(INVALID, _raised(error).detail)
    try:
        with warnings.catch_warnings(action="ignore", category=TileCheckWarning):
            for name, got in case.results(subject, runs):
                if found := case.difference(got, expected):
                    at_fault = name if reference == "interp" or case.difference(got, case.run("interp")) else reference
                    return Failure(f"wrong result from {at_fault}", found)
    except Exception as error:
        return _raised(error)
    return None


def _raised(error: Exception) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)
    gist = re.sub(r"\b\w*\d\w*", "#", str(error).partition("\n")[0])[:40]
    detail = "".join([*traceback.format_list(frames[-4:]), f"{type(error).__name__}: {str(error)[:2000]}"])
    return Failure(f"{type(error).__name__} in {frames[-1].name}: {gist}", detail)
