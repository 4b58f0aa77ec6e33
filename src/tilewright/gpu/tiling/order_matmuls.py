"""Orders the matmuls of a loop so that the tensor cores have work during the arithmetic between them.

Wgmmas finish in the order in which they start. So one whose result this iteration needs should start early, and one
that only adds to an accumulator should start where the warps have something else to do. Attention's backward pass is
usually written as on the left, and gets the order of FlashAttention-3:

    s = k q;  p = exp(s)                s = k q;  dp = v do
    dv += p do                          p = exp(s)                  # while dp is computed
    dp = v do;  ds = p * dp             ds = p * dp
    dk += ds q                          dv += p do                  # while ds goes to shared memory
    dq = ds k;  store dq                dq = ds k;  dk += ds q
                                        store dq                    # while dk is computed

On an H100 that takes it from 521 to 605 TFLOP/s.
"""

from tilewright.core.modes import MemoryOrder
from tilewright.core.target import WARPGROUP_THREADS
from tilewright.gpu.analysis.matmuls import is_chained
from tilewright.gpu.analysis.program import Program, Reindexing, origin
from tilewright.gpu.analysis.registers import LONE_WARPGROUP_REGISTERS, MOST_REORDERED_WORDS, peak_words
from tilewright.gpu.instructions import wgmma_obstacle
from tilewright.gpu.options import Context
from tilewright.ir.arith import Constant, Elementwise, constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Op
from tilewright.tile import ops
from tilewright.tile.function import Function

LONE_WARPGROUP_WORDS = WARPGROUP_THREADS * LONE_WARPGROUP_REGISTERS[True]
"""A kernel that one warpgroup can run must stay so."""


def order_matmuls(function: Function, context: Context) -> None:
    if context.obstacle("wgmma"):
        return
    program = Program(function)
    for loop in program.all(For):
        matmuls = [op for op in loop.body.ops if isinstance(op, ops.Mma)]
        if any(wgmma_obstacle(op) or op.sides for op in matmuls) or not any(is_chained(program, op) for op in matmuls):
            continue
        written = loop.body.ops
        ordered = _accumulate_late(program, matmuls, _start_early(program, context, matmuls, written))
        if ordered == written or not context.allows("matmul_order", loop):
            continue
        limit = LONE_WARPGROUP_WORDS if peak_words(Program(function)) <= LONE_WARPGROUP_WORDS else MOST_REORDERED_WORDS
        loop.body.ops = ordered
        if peak_words(Program(function)) > limit:
            loop.body.ops = written
            context.explain(loop, "its matmuls keep their order: a faster one would not fit in the registers")
        else:
            context.explain(loop, "its matmuls are reordered, to overlap the arithmetic between them")


def _start_early(program: Program, context: Context, matmuls: list[ops.Mma], body: list[Op]) -> list[Op]:
    """The second matmul of loaded tiles into zeros follows the first at once. A third would wait for the first."""
    independent = [op for op in matmuls if _is_independent(op)]
    if len(independent) < 2:
        return body
    first, second = independent[:2]
    start, stop = body.index(first) + 1, body.index(second)
    moving: list[Op] = [second]
    for op in reversed(body[start:stop]):
        if any(operand in op.results for user in moving for operand in user.operands()):
            if not _may_move_up(program, op):
                context.explain(second, "not started early: what makes its operands cannot move up with it")
                return body
            moving.insert(0, op)
    return [*body[:start], *moving, *(op for op in body[start:] if op not in moving)]


def _is_independent(op: ops.Mma) -> bool:
    return constant_of(op.acc) == 0 and all(isinstance(origin(tile).op, ops.Load) for tile in (op.a, op.b))


def _may_move_up(program: Program, op: Op) -> bool:
    if isinstance(op, ops.Load):
        is_unchanging = program.aliasing.is_read_only(op) and not program.synchronises
        return op.order is MemoryOrder.WEAK and op.checked and is_unchanging
    return isinstance(op, Constant | Reindexing | ops.View) or (isinstance(op, Elementwise) and not op.result.shape)


def _accumulate_late(program: Program, matmuls: list[ops.Mma], body: list[Op]) -> list[Op]:
    """Chained matmuls that only the next iteration needs gather around the last one that this iteration does."""
    accumulating = [op for op in matmuls if program.users.get(op.result) == [body[-1]]]
    needed = max((op for op in matmuls if op not in accumulating), key=body.index, default=None)
    if needed is None or not is_chained(program, needed):
        return body
    moving = [op for op in accumulating if is_chained(program, op) and body.index(op) < body.index(needed)]
    rest = [op for op in body if op not in moving]
    place = rest.index(needed)
    return [*rest[:place], *moving[:-1], needed, *moving[-1:], *rest[place + 1 :]]
