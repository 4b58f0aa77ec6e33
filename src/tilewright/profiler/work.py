"""The work that a launch does and the bytes that it moves, as the estimate counts them, and the card's peaks."""

from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import float64
from tilewright.core.target import Feature
from tilewright.gpu.estimate.arithmetic import LANES
from tilewright.gpu.estimate.cards import Card
from tilewright.gpu.estimate.launch import Launch
from tilewright.gpu.estimate.timing import Timing
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.ir.arith import Elementwise
from tilewright.ir.nodes import Op
from tilewright.layout.mma import Unit
from tilewright.tile import ops


@dataclass(frozen=True)
class Work:
    """Peaks are for one second, and are what microbenchmarks reach: a few percent below the data sheet."""

    flops: float
    """Of the matmuls on tensor cores, if there are any. Else of all arithmetic on floats, at one for each function."""
    bytes: float
    """To and from memory, with L2 cold."""
    peak_flops: float
    peak_bytes: float
    on_tensor_cores: bool


@np.errstate(all="ignore")  # addresses may wrap, as they do on a GPU
def work_of(module: Module, launch: Launch) -> Work:
    timing, card = Timing(module, launch), launch.card
    moved = sum(access.total * access.from_memory for access in timing.traffic.accesses.values())
    peak_bytes = card.memory_bytes * card.megahertz * 1e6

    program = timing.costs[0].program
    matmuls = list(filter(_is_on_tensor_cores, program.ops))
    counted = matmuls or [op for op in program.ops if op in timing.spent and _flops(op)]
    blocks = launch.blocks * module.config.parts
    flops = {op: _flops(op) * float(timing.sample.executions(op).mean()) * blocks for op in counted}
    # Of operations with different peaks, the rate at which they would all be done soonest.
    seconds = sum(count / _peak(module, card, op) for op, count in flops.items())
    total = sum(flops.values())
    peak = total / seconds if seconds else _peak(module, card, None)
    return Work(total, float(moved), peak, peak_bytes, on_tensor_cores=bool(matmuls))


def _is_on_tensor_cores(op: Op) -> bool:
    return isinstance(op, g.Mma | g.Wgmma) and op.tiling.unit is not Unit.FMA


def _flops(op: Op) -> int:
    match op:
        case g.Mma() | g.Wgmma():
            return 2 * int(np.prod(op.tiling.sides or op.tiling.shape))
        case Elementwise(_, args) if args[0].dtype.is_float:
            return op.result.size * (2 if op.function == "fma" else 1)
        case ops.Reduce() | ops.Scan():
            return op.sources[0].size * sum(map(_flops, op.body.ops))
    return 0


def _peak(module: Module, card: Card, op: Op | None) -> float:
    """Flops a second, with the best instructions that the target has."""
    megahertz = card.megahertz
    if not isinstance(op, g.Mma | g.Wgmma) or op.tiling.unit is Unit.FMA:
        each_cycle = 2.0 * (card.float64_lanes if op and op.results[0].dtype is float64 else LANES)
    elif op.a.dtype is float64:
        each_cycle = card.float64_mma_flops
    elif module.target.has(Feature.WGMMA):
        each_cycle, megahertz = card.wgmma_flops * 2 / op.tiling.element, card.throttled_megahertz
    else:
        each_cycle = card.mma_flops * 2 / op.tiling.element
    return each_cycle * card.multiprocessors * megahertz * 1e6
