"""Rules for the operations of `thread.simt`."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.backends.sim.clocks import LANES, NEVER
from tilewright.backends.sim.faults import Fault, Wait
from tilewright.backends.sim.machine import LANE_IDS, Block, Cluster, Coroutine, Meeting, Step, Warp, spread
from tilewright.backends.sim.mbarriers import find
from tilewright.backends.sim.memory import RANK_SHIFT
from tilewright.backends.sim.phases import MOST_COUNT, Mbarrier
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.records import unit_type
from tilewright.backends.sim.releases import Reach
from tilewright.backends.sim.shadow import POISON
from tilewright.backends.sim.timeline import Signal
from tilewright.core.dtypes import bool_, int32
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.modes import MemoryOrder
from tilewright.core.target import Feature
from tilewright.ir.nodes import Op, Value
from tilewright.ir.numerics import Array
from tilewright.thread import ops, simt

_cycles = itertools.count(0, 100)  # Time passes by being looked at.


def _step_of(program: Program, op: Op, plainer: Op) -> Step:
    """The step of a plainer operation, which stands in for a part of `op`."""
    plainer.loc = op.loc
    return rules[plainer](program, plainer)


def _by_number(
    program: Program, op: Op, operand: Value, what: str, allowed: range, plainer: Callable[[int], Op]
) -> Step:
    """The step of the plainer operation that has, as a constant, the number that `operand` turns out to be."""
    step_for, slot = functools.cache(lambda number: _step_of(program, op, plainer(number))), program.slot(operand)
    step_for(allowed[0])  # so that the program knows of its operands and its accesses before any warp starts

    def step(warp: Warp) -> Coroutine | None:
        if (number := warp.uniform(warp.values[slot], what)) not in allowed:
            raise Fault(f"{what} cannot be {number}")
        return step_for(number)(warp)

    return step


@rules(simt.Ptx, simt.Call)
def foreign(program: Program, op: simt.Ptx | simt.Call) -> Step:
    """All that `sim.ptx` has left of foreign code is what it does not model."""

    def step(warp: Warp) -> NoReturn:
        what = op.code if isinstance(op, simt.Ptx) else op.function
        raise TileUnsupportedFeatureError(f"the simulator cannot run the foreign code `{what}`; a GPU can", op.loc)

    return step


# ---- Parts of a warp


def _members(warp: Warp, masks: Array) -> Array:
    """For each lane, the lanes that its mask names and the warp has. Those of an active lane must be active."""
    named = (spread(masks).astype(np.int64) >> LANE_IDS & 1).astype(bool) & warp.present
    if (outsiders := warp.mask & ~named.diagonal()).any():
        raise Fault(f"divergence: lanes {np.flatnonzero(outsiders).tolist()} execute this, but are not in its mask")
    if (absent := named[warp.mask].any(0) & ~warp.mask).any():
        raise Fault(f"divergence: the mask names lanes {np.flatnonzero(absent).tolist()}, which do not execute this")
    return named


def _source_lanes(mode: str, operand: Array, width: int) -> Array:
    first = LANE_IDS & -width
    if mode == "idx":
        return first | operand & (width - 1)
    operand = operand & (LANES - 1)
    wanted = {"up": LANE_IDS - operand, "down": LANE_IDS + operand, "bfly": LANE_IDS ^ operand}[mode]
    return np.where(wanted >= first if mode == "up" else wanted < first + width, wanted, LANE_IDS)


@rules(simt.LaneShuffle)
def lane_shuffle(program: Program, op: simt.LaneShuffle) -> Step:
    """What is read from a lane that takes no part is undefined, so it is poison."""
    operands, out = program.reader(op.source, op.lane, op.mask), program.slot(op.result)

    def step(warp: Warp) -> None:
        source, operand, masks = operands(warp.values)
        members, lanes = _members(warp, masks), _source_lanes(op.mode, spread(operand)[:, 0], op.width)
        warp.values[out] = result = spread(source).take(lanes, 0)
        result.view(np.uint8)[~members[LANE_IDS, lanes]] = 1 if op.source.dtype is bool_ else POISON

    return step


@rules(simt.Ballot)
def ballot(program: Program, op: simt.Ballot) -> Step:
    operands, out = program.reader(op.predicate, op.mask), program.slot(op.result)

    def step(warp: Warp) -> None:
        predicate, masks = operands(warp.values)
        ayes = _members(warp, masks) & spread(predicate)[:, 0]
        warp.values[out] = np.packbits(ayes, axis=1, bitorder="little").view(np.int32)

    return step


@rules(simt.LaneSync)
def lane_sync(program: Program, op: simt.LaneSync) -> Step:
    mask = program.slot(op.mask)

    def step(warp: Warp) -> None:
        for group in np.unique(_members(warp, warp.values[mask])[warp.mask], axis=0):
            warp.timeline.synchronise(group)

    return step


# ---- Blocks and clusters


@dataclass
class _ClusterPhase:
    """One phase of a cluster's barrier: what has been released, and the agents of the warps that have come."""

    signal: Signal
    come: set[int] = field(default_factory=set)


