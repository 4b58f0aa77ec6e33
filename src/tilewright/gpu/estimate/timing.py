"""From the costs of operations to the time of a launch.

Within a block, the phases follow each other: each loop is one, and the code outside loops another. Within a phase,
warps that no barrier ties together fill each other's pauses, and so do the blocks that share a multiprocessor.
Memory serves the whole card, so its time is set beside that of the whole launch.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.location import Location
from tilewright.gpu.analysis.hazards import has_barrier
from tilewright.gpu.analysis.lookahead import loaded_ahead
from tilewright.gpu.config import Schedule
from tilewright.gpu.estimate import residency
from tilewright.gpu.estimate.arithmetic import SIMPLE
from tilewright.gpu.estimate.cards import BANK_BYTES, SCHEDULERS
from tilewright.gpu.estimate.costs import Costs
from tilewright.gpu.estimate.evaluation import Sample
from tilewright.gpu.estimate.launch import Launch
from tilewright.gpu.estimate.overlap import BUFFERED, CONTENDING, Cycles, interleaved, stage_interval, together
from tilewright.gpu.estimate.resources import FREE, Cost, Resource
from tilewright.gpu.estimate.traffic import L1_CAPACITY, Traffic, vector_of
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.ir.numerics import Array
from tilewright.tile import ops

SAMPLED_BLOCKS = 4096
"""A grid of more blocks is sampled at random."""
EVEN_LENGTHS = 1.05
"""Blocks count as equally long, and run in whole waves, if the longest is below this multiple of the mean."""

LOADS_UNDER_WAY = 16
"""Of one thread. Each needs registers for its address and its result."""

Waiting = For | Loop | g.Load | g.OnPipe | g.WgmmaWait
"""No load is issued before one of these that stands above it, or within a branch above it."""

PIPES = Resource.ARITHMETIC, Resource.LOGIC, Resource.SPECIAL, Resource.SHARED
"""What one warp's instructions can keep busy at the same time."""

Demand = dict[Resource, Cycles]
"""For each sampled block."""


def _demand() -> Demand:
    return dict.fromkeys(Resource, 0.0)


def _busiest(demand: Demand, *resources: Resource) -> Cycles:
    return np.max(np.broadcast_arrays(*(demand[resource] for resource in resources)), axis=0)


def _arithmetic(demand: Demand) -> Cycles:
    issuing = _busiest(demand, Resource.ARITHMETIC, Resource.LOGIC)
    return together(issuing, demand[Resource.SPECIAL], sharpness=CONTENDING)


def _least(demand: Demand) -> Cycles:
    """The time that a multiprocessor takes however many warps it has to choose from."""
    contending = together(demand[Resource.TENSOR], _arithmetic(demand), sharpness=CONTENDING)
    return np.maximum(_busiest(demand, *PIPES), contending * (demand[Resource.TENSOR] > 0))


@dataclass
class Phase:
    """A loop, without the loops within it. Loops that the compiler has made of one in the source count together."""

    loc: Location | None
    iterations: Cycles = 0.0
    demand: Demand = field(default_factory=_demand)
    paths: dict[g.Partition, Demand] = field(default_factory=lambda: defaultdict(_demand))
    """What each partition's own warps have to get through."""
    ahead: Cycles = 0.0
    """Of their latency, that of loads which are made iterations early, and so pass beside the other work."""
    in_step: set[g.Partition] = field(default_factory=set)
    """The partitions whose warps meet at barriers."""
    waits: dict[g.Pipeline, Cycles] = field(default_factory=lambda: defaultdict(float))
    cycles: Cycles = 0.0
    """For a block that has its multiprocessor to itself."""
    starved: g.Pipeline | None = None
    """The pipeline that has too few stages to keep up."""


