"""Tiles that are made from scalars alone: constants, ranges, indices and masks. A copy of one costs nothing."""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.nodes import Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.tile import ops
from tilewright.tile.function import Function


def index_operations(program: Program) -> set[Op]:
    """The operations that make such tiles."""
    found: set[Op] = set()
    for op in program.ops:
        tiles = filter(is_tile, op.operands())
        if not program.rematerialised.isdisjoint(op.results) and all(tile.op in found for tile in tiles):
            found.add(op)
    return found


def making(program: Program, values: set[Value], among: set[Op]) -> list[Op]:
    """Those of the operations that the values depend on, in program order."""
    needed, found = set(values), []
    for op in reversed(program.ops):
        if op in among and op.result in needed:
            found.append(op)
            needed.update(op.operands())
    return found[::-1]


def separate_ranges(function: Function) -> None:
    """Gives each axis its own range. One that serves both the rows and the columns of a square would tie them."""
    program = Program(function)
    indices = index_operations(program)
    shapes: dict[Op, tuple[int, ...]] = {}
    for op in program.all(ops.Reshape):
        if op not in indices or len(op.source.shape) != 1:
            continue
        chain, copies = making(program, {op.source}, indices), dict[Value, Value]()
        if any([shapes.setdefault(step, op.result.shape) != op.result.shape for step in chain]):
            with before(program.blocks[op], op) as b:
                b.block.ops += [step.clone(copies) for step in chain]
            op.substitute(copies)
    remove_dead(function.body)