_tallies: WeakKeyDictionary[Meeting, int] = WeakKeyDictionary()
_cluster_phases: WeakKeyDictionary[Cluster, dict[int, _ClusterPhase]] = WeakKeyDictionary()
_cluster_halves: WeakKeyDictionary[Warp, int] = WeakKeyDictionary()
"""How many arrivals at the cluster's barrier, and waits for it, a warp has made."""


@rules(simt.BarrierCount)
def barrier_count(program: Program, op: simt.BarrierCount) -> Step:
    barrier = ops.Barrier(op.id, op.threads)
    meet, operands, out = _step_of(program, op, barrier), program.reader(op.id, op.predicate), program.slot(op.result)

    def step(warp: Warp) -> Coroutine:
        number, predicate = operands(warp.values)
        first = Meeting(barrier, warp.block.launch.beginning)
        meeting = warp.block.barriers.setdefault(warp.uniform(number, "a barrier's id"), first)
        _tallies[meeting] = _tallies.get(meeting, 0) + sum(warp.each(predicate))
        yield from meet(warp) or ()
        warp.values[out] = np.array([[_tallies[meeting]]], np.int32)

    return step


@rules(simt.BarrierAmong)
def barrier_among(program: Program, op: simt.BarrierAmong) -> Step:
    whole_warps = range(LANES, program.kernel.threads + LANES, LANES)
    barrier = functools.partial(ops.Barrier, op.id, wait=op.wait)
    return _by_number(program, op, op.threads, "the number of threads at a barrier", whole_warps, barrier)


def _next_half(warp: Warp, waits: bool) -> _ClusterPhase:
    warp.require_converged()
    cluster, (phase, has_arrived) = warp.block.cluster, divmod(_cluster_halves.get(warp, 0), 2)
    if has_arrived != waits:
        raise Fault("arrivals at the cluster's barrier and waits for it must alternate, from an arrival")
    _cluster_halves[warp] = 2 * phase + has_arrived + 1
    return _cluster_phases.setdefault(cluster, {}).setdefault(phase, _ClusterPhase(Signal(cluster.launch.beginning)))


@rules(simt.ClusterArrive)
def cluster_arrive(program: Program, op: simt.ClusterArrive) -> Step:
    """A relaxed arrival publishes only what a fence before it has released."""
    program.require(program.target.has(Feature.CLUSTERS), op)
    order = MemoryOrder.RELEASE if op.releases else MemoryOrder.RELAXED

    def step(warp: Warp) -> None:
        phase = _next_half(warp, waits=False)
        phase.come.add(warp.agent)
        phase.signal |= warp.timeline.arrive(order, Reach.CLUSTER, warp.mask, remote=False)

    return step


