"""The atomics that the producer may make in the consumer's place, because loads depend on what they give.

A block that takes its tiles from a counter is the usual case. The producer then takes the next tile's number, and
starts its loads, while the consumer still works on this one. So the atomic moves ahead of the consumer's earlier
accesses. The memory model allows that if it is relaxed, if they are to other memory, and if nothing orders the two.
"""

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.polls import is_waited_on
from tilewright.gpu.analysis.program import Program, acquires, releases
from tilewright.gpu.ir import ops as g
from tilewright.gpu.options import Context


def early_atomics(program: Program, context: Context, loads: list[g.Load]) -> list[g.Atomic]:
    """All the atomics on which the addresses of `loads` depend, or none if any of them must stay in its place."""
    needed = {value for op in loads for value in (*op.operands(), *program.controls(op))}
    atomics = [op for op in program.all(g.Atomic) if not needed.isdisjoint(program.downstream(op.results))]
    for op in atomics:
        if reason := _obstacle(program, op, atomics):
            context.explain(op, f"the producer cannot make this atomic: {reason}")
            return []
    return atomics if all([context.allows("early_atomics", op) for op in atomics]) else []


def _obstacle(program: Program, op: g.Atomic, moved: list[g.Atomic]) -> str | None:
    if op.order is not MemoryOrder.RELAXED:
        return "it is not RELAXED"
    if op.result.size > 1:
        return "it gives more than one number"
    if any(acquires(each) or releases(each) for each in program.ops):
        return "the kernel acquires or releases"
    if any(program.aliasing.may_overlap(op, other) for other in program.all(g.Access) if other not in moved):
        return "the kernel has other accesses to the same memory"
    if any(is_waited_on(program, other) for other in program.polls if other not in moved):
        return "the block may wait for others, and must not take work that they could do meanwhile"
    return None