class Timing:
    """Blocks are the hardware's here: where one of the grid's runs in parts or as a cluster, each of those counts."""

    def __init__(self, module: Module, launch: Launch) -> None:
        self.module, self.card, config = module, launch.card, module.config
        self.costs = [Costs(module, partition, self.card) for partition in module.partitions]
        self.pressure = residency.pressure(module)
        self.spilled = residency.spilled_registers(module, self.pressure)

        self.slowdown = self.card.megahertz / self.card.throttled_megahertz if config.wgmma else 1
        """Of the multiprocessors' clock, whose cycles count for all but memory."""

        parts = launch.blocks * config.parts
        self.blocks = parts * config.tile_blocks
        self.multiprocessors = self.card.usable(config.cluster)
        self.busy = min(self.blocks, self.multiprocessors)
        self.each = -(-self.blocks // self.multiprocessors)
        """The most blocks that one multiprocessor runs."""
        self.room = residency.resident_blocks(module, self.pressure)
        self.resident = min(self.room, self.each)

        chosen = np.arange(parts) if parts <= SAMPLED_BLOCKS else np.random.default_rng(0).choice(parts, SAMPLED_BLOCKS)
        self.sample = Sample(module, launch, chosen)
        first = np.arange(min(parts, max(self.multiprocessors * self.resident // config.tile_blocks, 1)))
        self.traffic = Traffic(self.sample, Sample(module, launch, first, leading=True), self.busy, self.slowdown)

        self.phases: dict[tuple, Phase] = {(): Phase(None)}
        self.spent: dict[Op, Cost] = {}
        """By each operation, in an average block."""
        self.loaded_ahead = {op for loop in self.costs[0].program.all(For) for op in loaded_ahead(loop.body).values()}
        for costs in self.costs:
            self._gather(costs, costs.partition.body, self.phases[()])
        self.demand: Demand = {each: sum(phase.demand[each] for phase in self.phases.values()) for each in Resource}
        self.alone = self._alone()
        self.in_memory = float(np.mean(self.demand[Resource.MEMORY])) * self.blocks / self.busy
        self.cycles = float(together(self._makespan() * self.slowdown, self.in_memory + self.traffic.evicting))

    # ---- Operations

    def _gather(self, costs: Costs, block: Block, phase: Phase) -> None:
        executions, stalls = self.sample.executions(block.ops[0]), self._stalls(costs, block)
        for op in block.ops:
            cost = costs.of(op) + Cost.of(latency=stalls.get(op, 0))
            cost += self.traffic.cost(op, costs) if isinstance(op, g.Access) else FREE
            cost += self._spills(costs) if op is self.pressure.at else FREE
            self.spent[op] = cost * float(executions.mean())
            for resource, cycles in cost.cycles.items():
                phase.demand[resource] = phase.demand[resource] + cycles * executions
                if resource is not Resource.SHARED or not _is_asynchronous(op):
                    path = phase.paths[costs.partition]
                    path[resource] = path[resource] + cycles * executions
            if op in self.loaded_ahead:
                phase.ahead = phase.ahead + stalls[op] * executions
            if has_barrier(op):
                phase.in_step.add(costs.partition)
            if isinstance(op, g.Wait):
                phase.waits[op.pipeline] = phase.waits[op.pipeline] + executions

            if isinstance(op, For | Loop):
                inner = self.phases.setdefault((op.loc, costs.program.loop_depth(op)), Phase(op.loc))
                if costs is self.costs[0]:
                    inner.iterations = inner.iterations + self.sample.iterations(op)
                self._gather(costs, op.body, inner)
            elif not isinstance(op, ops.Reduce | ops.Scan | g.Contract | g.PerBlock):
                for region in op.regions():
                    self._gather(costs, region, phase)

    def _stalls(self, costs: Costs, block: Block) -> dict[Op, float]:
        """How long each load keeps its warp waiting. ptxas issues independent loads together, up to a wait."""
        ready: dict[Value, float] = {}
        stalls: dict[Op, float] = {}
        earliest = latest = 0.0
        for op in block.ops:
            start = max([earliest, *(ready.get(operand, 0) for operand in op.operands())])
            if isinstance(op, g.Access) and op.results and Effect.READ in op.effect:
                instructions = costs.layout(op.at).count >> len(vector_of(op))
                start += self.traffic.latency(op) * max(instructions / LOADS_UNDER_WAY, 1)
                stalls[op] = max(start - latest, 0)
                latest = max(start, latest)
            elif any(has_barrier(each) or isinstance(each, Waiting) for each in op.walk()):
                earliest = latest
            ready |= dict.fromkeys(op.results, start)
        return stalls

    def _spills(self, costs: Costs) -> Cost:
        """Each register is written and read back. What L1 has no room for goes on to L2."""
        wavefronts = self.spilled * costs.warps
        beyond_l1 = max(wavefronts * BANK_BYTES * self.resident - L1_CAPACITY, 0) / self.resident
        in_l2 = beyond_l1 * self.busy * (1 / self.card.l2_store_bytes + 1 / self.card.l2_bytes)
        return costs.issued(SIMPLE * 2 * self.spilled) + Cost.of(shared=2 * wavefronts, l2=in_l2)

    # ---- One block

    def _alone(self) -> Cycles:
        for phase in self.phases.values():
            working = np.max(np.broadcast_arrays(*(self._partition(phase, each) for each in self.costs)), axis=0)
            phase.cycles = together(working, phase.demand[Resource.L2])
            if phase.waits and phase is not self.phases[()]:
                refilling = {pipeline: self._refilling(phase, pipeline, working) for pipeline in phase.waits}
                slowest = max(refilling, key=lambda each: float(np.mean(refilling[each])))
                phase.starved = slowest if np.mean(refilling[slowest]) > np.mean(phase.cycles) else None
                phase.cycles = together(phase.cycles, refilling[slowest], sharpness=BUFFERED)
        cycles = sum(phase.cycles for phase in self.phases.values())
        if self.module.config.schedule is not Schedule.PERSISTENT:
            return cycles + self._start()
        for pipeline, waits in self.phases[()].waits.items():
            cycles = np.maximum(cycles, waits * stage_interval(self.card, pipeline.stages, pipeline.stage_bytes, 0))
        return cycles

    def _refilling(self, phase: Phase, pipeline: g.Pipeline, working: Cycles) -> Cycles:
        """The least time in which a pipeline delivers its stages. A loop's pipelines are read in turn."""
        waits = phase.waits[pipeline]
        share = 1 / np.maximum(waits, 1) / len(phase.waits)
        held, in_l2 = working * share, phase.demand[Resource.L2] * share
        return waits * stage_interval(self.card, pipeline.stages, pipeline.stage_bytes, held, in_l2)

    def _partition(self, phase: Phase, costs: Costs) -> Cycles:
        """A warp waits for its matmuls and its loads, but keeps several of the other pipes busy at once."""
        path, groups = phase.paths[costs.partition], costs.warps / SCHEDULERS
        if costs.partition in phase.in_step:
            groups = min(groups, 1)
        own = (path[Resource.TENSOR] + together(_arithmetic(path), path[Resource.SHARED])) / groups
        ahead = phase.ahead if costs is self.costs[0] else 0
        alone = together(own + path[Resource.LATENCY] - ahead, ahead)
        return interleaved(max(groups, 1), alone, _least(phase.demand) / max(groups, 1))

    def _start(self) -> float:
        """From the end of the block before, until this one has work."""
        first_stages = (stage_interval(self.card, 1, each.stage_bytes, 0) for each in self.module.pipelines)
        return self.card.block_turnover + float(max(first_stages, default=0))

    # ---- The grid

    def _among(self, count: int) -> Array:
        """The cycles of each sampled block, as one of `count` on its multiprocessor."""
        busiest = together(_least(self.demand), self.demand[Resource.L2])
        if self.module.config.schedule is not Schedule.PERSISTENT:
            busiest = np.maximum(busiest, self.card.block_start)
        return np.broadcast_to(interleaved(count, self.alone, busiest), self.sample.numbers.shape)

    def _makespan(self) -> float:
        schedule, lengths = self.module.config.schedule, self._among(self.resident)
        once = self._start() if schedule is Schedule.PERSISTENT else 0
        places = self.multiprocessors * self.resident
        if lengths.max() < EVEN_LENGTHS * lengths.mean() or lengths.size != self.blocks:
            waves, rest = divmod(self.each, self.resident)
            return once + float(waves * lengths.mean() + (self._among(rest).mean() if rest else 0))
        if schedule is Schedule.PERSISTENT:
            return once + float(np.bincount(np.arange(lengths.size) % places, lengths).max())
        ends = [0.0] * places
        for length in lengths:
            heapq.heapreplace(ends, ends[0] + float(length))
        return max(ends)


def _is_asynchronous(op: Op) -> bool:
    """Whether something other than the warp itself moves the operation's bytes through shared memory."""
    return isinstance(op, g.Wgmma | g.TmaLoad)
