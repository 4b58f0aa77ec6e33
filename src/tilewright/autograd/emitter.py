"""A builder with the tile operations that derivatives are made of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilewright.autograd.ops import Array, ArrayView, ElementAccess, Read, Scalar, TileAccess, view_of, written_tile
from tilewright.core.dtypes import DType, int32
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.ir.builder import Builder, Number
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.types import Handle, Shape, Type
from tilewright.tile.ops import (
    Access,
    Atomic,
    Broadcast,
    Gather,
    Iota,
    Load,
    Mma,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Store,
)


def with_side(shape: Shape, axis: int, side: int) -> Shape:
    return (*shape[:axis], side, *shape[axis + 1 :])


def accessed_shape(access: Access) -> Shape:
    return access.result.shape if isinstance(access, Load | Gather) else written_tile(access).shape


@contextmanager
def inserting(block: Block, position: int) -> Iterator["Emitter"]:
    """An emitter whose operations go into `block` at this position."""
    emitter = Emitter(Block())
    emitter.loc = block.ops[min(position, len(block.ops) - 1)].loc if block.ops else None
    yield emitter
    block.ops[position:position] = emitter.block.ops


class Emitter(Builder):
    def append(self, op: Op) -> Op:
        """Adds an operation that has its results already."""
        self.block.ops.append(op)
        return op

    def like(self, model: Value, number: Number) -> Value:
        return self.constant(number, model.dtype, model.shape)

    def scalar(self, name: str, dtype: DType = int32) -> Value:
        return self.value(Scalar(name), dtype)

    def where(self, condition: Value, if_true: Value | Number, if_false: Value | Number) -> Value:
        """A selection in which one side may be a Python number."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        first, second = (side if isinstance(side, Value) else self.like(model, side) for side in (if_true, if_false))
        return self.select(condition, first, second)

    # ---- Shapes

    def reshape(self, tile: Value, shape: Shape) -> Value:
        return tile if tile.shape == shape else self.value(Reshape(tile), tile.dtype, shape)

    def broadcast(self, tile: Value, shape: Shape) -> Value:
        return tile if tile.shape == shape else self.value(Broadcast(tile), tile.dtype, shape)

    def permute(self, tile: Value, axes: Sequence[int]) -> Value:
        return self.value(Permute(tile, tuple(axes)), tile.dtype, tuple(tile.shape[axis] for axis in axes))

    def transpose(self, tile: Value) -> Value:
        """Swaps the last two axes."""
        *batch, rows, columns = range(len(tile.shape))
        return self.permute(tile, (*batch, columns, rows))

    def positions(self, shape: Shape, axis: int, dtype: DType = int32) -> Value:
        """Each element's index along an axis."""
        line = self.value(Iota(), dtype, (shape[axis],))
        return self.broadcast(self.reshape(line, with_side((1,) * len(shape), axis, shape[axis])), shape)

    # ---- Sums

    def sum(self, tile: Value, axis: int) -> Value:
        """The axis stays, with length 1."""
        if tile.shape[axis] == 1:
            return tile
        scalar = Type(tile.dtype)
        body = self.region(lambda first, second: [self.apply("add", first, second)], scalar, scalar)
        return self.value(Reduce((tile,), axis, (0.0,), body), tile.dtype, with_side(tile.shape, axis, 1))

    def sum_to(self, tile: Value, shape: Shape) -> Value:
        """The transpose of a broadcast from `shape`."""
        if not shape:
            return self.reshape(self.sum(self.reshape(tile, (tile.size,)), 0), ())
        for axis, side in enumerate(shape):
            if side == 1:
                tile = self.sum(tile, axis)
        return tile

    def matmul(self, left: Value, right: Value, dtype: DType) -> Value:
        shape = (*left.shape[:-1], right.shape[-1])
        return self.value(Mma(left, right, self.constant(0, dtype, shape)), dtype, shape)

    # ---- Memory

    def view(self, array: Array) -> Value:
        whole = ArrayView(array, None, (), (), (), tuple(range(array.ndim)))
        return self.emit(whole, Handle(array.dtype, (0,) * array.ndim))[0]

    def view_like(self, access: Access, array: Array) -> Value:
        """The part of `array` that corresponds to what `access` goes through."""
        return self.emit(replace(view_of(access), array=array), Handle(array.dtype, access.view.shape))[0]

    def read(self, array: Array, index: Sequence[Value | int], shape: Shape) -> Value:
        """A tile of an array that the kernel does not change."""
        op = Read(self.view(array), self.integers(index), shape, PaddingMode.ZERO)
        return self.value(op, array.dtype, shape)

    def write(self, array: Array, index: Sequence[Value | int], tile: Value) -> None:
        self.emit(Store(self.view(array), self.integers(index), tile.shape, self.cast(tile, array.dtype)))

    def integers(self, items: Sequence[Value | int]) -> Values:
        return tuple(item if isinstance(item, Value) else self.constant(item, int32) for item in items)

    def load_at(self, access: Access, array: Array, constant: bool = False) -> Value:
        """The elements of `array` at the places that `access` touches, and zero where it touches none."""
        view, shape = self.view_like(access, array), accessed_shape(access)
        op: Op
        if isinstance(access, TileAccess):
            op = (Read if constant else Load)(view, access.index, access.steps, PaddingMode.ZERO)
        else:
            assert isinstance(access, ElementAccess)
            op = Gather(view, access.indices, access.mask, self.constant(0, array.dtype, shape), access.checked)
        return self.value(op, array.dtype, shape)

    def store_at(self, access: Access, array: Array, tile: Value) -> None:
        """Writes to `array` at the places that `access` touches."""
        view, tile = self.view_like(access, array), self.cast(tile, array.dtype)
        if isinstance(access, TileAccess):
            self.emit(Store(view, access.index, access.steps, tile))
        else:
            assert isinstance(access, ElementAccess)
            self.emit(Scatter(view, access.indices, access.mask, tile, access.checked))

    def update_at(self, access: Access, array: Array, function: str, tile: Value) -> Value:
        """Atomically updates `array` at the places that `access` touches, and gives the old values."""
        if isinstance(access, TileAccess):
            indices = tuple(self.along(access, axis, tile.shape) for axis in range(len(access.index)))
            mask, checked = None, True
        else:
            assert isinstance(access, ElementAccess)
            indices, mask, checked = access.indices, access.mask, access.checked
        view, update = self.view_like(access, array), self.cast(tile, array.dtype)
        op = Atomic(function, view, indices, mask, update, None, checked, MemoryOrder.RELAXED, MemoryScope.DEVICE)
        return self.value(op, array.dtype, tile.shape)

    def along(self, access: TileAccess, axis: int, shape: Shape) -> Value:
        """The index of each element of a tile along one axis. A tile far outside the array does not wrap into it."""
        index, step = access.index[axis], access.steps[axis]
        if step > 1:
            limit = index.dtype.limits[1] // step
            index = self.apply("max", self.apply("min", index, limit), -limit)
        first = self.broadcast(self.apply("mul", index, step), shape)
        return first if shape[axis] == 1 else self.apply("add", first, self.positions(shape, axis, index.dtype))
