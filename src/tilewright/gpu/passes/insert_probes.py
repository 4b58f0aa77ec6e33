"""Adds the profiler's probes to a module that has been through all other passes, whose choices so stay the same."""

from dataclasses import dataclass

from tilewright.core.dtypes import int32, uint32, uint64
from tilewright.core.signature import ArraySpec, Parameter, ScalarSpec, Size
from tilewright.core.target import WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.analysis.stretches import Activity, Cause, Stretch, cycles, is_steady, line_of, load_runs, stretches
from tilewright.gpu.config import Schedule
from tilewright.gpu.estimate.cards import card_for
from tilewright.gpu.estimate.costs import Costs
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir import probes as p
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Type

MOST_RECORDS = 1 << 20
# The blocks that record. The less each has to say, the more are asked.
PERSISTENT_BLOCKS = 8
LOOPING_BLOCKS = 32
STRAIGHT_BLOCKS = 128

PARAMETERS = (
    Parameter("profile", ArraySpec(uint64, (Size(),), (Size(constant=1),), alignment=p.RECORD_BYTES)),
    Parameter("profile_multiplier", ScalarSpec(uint32)),
    Parameter("profile_mask", ScalarSpec(uint32)),
)
"""They follow the kernel's own. `StartRecording` says what they mean."""


@dataclass(frozen=True)
class Probes:
    """What it takes to read a log."""

    log: p.Log
    roles: tuple[str, ...]
    """Of each of a block's tracks."""
    stretches: tuple[dict[Cause, float], ...]
    """By the numbers in the records, each cause's share of the stretch's time."""


def insert_probes(module: Module) -> Probes:
    slots = tuple(Value(Type(dtype), name=each.name) for each in PARAMETERS for dtype in each.spec.slots)
    module.parameters += PARAMETERS
    module.body.args += slots
    base, _, _, multiplier, mask = slots

    roles: list[str] = []
    shares: list[dict[Cause, float]] = []
    starts = []
    for partition in module.partitions:
        body = partition.body
        start = p.StartRecording(base, multiplier, mask, p.Log(0, 0, 0), first_track=len(roles), stretch=len(shares))
        (cursor,) = start.define(Type(int32)).results
        _await_accesses(_costs(module, partition), body, cursor)
        _probe(_costs(module, partition), cursor, shares)
        body.ops.insert(0, start)
        with before(body, body.ops[-1]) as b:
            b.emit(p.StopRecording(cursor))
        starts.append(start)
        roles += [partition.role] * -(-(partition.threads or partition.warps * WARP_THREADS) // WARPGROUP_THREADS)

    log = _log(module, len(roles), len(shares))
    for start in starts:
        start.log = log
    return Probes(log, tuple(roles), tuple(shares))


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


def _probe(costs: Costs, cursor: Value, shares: list[dict[Cause, float]]) -> None:
    """Adds each stretch to `shares`, and a probe before all but the first, which begins with the partition."""
    body = costs.partition.body
    found = list(stretches(costs, body))
    if not found or found[0][0] is not body:  # It begins with control flow, so the start is the kernel's own line's.
        found.insert(0, (body, Stretch(body.ops[0], {Cause(line_of(costs.module.loc), Activity.ARITHMETIC): 1})))
    for block, stretch in found:
        if stretch is not found[0][1]:
            with before(block, stretch.first) as b:
                b.emit(p.Probe(cursor, len(shares)))
        shares.append({cause: weight / stretch.weight for cause, weight in stretch.weights.items()})


def _await_accesses(costs: Costs, block: Block, cursor: Value) -> None:
    """A warp does not wait at a load, but at the first use of its result. That would get the blame."""
    for op in block.ops:
        if isinstance(op, If | For | Loop | g.ForEachBlock):
            for region in op.regions():
                _await_accesses(costs, region, cursor)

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
