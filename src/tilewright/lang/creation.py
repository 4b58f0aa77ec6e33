"""Making tiles, and changing their element type."""

import math
from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, float32, int32, uint8
from tilewright.core.errors import TileTypeError
from tilewright.core.modes import RoundingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import default_dtype, ir, known
from tilewright.lang.arithmetic import where
from tilewright.lang.elementwise import APPROXIMATE, DIRECTED
from tilewright.lang.operands import (
    as_dtype,
    as_index,
    as_integer,
    as_member,
    as_scalar,
    as_shape,
    as_tile,
    broadcast,
    constant_int,
    convert,
    emit,
    expected,
    operand,
    reshaped,
    wrap,
)
from tilewright.lang.rounding import whole
from tilewright.lang.shapes import cat, positions
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Iota

_RN, _RZ, _RP, _RA = RoundingMode.RN, RoundingMode.RZ, RoundingMode.RP, RoundingMode.RA
_NARROWING = {
    dtypes.float32: DIRECTED,
    dtypes.tfloat32: (_RN, _RZ, _RA),
    dtypes.float16: (_RN, _RZ),
    dtypes.bfloat16: (_RN, _RZ),
    dtypes.float8_e8m0fnu: (_RZ, _RP),
}
"""The rounding modes of an inexact conversion to each type. Other types have only RN."""


def full(shape: Any, fill_value: Any, dtype: Any) -> Tile:
    """A tile with one scalar in every element.

    >>> ct.full((2, 1), 7, ct.int32)
    [[7], [7]]
    """
    return broadcast(convert(as_scalar(fill_value, "`fill_value`"), as_dtype(dtype)), as_shape(shape))


def zeros(shape: Any, dtype: Any) -> Tile:
    """A tile of zeros.

    >>> ct.zeros((1, 2), ct.int32)
    [[0, 0]]
    """
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any) -> Tile:
    """A tile of ones.

    >>> ct.ones(2, ct.int32)
    [1, 1]
    """
    return full(shape, 1, dtype)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None) -> Tile:
    """`full`, in the shape of a tile and by default in its type. An extension.

    >>> ct.full_like(ct.load(vector, 0, 2), 7)
    [7, 7]
    """
    x = as_tile(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Any, /, dtype: Any = None) -> Tile:
    """Zeros, in the shape of a tile and by default in its type. An extension.

    >>> ct.zeros_like(ct.load(vector, 0, 2), ct.float32)
    [0.000000, 0.000000]
    """
    return full_like(x, 0, dtype)


def ones_like(x: Any, /, dtype: Any = None) -> Tile:
    """Ones, in the shape of a tile and by default in its type. An extension.

    >>> ct.ones_like(ct.load(vector, 0, 2))
    [1, 1]
    """
    return full_like(x, 1, dtype)


def eye(shape: Any, dtype: Any = float32, *, k: Any = 0) -> Tile:
    """A matrix with ones on the diagonal that lies `k` above the main one, and zeros elsewhere. An extension.

    `shape` is the side of a square, or a pair. `k` may be known only at run time.

    >>> ct.eye((2, 4), ct.int32, k=1)
    [[0, 1, 0, 0], [0, 0, 1, 0]]
    """
    sides = as_shape(shape if isinstance(shape, (tuple, list)) else (shape, shape))
    if len(sides) != 2:
        raise expected("The shape of eye()", "one side or two", shape)
    on_diagonal = positions(sides, 1) - positions(sides, 0) == as_index(as_integer(k, "`k`"))
    return where(on_diagonal, ones((), dtype), zeros((), dtype))


def arange(size: Any, /, *, dtype: Any, start: Any = 0, step: Any = 1) -> Tile:
    """The `size` numbers `start`, `start + step`, ... Only the size need be a constant.

    >>> ct.arange(4, dtype=ct.int32, start=10, step=-3)
    [10, 7, 4, 1]
    """
    shape, dtype = as_shape(constant_int(size, "The size")), as_dtype(dtype)
    start, step = as_scalar(start, "`start`"), as_scalar(step, "`step`")
    working = float32 if dtype.is_storage_only else int32 if dtype is bool_ else dtype
    is_wide = working.is_integer and working.bitwidth >= 32
    tile = convert(emit(Iota(), working if is_wide else int32, shape), working)
    if known(step) != 1:
        tile = tile * convert(step, working)
    if known(start) != 0:
        tile = tile + convert(start, working)
    return convert(tile, dtype)


def astile(value: Any, /, *, dtype: Any) -> Tile:
    """A tile from a scalar, or from nested tuples of scalars.

    >>> ct.astile(((1, ct.num_blocks(0)), (2, 3)), dtype=ct.int32)
    [[1, 1], [2, 3]]
    """
    if isinstance(value, (tuple, list)):
        return _stacked(value, as_dtype(dtype))
    return astype(as_scalar(value, "The value"), dtype)


def _stacked(value: Any, dtype: DType) -> Tile:
    if not isinstance(value, (tuple, list)):
        return convert(as_scalar(value, "Each element"), dtype)
    as_shape(len(value))
    rows = [_stacked(item, dtype) for item in value]
    if any(row.shape != rows[0].shape for row in rows):
        raise TileTypeError("The tuples at each depth must have one length")
    return cat(tuple(reshaped(row, (1, *row.shape)) for row in rows), 0)


