"""Builds one loop over strips: some consumers of long tiles, behind copies of all the producers that they need."""

from dataclasses import replace

from tilewright.core.dtypes import float32, int32, int64
from tilewright.core.modes import RoundingMode
from tilewright.gpu.analysis.contiguity import Tiled, tile_of
from tilewright.gpu.analysis.program import commutes
from tilewright.gpu.analysis.strip_levels import overwritten
from tilewright.gpu.analysis.strips import NoStrips, Strips
from tilewright.gpu.tiling.parts import index_of_part
from tilewright.ir.arith import Elementwise
from tilewright.ir.builder import Builder, Number
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Shape, Type, with_side
from tilewright.layout.linear import log2
from tilewright.tile import ops
from tilewright.tile.passes.padding.reductions import exact_identity


class StripLoop(Rewriter):
    """Copies the operations with their long tiles cut to one strip, and then mends those that know where they are."""

    def __init__(self, outer: Builder, strips: Strips, consumers: list[Op]) -> None:
        self.iteration = Value(Type(int32), name="strip")
        super().__init__(Block((self.iteration,)))
        self.body, self.outer, self.strips, self.consumers = self.block, outer, strips, consumers
        self.work = [*strips.producers(consumers), *consumers]
        self.originals: dict[Op, Op] = {}
        self.initial: list[Value] = []
        self.updated: dict[Value, Value] = {}
        self.loc = outer.loc = consumers[0].loc

        scans = [op for op in self.work if isinstance(op, ops.Scan) and strips.crosses(op)]
        if len({op.reverse for op in scans}) > 1:
            raise NoStrips("its scans run in opposite directions")
        self.is_reversed = any(op.reverse for op in scans)
        self.count = max(map(strips.needed, [*consumers, *(op for op in scans if op.reverse)]))
        self.number = self._number_of_strip()

    def build(self) -> dict[Value, Value]:
        """Appends the loop to the outer block. Returns what replaces the consumers' results."""
        copies: dict[Value, Value] = {}
        twins = [op.clone(copies) for op in self.work]
        for op, twin in zip(self.work, twins):
            self.originals.update(zip(twin.walk(), op.walk()))
        for tile in copies.keys() & self.strips.axes.keys():
            copies[tile].type = Type(tile.dtype, with_side(tile.shape, self.strips.axes[tile], self.strips.side(tile)))
        for twin in twins:
            self.place(twin)

        b, carried = self.outer, self.body.args[1:]
        self.emit(Yield(tuple(self.updated[value] for value in carried)))
        start, stop, step = (b.constant(number, int32) for number in (0, self.count, 1))
        results = b.emit(For(start, stop, step, tuple(self.initial), self.body), *types_of(carried))
        final = dict(zip(carried, results))
        short = (result for op in self.consumers for result in op.results if result not in self.strips.axes)
        return {result: b.cast(final[self.replaced[copies[result]]], result.dtype) for result in short}

    # ---- Direction

    def _number_of_strip(self) -> Value:
        """Strips are taken from the far end for a reverse scan, or if a store starts beyond a load that it overlaps."""
        from_the_end = self.apply("sub", self.count - 1, self.iteration)
        pairs = overwritten(self.strips, self.consumers)
        if not pairs:
            return from_the_end if self.is_reversed else self.iteration
        crossing = (op for op in self.work if isinstance(op, ops.Reduce | ops.Scan) and self.strips.crosses(op))
        if len(pairs) > 1 or any(isinstance(op, ops.Scan) or not commutes(op) for op in crossing):
            raise NoStrips("no order of the strips is known to keep its stores behind the loads that they may overlap")
        ((load, store),) = pairs
        is_beyond = self.outer.apply("lt", self._address(load), self._address(store))
        return self.select(is_beyond, from_the_end, self.iteration)

    def _address(self, op: Tiled) -> Value:
        """Of a tile's first element."""
        b = self.outer
        address = b.bitcast(op.array.base, int64)
        for index, step, stride in zip(op.index, op.steps, op.array.strides):
            offset = b.apply("mul", b.cast(index, int64), b.cast(stride, int64))
            address = b.apply("add", address, b.apply("mul", offset, step * tile_of(op).dtype.bytes))
        return address

    # ---- What knows where its tile starts

    def rewrite_Iota(self, op: ops.Iota) -> Replacement:
        if self._axis_of(op) is None:
            return None
        dtype, shape = op.result.dtype, op.result.shape
        start = self.cast(self.apply("mul", self.number, op.result.size), dtype)
        return self.apply("add", self.value(ops.Iota(), dtype, shape), self._spread(start, shape))

    def rewrite_Load(self, op: Tiled) -> None:
        if (axis := self._axis_of(op)) is None:
            return
        shape, index = tile_of(op).shape, op.index[axis]
        if op.steps[axis] == shape[axis] * self.strips.count:
            index = index_of_part(self, index, self.number, self.strips.count)
        else:
            op.view, op.checked = self._view_of_tile(op, axis), True
            index = self.cast(self.number, index.dtype)
        sides = with_side(op.accessed, axis, shape[axis])
        op.index = (*op.index[:axis], index, *op.index[axis + 1 :])
        op.steps, op.sides = with_side(op.steps, axis, shape[axis]), None if sides == shape else sides

    rewrite_Store = rewrite_Load

    def _view_of_tile(self, op: Tiled, axis: int) -> Value:
        """Only what a padded tile covers along the axis, so that the bounds check ends its last strip."""
        view, index, side = op.array, op.index[axis], op.steps[axis]
        _, highest = index.dtype.limits
        near = self.apply("min", self.apply("max", index, 0), highest // side)
        start = self.apply("mul", near, side)
        length = self.apply("max", self.apply("min", self.apply("sub", view.extents[axis], start), side), 0)
        length = self.select(self.apply("eq", near, index), length, self.constant(0, index.dtype))
        offset = self.apply("mul", self.cast(start, int64), self.cast(view.strides[axis], int64))
        base = self.value(ops.Advance(view.base, offset), view.base.dtype)
        extents = (*view.extents[:axis], length, *view.extents[axis + 1 :])
        return self.emit(replace(view, base=base, extents=extents), op.view.type)[0]

    # ---- What crosses strips

    def rewrite_Reduce(self, op: ops.Reduce) -> Replacement:
        if not self._crosses(op):
            return None
        parts, totals = self._within_strip(op)
        pair = (parts, totals) if self.is_reversed else (totals, parts)
        self.updated.update(zip(totals, self._combine(op, *pair, first=parts)))
        return totals

    def rewrite_Scan(self, op: ops.Scan) -> Replacement:
        if not self._crosses(op):
            return None
        parts, totals = self._within_strip(op)
        shape = parts[0].shape
        scanned = self._combine(op, tuple(self._spread(total, shape) for total in totals), parts, first=parts)
        last = with_side((0,) * len(shape), op.axis, 0 if op.reverse else shape[op.axis] - 1)
        index = tuple(self.constant(position, int32) for position in last)
        for total, tile in zip(totals, scanned):
            (self.updated[total],) = self.emit(ops.Extract(tile, index), total.type)
        return tuple(self.cast(tile, result.dtype) for tile, result in zip(scanned, op.results))

    def rewrite_Extract(self, op: ops.Extract) -> Replacement:
        if not self._crosses(op) or (axis := self._axis_of(op)) is None:
            return None
        per_strip = op.source.shape[axis] // op.result.shape[axis]
        found, is_here = self._carry(op.result.type, 0), self._lies_here(op.index[axis], per_strip)
        (self.updated[found],) = self.if_(is_here, lambda: self.emit(replace(op), found.type), lambda: [found])
        return found

    def rewrite_Take(self, op: ops.Take) -> Replacement:
        if not self._crosses(op):
            return None
        found, is_here = self._carry(op.result.type, 0), self._lies_here(op.indices, op.source.shape[op.axis])
        (taken,) = self.emit(replace(op), found.type)
        self.updated[found] = self.select(is_here, taken, found)
        return found

    def _lies_here(self, index: Value, per_strip: int) -> Value:
        """Whether an index, which counts modulo the long side, falls into this strip."""
        number = self.apply("and", self.apply("shr", index, log2(per_strip)), self.strips.count - 1)
        return self.apply("eq", number, self._spread(self.number, index.shape))

    def _within_strip(self, op: ops.Reduce | ops.Scan) -> tuple[Values, Values]:
        """The operation's results for this strip alone, and the carried totals of the strips before.

        A total of 16 bits would be rounded once for each strip, and a tree only once for each doubling. So it has 32.
        """
        identity = exact_identity(op.body)
        if identity is not None and (function := _rounded_to_16_bits(op.body)):
            op.sources = (self.cast(op.sources[0], float32),)
            op.body = self.region(lambda *pair: [self.apply(function, *pair)], Type(float32), Type(float32))
        shape, start = op.results[0].shape, 0 if identity is None else identity
        parts = self.emit(replace(op, body=op.body.clone({})), *(Type(tile.dtype, shape) for tile in op.sources))
        totals = (self._carry(Type(part.dtype, with_side(shape, op.axis, 1)), start) for part in parts)
        return parts, tuple(totals)

    def _combine(self, op: ops.Reduce | ops.Scan, earlier: Values, later: Values, first: Values) -> Values:
        """Applies the operation's body to tiles. Unless its identity is exact, the first strip gives `first`."""
        shape, known = first[0].shape, dict(zip(op.body.args, earlier + later))

        def find(scalar: Value) -> Value:
            return known.get(scalar) or self._spread(scalar, shape)

        for step in op.body.ops[:-1]:
            twin = step.clone({operand: find(operand) for operand in step.operands()})
            known[step.result] = self.value(twin, step.result.dtype, shape)
        combined = tuple(map(find, op.body.yielded))
        if exact_identity(op.body) is not None:
            return combined
        is_first = self._spread(self.apply("eq", self.iteration, 0), shape)
        return tuple(self.select(is_first, *choices) for choices in zip(first, combined))

    def _carry(self, type: Type, initial: Number) -> Value:
        self.initial.append(self.outer.constant(initial, type.dtype, type.shape))
        self.body.args += (Value(type),)
        return self.body.args[-1]

    def _spread(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.value(ops.Broadcast(value), value.dtype, shape)

    def _axis_of(self, twin: Op) -> int | None:
        return self.strips.axis_of(self.originals[twin]) if twin in self.originals else None

    def _crosses(self, twin: Op) -> bool:
        return twin in self.originals and self.strips.crosses(self.originals[twin])


def _rounded_to_16_bits(body: Block) -> str | None:
    """The function of a body that is a plain sum or product of narrow floats."""
    match body.yielded[0].op:
        case Elementwise("add" | "mul" as function, (operand, _), None | RoundingMode.RN):
            return function if operand.dtype.is_float and operand.dtype.bitwidth == 16 else None
    return None
