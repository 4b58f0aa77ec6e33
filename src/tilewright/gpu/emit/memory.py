"""Loads, stores and atomics that threads make on global memory."""

from collections.abc import Callable

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.emit.addresses import addresses, reality, validity
from tilewright.gpu.emit.builder import register_type, vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.realigned_rows import realigned_load, realigned_store
from tilewright.gpu.emit.realignment import realigned_operand
from tilewright.gpu.emit.shared import SharedTile
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.thread import ops as t

Move = Callable[[Bases, Bases, Value, Value | None], Values]
"""Emits accesses, given the registers within one, those that count them, their addresses and a predicate."""


def _in_vectors(e: Emitter, op: g.Load | g.Store | g.Atomic, move: Move) -> Values:
    """If a vector may straddle an edge of the array or of the mask, threads at that edge use narrower ones."""
    where, registers = op.where, e.layout(op.at).registers

    def prepare(inner: Bases) -> tuple[Bases, Bases, Value]:
        outer = linear.without(registers, inner)
        return inner, outer, addresses(e, where, outer)

    safe = op.vector[: where.footprint.uniform]
    at_an_edge = prepare(safe)
    valid = validity(e, where, linear.without(registers, safe))
    if safe == op.vector or valid is None:
        return move(*at_an_edge, valid)
    inside = prepare(op.vector)
    is_whole, is_real = valid, reality(e, where, inside[1])
    if is_real:  # A vector that starts in the padding is left out, and so straddles nothing.
        is_padding = e.apply("not", e.arrange(is_real, inside[1], at_an_edge[1]))
        is_whole = e.apply("or", valid, is_padding)
    return e.if_(e.every(is_whole), lambda: move(*inside, is_real), lambda: move(*at_an_edge, valid))


@rules(g.Load)
def load(e: Emitter, op: g.Load) -> Values:
    if op.is_realigned:
        return (realigned_operand(e, op) if e.config.pipelined else realigned_load(e, op),)
    layout, dtype = e.layout(op.at), register_type(op.result.dtype)
    reader = None if op.order is MemoryOrder.WEAK else e.is_first(layout)

    def move(inner: Bases, outer: Bases, where: Value, valid: Value | None) -> Values:
        when = e.all(valid, reader)
        fill = e.arrange(e[op.fill], layout.registers, inner + outer) if when and op.fill else None
        instruction = t.Load(t.Space.GLOBAL, where, 1 << len(inner), when, fill, op.order, op.scope, op.read_only)
        return (e.arrange(e.value(instruction, dtype, vector(layout.count)), inner + outer, layout.registers),)

    return _in_vectors(e, op, move)


@rules(g.Store)
def store(e: Emitter, op: g.Store) -> None:
    layout = e.layout(op.at)
    writer = e.all(e.is_first(layout), e.optional(op.when))
    if op.is_realigned:
        realigned_store(e, op, writer)
        return

    def move(inner: Bases, outer: Bases, where: Value, valid: Value | None) -> Values:
        data, when = e.arrange(e[op.tile], layout.registers, inner + outer), e.all(valid, writer)
        return e.emit(
            t.Store(t.Space.GLOBAL, where, data, 1 << len(inner), when, op.order, op.scope, op.array.multicast)
        )

    _in_vectors(e, op, move)


@rules(g.Atomic)
def atomic(e: Emitter, op: g.Atomic) -> Values:
    layout, expected = e.layout(op.at), e.optional(op.expected)
    writer = e.all(e.is_first(layout), e.optional(op.when))

    def move(inner: Bases, outer: Bases, where: Value, valid: Value | None) -> Values:
        update, when = e.arrange(e[op.update], layout.registers, inner + outer), e.all(valid, writer)
        instruction = t.Atomic(op.function, t.Space.GLOBAL, where, update, expected, when, op.order, op.scope)
        instruction.multicast, instruction.width = op.array.multicast, 1 << len(inner)
        if not op.results:
            return e.emit(instruction)
        (old,) = e.emit(instruction, update.type)
        if valid and expected:
            return (e.select(valid, old, expected),)
        return (e.arrange(old, inner + outer, layout.registers),)

    return _in_vectors(e, op, move)


@rules(g.Prefetch)
def prefetch(e: Emitter, op: g.Prefetch) -> None:
    where, layout = op.at.op, e.layout(op.at)
    assert isinstance(where, g.Locate)
    lines = linear.without(layout.registers, op.line)
    e.emit(t.Prefetch(addresses(e, where, lines), e.all(validity(e, where, lines), e.is_first(layout))))


@rules(g.AsyncCopy)
def async_copy(e: Emitter, op: g.AsyncCopy) -> None:
    layout, size = e.layout(op.at), op.where.footprint.element << len(op.vector)
    copies = linear.without(layout.registers, op.vector)
    source, valid = addresses(e, op.where, copies), validity(e, op.where, copies)
    destination = SharedTile.of(e, op.slot).addresses(e, copies, layout.threads)
    e.emit(t.AsyncCopy(destination, source, size, valid, e.all(e.is_first(layout), reality(e, op.where, copies))))


@rules(g.DrainCopies)
def drain_copies(e: Emitter, op: g.DrainCopies) -> None:
    e.emit(t.AsyncCommit())
    e.emit(t.AsyncWait(0))
