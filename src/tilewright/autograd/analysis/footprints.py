"""Which elements of an array each instance of an access touches, as a box, and how those boxes lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.autograd.analysis.inspector import Instances, Pattern
from tilewright.autograd.emitter import accessed_shape
from tilewright.autograd.ops import ElementAccess, TileAccess, view_of
from tilewright.ir.types import Shape
from tilewright.tile.ops import Access

_NARROW = 1 << 30
_ANYWHERE = 1 << 62
"""The extent of memory whose elements cannot be told apart: a list, or an array that is addressed in two ways."""


@dataclass(eq=False)
class Footprint:
    """For each instance that touches the array, a box from `low` up to `high`, with a row for each axis."""

    instances: Instances
    rows: np.ndarray
    """The instances that touch something."""
    extents: Shape
    low: np.ndarray
    high: np.ndarray
    origin: np.ndarray
    """Where each box would start if the array had no edges."""
    is_known: bool
    """Whether the address is known. Otherwise a box spans each axis whose index is not."""
    is_injective: bool
    """Whether no two elements of one tile have the same address."""
    is_dense: bool
    """Whether every element of every box is surely touched."""
    is_partial: bool
    """Whether an element of a tile may be masked, or fall outside the array."""

    @cached_property
    def blocks(self) -> np.ndarray:
        return self.instances.blocks[self.rows]

    @cached_property
    def cells(self) -> np.ndarray:
        return cells_of([self])

    @cached_property
    def leaders(self) -> np.ndarray:
        """The first box of each cell."""
        return np.unique(self.cells, return_index=True)[1]

    @property
    def touches_once(self) -> bool:
        """Whether no element is touched twice."""
        return self.is_injective and not self.instances.repeats and len(self.leaders) == len(self.rows)

    @cached_property
    def is_tiled(self) -> bool:
        """Whether any two instances touch either the same elements in the same order, or none in common."""
        if not (self.is_known and self.is_injective and self.instances.is_exact):
            return False
        leader = self.leaders[self.cells]
        return all(np.array_equal(side, side[:, leader]) for side in (self.low, self.high, self.origin))

    def distinct(self) -> "Footprint":
        """Of a tiled footprint, each tile once."""
        first = self.leaders
        return replace(
            self, rows=self.rows[first], low=self.low[:, first], high=self.high[:, first], origin=self.origin[:, first]
        )

    @property
    def touched(self) -> int:
        """How many elements are surely touched."""
        if not (self.is_dense and self.is_tiled):
            return 0
        return int(np.prod((self.high - self.low)[:, self.leaders], axis=0).sum())

    @property
    def covers(self) -> bool:
        return self.touched == math.prod(self.extents)


def footprint_of(access: Access, instances: Instances, is_opaque: bool = False) -> Footprint:
    view, count = view_of(access), len(instances)
    if is_opaque or view.array.is_list or (view.raw and view.sliced):
        low, high = np.zeros((1, count), np.int64), np.full((1, count), _ANYWHERE)
        return Footprint(instances, np.arange(count), (_ANYWHERE,), low, high, low, False, False, False, True)
    shape, strides = instances.inspector.layouts[view.array][0]
    extents = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides)),) if view.raw else shape
    patterns = dict(zip(view.order, index_patterns(access, instances)))
    cuts = dict(zip(view.sliced, zip(view.starts, view.stops)))
    low, high, origin = np.zeros((3, len(extents), count), np.int32 if max(extents, default=0) < _NARROW else np.int64)
    is_known, is_partial = True, isinstance(access, ElementAccess) and access.mask is not None
    is_masked = is_partial
    for axis, extent in enumerate(extents):
        start, stop = map(instances.column, cuts[axis]) if axis in cuts else (np.int64(0), np.int64(extent))
        pattern = patterns[axis]
        if pattern is None or start is None or stop is None:
            high[axis], is_known, is_partial = extent, False, True
            continue
        first = start + pattern.offset + pattern.tile.min()
        last = start + pattern.offset + pattern.tile.max() + 1
        origin[axis] = np.clip(first, -_NARROW, extent)
        low[axis], high[axis] = np.clip(np.maximum(first, start), 0, extent), np.clip(np.minimum(last, stop), 0, extent)
        is_partial |= bool(np.any(first < start) or np.any(last > stop))
    tiles = [pattern.tile for pattern in patterns.values() if pattern is not None]
    size, volume = math.prod(accessed_shape(access)), math.prod(int(np.ptp(tile)) + 1 for tile in tiles)
    is_injective = isinstance(access, TileAccess) or _distinct_points(tiles) == size
    is_dense = is_known and is_injective and instances.is_exact and size == volume and not is_masked
    rows = np.flatnonzero(np.all(low < high, axis=0))
    low, high, origin = (side[:, rows] if len(rows) < count else side for side in (low, high, origin))
    return Footprint(instances, rows, extents, low, high, origin, is_known, is_injective, is_dense, is_partial)


def index_patterns(access: Access, instances: Instances) -> list[Pattern | None]:
    if isinstance(access, ElementAccess):
        return [instances.pattern(index) for index in access.indices]
    assert isinstance(access, TileAccess)
    patterns: list[Pattern | None] = []
    for index, step, side in zip(access.index, access.steps, accessed_shape(access)):
        column = instances.column(index)
        patterns.append(None if column is None else Pattern(column.astype(np.int64) * step, np.arange(side)))
    return patterns


def _distinct_points(coordinates: Sequence[np.ndarray]) -> int:
    if not coordinates:
        return 1
    return int(labels_of([np.ravel(each) - each.min() for each in coordinates]).max()) + 1


def labels_of(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers the distinct rows of some columns of natural numbers, in lexicographic order and without gaps."""
    labels, bound = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        width = int(column.max(initial=0)) + 1
        if bound * width >= _ANYWHERE:
            labels, column = _compressed(labels), _compressed(column)
            bound, width = len(labels), len(labels)
        labels, bound = labels * width + column, bound * width
    return _compressed(labels)


