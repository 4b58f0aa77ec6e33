"""Loads the parts of a tile one by one, if all that a kernel does with the tile is to cut operands from it.

Tensor cores read a loaded tile straight from shared memory, but a part of one would go through registers.
"""

from collections.abc import Sequence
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
from tilewright.ir.types import Shape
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
                    numbers = [int(constant_of(number) or 0) for number in part.index]
                    b.block.ops.append(in_place_of(part, load_of_part(b, load, numbers, part.result.shape)))
            block.ops.remove(load)
            context.explain(load, "each operand that is cut from it is loaded by itself")


def _is_an_operand(program: Program, op: ops.Extract) -> bool:
    sides = zip(op.result.shape, op.source.shape)
    is_wide = all(side == whole or side * op.result.dtype.bytes >= SHORTEST_SIDE for side, whole in sides)
    return is_wide and None not in map(constant_of, op.index) and feeds_matmul(program, op.result)


def load_of_part(b: Builder, load: ops.Load, numbers: Sequence[int], shape: Shape) -> ops.Load:
    """Of the part that `extract` would give. Each axis that is cut must start at 0, or else be as long as its step."""
    index, steps = list(load.index), list(load.steps)
    for axis, (number, side, length) in enumerate(zip(numbers, shape, load.result.shape)):
        if side == length:
            continue
        steps[axis] = side
        if constant_of(index[axis]) == 0:
            index[axis] = b.constant(number % (length // side), index[axis].dtype)
        else:
            for bit in reversed(range(log2(length // side))):
                index[axis] = index_of_part(b, index[axis], b.constant(number >> bit & 1, int32))
    sides = tuple(map(min, load.accessed, shape))
    return replace(load, index=tuple(index), steps=tuple(steps), sides=None if sides == shape else sides)
