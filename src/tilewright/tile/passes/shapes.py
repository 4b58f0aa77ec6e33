"""The algebra of reshape, permute and broadcast. Broadcasts move late, so that less is computed."""

import copy

from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes.folding import Folder
from tilewright.ir.passes.rewriter import Replacement
from tilewright.ir.types import Shape
from tilewright.tile import ops
from tilewright.tile.ops import Broadcast, Permute, Reshape


def simplify_shapes(block: Block) -> None:
    """Also folds, since each opens chances for the other."""
    ShapeSimplifier(block).run()


def _core(value: Value) -> Shape | None:
    """The shape of what a broadcast or a constant repeats."""
    if isinstance(value.op, Broadcast):
        return value.op.source.shape
    return () if isinstance(value.op, Constant) else None


def _long_sides(shape: Shape) -> list[int]:
    return [side for side in shape if side > 1]


class ShapeSimplifier(Folder):
    def resize(self, value: Value, shape: Shape) -> Value:
        """What a scalar, a constant or a broadcast repeats, repeated to `shape` instead."""
        if isinstance(value.op, Constant):
            return self.constant(value.op.value, value.dtype, shape)
        source = value.op.source if isinstance(value.op, Broadcast) else value
        return source if source.shape == shape else self.value(Broadcast(source), value.dtype, shape)

    def rewrite_Broadcast(self, op: Broadcast) -> Replacement:
        if op.source.shape == op.result.shape:
            return op.source
        return None if _core(op.source) is None else self.resize(op.source, op.result.shape)

    def rewrite_Reshape(self, op: Reshape) -> Replacement:
        source, shape = op.source, op.result.shape
        if source.shape == shape:
            return source
        if not source.shape or _core(source) == ():
            return self.resize(source, shape)
        if isinstance(source.op, Reshape):
            return self.value(Reshape(source.op.source), source.dtype, shape)
        if isinstance(source.op, Broadcast) and _long_sides(source.shape) == _long_sides(shape):
            core = source.op.source
            sides = iter([inner for inner, outer in zip(core.shape, source.shape) if outer > 1])
            core_shape = tuple(next(sides) if side > 1 else 1 for side in shape)
            return self.resize(self.value(Reshape(core), core.dtype, core_shape), shape)
        return None

    def rewrite_Permute(self, op: Permute) -> Replacement:
        source, shape = op.source, op.result.shape
        if list(op.axes) == sorted(op.axes):
            return source
        if _core(source) == ():
            return self.resize(source, shape)
        if isinstance(source.op, Permute):
            axes = tuple(source.op.axes[axis] for axis in op.axes)
            return self.value(Permute(source.op.source, axes), source.dtype, shape)
        if isinstance(source.op, Broadcast):
            core = source.op.source
            core_shape = tuple(core.shape[axis] for axis in op.axes)
            return self.resize(self.value(Permute(core, op.axes), core.dtype, core_shape), shape)
        moved = [axis for axis in op.axes if source.shape[axis] > 1]
        if moved == sorted(moved) and not isinstance(source.op, ops.Load):  # back ends merge that pair
            return self.value(Reshape(source), source.dtype, shape)
        return None

    def rewrite_Extract(self, op: ops.Extract) -> Replacement:
        if op.source.shape == op.result.shape:
            return op.source
        return self.resize(op.source, op.result.shape) if _core(op.source) == () else None

    def rewrite_Insert(self, op: ops.Insert) -> Replacement:
        return op.part if op.part.shape == op.result.shape else None

    # ---- Elementwise operations on repeated data

    def before_broadcast(self, op: Op) -> Replacement:
        """Computes on the smallest shape that all operands are broadcasts of."""
        cores = []
        for operand in op.operands():
            if (core := _core(operand)) is None:
                return None
            cores += [core] if core else []
        shape = tuple(map(max, zip(*cores)))
        if shape == op.result.shape:
            return None
        small = copy.copy(op)
        small.substitute({operand: self.resize(operand, shape) for operand in op.operands()})
        return self.resize(self.value(small, op.result.dtype, shape), op.result.shape)

    def rewrite_Elementwise(self, op: Elementwise) -> Replacement:
        return super().rewrite_Elementwise(op) or self.before_broadcast(op)

    def rewrite_Select(self, op: Select) -> Replacement:
        return super().rewrite_Select(op) or self.before_broadcast(op)

    def rewrite_Cast(self, op: Cast) -> Replacement:
        return super().rewrite_Cast(op) or self.before_broadcast(op)

    def rewrite_Bitcast(self, op: Bitcast) -> Replacement:
        same_width = op.source.dtype.bitwidth == op.result.dtype.bitwidth
        return super().rewrite_Bitcast(op) or (self.before_broadcast(op) if same_width else None)

    # ---- Operands that say nothing

    def rewrite_Advance(self, op: ops.Advance) -> Replacement:
        return op.pointer if constant_of(op.offset) == 0 else None

    def rewrite_Assume(self, op: ops.Assume) -> Replacement:
        return op.source if op.divisor == 1 or isinstance(op.source.op, Constant) else None

    def rewrite_Assert(self, op: ops.Assert) -> Replacement:
        return () if constant_of(op.condition) else None

    def rewrite_Gather(self, op: ops.Gather | ops.Scatter | ops.Atomic) -> None:
        if op.mask and constant_of(op.mask):
            op.mask = None

    rewrite_Scatter = rewrite_Atomic = rewrite_Gather
