"""From the allocated GPU IR to the thread IR: a rule for each operation.

The rules see no options. Their instructions follow from the operation, its types, the Config and the target.
"""

from tilewright.core.target import WARP_THREADS
from tilewright.gpu.config import Schedule
from tilewright.gpu.emit import (  # noqa: F401 (each adds its rules)
    arithmetic,
    control,
    conversions,
    foreign,
    memory,
    messages,
    mma,
    partitions,
    pipelines,
    probes,
    reductions,
    shapes,
    tma,
    unpacking,
    wgmma,
)
from tilewright.gpu.emit.emitter import Emitter
from tilewright.gpu.emit.windows import find_anchors
from tilewright.gpu.ir.module import Module
from tilewright.ir.control import Yield
from tilewright.ir.passes import fold, merge_common, remove_dead
from tilewright.thread.kernel import Decision, Kernel
from tilewright.tile.ops import GridBarrier


def emit(module: Module, decisions: list[Decision]) -> Kernel:
    e, config = Emitter(module), module.config
    find_anchors(e)
    e.run(module.body)
    e.emit(Yield())
    for tidy in (fold, merge_common, remove_dead):
        tidy(e.block)
    return Kernel(
        module.name,
        module.target,
        e.block,
        threads=sum(partition.warps for partition in module.partitions) * WARP_THREADS,
        shared_bytes=module.shared_bytes,
        min_blocks=config.occupancy,
        cluster=config.cluster,
        persistent=config.schedule is Schedule.PERSISTENT,
        parts=config.parts * config.tile_blocks,
        cooperative=any(isinstance(op, GridBarrier) for op in module.body.walk()),
        tensor_maps=e.tensor_maps,
        decisions=decisions,
    )
