"""The state of a kernel that is being generated, and the choices that all of its statements make."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fuzz.arrays import Array
from fuzz.program import Argument, Statement, names_in
from fuzz.values import FLOATS, FP8, INTEGERS, Shape, Tile, small_range, tuple_text
from tilewright.core import dtypes as dt
from tilewright.core.dtypes import DType

T = TypeVar("T")
Move = Callable[["Writer"], Tile | None]

FULL_GRIDS = [(133,), (264,), (397,), (529,), (23, 17), (9, 5, 7)]

MOVES: dict[Move, float] = {}
"""Each way to go on, with its weight. A move writes statements, and may return a tile to be named."""


def move(weight: float) -> Callable[[Move], Move]:
    def register(function: Move) -> Move:
        MOVES[function] = weight
        return function

    return register


@dataclass(frozen=True)
class Memory:
    """An array as a kernel sees it, and the range of its elements."""

    text: str
    dtype: DType
    shape: Shape
    low: int
    high: int

    def __str__(self) -> str:
        return self.text


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            number //= factor
            yield factor


class Writer(random.Random):
    def __init__(self, seed: int, full: bool = False) -> None:
        """A `full` kernel has more blocks than a GPU has multiprocessors, and loops that go round a pipeline."""
        super().__init__(seed)
        self.grid = self.choice([(1,), (1,), (2,), (3,), (5,), (2, 2), (1, 3), (2, 1, 2), (7,)])
        self.strides_the_grid = self.chance(0.12)  # each block of the grid then does the work of several
        self.blocks = self.randint(1, 6) if self.strides_the_grid else math.prod(self.grid)
        self.largest = self.choice([16, 64, 256, 256, 1024, 1024, 4096, 1 << 14])
        self.is_full = full
        if full:
            self.grid = self.choice(FULL_GRIDS)
            self.blocks = math.prod(self.grid) + self.strides_the_grid * self.randrange(200)
            self.largest = min(self.largest, 4096)
        self.has_any_sides = self.chance(0.5)  # or else only powers of two
        self.is_tidy = self.chance(0.4)  # its arrays are aligned, as the fastest paths need
        self.favourite = self.choice([dt.float32, dt.float32, dt.float16, dt.bfloat16, dt.int32, *INTEGERS[::3]])
        # Each kernel leaves some moves out, so that the others meet each other more often.
        self.weights = [weight * self.choice([0.02, 1, 1, 3]) for weight in MOVES.values()]
        self.arguments: dict[str, Argument] = {}
        self.annotations: dict[str, str] = {}
        self.statements: list[Statement] = []
        self.visible = [Tile("b", dt.int32, (), 0, self.blocks - 1)]
        self.scratches: list[list[Memory]] = []  # groups of arrays that alias, private to a block
        self.launches = 1
        self.dependent = self.waits = False  # as in Program
        self.depth = 0
        self.repeats = 1  # the most times that a statement here runs in one block
        self._numbers = itertools.count(1)
        self._mentioned: set[str] = set()

    # ---- Choices

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def mostly(self, usual: T, *others: T) -> T:
        return self.choice(others) if self.chance(0.25) else usual

    def dtype(self) -> DType:
        return self.favourite if self.chance(0.5) else self.choice([*INTEGERS, *FLOATS * 2, *FP8, dt.bool_])

    def side(self, largest: int) -> int:
        return self.near(self.power_of_two(largest))

    def power_of_two(self, largest: int) -> int:
        return 1 << self.randrange(max(largest, 1).bit_length())

    def near(self, power: int) -> int:
        """A side that is padded to this power of two: itself, an odd multiple of a smaller one, or anything."""
        if not self.has_any_sides or power < 4 or self.chance(0.3):
            return power
        unit = max(power // self.choice([4, 4, 8, 16, power]), 1)
        return self.randrange(power // 2 + unit, power, unit)

    def shape(self, size: int | None = None, rank: int | None = None) -> Shape:
        """A shape of exactly `size` elements, if that is given."""
        sides = [1] * (rank or self.choice([1, 2, 2, 2, 3, self.mostly(4, 5, 6)]))
        for factor in _prime_factors(size or max(self.power_of_two(self.largest), self.power_of_two(self.largest))):
            sides[self.randrange(len(sides))] *= factor
        return tuple(sides if size else map(self.near, sides))

    def permutation(self, count: int) -> tuple[int, ...]:
        return tuple(self.sample(range(count), count))

    def extent(self, side: int, tiles: int) -> int:
        """A length that takes so many tiles, the last of them often in part."""
        missing = self.choice([0, 0, self.randrange(0, side, 16 if self.is_tidy else 1), self.randrange(0, side, 8)])
        return side * tiles - missing

    def tile(self) -> Tile:
        """A variable, most likely a recent one, so that operations form chains."""
        tiles = [tile for tile in self.visible if tile.shape]
        if not tiles:
            return self.define(self.fresh(self.shape(), self.dtype()))
        return tiles[-1] if self.chance(0.6) else self.choice(tiles)

    def partner(self, shape: Shape, dtype: DType, broadcasts: bool = False) -> Tile:
        """An operand of this shape, or with `broadcasts`, of one that broadcasts to it."""
        if broadcasts and self.chance(0.4):
            shape = tuple(self.choice([1, side]) for side in shape)[self.mostly(0, len(shape), 1) :]
        if not shape:
            return self.scalar().to(dtype)
        fitting = [tile for tile in self.visible if tile.shape and tile.size == math.prod(shape)]
        if fitting and self.chance(0.75):
            return self.choice(fitting).reshaped(shape).to(dtype)
        return self.define(self.fresh(shape, dtype))

    def scalar(self) -> Tile:
        """An int32 that is small, and not known until the kernel runs."""
        if self.chance(0.25):
            value = self.choice([0, 1, 1, 2, 3, 16])
            return Tile(self.argument("n", value), dt.int32, (), value, value)
        return self.choice([tile for tile in self.visible if not tile.shape]).within(-99, 99).to(dt.int32)

    def index(self, count: int) -> str:
        """A scalar from 0 to `count - 1`."""
        if self.chance(0.7 if count == 1 else 0.25):
            return str(self.randrange(count))
        scalar = self.scalar()
        return scalar.text if 0 <= scalar.low <= scalar.high < count else f"{scalar} % {count}"

    def condition(self) -> str:
        scalar = self.scalar()
        relation = self.choice(["<", "<=", "==", "!=", ">", ">="])
        test = f"{scalar} {relation} {self.mostly(str(self.randint(scalar.low, scalar.high)), self.scalar().text)}"
        return f"{test} {self.choice(['and', 'or', 'and not'])} {self.condition()}" if self.chance(0.2) else test

    def mask(self, shape: Shape) -> Tile:
        tile = self.partner(shape, self.dtype(), broadcasts=True).numeric().within(-99, 99)
        text = f"({tile} {self.choice(['<', '>=', '!='])} {self.randint(tile.low, tile.high)})"
        return Tile(text, dt.bool_, tile.shape, 0, 1)

    # ---- Arguments

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def argument(self, prefix: str, value: Argument) -> str:
        name = self.name(prefix)
        self.arguments[name] = value
        if isinstance(value, Array) and self.chance(0.05):
            self.annotations[name] = "ct.IndexedWithInt64"
        return name

    def layout(self, dtype: DType, shape: Shape, values: tuple[int, int] | None, read_only: bool = False) -> Array:
        """An array in a buffer of its own: dense, or padded, permuted, stepped, reversed or misaligned."""
        is_plain = self.is_tidy or self.chance(0.15)
        inner_first = self.permutation(len(shape)) if not is_plain and self.chance(0.3) else range(len(shape))[::-1]
        strides, offset = [0] * len(shape), 0 if is_plain else self.mostly(0, 1, 2, 3, 8)
        stride = 1 if is_plain or self.chance(0.85) else self.choice([2, 3])
        for axis in inner_first:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
            stride += -stride % 8 * self.is_tidy if is_plain else self.choice([0, 1, -stride % 16, -stride % 16])
            if not is_plain and self.chance(0.08):
                offset += strides[axis] * max(shape[axis] - 1, 0)
                strides[axis] *= 0 if read_only and self.chance(0.5) else -1
        return Array(self.name("m"), dtype.name, shape, tuple(strides), offset, values)

    def memory(self, array: Array) -> Memory:
        return Memory(self.argument("a", array), dt.named(array.dtype), array.shape, *(array.values or (0, 0)))

    def input(self, dtype: DType, shape: Shape, values: tuple[int, int] | None = None) -> Memory:
        return self.memory(self.layout(dtype, shape, values or small_range(dtype), read_only=True))

    def output(self, dtype: DType, shape: Shape, tolerance: float = 0.0) -> Memory:
        return self.memory(replace(self.layout(dtype, shape, small_range(dtype, 2)), tolerance=tolerance))

    # ---- Statements

    def write(self, text: str, defines: str = "", **details: Any) -> None:
        self._mentioned |= names_in(text) - {defines}
        self.statements.append(Statement(text, defines, **details))

    def fresh(self, shape: Shape, dtype: DType, values: tuple[int, int] | None = None) -> Tile:
        """A plain load from an array of its own."""
        array = self.input(dtype, shape or (1,), values)
        text = f"ct.load({array}, {(0,) * len(array.shape)}, {shape})"
        return Tile(text, dtype, shape, array.low, array.high)

    def define(self, tile: Tile, stand_ins: bool = True) -> Tile:
        """Names `tile`. For shrinking, it notes simpler tiles in the same range, and how to store it."""
        name = self.name("v")
        alike = [it for it in self.visible if (it.dtype, it.shape) == (tile.dtype, tile.shape) and stand_ins]
        simpler = [it for it in alike if tile.low <= it.low and it.high <= tile.high and it.text in names_in(tile.text)]
        middle = min(max(tile.low, 0), tile.high)
        if stand_ins and abs(middle) < 2**62:
            simpler.append(self.fresh(tile.shape, tile.dtype, (max(tile.low, middle - 4), min(tile.high, middle + 4))))
        variable = replace(tile, text=name)
        lines = tuple(f"{name} = {it}" for it in simpler)
        self.write(f"{name} = {tile}", defines=name, simpler=lines, probe=self.storing(variable))
        self.visible.append(variable)
        return variable

    def storing(self, tile: Tile, tolerance: float = 0.0) -> str:
        """A line that stores `tile` in an array of its own, beside the other blocks' tiles."""
        if not tile.shape:
            return f"ct.store({self.output(tile.dtype, (self.blocks,), tolerance)}, (b,), {tile})"
        axis, order = self.randrange(tile.rank), self.mostly(tuple(range(tile.rank)), self.permutation(tile.rank))
        extents = [self.extent(side, self.blocks if at == axis else 1) for at, side in enumerate(tile.shape)]
        array = self.output(tile.dtype, tuple(extents[order.index(at)] for at in range(tile.rank)), tolerance)
        index = tuple_text(["b" if at == axis else "0" for at in range(tile.rank)])
        return f"ct.store({array}, {index}, {tile}{self.access_options(order)})"

    def access_options(self, order: Sequence[int] = ()) -> str:
        ordering = "" if list(order) == sorted(order) else f", order={tuple(order)}"
        return ordering + self.mostly("", "", ", allow_tma=False", f", latency={self.randint(1, 10)}")

    def go_on(self, count: int) -> None:
        for chosen in self.choices(list(MOVES), self.weights, k=count):
            if tile := chosen(self):
                self.define(tile)

    @contextmanager
    def suite(self, *bound: Tile, repeats: int = 1) -> Iterator[list[Statement]]:
        """Collects the statements of a nested block."""
        outer = self.statements, self.visible, self.scratches, self.depth, self.repeats
        self.statements, self.visible, self.scratches = [], [*self.visible, *bound], list(self.scratches)
        self.depth, self.repeats = self.depth + 1, self.repeats * repeats
        yield self.statements
        self.store_unused()
        self.statements, self.visible, self.scratches, self.depth, self.repeats = outer

    def store_unused(self) -> None:
        for statement in list(self.statements):
            if statement.probe and (statement.defines not in self._mentioned or self.chance(0.1)):
                self.write(statement.probe)
