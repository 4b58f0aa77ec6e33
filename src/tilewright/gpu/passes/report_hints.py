"""Says which of the user's hints the kernel does not follow, and why. It changes nothing."""

from tilewright.core.signature import Hints
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context


def report_hints(module: Module, context: Context) -> None:
    program, hints, config = Program(module), module.hints, module.config

    def not_followed(name: str, reason: str) -> None:
        context.explain(module, f"the hint {name}={getattr(hints, name)} is not followed: {reason}")

    if hints.num_worker_warps not in (None, config.warps) and not major_matmuls(program):  # else `configure` says why
        if program.has(g.PerBlock):
            not_followed("num_worker_warps", f"its per-thread code calls for {config.warps} warps")
        else:
            not_followed("num_worker_warps", "so few warps could not hold its tiles, or keep memory busy")
    if hints.occupancy and config.occupancy < hints.occupancy:
        not_followed("occupancy", f"threads, registers and shared memory leave room for {max(config.occupancy, 1)}")
    elif hints.occupancy and config.occupancy > hints.occupancy:
        not_followed("occupancy", f"{config.occupancy} blocks fit, and keep the tensor cores busier")
    if hints.num_ctas not in (None, blocks := max(config.cluster, config.parts)):
        not_followed("num_ctas", f"the kernel runs in clusters of {blocks}" if blocks > 1 else "it gains no cluster")
    if hints.opt_level != Hints.opt_level:
        not_followed("opt_level", "TILEWRIGHT_DISABLE switches optimisations off by name")

    for op in program.all(g.Access):
        slot = op.slot.op if isinstance(op, g.TmaLoad | g.AsyncCopy) else None
        if op.where.latency and not isinstance(slot, g.Slot):
            context.explain(op, "its `latency` hint is not followed: that sets only the stages of an asynchronous load")
        elif op.where.latency and isinstance(slot, g.Slot) and not slot.holder.pipeline.latency:
            context.explain(op, "its `latency` hint is not followed: another load of its pipeline has none")
