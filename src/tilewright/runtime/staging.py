"""Moves a launch's arrays to other memory, such that they are aligned and overlap as before."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tilewright.backends.cuda import memory
from tilewright.runtime.arguments import Argument
from tilewright.runtime.buffers import HOST, Buffer

ALIGNMENT = 256

Span = tuple[int, int]


@contextmanager
def on_host(arguments: Sequence[Argument], written: Sequence[Argument], stream: int) -> Iterator[list[Argument]]:
    """Lends device arrays to a back end that runs on the host. Afterwards, `written` is copied back."""
    copies = {span: np.empty(span[1] - span[0] + ALIGNMENT, np.uint8) for span in joined_bounds(arguments)}
    shifts = {span: aligned_shift(span[0], copy.ctypes.data) for span, copy in copies.items()}
    for (start, stop), shift in shifts.items():
        memory.copy_to_host(start + shift, start, stop - start, stream)

    def moved(buffer: Buffer) -> Buffer:
        return replace(buffer, address=shifted(buffer, shifts), device=HOST)

    yield mapped(arguments, moved)
    for buffer in (buffer for argument in written for buffer in argument.buffers if buffer.size):
        start, stop = buffer.bounds
        memory.copy_to_device(start, moved(buffer).bounds[0], stop - start, stream)


def joined_bounds(arguments: Sequence[Argument]) -> list[Span]:
    """The memory that the arrays lie in. Spans that only touch may be two allocations, so they stay apart."""
    joined: list[Span] = []
    for start, stop in sorted(b.bounds for argument in arguments for b in argument.buffers if b.size):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], stop))
        else:
            joined.append((start, stop))
    return joined


def aligned_shift(start: int, room: int) -> int:
    """How far to move a span into room that has ALIGNMENT bytes to spare."""
    return room - start + (start - room) % ALIGNMENT


def shifted(buffer: Buffer, shifts: dict[Span, int]) -> int:
    """The array's address after the move. An empty array lies in no span, and gets none."""
    moves = (shift for (start, stop), shift in shifts.items() if start <= buffer.address < stop)
    return buffer.address + next(moves) if buffer.size else 0


def mapped(arguments: Sequence[Argument], change: Callable[[Buffer], Buffer]) -> list[Argument]:
    def changed(argument: Argument) -> Argument:
        match argument.value:
            case Buffer() as buffer:
                return Argument(argument.name, change(buffer))
            case list(buffers):
                return Argument(argument.name, list(map(change, buffers)))
        return argument

    return list(map(changed, arguments))
