"""Running a grid in Triton's interpreter.

Triton chooses between compiling and interpreting once, as it is imported. Here its interpreter is
switched on for the length of a launch, so that the same process can also compile.
"""

import functools
import itertools
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from tilewright.backends.base import Grid, Slots
from tilewright.backends.triton.executable import load, signature_name
from tilewright.backends.triton.interpreted import mends
from tilewright.backends.triton.source import Source
from tilewright.ir import numerics
from tilewright.jobs import forking

_SPINS = 64
"""The atomic operations after which a block may be waiting for one that has not started."""
_NAP = 1e-4

_lock = forking.Lock()


class Interpreted:
    def __init__(self, source: Source) -> None:
        self.source = source
        module = load(source)
        module["libdevice"] = mends.Libdevice()
        module["tidy"] = lambda tile, axis: tile  # There are no layouts here, and a scan goes element by element.
        module["range"] = mends.tensor_range
        self._kernel = module[source.name]
        weakref.finalize(self, _forget, module)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        def block() -> None:
            args = []
            for argument, slot in zip(self.source.arguments, slots):
                kind = tl.str_to_ty(signature_name(argument.passed_as), None)
                args.append(tl.tensor(TensorHandle(numerics.constant(slot, argument.passed_as)[None], kind), kind))
            self._kernel(*args)

        blocks = _Blocks(grid, block)
        with _lock, _interpreting(blocks.builder_methods()):
            interpreter_builder.set_grid_dim(*grid)
            blocks.run()


def _forget(module: dict[str, Any]) -> None:
    """Triton keeps what it has rewritten for its interpreter for ever."""
    for function in module.values():
        if isinstance(function, JITFunction | InterpretedFunction) and function.fn.__globals__ is module:
            InterpretedFunction.rewritten_fn.pop(function.fn, None)


@contextmanager
def _interpreting(methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    def call(function: Any, *args: Any, **named: Any) -> Any:
        rewritten = InterpretedFunction.rewritten_fn.get(function.fn) or InterpretedFunction(function.fn).rewrite()
        return rewritten(*args, **named)

    options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(mock.patch.object(InterpretedFunction, "__call__", call))
        stack.enter_context(
            mock.patch.dict(vars(interpreter_builder), mends.BUILDER_METHODS | methods, options=options)
        )
        yield


class _Cancelled(Exception):
    """Stops a block after another has failed."""


class _Blocks:
    """Runs blocks one after another. One that seems to wait starts a thread for those that remain."""

    def __init__(self, grid: Grid, block: Callable[[], None]) -> None:
        self._block = block
        self._remaining = itertools.product(*map(range, reversed(grid)))
        self._current = threading.local()
        self._atomic_lock = threading.Lock()
        self._helpers: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        self._work()
        for helper in self._helpers:  # which grows meanwhile
            while helper.is_alive():
                try:
                    helper.join()
                except KeyboardInterrupt as error:
                    self._errors.insert(0, error)
        if self._errors:
            raise self._errors[0]

    def builder_methods(self) -> dict[str, Callable[..., Any]]:
        def program_id(axis: int) -> Any:
            return TensorHandle(np.array([self._current.index[2 - axis]], np.int32), tl.int32)

        return {
            "create_get_program_id": program_id,
            "create_atomic_cas": functools.partial(self._atomic, interpreter_builder.create_atomic_cas),
            "create_atomic_rmw": functools.partial(self._atomic, mends.atomic),
        }

    def _work(self) -> None:
        try:
            with np.errstate(all="ignore"):
                while not self._errors and (index := next(self._remaining, None)):
                    self._current.index, self._current.atomics = index, 0
                    self._block()
        except BaseException as error:
            self._errors.append(error)

    def _atomic(self, operation: Callable[..., Any], *args: Any) -> Any:
        if self._errors:
            raise _Cancelled
        self._current.atomics += 1
        if self._current.atomics == _SPINS:
            helper = threading.Thread(target=self._work, name="tilewright", daemon=True)
            helper.start()
            self._helpers.append(helper)
        elif self._current.atomics > _SPINS:
            time.sleep(_NAP * len(self._helpers))
        with self._atomic_lock:
            return operation(*args)
