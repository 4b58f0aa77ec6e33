"""The inspector: runs a program's integer arithmetic on the host, for all blocks and iterations at once.

An index map may be a swizzle, a causal bound or a stride over the grid. Nothing here inverts one. The map is
evaluated with NumPy instead, and questions about it become sorting and counting, as in the inspector-executor
method for sparse loops. What depends on an array's contents, or on a float, is unknown.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.autograd.ops import Array, Known, Scalar, Size
from tilewright.autograd.scope import Dimension, Given, Numbers
from tilewright.autograd.structure import Path
from tilewright.ir import numerics
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Shape
from tilewright.tile.ops import Assume, BlockId, Broadcast, Iota, NumBlocks, Permute, Reshape

MOST_INSTANCES = 1 << 24
"""Listing this many takes most of a minute and some gigabytes. A loop with more counts as one of unknown length."""

Column = np.ndarray
"""A number for each instance, or a 0-D array for all of them."""


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]


class Inspector:
    """Knows one launch's grid, shapes and integers."""

    def __init__(
        self, grid: tuple[int, int, int], layouts: Mapping[Array, list[Layout]], integers: Mapping[str, int]
    ) -> None:
        self.grid = grid
        self.layouts = layouts
        self.integers = dict(integers)
        self.consulted: dict[str, int] = {}
        """The integers that some answer depends on. A launch that differs in others can share the answers."""
        self._instances: dict[Block, Instances] = {}
        self._blocks = Instances(self, None, np.arange(math.prod(grid)), {})

    @staticmethod
    def of(parameters: Sequence[Array | str], numbers: Numbers) -> "Inspector":
        """Its grid and its layouts are made of Givens, which a plan may hold on to."""

        def given(attribute: str, argument: str, count: int, item: int = 0) -> tuple[Any, ...]:
            dimensions = [Dimension(attribute, argument, axis, item) for axis in range(count)]
            return tuple(Given(numbers[dimension], dimension) for dimension in dimensions)

        layouts = {
            each: [
                Layout(given("shape", each.name, each.ndim, item), given("strides", each.name, each.ndim, item))
                for item in range(numbers.get(Dimension("length", each.name), 1))
            ]
            for each in parameters
            if isinstance(each, Array)
        }
        integers = {each.argument: number for each, number in numbers.items() if each.attribute == "value"}
        return Inspector(given("grid", "", 3), layouts, integers)

    def shape_of(self, array: Array) -> Shape:
        return self.layouts[array][0].shape

    def instances(self, path: Path) -> "Instances":
        """Every execution of the place at the end of the path."""
        if not path:
            return self._blocks
        op, region = path[-1]
        if region not in self._instances:
            self._instances[region] = self.instances(path[:-1]).entering(op, region)
        return self._instances[region]

    def integer(self, name: str) -> int | None:
        if name in self.integers:
            self.consulted[name] = self.integers[name]
        return self.integers.get(name)


@dataclass(frozen=True)
class Pattern:
    """A tile of integers that is the same in every instance, but for an offset."""

    offset: Column
    tile: np.ndarray


