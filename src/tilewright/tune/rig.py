"""The memory operations and the clock that a search needs, on the host and on a GPU."""

import ctypes
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tilewright.backends.cuda import driver, memory
from tilewright.backends.cuda.driver import call
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.runtime.buffers import HOST, Buffer
from tilewright.runtime.choice import Choice

Action = Callable[[], object]

PAUSE_US = 300
# Holds a stream up for that long, so that the host has queued a launch before the GPU reaches it.
PAUSE_PTX = b"""\
.version 6.4
.target sm_75
.address_size 64
.visible .entry pause()
{
    .reg .u64 %now, %end;
    .reg .pred %early;
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 300000;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra AGAIN;
    ret;
}
"""


class Rig:
    """For arrays in host memory."""

    @contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        storage = np.empty(size, np.uint8)
        yield storage.ctypes.data

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def fetch(self, host: int, address: int, size: int) -> None:
        ctypes.memmove(host, address, size)

    def put(self, address: int, data: np.ndarray) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def wait(self) -> None:
        """Returns when the work so far is done."""

    def time(self, run: Action, reset: Action, count: int) -> list[float]:
        """The microseconds that each of `count` runs takes, each after a `reset`."""
        times = []
        for _ in range(count):
            reset()
            start = time.perf_counter()
            run()
            times.append(1e6 * (time.perf_counter() - start))
        return times

    def read(self, start: int, stop: int) -> np.ndarray:
        data = np.empty(stop - start, np.uint8)
        self.fetch(data.ctypes.data, start, data.size)
        return data

    @contextmanager
    def preserving(self, buffers: Sequence[Buffer]) -> Iterator[Action]:
        """Gives a function that puts back what the arrays hold now, and calls it at the end."""
        with ExitStack() as stack:
            spans = [(start, stop - start) for start, stop in (each.bounds for each in buffers if each.size)]
            copies = [(start, stack.enter_context(self.scratch(size)), size) for start, size in spans]
            for original, saved, size in copies:
                self.copy(saved, original, size)

            def restore() -> None:
                for original, saved, size in copies:
                    self.copy(original, saved, size)

            stack.callback(restore)
            yield restore


class GpuRig(Rig):
    """For arrays on the current device. All work goes to one stream."""

    def __init__(self, stream: int) -> None:
        self.stream = stream

    @contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        address = call("cuMemAlloc", size)
        try:
            yield int(address)
        finally:
            self.wait()
            call("cuMemFree", address)

    def copy(self, destination: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", destination, source, size, self.stream)

    def fill(self, address: int, size: int, byte: int) -> None:
        call("cuMemsetD8Async", address, byte, size, self.stream)

    def fetch(self, host: int, address: int, size: int) -> None:
        memory.copy_to_host(host, address, size, self.stream)

    def put(self, address: int, data: np.ndarray) -> None:
        memory.copy_to_device(address, data.ctypes.data, data.nbytes, self.stream)

    def wait(self) -> None:
        driver.synchronize(self.stream)


class TimedGpuRig(GpuRig):
    """For code that also runs on the GPU, and is timed there. `flush` is called before each run."""

    def __init__(self, stream: int, flush: Action) -> None:
        super().__init__(stream)
        self.flush = flush
        self.pauses = 1  # before each run

    def time(self, run: Action, reset: Action, count: int) -> list[float]:
        pause = _pause(driver.context_id())
        events = [call("cuEventCreate", 0) for _ in range(2 * count)]
        pairs = list(zip(events[::2], events[1::2]))
        try:
            for start, stop in pairs:
                reset()
                self.flush()
                for _ in range(self.pauses):
                    call("cuLaunchKernel", pause, 1, 1, 1, 1, 1, 1, 0, self.stream, 0, 0)
                call("cuEventRecord", start, self.stream)
                run()
                call("cuEventRecord", stop, self.stream)
            self.wait()
            return [1e3 * call("cuEventElapsedTime", start, stop) for start, stop in pairs]
        finally:
            for event in events:
                driver.api().cuEventDestroy(event)


@contextmanager
def rig_for(choice: Choice, stream: int, flush_l2: bool = False) -> Iterator[Rig]:
    if choice.device == HOST:
        yield Rig()
        return
    if choice.device.kind != "cuda":
        raise TileUnsupportedFeatureError(f"kernels can be timed on the CPU and on NVIDIA GPUs, not on {choice.device}")
    with driver.using(choice.device.ordinal):
        if driver.is_capturing(stream):
            raise RuntimeError("a kernel cannot be tuned during the capture of a CUDA graph; run it once before")
        plain = GpuRig(stream)
        if choice.backend.on_host:
            yield plain
        elif not flush_l2:
            yield TimedGpuRig(stream, lambda: None)
        else:
            l2_size = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
            size = 2 * call("cuDeviceGetAttribute", l2_size, call("cuCtxGetDevice"))
            with plain.scratch(size) as address:
                yield TimedGpuRig(stream, lambda: plain.fill(address, size, 0))


@functools.cache
def _pause(context_id: int) -> Any:
    return call("cuModuleGetFunction", call("cuModuleLoadData", PAUSE_PTX + b"\0"), b"pause")
