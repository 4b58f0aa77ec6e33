"""Barriers in shared memory, which count arrivals and bytes."""

from collections import Counter

import numpy as np

from tilewright.backends.sim.clocks import SEEN, Role, advanced
from tilewright.backends.sim.faults import Fault, Wait, mention
from tilewright.backends.sim.machine import Block, Coroutine, Warp, spread
from tilewright.backends.sim.program import MOST_MBARRIERS, Program, Step, rules
from tilewright.backends.sim.shadow import made_at
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.thread import ops

MOST_COUNT = (1 << 20) - 1  # of arrivals, and of bytes


class Mbarrier:
    """It is also an agent, whose time is its number of completed phases. TMA loads are its accesses."""

    def __init__(self, block: Block, offset: int, agent: int) -> None:
        self.block, self.offset, self.agent = block, offset, agent
        self.time = 0
        self.gathered = self.completed = block.cluster.beginning  # the clocks of this phase and the last
        self.loads_in_flight = 0
        self.last_load: tuple[Warp, Op, int] | None = None  # with the time at which it landed

    def __str__(self) -> str:
        rank = f" of rank {self.block.rank}" if len(self.block.cluster.blocks) > 1 else ""
        return f"the mbarrier at shared offset {self.offset}{rank}"

    def initialise(self, count: int, site: int) -> None:
        self.count = self.missing = count
        self.site = site
        self.phase = self.bytes = 0
        self.users: set[Warp] = set()  # that are known to come after the initialisation
        self.waiters: dict[Warp, tuple[Op, int, int]] = {}  # that passed in this phase, when, and their next wgmma

    def state(self) -> str:
        if self.bytes < 0:
            balance = f"has received {-self.bytes} bytes more than expected"
        else:
            balance = f"{self.bytes} bytes"
        return f"phase {self.phase} of {self}, which lacks {self.missing} of {self.count} arrivals and {balance}"

    def arrive(self, clock: Array, times: int, expect: int = 0) -> None:
        self.gathered = np.maximum(self.gathered, clock)
        for _ in range(times):
            if not self.missing:
                raise Fault(f"one arrival too many in {self.state()}")
            self.missing -= 1
            self.expect(expect)

    def expect(self, count: int) -> None:
        """Changes the number of bytes outstanding."""
        self.bytes += count
        if abs(self.bytes) > MOST_COUNT:
            raise Fault(f"byte count: {self} cannot count {self.bytes} bytes")
        if not self.missing and self.bytes < 0:
            raise Fault(f"byte count: every arrival has come in {self.state()}")
        if not self.missing and not self.bytes:
            self._complete()

    def _complete(self) -> None:
        seen = self.gathered[SEEN]
        for warp, (op, time, wgmma) in self.waiters.items():
            if seen[warp.agent + Role.READS] < time and seen[warp.warpgroup.agent] < wgmma:
                raise Fault(
                    f"phase overrun: phase {self.phase} of {self} can complete before {warp} has seen the "
                    f"phase before it ({mention(op)}), and that warp would then miss it"
                )
        self.waiters.clear()
        self.phase, self.time, self.missing = self.phase + 1, self.time + 1, self.count
        self.completed = advanced(self.gathered, self.agent, self.time)

    def check_settled(self, seen: Array) -> None:
        """At the block's exit, where its warps together know `seen`."""
        if self.last_load is not None:
            warp, op, time = self.last_load
            if self.loads_in_flight or seen[self.agent] < time:
                raise warp.error(
                    op, f"block {self.block.position} exits without waiting for this TMA load: {self.state()}"
                )


