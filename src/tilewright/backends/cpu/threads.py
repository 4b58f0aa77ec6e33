"""The threads that help with launches, and their scratch memory."""

import ctypes
import functools
import threading
import time
from pathlib import Path

import numpy as np

from tilewright.backends.cpu import machine
from tilewright.backends.cpu.scratch import LINE
from tilewright.core import settings, system

_CALLED, _DISMISSED = 1, 3
_SEAT_WORDS = 16  # more than are used, to keep seats out of each other's cache lines


def wanted() -> int:
    """How many threads a launch computes on."""
    return settings.current().cpu_threads or system.usable_cores()


class Arena:
    """Memory for one thread's tiles. It starts at a cache line."""

    def __init__(self, size: int) -> None:
        whole = np.empty(size + LINE, np.uint8)
        self.bytes = whole[-whole.ctypes.data % LINE :]
        self.address = self.bytes.ctypes.data


class Helper:
    """A thread that runs kernels. If it took the GIL to start and to finish, all would queue for it twice."""

    def __init__(self) -> None:
        self._native = _native()
        self._seat = (ctypes.c_uint64 * _SEAT_WORDS)()
        self._seat[2] = lock = self._native.allocate_lock()
        self._native.acquire_lock(lock, 1)
        threading.Thread(target=self._serve, name="tilewright", daemon=True).start()

    def _serve(self) -> None:
        self._native.serve(self._seat)
        self._native.free_lock(self._seat[2])  # under the GIL, so not before `tell` has returned

    def call(self, kernel: int, *arguments: int) -> None:
        """What the arguments point to has to last until the helper has settled."""
        self._seat[3:9] = [kernel, *arguments]
        self._native.tell(self._seat, _CALLED)

    def settle(self) -> None:
        """Takes the job back, or else waits for it to end."""
        start = time.perf_counter()
        while self._native.settle(self._seat):
            time.sleep(min((time.perf_counter() - start) / 8, 0.005))

    def dismiss(self) -> None:
        self._native.tell(self._seat, _DISMISSED)


class _Native:
    """The functions of `helpers.ll`, and the locks of Python's C interface. `tell` keeps the GIL."""

    def __init__(self) -> None:
        host, pointer = machine.host(), ctypes.c_void_p
        pause = "@llvm.aarch64.hint(i32 1)" if host.is_arm else "@llvm.x86.sse2.pause()"
        relax = f"call void {pause}" if host.is_arm or host.triple.startswith("x86") else ""
        assembly = Path(__file__).with_name("helpers.ll").read_text().replace("RELAX", relax)
        assembly += f"declare void {pause.replace(' 1', '')}" if relax else ""
        self._library = machine.link(host.compile(assembly), "serve", "tell", "settle", "observe")
        self.serve = ctypes.CFUNCTYPE(None, pointer)(self._library["serve"])
        self.tell = ctypes.PYFUNCTYPE(None, pointer, ctypes.c_int64)(self._library["tell"])
        self.settle = ctypes.CFUNCTYPE(ctypes.c_int64, pointer)(self._library["settle"])
        self.observe = ctypes.PYFUNCTYPE(ctypes.c_int64, pointer)(self._library["observe"])
        self.allocate_lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", ctypes.pythonapi))
        self.acquire_lock = ctypes.PYFUNCTYPE(None, pointer, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
        self.free_lock = ctypes.PYFUNCTYPE(None, pointer)(("PyThread_free_lock", ctypes.pythonapi))


_native = functools.cache(_Native)


def observe(address: int) -> int:
    """Reads an int64 that other threads write. On Arm, a plain read could be overtaken by the caller's next."""
    return _native().observe(address)


class Pool:
    """Between launches, it keeps a helper and an arena for each core."""

    def __init__(self) -> None:
        self.forget()
        system.at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.cores = system.usable_cores()
        self._helpers: list[Helper] = []
        self._arenas: list[Arena] = []

    def hire(self) -> Helper:
        try:
            return self._helpers.pop()
        except IndexError:
            return Helper()

    def release(self, helper: Helper) -> None:
        if len(self._helpers) < self.cores:
            self._helpers.append(helper)
        else:
            helper.dismiss()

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
