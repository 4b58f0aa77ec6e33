"""Keeps a forked child able to compile.

A child has only the thread that forked. Whatever another thread was in the middle of stays half done in the child
for ever: a lock that it held, a module that it was importing, the state of LLVM or NVRTC. So a fork waits for such
work to end, and the locks that can be held for longer than a fork may wait are made anew in the child.
"""

import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import functools
import importlib  # noqa: F401 (it gives the import system's frames the name that is looked for below)
import logging  # noqa: F401 (likewise)
import math
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tilewright.core import system

_NAP_SECONDS = 0.001
_PATIENCE_SECONDS = 5.0
"""With work that runs a user's code, or imports it, since that could be waiting for the thread that forks."""


class Lock:
    """A lock that is free in a forked child, whoever held it in the parent."""

    def __init__(self, is_reentrant: bool = False) -> None:
        self._kind: Callable[[], Any] = threading.RLock if is_reentrant else threading.Lock
        self._lock = self._kind()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        with suppress(RuntimeError):  # this thread has forked since it took the lock
            self._lock.release()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Work:
    """A kind of work that a fork waits for, for `patience` seconds at most. Any number of threads may be at it."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._door = threading.RLock()
        self._busy: set[threading.Thread] = set()
        system.at_fork(before=self._drain, after_in_parent=self._reopen, after_in_child=self._reset)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        thread = threading.current_thread()
        if thread in self._busy:
            yield
            return
        try:
            with self._door:
                self._busy.add(thread)
            yield
        finally:
            self._busy.discard(thread)

    def is_under_way_elsewhere(self) -> bool:
        return any(thread.is_alive() for thread in self._busy - {threading.current_thread()})

    def _drain(self) -> None:
        """Lets no more work start, and waits for that of other threads."""
        self._door.acquire()
        _wait_while(self.is_under_way_elsewhere, self._patience)

    def _reopen(self) -> None:
        with suppress(RuntimeError):  # Ctrl-C came before the door was closed
            self._door.release()

    def _reset(self) -> None:
        self._door = threading.RLock()
        self._busy &= {threading.current_thread()}


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while condition() and time.monotonic() < end:
        time.sleep(_NAP_SECONDS)


def _is_importing_elsewhere() -> bool:
    """Whether our code, in another thread, is inside an import. It imports much only when first needed."""
    for thread, top in sys._current_frames().items():
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top)]
        is_ours = any(name.startswith("tilewright.") for name in modules)
        if is_ours and "importlib._bootstrap" in modules and thread != threading.get_ident():
            return True
    return False


def _renew_locks() -> None:
    for lock in _locks:
        lock._lock = lock._kind()
    if sys.version_info < (3, 12):
        for attribute in _cached_properties():
            attribute.lock = threading.RLock()  # type: ignore[attr-defined]


def _cached_properties() -> Iterator[functools.cached_property]:
    """Ours. Before Python 3.12, each computes under one lock for all instances of its class."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tilewright."):
            for cls in (value for value in vars(module).values() if isinstance(value, type)):
                yield from (value for value in vars(cls).values() if type(value) is functools.cached_property)


# Before a fork, hooks run from the last registered to the first. So a compilation is waited for while it can still call
# a native compiler, and all before the hooks of `logging` and `concurrent.futures` take locks that they might need.

system.at_fork(before=lambda: _wait_while(_is_importing_elsewhere, _PATIENCE_SECONDS), after_in_child=_renew_locks)

native_call = Work(patience=math.inf)
"""A call into LLVM, NVRTC or Triton. It always ends, and a child cannot mend what it leaves half done."""

compilation = Work(patience=_PATIENCE_SECONDS)
"""From the front end to the loaded code."""
