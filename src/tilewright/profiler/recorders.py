"""Executables that run a kernel's code with probes in place of its own, and keep the log of the last launch."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.backends.base import Executable, Grid, Slots
from tilewright.backends.cuda import driver, memory, tensor_maps
from tilewright.backends.cuda import executable as cuda
from tilewright.backends.cuda.launcher import MOST_BLOCKS_YZ
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.gpu.ir.probes import RECORD_BYTES
from tilewright.gpu.options import Options
from tilewright.jobs.deadline import Deadline
from tilewright.profiler import probing
from tilewright.profiler.probing import Probed
from tilewright.runtime import pipeline
from tilewright.thread.kernel import TensorMap
from tilewright.tile.flatten import flatten_grid
from tilewright.tile.function import Function

GOLDEN_SECTION = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, spread more evenly than those of any other number."""


class Recorder:
    """For launches of one grid. Like a back end's own executable, it takes a variant where arrays do not suit TMA.

    `ir` is the kernel's tile IR, not yet optimised.
    """

    _known: ClassVar[WeakKeyDictionary[Function, dict[tuple, tuple[Probed, Executable]]]] = WeakKeyDictionary()

    def __init__(self, ir: Function, target: Target) -> None:
        self.ir, self.target = ir, target
        self.probed: Probed | None = None
        """The code that ran last."""
        self.is_flattened = False
        """Whether its grid was too tall for the hardware, so that it took that as three more arguments."""
        self.is_one_wave = False
        self.blocks: list[int] = []
        """For each place in the log, the number of the hardware's block that takes it, if the grid has that block."""

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        """It never starts early, since it would share its log with the launch before it."""
        probed, executable = self._suiting(slots)
        kernel, log = probed.lowered.kernel, probed.probes.log
        if self._is_too_tall(grid) and not kernel.persistent:
            self.is_flattened, slots, grid = True, (*slots, *grid), (math.prod(grid), 1, 1)
            probed, executable = self._suiting(slots)

        # Block n takes the place `n * multiplier & mask`, so place p has the block `p * stride & mask`.
        places = 1 << (32 if kernel.persistent else min((math.prod(grid) - 1).bit_length(), 32))
        stride = 1 if kernel.persistent else int(places * GOLDEN_SECTION) | 1
        multiplier, mask = pow(stride, -1, 1 << 32), places - 1
        address = self._log_address(log.records, is_fresh=probed is not self.probed, stream=stream)
        executable.launch(grid, (*slots, address, log.records, 1, multiplier, mask), stream)
        self.probed, self.blocks = probed, [place * stride & mask for place in range(log.blocks)]

    def _suiting(self, slots: Slots) -> tuple[Probed, Executable]:
        options = Options(settings.current().disabled)
        while True:
            probed, executable = self._code(options)
            maps = probed.lowered.kernel.tensor_maps
            if all(self._encodes(each, slots) for each in maps):
                return probed, executable
            if options.lists_suit_tma and any(each.is_of_list for each in maps):
                options = replace(options, lists_suit_tma=False)
            else:
                options = replace(options, arrays_suit_tma=False)

    def _code(self, options: Options) -> tuple[Probed, Executable]:
        known, key = (
            self._known.setdefault(self.ir, {}),
            (type(self), self.target, options, self.is_flattened, self.is_one_wave),
        )
        if key not in known:
            function = pipeline.optimized(self.ir, settings.current())
            function = flatten_grid(function) if self.is_flattened else function
            probed = Deadline(function.name).run(self._compile, function, options)
            known[key] = probed, self._executable(probed, function)
        return known[key]

    def _is_too_tall(self, grid: Grid) -> bool:
        return False

    def _compile(self, function: Function, options: Options) -> Probed:
        raise NotImplementedError

    def _encodes(self, tensor_map: TensorMap, slots: Slots) -> bool:
        raise NotImplementedError

    def _executable(self, probed: Probed, function: Function) -> Executable:
        raise NotImplementedError

    def _log_address(self, records: int, is_fresh: bool, stream: int) -> int:
        """A fresh log is full of zeros."""
        raise NotImplementedError

    def fetch(self) -> np.ndarray:
        """The records, once the last launch has finished."""
        raise NotImplementedError

    def close(self) -> None:
        """Gives back the log's memory."""


class GpuRecorder(Recorder):
    """Launches are only queued, so kernels that wait for each other on different streams still can."""

    def __init__(self, ir: Function, target: Target, ordinal: int) -> None:
        super().__init__(ir, target)
        self._ordinal, self._records = ordinal, 0
        self._allocations: list[int] = []  # the last is in use
        self._finished = None  # an event, since the user may destroy the stream

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        self.is_one_wave = math.prod(grid) <= driver.device().multiprocessors
        super().launch(grid, slots, stream)
        if self._finished is None:
            self._finished = driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        driver.call("cuEventRecord", self._finished, stream)

    def _is_too_tall(self, grid: Grid) -> bool:
        return max(grid[1:]) > MOST_BLOCKS_YZ

    def _compile(self, function: Function, options: Options) -> Probed:
        return probing.for_gpu(function, self.target, options, self.is_one_wave)

    def _encodes(self, tensor_map: TensorMap, slots: Slots) -> bool:
        return tensor_maps.encode(tensor_map, slots) is not None

    def _executable(self, probed: Probed, function: Function) -> Executable:
        assert probed.stages is not None
        return cuda.Executable(probed.stages.binary(), lambda: function)

    def _log_address(self, records: int, is_fresh: bool, stream: int) -> int:
        if records > self._records:
            with driver.outside_capture():  # another stream's
                self._allocations.append(int(driver.call("cuMemAlloc", records * RECORD_BYTES)))
            self._records = records
        if is_fresh:
            driver.call("cuMemsetD8Async", self._allocations[-1], 0, records * RECORD_BYTES, stream)
        return self._allocations[-1]

    def fetch(self) -> np.ndarray:
        records = np.empty(self._records, np.uint64)
        with driver.using(self._ordinal):
            driver.call("cuEventSynchronize", self._finished)
            memory.copy_to_host(records.ctypes.data, self._allocations[-1], records.nbytes)
        return records

    def close(self) -> None:
        with suppress(driver.DriverError), driver.using(self._ordinal):  # a kernel's fault ends the context
            if self._finished is not None:
                driver.call("cuEventSynchronize", self._finished)
                driver.call("cuEventDestroy", self._finished)
            for address in self._allocations:
                driver.call("cuMemFree", address)


class SimulatedRecorder(Recorder):
    def _compile(self, function: Function, options: Options) -> Probed:
        return probing.for_simulator(function, self.target, options)

    def _encodes(self, tensor_map: TensorMap, slots: Slots) -> bool:
        from tilewright.backends.sim.faults import Fault
        from tilewright.backends.sim.tensor_maps import Tensor

        with suppress(Fault):
            Tensor(tensor_map, slots)
            return True
        return False

    def _executable(self, probed: Probed, function: Function) -> Executable:
        from tilewright.backends.sim.executable import BoundedSimulation

        return BoundedSimulation(probed.lowered.kernel, replace(function, parameters=probed.lowered.module.parameters))

    def _log_address(self, records: int, is_fresh: bool, stream: int) -> int:
        self._log = np.zeros(records, np.uint64)
        return self._log.ctypes.data

    def fetch(self) -> np.ndarray:
        return self._log
