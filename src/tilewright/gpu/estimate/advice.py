"""What a person could change to make a launch faster. Each rule says what share of the time it may save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import float32, float64
from tilewright.core.location import Location
from tilewright.core.modes import RoundingMode
from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.contiguity import SECTOR
from tilewright.gpu.config import FED_STAGES
from tilewright.gpu.estimate import residency
from tilewright.gpu.estimate.arithmetic import FLOAT32_SLOTS, is_division
from tilewright.gpu.estimate.resources import Resource
from tilewright.gpu.estimate.timing import Timing
from tilewright.gpu.estimate.traffic import LINE, Access, vector_of
from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import Elementwise
from tilewright.ir.nodes import Op
from tilewright.layout.mma import Unit
from tilewright.layout.shared import CHUNK
from tilewright.tile import ops

WORTH_SAYING = 0.1
"""The least share of the time that a piece of advice is about."""

# The shares of the time from which a resource is blamed. They only choose what is said.
BOUND_BY_MEMORY = 0.8
BOUND_BY_L2 = 0.75
BOUND_BY_STARTS = 0.6


@dataclass(frozen=True)
class Advice:
    loc: Location | None
    text: str


Finding = tuple[float, Location | None, str]
"""The share of the launch's time that is at stake, where, and what to do."""


def advice_for(timing: Timing, bound: str) -> list[Advice]:
    """The most promising first. Findings that read the same, as in an unrolled loop, add up."""
    if bound == "launch":
        return [Advice(None, "starting the kernel takes longer than running it: fuse it with a neighbour")]
    stakes: dict[Advice, float] = {}
    for rule in RULES:
        for share, loc, text in rule(timing):
            stakes[Advice(loc, text)] = stakes.get(Advice(loc, text), 0) + share
    return [advice for advice in sorted(stakes, key=lambda each: -stakes[each]) if stakes[advice] >= WORTH_SAYING]


def _share(timing: Timing, op: Op, *resources: Resource) -> float:
    """Of the launch's time, how much `op` keeps the busiest of these busy. Nothing counts that memory hides."""
    cycles = max(timing.spent[op][resource] for resource in resources) * timing.blocks / timing.busy
    return min(cycles / timing.cycles, _unhidden(timing))


def _unhidden(timing: Timing) -> float:
    return 1 - timing.in_memory / timing.cycles


def _waves(timing: Timing) -> Iterator[Finding]:
    blocks, count = timing.blocks, timing.multiprocessors
    idle = min(1 - blocks / (timing.each * count), _unhidden(timing))
    start = f"{blocks} block{'s' * (blocks > 1)} on {count} multiprocessors"
    if blocks < count:
        yield idle, None, f"{start}: {count - blocks} have no work. Use smaller tiles, or split a loop over more blocks"
    else:
        wave = {2: "second", 3: "third"}.get(timing.each, "last")
        fitting = blocks // count * count
        yield (
            idle,
            None,
            f"{start}: the {wave} wave is {blocks % count / count:.0%} full. "
            f"Choose tiles that make at most {fitting} blocks, or just under {fitting + count}",
        )


def _spills(timing: Timing) -> Iterator[Finding]:
    peak = timing.pressure
    if timing.spilled and peak.at and peak.tiles:
        limit = residency.register_limit(timing.module)
        text = (
            f"a thread needs about {peak.registers} registers here and has {limit}, so it spills. "
            f"The largest tile is {peak.tiles[0].what}: use smaller tiles, or loop over parts of them"
        )
        yield max(timing.spilled / limit, WORTH_SAYING), peak.at.loc, text


def _stages(timing: Timing) -> Iterator[Finding]:
    for phase in timing.phases.values():
        if pipeline := phase.starved:
            text = (
                f"the loop waits for its loads, since only {pipeline.stages} of its stages of "
                f"{pipeline.stage_bytes // 1024} KiB fit in shared memory. Use tiles that are shallower along K"
            )
            waiting = np.mean(phase.cycles - phase.demand[Resource.TENSOR]) / np.mean(timing.alone)
            if pipeline.stages < FED_STAGES:
                yield min(float(waiting), _unhidden(timing)) / timing.resident, phase.loc, text


def _accesses(timing: Timing) -> Iterator[Finding]:
    for op, access in timing.traffic.accesses.items():
        if op not in timing.spent or op.at.size == 1:
            continue
        name = f"`{access.region.name}`" if access.region else "the array"
        share, rows = _share(timing, op, Resource.ARITHMETIC, Resource.SHARED, Resource.L2), op.where.footprint.rows
        if access.reads and access.writes:
            yield (
                share,
                op.loc,
                f"atomics on {name} keep L2 busy. If you can, sum in a tile first and update less often",
            )
        elif access.is_bulk and rows and rows.pitch < SECTOR:
            yield share / 2, op.loc, f"rows of {name} start within sectors. Pad them to multiples of {SECTOR} bytes"
        elif access.layout and not access.is_bulk:
            width = op.where.footprint.element << len(vector_of(op))
            lines = access.touched(vector_of(op) + access.layout.lanes, LINE)
            if lines * 2 * SECTOR > width * WARP_THREADS:  # under two sectors of each
                text = (
                    f"each instruction of a warp touches {lines} lines of {name} for {width * WARP_THREADS} bytes. "
                    "Make the tile longer along the array's contiguous axis"
                )
                yield max(share, _wasted(timing, access)), op.loc, text
            elif width < CHUNK // 2 and access.layout.count > 1:
                text = (
                    f"{name} is accessed {width} bytes at a time. For {CHUNK}, its rows must start at multiples of "
                    f"{CHUNK} bytes, and the indices must be visibly consecutive, as those of `ct.load` are"
                )
                yield share, op.loc, text


