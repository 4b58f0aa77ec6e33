"""The layout that suits each tile, and the layouts in which operations want their operands.

Anchors, the strongest first, flood their layout through the operations that can keep it: the accumulators of matmuls,
then their left operands, then accesses to global memory from the largest down. The result is only a preference.
Wherever two choices meet, there will be a conversion.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from tilewright.gpu.analysis.contiguity import SECTOR
from tilewright.gpu.analysis.corners import odd_bits
from tilewright.gpu.analysis.program import Program, is_load, origin
from tilewright.gpu.analysis.scratch import choosing_bits
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import leading
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value
from tilewright.layout import linear, shared
from tilewright.layout.linear import Bases
from tilewright.layout.mma import Unit
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.tile import foreign, ops

Link = tuple[Value, Value, Bases | None]
"""From a tile to one that can follow its layout, with the map between their indices."""

DEFAULT_VECTOR_BITS = 2
"""Four neighbours in a thread make a 16-byte access to shared memory for the commonest element, of four bytes."""
SHORTEST_RUN = 2 * SECTOR
"""Bytes of a row that neighbouring lanes must cover: four lanes of 16 bytes each."""
FEW_ELEMENTS = 2
"""If each thread has no more, a conversion's barrier costs more than any order of accesses can."""
SHORTEST_EVEN_RUN = SECTOR
"""Bytes. Lanes may leave a row of odd x 2^k after 2^k elements, if those fill a sector."""


