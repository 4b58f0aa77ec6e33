"""Whether TMA can make an access, and how it then sees the array."""

import math
from dataclasses import replace

from tilewright.core.dtypes import DType, bfloat16, float16, float32, unsigned
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.gpu.analysis import windows
from tilewright.gpu.analysis.contiguity import SECTOR
from tilewright.gpu.analysis.corners import odd_bits
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box, leading
from tilewright.gpu.options import Context
from tilewright.ir.types import Shape, is_power_of_two, with_side
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2, twos
from tilewright.layout.mma import CORE_ROWS
from tilewright.layout.registers import Layout
from tilewright.layout.shared import BANK_ROW, CHUNK, SharedLayout, Trim, aligned
from tilewright.thread.kernel import Slot, TensorMap
from tilewright.tile import ops
from tilewright.tile.foreign import PerBlock, PerElement

LONGEST_SIDE = 256
NARROWEST_PANEL = 32
"""Bytes: the narrowest swizzle. A row that is not a multiple of it is loaded with some of its neighbours."""
MOST_NARROW_PANELS = 5
"""TMA takes as long for a short row of a box as for 128 bytes, so rows that need more are rounded up to wide panels.
On an H100, that takes a matmul in tiles of 128 x 144 from 319 to 421 TFLOP/s."""

STORE_BOX_BYTES = 2048
"""A warp's 16 rows of an accumulator, by one swizzled row of 128 bytes."""


def obstacle(program: Program, context: Context, access: g.Access, swizzled: bool = True) -> str | None:
    """Why TMA cannot make this access."""
    if reason := context.obstacle("tma"):
        return reason
    where = access.where
    if not isinstance(where, g.TileAt):
        return "it cannot gather"
    view, shape, rows = where.array, access.at.shape, where.footprint.rows
    if not where.allow_tma:
        return "`allow_tma` forbids it"
    if access.order is not MemoryOrder.WEAK and not isinstance(access, g.Atomic):
        return "the access is ordered"
    if len(shape) > windows.MOST_AXES and not _needs_window(program, where):
        return "the array has over five axes"
    if view.multicast:
        return "the array lies at a multicast address"
    if rows is None:
        return "no axis is known to be contiguous"
    if rows.base < CHUNK:
        return "the array's address is not a multiple of 16"
    if rows.pitch < CHUNK:
        return "the distance between rows is not a multiple of 16 bytes"
    if shape[rows.axis] * where.footprint.element < CHUNK or rows.start < CHUNK:
        return "the tile's rows are shorter than 16 bytes, or may start off a multiple of 16"
    if swizzled and access.at.size < CORE_ROWS * shape[rows.axis]:
        return "the tile has fewer than eight rows"
    if isinstance(access, g.Load) and not program.aliasing.is_read_only(access) and _reads_neighbours(program, access):
        return "its boxes would cover neighbours of the tile, which another block may be writing"
    return windows.obstacle(program, context, where) if _needs_window(program, where) else None


def _reads_neighbours(program: Program, op: g.Load) -> bool:
    """Whether it would fetch some of the padding too. A row is fetched with all of it."""
    where = op.where
    if not (isinstance(where, g.TileAt) and where.sides):
        return False
    fetched = landing_layout(where, program.corners[op.result]).bytes
    return is_row(op) or fetched > math.prod(where.sides) * where.footprint.element


def reduction_obstacle(op: g.Atomic) -> str | None:
    """Why an atomic is not one of TMA's reductions, each of which is relaxed, at the device's scope."""
    dtype = op.update.dtype
    if op.results or op.order is not MemoryOrder.RELAXED:
        return "its old values are used, or its order is not RELAXED"
    if op.scope is MemoryScope.SYS:
        return "its scope is the system"
    is_float_sum = op.function == "add" and dtype in (float32, float16, bfloat16)
    if not is_float_sum and (dtype.is_float or op.function in ("xchg", "cas")):
        return f"it has no {op.function} for {dtype}"
    return None


def map_axes(where: g.Locate) -> tuple[int, ...]:
    """The tile's axes in the order of a tensor map's: the contiguous one, then the others from the last."""
    assert where.footprint.rows is not None
    inner = where.footprint.rows.axis
    return inner, *(axis for axis in reversed(range(len(where.result.shape))) if axis != inner)


