"""The structure of a function in the tile IR or the GPU IR: what encloses what, and what depends on what."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from tilewright.core.modes import MemoryOrder
from tilewright.core.signature import ArraySpec
from tilewright.gpu.analysis.corners import Corners
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.arith import FUNCTIONS, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders, joins
from tilewright.ir.nodes import Block, Effect, Op, Value, users
from tilewright.ir.types import is_power_of_two
from tilewright.tile import ops
from tilewright.tile.aliasing import Aliasing
from tilewright.tile.facts import Facts
from tilewright.tile.function import Function

AnyOp = TypeVar("AnyOp", bound=Op)

Reindexing = ops.Reshape | ops.Permute
"""The operations that give the same elements other indices."""

LONGEST_REMATERIALISATION = 24
"""Operations in a chain. Index arithmetic is far shorter, and the bound keeps the recursion shallow."""


class Program:
    """Analyses of one function, or of one `partition` of it. They hold until it changes.

    Most are computed when they are first asked for. A pass that edits as it goes asks for those beforehand.
    """

    def __init__(self, function: Function, partition: g.Partition | None = None) -> None:
        self.function = function
        self.body = (partition or function).body
        self.has_absent_warps = partition is not None and not is_power_of_two(partition.warps)
        self.ops = list(self.body.walk())
        self.parents: dict[Op, Op] = {}
        self.blocks: dict[Op, Block] = dict.fromkeys(self.body.ops, self.body)
        for op in self.ops:
            for region in op.regions() if op.region_fields else ():
                self.parents.update(dict.fromkeys(region.ops, op))
                self.blocks.update(dict.fromkeys(region.ops, region))

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        return users(self.body)

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.function)

    @cached_property
    def aliasing(self) -> Aliasing:
        return Aliasing(self.function)

    @cached_property
    def corners(self) -> Corners:
        return Corners(self.ops)

    def all(self, *kinds: type[AnyOp]) -> list[AnyOp]:
        """The operations of these kinds, in program order."""
        return [op for op in self.ops if isinstance(op, kinds)]

    def has(self, *kinds: type[Op]) -> bool:
        return any(isinstance(op, kinds) for op in self.ops)

    # ---- Nesting

    def enclosing(self, op: Op) -> Iterator[Op]:
        """The operations whose regions hold `op`, innermost first."""
        while op in self.parents:
            op = self.parents[op]
            yield op

    def loops_around(self, op: Op) -> list[For | Loop]:
        """The kernel's own loops, innermost first. The loop over a grid's blocks is not one."""
        return [outer for outer in self.enclosing(op) if isinstance(outer, For | Loop)]

    def loop_around(self, op: Op) -> For | Loop | None:
        return next(iter(self.loops_around(op)), None)

    def loop_depth(self, op: Op) -> int:
        return len(self.loops_around(op))

    def position(self, op: Op, block: Block) -> int:
        """Where `op`, or the operation that holds it, stands in `block`."""
        return block.ops.index(next(each for each in (op, *self.enclosing(op)) if self.blocks[each] is block))

    @cached_property
    def _numbers(self) -> dict[Op, int]:
        return {op: number for number, op in enumerate(self.ops)}

    def may_precede(self, one: Op, other: Op) -> bool:
        """Whether a block may run `one` before `other`: earlier in the program, or in an earlier iteration."""
        share_a_loop = not set(self.loops_around(one)).isdisjoint(self.loops_around(other))
        return share_a_loop or self._numbers[one] < self._numbers[other]

    def controls(self, op: Op) -> list[Value]:
        """What decides whether and how often `op` runs."""
        structures = (outer for outer in self.enclosing(op) if isinstance(outer, If | For | Loop))
        return [value for outer in structures for value in deciders(outer)]

    # ---- Dependence

    @cached_property
    def _dependents(self) -> dict[Value, list[Value]]:
        edges: dict[Value, list[Value]] = {}
        for op in self.ops:
            if isinstance(op, If | For | Loop):
                links = [(source, value) for value, sources in joins(op) for source in sources]
                links += [(source, value) for source in deciders(op) for value in op.results]
                if isinstance(op, For):
                    links += [(op.start, op.index), (op.step, op.index)]
            elif op.results:
                inputs = {operand for inner in op.walk() for operand in inner.operands()}
                links = [(source, result) for source in inputs for result in op.results]
            else:
                continue
            for source, value in links:
                edges.setdefault(source, []).append(value)
        return edges

    def downstream(self, seeds: Iterable[Value], stopping_at: Iterable[Value] = ()) -> set[Value]:
        """`seeds` and every value that depends on one of them, through data or through control."""
        reached, stops = set(seeds), set(stopping_at)
        pending = list(reached)
        while pending:
            fresh = set(self._dependents.get(pending.pop(), ())) - reached - stops
            reached |= fresh
            pending += fresh
        return reached

    @cached_property
    def varying(self) -> set[Value]:
        """The values that may differ from block to block."""
        return self.downstream(op.result for op in self.all(ops.BlockId))

    def is_invariant(self, op: Op, value: Value) -> bool:
        """Whether `value` is the same in every iteration of the loop around `op`, or without one, in every block."""
        loop = self.loop_around(op)
        stages = [each.result for each in (loop or self.body).walk() if isinstance(each, g.Wait)]
        if loop is None:
            return value not in self.varying and value not in self.downstream(stages)
        return value not in self.downstream([*loop.body.args, *stages], stopping_at=loop.results)

    # ---- Rematerialisation

    @cached_property
    def rematerialised(self) -> set[Value]:
        """The tiles made only of constants, ranges and broadcasts, which each user computes in its own layout."""
        lengths: dict[Value, int] = {}
        for op in self.ops:
            if len(op.results) != 1 or not is_tile(op.result):
                continue
            if isinstance(op, Constant | ops.Iota | ops.Broadcast):
                lengths[op.result] = 1 + max((lengths.get(operand, 0) for operand in op.operands()), default=0)
            elif isinstance(op, g.ConvertLayout) and op.source in lengths:
                lengths[op.result] = lengths[op.source]
            elif isinstance(op, Elementwise | Cast | Select | Reindexing):
                longest = max(lengths.get(operand, LONGEST_REMATERIALISATION) for operand in op.operands())
                if longest < LONGEST_REMATERIALISATION:
                    lengths[op.result] = longest + 1
        return set(lengths)

    @cached_property
    def lazy(self) -> set[Value]:
        """The tiles that take no registers until something uses them: those above, and other indices for any tile."""
        return self.rematerialised | {op.result for op in self.ops if isinstance(op, Reindexing) and is_tile(op.result)}

    def readers(self, value: Value) -> set[Op]:
        """The operations that need `value` when they run: its users, and those of its lazy results."""
        found: set[Op] = set()
        pending = [value]
        while pending:
            for user in self.users.get(pending.pop(), ()):
                if user not in found:
                    found.add(user)
                    pending += self.lazy.intersection(user.results)
        return {op for op in found if self.lazy.isdisjoint(op.results)}

    # ---- Memory

    def whole_array(self, view: ops.View) -> ArraySpec | None:
        """The parameter that `view` is of, if the host knows all of the view at launch."""
        slots = self.function.body.args
        if all(value in slots or isinstance(value.op, Constant) for value in view.operands()):
            for parameter, (base, *_) in self.function.slots():
                if base is view.base and isinstance(parameter.spec, ArraySpec):
                    return parameter.spec
        return None

    @cached_property
    def synchronises(self) -> bool:
        """Whether the function orders itself with others, who may then write memory that it only reads."""
        return any(acquires(op) or releases(op) or isinstance(op, ops.AwaitGrid) for op in self.function.body.walk())

    @cached_property
    def polls(self) -> list[ops.Access]:
        """The atomics and ordered accesses in `while` loops, at which a block may be waiting for another."""
        ordered = (op for op in self.all(ops.Access) if op.order is not MemoryOrder.WEAK)
        return [op for op in ordered if any(isinstance(loop, Loop) for loop in self.loops_around(op))]


def inputs(op: Op) -> set[Value]:
    """An operation's operands, and what its regions use from outside."""
    return {operand for inner in op.walk() for operand in inner.operands()} - defined_in(op)


def defined_in(op: Op) -> set[Value]:
    """An operation's results, and the values of its regions."""
    arguments = {arg for inner in op.walk() for region in inner.regions() for arg in region.args}
    return arguments | {result for inner in op.walk() for result in inner.results}


def acquires(op: Op) -> bool:
    return isinstance(op, ops.Access | g.Fence) and op.order.acquires


def releases(op: Op) -> bool:
    return isinstance(op, ops.Access | g.Fence) and op.order.releases


def is_load(op: Op | None) -> bool:
    """Of either IR."""
    return isinstance(op, ops.Access) and Effect.WRITE not in op.effect


def origin(value: Value) -> Value:
    """The tile that `value` is a reshaped, permuted or converted form of."""
    while isinstance(value.op, Reindexing | g.ConvertLayout):
        value = value.op.source
    return value


def commutes(op: ops.Reduce | ops.Scan) -> bool:
    """Whether each result is one commutative function of its own two arguments."""
    return all(
        isinstance(value.op, Elementwise)
        and FUNCTIONS[value.op.function].commutative
        and set(value.op.args) == set(op.body.args[i :: len(op.sources)])
        for i, value in enumerate(op.body.yielded)
    )
