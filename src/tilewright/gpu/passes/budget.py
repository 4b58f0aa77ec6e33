"""Shares out a multiprocessor: how many blocks, how many registers for each partition, and how many stages.

Stages get the shared memory that is left. Two optimisations compete with them for it: stores by TMA, which need
staging, and wgmma in flight, which holds a stage longer. Each combination is costed by arithmetic alone.
"""

from dataclasses import dataclass, replace

from tilewright.core.target import (
    MOST_REGISTERS,
    MOST_THREADS,
    REGISTER_FILE,
    REGISTER_GRANULE,
    WARP_THREADS,
    WARPGROUP_THREADS,
    Feature,
)
from tilewright.gpu.analysis import matmuls, operand_buffers
from tilewright.gpu.analysis.pipelining import BARRIER_BYTES
from tilewright.gpu.analysis.polls import needs_residency
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.scratch import Scratch, pack
from tilewright.gpu.analysis.stores import store_choices
from tilewright.gpu.config import FED_STAGES, STAGING_BYTES, Schedule
from tilewright.gpu.estimate.cards import card_for
from tilewright.gpu.estimate.costs import Costs
from tilewright.gpu.estimate.overlap import stage_interval
from tilewright.gpu.estimate.resources import Resource
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box, Route
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.options import Context
from tilewright.layout.shared import WORD, aligned

# Stages, as measured on an H100 for a 128 x 256 x 64 matmul.
HINTED_STAGES = 4  # the least to which a `latency` hint limits them
MOST_STAGES = 8
LEAST_L1_BYTES = 28 * 1024  # beside full shared memory. Threads that load more gain 3% from L1, over a fourth stage.
TMA_STORE_GAIN = 1.1  # over ordinary stores, at most, for the same matmul

# Blocks with a pipeline, on one multiprocessor.
LONE_WARPGROUP_BLOCKS = 3  # three lone warpgroups take turns at the tensor cores as well as two of one block do
MOST_HINTED_BLOCKS = 2  # of two warpgroups and a producer: a third block would leave each thread 56 registers

# What setmaxnreg leaves a producer's thread. FlashAttention-3 and CUTLASS use the first two as well.
LEAST_REGISTERS = 24
SCALAR_PRODUCER_REGISTERS = 40
TILE_PRODUCER_REGISTERS = 88
MOST_PRODUCER_REGISTERS = 120  # if the consumer can spare them: the addresses of a gather by four indices then fit
MOST_CONSUMER_REGISTERS = 240
CONSUMER_MARGIN = 16  # a consumer whose estimate comes this near to its share gets the producer's spare registers
ESTIMATE_SLACK = 8  # attention of 192 x 128 x 64 is estimated at 165 registers with that operand, and fits in 160
WGMMA_OVERHEAD = 32  # registers besides its accumulator, which a wgmma needs of the launch's own allocation


@dataclass(frozen=True)
class Registers:
    """For each thread: what a block is launched with, and what the partitions have once they have traded."""

    launch: int
    consumer: int
    producer: int


@dataclass(frozen=True)
class Share:
    staging: int  # bytes for each warp, or 0 if threads make the stores
    in_flight: bool  # and so at least two stages for each pipeline of a loop, which any other loop likes to have too
    blocks: int
    stages: dict[g.Pipeline, int]


class NeedsResidency(Exception):
    """With a producer, fewer blocks fit than the kernel may rely on. The lowering starts again without one."""


def budget(module: Module, context: Context) -> None:
    Budget(module, context).run()


