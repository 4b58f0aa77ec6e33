"""Kernels with a block for each tile of a gradient that several forward blocks read.

The block visits the instances that read its tile, computes each one's contribution again, and sums them in
registers, in a fixed order. If there are too few tiles to fill the machine, several blocks share a tile's list, and
each leaves a partial sum.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.autograd.analysis.footprints import Footprint, labels_of
from tilewright.autograd.analysis.inspector import Instances
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import AddElements, AddTile, Array, Contribution, array_of, view_of
from tilewright.autograd.passes.accumulators import from_matmul, optimize_sums
from tilewright.autograd.passes.peeling import peel_ends
from tilewright.autograd.schedule.guards import branch_on_guards
from tilewright.autograd.schedule.tiling import merge_tiles, sites_in, split_depth
from tilewright.autograd.schedule.worklists import Columns, Cursor, ListReader, Lists, Switch, locate
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path, free_in, substitute
from tilewright.core.dtypes import int32
from tilewright.ir.control import If, Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Handle
from tilewright.tile.ops import BlockId, Load, Mma, NumBlocks, Store

_CACHED_BYTES = 24 << 20
"""What stays in an H100's L2 while all multiprocessors read it: one of its two halves."""
_BAND = 8
"""A wide matmul's tiles are taken this many rows at a time, so that a wave of blocks covers a patch, not a strip."""
_ELEMENTS_IN_FLIGHT = 8192
"""Elements that a multiprocessor should have in flight, in a kernel that only streams memory."""
_MOST_RESIDENT = 8
"""Blocks of such a kernel on one multiprocessor."""
_SHARE_LENGTH = 4
"""A share of a list has over half this many instances, so that storing its partial sum is the lesser part."""


@dataclass
class Work:
    """A slice, and the instances of it that sum into each tile. Its first `summed` sites are the shared ones."""

    body: Block
    summed: int
    instances: Instances
    cells: np.ndarray
    """For each instance, the number of its tile."""
    shares: int = 1


def prepare(body: Block, summed: int, footprint: Footprint, path: Path, workspace: Workspace) -> Work:
    """Chooses the tiles, and how many blocks share each."""
    rows, cells = footprint.rows, footprint.cells
    for site in sites_in(body)[:summed]:
        if isinstance(site, AddElements) and site.mask:
            with inserting(body, body.ops.index(site)) as emitter:
                site.tile, site.mask, site.checked = emitter.where(site.mask, site.tile, 0.0), None, True
    body, factor = merge_tiles(body, footprint.instances, path, len(footprint.leaders), workspace)
    if factor > 1:
        is_kept = footprint.instances.filled(path[-1][1].args[0])[rows] % factor == 0
        rows, cells = rows[is_kept], labels_of([cells[is_kept]])
    part, parts = split_depth(body)
    inspector, which = workspace.inspector, np.tile(np.arange(parts, dtype=np.int32), len(rows))
    work = Work(
        body, summed, Instances(inspector, footprint.instances, rows.repeat(parts), {part: which}), cells.repeat(parts)
    )
    work.shares = _shares(work, workspace)
    return work


