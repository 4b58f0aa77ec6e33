"""Puts the kernel's work inside the loop, or the renumbering, that the Config's schedule asks for."""

from tilewright.core.dtypes import bool_
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import Schedule
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block


def schedule_blocks(module: Module, context: Context) -> None:
    config = module.config
    if config.schedule is Schedule.HARDWARE:
        return
    if config.paired and config.parts == 1:
        program = Program(module)
        for store in program.all(g.Store):
            with before(program.blocks[store], store) as b:
                store.when = b.value(g.HasOwnBlock(), bool_)

    work = Block((), [op for op in module.body.ops if not isinstance(op, g.Pipeline)])
    module.body.ops = list(module.pipelines)
    b = Builder(module.body)
    b.loc = module.loc
    b.emit(g.ForEachBlock(config.schedule, work))
    b.emit(Yield())
