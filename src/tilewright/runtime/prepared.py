"""A launch in Python: its arguments are checked, its code is found or compiled, and it is started."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.backends.base import Grid, Slots, Table
from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileValueError
from tilewright.runtime import devices, pipeline, residency, staging
from tilewright.runtime.arguments import Argument, Binding, bind
from tilewright.runtime.buffers import HOST, Buffer
from tilewright.runtime.choice import BACKENDS, Choice, choose
from tilewright.runtime.kernel import kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.usage import Usage

GRID_LIMIT = (1 << 31) - 1

observers: list[Callable[[kernel, "Launch"], None]] = []
"""Each is shown at least the first launch of each kind, before it runs."""


@dataclass(slots=True)
class Launch:
    """A launch that has been checked and compiled. It can run any number of times."""

    grid: Grid
    stream: int
    binding: Binding
    choice: Choice
    compiled: pipeline.Compiled

    @property
    def written(self) -> list[Argument]:
        """The arguments that the kernel may store to."""
        arguments = [self.binding.arguments[number] for number in sorted(self.compiled.usage.written)]
        return [each for each in arguments if not any(buffer.read_only for buffer in each.buffers)]

    def run(self, dependent: bool = False) -> None:
        if 0 in self.grid:
            return
        arguments, on_host = self.binding.arguments, self.choice.backend.on_host
        with ExitStack() as stack:
            if self.choice.device != HOST:
                stack.enter_context(devices.using(self.choice.device))
                stack.enter_context(self._ordered_with_producers())
                if self.choice.backend is BACKENDS["triton"] and devices.is_capturing(self.choice.device, self.stream):
                    residency.pin(self.compiled)  # Triton unloads what is collected, whether or not a graph holds it
                if on_host:
                    arguments = stack.enter_context(staging.on_host(arguments, self.written, self.stream))

            def place(table: np.ndarray) -> int:
                if on_host:
                    stack.enter_context(table.data)  # which keeps it alive
                    return table.ctypes.data
                return stack.enter_context(devices.table(self.choice.device, table.tobytes(), self.stream))

            self.compiled.executable.launch(self.grid, slots_of(arguments, place), self.stream, dependent)

    @contextmanager
    def _ordered_with_producers(self) -> Iterator[None]:
        """As the CUDA Array Interface asks: the kernel waits for each array's own stream, and that for the kernel."""
        producers = {buffer.producer for buffer in self.binding.buffers if buffer.producer is not None}
        for producer in producers:
            driver.wait_for(producer, self.stream)
        yield
        for producer in producers:
            driver.wait_for(self.stream, producer)


def prepare(stream: Any, grid: Sequence[int], function: kernel, args: Arguments) -> Launch:
    """Does all of a launch but start it."""
    blocks, handle, current = checked_grid(grid), devices.given_stream(stream), settings.current()
    binding = bind(function, args, handle)
    choice = choose(binding.device, stream is not None, current)
    if handle is None and choice.device != HOST:
        buffers = binding.buffers
        handle = devices.current_stream(choice.device, buffers[0].owner if buffers else None)
        if any(buffer.ready_on not in (None, handle) for buffer in buffers):
            binding = bind(function, args, handle)
    compiled = pipeline.compiled(function, binding.specs, choice.backend, choice.target, current)
    check_stores(binding, compiled.usage)
    if compiled.is_debugged:
        choice = replace(choice, backend=BACKENDS["interp"])
    prepared = Launch(blocks, devices.explicit(choice.device, handle or 0), binding, choice, compiled)
    for observer in observers:
        observer(function, prepared)
    return prepared


def checked_grid(grid: Sequence[int]) -> Grid:
    if not isinstance(grid, tuple | list) or not all(hasattr(size, "__index__") for size in grid):
        raise TypeError(f"the grid must be a tuple of integers, such as (4,), not {grid!r}")
    if len(grid) > 3:
        raise ValueError(f"a grid has at most three axes, but {grid} has {len(grid)}")
    x, y, z = (*map(operator.index, grid), 1, 1, 1)[:3]
    if min(x, y, z) < 0 or max(x, y, z) > GRID_LIMIT:
        raise ValueError(f"a grid's sizes must be from 0 to {GRID_LIMIT}, not {grid}")
    return x, y, z


def check_stores(binding: Binding, usage: Usage) -> None:
    for number, loc in usage.stores.items():
        argument = binding.arguments[number]
        for buffer in argument.buffers:
            if buffer.read_only or buffer.is_broadcast:
                fault = "read-only" if buffer.read_only else "broadcast, so that its elements share memory"
                raise TileValueError(f"the kernel stores to `{argument.name}`, but that array is {fault}", loc)


def slots_of(arguments: Sequence[Argument], place: Callable[[np.ndarray], int]) -> Slots:
    """`place` puts a list's table where the kernel can read it, and gives its address."""
    slots: list[bool | int | float] = []
    for argument in arguments:
        match argument.value:
            case Buffer() as buffer:
                slots += buffer.slots
            case list(buffers):
                rows = [buffer.slots for buffer in buffers]
                slots += Table(place(np.array(rows, np.int64)), rows), len(rows)
            case number:
                slots.append(number)
    return slots
