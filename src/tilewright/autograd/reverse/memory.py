"""The adjoints of loads and stores: a load adds to a gradient, and a store loads one."""

from tilewright.autograd.ops import AddElements, AddTile, Read, Size, array_of, view_of, written_tile
from tilewright.autograd.reverse.sweep import Sweep, rule
from tilewright.core.dtypes import bool_
from tilewright.ir.nodes import Value
from tilewright.tile.ops import Atomic, Gather, Load, Scatter, Store


@rule(Load, Read, Gather)
def _load(sweep: Sweep, op: Load | Gather) -> None:
    if op.result not in sweep.cotangents:
        return
    emitter, g, array, access = sweep.emitter, sweep.cotangent(op.result), array_of(op), sweep.located(op)
    if isinstance(op, Gather) and isinstance(access, Gather) and sweep.is_active(op.fill):
        sweep.add(op.fill, emitter.where(_is_accessed(sweep, access), 0.0, g))
    if array in sweep.context.reread:
        emitter.update_at(access, sweep.context.upstream[array], "add", g)
    elif array not in sweep.context.inputs:
        return
    elif isinstance(access, Gather):
        emitter.emit(AddElements(access.view, access.indices, access.mask, g, access.checked))
    else:
        assert isinstance(access, Load)
        emitter.emit(AddTile(access.view, access.index, access.steps, g))


def _is_accessed(sweep: Sweep, gather: Gather) -> Value:
    """Where a gather reads memory, and does not give its padding value."""
    emitter, view, shape = sweep.emitter, view_of(gather), gather.result.shape
    accessed = gather.mask or emitter.constant(True, bool_, shape)
    for axis, index in zip(view.order, gather.indices) if gather.checked else ():
        if axis in view.sliced:
            cut = view.sliced.index(axis)
            extent = emitter.apply("sub", view.stops[cut], view.starts[cut])
        else:
            extent = emitter.value(Size(view.array, view.item, "shape", axis), view.array.index_dtype)
        extents = emitter.broadcast(emitter.cast(extent, index.dtype), shape)
        is_inside = emitter.apply("and", emitter.apply("le", 0, index), emitter.apply("lt", index, extents))
        accessed = emitter.apply("and", accessed, is_inside)
    return accessed


@rule(Store, Scatter, Atomic)
def _store(sweep: Sweep, op: Store | Scatter | Atomic) -> None:
    emitter, context, array, tile = sweep.emitter, sweep.context, array_of(op), written_tile(op)
    if array not in context.upstream:
        return
    access, upstream = sweep.located(op), context.upstream[array]
    replaces = not (isinstance(op, Atomic) and op.function == "add")
    if array in context.in_order and replaces:
        sweep.add(tile, emitter.update_at(access, upstream, "xchg", sweep.zeros(tile)))
    else:
        sweep.add(tile, emitter.load_at(access, upstream, constant=array not in context.in_order))
    if array in context.cleared:
        emitter.store_at(access, context.cleared[array], sweep.zeros(tile))
