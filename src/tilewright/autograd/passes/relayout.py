"""Computing a tile in another form, by rebuilding the operations that make it: transposed, merged or split.

New operations go right after those that they stand for. The old ones stay, for dead-code removal to take.
"""

import copy

from tilewright.autograd.emitter import Emitter, inserting, with_side
from tilewright.autograd.ops import Read
from tilewright.autograd.structure import blocks_of, homes_in, set_yielded
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.control import If
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Shape, Type
from tilewright.tile.ops import Broadcast, Extract, Iota, Mma, Permute, Reduce, Reshape


class CannotMerge(Exception):
    """The tiles of neighbouring iterations are not computed side by side."""


class _Rebuilder:
    """Gives each tile its new form, on demand. `axis` is the axis that the change concerns."""

    def __init__(self, body: Block) -> None:
        self.body = body
        self.homes = homes_in(body)
        self.rebuilt: dict[tuple[Value, int], Value] = {}

    def shape_for(self, shape: Shape, axis: int) -> Shape:
        raise NotImplementedError

    def rebuild(self, emitter: Emitter, value: Value, axis: int) -> Value:
        """Handles the operations that are not elementwise."""
        raise NotImplementedError

    def __call__(self, value: Value, axis: int = 0) -> Value:
        if (value, axis) not in self.rebuilt:
            emitter = Emitter(Block())
            emitter.loc = value.op.loc if value.op else None
            new = self.rebuilt[value, axis] = self._dispatch(emitter, value, axis)
            new.name = new.name or value.name
            self._place(emitter.block.ops, value)
        return self.rebuilt[value, axis]

    def _dispatch(self, emitter: Emitter, value: Value, axis: int) -> Value:
        op, shape = value.op, self.shape_for(value.shape, axis)
        if isinstance(op, Constant | Elementwise | Select | Cast):
            return self.copied(emitter, op, shape, {operand: self(operand, axis) for operand in op.operands()})
        if isinstance(op, If):
            at = op.results.index(value)
            for side in op.regions():
                set_yielded(side, (*side.yielded, self(side.yielded[at], axis)))
            op.results += (Value(Type(value.dtype, shape), op),)
            return op.results[-1]
        return self.rebuild(emitter, value, axis)

    def copied(self, emitter: Emitter, op: Op, shape: Shape, operands: dict[Value, Value]) -> Value:
        twin = op.clone(operands) if op.regions() else copy.copy(op)
        twin.substitute(operands)
        return emitter.value(twin, op.result.dtype, shape)

    def _place(self, ops: list[Op], original: Value) -> None:
        """Puts operations after the original, and after their operands where those are later or further inside."""
        before = {original, *(operand for op in ops for operand in op.operands())}
        blocks = {self.homes[value.op] for value in before if value.op in self.homes}
        nest = [block for block in blocks_of(self.body) if block in blocks or before.intersection(block.args)]
        home = nest[-1] if nest else self.body
        position = max((at + 1 for at, op in enumerate(home.ops) if before.intersection(op.results)), default=0)
        home.ops[position:position] = ops
        self.homes |= dict.fromkeys(ops, home)


class Transposer(_Rebuilder):
    """Transposes a matrix by transposing what it is computed from: a matmul swaps its operands."""

    def shape_for(self, shape: Shape, axis: int) -> Shape:
        return shape[::-1]

    def rebuild(self, emitter: Emitter, value: Value, axis: int) -> Value:
        op, shape = value.op, value.shape[::-1]
        match op:
            case Permute():
                return op.source
            case Broadcast():
                return emitter.broadcast(self(op.source) if op.source.shape else op.source, shape)
            case Mma():
                return emitter.value(Mma(self(op.b), self(op.a), self(op.acc), op.fast), value.dtype, shape)
            case Reduce() if len(op.sources) == 1:
                flipped = Reduce((self(op.sources[0]),), 1 - op.axis, op.identities, op.body.clone({}))
                return emitter.value(flipped, value.dtype, shape)
        return emitter.reshape(value, shape) if 1 in shape else emitter.transpose(value)


