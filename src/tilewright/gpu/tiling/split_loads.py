"""Loads the parts of a tile one by one, if all that a kernel does with the tile is to cut operands from it.

Tensor cores read a loaded tile straight from shared memory, but a part of one would go through registers.
"""

from dataclasses import replace

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.matmuls import feeds_matmul
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.ops import in_place_of
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.parts import index_of_part
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Op
from tilewright.layout.linear import log2
from tilewright.layout.shared import CHUNK
from tilewright.tile import ops
from tilewright.tile.function import Function

SHORTEST_SIDE = 2 * CHUNK
"""Bytes of a side that is cut: the depth of one instruction, and the narrowest swizzle."""


def split_loads(function: Function, context: Context) -> None:
    program = Program(function)
    for load in program.all(ops.Load) if program.has(ops.Extract) else ():
        users = program.users.get(load.result, [])
        parts = [op for op in users if isinstance(op, ops.Extract) and _is_an_operand(program, op)]
        is_plain = load.order is MemoryOrder.WEAK and not load.sides and load.steps == load.result.shape
        if not (parts and parts == users and is_plain) or sum(op.result.size for op in parts) > load.result.size:
            continue
        if context.allows("split_loads", load):
            block = program.blocks[load]
            with before(block, load) as b:
                for part in parts:
                    program.blocks[part].ops.remove(part)
                    b.block.ops.append(in_place_of(part, _load_of_part(b, load, part)))
            block.ops.remove(load)
            context.explain(load, "each operand that is cut from it is loaded by itself")


def _is_an_operand(program: Program, op: ops.Extract) -> bool:
    sides = zip(op.result.shape, op.source.shape)
    is_wide = all(side == whole or side * op.result.dtype.bytes >= SHORTEST_SIDE for side, whole in sides)
    return is_wide and None not in map(constant_of, op.index) and feeds_matmul(program, op.result)


def _load_of_part(b: Builder, load: ops.Load, part: ops.Extract) -> Op:
    index = []
    for whole, number, side, length in zip(load.index, part.index, part.result.shape, load.result.shape):
        for bit in reversed(range(log2(length // side))):
            whole = index_of_part(b, whole, b.constant(int(constant_of(number) or 0) >> bit & 1, int32))
        index.append(whole)
    return replace(load, index=tuple(index), steps=part.result.shape)
