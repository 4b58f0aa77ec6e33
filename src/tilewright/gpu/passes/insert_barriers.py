"""Puts a barrier before each access that conflicts with an earlier one, or if it can, before the loop around it."""

from tilewright.gpu.analysis.hazards import Hazards, Pending
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op


def insert_barriers(module: Module, context: Context) -> None:
    for partition in module.partitions:
        program = Program(module, partition)
        while not _run_to_the_end(program):
            pass
    module.phase = Phase.SYNCHRONISED


def _run_to_the_end(program: Program) -> bool:
    try:
        Inserter(program).run(program.body)
    except Hoisted:
        return False
    return True


class Hoisted(Exception):
    """A barrier went before a loop that the analysis had already entered, so the analysis must start again."""


class Inserter(Hazards):
    def lacks_barrier(self, op: Op, causes: list[Pending]) -> None:
        program = self.program
        around_causes = {outer for cause in causes for outer in program.enclosing(cause.op)}
        place = [op, *(loop for loop in program.loops_around(op) if loop not in around_causes)][-1]
        with before(program.blocks[place], place) as b:
            b.emit(g.Barrier())
        if place is not op:
            raise Hoisted
