"""Has matmuls read their operands straight from a stage. A transposition then changes only the layout in the type."""

from tilewright.gpu.analysis.matmuls import feeds_matmul, layout_in_memory, reads_in_place
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Shared, memory_layout_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Bitcast
from tilewright.ir.passes import remove_dead
from tilewright.layout.mma import SIDES


def read_in_place(module: Module, context: Context) -> None:
    _look_through_bitcasts(Program(module))
    program = Program(module)
    landed = {op.result: memory_layout_of(op.source) for op in program.all(g.SharedLoad)}
    if not landed:
        return
    for op in program.all(g.Mma):
        for name in "ab":
            tile = getattr(op, name)
            layout, load = layout_in_memory(tile, landed), origin(tile).op
            if layout is None or not isinstance(load, g.SharedLoad):
                continue
            if not reads_in_place(op.tiling, name, layout):
                context.explain(op, f"its instruction cannot read the {SIDES[name]} operand as that lies in its stage")
                continue
            view, wanted = load.source, Shared(tile.dtype, tile.shape, layout=layout)
            if view.type != wanted:
                with before(program.blocks[op], op) as b:
                    (view,) = b.emit(g.SharedView(view), wanted)
            setattr(op, name, view)
    remove_dead(module.body)


def _look_through_bitcasts(program: Program) -> None:
    """An operand that was loaded as another type, such as bytes, is read from its stage as the type that it has."""
    landed = {op.result: memory_layout_of(op.source) for op in program.all(g.SharedLoad)}
    for op in program.all(Bitcast):
        tile, load, old = op.result, origin(op.source).op, layout_in_memory(op.source, landed)
        if not (old and isinstance(load, g.SharedLoad) and feeds_matmul(program, tile)):
            continue
        are_whole_bytes = all(each.dtype.bitwidth >= 8 for each in (tile, op.source))
        if are_whole_bytes and not old.trim and (layout := old.reinterpreted(tile.dtype.bytes)):
            program.blocks[op].ops.remove(op)
            with after(program.blocks[load], load) as b:
                (view,) = b.emit(g.SharedView(load.source), Shared(tile.dtype, tile.shape, layout=layout))
                b.block.ops.append(new := g.in_place_of(op, g.SharedLoad(view)))
            landed[tile], program.blocks[new] = layout, program.blocks[load]
