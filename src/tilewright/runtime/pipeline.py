"""From a kernel and its specs to an executable: from memory, from the disk, or by compiling it."""

import functools
import logging
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tilewright.backends import cuda
from tilewright.backends.base import Executable
from tilewright.core import VERSION, system
from tilewright.core.errors import TileCompilerExecutionError, TileInternalError, TileUnsupportedFeatureError
from tilewright.core.settings import Settings, current
from tilewright.core.signature import Spec
from tilewright.core.target import Target
from tilewright.jobs import forking, tasks, workers
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import residency
from tilewright.runtime.cache import Cache, key_of
from tilewright.runtime.choice import BACKENDS, HOST_ARCH, Backend
from tilewright.runtime.kernel import kernel
from tilewright.runtime.usage import Usage, usage_of
from tilewright.tile.foreign import first_foreign
from tilewright.tile.function import Function
from tilewright.tile.notes import has_breakpoint
from tilewright.tile.ops import Mma
from tilewright.tile.text import format_function, parse_function

if TYPE_CHECKING:
    from tilewright.backends.cuda.compiler import Stages

T = TypeVar("T")

_FALLBACK_SECONDS = 120


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    usage: Usage
    ir: Function
    """Not optimised."""
    is_debugged: bool = False
    """Whether the kernel has a breakpoint, and so runs on the interpreter whichever back end was chosen."""


class Compiler(Protocol):
    """What the runtime asks of a kernel's language. A language joins by registering one with `compiler_of`."""

    def compile(self, specs: tuple[Spec, ...], backend: Backend, target: Target, settings: Settings) -> Compiled:
        """The kernel, ready to run on `backend`."""

    def usage(self, specs: tuple[Spec, ...], target: Target) -> Usage:
        """What the kernel reads and writes, without generating code."""

    def stages(self, specs: tuple[Spec, ...], target: Target) -> "tuple[Function | None, Stages]":
        """The optimised tile IR, if the language has any, and what the `cuda` back end makes of the kernel."""

    def carried(self, specs: tuple[Spec, ...], target: Target) -> dict[str, str]:
        """The kernel as texts, from which the module for its `"language"` in `carried.LANGUAGES` revives it."""


@dataclass(frozen=True)
class TileCompiler:
    """The `Compiler` of kernels that have tile IR."""

    function: kernel

    def compile(self, specs: tuple[Spec, ...], backend: Backend, target: Target, settings: Settings) -> Compiled:
        deadline = Deadline(self.function.__name__, settings)
        ir = deadline.run(translate, self.function, specs, target, backend.name == "check")
        is_debugged = has_breakpoint(ir)
        if is_debugged and backend.package != "interp":
            backend = BACKENDS["interp"]
        return Compiled(build(ir, backend, target, settings, deadline), usage_of(ir), ir, is_debugged)

    def usage(self, specs: tuple[Spec, ...], target: Target) -> Usage:
        return usage_of(translate(self.function, specs, target))

    def stages(self, specs: tuple[Spec, ...], target: Target) -> "tuple[Function, Stages]":
        ir = optimized(translate(self.function, specs, target), current())
        return ir, cuda.compile_stages(ir, target)

    def carried(self, specs: tuple[Spec, ...], target: Target) -> dict[str, str]:
        return {"language": "tile", "tile_ir": format_function(translate(self.function, specs, target), locations=True)}


@functools.singledispatch
def compiler_of(function: kernel) -> Compiler:
    """The compiler for a kernel, by its class."""
    return TileCompiler(function)


_compiling: dict[tuple, threading.Lock] = {}
system.at_fork(after_in_child=_compiling.clear)  # the threads that held these locks are gone


def compiled(
    function: kernel, specs: tuple[Spec, ...], backend: Backend, target: Target, settings: Settings
) -> Compiled:
    """Threads that ask for the same code wait for the one that compiles it."""
    key = (specs, backend, target, settings.disabled, settings.watchdog, settings.strict)
    return kept(function, key, lambda: compiler_of(function).compile(specs, backend, target, settings))


def kept(function: kernel, key: tuple, make: Callable[[], T]) -> T:
    """What the kernel has under `key`, made first if it never was or has been evicted."""
    known = function._current_code()
    if found := known.get(key):
        residency.touch(found)
        return found
    with forking.compilation.under_way(), _compiling.setdefault((function, key), threading.Lock()):
        try:
            if not (found := known.get(key)):
                known[key] = found = make()
                residency.admit(function, key, found)
        finally:
            _compiling.pop((function, key), None)
    return found


def translate(function: kernel, specs: tuple[Spec, ...], target: Target, checked: bool = False) -> Function:
    return function._translate(specs, target, checked)


def usage_for(function: kernel, specs: tuple[Spec, ...]) -> Usage:
    """What a launch would read and write, found without compiling it for any device."""

    def find() -> Usage:
        return Deadline(function.__name__).run(compiler_of(function).usage, specs, Target.parse(HOST_ARCH))

    return kept(function, (specs,), find)


def carried_code(function: kernel, specs: tuple[Spec, ...], target: Target) -> dict[str, str]:
    """The kernel in the form in which a saved graph carries it."""

    def find() -> dict[str, str]:
        return Deadline(function.__name__).run(compiler_of(function).carried, specs, target)

    return kept(function, (specs, target), find)


