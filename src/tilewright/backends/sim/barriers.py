"""Rules for barriers over a warp, a block, a cluster and a grid."""

import math

from tilewright.backends.sim.clocks import LANES
from tilewright.backends.sim.faults import Fault, Wait, mention
from tilewright.backends.sim.machine import Coroutine, Meeting, Step, Warp
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.releases import Reach
from tilewright.core.modes import MemoryOrder
from tilewright.core.target import Feature
from tilewright.ir.nodes import Op
from tilewright.thread import ops

NAMED_BARRIERS = 16


@rules(ops.WarpSync)
def warp_sync(program: Program, op: ops.WarpSync) -> Step:
    def step(warp: Warp) -> None:
        warp.require_converged()
        warp.timeline.synchronise(warp.mask)

    return step


def _warps_at(op: Op) -> int:
    assert isinstance(op, ops.Barrier)
    return -(-op.threads // LANES)


@rules(ops.Barrier)
def barrier(program: Program, op: ops.Barrier) -> Step:
    whole_warps = op.threads % LANES == 0 or op.threads == program.kernel.threads
    program.require(whole_warps, op, f"barrier among {op.threads} threads")
    id_slot, expected = program.slot(op.id), _warps_at(op)

    def step(warp: Warp) -> Coroutine:
        warp.require_converged()
        number, block = warp.uniform(warp.values[id_slot], "a barrier's id"), warp.block
        if not 0 <= number < NAMED_BARRIERS:
            raise Fault(f"there is no barrier {number}; a block has {NAMED_BARRIERS}")
        meeting = block.barriers.setdefault(number, Meeting(op, warp.block.launch.beginning))
        if _warps_at(meeting.op) != expected:
            raise Fault(f"barrier {number} is in use by {mention(meeting.op)}, with another number of threads")
        if warp in meeting.warps:
            raise Fault(f"the warp arrives at barrier {number} twice before the others have come")
        meeting.join(warp)
        if len(meeting.warps) == expected:
            meeting.over = True
            del block.barriers[number]

        def reason() -> str:
            exited = [other.index for other in block.warps if other.exited]
            come = f"barrier {number}, which has {len(meeting.warps)} of its {expected} warps"
            return come + (f" (warps {exited} have exited)" if exited else "")

        if op.wait:
            yield Wait(op, lambda: meeting.over, reason)
            warp.timeline.meet(meeting.clock)

    return step


def _meet_cluster(warp: Warp, op: Op) -> Coroutine:
    """As on the hardware, warps that have exited count as present."""
    warp.require_converged()
    cluster = warp.block.cluster
    meeting = cluster.meeting = cluster.meeting or Meeting(op, warp.block.launch.beginning)
    meeting.join(warp)
    yield Wait(
        op,
        lambda: meeting.over or len(meeting.warps) == cluster.running,
        lambda: f"the cluster's barrier, which has {len(meeting.warps)} of its {cluster.running} warps",
    )
    if not meeting.over:
        meeting.over, cluster.meeting = True, None
    warp.timeline.meet(meeting.clock)


@rules(ops.ClusterSync)
def cluster_sync(program: Program, op: ops.ClusterSync) -> Step:
    program.require(program.target.has(Feature.CLUSTERS), op)
    return lambda warp: _meet_cluster(warp, op)


@rules(ops.GridSync)
def grid_sync(program: Program, op: ops.GridSync) -> Step:
    def step(warp: Warp) -> Coroutine:
        if not program.kernel.cooperative:
            raise Fault("a barrier over the grid needs a cooperative launch")
        yield from _meet_cluster(warp, op)
        launch = warp.block.launch
        everyone = math.prod(launch.grid) * launch.agents.warps
        goal = (launch.grid_arrivals // everyone + 1) * everyone
        launch.grid_arrivals += 1
        if warp.index == 0:  # It knows all that the block has done.
            launch.grid_releases |= warp.timeline.send(MemoryOrder.RELEASE, Reach.DEVICE, warp.mask)
        if launch.grid_arrivals == goal:
            launch.grid_message = launch.grid_releases
        yield Wait(
            op,
            lambda: launch.grid_arrivals >= goal,
            lambda: f"the grid's barrier, which has {launch.grid_arrivals % everyone} of its {everyone} warps",
        )
        warp.timeline.receive(launch.grid_message, MemoryOrder.ACQUIRE, Reach.DEVICE, warp.mask)

    return step
