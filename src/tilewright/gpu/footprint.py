"""Where the elements of an access lie in global memory, relative to each other."""

from dataclasses import dataclass

from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.tile import ops
from tilewright.tile.facts import Facts, Progression

Tiled = ops.Load | ops.Store
Indexed = ops.Gather | ops.Scatter | ops.Atomic


def tile_of(access: ops.Access) -> Value:
    """The tile that is read or written."""
    return access.tile if isinstance(access, ops.Store | ops.Scatter) else access.results[0]


@dataclass(frozen=True)
class Footprint:
    """`order` has the tile's index bits, from the one that moves least in memory.

    Its first `run` bits count consecutive elements. Of those, the first `vector` make an aligned
    access of at most 16 bytes, and of those, the first `uniform` are all in bounds or all out.
    """

    element: int
    offsets: Progression
    order: Bases
    run: int
    vector: int
    uniform: int

    @staticmethod
    def of(access: ops.Access, facts: Facts) -> "Footprint":
        assert isinstance(access, Tiled | Indexed)
        tile, view = tile_of(access), access.array
        element, bits = tile.dtype.bytes, linear.index_bits(tile.shape)
        if isinstance(access, Tiled):
            starts = (facts[index].scaled(step).divisor for index, step in zip(access.index, access.steps))
            along = [Progression(linear.coordinate(tile.shape, i), start) for i, start in enumerate(starts)]
            conditions = []
        else:
            along = [facts[index] for index in access.indices]
            conditions = [facts[access.mask]] if access.mask else []
        if access.checked:
            conditions += [index.below(facts.spread(extent, tile)) for index, extent in zip(along, view.extents)]

        offsets = Progression.of(0, len(bits))
        for index, stride in zip(along, view.strides):
            known = constant_of(stride)
            offsets += index * facts.spread(stride, tile) if known is None else index.scaled(int(known))

        run: Bases = ()
        while 1 << len(run) in offsets.steps:
            run += (1 << offsets.steps.index(1 << len(run)),)
        aligned = min(16, facts.divisor(view.base))
        vector = len(run)
        while vector and (element << vector > aligned or offsets.alignment(run[:vector]) < 1 << vector):
            vector -= 1
        varying = (i for i, bit in enumerate(run[:vector]) if any(c.step(bit) != 0 for c in conditions))
        order = run + tuple(sorted(linear.without(bits, run), key=lambda bit: offsets.step(bit) == 0))
        return Footprint(element, offsets, order, len(run), vector, next(varying, vector))

    def vector_in(self, layout: Layout, limit: int | None = None) -> Bases:
        """The registers of `layout` that one instruction can move."""
        bits = self.order[: self.vector if limit is None else limit]
        return bits[: next((i for i, bit in enumerate(bits) if bit not in layout.registers), len(bits))]

    def coalesced(self, layout: Layout) -> int:
        """How many consecutive bytes one instruction of a warp covers."""
        together = self.vector_in(layout) + layout.lanes
        run = self.order[: self.run]
        return self.element << next((i for i, bit in enumerate(run) if bit not in together), self.run)
