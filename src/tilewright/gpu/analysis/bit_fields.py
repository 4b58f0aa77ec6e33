"""Which bits of another tile each element of a tile is read from.

Packed numbers are taken apart by shifts, masks, casts, `cat` and changes of shape, in many spellings. This follows
those operations on the *positions* of the bits, so that all spellings of one packing give the same answer. For a tile
of two bytes:

    both                                positions [0, 8]           width 8
    both >> 4                           positions [4, 12]          width 4
    cat((both & 15, both >> 4), 0)      positions [0, 8, 4, 12]    width 4
"""

from dataclasses import dataclass, replace

import numpy as np

from tilewright.core import dtypes
from tilewright.core.dtypes import FRACTION_BITS, DType
from tilewright.gpu.analysis.ranges import Range, Rearranging, rounds_to_nearest
from tilewright.ir import numerics
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.ir.numerics import Array
from tilewright.layout import linear
from tilewright.tile import ops

BYTE = 8
SMALL_FLOATS = dtypes.float4_e2m1fn, dtypes.float8_e4m3fn, dtypes.float8_e5m2
DEEPEST = 24
"""Operations in a chain. Unpacking takes far fewer, and the bound keeps the recursion shallow."""
LONGEST_FUNCTION = 4
"""Operations in a chain that is tabulated. `(q ^ 8) - 8` and `where(q > 7, q - 16, q)` have two."""


@dataclass(frozen=True, eq=False)
class BitFields:
    """Each element is the number in `width` bits of `source`, from its position up, plus `addend`.

    Positions count bits through all of `source`, in row-major order. The `encoding` is uint8 for unsigned fields of
    any width, int8 for signed ones, or a small float. If it is None, the fields are only the low bits of the elements.
    """

    source: Value
    positions: Array
    width: int
    encoding: DType | None
    addend: int = 0

    @staticmethod
    def at_bottom(tile: Value, width: int, encoding: DType) -> "BitFields":
        """The low bits of a tile's own elements."""
        positions = np.arange(tile.size).reshape(tile.shape) * tile.dtype.bitwidth
        return BitFields(tile, positions, width, encoding)

    @staticmethod
    def within(tile: Value, known: Range | None) -> "BitFields | None":
        """A computed integer that is small is the number in its own low bits."""
        if known is None or not tile.dtype.is_integer or not BYTE <= tile.dtype.bitwidth <= 32:
            return None
        if known.low >= 0:
            return BitFields.at_bottom(tile, max(known.high.bit_length(), 1), dtypes.uint8)
        return BitFields.at_bottom(tile, max(~known.low, known.high).bit_length() + 1, dtypes.int8)

    @property
    def sign(self) -> int:
        """The mask of a field's sign bit, if it is a signed integer."""
        return (self.encoding is dtypes.int8) << self.width - 1

    @property
    def range(self) -> Range | None:
        """If they are integers."""
        if not (self.encoding and self.encoding.is_integer):
            return None
        low = self.addend - self.sign
        return Range(low, low + (1 << self.width) - 1)

    def fit(self, dtype: DType) -> bool:
        """Whether a type holds all their values."""
        return self.range.fits(dtype) if self.range else self.encoding is not None and dtype in FRACTION_BITS

    def values(self) -> Array:
        """The integer that each pattern of bits stands for."""
        return (np.arange(1 << self.width) ^ self.sign) - self.sign + self.addend

    def are_the_bits_of(self, other: "BitFields") -> bool:
        is_alike = self.source is other.source and self.width == other.width
        return is_alike and np.array_equal(self.positions, other.positions)

    def as_linear_map(self) -> tuple[int, linear.Bases] | None:
        """The first position, and the bit of the position that each index bit flips, if that describes them all."""
        flat = self.positions.ravel()
        start = int(flat[0])
        bits = tuple(int(flat[bit]) ^ start for bit in linear.index_bits(self.positions.shape))
        are_distinct = sum(bits).bit_count() == len(bits) - bits.count(0) and all(bit.bit_count() < 2 for bit in bits)
        return (start, bits) if are_distinct and np.array_equal(flat ^ start, linear.span(bits)) else None

    def within_bytes(self) -> tuple[int, linear.Bases] | None:
        """That map, if each field lies within a byte, and no element of the source must change places with another."""
        found = None if (self.positions % BYTE + self.width > BYTE).any() else self.as_linear_map()
        return found if found and found[0] < self.source.dtype.bitwidth else None