class Budget:
    def __init__(self, module: Module, context: Context) -> None:
        self.module, self.context, self.config = module, context, module.config
        self.program = program = Program(module, module.partitions[0])
        self.stores = store_choices(module, context)
        waits = [op for op in program.all(g.Wait) if not op.pipeline.for_epilogue]
        self.loop_depths = {op.pipeline: program.loop_depth(op) for op in waits}
        self.for_epilogues = [pipeline for pipeline in module.pipelines if pipeline.for_epilogue]
        self.by_tma = [op for op, choice in self.stores.items() if isinstance(choice.by_tma, Box)]
        self.overlapping = [op for op in program.all(g.Mma) if matmuls.may_stay_in_flight(program, op)]
        self.promised_blocks = self._promised_blocks()

    def run(self) -> None:
        module, share = self.module, self._choose()
        in_flight = share.in_flight and bool(self.overlapping)
        module.config = replace(self.config, occupancy=share.blocks, in_flight=in_flight, staging_bytes=share.staging)
        for pipeline, stages in share.stages.items():
            pipeline.stages = stages
        for op in Program(module).all(g.TmaLoad, g.AsyncCopy, g.SharedStore):
            assert isinstance(op, g.TmaLoad | g.AsyncCopy | g.SharedStore) and isinstance(op.slot.op, g.Slot)
            count = op.slot.op.holder.pipeline.stages
            length = "1 stage" if count == 1 else f"{count} stages"
            self.context.explain(op, f"loaded ahead by {ROUTES[type(op)]}, into a pipeline of {length}")
        if module.pipelines:
            registers = self._registers(share.blocks)
            for partition, count in zip(module.partitions, (registers.consumer, registers.producer)):
                partition.registers = None if count == registers.launch else count

    def _staging_bytes(self) -> int:
        """For each warp. Odd sides and an epilogue's tiles leave odd room, so half will do if it buys a needed stage.

        With 128 x 176 tiles of attention it makes room for two stages of both keys and values, which gains 16%.
        """
        if not (self.by_tma and all([self.context.allows("tma_stores", op) for op in self.by_tma])):
            return 0
        if not (self.program.corners.has_sides or self.for_epilogues):
            return STAGING_BYTES

        def stages_with(staging: int) -> tuple[int, int]:
            share = self._share(staging, in_flight=True)
            deepest = max(self.loop_depths.values(), default=0)
            innermost = [each for each, depth in self.loop_depths.items() if depth == deepest]
            return (share.blocks, min([FED_STAGES, *map(share.stages.__getitem__, innermost)])) if share else (0, 0)

        return max(STAGING_BYTES, STAGING_BYTES // 2, key=stages_with)

    def _choose(self) -> Share:
        context, staging = self.context, self._staging_bytes()
        in_flight = all([context.allows("in_flight", op) and self._has_registers_for(op) for op in self.overlapping])
        ways = [(staging, in_flight), (0, in_flight), (staging, False), (0, False)]
        shares = (self._share(*way) for way in ways if not (way[1] and self.config.shared_stages))
        share, reason = next(filter(None, shares), None), "shared memory is too small"
        if share is None:
            assert self.module.pipelines and self.promised_blocks > 1, "`configure` has left room for one block"
            raise NeedsResidency

        if share.in_flight and self._leaves_tensor_cores_waiting(share):
            leaner = self._share(share.staging, in_flight=False)
            if leaner and leaner.blocks > share.blocks:
                share, reason = leaner, "without it, a second block fits and works in this one's pauses"
        elif share.staging:
            leaner = self._share(0, share.in_flight)
            if leaner and self._is_better_fed(leaner, share):
                share, reason = leaner, "without its staging, the loop gets the stages that keep it fed"

        for op in self.by_tma if staging and not share.staging else ():
            context.explain(op, f"no TMA: {reason}")
        for matmul in self.overlapping if in_flight and not share.in_flight else ():
            context.explain(matmul, f"waited for within its iteration: {reason}")
        return share

    def _is_better_fed(self, leaner: Share, share: Share) -> bool:
        """Whether a loop that is short of stages gains more from those of `leaner` than it loses in its stores."""
        looping = [pipeline for pipeline, depth in self.loop_depths.items() if depth]
        if all(share.stages[each] >= FED_STAGES for each in looping):
            return False
        # mma.sync's warps do not take turns, so one that is early needs a stage that the last has not yet left.
        if not self.config.wgmma and any(share.stages[p] < min(leaner.stages[p], FED_STAGES) for p in looping):
            return leaner.blocks >= share.blocks
        if any(self.program.loop_depth(op) >= max(self.loop_depths.values(), default=0) > 0 for op in self.by_tma):
            return False  # every iteration stores, which the estimate does not count
        return self._iteration_cycles(leaner) * TMA_STORE_GAIN < self._iteration_cycles(share)

    def _iteration_cycles(self, share: Share) -> float:
        """The estimate of a multiprocessor's time for one iteration of the innermost pipelined loop."""
        wait = max(self.program.all(g.Wait), key=self.program.loop_depth, default=None)
        loop = wait and self.program.loop_around(wait)
        if not loop:
            return 0
        card = card_for(self.module.target)
        costs = Costs(self.module, self.module.partitions[0], card)
        busy = sum(costs.of(op)[Resource.TENSOR] for op in loop.walk() if isinstance(op, g.Mma))
        pipelines = [op.pipeline for op in loop.walk() if isinstance(op, g.Wait)]
        held = busy / len(pipelines)
        refills = (stage_interval(card, share.stages[each], each.stage_bytes, held) for each in pipelines)
        return max(busy, float(max(refills)) / share.blocks)

    def _leaves_tensor_cores_waiting(self, share: Share) -> bool:
        """Whether one warpgroup is alone with tensor cores that wait for its arithmetic between matmuls."""
        is_alone = self.config.wgmma and self.config.threads == WARPGROUP_THREADS and share.blocks == 1
        return is_alone and any(matmuls.is_chained(self.program, op) for op in self.program.all(g.Mma))

    # ---- Blocks

    def _share(self, staging: int, in_flight: bool) -> Share | None:
        """With the most blocks on a multiprocessor that are wanted and fit. None if not even one does."""
        config, hinted = self.config, self.module.hints.occupancy
        fixed = self._fixed_bytes(staging, in_flight)
        if not self.module.pipelines:
            fits = fixed <= self.context.shared_bytes
            return Share(staging, in_flight, self._blocks_without_producer(), {}) if fits else None

        is_lone = config.threads == WARPGROUP_THREADS and hinted != 1  # a grid that is sized for one block gets no more
        wanted = LONE_WARPGROUP_BLOCKS if is_lone else min(hinted or 1, MOST_HINTED_BLOCKS)
        wanted = min(wanted, self.context.options.most_blocks or wanted)
        wanted = max(wanted, min(self.promised_blocks, MOST_THREADS // (config.threads + WARPGROUP_THREADS)))
        reserved = self.module.target.architecture.reserved_bytes
        for blocks in range(wanted, self.promised_blocks - 1, -1):
            room = min((self.module.target.shared_bytes + reserved) // blocks - reserved, self.context.shared_bytes)
            stages = self._stages(room - fixed, in_flight)
            if stages and (blocks == 1 or self._suffice(self._registers(blocks))):
                return Share(staging, in_flight, blocks, stages)
        return None

    def _blocks_without_producer(self) -> int:
        """As many of the hinted blocks as there are threads and registers for. Small blocks of a cluster want all."""
        wanted = self._affordable_blocks() if self.config.has_small_cluster_blocks else 0
        return min(self.module.hints.occupancy or wanted, self._affordable_blocks())

    def _affordable_blocks(self) -> int:
        threads = self.config.threads
        return min(REGISTER_FILE // (threads * self.config.registers), MOST_THREADS // threads)

    def _promised_blocks(self) -> int:
        """Blocks that wait for each other's flags must all be resident, so a producer must not crowd any out.

        Their grid may be sized by the `occupancy` hint, or without one, by what fits without a producer.
        """
        if not needs_residency(self.program):
            return 1
        return max(self._blocks_without_producer() if self.module.hints.occupancy else self._affordable_blocks(), 1)

    # ---- Shared memory

    def _fixed_bytes(self, staging: int, in_flight: bool) -> int:
        """All but the pipelines whose stages are to be chosen. `allocate` lays out exactly this."""
        total = self.config.warps * staging
        total += sum(op.stage_bytes + 2 * BARRIER_BYTES for op in self.module.pipelines if op not in self.loop_depths)
        staged = self.program.all(g.ToShared)
        doubled = [op for op in staged if in_flight and matmuls.needs_two_copies(self.program, op)]
        for writers in operand_buffers.buffers(self.program, doubled, self.config.reused_buffers):
            total += aligned((2 if writers[0] in doubled else 1) * operand_buffers.copy_bytes(writers))
        for partition in self.module.partitions:
            scratch, sizes = Scratch(self.module, partition.thread_bits), []
            for op in partition.body.walk():
                if not isinstance(op, g.Store | g.Atomic) or op not in self.stores:
                    sizes.append(scratch.bytes(op))
                elif not (staging and op in self.by_tma):
                    sizes.append(scratch.conversion_bytes(op.tile, self.stores[op].held, self.stores[op].by_threads))
            total += pack([size for size in sizes if size])[1]
        return total

    def _stages(self, room: int, in_flight: bool) -> dict[g.Pipeline, int] | None:
        """The length of each pipeline, or None if the least that works does not fit."""
        depths = self.loop_depths
        innermost = [pipeline for pipeline, depth in depths.items() if depth and depth == max(depths.values())]
        outside_loops = [pipeline for pipeline, depth in depths.items() if not depth]
        # A wgmma in flight holds one stage while the next iteration waits for another.
        stages = {pipeline: 2 if depth and in_flight else 1 for pipeline, depth in depths.items()}

        def fits(lengths: dict[g.Pipeline, int]) -> bool:
            return sum(count * (each.stage_bytes + 2 * BARRIER_BYTES) for each, count in lengths.items()) <= room

        def lengthen(chosen: list[g.Pipeline], most: int) -> None:
            while chosen and stages[chosen[0]] < most and fits(longer := stages | {p: stages[p] + 1 for p in chosen}):
                stages.update(longer)

        if self.overlapping and not fits(stages):
            stages.update(dict.fromkeys(self._copied_out(), 1))
        lengthen(innermost, FED_STAGES)
        for pipeline in sorted(innermost, key=lambda each: each.stage_bytes):
            lengthen([pipeline], 2)
        if self.config.schedule is Schedule.PERSISTENT:  # the next block's tiles arrive while this one's are in use
            lengthen(outside_loops, 2 if innermost else _streaming_stages(outside_loops, room))
        hints = [pipeline.latency or 0 for pipeline in innermost]
        if not any(Route.THREADS in each.routes and each.stage_bytes > LEAST_L1_BYTES for each in innermost):
            lengthen(innermost, max([HINTED_STAGES, *hints]) if all(hints) else MOST_STAGES)
        return stages if fits(stages) else None

    def _copied_out(self) -> set[g.Pipeline]:
        """The pipelines that no wgmma reads. Threads give their stages back at once, so those can best do with one."""
        waits = self.program.all(g.Wait)
        held = [op for op in waits if any(map(matmuls.is_wgmma, matmuls.readers_in_memory(self.program, op.result)))]
        return self.loop_depths.keys() - {op.pipeline for op in held}

    # ---- Registers

    def _registers(self, blocks: int) -> Registers:
        consumer, producer = self.module.partitions
        consuming, producing = consumer.warps * WARP_THREADS, producer.warps * WARP_THREADS
        launch = _granted(min(REGISTER_FILE // ((consuming + producing) * blocks), MOST_REGISTERS))

        def rest(kept: int) -> int:
            return min(
                _granted((launch * (consuming + producing) - kept * producing) // consuming), MOST_CONSUMER_REGISTERS
            )

        is_crowded, wanted = blocks > 1 or self.config.has_absent_warps, self.config.registers + CONSUMER_MARGIN
        if producer.threads:
            is_tight = is_crowded or wanted > rest(SCALAR_PRODUCER_REGISTERS)
            kept = LEAST_REGISTERS if is_tight else SCALAR_PRODUCER_REGISTERS
        else:
            is_tight = is_crowded or wanted + CONSUMER_MARGIN > rest(MOST_PRODUCER_REGISTERS)
            kept = TILE_PRODUCER_REGISTERS if is_tight else MOST_PRODUCER_REGISTERS
        if not self.module.target.has(Feature.REGISTER_REALLOCATION) or not kept < launch < rest(kept):
            return Registers(launch, launch, launch)
        return Registers(launch, rest(kept), kept)

    def _has_registers_for(self, op: g.Mma) -> bool:
        """A wgmma in flight holds on to a left operand in registers. Only three warpgroups are too short of them."""
        if not (self.config.has_absent_warps and self.module.pipelines and is_tile(op.a)):
            return True
        held = self.program.corners.size(op.a) * op.a.dtype.bytes // WORD // self.config.threads
        if self.config.registers + held <= self._registers(1).consumer + ESTIMATE_SLACK:
            return True
        self.context.explain(op, "waited for within its iteration: its left operand would take too many registers")
        return False

    def _suffice(self, registers: Registers) -> bool:
        columns = [op.tiling.widest for op in self.program.all(g.Mma) if matmuls.is_wgmma(op)]
        widest_accumulator = max(columns, default=0) // 2
        return registers.consumer >= self.config.registers and registers.launch >= widest_accumulator + WGMMA_OVERHEAD


ROUTES = {g.TmaLoad: "TMA", g.AsyncCopy: "cp.async", g.SharedStore: "ordinary loads"}


def _streaming_stages(pipelines: list[g.Pipeline], room: int) -> int:
    """Without a loop, the tiles of later blocks are all that is in flight. They get half the room, and L1 the rest.

    On an H100, eight stages instead of two take a rotation of 16 x 256 tiles from 2,400 to 2,780 GB/s.
    """
    return min(max(room // 2 // max(sum(each.stage_bytes for each in pipelines), 1), 2), MOST_STAGES)


def _granted(registers: int) -> int:
    return registers // REGISTER_GRANULE * REGISTER_GRANULE
