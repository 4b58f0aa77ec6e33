"""Tile IR as the bytecode holds it. An element type is its name, such as `i32`; integers have no sign."""

from dataclasses import dataclass, field
from typing import Any

from tilewright.core.location import Location

Version = tuple[int, int]
DYNAMIC = -(1 << 63)
"""An extent or a stride that an operand gives."""
TOKEN = "token"


@dataclass(frozen=True)
class Pointer:
    pointee: str
    space: int | None = None


@dataclass(frozen=True)
class Tile:
    element: str | Pointer
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class TensorView:
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    space: int | None = None


@dataclass(frozen=True)
class PartitionView:
    """A tensor cut into tiles. The tile's axis i is the tensor's axis `order[i]`."""

    tile: tuple[int, ...]
    tensor: TensorView
    order: tuple[int, ...]
    padding: str | None = None


@dataclass(frozen=True)
class StridedView:
    tile: tuple[int, ...]
    steps: tuple[int, ...]
    tensor: TensorView
    order: tuple[int, ...]
    padding: str | None = None


@dataclass(frozen=True)
class GatherView:
    """Indexed by a tile of positions along `axis`, and by the first element's position elsewhere."""

    tile: tuple[int, ...]
    tensor: TensorView
    axis: int
    padding: str | None = None


@dataclass(frozen=True)
class FunctionType:
    parameters: tuple[Any, ...]
    results: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Bits:
    """An integer or a float attribute."""

    element: str
    bits: int


@dataclass(frozen=True)
class DivisibleBy:
    divisor: int
    every: int | None = None
    along: int | None = None


@dataclass(frozen=True)
class Bounded:
    low: int | None = None
    high: int | None = None


@dataclass(frozen=True)
class SameElements:
    counts: tuple[int, ...]


Hints = dict[str, dict[str, Bits | bool]]
"""By architecture, or under `default`."""


@dataclass(eq=False)
class Ssa:
    type: Any


@dataclass(eq=False)
class Region:
    args: list[Ssa] = field(default_factory=list)
    nodes: list["Node"] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """An operation. `fields` has its attributes, operands and regions under the names in `tables`."""

    name: str
    results: list[Ssa]
    fields: dict[str, Any]
    loc: Location | None = None

    def __getitem__(self, name: str) -> Any:
        return self.fields.get(name)


@dataclass(eq=False)
class Entry:
    """A kernel."""

    name: str
    body: Region
    hints: Hints = field(default_factory=dict)
    loc: Location | None = None


@dataclass(eq=False)
class Module:
    version: Version
    entries: list[Entry]
