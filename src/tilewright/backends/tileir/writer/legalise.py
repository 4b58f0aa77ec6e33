"""Rewrites a function with only the operations, and the cases of them, that Tile IR has."""

import functools
import itertools
from collections.abc import Collection
from dataclasses import replace

from tilewright.backends.tileir.addressing import positions, run_from, spread
from tilewright.backends.tileir.bytecode.model import Version
from tilewright.backends.tileir.writer import functions
from tilewright.core.dtypes import bool_, float16, float32, float64, int32, int64, pointer_to
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Cast, Constant, Elementwise, constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Op, Value, Values, users
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Handle, Type
from tilewright.tile import ops
from tilewright.tile.aliasing import Aliasing
from tilewright.tile.function import Function
from tilewright.tile.passes.atomics import expand_float_extrema
from tilewright.tile.passes.padding import remove_sides
from tilewright.tile.passes.shapes import simplify_shapes

_KEEP_SIGN = ("add", "mul", "div", "floordiv", "cdiv", "rem", "mod", "min", "max", "and", "shr")
_TO_WHOLE = {RoundingMode.RM: "floor", RoundingMode.RP: "ceil"}


def legalise(function: Function, version: Version, backward: Collection[str]) -> Function:
    """A copy in which each Gather, Scatter and Atomic is unchecked, and its one index is an offset."""
    function = remove_sides(expand_float_extrema(function)).clone()
    _Legaliser(function, version, backward).run()
    for tidy in (simplify_shapes, merge_common, remove_dead):
        tidy(function.body)
    return function


def _natural_numbers(function: Function) -> set[Value]:
    """The integers that are plainly not negative."""
    found: set[Value] = set()
    for op in function.body.walk():
        match op:
            case ops.BlockId() | ops.NumBlocks():
                found.add(op.result)
            case Constant(value=number) if number >= 0:
                found.add(op.result)
            case For() if op.start in found:
                found.add(op.index)
            case Elementwise(function=name) if name in _KEEP_SIGN and found.issuperset(op.args):
                found.add(op.result)
            case Cast(source=source) if source in found and op.result.dtype is int64:
                found.add(op.result)
    return found


