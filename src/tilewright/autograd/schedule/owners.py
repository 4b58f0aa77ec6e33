"""Kernels with a block for each tile of a gradient that several forward blocks read.

The block visits the instances that read its tile, computes each one's contribution again, and sums them in
registers, in a fixed order. If there are too few tiles to fill the machine, several blocks share a tile's list, and
each leaves a partial sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.autograd.analysis.footprints import Footprint, labels_of
from tilewright.autograd.analysis.inspector import Instances
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import AddElements, AddTile, Array, Contribution, array_of, view_of
from tilewright.autograd.passes.accumulators import optimize_sums
from tilewright.autograd.schedule.tiling import merge_tiles, sites_in, split_depth
from tilewright.autograd.schedule.worklists import ListReader, Lists
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path, free_in, substitute
from tilewright.core.dtypes import int32
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Handle
from tilewright.tile.ops import BlockId, Load, Mma, NumBlocks, Store

_THREADS_TO_FILL = 8192
"""Elements that a multiprocessor should have in flight, in a kernel that only streams memory."""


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
        wanted *= min(max(_THREADS_TO_FILL // largest, 1), 8)
    size = sum(math.prod(workspace.inspector.shape_of(array_of(site))) * site.tile.dtype.bytes for site in sites)
    return max(min(wanted // len(counts), int(counts.min()) // 4, workspace.budget // size), 1)


Write = Callable[[Emitter, int, Contribution, Value], None]
"""Emits the write of a site's tile. It gets the site's position, the site, and which share this is."""


def build(work: Work, write: Write, workspace: Workspace) -> tuple[Block, tuple[int, ...]]:
    """The kernel and its grid."""
    roots = _extract_roots(work, workspace)
    columns = {root: work.instances.filled(original).astype(np.int64) for root, original in roots.items()}
    lists, names = _lists_for(work, columns)
    emitter = Emitter(Block())
    reader = ListReader(emitter, lists, names, workspace)
    firsts = {root: reader.per_list(lists.firsts(column), f"first_{root.name}") for root, column in columns.items()}
    steps = np.arange(lists.counts.max())
    counter = next(
        (root for root in columns if len(steps) > 1 and np.array_equal(lists.offsets(columns[root]), steps)), None
    )
    start = firsts[counter] if counter else emitter.constant(0, int32)
    stops = lists.counts + (lists.firsts(columns[counter]) if counter else 0)
    stop = reader.per_list(stops, f"stop_{counter.name}" if counter else "steps")
    sites = sites_in(work.body)

    def visit(index: Value, *totals: Value) -> list[Value]:
        index.name = counter.name if counter else "step"
        step = emitter.apply("sub", index, start)
        values: dict[Value, Value] = {}
        for root, column in columns.items():
            twin = next((other for other in values if np.array_equal(columns[other], column)), None)
            is_counter = counter is not None and np.array_equal(column, columns[counter])
            values[root] = (
                index if is_counter else values[twin] if twin else reader.at_step(column, firsts[root], step, root.name)
            )
            values[root].name = values[root].name or root.name
        copies = _instantiate(emitter, work.body, values)
        for position in range(work.summed, len(sites)):
            write(emitter, position, copies[position], index)
        for total, site in zip(totals, sites):
            total.name = f"d_{array_of(site).name}_sum"
        return [emitter.apply("add", total, copy.tile) for total, copy in zip(totals, copies)]

    zeros = [emitter.like(site.tile, 0) for site in sites[: work.summed]]
    totals = emitter.for_(start, stop, emitter.constant(1, int32), zeros, visit)
    for position, (site, total) in enumerate(zip(_instantiate(emitter, work.body, firsts), totals)):
        site.tile = total
        write(emitter, position, site, reader.point[0])
    emitter.emit(Yield())
    optimize_sums(emitter.block)
    return emitter.block, reader.grid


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


def _extract_roots(work: Work, workspace: Workspace) -> dict[Value, Value]:
    """Makes the slice a function of a few integers. For each, it gives the value that the inspector knows it as.

    The indices of loads and sites come first, so that a swizzle or a division is not computed again.
    """
    body, instances = work.body, work.instances
    work.body = body.clone(twins := {})
    originals = {twin: value for value, twin in twins.items()}
    roots: dict[Value, Value] = {}

    def extract(candidates: Sequence[Value]) -> None:
        replaced = {}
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
            extent = emitter.scalar(workspace.constant(f"forward_blocks_{'xyz'[op.axis]}", workspace.grid[op.axis]))
        substitute(work.body.ops, {op.result: extent})
    remove_dead(work.body)
    used = set(free_in(work.body))
    return {root: original for root, original in roots.items() if root in used}


def _lists_for(work: Work, columns: dict[Value, np.ndarray]) -> tuple[Lists, list[str]]:
    """The lists, and names for the axes of their space, which are the tile's own indices if those fill a box."""
    site, tiles = sites_in(work.body)[0], int(work.cells.max()) + 1
    indices = [index for index in site.index if index in columns] if isinstance(site, AddTile) else []
    axes = [index for index in dict.fromkeys(indices) if np.ptp(columns[index])]
    leaders = np.unique(work.cells, return_index=True)[1]
    varying = {root for root, column in columns.items() if not np.array_equal(column, column[leaders][work.cells])}
    axes.sort(key=lambda index: _streamed_bytes(work.body, index, varying) * np.ptp(columns[index]), reverse=True)
    points, space, names = work.cells, (tiles,), ["tile"]
    if axes and varying.isdisjoint(axes) and all(columns[index].min() == 0 for index in axes):
        box = tuple(int(columns[index].max()) + 1 for index in axes)
        if math.prod(box) == tiles == labels_of([columns[index][leaders] for index in axes]).max() + 1:
            points = np.ravel_multi_index([columns[index] for index in axes], box)
            space, names = box, [index.name for index in axes]
    lists = _most_regular(points, space, list(columns.values()))
    return (lists.shared_out(work.shares), ["share", *names]) if work.shares > 1 else (lists, names)


def _streamed_bytes(body: Block, index: Value, varying: set[Value]) -> int:
    """What an iteration loads that differs along an axis. The axis with the least goes fastest, to reuse L2."""
    loads = [op for op in body.walk() if isinstance(op, Load) and index in op.index and varying.intersection(op.index)]
    return sum(op.result.size * op.result.dtype.bytes for op in loads)


def _most_regular(points: np.ndarray, space: tuple[int, ...], columns: list[np.ndarray]) -> Lists:
    """The lists, in an order in which they all move alike, if one of the obvious orders is such."""
    natural = Lists.of(points, space)
    offsets = [natural.offsets(column) for column in columns]
    if all(each is not None for each in offsets):
        return natural
    varying = [column for column, each in zip(columns, offsets) if each is None or each.any()]
    for order in (varying, varying[::-1]):
        lists = Lists.of(points, space, order)
        if all(lists.offsets(column) is not None for column in varying):
            return lists
    return natural
