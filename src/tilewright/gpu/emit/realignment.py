"""Loads of vectors that may start at any element: two aligned loads, and a funnel shift.

    memory    | . . . a b c d e | f g h . . . . . |       two aligned chunks
    vector            a b c d e   f g h                   it starts `shift` bytes into the first

A chunk is read only if it holds an element of the vector, so it lies in the same page as that.
"""

from itertools import pairwise

from tilewright.core.dtypes import int32, uint32, uint64
from tilewright.gpu.emit.addresses import addresses, validity, validity_along
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value, Values
from tilewright.layout import linear
from tilewright.layout.linear import Bases, axis_bits, log2
from tilewright.layout.shared import WORD
from tilewright.thread import ops as t

BATCH_BITS = 3
"""Eight vectors at a time take 64 registers for their chunks, which a producer has beside as many finished vectors."""


def realigned_load(e: Emitter, op: g.Load) -> Value:
    layout = e.layout(op.at)
    outer = linear.without(layout.registers, op.vector)
    batches = [_load_batch(e, op, outer, at) for at in linear.span(outer[BATCH_BITS:])]
    return e.arrange(e.concat(batches), op.vector + outer, layout.registers)


def _load_batch(e: Emitter, op: g.Load, outer: Bases, at: int) -> Value:
    """The vectors from the index `at` on. A thread that has one across the end of a row loads single elements."""
    where, dtype, batch = op.where, op.result.dtype, outer[:BATCH_BITS]
    assert isinstance(where, g.TileAt) and where.footprint.rows
    size, registers, elements = dtype.bytes << len(op.vector), op.vector + outer, op.vector + batch
    fill = op.fill and e.arrange(e[op.fill], e.layout(op.at).registers, elements, at)

    def in_vectors() -> Values:
        starts, valid = addresses(e, where, outer), validity(e, where, outer)
        # Vectors that are a multiple of their length apart along any axis are shifted alike.
        shifting = tuple(bit for bit in outer if any(bit in bits[: len(op.vector)] for bits in axis_bits(op.at.shape)))
        shifts = e.cast(e.apply("and", e.arrange(starts, outer, shifting), size - 1), int32)
        load = t.Load(t.Space.GLOBAL, e.arrange(starts, outer, batch, at), 1 << len(op.vector), fill=fill)
        load.when, load.read_only = valid and e.arrange(valid, outer, batch, at), op.read_only
        return (e.bitcast(_cut_from_chunks(e, load, size, e.arrange(shifts, shifting, batch, at)), dtype),)

    def in_elements() -> Values:
        each, valid = addresses(e, where, registers), validity(e, where, registers)
        load = t.Load(t.Space.GLOBAL, e.arrange(each, registers, elements, at), fill=fill, read_only=op.read_only)
        load.when = valid and e.arrange(valid, registers, elements, at)
        return (e.value(load, dtype, vector(1 << len(elements))),)

    in_row = validity_along(e, where, where.footprint.rows.axis, registers)
    if in_row is None:
        return in_vectors()[0]
    starts_inside, ends_inside = (e.arrange(in_row, registers, batch, at | end) for end in (0, sum(op.vector)))
    return e.if_(e.every(e.apply("or", ends_inside, e.apply("not", starts_inside))), in_vectors, in_elements)[0]


def _cut_from_chunks(e: Emitter, load: t.Load, size: int, shift: Value) -> Value:
    """The words that `load` would give if its accesses of `size` bytes could start `shift` bytes into a chunk.

    Its `fill` has one value throughout, which no shift changes.
    """
    words, count = size // WORD, load.addresses.size
    bits = linear.identity(log2(words * count))
    word_bits, address_bits = bits[: log2(words)], bits[log2(words) :]
    start = e.apply("and", load.addresses, -size)
    needed, fill = e.apply("shl", e.int32((1 << size) - 1), shift), load.fill and e.bitcast(load.fill, uint32)

    def chunk(address: Value, when: Value | None, needed: Value) -> list[Value]:
        """For each word of a chunk, a vector with an element for each address."""
        aligned = t.Load(load.space, address, words, when, fill, read_only=load.read_only, needed=needed)
        loaded = e.value(aligned, uint32, vector(words * count))
        return [e.arrange(loaded, bits, address_bits, word) for word in range(words)]

    window = chunk(start, load.when, needed)
    window += chunk(e.add(start, size), e.all(load.when, e.apply("ne", shift, 0)), e.apply("shr", needed, size))
    for distance in reversed(word_bits):
        moves = e.test(shift, distance * WORD)
        window = [e.select(moves, window[i + distance], window[i]) for i in range(words + distance)]
    amount = e.cast(e.apply("mul", e.apply("and", shift, WORD - 1), 8), uint64)
    shifted = e.concat([_funnel(e, low, high, amount) for low, high in pairwise(window)])
    return e.arrange(shifted, address_bits + word_bits, bits)


def _funnel(e: Emitter, low: Value, high: Value, amount: Value) -> Value:
    """The word that starts `amount` bits into a pair. ptxas makes one instruction of it."""
    pair = e.apply("or", e.apply("shl", e.cast(high, uint64), 32), e.cast(low, uint64))
    return e.cast(e.apply("shr", pair, amount), uint32)
