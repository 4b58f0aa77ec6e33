"""The lists of instances that the blocks of a kernel work through, as arithmetic where possible and else as tables.

Each integer that the work needs is `first[block] + offsets[step]`. A matmul's or a causal attention's come out as
plain ranges, and only an irregular index map needs an entry for every instance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.passes.peeling import at_ends
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.core.dtypes import int32
from tilewright.ir.nodes import Value
from tilewright.tile.ops import BlockId

_GRID_AXES = 3
_LARGEST_RATIO = 16
_MOST_BLOCKS_ON_LATER_AXES = 65535

Columns = dict[Value, np.ndarray]
"""For some scalars, the value in each instance."""


class Switch(NamedTuple):
    """A condition that is `early` at the start of each list, and changes sides at one or two steps of each."""

    early: bool
    turns: tuple[np.ndarray, ...]

    def test(self, emitter: Emitter, index: Value, turns: Sequence[Value]) -> tuple[Value, list[Value]]:
        """The condition, from the indices at which it turns; and the test for `peel_ends`, if it has one."""
        if len(turns) == 1:
            return emitter.apply("lt", index, turns[0]) if self.early else emitter.apply("le", turns[0], index), []
        ends = at_ends(emitter, index, *turns)
        return ends if self.early else emitter.apply("not", ends), [ends]


@dataclass(frozen=True)
class Lists:
    """Instances, sorted into one list for each point of a space. The last axis of the space varies fastest."""

    space: tuple[int, ...]
    members: np.ndarray
    """The lists, one after another."""
    counts: np.ndarray

    @staticmethod
    def of(points: np.ndarray, space: tuple[int, ...], within: Sequence[np.ndarray] = ()) -> "Lists":
        """`points` has each instance's point. A list is sorted by the columns `within`, the last one first."""
        members = np.lexsort((*within, points)) if within else np.argsort(points, kind="stable")
        return Lists(space, members, np.bincount(points, minlength=math.prod(space)))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def steps(self) -> np.ndarray:
        """The position of each member in its list."""
        return np.arange(len(self.members)) - np.repeat(self.starts, self.counts)

    def firsts(self, column: np.ndarray) -> np.ndarray:
        return column[self.members[self.starts]]

    def offsets(self, column: np.ndarray) -> np.ndarray | None:
        """How far a column is from its first value at each step, if that is the same in every list."""
        offsets = column[self.members] - np.repeat(self.firsts(column), self.counts)
        longest = self.counts.argmax()
        common = offsets[self.starts[longest] :][: self.counts[longest]]
        return common if np.array_equal(offsets, common[self.steps]) else None

    def switch(self, condition: np.ndarray) -> Switch | None:
        """The simplest that describes a condition."""
        lists, found = np.repeat(np.arange(len(self.counts)), self.counts), []
        for early in (True, False):
            is_turned = condition[self.members] != early
            first = self.counts.copy()
            np.minimum.at(first, lists[is_turned], self.steps[is_turned])
            second = first + np.bincount(lists[is_turned], minlength=len(first))
            if np.array_equal(is_turned, (first[lists] <= self.steps) & (self.steps < second[lists])):
                found.append(Switch(early, (first,) if np.array_equal(second, self.counts) else (first, second)))
        return min(found, key=lambda each: len(each.turns), default=None)


def locate(
    emitter: Emitter, space: tuple[int, ...], names: Sequence[str], workspace: Workspace
) -> tuple[tuple[int, ...], list[Value]]:
    """A grid for a space, and this block's point in it. The slowest axes share the grid's last one."""
    sides = space[::-1]
    own = min(len(sides), _GRID_AXES) - 1
    if max((*sides[1:own], math.prod(sides[own:]))) > _MOST_BLOCKS_ON_LATER_AXES:
        own = 0
    point = [emitter.value(BlockId(axis), int32) for axis in range(own)]
    rest = emitter.value(BlockId(own), int32)
    for side, name in zip(sides[own:-1], names[::-1][own:]):
        extent = emitter.scalar(workspace.constant(f"{name}_count", side))
        point.append(emitter.apply("mod", rest, extent))
        rest = emitter.apply("floordiv", rest, extent)
    point = [rest, *point[::-1]]
    for coordinate, name in zip(point, names):
        coordinate.name = name
    return (*sides[:own], math.prod(sides[own:])), point


