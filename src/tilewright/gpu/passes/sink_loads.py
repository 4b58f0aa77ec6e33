"""Moves a loop's loads into the branch that alone multiplies them, so that the branch becomes its working block.

    a = load; b = load                    if wanted:
    if wanted:                  becomes       a = load; b = load
        acc = mma(a, b, acc)                  acc = mma(a, b, acc)

An iteration that skips the matmul then loads nothing, and the wgmma may stay in flight with its stage. If only the
consumer can know the condition, the loads stay outside, where they need not wait for it.
"""

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.handshakes import Producer
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.working_blocks import working_block, works
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Effect, Op
from tilewright.tile import ops


def sink_loads(module: Module, context: Context) -> None:
    program = Program(module)
    for loop in program.all(For, Loop):
        assert isinstance(loop, For | Loop)
        while _sink(program, context, working_block(loop).block):
            pass


def _sink(program: Program, context: Context, block: Block) -> bool:
    """All of the block's work on tiles moves, or none of it."""
    work = list(filter(works, block.ops))
    if len(work) < 2 or not isinstance(branch := work.pop(), If):
        return False
    arms = [arm for arm in branch.regions() if any(isinstance(op, ops.Mma) for op in arm.walk())]
    crossed = block.ops[block.ops.index(work[0]) : block.ops.index(branch)]
    if len(arms) != 1 or not all(_may_be_left_out(inner) for op in crossed for inner in op.walk()):
        return False
    (arm,) = arms
    staying_together = {*arm.walk(), *(inner for op in work for inner in op.walk())}
    users = {user for op in work for result in op.results for user in program.users.get(result, ())}
    if not users <= staying_together or branch.condition in Producer(program, set(), []).unknown:
        return False
    if not context.allows("sunk_loads", branch):
        return False
    block.ops = [op for op in block.ops if op not in work]
    arm.ops[:0] = work
    context.explain(branch, "the loads that only this branch needs are made inside it")
    return True


def _may_be_left_out(op: Op) -> bool:
    return op.order is MemoryOrder.WEAK if isinstance(op, g.Load) else op.effect is Effect.NONE
