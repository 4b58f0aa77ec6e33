"""Lends device arrays to a back end that runs on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tilewright.backends.cuda import memory
from tilewright.runtime.arguments import Argument
from tilewright.runtime.buffers import HOST, Buffer

_ALIGNMENT = 256


@contextmanager
def on_host(
    arguments: Sequence[Argument], written: Sequence[Argument], stream: int
) -> Iterator[list[Argument]]:
    """The arguments with copies of their arrays, which are aligned and overlap as the originals do.

    Afterwards, the arrays of those in `written` are copied back.
    """
    regions = [_Region(start, stop, stream) for start, stop in _joined_bounds(arguments)]

    def moved(buffer: Buffer) -> Buffer:
        start, stop = buffer.bounds
        holder = next(region for region in regions if region.start <= start and stop <= region.stop)
        return replace(buffer, address=buffer.address + holder.shift, device=HOST, owner=holder)

    def staged(argument: Argument) -> Argument:
        if isinstance(argument.value, list):
            return Argument(argument.name, [moved(buffer) for buffer in argument.value])
        return (
            Argument(argument.name, moved(argument.value)) if isinstance(argument.value, Buffer) else argument
        )

    yield [staged(argument) for argument in arguments]
    for buffer in (buffer for argument in written for buffer in argument.buffers if buffer.size):
        start, stop = buffer.bounds
        memory.copy_to_device(start, moved(buffer).bounds[0], stop - start, stream)


class _Region:
    """A host copy of the device's bytes from `start` to `stop`, at addresses that are `shift` higher."""

    def __init__(self, start: int, stop: int, stream: int) -> None:
        self.start, self.stop = start, stop
        self.storage = np.empty(stop - start + _ALIGNMENT, np.uint8)
        distance = self.storage.ctypes.data - start
        self.shift = distance + -distance % _ALIGNMENT
        if stop > start:
            memory.copy_to_host(start + self.shift, start, stop - start, stream)


def _joined_bounds(arguments: Sequence[Argument]) -> list[tuple[int, int]]:
    """Ranges that only touch stay apart, as one copy cannot cross from one allocation into another."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(buffer.bounds for argument in arguments for buffer in argument.buffers):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], stop))
        else:
            joined.append((start, stop))
    return joined
