"""Stores and atomics that reach every rank's copy of an array."""

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import TileTypeError
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir
from tilewright.ir.nodes import Value
from tilewright.lang.access import Strided, ordering, tile_options
from tilewright.lang.arrays import memory_of
from tilewright.lang.operands import as_tile, expected, implicitly, reshaped
from tilewright.lang.views import tile_elements
from tilewright.tile.ops import Store, View

_RELAXED = MemoryOrder.RELAXED
_ORDERS = (_RELAXED, MemoryOrder.RELEASE)


@dataclass(frozen=True, eq=False)
class MulticastArray:
    """An array of which every rank has a copy. A kernel can write to all of them at once, but cannot read it.

    `MulticastArray(copies)` takes a tuple of arrays of one dtype and shape, which a kernel writes in
    turn. `multicast_array_from_torch_symmetric_memory` leaves that to the NVLink switch where it can.

    >>> vectors.dtype, vectors.shape
    (<DType 'int32'>, (8,))
    """

    _copies: tuple
    _switched: tuple = ()
    """The array at its multicast address, if it has one."""

    def __post_init__(self) -> None:
        if not isinstance(self._copies, tuple) or len({(each.dtype, tuple(each.shape)) for each in self._copies}) != 1:
            raise ValueError("a MulticastArray takes a tuple of one or more arrays of one dtype and shape")

    @property
    def _any(self) -> Any:
        return (self._copies + self._switched)[0]

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self._any.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._any.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extent of each axis."""
        return tuple(self._any.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        """For each axis, the distance between neighbours."""
        return self._any.stride() if hasattr(self._any, "stride") else self._any.strides


class _Switched(Strided):
    def view(self) -> Value:
        view = super().view()
        assert isinstance(view.op, View)
        view.op.multicast = True
        return view


def _targets(array: Any) -> list[Strided]:
    if not isinstance(array, MulticastArray):
        raise expected("The first argument", "a MulticastArray", array)
    if array._switched and array.dtype.bitwidth >= 32:
        return [_Switched(**vars(memory_of(array._switched[0])))]
    if not array._copies:
        raise TileTypeError(f"A multicast address takes elements of 32 or 64 bits, not {array.dtype}")
    return [memory_of(copy) for copy in array._copies]


def _update(function: str, array: Any, index: Any, update: Any, check_bounds: Any, order: Any) -> None:
    order = ordering(order, MemoryScope.SYS, _ORDERS)["order"]
    for memory in _targets(array):
        shape = memory.in_full(as_tile(update, "The update").shape)
        tile_elements(memory, index, shape, shape, check_bounds).update(function, update, order, MemoryScope.SYS)


def multicast_store(
    array: Any, index: Any, tile: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Does what `store` does to every copy of a `MulticastArray`, at the system's scope. The order may be RELEASE.

    >>> ct.multicast_store(vectors, 1, ct.full(2, 9, ct.int32))
    >>> ct.load(vector, 0, 4)
    [0, 1, 9, 9]
    """
    options = tile_options(check_bounds, None, False) | ordering(memory_order, MemoryScope.SYS, _ORDERS)
    for memory in _targets(array):
        stored = implicitly(tile, memory.dtype, "The stored tile")
        shape = memory.in_full(stored.shape if math.prod(stored.shape) > 1 else ())
        builder().emit(Store(memory.view(), memory.tile_index(index), shape, ir(reshaped(stored, shape)), **options))


def multicast_atomic_store_add(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Adds to the tile at an index in every copy of a `MulticastArray`, each element atomically.

    >>> ct.multicast_atomic_store_add(vectors, 6, 3)
    >>> ct.load(vector, 6, ())
    9
    """
    _update("add", array, index, update, check_bounds, memory_order)


def multicast_atomic_store_max(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Raises the tile at an index to at least `update`, as `multicast_atomic_store_add` adds.

    >>> ct.multicast_atomic_store_max(vectors, 6, 7)
    >>> ct.load(vector, 6, ())
    7
    """
    _update("max", array, index, update, check_bounds, memory_order)


def multicast_atomic_store_min(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Lowers the tile at an index to at most `update`, as `multicast_atomic_store_add` adds.

    >>> ct.multicast_atomic_store_min(vectors, 6, 3)
    >>> ct.load(vector, 6, ())
    3
    """
    _update("min", array, index, update, check_bounds, memory_order)


def multicast_atomic_store_and(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Applies `&` to the tile at an index, as `multicast_atomic_store_add` adds.

    >>> ct.multicast_atomic_store_and(vectors, 6, 3)
    >>> ct.load(vector, 6, ())
    2
    """
    _update("and", array, index, update, check_bounds, memory_order)


def multicast_atomic_store_or(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Applies `|` to the tile at an index, as `multicast_atomic_store_add` adds.

    >>> ct.multicast_atomic_store_or(vectors, 6, 3)
    >>> ct.load(vector, 6, ())
    7
    """
    _update("or", array, index, update, check_bounds, memory_order)


def multicast_atomic_store_xor(
    array: Any, index: Any, update: Any, /, *, check_bounds: bool = True, memory_order: MemoryOrder = _RELAXED
) -> None:
    """Applies `^` to the tile at an index, as `multicast_atomic_store_add` adds.

    >>> ct.multicast_atomic_store_xor(vectors, 6, 3)
    >>> ct.load(vector, 6, ())
    5
    """
    _update("xor", array, index, update, check_bounds, memory_order)
