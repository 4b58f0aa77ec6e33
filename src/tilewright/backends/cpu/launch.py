"""Running a grid.

The calling thread starts alone, and brings in helpers once the launch has proved worth it. A block
that waits for another keeps its thread; if all threads wait while blocks remain, more are started.
"""

import ctypes
import functools
import math
import struct
import threading
import time
from collections.abc import Callable

import numpy as np

from tilewright.backends.base import Grid, Slots
from tilewright.backends.cpu import machine, threads
from tilewright.backends.cpu.binary import ENTRY, SYMBOL, TICK, WAIT, Event, Interface, pack
from tilewright.backends.cpu.threads import Helper, pool
from tilewright.core.errors import TileCheckError, TileUnsupportedFeatureError
from tilewright.core.location import Location
from tilewright.ir import numerics
from tilewright.ir.types import Type

MOST_THREADS = 8192
_SHARES = 6  # for each core, so that threads end together although blocks differ
_NO_MORE_BLOCKS = 1 << 62
_NAP = 50e-6
_GRACE = 250e-6  # for each thread on a core: how long no block may start before more threads do
_HOPELESS = 10.0  # the same, when there can be no more threads
_TICK = 0.05  # Ticks take the GIL, which another thread may be slow to give up.
_LIGHT_WORK = 1 << 19  # what the caller does alone
_FIRST_FUEL, _MOST_FUEL = 1 << 26, 1 << 29
_Entry = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)


class Executable:
    def __init__(self, interface: Interface, image: bytes, events: Callable[[], list[Event]]) -> None:
        self.interface, self.events = interface, functools.cache(events)
        self._image, self._library = image, machine.link(image, SYMBOL, ENTRY)
        self.address, self.entry = self._library[SYMBOL], _Entry(self._library[ENTRY])

    def to_bytes(self) -> bytes:
        return pack(self.interface, self._image)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        if math.prod(grid) >= _NO_MORE_BLOCKS:
            raise ValueError(f"the grid {grid} has more blocks than the CPU back end can count")
        shares = _NO_MORE_BLOCKS if self.interface.waits else _SHARES * pool.cores
        Launch(self, grid, struct.pack(self.interface.layout, *grid, shares, *slots)).run()


class _Cancelled(Exception):
    """Stops a thread after another has failed."""


class _Counters(ctypes.Structure):
    _fields_ = (("next_block", ctypes.c_int64), ("running", ctypes.c_int64))


class Launch:
    def __init__(self, program: Executable, grid: Grid, arguments: bytes) -> None:
        self.program, self.grid = program, grid
        self.arguments, self.counters = ctypes.create_string_buffer(arguments), _Counters()
        self.error: BaseException | None = None
        self.cores = 0  # until helpers are first wanted
        # The rest is only touched under this lock.
        self.changed = threading.Condition()
        self.helpers: list[tuple[Helper, Worker]] = []
        self.waiting: set[Worker] = set()
        self.stalled_at, self.stalled_since = 0, 0.0  # a value of next_block, and when it was first seen
        self.arrived = self.barriers_passed = 0

    @property
    def unclaimed(self) -> int:
        return max(math.prod(self.grid) - self.counters.next_block, 0)

    def is_deadlocked(self) -> bool:
        """Whether all blocks that have not ended are at the barrier. The counters must be read in this order."""
        next_block = threads.observe(ctypes.addressof(self.counters))
        return next_block >= math.prod(self.grid) and self.arrived == self.counters.running

    def run(self) -> None:
        caller = Worker(self)
        try:
            self.program.entry(*caller.job, _LIGHT_WORK)
        except BaseException as error:
            self.fail(error)
        finally:
            while self.cores and not self._joined():
                pass
        pool.give_back(caller.arena)
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None

    def _joined(self) -> bool:
        """Not even Ctrl-C may end a launch while a helper can still write to the arrays."""
        try:
            with self.changed:  # No blocks remain, so after this nobody recruits.
                self.waiting.clear()
            while self.helpers:
                self.helpers[-1][0].settle()
                helper, worker = self.helpers.pop()
                pool.release(helper)
                pool.give_back(worker.arena)
        except BaseException as error:
            self.fail(error)
        return not self.helpers

    def fail(self, error: BaseException) -> None:
        if self.error is None or isinstance(error, KeyboardInterrupt):
            self.error = error
        self.counters.next_block = _NO_MORE_BLOCKS
        with self.changed:
            self.changed.notify_all()

    def recruit(self, count: int) -> None:
        """Starts helpers, as far as there are blocks for them."""
        for _ in range(min(count, self.unclaimed)):
            worker = Worker(self)
            try:
                helper = pool.hire()
            except RuntimeError as error:
                raise self.too_large() from error
            self.helpers.append((helper, worker))
            helper.call(self.program.address, *worker.job, worker.fuel)

    def too_large(self, loc: Location | None = None) -> Exception:
        return TileUnsupportedFeatureError(
            f"The {math.prod(self.grid)} blocks of this grid wait for each other, and the CPU back end "
            "cannot start a thread for each. Launch fewer blocks, or use the interp back end.",
            loc,
        )


