"""Asks L2 early for what a loop's next iteration, or a later block, will load.

Many resident blocks hide each other's latency. This is for the kernels that cannot have many: those that loop over a
small grid, and those whose tiles fill the registers.
"""

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.contiguity import LINE
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program, acquires
from tilewright.gpu.analysis.registers import overflows
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Effect, Value
from tilewright.layout.linear import log2
from tilewright.tile import ops

SMALLEST_TILE = 16 * LINE
"""Bytes. Fewer lines do not fill half a warp's prefetch instruction."""
BLOCKS_AHEAD = 128
"""About one for each multiprocessor, so that the block that is served is the next to start."""
CLUSTERS_AHEAD = 32
"""The same for tiles that are spread over eight blocks, unless those are so small that they hide each other's
latency: then a prefetch loses 12%."""
LONGEST_FORECAST = 100
"""Operations in a chain, which are followed by recursion."""

PREFETCHED = "L2 is asked early for the next tile"


class Unforeseeable(Exception):
    """An address depends on something that is not known until later."""


def prefetch(module: Module, context: Context) -> None:
    program = Program(module)
    around_matmuls = {outer for op in major_matmuls(program) for outer in (None, *program.enclosing(op))}
    for op in program.all(g.Load):
        loop = next((outer for outer in program.enclosing(op) if isinstance(outer, For)), None)
        if loop in around_matmuls or not _comes_from_dram(program, op):
            continue
        if loop and any(map(acquires, loop.walk())):
            continue  # Its next tile is another block's message: not yet written, or else still in L2.
        b = Builder(Block())
        b.loc = op.loc
        if loop:
            later = b.apply("add", loop.index, loop.step)
            future, exists = {loop.index: later}, b.apply("lt", later, loop.stop)
            changing = program.downstream(loop.body.args)
        elif overflows(program) and not module.config.has_small_cluster_blocks:
            ahead = BLOCKS_AHEAD if module.config.tile_blocks == 1 else CLUSTERS_AHEAD
            later = b.apply("add", b.value(ops.BlockId(0), int32), ahead)
            future = {each.result: later for each in program.all(ops.BlockId) if each.axis == 0}
            exists, changing = b.apply("lt", later, b.value(ops.NumBlocks(0), int32)), program.downstream(future)
        else:
            continue
        if op.at not in changing or not context.allows("prefetch", op):
            continue
        try:
            _emit_prefetch(b, op, future, changing, exists)
        except Unforeseeable:
            context.explain(op, "not prefetched: its next address takes more than arithmetic to find")
            continue
        block = program.blocks[op]
        position = block.ops.index(op) + 1
        block.ops[position:position] = b.block.ops
        context.explain(op, PREFETCHED)


def _comes_from_dram(program: Program, op: g.Load) -> bool:
    """Whether a load is of whole lines, and of some that neither other blocks nor an earlier loop have just read."""
    footprint, around = op.where.footprint, set(program.enclosing(op))
    is_large = op.result.size * footprint.element >= SMALLEST_TILE and footprint.element << footprint.run >= LINE
    is_second_pass = any(
        isinstance(earlier, g.Load)
        and earlier.array.base is op.array.base
        and any(isinstance(outer, For) and outer not in around for outer in program.enclosing(earlier))
        for earlier in program.ops[: program.ops.index(op)]
    )
    return is_large and op.order is MemoryOrder.WEAK and op.at in program.varying and not is_second_pass


def _emit_prefetch(b: Builder, op: g.Load, future: dict[Value, Value], changing: set[Value], exists: Value) -> None:
    """Of what `op` would load if the values in `future` were replaced. `changing` is what depends on them."""

    def foresee(value: Value, depth: int = 0) -> Value:
        if value in changing and value not in future:
            if value.op is None or value.op.effect is not Effect.NONE or value.op.regions() or depth > LONGEST_FORECAST:
                raise Unforeseeable
            for operand in value.op.operands():
                foresee(operand, depth + 1)
            b.block.ops.append(value.op.clone(future))
        return future.get(value, value)

    footprint = op.where.footprint
    line = footprint.order[: log2(LINE // footprint.element)]
    b.if_(exists, lambda: b.emit(g.Prefetch(foresee(op.at), line)))