class Tracer:
    """Finds the BitFields of tiles. A tile that is not made from fields is the source of its own."""

    def __init__(self) -> None:
        self._found: dict[Value, BitFields | None] = {}
        self._numbers: dict[Value, Array | None] = {}

    def fields(self, tile: Value, depth: int = DEEPEST) -> BitFields | None:
        if tile not in self._found:
            found = self._derive(tile.op, depth - 1) if depth and tile.op and len(tile.op.results) == 1 else None
            encoding = _encoding(tile.dtype)
            if found is None and encoding and BYTE <= tile.dtype.bitwidth <= 32 and tile.size > 1:
                found = BitFields.at_bottom(tile, tile.dtype.bitwidth, encoding)
            self._found[tile] = found
        return self._found[tile]

    def numbers(self, tile: Value, depth: int = DEEPEST) -> Array | None:
        """The elements of a tile, if they are known at compile time."""
        if tile not in self._numbers:
            self._numbers[tile] = self._evaluate(tile.op, depth - 1) if depth and tile.op else None
        return self._numbers[tile]

    def _evaluate(self, op: Op, depth: int) -> Array | None:
        if not isinstance(op, Constant | ops.Iota | Rearranging | Cast | Select | Elementwise):
            return None
        args = [known for each in op.operands() if (known := self.numbers(each, depth)) is not None]
        if len(args) < len(list(op.operands())):
            return None
        result = op.result
        if isinstance(op, Constant):
            return np.broadcast_to(numerics.constant(op.value, result.dtype), result.shape)
        if isinstance(op, ops.Iota):
            return numerics.cast(np.arange(result.size), dtypes.int64, result.dtype)
        return _rearranged(op, args) if isinstance(op, Rearranging) else _computed(op, args)

    def _derive(self, op: Op, depth: int) -> BitFields | None:
        if isinstance(op, Elementwise):
            return self._through_function(op, depth) or self._by_table(op, depth)
        if isinstance(op, Select):
            return self._by_table(op, depth)
        if isinstance(op, Cast | Bitcast):
            source = self.fields(op.source, depth)
            return source and (_cast(source, op) if isinstance(op, Cast) else _bitcast(source, op))
        if not isinstance(op, Rearranging) or (isinstance(op, ops.Broadcast) and op.result.dtype.is_float):
            return None  # floats are cheaper to convert before they are repeated
        parts = [found for each in op.operands() if (found := self.fields(each, depth))]
        kinds = {(part.source, part.width, part.encoding, part.addend) for part in parts}
        if len(parts) < len(list(op.operands())) or len(kinds) > 1:
            return None
        return replace(parts[0], positions=_rearranged(op, [part.positions for part in parts]))

    def _through_function(self, op: Elementwise, depth: int) -> BitFields | None:
        if len(op.args) != 2 or not rounds_to_nearest(op):
            return None
        function, (tile, other), dtype = op.function, op.args, op.result.dtype
        if function in ("add", "and", "xor") and self.numbers(other) is None:
            tile, other = other, tile
        known = self.numbers(other)
        if known is None or not np.isfinite(known).all() or (known != np.trunc(known)).any():
            return None
        if function == "shr":
            return self._shifted_right(tile, known.astype(np.int64), depth)
        number, fields = int(known.flat[0]), self.fields(tile, depth)
        if fields is None or (known != known.flat[0]).any():
            return None
        match function:
            case "add" | "sub" if fields.range:
                moved = replace(fields, addend=fields.addend + (number if function == "add" else -number))
                return moved if moved.fit(dtype) else None
            case "and":
                return _masked(fields, number)
            case "mod" if dtype.is_integer and number > 0:
                return _masked(fields, number - 1)
            case "floordiv" if number > 0 and number.bit_count() == 1:
                return _shifted(fields, np.array(linear.log2(number)))
        return None

    def _shifted_right(self, tile: Value, amounts: Array, depth: int) -> BitFields | None:
        """Sees through what `(x << 4) >> 4` and `(x & 0xF0) >> 4` do first."""
        op, bits = tile.op, tile.dtype.bitwidth
        if isinstance(op, Elementwise) and op.function in ("shl", "and") and (amounts == amounts.flat[0]).all():
            amount, known, inner = int(amounts.flat[0]), self.numbers(op.args[1]), self.fields(op.args[0], depth)
            if inner and known is not None and 0 <= amount < bits and known.min() >= 0:
                if op.function == "shl" and known.max() <= amount:
                    shifted = _shifted(inner, amount - known.astype(np.int64))
                    return shifted and _lowest(shifted, bits - amount, _encoding(tile.dtype))
                if op.function == "and" and known.min() == known.max():
                    shifted = _shifted(inner, amounts)
                    return shifted and _masked(shifted, int(known.max()) >> amount)
        fields = self.fields(tile, depth)
        return fields and _shifted(fields, amounts)

    def _by_table(self, op: Elementwise | Select, depth: int) -> BitFields | None:
        """Tries a function of one field on all its bit patterns. That finds each way of extending a sign."""
        if not op.result.dtype.is_integer:
            return None
        seen: list[BitFields] = []
        tables: dict[Value, Array | None] = {}

        def table_of(tile: Value, steps: int) -> Array | None:
            known, fields = self.numbers(tile), self.fields(tile, depth)
            if known is not None:
                return known.ravel()[:1] if (known == known.flat[0]).all() else None
            if fields and fields.range and fields.width <= BYTE:
                seen.append(fields)
                is_the_same = fields.are_the_bits_of(seen[0])
                return numerics.cast(fields.values(), dtypes.int64, tile.dtype) if is_the_same else None
            if tile not in tables:
                tables[tile] = result_of(tile.op, steps - 1) if steps else None
            return tables[tile]

        def result_of(op: Op | None, steps: int) -> Array | None:
            if not isinstance(op, Elementwise | Select | Cast):
                return None
            args = [table for each in op.operands() if (table := table_of(each, steps)) is not None]
            return _computed(op, args) if len(args) == len(list(op.operands())) else None

        if (table := result_of(op, LONGEST_FUNCTION)) is None or not seen:
            return None
        if abs(addend := int(table[0])) > 1 << BYTE:
            return None
        guesses = (replace(seen[0], encoding=encoding, addend=addend) for encoding in (dtypes.uint8, dtypes.int8))
        return next((guess for guess in guesses if np.array_equal(guess.values(), table)), None)


