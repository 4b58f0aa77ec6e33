"""Divides a partition's code into the stretches that the profiler times.

An operation whose time depends on others, such as a wait, an access or a matmul, is a stretch of its own. Between
those lies arithmetic, which is cut only between long lines: ptxas moves no instruction across a probe, so each cut
costs the overlap of one line with the next. The lines of one stretch share its time as their estimated costs do.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.location import Location
from tilewright.gpu.analysis.hazards import has_barrier
from tilewright.gpu.estimate.cards import SCHEDULERS
from tilewright.gpu.estimate.costs import Costs
from tilewright.gpu.estimate.resources import Resource
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir import probes as p
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops

NEGLIGIBLE_CYCLES = 48
"""Arithmetic that takes a warp less than this, which is about two probes, counts towards its neighbour."""
LONG_CYCLES = 384
"""Arithmetic is cut where there is this much on either side, so that a probe adds a few percent at most."""


class Activity(enum.StrEnum):
    """What a warp spends time on."""

    ARITHMETIC = "arithmetic"
    MATMUL = "matmul"  # issuing one, or waiting for it
    EXCHANGE = "exchange"  # of elements between warps, through shared memory and a barrier
    LOAD = "load"  # by the warp itself, until the elements arrive
    STORE = "store"
    ATOMIC = "atomic"
    COPY = "copy"  # issuing an asynchronous load
    FULL_STAGE = "wait for data"
    EMPTY_STAGE = "wait for room"
    TURN = "wait for turn"
    BARRIER = "barrier"  # and waiting for the other partition, or for another kernel
    FENCE = "fence"  # for the memory order of an access
    DRAIN = "drain"  # of asynchronous stores and copies
    FOREIGN = "foreign code"


WAITS = {Activity.FULL_STAGE, Activity.EMPTY_STAGE, Activity.TURN, Activity.BARRIER, Activity.FENCE, Activity.DRAIN}
ELEMENTWISE = {Activity.ARITHMETIC, Activity.LOAD, Activity.STORE, Activity.ATOMIC}


class Cause(NamedTuple):
    loc: Location | None  # without its columns
    activity: Activity


@dataclass
class Stretch:
    """The code from `first` up to the next stretch. Its time is its causes', in proportion to their `weights`.

    If it `is_steady`, the weights are the cycles that it should take. Control flow with stretches inside has none.
    """

    first: Op
    weights: dict[Cause, float]
    is_steady: bool = False

    @property
    def weight(self) -> float:
        return sum(self.weights.values())

    @property
    def activities(self) -> set[Activity]:
        return {cause.activity for cause in self.weights}

    def extend(self, other: "Stretch") -> None:
        self.weights = _summed([*self.weights.items(), *other.weights.items()])


def activity_of(op: Op) -> Activity:
    match op:
        case g.Wait():
            return Activity.FULL_STAGE
        case g.Acquire():
            return Activity.EMPTY_STAGE
        case g.TakeTurn():
            return Activity.TURN
        case g.Barrier() | g.Send() | g.Receive() | ops.GridBarrier() | ops.AwaitGrid():
            return Activity.BARRIER
        case g.Fence():
            return Activity.FENCE
        case g.DrainStores() | g.DrainCopies():
            return Activity.DRAIN
        case ops.Mma() | g.Wgmma() | g.WgmmaWait():
            return Activity.MATMUL
        case g.Atomic() | g.TmaStore(reduction=str()):
            return Activity.ATOMIC
        case g.Store() | g.TmaStore():
            return Activity.STORE
        case g.Load():
            return Activity.LOAD
        case g.Access():
            return Activity.COPY
        case p.AwaitLoad(_, tile):
            return Activity.ATOMIC if isinstance(tile.op, g.Atomic) else Activity.LOAD
        case g.PerBlock() | g.Print():
            return Activity.FOREIGN
    return Activity.EXCHANGE if has_barrier(op) else Activity.ARITHMETIC


def is_steady(op: Op) -> bool:
    """Whether its time follows from its own instructions."""
    return all(activity_of(each) is Activity.ARITHMETIC and not _repeats(each) for each in op.walk())


def cycles(costs: Costs, op: Op) -> float:
    """What arithmetic should take one warp, running once through any branches and loops."""
    if isinstance(op, If | For | Loop):
        return sum(cycles(costs, each) for region in op.regions() for each in region.ops)
    cost = costs.of(op)
    busiest = max(cost[resource] for resource in Resource if resource is not Resource.LATENCY)
    return busiest * SCHEDULERS / costs.warps + cost[Resource.LATENCY]


def load_runs(costs: Costs, block: Block) -> Iterator[list[Op]]:
    """Loads that ptxas issues together, with the arithmetic between them. A probe among them would part them.

    A run ends at anything but a little arithmetic, and before a load whose address comes from one of its own.
    """
    run: list[Op] = []
    loaded: set[Value] = set()
    since: list[Op] = []
    for op in block.ops:
        is_dependent = not loaded.isdisjoint(op.operands())
        if isinstance(op, g.Load):
            is_near = all(map(is_steady, since)) and sum(cycles(costs, each) for each in since) < LONG_CYCLES
            if run and (is_dependent or not is_near):
                yield run
                run, loaded = [], set()
            run += [*since, op] if run else [op]
            since = []
        else:
            since.append(op)
        if is_dependent or isinstance(op, g.Load):
            loaded.update(op.results)
    if run:
        yield run


def stretches(costs: Costs, block: Block, is_coarse: bool) -> Iterator[tuple[Block, Stretch]]:
    """All those of a block and of the blocks within it, in the order of the text."""
    pieces = _joined_arithmetic(_pieces(costs, block))
    for stretch in _joined(_without_negligible(_joined_accesses(costs, pieces) if is_coarse else pieces)):
        if stretch.weights:
            yield block, stretch
        else:
            for region in stretch.first.regions():
                yield from stretches(costs, region, is_coarse)


def _pieces(costs: Costs, block: Block) -> Iterator[Stretch]:
    """A stretch for each operation, or for each run of loads."""
    runs = {op: run for run in load_runs(costs, block) for op in run}
    for op in block.ops[:-1]:
        if op in runs:
            if op is runs[op][0]:
                yield Stretch(op, _weights_of_run(costs, runs[op]))
        elif _is_divided(costs, op):
            yield Stretch(op, {})
        elif weights := _summed(_weighed(costs, op)):
            yield Stretch(op, weights, is_steady(op))


def _is_divided(costs: Costs, op: Op) -> bool:
    """Whether it has stretches inside. A short loop of arithmetic is timed from outside, however often it repeats."""
    if not isinstance(op, If | For | Loop | g.ForEachBlock):
        return False
    inside = [each for region in op.regions() for each in region.ops]
    return isinstance(op, g.ForEachBlock) or not all(map(is_steady, inside)) or cycles(costs, op) >= LONG_CYCLES


def _weighed(costs: Costs, op: Op) -> Iterator[tuple[Cause, float]]:
    activity = activity_of(op)
    if isinstance(op, If | For | Loop):
        for region in op.regions():
            for each in region.ops:
                yield from _weighed(costs, each)
    elif isinstance(op, g.Wait | g.Acquire):  # for all the tiles in its stage
        slots: list[Op] = [user for user in costs.program.users.get(op.result, ()) if isinstance(user, g.Slot)]
        for each in slots or [op]:
            yield Cause(line_of(each.loc), activity), _bytes(each.result)
    elif isinstance(op, g.Barrier) and any(fence.loc == op.loc for fence in costs.program.all(g.Fence)):
        yield Cause(line_of(op.loc), Activity.FENCE), 1  # one thread's fence stands for all, so they wait for it
    elif isinstance(op, g.WgmmaWait):  # for the latest matmul, though it may stand behind that one's loop
        earlier = costs.program.ops[: costs.program.ops.index(op)]
        latest = next((each for each in reversed(earlier) if isinstance(each, g.Wgmma)), op)
        yield Cause(line_of(latest.loc), activity), 1
    else:
        yield Cause(line_of(op.loc), activity), cycles(costs, op) if activity is Activity.ARITHMETIC else 1


def _weights_of_run(costs: Costs, run: list[Op]) -> dict[Cause, float]:
    """The loads share one latency, by their sizes."""
    loads = [op for op in run if isinstance(op, g.Load)]
    per_byte = (costs.card.memory_latency + costs.card.queueing) / sum(_bytes(load.result) for load in loads)
    waiting = [(Cause(line_of(load.loc), Activity.LOAD), per_byte * _bytes(load.result)) for load in loads]
    return _summed(waiting + [pair for op in run if op not in loads for pair in _weighed(costs, op)])


def _joined_arithmetic(pieces: Iterable[Stretch]) -> list[Stretch]:
    lines: list[Stretch] = []
    for piece in pieces:
        if lines and lines[-1].is_steady and piece.is_steady and lines[-1].weights.keys() == piece.weights.keys():
            lines[-1].extend(piece)
        else:
            lines.append(piece)
    joined: list[Stretch] = []
    for line in lines:
        if joined and joined[-1].is_steady and line.is_steady and min(joined[-1].weight, line.weight) < LONG_CYCLES:
            joined[-1].extend(line)
        else:
            joined.append(line)
    return joined


def _joined_accesses(costs: Costs, stretches: list[Stretch]) -> list[Stretch]:
    """Leaves ptxas free to work through a large tile piece by piece, from its load to its store."""
    joined: list[Stretch] = []
    for stretch in stretches:
        if stretch.activities & {Activity.STORE, Activity.ATOMIC}:
            stretch.weights = dict.fromkeys(stretch.weights, costs.card.l2_latency)
        if joined and all(each.weights and each.activities <= ELEMENTWISE for each in (joined[-1], stretch)):
            joined[-1].extend(stretch)
            joined[-1].is_steady &= stretch.is_steady
        else:
            joined.append(stretch)
    return joined


def _without_negligible(stretches: list[Stretch]) -> Iterator[Stretch]:
    """A little arithmetic counts towards the access or matmul that it prepares, and else towards what came before."""
    preparation = None
    for stretch in stretches:
        if stretch.is_steady and stretch.weight < NEGLIGIBLE_CYCLES:
            preparation = stretch.first
            continue
        is_prepared = preparation and stretch.weights and stretch.activities.isdisjoint(WAITS)
        yield replace(stretch, first=preparation) if preparation and is_prepared else stretch
        preparation = None


def _joined(stretches: Iterable[Stretch]) -> list[Stretch]:
    """A stretch goes on through what has the same causes, as a wgmma does through its wait."""
    joined: list[Stretch] = []
    for stretch in stretches:
        goes_on = joined and stretch.weights and stretch.weights.keys() <= joined[-1].weights.keys()
        if stretch.is_steady or not goes_on:
            joined.append(stretch)
    return joined


def line_of(loc: Location | None) -> Location | None:
    """The same place without its columns."""
    return loc and Location(loc.file, loc.line, function=loc.function, caller=line_of(loc.caller))


def _repeats(op: Op) -> bool:
    return isinstance(op, For | Loop | g.ForEachBlock)


def _bytes(tile: Value) -> int:
    return tile.size * tile.dtype.bytes


def _summed(pairs: Iterable[tuple[Cause, float]]) -> dict[Cause, float]:
    sums: dict[Cause, float] = defaultdict(float)
    for cause, weight in pairs:
        sums[cause] += weight
    return {cause: weight for cause, weight in sums.items() if weight}
