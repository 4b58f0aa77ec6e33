"""The threads that help with launches, and their scratch memory."""

import functools
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tilewright.backends.cpu.scratch import LINE
from tilewright.core import settings

_CPU_MAX = Path("/sys/fs/cgroup/cpu.max")


def wanted() -> int:
    """How many threads a launch computes on."""
    return settings.current().cpu_threads or _cores()


def _cores() -> int:
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(present, _quota(_CPU_MAX) or present)


@functools.cache
def _quota(path: Path) -> int | None:
    """The cores that a container may keep busy, if it is limited."""
    try:
        allowed, period = map(int, path.read_text().split())
    except (OSError, ValueError):
        return None
    return -(-allowed // period)


class Arena:
    """Memory for one thread's tiles. It starts at a cache line."""

    def __init__(self, size: int) -> None:
        whole = np.empty(size + LINE, np.uint8)
        self.bytes = whole[-whole.ctypes.data % LINE :]
        self.address = self.bytes.ctypes.data


class Pool:
    """Starts every job at once. Between launches, it keeps a thread and an arena for each core."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.cores = _cores()
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        self._arenas: list[Arena] = []

    def start(self, job: Callable[[], None]) -> None:
        try:
            self._idle.pop().put(job)
        except IndexError:
            threading.Thread(target=self._serve, args=([job],), name="tilewright", daemon=True).start()

    def _serve(self, first: list[Callable[[], None]]) -> None:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        first.pop()()
        while len(self._idle) < self.cores:
            self._idle.append(inbox)
            inbox.get()()

    def borrow(self, size: int) -> Arena:
        try:
            arena = self._arenas.pop()
        except IndexError:
            return Arena(size)
        return arena if arena.bytes.size >= size else Arena(size)

    def give_back(self, arena: Arena) -> None:
        if len(self._arenas) < self.cores:
            self._arenas.append(arena)


pool = Pool()
