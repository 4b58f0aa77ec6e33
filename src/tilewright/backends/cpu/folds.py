"""Rules for reductions and scans."""

import math
from collections.abc import Callable, Sequence

from tilewright.backends.cpu import arithmetic, casts, nests
from tilewright.backends.cpu.lowering import Lowering, rules
from tilewright.backends.cpu.tiles import At, Stored, axes_of, log2
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import bool_, float32, float64, signed
from tilewright.ir.arith import FUNCTIONS, Elementwise
from tilewright.tile import ops

Vecs = Sequence[Vec]
_EXACT_IDENTITIES = {"add": -0.0, "min": math.nan, "max": math.nan}
_EXTREMA = {"min": ("smin", 1), "max": ("smax", 0), "nan_min": ("smin", 0), "nan_max": ("smax", 1)}
"""Floats are compared as integers, which is faster: the intrinsic, and at which end a NaN sorts."""


def _sorting_key(bits: Vec) -> Vec:
    """Turns a float's bits into a signed integer of the same order, and back."""
    return bits ^ (bits >> bits.dtype.bitwidth - 1 & bits.dtype.limits[1])


class _Fold:
    """The lanes cover the lowest bits of a position. Of the axis's bits, the others are `steps` of a loop."""

    def __init__(self, op: ops.Reduce | ops.Scan, low: Lowering) -> None:
        self.op, self.low, self.code = op, low, low.code
        self.sources = [low.straight(source) for source in op.sources]
        self.results = [low.room_for(result) for result in op.results]
        self.bits = log2(op.sources[0].size)
        self.axis = axes_of(op.sources[0].shape)[op.axis]

        # A body that is one commutative function may meet the elements in any order.
        only, *_ = op.body.ops
        plain = (
            isinstance(only, Elementwise) and op.body.yielded == only.results and set(only.args) == set(op.body.args)
        )
        self.simple = only if plain and isinstance(only, Elementwise) and FUNCTIONS[only.function].commutative else None

        floats = self.sources[0].dtype.is_float
        self.extremum = _EXTREMA.get(self.simple.function) if floats and self.simple and not self.simple.flush else None

        # Two vectors at a time hide the latency of a long chain.
        chained = self.simple and isinstance(op, ops.Reduce) and self.axis.stop > log2(self.code.machine.lanes) + 3
        self.width = min(self.bits, log2(self.code.machine.lanes) + bool(chained))
        self.lanes = range(1 << self.width)
        self.across = [1 << place for place in self.axis if place < self.width]
        self.steps = [place for place in self.axis if place >= self.width]

    def read(self, at: At) -> list[Vec]:
        values = [source.read(at).splat(len(self.lanes)) for source in self.sources]
        return [self._encoded(value) for value in values]

    def write(self, at: At, values: Vecs) -> None:
        for result, value in zip(self.results, values):
            if self.extremum:
                value = _sorting_key(value).view(float64 if result.dtype is float64 else float32)
            result.write(at, casts.cast(value, result.dtype))

    def identities(self) -> list[Vec]:
        identities = self.op.identities
        if self.simple and self.sources[0].dtype.is_float:
            identities = (_EXACT_IDENTITIES.get(self.simple.function, identities[0]),)
        values = [casts.constant(self.code, value, tile.dtype) for value, tile in zip(identities, self.sources)]
        return [self._encoded(value).splat(len(self.lanes)) for value in values]

    def _encoded(self, value: Vec) -> Vec:
        """16-bit floats are summed in float32, or a long chain would lose most of its terms."""
        if self.simple and value.dtype.is_float:
            value = casts.widen(value)
        if not self.extremum:
            return value
        integer = signed(value.dtype.bitwidth)
        return value.is_nan().where(integer.limits[self.extremum[1]], _sorting_key(value.view(integer)))

    def combine(self, earlier: Vecs, later: Vecs) -> list[Vec]:
        if self.extremum:
            return [earlier[0].intrinsic(self.extremum[0], later[0])]
        if op := self.simple:
            return [arithmetic.apply(op.function, *earlier, *later, rounding=op.rounding, flush=op.flush)]
        values = dict(zip(self.op.body.args, [*earlier, *later]))
        for inner in self.op.body.ops:
            operands = [values[value] if value in values else self.low[value].read(()) for value in inner.operands()]
            if inner.results:
                values[inner.result] = arithmetic.compute(self.code, inner, *operands)
        return [value.splat(len(self.lanes)) for value in operands]

    def shuffled(self, values: Vecs, source_of: Callable[[int], int]) -> list[Vec]:
        picks = [source_of(lane) for lane in self.lanes]
        return [value.shuffle(picks) for value in values]

    def sweep(self, body: Callable[[At], None]) -> list[Stored]:
        nests.sweep(self.code, self.bits, range(self.width), body, skip=self.steps)
        return self.results


@rules(ops.Reduce)
def _reduce(op: ops.Reduce, low: Lowering) -> list[Stored]:
    fold = _Fold(op, low)

    def across_lanes(values: Vecs) -> Vecs:
        """Leaves the result in the lanes whose bits along the axis are zero."""
        for bit in reversed(fold.across) if fold.simple else fold.across:
            values = fold.combine(values, fold.shuffled(values, bit.__xor__))
        return values

    def line(at: At) -> None:
        def step(index: Vec, *totals: Vec) -> Vecs:
            values = fold.read(nests.placed(at, fold.steps, index))
            return fold.combine(totals, values if fold.simple else across_lanes(values))

        totals: Vecs = low.code.repeat(1 << len(fold.steps), step, fold.identities()) if fold.steps else fold.read(at)
        if fold.simple or not fold.steps:
            totals = across_lanes(totals)
        fold.write(at[: fold.axis.start] + at[fold.axis.stop :], totals)

    return fold.sweep(line)


@rules(ops.Scan)
def _scan(op: ops.Scan, low: Lowering) -> list[Stored]:
    fold = _Fold(op, low)
    along = sum(fold.across)
    mirror = along if op.reverse else 0
    count = 1 << len(fold.steps)

    def across_lanes(values: Vecs) -> Vecs:
        """Sklansky's scan: each later half takes in the last of the half before it."""
        for bit in fold.across:
            lower = along & bit - 1
            earlier = fold.shuffled(values, lambda lane: ((lane ^ mirror) & ~bit | lower) ^ mirror)  # noqa: B023
            is_later = low.code.vector([bool((lane ^ mirror) & bit) for lane in fold.lanes], bool_)
            values = [is_later.where(new, old) for new, old in zip(fold.combine(earlier, values), values)]
        return values

    def line(start: At) -> None:
        def step(index: Vec, *before: Vec) -> Vecs:
            at = nests.placed(start, fold.steps, count - 1 - index if op.reverse else index)
            values = across_lanes(fold.read(at))
            values = fold.combine(before, values) if fold.steps else values
            fold.write(at, values)
            return fold.shuffled(values, lambda lane: (lane | along) ^ mirror)

        low.code.repeat(count, step, fold.identities())

    return fold.sweep(line)
