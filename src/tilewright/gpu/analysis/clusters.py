"""Whether tiles that overflow one block's registers can be spread over a cluster. It serves both IRs."""

from tilewright.core.modes import MemoryOrder
from tilewright.core.target import MOST_CLUSTER_BLOCKS, REGISTER_FILE
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import MOST_TILE_WORDS
from tilewright.gpu.options import Context
from tilewright.tile import foreign, ops


def cluster_blocks(program: Program, context: Context, live: int) -> int:
    """Over how many blocks to spread `live` words of tiles."""
    if live <= MOST_TILE_WORDS:
        return 1
    reason = cluster_obstacle(program, context)
    if not reason and live > MOST_CLUSTER_BLOCKS * REGISTER_FILE:
        reason = "they would overflow those of a whole cluster too"
    if reason:
        text = f"its tiles overflow the registers, and are not spread over a cluster: {reason}"
        context.explain(program.function, text)
        return 1
    return MOST_CLUSTER_BLOCKS


def cluster_obstacle(program: Program, context: Context) -> str | None:
    """Why the kernel's tiles cannot be spread over a cluster, whatever their size."""
    if whole_block := program.all(ops.Mma, ops.Extract, ops.Print, ops.GridBarrier, foreign.PerBlock):
        return f"`{whole_block[0].mnemonic.removeprefix('g.')}` needs its tiles in one block"
    if any(op.order is not MemoryOrder.WEAK for op in program.all(ops.Access)):
        return "it has atomics or ordered accesses"
    return context.obstacle("cluster_tiles")
