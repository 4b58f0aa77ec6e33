"""Where a tile lies in a window, and where the window lies in memory. `analysis.windows` has a picture."""

from tilewright.core.dtypes import int32, int64, uint64, unsigned
from tilewright.gpu.analysis.windows import OFFSET_BITS
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value, Values
from tilewright.layout.linear import log2
from tilewright.layout.shared import CHUNK
from tilewright.thread import ops as t
from tilewright.thread.kernel import Slot


def find_anchors(e: Emitter) -> None:
    """Reads the addresses that the windows start from, once, at the start of the kernel."""
    slots = e.module.body.args
    for op in e.module.body.walk():
        if isinstance(op, g.TmaLoad | g.TmaStore) and op.box.is_window and (base := op.box.map.base) not in e.anchors:
            if isinstance(base, Slot):
                e.anchors[base] = e[slots[base.index]]
            else:
                e.anchors[base] = e.value(t.Load(t.Space.GLOBAL, e[slots[base.table]]), uint64)


def start_in_window(e: Emitter, where: g.TileAt, axis: int) -> Value:
    """The tile's coordinate along a clipped axis: as many as it has elements outside the view."""
    side, step = where.result.shape[axis], where.steps[axis]
    index, extent = e[where.index[axis]], e[where.array.extents[axis]]
    room = e.apply("min", e.apply("sub", extent, e.apply("mul", index, step)), side)
    natural = unsigned(extent.dtype.bitwidth)  # so a negative index is too large
    starts_inside = e.apply("le", e.cast(index, natural), e.apply("div", e.cast(extent, natural), step))
    return e.select(starts_inside, e.apply("sub", side, e.cast(room, int32)), e.int32(side))


def window_coordinates(e: Emitter, op: g.TmaLoad | g.TmaStore) -> Values:
    """Along the two axes that move a window. An ordinary tensor map has none."""
    where, box = op.where, op.box
    if not box.is_window:
        return ()
    assert isinstance(where, g.TileAt)
    view, elements, inside = where.array, e.constant(0, int64), None
    for axis, (index, step) in enumerate(zip(where.index, where.steps)):
        first = e.apply("mul", e.cast(e[index], int64), step)
        if axis in box.clipped:
            first = e.apply("sub", first, e.cast(start_in_window(e, where, axis), int64))
        elif axis in box.axes:
            continue
        else:
            inside = e.all(inside, _is_inside(e, e[index], step, e[view.extents[axis]]))
        elements = e.add(elements, e.apply("mul", first, e.cast(e[view.strides[axis]], int64)))

    anchor = e.anchors[box.map.base]
    distance = e.cast(e.apply("mul", elements, where.footprint.element), uint64)
    chunks = e.apply("shr", e.add(e.apply("sub", e[view.base], anchor), distance), log2(CHUNK))
    fine = e.cast(e.apply("and", chunks, (1 << OFFSET_BITS) - 1), int32)
    coarse = e.cast(e.apply("shr", chunks, OFFSET_BITS), int32)
    return fine, e.select(inside, coarse, e.int32(1 << OFFSET_BITS)) if inside else coarse


def _is_inside(e: Emitter, index: Value, step: int, extent: Value) -> Value:
    """Whether `0 <= index * step < extent`, without a product that could overflow."""
    wide = e.apply("div", e.add(e.cast(extent, uint64), step - 1), step) if step > 1 else extent
    natural = unsigned(extent.dtype.bitwidth)
    return e.apply("lt", e.cast(index, natural), e.cast(wide, natural))