def columns_and_rows(where: g.Locate) -> tuple[Bases, Bases]:
    """The index bits along the contiguous axis, and those that count rows as far as one box covers them in order."""
    columns, *others = (linear.axis_bits(where.result.shape)[axis] for axis in map_axes(where))
    rows: Bases = ()
    for bits in others:
        rows += bits[: log2(LONGEST_SIDE)]
        if len(bits) > log2(LONGEST_SIDE):
            break
    return columns, rows


def is_row(op: g.Access) -> bool:
    """A few rows count as one, such as those of scales for groups that are shorter than the K tile."""
    columns, _ = columns_and_rows(op.where)
    return op.at.size < CORE_ROWS << len(columns)


def landing_layout(where: g.Locate, needed: Shape) -> SharedLayout:
    """How a tile lies once TMA has loaded the corner that is `needed`.

    Its panels are as wide as divides that corner's rows. They end after the last eight rows that have any of it.
    """
    shape, element, (inner, *outer) = where.result.shape, where.footprint.element, map_axes(where)
    columns, rows = columns_and_rows(where)
    rows += linear.without(linear.index_bits(shape), columns + rows)
    if needed == shape:
        return SharedLayout.panels(columns, rows, element)

    row_bytes = min(aligned(needed[inner] * element, NARROWEST_PANEL), shape[inner] * element)
    if row_bytes > MOST_NARROW_PANELS * math.gcd(row_bytes, BANK_ROW):
        row_bytes = aligned(row_bytes, BANK_ROW)
    width, slowest = math.gcd(row_bytes, BANK_ROW), _slowest_axis(where)
    row_count = aligned(math.prod(needed[axis] if axis == slowest else shape[axis] for axis in outer), CORE_ROWS)
    trim = Trim(span=width << len(rows), pitch=width * row_count, panels=row_bytes // width)
    return replace(SharedLayout.panels(columns, rows, element, width), trim=trim)


def _slowest_axis(where: g.Locate) -> int:
    """The last of a tensor map's axes along which the tile extends. Only there can padding rows be left out."""
    return next(axis for axis in reversed(map_axes(where)) if where.result.shape[axis] > 1)


def load_box(program: Program, where: g.Locate, layout: SharedLayout, dtype: DType, paired: bool) -> Box:
    """The largest box that lands as `layout`. Each block of a pair must have one of its own to fetch."""
    columns, rows = columns_and_rows(where)
    if layout.trim:
        return _trimmed_box(program, where, layout, dtype, paired)
    bits = columns[: log2(BANK_ROW // layout.element)] + rows
    if paired and 1 << len(bits) == where.result.size and 1 << len(rows) > CORE_ROWS:
        bits = bits[:-1]
    return _box(program, where, bits, dtype, layout.width)


def _trimmed_box(program: Program, where: g.Locate, layout: SharedLayout, dtype: DType, paired: bool) -> Box:
    """A whole panel, whose rows may be any number. Or if that is too much, a power of two that divides them."""
    assert layout.trim is not None
    columns, rows = columns_and_rows(where)
    width = max(layout.width, CHUNK)
    columns, count = columns[: log2(width // layout.element)], layout.trim.pitch // width
    is_uneven = layout.trim.panels == 1 or (layout.trim.panels % 2 == 1 and is_power_of_two(count))
    is_shared = paired and is_uneven and count > CORE_ROWS  # so that each block of a pair can fetch half
    if is_shared or count >= 1 << len(rows):
        rows = rows[: twos(math.gcd(count, 1 << log2(count - 1)) if is_shared else count)]
        return _box(program, where, columns + rows, dtype, layout.width)

    box = _box(program, where, columns + rows, dtype, layout.width)
    slowest = max(i for i, side in enumerate(box.map.box) if side > 1)
    sides = with_side(box.map.box, slowest, count // math.prod(box.map.box[1:slowest]))
    return replace(box, map=replace(box.map, box=sides))


def store_box(program: Program, context: Context, op: g.Store | g.Atomic, layout: Layout) -> Box | str:
    """The box in which each warp stores its share of a tile that it holds as `layout`, or why it cannot."""
    if reason := obstacle(program, context, op) or _store_obstacle(program, op):
        return reason
    element, own = op.where.footprint.element, linear.without(layout.registers + layout.lanes, odd_bits(op.where))
    all_columns, all_rows = columns_and_rows(op.where)
    columns = leading(all_columns[: log2(BANK_ROW // element)], among=own)
    rows = leading(all_rows, among=own)[: log2(STORE_BOX_BYTES // element) - len(columns)]
    if layout.replicas or layout.blocks:
        return "the tile is too small for each warp to have a share of its own"
    width = element << len(columns)
    if width < SECTOR or 1 << len(rows) < CORE_ROWS or not set(layout.lanes) <= set(columns + rows):
        return "a warp does not hold whole boxes of the tile"
    dtype = op.tile.dtype
    needs_its_type = isinstance(op, g.Atomic) and (dtype.is_float or op.function in ("min", "max"))
    return _box(program, op.where, columns + rows, dtype if needs_its_type else unsigned(8 * element), width)


def is_stored_by_one_thread(program: Program, op: g.Access) -> bool:
    """Whether each element that a store writes is written by the same thread whenever it runs."""
    where, array = op.where, program.whole_array(op.array)
    tiles_are_disjoint = isinstance(op, g.Store) and isinstance(where, g.TileAt) and where.steps == where.accessed
    return tiles_are_disjoint and array is not None and not array.overlaps_itself


def _store_obstacle(program: Program, op: g.Store | g.Atomic) -> str | None:
    if (rows := op.where.footprint.rows) and rows.length < CHUNK:
        return "it would write past the end of a row that is not a multiple of 16 bytes long"
    assert isinstance(op.where, g.TileAt)
    if op.where.steps != op.where.accessed or program.aliasing.may_overlap_itself(op):
        return "its tiles may overlap each other"
    # TMA writes through another proxy, and later than the program says. Nothing may be able to tell.
    for other in program.function.body.walk():
        if isinstance(other, ops.GridBarrier):
            return "it must be ordered with a grid barrier"
        if isinstance(other, ops.Access) and other is not op and not _can_coexist(program, op, other):
            return "other accesses to the array must be ordered with it"
        if isinstance(other, PerBlock | PerElement) and any(arg.dtype.is_pointer for arg in other.args):
            return "per-thread code may access the same memory"
    return None


def _can_coexist(program: Program, op: g.Store | g.Atomic, other: ops.Access) -> bool:
    """Reductions of one kind commute. For the partition's own accesses, `select_stores` adds fences and barriers."""
    if not program.aliasing.may_overlap(op, other):
        return True
    if isinstance(op, g.Atomic):
        return isinstance(other, g.Atomic) and other.function == op.function
    if isinstance(other, g.Store) and other.order is MemoryOrder.WEAK:  # Between two loops, a fence is paid only once.
        loops = [set(program.loops_around(store)) for store in (op, other)]
        return all(loops) and loops[0].isdisjoint(loops[1])
    if isinstance(other, g.TmaLoad):  # It has landed before a later store, and follows an earlier one only by a signal.
        return not program.has(g.Send)
    return isinstance(other, g.Load) and other.order is MemoryOrder.WEAK and other in program.blocks


def _needs_window(program: Program, where: g.Locate) -> bool:
    return program.whole_array(where.array) is None


def _box(program: Program, where: g.Locate, bits: Bases, dtype: DType, swizzle: int) -> Box:
    view, slots, axes = where.array, program.function.body.args, map_axes(where)
    sides = tuple(1 << len(set(linear.axis_bits(where.result.shape)[axis]) & set(bits)) for axis in axes)
    if _needs_window(program, where):
        return windows.box(program, where, bits, dict(zip(axes, sides)), dtype, swizzle)
    extents = tuple(windows.at_launch(program, view.extents[axis]) for axis in axes)
    strides = tuple(windows.at_launch(program, view.strides[axis]) for axis in axes[1:])
    return Box(bits, axes, TensorMap(dtype, Slot(slots.index(view.base)), extents, strides, sides, swizzle))
