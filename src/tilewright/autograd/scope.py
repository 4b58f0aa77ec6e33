"""Which launches a plan serves.

A plan is derived for one launch, but depends on only some of its numbers: the grid, the arrays' extents and strides,
and the integer arguments. Those are fixed. A *batch* is an axis of the grid that may have any length, because each
block along it does the same to its own slab of the arrays. `analysis.batches` finds them.

Scopes are drawn so that a launch gets the same kernels, and so the same bits, whichever launch came first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Dimension(NamedTuple):
    """Names one of a launch's numbers."""

    attribute: str
    """`grid`, an integer argument's `value`, an array's `shape` or `strides`, or a list's `length`."""
    argument: str = ""
    axis: int = 0
    item: int = 0


Numbers = Mapping[Dimension, Any]
"""A launch's numbers. Under `torch.compile` they may be symbolic, and comparing one then adds a guard to the graph."""


class Given(int):
    """A number of the launch that is being differentiated. Where a plan holds one, another launch puts its own."""

    dimension: Dimension

    def __new__(cls, number: int, dimension: Dimension) -> Self:
        given = super().__new__(cls, number)
        given.dimension = dimension
        return given


class Slab(NamedTuple):
    """Block `i` of a batch stays between `i * side` and `(i + 1) * side` along this extent of an array."""

    extent: Dimension
    side: int
    is_whole: bool | None
    """Whether the last slab must be as thick as the others, or must be thinner. None if the plan is the same."""

    def fits(self, blocks: int, numbers: Numbers) -> bool:
        extent = numbers[self.extent]
        if self.is_whole or self.side == 1:
            return bool(extent == blocks * self.side)
        last = extent - (blocks - 1) * self.side
        return bool(0 < last <= self.side if self.is_whole is None else 0 < last < self.side)


@dataclass(frozen=True)
class Batch:
    axis: int
    slabs: tuple[Slab, ...]
    least: int = 1
    most: int | None = None
    """Beyond these numbers of blocks, a sum over them is split into other shares."""

    def admits(self, numbers: Numbers) -> bool:
        blocks = numbers[Dimension("grid", axis=self.axis)]
        is_in_range = self.least <= blocks and (self.most is None or blocks <= self.most)
        return is_in_range and all(slab.fits(blocks, numbers) for slab in self.slabs)


@dataclass(frozen=True)
class Scope:
    fixed: Mapping[Dimension, int]
    batches: tuple[Batch, ...] = ()
    enlarged: Numbers | None = None
    """The launch with longer batches, if the plan for that may have a wider scope."""

    def admits(self, numbers: Numbers) -> bool:
        agrees = all(numbers.get(dimension) == number for dimension, number in self.fixed.items())
        return agrees and all(batch.admits(numbers) for batch in self.batches)
