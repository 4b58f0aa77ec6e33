"""A forward sweep that replaces operations by simpler ones."""

from collections.abc import Sequence

from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.types import Type

Replacement = Value | Values | None


class Rewriter(Builder):
    """Rebuilds a block, offering each operation to the method named after its class: `rewrite_Cast`.

    The method sees rewritten operands and regions. It returns None to keep the operation, or the
    values that replace its results; what it builds for them is rewritten in turn.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.replaced: dict[Value, Value] = {}

    def run(self) -> None:
        self.sweep(self.block)

    def sweep(self, block: Block) -> None:
        pending, block.ops = block.ops, []
        with self.inside(block):
            for op in pending:
                self.place(op)

    def place(self, op: Op) -> None:
        op.substitute(self.replaced)
        for name in op.region_fields:
            self.sweep(getattr(op, name))
        rule = getattr(self, "rewrite_" + type(op).__name__, None)
        self.loc = op.loc
        values = rule and rule(op)
        if values is None:
            self.block.ops.append(op)
        else:
            for result, value in zip(op.results, (values,) if isinstance(values, Value) else values, strict=True):
                self.replace(result, value)

    def replace(self, old: Value, new: Value) -> None:
        """Makes the operations still to come use `new`, which has `old`'s type."""
        new.name = new.name or old.name
        self.replaced[old] = new

    def emit(self, op: Op, *types: Type) -> Values:
        op.loc = self.loc
        self.place(op.define(*types))
        return self.current(op.results)

    def current(self, values: Values) -> Values:
        return tuple(self.replaced.get(value, value) for value in values)

    def inline(self, block: Block, args: Sequence[Value] = ()) -> Values:
        """Moves a block's operations here, and returns what it yields."""
        self.replaced.update(zip(block.args, args, strict=True))
        loc = self.loc
        for op in block.ops[:-1]:
            self.place(op)
        self.loc = loc
        return self.current(block.yielded)
