"""Computes the transpose of a matmul that a loop adds up, where that suits wgmma better: (A B)' = B' A'.

wgmma takes its left operand from registers too, and has at least 64 rows but as few as 8 columns. So the operand that
is computed, such as dequantised weights, belongs on the left, and a thin one on the right. Machete does this for
4-bit weights. The transpositions move no data: they end up in layouts and descriptors.
"""

from tilewright.core.dtypes import tfloat32
from tilewright.gpu.analysis.matmuls import waits_for_matmul
from tilewright.gpu.analysis.program import Program, is_load, origin
from tilewright.gpu.instructions import WGMMA_ROWS, wgmma_obstacle
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.transpose_chains import families_of, transpose_tiles, transposed_matmul
from tilewright.ir.arith import Bitcast, Cast, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops
from tilewright.tile.function import Function


def swap_operands(function: Function, context: Context) -> None:
    if context.obstacle("wgmma"):
        return
    program = Program(function)
    wanted = {op: gain for op in program.all(ops.Mma) if (gain := _gain(op))}
    families = families_of(program) if wanted else {}
    swapped: set[Value] = set()
    for op, gain in wanted.items():
        loop = program.loop_around(op)
        inside = set(loop.walk()) if loop else set()
        sums = {tile for tile in families[op.result] if tile.op in inside or (loop and tile in loop.carried)}
        if not loop or not _are_only_added_up(program, loop, sums):
            context.explain(op, f"its operands are not swapped, though {gain}: its result is not just a loop's sum")
        elif any(isinstance(tile.op, ops.Mma) and tile.op not in wanted for tile in sums):
            context.explain(op, f"its operands are not swapped, though {gain}: it shares a sum with another matmul")
        elif context.allows("swapped_operands", op):
            swapped |= sums
            context.explain(op, f"its operands are swapped, since {gain}")
    if swapped:
        transpose_tiles(program, swapped)


def _gain(op: ops.Mma) -> str | None:
    if (
        len(op.acc.shape) != 2
        or not _comes_from_memory(op.a)
        or wgmma_obstacle(transposed_matmul(Builder(Block()), op))
    ):
        return None
    if not _comes_from_memory(op.b):
        return "only the right one is computed"
    return "it has too few rows for wgmma" if op.acc.shape[0] < WGMMA_ROWS else None


def _comes_from_memory(tile: Value) -> bool:
    """TMA rounds to tfloat32 on the way, and a stage can be read as any type."""
    op = origin(tile).op
    while isinstance(op, Bitcast) or (isinstance(op, Cast) and op.result.dtype is tfloat32):
        op = origin(op.source).op
    return is_load(op)


def _are_only_added_up(program: Program, loop: Op, sums: set[Value]) -> bool:
    """Whether the loop at most scales and adds these tiles, as it does with a scale for each group of weights."""

    def adds_up(user: Op, tile: Value) -> bool:
        if isinstance(user, ops.Mma):
            return user.acc is tile and not waits_for_matmul(program, user, user.b)
        return isinstance(user, Elementwise | Cast | Yield)

    within = sums - set(loop.results)
    is_carried = within != sums
    return is_carried and all(adds_up(user, tile) for tile in within for user in program.users.get(tile, ()))
