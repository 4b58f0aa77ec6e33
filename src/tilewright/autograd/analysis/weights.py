"""Recognising a softmax's weights: the exponentials of scores less their own maximum.

No weight exceeds 1, and one of each row's is 1, unless the row is empty. None of that is needed to prove that a shift
cancels. It says where a derivative needs no guard, and that a user's guard against empty rows affects no other row.
"""

import math
from collections.abc import Collection, Container
from typing import NamedTuple

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.analysis.shifts import Monomial, factor_of, monomial_product, unguarded
from tilewright.autograd.structure import applies
from tilewright.ir.arith import Cast
from tilewright.ir.nodes import Op, Value
from tilewright.tile.ops import Broadcast, Reduce, Reshape

MAXIMA = ("max", "nan_max")


class Scaled(NamedTuple):
    """A tile times scalars, in any shape and type."""

    tile: Value
    number: float = 1.0
    monomial: Monomial = frozenset()

    def times(self, number: float, monomial: Monomial) -> "Scaled":
        return Scaled(self.tile, self.number * number, monomial_product(self.monomial, monomial))

    def equals(self, other: "Scaled") -> bool:
        is_alike = self.tile is other.tile and self.monomial == other.monomial
        return is_alike and math.isclose(self.number, other.number, rel_tol=1e-6)


def unscaled(value: Value) -> Scaled:
    if isinstance(value.op, Reshape | Broadcast | Cast):
        return unscaled(value.op.source)
    operands = applies(value, "mul", "div")
    if operands and operands[0].size > 1 and (factor := factor_of(operands[1], 1 if applies(value, "mul") else -1)):
        return unscaled(operands[0]).times(*factor)
    if applies(value, "mul") and operands[1].size > 1 and (factor := factor_of(operands[0])):
        return unscaled(operands[1]).times(*factor)
    return Scaled(value)


def is_row_maximum(value: Value) -> bool:
    op = unscaled(value).tile.op
    return isinstance(op, Reduce) and combining_function(op) in MAXIMA


def scores_of(maximum: Value) -> Scaled:
    """The tile whose greatest elements these are."""
    outer = unscaled(maximum)
    if not (is_row_maximum(maximum) and isinstance(outer.tile.op, Reduce)):
        return outer
    return scores_of(outer.tile.op.sources[0]).times(outer.number, outer.monomial)


def is_weight(op: Op, scores: Collection[Scaled], peaks: Container[Value]) -> bool:
    """Whether it is `exp(scores - peak)`, where both may have the same further factor."""
    exponent = applies(op.results[0], "exp", "exp2") if op.results else ()
    difference = applies(unscaled(exponent[0]).tile, "sub") if exponent else ()
    if not difference:
        return False
    raised, peak = map(unscaled, difference)
    is_peak = peak.tile in peaks or unscaled(unguarded(peak.tile)).tile in peaks
    return is_peak and any(raised.equals(each.times(peak.number, peak.monomial)) for each in scores)
