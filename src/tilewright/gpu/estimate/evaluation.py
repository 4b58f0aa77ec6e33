"""Runs a kernel's integer arithmetic for a sample of blocks and iterations, to learn its counts and addresses.

A value is a NumPy array with the blocks along its last axis, and before that an axis for each loop around it. None
stands for a value that cannot be known, such as an element of a meta tensor. Values are computed on demand, and of
a tile only the elements that are asked for. What a loop carries is taken to change by equal steps.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TypeAlias

import numpy as np

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.lookahead import batch_size, loaded_ahead
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import NEIGHBOURS, Config, Schedule
from tilewright.gpu.estimate.launch import Launch, Region
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.ir import numerics
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Op, Value
from tilewright.ir.numerics import Array
from tilewright.layout import linear
from tilewright.tile import ops

SAMPLED_ITERATIONS = (8, 4, 2)
"""Of a loop at each depth. A deeper one is sampled once."""
MOST_ITERATION_BITS = 24
GUESSED_ITERATIONS = 16
"""Of a `for` loop about whose length nothing at all is known."""
LONGEST_CHAIN = 100
"""Of values that wait for each other, which are followed by recursion."""

Known: TypeAlias = Array | None


class Sample:
    """The blocks with these `numbers`, in the order in which they start. The parts of a block count separately.

    Of each loop it has iterations from all over its range or, if `leading`, the first few.
    """

    def __init__(self, module: Module, launch: Launch, numbers: Array, leading: bool = False) -> None:
        self.program, self.launch, self.numbers, self.leading = Program(module), launch, numbers, leading
        self.parts = module.config.parts
        self._block_id = _block_ids(module.config, launch.grid, numbers // self.parts)
        self.guesses: dict[Op, str] = {}
        """What had to be assumed, and where."""
        self._owners = {arg: op for op in self.program.ops for region in op.regions() for arg in region.args}
        self._slots = dict(zip(module.body.args, launch.slots))
        self._chain: list[Value] = []

        # A sample may stand for another, with one loop held at other iterations. See `_at`.
        self._outer: Sample | None = None
        self._held: tuple[For | Loop, Array] | None = None
        self._values: dict[tuple[Value, int], Known] = {}
        self._counts: dict[Op, Array] = {}
        self._weights: dict[tuple[Op, int], Array] = {}

    # ---- How often operations run

    def weight(self, op: Op) -> Array:
        """For how many executions of `op` each sampled one stands."""
        parent = self.program.parents.get(op)
        if parent is None:
            return np.ones(self.numbers.shape)
        key = parent, parent.regions().index(self.program.blocks[op])
        if key not in self._weights:
            self._weights[key] = self.weight(parent) * self._share(*key)
        return self._weights[key]

    def executions(self, op: Op) -> Array:
        """How often each block runs `op`."""
        return self.weight(op).reshape(-1, self.numbers.size).sum(0)

    def iterations(self, loop: For | Loop) -> Array:
        """As the kernel counts them. A loop that loads ahead steps by batches of those, and has one round more."""
        rounds = self.executions(loop.body.ops[0])
        if not (isinstance(loop, For) and (size := batch_size(loop))):
            return rounds
        starts = (self.weight(loop) * (self.count(loop) > 0)).reshape(-1, self.numbers.size).sum(0)
        return (rounds - starts) * size

    def _share(self, parent: Op, region: int) -> Array | float:
        if isinstance(parent, For | Loop):
            count, samples = self.count(parent), self._samples(parent)
            return (samples < count) * np.maximum(count / samples.size, 1)
        if not isinstance(parent, If):
            return 1.0
        condition = self.value(parent.condition)
        if condition is not None:
            return condition != bool(region)
        if _guards_a_loop(parent) or not loaded_ahead(self.program.blocks[parent]).keys().isdisjoint(parent.results):
            return float(not region)
        if not any(isinstance(op, g.Prefetch) for op in parent.then.ops):
            self.guesses[parent] = "a condition that depends on data holds half of the time"
        return 0.5

    def _samples(self, loop: For | Loop) -> Array:
        """0, 1, 2, ... along the loop's own axis."""
        depth = self.program.loop_depth(loop)
        count = SAMPLED_ITERATIONS[depth] if depth < len(SAMPLED_ITERATIONS) else 1
        return np.arange(count).reshape(-1, *[1] * (depth + 1))

    def iteration(self, loop: For | Loop) -> Array:
        if self._held and self._held[0] is loop:
            return self._held[1]
        if self._outer and not self._is_inside_held(loop):
            return self._outer.iteration(loop)
        samples = self._samples(loop)
        if self.leading:
            return samples
        return ((samples + 0.5) * np.maximum(self.count(loop) / samples.size, 1)).astype(np.int64)

    def count(self, loop: For | Loop) -> Array:
        """The number of iterations."""
        if loop not in self._counts:
            self._counts[loop] = self._count_of_for(loop) if isinstance(loop, For) else self._count_of_while(loop)
        return self._counts[loop]

    def _count_of_for(self, loop: For) -> Array:
        start, stop, step = map(self.integer, (loop.start, loop.stop, loop.step))
        if start is not None and stop is not None and step is not None:
            return np.maximum(-((start - stop) // np.maximum(step, 1)), 0)

        # Its loads may have gone to the same loop in another partition, and it may have been split in several.
        twins = [each for each in self.program.all(For) if each.loc == loop.loc and self._is_level_with(each, loop)]
        batched = [each for each in twins if batch_size(each)]
        if batched and loop not in batched:  # It takes the iterations that fill no batch.
            return np.array(batch_size(batched[0]) // 2)
        twins = batched or twins
        pieces = sum(self._partition(each) is self._partition(loop) for each in twins)
        for twin in twins:
            if (count := self._while(twin, partial(Sample._stays_inside, loop=twin))) is not None:
                self.guesses[loop] = "a loop whose length depends on data runs to the end of its arrays"
                return -(-count // pieces) + bool(batch_size(loop))
        self.guesses[loop] = f"a loop whose length depends on data has {GUESSED_ITERATIONS} iterations"
        size = batch_size(loop)
        return np.array(GUESSED_ITERATIONS // size + 1 if size else -(-GUESSED_ITERATIONS // pieces))

    def _count_of_while(self, loop: Loop) -> Array:
        repeats = self._while(loop, lambda sample: sample.value(loop.body.yielded[0]))
        if repeats is None:
            self.guesses[loop] = "a `while` loop whose end depends on data has one iteration"
            return np.array(1)
        return repeats + 1

    def _while(self, loop: For | Loop, holds: Callable[["Sample"], Known]) -> Known:
        """In how many iterations from the first something `holds`, by bisection. None if it never ceases to."""
        for bits in range(MOST_ITERATION_BITS):  # upwards, since far beyond the end an index may wrap
            held = holds(self._at(loop, np.array((1 << bits) - 1)))
            if held is None:
                return None
            if not held.any():
                break
        else:
            return None
        count = np.array(0)
        for bit in reversed(range(bits)):
            held = holds(self._at(loop, count + (1 << bit) - 1))
            count = count if held is None else count + held * (1 << bit)
        return count

    def _stays_inside(self, loop: For) -> Array:
        inside = np.array(True)
        for where in (*loop.body.ops, *(op.where for op in loaded_ahead(loop.body).values())):
            if isinstance(where, g.TileAt | g.ElementsAt):
                for position, extent in zip(self._position(where, 0), map(self.integer, where.array.extents)):
                    if position is not None and extent is not None and extent.any():
                        inside = inside & (position < extent)
        return inside

    def _is_level_with(self, one: Op, other: Op) -> bool:
        return self.program.loop_depth(one) == self.program.loop_depth(other)

    def _partition(self, op: Op) -> Op:
        return [op, *self.program.enclosing(op)][-1]

    def _at(self, loop: For | Loop, iteration: Array) -> "Sample":
        other = copy(self)
        other._outer, other._held = self, (loop, iteration)
        other._values, other._counts, other._weights = {}, {}, {}
        return other

    def _is_inside_held(self, op: Op) -> bool:
        return self._held is not None and self._held[0] in self.program.enclosing(op)

    # ---- Values

    def integer(self, value: Value, index: int = 0) -> Known:
        known = self.value(value, index)
        return None if known is None else known.astype(np.int64)

    def value(self, value: Value, index: int = 0) -> Known:
        """The element with this row-major index, if it is an integer, a bool or a pointer."""
        if value.dtype.is_float or len(self._chain) > LONGEST_CHAIN:
            return None
        if value in self._slots:
            return np.array(self._slots[value]).astype(numerics.host_dtype(value.dtype))
        owner = value.op or self._owners[value]
        if self._outer and self._held and not self._is_inside_held(owner) and value not in self._held[0].body.args:
            return self._outer.value(value, index)
        if (value, index) not in self._values:
            self._chain.append(value)
            compute = self._result if value.op else self._argument
            self._values[value, index] = compute(owner, value, index)
            self._chain.pop()
        return self._values[value, index]

    def _argument(self, owner: Op, value: Value, index: int) -> Known:
        if isinstance(owner, For) and value is owner.index:
            start, step = (self.integer(each) for each in (owner.start, owner.step))
            position = (0 if start is None else start) + (1 if step is None else step) * self.iteration(owner)
            return position.astype(numerics.host_dtype(value.dtype))
        if isinstance(owner, For | Loop):
            return self._carried(owner, owner.carried.index(value), index, self.iteration(owner))
        return None

    def _carried(self, loop: For | Loop, number: int, index: int, iteration: Array) -> Known:
        first = self.value(loop.initial[number], index)
        if first is None or not iteration.any():
            return first
        second = self._at(loop, np.array(0)).value(loop.updated[number], index)
        if second is None:
            return None
        step = second.astype(np.int64) - first.astype(np.int64)
        steps = np.minimum(iteration, 1) if first.dtype == bool else iteration
        return (first.astype(np.int64) + step * steps).astype(first.dtype)

    def _result(self, op: Op, value: Value, index: int) -> Known:
        match op:
            case Constant(number):
                return numerics.constant(number, value.dtype)
            case Elementwise(function, args):
                known = [each for arg in args if (each := self.value(arg, index)) is not None]
                return numerics.elementwise(function, known, args[0].dtype) if len(known) == len(args) else None
            case Cast(source):
                before = self.value(source, index)
                return None if before is None else before.astype(numerics.host_dtype(value.dtype))
            case Select(condition, if_true, if_false):
                return self._chosen(self.value(condition, index), if_true, if_false, index)
            case If(condition, then, otherwise):
                number = op.results.index(value)
                return self._chosen(self.value(condition), then.yielded[number], otherwise.yielded[number], index)
            case For() | Loop():
                return self._carried(op, op.results.index(value), index, self.count(op))
            case ops.Iota():
                return numerics.constant(index, value.dtype)
            case ops.Assume(source) | ops.Reshape(source) | g.ConvertLayout(source) | g.Share(source):
                return self.value(source, index)
            case ops.Broadcast(source):
                return self.value(source, linear.apply(linear.project(value.shape, source.shape), index))
            case ops.Permute(source, axes):
                return self.value(source, linear.apply(linear.unpermute(source.shape, axes), index))
            case ops.Advance(pointer, offset):
                base, distance = self.integer(pointer), self.integer(offset)
                assert pointer.dtype.pointee
                return None if base is None or distance is None else base + distance * pointer.dtype.pointee.bytes
        return self._of_the_launch(op, value, index)

    def _chosen(self, condition: Known, if_true: Value, if_false: Value, index: int) -> Known:
        choices = self.value(if_true, index), self.value(if_false, index)
        if condition is None or choices[0] is None or choices[1] is None:
            return None
        return np.where(condition, choices[0], choices[1])

    def _of_the_launch(self, op: Op, value: Value, index: int) -> Known:
        """What comes from the grid or from memory."""
        match op:
            case ops.BlockId(axis):
                return self._block_id[axis].astype(np.int32)
            case ops.NumBlocks(axis):
                return np.array(self.launch.grid[axis], np.int32)
            case g.Part():
                return (self.numbers % self.parts).astype(np.int32)
            case g.HasOwnBlock():
                return np.array(True)
            case g.Load(order=MemoryOrder.WEAK):
                region, addresses = self.region(op.array.base), self.address(op.where, index)
                return None if region is None or addresses is None else region.read(addresses, value.dtype)
            case g.SharedLoad(source) if isinstance(source.op, g.Slot):
                return self._received(op, source.op, index)
            case g.Receive(pipe):
                sends = [each for each in self.program.all(g.Send) if each.pipe is pipe]
                send = sends[[each for each in self.program.all(g.Receive) if each.pipe is pipe].index(op)]
                return self._in_step_with(op, send).value(send.number) if send.number else None
            case g.Atomic("add") if value.size == 1:
                return self._ticket(op)
            case ops.ListItem(table, _, item):
                region, row = self.region(table), self.integer(item)
                if region and row is not None and table.dtype.pointee:
                    slot = row * len(op.results) + op.results.index(value)
                    return region.read(region.start + slot * table.dtype.pointee.bytes, table.dtype.pointee)
        return None

    def _received(self, load: g.SharedLoad, slot: g.Slot, index: int) -> Known:
        """What the producer's threads have written to a slot, in the same iteration of their own loops."""
        place = slot.holder.pipeline, slot.offset
        stores = [
            op
            for op in self.program.all(g.SharedStore)
            if isinstance(op.slot.op, g.Slot) and (op.slot.op.holder.pipeline, op.slot.op.offset) == place
        ]
        if len(stores) != 1 or not self._is_level_with(stores[0], load):
            return None
        return self._in_step_with(load, stores[0]).value(stores[0].tile, index)

    def _in_step_with(self, op: Op, counterpart: Op) -> "Sample":
        """The sample in which the loops around `counterpart`, of another partition, are where those around `op` are."""
        other = self
        for own, theirs in zip(*(reversed(self.program.loops_around(each)) for each in (op, counterpart))):
            other = other._at(theirs, self.iteration(own))
        return other

    def _ticket(self, op: g.Atomic) -> Known:
        """A counter that starts at zero, and from which the blocks draw in turn."""
        step, loop = self.integer(op.update), self.program.loop_around(op)
        if step is None:
            return None
        earlier = self.program.ops[: self.program.ops.index(op)]
        turn = sum(
            isinstance(each, g.Atomic) and each.array.base is op.array.base and not self.program.loop_around(each)
            for each in earlier
        )
        drawn = self.numbers // self.parts + (turn + (self.iteration(loop) if loop else 0)) * self.launch.blocks
        return (drawn * step).astype(numerics.host_dtype(op.result.dtype))

    # ---- Addresses

    def region(self, pointer: Value) -> Region | None:
        """The array that `pointer` was derived from. Of a list's, the one that the first block uses."""
        while isinstance(pointer.op, ops.Advance | ops.Assume):
            pointer = next(pointer.op.operands())
        address = self.integer(pointer)
        return None if address is None else self.launch.region_at(int(address.flat[0]))

    def address(self, where: g.Locate, index: int = 0) -> Known:
        """Of one element of an access."""
        address = self.integer(where.array.base)
        for position, stride in zip(self._position(where, index), map(self.integer, where.array.strides)):
            if address is None or position is None or stride is None:
                return None
            address = address + position * stride * where.footprint.element
        return address

    def inside(self, where: g.Locate) -> Array:
        """The share of a tile's elements that lie in the array. For a gather, 1."""
        share = np.array(1.0)
        if isinstance(where, g.TileAt):
            extents, shape = map(self.integer, where.array.extents), where.result.shape
            for start, extent, side, held in zip(self._position(where, 0), extents, where.accessed, shape):
                if start is not None and extent is not None:
                    side = np.clip(extent - start, 0, side)
                share = share * side / held
        return share

    def _position(self, where: g.Locate, index: int) -> list[Known]:
        """Along each axis of the view."""
        if isinstance(where, g.ElementsAt):
            return [self.integer(indices, index) for indices in where.indices]
        if not isinstance(where, g.TileAt):
            return [None] * len(where.array.strides)
        offsets = np.unravel_index(index, where.result.shape) if where.index else ()
        terms = zip(map(self.integer, where.index), where.steps, offsets)
        return [None if start is None else start * step + offset for start, step, offset in terms]


def _block_ids(config: Config, grid: tuple[int, int, int], numbers: Array) -> list[Array]:
    """Of the blocks that start in these places."""
    if config.schedule is not Schedule.LONGEST_FIRST:
        return list(np.unravel_index(numbers, grid, order="F"))
    axis = config.uneven_axis
    others = [side for each, side in enumerate(grid) if each != axis]
    group, within = np.divmod(numbers, grid[axis] * NEIGHBOURS)
    rank, offset = np.divmod(within, np.minimum(others[0] * others[1] - group * NEIGHBOURS, NEIGHBOURS))
    ids = list(np.unravel_index(group * NEIGHBOURS + offset, others, order="F"))
    ids.insert(axis, grid[axis] - 1 - rank if config.longest_last else rank)
    return ids


def _guards_a_loop(branch: If) -> bool:
    """Whether the condition only says that a loop within has an iteration."""
    bounds = branch.condition.op.args if isinstance(branch.condition.op, Elementwise) else ()
    return any(isinstance(op, For) and (op.start, op.stop) == bounds for op in branch.then.ops)
