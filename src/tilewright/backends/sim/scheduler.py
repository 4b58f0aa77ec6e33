"""Running a grid: warps take turns in a seeded random order, and asynchronous work lands late."""

import itertools
import random

from tilewright.backends.base import Grid
from tilewright.backends.sim.exits import leave
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import Cluster, Launch, Warp
from tilewright.backends.sim.program import Program
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Op

EARLY_LANDINGS = 0.3  # the chance, after each round of turns, that some work lands before it is needed
PATIENCE = 8  # polls for each running warp, before more blocks start
MOST_REPORTED = 24


class Scheduler:
    """Clusters run one after another, unless they are `resident` or keep polling memory."""

    def __init__(self, program: Program, launch: Launch, seed: int) -> None:
        self.program, self.launch, self.kernel = program, launch, launch.kernel
        self.random = random.Random(seed)
        width, height, depth = launch.grid
        self.unstarted = ((x, y, z) for z in range(depth) for y in range(height) for x in range(width))
        self.cluster_numbers = itertools.count()
        self.warps: list[Warp] = []

    def run(self) -> None:
        if self.kernel.persistent or self.kernel.cooperative:
            self._start(None)
        while self.warps or self._start(1):
            moved = self._round()
            if self.launch.in_flight:
                if not moved or self.random.random() < EARLY_LANDINGS:
                    self._land()
            elif self.warps and (not moved or self._only_spins()) and not (moved and self._start(1)):
                raise self._deadlock()
            if self.launch.polls > PATIENCE * len(self.warps):
                self.launch.polls = 0
                self._start(len(self.warps) // self.launch.agents.warps)
        self.launch.ledger.check()

    def _start(self, clusters: int | None) -> bool:
        """Starts that many more clusters, or all. Returns whether any was left."""
        size = self.kernel.cluster
        positions = list(itertools.islice(self.unstarted, clusters and clusters * size))
        for first in range(0, len(positions), size):
            cluster = Cluster(self.launch, next(self.cluster_numbers), positions[first : first + size])
            for block in cluster.blocks:
                for warp in block.warps:
                    warp.coroutine = self.program.start(warp)
                self.warps += block.warps
        return bool(positions)

    def _round(self) -> bool:
        """Lets every warp run until it blocks. Returns whether any could."""
        self.random.shuffle(self.warps)
        moved = False
        for warp in list(self.warps):
            if warp.wait is None or warp.wait.over():
                moved = True
                try:
                    warp.wait = next(warp.coroutine)
                except StopIteration:
                    self.warps.remove(warp)
                    leave(warp)
        return moved

    def _land(self) -> None:
        warp, op, land = self.launch.in_flight.pop(self.random.randrange(len(self.launch.in_flight)))
        try:
            land()
        except Fault as fault:
            raise warp.error(op, fault) from None

    def _only_spins(self) -> bool:
        """Whether the warps that are not blocked only repeat a loop that changes nothing."""
        return any(warp.spinning for warp in self.warps) and all(
            (warp.spinning and warp.spinning[0] == self.launch.version) or (warp.wait and not warp.wait.over())
            for warp in self.warps
        )

    def _deadlock(self) -> TileCheckError:
        stuck: dict[tuple[Grid, Op, str], list[int]] = {}
        for warp in sorted(self.warps, key=lambda warp: (warp.block.position[::-1], warp.index)):
            if warp.spinning:
                op, reason = warp.spinning[1], "repeating a loop in which nothing changes"
            else:
                assert warp.wait is not None
                op, reason = warp.wait.op, f"waiting for {warp.wait.reason()}"
            stuck.setdefault((warp.block.position, op, reason), []).append(warp.index)
        lines = [
            f"  warps {warps} of block {position} are {reason}\n"
            f"    at {op.loc or self.kernel.name}: {self.launch.listing.cite(op)}"
            for (position, op, reason), warps in stuck.items()
        ]
        if len(lines) > MOST_REPORTED:
            lines[MOST_REPORTED:] = [f"  and {len(lines) - MOST_REPORTED} more"]
        (_, first, _), *_ = stuck
        return TileCheckError("\n".join(["deadlock: no warp can go on", *lines]), first.loc)
