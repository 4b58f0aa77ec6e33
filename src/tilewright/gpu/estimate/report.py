"""An estimate, as its readers see it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.location import Location
from tilewright.gpu.estimate import residency
from tilewright.gpu.estimate.advice import Advice, advice_for
from tilewright.gpu.estimate.launch import Launch
from tilewright.gpu.estimate.overlap import Cycles
from tilewright.gpu.estimate.residency import Occupant
from tilewright.gpu.estimate.resources import FREE, Cost, Resource
from tilewright.gpu.estimate.timing import PIPES, Demand, Timing
from tilewright.gpu.ir.module import Module
from tilewright.layout.shared import WORD

LAUNCH = "launch"
"""What bounds a kernel that takes less time than starting it does."""
BUSY_SHARE = 0.6
"""If no resource is busy for this share of the time, it is latency that bounds."""
NEARLY = 0.9
PRECEDENCE = Resource.TENSOR, Resource.MEMORY, Resource.L2, *PIPES
"""Of resources that are nearly equally busy, the first is named. No other tiling would relieve the first two."""


@dataclass(frozen=True)
class Part:
    """A loop or a line, and the microseconds for which it keeps each resource busy, over the whole launch."""

    loc: Location | None
    busy: Mapping[str, float]


@dataclass(frozen=True)
class LoopPart(Part):
    """Without the loops within it. The one without a `loc` is the code outside all loops."""

    iterations: float  # in an average block
    bound: str


@dataclass(frozen=True)
class Estimate:
    """How long a launch should take with L2 cold, and why.

    `bound` is the resource that limits it: one of the keys of `busy`, or "latency" if none is busy for most of the
    time, or "launch" if the kernel is over sooner than it is started.
    """

    microseconds: float
    bound: str
    card: str
    busy: Mapping[str, float]
    """The microseconds for which the launch needs each resource."""
    blocks: int
    multiprocessors: int
    blocks_per_multiprocessor: int
    loops: tuple[LoopPart, ...] = field(repr=False)
    lines: tuple[Part, ...] = field(repr=False)
    advice: tuple[Advice, ...] = field(repr=False)
    assumptions: tuple[Advice, ...] = field(repr=False)

    @property
    def waves(self) -> float:
        return self.blocks / (self.multiprocessors * self.blocks_per_multiprocessor)


@dataclass(frozen=True)
class Contents:
    """What a block keeps in its registers where they are fullest, and in shared memory. This needs no launch."""

    fullest_at: Location | None
    registers: tuple[Occupant, ...]
    launch_registers: int
    spill_bytes: int
    shared: tuple[Occupant, ...]


def contents(module: Module) -> Contents:
    peak = residency.pressure(module)
    return Contents(
        fullest_at=peak.at.loc if peak.at else None,
        registers=peak.tiles,
        launch_registers=residency.launch_registers(module, peak),
        spill_bytes=residency.spilled_registers(module, peak) * WORD,
        shared=residency.shared_occupants(module),
    )


@np.errstate(all="ignore")  # addresses may wrap, as they do on a GPU
def estimate(module: Module, launch: Launch) -> Estimate:
    """Of a module that has been through all passes."""
    if not launch.blocks:
        idle = dict.fromkeys(map(str, Resource), 0.0)
        return Estimate(0.0, LAUNCH, launch.card.name, idle, 0, launch.card.multiprocessors, 1, (), (), (), ())
    timing, card = Timing(module, launch), launch.card
    scale = timing.blocks / timing.busy / card.megahertz

    def busy(demand: Demand | Mapping[Resource, float]) -> dict[str, float]:
        """Latency is waited out by all the resident blocks at once."""
        times = {str(resource): float(np.mean(demand.get(resource, 0))) * scale for resource in Resource}
        times = {name: time if name == Resource.MEMORY else time * timing.slowdown for name, time in times.items()}
        return times | {str(Resource.LATENCY): times[Resource.LATENCY] / timing.resident}

    def bound(times: dict[str, float], alone: Cycles) -> str:
        most = max(times[each] for each in PRECEDENCE)
        busiest = str(next(each for each in PRECEDENCE if times[each] >= NEARLY * most))
        unshared = float(np.mean(alone)) * scale / timing.resident
        return busiest if times[busiest] >= BUSY_SHARE * unshared else str(Resource.LATENCY)

    by_line: dict[Location | None, Cost] = defaultdict(lambda: FREE)
    for op, cost in timing.spent.items():
        by_line[_line_of(op.loc)] += cost
    loops = [
        LoopPart(phase.loc, times, float(np.mean(phase.iterations)), bound(times, phase.cycles))
        for phase in timing.phases.values()
        for times in [busy(phase.demand)]
    ]
    running, whole = timing.cycles / card.megahertz, busy(timing.demand)
    limit = LAUNCH if running < card.launch_microseconds else bound(whole, timing.alone)
    return Estimate(
        microseconds=running + card.launch_microseconds,
        bound=limit,
        card=card.name,
        busy=whole,
        blocks=timing.blocks,
        multiprocessors=timing.multiprocessors,
        blocks_per_multiprocessor=timing.room,
        loops=tuple(loops),
        lines=tuple(Part(loc, busy(cost.cycles)) for loc, cost in by_line.items()),
        advice=tuple(advice_for(timing, limit)),
        assumptions=tuple(dict.fromkeys(Advice(op.loc, text) for op, text in timing.sample.guesses.items())),
    )


def _line_of(loc: Location | None) -> Location | None:
    """The same place without its columns."""
    return loc and Location(loc.file, loc.line, function=loc.function, caller=_line_of(loc.caller))
