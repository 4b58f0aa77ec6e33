"""Calls in threads of their own, which whoever waits for them can give up on."""

import contextvars
import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05
"""A wait returns to Python this often, since a blocked thread cannot be stopped, nor on Windows notice Ctrl-C."""


class _Stop(BaseException):
    """Raised inside a task that nobody waits for any more."""


class Task(Generic[T]):
    """Starts `function(*args)` in a thread, with the caller's context variables. It never keeps Python from exiting."""

    _result: T

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, function, args), name="tilewright", daemon=True
        )
        self._thread.start()

    def result(self, is_late: Callable[[], bool] = lambda: False) -> T:
        """What the function returns or raises. If the wait ends first, by `Late` or by Ctrl-C, the task is stopped."""
        try:
            while not self._done.wait(_POLL_SECONDS):
                if is_late():
                    raise Late
        finally:
            self.stop()
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or the traceback would keep its own frames alive
        return self._result

    def stop(self) -> None:
        """Python code ends at once. Native code runs on unheeded, and the task ends when that returns."""
        if not self._done.is_set():
            identity = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(_Stop))

    def _run(self, function: Callable[..., T], args: tuple) -> None:
        with suppress(_Stop):
            try:
                self._result = function(*args)
            except BaseException as error:
                self._error = error
            self._done.set()


class Late(TimeoutError):
    """A task was given up on because its time had run out."""


def after(seconds: float) -> Callable[[], bool]:
    """Tells whether so much time has passed."""
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


class Pool:
    """Runs tasks, up to `width` at a time. Leaving its block stops those that are left, and waits for none."""

    def __init__(self, width: int) -> None:
        self._seats = threading.Semaphore(width)
        self._tasks: list[Task] = []

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *error: object) -> None:
        for task in self._tasks:
            task.stop()

    def submit(self, function: Callable[..., T], *args: Any) -> Task[T]:
        """Waits for a free seat, and starts the task."""

        def seated() -> T:
            try:
                return function(*args)
            finally:
                self._seats.release()

        while not self._seats.acquire(timeout=_POLL_SECONDS):
            pass
        self._tasks.append(task := Task(seated))
        return task
