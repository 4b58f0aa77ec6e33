"""Makes each tiled store by TMA, or else converts its tile to a layout in which ordinary stores fill their sectors."""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.stores import store_choices
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import laid_out
from tilewright.gpu.options import Context


def select_stores(module: Module, context: Context) -> None:
    body = module.partitions[0].body
    program = Program(module, module.partitions[0])
    for op, choice in store_choices(module, context).items():
        if isinstance(choice.by_tma, Box) and module.config.tma_stores:
            with instead_of(program.blocks[op], op) as b:
                b.emit(g.TmaStore(op.at, op.tile, choice.by_tma, op.when, overwrites=program.loop_depth(op) > 0))
            context.explain(op, "stored by TMA")
            continue
        if isinstance(choice.by_tma, str):
            context.explain(op, f"no TMA: {choice.by_tma}")
        if choice.by_threads != choice.held:
            with before(program.blocks[op], op) as b:
                (op.tile,) = b.emit(g.ConvertLayout(op.tile), laid_out(op.tile.type, choice.by_threads))
            op.at.type = laid_out(op.at.type, choice.by_threads)

    if module.config.tma_stores:
        with before(body, body.ops[-1]) as b:
            b.emit(g.DrainStores())
