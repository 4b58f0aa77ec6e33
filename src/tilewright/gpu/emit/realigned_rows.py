"""Loads and stores of long rows that may start at any element.

A load shifts each vector out of aligned chunks, as in `realignment.py`. But here a thread's vectors have different
columns, so each gets a range of its elements, which takes less arithmetic than a predicate for each one.

A store may write no byte but its own. Each lane completes the end of its vector with the start of the next lane's, and
stores that. What is left at the two ends of the lanes' run is dealt out to them again, an element each:

    vectors       a b c   d|e f g   h|i j k   l         of three lanes
    memory    | . a b c | d e f g | h i j k | l . . . |
                  head        the middle      tail
"""

from dataclasses import dataclass
from itertools import pairwise

from tilewright.core.dtypes import int32, uint32, uint64, unsigned
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.corners import is_padding, odd_bits
from tilewright.gpu.emit.addresses import addresses
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.emit.realignment import CHUNK, read_chunks
from tilewright.gpu.emit.segments import Range, accessed_range
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.layout.shared import WORD
from tilewright.thread import ops as t

WORD_BITS = 8 * WORD

Words = list[Value]
"""The words of a vector. Each is a uint32 for each of the thread's vectors."""


# ---- Loads


def realigned_load(e: Emitter, op: g.Load) -> Value:
    held, dtype = e.layout(op.at).registers, op.result.dtype
    outer = linear.without(held, op.vector)
    accessed = accessed_range(e, op.where, outer, op.vector)
    words = _read(e, op, outer, accessed)
    fills = _words_of(e, op.fill, op.vector) if op.fill else [e.constant(0, uint32)] * len(words)
    if accessed.exists and op.fill:  # What is not read is zero already.
        words = [e.select(accessed.exists, word, fill) for word, fill in zip(words, fills)]
    if accessed.start or accessed.stop:
        words = [_masked(e, word, fills[number], accessed, number, dtype.bitwidth) for number, word in enumerate(words)]
    return e.arrange(e.bitcast(_interleave(e, words), dtype), op.vector + outer, held)


def _read(e: Emitter, op: g.Load, outer: Bases, accessed: Range) -> Words:
    """Bytes before the start of the range, or from its stop on, are undefined."""
    element, length = op.result.dtype.bytes, 1 << len(op.vector)
    starts = addresses(e, op.where, outer)
    shift = _remainders(e, op.where, outer, starts, CHUNK)
    first = e.apply("sub", starts, e.cast(shift, uint64))

    def bit_of_byte(position: Value) -> Value:
        return e.apply("shl", 1, e.apply("and", e.apply("mul", position, element), WORD_BITS - 1))

    wanted = e.apply("sub", bit_of_byte(accessed.stop or e.int32(length)), bit_of_byte(accessed.start or e.int32(0)))
    window = read_chunks(e, op, first, e.apply("shl", wanted, shift), accessed.exists)
    return _shifted(e, window, shift, CHUNK, element)


def _masked(e: Emitter, word: Value, fill: Value, accessed: Range, number: int, bitwidth: int) -> Value:
    """A vector's word of that `number`, with `fill` for its elements outside the range."""
    if bitwidth == WORD_BITS:
        has_started = accessed.start and e.apply("le", accessed.start, number)
        inside = e.all(has_started, accessed.stop and e.apply("lt", number, accessed.stop))
        return e.select(inside, word, fill) if inside else word

    def bits_before(position: Value) -> Value:
        later = e.apply("max", e.apply("sub", (number + 1) * WORD_BITS, e.apply("mul", position, bitwidth)), 0)
        return _funnel(e, e.constant(-1, uint32), e.constant(0, uint32), later, clamped=True)

    mask = bits_before(accessed.stop) if accessed.stop else e.constant(-1, uint32)
    if accessed.start:
        mask = e.apply("and", mask, e.apply("not", bits_before(accessed.start)))
    return e.apply("or", e.apply("and", word, mask), e.apply("and", fill, e.apply("not", mask)))


# ---- Stores


def realigned_store(e: Emitter, op: g.Store, writer: Value | None) -> None:
    """Vectors of padding are left out, since no compiler deletes a shuffle, nor the arithmetic that leads to one."""
    where, layout = op.where, e.layout(op.at)
    outer, lanes = linear.without(layout.registers, op.vector), where.footprint.lanes_in(layout)
    words, starts = _words_of(e, op.tile, op.vector), addresses(e, where, outer)
    skips = _remainders(e, where, outer, e.apply("neg", starts), len(words) * WORD)
    accessed = accessed_range(e, where, outer, op.vector + lanes)
    start, stop = accessed.start or e.int32(0), accessed.stop or e.int32(1 << len(op.vector + lanes))
    when = e.all(accessed.exists, writer)

    even = linear.without(outer, odd_bits(where))

    def part(value: Value, at: int) -> Value:
        return e.arrange(value, outer, even, at) if value.size > 1 else value

    for at in linear.span(linear.without(outer, even)):
        if not is_padding(where, at):
            runs = _Runs(1 << len(lanes), *(part(each, at) for each in (starts, skips, start, stop)))
            _write(e, runs, [part(word, at) for word in words], op.tile.dtype.bytes, when and part(when, at))


@dataclass(frozen=True)
class _Runs:
    """Of consecutive vectors in neighbouring `lanes`. The elements from `start` to before `stop` are to be stored."""

    lanes: int
    address: Value  # of the lane's own vector
    skip: Value  # the bytes from there to an aligned address
    start: Value
    stop: Value


