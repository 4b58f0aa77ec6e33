"""Rules for barriers over a warp, a block, a cluster and a grid, and for fences."""

import math
import re

import numpy as np

from tilewright.backends.sim.accesses import synchronise
from tilewright.backends.sim.clocks import FENCED_GLOBAL, FENCED_SHARED, LANES, SEEN
from tilewright.backends.sim.faults import Fault, Wait, mention
from tilewright.backends.sim.machine import Coroutine, Meeting, Warp
from tilewright.backends.sim.program import Program, Step, rules
from tilewright.core.modes import MemoryOrder
from tilewright.ir.nodes import Op
from tilewright.thread import ops

NAMED_BARRIERS = 16

_PROXY_FENCES = {
    "proxy.async": [FENCED_SHARED, FENCED_GLOBAL],
    "proxy.async.global": [FENCED_GLOBAL],
    "proxy.async.shared::cta": [FENCED_SHARED],
    "proxy.async.shared::cluster": [FENCED_SHARED],
}


@rules(ops.WarpSync)
def warp_sync(program: Program, op: ops.WarpSync) -> Step:
    def step(warp: Warp) -> None:
        warp.require_converged()
        warp.clock = warp.release()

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
        meeting = block.barriers.setdefault(number, Meeting(op, warp.clock))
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
            warp.acquire(meeting.clock)

    return step


def _meet_cluster(warp: Warp, op: Op) -> Coroutine:
    """As on the hardware, warps that have exited count as present."""
    warp.require_converged()
    cluster = warp.block.cluster
    meeting = cluster.meeting = cluster.meeting or Meeting(op, warp.clock)
    meeting.join(warp)
    yield Wait(
        op,
        lambda: meeting.over or len(meeting.warps) == cluster.running,
        lambda: f"the cluster's barrier, which has {len(meeting.warps)} of its {cluster.running} warps",
    )
    if not meeting.over:
        meeting.over, cluster.meeting = True, None
    warp.acquire(meeting.clock)


@rules(ops.ClusterSync)
def cluster_sync(program: Program, op: ops.ClusterSync) -> Step:
    program.require(program.target.has_hopper, op)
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
        yield Wait(
            op,
            lambda: launch.grid_arrivals >= goal,
            lambda: f"the grid's barrier, which has {launch.grid_arrivals % everyone} of its {everyone} warps",
        )

    return step


@rules(ops.Fence)
def fence(program: Program, op: ops.Fence) -> Step:
    if memory := re.fullmatch(r"(?:(sc|acq_rel|acquire|release)\.)?(?:cta|cluster|gpu|sys)", op.kind):
        order = MemoryOrder("acq_rel" if memory[1] in (None, "sc") else memory[1])
        return lambda warp: synchronise(warp, order)
    known = op.kind in _PROXY_FENCES or op.kind == "mbarrier_init.release.cluster"
    program.require(known and program.target.has_hopper, op, f"fence.{op.kind}")
    rows = _PROXY_FENCES.get(op.kind, [])

    def step(warp: Warp) -> None:
        done, clock = warp.release()[SEEN], warp.clock.copy()
        for row in rows:
            np.maximum(clock[row], done, out=clock[row])
        warp.clock = clock

    return step
