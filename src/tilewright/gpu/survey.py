"""What the lowering knows of a function before it chooses anything."""

from collections.abc import Iterator
from functools import cached_property

from tilewright.core.signature import ArraySpec
from tilewright.gpu.footprint import Footprint
from tilewright.ir.arith import FUNCTIONS, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders, joins
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.tile import ops
from tilewright.tile.aliasing import Aliasing
from tilewright.tile.facts import Facts
from tilewright.tile.function import Function

Reindexing = ops.Reshape | ops.Permute
DEEPEST_FORMULA = 24


class Survey:
    """Analyses of one function, which must not change afterwards.

    A *formula* is a tile made only of constants, iotas and broadcasts. It has no layout of its own:
    each user evaluates it in the layout that it wants. Formulas, reshapes and permutes are *lazy*.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self.ops = list(function.body.walk())
        self.users = users(function.body)
        self.facts = Facts(function)
        self.aliasing = Aliasing(function)
        self.footprints = {op: Footprint.of(op, self.facts) for op in self.ops if isinstance(op, ops.Access)}
        self.mmas = [op for op in self.ops if isinstance(op, ops.Mma)]
        self.parents: dict[Op, Op] = {}
        self.blocks: dict[Op, Block] = dict.fromkeys(function.body.ops, function.body)
        self.formulas: dict[Value, int] = {}
        self.lazy: set[Value] = set()
        for op in self.ops:
            for region in op.regions():
                self.parents.update(dict.fromkeys(region.ops, op))
                self.blocks.update(dict.fromkeys(region.ops, region))
            if len(op.results) == 1 and op.result.size > 1:
                self._classify(op)

    def _classify(self, op: Op) -> None:
        if isinstance(op, Constant | ops.Iota | ops.Broadcast):
            self.formulas[op.result] = 1 + max((self.formulas.get(v, 0) for v in op.operands()), default=0)
        elif isinstance(op, Elementwise | Cast | Select | Reindexing):
            depth = 1 + max(self.formulas.get(operand, DEEPEST_FORMULA) for operand in op.operands())
            if depth <= DEEPEST_FORMULA:
                self.formulas[op.result] = depth
        if op.result in self.formulas or isinstance(op, Reindexing):
            self.lazy.add(op.result)

    def has(self, kind: type) -> bool:
        return any(isinstance(op, kind) for op in self.ops)

    def enclosing(self, op: Op) -> Iterator[Op]:
        """The operations whose regions hold `op`, innermost first."""
        while op in self.parents:
            op = self.parents[op]
            yield op

    def is_invariant(self, op: Op, value: Value) -> bool:
        """Whether `value` is the same on every trip of the loop around `op`, or without one, in every block."""
        loop = next((outer for outer in self.enclosing(op) if isinstance(outer, For | Loop)), None)
        seeds = loop.body.args if loop else [each.result for each in self.ops if isinstance(each, ops.BlockId)]
        return value not in self.downstream(set(seeds), within=loop)

    def loop_depth(self, op: Op) -> int:
        return sum(isinstance(outer, For | Loop) for outer in self.enclosing(op))

    def in_loop(self, op: Op) -> bool:
        return self.loop_depth(op) > 0

    def whole_array(self, access: ops.Access) -> ArraySpec | None:
        """The parameter that `access` goes to, if the host knows its whole View at launch."""
        view, slots = access.array, self.function.body.args
        if all(value in slots or isinstance(value.op, Constant) for value in view.operands()):
            for parameter, (base, *_) in self.function.slots():
                if base is view.base and isinstance(parameter.spec, ArraySpec):
                    return parameter.spec
        return None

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

    @cached_property
    def _dependents(self) -> dict[Value, list[Value]]:
        edges: dict[Value, list[Value]] = {}
        for op in self.ops:
            if isinstance(op, If | For | Loop):
                links = [(source, value) for value, sources in joins(op) for source in sources]
                links += [(source, value) for source in deciders(op) for value in op.results]
                links += [(source, op.index) for source in (op.start, op.step)] if isinstance(op, For) else []
            else:
                inputs = {operand for inner in op.walk() for operand in inner.operands()}
                links = [(source, result) for source in inputs for result in op.results]
            for source, value in links:
                edges.setdefault(source, []).append(value)
        return edges

    def downstream(self, seeds: set[Value], within: Op | None = None) -> set[Value]:
        """`seeds` and every value that depends on one of them, through data or through control, `within` a loop."""
        reached, pending, beyond = set(seeds), list(seeds), set(within.results if within else ())
        while pending:
            fresh = set(self._dependents.get(pending.pop(), ())) - reached - beyond
            reached |= fresh
            pending += fresh
        return reached

    @cached_property
    def sees_other_kernels(self) -> bool:
        """Whether memory that this kernel never writes may still change while it runs."""
        return any(isinstance(op, ops.AwaitGrid) or self.acquires(op) or self.releases(op) for op in self.ops)

    def acquires(self, op: Op) -> bool:
        return isinstance(op, ops.Access) and op.order.acquires

    def releases(self, op: Op) -> bool:
        return isinstance(op, ops.Access) and op.order.releases


def commutes(op: ops.Reduce | ops.Scan) -> bool:
    """Whether each result is one commutative function of its own two arguments."""
    return all(
        isinstance(value.op, Elementwise)
        and FUNCTIONS[value.op.function].commutative
        and set(value.op.args) == set(op.body.args[i :: len(op.sources)])
        for i, value in enumerate(op.body.yielded)
    )


def origin(value: Value) -> Value:
    """The tile that `value` is a reshaped or permuted form of."""
    while isinstance(value.op, Reindexing):
        value = value.op.source
    return value
