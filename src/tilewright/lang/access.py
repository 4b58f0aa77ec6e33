"""What all operations on memory share: the description of an array, and the checks on options."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dtypes import DType, bool_, int32, int64
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir
from tilewright.ir.nodes import Value, Values
from tilewright.ir.types import Handle, Shape
from tilewright.lang.arithmetic import maximum, minimum
from tilewright.lang.operands import (
    as_index,
    as_integer,
    as_member,
    as_permutation,
    as_tile,
    as_tuple,
    broadcast,
    common_shape,
    constant,
    constant_flag,
    constant_int,
    convert,
    emit,
    expected,
    implicitly,
)
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Atomic, Gather, Scatter, View

LOAD_ORDERS = (MemoryOrder.WEAK, MemoryOrder.RELAXED, MemoryOrder.ACQUIRE)
STORE_ORDERS = (MemoryOrder.WEAK, MemoryOrder.RELAXED, MemoryOrder.RELEASE)
ATOMIC_ORDERS = (MemoryOrder.RELAXED, MemoryOrder.ACQUIRE, MemoryOrder.RELEASE, MemoryOrder.ACQ_REL)


@dataclass(frozen=True, eq=False)
class Strided:
    """Elements in global memory, as scalars that control flow can carry."""

    base: Tile
    extents: tuple[Tile, ...]
    strides: tuple[Tile, ...]
    index_dtype: DType
    """A type that holds every element's offset."""

    @property
    def dtype(self) -> DType:
        assert self.base.dtype.pointee
        return self.base.dtype.pointee

    @property
    def ndim(self) -> int:
        return len(self.extents)

    def ordered(self, order: Any) -> "Strided":
        """With the axes permuted as a load's `order` says."""
        if isinstance(order, str):
            if order not in ("C", "F"):
                raise expected("`order`", '"C", "F" or a tuple of axes', order)
            order = tuple(range(self.ndim))[:: 1 if order == "C" else -1]
        axes = as_permutation(order, self.ndim)
        extents, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.extents, self.strides))
        return Strided(self.base, extents, strides, self.index_dtype)

    def view(self) -> Value:
        extents, strides = (
            tuple(ir(convert(size, self.index_dtype)) for size in sizes) for sizes in (self.extents, self.strides)
        )
        return builder().emit(View(ir(self.base), extents, strides), Handle(self.dtype, (0,) * self.ndim))[0]

    def per_axis(self, value: Any, what: str) -> tuple[Any, ...]:
        items = as_tuple(value)
        if len(items) != self.ndim:
            raise TileTypeError(f"The array has rank {self.ndim}, but {what} has length {len(items)}")
        return items

    def in_full(self, shape: Shape) -> Shape:
        """A tile's shape in the array's rank: a scalar has sides of 1."""
        return self.per_axis(shape, f"the tile's shape {shape}") if shape else (1,) * self.ndim

    def tile_index(self, index: Any) -> Values:
        scalars = [as_index(as_integer(item, "Each item of the index")) for item in self.per_axis(index, "the index")]
        if self.index_dtype is int32:  # what is far outside the array must not wrap into it
            low, high = int32.limits
            scalars = [minimum(maximum(s, low), high) if s.dtype is int64 else s for s in scalars]
        return tuple(ir(convert(scalar, self.index_dtype)) for scalar in scalars)


def latency_hint(latency: Any) -> int | None:
    if latency is not None and not 1 <= (latency := constant_int(latency, "`latency`")) <= 10:
        raise TileValueError(f"`latency` must be from 1 to 10, not {latency}")
    return latency


def tile_options(check_bounds: Any, latency: Any, allow_tma: Any) -> dict[str, Any]:
    """The attributes that Load and Store share."""
    return {
        "checked": constant_flag(check_bounds, "`check_bounds`"),
        "latency": latency_hint(latency),
        "allow_tma": allow_tma is None or constant_flag(allow_tma, "`allow_tma`"),
    }


def ordering(order: Any, scope: Any, allowed: tuple[MemoryOrder, ...]) -> dict[str, Any]:
    order, scope = (
        as_member(order, MemoryOrder, "`memory_order`"),
        as_member(scope, MemoryScope, "`memory_scope`"),
    )
    if order not in allowed:
        raise TileTypeError(
            f"The memory order here must be one of {', '.join(o.name for o in allowed)}, not {order.name}"
        )
    if (order is MemoryOrder.WEAK) != (scope is MemoryScope.NONE):
        raise TileTypeError(f"The memory order {order.name} cannot have the scope {scope.name}")
    return {"order": order, "scope": scope}


def padding_for(mode: Any, dtype: DType) -> PaddingMode:
    mode = as_member(mode, PaddingMode, "`padding_mode`")
    if dtype.is_float:
        constant(mode.fill, dtype)  # which refuses a value that the type has nothing near
    elif mode not in (PaddingMode.UNDETERMINED, PaddingMode.ZERO):
        raise TileTypeError(f"An array of {dtype} cannot be padded with {mode.name}")
    return mode


class Elements:
    """The elements of an array that tiles of indices pick out."""

    def __init__(self, memory: Strided, indices: Any, mask: Any = None, check_bounds: Any = True) -> None:
        tiles = [as_tile(item, "Each index") for item in memory.per_axis(indices, "the tuple of indices")]
        for tile in tiles:
            if not tile.dtype.is_integer:
                raise expected("Each index", "an integer or a tile of integers", tile)
        self.memory, self.shape = memory, common_shape(*(tile.shape for tile in tiles))
        self.indices = tuple(ir(broadcast(as_index(tile), self.shape)) for tile in tiles)
        self.checked = constant_flag(check_bounds, "`check_bounds`")
        if mask is not None and (mask := as_tile(mask, "The mask")).dtype is not bool_:
            raise expected("The mask", "of bools", mask)
        self.mask = None if mask is None else ir(broadcast(mask, self.shape))

    def _operand(self, value: Any, what: str) -> Value:
        return ir(broadcast(implicitly(value, self.memory.dtype, what), self.shape))

    def read(self, padding: Any, latency: Any) -> Tile:
        is_default = type(padding) is int and padding == 0  # which suits bools too
        fill = self._operand(False if is_default else padding, "The padding value")
        op = Gather(self.memory.view(), self.indices, self.mask, fill, self.checked, latency=latency_hint(latency))
        return emit(op, self.memory.dtype, self.shape)

    def write(self, value: Any, latency: Any) -> None:
        tile, hint = self._operand(value, "The stored value"), latency_hint(latency)
        builder().emit(Scatter(self.memory.view(), self.indices, self.mask, tile, self.checked, latency=hint))

    def update(self, function: str, value: Any, order: Any, scope: Any, compared: Any = None) -> Tile:
        dtype = self.memory.dtype
        is_word = dtype.bitwidth >= 32 and not dtype.is_storage_only
        if function == "add":
            supported = is_word or (dtype.is_float and dtype.bitwidth == 16)
        else:
            supported = is_word and (dtype.is_integer or function in ("xchg", "cas", "min", "max"))
        if not supported:
            raise TileTypeError(f"There is no atomic {function} on {dtype}")
        if function in ("and", "or", "xor") and isinstance(value, Tile) and value.dtype is not dtype:
            raise expected(f"The update of an atomic {function}", f"of the array's type, {dtype}", value)
        update = self._operand(value, "The update")
        old = self._operand(compared, "The expected value") if function == "cas" else None
        options = ordering(order, scope, ATOMIC_ORDERS)
        op = Atomic(function, self.memory.view(), self.indices, self.mask, update, old, self.checked, **options)
        return emit(op, dtype, self.shape)
