"""Timing a call, for `benchmark` and for `tilewright bench`."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.runtime import devices
from tilewright.runtime.buffers import Device
from tilewright.tune.rig import PAUSE_US, GpuRig, Rig, TimedGpuRig

Call = Callable[[], object]

FLUSH_BYTES = 256 << 20  # several times any L2
MOST_PAUSES = 16  # before one run. A call that keeps the host for longer is probably waiting for the GPU.


@dataclass(frozen=True)
class Stopwatch:
    """Runs come in rounds, with a rest before each: power throttling passes, and idle threads stop spinning."""

    rig: Rig
    rounds: int
    runs: int  # in a round
    rest: float  # seconds

    def microseconds(self, call: Call) -> list[float]:
        """One round. On a GPU, each run is held back for as long as the host needs to queue it."""
        time.sleep(self.rest)
        if isinstance(self.rig, TimedGpuRig):
            (on_host,) = Rig().time(call, _nothing, 1)
            self.rig.pauses = min(math.ceil(on_host / PAUSE_US), MOST_PAUSES)
        return self.rig.time(call, _nothing, self.runs)

    def medians(self, calls: dict[str, Call]) -> dict[str, float]:
        """The calls take turns, and each round starts with another, so that none gains from its place."""
        samples: dict[str, list[float]] = {name: [] for name in calls}
        order = list(calls)
        for _ in range(self.rounds):
            for name in order:
                samples[name] += self.microseconds(calls[name])
            order = order[1:] + order[:1]
        return {name: statistics.median(times) for name, times in samples.items()}


def _nothing() -> None:
    pass


def host_stopwatch() -> Stopwatch:
    return Stopwatch(Rig(), rounds=5, runs=3, rest=0.2)


@contextmanager
def gpu_stopwatch(stream: Any = None, after_flush: Call = _nothing) -> Iterator[Stopwatch]:
    """For work on a stream of the current device. L2 is overwritten before each run."""
    device = Device("cuda", driver.device().ordinal)
    with driver.using(device.ordinal):
        handle = devices.current_stream(device) if stream is None else devices.stream_handle(stream)
        handle = devices.explicit(device, handle)
        if driver.is_capturing(handle):
            raise RuntimeError("a call cannot be timed during the capture of a CUDA graph")
        plain = GpuRig(handle)
        with plain.scratch(FLUSH_BYTES) as address:

            def flush() -> None:
                plain.fill(address, FLUSH_BYTES, 0)
                after_flush()

            yield Stopwatch(TimedGpuRig(handle, flush), rounds=12, runs=5, rest=0.02)


def benchmark(fn: Callable[[], object], *, device: str | None = None, stream: Any = None) -> float:
    """The median time of `fn()` in microseconds, measured as `tilewright bench` measures it.

    `device` is "cuda" or "cpu"; by default "cuda" if there is a GPU. On "cuda" the time is that of the work
    which `fn` queues on `stream`, by default PyTorch's current one or else the default stream. L2 is
    flushed before each run, and the host's own time is left out. On "cpu" it is the time until `fn` returns.
    A first call, which may compile, is not counted.

    >>> x = np.ones(1000)
    >>> 0 < ct.tune.benchmark(x.sum, device="cpu") < 1e6
    True
    """
    if not callable(fn):
        raise TypeError(
            f"`benchmark` needs a function of no arguments, such as `lambda: f(x)`, not {type(fn).__name__}"
        )
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'`device` must be "cuda" or "cpu", not {device!r}')
    if device == "cpu" and stream is not None:
        raise ValueError('a `stream` is for device="cuda"')
    fn()
    if device == "cpu" or (device is None and stream is None and not driver.available()):
        return host_stopwatch().medians({"": fn})[""]
    with gpu_stopwatch(stream) as stopwatch:
        return stopwatch.medians({"": fn})[""]
