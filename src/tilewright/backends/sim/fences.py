"""Rules for fences."""

import re

from tilewright.backends.sim.clocks import FENCED_GLOBAL, FENCED_SHARED
from tilewright.backends.sim.machine import Step, Warp
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.releases import Reach
from tilewright.core.modes import MemoryOrder
from tilewright.core.target import Feature
from tilewright.thread import ops

_REACHES = {"cta": Reach.BLOCK, "cluster": Reach.CLUSTER, "gpu": Reach.DEVICE, "sys": Reach.DEVICE}

# A fence that is restricted to shared memory counts as the whole one.
_MEMORY_FENCE = re.compile(r"(?:(sc|acq_rel|acquire|release)\.)?(?:sync_restrict::[\w:]+\.)?(cta|cluster|gpu|sys)")
_PROXY_FENCE = re.compile(r"proxy\.async(?:\.(global|shared::cta|shared::cluster))?")


@rules(ops.Fence)
def fence(program: Program, op: ops.Fence) -> Step:
    if memory := _MEMORY_FENCE.fullmatch(op.kind):
        return _memory_fence(memory[1] or "acq_rel", _REACHES[memory[2]])
    proxy = _PROXY_FENCE.fullmatch(op.kind)
    known = proxy or op.kind == "mbarrier_init.release.cluster"
    program.require(known and program.target.has(Feature.TMA), op, f"fence.{op.kind}")
    if proxy:
        return _proxy_fence(proxy[1], program.kernel.cluster)
    return lambda warp: warp.timeline.initialisation_fence(warp.mask)


def _memory_fence(semantics: str, reach: Reach) -> Step:
    """It acquires what the strong reads before it observed, and releases through the strong writes after it.

    A `fence.sc` also synchronises with every earlier one in its scope.
    """
    sequential = semantics == "sc"
    order = MemoryOrder.ACQ_REL if sequential else MemoryOrder(semantics)

    def step(warp: Warp) -> None:
        timeline, launch = warp.timeline, warp.block.launch
        if order.acquires:
            timeline.acquire_fence(reach, warp.mask)
        if sequential:
            timeline.receive(launch.sequential_fences, order, reach, warp.mask)
            launch.sequential_fences |= timeline.send(order, reach, warp.mask)
        if order.releases:
            timeline.release_fence(reach, warp.mask)

    return step


def _proxy_fence(space: str | None, blocks: int) -> Step:
    """`shared::cta` covers the shared memory of the fence's own block, and so not all that a multicast writes."""
    whole_cluster = [FENCED_SHARED + rank for rank in range(blocks)]
    rows = {None: [FENCED_GLOBAL, *whole_cluster], "global": [FENCED_GLOBAL], "shared::cluster": whole_cluster}
    return lambda warp: warp.timeline.proxy_fence(rows.get(space, [FENCED_SHARED + warp.block.rank]), warp.mask)
