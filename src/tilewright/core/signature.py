"""What a compiled kernel may assume about its arguments, and how they are passed.

At launch, arguments are flattened into *slots*: plain scalars, with addresses as integers.
"""

from dataclasses import dataclass, fields
from typing import Any

from tilewright.core.dtypes import DType, int32, int64, pointer_to


@dataclass(frozen=True)
class ScalarSpec:
    """What is known of a scalar. It is passed even if it is a `constant`."""

    dtype: DType
    divisor: int = 1
    nonnegative: bool = False
    constant: int | None = None

    @property
    def slots(self) -> tuple[DType, ...]:
        return (self.dtype,)


@dataclass(frozen=True)
class Size:
    """What is known of one extent or stride."""

    constant: int | None = None
    divisor: int = 1


@dataclass(frozen=True)
class ArraySpec:
    """Passed as its address, then its extents, then its strides in elements; constant ones too.

    Strides may be zero or negative. With an int32 `index_dtype`, every element's offset fits in one.
    Arrays that may overlap have the same `alias_group`; None overlaps nothing else.
    """

    dtype: DType
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    index_dtype: DType = int32
    alignment: int = 1  # a divisor of the address
    alias_group: int | None = None
    overlaps_itself: bool = False

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def slots(self) -> tuple[DType, ...]:
        return (pointer_to(self.dtype), *[self.index_dtype] * (2 * self.ndim))


@dataclass(frozen=True)
class ListSpec:
    """Passed as the address of a table and its length. A row has an element's slots, as int64."""

    element: ArraySpec

    @property
    def slots(self) -> tuple[DType, ...]:
        return (pointer_to(int64), int32)


@dataclass(frozen=True, eq=False)
class ConstantSpec:
    """A Python object that is compiled in. 1, 1.0 and True differ, and so do 0.0 and -0.0."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantSpec) and _identity(self.value) == _identity(other.value)

    def __hash__(self) -> int:
        return hash(_identity(self.value))


def _identity(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), tuple(map(_identity, value))
    return type(value), value.hex() if isinstance(value, float) else value


@dataclass(frozen=True)
class TupleSpec:
    """A tuple, or with `cls` a record's fields in order. Its items' slots follow each other."""

    items: tuple["Spec", ...]
    cls: type | None = None


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def field_names(cls: Any) -> tuple[str, ...]:
    """Of a record's class: a frozen dataclass or a named tuple."""
    return cls._fields if is_named_tuple(cls) else tuple(field.name for field in fields(cls))


Spec = ScalarSpec | ArraySpec | ListSpec | ConstantSpec | TupleSpec


@dataclass(frozen=True)
class Parameter:
    """An argument, or a part of one (`pair[0]`, `config.scale`), that is passed at run time."""

    name: str
    spec: ScalarSpec | ArraySpec | ListSpec


@dataclass(frozen=True)
class Hints:
    """A kernel's advice to the compiler, resolved for one target. It never changes the results."""

    num_ctas: int | None = None
    occupancy: int | None = None
    num_worker_warps: int | None = None
    opt_level: int = 3


HINT_VALUES = {
    "num_ctas": ((1, 2, 4, 8, 16), "a power of two from 1 to 16"),
    "occupancy": (range(1, 33), "from 1 to 32"),
    "opt_level": (range(4), "from 0 to 3"),
    "num_worker_warps": ((1, 2, 4, 8, 16, 32), "a power of two from 1 to 32"),
}
"""What each hint may be, and that in words."""
