"""Loads, stores and atomics on global memory."""

from collections.abc import Callable

from tilewright.core.modes import MemoryOrder
from tilewright.gpu import tma
from tilewright.gpu.addressing import addresses, validity
from tilewright.gpu.assign import coalescing
from tilewright.gpu.convert import convert, exchange
from tilewright.gpu.emitter import register_type, vector
from tilewright.gpu.footprint import tile_of
from tilewright.gpu.lowering import Lowering, statements
from tilewright.gpu.rewrites.lookahead import LINE, PrefetchGather, PrefetchLoad
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear, shared
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.thread import ops as t
from tilewright.tile import ops

Move = Callable[[Bases, Bases, Value, Value | None], Values]
"""Emits accesses, given the registers within one, those that count them, their addresses and a predicate."""


def suits(lw: Lowering, op: ops.Access, layout: Layout, wanted: int) -> bool:
    """Whether to access memory straight in `layout`: it moves `wanted` consecutive bytes, or none could."""
    footprint = lw.survey.footprints[op]
    best = footprint.coalesced(coalescing(lw.survey, op, lw.team.bits))
    return footprint.coalesced(layout) >= min(wanted, best) or tile_of(op).size <= 2 * lw.team.threads


def in_vectors(lw: Lowering, op: ops.Access, layout: Layout, move: Move) -> Values:
    """Accesses by the widest vectors. If one may straddle an edge, threads at the edge use narrower ones."""
    b, footprint = lw.b, lw.survey.footprints[op]
    vectorised = op.order is MemoryOrder.WEAK and lw.plan.allows("vectors")
    wide = footprint.vector_in(layout) if vectorised else ()
    safe = wide[: footprint.uniform]
    lw.plan.explain(op, f"{footprint.element << len(wide)}-byte accesses{_why_narrow(lw, op, wide)}")

    def prepare(inner: Bases) -> tuple[Bases, Bases, Value]:
        outer = linear.without(layout.registers, inner)
        return inner, outer, addresses(lw, op, layout, outer)

    edge = prepare(safe)
    valid = validity(lw, op, layout, edge[1])
    if safe == wide or valid is None:
        return move(*edge, valid)
    interior, whole = prepare(wide), valid
    while whole.size > 1:
        whole = b.apply("and", *b.split(whole, 2))
    return b.if_(whole, lambda: move(*interior, None), lambda: move(*edge, valid))


def _why_narrow(lw: Lowering, op: ops.Access, wide: Bases) -> str:
    footprint = lw.survey.footprints[op]
    if footprint.element << len(wide) >= 16 or tile_of(op).size == 1:
        return ""
    if len(wide) < footprint.vector:
        return ": a thread holds no longer run"
    if footprint.vector < footprint.run:
        return ": the address or a stride is not known to be a multiple of 16 bytes"
    return ": no longer run of elements is known to be consecutive"


def fetch(lw: Lowering, op: ops.Load | ops.Gather, layout: Layout, order: MemoryOrder, owner: Value | None) -> Value:
    """Loads in `layout`."""
    b, dtype = lw.b, register_type(op.result.dtype)
    if isinstance(op, ops.Gather):
        fill = lw.get(op.fill, layout)
    else:
        fill = b.constant(op.padding.fill, dtype, vector(layout.count))
    frozen = order is MemoryOrder.WEAK and lw.survey.aliasing.is_read_only(op) and not lw.survey.sees_other_kernels

    def move(inner: Bases, outer: Bases, where: Value, valid: Value | None) -> Values:
        when = b.all(valid, owner)
        padding = when and b.arrange(fill, layout.registers, inner + outer)
        load = t.Load(t.Space.GLOBAL, where, 1 << len(inner), when, padding, order, op.scope, frozen)
        return (b.arrange(b.value(load, dtype, vector(layout.count)), inner + outer, layout.registers),)

    return in_vectors(lw, op, layout, move)[0]


