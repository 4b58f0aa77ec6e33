"""Other ways to address an array: as a grid of tiles, and by raw offsets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.core.dtypes import DType, bool_, int32, int64
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import Fixed, ir
from tilewright.ir.types import Shape
from tilewright.lang.access import Elements, Strided, tile_options
from tilewright.lang.arithmetic import cdiv
from tilewright.lang.operands import (
    as_axis,
    as_tile,
    broadcast,
    constant,
    convert,
    emit,
    implicitly,
    reshaped,
    wrap,
)
from tilewright.lang.shapes import positions
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Load, Store

_ORDER, _SCOPE = MemoryOrder.ACQ_REL, MemoryScope.DEVICE


def tile_elements(memory: Strided, index: Any, shape: Shape, steps: Shape, check_bounds: Any = True) -> Elements:
    """The elements of the tile at an index."""
    low, high = memory.index_dtype.limits
    indices, fits = [], constant(True, bool_)
    for axis, (at, step) in enumerate(zip(map(wrap, memory.tile_index(index)), steps)):
        indices.append(at * step + positions(shape, axis))
        fits &= (at >= -(-low // step)) & (at <= high // step)  # a tile far outside must not wrap into the array
    return Elements(memory, tuple(indices), fits, check_bounds)


@dataclass(frozen=True, eq=False, repr=False)
class TiledView:
    """An array as a grid of tiles of one shape. `Array.tiled_view` makes one.

    Its atomic stores update each element of a tile atomically, in relaxed order, and give nothing back.

    >>> rows = matrix.tiled_view((1, 4))
    >>> rows.atomic_store_add((2, 0), 100)
    >>> rows.load((2, 0))
    [[108, 109, 110, 111]]
    """

    _memory: Strided
    _shape: Fixed[Shape]
    _steps: Fixed[Shape]
    _padding: PaddingMode

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._memory.dtype

    @property
    def tile_shape(self) -> Shape:
        """The shape of every tile."""
        return self._shape.value

    @property
    def traversal_steps(self) -> Shape:
        """For each axis, the number of elements from the start of one tile to the start of the next."""
        return self._steps.value

    def num_tiles(self, axis: Any) -> Tile:
        """How many tiles start inside the array along an axis, as an int32.

        >>> vector.tiled_view(4, traversal_steps=3).num_tiles(0)
        3
        """
        axis = as_axis(axis, self._memory.ndim)
        return convert(cdiv(self._memory.extents[axis], self.traversal_steps[axis]), int32)

    def load(self, index: Any, *, check_bounds: bool = True, latency: Any = None, allow_tma: Any = None) -> Tile:
        """The tile at an index, with the options of the function `load`.

        >>> matrix.tiled_view((2, 2)).load((0, 1))
        [[2, 3], [6, 7]]
        """
        return self._load(index, **tile_options(check_bounds, latency, allow_tma))

    def store(
        self, index: Any, tile: Any, *, check_bounds: bool = True, latency: Any = None, allow_tma: Any = None
    ) -> None:
        """Writes a tile, which is broadcast to the view's shape, with the options of the function `store`.

        >>> vector.tiled_view(2).store(1, -1)
        >>> ct.load(vector, 0, 4)
        [0, 1, -1, -1]
        """
        self._store(index, tile, **tile_options(check_bounds, latency, allow_tma))

    def atomic_store_add(self, index: Any, update: Any, /) -> None:
        """Adds to the tile at an index.

        >>> vector.tiled_view(2).atomic_store_add(3, 10)
        >>> ct.load(vector, 3, 2)
        [16, 17]
        """
        self._update("add", index, update)

    def atomic_store_max(self, index: Any, update: Any, /) -> None:
        """Raises the tile at an index to at least `update`.

        >>> vector.tiled_view(2).atomic_store_max(3, 7)
        >>> ct.load(vector, 3, 2)
        [7, 7]
        """
        self._update("max", index, update)

    def atomic_store_min(self, index: Any, update: Any, /) -> None:
        """Lowers the tile at an index to at most `update`.

        >>> vector.tiled_view(2).atomic_store_min(3, 6)
        >>> ct.load(vector, 3, 2)
        [6, 6]
        """
        self._update("min", index, update)

    def atomic_store_and(self, index: Any, update: Any, /) -> None:
        """Applies `&` to the tile at an index.

        >>> vector.tiled_view(2).atomic_store_and(3, 3)
        >>> ct.load(vector, 3, 2)
        [2, 3]
        """
        self._update("and", index, update)

    def atomic_store_or(self, index: Any, update: Any, /) -> None:
        """Applies `|` to the tile at an index.

        >>> vector.tiled_view(2).atomic_store_or(3, 9)
        >>> ct.load(vector, 3, 2)
        [15, 15]
        """
        self._update("or", index, update)

    def atomic_store_xor(self, index: Any, update: Any, /) -> None:
        """Applies `^` to the tile at an index.

        >>> vector.tiled_view(2).atomic_store_xor(3, 3)
        >>> ct.load(vector, 3, 2)
        [5, 4]
        """
        self._update("xor", index, update)

    def _load(self, index: Any, **options: Any) -> Tile:
        memory, at = self._memory, self._memory.tile_index(index)
        op = Load(memory.view(), at, self.traversal_steps, self._padding, **options)
        return reshaped(emit(op, self.dtype, memory.in_full(self.tile_shape)), self.tile_shape)

    def _store(self, index: Any, tile: Any, **options: Any) -> None:
        memory, at = self._memory, self._memory.tile_index(index)
        stored = ir(broadcast(implicitly(tile, self.dtype, "The stored tile"), memory.in_full(self.tile_shape)))
        builder().emit(Store(memory.view(), at, self.traversal_steps, stored, **options))

    def _update(self, function: str, index: Any, update: Any) -> None:
        elements = tile_elements(self._memory, index, self._memory.in_full(self.tile_shape), self.traversal_steps)
        elements.update(function, update, MemoryOrder.RELAXED, MemoryScope.DEVICE)

    def __repr__(self) -> str:
        return f"<tiled_view[{self.dtype}, {self.tile_shape}]>"


@dataclass(frozen=True, eq=False, repr=False)
class RawArrayMemory:
    """An array's memory, addressed by offsets in elements. `Array.get_raw_memory` makes one.

    Its methods are `gather`, `scatter` and the atomic functions, with no bounds check.

    >>> raw = matrix.get_raw_memory()
    >>> raw.store_offset(9, 50)
    >>> raw.atomic_add_offset(9, 1), raw.load_offset(9)
    (50, 51)
    """

    _base: Tile
    _index_dtype: DType

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._memory(self._index_dtype).dtype

    def load_offset(self, offset: Any, /, *, mask: Any = None, padding_value: Any = 0, latency: Any = None) -> Tile:
        """The elements at these offsets, or `padding_value` where the mask is false.

        >>> i = ct.arange(4, dtype=ct.int32)
        >>> matrix.get_raw_memory().load_offset(i * 6, mask=i < 3, padding_value=-1)
        [0, 6, 12, -1]
        """
        return self._at(offset, mask).read(padding_value, latency)

    def store_offset(self, offset: Any, value: Any, /, *, mask: Any = None, latency: Any = None) -> None:
        """Writes at these offsets, where the mask is true.

        >>> matrix.get_raw_memory().store_offset(5, -1)
        >>> ct.load(matrix, (1, 1), ())
        -1
        """
        self._at(offset, mask).write(value, latency)

    def atomic_cas_offset(
        self,
        offset: Any,
        expected: Any,
        desired: Any,
        /,
        *,
        mask: Any = None,
        memory_order: MemoryOrder = _ORDER,
        memory_scope: MemoryScope = _SCOPE,
    ) -> Tile:
        """`atomic_cas` at these offsets, where the mask is true.

        >>> vector.get_raw_memory().atomic_cas_offset(6, 6, 3), ct.load(vector, 6, ())
        (6, 3)
        """
        return self._at(offset, mask).update("cas", desired, memory_order, memory_scope, expected)

    @staticmethod
    def _atomic(function: str, example: int) -> Callable[..., Tile]:
        def method(
            self: "RawArrayMemory",
            offset: Any,
            update: Any,
            /,
            *,
            mask: Any = None,
            memory_order: MemoryOrder = _ORDER,
            memory_scope: MemoryScope = _SCOPE,
        ) -> Tile:
            return self._at(offset, mask).update(function, update, memory_order, memory_scope)

        method.__name__ = method.__qualname__ = f"atomic_{function}_offset"
        method.__doc__ = f"""`atomic_{function}` at these offsets, where the mask is true.

        >>> vector.get_raw_memory().atomic_{function}_offset(6, 3), ct.load(vector, 6, ())
        (6, {example})
        """
        return method

    atomic_xchg_offset = _atomic("xchg", 3)
    atomic_add_offset = _atomic("add", 9)
    atomic_max_offset = _atomic("max", 6)
    atomic_min_offset = _atomic("min", 3)
    atomic_and_offset = _atomic("and", 2)
    atomic_or_offset = _atomic("or", 7)
    atomic_xor_offset = _atomic("xor", 5)

    def _memory(self, dtype: DType) -> Strided:
        return Strided(self._base, (constant(0, dtype),), (constant(1, dtype),), dtype)

    def _at(self, offset: Any, mask: Any) -> Elements:
        offset = as_tile(offset, "The offset")
        is_wide = offset.dtype is not int32 and offset.dtype.bitwidth >= 32
        return Elements(self._memory(int64 if is_wide else self._index_dtype), offset, mask, check_bounds=False)

    def __repr__(self) -> str:
        return f"<raw memory of {self.dtype}>"
