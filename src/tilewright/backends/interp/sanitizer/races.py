"""Races between blocks.

Two accesses to one element race if they come from different blocks, one of them writes, they are
not both *strong* (atomic or ordered, with a scope that covers the grid), and neither happens before
the other. A block's releases cut its accesses into segments. What happens before a point is then a
set of segments, held as the bits of an integer: a release publishes the block's set at an address,
and an acquire adds the set that it finds there to its own.

The verdict depends on what the blocks synchronise on, not on the order in which they happen to run.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.interp.accesses import Indexed, Tiled, footprint
from tilewright.backends.interp.state import Frame, Launch, Observer, excerpt
from tilewright.core.errors import TileCheckError
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.nodes import Effect, Op
from tilewright.ir.numerics import Array, bits_of
from tilewright.tile import ops

_PAGE_BITS = 22


@dataclass(eq=False, slots=True)
class _Segment:
    block: Grid
    past: int  # the segments that happen before the block's next access
    bit: int | None = None  # given when it is released

    def follows(self, other: "_Segment") -> bool:
        return other.block == self.block or (other.bit is not None and bool(self.past >> other.bit & 1))


@dataclass(frozen=True, slots=True)
class _Kind:
    writes: bool
    strong: bool

    def conflicts(self, other: "_Kind") -> bool:
        return (self.writes or other.writes) and not (self.strong and other.strong)


@dataclass(eq=False, slots=True)
class _Record:
    """An access, in a list of those of one kind."""

    op: ops.Access
    segment: _Segment
    earlier: "_Record | None"


_History = dict[_Kind, _Record]
"""The accesses to an element since its last weak write. Elements that were accessed alike share one."""


class Races(Observer):
    def __init__(self, launch: Launch) -> None:
        views = [op for op in launch.function.body.walk() if isinstance(op, ops.View)]
        self.grain = min((view.result.dtype.bytes for view in views), default=1)
        self.segments: dict[Grid, _Segment] = {}
        self.releases = 0
        self.published: dict[int, int] = {}
        self.histories: list[_History] = [{}]
        self.pages: dict[int, Array] = {}  # for each grain of memory, the number of its history

    def barrier(self) -> None:
        self.histories, self.pages = [{}], {}

    def retire(self, frame: Frame) -> None:
        if segment := self.segments.pop(frame.block, None):
            segment.past = 0

    def after(self, frame: Frame, op: Op) -> None:
        if not isinstance(op, Tiled | Indexed):
            return
        active, addresses = footprint(op, frame)
        segment = self.segments.setdefault(frame.block, _Segment(frame.block, 0))
        strong = _is_strong(op)
        writes = np.full(addresses.shape, Effect.WRITE in op.effect)
        if isinstance(op, ops.Atomic) and op.expected:  # a compare-and-swap that fails only reads
            writes = bits_of(frame[op.result][active]) == bits_of(frame[op.expected][active])

        if strong and op.order.acquires:
            for past in {id(past): past for past in map(self.published.get, addresses.tolist()) if past}.values():
                segment.past |= past
        self._record(frame, op, _Kind(False, strong), addresses[~writes])
        self._record(frame, op, _Kind(True, strong), addresses[writes])
        if strong and writes.any():
            self._publish(op, segment, addresses[writes].tolist())

    def _publish(self, op: ops.Access, segment: _Segment, addresses: list[int]) -> None:
        """A store replaces what an address has published; an atomic update passes it on."""
        if not isinstance(op, ops.Atomic):
            for address in addresses:
                self.published.pop(address, None)
        if not op.order.releases:
            return
        segment.bit, self.releases = self.releases, self.releases + 1
        past, segment.past = segment.past | 1 << segment.bit, 0
        self.segments[segment.block] = _Segment(segment.block, past)
        found = [self.published.get(address, 0) for address in addresses]
        joined = {key: other | past for key, other in {id(other): other for other in found}.items()}
        self.published.update(zip(addresses, [joined[id(other)] for other in found]))

    def _record(self, frame: Frame, op: ops.Access, kind: _Kind, addresses: Array) -> None:
        if not addresses.size:
            return
        segment, searched = self.segments[frame.block], set[_Record]()
        grains = (addresses[:, None] // self.grain + np.arange(op.view.dtype.bytes // self.grain)).ravel()
        for number, slots in _by_page(grains):
            if number not in self.pages:
                self.pages[number] = np.zeros(1 << _PAGE_BITS, np.int32)
            page = self.pages[number]
            distinct, first, which = np.unique(page[slots], return_index=True, return_inverse=True)
            for history, slot in zip(map(self.histories.__getitem__, distinct.tolist()), slots[first].tolist()):
                if rival := _rival(history, kind, segment, searched):
                    raise _race(frame, op, rival, ((number << _PAGE_BITS) + slot) * self.grain)
                kept = {} if kind.writes and not kind.strong else history
                self.histories.append(kept | {kind: _Record(op, segment, kept.get(kind))})
            page[slots] = len(self.histories) - distinct.size + which


def _is_strong(op: ops.Access) -> bool:
    """A cluster runs one block of a tile kernel, so it is no wider a scope than a block."""
    return op.order is not MemoryOrder.WEAK and op.scope in (MemoryScope.DEVICE, MemoryScope.SYS)


def _by_page(grains: Array) -> Iterator[tuple[int, Array]]:
    numbers, slots = grains >> _PAGE_BITS, grains & (1 << _PAGE_BITS) - 1
    if numbers.min() == numbers.max():
        yield int(numbers[0]), slots
    else:
        yield from ((number, slots[numbers == number]) for number in np.unique(numbers).tolist())


def _rival(history: _History, kind: _Kind, segment: _Segment, searched: set[_Record]) -> _Record | None:
    for other_kind, latest in history.items():
        record = latest if kind.conflicts(other_kind) else None
        while record and record not in searched:
            if not segment.follows(record.segment):
                return record
            searched.add(record)
            record = record.earlier
    return None


def _race(frame: Frame, op: ops.Access, rival: _Record, address: int) -> TileCheckError:
    return TileCheckError(
        f"Race on {frame.launch.element_name(address, frame[op.view])}: nothing orders these two accesses.\n"
        f"Block {rival.segment.block} {_deed(rival.op)}:{excerpt(rival.op)}\n"
        f"Block {frame.block} {_deed(op)}:",
        op.loc,
    )


def _deed(op: ops.Access) -> str:
    verb = "updates it" if isinstance(op, ops.Atomic) else "writes it" if Effect.WRITE in op.effect else "reads it"
    if op.order is MemoryOrder.WEAK:
        return verb
    return f"{verb} with order {op.order.name} and scope {op.scope.name}"
