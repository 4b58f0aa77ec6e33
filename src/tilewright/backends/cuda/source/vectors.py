"""The thread IR's values as C++ expressions.

Only a computed vector is an array. Constants, renamings and bitcasts are formulas in the index,
which vanish once a loop is unrolled. Elements of 8 and 16 bits are packed into 32-bit words.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.cuda.source.syntax import c_type, from_bits, literal, per_word, to_bits
from tilewright.core.dtypes import DType, int32

Index = int | str
"""A number, or a C++ expression of type u32 that needs no parentheses."""


def scaled(index: Index, factor: int, offset: int = 0) -> Index:
    if isinstance(index, int):
        return index * factor + offset
    if (factor, offset) == (1, 0):
        return index
    return f"({f'{factor} * ' * (factor > 1)}{index}{f' + {offset}' * (offset > 0)})"


def linear(index: Index, start: int, bases: Sequence[int]) -> Index:
    """`start` XOR the bases that the index selects. Bits that move equally far share one term."""
    if isinstance(index, int):
        for bit, base in enumerate(bases):
            start ^= base * (index >> bit & 1)
        return start
    masks: dict[int, int] = defaultdict(int)
    for bit, base in enumerate(bases):
        for to in range((base & 0xFFFFFFFF).bit_length()):
            if base >> to & 1:
                masks[to - bit] |= 1 << bit
    terms = []
    for shift, mask in masks.items():
        selected = index if mask + 1 == 1 << len(bases) else f"({index} & {mask})"
        terms.append(f"{selected} {'<<' if shift > 0 else '>>'} {abs(shift)}" if shift else selected)
    if not terms:
        return start
    return index if terms == [index] and not start else f"({' ^ '.join(terms + [str(start)] * bool(start))})"


class Vector:
    dtype: DType
    size: int

    @property
    def root(self) -> "Vector":
        """What the expressions read in the end."""
        return self

    def element(self, index: Index) -> str:
        """An expression of the element's C++ type that needs no parentheses."""
        raise NotImplementedError

    def word(self, index: Index) -> str:
        """The u32 at this place in the vector's bits."""
        if self.dtype.bytes == 4:
            return to_bits(self.dtype, self.element(index))
        count = per_word(self.dtype)
        return f"pack({', '.join(self.element(scaled(index, count, part)) for part in range(count))})"


@dataclass(eq=False)
class Uniform(Vector):
    """A scalar, and so also any number of copies."""

    dtype: DType
    text: str
    size = 1

    @staticmethod
    def of(value: bool | int | float, dtype: DType) -> "Uniform":
        return Uniform(dtype, literal(value, dtype))

    def element(self, index: Index) -> str:
        return self.text


@dataclass(eq=False)
class Array(Vector):
    """A C++ array. The loop that computes one stores it only if it is `read` outside."""

    dtype: DType
    size: int
    name: str
    read: bool = False
    chained: bool = False  # whether that loop reads it too, as its `current` element or word

    @property
    def packed(self) -> bool:
        return per_word(self.dtype) > 1

    @property
    def declaration(self) -> str:
        if self.packed:
            return f"Packed<{c_type(self.dtype)}, {self.size}> {self.name}"
        return f"{c_type(self.dtype)} {self.name}[{self.size}]"

    def current(self) -> str:
        self.chained = True
        return f"{self.name}_i"

    def element(self, index: Index) -> str:
        self.read = True
        return f"{self.name}[{_bare(index)}]"

    def word(self, index: Index) -> str:
        self.read = True
        return f"{self.name}.word[{_bare(index)}]" if self.packed else super().word(index)

    def put(self, index: Index, element: str) -> str:
        """The statement that writes an element. Those of one word are written in order."""
        if self.packed:
            return f"{self.name}.put({_bare(index)}, {element});"
        return f"{self.element(index)} = {element};"


@dataclass(eq=False)
class Table(Vector):
    """Constant int32 elements that are linear in the bits of the index."""

    start: int
    bases: tuple[int, ...]
    dtype = int32

    def __post_init__(self) -> None:
        self.size = 1 << len(self.bases)

    def element(self, index: Index) -> str:
        found = linear(index, self.start, self.bases)
        return literal(found, int32) if isinstance(found, int) else found


@dataclass(eq=False)
class Picked(Vector):
    source: Vector
    start: int
    bases: tuple[int, ...]

    def __post_init__(self) -> None:
        self.dtype, self.size = self.source.dtype, 1 << len(self.bases)

    @property
    def root(self) -> Vector:
        return self.source.root

    def element(self, index: Index) -> str:
        return self.source.element(linear(index, self.start, self.bases))

    def word(self, index: Index) -> str:
        count = per_word(self.dtype)
        low = count.bit_length() - 1
        within, across = self.bases[:low], self.bases[low:]
        if within != (1, 2)[:low] or any(base % count for base in (self.start, *across)):
            return self._permuted(index, count) if self.source.size % count == 0 else super().word(index)
        return self.source.word(linear(index, self.start >> low, [base >> low for base in across]))

    def _permuted(self, index: Index, count: int) -> str:
        """A word whose elements come from several, by prmt. C++'s shifts and masks take more instructions."""
        places = [linear(scaled(index, count, part), self.start, self.bases) for part in range(count)]
        words = [self.source.word(at // count if isinstance(at, int) else f"({at} / {count})") for at in places]
        return f"gather({', '.join(f'{word}, {at} % {count}' for word, at in zip(words, places))})"


@dataclass(eq=False)
class Reinterpreted(Vector):
    """The bits of `source`, as elements of another type."""

    source: Vector
    dtype: DType
    size: int

    @property
    def root(self) -> Vector:
        return self.source.root

    @property
    def _in_words(self) -> bool:
        return 8 <= self.source.dtype.bitwidth <= 32 and self.size * self.dtype.bitwidth % 32 == 0

    def element(self, index: Index) -> str:
        source, old, new = self.source, self.source.dtype.bitwidth, self.dtype.bitwidth
        if old == new:
            same = c_type(source.dtype) == c_type(self.dtype)
            return source.element(index) if same else from_bits(self.dtype, self._bits(index))
        if new == 32 and self._in_words and not self.dtype.is_float:
            return source.word(index)
        if new < old:
            count = old // new
            if isinstance(index, int):
                return from_bits(self.dtype, f"{self._bits(index // count)} >> {index % count * new}")
            return from_bits(self.dtype, f"{self._bits(f'({index} / {count})')} >> {index} % {count} * {new}")
        part, width = (source.word, 32) if new >= 32 and self._in_words else (self._bits, old)
        count = new // width
        parts = [f"(u{new}){part(scaled(index, count, k))} << {k * width}" for k in range(1, count)]
        return from_bits(self.dtype, " | ".join([part(scaled(index, count)), *parts]))

    def word(self, index: Index) -> str:
        return self.source.word(index) if self._in_words and self.dtype.bitwidth >= 8 else super().word(index)

    def _bits(self, index: Index) -> str:
        return to_bits(self.source.dtype, self.source.element(index))


def _bare(index: Index) -> Index:
    """Without the parentheses that make it an Index."""
    return index[1:-1] if isinstance(index, str) and index.startswith("(") else index
