"""Packed numbers to 16-bit floats, two in each register.

A byte permutation brings two fields into the halves of a word. One lop3 then masks them and adds an exponent that
makes them the last digits of a float: in bfloat16, 0x4300 is 128, and 0x4305 is 133. A packed subtraction leaves the
numbers themselves, exactly. FasterTransformer and Marlin convert their weights in this way.

Positions are computed as vectors of integers. They are constants, or depend only on the thread, so the C++ compiler
folds them or takes them out of loops.
"""

from tilewright.core import dtypes
from tilewright.core.dtypes import FRACTION_BITS, DType, int32, uint16, uint32
from tilewright.core.modes import RoundingMode
from tilewright.gpu.analysis.bit_fields import BYTE
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.thread import ops as t

HALF, WORD = 16, 32  # bits
BOTH_HALVES = 0x10001
EXPONENT_BIAS = {dtypes.float16: 15, dtypes.bfloat16: 127}
AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA  # lop3's table for (a & b) ^ c


@rules(g.Unpack)
def unpack(e: Emitter, op: g.Unpack) -> Value:
    pairs, half = Pairs(e, op), op.result.dtype
    if op.encoding is dtypes.float4_e2m1fn:
        floats = _from_float4(e, pairs.in_halves(shifted=True), half)
    elif op.encoding.is_float:
        floats = e.cast(e.bitcast(e.cast(pairs.in_low_half(), uint16), op.encoding), half)
    elif op.width > FRACTION_BITS[half]:
        floats = _from_whole_bytes(e, op, pairs.in_halves(shifted=False))
    else:
        floats = _from_integers(e, op, pairs)
    return floats if e.layout(op.result).registers else e.arrange(floats, (1,), ())


@rules(g.LookUp)
def look_up(e: Emitter, op: g.LookUp) -> Value:
    """A shuffle heeds five bits of a lane's number. The table repeats through the warp, so a field needs no mask."""
    pairs = Pairs(e, op)
    lanes = e.concat([e.cast(e.apply("shr", *each), int32) for each in zip(pairs.words, pairs.offsets)])
    registers = linear.index_bits(lanes.shape)
    lanes = e.arrange(lanes, registers[1:] + registers[:1], registers if e.layout(op.result).registers else ())
    return e.shuffle("idx", _like(e, e[op.table], lanes), lanes)