def _computed(op: Op, args: list[Array]) -> Array | None:
    """The result of a Cast, a Select or an Elementwise. Floats are left alone, since a product may fuse with a sum."""
    match op:
        case Cast(source, rounding):
            return numerics.cast(args[0], source.dtype, op.result.dtype, rounding)
        case Select():
            return np.where(*args)
        case Elementwise(function, (first, *_)) if not first.dtype.is_float:
            return numerics.implementation(function, first.dtype, None, False)(*args)
    return None


def _encoding(dtype: DType) -> DType | None:
    if dtype.is_integer:
        return dtypes.int8 if dtype.is_signed else dtypes.uint8
    return dtype if dtype in SMALL_FLOATS else None


def _rearranged(op: Op, arrays: list[Array]) -> Array:
    match op:
        case ops.Reshape():
            return arrays[0].reshape(op.result.shape)
        case ops.Permute(_, axes):
            return arrays[0].transpose(axes)
        case ops.Cat(_, _, axis):
            return np.concatenate(arrays, axis)
    return np.broadcast_to(arrays[0], op.result.shape)


def _lowest(fields: BitFields, width: int, encoding: DType | None) -> BitFields | None:
    """Their low bits, as numbers in their own right."""
    return replace(fields, width=width, encoding=encoding) if 0 < width <= fields.width and not fields.addend else None


def _masked(fields: BitFields, mask: int) -> BitFields | None:
    if mask <= 0 or mask & (mask + 1):
        return None
    width = mask.bit_length()
    return _lowest(fields, min(width, fields.width) if fields.encoding is dtypes.uint8 else width, dtypes.uint8)


def _shifted(fields: BitFields, amounts: Array) -> BitFields | None:
    """To the right. Those that are shifted less than others keep more bits than the new width."""
    least, most = int(amounts.min()), int(amounts.max())
    if least < 0 or most >= fields.width or fields.addend:
        return None
    encoding = fields.encoding if least == most else None
    return BitFields(fields.source, fields.positions + amounts, fields.width - most, encoding)


def _cast(fields: BitFields, op: Cast) -> BitFields | None:
    """Between integers, what does not fit wraps around, and so keeps its low bits."""
    dtype = op.result.dtype
    if fields.fit(dtype):
        return fields
    if not (dtype.is_integer and op.source.dtype.is_integer):
        return None
    return _lowest(fields, dtype.bitwidth, _encoding(dtype)) or _lowest(fields, fields.width, None)


def _bitcast(fields: BitFields, op: Bitcast) -> BitFields | None:
    """Each element is cut into narrower ones, or neighbours that are also neighbours in the source are joined."""
    old, new, encoding = op.source.dtype.bitwidth, op.result.dtype.bitwidth, _encoding(op.result.dtype)
    if fields.width != old or fields.addend or not encoding or not _encoding(op.source.dtype):
        return None
    if new <= old:
        positions = fields.positions[..., None] + np.arange(0, old, new)
    else:
        pieces = fields.positions.reshape(-1, new // old)
        positions = pieces[:, 0]
        if not np.array_equal(pieces, positions[:, None] + np.arange(0, new, old)):
            return None
    return BitFields(fields.source, positions.reshape(op.result.shape), new, encoding)
