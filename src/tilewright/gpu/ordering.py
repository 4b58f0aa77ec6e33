"""Keeping a block's accesses to global memory in program order, although many threads make them."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.gpu.footprint import tile_of
from tilewright.gpu.survey import Survey
from tilewright.gpu.team import Team
from tilewright.ir.nodes import Op
from tilewright.thread import ops as t
from tilewright.tile import ops
from tilewright.tile.aliasing import writes


class Ordering:
    """Puts a barrier between accesses that may conflict, and fences around those that synchronise."""

    def __init__(self, survey: Survey, team: Team) -> None:
        self.survey, self.team = survey, team
        self.unsynced: set[ops.Access] = set()

    def _matters(self, op: ops.Access) -> bool:
        return op.order is not MemoryOrder.WEAK or not self.survey.aliasing.is_read_only(op)

    def enter_loop(self, loop: Op) -> None:
        """The accesses of earlier trips come before those of this one."""
        inside = {op for op in loop.walk() if isinstance(op, ops.Access) and self._matters(op)}
        self.unsynced = self.unsynced | inside

    @contextmanager
    def around(self, op: ops.Access) -> Iterator[MemoryOrder]:
        """Orders the access that the body emits, and gives the order for its instructions.

        One element carries its own order. A tile is accessed relaxed, between two fences.
        """
        releases = op.order.releases
        acquires = self.survey.acquires(op)
        fenced = tile_of(op).size > 1 and op.scope is not MemoryScope.BLOCK
        fence = "acq_rel.sys" if op.scope is MemoryScope.SYS else "acq_rel.gpu"
        if releases or any(self._conflict(op, earlier) for earlier in self.unsynced):
            self.team.sync()
            self.unsynced = set()
        if releases and fenced:
            self.team.b.emit(t.Fence(fence))
        relaxed = op.order is not MemoryOrder.WEAK and (fenced or not (releases or acquires))
        yield MemoryOrder.RELAXED if relaxed else op.order
        if acquires and fenced:
            self.team.b.emit(t.Fence(fence))
        if acquires:
            self.team.sync()
        if self._matters(op):
            self.unsynced = self.unsynced | {op}

    def _conflict(self, op: ops.Access, earlier: ops.Access) -> bool:
        coherent = MemoryOrder.WEAK not in (op.order, earlier.order)
        if not (writes(op) or writes(earlier) or coherent) or not self.survey.aliasing.may_overlap(op, earlier):
            return False
        if isinstance(op, ops.Atomic) and isinstance(earlier, ops.Atomic):
            blind = op.result not in self.survey.users and earlier.result not in self.survey.users
            return not (blind and op.function == earlier.function and op.function not in ("xchg", "cas"))
        return not (op is earlier and keeps_its_elements(self.survey, op))


def keeps_its_elements(survey: Survey, op: ops.Access) -> bool:
    """Whether each element that a store writes is written by the same thread whenever it runs."""
    array = survey.whole_array(op)
    return isinstance(op, ops.Store) and op.steps == op.tile.shape and array is not None and not array.overlaps_itself
