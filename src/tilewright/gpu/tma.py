"""Loads and stores by the tensor memory accelerator."""

from functools import partial

from tilewright.core.dtypes import unsigned
from tilewright.gpu.boxes import Boxes, obstacle
from tilewright.gpu.footprint import tile_of
from tilewright.gpu.lowering import Lowering
from tilewright.gpu.ordering import keeps_its_elements
from tilewright.gpu.team import SharedTile
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout
from tilewright.thread import ops as t
from tilewright.tile import ops

BOX_BYTES = 2048
STAGING_BYTES = 2 * BOX_BYTES  # for each warp


def _corner(lw: Lowering, boxes: Boxes) -> list[Value]:
    """The coordinates of the tile's first element. An index far outside is pulled in, so that none overflows."""
    b, op, corner = lw.b, boxes.op, []
    for axis in boxes.axes:
        index, step, side = lw.get(op.index[axis]), op.steps[axis], tile_of(op).shape[axis]
        if step > 1 or side > 1:
            index = b.apply("min", b.apply("max", index, -16 * side), ((1 << 31) - side) // step // 16 * 16 - 16)
        corner.append(b.apply("mul", index, step))
    return corner


def _shifted(lw: Lowering, boxes: Boxes, corner: list[Value], at: int) -> Values:
    """The coordinates of the element with index `at`."""
    offsets = (linear.apply(linear.coordinate(tile_of(boxes.op).shape, axis), at) for axis in boxes.axes)
    return tuple(lw.b.add(start, offset) for start, offset in zip(corner, offsets))


def load(
    lw: Lowering, op: ops.Load, tile: SharedTile, barrier: Value, leader: Value | None, rank: Value | None
) -> None:
    """Has the `leader` (None: every thread that is here) start the copy of a whole tile.

    With a `rank`, the block is one of a pair, and neighbouring lanes have followed the two blocks'
    code. Where both want the same tile, each fetches half of it for both.
    """
    b, boxes, layout = lw.b, Boxes.of(op), tile.layout
    box = boxes.bits[0][: linear.log2(128 // layout.element)] + boxes.rows
    if rank and len(box) == linear.log2(op.result.size) and len(boxes.rows) > 3:
        box = box[:-1]
    counting = linear.without(linear.index_bits(op.result.shape), box)
    number = lw.plan.tensor_map(boxes.tensor_map(lw.survey, box, tile.dtype, layout.width))
    corner = _corner(lw, boxes)

    def issue(starts: list[int], multicast: int = 0) -> None:
        for at in starts:
            address = b.add(tile.address, linear.apply(layout.plain, at))
            b.emit(t.TensorLoad(number, _shifted(lw, boxes, corner, at), address, barrier, multicast))

    starts = linear.span(counting)
    same = None
    if rank and counting:
        same = b.all(*(b.apply("eq", start, b.shuffle("bfly", start, b.int32(1))) for start in corner))

    def issue_all() -> None:
        if same and rank:
            halves = (lambda: issue(starts[1::2], 0b11), lambda: issue(starts[::2], 0b11))
            b.if_(same, lambda: b.if_(b.apply("ne", rank, 0), *halves), lambda: issue(starts))
        else:
            issue(starts)

    if leader:
        b.if_(leader, issue_all)
    else:
        issue_all()


def _store_obstacle(lw: Lowering, op: ops.Store) -> str | None:
    survey = lw.survey
    if reason := obstacle(lw.plan, survey, op):
        return reason
    if not lw.plan.allows("tma_stores"):
        return "it is switched off"
    if survey.facts.divisor(op.array.extents[Boxes.of(op).axes[0]]) * op.tile.dtype.bytes % 16:
        return "it would write past the end of a row that is not a multiple of 16 bytes long"
    others = (other for other in survey.footprints if other is not op)
    if any(other.order.releases or other.order.acquires or survey.aliasing.may_overlap(op, other) for other in others):
        return "other accesses must be ordered with it"
    if not keeps_its_elements(survey, op) or survey.has(ops.GridBarrier):
        return "it must be ordered with itself or with other blocks"
    return None


def store(lw: Lowering, op: ops.Store, layout: Layout) -> bool:
    """Each warp sends its own boxes through buffers of its own, so no warp waits for another.

    Gives False, and emits nothing, if that cannot be done.
    """
    b, team, dtype = lw.b, lw.team, op.tile.dtype
    if reason := _store_obstacle(lw, op):
        lw.plan.explain(op, f"no TMA: {reason}")
        return False
    boxes, own = Boxes.of(op), layout.registers + layout.lanes

    def held(bits: linear.Bases) -> linear.Bases:
        return bits[: next((i for i, bit in enumerate(bits) if bit not in own), len(bits))]

    row = held(boxes.bits[0][: linear.log2(128 // dtype.bytes)])
    box = row + held(boxes.rows)[: linear.log2(BOX_BYTES // dtype.bytes) - len(row)]
    if layout.replicas or dtype.bytes << len(row) < 32 or len(box) < len(row) + 3 or not set(layout.lanes) <= set(box):
        return False
    lw.plan.explain(op, "stored by TMA")

    shared = SharedLayout.panels(row, box[len(row) :], dtype.bytes)
    shared = shared.behind(tuple(bit if bit in box else 0 for bit in linear.index_bits(op.tile.shape)))
    counting = linear.without(layout.registers, box)
    part = Layout(linear.without(layout.registers, counting), layout.lanes)
    depth = STAGING_BYTES // BOX_BYTES
    buffers = b.add(team.staging(STAGING_BYTES), b.apply("mul", team.warp, STAGING_BYTES))
    number = lw.plan.tensor_map(boxes.tensor_map(lw.survey, box, unsigned(8 * dtype.bytes), shared.width))
    warps = (linear.compose(linear.coordinate(op.tile.shape, axis), layout.warps) for axis in boxes.axes)
    corner = [b.add(start, b.image(team.warp, bases)) for start, bases in zip(_corner(lw, boxes), warps)]
    leader = b.all(b.elect(), *(b.apply("le", 0, lw.get(index)) for index in op.index))
    assert leader is not None
    value = lw.get(op.tile, layout)

    def send(at: int, buffer: Value) -> None:
        b.emit(t.TensorStore(number, _shifted(lw, boxes, corner, at), buffer))
        b.emit(t.AsyncCommit(bulk=True))

    for i, at in enumerate(linear.span(counting)):
        if i == 0:  # In the kernel's own loop, an earlier trip may have written the same elements.
            b.emit(t.AsyncWait(0, bulk=True, reads=not lw.survey.in_loop(op)))
        elif i >= depth:
            b.emit(t.AsyncWait(depth - 1, bulk=True, reads=True))
        b.emit(t.WarpSync())
        buffer = SharedTile(b.add(buffers, i % depth * BOX_BYTES), shared, dtype)
        team.write(buffer, b.arrange(value, layout.registers, part.registers, at), part)
        b.emit(t.Fence("proxy.async.shared::cta"))
        b.emit(t.WarpSync())
        b.if_(leader, partial(send, at, buffer.address))
    return True
