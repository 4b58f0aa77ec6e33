"""Makes each tiled store or atomic by TMA, or else converts its tile to a layout in which threads fill sectors."""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.stores import store_choices
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import laid_out
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op


def select_stores(module: Module, context: Context) -> None:
    body = module.partitions[0].body
    program = Program(module, module.partitions[0])
    for op, choice in store_choices(module, context).items():
        if isinstance(choice.by_tma, Box) and module.config.tma_stores:
            by_tma = g.TmaStore(op.at, op.tile, choice.by_tma, op.when)
            if isinstance(op, g.Atomic):
                by_tma.reduction = op.function
            else:
                by_tma.overwrites = program.loop_depth(op) > 0
                _keep_order(program, op, choice.by_tma)
            with instead_of(program.blocks[op], op) as b:
                b.emit(by_tma)
            context.explain(op, "reduced by TMA" if by_tma.reduction else "stored by TMA")
            continue
        if isinstance(choice.by_tma, str):
            context.explain(op, f"no TMA: {choice.by_tma}")
        if choice.by_threads != choice.held:
            with before(program.blocks[op], op) as b:
                (converted,) = b.emit(g.ConvertLayout(op.tile), laid_out(op.tile.type, choice.by_threads))
            op.substitute({op.tile: converted})
            op.at.type = laid_out(op.at.type, choice.by_threads)

    if module.config.tma_stores:
        with before(body, body.ops[-1]) as b:
            b.emit(g.DrainStores())


def _keep_order(program: Program, store: g.Store, box: Box) -> None:
    """Keeps a store by TMA in program order with the loads of its array, as in `C += A @ B`.

    Loads must be fenced before TMA overwrites what they read, and TMA must have finished before a load follows it.
    Two slices may overlap in any way, so in a loop one warp's store to them must finish before another's.
    """
    if program.loop_around(store) and box.is_window:
        _separate(program, store, store, g.DrainStores(written=True))
    position = program.ops.index
    for load in program.all(g.Load):
        if program.aliasing.may_overlap(load, store):
            share_a_loop = not set(program.loops_around(load)).isdisjoint(program.loops_around(store))
            if share_a_loop or position(load) < position(store):
                _separate(program, load, store, g.GlobalProxyFence())
            if share_a_loop or position(store) < position(load):
                _separate(program, store, load, g.DrainStores(written=True))


def _separate(program: Program, earlier: Op, later: Op, fence: Op) -> None:
    """Puts `fence` and a barrier before `later`, or before the loops around it that do not hold `earlier`."""
    shared = program.loops_around(earlier)
    place = [later, *(loop for loop in program.loops_around(later) if loop not in shared)][-1]
    block = program.blocks[place]
    if [type(op) for op in block.ops[: block.ops.index(place)][-2:]] != [type(fence), g.Barrier]:
        with before(block, place) as b:
            b.emit(fence)
            b.emit(g.Barrier())
