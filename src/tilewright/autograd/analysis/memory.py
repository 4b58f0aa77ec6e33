"""What a kernel does to each array that it writes, and so how gradients pass through that array."""

import enum
from collections import defaultdict
from dataclasses import dataclass

from tilewright.autograd.analysis.footprints import (
    Footprint,
    blocks_are_apart,
    blocks_surely_meet,
    cells_of,
    cover,
    footprint_of,
    touch_once,
)
from tilewright.autograd.analysis.inspector import Inspector
from tilewright.autograd.ops import Array, array_of, view_of
from tilewright.autograd.structure import Path, loops_on, paths_in, refusal
from tilewright.ir.nodes import Block, Op
from tilewright.tile.ops import Access, Atomic, Gather, Load


class Writing(enum.Enum):
    ONCE = enum.auto()
    """No element is written twice, so each write gets the gradient of its elements."""
    ADDED = enum.auto()
    """There are only atomic additions, and each gets the gradient of its elements."""
    EXTREME = enum.auto()
    """There are only atomic maxima, or only minima. The updates that won share the gradient of their elements."""
    IN_ORDER = enum.auto()
    """A write may replace another, or be read again.

    The backward kernel undoes the accesses from last to first, on a copy of the array's gradient: a write takes
    the gradient of its elements and leaves zero, and a read adds to it.
    """


@dataclass(frozen=True)
class Output:
    writing: Writing
    is_reread: bool
    """Whether a load may see what this launch wrote. If not, every load sees the array as it was before."""
    is_covered: bool
    """Whether every element is surely replaced."""


def combines(write: Access) -> bool:
    """Whether what a write leaves in memory depends on what was there."""
    return isinstance(write, Atomic) and write.function != "xchg"


class Memory:
    """The accesses of a forward program."""

    def __init__(self, body: Block, inspector: Inspector, is_dynamic: bool = False) -> None:
        """If the shapes are dynamic, every output counts as `partial`."""
        self.inspector, self.is_dynamic = inspector, is_dynamic
        self._paths = paths_in(body)
        self._position = {op: position for position, op in enumerate(self._paths)}
        self.reads: dict[Array, list[Access]] = defaultdict(list)
        self.writes: dict[Array, list[Access]] = defaultdict(list)
        ways: dict[Array, set[bool]] = defaultdict(set)
        for op in self._paths:
            if isinstance(op, Access):
                (self.reads if isinstance(op, Load | Gather) else self.writes)[array_of(op)].append(op)
                ways[array_of(op)].add(view_of(op).raw)
        self.raw = {array for array, seen in ways.items() if True in seen}
        """The arrays that are addressed by offsets, whose gradients must therefore have the same strides."""
        self._opaque = {array for array, seen in ways.items() if len(seen) > 1}
        self.partial: set[Array] = set(self.writes if is_dynamic else ())
        """The outputs that may drop part of a tile."""
        self.outputs = {array: self._classify(array) for array in self.writes}

    def footprint(self, access: Access, path: Path) -> Footprint:
        return footprint_of(access, self.inspector.instances(path), array_of(access) in self._opaque)

    def _classify(self, array: Array) -> Output:
        writes = {op: self.footprint(op, self._paths[op]) for op in self.writes[array]}
        reads = {op: self.footprint(op, self._paths[op]) for op in self.reads.get(array, ())}
        footprints = list(writes.values())
        if any(each.is_partial for each in footprints):
            self.partial.add(array)
        is_reread = False
        for read, seen in reads.items():
            for write, written in writes.items():
                if blocks_surely_meet(seen, written):
                    cause = f"a load of elements of `{array.name}` that another block writes"
                    raise refusal(cause, "write to another array, or make it two launches", read.loc)
                is_reread |= self._may_see(read, seen, write, written)
        functions = {op.function if isinstance(op, Atomic) else None for op in writes}
        if is_reread:
            return Output(Writing.IN_ORDER, is_reread=True, is_covered=False)
        if functions == {"add"}:
            return Output(Writing.ADDED, is_reread=False, is_covered=False)
        if functions in ({"min"}, {"max"}):
            return Output(Writing.EXTREME, is_reread=False, is_covered=False)
        if not any(map(combines, writes)) and touch_once(footprints):
            return Output(Writing.ONCE, is_reread=False, is_covered=cover(footprints))
        return Output(Writing.IN_ORDER, is_reread=False, is_covered=False)

    def _may_see(self, read: Op, seen: Footprint, write: Op, written: Footprint) -> bool:
        """Whether a load may see its own block's write. To see another block's would be a race."""
        common = set(loops_on(self._paths[read])) & set(loops_on(self._paths[write]))
        read_first = self._position[read] < self._position[write]
        if read_first and not common:
            return False
        cells = cells_of([seen, written])
        seen_cells, written_cells = cells[: len(seen.rows)], cells[len(seen.rows) :]
        if set(seen_cells.tolist()).isdisjoint(written_cells.tolist()):
            return False
        # An update in place: each iteration reads a cell of its own, and then writes it.
        in_step = seen.instances is written.instances and seen.rows.tolist() == written.rows.tolist()
        in_step = in_step and not seen.instances.repeats and seen_cells.tolist() == written_cells.tolist()
        is_own = len(set(seen_cells.tolist())) == len(seen_cells) and blocks_are_apart([seen, written])
        return not (read_first and in_step and is_own)
