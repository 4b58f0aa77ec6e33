"""Loads and stores by the tensor memory accelerator."""

from functools import partial

from tilewright.core.dtypes import int32
from tilewright.gpu.analysis.tma import STORE_BOX_BYTES
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.pipelines import full_barrier
from tilewright.gpu.emit.shared import SharedTile
from tilewright.gpu.emit.windows import start_in_window, window_coordinates
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.layout.shared import CHUNK, SharedLayout
from tilewright.thread import ops as t

BOTH_BLOCKS = 0b11


def _corner(e: Emitter, op: g.TmaLoad | g.TmaStore) -> list[Value]:
    """The coordinates of the tile's first element, in the order of the tensor map's axes.

    An index far outside the array is pulled in so that no coordinate overflows, to a multiple of 16 so that the
    coordinate stays aligned.
    """
    where, corner = op.where, []
    assert isinstance(where, g.TileAt)
    for axis in op.box.axes:
        index, step, side = e[where.index[axis]], where.steps[axis], op.at.shape[axis]
        if axis in op.box.clipped:
            corner.append(start_in_window(e, where, axis))
            continue
        if step > 1 or side > 1 or index.dtype is not int32:
            lowest, highest = -CHUNK * side, ((1 << 31) - side) // step // CHUNK * CHUNK - CHUNK
            index = e.apply("min", e.apply("max", index, lowest), highest)
        corner.append(e.cast(e.apply("mul", index, step), int32))
    return corner


def _coordinates(e: Emitter, op: g.TmaLoad | g.TmaStore, corner: list[Value], at: int) -> Values:
    """Of the element with the index `at`."""
    offsets = (linear.apply(linear.coordinate(op.at.shape, axis), at) for axis in op.box.axes)
    return *map(e.add, corner, offsets), *window_coordinates(e, op)


@rules(g.TmaLoad)
def tma_load(e: Emitter, op: g.TmaLoad) -> None:
    """The leader issues all boxes."""
    slot = op.slot.op
    assert isinstance(slot, g.Slot)
    tile, barrier = SharedTile.of(e, op.slot), full_barrier(e, slot.holder.pipeline, e[slot.stage])
    corner = _corner(e, op)

    def issue(box: Box, share: slice = slice(None), multicast: int = 0) -> None:
        number, starts = e.tensor_map(box.map), linear.span(linear.without(linear.index_bits(op.at.shape), box.bits))
        for at in list(filter(tile.layout.holds, starts))[share]:
            address = e.add(tile.address, tile.layout.distance(at))
            e.emit(t.TensorLoad(number, _coordinates(e, op, corner, at), address, barrier, multicast, op.evict_first))

    def issue_own_half(box: Box) -> None:
        odd, even = (partial(issue, box, slice(first, None, 2), BOTH_BLOCKS) for first in (1, 0))
        e.if_(e.apply("ne", e.rank, 0), odd, even)

    def issue_all() -> None:
        if op.multicast and op.shared_box:
            e.if_(e[op.multicast], partial(issue_own_half, op.shared_box), partial(issue, op.box))
        else:
            issue(op.box)

    if leader := e.is_leader():
        e.if_(leader, issue_all)
    else:
        issue_all()


@rules(g.TmaStore)
def tma_store(e: Emitter, op: g.TmaStore) -> None:
    where, layout, box, dtype = op.where, e.layout(op.tile), op.box, op.tile.dtype
    assert isinstance(where, g.TileAt) and op.staging is not None
    columns = box.bits[: linear.log2(box.map.box[0])]
    only_the_box = tuple(bit if bit in box.bits else 0 for bit in linear.index_bits(op.tile.shape))
    in_buffer = SharedLayout.panels(columns, box.bits[len(columns) :], dtype.bytes).behind(only_the_box)
    counting = linear.without(layout.registers, box.bits)
    one_box = Layout(linear.without(layout.registers, counting), layout.lanes)
    shape, buffer_bytes = op.tile.shape, in_buffer.bytes if where.sides else STORE_BOX_BYTES
    buffer_count = e.config.staging_bytes // buffer_bytes  # an odd side's boxes may be narrow and many

    number, buffers = (
        e.tensor_map(box.map),
        e.add(e[op.staging], e.apply("mul", e.warp, e.config.staging_bytes)),
    )
    of_warps = [linear.compose(linear.coordinate(op.tile.shape, axis), layout.warps) for axis in box.axes]
    corner = [e.add(start, e.image(e.warp, bases)) for start, bases in zip(_corner(e, op), of_warps)]
    # TMA refuses to store from a negative coordinate. Such a tile lies wholly outside the array.
    sends = e.all(e.elect(), e.optional(op.when), *(e.apply("le", 0, e[index]) for index in where.index))
    assert sends is not None

    def rooms(at: int) -> list[int]:
        """How far the real tile extends from the first warp's box."""
        return [where.accessed[axis] - linear.apply(linear.coordinate(shape, axis), at) for axis in box.axes]

    def send(at: int, buffer: Value) -> None:
        """A warp whose box is padding still commits a group, since its waits count them."""
        padded = [i for i, axis in enumerate(box.axes) if where.accessed[axis] < shape[axis]]
        is_real = e.all(*(e.apply("lt", e.image(e.warp, of_warps[i]), rooms(at)[i]) for i in padded))
        store = partial(e.emit, t.TensorStore(number, _coordinates(e, op, corner, at), buffer, op.reduction))
        if is_real:
            e.if_(is_real, store)
        else:
            store()
        e.emit(t.AsyncCommit(bulk=True))

    for i, at in enumerate(at for at in linear.span(counting) if min(rooms(at)) > 0):
        if i == 0:
            e.emit(t.AsyncWait(0, bulk=True, reads=not op.overwrites))
            e.emit(t.WarpSync())
        elif i >= buffer_count:
            e.emit(t.AsyncWait(buffer_count - 1, bulk=True, reads=True))
            e.emit(t.WarpSync())
        buffer = SharedTile(e.add(buffers, i % buffer_count * buffer_bytes), in_buffer, dtype)
        buffer.write(e, e.arrange(e[op.tile], layout.registers, one_box.registers, at), one_box)
        e.proxy_fence()
        e.emit(t.WarpSync())
        e.if_(sends, partial(send, at, buffer.address))


@rules(g.DrainStores)
def drain_stores(e: Emitter, op: g.DrainStores) -> None:
    e.emit(t.AsyncWait(0, bulk=True, reads=not op.written))


@rules(g.GlobalProxyFence)
def global_proxy_fence(e: Emitter, op: g.GlobalProxyFence) -> None:
    e.emit(t.Fence("proxy.async.global"))
