"""Structured control flow. Nothing leaves a region early: `break` and `return` arrive as flags."""

from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Block, Effect, Op, Value, Values, operation


@operation("yield")
class Yield(Op):
    """Ends a block, and hands values to the operation that owns it."""

    values: Values = ()


@operation("if")
class If(Op):
    """Runs one block, by a scalar bool. The results are what that block yields."""

    condition: Value
    then: Block
    otherwise: Block


@operation("for")
class For(Op):
    """Runs `body(index, *carried)` while `index < stop`; the body yields the next carried values.

    The bounds are scalars of one integer type and the step is positive. The index never wraps.
    """

    start: Value
    stop: Value
    step: Value
    initial: Values
    body: Block

    @property
    def index(self) -> Value:
        return self.body.args[0]

    @property
    def carried(self) -> Values:
        return self.body.args[1:]

    @property
    def updated(self) -> Values:
        return self.body.yielded

    @property
    def constant_range(self) -> range | None:
        """The values of the index, if the bounds are constants."""
        start, stop, step = map(constant_of, (self.start, self.stop, self.step))
        if start is None or stop is None or not step:
            return None
        return range(int(start), int(stop), int(step))


@operation("loop", Effect.OTHER)
class Loop(Op):
    """Runs `body(*carried)` at least once. It yields `(again, *next)`; the results are the last `next`."""

    initial: Values
    body: Block

    @property
    def carried(self) -> Values:
        return self.body.args

    @property
    def updated(self) -> Values:
        return self.body.yielded[1:]
