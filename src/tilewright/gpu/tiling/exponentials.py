"""Takes three instructions instead of eight for the exponential of a matmul's result that is then rounded to 16 bits.

An accurate `exp(x)` spends most of its time on the last bits of `x log2(e)`. Rounding that product instead is as if `x`
had been rounded once more: an error of at most 2^-16 in a result that is not zero. Tensor cores have left a like error
in `x`, and the cast that follows makes one of at least 2^-11. These are attention's weights, when written with `exp`.

The result is the square of `exp2(x log2(e) / 2)`, which keeps subnormal results although the instruction flushes them.
"""

import math

from tilewright.core.dtypes import float32
from tilewright.gpu.analysis.matmuls import feeds_matmul, waits_for_matmul
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.ir.editing import before
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.tile import ops
from tilewright.tile.function import Function

HALF_LOG2_E = math.log2(math.e) / 2


def shorten_exponentials(function: Function, context: Context) -> None:
    program = Program(function)
    exponentials = [op for op in program.all(Elementwise) if op.function == "exp" and _gives_weights(program, op)]
    for op in exponentials:
        if context.allows("short_exponentials", op):
            with before(program.blocks[op], op) as b:
                root = b.apply("exp2", b.apply("mul", *op.args, HALF_LOG2_E), flush=True)
            op.function, op.args = "mul", (root, root)
            context.explain(op, "exp is accurate to 16 bits here, since the next matmul takes no more than 11")


def _gives_weights(program: Program, op: Elementwise) -> bool:
    """Whether the result is only rounded for a matmul, and perhaps summed to normalise what that gives."""
    if op.result.dtype is not float32 or op.rounding or not waits_for_matmul(program, op, *op.args):
        return False
    users = _users_of_multiples(program, op.result)
    casts = [user for user in users if _narrows(user) and feeds_matmul(program, user.result)]
    return bool(casts) and all(user in casts or _is_sum(user) for user in users)


def _users_of_multiples(program: Program, tile: Value) -> set[Op]:
    """What uses `tile`, beyond the steps that leave its relative error as it is."""
    found: set[Op] = set()
    pending, seen = [tile], {tile}
    while pending:
        for user in program.users.get(pending.pop(), ()):
            if not _keeps_relative_error(user):
                found.add(user)
            elif user.result not in seen:
                seen.add(user.result)
                pending.append(user.result)
    return found


def _keeps_relative_error(op: Op) -> bool:
    return isinstance(op, Reindexing | Select) or (isinstance(op, Elementwise) and op.function in ("mul", "div", "neg"))


def _narrows(op: Op) -> bool:
    return isinstance(op, Cast) and op.result.dtype.is_float and op.result.dtype.bitwidth <= 16


def _is_sum(op: Op) -> bool:
    if not isinstance(op, ops.Reduce):
        return False
    return all(isinstance(value.op, Elementwise) and value.op.function == "add" for value in op.body.yielded)