def _compressed(numbers: np.ndarray) -> np.ndarray:
    """The rank of each natural number among the distinct ones. Where they are dense, that needs no sort."""
    if numbers.max(initial=0) > 4 * len(numbers):
        return np.unique(numbers, return_inverse=True)[1]
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def cells_of(footprints: Sequence[Footprint]) -> np.ndarray:
    """A label for each box of these footprints, in order. Boxes with different labels do not overlap.

    Along each axis, intervals that overlap are joined into runs; a cell is a run of each axis.
    """
    low = np.concatenate([each.low for each in footprints], axis=1)
    high = np.concatenate([each.high for each in footprints], axis=1)
    count = low.shape[1]
    runs = [np.zeros(count, np.int64)]
    for starts, stops in zip(low, high) if count else ():
        ranks = _compressed(np.concatenate([starts, stops]))
        starts, stops, points = ranks[:count], ranks[count:], ranks.max() + 2
        spanning = np.cumsum(np.bincount(starts + 1, minlength=points) - np.bincount(stops, minlength=points))
        runs.append(np.cumsum(spanning == 0)[starts])
    return labels_of(runs)


def blocks_are_apart(footprints: Sequence[Footprint]) -> bool:
    """Whether no element is touched by two blocks."""
    cells = footprints[0].cells if len(footprints) == 1 else cells_of(footprints)
    blocks = np.concatenate([each.blocks for each in footprints])
    owner = np.zeros(len(cells), np.int64)
    owner[cells] = blocks
    return bool(np.all(owner[cells] == blocks))


def touch_once(footprints: Sequence[Footprint]) -> bool:
    """Whether no element is touched twice by all of them together."""
    if not all(each.touches_once for each in footprints):
        return False
    return len(footprints) == 1 or np.bincount(cells_of(footprints)).max(initial=0) <= 1


def cover(footprints: Sequence[Footprint]) -> bool:
    """Whether accesses that touch no element twice surely touch them all."""
    return sum(each.touched for each in footprints) == math.prod(footprints[0].extents)


def blocks_surely_meet(first: Footprint, second: Footprint) -> bool:
    """Whether one block touches, with `first`, an element that another touches with `second`.

    It tries pairs of boxes that are neighbours in a cell, so it may miss a meeting but never invents one.
    """
    if not (first.is_dense and second.is_dense and len(first.rows) and len(second.rows)):
        return False
    low, high = (np.concatenate(sides, axis=1) for sides in ((first.low, second.low), (first.high, second.high)))
    blocks = np.concatenate([first.blocks, second.blocks])
    order = np.lexsort((*low[::-1], cells_of([first, second])))
    one, other = order[:-1], order[1:]
    overlaps = np.all((low[:, one] < high[:, other]) & (low[:, other] < high[:, one]), axis=0)
    is_mixed = (one < len(first.rows)) != (other < len(first.rows))
    return bool(np.any(overlaps & is_mixed & (blocks[one] != blocks[other])))
