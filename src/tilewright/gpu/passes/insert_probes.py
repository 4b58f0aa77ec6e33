"""Adds the profiler's probes to a module that has been through all other passes, whose choices so stay the same."""

from dataclasses import dataclass

from tilewright.core.dtypes import int32, uint32, uint64
from tilewright.core.signature import ArraySpec, Parameter, ScalarSpec, Size
from tilewright.core.target import WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.analysis.lookahead import loaded_ahead
from tilewright.gpu.analysis.stretches import Activity, Cause, Stretch, cycles, is_steady, line_of, load_runs, stretches
from tilewright.gpu.config import Schedule
from tilewright.gpu.estimate.cards import card_for
from tilewright.gpu.estimate.costs import Costs
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir import probes as p
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Type

MOST_RECORDS = 1 << 20
# The blocks that record. The less each has to say, the more are asked.
PERSISTENT_BLOCKS = 16
LOOPING_BLOCKS = 32
STRAIGHT_BLOCKS = 128

PARAMETERS = (
    Parameter("profile", ArraySpec(uint64, (Size(),), (Size(constant=1),), alignment=p.RECORD_BYTES)),
    Parameter("profile_multiplier", ScalarSpec(uint32)),
    Parameter("profile_mask", ScalarSpec(uint32)),
)
"""They follow the kernel's own. `StartRecording` says what they mean."""


@dataclass(frozen=True)
class Manner:
    """The default is best. The alternatives need fewer registers."""

    is_coarse: bool = False
    """Whether loads and stores are timed together with the arithmetic around them."""
    has_plain_copy: bool = True
    """Whether blocks that do not record run a copy of the code without probes, which costs them no time."""


@dataclass(frozen=True)
class Probes:
    """What it takes to read a log."""

    log: p.Log
    roles: tuple[str, ...]
    """Of each of a block's tracks."""
    stretches: tuple[dict[Cause, float], ...]
    """By the numbers in the records, each cause's share of the stretch's time."""
    openings: frozenset[int]
    """The stretches with which the work for one of the grid's blocks begins."""


def insert_probes(module: Module, manner: Manner) -> Probes:
    slots = tuple(Value(Type(dtype), name=each.name) for each in PARAMETERS for dtype in each.spec.slots)
    module.parameters += PARAMETERS
    module.body.args += slots
    base, _, _, multiplier, mask = slots

    roles: list[str] = []
    shares: list[dict[Cause, float]] = []
    starts, openings = [], set()
    for partition in module.partitions:
        body = partition.body
        start = p.StartRecording(base, multiplier, mask, p.Log(0, 0, 0), first_track=len(roles), stretch=len(shares))
        (cursor,) = start.define(Type(int32)).results
        if not manner.is_coarse:
            _await_accesses(_costs(module, partition), body, cursor)
        loop = _persistent_loop(partition)
        work = loop.body if loop else body
        found = _stretches(_costs(module, partition), work, manner.is_coarse)
        for number, (block, stretch) in enumerate(found, len(shares)):
            if block is work and stretch.first is work.ops[0]:
                openings.add(number)
            if number != start.stretch:
                with before(block, stretch.first) as b:
                    b.emit(p.Probe(cursor, number))
            shares.append({cause: weight / stretch.weight for cause, weight in stretch.weights.items()})

        if manner.has_plain_copy and loop:
            body.ops[body.ops.index(loop)] = g.in_place_of(loop, p.SampledLoop(cursor, work))
        elif manner.has_plain_copy:
            body.ops = [p.Sampled(cursor, Block((), body.ops)), Yield()]
        body.ops = [start, *body.ops[:-1], p.StopRecording(cursor), body.ops[-1]]
        starts.append(start)
        roles += [partition.role] * -(-(partition.threads or partition.warps * WARP_THREADS) // WARPGROUP_THREADS)

    log = _log(module, len(roles), len(shares))
    for start in starts:
        start.log = log
    return Probes(log, tuple(roles), tuple(shares), frozenset(openings))


def _persistent_loop(partition: g.Partition) -> g.ForEachBlock | None:
    loops = (op for op in partition.body.ops if isinstance(op, g.ForEachBlock) and op.schedule is Schedule.PERSISTENT)
    return next(loops, None)


def _stretches(costs: Costs, work: Block, is_coarse: bool) -> list[tuple[Block, Stretch]]:
    """One begins with the partition, and one with `work`. Before control flow, that is the kernel's own line's."""
    found = list(stretches(costs, costs.partition.body, is_coarse))
    for block in work, costs.partition.body:
        inside = set(block.walk())
        at = next((i for i, (_, stretch) in enumerate(found) if stretch.first in inside), len(found))
        if at == len(found) or found[at][0] is not block:
            found.insert(at, (block, Stretch(block.ops[0], {Cause(line_of(costs.module.loc), Activity.ARITHMETIC): 1})))
        found[at][1].first = block.ops[0]
    return found


def _costs(module: Module, partition: g.Partition) -> Costs:
    return Costs(module, partition, card_for(module.target))


def _log(module: Module, tracks_per_block: int, probe_count: int) -> p.Log:
    if module.config.schedule is Schedule.PERSISTENT:
        blocks = PERSISTENT_BLOCKS
    elif any(isinstance(op, For | Loop) for op in module.body.walk()):
        blocks = LOOPING_BLOCKS
    else:
        return p.Log(STRAIGHT_BLOCKS, tracks_per_block, rows=probe_count + 2 * p.CLOSING_ROWS)  # never full
    return p.Log(blocks, tracks_per_block, rows=MOST_RECORDS // (blocks * tracks_per_block))


def _await_accesses(costs: Costs, block: Block, cursor: Value) -> None:
    """A warp does not wait at a load, but at the first use of its result. That would get the blame."""
    for op in block.ops:
        if isinstance(op, If | For | Loop | g.ForEachBlock):
            for region in op.regions():
                _await_accesses(costs, region, cursor)

    for tile, load in loaded_ahead(block).items():  # The wait comes when the iteration hands them on.
        with before(block, block.ops[-1]) as b:
            b.loc = load.loc
            b.emit(p.AwaitLoad(cursor, tile))

    atomics: list[list[Op]] = [[op] for op in block.ops if isinstance(op, g.Atomic) and op.results]
    for run in [*load_runs(costs, block), *atomics]:
        for access in (op for op in run if isinstance(op, g.Access)):
            if user := _first_user(costs, block, access):
                place = after(block, run[-1]) if user in run else before(block, user)
                with place as b:
                    b.loc = access.loc
                    b.emit(p.AwaitLoad(cursor, access.result))


def _first_user(costs: Costs, block: Block, access: Op) -> Op | None:
    """The first operation of the block that has an instruction which reads the result, under whichever name."""
    names = {access.result}
    for op in block.ops[block.ops.index(access) + 1 : -1]:
        if any(not names.isdisjoint(each.operands()) for each in op.walk()):
            if not is_steady(op) or cycles(costs, op) or isinstance(op, g.Locate):
                return op
            names.update(op.results)
    return None
