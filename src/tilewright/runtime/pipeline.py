"""From a kernel and its specs to an executable, compiled once however many threads ask."""

import os
import threading
from dataclasses import dataclass

from tilewright.backends.base import Executable
from tilewright.core.settings import Settings
from tilewright.core.signature import Spec
from tilewright.core.target import Target
from tilewright.runtime.choice import Backend
from tilewright.runtime.kernel import kernel
from tilewright.tile.function import Function


@dataclass(frozen=True)
class Compiled:
    executable: Executable


_compiling: dict[tuple, threading.Lock] = {}
os.register_at_fork(after_in_child=_compiling.clear)  # the threads that held these locks are gone


def compiled(
    function: kernel, specs: tuple[Spec, ...], backend: Backend, target: Target, settings: Settings
) -> Compiled:
    key = (specs, backend, target, settings.disabled, settings.watchdog)
    if found := function._compiled.get(key):
        return found
    with _compiling.setdefault((function, key), threading.Lock()):
        try:
            if key not in function._compiled:
                ir = translate(function, specs, target)
                function._compiled[key] = Compiled(_build(ir, backend, target, settings))
        finally:
            _compiling.pop((function, key), None)
    return function._compiled[key]


def translate(function: kernel, specs: tuple[Spec, ...], target: Target) -> Function:
    from tilewright.lang.translate import to_ir

    return to_ir(function._pyfunc, specs, function._hints_for(target), target)


def optimized(ir: Function, settings: Settings) -> Function:
    from tilewright.tile.passes import optimize

    return optimize(ir, settings.disabled)


def _build(ir: Function, backend: Backend, target: Target, settings: Settings) -> Executable:
    if backend.name == "check":
        return backend.module.build(ir, target, check=True)
    return backend.module.build(optimized(ir, settings), target)
