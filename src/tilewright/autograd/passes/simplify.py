"""Clearing away what differentiation leaves behind."""

from dataclasses import replace

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.ops import Custom, Known, StopGradient
from tilewright.autograd.structure import applies
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import hoist, merge_common, remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.tile.ops import Broadcast, Mma, Permute, Reduce, Reshape
from tilewright.tile.passes.branches import convert_ifs
from tilewright.tile.passes.shapes import ShapeSimplifier, simplify_shapes


def remove_markers(body: Block) -> None:
    """Replaces the operations that only steer the derivative by their values."""
    _MarkerRemover(body).run()


def tidy(body: Block) -> None:
    """The simplifications that keep every bit of every result, as the forward kernel must."""
    simplify_shapes(body)
    convert_ifs(body)
    merge_common(body)
    remove_dead(body)


def simplify(body: Block) -> None:
    """Also uses identities that hold only up to the sign of a zero, and hoists what loops repeat."""
    remove_dead(body)
    _Simplifier(body).run()
    hoist_invariants(body)
    merge_common(body)
    remove_dead(body)


def hoist_invariants(body: Block) -> None:
    """A broadcast or a transposition costs nothing where it is used, and would cost registers outside the loop."""

    def is_worthwhile(op: Op) -> bool:
        return not isinstance(op, Broadcast | Permute)

    hoist(body, is_worthwhile)


class _MarkerRemover(Rewriter):
    def rewrite_StopGradient(self, op: StopGradient) -> Replacement:
        return op.source

    def rewrite_Known(self, op: Known) -> Replacement:
        return op.value

    def rewrite_Custom(self, op: Custom) -> Replacement:
        return op.outputs


class _Simplifier(ShapeSimplifier):
    def rewrite_Elementwise(self, op: Elementwise) -> Replacement:
        first, second = op.args[0], op.args[-1]
        if op.function == "add" and constant_of(first) == 0:
            return second
        if op.function in ("add", "sub") and constant_of(second) == 0:
            return first
        if op.function == "neg" and (negated := applies(first, "neg")):
            return negated[0]
        if op.function == "add" and (negated := applies(second, "neg")):
            return self.apply("sub", first, negated[0])
        if not first.dtype.is_float and (undone := self.undivided(op)):
            return undone
        if op.function == "mul" and constant_of(second) is not None and (factors := applies(first, "mul")):
            for tile, scale in (factors, factors[::-1]):
                # As after a soft cap. A tile that could be huge keeps the roundings that its saved maximum had.
                if applies(tile, "tanh") and isinstance(scale.op, Broadcast):
                    return self.apply("mul", tile, self.apply("mul", scale, second))
        for product, row in (op.args, op.args[::-1]) if op.function == "add" else ():
            if isinstance(row.op, Broadcast) and isinstance(product.op, Mma):
                # As a sum, the row would become the matmul's accumulator, and the matmul would have to wait for it.
                opposite = self.apply("neg", row.op.source)
                opposite.name = opposite.name or (row.op.source.name and f"minus_{row.op.source.name}")
                return self.apply("sub", product, self.value(Broadcast(opposite), row.dtype, row.shape))
        return super().rewrite_Elementwise(op)

    def undivided(self, op: Elementwise) -> Value | None:
        """`x`, for the `x // parts * parts + x % parts` that splitting a loop's depth leaves."""
        first, second = op.args[0], op.args[-1]
        if op.function == "add" and (scaled := applies(first, "mul")) and (whole := applies(scaled[0], "floordiv")):
            part = applies(second, "mod")
            divisors = {constant_of(each[1]) for each in (scaled, whole, part or whole)}
            return whole[0] if part and part[0] is whole[0] and len(divisors) == 1 and None not in divisors else None
        return None

    def rewrite_Reduce(self, op: Reduce) -> Replacement:
        if combining_function(op) == "add" and (negated := applies(op.sources[0], "neg")):
            total = self.value(replace(op, sources=negated), op.result.dtype, op.result.shape)
            return self.apply("neg", total)
        return None

    def rewrite_Select(self, op: Select) -> Replacement:
        if constant_of(op.if_true) == 0 and constant_of(op.if_false) == 0:
            return op.if_true
        return super().rewrite_Select(op)

    def rewrite_Cast(self, op: Cast) -> Replacement:
        """Moves a cast up past a change of shape, where it may meet the cast that it undoes."""
        moved = op.source.op
        if isinstance(moved, Reshape) and isinstance(moved.source.op, Cast):
            converted = self.value(Cast(moved.source, op.rounding), op.result.dtype, moved.source.shape)
            return self.value(Reshape(converted), op.result.dtype, op.result.shape)
        return super().rewrite_Cast(op)

    def rewrite_Permute(self, op: Permute) -> Replacement:
        source, result = op.source.op, op.result
        if isinstance(source, Mma) and constant_of(source.acc) == 0 and op.axes == (1, 0):
            left, right = (
                self.value(Permute(each, (1, 0)), each.dtype, each.shape[::-1]) for each in (source.b, source.a)
            )
            return self.value(
                Mma(left, right, self.constant(0, result.dtype, result.shape)), result.dtype, result.shape
            )
        return super().rewrite_Permute(op)
