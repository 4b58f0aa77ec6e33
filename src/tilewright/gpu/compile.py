"""From a function in the tile IR to a kernel in the thread IR: the passes, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.core.errors import located
from tilewright.core.target import MOST_REGISTERS, REGISTER_FILE, Target
from tilewright.gpu.analysis.registers import NEAR_THE_LIMIT
from tilewright.gpu.emit import emit
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.text import format_module
from tilewright.gpu.options import Context, Options
from tilewright.gpu.passes.allocate import allocate
from tilewright.gpu.passes.assign_layouts import assign_layouts
from tilewright.gpu.passes.budget import NeedsResidency, budget
from tilewright.gpu.passes.check_absent_warps import NeedsFourthWarpgroup, check_absent_warps
from tilewright.gpu.passes.choose_schedule import choose_schedule
from tilewright.gpu.passes.configure import configure
from tilewright.gpu.passes.defer_reductions import defer_reductions
from tilewright.gpu.passes.fence_orders import fence_orders
from tilewright.gpu.passes.fence_proxies import fence_proxies
from tilewright.gpu.passes.from_tile_ir import from_tile_ir
from tilewright.gpu.passes.group_blocks import group_blocks
from tilewright.gpu.passes.hoist_reciprocals import hoist_reciprocals
from tilewright.gpu.passes.insert_barriers import insert_barriers
from tilewright.gpu.passes.load_early import load_early
from tilewright.gpu.passes.look_up_tables import look_up_tables
from tilewright.gpu.passes.multicast_loads import multicast_loads
from tilewright.gpu.passes.partition_warps import partition_warps
from tilewright.gpu.passes.pingpong import pingpong
from tilewright.gpu.passes.pipeline_in_registers import pipeline_in_registers
from tilewright.gpu.passes.pipeline_loads import pipeline_loads
from tilewright.gpu.passes.prefetch import prefetch
from tilewright.gpu.passes.read_in_place import read_in_place
from tilewright.gpu.passes.read_packed import read_packed
from tilewright.gpu.passes.realign_accesses import realign_accesses
from tilewright.gpu.passes.release_stages import release_stages
from tilewright.gpu.passes.remove_conversions import remove_conversions
from tilewright.gpu.passes.report_hints import report_hints
from tilewright.gpu.passes.scale_blocks import scale_blocks
from tilewright.gpu.passes.schedule_blocks import schedule_blocks
from tilewright.gpu.passes.schedule_waits import schedule_waits
from tilewright.gpu.passes.select_mma import select_mma
from tilewright.gpu.passes.select_stores import select_stores
from tilewright.gpu.passes.sink_loads import sink_loads
from tilewright.gpu.passes.stagger import stagger
from tilewright.gpu.passes.unpack_fields import unpack_fields
from tilewright.gpu.passes.vectorise import vectorise
from tilewright.gpu.passes.widen_atomics import widen_atomics
from tilewright.gpu.tiling.align_gathers import align_gathers
from tilewright.gpu.tiling.contractions import find_contractions
from tilewright.gpu.tiling.count_loops import count_loops
from tilewright.gpu.tiling.cross_reductions import cross_reductions
from tilewright.gpu.tiling.cut_depths import cut_depths
from tilewright.gpu.tiling.exponentials import shorten_exponentials
from tilewright.gpu.tiling.fit_sides import fit_depths, fit_results
from tilewright.gpu.tiling.inductions import shrink_inductions
from tilewright.gpu.tiling.late_reductions import postpone_reductions
from tilewright.gpu.tiling.legalise import legalise_matmuls
from tilewright.gpu.tiling.merge_k_tiles import merge_k_tiles
from tilewright.gpu.tiling.narrow_arithmetic import narrow_arithmetic
from tilewright.gpu.tiling.order_matmuls import order_matmuls
from tilewright.gpu.tiling.reindexings import shorten_reindexings
from tilewright.gpu.tiling.sentinels import mask_sentinels
from tilewright.gpu.tiling.split_k_tile import split_k_tiles
from tilewright.gpu.tiling.split_loads import split_loads
from tilewright.gpu.tiling.strip_mine import split_blocks, strip_mine
from tilewright.gpu.tiling.swap_operands import swap_operands
from tilewright.gpu.tiling.transpose_chains import transpose_chains
from tilewright.gpu.tiling.unroll import unroll
from tilewright.gpu.tiling.widen_late import widen_late
from tilewright.gpu.verify import verify, verify_synchronisation
from tilewright.thread.kernel import Kernel
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.padding import remove_sides
from tilewright.tile.text import format_function
from tilewright.tile.verifier import verify as verify_tile_ir

TILE_PASSES: list[Callable[[Function, Context], None]] = [
    cut_depths,
    count_loops,
    find_contractions,
    split_loads,
    legalise_matmuls,
    fit_depths,
    shorten_exponentials,
    transpose_chains,
    swap_operands,
    fit_results,
    shorten_reindexings,
    narrow_arithmetic,
    widen_late,
    shrink_inductions,
    split_blocks,
    unroll,
    strip_mine,
    cross_reductions,
    split_k_tiles,
    merge_k_tiles,
    mask_sentinels,
    align_gathers,
    postpone_reductions,
    order_matmuls,
]

GPU_PASSES: list[Callable[[Module, Context], None]] = [
    # Who does what
    scale_blocks,
    unpack_fields,
    look_up_tables,
    widen_atomics,
    sink_loads,
    configure,
    choose_schedule,
    group_blocks,
    prefetch,
    pipeline_loads,
    select_mma,
    hoist_reciprocals,
    schedule_blocks,
    partition_warps,
    load_early,
    multicast_loads,
    # Where each tile lies
    read_in_place,
    realign_accesses,
    read_packed,
    assign_layouts,
    remove_conversions,
    defer_reductions,
    pipeline_in_registers,
    budget,
    select_stores,
    check_absent_warps,
    vectorise,
    # Who waits for what
    release_stages,
    fence_proxies,
    fence_orders,
    schedule_waits,
    allocate,
    insert_barriers,
    pingpong,
    stagger,
    report_hints,
]

Observer = Callable[[str, Function], None]
"""Is shown the name of each pass, and the function or module as that pass has left it."""


@dataclass(frozen=True)
class Lowered:
    module: Module
    kernel: Kernel

    @property
    def is_near_register_limit(self) -> bool:
        """Whether the estimate of a thread's registers is so near to what it may have that ptxas could spill."""
        blocks = max(self.kernel.min_blocks, 1)
        granted = self.module.partitions[0].registers or REGISTER_FILE // (self.kernel.threads * blocks)
        return self.module.config.registers >= NEAR_THE_LIMIT * min(granted, MOST_REGISTERS)


