"""What each operation on memory does."""

from collections.abc import Iterator

import numpy as np

from tilewright.backends.interp.memory import Window, cells
from tilewright.backends.interp.operations import rules, undefined
from tilewright.backends.interp.state import Frame, at_position, first_position
from tilewright.backends.messages import corner
from tilewright.core.dtypes import int64
from tilewright.core.errors import TileCheckError
from tilewright.ir import numerics
from tilewright.ir.numerics import Array, bits_of
from tilewright.ir.types import Shape
from tilewright.tile import ops

Tiled = ops.Load | ops.Store
Indexed = ops.Gather | ops.Scatter | ops.Atomic


def shape_of(op: Tiled | Indexed) -> Shape:
    """The shape of the tile that is read or written."""
    return op.tile.shape if isinstance(op, ops.Store | ops.Scatter) else op.result.shape


def origin_of(op: Tiled, frame: Frame) -> list[int]:
    return [index * step for index, step in zip(frame.integers(op.index), op.steps)]


def covered(op: Tiled, frame: Frame) -> tuple[Window, tuple[slice, ...]]:
    """The memory under the tile, and its place in the tile. An unchecked access is clipped as well."""
    return frame[op.view].clip(origin_of(op, frame), op.accessed)


def footprint(op: Tiled | Indexed, frame: Frame) -> tuple[Array, Array]:
    """Which positions of the tile reach memory, and the addresses of those."""
    if isinstance(op, Tiled):
        part, place = covered(op, frame)
        active = np.zeros(shape_of(op), bool)
        active[place] = True
        return active, part.addresses().ravel()
    window, indices = frame[op.view], [frame[index] for index in op.indices]
    active = np.ones(shape_of(op), bool)
    if op.mask:
        active &= frame[op.mask]
    if op.checked:
        active &= window.contains(indices)
    addresses = np.broadcast_to(window.addresses(indices), active.shape)
    if not op.checked:
        _refuse_strays(op, frame, active, addresses)
    return active, addresses[active]


def _refuse_strays(op: Indexed, frame: Frame, active: Array, addresses: Array) -> None:
    """Stops an unchecked access before it leaves its array's memory, where it could crash the process."""
    window = frame[op.view]
    owner = frame.launch.owner(window)
    if owner is None and not window.size:
        return
    spans = [owner.span if owner else window.span, window.span]
    stray = active & ~np.any([(addresses >= span.start) & (addresses < span.stop) for span in spans], axis=0)
    if stray.any():
        position = first_position(stray)
        index = [int(frame[index][position]) for index in op.indices]
        raise TileCheckError(
            f"Out-of-range access in {frame}{at_position(position)}: index {index} of this unchecked "
            f"{op.mnemonic} is outside the memory of {owner.name if owner else 'the array'}",
            op.loc,
        )


@rules(ops.Advance)
def _advance(op: ops.Advance, frame: Frame) -> Array:
    pointer = op.pointer.dtype
    assert pointer.pointee is not None
    return numerics.constant(int(frame[op.pointer]) + int(frame[op.offset]) * pointer.pointee.bytes, pointer)


@rules(ops.ListItem)
def _list_item(op: ops.ListItem, frame: Frame) -> list[Array]:
    table, length, index = frame.integers([op.table, op.length, op.index])
    if not 0 <= index < length:
        raise TileCheckError(f"Index {index} is outside a list of {length} arrays, in {frame}", op.loc)
    width = len(op.results)
    row = Window(int64, table, (length, width), (width, 1)).array()[index]
    return [numerics.constant(slot, result.dtype) for slot, result in zip(row.tolist(), op.results)]


@rules(ops.View)
def _view(op: ops.View, frame: Frame) -> Window:
    return Window.from_slots(op.result.dtype, frame.integers([op.base, *op.extents, *op.strides]))


@rules(ops.Load)
def _load(op: ops.Load, frame: Frame) -> Array:
    part, place = covered(op, frame)
    if part.extents == op.result.shape:
        return part.array().copy()
    tile = undefined(op.result)
    tile[corner(op.accessed)] = numerics.constant(op.padding.fill, part.dtype)
    if part.size:
        tile[place] = part.array()
    return tile


@rules(ops.Store)
def _store(op: ops.Store, frame: Frame) -> None:
    part, place = covered(op, frame)
    if part.size:
        part.array()[...] = frame[op.tile][place]
        frame.launch.changes += 1


@rules(ops.Gather)
def _gather(op: ops.Gather, frame: Frame) -> Array:
    active, addresses = footprint(op, frame)
    tile = np.array(frame[op.fill])
    if addresses.size:
        memory, positions = cells(addresses, op.view.dtype)
        tile[active] = memory[positions]
    return tile


@rules(ops.Scatter)
def _scatter(op: ops.Scatter, frame: Frame) -> None:
    active, addresses = footprint(op, frame)
    if addresses.size:
        memory, positions = cells(addresses, op.view.dtype)
        memory[positions] = frame[op.tile][active]
        frame.launch.changes += 1


def _rounds(positions: Array) -> Iterator[Array]:
    """Splits the numbers of `positions` into groups in which no position repeats, earliest first."""
    order = np.argsort(positions, kind="stable")
    repeats = np.arange(order.size) - np.searchsorted(positions[order], positions[order])
    yield from np.split(order[np.argsort(repeats, kind="stable")], np.cumsum(np.bincount(repeats))[:-1])


@rules(ops.Atomic)
def _atomic(op: ops.Atomic, frame: Frame) -> Array:
    active, addresses = footprint(op, frame)
    tile = np.array(frame[op.expected]) if op.expected else np.zeros_like(np.asarray(frame[op.update]))
    if not addresses.size:
        return tile
    memory, positions = cells(addresses, op.view.dtype)
    updates, olds, before = frame[op.update][active], tile[active], memory[positions]
    for group in _rounds(positions):
        old, new = memory[positions[group]], updates[group]
        if op.function == "cas":
            new = np.where(bits_of(old) == bits_of(olds[group]), new, old)
        elif op.function != "xchg":
            new = numerics.implementation(op.function, op.view.dtype)(old, new)
        memory[positions[group]], olds[group] = new, old
    frame.launch.changes += memory[positions].tobytes() != before.tobytes()
    tile[active] = olds
    return tile
