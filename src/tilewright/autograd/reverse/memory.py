"""The adjoints of loads and stores: a load adds to a gradient, and a store loads one."""

from tilewright.autograd.ops import AddElements, AddTile, Read, Size, array_of, cotangent_dtype, view_of, written_tile
from tilewright.autograd.reverse.sweep import Sweep, rule
from tilewright.core.dtypes import bool_, int32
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
    if isinstance(op, Atomic) and array in context.contests:
        return _extremum(sweep, op)
    access, upstream = sweep.located(op), context.upstream[array]
    replaces = not (isinstance(op, Atomic) and op.function == "add")
    if array in context.in_order and replaces:
        sweep.add(tile, emitter.update_at(access, upstream, "xchg", sweep.zeros(tile)))
    else:
        sweep.add(tile, emitter.load_at(access, upstream, constant=array not in context.in_order))
    if array in context.cleared:
        emitter.store_at(access, context.cleared[array], sweep.zeros(tile))


def _extremum(sweep: Sweep, op: Atomic) -> None:
    """As in `torch.scatter_reduce`, the winners get equal shares, and the array's earlier contents may be one.

    The two atomic updates here go into kernels of their own, which run first: see `schedule.contests`.
    """
    emitter, context, array = sweep.emitter, sweep.context, array_of(op)
    access, update, contest = sweep.located(op), sweep[op.update], context.contests[array]
    emitter.update_at(access, contest.best, op.function, update)
    best = emitter.load_at(access, contest.best)
    has_won = emitter.apply("eq", update, best)
    emitter.update_at(access, contest.ties, "add", has_won)

    was_kept = emitter.apply("eq", emitter.load_at(access, array), best)
    winners = emitter.apply("add", emitter.load_at(access, contest.ties), emitter.cast(was_kept, int32))
    g = emitter.cast(emitter.load_at(access, context.upstream[array]), cotangent_dtype(array.dtype))
    share = emitter.apply("div", g, emitter.cast(winners, g.dtype))
    best.name, has_won.name, was_kept.name, share.name = "best", "has_won", "was_kept", "share"
    sweep.add(op.update, emitter.where(has_won, share, 0.0))
    if array in context.cleared:
        emitter.update_at(access, context.cleared[array], "xchg", emitter.where(was_kept, share, 0.0))
