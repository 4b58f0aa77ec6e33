"""A time limit on compilation that really stops it."""

import contextvars
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tilewright.core.errors import TileCompilerExecutionError, TileCompilerTimeoutError
from tilewright.core.settings import Settings
from tilewright.runtime.workers import Worker

T = TypeVar("T")

_limits: dict[object, float | None] = {}
"""Those of the open `compiler_timeout` blocks. The latest holds."""


@contextmanager
def compiler_timeout(timeout_sec: float | None) -> Iterator[None]:
    """Stops any one compilation, in any thread, that takes longer than `timeout_sec` seconds.

    Its launch raises `TileCompilerTimeoutError`. None lifts the limit.

    >>> @ct.kernel
    ... def clear(x):
    ...     ct.store(x, 0, ct.zeros(4, x.dtype))
    >>> with ct.compiler_timeout(60):
    ...     ct.launch(None, (1,), clear, (np.ones(4),))
    """
    if timeout_sec is not None and not timeout_sec >= 0:
        raise ValueError(f"the timeout must be a number of seconds, not {timeout_sec}")
    _limits[block := object()] = timeout_sec
    try:
        yield
    finally:
        del _limits[block]


class _Stop(BaseException):
    """Raised inside a compiling thread whose time is up."""


class Deadline:
    """The time that one kernel's compilation has left. Only its stages use it up."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.limit = [settings.compiler_timeout, *_limits.values()][-1]
        self.spent = 0.0

    def run(self, stage: Callable[..., T], *args: Any) -> T:
        """Runs a stage that is Python code, in a thread that is interrupted if it is late."""
        if self.limit is None:
            return stage(*args)
        outcome: Future[T] = Future()

        def work() -> None:
            with suppress(_Stop):
                try:
                    outcome.set_result(stage(*args))
                except Exception as error:
                    outcome.set_exception(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        with self._counting() as seconds:
            thread.start()
            try:
                wait([outcome], seconds)
            finally:
                if late := not outcome.done():
                    identity = ctypes.c_ulong(thread.ident or 0)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(_Stop))
        if late:
            raise self._expired()
        return outcome.result()

    def run_in(self, worker: Worker, stage: Callable[..., T], *args: Any) -> T:
        """Runs a stage that calls a native compiler, in a process that is killed if it is late."""
        with self._counting() as seconds:
            try:
                return worker.call(stage, *args, timeout=seconds)
            except TimeoutError:
                raise self._expired() from None
            except ChildProcessError as error:
                raise TileCompilerExecutionError(f"the compiler crashed on {self.name}: {error}") from None

    @contextmanager
    def _counting(self) -> Iterator[float]:
        assert self.limit is not None
        if self.spent >= self.limit:
            raise self._expired()
        start = time.monotonic()
        yield min(self.limit - self.spent, threading.TIMEOUT_MAX)
        self.spent += time.monotonic() - start

    def _expired(self) -> TileCompilerTimeoutError:
        return TileCompilerTimeoutError(
            f"compiling {self.name} was stopped after {self.limit:g} s; smaller tiles and less unrolling compile faster"
        )
