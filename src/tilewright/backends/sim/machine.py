"""The state of a launch, and of its clusters, blocks, warpgroups and warps.

A register value is a 2-D array of lanes by elements. Either axis has length 1 where the value is
the same along it. Lanes that are switched off compute too, and nothing looks at their results.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.sim.clocks import LANES, Agents, Clock, Role
from tilewright.backends.sim.dependents import Primary
from tilewright.backends.sim.faults import Fault, Listing, Place, Wait, mention
from tilewright.backends.sim.ledger import Ledger
from tilewright.backends.sim.memory import AddressSpace, GlobalMemory, SharedMemory
from tilewright.backends.sim.phases import Mbarrier
from tilewright.backends.sim.records import Access, Sites
from tilewright.backends.sim.releases import PREVIOUS_LAUNCH, Mailboxes, Releases
from tilewright.backends.sim.tensor_maps import Tensor
from tilewright.backends.sim.timeline import Timeline
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.thread.kernel import Kernel

Coroutine = Iterator[Wait | None]
Step = Callable[["Warp"], Coroutine | None]
"""What a warp does for one operation. One that can block is a generator."""

LANE_IDS = np.arange(LANES)
_ALL_LANES = np.ones(LANES, bool)


def widened(value: Array, count: int) -> Array:
    """A register value with all its `count` elements."""
    return value if value.shape[1] == count else value.repeat(count, 1)


def spread(value: Array, count: int = 1) -> Array:
    """A register value with all its elements and all its lanes."""
    value = widened(value, count)
    return value if len(value) == LANES else value.repeat(LANES, 0)


@functools.cache
def _lane_of_each(count: int) -> Array:
    return LANE_IDS.repeat(count)


class Groups:
    """Asynchronous work that each lane commits in groups, and that finishes only when waited for."""

    def __init__(self) -> None:
        self.committed = np.zeros(LANES, np.int64)
        self.unfinished: list[tuple[Op, Array, Array, Callable[[Array], None]]] = []
        self.issued = 0

    def add(self, op: Op, lanes: Array, finish: Callable[[Array], None]) -> None:
        """`finish` is called with the lanes that have waited."""
        self.unfinished.append((op, lanes, self.committed, finish))

    def commit(self, lanes: Array) -> None:
        self.committed = self.committed + lanes

    def wait(self, lanes: Array, pending: int) -> None:
        horizon = np.where(lanes, self.committed - pending, 0)
        waiting, self.unfinished = self.unfinished, []
        for op, left, group, finish in waiting:
            if np.count_nonzero(due := left & (group < horizon)):
                finish(due)
                left = left & ~due
            if np.count_nonzero(left):
                self.unfinished.append((op, left, group, finish))


@dataclass(eq=False)
class Meeting:
    """One phase of a barrier: the warps that have come, and all that they knew."""

    op: Op
    clock: Clock
    warps: list["Warp"] = field(default_factory=list)
    over: bool = False

    def join(self, warp: "Warp") -> None:
        self.clock |= warp.timeline.release(warp.mask)
        self.warps.append(warp)


@dataclass(eq=False)
class Warpgroup:
    """Four warps that must execute the same warpgroup-wide operations."""

    agent: int
    warps: list["Warp"] = field(default_factory=list)
    script: list[tuple[Op, "Warp", tuple[int, ...]]] = field(default_factory=list)


class Warp:
    def __init__(self, block: "Block", index: int) -> None:
        launch = block.launch
        self.block, self.index = block, index
        self.values: list[Any] = []
        self.present = self.mask = _ALL_LANES  # `mask is present` while the warp is converged
        if (threads := launch.kernel.threads - index * LANES) < LANES:
            self.present = self.mask = threads > LANE_IDS

        self.coroutine: Coroutine = iter(())
        self.wait: Wait | None = None
        self.spinning: tuple[int, Op] | None = None  # the launch's version, and the loop that goes nowhere
        self.exited = False
        self.instructions = 0  # counted only in a kernel that asks for the time

        self.agent = launch.agents.of_warp(block.rank, index)
        self.place = Place(launch.listing, block.position, block.cluster.number, block.rank, index, self.agent)
        self.timeline = Timeline(self.place, self.present, launch.agents, launch.releases)
        self.inits = 0  # how many times it has initialised mbarriers

        self.copies, self.store_reads, self.store_writes = Groups(), Groups(), Groups()
        self.signalled_copies = 0  # how many an mbarrier will announce

        self.warpgroup = block.warpgroups[index // 4]
        self.warpgroup.warps.append(self)
        self.script_position = 0
        self.registers = launch.registers
        self.wgmmas = self.retired_wgmmas = 0
        self.wgmma_times: list[int] = []  # its timeline's, as it issued each
        self.wgmma_groups: list[int] = []  # the number of wgmmas at each commit
        self.left_operands: dict[Op, tuple[int, Array]] = {}  # each wgmma's last registers of A, after its number
        self.unfenced: dict[int, Array] | None = None  # by id, values written since the last wgmma.fence

    def __str__(self) -> str:
        return str(self.place)

    def error(self, op: Op, fault: Fault | str) -> TileCheckError:
        return self.place.error(op, fault)

    # ---- Lanes

    def require_converged(self) -> None:
        if self.mask is not self.present:
            lanes = np.flatnonzero(self.mask).tolist()
            raise Fault(f"divergence: the whole warp must execute this together, but only lanes {lanes} do")

    def require_whole(self) -> None:
        self.require_converged()
        if self.mask is not _ALL_LANES:
            raise Fault(f"this needs all 32 lanes, and the warp has only {self.mask.sum()}")

    def each(self, value: Array) -> list[Any]:
        """A scalar's value in each active lane."""
        return spread(value)[self.mask, 0].tolist()

    def common(self, value: Array) -> Any:
        """A scalar's value if the active lanes agree on it, and else None."""
        if len(value) == 1:
            return value.item()
        numbers = self.each(value)
        return numbers[0] if numbers.count(numbers[0]) == len(numbers) else None

    def uniform(self, value: Array, what: str) -> Any:
        number = self.common(value)
        if number is None:
            raise Fault(f"{what} must be the same in every lane, but is {self.each(value)}")
        return number

    def chosen(self, when: Array | None, count: int) -> Array | slice:
        """An index of the active ones among the lanes' `count` elements, flattened."""
        if when is None:
            return slice(None) if self.mask is _ALL_LANES else np.flatnonzero(self.mask.repeat(count))
        active = spread(when, count)
        if self.mask is not _ALL_LANES:
            active = active & self.mask[:, None]
        index = active.ravel().nonzero()[0]
        return slice(None) if index.size == active.size else index

    def lanes(self, when: Array | None) -> Array:
        """The mask of the active lanes in which `when` holds for any element."""
        return self.mask if when is None else self.mask & when.any(1)

    def threads(self, count: int, chosen: Array | slice) -> Array:
        """The agent of each chosen element."""
        return _lane_of_each(count)[chosen] + self.agent

    # ---- Order

    def access(self, site: int, size: int, units: Array, threads: Array | None, data: Array | None = None) -> Access:
        """An access that the threads carry out now."""
        return self.request(site, size, units, threads, None, self.timeline.now, data)

    def request(
        self,
        site: int,
        size: int,
        units: Array,
        threads: Array | None,
        agent: int | None,
        time: int,
        data: Array | None = None,
    ) -> Access:
        """An access that the threads ask for now, and that an asynchronous `agent` carries out at its `time`."""
        knowledge = self.timeline.knowledge
        if knowledge.private:
            knowledge = knowledge.among(self.mask)
        return Access(self.place, knowledge, site, size, units, threads, agent, time, data)

    def visit(self, block: "Block", op: Op) -> None:
        """Notes that `op` reaches into a block's shared memory, so that the block must not have exited."""
        if block is not self.block:
            block.visits[self] = (self.timeline.now, op)

    def follow_script(self, op: Op, *operands: int) -> None:
        """Checks that the other warps of the warpgroup execute `op` here too, on the same operands."""
        self.require_whole()
        if len(self.warpgroup.warps) < 4:
            raise Fault(f"this needs a warpgroup of four warps, and has {len(self.warpgroup.warps)}")
        script = self.warpgroup.script
        if self.script_position == len(script):
            script.append((op, self, operands))
        theirs, leader, their_operands = script[self.script_position]
        self.script_position += 1
        if theirs is not op:
            raise Fault(f"divergence within a warpgroup: here warp {leader.index} executed {mention(theirs)}")
        if operands != their_operands:
            ours, others = (", ".join(map(hex, numbers)) for numbers in (operands, their_operands))
            raise Fault(f"a warpgroup must agree on its operands: here {ours}, in warp {leader.index} {others}")


