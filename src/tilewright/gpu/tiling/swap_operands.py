"""Computes the transpose of a matmul that a loop adds up, where that suits wgmma better: (A B)' = B' A'.

wgmma takes its left operand from registers too, and has at least 64 rows but as few as 8 columns. So the operand that
is computed, such as dequantised weights, belongs on the left, and a thin one on the right. Machete does this for
4-bit weights. The transpositions move no data: they end up in layouts and descriptors.
"""

from dataclasses import replace

from tilewright.core.dtypes import tfloat32
from tilewright.gpu.analysis.matmuls import waits_for_matmul
from tilewright.gpu.analysis.program import Program, is_load, origin
from tilewright.gpu.instructions import WGMMA_ROWS, wgmma_obstacle
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.tile import ops
from tilewright.tile.function import Function


def swap_operands(function: Function, context: Context) -> None:
    if context.obstacle("wgmma"):
        return
    program = Program(function)
    for op in program.all(ops.Mma):
        if len(op.acc.shape) != 2 or not (gain := _gain(op)) or wgmma_obstacle(_swapped(Builder(Block()), op)):
            continue
        loop = program.parents.get(op)
        if not isinstance(loop, For) or not _is_a_plain_sum(program, loop, op):
            context.explain(op, f"its operands are not swapped, though {gain}: its result is not just a loop's sum")
        elif context.allows("swapped_operands", op):
            _swap(program, loop, op)
            context.explain(op, f"its operands are swapped, since {gain}")
            program = Program(function)


def _gain(op: ops.Mma) -> str | None:
    if not _comes_from_memory(op.a):
        return None
    if not _comes_from_memory(op.b):
        return "only the right one is computed"
    return "it has too few rows for wgmma" if op.acc.shape[0] < WGMMA_ROWS else None


def _comes_from_memory(tile: Value) -> bool:
    """TMA rounds to tfloat32 on the way."""
    op = origin(tile).op
    return is_load(origin(op.source).op if isinstance(op, Cast) and tile.dtype is tfloat32 else op)


def _is_a_plain_sum(program: Program, loop: For, op: ops.Mma) -> bool:
    is_carried = (op.acc, op.result) in zip(loop.carried, loop.updated)
    is_private = len(program.users[op.acc]) == len(program.users[op.result]) == 1
    return is_carried and is_private and not waits_for_matmul(program, op, op.b)


def _transposed(b: Builder, tile: Value) -> Value:
    return b.value(ops.Permute(tile, (1, 0)), tile.dtype, tile.shape[::-1])


def _swapped(b: Builder, op: ops.Mma) -> ops.Mma:
    """With an accumulator that is only a stand-in."""
    sides = op.sides and (op.sides[1], op.sides[0], op.sides[2])
    acc = Value(Type(op.acc.dtype, op.acc.shape[::-1]))
    return replace(op, a=_transposed(b, op.b), b=_transposed(b, op.a), acc=acc, sides=sides)


def _swap(program: Program, loop: For, op: ops.Mma) -> None:
    """The loop carries the transposed sum."""
    position, outer = loop.carried.index(op.acc), program.blocks[loop]
    with before(loop.body, op) as b:
        swapped = _swapped(b, op)
    op.a, op.b, op.sides = swapped.a, swapped.b, swapped.sides
    op.acc.type = op.result.type = swapped.acc.type

    with before(outer, loop) as b:
        initial = _transposed(b, loop.initial[position])
    loop.initial = (*loop.initial[:position], initial, *loop.initial[position + 1 :])
    total, transposed_total = loop.results[position], Value(swapped.acc.type, loop)
    loop.results = (*loop.results[:position], transposed_total, *loop.results[position + 1 :])
    with after(outer, loop) as b:
        back = ops.Permute(transposed_total, (1, 0))
        b.emit(back)
        back.results, total.op = (total,), back
