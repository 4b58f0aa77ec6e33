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

    @property
    def range(self) -> Range | None:
        """If they are integers."""
        if not (self.encoding and self.encoding.is_integer):
            return None
        low = self.addend - (self.encoding.is_signed << self.width - 1)
        return Range(low, low + (1 << self.width) - 1)

    def fit(self, dtype: DType) -> bool:
        """Whether a type holds all their values."""
        return self.range.fits(dtype) if self.range else self.encoding is not None and dtype in FRACTION_BITS

    def as_linear_map(self) -> tuple[int, linear.Bases] | None:
        """The first position, and the bit of the position that each index bit flips, if that describes them all."""
        flat = self.positions.ravel()
        start = int(flat[0])
        bits = tuple(int(flat[bit]) ^ start for bit in linear.index_bits(self.positions.shape))
        are_distinct = sum(bits).bit_count() == len(bits) - bits.count(0) and all(bit.bit_count() < 2 for bit in bits)
        return (start, bits) if are_distinct and np.array_equal(flat ^ start, linear.span(bits)) else None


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
        match op:
            case Constant(value):
                return np.broadcast_to(numerics.constant(value, result.dtype), result.shape)
            case ops.Iota():
                return numerics.cast(np.arange(result.size), dtypes.int64, result.dtype)
            case Cast(source, rounding):
                return numerics.cast(args[0], source.dtype, result.dtype, rounding)
            case Select():
                return np.where(*args)
            case Elementwise(function, (first, *_)):
                is_exact = not first.dtype.is_float
                return numerics.implementation(function, first.dtype, None, False)(*args) if is_exact else None
        return _rearranged(op, args)

    def _derive(self, op: Op, depth: int) -> BitFields | None:
        if isinstance(op, Elementwise):
            return self._through_function(op, depth)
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
            case "xor" if fields.encoding is dtypes.uint8 and not fields.addend and number == 1 << fields.width - 1:
                return replace(fields, encoding=dtypes.int8, addend=number)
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
