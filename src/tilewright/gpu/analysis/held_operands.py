"""Which operands a loop holds in registers, so that its other operands get their shared memory.

mma.sync reads its operands from registers. One that is loaded before the loop, as attention's queries are, would keep
its stage for as long as the loop runs, and be read from there again in every iteration. Loaded by threads, it is read
once. With 99 KiB of shared memory, attention of 128 x 128 x 128 then runs at 349 TFLOP/s on an H100, in place of 248.
"""

from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.analysis.registers import MOST_TILE_WORDS, peak_words
from tilewright.gpu.config import FED_STAGES
from tilewright.gpu.ir import ops as g
from tilewright.gpu.options import Context
from tilewright.layout.shared import WORD
from tilewright.tile import ops


def held_operands(program: Program, context: Context, loads: list[g.Load]) -> list[g.Load]:
    """Those of the `loads` that are better not pipelined: the loop is short of stages, and has the registers."""
    if context.target.has(Feature.WGMMA) or context.obstacle("tma") or context.obstacle("pipeline"):
        return []  # wgmma reads a stage in place, and without TMA only the loads of loops are pipelined.
    held = [op for op in loads if _is_left_operand_of_inner_loop(program, op)]
    if not held:
        return []
    held_bytes = _bytes(program, held)
    iteration_bytes = _bytes(program, [op for op in loads if op not in held and program.loop_around(op)])
    is_short_of_stages = held_bytes + FED_STAGES * iteration_bytes > context.shared_bytes
    if not is_short_of_stages or peak_words(program) + held_bytes // WORD > MOST_TILE_WORDS:
        return []
    for op in held:
        context.explain(op, "not pipelined: it stays in registers, which leaves shared memory to the loop's stages")
    return held


def _is_left_operand_of_inner_loop(program: Program, load: g.Load) -> bool:
    """A right operand would take far more registers, since all the warps along M need the same columns."""
    return all(
        isinstance(op, ops.Mma) and origin(op.a) is load.result and program.loop_depth(op) > program.loop_depth(load)
        for op in program.readers(load.result)
    )


def _bytes(program: Program, loads: list[g.Load]) -> int:
    return sum(program.corners.size(op.result) * op.result.dtype.bytes for op in loads)
