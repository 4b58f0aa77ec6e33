"""The tiles of a backward matmul.

The forward kernel's tiles are the wrong shape for it: the short side that was summed over becomes a side of the
result, and a long side becomes the depth. So neighbouring tiles of the gradient are merged, and the depth is split.
"""

import numpy as np

from tilewright.autograd.analysis.inspector import Instances
from tilewright.autograd.emitter import with_side
from tilewright.autograd.ops import AddTile, Contribution, array_of, view_of
from tilewright.autograd.passes.accumulators import from_matmul
from tilewright.autograd.passes.depth import compute_part, parts_for, summed_matmuls
from tilewright.autograd.passes.relayout import CannotMerge, Merger, Splitter
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path
from tilewright.core.dtypes import int32
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value, users
from tilewright.ir.types import Type
from tilewright.tile.ops import Mma

MOST_ACCUMULATED = 128 * 256
"""Elements of float32 sums in a block: 128 registers in each thread of two warpgroups."""
_LONGEST_SIDE = 256
"""Of one wgmma, and of one TMA box."""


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
    part = Value(Type(int32), name="part")
    matmuls = summed_matmuls([site.tile for site in sites_in(body)], body)
    if (parts := parts_for(matmuls, body)) > 1:
        compute_part(matmuls, Splitter(body, part, parts))
        simplify(body)
    return part, parts
