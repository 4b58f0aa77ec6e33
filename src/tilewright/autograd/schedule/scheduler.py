"""From the adjoint of one block to the backward kernels.

| A load's tiles                                  | Who adds up its gradient                                   |
| ----------------------------------------------- | ---------------------------------------------------------- |
| Belong to one block each                        | That block, in a kernel on the forward grid                |
| Are read whole by several blocks or iterations  | A block for each tile, in a kernel of its own (`owners`)   |
| Overlap irregularly, or are chosen by data      | Atomics (`atomics`)                                        |
"""

import enum
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.autograd.analysis.footprints import Footprint, blocks_are_apart, cover, touch_once
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import Array, Contribution, Read, array_of, cotangent_dtype
from tilewright.autograd.passes.accumulators import optimize_sums
from tilewright.autograd.plan import Allocation, Launch, Part
from tilewright.autograd.schedule import atomics, owners
from tilewright.autograd.schedule.slicing import Slice, Slicer
from tilewright.autograd.schedule.tiling import MOST_ACCUMULATED
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import Path, ancestry, has_side_effect, homes_in, loops_on, paths_in, remove_ops
from tilewright.autograd.tapes import Tapes
from tilewright.core.dtypes import DType, float64, int32
from tilewright.ir.nodes import Block, Value
from tilewright.tile.ops import Access, Gather

_MOST_BUFFERS = 8
"""For one array's private contributions, where those of different blocks overlap each other as a stencil's do."""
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


