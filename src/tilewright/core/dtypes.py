"""Element types. Each exists once, so they compare by identity."""

import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.lang.tiles import Tile


class Kind(enum.Enum):
    BOOL = "b"
    SIGNED = "i"
    UNSIGNED = "u"
    FLOAT = "f"
    POINTER = "p"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tile's or an array's elements."""

    name: str
    short: str
    kind: Kind
    bitwidth: int
    pointee: "DType | None" = None

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        """The room that one element takes in a register or in shared memory."""
        return (self.bitwidth + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @property
    def is_pointer(self) -> bool:
        return self.kind is Kind.POINTER

    @property
    def is_storage_only(self) -> bool:
        """Whether the type is only moved, selected, converted and multiplied on tensor cores."""
        return self.is_float and (self.bitwidth < 16 or self is tfloat32)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        half = 1 << (self.bitwidth - 1)
        return (-half, half - 1) if self.is_signed else (0, 2 * half - 1)

    def wrap(self, value: int) -> int:
        """`value` modulo the range of an integer type."""
        low, high = self.limits
        return (value - low) % (high - low + 1) + low

    def __call__(self, value: Any, /) -> "Tile":
        raise TypeError(f"{self.name}(...) makes a scalar inside a kernel; it cannot be called on the host")

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    def __repr__(self) -> str:
        return f"<DType '{self.name}'>"

    def __str__(self) -> str:
        return self.name


bool_ = DType("bool_", "bool", Kind.BOOL, 8)
int8 = DType("int8", "i8", Kind.SIGNED, 8)
int16 = DType("int16", "i16", Kind.SIGNED, 16)
int32 = DType("int32", "i32", Kind.SIGNED, 32)
int64 = DType("int64", "i64", Kind.SIGNED, 64)
uint8 = DType("uint8", "u8", Kind.UNSIGNED, 8)
uint16 = DType("uint16", "u16", Kind.UNSIGNED, 16)
uint32 = DType("uint32", "u32", Kind.UNSIGNED, 32)
uint64 = DType("uint64", "u64", Kind.UNSIGNED, 64)
float16 = DType("float16", "f16", Kind.FLOAT, 16)
bfloat16 = DType("bfloat16", "bf16", Kind.FLOAT, 16)
float32 = DType("float32", "f32", Kind.FLOAT, 32)
float64 = DType("float64", "f64", Kind.FLOAT, 64)
tfloat32 = DType("tfloat32", "tf32", Kind.FLOAT, 32)  # a float32 whose low 13 bits are zero
float8_e4m3fn = DType("float8_e4m3fn", "e4m3", Kind.FLOAT, 8)
float8_e5m2 = DType("float8_e5m2", "e5m2", Kind.FLOAT, 8)
float8_e5m3fnu = DType("float8_e5m3fnu", "ue5m3", Kind.FLOAT, 8)
float8_e8m0fnu = DType("float8_e8m0fnu", "ue8m0", Kind.FLOAT, 8)
float4_e2m1fn = DType("float4_e2m1fn", "e2m1", Kind.FLOAT, 4)  # unpacked: one to a byte, in the low half

FRACTION_BITS = {bfloat16: 7, float16: 10, float32: 23}

ALL = tuple(value for value in list(globals().values()) if isinstance(value, DType))
_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, dtype.short)}


@functools.cache
def pointer_to(pointee: DType) -> DType:
    """The type of an address in global memory."""
    return DType(f"*{pointee.name}", f"*{pointee.short}", Kind.POINTER, 64, pointee)


def named(name: str) -> DType:
    """The type with this long or short name. Raises KeyError if there is none."""
    return pointer_to(named(name[1:])) if name.startswith("*") else _BY_NAME[name]


def unsigned(bitwidth: int) -> DType:
    return _BY_NAME[f"u{bitwidth}"]


def signed(bitwidth: int) -> DType:
    return _BY_NAME[f"i{bitwidth}"]