class Instances:
    """The executions of one place in a program, ordered by block and then by iteration.

    `rows` says which of the parent's instances each one lies in; at the top, which block it is.
    """

    def __init__(
        self, inspector: Inspector, parent: "Instances | None", rows: np.ndarray, bound: dict[Value, Column | None]
    ) -> None:
        self.inspector, self.parent, self.rows, self.bound = inspector, parent, rows, bound
        self.is_exact: bool = parent.is_exact if parent else True
        """Whether all of them do happen, each once."""
        self.repeats: bool = parent.repeats if parent else False
        """Whether each stands for an unknown number of iterations."""
        self._columns: dict[Value, Column | None] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def blocks(self) -> np.ndarray:
        """The number of each instance's block, counting along the grid's first axis first."""
        return self.rows if self.parent is None else self.parent.blocks[self.rows]

    def coordinates(self, axis: int) -> np.ndarray:
        """Each instance's `ct.bid(axis)`."""
        grid = self.inspector.grid
        return self.blocks // math.prod(grid[:axis]) % grid[axis]

    def entering(self, op: Op, region: Block) -> "Instances":
        everyone = np.arange(len(self))
        if isinstance(op, If) and (condition := self.column(op.condition)) is not None:
            taken = np.broadcast_to(condition == (region is op.then), everyone.shape)
            return Instances(self.inspector, self, everyone[taken], {})
        counts = self.iteration_counts(op) if isinstance(op, For) else None
        if isinstance(op, For) and counts is not None and counts.sum() <= MOST_INSTANCES:
            rows = np.repeat(everyone, counts)
            iteration = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
            start, step = (self.filled(bound)[rows] for bound in (op.start, op.step))
            index = (start + iteration * step).astype(start.dtype)
            return Instances(self.inspector, self, rows, {op.index: index})
        inner = Instances(self.inspector, self, everyone, {})
        inner.is_exact = False
        inner.repeats |= not isinstance(op, If)
        return inner

    def counting(self, index: Value, count: int) -> "Instances":
        """Those of a loop's body, if its index took every value below `count`."""
        indices = np.tile(np.arange(count, dtype=numerics.host_dtype(index.dtype)), len(self))
        return Instances(self.inspector, self, np.arange(len(self)).repeat(count), {index: indices})

    def iteration_counts(self, loop: For) -> np.ndarray | None:
        if any(self.column(bound) is None for bound in (loop.start, loop.stop, loop.step)):
            return None
        start, stop, step = (self.filled(bound).astype(np.int64) for bound in (loop.start, loop.stop, loop.step))
        return np.maximum(-((start - stop) // np.maximum(step, 1)), 0)

    # ---- Scalars

    def column(self, value: Value) -> Column | None:
        """The value of an integer or bool scalar, if it is known."""
        if value not in self._columns:
            self._columns[value] = None if value.shape or value.dtype.is_float else self._evaluate(value)
        return self._columns[value]

    def filled(self, value: Value) -> np.ndarray:
        """A known scalar, with an entry for each instance."""
        column = self.column(value)
        assert column is not None
        return np.broadcast_to(column, (len(self),))

    def _evaluate(self, value: Value) -> Column | None:
        op, grid = value.op, self.inspector.grid
        number: bool | int | float | None = None
        match op:
            case None:
                return self._argument(value)
            case BlockId(axis=axis):
                return self.coordinates(axis).astype(np.int32)
            case Assume(source=source) | Known(source=source):
                return self.column(source)
            case If():
                at = op.results.index(value)
                return _computed(
                    op, [self.column(v) for v in (op.condition, op.then.yielded[at], op.otherwise.yielded[at])]
                )
            case Elementwise() | Select() | Cast():
                return _computed(op, [self.column(operand) for operand in op.operands()])
            case Constant():
                number = op.value
            case NumBlocks(axis=axis):
                number = grid[axis]
            case Scalar(name=name):
                number = self.inspector.integer(name)
            case Size(item=None):
                layouts = self.inspector.layouts[op.array]
                number = len(layouts) if op.attribute == "length" else getattr(layouts[0], op.attribute)[op.axis]
        return None if number is None else numerics.constant(number, value.dtype)

    def _argument(self, value: Value) -> Column | None:
        if value in self.bound or self.parent is None:
            return self.bound.get(value)
        outer = self.parent._argument(value)
        return None if outer is None else outer[self.rows]

    # ---- Tiles of indices

    def pattern(self, value: Value) -> Pattern | None:
        """An integer tile as a pattern, if it is one."""
        zero, op = np.zeros((), np.int64), value.op
        if not value.dtype.is_integer:
            return None
        if not value.shape:
            column = self.column(value)
            if column is None:
                return None
            return Pattern(column.astype(np.int64), zero) if column.ndim else Pattern(zero, column.astype(np.int64))
        if isinstance(op, Constant):
            return Pattern(zero, np.broadcast_to(np.int64(op.value), value.shape))
        if isinstance(op, Iota):
            return Pattern(zero, np.arange(value.size))
        if not isinstance(op, Broadcast | Reshape | Permute | Cast | Elementwise) or value.dtype.bitwidth < 32:
            return None
        parts = [part for operand in op.operands() if (part := self.pattern(operand))]
        if len(parts) < len([*op.operands()]):
            return None
        if isinstance(op, Elementwise):
            return _combined(op, parts)
        return Pattern(parts[0].offset, rearranged(op, parts[0].tile))


def rearranged(op: Op, tile: np.ndarray) -> np.ndarray:
    """What a broadcast, a reshape or a permutation makes of an array. Any other operation leaves it."""
    if isinstance(op, Broadcast):
        return np.broadcast_to(tile, op.result.shape)
    if isinstance(op, Reshape):
        return tile.reshape(op.result.shape)
    return tile.transpose(op.axes) if isinstance(op, Permute) else tile


def _computed(op: Op, operands: list[Column | None]) -> Column | None:
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands):
        return None
    if isinstance(op, Elementwise):
        return numerics.elementwise(op.function, known, op.args[0].dtype)
    if isinstance(op, Cast):
        return numerics.cast(known[0], op.source.dtype, op.result.dtype)
    return np.where(*known)


def _combined(op: Elementwise, parts: list[Pattern]) -> Pattern | None:
    if op.function in ("add", "sub"):
        sign = 1 if op.function == "add" else -1
        return Pattern(parts[0].offset + sign * parts[1].offset, parts[0].tile + sign * parts[1].tile)
    if not any(part.offset.ndim for part in parts):
        dtype = op.result.dtype
        tiles = [(part.offset + part.tile).astype(numerics.host_dtype(dtype)) for part in parts]
        return Pattern(np.zeros((), np.int64), numerics.elementwise(op.function, tiles, dtype).astype(np.int64))
    if op.function == "mul":
        for varying, fixed in (parts, parts[::-1]):
            if not fixed.offset.ndim and np.ptp(fixed.tile) == 0:
                factor = fixed.offset + fixed.tile.flat[0]
                return Pattern(varying.offset * factor, varying.tile * factor)
    return None
