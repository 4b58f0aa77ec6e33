"""Chooses the Config: how many warps compute, by which instructions, and whether a producer loads for them.

Each choice is held against an upper bound of the shared memory that it needs, so no later pass can run out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.target import MOST_THREADS, WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.analysis import matmuls, operand_buffers, pipelining, registers, scratch, worker_warps
from tilewright.gpu.analysis.clusters import cluster_blocks
from tilewright.gpu.analysis.corners import odd_bits
from tilewright.gpu.analysis.handshakes import MESSAGE_BYTES
from tilewright.gpu.analysis.pipelining import BARRIER_BYTES, Plan, StageGroup
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.config import LARGEST_SCRATCH, Config
from tilewright.gpu.instructions import THREE_WARPGROUPS_ROWS, WGMMA_ROWS, wgmma_obstacle
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op, Value
from tilewright.layout.linear import log2
from tilewright.layout.mma import Unit
from tilewright.layout.shared import CHUNK, aligned
from tilewright.tile import foreign, ops

# What a thread needs besides its share of the tiles.
BOOKKEEPING_REGISTERS = 32  # addresses, counters and temporaries
FRAGMENT_REGISTERS = 48  # for mma.sync, the operands of two steps

SPILLING_WORDS = 2 * WARPGROUP_THREADS * 240  # two warpgroups with setmaxnreg. No number of threads holds more.

PIPELINED_SCRATCH_SHARE = 4
"""Beside a pipeline, conversions get at most a quarter of shared memory. Of 99 KiB, that leaves three stages of 24."""

# A kernel that memory bounds.
LEAST_ELEMENTS = 8  # in each thread: one 16-byte access of 16-bit elements
MOST_ELEMENTS = 32  # in each thread, of the largest tile, unless the block would have too many threads
MOST_LIVE_WORDS = 96  # in each thread, which leaves room for two blocks of 256
CLUSTER_LIVE_WORDS = 128  # in each thread. Three blocks of 128 then fit, which gains 17% over two of 512
BUSY_THREADS = 512  # on a multiprocessor, to keep about 32 KiB of loads in flight
REDUCING_THREADS = 512  # a barrier among more costs more than 64 elements in each thread do


def configure(module: Module, context: Context) -> None:
    program = Program(module)
    side_tiles = _has_room_for_side_tiles(program, context)
    plan = pipelining.plan(program, context, side_tiles) if _may_pipeline(program, context) else Plan()
    context.plan, groups = plan, plan.groups
    needed = 0
    for config in _candidates(program, context, groups, replace(module.config, side_tiles=side_tiles)):
        needed = _least_bytes(program, context, config, plan)
        if needed <= context.shared_bytes:
            module.config = _with_scratch(program, context, _with_hinted_warps(program, context, config, plan), plan)
            _explain(program, context, module.config, groups)
            return
    message = f"the kernel needs {needed} bytes of shared memory; {context.target.name} has {context.shared_bytes}"
    raise TileUnsupportedFeatureError(message, module.loc)


def _with_scratch(program: Program, context: Context, config: Config, plan: Plan) -> Config:
    """Gives conversions their share of the room that is left."""
    least, optional = _shared_bytes(program, context, config, plan)
    room = context.shared_bytes - least
    share = context.shared_bytes // PIPELINED_SCRATCH_SHARE if config.pipelined else room
    scratch_bytes = min(LARGEST_SCRATCH, 1 << log2(min(room // _scratches(config), share)))
    stages_left = room >= optional + scratch_bytes * _scratches(config)
    return replace(config, scratch_bytes=scratch_bytes, stages_left_operands=stages_left)


def _may_pipeline(program: Program, context: Context) -> bool:
    if matmuls.major_matmuls(program):
        return True
    for op in program.all(ops.Mma):
        context.explain(op, "neither wgmma nor a pipeline: it is small beside the kernel's other tiles")
    if not program.has(ops.Mma):
        context.explain(None, "no TMA loads, pipeline or warp specialisation: no large load feeds a matmul")
    return False


def _has_room_for_side_tiles(program: Program, context: Context) -> bool:
    """Whether every load of a loop can then have two stages. With one, it would not be ahead of anything."""
    loads = [op for op in program.all(g.Load) if pipelining.is_side_tile(program, context, op)]
    if not loads:
        return False
    groups = pipelining.plan(program, Context(context.target, context.options), side_tiles=True).groups
    pipelines = pipelining.pipelines(program, groups, shared_stages=False)
    stages = [(2 if program.loop_around(users[0].first) else 1, pipelining.stage_bytes(users)) for users in pipelines]
    has_room = sum(count * (size + 2 * BARRIER_BYTES) for count, size in stages) <= context.shared_bytes
    for op in () if has_room else loads:
        context.explain(op, "not pipelined: two stages of it do not fit beside the operands")
    return has_room


def _candidates(program: Program, context: Context, groups: list[StageGroup], base: Config) -> Iterator[Config]:
    """From the fastest to the one that needs least shared memory."""
    suitable = [op for op in matmuls.major_matmuls(program) if isinstance(op, ops.Mma) and not wgmma_obstacle(op)]
    wgmma = bool(suitable) and all([context.allows("wgmma", op) for op in suitable])
    fastest = _with_warps(program, context, base, wgmma)
    fastest = replace(fastest, reused_buffers=_reuses_buffers(program, context, fastest, groups))
    if groups:
        first = groups[0].loads[0].op
        if not (context.options.obstacle("in_flight") and not context.allows("own_stages", first)):
            yield replace(fastest, pipelined=True)
        yield replace(fastest, pipelined=True, shared_stages=True)
    yield fastest
    if fastest.wgmma:
        for op in suitable:
            context.explain(op, "no wgmma: its operands do not fit in shared memory")
        yield _with_warps(program, context, base, wgmma=False)


def _explain(program: Program, context: Context, config: Config, groups: list[StageGroup]) -> None:
    for load in (load for group in groups for load in group.loads):
        if not config.pipelined:
            context.explain(load.op, "not pipelined: even one stage does not fit in shared memory")
    if config.shared_stages:
        context.explain(None, "operands take turns in the same stages, since they cannot each have their own")
    if config.reused_buffers:
        context.explain(None, "computed operands take turns in the same shared memory")
    if config.tile_blocks > 1:
        context.explain(None, f"each block's tiles are spread over a cluster of {config.tile_blocks} multiprocessors")


# ---- Warps


def _with_warps(program: Program, context: Context, config: Config, wgmma: bool) -> Config:
    live = registers.peak_words(program)
    if major := matmuls.major_matmuls(program):
        rows = max((math.prod(op.multiplied[:-2]) if isinstance(op, ops.Mma) else 0) for op in major)
        is_tall = wgmma and rows >= WARPGROUP_THREADS
        warpgroups = 2 if is_tall or live > WARPGROUP_THREADS * registers.LONE_WARPGROUP_REGISTERS[wgmma] else 1
        if wgmma and not is_tall and live <= WARPGROUP_THREADS * registers.TILE_REGISTERS and _is_indivisible(major):
            warpgroups = 1
        if wgmma and rows == THREE_WARPGROUPS_ROWS and not context.obstacle("three_warpgroups"):
            warpgroups = 3
        if live > SPILLING_WORDS and registers.least_peak_words(program) > SPILLING_WORDS:
            warpgroups = 4
            if wgmma:
                context.explain(major[0], "no wgmma: the tiles spill, which would serialise it")
        threads = warpgroups * WARPGROUP_THREADS
    else:
        config = replace(config, tile_blocks=cluster_blocks(program, context, live))
        live //= config.tile_blocks
        threads = _memory_bound_threads(program, live, matmuls.largest_tile(program) // config.tile_blocks)
        if config.tile_blocks > 1 and _suits_small_blocks(program, live):
            threads = WARPGROUP_THREADS
    threads = foreign.required_threads(program.function) or threads

    wgmma = wgmma and threads in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS, 3 * WARPGROUP_THREADS)
    thread_bits = (threads - 1).bit_length()
    units = {tiling.unit for tiling in matmuls.tilings(program, context.target, thread_bits, wgmma).values()}
    needed = live // threads + BOOKKEEPING_REGISTERS + (FRAGMENT_REGISTERS if units - {Unit.WGMMA} else 0)
    return replace(config, warps=threads // WARP_THREADS, registers=needed, wgmma=wgmma)


def _with_hinted_warps(program: Program, context: Context, config: Config, plan: Plan) -> Config:
    """For a kernel with matmuls. The hint changes only the warps: it never costs wgmma or a pipeline."""
    warps = program.function.hints.num_worker_warps
    if warps is None or warps == config.warps or not matmuls.major_matmuls(program):
        return config
    live = registers.peak_words(program)
    needed = config.registers - live // config.threads + live // (warps * WARP_THREADS)
    hinted = replace(config, warps=warps, registers=needed, has_hinted_warps=True)
    reason = worker_warps.obstacle(program, context, config, hinted)
    if not reason and _least_bytes(program, context, hinted, plan) > context.shared_bytes:
        reason = "so many warps would need more shared memory than there is"
    if reason:
        context.explain(program.function, f"the hint num_worker_warps={warps} is not followed: {reason}")
    return config if reason else hinted


def _is_indivisible(major: list[matmuls.Matmul]) -> bool:
    """Whether the widest result has an odd number of panels, which two warpgroups could only both compute."""
    widest = max(major, key=lambda op: op.result.size)
    columns = widest.multiplied[-2] if isinstance(widest, ops.Mma) else widest.result.shape[-1]
    return columns < widest.result.shape[-1] and columns % (2 * WGMMA_ROWS) != 0


def _memory_bound_threads(program: Program, live: int, largest: int) -> int:
    """Enough elements in each thread to keep many bytes in flight, and few enough to leave room for more blocks."""
    resident = registers.resident_blocks(program)
    if hinted := (program.function.hints.num_worker_warps or 0) * WARP_THREADS:
        keeps_memory_busy = resident is None or hinted * resident >= BUSY_THREADS
        if keeps_memory_busy and live <= hinted * registers.TILE_REGISTERS:
            return min(1 << log2(hinted), MOST_THREADS)
    busy = max(BUSY_THREADS // (resident or registers.STREAMING_BLOCKS), WARPGROUP_THREADS)
    wanted = max(min(largest // LEAST_ELEMENTS, busy), largest // MOST_ELEMENTS, live // MOST_LIVE_WORDS, WARP_THREADS)
    reduces = program.has(ops.Reduce) and largest <= REDUCING_THREADS * 2 * MOST_ELEMENTS
    threads = min(1 << log2(wanted), REDUCING_THREADS if reduces else MOST_THREADS)
    return threads if resident else _without_idle_threads(program, threads, live, largest)


def _without_idle_threads(program: Program, threads: int, live: int, largest: int) -> int:
    """Fewer threads, if all of them can then have whole vectors of a side of odd x 2^k, and none only padding.

    On an H100, a layer norm of 64 MiB in rows of 768 takes 44 us on one warp, and 58 on four.
    """
    padded = [op for op in program.all(g.TileAt) if op.sides and op.result.size == largest]
    fewer = min(((largest >> len(odd_bits(op))) // LEAST_ELEMENTS for op in padded), default=threads)
    return fewer if WARP_THREADS <= fewer < threads and live <= fewer * MOST_LIVE_WORDS else threads


def _suits_small_blocks(program: Program, live: int) -> bool:
    """Whether one warpgroup can hold a block's share of a cluster's tiles.

    Fewer threads spend fewer registers on bookkeeping, so more blocks fit, and some load while others wait. A scan or a
    lookup needs about twice the registers of its tiles, which the estimate does not count.
    """
    fits = live <= WARPGROUP_THREADS * CLUSTER_LIVE_WORDS and not program.has(ops.Scan, ops.Take)
    return fits and not program.function.hints.num_worker_warps


# ---- Shared memory


def _shared_bytes(program: Program, context: Context, config: Config, plan: Plan) -> tuple[int, int]:
    """What the kernel needs besides its scratch for conversions, and what staging all left operands would add."""
    groups = plan.groups if config.pipelined else []
    pipelines = pipelining.pipelines(program, groups, config.shared_stages)
    stages = sum(pipelining.stage_bytes(users) + 2 * BARRIER_BYTES for users in pipelines)
    stages += 2 * (MESSAGE_BYTES + 2 * BARRIER_BYTES) if groups and plan.handshakes.places else 0
    small_scratch = _scratches(config) * scratch.SMALL_SLOTS * scratch.SMALL_SCRATCH

    tilings = matmuls.tilings(program, context.target, config.thread_bits, config.wgmma)
    fixed = [op for op, tiling in tilings.items() if tiling.unit is Unit.FMA], program.all(foreign.PerBlock)
    fixed_scratch = max((scratch.fixed_bytes(op) for kind in fixed for op in kind), default=0)
    required, optional = _staged_bytes(program, context, config, groups)
    return aligned(stages, CHUNK) + small_scratch + aligned(fixed_scratch) + required, optional


def _least_bytes(program: Program, context: Context, config: Config, plan: Plan) -> int:
    return _shared_bytes(program, context, config, plan)[0] + _smallest_scratch(config)


def _staged_bytes(program: Program, context: Context, config: Config, groups: list[StageGroup]) -> tuple[int, int]:
    """Of wgmma's operands that threads must write to shared memory, and what those that may stay in registers add."""
    tilings = matmuls.tilings(program, context.target, config.thread_bits, config.wgmma)
    landed = {load.tile: load.tile_layout for group in groups for load in group.loads}
    required: dict[tuple[str, Op | Value], Value] = {}
    optional: dict[tuple[str, Op | Value], Value] = {}
    for op, tiling in tilings.items():
        for name, tile in (("a", op.a), ("b", op.b)):
            in_place = matmuls.reads_in_place(tiling, name, matmuls.layout_in_memory(tile, landed))
            if tiling.unit is Unit.WGMMA and not in_place:
                # One copy serves all the matmuls that use a tile, unless each of them computes it for itself.
                key = name, op if origin(tile) in program.rematerialised else tile
                chosen = required if name == "b" or program.is_invariant(op, tile) else optional
                chosen[key] = tile
    least = operand_buffers.most_bytes(program, list(required.values()), config.reused_buffers)
    most = operand_buffers.most_bytes(program, [*required.values(), *optional.values()], config.reused_buffers)
    return least, most - least


def _reuses_buffers(program: Program, context: Context, config: Config, groups: list[StageGroup]) -> bool:
    """Reuse costs waits and barriers. So it is for chains, where it halves the buffers, and where they crowd stages."""
    if not config.wgmma:
        return False
    own, _ = _staged_bytes(program, context, config, groups)
    reused, _ = _staged_bytes(program, context, replace(config, reused_buffers=True), groups)
    is_worth_it = reused < own and (2 * reused <= own or 2 * own > context.shared_bytes)
    return is_worth_it and context.allows("reused_buffers", None)


def _scratches(config: Config) -> int:
    """One for each partition."""
    return 2 if config.pipelined else 1


def _smallest_scratch(config: Config) -> int:
    """A conversion makes headway only if each round holds two of the widest elements for each thread."""
    return _scratches(config) * max(1 << config.thread_bits, WARPGROUP_THREADS) * CHUNK