class _Resizer(_Rebuilder):
    """Follows an axis back through the operations that do not combine along it."""

    def leaf(self, emitter: Emitter, value: Value, axis: int) -> Value:
        raise NotImplementedError

    def rebuild(self, emitter: Emitter, value: Value, axis: int) -> Value:
        op, shape = value.op, self.shape_for(value.shape, axis)
        match op:
            case Broadcast():
                is_repeated = not op.source.shape or op.source.shape[axis] == 1
                return emitter.broadcast(op.source if is_repeated else self(op.source, axis), shape)
            case Permute():
                return emitter.permute(self(op.source, op.axes[axis]), op.axes)
            case Reshape() if (inner := _same_axis(value.shape, axis, op.source.shape)) is not None:
                return emitter.reshape(self(op.source, inner), shape)
            case Mma() if len(shape) == 2:
                left, right = (self(op.a, 0), op.b) if axis == 0 else (op.a, self(op.b, 1))
                return emitter.value(Mma(left, right, self(op.acc, axis), op.fast), value.dtype, shape)
            case Reduce() if len(op.sources) == 1 and op.axis != axis:
                return self.copied(emitter, op, shape, {op.sources[0]: self(op.sources[0], axis)})
        return self.leaf(emitter, value, axis)

    def resized_read(self, emitter: Emitter, op: Read, axis: int, index: Value) -> Value:
        shape, twin = self.shape_for(op.result.shape, axis), copy.copy(op)
        twin.index = (*op.index[:axis], index, *op.index[axis + 1 :])
        twin.steps = with_side(op.steps, axis, shape[axis])
        return emitter.value(twin, op.result.dtype, shape)


def _same_axis(shape: Shape, axis: int, other: Shape) -> int | None:
    """The axis of `other` that a reshape keeps as this one, if it only adds and drops sides of 1."""
    ours, theirs = ([at for at, side in enumerate(each) if side > 1] for each in (shape, other))
    is_kept = axis in ours and [shape[at] for at in ours] == [other[at] for at in theirs]
    return theirs[ours.index(axis)] if is_kept else None


class Merger(_Resizer):
    """Computes the tiles of `factor` successive values of `index` as one. `merged` is `index // factor`."""

    def __init__(self, body: Block, index: Value, factor: int) -> None:
        with inserting(body, 0) as emitter:
            self.merged = emitter.apply("floordiv", index, factor)
        super().__init__(body)
        self.index, self.factor = index, factor
        self.merged.name = index.name

    def shape_for(self, shape: Shape, axis: int) -> Shape:
        return with_side(shape, axis, shape[axis] * self.factor)

    def leaf(self, emitter: Emitter, value: Value, axis: int) -> Value:
        op = value.op
        if not (isinstance(op, Read) and op.index[axis] is self.index and op.steps[axis] == value.shape[axis]):
            raise CannotMerge
        return self.resized_read(emitter, op, axis, self.merged)


class Splitter(_Resizer):
    """Computes one of `parts` equal parts of a tile. `part` says which."""

    def __init__(self, body: Block, part: Value, parts: int) -> None:
        super().__init__(body)
        self.part, self.parts = part, parts

    def shape_for(self, shape: Shape, axis: int) -> Shape:
        return with_side(shape, axis, shape[axis] // self.parts)

    def leaf(self, emitter: Emitter, value: Value, axis: int) -> Value:
        op, shape = value.op, self.shape_for(value.shape, axis)
        if isinstance(op, Read) and op.steps[axis] == value.shape[axis]:
            whole = op.index[axis]
            index = emitter.apply("add", emitter.apply("mul", whole, self.parts), emitter.cast(self.part, whole.dtype))
            index.name = f"{whole.name}_part" if whole.name else ""
            return self.resized_read(emitter, op, axis, index)
        if isinstance(op, Iota):
            first = emitter.cast(emitter.apply("mul", self.part, shape[0]), value.dtype)
            return emitter.apply("add", emitter.broadcast(first, shape), emitter.value(Iota(), value.dtype, shape))
        place = emitter.integers([self.part if each == axis else 0 for each in range(len(shape))])
        return emitter.value(Extract(value, place), value.dtype, shape)
