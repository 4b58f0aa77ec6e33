"""Finding the axes of the grid along which a plan holds at any length.

The inspector sees one launch. What it finds holds for more or fewer blocks along an axis if they are all alike:

- No branch or loop depends on a block's index along that axis, nor on how many there are.
- Each array that is written or needs a gradient is either addressed without that index, or cut into one slab for each
  block, by an index that is linear in it.
- No address depends on the extents that are cut.

What comes from memory is unknown to the inspector in any case, so it does not count as a dependence.
"""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from tilewright.autograd.analysis.footprints import index_patterns
from tilewright.autograd.ops import Array, Custom, ElementAccess, Size, TileAccess, array_of, view_of
from tilewright.autograd.schedule.owners import ample_length, lengths_shared_alike
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.scope import Batch, Dimension, Numbers, Scope, Slab
from tilewright.autograd.structure import ancestry, applies, paths_in
from tilewright.ir.arith import Cast, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.tile.ops import Access, Assume, BlockId, Broadcast, NumBlocks, Permute, Reshape


def scope_of(
    forward: Block, inspected: Block, wanted: Collection[Array], numbers: Numbers, workspace: Workspace
) -> Scope:
    """For the workspace's finished plan. The `inspected` copy of the forward program lacks its custom gradients."""
    rules = (inner for op in forward.walk() if isinstance(op, Custom) for inner in op.rule.walk())
    axes = () if any(isinstance(op, Access | If | For | Loop) for op in rules) else range(3)
    finder = _Finder(inspected, wanted, workspace)
    found = [batch for axis in axes if (batch := finder.batch(axis)) and batch.admits(numbers)]
    batches = tuple(batch for batch in found if workspace.grid[batch.axis] > 1)
    singles = [batch for batch in found if batch not in batches and len(batch.slabs) == len(finder.tracked)]

    free = {Dimension("grid", axis=batch.axis) for batch in batches}
    free |= {slab.extent for batch in batches for slab in batch.slabs}
    free |= {each for each in numbers if each.attribute == "value" and each.argument not in workspace.plan.assumptions}
    if batches:
        free |= set(filter(finder.is_overlooked, numbers))
    fixed = {dimension: number for dimension, number in numbers.items() if dimension not in free}
    return Scope(fixed, batches, _enlarged(numbers, finder.better_lengths(batches, singles)))


def _enlarged(numbers: Numbers, lengths: Mapping[Batch, int]) -> Numbers | None:
    changes = {}
    for batch, length in lengths.items():
        side = Dimension("grid", axis=batch.axis)
        changes[side] = length
        changes |= {slab.extent: numbers[slab.extent] + (length - numbers[side]) * slab.side for slab in batch.slabs}
    return {**numbers, **changes} if changes else None


def _indices(access: Access) -> Values:
    assert isinstance(access, TileAccess | ElementAccess)
    return access.index if isinstance(access, TileAccess) else access.indices


