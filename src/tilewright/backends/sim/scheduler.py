"""Running a grid: warps take turns in a seeded random order, and asynchronous work lands late."""

import itertools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import Grid
from tilewright.backends.sim import exits
from tilewright.backends.sim.clocks import LANES, Agents
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import Cluster, Warp
from tilewright.backends.sim.memory import AddressSpace
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array

if TYPE_CHECKING:
    from tilewright.backends.sim.program import Program
    from tilewright.backends.sim.tensor_maps import Tensor

EARLY_LANDINGS = 0.3  # the chance, after each round of turns, that some work lands before it is needed
PATIENCE = 8  # polls for each running warp, before more blocks start
MOST_REPORTED = 24


class Launch:
    """Clusters run one after another, unless they are `resident` or keep polling memory."""

    def __init__(
        self,
        program: "Program",
        grid: Grid,
        arguments: list[Array],
        space: AddressSpace,
        tensors: list["Tensor"],
        seed: int,
    ) -> None:
        self.program, self.kernel, self.grid = program, program.kernel, grid
        self.arguments, self.space, self.tensors = arguments, space, tensors
        self.agents = Agents(self.kernel.cluster, -(-self.kernel.threads // LANES), program.mbarriers)
        self.registers = program.registers
        self.random = random.Random(seed)
        self.unstarted = ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))
        self.warps: list[Warp] = []
        self.in_flight: list[tuple[Warp, Op, Callable[[], None]]] = []
        self.invariants: dict[int, list[Any]] = {}  # by warp index, the values that every block shares
        self.version = 0  # rises whenever memory or a variable changes
        self.polls = 0
        self.grid_arrivals = 0

    def later(self, warp: Warp, op: Op, land: Callable[[], None]) -> None:
        self.in_flight.append((warp, op, land))

    def run(self) -> None:
        if self.kernel.persistent or self.kernel.cooperative:
            self._start(None)
        while self.warps or self._start(1):
            moved = self._round()
            if self.in_flight:
                if not moved or self.random.random() < EARLY_LANDINGS:
                    self._land()
            elif self.warps and (not moved or self._only_spins()) and not (moved and self._start(1)):
                raise self._deadlock()
            if self.polls > PATIENCE * len(self.warps):
                self.polls = 0
                self._start(len(self.warps) // self.agents.warps)

    def _start(self, clusters: int | None) -> bool:
        """Starts that many more clusters, or all. Returns whether any was left."""
        size = self.kernel.cluster
        positions = list(itertools.islice(self.unstarted, clusters and clusters * size))
        for first in range(0, len(positions), size):
            for block in Cluster(self, positions[first : first + size]).blocks:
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
                    exits.leave(warp)
        return moved

    def _land(self) -> None:
        warp, op, land = self.in_flight.pop(self.random.randrange(len(self.in_flight)))
        try:
            land()
        except Fault as fault:
            raise warp.error(op, fault) from None

    def _only_spins(self) -> bool:
        """Whether the warps that are not blocked only repeat a loop that changes nothing."""
        return any(warp.spinning for warp in self.warps) and all(
            (warp.spinning and warp.spinning[0] == self.version) or (warp.wait and not warp.wait.over())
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
            f"    at {op.loc or self.kernel.name}: {self.program.cite(op)}"
            for (position, op, reason), warps in stuck.items()
        ]
        if len(lines) > MOST_REPORTED:
            lines[MOST_REPORTED:] = [f"  and {len(lines) - MOST_REPORTED} more"]
        (_, first, _), *_ = stuck
        return TileCheckError("\n".join(["deadlock: no warp can go on", *lines]), first.loc)
