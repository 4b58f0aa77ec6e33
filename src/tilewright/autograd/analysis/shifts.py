"""How values change when a softmax's maximum is shifted.

A softmax subtracts a maximum only to keep its exponentials in range. To prove that, give the maximum an arbitrary
shift `s` and follow it through the program. Each value is then unchanged, or

    additive:        value + rate * s            as `score - peak` is, with rate -1
    multiplicative:  value * exp(rate * s)       as `exp(score - peak)` and its sums are

or changes in some other way, and the proof fails. `acc / total` and `peak + log(total)` come out unchanged.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.analysis.inspector import rearranged
from tilewright.autograd.ops import Known
from tilewright.autograd.structure import applies, free_in
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Yield
from tilewright.ir.nodes import Op, Value
from tilewright.tile.ops import Broadcast, Mma, Permute, Reduce, Reshape

_TOLERANCE = 1e-6
"""Rates cancel if they agree this well, since users write log(2) with the digits of a float32."""

Monomial = frozenset[tuple[Value, int]]
"""A product of powers of run-time scalars."""

Rates = Mapping[tuple[Value, Monomial], float]
"""A sum of terms, each a number times a monomial times the shift of one value."""


class NoProof(Exception):
    """Some value changes with the shift in a way that is neither additive nor multiplicative."""


@dataclass(frozen=True, eq=False)
class Change:
    """How a tile changes. Each element of the maximum has a shift of its own; `elements` says whose each one feels."""

    is_additive: bool
    rates: Rates
    elements: np.ndarray
    is_bare: bool = False
    """Whether the value is made of the shifted values alone, as `peak - new_peak` is."""

    def same_as(self, other: "Change") -> bool:
        if self.is_additive != other.is_additive or not np.array_equal(self.elements, other.elements):
            return False
        return not summed(self.rates, scaled(other.rates, -1.0))


ZERO = Change(False, {}, np.zeros(()))
"""The change of a zero, which is whatever suits: it is the same after any scaling."""


def shift_of(value: Value) -> Change:
    """The change of the shifted value itself."""
    return Change(True, {(value, frozenset()): 1.0}, np.arange(value.size).reshape(value.shape), is_bare=True)


def shifted_by(change: Change) -> Value:
    """The value whose own change this is."""
    ((shifted, _),) = change.rates
    return shifted


def renamed(change: Change, names: Mapping[Value, Value]) -> Change:
    """The change if each of these values has the shift of another."""
    rates: Rates = {}
    for (shifted, monomial), rate in change.rates.items():
        rates = summed(rates, {(names.get(shifted, shifted), monomial): rate})
    return change if change is ZERO else replace(change, rates=rates)


def scaled(rates: Rates, number: float, monomial: Monomial = frozenset()) -> Rates:
    return {(shifted, monomial_product(own, monomial)): rate * number for (shifted, own), rate in rates.items()}


def summed(first: Rates, second: Rates) -> Rates:
    total = dict(first)
    for term, rate in second.items():
        total[term] = total.get(term, 0.0) + rate
        if abs(total[term]) <= _TOLERANCE * abs(rate):
            del total[term]
    return total


def monomial_product(first: Monomial, second: Monomial) -> Monomial:
    powers = Counter(dict(first))
    powers.update(dict(second))
    return frozenset(item for item in powers.items() if item[1])


def factor_of(value: Value, power: int = 1) -> tuple[float, Monomial] | None:
    """A tile of one number, to the power 1 or -1, as a constant times a monomial."""
    if (number := constant_of(value)) is not None:
        return (float(number) ** power, frozenset()) if number and math.isfinite(number) else None
    if isinstance(value.op, Broadcast | Reshape) and value.op.source.size == 1:
        return factor_of(value.op.source, power)
    if value.size > 1:
        return None
    if operands := applies(value, "mul", "div"):
        first, second = (
            factor_of(operands[0], power),
            factor_of(operands[1], power if applies(value, "mul") else -power),
        )
        return first and second and (first[0] * second[0], monomial_product(first[1], second[1]))
    return 1.0, frozenset([(value, power)])


def unguarded(value: Value) -> Value:
    """`x`, if the value is `where(x == -inf, constant, x)` or its like, which keeps a fully masked row from NaN."""
    if isinstance(op := value.op, Select) and (compared := applies(op.condition, "eq", "ne", "lt", "le")):
        for guarded, stand_in in ((op.if_false, op.if_true), (op.if_true, op.if_false)):
            others = [constant_of(each) for each in compared if each is not guarded]
            if others == [-math.inf] and constant_of(stand_in) is not None and _chooses_above(op, guarded, guarded):
                return guarded
    return value


def _chooses_above(select: Select, compared: Value, chosen: Value) -> bool:
    """Whether the selection gives `chosen` just when `compared` exceeds the constant that it is compared with."""
    comparison = select.condition.op
    assert isinstance(comparison, Elementwise)
    holds = comparison.function == "ne" or (comparison.function != "eq" and comparison.args[1] is compared)
    is_strict = comparison.function in ("eq", "ne") or (comparison.function == "lt") == holds
    return is_strict and chosen is (select.if_true if holds else select.if_false)


class Shifts:
    """Follows the changes of some values through operations. Unchanged values have no entry.

    `weights` are the exponentials of the very scores that the maximum is taken over. Their total is at least 1 unless
    it is empty, so the guards that users put against empty rows make no difference to any other.
    """

    def __init__(self, changes: Mapping[Value, Change], weights: Collection[Value]) -> None:
        self.changes = dict(changes)
        self.weights = weights

    def follow(self, ops: Iterable[Op]) -> None:
        """Raises NoProof if an effect or a result depends on the shift in an unknown way. Yields are the caller's."""
        for op in ops:
            if isinstance(op, Yield) or (op.results and op.results[0] in self.changes and not isinstance(op, If)):
                continue
            if any(value in self.changes for value in (*op.operands(), *free_in(*op.regions()))):
                for result, change in zip(op.results, self._changes_of(op)):
                    if change is not None and (change.rates or change is ZERO):
                        self.changes.setdefault(result, change)

    def of(self, value: Value) -> Change | None:
        return ZERO if constant_of(value) == 0 else self.changes.get(value)

    def _changes_of(self, op: Op) -> list[Change | None]:
        if isinstance(op, If) and op.condition not in self.changes:
            return self._through_branch(op)
        if isinstance(op, For):
            return self._through_loop(op)
        if len(op.results) != 1:
            raise NoProof
        return [self._change_of(op)]

    def _through_branch(self, branch: If) -> list[Change | None]:
        """If a result is shifted itself, then on each side its shift is that of the value which the side yields."""
        shifted = [at for at, result in enumerate(branch.results) if result in self.changes]
        sides = []
        for side in branch.regions():
            self.follow(side.ops)
            names = {shifted_by(self.changes[side.yielded[at]]): branch.results[at] for at in shifted}
            changes = {value: renamed(self.changes[value], names) for value in side.yielded if value in self.changes}
            sides.append(changes)
        pairs = zip(branch.then.yielded, branch.otherwise.yielded)
        return [_either(first, sides[0].get(first), second, sides[1].get(second)) for first, second in pairs]

    def _through_loop(self, loop: For) -> list[Change | None]:
        """Each carried value must leave an iteration changed as it entered. A first pass finds how sums do."""
        if any(bound in self.changes for bound in (loop.start, loop.stop, loop.step)):
            raise NoProof
        entering = [self.of(value) for value in loop.initial]
        for _ in range(2):
            inner = Shifts(self.changes | {v: c for v, c in zip(loop.carried, entering) if c}, self.weights)
            inner.follow(loop.body.ops)
            entering = [_common(before, inner.of(after)) for before, after in zip(entering, loop.updated)]
        return entering

    def _change_of(self, op: Op) -> Change | None:
        match op:
            case Broadcast() | Reshape() | Permute():
                change = self.changes[op.source]
                return change if change is ZERO else replace(change, elements=rearranged(op, change.elements))
            case Known():
                return self.of(op.source)
            case Cast() if op.result.dtype.is_float:
                return self.changes[op.source]
            case Select():
                return self._selected(op)
            case Elementwise():
                return self._elementwise(op)
            case Reduce() if (function := combining_function(op)) in ("add", "max", "min", "nan_max", "nan_min"):
                change = self.changes[op.sources[0]]
                if change.is_additive and function == "add":
                    raise NoProof
                return _constant_along(change, op.axis)
            case Mma():
                return self._matmul(op)
        raise NoProof

    def _either(self, first: Value, second: Value) -> Change | None:
        return _either(first, self.changes.get(first), second, self.changes.get(second))

    def _selected(self, op: Select) -> Change | None:
        if self.weights and unguarded(op.result) is not op.result:
            return self.of(unguarded(op.result))
        compared = applies(op.condition, "eq", "ne", "lt", "le")
        for total in filter(self._is_total, compared):
            if 0 in map(constant_of, compared):  # as `where(total == 0, 1, total)` or `where(total > 0, 1 / total, 0)`
                for chosen, stand_in in ((op.if_true, op.if_false), (op.if_false, op.if_true)):
                    if constant_of(stand_in) is not None and _chooses_above(op, total, chosen):
                        return self.of(chosen)
        return self._either(op.if_true, op.if_false)

    def _elementwise(self, op: Elementwise) -> Change | None:
        first, second = self.of(op.args[0]), self.of(op.args[-1])
        match op.function:
            case "neg":
                return first and (_times(first, -1.0) if first.is_additive else first)
            case "add" | "sub":
                return self._sum(op, first, second)
            case "mul" | "div":
                return self._product(op, first, second)
            case "exp" | "exp2" if first and first.is_additive:
                return Change(False, scaled(first.rates, 1.0 if op.function == "exp" else math.log(2)), first.elements)
            case "log" | "log2" if first and first is not ZERO and not first.is_additive:
                return Change(
                    True, scaled(first.rates, 1.0 if op.function == "log" else 1 / math.log(2)), first.elements
                )
            case "max" | "nan_max" if floored := self._floored(op):
                return floored
            case "max" | "min" | "nan_max" | "nan_min":
                return self._either(*op.args)
            case "eq" | "ne" | "lt" | "le":
                self._either(*op.args)  # both sides move together
                return None
        raise NoProof

    def _floored(self, op: Elementwise) -> Change | None:
        """The change of `total`, in `total + tiny` or `maximum(total, tiny)`."""
        negligible = 1e-14 if op.function == "add" and op.result.dtype.bitwidth > 32 else 1.1e-6
        for total, floor in (op.args, op.args[::-1]):
            if 0 < (constant_of(floor) or 0) <= negligible and self._is_total(total):
                return self.changes[total]
        return None

    def _is_total(self, value: Value) -> bool:
        """Whether it has one element for each row, which is the sum of all that row's weights."""
        change = self.changes.get(value)
        if change is None or change is ZERO or change.is_additive:
            return False
        return len(np.unique(change.elements)) == value.size and _adds_up(value, self.weights)

    def _sum(self, op: Elementwise, first: Change | None, second: Change | None) -> Change | None:
        additive = [change for change in (first, second) if change and change.is_additive]
        if not additive:
            return (op.function == "add" and self._floored(op)) or _common(first, second)
        if any(change and change is not ZERO and not change.is_additive for change in (first, second)):
            raise NoProof
        if second and second.is_additive and op.function == "sub":
            additive[-1] = _times(second, -1.0)
        if len(additive) == 1:
            return _mixed(additive[0])
        return replace(_joined(*additive), is_bare=all(change.is_bare for change in additive))

    def _product(self, op: Elementwise, first: Change | None, second: Change | None) -> Change | None:
        power = 1 if op.function == "mul" else -1
        if first is ZERO or (second is ZERO and power == 1):
            return ZERO
        if first and first.is_additive and not second and (factor := factor_of(op.args[1], power)):
            return _times(first, *factor)
        if second and second.is_additive and not first and power == 1 and (factor := factor_of(op.args[0])):
            return _times(second, *factor)
        if second is ZERO or any(change and change.is_additive for change in (first, second)):
            raise NoProof
        second = second and _times(second, power)
        return _joined(first, second) if first and second else first or second

    def _matmul(self, op: Mma) -> Change | None:
        product: Change | None = None
        for operand, depth in ((op.a, -1), (op.b, -2)):
            if (change := self.changes.get(operand)) is None:
                continue
            if change.is_additive:
                raise NoProof
            if change is ZERO:
                return self.of(op.acc)
            change = _constant_along(change, depth)
            change = replace(change, elements=np.broadcast_to(change.elements, op.result.shape))
            product = _joined(product, change) if product else change
        accumulated = self.of(op.acc)
        if accumulated and accumulated.is_additive and product is None:
            return _mixed(accumulated)
        return _common(product if product and product.rates else None, accumulated)


