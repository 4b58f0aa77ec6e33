"""Atomic minima and maxima of floats, for the back ends whose atomics take only integers."""

from tilewright.core.dtypes import bool_, int32, unsigned
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Type
from tilewright.tile.function import Function
from tilewright.tile.ops import Atomic, Reduce, Reshape


def expand_float_extrema(function: Function) -> Function:
    """The function with a loop of compare-and-swap for each, which keeps `min`'s rules for NaN and for -0.0."""
    if not any(map(_is_float_extremum, function.body.walk())):
        return function
    function = function.clone()
    _Expander(function.body).run()
    return function


def _is_float_extremum(op: Op) -> bool:
    return isinstance(op, Atomic) and op.function in ("min", "max") and op.update.dtype.is_float


class _Expander(Rewriter):
    def rewrite_Atomic(self, op: Atomic) -> Replacement:
        if not _is_float_extremum(op):
            return None
        dtype, shape = op.update.dtype, op.update.shape
        word = unsigned(dtype.bitwidth)

        def attempt(guess: Value, pending: Value) -> Values:
            """Where nothing is accessed, the swap gives the guess, and so that element is done."""
            wanted = self.apply(op.function, guess, op.update)
            swap = Atomic("cas", op.view, op.indices, pending, wanted, guess, op.checked, op.order, op.scope)
            found = self.value(swap, dtype, shape)
            missed = self.apply("ne", self.bitcast(found, word), self.bitcast(guess, word))
            return self.any(missed), found, missed

        old, _ = self.loop([self.constant(0, dtype, shape), op.mask or self.constant(True, bool_, shape)], attempt)
        return old

    def any(self, flags: Value) -> Value:
        if not flags.shape:
            return flags
        row = self.value(Reshape(self.cast(flags, int32)), int32, (flags.size,))
        combine = self.region(lambda first, second: [self.apply("or", first, second)], Type(int32), Type(int32))
        reduced = self.value(Reduce((row,), 0, (0,), combine), int32, (1,))
        return self.apply("ne", self.value(Reshape(reduced), int32), 0)
