"""Recording accesses as rectangles. An array is drawn as planes, each with its last axis across."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.interp.accesses import Indexed, Tiled, footprint
from tilewright.backends.interp.state import Argument, Frame, Launch, Observer
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.tile.ops import Access

MOST_LAUNCHES = 32
MOST_RECTANGLES = 100_000
"""For each launch. With the limit on launches, it keeps a page small enough to open."""


@dataclass(frozen=True)
class Touch:
    """What one operation of one block reached."""

    block: Grid
    op: Access
    array: Argument
    rectangles: list[list[int]]  # row, column, height, width; the rows are counted on through the planes


def drawing_order(shape: Sequence[int]) -> list[int]:
    """The axes that choose a plane, then the one that runs down, and last the one that runs across.

    The longest of the leading axes runs down, which makes the fewest planes.
    """
    *leading, across = range(max(len(shape), 1))
    if not leading:
        return [across]
    down = max(reversed(leading), key=lambda axis: shape[axis])
    return [*(axis for axis in leading if axis != down), down, across]


class Recorder(Observer):
    def __init__(self, launch: Launch) -> None:
        self.function, self.grid, self.arrays = launch.function, launch.grid, launch.arguments
        self.touches: list[Touch] = []
        self.room = MOST_RECTANGLES

    def after(self, frame: Frame, op: Op) -> None:
        if self.room > 0 and isinstance(op, Tiled | Indexed) and (array := frame.launch.owner(frame[op.view])):
            index, is_element = array.indices_at(footprint(op, frame)[1])
            if is_element.any():
                shape = array.window.extents or (1,)
                index, order = index or [is_element * 0], drawing_order(shape)
                numbers = np.ravel_multi_index([index[at][is_element] for at in order], [shape[at] for at in order])
                self.touches.append(Touch(frame.block, op, array, _rectangles(np.unique(numbers), shape[-1])))
                self.room -= len(self.touches[-1].rectangles)


def _rectangles(numbers: Array, width: int) -> list[list[int]]:
    """Joins ascending element numbers into runs along a row, and equal runs on adjacent rows."""
    starts = np.flatnonzero((np.diff(numbers, prepend=-2) != 1) | (numbers % width == 0))
    runs = np.stack([*np.divmod(numbers[starts], width), np.diff(starts, append=numbers.size)])
    runs = runs[:, np.lexsort(runs)]
    tops = np.flatnonzero((np.diff(runs, prepend=-2).T != [1, 0, 0]).any(axis=1))
    rows, columns, lengths = runs[:, tops]
    return np.stack([rows, columns, np.diff(tops, append=starts.size), lengths], axis=1).tolist()


@dataclass
class Trace:
    launches: list[Recorder] = field(default_factory=list)
    left_out: int = 0


_open: list[Trace] = []


@contextmanager
def recording() -> Iterator[Trace]:
    """Records the interpreter's launches, from any thread."""
    _open.append(trace := Trace())
    try:
        yield trace
    finally:
        _open.pop()


def observers(launch: Launch) -> list[Observer]:
    """A recorder for this launch, if one is wanted."""
    if not _open:
        return []
    trace = _open[-1]
    if len(trace.launches) == MOST_LAUNCHES:
        trace.left_out += 1
        return []
    trace.launches.append(recorder := Recorder(launch))
    return [recorder]
