"""Gives each stage back to the producer right after its last reader."""

from tilewright.gpu.analysis.matmuls import readers_in_memory
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.options import Context


def release_stages(module: Module, context: Context) -> None:
    program = Program(module)
    for wait in program.all(g.Wait):
        block, readers = program.blocks[wait], readers_in_memory(program, wait.result)
        last = block.ops[max(program.position(op, block) for op in (wait, *readers))]
        with after(block, last) as b:
            b.emit(g.Release(wait.pipe, wait.result))
    module.phase = Phase.RELEASED
