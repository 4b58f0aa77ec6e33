"""The tiles of a backward matmul.

The forward kernel's tiles are the wrong shape for it: the short side that was summed over becomes a side of the
result, and a long side becomes the depth. So neighbouring tiles of the gradient are merged, and the depth is split.
"""

import math

import numpy as np

from tilewright.autograd.analysis.inspector import Instances
from tilewright.autograd.emitter import with_side
from tilewright.autograd.ops import AddTile, Contribution, array_of, view_of
from tilewright.autograd.passes.accumulators import from_matmul
from tilewright.autograd.passes.relayout import CannotMerge, Merger, Splitter
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path, applies
from tilewright.core.dtypes import int32
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value, users
from tilewright.ir.types import Type
from tilewright.tile.ops import Mma, Permute, Reshape

MOST_ACCUMULATED = 128 * 256
"""Elements of float32 sums in a block: 128 registers in each thread of two warpgroups."""
_LONGEST_SIDE = 256
"""Of one wgmma, and of one TMA box."""
_STAGE_DEPTH_BYTES = 128
"""One swizzle atom. A stage of 128 x 256 that deep takes 48 KiB, so that four fit in shared memory."""
_MOST_LIVE = 128 * 384
"""Sums and products together: 192 of the 240 registers that a thread of two consumer warpgroups can have."""


def sites_in(body: Block) -> list[Contribution]:
    return [op for op in body.ops if isinstance(op, Contribution)]


def merge_tiles(body: Block, instances: Instances, path: Path, tiles: int, workspace: Workspace) -> tuple[Block, int]:
    """The slice for as many successive iterations at once as suits, and that number. There are `tiles` in all."""
    matmuls = [op for op in body.walk() if isinstance(op, Mma)]
    is_plain = matmuls and not any(from_matmul(operand, body) for op in matmuls for operand in (op.a, op.b))
    if not (is_plain and path and isinstance(loop := path[-1][0], For) and constant_of(loop.step) == 1):
        return body, 1
    sites = sites_in(body)
    if not all(isinstance(site, AddTile) and site.index.count(loop.index) == 1 for site in sites):
        return body, 1
    area = sum(site.tile.size for site in sites) * sites[0].tile.dtype.bytes // 4
    side = max(site.tile.shape[_axis_of(site, loop)] for site in sites)
    for factor in (8, 4, 2):
        fits = area * factor <= MOST_ACCUMULATED and side * factor <= _LONGEST_SIDE
        if (
            fits
            and tiles // factor >= 0.9 * workspace.machine.processors
            and _is_divisible(sites, loop, instances, factor)
        ):
            merged = body.clone({})
            try:
                _merge(merged, loop, factor)
            except CannotMerge:
                break
            return merged, factor
    return body, 1


def _axis_of(site: Contribution, loop: For) -> int:
    assert isinstance(site, AddTile)
    return site.index.index(loop.index)


def _is_divisible(sites: list[Contribution], loop: For, instances: Instances, factor: int) -> bool:
    """Whether every run of the loop is made of whole groups of iterations, but for tiles outside the arrays."""
    assert instances.parent is not None
    if instances.parent.iteration_counts(loop) is None:
        return False
    start, stop = (instances.parent.filled(bound) for bound in (loop.start, loop.stop))
    ragged = stop[stop % factor != 0]
    for site in sites:
        axis, view = _axis_of(site, loop), view_of(site)
        extent = instances.inspector.shape_of(array_of(site))[view.order[axis]]
        if np.any(ragged.astype(np.int64) * site.tile.shape[axis] < extent):
            return False
    return not np.any(start % factor)


def _merge(body: Block, loop: For, factor: int) -> None:
    merger = Merger(body, loop.index, factor)
    for site in sites_in(body):
        assert isinstance(site, AddTile)
        axis = _axis_of(site, loop)
        if site.steps[axis] != site.tile.shape[axis]:
            raise CannotMerge
        site.tile = merger(site.tile, axis)
        site.steps = with_side(site.steps, axis, site.tile.shape[axis])
        site.index = (*site.index[:axis], merger.merged, *site.index[axis + 1 :])
    simplify(body)
    if users(body)[loop.index] != [merger.merged.op]:
        raise CannotMerge


def split_depth(body: Block) -> tuple[Value, int]:
    """Makes the slice compute one part of its matmuls' depth. Gives the value that says which, and their number."""
    part, uses = Value(Type(int32), name="part"), users(body)
    found = [_summed_matmuls(site.tile, uses) for site in sites_in(body)]
    matmuls = [op for each in found for op in each or ()]
    if None in found or not matmuls or (parts := _parts_for(body, matmuls)) == 1:
        return part, 1
    splitter = Splitter(body, part, parts)
    for op in matmuls:
        op.a, op.b = splitter(op.a, 1), splitter(op.b, 0)
    simplify(body)
    return part, parts


def _summed_matmuls(tile: Value, uses: dict) -> list[Mma] | None:
    """The matmuls of which a tile is the sum, if it is nothing else."""
    op = tile.op
    if constant_of(tile) == 0:
        return []
    terms = applies(tile, "add")
    if isinstance(op, Reshape | Permute):
        terms = (op.source,)
    elif isinstance(op, Mma) and len(tile.shape) == 2:
        terms = (op.acc,)
    found = [_summed_matmuls(term, uses) for term in terms]
    if not terms or None in found or len(uses[tile]) > 1:
        return None
    return [*(matmul for each in found for matmul in each or ()), *([op] if isinstance(op, Mma) else [])]


def _parts_for(body: Block, matmuls: list[Mma]) -> int:
    depth = math.gcd(*(op.a.shape[1] for op in matmuls))
    least = _STAGE_DEPTH_BYTES // matmuls[0].a.dtype.bytes
    products = sum(op.result.size for op in body.walk() if isinstance(op, Mma) and op not in matmuls)
    sums = sum(site.tile.size for site in sites_in(body))
    parts = 1
    while depth % (2 * parts * least) == 0 and (not products or sums + products // parts > _MOST_LIVE):
        parts *= 2
    return parts
