"""The arrays that contributions are written to. A gradient is the sum of its buffers, and mostly has just one.

A buffer has the input's own type if each element is rounded once or twice, and is zeroed only if no site covers it.
"""

import math

import numpy as np

from tilewright.autograd.analysis.footprints import blocks_are_apart, cells_of, cover, touch_once
from tilewright.autograd.ops import Array, cotangent_dtype
from tilewright.autograd.plan import Allocation, Part
from tilewright.autograd.schedule.sites import Method, Site
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import loops_on
from tilewright.core.dtypes import DType
from tilewright.ir.nodes import Block

_MOST_BUFFERS = 8
"""For one array's private contributions, where those of different blocks overlap each other as a stencil's do."""


class Buffers:
    def __init__(self, adjoint: Block, sites: list[Site], workspace: Workspace) -> None:
        self.adjoint, self.sites, self.workspace, self.stage = adjoint, sites, workspace, workspace.plan.backward

    def assign(self, sites: list[Site]) -> None:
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
            first, is_covered, roundings = writers, cover(written), 1.0
        else:
            first = self._covering(writers)
            is_covered = bool(first)
            most = min(len(writers), np.bincount(cells_of(written)).max())
            roundings = most if all(each.touches_once for each in written) else math.inf
        is_narrow = is_only_part and roundings <= (2 if array.dtype.bitwidth >= 16 else 1)
        buffer = self.new_part(array, array.dtype if is_narrow else cotangent_dtype(array.dtype), not is_covered)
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

    def new_part(self, array: Array, dtype: DType, is_zeroed: bool) -> Array:
        buffer, allocation = self.workspace.companion(array, f"d_{array.name}", dtype, is_zeroed)
        self.stage.allocations.append(allocation)
        self.workspace.plan.gradients[array.name].append(Part(buffer.name))
        return buffer

    def new_stack(self, site: Site, shares: int) -> Array:
        array, name = site.array, self.workspace.names.fresh(f"d_{site.array.name}_shares")
        stack = Array(name, site.op.tile.dtype, array.ndim + 1)
        shape = (shares, *self.workspace.inspector.shape_of(array))
        self.stage.allocations.append(Allocation(name, stack.dtype, [shape], is_zeroed=not site.footprint.covers))
        self.workspace.plan.gradients[array.name].append(Part(name, is_stacked=True))
        return stack
