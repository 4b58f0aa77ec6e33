"""From the adjoint of one block to the backward kernels, in the order in which they run.

1. A first pass for reproducible atomics, if there are any. Only the kernels of `contests` come before it.
2. A prologue, if a loop of matmuls needs an operand that is computed from the outputs' gradients, other than by
   scaling their rows.
3. The adjoint itself on the forward grid: private and atomic contributions, and what later kernels load.
4. A kernel for each group of shared contributions.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import Array, ArrayView, Contribution, Read, array_of
from tilewright.autograd.passes.accumulators import optimize_sums
from tilewright.autograd.passes.row_factors import postpone_row_factors
from tilewright.autograd.plan import Allocation, Launch
from tilewright.autograd.schedule import atomics, owners
from tilewright.autograd.schedule.branches import split_at_branches
from tilewright.autograd.schedule.buffers import Buffers
from tilewright.autograd.schedule.sites import Chooser, Group, Method, Site
from tilewright.autograd.schedule.slicing import Slicer
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import ancestry, has_side_effect, homes_in, loops_on, paths_in, remove_ops
from tilewright.autograd.tapes import Tape, Tapes
from tilewright.core.dtypes import float64, int32
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile.ops import Access, Gather, Mma, Store


class Scheduler:
    def __init__(self, adjoint: Block, changing: Collection[Array], workspace: Workspace) -> None:
        """`changing` are the gradients that the adjoint updates in order."""
        self.adjoint, self.workspace, self.stage = adjoint, workspace, workspace.plan.backward
        self.changing = changing
        self.stash = Tapes(adjoint, workspace.grid, workspace.names, "stashed")
        self.slicer = Slicer(adjoint, self.stash, workspace.inspector, filter(self._is_changing, adjoint.walk()))
        paths = paths_in(adjoint)
        sites = [
            Site(op, path, workspace.memory.footprint(op, path))
            for op, path in paths.items()
            if isinstance(op, Contribution)
        ]
        self.sites = [site for site in sites if len(site.footprint.rows)]
        self.buffers = Buffers(adjoint, self.sites, workspace)

    def run(self) -> None:
        groups = Chooser(self.sites, self.slicer, self.workspace).run()
        works = [self._prepare(group) for group in groups]
        stacked = {site for group, work in zip(groups, works) if work.shares > 1 for site in group.sites}
        by_array: dict[Array, list[Site]] = defaultdict(list)
        for site in [*self._with(Method.PRIVATE), *(site for group in groups for site in group.sites)]:
            if site not in stacked:
                by_array[site.array].append(site)
        for sites in by_array.values():
            self.buffers.assign(sites)
        later = [self._owners_kernel(group, work) for group, work in zip(groups, works)]
        self._forward_grid_kernels({rider for group in groups for rider in group.riders}, later)
        self.stage.launches += later

    def _with(self, method: Method) -> list[Site]:
        return [site for site in self.sites if site.method is method]

    def _prepare(self, group: Group) -> owners.Work:
        leader, sites = group.sites[0], [*group.sites, *group.riders]
        stashed = {value for site in sites for value in site.slice.stashed}
        body = self.slicer.flattened([site.op for site in sites], leader.path, stashed, leader.undecided)
        return owners.prepare(body, len(group.sites), leader.footprint, leader.path, self.workspace)

    def _owners_kernel(self, group: Group, work: owners.Work) -> Launch:
        sites = [*group.sites, *group.riders]
        stacks = [self.buffers.new_stack(site, work.shares) for site in group.sites if work.shares > 1]

        def write(emitter: Emitter, position: int, op: Contribution, share: Value) -> None:
            if position < len(stacks):
                owners.store_share(emitter, op, stacks[position], share)
            else:
                sites[position].write(emitter, op)

        body, grid, swept = owners.build(work, write, self.workspace)
        summary = f"A block for each tile of {_listed(group.sites)}, which visits the forward iterations that read it."
        role = "_".join(dict.fromkeys(f"d_{site.array.name}" for site in sites))
        return replace(self.workspace.launch(role, summary, body, grid), sweeps=swept)

    def _lower(self, sites: list[Site]) -> None:
        """Puts a store or an atomic addition ahead of each of these sites."""
        bounds = self._find_bounds([site for site in self._with(Method.ATOMIC) if self._can_be_reproducible(site)])
        sums_for = functools.cache(lambda array, dtype, is_exact: self.buffers.new_part(array, dtype, is_zeroed=True))
        homes = homes_in(self.adjoint)
        for site in sites:
            with inserting(homes[site.op], homes[site.op].ops.index(site.op)) as emitter:
                if site.method is Method.PRIVATE:
                    site.write(emitter, site.op)
                elif site in bounds:
                    atomics.add_rounded(emitter, site.op, bounds[site], sums_for(site.array, float64, True))
                else:
                    emitter.update_at(site.op, sums_for(site.array, site.op.tile.dtype, False), "add", site.op.tile)

    def _forward_grid_kernels(self, riders: set[Site], later: Sequence[Launch]) -> None:
        workspace = self.workspace
        own = [site for site in self.sites if site.method is not Method.SHARED and site not in riders]
        self._lower(own)
        remove_ops(self.adjoint, lambda op: isinstance(op, Contribution))
        tapes = self.stash.named({name for launch in later for name in launch.source.parameters})
        for tape in tapes:
            shape = (*self.stash.blocks, *self.slicer.capacities(tape.path), *tape.sides)
            self.stage.allocations.append(Allocation(tape.array.name, tape.array.dtype, [shape]))
        if own and self._wants_prologue(tapes) and not postpone_row_factors(self.adjoint):
            self._prologue(tapes)
            tapes = []
        self.stash.record(tapes)
        optimize_sums(self.adjoint)
        split_at_branches(self.adjoint, workspace)
        if any(map(has_side_effect, self.adjoint.walk())):
            role = "_".join(dict.fromkeys(f"d_{site.array.name}" for site in own)) or "prologue"
            jobs = [f"the gradient of {_listed(own)}"] if own else []
            jobs += ["what later kernels share"] if tapes else []
            summary = f"On the forward grid: {', and '.join(jobs) or 'undoes the writes'}."
            self.stage.launches.append(workspace.launch(role, summary, self.adjoint))

    def _wants_prologue(self, tapes: Sequence[Tape]) -> bool:
        """A loop of matmuls should load its operands, since computing one first takes shared memory from its stages."""
        loops = [op for op in self.adjoint.walk() if isinstance(op, For) and any(map(_is_matmul, op.walk()))]
        is_outside = not any(loops_on(tape.path) or isinstance(tape.value.op, For) for tape in tapes)
        stashes_matrix = any(len(tape.sides) > 1 for tape in tapes)
        sources = ancestry(self.adjoint, [tape.value for tape in tapes])
        is_cheap = not any(isinstance(value.op, For | Mma) for value in sources)
        return bool(loops) and is_outside and stashes_matrix and is_cheap and not self.changing

    def _prologue(self, tapes: Sequence[Tape]) -> None:
        """Fills the stash in a kernel of its own, from which the adjoint then loads as the later kernels do."""
        arrays = {tape.array for tape in tapes}

        def is_recording(op: Op) -> bool:
            return isinstance(op, Store) and array_of(op) in arrays

        self.stash.record(tapes)
        body = self.adjoint.clone({})
        remove_ops(body, lambda op: has_side_effect(op) and not is_recording(op))
        optimize_sums(body)
        summary = "On the forward grid: what later kernels share."
        self.stage.launches.append(self.workspace.launch("prologue", summary, body))
        remove_ops(self.adjoint, is_recording)
        self.stash.play_back(tapes)

    def _can_be_reproducible(self, site: Site) -> bool:
        """It takes two passes, which a gather by data is made to pay for only on request."""
        address = [each for each in site.op.operands() if each not in (site.op.tile, getattr(site.op, "mask", None))]
        sources = [value.op for value in ancestry(self.adjoint, address)]
        is_by_data = any(
            isinstance(op, Read | Gather) and array_of(op) in self.workspace.inspector.layouts for op in sources
        )
        machine = self.workspace.machine
        return machine.has_float64 and (machine.is_deterministic or not is_by_data)

    def _find_bounds(self, sites: list[Site]) -> dict[Site, Array]:
        """Adds the first pass of reproducible atomics, if any site needs it."""
        if not sites:
            return {}
        workspace, body = self.workspace, self.adjoint.clone({})
        twins, homes = dict(zip(self.adjoint.walk(), body.walk())), homes_in(body)
        arrays: dict[Array, Array] = {}
        scratch = {array: self._scratch_copy(array) for array in self.changing}
        unwanted = {op for op in body.walk() if has_side_effect(op) and not self._is_changing(op)}
        for op in body.walk():
            if isinstance(op, ArrayView):
                op.array = scratch.get(op.array, op.array)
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
        self.stage.launches.append(workspace.launch("bounds", summary, body))
        return {site: arrays[site.array] for site in sites}

    def _scratch_copy(self, array: Array) -> Array:
        """Undoing the writes uses a gradient up, so a first pass needs one of its own."""
        original = next(each for each in self.stage.allocations if each.name == array.name)
        copy = replace(array, name=self.workspace.names.fresh(array.name))
        self.stage.allocations.append(replace(original, name=copy.name))
        return copy

    def _is_changing(self, op: Op) -> bool:
        return isinstance(op, Access) and array_of(op) in self.changing


def _is_matmul(op: Op) -> bool:
    return isinstance(op, Mma)


def _listed(sites: Sequence[Site]) -> str:
    *others, last = dict.fromkeys(f"`{site.array.name}`" for site in sites)
    return f"{', '.join(others)} and {last}" if others else last