@statements(ops.Load, ops.Gather)
def load(lw: Lowering, op: ops.Load | ops.Gather) -> None:
    team, wanted = lw.team, lw.layout(op.result)
    layout = wanted if suits(lw, op, wanted, 16) else coalescing(lw.survey, op, team.bits)
    with lw.ordering.around(op) as order:
        # Replicas of an ordered load might see different values, so only one of them loads.
        owner = None if order is MemoryOrder.WEAK else team.first_of(layout.replicas)
        value = fetch(lw, op, layout, order, owner)
    lw.define(op.result, exchange(team, value, layout, layout) if owner else value, layout)


@statements(PrefetchLoad, PrefetchGather)
def prefetch(lw: Lowering, op: PrefetchLoad | PrefetchGather) -> None:
    """Each thread names lines of its own."""
    b, footprint = lw.b, lw.survey.footprints[op]
    spread = Layout.blocked(footprint.order[linear.log2(LINE // footprint.element) :], 0, lw.team.bits)
    layout = Layout.around(spread.threads, footprint.order)
    when = b.all(validity(lw, op, layout, spread.registers), lw.team.first_of(layout.replicas))
    b.emit(t.Prefetch(addresses(lw, op, layout, spread.registers), when))


@statements(ops.Store, ops.Scatter)
def store(lw: Lowering, op: ops.Store | ops.Scatter) -> None:
    b, layout = lw.b, lw.current(op.tile)
    if isinstance(op, ops.Store) and lw.tilings and tma.store(lw, op, layout):
        return
    if op.tile in lw.survey.formulas:
        layout = coalescing(lw.survey, op, lw.team.bits)
    value = lw.get(op.tile, layout)
    if not suits(lw, op, layout, 32):
        held, layout = layout, _outgoing(lw, op, layout)
        value = convert(lw.team, value, held, layout)
    owner = lw.team.first_of(layout.replicas)

    with lw.ordering.around(op) as order:

        def move(inner: Bases, outer: Bases, where: Value, valid: Value | None) -> Values:
            data, when, width = b.arrange(value, layout.registers, inner + outer), b.all(valid, owner), 1 << len(inner)
            return b.emit(t.Store(t.Space.GLOBAL, where, data, width, when, order, op.scope, op.array.multicast))

        in_vectors(lw, op, layout, move)


def _outgoing(lw: Lowering, op: ops.Access, held: Layout) -> Layout:
    """A coalesced layout that is cheap to reach. Shorter runs per warp may let ldmatrix transpose."""
    footprint, team = lw.survey.footprints[op], lw.team
    run = footprint.order[: footprint.vector + 2]
    across = linear.without(held.registers, run)[:3]
    narrow = Layout.blocked(run + across + linear.without(footprint.order, run + across), footprint.vector, team.bits)
    choices = [coalescing(lw.survey, op, team.bits), *[narrow] * (footprint.coalesced(narrow) >= 64)]
    return min(choices, key=lambda choice: shared.between(held, choice, footprint.element, team.target.has_hopper)[0])


@statements(ops.Atomic)
def atomic(lw: Lowering, op: ops.Atomic) -> None:
    b, team, layout = lw.b, lw.team, lw.layout(op.result)
    if not suits(lw, op, layout, 32):
        layout = coalescing(lw.survey, op, team.bits)
    update, expected = lw.get(op.update, layout), op.expected and lw.get(op.expected, layout)
    where, valid = addresses(lw, op, layout, layout.registers), validity(lw, op, layout, layout.registers)
    owner, wanted = team.first_of(layout.replicas), op.result in lw.survey.users
    with lw.ordering.around(op) as order:
        when = b.all(valid, owner)
        instruction = t.Atomic(
            op.function, t.Space.GLOBAL, where, update, expected, when, order, op.scope, op.array.multicast
        )
        # Without a result it is a `red`, which does not count as the read of an acquire.
        results = b.emit(instruction, *[update.type] * (wanted or op.order.acquires))
    for old in results if wanted else ():
        old = b.select(valid, old, expected) if valid and expected else old
        lw.define(op.result, exchange(team, old, layout, layout) if owner else old, layout)