class _Legaliser(Rewriter):
    def __init__(self, function: Function, version: Version, backward: Collection[str]) -> None:
        super().__init__(function.body)
        self.version = version
        aliasing = Aliasing(function)
        reversible = aliasing.classes_of(backward)
        accesses = (op for op in function.body.walk() if isinstance(op, ops.Access))
        self.backward = {op for op in accesses if aliasing.origins(op) & reversible}
        self.natural = _natural_numbers(function)
        self.used_once = {value for value, uses in users(function.body).items() if len(uses) == 1}

    @property
    def plain(self) -> Builder:
        """Builds operations that are legal as they stand."""
        builder = Builder(self.block)
        builder.loc = self.loc
        return builder

    def rewrite_GridBarrier(self, op: Op) -> None:
        raise TileUnsupportedFeatureError("Tile IR has no barrier over the grid", op.loc)

    def rewrite_View(self, op: ops.View) -> None:
        if op.multicast:
            raise TileUnsupportedFeatureError("only the cuda back end can write to an NVLink multicast address", op.loc)

    # ---- Arithmetic

    def rewrite_Elementwise(self, op: Elementwise) -> Replacement:
        first = op.args[0]
        if expand := functions.TRANSCENDENTAL.get(op.function):
            wide = self.cast(first, float64 if first.dtype is float64 else float32)
            return self.cast(expand(self.plain, wide), first.dtype)
        match op.function:
            case "mod":
                return functions.mod(self.plain, *op.args)
            case "shl" | "shr":
                return functions.shift(self.plain, op.function, *op.args)
            case "not":
                return self.apply("xor", first, -1)
            case "abs" if first.dtype.is_integer and not first.dtype.is_signed:
                return first
            case "add" | "sub" if first.dtype.is_float and op.rounding is None:
                return self.fuse(op)
        return None

    def fuse(self, op: Elementwise) -> Replacement:
        """Tile IR's compiler never joins a product and a sum by itself."""
        for side, term in enumerate(op.args):
            product = term.op
            if not (isinstance(product, Elementwise) and product.function == "mul" and term in self.used_once):
                continue
            if product.rounding is None and product.flush == op.flush:
                operands = [*product.args, op.args[1 - side]]
                if op.function == "sub":
                    negated = 0 if side else 2
                    operands[negated] = self.apply("neg", operands[negated])
                return self.apply("fma", *operands, flush=op.flush)
        return None

    def rewrite_Cast(self, op: Cast) -> Replacement:
        source, old, new = op.source, op.source.dtype, op.result.dtype
        narrow = [dtype.is_storage_only for dtype in (old, new)]
        if all(narrow) or (any(narrow) and not (old.is_float and new.is_float)):
            return self.cast(self.cast(source, float32), new, op.rounding)
        if new is bool_:
            return self.apply("ne", source, 0)
        if old.is_float and new.is_integer:
            if op.rounding in _TO_WHOLE:
                return self.cast(self.apply(_TO_WHOLE[op.rounding], source), new)
            if new.bitwidth < 32:  # a GPU saturates only to 32 and 64 bits
                low, high = new.limits
                return self.cast(self.apply("min", self.apply("max", self.cast(source, int32), low), high), new)
        return None

    def rewrite_Mma(self, op: ops.Mma) -> None:
        if op.a.dtype.is_float and (op.a.dtype is not op.b.dtype or op.a.dtype.bitwidth < 8):
            op.a, op.b, op.fast = self.cast(op.a, float16), self.cast(op.b, float16), False

    # ---- Parts of tiles

    def wrapped(self, op: ops.Extract | ops.Insert, part: Value) -> Values:
        counts = (whole // side for whole, side in zip(op.source.shape, part.shape))
        return tuple(self.apply("and", index, count - 1) for index, count in zip(op.index, counts))

    def rewrite_Extract(self, op: ops.Extract) -> None:
        op.index = self.wrapped(op, op.result)

    def rewrite_Insert(self, op: ops.Insert) -> Replacement:
        op.index = self.wrapped(op, op.part)
        if self.version >= (13, 4):
            return None
        shape, sides, dtype = op.source.shape, op.part.shape, op.part.dtype
        paired = tuple(itertools.chain(*((whole // side, side) for whole, side in zip(shape, sides))))
        one = self.value(ops.Reshape(op.part), dtype, tuple(itertools.chain(*((1, side) for side in sides))))
        repeated = self.value(ops.Reshape(self.value(ops.Broadcast(one), dtype, paired)), dtype, shape)
        inside = self.constant(True, bool_, shape)
        for axis, (index, side) in enumerate(zip(op.index, sides)):
            number = self.apply("div", run_from(self, self.constant(0, int32), shape, axis), side)
            inside = self.apply("and", inside, self.apply("eq", number, spread(self, index, shape)))
        return self.select(inside, repeated, op.source)

    def rewrite_Take(self, op: ops.Take) -> Replacement:
        """Offers each slice along the axis in turn."""
        shape, side, dtype = op.result.shape, op.source.shape[op.axis], op.result.dtype
        zero, one, count = (self.constant(number, int32) for number in (0, 1, side))
        wanted = self.apply("and", op.indices, side - 1)

        def offer(number: Value, taken: Value) -> list[Value]:
            index = tuple(number if axis == op.axis else zero for axis in range(len(shape)))
            part = self.value(ops.Extract(op.source, index), dtype, (*shape[: op.axis], 1, *shape[op.axis + 1 :]))
            chosen = self.apply("eq", wanted, spread(self, number, shape))
            return [self.select(chosen, self.value(ops.Broadcast(part), dtype, shape), taken)]

        return self.for_(zero, count, one, [self.constant(0, dtype, shape)], offer)

    # ---- Memory

    def raw(self, base: Value) -> Value:
        assert base.dtype.pointee
        sizes = (self.constant(0, int64),), (self.constant(1, int64),)
        return self.emit(ops.View(base, *sizes), Handle(base.dtype.pointee, (0,)))[0]

    def rewrite_ListItem(self, op: ops.ListItem) -> Replacement:
        table = self.raw(self.bitcast(op.table, pointer_to(int64)))
        row = self.apply("mul", self.cast(op.index, int64), len(op.results))
        zero = self.constant(0, int64)
        cells = [
            self.value(ops.Gather(table, (self.apply("add", row, column),), None, zero, checked=False), int64)
            for column in range(len(op.results))
        ]
        address = self.bitcast(cells[0], op.results[0].dtype)
        return address, *(self.cast(cell, size.dtype) for cell, size in zip(cells[1:], op.results[1:]))

    def has_view(self, op: ops.Load | ops.Store, tile: Value) -> bool:
        partitioned = op.steps == tile.shape or self.version >= (13, 3)
        forward = all((constant_of(stride) or 0) >= 0 for stride in op.array.strides)
        # A view takes a tile with a negative index to lie wholly outside, but one that overlaps the next does not.
        overlapping = (index for index, step, side in zip(op.index, op.steps, tile.shape) if step < side)
        viewable = partitioned and forward and self.natural.issuperset(overlapping)
        return viewable and op not in self.backward and bool(tile.shape)

    def rewrite_Load(self, op: ops.Load) -> Replacement:
        if self.has_view(op, tile := op.result):
            return None
        indices, fill = positions(self, op.index, op.steps, tile.shape), self.fill(op)
        gather = ops.Gather(op.view, indices, None, fill, op.checked, op.order, op.scope, op.latency)
        return self.emit(gather, tile.type)

    def fill(self, op: ops.Load) -> Value:
        return self.constant(op.padding.fill, op.result.dtype, op.result.shape)

    def rewrite_Store(self, op: ops.Store) -> Replacement:
        if self.has_view(op, op.tile):
            return None
        indices = positions(self, op.index, op.steps, op.tile.shape)
        return self.emit(ops.Scatter(op.view, indices, None, op.tile, op.checked, op.order, op.scope, op.latency))

    def flatten(self, op: ops.Gather | ops.Scatter | ops.Atomic, tile: Value) -> None:
        def wide(value: Value) -> Value:
            value = self.cast(value, int64)
            return value if value.shape else spread(self, value, tile.shape)

        offset, tests = self.constant(0, int64, tile.shape), [op.mask] if op.mask else []
        for index, extent, stride in zip(op.indices, op.array.extents, op.array.strides):
            offset = self.apply("add", offset, self.apply("mul", wide(index), wide(stride)))
            if op.checked:
                tests += self.apply("le", 0, index), self.apply("lt", wide(index), wide(extent))
        op.mask = functools.reduce(functools.partial(self.apply, "and"), tests) if tests else None
        op.view, op.indices, op.checked = self.raw(op.array.base), (offset,), False

    def rewrite_Gather(self, op: ops.Gather) -> None:
        self.flatten(op, op.fill)

    def rewrite_Scatter(self, op: ops.Scatter) -> None:
        self.flatten(op, op.tile)

    def rewrite_Atomic(self, op: ops.Atomic) -> Replacement:
        self.flatten(op, op.update)
        if not op.mask or op.function == "cas":
            return None
        tile: Type = op.update.type
        (old,) = self.plain.emit(replace(op), tile)  # type: ignore[type-var]
        return self.select(op.mask, old, self.constant(0, tile.dtype, tile.shape))