def _shares(work: Work, workspace: Workspace) -> int:
    counts, sites = np.bincount(work.cells), sites_in(work.body)[: work.summed]
    wanted = workspace.machine.processors
    if not any(isinstance(op, Mma) for op in work.body.walk()):
        largest = max(result.size for op in work.body.walk() for result in op.results)
        wanted *= min(max(_ELEMENTS_IN_FLIGHT // largest, 1), _MOST_RESIDENT)
    size = sum(math.prod(workspace.inspector.shape_of(array_of(site))) * site.tile.dtype.bytes for site in sites)
    most = _rounded_up(int(counts.min())) // _SHARE_LENGTH
    return max(min(wanted // len(counts), most, workspace.budget // size), 1)


def lengths_shared_alike(length: int, workspace: Workspace) -> tuple[int, int | None]:
    """The least and the greatest length of a list that gets as many shares as one of this length. None is no limit."""
    greatest, ample = _rounded_up(length), ample_length(workspace)
    return min(greatest, ample) // 2 + 1, greatest if greatest < ample else None


def ample_length(workspace: Workspace) -> int:
    """A list this long gets as many shares as any."""
    return _rounded_up(workspace.machine.processors * _MOST_RESIDENT * _SHARE_LENGTH)


def _rounded_up(length: int) -> int:
    """To a power of two."""
    return 1 << (length - 1).bit_length()


Write = Callable[[Emitter, int, Contribution, Value], None]
"""Emits the write of a site's tile. It gets the site's position, the site, and which share this is."""


def build(work: Work, write: Write, workspace: Workspace) -> tuple[Block, tuple[int, ...], int | None]:
    """The kernel, its grid, and the axis of the forward grid that it sweeps, if any."""
    columns, conditions = _extract_roots(work, workspace)
    lists, names = _lists_for(work, columns)
    switches = _extract_switches(work.body, conditions, lists)
    used = set(free_in(work.body))
    emitter = Emitter(Block())
    grid, share, point = _locate(emitter, lists.space, names, work.shares, workspace)
    swept = None if switches else _swept_axis(work, lists)  # A switch turns at a step, which is for one length.
    reader = ListReader(emitter, lists, point, workspace)
    cursor = Cursor(reader, {root: column for root, column in columns.items() if root in used}, switches, swept)
    sites = sites_in(work.body)

    def visit(index: Value, *totals: Value) -> list[Value]:
        copies = _instantiate(emitter, work.body, cursor.at(index))
        for position in range(work.summed, len(sites)):
            write(emitter, position, copies[position], index)
        for total, site in zip(totals, sites):
            total.name = f"d_{array_of(site).name}_sum"
        return [emitter.apply("add", total, copy.tile) for total, copy in zip(totals, copies)]

    zeros = [emitter.like(site.tile, 0) for site in sites[: work.summed]]
    start, step = emitter.apply("add", cursor.start, share), reader.number(work.shares, "shares")
    totals = emitter.for_(start, cursor.stop, step, zeros, visit)
    for position, (site, total) in enumerate(zip(_instantiate(emitter, work.body, cursor.at_first()), totals)):
        site.tile = total
        write(emitter, position, site, share)
    emitter.emit(Yield())
    optimize_sums(emitter.block)
    peel_ends(emitter.block, cursor.tests)
    branch_on_guards(emitter.block)
    remove_dead(emitter.block)
    return emitter.block, grid, swept


def _locate(
    emitter: Emitter, space: tuple[int, ...], names: Sequence[str], shares: int, workspace: Workspace
) -> tuple[tuple[int, ...], Value, list[Value]]:
    """The grid, which share of a list this block sums, and that list's point in the space."""
    zero = emitter.constant(0, int32)
    if shares == 1:
        grid, point = locate(emitter, space, names, workspace)
        return grid, zero, point
    if math.prod(space) == 1:
        grid, (share,) = locate(emitter, (shares,), ["share"], workspace)
        return grid, share, [zero] * len(space)
    grid, (share, *point) = locate(emitter, (shares, *space), ["share", *names], workspace)
    return grid, share, point


def _swept_axis(work: Work, lists: Lists) -> int | None:
    """The axis of the forward grid along which every list has one instance of each block, in order."""
    for axis, blocks in enumerate(work.instances.inspector.grid):
        is_as_long = blocks > 1 and np.all(lists.counts == blocks)
        if is_as_long and np.array_equal(work.instances.coordinates(axis)[lists.members], lists.steps):
            return axis
    return None


def store_share(emitter: Emitter, site: Contribution, stack: Array, share: Value) -> None:
    """Stores a site's tile in one layer of an array that has the gradient's axes after a first one."""
    view, shape = view_of(site), (1, *site.tile.shape)
    sliced, order = tuple(axis + 1 for axis in view.sliced), (0, *(axis + 1 for axis in view.order))
    layered = emitter.emit(
        replace(view, array=stack, sliced=sliced, order=order), Handle(stack.dtype, (0,) * stack.ndim)
    )[0]
    if isinstance(site, AddTile):
        tile = emitter.reshape(site.tile, shape)
        emitter.emit(Store(layered, (share, *site.index), (1, *site.steps), tile))
    else:
        indices = (emitter.broadcast(share, site.tile.shape), *site.indices)
        emitter.store_at(replace(site, view=layered, indices=indices), stack, site.tile)


def _instantiate(emitter: Emitter, body: Block, roots: dict[Value, Value]) -> list[Contribution]:
    """Emits the slice for these values of its roots, and gives its sites without emitting them."""
    twins = {root: emitter.cast(value, root.dtype) for root, value in roots.items()}
    copies = [op.clone(twins) for op in body.ops[:-1]]
    emitter.block.ops += [op for op in copies if not isinstance(op, Contribution)]
    return [op for op in copies if isinstance(op, Contribution)]


def _extract_roots(work: Work, workspace: Workspace) -> tuple[Columns, dict[If, np.ndarray]]:
    """Makes the slice a function of a few integers. Gives their values in each instance, and the known conditions.

    The indices of loads and sites come first, so that a swizzle or a division is not computed again.
    """
    body, instances = work.body, work.instances
    twins: dict[Value, Value] = {}
    work.body = body.clone(twins)
    originals = {twin: value for value, twin in twins.items()}
    roots: dict[Value, Value] = {}

    def extract(candidates: Sequence[Value]) -> None:
        replaced: dict[Value, Value] = {}
        for value in dict.fromkeys(candidates):
            original = originals.get(value, value)
            if value not in roots and (column := instances.column(original)) is not None and column.ndim:
                replaced[value] = Value(value.type, name=value.name or "index")
                roots[replaced[value]] = original
        substitute(work.body.ops, replaced)
        remove_dead(work.body)

    accesses = [*sites_in(work.body), *work.body.ops]
    extract([index for op in accesses if isinstance(op, Load | Store) for index in op.index])
    extract([*(op.result for op in work.body.walk() if isinstance(op, BlockId)), *free_in(work.body)])
    for op in [op for op in work.body.walk() if isinstance(op, NumBlocks)]:
        with inserting(work.body, 0) as emitter:
            extent = emitter.scalar(workspace.forward_blocks(op.axis))
        substitute(work.body.ops, {op.result: extent})
    remove_dead(work.body)
    used = set(free_in(work.body))
    columns = {root: instances.filled(original).astype(np.int64) for root, original in roots.items() if root in used}
    branches = {op: originals.get(op.condition, op.condition) for op in work.body.ops if isinstance(op, If)}
    known = {op: instances.filled(value) for op, value in branches.items() if instances.column(value) is not None}
    return columns, known


def _extract_switches(body: Block, conditions: dict[If, np.ndarray], lists: Lists) -> dict[Value, Switch]:
    """A condition that changes at most twice along each list becomes a test of the step, which can split the loop."""
    switches = {}
    for branch, column in conditions.items() if any(isinstance(op, Mma) for op in body.ops) else ():
        if switch := lists.switch(column):
            branch.condition = Value(branch.condition.type, name=branch.condition.name)
            switches[branch.condition] = switch
    remove_dead(body)
    return switches


def _lists_for(work: Work, columns: Columns) -> tuple[Lists, list[str]]:
    """The lists, and names for the axes of their space."""
    leaders = np.unique(work.cells, return_index=True)[1]
    axes = _tile_axes(work, {root: column[leaders] for root, column in columns.items()}, columns, leaders)
    space = tuple(int(coordinates.max()) + 1 for _, coordinates in axes)
    points = np.ravel_multi_index([coordinates for _, coordinates in axes], space)[work.cells]
    return _most_regular(points, space, list(columns.values())), [name for name, _ in axes]


def _tile_axes(work: Work, firsts: Columns, columns: Columns, leaders: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Each axis's name and each tile's coordinate along it, slowest first: the tiles' own indices, if those fill a box.

    The order is for reuse in L2. Blocks that run at the same time should share the most, so the fastest axis is the
    one along which the loops' loads differ least.
    """
    site, tiles = sites_in(work.body)[0], len(leaders)
    varying = {root for root, column in columns.items() if not np.array_equal(column, firsts[root][work.cells])}
    indices = dict.fromkeys(site.index if isinstance(site, AddTile) else ())
    axes = [index for index in indices if index in columns and index not in varying and np.ptp(firsts[index])]
    box = tuple(int(firsts[index].max()) + 1 for index in axes)
    if not axes or any(firsts[index].min() for index in axes) or math.prod(box) != tiles:
        return [("tile", np.arange(tiles))]
    points = np.ravel_multi_index([firsts[index] for index in axes], box)
    if len(np.unique(points)) < tiles:
        return [("tile", np.arange(tiles))]
    streamed = [op for op in work.body.walk() if isinstance(op, Load) and varying.intersection(op.index)]

    @functools.cache
    def distinct_bytes(axis: int) -> int:
        """What the loops of one line of tiles along this axis load."""
        is_on_line = np.all(
            [firsts[index] == 0 for index in axes if index is not axes[axis]] or [[True] * tiles], axis=0
        )
        line = np.flatnonzero(is_on_line[work.cells])
        places = ([columns[index][line] for index in op.index if index in columns] for op in streamed)
        counts = (labels_of([each - each.min() for each in place]).max() + 1 for place in places)
        return sum(int(count) * op.result.size * op.result.dtype.bytes for count, op in zip(counts, streamed))

    order = sorted(range(len(axes)), key=distinct_bytes, reverse=True)
    named = [(axes[axis].name, firsts[axes[axis]]) for axis in order]
    is_wide = len(order) > 1 and distinct_bytes(order[-1]) > _CACHED_BYTES and box[order[-1]] > 2 * _BAND
    is_wide = is_wide and not any(isinstance(op, Mma) and from_matmul(op.a, work.body) for op in work.body.ops)
    if is_wide and box[order[-2]] % _BAND == 0 and box[order[-2]] > _BAND:
        (name, coordinates), fastest = named[-2:]
        named[-2:] = [(f"{name}_band", coordinates // _BAND), fastest, (f"{name}_in_band", coordinates % _BAND)]
    return named


def _most_regular(points: np.ndarray, space: tuple[int, ...], columns: list[np.ndarray]) -> Lists:
    """The lists, in an order in which they all move alike, if one of the obvious orders is such."""
    natural = Lists.of(points, space)
    offsets = [natural.offsets(column) for column in columns]
    if all(each is not None for each in offsets):
        return natural
    varying = [column for column, each in zip(columns, offsets) if each is None or each.any()]
    for order in (*([column] for column in varying), varying, varying[::-1]):
        lists = Lists.of(points, space, order)
        if all(lists.offsets(column) is not None for column in varying):
            return lists
    return natural