class Scheduler:
    def __init__(self, adjoint: Block, changing: Collection[Array], workspace: Workspace) -> None:
        """`changing` are the gradients that the adjoint updates in order."""
        self.adjoint, self.workspace, self.stage = adjoint, workspace, workspace.plan.backward
        self.is_ordered = bool(changing)
        self.stash = Tapes(adjoint, workspace.grid, workspace.names, "stashed")
        accesses = [op for op in adjoint.walk() if isinstance(op, Access) and array_of(op) in changing]
        self.slicer = Slicer(adjoint, self.stash, workspace.inspector, accesses)
        paths = paths_in(adjoint)
        sites = [
            Site(op, path, workspace.memory.footprint(op, path))
            for op, path in paths.items()
            if isinstance(op, Contribution)
        ]
        self.sites = [site for site in sites if len(site.footprint.rows)]

    def run(self) -> None:
        for site in self.sites:
            site.method = self._choose(site)
        groups = self._group()
        works = [self._prepare(group) for group in groups]
        stacked = {site for group, work in zip(groups, works) if work.shares > 1 for site in group.sites}
        by_array: dict[Array, list[Site]] = defaultdict(list)
        for site in [*self._with(Method.PRIVATE), *(site for group in groups for site in group.sites)]:
            if site not in stacked:
                by_array[site.array].append(site)
        for sites in by_array.values():
            self._assign_buffers(sites)
        later = [self._owners_kernel(group, work) for group, work in zip(groups, works)]
        self._forward_grid_kernels({rider for group in groups for rider in group.riders}, later)
        self.stage.launches += later

    def _with(self, method: Method) -> list[Site]:
        return [site for site in self.sites if site.method is method]

    # ---- Choosing a method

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
        return Method.PRIVATE if is_private else Method.ATOMIC

    def _recomputing(self, site: Site) -> Slice | None:
        for stashes in (True, False):
            found = self.slicer.slice_of(site.op.operands(), site.path, stashes)
            if found.is_possible and self.slicer.bytes_for(found.stashed) <= self.workspace.budget:
                return found
        return None

    def _stashing(self, site: Site) -> Slice | None:
        found = self.slicer.slice_of([each for each in site.op.operands() if each is not site.op.tile], site.path)
        found.stashed.append(site.op.tile)
        fits = self.slicer.bytes_for(found.stashed) <= self.workspace.budget
        return found if found.is_possible and fits else None

    def _is_much_reduced(self, site: Site, recomputed: Slice) -> bool:
        return site.op.tile.size * _WORTH_STASHING <= max(value.size for value in recomputed.values)

    def _group(self) -> list[Group]:
        """Sites that are summed over the same lists share a kernel, as far as their sums fit in registers."""
        groups: list[Group] = []
        for site in self._with(Method.SHARED):
            if group := next(
                (
                    each
                    for each in groups
                    if all(_can_join(site, other) for other in each.sites) and _fits([site, *each.sites])
                ),
                None,
            ):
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
        if (
            not (is_alone and same_instances and site.footprint.touches_once)
            or host.slice.stashed
            or host.slice.has_matmul
        ):
            return False
        site.slice = self.slicer.slice_of(site.op.operands(), site.path)
        return site.slice.is_possible and not (site.slice.stashed or site.slice.has_loop or site.slice.has_matmul)

    def _prepare(self, group: Group) -> owners.Work:
        leader, sites = group.sites[0], [*group.sites, *group.riders]
        stashed = {value for site in sites for value in site.slice.stashed}
        body = self.slicer.flattened([site.op for site in sites], leader.path, stashed)
        return owners.prepare(body, len(group.sites), leader.footprint, leader.path, self.workspace)

    # ---- Buffers

    def _assign_buffers(self, sites: list[Site]) -> None:
        """Private sites share a buffer if no two blocks meet in it. Owners' kernels run later, one at a time."""
        private = [site for site in sites if site.method is Method.PRIVATE]
        buffers: list[list[Site]] = [private]
        if len(private) > 1 and not blocks_are_apart([site.footprint for site in private]):
            buffers = []
            for site in private:
                apart = (each for each in buffers if blocks_are_apart([other.footprint for other in (site, *each)]))
                if home := next(apart, None):
                    home.append(site)
                elif len(buffers) < _MOST_BUFFERS:
                    buffers.append([site])
                else:
                    site.method = Method.ATOMIC
        buffers[0] += [site for site in sites if site.method is Method.SHARED]
        is_only_part = len(buffers) == 1 and len(buffers[0]) == sum(site.array is sites[0].array for site in self.sites)
        for writers in buffers:
            self._fill_buffer(writers, is_only_part)

    def _fill_buffer(self, writers: list[Site], is_only_part: bool) -> None:
        array, written = writers[0].array, [site.written for site in writers]
        if touch_once(written):
            first, is_covered, roundings = writers, cover(written), 1
        else:
            first = self._covering(writers)
            is_covered = bool(first)
            roundings = len(writers) if all(each.touches_once for each in written) else math.inf
        is_narrow = is_only_part and roundings <= (2 if array.dtype.bitwidth >= 16 else 1)
        buffer = self._new_part(array, array.dtype if is_narrow else cotangent_dtype(array.dtype), not is_covered)
        for site in writers:
            site.buffer, site.is_first = buffer, site in first

    def _covering(self, writers: list[Site]) -> list[Site]:
        """A site that writes every element before any other adds to it, so that nothing needs zeroing."""
        for position, site in enumerate(writers):
            earlier, later = writers[:position], writers[position + 1 :]
            if not (site.written.touches_once and site.written.covers):
                continue
            if site.method is Method.SHARED:
                return [] if earlier else [site]
            can_wait = all(site.path[: len(each.path)] == each.path and not loops_on(each.path) for each in earlier)
            if can_wait and not any(set(loops_on(site.path)) & set(loops_on(each.path)) for each in later):
                for each in earlier:
                    ops = (each.path[-1][1] if each.path else self.adjoint).ops
                    ops.remove(each.op)
                    ops.insert(ops.index([*(op for op, _ in site.path), site.op][len(each.path)]) + 1, each.op)
                return [site]
        return []

    def _new_part(self, array: Array, dtype: DType, is_zeroed: bool) -> Array:
        buffer, allocation = self.workspace.companion(array, f"d_{array.name}", dtype, is_zeroed)
        self.stage.allocations.append(allocation)
        self.workspace.plan.gradients[array.name].append(Part(buffer.name))
        return buffer

    def _new_stack(self, site: Site, shares: int) -> Array:
        array, name = site.array, self.workspace.names.fresh(f"d_{site.array.name}_shares")
        stack = Array(name, site.op.tile.dtype, array.ndim + 1)
        shape = (shares, *self.workspace.inspector.shape_of(array))
        self.stage.allocations.append(Allocation(name, stack.dtype, [shape], is_zeroed=not site.footprint.covers))
        self.workspace.plan.gradients[array.name].append(Part(name, is_stacked=True))
        return stack

    # ---- Kernels

    def _owners_kernel(self, group: Group, work: owners.Work) -> Launch:
        sites = [*group.sites, *group.riders]
        stacks = [self._new_stack(site, work.shares) for site in group.sites if work.shares > 1]

        def write(emitter: Emitter, position: int, op: Contribution, share: Value) -> None:
            if position < len(stacks):
                owners.store_share(emitter, op, stacks[position], share)
            else:
                sites[position].write(emitter, op)

        body, grid = owners.build(work, write, self.workspace)
        summary = f"A block for each tile of {_listed(group.sites)}, which visits the forward iterations that read it."
        role = "_".join(dict.fromkeys(f"d_{site.array.name}" for site in sites))
        return self.workspace.launch(role, summary, body, grid)

    def _forward_grid_kernels(self, riders: set[Site], later: Sequence[Launch]) -> None:
        workspace, homes = self.workspace, homes_in(self.adjoint)
        own = [site for site in self.sites if site.method is not Method.SHARED and site not in riders]
        bounds = self._find_bounds([site for site in self._with(Method.ATOMIC) if self._can_be_reproducible(site)])
        sums: dict[tuple[Array, bool], Array] = {}
        for site in own:
            with inserting(homes[site.op], homes[site.op].ops.index(site.op)) as emitter:
                if site.method is Method.PRIVATE:
                    site.write(emitter, site.op)
                    continue
                if (key := (site.array, site in bounds)) not in sums:
                    sums[key] = self._new_part(site.array, float64 if site in bounds else site.op.tile.dtype, True)
                if site in bounds:
                    atomics.add_rounded(emitter, site.op, bounds[site], sums[key])
                else:
                    emitter.update_at(site.op, sums[key], "add", site.op.tile)
        remove_ops(self.adjoint, lambda op: isinstance(op, Contribution))
        tapes = self.stash.named({name for launch in later for name in launch.source.parameters})
        for tape in tapes:
            shape = (*self.stash.blocks, *self.slicer.capacities(tape.path), *tape.sides)
            self.stage.allocations.append(Allocation(tape.array.name, tape.array.dtype, [shape]))
        self.stash.record(tapes)
        optimize_sums(self.adjoint)
        if any(map(has_side_effect, self.adjoint.walk())):
            role = "_".join(dict.fromkeys(f"d_{site.array.name}" for site in own)) or "prologue"
            jobs = [f"the gradient of {_listed(own)}"] if own else []
            jobs += ["what later kernels share"] if tapes else []
            summary = f"On the forward grid: {', and '.join(jobs) or 'undoes the writes'}."
            self.stage.launches.append(workspace.launch(role, summary, self.adjoint, workspace.grid))

    def _can_be_reproducible(self, site: Site) -> bool:
        """It takes two passes, which cannot both undo the writes, and which a gather by data is not made to pay for."""
        address = [each for each in site.op.operands() if each not in (site.op.tile, getattr(site.op, "mask", None))]
        sources = [value.op for value in ancestry(self.adjoint, address)]
        is_by_data = any(
            isinstance(op, Read | Gather) and array_of(op) in self.workspace.inspector.layouts for op in sources
        )
        return self.workspace.machine.has_float64 and not (self.is_ordered or is_by_data)

    def _find_bounds(self, sites: list[Site]) -> dict[Site, Array]:
        """Adds the first pass of reproducible atomics, if any site needs it."""
        if not sites:
            return {}
        workspace, body = self.workspace, self.adjoint.clone({})
        twins, homes = dict(zip(self.adjoint.walk(), body.walk())), homes_in(body)
        arrays: dict[Array, Array] = {}
        unwanted = set(filter(has_side_effect, body.walk()))
        for site in sites:
            if site.array not in arrays:
                arrays[site.array], allocation = workspace.companion(
                    site.array, f"{site.array.name}_bounds", int32, True
                )
                self.stage.allocations.append(allocation)
            twin = twins[site.op]
            assert isinstance(twin, Contribution)
            with inserting(homes[twin], homes[twin].ops.index(twin)) as emitter:
                atomics.raise_bound(emitter, twin, arrays[site.array])
        remove_ops(body, unwanted.__contains__)
        optimize_sums(body)
        summary = f"Bounds the terms of the gradient of {_listed(sites)}, so that their atomic sums can be exact."
        self.stage.launches.append(workspace.launch("bounds", summary, body, workspace.grid))
        return {site: arrays[site.array] for site in sites}


def _can_join(site: Site, other: Site) -> bool:
    ours, theirs = site.footprint, other.footprint
    if site.path != other.path or not np.array_equal(ours.rows, theirs.rows):
        return False
    same_lists = np.array_equal(ours.leaders[ours.cells], theirs.leaders[theirs.cells])
    return same_lists and (site.array is not other.array or touch_once([site.written, other.written]))


def _fits(sites: list[Site]) -> bool:
    return sum(site.op.tile.size for site in sites) <= MOST_ACCUMULATED


def _listed(sites: Sequence[Site]) -> str:
    *others, last = dict.fromkeys(f"`{site.array.name}`" for site in sites)
    return f"{', '.join(others)} and {last}" if others else last
