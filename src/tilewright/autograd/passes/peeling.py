"""Taking the branch out of a loop in which only the first and the last iterations take it.

A sliding window masks the tiles at both of its ends. The shared `split_loops` handles a branch that changes sides
once, and keeps the iterations in order. The terms of a sum may come in any order, so here both ends go into one loop
and the middle into another.
"""

from tilewright.autograd.analysis.sums import is_sum
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.passes.ordering import order_iteration
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.structure import applies, defined_in, has_side_effect, substitute
from tilewright.core.dtypes import bool_
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value, Values


def at_ends(emitter: Emitter, index: Value, first_turn: Value, second_turn: Value) -> Value:
    """The test that `peel_ends` looks for. The turns lie in order between the loop's bounds."""
    return emitter.apply("or", emitter.apply("lt", index, first_turn), emitter.apply("le", second_turn, index))


def is_reorderable(loop: For) -> bool:
    is_pure = not any(map(has_side_effect, loop.body.walk()))
    return is_pure and constant_of(loop.step) == 1 and all(is_sum(loop, at) for at in range(len(loop.carried)))


def peel_ends(body: Block, tests: list[Value]) -> None:
    """`tests` are results of `at_ends`."""
    for loop in [op for op in body.ops if isinstance(op, For) and is_reorderable(op)]:
        inside = defined_in(loop.body)
        if test := next((each for each in tests if each in inside and applies(each, "or")), None):
            _peel(body, loop, test)
    simplify(body)
    for op in body.ops:
        if isinstance(op, For):
            order_iteration(op.body)


def _peel(body: Block, loop: For, test: Value) -> None:
    below, above = applies(test, "or")
    if applies(below, "lt")[:1] != (loop.index,) or applies(above, "le")[1:] != (loop.index,):
        return  # a later pass has changed the loop's index
    first_turn, second_turn = applies(below, "lt")[1], applies(above, "le")[0]
    later = body.ops[body.ops.index(loop) + 1 :]
    with inserting(body, body.ops.index(loop)) as emitter:
        gap = emitter.apply("sub", second_turn, first_turn)

        def iteration(index: Value, carried: Values, holds: bool) -> Values:
            twins = dict(zip(loop.body.args, (index, *carried)))
            for original, twin in twins.items():
                twin.name = original.name
            for op in loop.body.ops[:-1]:
                emitter.append(op.clone(twins))
                if test in op.results:
                    twins[test] = emitter.constant(holds, bool_)
            return tuple(twins.get(value, value) for value in loop.updated)

        def at_an_end(count: Value, *carried: Value) -> Values:
            count.name = "end"
            is_late = emitter.apply("le", first_turn, count)
            return iteration(emitter.select(is_late, emitter.apply("add", count, gap), count), carried, True)

        def between(index: Value, *carried: Value) -> Values:
            return iteration(index, carried, False)

        totals = emitter.for_(loop.start, emitter.apply("sub", loop.stop, gap), loop.step, loop.initial, at_an_end)
        totals = emitter.for_(first_turn, second_turn, loop.step, totals, between)
    substitute(later, dict(zip(loop.results, totals)))
