"""Chooses each matmul's instruction, and how its result is dealt out to warps."""

from dataclasses import replace

from tilewright.core.target import Feature
from tilewright.gpu.analysis.matmuls import tilings
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.instructions import is_oversized, wgmma_obstacle
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.layout.mma import Unit
from tilewright.tile.contraction import Contract


def select_mma(module: Module, context: Context) -> None:
    program, config = Program(module), module.config
    for op, tiling in tilings(program, module.target, config.thread_bits, config.wgmma).items():
        if scales := g.scales_of(op):
            tiling = replace(tiling, run=op.a.shape[-1] // scales["a_scale"].shape[-1])
        with instead_of(program.blocks[op], op) as b:
            b.block.ops.append(g.promoted(op, g.Contract if isinstance(op, Contract) else g.Mma, tiling=tiling))

        if isinstance(op, Contract):
            continue
        if tiling.unit is Unit.FMA:
            reason = "its tiles are far too large" if is_oversized(op) else "no tensor-core instruction takes its tiles"
            context.explain(op, f"{op.a.dtype} matmul by ordinary arithmetic, on {config.warps} warps: {reason}")
            continue
        if scales:
            context.explain(op, f"block-scaled matmul by mma.sync, on {config.warps} warps")
            continue
        shape = f"m{tiling.instruction[0]}n{tiling.widest}k{tiling.instruction[2]}"
        context.explain(op, f"{op.a.dtype} matmul by {tiling.unit.value} {shape}, on {config.warps} warps")
        if module.target.has(Feature.WGMMA) and (obstacle := wgmma_obstacle(op)):
            context.explain(op, f"no wgmma: {obstacle}")
