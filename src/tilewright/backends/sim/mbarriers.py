"""Rules for mbarriers, the barriers in shared memory that count arrivals and bytes."""

from collections import Counter

import numpy as np

from tilewright.backends.sim.clocks import Role
from tilewright.backends.sim.faults import Fault, Wait, mention
from tilewright.backends.sim.machine import Block, Coroutine, Step, Warp, spread
from tilewright.backends.sim.phases import MOST_COUNT, Mbarrier
from tilewright.backends.sim.program import MOST_MBARRIERS, Program, rules
from tilewright.backends.sim.records import made_at
from tilewright.backends.sim.releases import Reach
from tilewright.core.modes import MemoryOrder
from tilewright.core.target import Feature
from tilewright.ir.nodes import Op
from tilewright.thread import ops


def find(warp: Warp, address: int, block: Block | None = None) -> Mbarrier:
    """The mbarrier at an address of the warp's own block, or at the same offset in another."""
    block, offset = block or warp.block, address - warp.block.shared.base
    mbarrier, shared = block.mbarriers.get(offset), block.shared
    if mbarrier is None:
        raise Fault(f"no mbarrier has been initialised at shared offset {offset} of block {block.position}")
    for last in shared.written[offset // shared.granule : (offset + 8) // shared.granule].tolist():
        if not made_at(last, mbarrier.site):
            raise Fault(f"{mbarrier} has been overwritten by {mention(shared.sites[last])}")
    if warp.place not in mbarrier.users:
        threads = warp.threads(1, warp.chosen(None, 1))
        shared.check_read(warp.access(0, 8, np.full(threads.size, offset // 8), threads))
        mbarrier.users.add(warp.place)
    return mbarrier


def _new(block: Block, offset: int) -> Mbarrier:
    if len(block.mbarriers) == MOST_MBARRIERS:
        raise Fault(f"the simulator has room for {MOST_MBARRIERS} mbarriers in a block")
    launch = block.launch
    rank = f" of rank {block.rank}" if launch.kernel.cluster > 1 else ""
    agent = launch.agents.of_mbarrier(block.rank, len(block.mbarriers))
    return Mbarrier(f"the mbarrier at shared offset {offset}{rank}", agent, launch.beginning)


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
        warp.inits += 1
        agent, time = warp.agent + Role.INITS, warp.inits
        block.shared.write(warp.request(site, 8, units, warp.threads(1, warp.chosen(None, 1)), agent, time, opaque))
        warp.timeline.advance(agent, time, warp.mask)
        for offset in (units * 8).tolist():
            if offset not in block.mbarriers:
                block.mbarriers[offset] = _new(block, offset)
            block.mbarriers[offset].initialise(op.count, site)

    return step


@rules(ops.MbarrierArrive)
def arrive(program: Program, op: ops.MbarrierArrive) -> Step:
    program.require(program.target.has_async_copy, op)
    if op.expect or op.rank is not None:
        program.require(program.target.has(Feature.TMA), op, "arrival with a byte count or a rank")
    operands = program.reader(op.barrier, op.when, op.rank)

    def step(warp: Warp) -> None:
        addresses, when, ranks = operands(warp.values)
        lanes, own = warp.mask if when is None else warp.mask & when[:, 0], warp.block
        if not (count := np.count_nonzero(lanes)):
            return
        targets = [own.rank] * count if ranks is None else spread(ranks)[lanes, 0].tolist()
        for (address, rank), times in Counter(zip(spread(addresses)[lanes, 0].tolist(), targets)).items():
            block = own.cluster.peer(rank)
            warp.visit(block, op)
            signal = warp.timeline.arrive(MemoryOrder.RELEASE, Reach.BLOCK, lanes, remote=block is not own)
            find(warp, address, block).arrive(signal, times, op.expect)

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
    mbarrier.waiters[warp.place] = (op, warp.timeline.now)
    warp.timeline.depart(mbarrier.completed, MemoryOrder.ACQUIRE, Reach.BLOCK, warp.mask)
