"""A time limit on compilation that really stops it.

Every way of compiling runs its stages through `Deadline.run`, and every native compiler is called through
`call_native`. Together they decide where the work happens:

| | Python stages | Native compilers |
| --- | --- | --- |
| No limit | In the calling thread | In a task, which Ctrl-C leaves behind |
| A limit | In a task, which is stopped | In a worker process, which is killed |
"""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tilewright.core import system
from tilewright.core.errors import TileCompilerExecutionError, TileCompilerTimeoutError
from tilewright.core.settings import Settings, current
from tilewright.jobs import forking, workers
from tilewright.jobs.tasks import Late, Task

T = TypeVar("T")

_limits: dict[object, float | None] = {}
"""Those of the open `compiler_timeout` blocks. The latest holds."""


@contextmanager
def compiler_timeout(timeout_sec: float | None) -> Iterator[None]:
    """Stops any one compilation, in any thread, that takes longer than `timeout_sec` seconds.

    The launch, `explain` or export that asked for it raises `TileCompilerTimeoutError`. None lifts the limit.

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


class Deadline:
    """The time that a compilation has left: the limit, once for each of its `kernels`. Only its stages use it up."""

    def __init__(self, name: str, settings: Settings | None = None, kernels: int = 1) -> None:
        limit = [(settings or current()).compiler_timeout, *_limits.values()][-1]
        self.name = name
        self.limit = None if limit is None else limit * kernels
        self._spent = 0.0
        self._running_since: float | None = None

    def run(self, stage: Callable[..., T], *args: Any) -> T:
        """Runs a stage that is Python code, and that may use `call_native`."""
        with forking.compilation.under_way():
            if self.limit is None:
                return stage(*args)
            with self._counting():
                return Task(self._as_current, stage, *args).result(self._is_late)

    def run_in(self, worker: workers.Worker, stage: Callable[..., T], *args: Any) -> T:
        """Runs a stage in a process, which is killed if it is late."""
        with self._counting():
            return self._call(worker, stage, *args)

    def _as_current(self, stage: Callable[..., T], *args: Any) -> T:
        _current.set(self)
        return stage(*args)

    def _delegate(self, compiler: Callable[..., T], *args: Any) -> T:
        """Hands a worker the native part of a stage. Starting the worker is not compiling, and does not count."""
        self._stop_clock()
        with workers.borrowed() as worker:
            self._call(worker, workers.load, compiler.__module__)
            self._running_since = time.monotonic()
            return self._call(worker, compiler, *args)

    def _call(self, worker: workers.Worker, function: Callable[..., T], *args: Any) -> T:
        try:
            return worker.call(function, *args, is_late=self._is_late)
        except ChildProcessError as error:
            raise TileCompilerExecutionError(f"the compiler crashed on {self.name}: {error}") from None

    @contextmanager
    def _counting(self) -> Iterator[None]:
        self._running_since = time.monotonic()
        try:
            if self._is_late():
                raise Late
            yield
            if self._is_late():  # since the last look at the clock
                raise Late
        except Late:
            raise TileCompilerTimeoutError(
                f"compiling {self.name} was stopped after {self.limit:g} s; "
                "smaller tiles and less unrolling compile faster"
            ) from None
        finally:
            self._stop_clock()

    def _elapsed(self) -> float:
        since = self._running_since
        return self._spent + (0.0 if since is None else time.monotonic() - since)

    def _stop_clock(self) -> None:
        self._running_since, self._spent = None, self._elapsed()

    def _is_late(self) -> bool:
        return self.limit is not None and self._elapsed() >= self.limit


_current: ContextVar[Deadline | None] = ContextVar("tilewright.deadline", default=None)


def call_native(compiler: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function that spends its time in a native compiler. What goes in and out must pickle."""
    if deadline := _current.get():
        return deadline._delegate(compiler, *args)
    return call_here(compiler, *args)


def call_here(compiler: Callable[..., T], *args: Any) -> T:
    """Calls a native compiler in this process. Only the main thread sees Ctrl-C, so it leaves the call to another."""

    def call() -> T:
        with forking.native_call.under_way():
            return compiler(*args)

    return Task(call).result() if threading.current_thread() is threading.main_thread() else call()


@atexit.register
def _leave_native_calls_behind() -> None:
    """One that Ctrl-C has given up on may still be running, and would crash if its library were torn down."""
    if forking.native_call.is_under_way_elsewhere():
        system.exit_without_destructors()