class Layouts:
    """The preferred layouts within one partition."""

    def __init__(self, program: Program, thread_bits: int, block_bits: int = 0) -> None:
        self.program, self.thread_bits, self.block_bits = program, thread_bits, block_bits

    def launched(self, layout: Layout) -> Layout:
        """`layout`, with nothing in warps that are absent. Of three warpgroups, the third then repeats the first."""
        if not self.program.has_absent_warps:
            return layout
        return Layout.around((*layout.threads[:-1], 0), layout.bits, layout.blocks)

    def default(self, tile: Value) -> Layout:
        bits = linear.index_bits(tile.shape)
        return self.launched(Layout.blocked(bits, DEFAULT_VECTOR_BITS, self.thread_bits, block_bits=self.block_bits))

    def flood(self) -> dict[Value, Layout]:
        """A layout for every tile that is not rematerialised."""
        rematerialised = self.program.rematerialised
        followers: dict[Value, list[tuple[Value, Bases | None]]] = defaultdict(list)
        for op in self.program.ops:
            for source, follower, mapping in _links(op):
                if source not in rematerialised or source.op is op:
                    followers[source].append((follower, mapping))

        found: dict[Value, Layout] = {}
        for anchor in self._anchors():
            pending, is_accumulator = deque([anchor]), isinstance(anchor[0].op, g.Mma)
            while pending:
                value, layout = pending.popleft()
                if value.size > 1 and value not in found:
                    found[value] = layout
                    for follower, mapping in followers[value]:
                        pending.append((follower, layout if mapping is None else layout.through(mapping)))
                    if is_accumulator and not layout.replicas:
                        pending += _joined(self.program, value, layout)
        return {value: layout for value, layout in found.items() if value not in rematerialised}

    def _anchors(self) -> Iterator[tuple[Value, Layout]]:
        program = self.program
        for op in program.all(g.Mma):
            yield op.result, op.tiling.layout("acc")
        unpacked = program.downstream(op.result for op in program.all(g.Unpack)) if program.has(g.Unpack) else ()
        for op in program.all(g.Mma):
            source = origin(op.a).op
            if is_tile(op.a) and not is_load(source) and not isinstance(source, g.SharedLoad):
                yield op.a, op.tiling.layout("a")
            if op.tiling.unit is Unit.MMA and op.b in unpacked:
                yield op.b, op.tiling.layout("b")
        for look_up in program.all(g.LookUp):
            yield look_up.table, _in_lanes(look_up.table, self.thread_bits, self.block_bits)

        accesses = program.all(g.Load, g.Store, g.Atomic)
        ranked = [(_strength(op), op.at, self.coalesced(op)) for op in accesses]
        ranked += [(len(op.vector), op.at, self.one_thread_each(op.at, op.vector)) for op in program.all(g.AsyncCopy)]
        tiles = (tile for op in program.ops for tile in op.results if is_tile(tile))
        ranked += [(-1, tile, self.default(tile)) for tile in tiles if tile not in program.rematerialised]
        for _, value, layout in sorted(ranked, key=lambda anchor: (anchor[1].size, anchor[0]), reverse=True):
            yield value, layout

    # ---- Global memory

    def coalesced(self, access: g.Access) -> Layout:
        """The layout that suits an access. If rows are to be reduced, warps take different rows."""
        footprint = access.where.footprint
        vector = _widest(access)
        rows = footprint.order[footprint.run :] if self.program.has(ops.Reduce, ops.Scan) else ()
        if len(rows) < self.thread_bits - LANE_BITS and self._joins_rows(access.at, rows):
            rows = ()  # Warps must share rows anyway; with columns of their own, they need not also share those.
        order, odd = footprint.order, odd_bits(access.where)
        even = linear.without(order, odd)
        if odd and footprint.element << len(leading(order[: footprint.run], among=even)) >= SHORTEST_EVEN_RUN:
            order, rows = even + odd, linear.without(rows, odd)  # The padding then takes whole registers, not lanes.
        return self.launched(Layout.blocked(order, vector, self.thread_bits, rows, self.block_bits))

    def one_thread_each(self, at: Value, unit: Bases) -> Layout:
        """The layout in which neighbouring threads take neighbouring units, whose elements the bits `unit` count."""
        assert isinstance(at.op, g.Locate)
        order = at.op.footprint.order
        units = Layout.blocked(linear.without(order, unit), 0, self.thread_bits, block_bits=self.block_bits)
        return self.launched(Layout.around(units.threads, order, units.blocks))

    def suits(self, access: g.Access, layout: Layout) -> bool:
        """Whether to make an access straight in `layout`, rather than convert from or to a better one.

        L1 gathers a warp's loads, so those need only fill chunks. Stores go through to L2, and must fill sectors.
        """
        footprint = access.where.footprint
        if isinstance(access, g.Store) and footprint.segment and footprint.can_store(self.coalesced(access)):
            return footprint.can_store(layout)
        wanted = min(
            shared.CHUNK if isinstance(access, g.Load) else SECTOR, footprint.coalesced(self.coalesced(access))
        )
        return footprint.coalesced(layout) >= wanted or access.at.size <= FEW_ELEMENTS << self.thread_bits

    def for_store(self, op: g.Store | g.Atomic, held: Layout, stmatrix: bool) -> Layout:
        """`held` if that will do, else a coalesced layout that is cheap to reach from it."""
        if self.suits(op, held):
            return held
        footprint, choices = op.where.footprint, [self.coalesced(op)]
        # With only four lanes along a row, the others can take what `held` has in registers, as ldmatrix transposes.
        run = footprint.order[: _widest(op) + 2]
        order = run + linear.without(held.registers, run)[:3]
        narrow = Layout.blocked(order + linear.without(footprint.order, order), _widest(op), self.thread_bits)
        if self.block_bits or footprint.segment:
            return choices[0]
        if isinstance(op, g.Store) and _has_long_odd_rows(op):
            # Warps take whole rows. A thread's elements of one row then share an address, which saves its registers.
            last = footprint.order[len(footprint.order) - (self.thread_bits - LANE_BITS) :]
            return self.launched(Layout.blocked(footprint.order, 0, self.thread_bits, warps_first=last))
        if footprint.coalesced(narrow) >= SHORTEST_RUN:
            choices.append(self.launched(narrow))
        return min(choices, key=lambda choice: shared.between(held, choice, footprint.element, stmatrix)[0])

    def _joins_rows(self, tile: Value, rows: Bases) -> bool:
        """Whether a tile of this shape is reduced to one row, or made by repeating one."""
        pairs = [(op.result, op.source) for op in self.program.all(ops.Broadcast)]
        pairs += [(op.sources[0], op.results[0]) for op in self.program.all(ops.Reduce)]
        return any(
            large.shape == tile.shape
            and small.size << len(rows) == tile.size
            and small not in self.program.rematerialised
            and not any(linear.compose(linear.project(large.shape, small.shape), rows))
            for large, small in pairs
        )


def _has_long_odd_rows(op: g.Store) -> bool:
    """Whether it stores single elements, to several rows that are each longer than a warp."""
    footprint = op.where.footprint
    return footprint.vector == 0 and LANE_BITS < footprint.run < len(footprint.order) and not odd_bits(op.where)