def _wasted(timing: Timing, access: Access) -> float:
    """The share of the launch's time in which memory moves parts of sectors that an access does not want."""
    in_memory = timing.spent[access.op][Resource.MEMORY] * timing.blocks / timing.busy / timing.cycles
    return in_memory * (1 - access.wanted / max(access.bytes, access.wanted))


def _rereading(timing: Timing) -> Iterator[Finding]:
    """Traffic beyond the arrays' own size."""
    in_l2 = float(np.mean(timing.demand[Resource.L2])) * timing.blocks / timing.busy / timing.cycles
    for op, access in timing.traffic.accesses.items():
        if access.writes or access.is_cached or not access.region or op not in timing.spent:
            continue
        name, size = access.region.name, access.region.size
        is_bound_by_memory = timing.in_memory > BOUND_BY_MEMORY * timing.cycles
        if (times := access.total * access.from_memory / size) >= 2 and is_bound_by_memory:
            text = (
                f"`{name}` comes from memory {times:.0f} times. Number the blocks so that neighbours share tiles, "
                "or use larger tiles"
            )
            yield timing.spent[op][Resource.MEMORY] * timing.blocks / timing.busy / timing.cycles, op.loc, text
        elif (times := min(access.total, access.executions * access.wanted) / size) >= 2 and in_l2 > BOUND_BY_L2:
            text = f"`{name}` comes from L2 {times:.0f} times. Larger tiles would use each element more often"
            yield _share(timing, op, Resource.L2) / 2, op.loc, text


def _arithmetic(timing: Timing) -> Iterator[Finding]:
    for op in timing.spent:
        share = _share(timing, op, Resource.ARITHMETIC, Resource.SPECIAL)
        if is_division(op):
            text = "integers are divided by a number that is unknown in advance. If you can, make it a `ct.Constant`"
            yield share, op.loc, text
        elif isinstance(op, Elementwise) and op.result.dtype is float64 and timing.card.float64_lanes < WARP_THREADS:
            yield share, op.loc, f"the {timing.card.name} is slow at float64. Use float32 if it will do"
        elif isinstance(op, Elementwise) and op.result.dtype is float32 and op.rounding is not RoundingMode.APPROX:
            if op.function in CHEAPER:
                slots = FLOAT32_SLOTS[op.function]
                yield share, op.loc, f"`{op.function}` takes about {slots} instructions. {CHEAPER[op.function]}"
        elif isinstance(op, g.Mma) and op.tiling.unit is Unit.FMA and op.a.dtype is float32:
            yield share, op.loc, "a matmul of float32 does not use the tensor cores. Convert its operands to tfloat32"


CHEAPER = {
    "div": "Multiply by the reciprocal, or pass `rounding_mode=ct.RoundingMode.APPROX` to `ct.truediv`",
    "sqrt": "Use `ct.rsqrt`, or pass `rounding_mode=ct.RoundingMode.APPROX`",
    "tanh": "Pass `rounding_mode=ct.RoundingMode.APPROX` if 11 bits will do",
    "exp": "`ct.exp2` of a scaled argument takes one",
    "pow": "Write a whole power as products, and a half one with `ct.sqrt` or `ct.rsqrt`",
}


def _waiting(timing: Timing) -> Iterator[Finding]:
    """Latency that neither other warps nor other blocks fill."""
    busiest = max(float(np.mean(timing.demand[each])) for each in Resource if each is not Resource.LATENCY)
    idle = 1 - busiest * timing.each / timing.cycles
    program = timing.sample.program
    for op in timing.spent:
        waited = min(_share(timing, op, Resource.LATENCY) / timing.resident, idle)
        moving = _share(timing, op, Resource.ARITHMETIC, Resource.SHARED)
        if isinstance(op, ops.Reduce) and program.loop_around(op):
            text = "threads combine their elements in every iteration. If you can, carry a tile and reduce it once"
            yield max(waited, moving if timing.spent[op][Resource.SHARED] else 0), op.loc, text
        elif isinstance(op, g.Load) and op not in timing.costs[0].program.blocks:
            continue  # the producer's, about which `_accesses` knows more
        elif op in timing.loaded_ahead:
            yield waited, op.loc, "this load is made ahead, but too few bytes are under way. Use larger tiles"
        elif isinstance(op, g.Load) and program.loop_around(op):
            yield waited, op.loc, "each iteration waits for this load. Load larger tiles, or launch more blocks"
        elif isinstance(op, g.Load):
            yield waited, op.loc, "a block has too few bytes under way to keep memory busy. Use larger tiles"
    if timing.card.block_start * timing.each > max(busiest * timing.each, BOUND_BY_STARTS * timing.cycles):
        yield idle, None, "blocks are so short that starting them takes most of the time. Use larger tiles"


RULES: list[Callable[[Timing], Iterator[Finding]]] = [
    _waves,
    _spills,
    _stages,
    _accesses,
    _rereading,
    _arithmetic,
    _waiting,
]