class Pairs:
    """Where the two fields of each register of the result lie in the thread's words. A lone element is taken twice."""

    def __init__(self, e: Emitter, op: g.Unpack) -> None:
        self.e, self.start = e, op.start
        layout, unit, held = e.layout(op.result), op.source.dtype.bitwidth, e.layout(op.source).registers
        order = tuple(sorted(held)) if unit == BYTE else held  # Bytes are loaded in the order of their indices.
        order += (0,) * (linear.log2(WORD // unit) - len(order))
        words = e.bitcast(e.arrange(e[op.source], held, order), uint32)
        registers = linear.positions(order, linear.index_bits(op.source.shape))

        def place(position: int) -> int:
            """Among the bits of the thread's registers."""
            return position % unit + unit * linear.apply(registers, position // unit)

        start = place(op.start)
        self.apart, *others = [place(each) for each in linear.compose(op.bits, layout.registers)] or [0]
        self.multiplies = op.encoding.is_integer and not any(each % WORD for each in others)
        own = e.image(e.thread, tuple(each % unit for each in linear.compose(op.bits, layout.threads)))
        if layout.blocks:
            own = e.add(own, e.image(e.rank, tuple(each % unit for each in linear.compose(op.bits, layout.blocks))))
        offsets = e.cast(e.apply("xor", own, e.linear(tuple(each % WORD for each in others))), uint32)

        starts, numbers = (start, start ^ self.apart), tuple(each // WORD for each in others)
        self.words = [e.value(t.Pick(words, at // WORD, numbers), uint32, vector(1 << len(others))) for at in starts]
        self.offsets = [e.apply("xor", offsets, at % WORD) for at in starts]

    def within_bytes(self) -> list[Value]:
        """The offsets of the two fields."""
        return [self.e.apply("and", offset, BYTE - 1) for offset in self.offsets]

    def in_halves(self, shifted: bool) -> Value:
        """The fields' bytes at the bottom of each half, or if `shifted`, the fields. The other bits are arbitrary."""
        e = self.e
        if self.apart == HALF and not self.start & HALF:
            return e.apply("shr", self.words[0], e.apply("and", self.offsets[0], HALF - 1 if shifted else BYTE))
        if shifted and 0 < self.apart < BYTE and self.multiplies:
            return e.apply("shr", self._byte_twice(), self.within_bytes()[0])
        if shifted and self.apart % BYTE:
            return self._gather([e.apply("shr", *each) for each in zip(self.words, self.within_bytes())], HALF)
        gathered = self._gather(self.words, HALF)
        return e.apply("shr", gathered, self.within_bytes()[0]) if shifted else gathered

    def in_low_half(self) -> Value:
        return self._gather(self.words, BYTE)

    def _byte_twice(self) -> Value:
        """The byte that has both fields, and a copy whose second field lies 16 bits above the first.

        A multiplication makes the copy. It runs in another unit than the permutations and masks, which set the pace.
        A shift is cheaper where several pairs of one word share it, and float4 keeps the other unit busy itself.
        """
        e, zero = self.e, self.e.constant(0, uint32)
        selector = e.add(e.apply("shr", self.offsets[0], linear.log2(BYTE)), 0x4440)
        byte = e.value(t.PermuteBytes(self.words[0], zero, selector), uint32, self.words[0].shape)
        distance = HALF + self.apart if self.start & self.apart else HALF - self.apart
        return e.apply("mul", byte, 1 + (1 << distance))

    def _gather(self, words: list[Value], distance: int) -> Value:
        """The first field's byte lowest, and the second's `distance` bits above it. A selector has a nibble a byte."""
        e = self.e
        first, second = (e.apply("shr", offset, linear.log2(BYTE)) for offset in self.offsets)
        selector = e.add(first, e.apply("shl", e.add(second, WORD // BYTE), distance // 2))
        return e.value(t.PermuteBytes(words[0], words[1], selector), uint32, words[0].shape)


def _and_then_xor(e: Emitter, words: Value, mask: Value | int, flipped: Value | int) -> Value:
    mask, flipped = (each if isinstance(each, Value) else e.constant(each, uint32) for each in (mask, flipped))
    return e.value(t.Lop3(words, mask, flipped, AND_THEN_XOR), uint32, words.shape)


def _exactly(e: Emitter, function: str, x: Value, y: Value | float) -> Value:
    """With a rounding, so that nothing is fused into it."""
    return e.apply(function, x, y, rounding=RoundingMode.RN)


def _from_integers(e: Emitter, op: g.Unpack, pairs: Pairs) -> Value:
    """A field that lies within the fraction is not even shifted: a smaller exponent gives its last bit the value 1."""
    half, fraction = op.result.dtype, FRACTION_BITS[op.result.dtype]
    highest = (op.start | sum(op.bits)) % BYTE
    shifted = highest + op.width > fraction or op.addend == op.plain_addend
    low, high = [e.constant(0, uint32)] * 2 if shifted else pairs.within_bytes()

    def in_both(number: int) -> Value:
        return e.add(e.apply("shl", number, low), e.apply("shl", number << HALF, high))

    lowered = e.apply("shl", e.add(low, e.apply("shl", high, HALF)), fraction)
    powers = e.apply("sub", ((EXPONENT_BIAS[half] + fraction) << fraction) * BOTH_HALVES, lowered)
    sign = op.encoding.is_signed << op.width - 1  # flipping it adds as much to a signed number
    biased = _and_then_xor(e, pairs.in_halves(shifted), in_both((1 << op.width) - 1), e.add(powers, in_both(sign)))
    if op.addend == op.plain_addend:
        return e.bitcast(biased, half)

    has_room = 0 <= sign - op.addend < 1 << (fraction if shifted else fraction - highest)
    excess = e.add(powers, in_both(sign - op.addend if has_room else sign))
    floats = _exactly(e, "sub", *(e.bitcast(_like(e, each, biased), half) for each in (biased, excess)))
    return floats if has_room else _plus(e, floats, op.addend)


def _from_whole_bytes(e: Emitter, op: g.Unpack, halves: Value) -> Value:
    """bfloat16's fraction takes seven bits. The eighth lands in the exponent, and makes 256 of 128."""
    top, power = 0x80 * BOTH_HALVES, 0x4300 * BOTH_HALVES
    low_bits = _and_then_xor(e, halves, top - BOTH_HALVES, power)
    top_bit = _and_then_xor(e, halves, top, power if op.encoding.is_signed else power | top)
    signed = _exactly(e, "sub", e.bitcast(low_bits, dtypes.bfloat16), e.bitcast(top_bit, dtypes.bfloat16))
    return _plus(e, signed, op.addend + (0 if op.encoding.is_signed else 0x80))


def _from_float4(e: Emitter, halves: Value, half: DType) -> Value:
    """The sign, and the other three bits around the end of the exponent, are the same number in another scale."""
    distance = FRACTION_BITS[half] - 1
    magnitudes = e.apply("and", e.apply("shl", halves, distance), (0b111 << distance) * BOTH_HALVES)
    tiny = _and_then_xor(e, e.apply("shl", halves, HALF - 4), 0x8000 * BOTH_HALVES, magnitudes)
    return _exactly(e, "mul", e.bitcast(tiny, half), 2.0 ** (EXPONENT_BIAS[half] - 1))


def _plus(e: Emitter, floats: Value, number: int) -> Value:
    return _exactly(e, "add", floats, number) if number else floats


def _like(e: Emitter, words: Value, model: Value) -> Value:
    """A scalar, repeated to a vector's size."""
    return words if words.size == model.size else e.arrange(words, (), linear.index_bits(model.shape))
