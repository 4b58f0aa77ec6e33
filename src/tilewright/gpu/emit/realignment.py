"""Loads of vectors that may start at any element: three aligned loads, and a funnel shift.

    memory    | . a b c | d e f g | h . . . |       aligned chunks
    vector        a b c   d e f g   h               it starts `shift` bytes into the first

A chunk is read only if it holds an element that is wanted, so it lies in the same page as that. There are no branches,
not even at the array's edges: ptxas would move loads down past them, and each would then be waited for in turn.

`realigned_operand` is for a producer, whose threads have the same columns of many rows and so share a predicate for
each column. With the ranges of `realigned_rows.py` in their place, a 128 x 256 matmul loses 4%.
"""

from functools import reduce
from itertools import pairwise

from tilewright.core.dtypes import int32, uint32, uint64, unsigned
from tilewright.gpu.emit.addresses import addresses, validity_along
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases, axis_bits, log2
from tilewright.layout.shared import WORD
from tilewright.thread import ops as t

CHUNK = 2 * WORD
"""Bytes. A vector then waits in six registers, and a producer can wait for all 16 of a 64 x 256 tile at once."""


def realigned_operand(e: Emitter, op: g.Load) -> Value:
    """A tiled load's `fill` has one value throughout, which no shift changes."""
    where, held, dtype = op.where, e.layout(op.at).registers, op.result.dtype
    assert isinstance(where, g.TileAt) and where.footprint.rows
    outer, along = linear.without(held, op.vector), where.footprint.rows.axis
    in_row = validity_along(e, where, along, op.vector + outer)
    has_row = e.all(*(validity_along(e, where, axis, outer) for axis in range(len(where.steps)) if axis != along))
    fill = op.fill and e.bitcast(e[op.fill], uint32)

    words = _shifted_words(e, op, outer, _wanted_bytes(e, op, outer, in_row), has_row, fill)
    if in_row:
        ones, zeros = (e.constant(number, unsigned(dtype.bitwidth), in_row.shape) for number in (-1, 0))
        mask = e.bitcast(e.select(in_row, ones, zeros), uint32)
        words = e.apply("and", words, mask)
        words = e.apply("or", words, e.apply("and", fill, e.apply("not", mask))) if fill else words
    return e.arrange(e.bitcast(words, dtype), op.vector + outer, held)


def read_chunks(
    e: Emitter, op: g.Load, first: Value, wanted: Value, has_row: Value | None, fill: Value | None = None
) -> list[Value]:
    """The words of the chunks that hold each vector, from the address `first` on. Each has an element for each vector.

    `wanted` has a bit for each byte from there. Without a row, the words are `fill`, or zero.
    """
    count = 2 * first.size

    def chunk(offset: int) -> list[Value]:
        needed = e.apply("and", e.apply("shr", wanted, offset), (1 << CHUNK) - 1)
        when = e.all(has_row, e.apply("ne", needed, 0))
        load = t.Load(t.Space.GLOBAL, e.add(first, offset), 2, when, fill and e.head(fill, count), needed=needed)
        load.read_only = op.read_only
        loaded = e.value(load, uint32, vector(count))
        bits = linear.index_bits(loaded.shape)
        return [e.arrange(loaded, bits, bits[1:], word) for word in range(2)]

    size = op.result.dtype.bytes << len(op.vector)
    return [word for offset in range(0, size + CHUNK, CHUNK) for word in chunk(offset)]


def _wanted_bytes(e: Emitter, op: g.Load, outer: Bases, in_row: Value | None) -> Value:
    """For each vector, a bit for each of its bytes that lies within the array's rows."""
    element = op.result.dtype.bytes
    if in_row is None:
        return e.int32((1 << (element << len(op.vector))) - 1)
    insides = (e.arrange(in_row, op.vector + outer, outer, at) for at in linear.span(op.vector))
    bits = (
        e.select(inside, e.int32((1 << element) - 1 << i * element), e.int32(0)) for i, inside in enumerate(insides)
    )
    return reduce(lambda one, other: e.apply("or", one, other), bits)


def _shifted_words(
    e: Emitter, op: g.Load, outer: Bases, wanted: Value, has_row: Value | None, fill: Value | None
) -> Value:
    """The words of the vectors that `outer` counts. Bytes that are not `wanted` are undefined."""
    element = op.result.dtype.bytes
    starts = addresses(e, op.where, outer)
    # Vectors that are a multiple of a chunk's elements apart along any axis are shifted alike.
    near = [bit for bits in axis_bits(op.at.shape) for bit in bits[: log2(CHUNK // element)]]
    shifting = tuple(bit for bit in outer if bit in near)
    shift = e.arrange(e.cast(e.apply("and", e.arrange(starts, outer, shifting), CHUNK - 1), int32), shifting, outer)
    window = read_chunks(e, op, e.apply("and", starts, -CHUNK), e.apply("shl", wanted, shift), has_row, fill)
    window = [e.select(e.test(shift, WORD), later, word) for word, later in pairwise(window)]
    amount = e.cast(e.apply("mul", e.apply("and", shift, WORD - 1), 8), uint64)
    by_word = e.concat([_funnel(e, low, high, amount) for low, high in pairwise(window)])
    order = linear.index_bits(by_word.shape)
    return e.arrange(by_word, order, order[len(outer) :] + order[: len(outer)])


def _funnel(e: Emitter, low: Value, high: Value, amount: Value) -> Value:
    """The word that starts `amount` bits into a pair. ptxas makes one instruction of it."""
    pair = e.apply("or", e.apply("shl", e.cast(high, uint64), 32), e.cast(low, uint64))
    return e.cast(e.apply("shr", pair, amount), uint32)