def lower(
    function: Function, target: Target, options: Options | None = None, observe: Observer | None = None
) -> Lowered:
    """Leaves `function` unchanged."""
    context = Context(target, options or Options())
    with located(function.loc):
        module = to_gpu_ir(function, context, observe or _ignore)
        verify_synchronisation(module)
        return Lowered(module, emit(module, context.decisions))


def to_gpu_ir(function: Function, context: Context, observe: Observer) -> Module:
    while True:
        try:
            return _run_passes(function, context, observe)
        except NeedsFourthWarpgroup:
            context.options = replace(context.options, needs_all_rows=True)
        except NeedsResidency:
            context.options = replace(context.options, needs_residency=True)
        context.decisions.clear()


def _run_passes(function: Function, context: Context, observe: Observer) -> Module:
    function = remove_sides(function, kept=(ops.Load, ops.Store, ops.Mma)).clone()
    for rewrite in TILE_PASSES:
        rewrite(function, context)
        observe(rewrite.__name__, function)
    module = from_tile_ir(function, context)
    observe(from_tile_ir.__name__, module)
    for run in GPU_PASSES:
        run(module, context)
        observe(run.__name__, module)
    return module


def texts_after_each_pass(function: Function, target: Target, options: Options | None = None) -> dict[str, str]:
    """The IR as each pass leaves it, by the pass's name, and verified in full."""
    texts = {}

    def record(name: str, result: Function) -> None:
        if isinstance(result, Module):
            verify(result)
            texts[name] = format_module(result)
        else:
            verify_tile_ir(result)
            texts[name] = format_function(result)

    to_gpu_ir(function, Context(target, options or Options()), record)
    return texts


def _ignore(name: str, function: Function) -> None:
    pass