def scalar(dtype: DType, value: Any = 0, /) -> Tile:
    """What calling a dtype gives."""
    if isinstance(value, str):
        value = float(value) if dtype.is_float else int(value)
    return convert(as_scalar(value, f"The argument of {dtype}()"), dtype)


def astype(x: Any, dtype: Any, /, *, rounding_mode: RoundingMode | None = None) -> Tile:
    """The same numbers in another type.

    Between floats the default is to round to nearest. A float is truncated to an integer, and an
    integer wraps into a narrower one. A Python number that is converted to its default type, such
    as 2.5 to float32, stays loosely typed. As an extension, a `rounding_mode` also applies from a
    float to an integer: RN rounds to nearest, with ties to even.

    >>> ct.astype(ct.astile((-1.75, 2.5), dtype=ct.float32), ct.int32)
    [-1, 2]
    """
    dtype = as_dtype(dtype)
    if rounding_mode is None:
        x = operand(x)
        result = convert(x, dtype)
        stays_loose = not isinstance(x, Tile) and default_dtype(x) is dtype
        return known(result) if stays_loose else result  # type: ignore[return-value]
    x, mode = as_tile(x), as_member(rounding_mode, RoundingMode, "`rounding_mode`")
    if x.dtype.is_float and dtype.is_integer:
        return _rounded_to_integer(x, dtype, mode)
    if not (x.dtype.is_float and dtype.is_float):
        raise TileTypeError(f"`rounding_mode` applies from a float to a number, not from {x.dtype} to {dtype}")
    is_exact = x.dtype is dtype or (dtype.bitwidth > x.dtype.bitwidth and dtype is not dtypes.float8_e8m0fnu)
    is_exact = is_exact or (x.dtype, dtype) == (dtypes.tfloat32, float32)
    allowed = (*DIRECTED, _RA) if is_exact else _NARROWING.get(dtype, (_RN,))
    if mode not in allowed:
        choices = ", ".join(choice.name for choice in allowed)
        raise TileTypeError(f"From {x.dtype} to {dtype} the rounding modes are {choices}, not {mode.name}")
    return convert(x, dtype, None if is_exact or mode is _RN else mode)


def _rounded_to_integer(x: Tile, dtype: DType, mode: RoundingMode) -> Tile:
    if mode in APPROXIMATE:
        raise TileTypeError(f"To an integer the rounding modes are RN, RA, RZ, RZI, RM and RP, not {mode.name}")
    return convert(x if mode in (_RZ, RoundingMode.RZI) else whole(x, mode), dtype)


def _reinterpreted(x: Tile, dtype: DType) -> Tile:
    if bool_ in (x.dtype, dtype):
        raise TileTypeError("The bits of a bool are not defined; convert with astype()")
    if (x.dtype.is_pointer and dtype.is_float) or (x.dtype.is_float and dtype.is_pointer):
        raise TileTypeError(f"{x.dtype} cannot be reinterpreted as {dtype}")
    if x.dtype.is_pointer and dtype.is_pointer:
        x = _reinterpreted(x, dtypes.uint64)
    return wrap(builder().bitcast(ir(x), dtype))


def bitcast(x: Any, /, dtype: Any) -> Tile:
    """The same bits as another type of the same width.

    >>> ct.bitcast(ct.float32(-0.0), ct.int32)
    -2147483648
    """
    x, dtype = as_tile(x), as_dtype(dtype)
    if x.dtype.bitwidth != dtype.bitwidth:
        raise TileTypeError(f"{x.dtype} and {dtype} differ in width; see pack_to_bytes()")
    return _reinterpreted(x, dtype)


def _repacked(x: Tile, dtype: DType) -> Tile:
    size = math.prod(x.shape)
    if size * x.dtype.bitwidth < dtype.bitwidth:
        raise TileTypeError(f"{x!r} has too few bits for one {dtype}")
    if size * x.dtype.bitwidth % dtype.bitwidth:
        raise TileTypeError(f"The {size * x.dtype.bitwidth} bits of {x!r} do not divide into elements of {dtype}")
    return _reinterpreted(reshaped(x, (size,)), dtype)


def pack_to_bytes(x: Any, /) -> Tile:
    """A tile's bytes, in row-major order and lowest first, as a 1-D tile of uint8.

    >>> ct.pack_to_bytes(ct.astile((258, -1), dtype=ct.int16))
    [2, 1, 255, 255]
    """
    return _repacked(as_tile(x), uint8)


def unpack_from_bytes(x: Any, /, dtype: Any) -> Tile:
    """The inverse of `pack_to_bytes`. The result is 1-D.

    >>> ct.unpack_from_bytes(ct.astile((2, 1), dtype=ct.uint8), ct.int16)
    [258]
    """
    x = as_tile(x)
    if x.dtype is not uint8 or x.ndim != 1:
        raise expected("The bytes", "a 1-D tile of uint8", x)
    return _repacked(x, as_dtype(dtype))


def foreign_pointer_dtype(pointee_dtype: Any) -> DType:
    """The type of an address of such elements, as `Array.foreign_pointer` has. It also works on the host.

    >>> vector.foreign_pointer.dtype == ct.foreign_pointer_dtype(ct.int32)
    1
    """
    return dtypes.pointer_to(as_dtype(pointee_dtype))
