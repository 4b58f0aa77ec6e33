"""What the atomics and ordered accesses in `while` loops are for: a flag to wait at, a lock, or a work queue."""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import constant_of
from tilewright.ir.flow import deciders
from tilewright.tile import ops


def is_waited_on(program: Program, poll: ops.Access) -> bool:
    """Whether what it reads decides when a loop around it ends."""
    ends = (value for loop in program.loops_around(poll) for value in deciders(loop))
    return not program.downstream(poll.results).isdisjoint(ends)


def needs_residency(program: Program) -> bool:
    """Whether a block may wait for one that has yet to start.

    A work queue's loop multiplies instead of waiting, and a lock's holder is running. But with an `occupancy` hint,
    what looks like a lock is taken for a flag.
    """
    trusts_locks = not program.function.hints.occupancy
    return not all(_is_in_queue(program, poll) or (trusts_locks and _takes_lock(poll)) for poll in program.polls)


def _is_in_queue(program: Program, poll: ops.Access) -> bool:
    loop = program.loop_around(poll)
    return loop is not None and any(isinstance(op, ops.Mma) for op in loop.walk())


def _takes_lock(poll: ops.Access) -> bool:
    """Whether it swaps a zero for something else."""
    if not isinstance(poll, g.Atomic) or poll.expected is None:
        return False
    return constant_of(poll.expected) == 0 and constant_of(poll.update) not in (0, None)
