"""Checking arguments, and bringing operands to a common type and shape.

A Python number is *loosely typed*: it takes the type of the tile that it meets, unless it is of a
higher category (bool, then integer, then float).
"""

import array
import enum
import functools
import math
import sys
from typing import Any, TypeVar

from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, int32, int64
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.extensions import Extension
from tilewright.core.modes import RoundingMode
from tilewright.frontend import strict
from tilewright.frontend.session import builder
from tilewright.frontend.values import default_dtype, describe, ir, known
from tilewright.ir.builder import Number
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Shape, Type, padded
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Broadcast, Reshape

E = TypeVar("E", bound=enum.Enum)

# ---- Making tiles


def wrap(value: Value) -> Tile:
    return Tile(value.type, value)


def emit(op: Op, dtype: DType, shape: Shape = ()) -> Tile:
    return wrap(builder().value(op, dtype, shape))


def constant(number: Number, dtype: DType, shape: Shape = ()) -> Tile:
    """A tile of one number, which is rounded or wrapped to the type."""
    if dtype.is_pointer:
        raise TileTypeError(f"{number} cannot be converted to a pointer")
    if dtype is bool_:
        number = bool(number)
    elif dtype.is_integer:
        if isinstance(number, float) and not math.isfinite(number):
            raise TileValueError(f"{number} cannot be converted to {dtype}")
        number = dtype.wrap(int(number))
    elif dtype is dtypes.float64 or (number in (0, 1) and dtype is not dtypes.float8_e8m0fnu):
        number = float(number)
    else:
        number = _rounded(float(number), dtype)
    return Tile(Type(dtype, shape), constant=number)


def _rounded(number: float, dtype: DType) -> float:
    if dtype is dtypes.float32:
        return array.array("f", [number])[0]
    from tilewright.ir import numerics  # NumPy is slow to import

    if math.isnan(number) and dtype is dtypes.float4_e2m1fn:
        raise TileValueError(f"{dtype} has no NaN")
    if number < 0 and dtype in (dtypes.float8_e8m0fnu, dtypes.float8_e5m3fnu):
        raise TileValueError(f"{dtype} has no sign, so it cannot hold {number}")
    return numerics.number_of(numerics.constant(number, dtype), dtype)


def adopt(value: Any) -> Any:
    """NumPy's scalars become typed constants, and NumPy's and PyTorch's dtypes become ours."""
    cls = value if type(value) is type else type(value)
    if not cls.__module__.startswith(("numpy", "ml_dtypes", "torch")):
        return value
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if torch and isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.")
    elif numpy and issubclass(cls, (numpy.generic, numpy.dtype)):
        name = value.name if isinstance(value, numpy.dtype) else cls.__name__
    else:
        return value
    try:
        dtype = dtypes.named(name)
    except KeyError:
        return value
    return constant(value.item(), dtype) if numpy and isinstance(value, numpy.generic) else dtype


# ---- Arguments


def expected(what: str, wanted: str, value: Any) -> TileTypeError:
    return TileTypeError(f"{what} must be {wanted}, not {describe(value)}")


def operand(value: Any, what: str = "The operand") -> Tile | Number:
    """A tile or a loosely typed number."""
    if type(value) in (Tile, int, float, bool):
        return value
    if isinstance(adopted := adopt(value), Tile):
        return adopted
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    raise expected(what, "a tile or a number", value)


def as_tile(value: Any, what: str = "The operand") -> Tile:
    value = operand(value, what)
    return value if isinstance(value, Tile) else constant(value, default_dtype(value))


def as_scalar(value: Any, what: str) -> Tile | Number:
    value = operand(value, what)
    if isinstance(value, Tile) and value.shape:
        raise expected(what, "a scalar", value)
    return value


def as_integer(value: Any, what: str) -> Tile:
    """An integer scalar, which may be known only at run time."""
    tile = as_tile(value, what)
    if tile.shape or not tile.dtype.is_integer:
        raise expected(what, "an integer scalar", value)
    return tile


def as_dtype(value: Any) -> DType:
    if not isinstance(dtype := adopt(value), DType):
        raise expected("`dtype`", "a dtype, such as float32", value)
    return dtype


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A single item stands for a tuple of one."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def as_member(value: Any, cls: type[E], what: str) -> E:
    if not isinstance(value, cls):
        raise expected(what, f"a {cls.__name__}", value)
    return value


def _has_sides(value: Any) -> bool:
    return isinstance(value, Tile) and value.ndim > 0


def constant_int(value: Any, what: str) -> int:
    number = known(value)
    if not isinstance(number, int) or isinstance(number, bool) or _has_sides(value):
        advice = "; annotate the parameter that it comes from as Constant" if isinstance(value, Tile) else ""
        raise TileTypeError(f"{what} must be a constant integer, not {describe(value)}{advice}")
    return int(number)


def constant_ints(value: Any, what: str) -> tuple[int, ...]:
    return tuple(constant_int(item, f"Each item of {what}") for item in as_tuple(value))


def constant_flag(value: Any, what: str) -> bool:
    if known(value) not in (True, False) or _has_sides(value):
        raise expected(what, "a constant bool", value)
    return bool(value)


def as_shape(value: Any) -> Shape:
    shape = constant_ints(value, "a tile's shape")
    if any(side < 1 for side in shape):
        raise TileTypeError(f"Every side of a tile must be positive, but the shape is {shape}")
    if shape != padded(shape):
        strict.extension(Extension.SIDES, f"the shape is {shape}")
    return shape


