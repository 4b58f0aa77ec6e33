"""Our element types and numbers in Tile IR's terms."""

import numpy as np

from tilewright.backends.tileir.bytecode.model import Pointer, Tile
from tilewright.backends.tileir.bytecode.tables import WIDTHS
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, tfloat32
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.ir import numerics
from tilewright.ir.types import Type

_TF32_SHIFT = 32 - WIDTHS["tf32"]


def element_of(dtype: DType) -> str:
    if dtype.is_pointer:
        raise TileUnsupportedFeatureError("Tile IR has no arrays of pointers")
    return "i1" if dtype is bool_ else f"i{dtype.bitwidth}" if dtype.is_integer else dtype.short


def tile_of(type: Type) -> Tile:
    pointee = type.dtype.pointee
    return Tile(Pointer(element_of(pointee)) if pointee else element_of(type.dtype), type.shape)


def dtype_of(element: str | Pointer) -> DType:
    """Integers are read as signed."""
    if isinstance(element, Pointer):
        return dtypes.pointer_to(dtype_of(element.pointee))
    if element == "i4":
        raise TileUnsupportedFeatureError("Tilewright has no 4-bit integers")
    return bool_ if element == "i1" else dtypes.named(element)


def to_bits(number: bool | int | float, dtype: DType) -> int:
    bits = int(numerics.bits_of(numerics.constant(number, dtype)))
    return bits >> _TF32_SHIFT if dtype is tfloat32 else bits


def from_bits(bits: int, dtype: DType) -> bool | int | float:
    if dtype is bool_:
        return bool(bits)
    held = np.array(bits << _TF32_SHIFT if dtype is tfloat32 else bits, f"u{dtype.bytes}")
    return numerics.number_of(held.view(numerics.host_dtype(dtype)), dtype)


def to_data(number: bool | int | float, dtype: DType) -> bytes:
    """A constant with one value in every element."""
    bits = 0xFF * bool(number) if dtype is bool_ else to_bits(number, dtype)
    return bits.to_bytes(-(-WIDTHS[element_of(dtype)] // 8), "little")


def from_data(data: bytes, type: Type) -> list[bool | int | float]:
    """A constant's elements, or the one that fills it."""
    if type.dtype is bool_ and len(data) != type.size:  # eight to a byte
        if data in (b"\x00", b"\xff"):
            return [bool(data[0])]
        return [bool(bit) for bit in np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[: type.size]]
    width = WIDTHS[element_of(type.dtype)]
    size = -(-width // 8)
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    return [from_bits(int.from_bytes(chunk, "little") % 2**width, type.dtype) for chunk in chunks]
