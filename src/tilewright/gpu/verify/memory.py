"""Checks the use of shared and global memory: proxy fences, places and barriers."""

import enum
from itertools import combinations
from typing import NamedTuple

from tilewright.gpu.analysis.flow import ForwardFlow
from tilewright.gpu.analysis.hazards import Hazards, Pending, has_barrier
from tilewright.gpu.analysis.matmuls import is_wgmma, memory_read_by
from tilewright.gpu.analysis.pipelining import BARRIER_BYTES
from tilewright.gpu.analysis.program import Program, acquires, releases
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Shared
from tilewright.gpu.verify.faults import require
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Op, Value


def check_proxies(module: Module) -> None:
    read_by_wgmma = {
        stage.op.pipe
        for op in module.body.walk()
        if is_wgmma(op)
        for stage in memory_read_by(op)
        if isinstance(stage.op, g.Wait)
    }
    for partition in module.partitions:
        Proxies(read_by_wgmma).run(partition.body)
        if (program := Program(module, partition)).has(g.TmaStore):
            GlobalProxies(program).run(partition.body)


class Did(enum.Enum):
    READ = "read"
    WRITE = "written"


class Unfenced(NamedTuple):
    """What threads have done to a stage, or to the result of a ToShared, since their last proxy fence."""

    did: Did
    memory: Value


class Proxies(ForwardFlow[Unfenced]):
    def __init__(self, read_by_wgmma: set[Value]) -> None:
        super().__init__()
        self.read_by_wgmma = read_by_wgmma

    def step(self, op: Op, facts: frozenset[Unfenced]) -> frozenset[Unfenced]:
        if isinstance(op, g.ProxyFence):
            return frozenset()
        if isinstance(op, g.ToShared) or (isinstance(op, g.Wait) and Route.ASYNC_COPY in op.pipeline.routes):
            return facts | {Unfenced(Did.WRITE, op.result)}
        if is_wgmma(op):
            unfenced = any(Unfenced(Did.WRITE, memory) in facts for memory in memory_read_by(op))
            require(not unfenced, op, "it reads what threads or cp.async have written, with no proxy fence between")
        elif isinstance(op, g.SharedLoad | g.SharedStore | g.Mma):
            slots = (g.underlying(each) for each in op.operands() if isinstance(each.type, Shared))
            did = Did.WRITE if isinstance(op, g.SharedStore) else Did.READ
            return facts | {Unfenced(did, slot.stage) for slot in slots if isinstance(slot, g.Slot)}
        elif isinstance(op, g.Commit) and op.pipe in self.read_by_wgmma:
            require(Unfenced(Did.WRITE, op.stage) not in facts, op, "wgmma will read it, with no proxy fence between")
        elif isinstance(op, g.Release | Yield):  # A stage that a loop carries on is released under another name.
            for stage in op.operands():
                refilled_by_tma = isinstance(stage.op, g.Wait) and Route.TMA in stage.op.pipeline.routes
                unfenced = refilled_by_tma and Unfenced(Did.READ, stage) in facts
                require(not unfenced, op, "TMA will overwrite what threads have read, with no proxy fence between")
        return facts


class Unordered(NamedTuple):
    """An access to global memory since the last barrier, or one that was not fenced or waited for before that."""

    op: g.Access
    is_fenced: bool = False


class GlobalProxies(ForwardFlow[Unordered]):
    """Between a store by TMA and a thread's access to the same array, there must be a fence and then a barrier.

    So there must between two stores by TMA, or two runs of one to a slice, in which different warps may write one
    element. An acquire before it and a release after it count as accesses to every array.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.aliasing = program.aliasing

    def outlives_block(self, fact: Unordered) -> bool:
        return False

    def step(self, op: Op, facts: frozenset[Unordered]) -> frozenset[Unordered]:
        if isinstance(op, g.GlobalProxyFence) or (isinstance(op, g.DrainStores) and op.written):
            for_tma = isinstance(op, g.DrainStores)
            fenced = {fact for fact in facts if isinstance(fact.op, g.TmaStore) == for_tma}
            return (facts - fenced) | {Unordered(fact.op, is_fenced=True) for fact in fenced}
        if has_barrier(op):
            return frozenset(fact for fact in facts if not fact.is_fenced)
        if isinstance(op, g.Load | g.Store | g.Atomic | g.TmaStore):
            for earlier, _ in facts:
                crosses = isinstance(earlier, g.TmaStore) != isinstance(op, g.TmaStore)
                if earlier is op and isinstance(op, g.TmaStore):
                    crosses = op.box.is_window and not op.reduction
                elif isinstance(op, g.TmaStore) and isinstance(earlier, g.TmaStore):
                    crosses = not (op.reduction and earlier.reduction)
                is_ordered = acquires(earlier) or releases(op) or self.aliasing.may_overlap(op, earlier)
                message = f"no fence and barrier lie between it and a `{earlier.mnemonic}` that it must follow"
                require(not (crosses and is_ordered), op, message)
            return facts | {Unordered(op)}
        return facts


class Region(NamedTuple):
    start: int
    size: int
    op: Op
    partition: g.Partition | None = None
    """Of a temporary. Those of one partition may overlap, and `check_barriers` keeps them apart in time."""


def check_allocation(module: Module) -> None:
    regions = []
    for op in module.pipelines:
        require(op.data is not None and op.barriers is not None, op, "it has no place")
        regions.append(Region(op.data or 0, op.stages * op.stage_bytes, op))
        regions.append(Region(op.barriers or 0, op.stages * 2 * BARRIER_BYTES, op))
    for partition in module.partitions:
        allocs = (op for op in partition.walk() if isinstance(op, g.Alloc))
        regions += [Region(op.offset, op.result.size, op, partition if op.temporary else None) for op in allocs]

    for region in regions:
        fits = region.start + region.size <= module.shared_bytes <= module.target.shared_bytes
        require(fits, region.op, "it lies outside the block's shared memory")
    distinct = {(each.start, each.size, each.partition or each.op): each for each in regions}.values()
    for one, other in combinations(distinct, 2):
        are_apart = one.start + one.size <= other.start or other.start + other.size <= one.start
        take_turns = one.partition is not None and one.partition is other.partition
        require(are_apart or take_turns, other.op, f"its memory overlaps that of a `{one.op.mnemonic}`")
    if staged := [op for op in module.body.walk() if isinstance(op, g.ToShared)]:
        Overwritten(staged).run(module.partitions[0].body)


class Overwritten(ForwardFlow[Value]):
    """The results of ToShared whose memory another has written since."""

    def __init__(self, staged: list[g.ToShared]) -> None:
        super().__init__()
        self.staged = staged

    def step(self, op: Op, facts: frozenset[Value]) -> frozenset[Value]:
        if isinstance(op, g.ToShared):
            return (facts | {other.result for other in self.staged if other.memory is op.memory}) - {op.result}
        require(not (is_wgmma(op) and facts & memory_read_by(op)), op, "another operand has taken this one's memory")
        return facts


def check_barriers(module: Module) -> None:
    for partition in module.partitions:
        Barriers(Program(module, partition)).run(partition.body)


class Barriers(Hazards):
    def lacks_barrier(self, op: Op, causes: list[Pending]) -> None:
        cause = causes[0]
        require(False, op, f"no barrier lies between it and a `{cause.op.mnemonic}`, with {cause.kind.value}")
