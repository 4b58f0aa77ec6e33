"""Loading and storing: by tiles, by elements, and by rows."""

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import TileTypeError
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import Fixed
from tilewright.ir.types import Shape, with_side
from tilewright.lang.access import LOAD_ORDERS, STORE_ORDERS, Elements, ordering, padding_for, tile_options
from tilewright.lang.arrays import memory_of
from tilewright.lang.operands import (
    as_index,
    as_integer,
    as_shape,
    constant,
    constant_int,
    emit,
    expected,
    implicitly,
    reshaped,
)
from tilewright.lang.shapes import positions
from tilewright.lang.tiles import Tile
from tilewright.lang.views import TiledView
from tilewright.tile.notes import RowBounds, Undetermined


def _tiled(array: Any, shape: Shape, order: Any, padding: Any = PaddingMode.UNDETERMINED) -> TiledView:
    memory = memory_of(array).ordered(order)
    return TiledView(memory, Fixed(shape), Fixed(memory.in_full(shape)), padding_for(padding, memory.dtype))


def load(
    array: Any,
    /,
    index: Any,
    shape: Any,
    *,
    order: Any = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> Tile:
    """The tile that starts at `index * shape`. The shape `()` loads one element as a scalar.

    `order` first permutes the array's axes: "F" reverses them, and a tuple lists them. Elements
    outside the array are filled as `padding_mode` says; `check_bounds=False` promises that there
    are none. `latency` (1 to 10) and `allow_tma` are hints. A RELAXED or ACQUIRE `memory_order`
    needs a `memory_scope`.

    >>> ct.load(matrix, (1, 0), (2, 2))
    [[8, 9], [12, 13]]
    >>> ct.load(matrix, (0, 0), (1, 8), order="F", padding_mode=ct.PaddingMode.ZERO)
    [[0, 4, 8, 12, 0, 0, 0, 0]]
    """
    options = tile_options(check_bounds, latency, allow_tma) | ordering(memory_order, memory_scope, LOAD_ORDERS)
    return _tiled(array, as_shape(shape), order, padding_mode)._load(index, **options)


def store(
    array: Any,
    /,
    index: Any,
    tile: Any,
    *,
    order: Any = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
) -> None:
    """Writes a tile where `load` would read it, and drops the elements that fall outside the array.

    The tile has the array's rank, or a single element. Its type must promote to the array's.
    `memory_order` may also be RELAXED or RELEASE.

    >>> ct.store(vector, 1, ct.full(2, 9, ct.int32))
    >>> ct.load(vector, 0, 8)
    [0, 1, 9, 9, 4, 5, 6, 7]
    """
    options = tile_options(check_bounds, latency, allow_tma) | ordering(memory_order, memory_scope, STORE_ORDERS)
    tile = implicitly(tile, memory_of(array).dtype, "The stored tile")
    if math.prod(tile.shape) == 1:
        tile = reshaped(tile, (1,) * array.ndim)
    _tiled(array, tile.shape, order)._store(index, tile, **options)


def num_tiles(array: Any, /, axis: Any, shape: Any, order: Any = "C") -> Tile:
    """How many tiles of this shape cover an axis of the array, as an int32.

    >>> ct.num_tiles(matrix, 1, (8, 2))
    2
    """
    return _tiled(array, as_shape(shape), order).num_tiles(axis)


def gather(
    array: Any,
    indices: Any,
    /,
    *,
    mask: Any = None,
    padding_value: Any = 0,
    check_bounds: bool = True,
    latency: int | None = None,
) -> Tile:
    """The elements at the given indices: one integer tile for each axis, all broadcast to one shape.

    Where the mask is false, or an index is negative or too large, the result is `padding_value`.
    `check_bounds=False` promises that no index is.

    >>> i = ct.arange(4, dtype=ct.int32)
    >>> ct.gather(matrix, (i, i + 1), padding_value=-1)
    [1, 6, 11, -1]
    """
    return Elements(memory_of(array), indices, mask, check_bounds).read(padding_value, latency)


def scatter(
    array: Any,
    indices: Any,
    value: Any,
    /,
    *,
    mask: Any = None,
    check_bounds: bool = True,
    latency: int | None = None,
) -> None:
    """Writes where `gather` would read, and nowhere that it would pad. Of repeated indices, any may win.

    >>> ct.scatter(vector, ct.arange(4, dtype=ct.int32) * 3, -1)
    >>> ct.load(vector, 0, 8)
    [-1, 1, 2, -1, 4, 5, -1, 7]
    """
    Elements(memory_of(array), indices, mask, check_bounds).write(value, latency)


@dataclass(frozen=True, init=False)
class Slice:
    """For advanced indexing: a constant `length` of elements, from any `start`.

    >>> ct.Slice(3, 8).length
    8
    """

    start: Any
    length: Any

    def __init__(self, start: Any, length: Any, /) -> None:
        object.__setattr__(self, "start", start)
        object.__setattr__(self, "length", length)


def _rows(array: Any, indices: Any) -> Elements:
    memory = memory_of(array)
    items = memory.per_axis(indices, "the tuple of indices")
    sparse = [item for item in items if not isinstance(item, Slice)]
    if len(sparse) != 1 or not isinstance(sparse[0], Tile) or sparse[0].ndim != 1:
        raise expected("The indices", "one 1-D tile of integers, and a Slice for every other axis", indices)
    lengths = (constant_int(i.length, "A Slice's length") if isinstance(i, Slice) else i.shape[0] for i in items)
    shape = as_shape(tuple(lengths))
    tiles = tuple(
        as_index(as_integer(item.start, "A Slice's start")) + positions(shape, axis)
        if isinstance(item, Slice)
        else reshaped(item, with_side((1,) * len(shape), axis, shape[axis]))
        for axis, item in enumerate(items)
    )
    elements = Elements(memory, tiles)
    if session().is_checked:
        axis = next(axis for axis, item in enumerate(items) if item is sparse[0])
        builder().emit(RowBounds(memory.view(), elements.indices, axis))
    return elements


def load_advanced_indexing(
    array: Any,
    indices: Any,
    /,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    """Rows that need not be adjacent: one axis is indexed by a 1-D tile, and each other by a `Slice`.

    >>> ct.load_advanced_indexing(matrix, (ct.astile((3, 0), dtype=ct.int32), ct.Slice(1, 2)))
    [[13, 14], [1, 2]]
    """
    elements = _rows(array, indices)
    padding = constant(padding_for(padding_mode, array.dtype).fill, array.dtype)
    if padding_mode is PaddingMode.UNDETERMINED and session().is_checked:
        padding = emit(Undetermined(), array.dtype, elements.shape)
    return elements.read(padding, latency)


def store_advanced_indexing(
    array: Any, indices: Any, tile: Any, /, *, latency: int | None = None, allow_tma: bool | None = None
) -> None:
    """Writes a tile where `load_advanced_indexing` would read one of the same shape.

    >>> rows = ct.astile((3, 0), dtype=ct.int32)
    >>> ct.store_advanced_indexing(matrix, (rows, ct.Slice(1, 2)), ct.zeros((2, 2), ct.int32))
    >>> ct.load(matrix, (3, 0), (1, 4))
    [[12, 0, 0, 15]]
    """
    elements = _rows(array, indices)
    if isinstance(tile, Tile) and tile.shape != elements.shape:
        raise TileTypeError(f"The indices have shape {elements.shape}, but the tile has shape {tile.shape}")
    elements.write(tile, latency)
