"""Makes each tiled store or atomic by TMA, or else converts its tile to a layout in which threads fill sectors."""

from itertools import takewhile

from tilewright.gpu.analysis.program import Program, acquires, releases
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
    replacements: dict[g.Store | g.Atomic, g.TmaStore] = {}
    for op, choice in store_choices(module, context).items():
        if isinstance(choice.by_tma, Box) and module.config.tma_stores:
            by_tma = g.TmaStore(op.at, op.tile, choice.by_tma, op.when)
            if isinstance(op, g.Atomic):
                by_tma.reduction = op.function
            else:
                by_tma.overwrites = program.loop_depth(op) > 0
                _keep_order(program, op, choice.by_tma)
            _keep_order_with_other_blocks(program, op)
            replacements[op] = by_tma
            context.explain(op, "reduced by TMA" if by_tma.reduction else "stored by TMA")
            continue
        if isinstance(choice.by_tma, str):
            context.explain(op, f"no TMA: {choice.by_tma}")
        if choice.by_threads != choice.held:
            with before(program.blocks[op], op) as b:
                (converted,) = b.emit(g.ConvertLayout(op.tile), laid_out(op.tile.type, choice.by_threads))
            op.substitute({op.tile: converted})
            op.at.type = laid_out(op.at.type, choice.by_threads)

    for op, by_tma in replacements.items():
        with instead_of(program.blocks[op], op) as b:
            b.emit(by_tma)
    if module.config.tma_stores:
        with before(body, body.ops[-1]) as b:
            b.emit(g.DrainStores())


def _keep_order(program: Program, store: g.Store, box: Box) -> None:
    """Keeps a store by TMA in program order with the other accesses to its array, as in `C += A @ B`.

    Loads must be fenced before TMA overwrites what they read, and TMA must have finished before a load follows it.
    Two slices may overlap in any way, so in a loop one warp's store to them must finish before another's.
    """
    if program.loop_around(store) and box.is_window:
        _separate(program, store, store, g.DrainStores(written=True))
    for other in program.all(g.Load, g.Store):
        if other is not store and program.aliasing.may_overlap(other, store):
            if program.may_precede(other, store):
                _separate(program, other, store, g.GlobalProxyFence())
            if program.may_precede(store, other):
                _separate(program, store, other, g.DrainStores(written=True))


def _keep_order_with_other_blocks(program: Program, store: g.Store | g.Atomic) -> None:
    """An acquire orders only the threads' own accesses until it is fenced, and a release must wait for TMA."""
    for other in program.all(g.Access):
        if acquires(other) and program.may_precede(other, store):
            _separate(program, other, store, g.GlobalProxyFence())
        if releases(other) and program.may_precede(store, other):
            _separate(program, store, other, g.DrainStores(written=True))


def _separate(program: Program, earlier: Op, later: Op, fence: Op) -> None:
    """Puts `fence` and a barrier before `later`, or before the loops around it that do not hold `earlier`."""
    shared = program.loops_around(earlier)
    place = [later, *(loop for loop in program.loops_around(later) if loop not in shared)][-1]
    block = program.blocks[place]
    position = block.ops.index(place)
    if not position or not isinstance(block.ops[position - 1], g.Barrier):
        with before(block, place) as b:
            b.emit(g.Barrier())
        position += 1
    barrier, preceding = block.ops[position - 1], reversed(block.ops[: position - 1])
    fences = takewhile(lambda op: isinstance(op, g.GlobalProxyFence | g.DrainStores), preceding)
    if type(fence) not in map(type, fences):
        with before(block, barrier) as b:
            b.emit(fence)
