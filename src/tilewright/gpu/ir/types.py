"""The GPU IR's own types. A value of one element keeps the plain type, since every thread holds it."""

from dataclasses import dataclass

from tilewright.core.dtypes import int32, uint8
from tilewright.ir.nodes import Value
from tilewright.ir.types import Type
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout


@dataclass(frozen=True, slots=True, kw_only=True)
class Distributed(Type):
    """A tile in registers."""

    layout: Layout


@dataclass(frozen=True, slots=True, kw_only=True)
class InFlight(Distributed):
    """An accumulator that wgmmas are still writing, one for each of its `parts`. Only a wait makes it readable.

    If the tile has padding, `lengths` says how many of each part's registers are real. The others do not exist.
    """

    parts: int = 1
    lengths: tuple[int, ...] = ()

    @property
    def written(self) -> tuple[int, ...]:
        """The number of registers of each part."""
        return self.lengths or (self.layout.count // self.parts,) * self.parts


@dataclass(frozen=True, slots=True, kw_only=True)
class Shared(Type):
    """A tile in shared memory."""

    layout: SharedLayout


@dataclass(frozen=True, slots=True, kw_only=True)
class Addresses(Type):
    """Where a tile's elements lie in global memory. The layout says which thread accesses each; TMA needs none."""

    layout: Layout | None = None


@dataclass(frozen=True, slots=True)
class Memory(Type):
    """Bytes of shared memory."""

    @staticmethod
    def of(size: int) -> "Memory":
        return Memory(uint8, (size,))


@dataclass(frozen=True, slots=True)
class Pipe(Type):
    """A circular queue of stages in shared memory, which one partition fills and another reads."""


@dataclass(frozen=True, slots=True)
class Stage(Type):
    """The right to use one stage of a pipe. Whoever gets it must hand it on exactly once."""


PIPE, STAGE = Pipe(int32), Stage(int32)


def is_tile(value: Value) -> bool:
    """Whether `value` is several elements in registers, and so has a layout or will get one."""
    return value.size > 1 and type(value.type) in (Type, Distributed, InFlight)


def layout_of(value: Value, thread_bits: int) -> Layout:
    """Of a value in registers or of addresses, in a partition of `1 << thread_bits` threads."""
    if isinstance(value.type, Distributed | Addresses) and value.type.layout:
        return value.type.layout
    assert value.size == 1, f"{value} has no layout"
    return Layout.uniform(thread_bits)


def memory_layout_of(value: Value) -> SharedLayout:
    assert isinstance(value.type, Shared), f"{value} is not in shared memory"
    return value.type.layout


def laid_out(type: Type, layout: Layout) -> Type:
    """The type of the same elements, or of the same addresses, in `layout`."""
    if isinstance(type, Addresses):
        return Addresses(type.dtype, type.shape, layout=layout)
    return Distributed(type.dtype, type.shape, layout=layout) if type.size > 1 else type