class Worker:
    """One thread's part in a launch. Machine code calls it with events."""

    block = 0

    def __init__(self, launch: Launch) -> None:
        self.launch, self.arena = launch, pool.borrow(launch.program.interface.scratch_bytes)
        self.fuel, self.refuelled = _FIRST_FUEL, time.perf_counter()
        self.job = ctypes.addressof(launch.arguments), ctypes.addressof(launch.counters), self.arena.address, id(self)

    def __str__(self) -> str:
        width, height, _ = self.launch.grid
        return f"block {self.block % width, self.block // width % height, self.block // (width * height)}"

    def __call__(self, event: int, block: int) -> int:
        self.block = block
        try:
            if event == TICK:
                self.refuel()
                self.tick()
            elif event == WAIT:
                self.wait()
            else:
                self.launch.program.events()[event](self)
            return self.fuel
        except _Cancelled:
            pass
        except BaseException as error:
            self.launch.fail(error)
        return -1

    def refuel(self) -> None:
        """Paces the ticks by the speed that the kernel has shown."""
        now = time.perf_counter()
        if self.launch.cores:
            self.fuel = min(int(self.fuel * _TICK / (now - self.refuelled + _TICK / 8)) + 1, _MOST_FUEL)
        self.refuelled = now

    def read(self, offset: int, type: Type) -> numerics.Array:
        return np.ndarray(type.shape, numerics.host_dtype(type.dtype), self.arena.bytes, offset)

    def tick(self) -> None:
        """Merely running Python lets the main thread see Ctrl-C."""
        launch = self.launch
        if launch.error:
            raise _Cancelled
        if not launch.cores:
            with launch.changed:
                launch.cores = threads.wanted()
                launch.recruit(launch.cores - 1)

    def wait(self) -> None:
        """Comes from a loop that has gone on for long, and may need a block that has not started."""
        self.tick()
        launch = self.launch
        with launch.changed:
            if launch.stalled_at != launch.counters.next_block:
                launch.stalled_at, launch.stalled_since = launch.counters.next_block, time.perf_counter()
                launch.waiting.clear()
            launch.waiting.add(self)
            count, stall = len(launch.helpers) + 1, time.perf_counter() - launch.stalled_since
            crowding = count / launch.cores
            if launch.unclaimed and len(launch.waiting) + launch.arrived >= count and stall > _GRACE * crowding:
                if count >= MOST_THREADS and stall > _HOPELESS:
                    raise launch.too_large()
                launch.recruit(min(count, MOST_THREADS - count))
        if crowding > 1:
            time.sleep(_NAP * crowding)

    def meet(self, loc: Location | None) -> None:
        """A barrier over the grid."""
        self.tick()
        launch, blocks = self.launch, math.prod(self.launch.grid)
        if blocks > MOST_THREADS:
            raise launch.too_large(loc)
        with launch.changed:
            number = launch.barriers_passed
            launch.arrived += 1
            launch.recruit(blocks - 1 - len(launch.helpers))
            if launch.arrived == blocks:
                launch.arrived, launch.barriers_passed = 0, number + 1
                launch.changed.notify_all()
            while launch.barriers_passed == number:
                self.tick()
                if launch.is_deadlocked():
                    raise TileCheckError(f"Deadlock: {self} waits at a barrier that another block has skipped", loc)
                launch.changed.wait(_TICK + _NAP * blocks)
