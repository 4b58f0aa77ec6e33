"""What a kernel promises without the compiled code checking it: ranges and divisibility."""

import warnings

import numpy as np

from tilewright.backends.interp.accesses import Indexed, Tiled, covered, footprint, origin_of
from tilewright.backends.interp.memory import Window
from tilewright.backends.interp.state import Argument, Frame, Observer, at_position, first_position
from tilewright.backends.messages import corner
from tilewright.core.errors import TileCheckError, TileCheckWarning
from tilewright.ir.arith import Bitcast
from tilewright.ir.nodes import Op, Value
from tilewright.ir.numerics import Array
from tilewright.tile import ops
from tilewright.tile.notes import RowBounds, SliceBounds


class Promises(Observer):
    def __init__(self) -> None:
        self.warned: set[Op] = set()
        self.elements: dict[Argument, Array] = {}  # sorted addresses, for arrays with gaps

    def before(self, frame: Frame, op: Op) -> None:
        if isinstance(op, Tiled):
            self._check_tile(frame, op)
        elif isinstance(op, Indexed) and not op.checked:
            is_raw = frame[op.view].extents == (0,)
            (self._check_raw if is_raw else _check_indices)(frame, op)
        elif isinstance(op, ops.Extract | ops.Insert):
            _check_part(frame, op)
        elif isinstance(op, RowBounds):
            self._check_rows(frame, op)
        elif isinstance(op, SliceBounds):
            start, stop, extent = frame.integers([op.start, op.stop, op.extent])
            if not 0 <= start <= stop <= extent:
                raise TileCheckError(
                    f"Bad slice in {frame}: {start}:{stop} along axis {op.axis}, whose length is {extent}",
                    op.loc,
                )
        elif isinstance(op, ops.Assume) and (value := int(frame[op.source])) % op.divisor:
            what = f"the address {value:#x}" if op.source.dtype.is_pointer else value
            raise TileCheckError(f"False assumption in {frame}: {what} is not divisible by {op.divisor}", op.loc)
        if isinstance(op, Tiled | Indexed):
            _check_view(frame, op)

    def _check_tile(self, frame: Frame, op: Tiled) -> None:
        window, shape, (part, _) = frame[op.view], op.accessed, covered(op, frame)
        if part.extents == shape:
            return
        origin = origin_of(op, frame)
        tile = f"tile {tuple(frame.integers(op.index))} of shape {shape}"
        if not op.checked:
            position = first_position(~footprint(op, frame)[0][corner(shape)])
            raise TileCheckError(
                f"Out-of-range access in {frame}: with check_bounds=False, {tile} reaches element "
                f"{np.add(origin, position).tolist()} of {frame.launch.describe(window)}",
                op.loc,
            )
        if not part.size and window.size:
            message = (
                f"In {frame}, {tile} starts at element {origin}, wholly outside "
                f"{frame.launch.describe(window)}. A tile's index counts tiles, not elements."
            )
            self._warn(frame, op, message)

    def _check_rows(self, frame: Frame, op: RowBounds) -> None:
        """Consecutive rows may run over the edge, as a tile may, if some are inside."""
        window, indices = frame[op.view], [frame[index] for index in op.indices]
        others = tuple(axis for axis in range(len(indices)) if axis != op.axis)
        is_inside, rows = window.contains(indices).any(axis=others), indices[op.axis].max(axis=others)
        if is_inside.all() or not window.size or (is_inside.any() and (np.diff(rows) == 1).all()):
            return
        (at,) = first_position(~is_inside)
        origin = [int(np.take(index, at, op.axis).flat[0]) for index in indices]
        message = (
            f"In {frame}, item {at} of the tile of indices picks the row that starts at element {origin}, "
            f"wholly outside {frame.launch.describe(window)}."
        )
        self._warn(frame, op, message)

    def _warn(self, frame: Frame, op: Op, message: str) -> None:
        if op not in self.warned:
            self.warned.add(op)
            place = (op.loc.file, op.loc.line) if op.loc else (frame.launch.function.name, 0)
            warnings.warn_explicit(message, TileCheckWarning, *place)

    def _check_raw(self, frame: Frame, op: Indexed) -> None:
        """Finding the footprint refuses what is past either end, which leaves the gaps between rows."""
        (active, addresses), owner = footprint(op, frame), frame.launch.owner(frame[op.view])
        if owner is None or owner.window.size * owner.window.dtype.bytes >= len(owner.span):
            return
        if owner not in self.elements:
            self.elements[owner] = np.sort(owner.window.addresses(), axis=None)
        starts = self.elements[owner]
        stray = np.zeros_like(active)
        stray[active] = addresses - starts[starts.searchsorted(addresses, "right") - 1] >= owner.window.dtype.bytes
        if stray.any():
            position = first_position(stray)
            offset = frame[op.indices[0]][position]
            raise TileCheckError(
                f"Out-of-range access in {frame}{at_position(position)}: offset {offset} "
                f"falls between the elements of {owner.name}, whose strides are {owner.window.strides}",
                op.loc,
            )


def _check_indices(frame: Frame, op: Indexed) -> None:
    window: Window = frame[op.view]
    indices = [frame[index] for index in op.indices]
    outside = ~window.contains(indices) & (frame[op.mask] if op.mask else True)
    if outside.any():
        position = first_position(outside)
        raise TileCheckError(
            f"Out-of-range access in {frame}{at_position(position)}: with check_bounds=False, index "
            f"{[int(index[position]) for index in indices]} is outside {frame.launch.describe(window)}",
            op.loc,
        )


def _check_view(frame: Frame, op: Tiled | Indexed) -> None:
    """IR from another language states its own extents and strides, which may overrun the array that it was given."""
    window, start = frame[op.view], int(frame[_first_pointer(op.array.base)])
    homes = [it for it in frame.launch.arguments if start in it.span or start == it.window.address]
    if not homes or (op.checked and any(it.window == window for it in homes)):
        return
    addresses = footprint(op, frame)[1]
    inside = np.any([(addresses >= it.span.start) & (addresses < it.span.stop) for it in homes], axis=0)
    if not inside.all():
        home = homes[0]
        offset = (int(addresses[~inside][0]) - home.window.address) // window.dtype.bytes
        raise TileCheckError(
            f"Out-of-range access in {frame}: a view with extents {window.extents} and strides {window.strides} "
            f"reaches offset {offset} of {home.name}, whose shape is {home.window.extents}",
            op.loc,
        )


def _first_pointer(pointer: Value) -> Value:
    """The pointer that this one was made from."""
    while isinstance(pointer.op, ops.Advance | ops.Assume | Bitcast):
        source = pointer.op.pointer if isinstance(pointer.op, ops.Advance) else pointer.op.source
        if not source.dtype.is_pointer:
            break
        pointer = source
    return pointer


def _check_part(frame: Frame, op: ops.Extract | ops.Insert) -> None:
    part = op.part if isinstance(op, ops.Insert) else op.result
    index = tuple(frame.integers(op.index))
    counts = tuple(whole // side for whole, side in zip(op.source.shape, part.shape))
    if not all(0 <= number < count for number, count in zip(index, counts)):
        raise TileCheckError(
            f"Out-of-range {op.mnemonic} in {frame}: the index is {index}, but a tile of shape "
            f"{op.source.shape} has {counts} parts of shape {part.shape}",
            op.loc,
        )
