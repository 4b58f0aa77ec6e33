"""Tensor maps for views that only the kernel knows, such as slices: a window that can slide over all of memory.

The host cannot encode a slice's address or length, but it knows the strides. So the map describes a window with those
strides, and has two more axes, whose coordinates together add any multiple of 16 bytes to its address. The sum wraps
around at 2**64, so the window can start before the array too. Triton's ragged TMA rests on the same arithmetic.

Along an axis whose extent the host does not know, the window is as long as the tile, and is put so that it ends where
the tile or the view does. TMA then pads loads and clips stores at the view's end by itself. For a tile of 8 rows, of
which the view has 5:

    memory      . . . | 0 1 2 3 4 | . . .        the view's last rows
    window      0 1 2   3 4 5 6 7                it starts 3 rows early
    tile                3 4 5 6 7   8 9 10       so the tile is at coordinate 3, and its last 3 rows are outside

An axis along which the tile has one element needs no place in the map: it only moves the window.

The map's own address must be real memory all the same: with address 0, an H100 faults on a box that is all padding.

One window serves all the arrays of a list, if they have the same strides. Otherwise the launch runs a variant without.
"""

from tilewright.core.dtypes import DType
from tilewright.core.signature import ArraySpec, ListSpec
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box
from tilewright.gpu.options import Context
from tilewright.ir.arith import Constant, constant_of
from tilewright.ir.nodes import Value
from tilewright.layout.linear import Bases
from tilewright.layout.shared import CHUNK
from tilewright.thread.kernel import AtLaunch, ListColumn, Slot, TensorMap
from tilewright.tile import ops

MOST_AXES = 5  # of a tensor map
MOST_TILE_AXES = MOST_AXES - 2  # the other two move the window
OFFSET_BITS = 30
"""Of each of the two coordinates. With the four that 16 bytes take, they cover 64."""


def _is_known_at_launch(program: Program, value: Value) -> bool:
    return value in program.function.body.args or isinstance(value.op, Constant)


def at_launch(program: Program, value: Value) -> Slot | int:
    slots = program.function.body.args
    return Slot(slots.index(value)) if value in slots else int(constant_of(value) or 0)


def _stride_at_launch(program: Program, stride: Value) -> AtLaunch:
    if isinstance(item := stride.op, ops.ListItem):
        return ListColumn(program.function.body.args.index(item.table), item.results.index(stride), len(item.results))
    return at_launch(program, stride)


def obstacle(program: Program, context: Context, where: g.TileAt) -> str | None:
    """Why no window can show this tile, which otherwise suits TMA."""
    view, shape, rows = where.array, where.result.shape, where.footprint.rows
    axes = [axis for axis, side in enumerate(shape) if side > 1]
    if _anchor(program, view) is None:
        return "the array is not known to be part of one aligned parameter, of at most five axes"
    for stride in (view.strides[axis] for axis in axes):
        if not _is_known_at_launch(program, stride.op.table if isinstance(stride.op, ops.ListItem) else stride):
            return "the array's strides are computed inside the kernel"
        if isinstance(stride.op, ops.ListItem) and not context.options.lists_suit_tma:
            return "the arrays of its list are not known to have the same strides"
    if len(axes) > MOST_TILE_AXES:
        return "the array is a slice, and over three of the tile's sides are longer than 1"
    for axis in _clipped_axes(program, where):
        if not (where.sides or shape)[axis] <= where.steps[axis] <= view.extents[axis].dtype.limits[1]:
            return "its tiles overlap along an axis that is sliced"
        if rows and axis == rows.axis and rows.length < CHUNK:
            return "the slice's rows are not known to be a multiple of 16 bytes long"
    return None


def box(program: Program, where: g.Locate, bits: Bases, sides: dict[int, int], dtype: DType, swizzle: int) -> Box:
    """`sides` has the box's side along each of the tile's axes, the contiguous one first."""
    view, shape, clipped = where.array, where.result.shape, _clipped_axes(program, where)
    sides = {axis: side for axis, side in sides.items() if shape[axis] > 1}
    extents = [shape[axis] if axis in clipped else at_launch(program, view.extents[axis]) for axis in sides]
    strides = [_stride_at_launch(program, view.strides[axis]) for axis in sides]
    fine_stride = CHUNK // where.footprint.element
    anchor = _anchor(program, view)
    assert anchor is not None
    base, base_extents = anchor
    window = TensorMap(
        dtype,
        base,
        (*extents, 1 << OFFSET_BITS, 1 << OFFSET_BITS),
        (*strides[1:], fine_stride, fine_stride << OFFSET_BITS),
        (*sides.values(), 1, 1),
        swizzle,
        base_extents,
    )
    return Box(bits, tuple(sides), window, is_window=True, clipped=clipped)


def _anchor(program: Program, view: ops.View) -> tuple[Slot | ListColumn, tuple[AtLaunch, ...]] | None:
    """The address and the extents of the parameter that the view is a part of, or of the first array of its list."""
    address = view.base
    while isinstance(address.op, ops.Advance | ops.Assume):
        address = next(address.op.operands())
    first_slot = address.op.table if isinstance(address.op, ops.ListItem) else address
    spec = next((parameter.spec for parameter, slots in program.function.slots() if slots[0] is first_slot), None)
    array = spec.element if isinstance(spec, ListSpec) else spec
    if not isinstance(array, ArraySpec) or array.alignment < CHUNK or array.ndim > MOST_AXES:
        return None
    start, columns = program.function.body.args.index(first_slot), len(array.slots)
    base, *extents = (
        ListColumn(start, column, columns, first=True) if isinstance(spec, ListSpec) else Slot(start + column)
        for column in range(1 + array.ndim)
    )
    return base, tuple(extents)


def _clipped_axes(program: Program, where: g.Locate) -> tuple[int, ...]:
    sizes = enumerate(zip(where.result.shape, where.array.extents))
    return tuple(axis for axis, (side, extent) in sizes if side > 1 and not _is_known_at_launch(program, extent))
