"""Rules for operations that need no loop of their own: arithmetic, and changes of shape."""

from collections.abc import Sequence
from itertools import takewhile

from tilewright.backends.cpu.arithmetic import compute
from tilewright.backends.cpu.lowering import Lowering, row_of, rules
from tilewright.backends.cpu.memory import gather
from tilewright.backends.cpu.tiles import (
    At,
    Bit,
    Formula,
    Tile,
    Uniform,
    axes_of,
    bits_of,
    log2,
    number,
    pick,
)
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import bool_, int64, unsigned
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.tile import ops


@rules(Constant, Elementwise, Select, Cast)
def _pointwise(op: Op, low: Lowering) -> Tile:
    operands = list(op.operands())
    if all(isinstance(low[value], Uniform) for value in operands):
        return Uniform(compute(low.code, op, *low.scalars(operands)), log2(op.result.size))
    converts = isinstance(op, Cast | Bitcast)
    tiles = {value: low[value] if converts else low.straight(value) for value in dict.fromkeys(operands)}
    result = low.formula(op, lambda at: compute(low.code, op, *[tiles[value].read(at) for value in operands]))
    if converts:
        result.grain, result.light = low[operands[0]].grain, low[operands[0]].light
    return result


@rules(Bitcast)
def _bitcast(op: Bitcast, low: Lowering) -> Tile:
    source, target = op.source.dtype, op.result.dtype
    if source.bitwidth == target.bitwidth:
        return _pointwise(op, low)
    tile, ratio = low.straight(op.source), abs(log2(source.bitwidth) - log2(target.bitwidth))
    word = unsigned(8 * target.bytes)

    def split(at: At) -> Vec:
        whole = tile.read(at[ratio:]).bits()
        part = (whole >> number(low.code, at[:ratio], whole.dtype) * target.bitwidth).to(word)
        return (part & (1 << target.bitwidth) - 1).view(target)

    def join(at: At) -> Vec:
        parts = (tile.read(bits_of(k, ratio) + at).bits().to(word) for k in range(1 << ratio))
        fields = [(part & (1 << source.bitwidth) - 1) << k * source.bitwidth for k, part in enumerate(parts)]
        return sum(fields[1:], fields[0]).view(target)

    return low.formula(op, split if source.bitwidth > target.bitwidth else join)


@rules(ops.Iota)
def _iota(op: ops.Iota, low: Lowering) -> Tile:
    return low.formula(op, lambda at: number(low.code, at, op.result.dtype), light=True)


@rules(ops.Reshape, ops.Assume)
def _same(op: ops.Reshape | ops.Assume, low: Lowering) -> Tile:
    return low[op.source]


def _rewired(op: Op, low: Lowering, source: Tile, wires: Sequence[int | Bit]) -> Tile:
    """Each bit of the source's position is fixed, or is the bit in some place of the result's."""
    bits = log2(op.result.size)
    if isinstance(source, Uniform):
        return Uniform(source.value, bits)
    if list(wires) == list(range(bits)):
        return source
    result = low.formula(op, lambda at: source.read(tuple([at[w] if isinstance(w, int) else w for w in wires])))
    kept = takewhile(lambda wire: isinstance(wire, int), (wires[place] for place in source.grain))
    result.light = source.light
    if not isinstance(op, ops.Broadcast):
        result.grain = list(kept) or result.grain  # type: ignore[arg-type]
    return result


@rules(ops.Broadcast)
def _broadcast(op: ops.Broadcast, low: Lowering) -> Tile:
    axes = [places for places, side in zip(axes_of(op.result.shape), op.source.shape) if side > 1]
    return _rewired(op, low, low.straight(op.source), [place for places in reversed(axes) for place in places])


@rules(ops.Permute)
def _permute(op: ops.Permute, low: Lowering) -> Tile:
    axes = dict(zip(op.axes, axes_of(op.result.shape)))
    return _rewired(op, low, low[op.source], [place for axis in sorted(axes)[::-1] for place in axes[axis]])


def _part_numbers(low: Lowering, index: Sequence[Value], whole: Value, part: Value) -> list[Vec]:
    counts = [extent // side for extent, side in zip(whole.shape, part.shape)]
    return [value.to(int64) & count - 1 for value, count in zip(low.scalars(index), counts)]


@rules(ops.Extract)
def _extract(op: ops.Extract, low: Lowering) -> Tile:
    wires: list[int | Bit] = []
    numbers = _part_numbers(low, op.index, op.source, op.result)
    for places, extent, chosen in zip(axes_of(op.result.shape), op.source.shape, numbers):
        wires[:0] = [*places, *bits_of(chosen, log2(extent) - len(places))]
    return _rewired(op, low, low[op.source], wires)


@rules(ops.Insert)
def _insert(op: ops.Insert, low: Lowering) -> Formula:
    source, part = low.straight(op.source), low.straight(op.part)
    numbers = _part_numbers(low, op.index, op.source, op.part)
    axes = [
        (places[: log2(side)], places[log2(side) :]) for places, side in zip(axes_of(op.source.shape), op.part.shape)
    ]
    within = sorted(place for inner, _ in axes for place in inner)

    def read(at: At) -> Vec:
        inside = low.code.constant(True, bool_)
        for (_, outer), chosen in zip(axes, numbers):
            if outer:
                here = number(low.code, pick(at, outer))
                inside &= here.eq(chosen.to(here.dtype))
        return inside.where(part.read(pick(at, within)), source.read(at))

    return low.formula(op, read)


@rules(ops.Cat)
def _cat(op: ops.Cat, low: Lowering) -> Formula:
    first, second = low.straight(op.first), low.straight(op.second)
    place = axes_of(op.result.shape)[op.axis][-1]

    def read(at: At) -> Vec:
        rest = at[:place] + at[place + 1 :]
        return number(low.code, (at[place],)).eq(0).where(first.read(rest), second.read(rest))

    return low.formula(op, read)


@rules(ops.Take)
def _take(op: ops.Take, low: Lowering) -> Formula:
    source, indices = low.copy_of(low[op.source], row_of(op.source)), low.straight(op.indices)
    axes = list(zip(axes_of(op.source.shape), axes_of(op.result.shape)))

    def read(at: At) -> Vec:
        offset = low.code.int64(0)
        for axis, (places, result_places) in enumerate(axes):
            index = indices.read(at) if axis == op.axis else number(low.code, pick(at, result_places))
            offset += (index.to(int64) & (1 << len(places)) - 1) << places.start
        source.buffer.touch()
        return gather(source.base, offset, low.code.constant(True, bool_), low.code.constant(0, source.dtype))

    return low.formula(op, read)