class ListReader:
    """Emits the code by which a block finds its list."""

    def __init__(self, emitter: Emitter, lists: Lists, point: Sequence[Value], workspace: Workspace) -> None:
        self.emitter, self.lists, self.point, self.workspace = emitter, lists, point, workspace
        self._per_list: dict[bytes, Value] = {}

    def per_list(self, numbers: np.ndarray, name: str) -> Value:
        """This block's entry of an array with one for each list."""
        key = numbers.astype(np.int64).tobytes()
        if key not in self._per_list:
            self._per_list[key] = self._fit(numbers.reshape(self.lists.space), name)
        return self._per_list[key]

    def _fit(self, table: np.ndarray, name: str) -> Value:
        """An affine function of the block's point, if one gives the table; else a load."""
        emitter = self.emitter
        axes = [axis for axis in range(table.ndim) if np.ptp(table, axis=axis).any()]
        table = table[tuple(slice(None) if axis in axes else 0 for axis in range(table.ndim))]
        slopes = [np.unique(np.diff(table, axis=axis)) for axis in range(table.ndim)]
        point = [self.point[axis] for axis in axes]
        if any(len(slope) > 1 for slope in slopes):
            value = emitter.reshape(
                emitter.read(self.workspace.table(f"{name}_table", table), point, (1,) * len(axes)), ()
            )
            value.name = name
            return value
        value = emitter.constant(0, int32)
        for coordinate, (slope,) in zip(point, slopes):
            value = emitter.apply(
                "add", value, emitter.apply("mul", coordinate, self.number(int(slope), f"{name}_stride"))
            )
        origin = int(table.flat[0])
        return emitter.apply("add", value, emitter.scalar(self.workspace.constant(name, origin))) if origin else value

    def number(self, number: int, name: str) -> Value:
        """A small power of two comes from the tiles' sides, and is compiled in. Others may change with the shapes."""
        if abs(number) <= _LARGEST_RATIO and abs(number).bit_count() == 1:
            return self.emitter.constant(number, int32)
        return self.emitter.scalar(self.workspace.constant(name, number))

    def at_step(self, column: np.ndarray, first: Value, step: Value, name: str) -> Value:
        """A column's value at a step of this block's list. `first` is that at step 0."""
        emitter, lists = self.emitter, self.lists
        offsets = lists.offsets(column)
        if offsets is None:
            entry = emitter.apply("add", self._fit(lists.starts.reshape(lists.space), f"{name}_start"), step)
            return self._entry(column[lists.members], entry, name)
        return emitter.apply("add", first, self._offset(offsets, step, name))

    def _offset(self, offsets: np.ndarray, step: Value, name: str) -> Value:
        """Tries `step // run % period * stride`, which is how a loop of a nest moves."""
        emitter, steps = self.emitter, np.arange(len(offsets))
        if not offsets.any():
            return emitter.constant(0, int32)
        run = int(np.flatnonzero(offsets)[0])
        stride, returns = int(offsets[run]), np.flatnonzero(offsets[run:] == 0)
        period = (run + int(returns[0])) // run if len(returns) else len(offsets)
        if not np.array_equal(offsets, steps // run % period * stride):
            return self._entry(offsets, step, name)
        offset = emitter.apply("floordiv", step, run)
        if len(returns):
            offset = emitter.apply("mod", offset, period)
        return emitter.apply("mul", offset, self.number(stride, f"{name}_stride"))

    def _entry(self, table: np.ndarray, position: Value, name: str) -> Value:
        return self.emitter.reshape(
            self.emitter.read(self.workspace.table(f"{name}_list", table), [position], (1,)), ()
        )


class Cursor:
    """A loop over this block's list, from `start` to `stop`. Its index is one of the columns, if one counts up."""

    def __init__(self, reader: ListReader, columns: Columns, switches: dict[Value, Switch], swept: int | None) -> None:
        """Lists that sweep an axis of the forward grid are as long as that is, whatever its length."""
        lists = reader.lists
        self.reader, self.columns, self.switches = reader, columns, switches
        self.firsts = {root: reader.per_list(lists.firsts(columns[root]), f"first_{root.name}") for root in columns}
        steps = np.arange(lists.counts.max())
        counters = (root for root in columns if len(steps) > 1 and _equal(lists.offsets(columns[root]), steps))
        self.counter = next(counters, None)
        self.name = self.counter.name if self.counter else "step"
        starts = lists.firsts(columns[self.counter]) if self.counter else np.zeros_like(lists.counts)
        self.start = reader.per_list(starts, f"first_{self.name}")
        if swept is None:
            self.stop = reader.per_list(starts + lists.counts, f"stop_{self.name}")
        else:
            blocks = reader.emitter.scalar(reader.workspace.forward_blocks(swept))
            self.stop = reader.emitter.apply("add", self.start, blocks)
        self.turns = {
            key: [reader.per_list(starts + steps, f"turn_{self.name}") for steps in each.turns]
            for key, each in switches.items()
        }
        self.tests: list[Value] = []
        """For `peel_ends`."""

    def at_first(self) -> dict[Value, Value]:
        return self.firsts | self._conditions(self.start)

    def at(self, index: Value) -> dict[Value, Value]:
        """The value of each column and condition, in the iteration with this index."""
        index.name = self.name
        step = self.reader.emitter.apply("sub", index, self.start)
        values = {self.counter: index} if self.counter else {}
        for root, column in self.columns.items():
            equal = next((values[other] for other in values if _equal(self.columns[other], column)), None)
            values[root] = equal or self.reader.at_step(column, self.firsts[root], step, root.name)
            values[root].name = values[root].name or root.name
        return values | self._conditions(index)

    def _conditions(self, index: Value) -> dict[Value, Value]:
        conditions = {}
        for key, switch in self.switches.items():
            conditions[key], tests = switch.test(self.reader.emitter, index, self.turns[key])
            self.tests += tests
        return conditions


def _equal(first: np.ndarray | None, second: np.ndarray) -> bool:
    return first is not None and np.array_equal(first, second)
