"""Makes an ordered access of a whole tile relaxed, between fences. One fence then serves all of a thread's elements."""

from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context


def fence_orders(module: Module, context: Context) -> None:
    program = Program(module)
    for op in program.all(g.Load, g.Store, g.Atomic):
        if op.at.size == 1 or op.scope is MemoryScope.BLOCK or op.order is MemoryOrder.WEAK:
            continue
        if op.order.releases:
            with before(program.blocks[op], op) as b:
                b.emit(g.Fence(MemoryOrder.RELEASE, op.scope))
        if op.order.acquires:
            with after(program.blocks[op], op) as b:
                b.emit(g.Fence(MemoryOrder.ACQUIRE, op.scope))
        op.order = MemoryOrder.RELAXED
