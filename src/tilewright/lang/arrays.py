"""Arrays, as kernels see them."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any, SupportsIndex, overload

from tilewright.core.dtypes import DType, int32, int64
from tilewright.core.errors import TileStepError, TileTypeError
from tilewright.core.modes import PaddingMode
from tilewright.core.signature import ArraySpec, Size
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import Fixed, describe, ir, known
from tilewright.ir.nodes import Values
from tilewright.ir.types import Type
from tilewright.lang.access import Strided, padding_for
from tilewright.lang.operands import (
    as_axis,
    as_index,
    as_integer,
    as_shape,
    as_tuple,
    common_dtype,
    constant,
    constant_ints,
    convert,
    expected,
    wrap,
)
from tilewright.lang.shapes import per_axis_items
from tilewright.lang.subscripts import index_along, narrowed, subscripted
from tilewright.lang.tiles import Tile
from tilewright.lang.views import RawArrayMemory, TiledView
from tilewright.tile.ops import ListItem

_Subscript = SupportsIndex | slice | EllipsisType | None


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """Elements in global memory, with any strides. A kernel gets one for each array argument.

    >>> matrix.ndim, matrix.shape, matrix.strides
    (2, (4, 4), (4, 1))

    As an extension, a subscript gives a view of the same memory, as in NumPy. A slice is clipped to the array,
    and its step is a positive constant. An integer must be in range; one for every axis loads the element.

    >>> ct.load(matrix[1:, -1], 0, 3), matrix[2, 1]
    ([7, 11, 15], 9)
    """

    _memory: Strided

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._memory.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._memory.ndim

    @property
    def shape(self) -> tuple[Tile, ...]:
        """The extent of each axis: a run-time integer, unless an `ArrayAnnotation` makes it a constant."""
        return _sizes(self._memory.extents)

    @property
    def strides(self) -> tuple[Tile, ...]:
        """For each axis, the distance in elements between neighbours."""
        return _sizes(self._memory.strides)

    @property
    def foreign_pointer(self) -> Tile:
        """The address of the first element, as a scalar for `from_foreign`."""
        return self._memory.base

    @staticmethod
    def from_foreign(pointer: Any, shape: Any, strides: Any) -> "Array":
        """An array at an address, with strides in elements. Nothing checks that the memory is there.

        >>> columns = ct.Array.from_foreign(vector.foreign_pointer, (2, 4), (1, 2))
        >>> ct.load(columns, (0, 0), (2, 4))
        [[0, 2, 4, 6], [1, 3, 5, 7]]
        """
        if not (isinstance(pointer, Tile) and pointer.dtype.is_pointer and not pointer.shape):
            raise expected("`pointer`", "a scalar foreign pointer", pointer)
        rank = len(as_tuple(shape))
        if rank != len(as_tuple(strides)):
            raise TileTypeError(f"The shape {describe(shape)} and the strides {describe(strides)} differ in length")
        sizes = [as_index(as_integer(size, "Each extent and stride")) for size in as_tuple(shape) + as_tuple(strides)]
        dtype = common_dtype(constant(0, int32), *sizes)
        sizes = [convert(size, dtype) for size in sizes]
        bounds = [2**31 if (number := known(size)) is None else abs(number) for size in sizes]
        fits = dtype is int32 and sum(n * step for n, step in zip(bounds[:rank], bounds[rank:])) < 2**31
        return Array(Strided(pointer, tuple(sizes[:rank]), tuple(sizes[rank:]), int32 if fits else int64))

    def slice(self, axis: Any, start: Any, stop: Any) -> "Array":
        """The part from `start` up to `stop` along an axis, in the same memory. It must lie inside.

        >>> ct.load(vector.slice(0, 3, 6), 0, 4, padding_mode=ct.PaddingMode.ZERO)
        [3, 4, 5, 0]
        """
        memory, axis = self._memory, as_axis(axis, self.ndim)
        dtype = memory.extents[axis].dtype
        start, stop = (convert(as_integer(bound, "A bound of a slice"), dtype) for bound in (start, stop))
        constants = [n for bound in (0, start, stop) if (n := known(bound)) is not None]
        if constants != sorted(constants):
            raise TileTypeError(f"A slice needs 0 <= start <= stop, but they are {start} and {stop}")
        return Array(narrowed(memory, axis, start, stop))

    def tiled_view(
        self,
        tile_shape: Any,
        *,
        padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
        traversal_steps: Any = None,
    ) -> TiledView:
        """The array as a grid of tiles that start `traversal_steps` apart, by default side by side.

        >>> windows = vector.tiled_view(4, traversal_steps=1)
        >>> windows.load(3)
        [3, 4, 5, 6]
        """
        shape = as_shape(tile_shape)
        steps = self._memory.in_full(shape)
        if traversal_steps is not None:
            steps = constant_ints(self._memory.per_axis(traversal_steps, "`traversal_steps`"), "`traversal_steps`")
            if any(step < 1 for step in steps):
                raise TileStepError(f"`traversal_steps` must be positive, not {steps}")
        return TiledView(self._memory, Fixed(shape), Fixed(steps), padding_for(padding_mode, self.dtype))

    def get_raw_memory(self) -> RawArrayMemory:
        """The memory from the first element on, addressed by offsets in elements, with no bounds check.

        >>> matrix.get_raw_memory().load_offset(ct.arange(4, dtype=ct.int32) * 5)
        [0, 5, 10, 15]
        """
        return RawArrayMemory(self._memory.base, self._memory.index_dtype)

    @overload
    def __getitem__(self, key: SupportsIndex | tuple[SupportsIndex, ...]) -> Tile: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> "Array": ...
    def __getitem__(self, key: Any) -> Any:
        items = per_axis_items(key, self.ndim, f"an array of rank {self.ndim}")
        if any(item is None or isinstance(item, slice) for item in items):
            return Array(subscripted(self._memory, items))
        return self.tiled_view(()).load(tuple(map(index_along, items, self._memory.extents)))

    def __repr__(self) -> str:
        sides = ", ".join("?" if known(extent) is None else f"{extent}" for extent in self._memory.extents)
        wide = ", indexed with int64" * (self._memory.index_dtype is int64)
        return f"<array[{self.dtype}, ({sides}){wide}]>"


def _sizes(sizes: tuple[Tile, ...]) -> tuple[Any, ...]:
    """In a static expression, constant ones are Python integers."""
    return tuple(size if known(size) is None else int(size) for size in sizes) if session().is_static else sizes


def memory_of(array: Any) -> Strided:
    if not isinstance(array, Array):
        raise expected("The first argument", "an array", array)
    return array._memory


def from_slots(spec: ArraySpec, slots: Values, name: str) -> Array:
    def size(known: Size, slot: int, kind: str, axis: int) -> Tile:
        slots[slot].name = f"{name}_{kind}{axis}"
        return wrap(slots[slot]) if known.constant is None else constant(known.constant, spec.index_dtype)

    slots[0].name = name
    extents = tuple(size(each, 1 + axis, "shape", axis) for axis, each in enumerate(spec.extents))
    strides = tuple(size(each, 1 + spec.ndim + axis, "stride", axis) for axis, each in enumerate(spec.strides))
    return Array(Strided(wrap(slots[0]), extents, strides, int32 if spec.index_dtype is int32 else int64))


@dataclass(frozen=True, eq=False, repr=False)
class ArrayList:
    """A list argument. Its length and the index into it may be known only at run time."""

    _table: Tile
    _length: Tile
    _element: Fixed[ArraySpec]

    def __len__(self) -> Any:
        return self._length

    def __getitem__(self, index: Any) -> Array:
        spec, at = self._element.value, convert(as_integer(index, "The index into a list"), int32)
        if (known(at) or 0) < 0:
            at = at + self._length
        slots = builder().emit(ListItem(ir(self._table), ir(self._length), ir(at)), *map(Type, spec.slots))
        return from_slots(spec, slots, "item")

    def __repr__(self) -> str:
        return f"<list of arrays of {self._element.value.dtype}>"
