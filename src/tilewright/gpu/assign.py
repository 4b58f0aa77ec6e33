"""Choosing a layout for each tile.

Anchors, the strongest first, flood their layout through the operations that can keep it. The result
is only a preference: wherever two choices meet, the lowering converts.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from tilewright.gpu.footprint import Footprint, Indexed, tile_of
from tilewright.gpu.survey import Survey, origin
from tilewright.gpu.tiling import Tiling
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Handle
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.tile import foreign, ops

Link = tuple[Value, Value, Bases | None]
"""From a tile to one that can follow its layout, with the map between their indices."""


def assign_layouts(survey: Survey, tilings: dict[Op, Tiling], thread_bits: int) -> dict[Value, Layout]:
    """A layout for every tile of more than one element, other than formulas."""
    links: dict[Value, list[tuple[Value, Bases | None]]] = defaultdict(list)
    for op in survey.ops:
        for source, follower, mapping in _links(op):
            if source not in survey.formulas or source.op is op:
                links[source].append((follower, mapping))

    layouts: dict[Value, Layout] = {}
    for anchor in _anchors(survey, tilings, thread_bits):
        pending = deque([anchor])
        while pending:
            value, layout = pending.popleft()
            if value.size > 1 and value not in layouts:
                layouts[value] = layout
                pending += [(v, layout if m is None else layout.through(m)) for v, m in links[value]]
    return {value: layout for value, layout in layouts.items() if value not in survey.formulas}


def coalescing(survey: Survey, access: ops.Access, thread_bits: int) -> Layout:
    """The layout that suits an access. If rows are to be folded, warps take different rows."""
    footprint: Footprint = survey.footprints[access]
    vector = 0 if isinstance(access, ops.Atomic) else footprint.vector
    rows = footprint.order[footprint.run :] if survey.has(ops.Reduce) or survey.has(ops.Scan) else ()
    if len(rows) < thread_bits - LANE_BITS and _joins_rows(survey, tile_of(access), rows):
        rows = ()  # Warps must share rows anyway; with columns of their own, they need not also share those.
    return Layout.blocked(footprint.order, vector, thread_bits, rows)


def _joins_rows(survey: Survey, tile: Value, rows: Bases) -> bool:
    """Whether a tile of this shape is folded to one row, or made by repeating one."""
    pairs = [(op.result, op.source) for op in survey.ops if isinstance(op, ops.Broadcast)]
    pairs += [(op.sources[0], op.results[0]) for op in survey.ops if isinstance(op, ops.Reduce)]
    return any(
        large.shape == tile.shape
        and small.size << len(rows) == tile.size
        and small not in survey.formulas
        and not any(linear.compose(linear.project(large.shape, small.shape), rows))
        for large, small in pairs
    )


def _anchors(survey: Survey, tilings: dict[Op, Tiling], thread_bits: int) -> Iterator[tuple[Value, Layout]]:
    for tiling in tilings.values():
        yield tiling.op.result, tiling.layout("acc")
    for tiling in tilings.values():
        if not isinstance(origin(tiling.op.a).op, ops.Access):
            yield tiling.op.a, tiling.layout("a")

    anchors = [(tile_of(op), coalescing(survey, op, thread_bits), f.vector) for op, f in survey.footprints.items()]
    for op in survey.ops:
        for tile in op.results:
            if not isinstance(tile.type, Handle) and tile.size > 1 and tile not in survey.formulas:
                anchors.append((tile, Layout.blocked(linear.index_bits(tile.shape), 2, thread_bits), -1))
    for tile, layout, _ in sorted(anchors, key=lambda anchor: (anchor[0].size, anchor[2]), reverse=True):
        yield tile, layout


def _alike(first: Value, *others: Value | None) -> Iterator[Link]:
    for other in others:
        if other is not None and other.size == first.size:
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
        case _ if isinstance(op, Indexed):
            yield from _alike(tile_of(op), *(v for v in op.operands() if v is not op.view))