def find(warp: Warp, address: int, block: Block | None = None) -> Mbarrier:
    """The mbarrier at an address of the warp's own block, or at the same offset in another."""
    block, offset = block or warp.block, address - warp.block.shared.base
    mbarrier, shared = block.mbarriers.get(offset), block.shared
    if mbarrier is None:
        raise Fault(f"no mbarrier has been initialised at shared offset {offset} of block {block.position}")
    for last in shared.written[offset // shared.granule : (offset + 8) // shared.granule].tolist():
        if not made_at(last, mbarrier.site):
            raise Fault(f"{mbarrier} has been overwritten by {mention(shared.sites[last])}")
    if warp not in mbarrier.users:
        threads = warp.threads(1, warp.chosen(None, 1))
        shared.check_read(warp.access(0, 8, np.full(threads.size, offset // 8), threads))
        mbarrier.users.add(warp)
    return mbarrier


@rules(ops.MbarrierInit)
def initialise(program: Program, op: ops.MbarrierInit) -> Step:
    program.require(program.target.has_async_copy, op)
    program.require(0 < op.count <= MOST_COUNT, op, f"mbarrier that counts {op.count} arrivals")
    program.mbarriers = MOST_MBARRIERS
    address, site = program.slot(op.barrier), program.site(op, shared_size=8)

    def step(warp: Warp) -> None:
        block = warp.block
        units = block.shared.units(np.array(warp.each(warp.values[address])), 8)
        opaque = np.full(units.size, op.count, np.int64).view(np.uint64) | 0xFFFF_FFFF_FFF0_0000
        block.shared.write(warp.access(site, 8, units, warp.threads(1, warp.chosen(None, 1)), opaque))
        for offset in (units * 8).tolist():
            if offset not in block.mbarriers:
                if len(block.mbarriers) == MOST_MBARRIERS:
                    raise Fault(f"the simulator has room for {MOST_MBARRIERS} mbarriers in a block")
                agent = block.launch.agents.of_mbarrier(block.rank, len(block.mbarriers))
                block.mbarriers[offset] = Mbarrier(block, offset, agent)
            block.mbarriers[offset].initialise(op.count, site)

    return step


@rules(ops.MbarrierArrive)
def arrive(program: Program, op: ops.MbarrierArrive) -> Step:
    program.require(program.target.has_async_copy, op)
    if op.expect or op.rank is not None:
        program.require(program.target.has_hopper, op, "arrival with a byte count or a rank")
    operands = program.reader(op.barrier, op.when, op.rank)

    def step(warp: Warp) -> None:
        addresses, when, ranks = operands(warp.values)
        lanes, own = warp.mask if when is None else warp.mask & when[:, 0], warp.block
        if not (count := np.count_nonzero(lanes)):
            return
        targets = [own.rank] * count if ranks is None else spread(ranks)[lanes, 0].tolist()
        time, clock = warp.now, warp.release(lanes)
        for (address, rank), times in Counter(zip(spread(addresses)[lanes, 0].tolist(), targets)).items():
            block = own.cluster.peer(rank)
            if block is not own:
                block.visits[warp] = (time, op)
            find(warp, address, block).arrive(clock, times, op.expect)

    return step


@rules(ops.MbarrierWait)
def wait(program: Program, op: ops.MbarrierWait) -> Step:
    program.require(program.target.has_async_copy, op)
    operands = program.reader(op.barrier, op.parity)

    def step(warp: Warp) -> Coroutine:
        for address, parity in dict.fromkeys(zip(*map(warp.each, operands(warp.values)))):
            if parity not in (0, 1):
                raise Fault(f"a parity is 0 or 1, not {parity}")
            yield from _await_phase(warp, op, find(warp, address), parity)

    return step


def _await_phase(warp: Warp, op: Op, mbarrier: Mbarrier, parity: int) -> Coroutine:
    if (phase := mbarrier.phase) % 2 == parity:
        yield Wait(op, lambda: mbarrier.phase != phase, mbarrier.state)
        if mbarrier.phase != phase + 1:
            raise Fault(f"phase overrun: {mbarrier} completed two phases during this wait, which would miss them")
    mbarrier.waiters[warp] = (op, warp.now, warp.wgmmas + 1)
    warp.acquire(mbarrier.completed)
