"""Rounding every side up to a power of two, with a rule for each operation that could see the padding."""

import math
from collections.abc import Iterator

from tilewright.core.dtypes import int32
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.types import Handle, Shape, Type, is_power_of_two, padded
from tilewright.tile import ops
from tilewright.tile.foreign import PerBlock, PerElement
from tilewright.tile.passes.padding.moves import Mover
from tilewright.tile.passes.padding.reductions import leave_out


def pad_sides(block: Block) -> None:
    """Makes every side a power of two. It changes nothing if all are."""
    real = {value: value.shape for value in _tiles(block) if not all(map(is_power_of_two, value.shape))}
    for value, shape in real.items():
        value.type = Type(value.dtype, padded(shape))
    if real:
        Padder(block, real).sweep(block)


def is_padded(block: Block) -> bool:
    return all(is_power_of_two(side) for value in _tiles(block) for side in value.shape)


def _tiles(block: Block) -> Iterator[Value]:
    for op in block.walk():
        yield from (result for result in op.results if not isinstance(result.type, Handle))
        for region in op.regions():
            yield from region.args


class Padder(Mover):
    """Offers each operation on a padded tile to the method named after its class: `pad_Cat`.

    The method mends the operation in place and returns None, or returns the values that replace its results.
    An operation without a method treats all positions alike, and needs only its new types.
    """

    def __init__(self, block: Block, real: dict[Value, Shape]) -> None:
        super().__init__(block)
        self._real = real

    def real(self, value: Value) -> Shape:
        """The shape before padding."""
        return self._real.get(value, value.shape)

    def visit(self, op: Op) -> None:
        rule = getattr(self, "pad_" + type(op).__name__, None)
        has_padding = any(value in self._real for value in (*op.operands(), *op.results))
        values = rule(op) if rule and has_padding else None
        if values is None:
            self.block.ops.append(op)
            return
        # One padded tile may stand for several real ones, so each result stays, as a copy, with its own real shape.
        for result, value in zip(op.results, (values,) if isinstance(values, Value) else values, strict=True):
            result.op = copy = ops.Reshape(value)
            copy.results, copy.loc = (result,), op.loc
            self.block.ops.append(copy)

    # ---- Shapes

    def pad_Reshape(self, op: ops.Reshape) -> Value:
        return self.repack(op.source, self.real(op.source), self.real(op.result))

    def pad_Cat(self, op: ops.Cat) -> Value:
        first, second, axis, shape = op.first, op.second, op.axis, op.result.shape
        seam = self.real(first)[axis]
        if 2 * seam == shape[axis]:
            return self.cat(first, self.repeat(second, axis, seam), axis)
        head = self.repeat(first, axis, shape[axis])
        tail = self.window(second, axis, -seam, shape[axis])
        return self.select(self.below(shape, axis, seam), head, tail)

    def pad_Take(self, op: ops.Take) -> None:
        side = self.real(op.source)[op.axis]
        if not is_power_of_two(side):
            op.indices = self.apply("mod", op.indices, side)

    def pad_Extract(self, op: ops.Extract) -> Value:
        tile, sides = op.source, self.real(op.result)
        numbers, unaligned = self._locate(op, op.result)
        index = tuple(self.constant(0, int32) if axis in unaligned else at for axis, at in enumerate(numbers))
        slab = tuple(tile.shape[axis] if axis in unaligned else side for axis, side in enumerate(op.result.shape))
        tile = self.value(ops.Extract(tile, index), tile.dtype, slab)
        for axis in unaligned:
            tile = self.window(tile, axis, self._times(numbers[axis], sides[axis]), op.result.shape[axis])
        return tile

    def pad_Insert(self, op: ops.Insert) -> Value | None:
        numbers, unaligned = self._locate(op, op.part)
        if not unaligned:
            op.index = numbers
            return None
        part, shape, masks = op.part, op.source.shape, []
        for axis, (side, whole) in enumerate(zip(self.real(op.part), self.real(op.source))):
            if side == whole:
                continue
            back = self._times(numbers[axis], -side)
            part = self.window(part, axis, back if axis in unaligned else 0, shape[axis])
            within = self.counting(back, shape[axis])
            is_inside = self.apply("and", self.apply("le", 0, within), self.apply("lt", within, side))
            masks.append(self.along(is_inside, shape, axis))
        return self.select(self.all_of(masks), part, op.source)

    def _locate(self, op: ops.Extract | ops.Insert, part: Value) -> tuple[Values, list[int]]:
        """The part's index, in range, and the axes along which it is not one of the parts of the padded tile."""
        numbers, unaligned = [], []
        for axis, (number, side, whole) in enumerate(zip(op.index, self.real(part), self.real(op.source))):
            count, known = whole // side, constant_of(number)
            if known is None and count > 1:
                numbers.append(self.apply("mod", number, count))
            else:
                numbers.append(self.constant((known or 0) % count, int32))
            if side < whole and not is_power_of_two(side):
                unaligned.append(axis)
        return tuple(numbers), unaligned

    def _times(self, number: Value, factor: int) -> Value | int:
        known = constant_of(number)
        return self.apply("mul", number, factor) if known is None else int(known) * factor

    # ---- Combining elements

    def pad_Reduce(self, op: ops.Reduce | ops.Scan) -> None:
        source = op.sources[0]
        side = self.real(source)[op.axis]
        if not is_power_of_two(side):
            leave_out(self, op, self.below(source.shape, op.axis, side))

    def pad_Scan(self, op: ops.Scan) -> None:
        if op.reverse:  # a forward scan meets the padding after every real element
            self.pad_Reduce(op)

    def pad_Mma(self, op: ops.Mma) -> None:
        op.sides = op.sides or (*self.real(op.acc), self.real(op.a)[-1])

    # ---- Memory

    def pad_Load(self, op: ops.Load) -> None:
        op.sides = op.sides or self.real(op.result)

    def pad_Store(self, op: ops.Store) -> None:
        op.sides = op.sides or self.real(op.tile)

    def pad_Gather(self, op: ops.Gather) -> None:
        self._mask(op, op.fill)

    def pad_Scatter(self, op: ops.Scatter) -> None:
        self._mask(op, op.tile)

    def pad_Atomic(self, op: ops.Atomic) -> None:
        self._mask(op, op.update)

    def _mask(self, op: ops.Gather | ops.Scatter | ops.Atomic, tile: Value) -> None:
        is_real = self.corner(self.real(tile))
        op.mask = self.apply("and", op.mask, is_real) if op.mask else is_real

    # ---- Per-thread code

    def pad_PerElement(self, op: PerElement) -> None:
        *args, guard = op.args
        op.args = (*args, self.corner(self.real(guard)))

    def pad_PerBlock(self, op: PerBlock) -> Values:
        """The routine expects dense copies, so it gets each tile as one row, with all its padding at the end."""
        args = tuple(self.repack(arg, self.real(arg), self._row(arg)) if arg.shape else arg for arg in op.args)
        dense = PerBlock(op.routine, args, op.threads, op.shared_bytes, op.alignment)
        rows = self.emit(dense, *(arg.type for arg in args if arg.shape))
        return tuple(self.repack(row, self._row(result), self.real(result)) for row, result in zip(rows, op.results))

    def _row(self, tile: Value) -> Shape:
        return (math.prod(self.real(tile)),)

    # ---- Talking to the user

    def pad_Print(self, op: ops.Print) -> None:
        op.sides = op.sides or tuple(map(self.real, op.args))

    def pad_Assert(self, op: ops.Assert) -> None:
        is_padding = self.apply("not", self.corner(self.real(op.condition)))
        op.condition = self.apply("or", op.condition, is_padding)
