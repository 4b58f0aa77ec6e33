"""Whether a kernel with matmuls can have the warps that its `num_worker_warps` hint asks for.

People bring hints that were tuned for another compiler. So a number is refused where it would spill, or would leave
warps nothing of their own to do.
"""

from tilewright.core.target import MOST_THREADS, REGISTER_FILE, WARP_THREADS, WARPGROUP_THREADS, Feature
from tilewright.gpu.analysis import matmuls
from tilewright.gpu.analysis.pipelining import PRODUCER_WARPS
from tilewright.gpu.analysis.polls import needs_residency
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import Config
from tilewright.gpu.options import Context
from tilewright.layout.mma import NOWHERE, MmaTiling
from tilewright.layout.registers import LANE_BITS
from tilewright.tile import foreign, ops

MOST_REGISTERS = 216
"""By the estimate, of the 232 that a consumer gets. It admits 128 x 128 on four warps by mma.sync, as CUTLASS has."""


def obstacle(program: Program, context: Context, own: Config, hinted: Config) -> str | None:
    """Why the `hinted` Config cannot take the place of the compiler's `own`."""
    threads = hinted.threads + PRODUCER_WARPS * WARP_THREADS * hinted.pipelined
    if foreign.required_threads(program.function):
        return f"its per-thread code calls for {own.warps} warps"
    if (hinted.wgmma or hinted.pipelined) and hinted.threads < WARPGROUP_THREADS:
        return "wgmma and pipelines work in whole warpgroups, of four warps"
    if own.has_absent_warps:
        return "its matmuls' rows call for three warpgroups"
    if hinted.wgmma and hinted.threads > 2 * WARPGROUP_THREADS:
        return "wgmmas are shared out to one or two warpgroups"
    if threads > MOST_THREADS:
        return f"with the producer's, a block would have over {MOST_THREADS} threads"
    if context.options.hinted_warps_spilled or hinted.registers > _available_registers(context, hinted, threads):
        return "the tiles would spill from the registers that each thread can then have"
    if needs_residency(program) or program.has(ops.GridBarrier):
        return "blocks may wait for each other, and another number of them would be resident"
    return _idleness(program, context, own, hinted)


def _available_registers(context: Context, config: Config, threads: int) -> int:
    """A producer hands most of its own to one or two warpgroups, where the target lets it."""
    trades = context.target.has(Feature.REGISTER_REALLOCATION) and config.threads <= 2 * WARPGROUP_THREADS
    return MOST_REGISTERS if trades else min(REGISTER_FILE // threads, MOST_REGISTERS)


def _idleness(program: Program, context: Context, own: Config, hinted: Config) -> str | None:
    """Why the further warps would only add work."""
    before, after = (matmuls.tilings(program, context.target, each.thread_bits, each.wgmma) for each in (own, hinted))
    major = [op for op in matmuls.major_matmuls(program) if isinstance(op, ops.Mma)]
    if all(_repeats(after[op]) > _repeats(before[op]) for op in major):
        return "its matmuls are too small: some warps would only repeat the work of others"
    splits_rows = any(_column_bits(after[op]) > _column_bits(before[op]) for op in major)
    if splits_rows and any(matmuls.is_chained(program, op) for op in major):
        return "warps would share rows, which would then go from one matmul to the next through shared memory"
    return None


def _repeats(tiling: MmaTiling) -> int:
    return tiling.threads.count(NOWHERE)


def _column_bits(tiling: MmaTiling) -> int:
    """How many times the result's columns are halved between warps."""
    return sum(label.startswith("n") for label in tiling.threads[LANE_BITS:])
