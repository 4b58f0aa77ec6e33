"""Moving a tile's elements about."""

import math
from typing import Any

from tilewright.core.dtypes import int32
from tilewright.core.errors import TileTypeError
from tilewright.frontend.values import describe, ir, known
from tilewright.ir.nodes import Values
from tilewright.ir.types import Shape, is_power_of_two, next_power_of_two, with_side
from tilewright.lang.operands import (
    as_axis,
    as_integer,
    as_permutation,
    as_shape,
    as_tile,
    as_tuple,
    broadcast,
    common_shape,
    constant_int,
    constant_ints,
    convert,
    emit,
    expected,
    implicitly,
    reshaped,
)
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Cat, Extract, Insert, Iota, Permute, Take


def positions(shape: Shape, axis: int) -> Tile:
    """Each element's index along `axis`, in a tile that broadcasts to `shape`."""
    return reshaped(emit(Iota(), int32, (shape[axis],)), with_side((1,) * len(shape), axis, shape[axis]))


def reshape(x: Any, /, shape: Any) -> Tile:
    """The same elements, in row-major order, in another shape. One side may be -1, for what remains.

    >>> ct.reshape(ct.load(vector, 0, 8), (-1, 4))
    [[0, 1, 2, 3], [4, 5, 6, 7]]
    """
    x, wanted = as_tile(x), constant_ints(shape, "a tile's shape")
    size = math.prod(x.shape)
    if wanted.count(-1) == 1:
        rest = math.prod(as_shape(tuple(side for side in wanted if side != -1)))
        wanted = with_side(wanted, wanted.index(-1), max(size // rest, 1))
    if math.prod(wanted) != size:
        raise TileTypeError(f"A tile of shape {x.shape} cannot be reshaped to {describe(shape)}")
    return reshaped(x, as_shape(wanted))


def expand_dims(x: Any, /, axis: Any) -> Tile:
    """The tile with a new side of length 1, as None in a subscript also gives.

    >>> ct.expand_dims(ct.arange(2, dtype=ct.int32), -1)
    [[0], [1]]
    """
    x = as_tile(x)
    axis = as_axis(axis, x.ndim + 1)
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def broadcast_to(x: Any, /, shape: Any) -> Tile:
    """The tile repeated along new leading sides, and along its sides of length 1.

    >>> ct.broadcast_to(ct.arange(2, dtype=ct.int32)[:, None], (2, 2))
    [[0, 0], [1, 1]]
    """
    return broadcast(as_tile(x), as_shape(shape))


def permute(x: Any, /, axes: Any) -> Tile:
    """The tile whose axis `i` is the operand's axis `axes[i]`.

    >>> ct.permute(ct.zeros((2, 4, 8), ct.int32), (2, 0, 1)).shape
    (8, 2, 4)
    """
    x = as_tile(x)
    axes = as_permutation(axes, x.ndim)
    shape = tuple(x.shape[axis] for axis in axes)
    if known(x) is not None or list(axes) == sorted(axes):
        return reshaped(x, shape)
    return emit(Permute(ir(x), axes), x.dtype, shape)


def transpose(x: Any, /, axis0: Any = None, axis1: Any = None) -> Tile:
    """The tile with two axes swapped. They must be named unless there are only two.

    >>> ct.transpose(ct.load(matrix, (0, 0), (2, 2)))
    [[0, 4], [1, 5]]
    """
    x = as_tile(x)
    if axis0 is None and axis1 is None and x.ndim == 2:
        axis0, axis1 = 0, 1
    if axis0 is None or axis1 is None:
        raise TileTypeError(f"transpose() needs a 2-D tile or two axes; the tile has shape {x.shape}")
    first, second = as_axis(axis0, x.ndim), as_axis(axis1, x.ndim)
    return permute(x, tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))


def cat(tiles: Any, /, axis: Any) -> Tile:
    """Two tiles of one shape and type, joined along an axis. As an extension, any number, of any lengths along it.

    >>> ct.cat((ct.load(vector, 3, 2), ct.load(vector, 0, 2)), 0)
    [6, 7, 0, 1]
    """
    if not isinstance(tiles, (tuple, list)) or not tiles:
        raise expected("The first argument of cat()", "a tuple of one or more tiles", tiles)
    if len(tiles) == 1:
        as_axis(axis, as_tile(tiles[0]).ndim)
        return as_tile(tiles[0])
    half = next_power_of_two(len(tiles)) // 2
    first, second = cat(tiles[:half], axis), cat(tiles[half:], axis)
    axis = as_axis(axis, first.ndim)
    alike = first.ndim == second.ndim and with_side(first.shape, axis) == with_side(second.shape, axis)
    if first.dtype is not second.dtype or not alike:
        raise TileTypeError(f"cat() needs tiles of one dtype that differ only along axis {axis}, not {describe(tiles)}")
    shape = with_side(first.shape, axis, first.shape[axis] + second.shape[axis])
    return emit(Cat(ir(first), ir(second), axis), first.dtype, shape)


def _part(x: Tile, index: Any, shape: Shape) -> tuple[Values, Shape]:
    """A checked index among the parts of this shape, and the shape in full."""
    shape, index = shape or (1,) * x.ndim, as_tuple(index)
    if len(shape) != x.ndim or any(part > side for part, side in zip(shape, x.shape)):
        raise TileTypeError(f"A tile of shape {x.shape} does not divide into parts of shape {shape}")
    if len(index) != x.ndim:
        raise TileTypeError(f"The index has {len(index)} items, but the tile has rank {x.ndim}")
    scalars = [as_integer(item, "Each item of the index") for item in index]
    for scalar, part, side in zip(scalars, shape, x.shape):
        if not 0 <= (known(scalar) or 0) < side // part:
            raise TileTypeError(f"Index {scalar} is out of range: a side of {side} has {side // part} parts of {part}")
    return tuple(ir(convert(scalar, int32)) for scalar in scalars), shape


def extract(x: Any, /, index: Any, shape: Any) -> Tile:
    """One of the parts of this shape that the tile divides into. The index counts parts, as in `load`.

    Where a side of the part does not divide the tile's, what is left over belongs to no part.

    >>> ct.extract(ct.load(matrix, (0, 0), (4, 4)), (1, 1), (2, 2))
    [[10, 11], [14, 15]]
    """
    x, shape = as_tile(x), as_shape(shape)
    at, full = _part(x, index, shape)
    return reshaped(x if full == x.shape else emit(Extract(ir(x), at), x.dtype, full), shape)


def insert(x: Any, /, index: Any, value: Any) -> Tile:
    """A new tile, with `value` in place of the part that `extract` would give.

    >>> ct.insert(ct.zeros(4, ct.int32), 1, ct.load(vector, 3, 2))
    [0, 0, 6, 7]
    """
    x = as_tile(x)
    value = value if isinstance(value, Tile) else implicitly(value, x.dtype, "The value")
    if value.dtype is not x.dtype:
        raise TileTypeError(f"{value.dtype} cannot be inserted into a tile of {x.dtype}")
    at, full = _part(x, index, value.shape)
    part = reshaped(value, full)
    return part if full == x.shape else emit(Insert(ir(x), at, ir(part)), x.dtype, x.shape)


def take_along_axis(x: Any, indices: Any, /, axis: Any = -1) -> Tile:
    """For each index, the element at that position along `axis`. An extension.

    The two tiles have one rank, and their other sides broadcast. Indices count modulo the side.

    >>> ct.take_along_axis(ct.load(matrix, (0, 0), (2, 4)), ct.astile(((3,), (-2,)), dtype=ct.int32), 1)
    [[3], [6]]
    """
    x, indices = as_tile(x), as_tile(indices, "The indices")
    axis = as_axis(axis, x.ndim)
    if not indices.dtype.is_integer or indices.ndim != x.ndim:
        raise expected("The indices", f"a tile of integers of rank {x.ndim}", indices)
    others = common_shape(with_side(x.shape, axis, 1), with_side(indices.shape, axis, 1))
    shape = with_side(others, axis, indices.shape[axis])
    source = broadcast(x, with_side(others, axis, x.shape[axis]))
    if indices.dtype is not int32:
        indices = _modulo(indices, x.shape[axis])
    return emit(Take(ir(source), ir(broadcast(indices, shape)), axis), x.dtype, shape)


def _modulo(number: Tile, side: int) -> Tile:
    """An int32 with the same remainder by `side`, which it keeps when a position is added to it or taken from it."""
    if is_power_of_two(side):  # wrapping changes no such remainder
        return convert(number, int32)
    wide = number if number.dtype.bitwidth >= 32 else convert(number, int32)
    return convert(wide % side, int32)


def flip(x: Any, /, axis: Any = None) -> Tile:
    """The tile reversed along an axis, several, or by default all. An extension.

    >>> ct.flip(ct.load(matrix, (0, 0), (2, 2)), 1)
    [[1, 0], [5, 4]]
    """
    x = as_tile(x)
    for each in range(x.ndim) if axis is None else as_tuple(axis):
        each = as_axis(each, x.ndim)
        at, side = positions(x.shape, each), x.shape[each]
        x = take_along_axis(x, at ^ (side - 1) if is_power_of_two(side) else side - 1 - at, each)
    return x


def roll(x: Any, /, shift: Any, axis: Any = -1) -> Tile:
    """The tile rotated by `shift` places towards higher indices. An extension.

    >>> ct.roll(ct.arange(4, dtype=ct.int32), 1)
    [3, 0, 1, 2]
    """
    x = as_tile(x)
    axis = as_axis(axis, x.ndim)
    return take_along_axis(x, positions(x.shape, axis) - _modulo(as_integer(shift, "`shift`"), x.shape[axis]), axis)


def per_axis_items(key: Any, ndim: int, subject: str) -> list[Any]:
    """The items of a subscript, with whole slices for the axes that it leaves out or that `...` stands for."""
    items = list(as_tuple(key))
    if not any(item is ... for item in items):
        items.append(...)
    spare = ndim - sum(item is not None for item in items) + 1
    at, *more = (at for at, item in enumerate(items) if item is ...)
    if spare < 0 or more:
        raise TileTypeError(f"There are too many indices for {subject}")
    items[at : at + 1] = [slice(None)] * spare
    return items


def subscript(x: Tile, key: Any) -> Tile:
    """`x[key]`."""
    axis, shape = 0, []
    for item in per_axis_items(key, x.ndim, f"a tile of shape {x.shape}"):
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            x = _sliced(x, axis, item)
            shape.append(x.shape[axis])
        else:
            index = as_integer(item, "An index into a tile (for a tile of indices, see take_along_axis)")
            is_from_end = -x.shape[axis] <= (known(index) or 0) < 0
            x = _along(x, axis, index + x.shape[axis] if is_from_end else index, 1)
        axis += 1
    return reshaped(x, tuple(shape))


def leading(x: Tile, axis: int, length: int) -> Tile:
    """The first `length` elements along an axis."""
    return x if length == x.shape[axis] else _along(x, axis, 0, length)


def _along(x: Tile, axis: int, index: Any, length: int) -> Tile:
    return extract(x, with_side((0,) * x.ndim, axis, index), with_side(x.shape, axis, length))


def _sliced(x: Tile, axis: int, item: slice) -> Tile:
    bounds = (b if b is None else constant_int(b, "A bound of a slice") for b in (item.start, item.stop, item.step))
    chosen = range(x.shape[axis])[slice(*bounds)]
    if chosen == range(x.shape[axis]):
        return x
    if not chosen:
        raise TileTypeError(f"The slice has none of the {x.shape[axis]} elements, but a tile cannot be empty")
    if chosen.step == 1 and chosen.start % len(chosen) == 0:
        return _along(x, axis, chosen.start // len(chosen), len(chosen))
    if chosen.step * len(chosen) == x.shape[axis] and is_power_of_two(chosen.step):  # one of the interleaved combs
        combs = reshaped(x, with_side(x.shape, axis, len(chosen), chosen.step))
        return reshaped(_along(combs, axis + 1, chosen.start, 1), with_side(x.shape, axis, len(chosen)))
    indices = positions(with_side(x.shape, axis, len(chosen)), axis) * chosen.step + chosen.start
    return take_along_axis(x, indices, axis)
