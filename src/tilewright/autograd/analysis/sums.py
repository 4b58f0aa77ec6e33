"""Finding the values that a loop only adds to.

Such a sum has the same cotangent on every iteration, and no iteration needs its value. If a loop carries nothing
else, the iterations of its backward loop are independent, and nothing is taped.
"""

from collections import Counter

from tilewright.autograd.ops import Known
from tilewright.ir.arith import Cast, Elementwise, Select
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Value, users
from tilewright.tile.ops import Mma, Reshape


def is_sum(loop: For, position: int) -> bool:
    """Whether the carried value at this position goes round the loop with terms added, and has no other use."""
    links = _links(loop.updated[position], loop.carried[position], {})
    if links is None:
        return False
    on_the_way = Counter(value for value, _ in links)
    on_the_way[loop.updated[position]] += 1
    uses = users(loop.body)
    return all(len(uses[value]) == count for value, count in on_the_way.items())


_Links = set[tuple[Value, tuple[Value, int]]]
"""Uses of the running sum: each is the value used, with the result that it goes into and the operand's number."""


def _links(value: Value, carried: Value, known: dict[Value, _Links | None]) -> _Links | None:
    """The uses by which `value` is `carried` plus other terms, or None if it is not."""
    if value is carried:
        return set()
    if value not in known:
        known[value] = None
        for operands in _ways(value):
            found = [_links(operand, carried, known) for operand in operands]
            if None not in found:
                own = {(operand, (value, number)) for number, operand in enumerate(operands)}
                known[value] = own.union(*filter(None, found))
                break
    return known[value]


def _ways(value: Value) -> list[tuple[Value, ...]]:
    """Sets of operands such that, if each of them is the running sum, so is `value`."""
    op = value.op
    match op:
        case Elementwise(function="add"):
            return [op.args[:1], op.args[1:]]
        case Elementwise(function="sub"):
            return [op.args[:1]]
        case Mma():
            return [(op.acc,)]
        case Reshape() | Known():
            return [(op.source,)]
        case Cast() if op.source.dtype.is_float and value.dtype.is_float:
            return [(op.source,)]
        case Select():
            return [(op.if_true, op.if_false)]
        case If():
            at = op.results.index(value)
            return [(op.then.yielded[at], op.otherwise.yielded[at])]
        case For() if is_sum(op, at := op.results.index(value)):
            return [(op.initial[at],)]
    return []
