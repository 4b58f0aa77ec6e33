"""Where two accesses by different threads of a partition need a barrier between them.

In global memory, a block's accesses take effect in program order, a release follows all earlier accesses, and an
acquire precedes all later ones. In shared memory, a write conflicts with any other access to the same bytes.
"""

import enum
from typing import NamedTuple

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.flow import ForwardFlow
from tilewright.gpu.analysis.program import Program, acquires, releases
from tilewright.gpu.analysis.tma import is_stored_by_one_thread
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.ir.nodes import Op, Value
from tilewright.tile import ops
from tilewright.tile.aliasing import writes


class Kind(enum.Enum):
    GLOBAL = "its access to global memory"
    ACQUIRE = "its acquire"
    READ = "its read of shared memory"
    WRITE = "its write to shared memory"
    UNFENCED = "its write to shared memory, for which a barrier counts only after a proxy fence"
    IN_FLIGHT = "its wgmma's read of shared memory, for which a barrier counts only after the wait"


class Pending(NamedTuple):
    """Something that `op` did since the last barrier."""

    kind: Kind
    op: Op
    memory: Value | None = None


Facts = frozenset[Pending]
GlobalAccess = g.Load | g.Store | g.Atomic


class Hazards(ForwardFlow[Pending]):
    """Calls `lacks_barrier` for each operation of a partition that conflicts with what is pending."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self._has_release = any(map(releases, program.ops))
        # There, the barrier within an operation orders only its own scratch.
        self._is_in_cluster = isinstance(program.function, Module) and program.function.config.tile_blocks > 1

    def lacks_barrier(self, op: Op, causes: list[Pending]) -> None:
        """If this returns, the analysis goes on as if there were a barrier before `op`."""
        raise NotImplementedError

    def outlives_block(self, fact: Pending) -> bool:
        return fact.memory is not None

    def step(self, op: Op, facts: Facts) -> Facts:
        if causes := [fact for fact in facts if self._conflicts(op, fact)]:
            self.lacks_barrier(op, causes)
        if causes or isinstance(op, g.Barrier) or (has_barrier(op) and not self._is_in_cluster):
            facts = frozenset(fact for fact in facts if fact.kind in (Kind.UNFENCED, Kind.IN_FLIGHT))

        if isinstance(op, g.ProxyFence):
            writing = {fact for fact in facts if fact.kind is Kind.UNFENCED}
            return (facts - writing) | {Pending(Kind.WRITE, op, fact.memory) for fact in writing}
        if isinstance(op, g.WgmmaWait):
            reading = {fact for fact in facts if fact.kind is Kind.IN_FLIGHT}
            remaining = facts if op.pending else facts - reading
            return remaining | {Pending(Kind.READ, op, fact.memory) for fact in reading}
        return facts | frozenset(self._effects(op))

    def _effects(self, op: Op) -> list[Pending]:
        found = [Pending(Kind.IN_FLIGHT, op, memory) for memory in staged_operands(op)]
        if isinstance(op, g.ToShared):
            found.append(Pending(Kind.UNFENCED, op, op.memory))
        if scratch := scratch_of(op):
            found.append(Pending(Kind.READ, op, scratch))
        if acquires(op):
            found.append(Pending(Kind.ACQUIRE, op))
        if isinstance(op, GlobalAccess):
            is_harmless = op.order is MemoryOrder.WEAK and self.program.aliasing.is_read_only(op)
            if self._has_release or not is_harmless:
                found.append(Pending(Kind.GLOBAL, op))
        return found

    def _conflicts(self, op: Op, fact: Pending) -> bool:
        match fact.kind:
            case Kind.ACQUIRE:
                return isinstance(op, GlobalAccess) or releases(op)
            case Kind.GLOBAL:
                assert isinstance(fact.op, GlobalAccess)
                return releases(op) or (isinstance(op, GlobalAccess) and self._must_follow(op, fact.op))
            case Kind.READ:
                return overlap(op.memory if isinstance(op, g.ToShared) else scratch_of(op), fact.memory)
            case Kind.WRITE:
                return fact.memory in staged_operands(op)
        return False

    def _must_follow(self, op: GlobalAccess, earlier: GlobalAccess) -> bool:
        are_coherent = MemoryOrder.WEAK not in (op.order, earlier.order)
        if not (writes(op) or writes(earlier) or are_coherent) or not self.program.aliasing.may_overlap(op, earlier):
            return False
        if isinstance(op, g.Atomic) and isinstance(earlier, g.Atomic):
            are_blind = not any(result in self.program.users for result in op.results + earlier.results)
            commute = op.function == earlier.function and op.function not in ("xchg", "cas")
            return not (are_blind and commute)
        return not (_are_dealt_alike(op, earlier) and is_stored_by_one_thread(self.program, op))


def _are_dealt_alike(one: GlobalAccess, other: GlobalAccess) -> bool:
    """Whether they are one access, or copies of a plain store that differ only in the tile's index and contents.

    If the tiles are disjoint, an element that both write has the same place in both tiles, and so the same thread. A
    thread's accesses to one address through one proxy are in causality order, which PTX's coherence order follows.
    A realigned store picks the lane by the tile's address and its part within the array, which are the same too.
    """
    if one is other:
        return True
    if not (isinstance(one, g.Store) and isinstance(other, g.Store) and one.order is other.order is MemoryOrder.WEAK):
        return False
    first, second = one.where, other.where
    if not (isinstance(first, g.TileAt) and isinstance(second, g.TileAt)) or first.view is not second.view:
        return False
    is_same_tiling = (first.steps, first.sides, first.footprint) == (second.steps, second.sides, second.footprint)
    return is_same_tiling and one.at.type == other.at.type and one.vector == other.vector


def scratch_of(op: Op) -> Value | None:
    return op.scratch if isinstance(op, g.UsesScratch) else None


def has_barrier(op: Op) -> bool:
    """Whether the partition's threads all wait for each other during `op`."""
    return isinstance(op, g.Barrier | ops.GridBarrier) or scratch_of(op) is not None


def staged_operands(op: Op) -> list[Value | None]:
    """The memory of the operands that a wgmma reads from where the partition's own threads wrote them."""
    sources = map(g.underlying, (op.a, op.b)) if isinstance(op, g.Wgmma | g.Mma) else ()
    return [source.memory for source in sources if isinstance(source, g.ToShared)]


def overlap(one: Value | None, other: Value | None) -> bool:
    """Whether two allocations have a byte in common."""
    if one is None or other is None:
        return False
    assert isinstance(one.op, g.Alloc) and isinstance(other.op, g.Alloc)
    return one.op.offset < other.op.offset + other.size and other.op.offset < one.op.offset + one.size
