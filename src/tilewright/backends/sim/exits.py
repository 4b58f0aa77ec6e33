"""What must be settled when a warp exits, and when the last warp of a block does."""

import functools
import operator

from tilewright.backends.sim.clocks import Role
from tilewright.backends.sim.machine import Block, Warp


def leave(warp: Warp) -> None:
    for op, *_ in warp.store_reads.unfinished:
        raise warp.error(op, "the warp exits while this TMA store may still be reading shared memory")
    warp.exited, warp.values = True, []
    warp.block.cluster.running -= 1
    if all(other.exited for other in warp.block.warps):
        _close(warp.block)


def _close(block: Block) -> None:
    block.exited = True
    known = functools.reduce(operator.or_, (warp.timeline.knowledge.of_any(warp.present) for warp in block.warps))
    seen = known.signalled()
    for number, meeting in block.barriers.items():
        raise meeting.warps[0].error(meeting.op, f"the block exits, and nothing has waited on barrier {number}")
    for mbarrier in block.mbarriers.values():
        mbarrier.check_settled(seen, f"block {block.position}")
    for visitor, (time, op) in block.visits.items():
        if seen[visitor.agent + Role.PROGRESS] < time:
            raise visitor.error(op, f"exited peer: the block of rank {block.rank} may exit before this arrival")
    for warp in block.warps:
        if warp.script_position < len(warp.warpgroup.script):
            op, leader, _ = warp.warpgroup.script[warp.script_position]
            raise leader.error(op, f"divergence within a warpgroup: warp {warp.index} never executes this")
    block.memory.journal.check()
    for warp in block.warps:
        for _, lanes, _, finish in warp.store_writes.unfinished:
            finish(lanes)
    del block.shared, block.memory  # They are large, and the block is in reference cycles.
