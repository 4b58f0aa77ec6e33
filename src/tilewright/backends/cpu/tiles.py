"""Tiles as functions from a position to a vector of elements.

Sides are powers of two, so a position in a tile is a row of bits, and changing a tile's shape only
rearranges them. Each bit comes from a loop counter, from a constant, or from the number of the lane.
Operations compose these functions, and no loop is written until a tile has to reach memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backends.cpu.code import Code
from tilewright.backends.cpu.scratch import Buffer
from tilewright.backends.cpu.vectors import Vec, concatenate
from tilewright.core.dtypes import DType, int32
from tilewright.ir.types import Shape


@dataclass(frozen=True)
class Lanes:
    """The number of the lane, in a vector of `count`."""

    count: int


class Bit(NamedTuple):
    word: Vec | int | Lanes
    place: int
    last: bool = False  # whether the word's higher bits are zero


At = tuple[Bit, ...]
"""A position in row-major order, lowest bit first."""

Stride = tuple[Vec | int, int]
"""How many elements one bit of a position moves: the product of a unit and a constant."""


def log2(size: int) -> int:
    return size.bit_length() - 1


def bits_of(word: Vec | int | Lanes, count: int) -> At:
    """The bits of a word that is less than `2 ** count`."""
    if isinstance(word, int):
        return tuple(Bit(word >> place & 1, 0) for place in range(count))
    return tuple(Bit(word, place, place == count - 1) for place in range(count))


def axes_of(shape: Shape) -> list[range]:
    """For each axis, the places of its bits in a position."""
    starts = [sum(map(log2, shape[axis + 1 :])) for axis in range(len(shape))]
    return [range(start, start + log2(side)) for start, side in zip(starts, shape)]


def pick(at: At, places: Sequence[int]) -> At:
    return tuple([at[place] for place in places])


def weigh(at: At, strides: Sequence[Stride]) -> Vec | int:
    """The sum of the strides of the bits that are set in every lane."""
    total: Vec | int = 0
    end = len(at)
    while end:  # Highest bits first: they change least often, so the partial sums leave inner loops.
        start = end - 1
        (word, place, last), (unit, factor) = at[start], strides[start]
        if isinstance(word, Vec):
            while start and at[start - 1][:2] == (word, place - 1) and strides[start - 1] == (unit, factor / 2):
                start, place, factor = start - 1, place - 1, factor // 2
            field = word >> place if last else word >> place & (1 << end - start) - 1
            total += field * (unit * factor)
        elif word == 1:
            total += unit * factor
        end = start
    return total


def number(code: Code, at: At, dtype: DType = int32) -> Vec:
    """The integer with these bits."""
    common = code.int64(weigh(at, [(1, 1 << place) for place in range(len(at))])).to(dtype)
    varying = [(place, bit) for place, bit in enumerate(at) if isinstance(bit.word, Lanes)]
    if not varying:
        return common
    values = [sum((lane >> bit.place & 1) << place for place, bit in varying) for lane in range(lanes_of(at))]
    return code.vector([dtype.wrap(value) for value in values], dtype) + common


def lanes_of(at: At) -> int:
    return next((bit.word.count for bit in at if isinstance(bit.word, Lanes)), 1)


class Tile:
    dtype: DType
    bits: int
    grain: Sequence[int]
    """The places of the bits along which reading is cheapest, starting with that between neighbours."""
    light: bool = True
    """Whether reading takes so few instructions that they may be written many times."""

    def read(self, at: At) -> Vec:
        """The elements at a position. Elements that are the same in all lanes may come as a scalar."""
        raise NotImplementedError

    @property
    def is_crooked(self) -> bool:
        """Whether neighbours in row-major order lie apart, while others lie together."""
        return len(self.grain) > 1 and self.grain[0] != 0


class Uniform(Tile):
    """A scalar, or a tile of copies of one."""

    def __init__(self, value: Vec, bits: int = 0) -> None:
        self.value, self.dtype, self.bits, self.grain = value, value.dtype, bits, range(bits)

    def read(self, at: At) -> Vec:
        return self.value


@dataclass(eq=False)
class Formula(Tile):
    """A tile that is computed wherever it is read."""

    code: Code
    dtype: DType
    bits: int
    compute: Callable[[At], Vec]
    grain: Sequence[int]
    light: bool = False

    def read(self, at: At) -> Vec:
        return self.code.once((self, at), lambda: self.compute(at))


class Stored(Tile):
    """A tile in memory: in `buffer`, or in an array with `buffer` as a stand-in near the array's edges."""

    def __init__(self, dtype: DType, base: Vec, strides: Sequence[Stride], buffer: Buffer) -> None:
        self.dtype, self.bits, self.base, self.strides, self.buffer = (
            dtype,
            len(strides),
            base,
            strides,
            buffer,
        )
        self.grain: list[int] = []
        while (step := (1, 1 << len(self.grain))) in strides:
            self.grain.append(strides.index(step))

    def read(self, at: At) -> Vec:
        pointers, run, order = self._pieces(at)
        pieces = [self.base.code.load(pointer, self.dtype, run, steady=True) for pointer in pointers]
        if not order:
            return pieces[0]
        picks = [sum((lane >> bit & 1) << n for n, bit in enumerate(order)) for lane in range(lanes_of(at))]
        return concatenate(pieces).shuffle(picks)

    def write(self, at: At, value: Vec) -> None:
        """Of lanes that share a position, the lowest is written."""
        pointers, run, order = self._pieces(at)
        picks = [sum((k >> n & 1) << bit for n, bit in enumerate(order)) for k in range(1 << len(order))]
        for count, pointer in enumerate(pointers):
            self.base.code.store(pointer, value.shuffle(picks[count * run : (count + 1) * run]).splat(run))

    def address(self, at: At) -> Vec:
        """Where the element of the first lane is."""
        self.buffer.touch()
        return self.base.offset(weigh(at, self.strides), self.dtype)

    def _pieces(self, at: At) -> tuple[list[Vec], int, list[int]]:
        """The runs of neighbours that the lanes cover, their length, and the lane bits in the runs' order."""
        varying = [place for place, bit in enumerate(at) if isinstance(bit.word, Lanes)]
        run = next((n for n, place in enumerate(self.grain) if place not in varying), len(self.grain))
        apart = [place for place in varying if place not in self.grain[:run]]
        first, strides = self.address(at), [self.strides[place] for place in apart]
        pointers = [first.offset(weigh(bits_of(k, len(apart)), strides), self.dtype) for k in range(1 << len(apart))]
        return pointers, 1 << run, [at[place].place for place in self.grain[:run] + apart]
