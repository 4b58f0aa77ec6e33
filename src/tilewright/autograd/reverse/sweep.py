"""The reverse sweep: a block is computed again, and then its operations are visited from last to first."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import Array, cotangent_dtype
from tilewright.autograd.primal import Primal
from tilewright.autograd.structure import has_side_effect, refusal, remove_ops
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile.ops import Access

RULES: dict[type[Op], Callable[..., None]] = {}
"""For each class of operation, what passes its results' cotangents on to its operands."""


def rule(*classes: type[Op]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        RULES.update(dict.fromkeys(classes, function))
        return function

    return register


class Contest(NamedTuple):
    """For an output of atomic extrema: each element's final value, and how many updates were equal to that."""

    best: Array
    ties: Array


@dataclass
class Context:
    """What the analyses have found. `analysis.activity` explains the first four."""

    active: Container[Value]
    wild: Container[Value]
    masked: Container[Value]
    vanishing: Container[Op] = ()
    primal: Primal | None = None
    inputs: Container[Array] = ()
    """The arrays that need a gradient."""
    upstream: Mapping[Array, Array] = field(default_factory=dict)
    """The gradient of each output."""
    in_order: Container[Array] = ()
    """The outputs whose gradient the backward kernel updates as it undoes their accesses."""
    reread: Container[Array] = ()
    cleared: Mapping[Array, Array] = field(default_factory=dict)
    """For a partly written output, a copy of its gradient in which to zero the elements that were written."""
    contests: Mapping[Array, Contest] = field(default_factory=dict)


class Sweep:
    """Emits the adjoint of one block. A region gets a Sweep of its own."""

    def __init__(
        self, emitter: Emitter, context: Context, twins: Mapping[Value, Value], iterations: Sequence[Value] = ()
    ) -> None:
        self.emitter, self.context = emitter, context
        self.twins = dict(twins)
        """The recomputed value for each of the primal's."""
        self.iterations = tuple(iterations)
        """Which iteration of each enclosing loop is being differentiated."""
        self.cotangents: dict[Value, Value] = {}

    def nested(self, arguments: Iterable[tuple[Value, Value]] = (), *iterations: Value) -> "Sweep":
        return Sweep(self.emitter, self.context, self.twins | dict(arguments), (*self.iterations, *iterations))

    def run(self, block: Block, seeds: Iterable[tuple[Value, Value | None]] = ()) -> None:
        """`seeds` are the cotangents of values that the block yields."""
        self.replay(block)
        for value, cotangent in seeds:
            if cotangent is not None:
                self.add(value, cotangent)
        for op in reversed(block.ops[:-1]):
            self.visit(op)

    def replay(self, block: Block) -> None:
        """Computes all of a block's values again. Those that no derivative needs are removed later, as dead code."""
        copy = Block((), [op.clone(self.twins) for op in block.ops[:-1]])
        remove_ops(copy, has_side_effect)
        self.emitter.block.ops += copy.ops

    def visit(self, op: Op) -> None:
        reached = [result for result in op.results if result in self.cotangents]
        if not (reached or any(isinstance(inner, Access) for inner in op.walk())):
            return
        for result in reached:
            cotangent = self.cotangents[result]
            cotangent.name = cotangent.name or (result.name and f"d_{result.name}")
        if type(op) not in RULES:
            raise refusal(f"`{op.mnemonic}`", "give the helper that uses it a ct.autograd.custom_gradient", op.loc)
        self.emitter.loc = op.loc
        RULES[type(op)](self, op)

    def __getitem__(self, value: Value) -> Value:
        return self.twins.get(value, value)

    def wide(self, value: Value) -> Value:
        """A recomputed value, in the type that cotangents have."""
        return self.emitter.cast(self[value], cotangent_dtype(value.dtype))

    def located(self, op: Access) -> Access:
        """The access with recomputed operands. It serves as an address, and is not emitted."""
        return op.clone(dict(self.twins))

    def is_active(self, value: Value) -> bool:
        return value in self.context.active

    def add(self, value: Value, cotangent: Value) -> None:
        if self.is_active(value):
            cotangent = self.emitter.cast(cotangent, cotangent_dtype(value.dtype))
            earlier = self.cotangents.get(value)
            self.cotangents[value] = self.emitter.apply("add", earlier, cotangent) if earlier else cotangent

    def cotangent(self, value: Value) -> Value:
        return self.cotangents.get(value) or self.zeros(value)

    def zeros(self, value: Value) -> Value:
        return self.emitter.constant(0, cotangent_dtype(value.dtype), value.shape)