class Block:
    def __init__(self, cluster: "Cluster", rank: int, position: Grid) -> None:
        self.cluster, self.rank, self.position = cluster, rank, position
        self.launch = launch = cluster.launch
        agents = launch.agents
        self.shared = SharedMemory(launch.kernel.shared_bytes, rank, launch.granule, agents, launch.sites)
        self.memory = GlobalMemory(launch.space, launch.ledger)
        self.barriers: dict[int, Meeting] = {}
        self.mbarriers: dict[int, Mbarrier] = {}
        self.visits: dict[Warp, tuple[int, Op]] = {}  # the last arrival by each warp of another block
        self.spare_registers = 0
        self.warpgroups = [Warpgroup(agents.of_warp(rank, first) + Role.WGMMAS) for first in range(0, agents.warps, 4)]
        self.warps = [Warp(self, index) for index in range(agents.warps)]
        self.exited = False


class Cluster:
    def __init__(self, launch: "Launch", number: int, positions: list[Grid]) -> None:
        self.launch, self.number = launch, number
        self.mailboxes = Mailboxes()  # of its shared memory
        self.meeting: Meeting | None = None
        self.blocks = [Block(self, rank, position) for rank, position in enumerate(positions)]
        self.running = len(positions) * launch.agents.warps

    def peer(self, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise Fault(f"there is no rank {rank} in a cluster of {len(self.blocks)}")
        if self.blocks[rank].exited:
            raise Fault(f"exited peer: the block of rank {rank} has already exited")
        return self.blocks[rank]


@dataclass(eq=False)
class Launch:
    """What all the blocks of a grid share."""

    kernel: Kernel
    listing: Listing
    sites: Sites
    agents: Agents
    granule: int  # the smallest access to shared memory
    registers: int  # that a thread starts with
    grid: Grid
    arguments: list[Array]
    space: AddressSpace
    tensors: list[Tensor]

    def __post_init__(self) -> None:
        self.beginning = self.agents.beginning
        self.releases = Releases(self.beginning)
        self.mailboxes = Mailboxes()  # of global memory
        self.ledger = Ledger(self.agents, self.sites, self.releases, self.space.name)
        self.sequential_fences = 0  # the releases that are `fence.sc`s, which all have one order
        self.has_dependents = False  # whether it has let the next launch start
        self.grid_arrivals = 0
        self.grid_releases = 0  # at the grid's barrier so far
        self.grid_message = 0  # those up to its last complete phase
        self.in_flight: list[tuple[Warp, Op, Callable[[], None]]] = []
        self.invariants: dict[int, list[Any]] = {}  # by warp index, the values that every block shares
        self.version = 0  # rises whenever memory or a variable changes
        self.polls = 0

    def overlap(self, primary: Primary) -> None:
        """Makes this the programmatic dependent of another launch."""
        self.ledger.primary = primary
        self.mailboxes.write(primary.flags, PREVIOUS_LAUNCH, kept=0)

    def later(self, warp: Warp, op: Op, land: Callable[[], None]) -> None:
        """Leaves it to the scheduler when asynchronous work lands."""
        self.in_flight.append((warp, op, land))