@rules(simt.ClusterWait)
def cluster_wait(program: Program, op: simt.ClusterWait) -> Step:
    """As on the hardware, warps that have exited count as present."""
    program.require(program.target.has(Feature.CLUSTERS), op)

    def step(warp: Warp) -> Coroutine:
        phase = _next_half(warp, waits=True)
        warps = [other for block in warp.block.cluster.blocks for other in block.warps]

        def missing() -> int:
            return sum(not other.exited and other.agent not in phase.come for other in warps)

        yield Wait(op, lambda: not missing(), lambda: f"the cluster's barrier, which lacks {missing()} warps")
        warp.timeline.depart(phase.signal, MemoryOrder.ACQUIRE, Reach.CLUSTER, warp.mask)

    return step


@rules(simt.MapShared)
def map_shared(program: Program, op: simt.MapShared) -> Step:
    program.require(program.target.has(Feature.CLUSTERS), op)
    operands, out = program.reader(op.address, op.rank), program.slot(op.result)

    def step(warp: Warp) -> None:
        address, rank = operands(warp.values)
        warp.values[out] = address & ((1 << RANK_SHIFT) - 1) | rank << RANK_SHIFT

    return step


# ---- mbarriers


def _mbarrier(warp: Warp, op: Op, address: int, remote: bool) -> tuple[Block, Mbarrier]:
    block = warp.block.cluster.peer(address >> RANK_SHIFT) if remote else warp.block
    warp.visit(block, op)
    return block, find(warp, address - block.shared.base + warp.block.shared.base, block)


@rules(simt.MbarrierSetup)
def mbarrier_setup(program: Program, op: simt.MbarrierSetup) -> Step:
    counts, initialise = range(1, MOST_COUNT + 1), functools.partial(ops.MbarrierInit, op.barrier)
    return _by_number(program, op, op.count, "an mbarrier's count", counts, initialise)


@rules(simt.MbarrierSignal)
def mbarrier_signal(program: Program, op: simt.MbarrierSignal) -> Step:
    """The state is the number of the phase."""
    plain = not (op.count or op.expect or op.remote)
    program.require(program.target.has_async_copy if plain else program.target.has(Feature.TMA), op)
    operands, results = program.reader(op.barrier, op.count, op.expect), program.slots_of(op.results)

    def step(warp: Warp) -> None:
        addresses, counts, expected = operands(warp.values)
        lanes = np.flatnonzero(warp.mask)
        targets = [_mbarrier(warp, op, address, op.remote) for address in warp.each(addresses)]
        arrivals = itertools.repeat(1) if counts is None else warp.each(counts)
        sizes = itertools.repeat(0) if expected is None else warp.each(expected)
        arrive = functools.cache(functools.partial(warp.timeline.arrive, op.order, Reach.of(op.scope), warp.mask))
        states = np.zeros((LANES, 1), np.uint64)
        for lane, (block, mbarrier), count, size in zip(lanes, targets, arrivals, sizes):
            if not 0 < count <= mbarrier.count:
                raise Fault(f"{count} arrivals at once cannot count in {mbarrier.state()}")
            states[lane] = mbarrier.phase
            mbarrier.count -= count * op.drop
            mbarrier.arrive(arrive(block is not warp.block), count, size)
        warp.block.launch.version += 1
        for slot in results:
            warp.values[slot] = states

    return step


@rules(simt.MbarrierTransact)
def mbarrier_transact(program: Program, op: simt.MbarrierTransact) -> Step:
    program.require(program.target.has(Feature.TMA), op)
    operands = program.reader(op.barrier, op.bytes)

    def step(warp: Warp) -> None:
        for address, size in zip(*map(warp.each, operands(warp.values))):
            _, mbarrier = _mbarrier(warp, op, address, op.remote)
            mbarrier.expect(-size if op.complete else size)
        warp.block.launch.version += 1

    return step