def _write(e: Emitter, runs: _Runs, words: Words, element: int, when: Value | None) -> None:
    """Positions count elements from the first lane's first."""
    size = len(words) * WORD
    length, lane = size // element, e.apply("and", e.thread, runs.lanes - 1)
    own, first_aligned = e.apply("mul", lane, length), e.apply("shr", runs.skip, log2(element))
    head_length = e.apply("and", e.apply("sub", first_aligned, runs.start), length - 1)
    tail_length = e.apply("and", e.apply("sub", runs.stop, first_aligned), length - 1)
    head_stop = e.apply("min", e.add(runs.start, head_length), runs.stop)
    tail_start = e.apply("max", e.apply("sub", runs.stop, tail_length), head_stop)

    def store(values: Value, width: int, distance: Value, condition: Value) -> None:
        address = e.add(runs.address, e.cast(distance, uint64))
        e.emit(t.Store(t.Space.GLOBAL, address, values, width, e.all(condition, when)))

    following = [e.shuffle("down", word, e.int32(1)) for word in words]
    middle = _interleave(e, _shifted(e, words + following, runs.skip, size, element))
    position = e.add(own, first_aligned)
    in_middle = e.apply("and", e.apply("le", head_stop, position), e.apply("lt", position, tail_start))
    store(middle, len(words), runs.skip, in_middle)

    takes_head = e.apply("lt", lane, length)
    position = e.add(e.select(takes_head, runs.start, e.apply("sub", tail_start, length)), lane)
    end = _fetch(e, words, e.apply("sub", e.thread, lane), e.apply("mul", position, element))
    in_end = e.apply("lt", position, e.select(takes_head, head_stop, runs.stop))
    store(e.cast(end, unsigned(8 * element)), 1, e.apply("mul", e.apply("sub", position, own), element), in_end)


def _fetch(e: Emitter, words: Words, first_thread: Value, offset: Value) -> Value:
    """A word that starts with the element at `offset` bytes into the vectors of the lanes from `first_thread` on."""
    holder = e.add(first_thread, e.apply("shr", offset, log2(len(words) * WORD)))
    fetched = [e.shuffle("idx", word, e.apply("and", holder, WARP_THREADS - 1)) for word in words]
    while len(fetched) > 1:
        fetched = _skip(e, fetched, len(fetched) // 2, offset)
    return _funnel(e, fetched[0], fetched[0], e.apply("mul", offset, 8))


# ---- Shifts


def _remainders(e: Emitter, where: g.Locate, outer: Bases, numbers: Value, size: int) -> Value:
    """Of addresses or their negatives, by `size` bytes. Vectors that are a multiple of that apart share one."""
    footprint = where.footprint
    alike = footprint.segment_bits
    if isinstance(where, g.TileAt):
        near = log2(size // footprint.element)
        alike += tuple(bit for bits in linear.axis_bits(where.result.shape) for bit in bits[near:])
    differing = linear.without(outer, alike)
    return e.arrange(e.cast(e.apply("and", e.arrange(numbers, outer, differing), size - 1), int32), differing, outer)


def _shifted(e: Emitter, window: Words, shift: Value, spare: int, element: int) -> Words:
    """What starts `shift` bytes into a window that has `spare` bytes more. The shift is less, and of whole elements."""
    for distance in reversed(linear.identity(log2(spare // WORD))):
        window = _skip(e, window, distance, shift)
    if element == WORD:
        return window[:-1]
    return [_funnel(e, low, high, e.apply("mul", shift, 8)) for low, high in pairwise(window)]


def _skip(e: Emitter, window: Words, distance: int, shift: Value) -> Words:
    """Drops the first `distance` words if `shift` has the bit for so many bytes, and else the last ones.

    A clamped shift by 32 bits or more gives its second word. Of many selections by one condition, the CUDA compiler
    would make a branch, and move the shuffles into both of its arms.
    """
    amount = e.apply("mul", e.apply("and", shift, distance * WORD), 8)
    return [_funnel(e, word, later, amount, clamped=True) for word, later in zip(window, window[distance:])]


def _funnel(e: Emitter, low: Value, high: Value, amount: Value, clamped: bool = False) -> Value:
    shape = max(low.shape, high.shape, amount.shape)
    return e.value(t.FunnelShift(low, high, e.cast(amount, uint32), clamped), uint32, shape)


# ---- Words


def _words_of(e: Emitter, tile: Value, inner: Bases) -> Words:
    """Of the vectors that the index bits `inner` count."""
    held = e.layout(tile).registers
    elements = e.arrange(e[tile], held, inner + linear.without(held, inner))
    return _deal(e, e.bitcast(elements, uint32), (tile.dtype.bytes << len(inner)) // WORD)


def _deal(e: Emitter, words: Value, count: int) -> Words:
    """Of vectors with `count` words each: the first words of all of them, the second words, and so on."""
    bits = linear.index_bits(words.shape)
    return [e.arrange(words, bits, bits[log2(count) :], word) for word in range(count)]


def _interleave(e: Emitter, words: Words) -> Value:
    """The reverse of `_deal`."""
    joined, vectors = e.concat(words), log2(words[0].size)
    bits = linear.index_bits(joined.shape)
    return e.arrange(joined, bits, bits[vectors:] + bits[:vectors])