def _adds_up(value: Value, terms: Collection[Value]) -> bool:
    """Whether a value is a sum in which one of these tiles is a term."""
    op = value.op
    parts: Iterable[Value] = applies(value, "add")
    if isinstance(op, Reshape | Cast | Known):
        parts = (op.source,)
    elif isinstance(op, Reduce) and combining_function(op) == "add":
        parts = op.sources
    elif isinstance(op, If | For):
        parts = (region.yielded[op.results.index(value)] for region in op.regions())
    return value in terms or any(_adds_up(part, terms) for part in parts)


def _times(change: Change, number: float, monomial: Monomial = frozenset()) -> Change:
    return replace(change, rates=scaled(change.rates, number, monomial))


def _mixed(change: Change) -> Change:
    return change if change is ZERO else replace(change, is_bare=False)


def _joined(first: Change, second: Change) -> Change:
    """The change of the sum of two additive values, or of the product of two multiplicative ones."""
    if not np.array_equal(first.elements, second.elements):
        raise NoProof
    return Change(first.is_additive, summed(first.rates, second.rates), first.elements)


def _either(first: Value, first_change: Change | None, second: Value, second_change: Change | None) -> Change | None:
    """The change of a choice between two values. An infinity is the same after any shift."""
    for value, other in ((first, second_change), (second, first_change)):
        if other and math.isinf(constant_of(value) or 0):
            return _mixed(other)
    return _common(
        ZERO if constant_of(first) == 0 else first_change, ZERO if constant_of(second) == 0 else second_change
    )


def _common(first: Change | None, second: Change | None) -> Change | None:
    """The change that two values must share, to be added or chosen between."""
    if first is ZERO or second is ZERO:
        other = second if first is ZERO else first
        if other and other.is_additive:
            raise NoProof
        return other
    if first is None and second is None:
        return None
    if first is None or second is None or not first.same_as(second):
        raise NoProof
    return _mixed(first)


def _constant_along(change: Change, axis: int) -> Change:
    """The change after an axis is reduced, along which all elements must feel the same shift."""
    if change is ZERO:
        return change
    if np.ptp(change.elements, axis=axis).any():
        raise NoProof
    return replace(change, elements=np.take(change.elements, [0], axis), is_bare=False)