class _Finder:
    def __init__(self, body: Block, wanted: Collection[Array], workspace: Workspace) -> None:
        self.body, self.workspace, self.paths = body, workspace, paths_in(body)
        self.tracked = {*wanted, *workspace.memory.outputs}
        self.swept = {each.sweeps for each in workspace.plan.backward.launches if not each.is_on_forward_grid}
        # An owners' kernel gets the indices of all its loads from the inspector, and so must find them linear.
        accesses = [op for op in self.paths if isinstance(op, Access)]
        self.accesses = [op for op in accesses if self.swept or array_of(op) in self.tracked]
        tests = [value for op in self.paths if isinstance(op, If | For | Loop) for value in deciders(op)]
        self.steering = self.sources([*tests, *(access.view for access in self.accesses)])
        self.inspected = self.steering | self.sources(index for access in self.accesses for index in _indices(access))
        sizes = [op for op in self.inspected if isinstance(op, Size)]
        self.consulted = {Dimension(op.attribute, op.array.name, op.axis) for op in sizes}

    def is_overlooked(self, dimension: Dimension) -> bool:
        """Whether it is a stride or an extent that nothing in the plan depends on."""
        is_tracked = any(array.name == dimension.argument for array in self.tracked)
        is_minor = dimension.attribute == "strides" or (dimension.attribute == "shape" and not is_tracked)
        return is_minor and dimension not in self.consulted

    def sources(self, values: Iterable[Value]) -> set[Op | None]:
        return {value.op for value in ancestry(self.body, values, stops_at=Access)}

    def batch(self, axis: int) -> Batch | None:
        workspace = self.workspace
        if self.swept - {axis}:
            return None
        if any(array.is_list for array in workspace.inspector.layouts) or self.tracked & workspace.memory.raw:
            return None
        if _mentions(self.steering, BlockId, axis) or _mentions(self.inspected, NumBlocks, axis):
            return None
        if (slabs := self.slabs(axis)) is None or any(slab.extent in self.consulted for slab in slabs):
            return None
        if not self.swept:
            return Batch(axis, slabs)
        least, most = lengths_shared_alike(workspace.grid[axis], workspace)
        return Batch(axis, slabs, 1 if most is None and workspace.memory.is_dynamic else least, most)

    def better_lengths(self, batches: Iterable[Batch], singles: Iterable[Batch]) -> dict[Batch, int]:
        """For some batches, a number of blocks whose plan would serve more launches.

        A single block becomes two. With dynamic shapes, every sum is split as that of a long batch is.
        """
        lengths = {batch: 2 for batch in singles if any(slab.side > 1 for slab in batch.slabs)}
        if self.workspace.memory.is_dynamic:
            lengths |= {batch: ample_length(self.workspace) for batch in batches if batch.most is not None}
        return lengths

    def slabs(self, axis: int) -> tuple[Slab, ...] | None:
        """Those of the tracked arrays, if all the accesses to each agree."""
        slabs: dict[Array, Slab | None] = {}
        for access in self.accesses:
            array, slopes = array_of(access), [self.slope(index, axis) for index in _indices(access)]
            moving = {position: slope for position, slope in enumerate(slopes) if slope}
            if None in slopes:
                return None
            if array not in self.tracked:
                continue
            slab = self.slab(access, axis, *moving.popitem()) if len(moving) == 1 else None
            if (any(slopes) and slab is None) or slabs.setdefault(array, slab) != slab:
                return None
        return tuple(slab for slab in slabs.values() if slab)

    def slab(self, access: Access, axis: int, position: int, slope: int) -> Slab | None:
        """For an access whose index at this position moves by `slope` from block to block."""
        view, instances = view_of(access), self.workspace.inspector.instances(self.paths[access])
        side = slope * access.steps[position] if isinstance(access, TileAccess) else slope
        pattern = index_patterns(access, instances)[position]
        if pattern is None or side < 0 or view.order[position] in view.sliced:
            return None
        within = pattern.offset - side * instances.coordinates(axis)
        if np.any(within + pattern.tile.min() < 0) or np.any(within + pattern.tile.max() >= side):
            return None
        memory, array, cut = self.workspace.memory, view.array, view.order[position]
        extent = Dimension("shape", array.name, cut)
        if array not in memory.outputs or memory.is_dynamic:
            return Slab(extent, side, is_whole=None)
        is_whole = array not in memory.partial or self.workspace.inspector.shape_of(array)[cut] % side == 0
        return Slab(extent, side, is_whole)

    def slope(self, value: Value, axis: int) -> int | None:
        """How much an integer grows from one block to the next, if that is a constant."""
        op = value.op
        if not _mentions(self.sources([value]), BlockId, axis):
            return 0
        if isinstance(op, BlockId):
            return 1
        if value.dtype.bitwidth < 32 or not value.dtype.is_integer:
            return None
        if isinstance(op, Cast | Broadcast | Reshape | Permute | Assume):
            return self.slope(op.source, axis)
        if not (operands := applies(value, "add", "sub", "mul")):
            return None
        first, second = (self.slope(operand, axis) for operand in operands)
        if first is None or second is None:
            return None
        if applies(value, "mul"):
            factor = constant_of(operands[1] if first else operands[0])
            return None if factor is None else int(factor) * (first or second)
        return first + second if applies(value, "add") else first - second


def _mentions(ops: Iterable[Op | None], kind: type[BlockId | NumBlocks], axis: int) -> bool:
    return any(isinstance(op, kind) and op.axis == axis for op in ops)
