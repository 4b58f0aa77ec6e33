"""Cutting out the code that computes one instance of a contribution, so that another block can run it."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.autograd.analysis.inspector import Inspector
from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import Contribution, Read
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.schedule.guards import emit_guards
from tilewright.autograd.structure import Path, ancestry, free_in, has_side_effect, loops_on, remove_ops
from tilewright.autograd.tapes import Tapes, iteration_of
from tilewright.ir.arith import Cast
from tilewright.ir.control import For, If, Yield
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.tile.ops import Access, Broadcast, Gather, Mma, Permute, Reshape


@dataclass
class Slice:
    """What it takes to compute some values at one place in the adjoint, in another kernel."""

    stashed: list[Value] = field(default_factory=list)
    """What the kernel on the forward grid must store for it."""
    values: set[Value] = field(default_factory=set)
    is_possible: bool = True
    """Not if it needs an earlier iteration, or memory that the backward pass changes."""

    @property
    def has_loop(self) -> bool:
        return any(isinstance(value.op, For) for value in self.values)

    @property
    def has_matmul(self) -> bool:
        return any(isinstance(value.op, Mma) for value in self.values)


class Slicer:
    def __init__(self, adjoint: Block, stash: Tapes, inspector: Inspector, changing: Iterable[Op]) -> None:
        """`changing` are the adjoint's accesses to memory that it also writes."""
        self.adjoint, self.stash, self.inspector = adjoint, stash, inspector
        self.changing = set(changing)

    def slice_of(self, values: Iterable[Value], path: Path, stashes: bool = True) -> Slice:
        """With `stashes`, what is costly and computed outside the innermost loop is loaded, not computed again."""
        found, depth = Slice(), len(loops_on(path))
        indices = {loop.body.args[0] for loop in loops_on(path)}
        carried = {value for loop in loops_on(path) for value in loop.carried}
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in found.values or value in found.stashed or value in indices:
                continue
            is_outer = len(loops_on(self.stash.paths[value])) < depth
            is_unavailable = value in carried or value.op in self.changing
            if is_outer and (is_unavailable or (stashes and self._is_costly(value))):
                found.stashed.append(value)
                continue
            found.is_possible &= not is_unavailable
            found.values.add(value)
            pending += self._sources(value, found)
        return found

    def _sources(self, value: Value, found: Slice) -> Iterable[Value]:
        op = value.op
        if op is None:
            return ()
        if isinstance(op, If):
            at = op.results.index(value)
            return op.condition, op.then.yielded[at], op.otherwise.yielded[at]
        if isinstance(op, For):
            inner = ancestry(Block((), [op]), [value])
            found.is_possible &= not any(each.op in self.changing for each in inner)
            return [each for each in (*op.operands(), *free_in(op.body)) if each in inner]
        return [*op.operands(), *free_in(*op.regions())]

    def _is_costly(self, value: Value) -> bool:
        """Whether it is arithmetic on loaded floats. A change of shape is free, and so is a load's conversion."""
        op = value.op
        if isinstance(op, Broadcast | Permute | Reshape | Read | Gather) or op is None:
            return False
        if isinstance(op, Cast):
            source = op.source
            while isinstance(source.op, Permute | Reshape | Cast):
                source = source.op.source
            return value.dtype.bitwidth < op.source.dtype.bitwidth and self._is_costly(source)
        sources = ancestry(self.adjoint, [value])
        return any(isinstance(each.op, Access) and each.dtype.is_float for each in sources)

    def bytes_for(self, values: Iterable[Value]) -> float:
        """The room that stashing these takes."""
        total = 0
        for value in values:
            if self.inspector.instances(self.stash.paths[value]).repeats:
                return math.inf
            slots = math.prod(self.stash.blocks) * math.prod(self.capacities(self.stash.paths[value]))
            total += slots * value.size * value.dtype.bytes
        return total

    def capacities(self, path: Path) -> list[int]:
        counts = [
            self.inspector.instances(path[:depth]).iteration_counts(op)
            for depth, (op, _) in enumerate(path)
            if isinstance(op, For)
        ]
        return [int(each.max(initial=0)) for each in counts if each is not None]

    def flattened(self, sites: Sequence[Contribution], path: Path, stashed: Container[Value], undecided: Path) -> Block:
        """Straight code that ends in copies of the sites. The indices of the loops on the path are free in it."""
        emitter, twins = Emitter(Block()), dict[Value, Value]()

        def load_stashed(values: Values) -> None:
            for value in filter(stashed.__contains__, values):
                iterations = [iteration_of(emitter, loop, twins) for loop in loops_on(self.stash.paths[value])]
                twins[value] = self.stash.load(emitter, value, iterations)
                twins[value].name = value.name

        blocks = [self.adjoint, *(region for _, region in path)]
        for block, stop in zip(blocks, [*(op for op, _ in path), blocks[-1].ops[-1]]):
            load_stashed(block.args)
            for op in block.ops[: block.ops.index(stop)]:
                emitter.append(op.clone(twins))
                load_stashed(op.results)
        remove_ops(emitter.block, has_side_effect)
        emit_guards(emitter, undecided, twins)
        body = Block((), [*emitter.block.ops, *(site.clone(twins) for site in sites), Yield()])
        simplify(body)
        return body
