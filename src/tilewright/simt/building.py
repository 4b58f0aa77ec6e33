"""From a translated kernel to something that runs: the simulator on the host, and machine code on a GPU."""

import functools
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from tilewright.backends import cuda
from tilewright.backends.base import Executable, Grid, Slots
from tilewright.backends.cuda.binary import Binary
from tilewright.core.errors import TileValueError, located
from tilewright.core.settings import Settings, current
from tilewright.jobs.deadline import Deadline
from tilewright.runtime.cache import Cache, key_of
from tilewright.simt.translate import Translation
from tilewright.simt.usage import reaches_anywhere
from tilewright.thread.text import format_kernel

if TYPE_CHECKING:
    from tilewright.backends.cuda.compiler import Stages

SHARED_GRANULE = 1024
"""Launches whose shared memory rounds up to the same multiple of this use the same loaded code."""


class Simulated:
    """Its accesses are held to its arguments' memory, unless it makes addresses of its own."""

    def __init__(self, translation: Translation) -> None:
        from tilewright.backends.sim.executable import Simulation

        self.translation, self.reaches_anywhere = translation, reaches_anywhere(translation)
        self._with_shared = functools.lru_cache(16)(
            lambda size: Simulation(replace(translation.kernel, shared_bytes=size), None, None)
        )

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        from tilewright.backends.sim import arguments
        from tilewright.backends.sim.executable import TensorMapError

        signature = self.translation.signature
        space = arguments.whole_process() if self.reaches_anywhere else arguments.argument_space(signature, slots)
        try:
            with located(signature.loc):
                self._with_shared(self.translation.shared_bytes(slots)).run(grid, slots, space, dependent)
        except TensorMapError as error:
            raise TileValueError(error.message, error.loc) from None


class SizedAtLaunch:
    """Machine code whose shared memory depends on its arguments."""

    def __init__(self, translation: Translation, binary: Binary) -> None:
        self.translation = translation
        self._with_shared = functools.cache(lambda size: _loadable(translation, replace(binary, shared_bytes=size)))

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        size = -(-self.translation.shared_bytes(slots) // SHARED_GRANULE) * SHARED_GRANULE
        self._with_shared(size).launch(grid, slots, stream, dependent)


def build(translation: Translation, on_host: bool, settings: Settings, deadline: Deadline) -> Executable:
    if settings.log_ir:
        print(format_kernel(translation.kernel), file=sys.stderr)
    if on_host:
        return Simulated(translation)
    binary = _stored(translation, settings, deadline)
    return SizedAtLaunch(translation, binary) if translation.dynamic_bytes else _loadable(translation, binary)


def _loadable(translation: Translation, binary: Binary) -> Executable:
    def without_tma() -> NoReturn:
        """Where tile code would be compiled again to do without its tensor maps, this kernel cannot."""
        raise TileValueError(
            f"a tensor map of {binary.name} cannot be encoded: TMA needs an array that is not empty, "
            "with an address and positive strides that are multiples of 16 bytes",
            translation.signature.loc,
        )

    return cuda.Executable(binary, without_tma)


def stages_of(translation: Translation) -> "Stages":
    from tilewright.backends.cuda import compiler, nvrtc, source

    kernel = translation.kernel
    with located(translation.signature.loc):
        text = source.emit(kernel, current().watchdog)
        return compiler.Stages(kernel, text, nvrtc.compile(text, kernel.target), frozenset())


def _stored(translation: Translation, settings: Settings, deadline: Deadline) -> Binary:
    kernel, cache = translation.kernel, Cache(settings)
    key = key_of("simt", cuda.fingerprint(), settings.watchdog, format_kernel(kernel, locations=True))
    if (data := cache.get(key)) is not None:
        with suppress(ValueError):
            return Binary.from_bytes(data)

    start = time.perf_counter()
    binary = deadline.run(stages_of, translation).binary()
    seconds = round(time.perf_counter() - start, 3)
    cache.put(key, binary.to_bytes(), name=kernel.name, what=f"simt {kernel.target.name}", seconds=seconds)
    return binary
