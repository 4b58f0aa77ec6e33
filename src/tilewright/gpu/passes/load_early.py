"""Loads a small part of an operand one iteration early, into registers, if no pipeline brings it.

Scales in an array `[N, K / 128]` make a tile of one column, which TMA cannot load. Each iteration would wait for L2:

    for k in ...:                             s = load(0)
        s = load(k)                           for k in ...:
        ... s ...                                 following = load(k + 1)
                                                  ... s ...
                                                  s = following

The first load is made even if the loop never runs, and the last lies beyond its end. Both check their bounds.
"""

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.matmuls import is_part_of_operand
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Constant, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Op, Value
from tilewright.ir.passes import remove_dead

MOST_BYTES = 8
"""For each thread. The four lanes that share a row each hold them all, which makes eight registers."""


def load_early(module: Module, context: Context) -> None:
    if not module.pipelines:
        return
    program = Program(module, module.partitions[0])
    for op in program.all(g.Load) if program.has(g.Unpack) and not program.synchronises else ():
        loop = program.parents.get(op)
        if not isinstance(loop, For) or not _is_worth_it(program, module, op) or not (steps := _steps(loop, op)):
            continue
        if context.allows("early_loads", op):
            _rotate(program, loop, op, steps)
            context.explain(op, "loaded into registers one iteration early")
    remove_dead(module.body)


def _is_worth_it(program: Program, module: Module, op: g.Load) -> bool:
    """Whether the load is small, may be made at any time, and is part of an operand."""
    if op.order is not MemoryOrder.WEAK or not (isinstance(op.where, g.TileAt) and op.where.checked):
        return False
    if program.whole_array(op.array) is None:  # A slice that the loop never reads need not lie in memory.
        return False
    if op.result.size * op.result.dtype.bytes > MOST_BYTES * module.config.threads or op.where.sides:
        return False
    return is_part_of_operand(program, op.result) and program.aliasing.is_read_only(op)


def _steps(loop: For, load: g.Load) -> list[Op] | None:
    """The operations of the loop that lead to the load, and that itself, if they need only the loop's index."""
    needed = set(load.operands())
    steps: list[Op] = [load]
    for op in reversed(loop.body.ops[: loop.body.ops.index(load)]):
        if not needed.isdisjoint(op.results):
            if not isinstance(op, g.TileAt | Constant | Cast | Elementwise):
                return None
            needed.update(op.operands())
            steps.insert(0, op)
    return steps if needed.isdisjoint(loop.carried) else None


def _rotate(program: Program, loop: For, op: g.Load, steps: list[Op]) -> None:
    def load_at(b: Builder, index: Value) -> Value:
        mapping = {loop.index: index}
        b.block.ops += [step.clone(mapping) for step in steps]
        return mapping[op.result]

    with before(program.blocks[loop], loop) as b:
        loop.initial += (load_at(b, loop.start),)
    with instead_of(loop.body, op) as b:
        following = load_at(b, b.apply("add", loop.index, loop.step))
    end = loop.body.ops[-1]
    assert isinstance(end, Yield)
    end.values += (following,)
    loop.results += (Value(op.result.type, loop),)
    loop.body.args += (op.result,)
    op.result.op = None
