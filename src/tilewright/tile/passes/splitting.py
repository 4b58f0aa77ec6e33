"""Splitting a loop at the trip where a branch in it changes sides."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilewright.core.dtypes import bool_, int64
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.passes.folding import Folder
from tilewright.ir.passes.rewriter import Replacement
from tilewright.tile.ops import Mma

_MOST_INNER_LOOPS = 8
"""A split doubles the loops inside, so without a limit a nest would grow exponentially with its depth."""


def split_loops(block: Block) -> None:
    """Makes two loops without the branch of one that multiplies matrices and branches on its index.

    The bound that the index is compared with must be defined outside the loop, so `hoist` comes first.
    """
    if any(isinstance(op, For) and _branches_around_mma(op) for op in block.walk()):
        LoopSplitter(block).run()


class Threshold(NamedTuple):
    """A condition that is `early` while the index is below `point()`, and the opposite from there on."""

    early: bool
    point: Callable[[], Value]  # builds the value

    def negated(self) -> "Threshold":
        return Threshold(not self.early, self.point)


def _outside_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        if not isinstance(op, For | Loop):
            for region in op.regions():
                yield from _outside_loops(region)


def _branches_around_mma(loop: For) -> bool:
    return {If, Mma} <= set(map(type, _outside_loops(loop.body)))


def _is_last_index(value: Value, loop: For) -> bool:
    if constant_of(loop.step) != 1:
        return False
    if isinstance(value.op, Elementwise) and value.op.function == "sub":
        return value.op.args[0] is loop.stop and constant_of(value.op.args[1]) == 1
    number = constant_of(value)
    return number is not None and number + 1 == constant_of(loop.stop)


class LoopSplitter(Folder):
    def rewrite_For(self, op: For) -> Replacement:
        can_resume = constant_of(op.step) == 1 or op.index.dtype.bitwidth < 64
        inner_loops = sum(isinstance(inner, For | Loop) for inner in op.body.walk())
        if can_resume and inner_loops <= _MOST_INNER_LOOPS and _branches_around_mma(op):
            inside = {*op.body.args, *(result for inner in op.body.walk() for result in inner.results)}
            for branch in _outside_loops(op.body):
                if isinstance(branch, If) and (threshold := self.threshold(branch.condition, op, inside)):
                    return self.split(op, branch.condition, threshold)
        return super().rewrite_For(op)

    def threshold(self, condition: Value, loop: For, inside: set[Value]) -> Threshold | None:
        op = condition.op
        if not isinstance(op, Elementwise):
            return None
        if op.function == "not":
            inner = self.threshold(op.args[0], loop, inside)
            return inner and inner.negated()
        if sorted(arg in inside for arg in op.args) != [False, True]:
            return None
        varying, fixed = op.args if op.args[0] in inside else op.args[::-1]
        if varying is loop.index:
            return self.comparison(op, fixed, loop)
        if op.function not in ("and", "or") or not (term := self.threshold(varying, loop, inside)):
            return None
        # Where the fixed operand decides alone, every trip belongs to one of the two loops.
        decided = op.function == "or"
        limit = loop.stop if term.early == decided else loop.start
        order = 1 if decided else -1
        return Threshold(term.early, lambda: self.select(fixed, *(limit, term.point())[::order]))

    def comparison(self, op: Elementwise, bound: Value, loop: For) -> Threshold | None:
        def after_bound() -> Value:
            return self.select(self.apply("lt", bound, loop.stop), self.apply("add", bound, 1), loop.stop)

        if op.function in ("lt", "le"):
            below = op.args[0] is loop.index
            return Threshold(below, (lambda: bound) if below == (op.function == "lt") else after_bound)
        if op.function in ("eq", "ne"):
            if bound is loop.start:
                return Threshold(op.function == "eq", after_bound)
            if _is_last_index(bound, loop):
                return Threshold(op.function == "ne", lambda: bound)
        return None

    def split(self, loop: For, condition: Value, threshold: Threshold) -> Values:
        middle = self.apply("min", threshold.point(), loop.stop)
        resumed = self.resume(loop, middle)
        carried = self.part(loop, (loop.start, middle), loop.initial, condition, threshold.early)
        return self.part(loop, resumed, carried, condition, not threshold.early)

    def resume(self, loop: For, middle: Value) -> Values:
        """The bounds of the trips from `middle` on."""
        if constant_of(loop.step) == 1:
            return self.apply("max", loop.start, middle), loop.stop
        start, stop, step, middle = (self.cast(v, int64) for v in (loop.start, loop.stop, loop.step, middle))
        trips = self.apply("cdiv", self.apply("max", self.apply("sub", middle, start), 0), step)
        remains = self.apply("lt", self.apply("add", start, self.apply("mul", trips, step)), stop)
        # Computed in the index's own type, the first index keeps its divisors, but wraps if none remains.
        first = self.apply("add", loop.start, self.apply("mul", self.cast(trips, loop.index.dtype), loop.step))
        return first, self.select(remains, loop.stop, first)

    def part(self, loop: For, bounds: Values, initial: Values, condition: Value, holds: bool) -> Values:
        """A copy of the loop in which the condition is known. It is folded, but not split again."""
        twins: dict[Value, Value] = {}
        body = loop.body.clone(twins)
        known = {twins[condition]: self.constant(holds, bool_)}
        for op in body.walk():
            op.substitute(known)
        Folder(body).run()
        part = For(bounds[0], bounds[1], loop.step, initial, body).define(*types_of(loop.results))
        part.loc = loop.loc
        self.block.ops.append(part)
        return part.results
