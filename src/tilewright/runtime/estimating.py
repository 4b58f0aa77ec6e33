"""Describes a launch to the estimate of `gpu/estimate`, which knows nothing of arguments and devices."""

import ctypes
from typing import TYPE_CHECKING

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.cuda import driver, memory
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.gpu.estimate.cards import Card, card_for
from tilewright.gpu.estimate.launch import Launch, Region
from tilewright.runtime import arrays, devices, pipeline
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import HOST, Buffer
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.prepared import slots_of
from tilewright.tile.function import Function

if TYPE_CHECKING:
    from tilewright.gpu.compile import Lowered

LARGEST_TABLE = 1 << 20
"""Bytes. An array of integers up to this size is read, since it may hold the lengths of loops or indices."""
_LIST_TABLES = 1 << 61  # an address that no array has


def target_for(binding: Binding, gpu_code: str | None) -> Target:
    name = gpu_code or settings.current().arch
    if name is None and (gpu := _gpu_of(binding)):
        name = gpu.target.name
    return Target.parse(name or HOST_ARCH)


def lowered(function: Kernel, binding: Binding, target: Target) -> "tuple[Function, Lowered]":
    """A tile kernel's optimised tile IR, and what the passes make of that without asking NVRTC."""
    from tilewright.gpu.compile import lower
    from tilewright.gpu.options import Options

    current = settings.current()
    ir = pipeline.optimized(pipeline.translate(function, binding.specs, target), current)
    return ir, lower(ir, target, Options(current.disabled))


def launch_of(binding: Binding, grid: Grid, target: Target) -> Launch:
    regions = [
        Region(argument.name, buffer.bounds[0], buffer.bounds[1] - buffer.bounds[0], _contents(buffer))
        for argument in binding.arguments
        for buffer in argument.buffers
    ]

    def place(table: np.ndarray) -> int:
        regions.append(Region("", _LIST_TABLES + (len(regions) << 32), table.nbytes, table.tobytes()))
        return regions[-1].start

    slots = tuple(slots_of(binding.arguments, place))
    return Launch(_card(binding, target), grid, slots, tuple(regions))


def _gpu_of(binding: Binding) -> driver.Device | None:
    on_gpu = binding.device is not None and binding.device.kind == "cuda" and driver.available()
    return driver.device(binding.device.ordinal) if binding.device and on_gpu else None


def _card(binding: Binding, target: Target) -> Card:
    """The arrays' own GPU if it is of the target's architecture, or else one that is typical of that."""
    gpu = _gpu_of(binding)
    return card_for(target, gpu.name, gpu.multiprocessors) if gpu and gpu.target == target else card_for(target)


def _contents(buffer: Buffer) -> bytes | None:
    start, stop = buffer.bounds
    if not buffer.dtype.is_integer or not 0 < stop - start <= LARGEST_TABLE or arrays.is_example(buffer):
        return None
    if buffer.device == HOST:
        return ctypes.string_at(start, stop - start)
    if buffer.device.kind != "cuda" or not driver.available():
        return None
    with driver.using(buffer.device.ordinal):
        stream = devices.explicit(buffer.device, devices.current_stream(buffer.device, buffer.owner))
        if driver.is_capturing(stream):
            return None
        copy = np.empty(stop - start, np.uint8)
        memory.copy_to_host(copy.ctypes.data, start, copy.size, stream)
    return copy.tobytes()