@rules(simt.MbarrierTest)
def mbarrier_test(program: Program, op: simt.MbarrierTest) -> Step:
    program.require(program.target.has_async_copy, op)
    operands, out = program.reader(op.barrier, op.phase), program.slot(op.result)

    def is_over(warp: Warp, address: int, phase: int) -> bool:
        if op.phase.dtype is int32 and phase not in (0, 1):
            raise Fault(f"a parity is 0 or 1, not {phase}")
        mbarrier = find(warp, address)
        return mbarrier.phase % 2 != phase % 2

    def step(warp: Warp) -> None:
        addresses, phases = (spread(value)[:, 0] for value in operands(warp.values))
        warp.values[out] = result = np.zeros((LANES, 1), bool)
        for address, phase in dict.fromkeys(zip(addresses[warp.mask].tolist(), phases[warp.mask].tolist())):
            if is_over(warp, address, phase):
                askers = warp.mask & (addresses == address) & (phases == phase)
                result[askers] = True
                warp.timeline.depart(find(warp, address).completed, op.order, Reach.of(op.scope), askers)

    return step


# ---- Asynchronous copies


@rules(simt.TensorMulticast)
def tensor_multicast(program: Program, op: simt.TensorMulticast) -> Step:
    load = functools.partial(ops.TensorLoad, op.map, op.coordinates, op.shared, op.barrier)
    return _by_number(program, op, op.blocks, "the mask of a multicast", range(1, 1 << 16), load)


@rules(simt.TensorMapAddress)
def tensor_map_address(program: Program, op: simt.TensorMapAddress) -> Step:
    """Descriptors have no bytes here, so the address is one that nothing can be read at."""
    return _giving(program, op, lambda: 128 * op.map)


@rules(simt.AsyncStore)
def async_store(program: Program, op: simt.AsyncStore) -> Step:
    program.require(program.target.has(Feature.CLUSTERS), op)
    size = 4 * op.words.size
    operands, site = program.reader(op.address, op.words, op.barrier), program.site(op, shared_size=size)

    def issue(warp: Warp, lane: int, address: int, data: Array, block: Block, mbarrier: Mbarrier) -> None:
        units, threads = block.shared.units(np.array([address]), size), np.array([warp.agent + lane])
        write = warp.request(site, size, units, threads, mbarrier.agent, NEVER, data)
        block.shared.write(write)

        def land() -> None:
            write.time = mbarrier.time + 1
            block.shared.restamp(write)
            mbarrier.expect(-size)
            block.launch.version += 1

        block.launch.later(warp, op, land)

    def step(warp: Warp) -> None:
        addresses, words, barriers = operands(warp.values)
        data = spread(words, op.words.size).flatten().view(unit_type(size))
        for lane, address, barrier in zip(warp.each(LANE_IDS[:, None]), warp.each(addresses), warp.each(barriers)):
            issue(warp, lane, address, data[lane : lane + 1], *_mbarrier(warp, op, barrier, remote=True))

    return step


# ---- Watching


def _giving(program: Program, op: Op, number: Callable[[], int]) -> Step:
    out = program.slot(op.result)

    def step(warp: Warp) -> None:
        warp.values[out] = np.array([[number()]], np.uint64)

    return step


@rules(simt.Clock)
def clock(program: Program, op: simt.Clock) -> Step:
    return _giving(program, op, _cycles.__next__)


@rules(simt.CheckIndex)
def check_index(program: Program, op: simt.CheckIndex) -> Step:
    operands = program.reader(op.index, op.extent)

    def step(warp: Warp) -> None:
        index, extent = operands(warp.values)
        if (outside := ((index < 0) | (index >= extent))[:, 0] & warp.mask).any():
            lane = outside.argmax()
            raise Fault(
                f"out of bounds: lane {lane} has the index {spread(index)[lane, 0]} along axis {op.axis}, "
                f"whose extent is {spread(extent)[lane, 0]}"
            )

    return step
