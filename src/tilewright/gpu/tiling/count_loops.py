"""Makes a `for` of a `while` loop that only counts, so that every pass which knows a loop's range applies to it.

    while k < stop:                       for k in range(k, stop):
        ...                   becomes         ...
        k += 1

With a longer step the counter could wrap around past `stop`, which a `for` never does. Such a loop stays as it is.
"""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Value, types_of
from tilewright.ir.passes import remove_dead
from tilewright.tile.function import Function


def count_loops(function: Function, context: Context) -> None:
    program = Program(function)
    counted = [loop for loop in program.all(Loop) if _only_counts(program, loop)]
    for loop in reversed(counted):  # inner ones first
        if context.allows("counted_loops", loop):
            _make_for(function, program.blocks[loop], loop)
    if counted:
        remove_dead(function.body)


def _only_counts(program: Program, loop: Loop) -> bool:
    """Whether the body is a test `counter < stop`, and a branch on that which adds one to the counter."""
    match loop.body.ops:
        case [Elementwise("lt", (counter, stop)) as test, If(condition, then, otherwise) as branch, Yield(yielded)]:
            if condition is not test.result or yielded != (condition, *branch.results):
                return False
            if len(otherwise.ops) > 1 or otherwise.yielded != loop.carried or len(program.users[condition]) > 2:
                return False
            if counter not in loop.carried or stop in loop.carried or not counter.dtype.is_integer:
                return False
            return _is_successor(then.yielded[loop.carried.index(counter)], counter)
    return False


def _is_successor(value: Value, counter: Value) -> bool:
    match value.op:
        case Elementwise("add", (left, right)):
            return (left, constant_of(right)) == (counter, 1) or (right, constant_of(left)) == (counter, 1)
    return False


def _make_for(function: Function, block: Block, loop: Loop) -> None:
    """The `for` still carries the counter, for whatever needs its last value. Its body uses the index instead."""
    test, branch, _ = loop.body.ops
    assert isinstance(test, Elementwise) and isinstance(branch, If)
    (counter, stop), body = test.args, branch.then
    start = loop.initial[loop.carried.index(counter)]
    body.args = (counter, *(Value(old.type) if old is counter else old for old in loop.carried))
    with instead_of(block, loop) as b:
        results = b.emit(For(start, stop, b.constant(1, counter.dtype), loop.initial, body), *types_of(loop.results))
    for op in function.body.walk():
        op.substitute(dict(zip(loop.results, results)))