def optimized(ir: Function, settings: Settings) -> Function:
    from tilewright.tile.passes import optimize  # a start from the disk cache never needs the passes

    if has_breakpoint(ir):
        raise TileUnsupportedFeatureError("a kernel that calls breakpoint() can only be interpreted", ir.loc)
    return optimize(ir, settings.disabled)


def build(ir: Function, backend: Backend, target: Target, settings: Settings, deadline: Deadline) -> Executable:
    """An executable for tile IR that is not yet optimised."""
    if backend.fallback:
        return _built_or_fallen_back(ir, backend, target, settings, deadline)
    if backend.name not in ("cuda", "sim") and (foreign := first_foreign(ir)):
        raise TileUnsupportedFeatureError(
            f"the {backend.name} back end cannot run per-thread or foreign code; use a GPU's `cuda`, "
            'or on the host the simulator: `with ct.backend("sim")` or TILEWRIGHT_BACKEND=sim',
            foreign.loc,
        )
    if settings.disabled:
        _check_names(settings.disabled)
    if settings.log_ir:
        print(format_function(ir), file=sys.stderr)
    try:
        if hasattr(backend.module, "from_bytes"):
            return _stored(ir, backend, target, settings, deadline)
        return deadline.run(_compile, ir, backend, target, settings)
    except TileInternalError as error:
        if settings.crash_dump:
            _dump(ir, f"the {backend.name} back end for {target.name}", error, settings)
        raise


def _built_or_fallen_back(
    ir: Function, backend: Backend, target: Target, settings: Settings, deadline: Deadline
) -> Executable:
    """Falls back for a kernel that the back end refuses, crashes on, or seems never to finish."""
    assert backend.fallback is not None
    attempt = tasks.Task(build, ir, BACKENDS[backend.name], target, settings, deadline)
    try:
        return attempt.result(tasks.after(_FALLBACK_SECONDS))
    except (TileUnsupportedFeatureError, TileCompilerExecutionError) as error:
        reason = error.message
    except tasks.Late:
        reason = f"it had not finished after {_FALLBACK_SECONDS} s"
    executable = build(ir, backend.fallback, target, settings, deadline)
    message = f"kernel {ir.name} runs on the {backend.fallback.name} back end, not on {backend.name}: {reason}"
    if any(isinstance(op, Mma) for op in ir.body.walk()):  # no other kernel has much to lose
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        logging.getLogger("tilewright").info(message)
    return executable


def _check_names(disabled: frozenset[str]) -> None:
    """Only a warning, since a later release may drop an optimisation that a script names."""
    from tilewright.gpu.options import NAMES
    from tilewright.tile.passes import PASSES

    known = {"fastpath", *NAMES, *dict(PASSES)}
    if unknown := ", ".join(sorted(disabled - known)):
        message = f"TILEWRIGHT_DISABLE names {unknown}, but the optimisations are {', '.join(sorted(known))}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _compile(ir: Function, backend: Backend, target: Target, settings: Settings) -> Any:
    if backend.package == "interp":  # it defines what the passes must preserve, so it runs without them
        return backend.module.build(ir, target, check=backend.name == "check")
    return backend.module.build(optimized(ir, settings), target)


def _stored(ir: Function, backend: Backend, target: Target, settings: Settings, deadline: Deadline) -> Executable:
    """Goes through the disk cache. The IR holds all that helpers, globals, constants and hints contribute."""
    text, cache = format_function(ir, locations=True), Cache(settings)
    options = sorted(settings.disabled), settings.watchdog
    key = key_of(backend.name, _toolchain(backend.name), repr(target), options, text)
    source = functools.partial(optimized, ir, settings)
    if (data := cache.get(key)) is not None:
        with suppress(ValueError):
            return backend.module.from_bytes(data, source)
    start = time.perf_counter()
    if deadline.limit is None:
        executable = _compile(ir, backend, target, settings)
        data = executable.to_bytes()
    else:
        with workers.borrowed() as worker:
            worker.call(_toolchain, backend.name)  # starting up is not compiling
            environment = {name: v for name, v in os.environ.items() if name.startswith("TILEWRIGHT_")}
            data = deadline.run_in(worker, _compile_text, text, backend.name, target, settings, environment)
        executable = backend.module.from_bytes(data, source)
    seconds = round(time.perf_counter() - start, 3)
    cache.put(key, data, name=ir.name, what=f"{backend.name} {target.name}", seconds=seconds)
    return executable


def _toolchain(backend: str) -> str:
    return BACKENDS[backend].module.fingerprint()


def _compile_text(text: str, backend: str, target: Target, settings: Settings, environment: dict) -> bytes:
    """Runs in a worker, which may have started under other settings than those that its parent has now."""
    for name in [name for name in os.environ if name.startswith("TILEWRIGHT_")]:
        del os.environ[name]
    os.environ.update(environment)
    return _compile(parse_function(text), BACKENDS[backend], target, settings).to_bytes()


def _dump(ir: Function, where: str, error: TileInternalError, settings: Settings) -> None:
    report = f"Tilewright {VERSION}, {where}\n{error}\n\n{format_function(ir, locations=True)}\n"
    with suppress(OSError):
        descriptor, path = tempfile.mkstemp(".txt", "tilewright-crash-", settings.temp_dir)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(report)
        error.add_note(f"A report with the kernel's IR is in {path}")