def as_axis(value: Any, ndim: int) -> int:
    axis = constant_int(value, "The axis")
    if not -ndim <= axis < ndim:
        raise TileTypeError(f"Axis {axis} is out of range for rank {ndim}")
    return axis % ndim


def as_permutation(value: Any, ndim: int) -> tuple[int, ...]:
    axes = tuple(as_axis(axis, ndim) for axis in as_tuple(value))
    if sorted(axes) != list(range(ndim)):
        raise TileTypeError(f"{describe(value)} is not a permutation of {ndim} axes")
    return axes


# ---- Types


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _loose_category(number: Number) -> int:
    return 2 if isinstance(number, float) else int(not isinstance(number, bool))


def _promoted(first: DType, second: DType) -> DType | None:
    if first is second:
        return first
    if any(dtype.is_storage_only or dtype.is_pointer for dtype in (first, second)):
        return None
    if _category(first) != _category(second):
        return max(first, second, key=_category)
    if first.kind is not second.kind or first.bitwidth == second.bitwidth:
        return None
    return first if first.bitwidth > second.bitwidth else second


def promoted(first: DType, second: DType) -> DType:
    if dtype := _promoted(first, second):
        return dtype
    raise TileTypeError(f"{first} and {second} have no common type; convert one with astype()")


def common_dtype(*values: Tile | Number) -> DType:
    typed = [value.dtype for value in values if isinstance(value, Tile)]
    loose = [value for value in values if not isinstance(value, Tile)]
    if not typed:
        top = max(map(_loose_category, loose))
        defaults = [default_dtype(number) for number in loose if _loose_category(number) == top]
        return max(defaults, key=lambda dtype: (dtype.bitwidth, not dtype.is_signed))
    dtype = functools.reduce(promoted, typed)
    for number in loose:
        if _loose_category(number) > _category(dtype):
            dtype = promoted(dtype, default_dtype(number))
    return dtype


def convert(value: Tile | Number, dtype: DType, rounding: RoundingMode | None = None) -> Tile:
    """An explicit conversion."""
    if not isinstance(value, Tile):
        return constant(value, dtype)
    if value.dtype is dtype:
        return value
    if value.dtype.is_pointer or dtype.is_pointer:
        raise TileTypeError(f"{value.dtype} cannot be converted to {dtype}")
    number = known(value)
    if number is None or rounding or not abs(number) < 2**31:
        return wrap(builder().cast(ir(value), dtype, rounding))
    if value.dtype.is_float and dtype.is_integer:
        number = min(max(number, dtype.limits[0]), dtype.limits[1])
    return constant(number, dtype, value.shape)


def fitted(value: Tile | Number, dtype: DType) -> Tile:
    """As `convert`, but a loosely typed integer must be in the type's range."""
    if type(value) is int and dtype.is_integer and dtype.wrap(value) != value:
        raise TileValueError(f"{value} is out of range for {dtype}")
    return convert(value, dtype)


def implicitly(value: Any, dtype: DType, what: str) -> Tile:
    """A conversion that promotion would also make, as when a value is stored."""
    value = operand(value, what)
    if isinstance(value, Tile):
        allowed = _promoted(value.dtype, dtype) is dtype
    else:
        allowed = _loose_category(value) <= _category(dtype)
    if not allowed:
        raise TileTypeError(f"{what} is {describe(value)}, which does not convert to {dtype} without astype()")
    return fitted(value, dtype)


def counted(tile: Tile) -> Tile:
    """Bools as the integers 0 and 1."""
    return convert(tile, int32) if tile.dtype is bool_ else tile


def as_index(tile: Tile) -> Tile:
    """Integers as int32, or as int64 if that cannot hold them."""
    return convert(tile, int32 if tile.dtype is int32 or tile.dtype.bitwidth < 32 else int64)


# ---- Shapes


def common_shape(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(_in_rank(shape, rank), _in_rank(result, rank)))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise TileTypeError(f"The shapes {result} and {shape} cannot be broadcast together")
            result = tuple(map(max, pairs))
    return result


def _in_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def reshaped(tile: Tile, shape: Shape) -> Tile:
    if tile.shape == shape:
        return tile
    if (number := known(tile)) is not None:
        return Tile(Type(tile.dtype, shape), constant=number)
    return emit(Reshape(ir(tile)), tile.dtype, shape)


def broadcast(tile: Tile, shape: Shape) -> Tile:
    if tile.shape == shape:
        return tile
    ranked = _in_rank(tile.shape, len(shape))
    if len(ranked) > len(shape) or any(side not in (1, full) for side, full in zip(ranked, shape)):
        raise TileTypeError(f"The shape {tile.shape} cannot be broadcast to {shape}")
    if (number := known(tile)) is not None:
        return Tile(Type(tile.dtype, shape), constant=number)
    source = reshaped(tile, ranked) if tile.shape else tile
    return source if source.shape == shape else emit(Broadcast(ir(source)), tile.dtype, shape)


def unify(*values: Any, dtype: DType | None = None) -> tuple[Tile, ...]:
    """The values in their common shape, and in `dtype` or else their common type."""
    operands = [operand(value) for value in values]
    dtype = dtype or common_dtype(*operands)
    tiles = [fitted(value, dtype) for value in operands]
    shape = common_shape(*(tile.shape for tile in tiles))
    return tuple(broadcast(tile, shape) for tile in tiles)
