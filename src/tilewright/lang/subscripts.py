"""Subscripts of arrays, which give views of the same memory. An extension."""

from dataclasses import replace
from typing import Any

from tilewright.core.dtypes import int64
from tilewright.core.errors import TileTypeError
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import ir, known
from tilewright.lang.access import Strided
from tilewright.lang.arithmetic import cdiv, maximum, minimum, where
from tilewright.lang.operands import as_index, as_integer, constant, constant_int, convert, emit
from tilewright.lang.tiles import Tile
from tilewright.tile.notes import SliceBounds
from tilewright.tile.ops import Advance


def narrowed(memory: Strided, axis: int, start: Tile, stop: Tile) -> Strided:
    """The part from `start` up to `stop` along an axis. The kernel promises that it lies inside."""
    if session().is_checked:
        builder().emit(SliceBounds(ir(start), ir(stop), ir(memory.extents[axis]), axis))
    offset = convert(start, int64) * convert(memory.strides[axis], int64)
    base = memory.base if known(start) == 0 else emit(Advance(ir(memory.base), ir(offset)), memory.base.dtype)
    return replace(memory, base=base, extents=_with_size(memory.extents, axis, stop - start))


def subscripted(memory: Strided, items: list[Any]) -> Strided:
    """NumPy's basic indexing, by an integer or a slice for each axis, and a None for each new one."""
    axis = 0
    for item in items:
        if item is None:
            memory = _with_new_axis(memory, axis)
            axis += 1
        elif isinstance(item, slice):
            memory = _sliced(memory, axis, item)
            axis += 1
        else:
            memory = _indexed(memory, axis, item)
    return memory


def _with_size(sizes: tuple[Tile, ...], axis: int, *new: Tile) -> tuple[Tile, ...]:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def _with_new_axis(memory: Strided, axis: int) -> Strided:
    one = constant(1, memory.index_dtype)
    extents, strides = ((*sizes[:axis], one, *sizes[axis:]) for sizes in (memory.extents, memory.strides))
    return replace(memory, extents=extents, strides=strides)


def _from_start(position: Tile, extent: Tile) -> Tile:
    """A negative position counts from the end."""
    return where(position < 0, position + extent, position)


def index_along(item: Any, extent: Tile) -> Tile:
    """An integer in a subscript, as a position from the start of its axis."""
    index = as_index(as_integer(item, "An index into an array (for a tile of indices, see gather)"))
    number, length = known(index), known(extent)
    if number is not None and length is not None and not -length <= number < length:
        raise TileTypeError(f"Index {number} is out of range for an axis of length {length}")
    return _from_start(index, extent)


def _indexed(memory: Strided, axis: int, item: Any) -> Strided:
    extent = memory.extents[axis]
    start = convert(index_along(item, extent), extent.dtype)
    part = narrowed(memory, axis, start, start + 1)
    return replace(part, extents=_with_size(part.extents, axis), strides=_with_size(part.strides, axis))


def _sliced(memory: Strided, axis: int, item: slice) -> Strided:
    extent = memory.extents[axis]

    def clamped(bound: Any) -> Tile:
        position = _from_start(as_index(as_integer(bound, "A bound of a slice")), extent)
        if known(position) == 0:
            return constant(0, extent.dtype)
        return convert(minimum(maximum(position, 0), extent), extent.dtype)

    step = 1 if item.step is None else constant_int(item.step, "The step of a slice")
    if step < 1:
        raise TileTypeError(f"The step of an array's slice must be positive, not {step}; flip() reverses a tile")
    if item.start is not None or item.stop is not None:
        start = clamped(0 if item.start is None else item.start)
        stop = extent if item.stop is None else maximum(clamped(item.stop), start)
        memory = narrowed(memory, axis, start, stop)
    if step == 1:
        return memory
    extents = _with_size(memory.extents, axis, cdiv(memory.extents[axis], step))
    stride = convert(memory.strides[axis], memory.index_dtype) * step
    return replace(memory, extents=extents, strides=_with_size(memory.strides, axis, stride))
