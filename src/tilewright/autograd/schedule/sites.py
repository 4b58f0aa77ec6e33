"""Choosing, for each contribution in the adjoint, who adds it up.

| A load's tiles                                  | Who adds up its gradient                                   |
| ----------------------------------------------- | ---------------------------------------------------------- |
| Belong to one block each                        | That block, in a kernel on the forward grid                |
| Are read whole by several blocks or iterations  | A block for each tile, in a kernel of its own (`owners`)   |
| Overlap irregularly, or are chosen by data      | Atomics (`atomics`)                                        |
"""

import enum
from dataclasses import dataclass, field

import numpy as np

from tilewright.autograd.analysis.footprints import Footprint, blocks_are_apart, footprint_of, touch_once
from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import Array, Contribution, array_of
from tilewright.autograd.schedule import guards
from tilewright.autograd.schedule.slicing import Slice, Slicer
from tilewright.autograd.schedule.tiling import MOST_ACCUMULATED
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path

_WORTH_STASHING = 16
"""A contribution this many times smaller than the tile that it is reduced from is stashed, not computed again."""


class Method(enum.Enum):
    PRIVATE = enum.auto()
    SHARED = enum.auto()
    ATOMIC = enum.auto()


@dataclass(eq=False)
class Site:
    """A contribution in the adjoint, and what has been decided about it."""

    op: Contribution
    path: Path
    footprint: Footprint
    method: Method = Method.ATOMIC
    slice: Slice = field(default_factory=Slice)
    """For a shared site, how its owners get each instance's tile."""
    undecided: Path = ()
    """The steps of its path whose tests its owners repeat."""
    buffer: Array | None = None
    is_first: bool = False
    """Whether it finds nothing in its buffer to add to."""

    @property
    def array(self) -> Array:
        return array_of(self.op)

    @property
    def written(self) -> Footprint:
        return self.footprint.distinct() if self.method is Method.SHARED else self.footprint

    def write(self, emitter: Emitter, op: Contribution) -> None:
        """Emits the write of this site, or of a copy of it."""
        assert self.buffer is not None
        tile = op.tile
        if not self.is_first:
            tile = emitter.apply("add", emitter.cast(emitter.load_at(op, self.buffer), tile.dtype), tile)
        emitter.store_at(op, self.buffer, tile)


@dataclass(eq=False)
class Group:
    """The sites of one owners' kernel. The `riders` are private sites that need the same work."""

    sites: list[Site]
    riders: list[Site] = field(default_factory=list)

    def has_room_for(self, site: Site) -> bool:
        fits = sum(each.op.tile.size for each in (site, *self.sites)) <= MOST_ACCUMULATED
        return fits and all(_can_join(site, other) for other in self.sites)


class Chooser:
    def __init__(self, sites: list[Site], slicer: Slicer, workspace: Workspace) -> None:
        self.sites, self.slicer, self.workspace = sites, slicer, workspace

    def run(self) -> list[Group]:
        """Gives each site its method, and each shared one a group."""
        for site in self.sites:
            site.method = self._choose(site)
        return self._group()

    def _with(self, method: Method) -> list[Site]:
        return [site for site in self.sites if site.method is method]

    def _choose(self, site: Site) -> Method:
        footprint = site.footprint
        if footprint.touches_once:
            return Method.PRIVATE
        is_private = footprint.is_injective and blocks_are_apart([footprint])
        if footprint.is_tiled and site.array not in self.workspace.memory.raw:
            recomputed, stashed = self._recomputing(site), self._stashing(site)
            if recomputed and not recomputed.has_loop and not (stashed and self._is_much_reduced(site, recomputed)):
                site.slice = recomputed
                return Method.SHARED
            if not is_private and (chosen := stashed or recomputed):
                site.slice = chosen
                return Method.SHARED
        if is_private:
            return Method.PRIVATE
        return Method.SHARED if not footprint.instances.is_exact and self._guard(site) else Method.ATOMIC

    def _guard(self, site: Site) -> bool:
        """Tries to give owners to a site of which only the data says whether it is reached."""
        possible = guards.possible_instances(site.op, site.path, self.workspace.inspector)
        if possible is None or site.array in self.workspace.memory.raw:
            return False
        instances, undecided = possible
        footprint = footprint_of(site.op, instances)
        found = self.slicer.slice_of([*site.op.operands(), *guards.tested_values(undecided)], site.path)
        is_safe = found.is_possible and all(guards.is_harmless(value.op) for value in found.values)
        if not (is_safe and len(footprint.rows) and footprint.is_tiled and self._is_affordable(found)):
            return False
        site.footprint, site.slice, site.undecided = footprint, found, undecided
        return True

    def _is_affordable(self, found: Slice) -> bool:
        return self.slicer.bytes_for(found.stashed) <= self.workspace.budget

    def _recomputing(self, site: Site) -> Slice | None:
        for stashes in (True, False):
            found = self.slicer.slice_of(site.op.operands(), site.path, stashes)
            if found.is_possible and self._is_affordable(found):
                return found
        return None

    def _stashing(self, site: Site) -> Slice | None:
        found = self.slicer.slice_of([each for each in site.op.operands() if each is not site.op.tile], site.path)
        found.stashed.append(site.op.tile)
        return found if found.is_possible and self._is_affordable(found) else None

    def _is_much_reduced(self, site: Site, recomputed: Slice) -> bool:
        return site.op.tile.size * _WORTH_STASHING <= max(value.size for value in recomputed.values)

    def _group(self) -> list[Group]:
        """Sites that are summed over the same lists share a kernel, as far as their sums fit in registers."""
        groups: list[Group] = []
        for site in self._with(Method.SHARED):
            if group := next((each for each in groups if each.has_room_for(site)), None):
                group.sites.append(site)
            else:
                groups.append(Group([site]))
        for site in self._with(Method.PRIVATE):
            if group := next((each for each in groups if self._can_ride(site, each.sites[0])), None):
                group.riders.append(site)
        return groups

    def _can_ride(self, site: Site, host: Site) -> bool:
        """A norm's input gradient rides with its weight's, so that the rows are read only once."""
        is_alone = sum(other.array is site.array for other in self.sites) == 1
        same_instances = site.path == host.path and np.isin(site.footprint.rows, host.footprint.rows).all()
        is_light = not (host.slice.stashed or host.slice.has_matmul or host.undecided)
        if not (is_alone and same_instances and is_light and site.footprint.touches_once):
            return False
        site.slice = self.slicer.slice_of(site.op.operands(), site.path)
        return site.slice.is_possible and not (site.slice.stashed or site.slice.has_loop or site.slice.has_matmul)


def _can_join(site: Site, other: Site) -> bool:
    ours, theirs = site.footprint, other.footprint
    if site.path != other.path or not np.array_equal(ours.rows, theirs.rows):
        return False
    if len(ours.instances) != len(theirs.instances):  # they supposed different numbers of iterations
        return False
    same_lists = np.array_equal(ours.leaders[ours.cells], theirs.leaders[theirs.cells])
    return same_lists and (site.array is not other.array or touch_once([site.written, other.written]))