def _strength(access: g.Access) -> int:
    """Among accesses of one size, the one with the longest vectors leads. Wide atomics, the slowest, lead them all."""
    is_wide_atomic = isinstance(access, g.Atomic) and access.vector
    return shared.CHUNK if is_wide_atomic else access.where.footprint.vector


def _widest(access: g.Access) -> int:
    """The number of index bits that one instruction can cover."""
    return len(access.vector) if isinstance(access, g.Atomic) else access.where.footprint.vector


def operand_layout(op: Op, operand: Value, layout: Layout) -> Layout:
    """Where an operand must be for `op` to give its result in `layout` without moving data between threads."""
    if isinstance(op, ops.Permute):
        return layout.through(linear.unpermute(op.source.shape, op.axes))
    if isinstance(op, ops.Broadcast | ops.Cat | ops.Insert):
        return layout.through(linear.project(op.result.shape, operand.shape))
    if isinstance(op, g.LookUp) and operand is op.table:
        return _in_lanes(operand, len(layout.threads), len(layout.blocks))
    if isinstance(op, g.Unpack):
        return packed_layout(layout, op.mapping, operand.shape)
    return layout


def packed_layout(layout: Layout, mapping: Bases, shape: tuple[int, ...]) -> Layout:
    """Of the tile that holds the fields of one in `layout`. Elements that hold none of them lie in more registers."""
    held = layout.through(mapping)
    return Layout(held.registers + linear.without(linear.index_bits(shape), held.bits), held.threads, held.blocks)


def _in_lanes(table: Value, thread_bits: int, block_bits: int) -> Layout:
    """An entry for each lane, repeated through the warp, and in every other."""
    entries = linear.index_bits(table.shape)
    return Layout((), entries + (0,) * (thread_bits - len(entries)), (0,) * block_bits)


def _joined(program: Program, part: Value, layout: Layout) -> Iterator[tuple[Value, Layout]]:
    """The tiles that `cat` makes of `part`, each laid out so that a thread keeps its elements of all the parts.

    Parts that are only cut out and joined again are being moved anyway, so those go where their users want them.
    """
    for op in program.users.get(part, ()):
        if isinstance(op, ops.Cat) and not isinstance(origin(part).op, ops.Extract):
            placed = layout.through(linear.embed(part.shape, op.result.shape))
            yield op.result, Layout(placed.registers + choosing_bits(op.result, part), placed.threads, placed.blocks)


def _alike(first: Value, *others: Value) -> Iterator[Link]:
    for other in others:
        if other.size == first.size:
            yield from ((first, other, None), (other, first, None))


def _smaller(large: Value, small: Value) -> Link:
    return large, small, linear.project(large.shape, small.shape)


def _links(op: Op) -> Iterator[Link]:
    match op:
        case Elementwise() | Cast() | Select() | Bitcast() | ops.Reshape():
            yield from _alike(op.result, *op.operands())
        case foreign.PerElement():
            yield from _alike(*op.results, *op.args)
        case ops.Permute(source, axes):
            yield source, op.result, linear.permute(source.shape, axes)
            yield op.result, source, linear.unpermute(source.shape, axes)
        case ops.Broadcast() | ops.Cat():
            yield from (_smaller(op.result, operand) for operand in op.operands())
        case ops.Insert(source, _, part):
            yield from _alike(op.result, source)
            yield _smaller(op.result, part)
        case ops.Extract(source):
            yield _smaller(source, op.result)
        case g.Unpack(source) if linear.without(sorted(op.mapping), ()) == linear.index_bits(source.shape):
            yield op.result, source, op.mapping
            if source.size == op.result.size:
                yield source, op.result, linear.positions(op.mapping, linear.index_bits(source.shape))
        case ops.Take(_, indices):
            yield from _alike(op.result, indices)
        case ops.Reduce(sources):
            yield from _alike(*sources)
            yield from (_smaller(sources[0], result) for result in op.results)
        case ops.Scan(sources):
            yield from _alike(*sources, *op.results)
        case ops.Mma(_, _, acc):
            yield from _alike(op.result, acc)
        case If() | For() | Loop():
            for value, sources in joins(op):
                yield from _alike(value, *sources)
        case g.ElementsAt():
            yield from _alike(op.result, *filter(is_tile, op.operands()))
        case g.Load() | g.Store() | g.Atomic():
            yield from _alike(op.at, *op.results, *filter(is_tile, op.operands()))
