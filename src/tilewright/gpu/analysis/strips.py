"""A class of axes, cut into strips: which operations make its long tiles, which consume them, and what that allows.

A *producer* gives a long tile, and can be run again for any strip: a load, arithmetic, a scan with its carry, or
control flow that only reads. A *consumer* takes a long tile and leaves something short or nothing: a reduction along
the axis, a write, an assertion, or a lookup of a few elements.
"""

from collections.abc import Iterable

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.contiguity import Indexed, Tiled, tile_of
from tilewright.gpu.analysis.corners import true_within
from tilewright.gpu.analysis.program import Program, inputs
from tilewright.ir.arith import Select, constant_of
from tilewright.ir.nodes import Effect, Op, Value
from tilewright.ir.passes.dead import has_effect
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.passes.padding.reductions import exact_identity


class NoStrips(Exception):
    """Says why loops over strips would not keep a kernel's meaning."""


class Strips:
    """`axes` has the long tiles, each with the axis along which it is cut into `count` strips.

    It describes the function as it was at the start, and holds while loops are put into it.
    """

    def __init__(self, program: Program, axes: dict[Value, int], count: int) -> None:
        self.program, self.axes, self.count = program, axes, count
        self.facts, self.aliasing = program.facts, program.aliasing

    def side(self, tile: Value) -> int:
        """Of one strip of a long tile."""
        return tile.shape[self.axes[tile]] // self.count

    def axis_of(self, op: Op) -> int | None:
        """That of the long tile which an access moves, or which another operation works on."""
        if isinstance(op, ops.Access):
            return self.axes.get(tile_of(op))
        return next((self.axes[tile] for tile in (*op.operands(), *op.results) if tile in self.axes), None)

    def crosses(self, op: Op) -> bool:
        """Whether it combines or picks elements from different strips."""
        if isinstance(op, ops.Extract):
            return op.source in self.axes and op.result not in self.axes
        if isinstance(op, ops.Take):
            return self.axes.get(op.source) == op.axis
        return isinstance(op, ops.Reduce | ops.Scan) and self.axis_of(op) == op.axis

    def consumes(self, op: Op) -> bool:
        if isinstance(op, ops.Store | ops.Scatter | ops.Atomic | ops.Assert):
            return self.axis_of(op) is not None
        return self.crosses(op) and not isinstance(op, ops.Scan)

    def produces(self, op: Op) -> bool:
        return not self.axes.keys().isdisjoint(op.results) and not self.consumes(op)

    def producers(self, users: Iterable[Op]) -> list[Op]:
        """Of all the long tiles that these operations need from outside themselves, in program order."""
        found: set[Op] = set()
        pending = list(users)
        while pending:
            fresh = {tile.op for tile in inputs(pending.pop()) if tile.op and tile in self.axes} - found
            found |= fresh
            pending += fresh
        return [op for op in self.program.ops if op in found]

    def check(self) -> None:
        """Raises NoStrips unless every long tile can be computed again, strip by strip."""
        for op in self.program.ops:
            if self.axes.keys().isdisjoint(op.results):
                continue
            if isinstance(op, ops.Atomic):
                if op.result in self.program.users:
                    raise NoStrips("the old values of an atomic cannot be had a second time")
            elif self.consumes(op):
                raise NoStrips("its elements move from one strip to another")
            elif any(map(has_effect, op.walk())) or (op.regions() and self._crosses_within(op)):
                raise NoStrips(f"a long tile comes from a `{op.mnemonic}` that cannot be repeated for each strip")

    def _crosses_within(self, op: Op) -> bool:
        return any(self.crosses(inner) for inner in op.walk() if inner is not op)

    def needed(self, op: Op) -> int:
        """How many strips matter to a consumer or a scan. The rest hold only padding."""
        if isinstance(op, ops.Store):
            return self._covering(op.tile, op.accessed)
        if isinstance(op, ops.Scatter | ops.Atomic) and op.mask:
            return self._covering(op.mask, true_within(op.mask))
        if isinstance(op, ops.Reduce | ops.Scan) and isinstance(masking := op.sources[0].op, Select):
            identity = exact_identity(op.body)
            if identity is not None and repr(constant_of(masking.if_false)) == repr(identity):
                return self._covering(masking.condition, true_within(masking.condition))
        return self.count

    def _covering(self, tile: Value, sides: tuple[int, ...]) -> int:
        return -(-sides[self.axes[tile]] // self.side(tile))

    # ---- Accesses that share a loop

    def are_in_step(self, one: Op, other: Op) -> bool:
        """Whether two accesses can meet at an element only within the same strip."""
        if not (isinstance(one, ops.Access) and isinstance(other, ops.Access) and self._are_plain(one, other)):
            return False
        if _identity(one.array) != _identity(other.array) or self.aliasing.may_overlap_itself(one):
            return False
        if isinstance(one, Tiled) and isinstance(other, Tiled):
            return one.steps == other.steps and self.axis_of(one) == self.axis_of(other)
        if isinstance(one, Indexed) and isinstance(other, Indexed):
            return any(mine is theirs and self._counts_up(mine) for mine, theirs in zip(one.indices, other.indices))
        return False

    def are_runs(self, load: Op, store: Op) -> bool:
        """Whether each is one run of bytes, in strips of one size. Then one direction is safe, as for `memmove`."""
        if not (isinstance(load, ops.Load) and isinstance(store, ops.Store) and self._are_plain(load, store)):
            return False
        tiles = load.result, store.tile
        is_one_row = all(tile.size == tile.shape[self.axes[tile]] for tile in tiles)
        is_dense = all(constant_of(op.array.strides[self.axes[tile_of(op)]]) == 1 for op in (load, store))
        return is_one_row and is_dense and len({(tile.size, tile.dtype.bitwidth) for tile in tiles}) == 1

    def _are_plain(self, *accesses: ops.Access) -> bool:
        return all(op.order in (MemoryOrder.WEAK, MemoryOrder.RELAXED) and tile_of(op) in self.axes for op in accesses)

    def _counts_up(self, index: Value) -> bool:
        return self.facts[index].steps == linear.coordinate(index.shape, self.axes[index])


def _identity(view: ops.View) -> list[object]:
    """Equal for two views of the same elements, such as one within a branch and one after it."""
    return [value if constant_of(value) is None else constant_of(value) for value in view.operands()]


def most_strips(program: Program, axes: dict[Value, int]) -> int:
    """A strip is at least one element of every long tile, and holds whole any part that is extracted."""
    parts = [op for op in program.all(ops.Extract) if op.source in axes and op.result not in axes]
    counts = [op.source.shape[axes[op.source]] // op.result.shape[axes[op.source]] for op in parts]
    return min(counts + [tile.shape[axis] for tile, axis in axes.items()])


def reads(op: Op) -> list[ops.Access]:
    """The loads that are made again whenever a producer is."""
    return [inner for inner in op.walk() if isinstance(inner, ops.Access) and inner.effect is Effect.READ]
