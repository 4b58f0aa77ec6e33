"""Chooses which of the grid's blocks each hardware block runs, and whether blocks run in pairs."""

from dataclasses import replace

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis import matmuls, pipelining
from tilewright.gpu.analysis.contiguity import LINE, SECTOR
from tilewright.gpu.analysis.lengths import Lengths
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.config import Config, Schedule
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders
from tilewright.ir.nodes import Op
from tilewright.layout.mma import Unit
from tilewright.tile import ops


def choose_schedule(module: Module, context: Context) -> None:
    program, config = Program(module), module.config
    plan = pipelining.chosen_plan(module, context)
    groups = plan.groups
    loads = [load.op for group in groups if not group.in_epilogue for load in group.loads]
    structures = {outer for op in loads for outer in program.enclosing(op)}
    uneven = [
        op
        for op in program.ops
        if op in structures and isinstance(op, If | For | Loop) and not program.varying.isdisjoint(deciders(op))
    ]

    if config.parts > 1:
        context.explain(None, f"each block is spread over {config.parts} multiprocessors")
        schedule, pairs = Schedule.PERSISTENT, bool(loads)
    elif config.tile_blocks > 1:
        schedule, pairs = Schedule.PERSISTENT, False
    elif loads:
        config = _scheduled(program, context, config, uneven)
        schedule = config.schedule
        pairs = (module.hints.num_ctas or 1) > 1 or any(_splits_sectors(op) or _straddles_lines(op) for op in loads)
    else:
        return

    if pairs:
        reason = context.obstacle("multicast")
        if not pipelining.has_scalar_producer(program, groups):
            reason = reason or "not every pipelined load goes by TMA"
        if not _only_wgmma_reads(module, program, groups):
            reason = reason or "threads read a stage themselves, and would need a cluster-wide fence to release it"
        if plan.handshakes.places:
            reason = reason or "its loads must wait for what the block itself does"
        if config.parts == 1:
            reason = reason or _pairing_obstacle(program, schedule, bool(uneven))
        pairs = reason is None
        context.explain(None, f"no multicast: {reason}" if reason else "pairs of blocks share tiles by multicast")
    module.config = replace(config, schedule=schedule, paired=pairs)


def _scheduled(program: Program, context: Context, config: Config, uneven: list[If | For | Loop]) -> Config:
    """Blocks of equal length are dealt out in advance. The hardware deals out others as multiprocessors come free."""
    for op in program.polls:
        context.explain(op, "not persistent: a block may be waiting here for one that would have to run after it")
        return config
    loops = [op for op in uneven if not isinstance(op, If)]
    lengths = Lengths(program, loops)
    own_data = program.downstream(op.result for op in program.all(g.Load) if op.at in program.varying)
    if loops and not lengths.are_even:
        if (trend := lengths.trend) is None:
            context.explain(loops[0], "not persistent: its length differs between blocks, and not along an axis")
        elif context.allows("longest_first", loops[0]):
            context.explain(loops[0], "blocks with more iterations start first")
            return replace(config, schedule=Schedule.LONGEST_FIRST, uneven_axis=trend.axis, longest_last=trend.rises)
    elif skipping := [op for op in uneven if isinstance(op, If) and op.condition in own_data]:
        context.explain(skipping[0], "not persistent: the data says which blocks have work, anywhere in the grid")
    elif context.allows("persistence", None):
        context.explain(None, "persistent: resident blocks run the grid's blocks in turn")
        return replace(config, schedule=Schedule.PERSISTENT)
    return config


def _only_wgmma_reads(module: Module, program: Program, groups: list[pipelining.StageGroup]) -> bool:
    tilings = matmuls.tilings(program, module.target, module.config.thread_bits, module.config.wgmma)

    def reads_in_place(op: Op, load: pipelining.AsyncLoad) -> bool:
        if not isinstance(op, ops.Mma) or tilings[op].unit is not Unit.WGMMA or origin(op.acc) is load.tile:
            return False
        landed = {load.tile: load.tile_layout}
        layouts = {"a": matmuls.layout_in_memory(op.a, landed), "b": matmuls.layout_in_memory(op.b, landed)}
        return all(matmuls.reads_in_place(tilings[op], name, layout) for name, layout in layouts.items() if layout)

    def is_only_multiplied(load: pipelining.AsyncLoad) -> bool:
        is_repeated = any(origin(op.source) is load.tile for op in program.all(ops.Broadcast))
        return not is_repeated and all(reads_in_place(op, load) for op in program.readers(load.tile))

    return all(is_only_multiplied(load) for group in groups if not group.in_epilogue for load in group.loads)


def _pairing_obstacle(program: Program, schedule: Schedule, is_uneven: bool) -> str | None:
    """The odd block out repeats its neighbour's work, all but the stores. That must be harmless."""
    if is_uneven:
        return "neighbouring blocks may take different paths"
    if schedule is not Schedule.PERSISTENT:
        return "the kernel is not persistent"
    if program.has(ops.Print) or any(op.order is not MemoryOrder.WEAK for op in program.all(g.Access)):
        return "the kernel prints, or has atomics or ordered accesses"
    if not all(map(program.aliasing.is_read_only, program.all(g.Load))):
        return "the kernel reads memory that it may also write"
    return None


def _splits_sectors(op: g.Access) -> bool:
    """Rows that start in the middle of a sector triple the requests to L2, which multicast then halves."""
    rows = op.where.footprint.rows
    return rows is not None and rows.pitch < SECTOR


def _straddles_lines(op: g.Access) -> bool:
    """Whether tiles lie side by side at such steps that their rows straddle lines.

    TMA makes a request every other cycle, for at most one line. A K tile of 192 x 96 then takes 384 requests, which
    is a third longer than its wgmmas take. In a pair, each block makes only half the requests for a shared tile.
    """
    where, rows = op.where, op.where.footprint.rows
    if rows is None or not isinstance(where, g.TileAt) or constant_of(where.index[rows.axis]) is not None:
        return False
    step = where.steps[rows.axis] * where.footprint.element
    return step % LINE != 0 and LINE % step != 0
