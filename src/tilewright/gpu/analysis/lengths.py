"""How the number of a block's iterations changes along the grid. It is a guess, and a wrong one costs only time.

The loops' counts are added up as a linear function, with rounding ignored. Each `min`, `max` or selection splits that
into pieces. For attention in a window, with `i = bid(0)`:

    range(max(i - 4, 0), i + 1)        has i + 1 iterations where the window meets the edge, and 5 where it slides

Numbers that are known only at the launch count as positive wherever they multiply or divide.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from tilewright.gpu.analysis.program import Program
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Value, Values
from tilewright.tile import ops

AXES = range(3)
ONE = "one"

Term = Value | int | str
Linear = dict[Term, Fraction]
"""The coefficients of the block's index along each axis, of ONE, and of values that are not taken apart."""

MOST_CHOICES = 6
"""That are followed one inside the other, which makes up to 64 pieces."""
LONGEST_CHAIN = 50
"""Operations, which are followed by recursion."""
LEAST_DECLINE = Fraction(1, 16)
"""Iterations from block to block. A loop that loses fewer strides over the work, as `range(bid, n, 132)` does."""
LONGEST_EVEN_WINDOW = 6
"""Iterations. The blocks at the edge of a longer window are too many to count as equal to the rest.

On an H100, persistence gains attention 10% in a window of 5 tiles, and costs it up to 26% in one of 12.
"""


@dataclass(frozen=True)
class Trend:
    """Blocks get longer along an `axis` if it `rises`, and otherwise shorter."""

    axis: int
    rises: bool


class Lengths:
    """Of the `loops` together."""

    def __init__(self, program: Program, loops: list[For | Loop]) -> None:
        self.program = program
        self._forms: dict[Value, Linear] = {}
        counted = [loop for loop in loops if isinstance(loop, For)]
        self.pieces: list[tuple[Linear, Linear]] = []
        """The number of iterations, and where the first loop starts. There are none if that cannot be told."""
        if counted and len(counted) == len(loops) and not any(map(self._strides, counted)):
            total = _sum(*map(self._count, counted))
            self.pieces = list(self._split(total, self._linear(counted[0].start), {}))

    @property
    def are_even(self) -> bool:
        """Whether all blocks have as many iterations, except where a short window meets an edge."""
        if not self.pieces or any(self._depends_on_data(count) for count, _ in self.pieces):
            return False
        first, *others = (count for count, _ in self.pieces)
        if not _moves(first) and all(count == first for count in others):
            return True
        sliding = (count for count, start in self.pieces if _moves(start) and count.keys() == {ONE})
        return any(0 < count[ONE] <= LONGEST_EVEN_WINDOW for count in sliding)

    @property
    def trend(self) -> Trend | None:
        """For the first axis along which the count changes. One that rises and falls is taken for a causal window's."""
        for axis in AXES:
            if slopes := [count[axis] for count, _ in self.pieces if axis in count]:
                return Trend(axis, rises=max(slopes) > 0)
        return None

    def _depends_on_data(self, form: Linear) -> bool:
        """Whether it differs between blocks in a way that is not linear in their indices."""
        return not self.program.varying.isdisjoint(form)

    def _count(self, loop: For) -> Linear:
        span = _sum(self._linear(loop.stop), _scaled(self._linear(loop.start), -1))
        return self._times(span, loop.step, power=-1)

    def _strides(self, loop: For) -> bool:
        """Whether the grid shares out the loop's work, so that blocks differ by one iteration at most."""
        if loop.stop in self.program.varying or loop.start not in self.program.varying:
            return False
        if loop.step in self.program.downstream(op.result for op in self.program.all(ops.NumBlocks)):
            return True
        count = self._count(loop)
        return any(-LEAST_DECLINE < count.get(axis, 0) < 0 for axis in AXES)

    # ---- Linear forms

    def _linear(self, value: Value, depth: int = 0) -> Linear:
        if value not in self._forms:
            self._forms[value] = self._taken_apart(value, depth + 1) if depth < LONGEST_CHAIN else _term(value)
        return self._forms[value]

    def _taken_apart(self, value: Value, depth: int) -> Linear:
        if not value.dtype.is_integer:
            return _term(value)
        if (number := constant_of(value)) is not None:
            return _scaled(_term(ONE), int(number))
        match value.op:
            case ops.BlockId(axis):
                return _term(axis)
            case Cast(source) | ops.Assume(source):
                return self._linear(source, depth)
            case Elementwise("neg", (source,)):
                return _scaled(self._linear(source, depth), -1)
            case Elementwise("add" | "sub" as function, (left, right)):
                sign = 1 if function == "add" else -1
                return _sum(self._linear(left, depth), _scaled(self._linear(right, depth), sign))
            case Elementwise("mul", (left, right)) if not {left, right} <= self.program.varying:
                if right in self.program.varying or constant_of(left) is not None:
                    left, right = right, left
                return self._times(self._linear(left, depth), right, power=1)
            case Elementwise("div" | "floordiv" | "cdiv", (left, right)) if right not in self.program.varying:
                return self._times(self._linear(left, depth), right, power=-1)
            case Elementwise("shl" | "shr" as function, (left, right)) if constant_of(right) in range(64):
                shift = int(constant_of(right) or 0)
                return _scaled(self._linear(left, depth), Fraction(2) ** (shift if function == "shl" else -shift))
        return _term(value)

    @staticmethod
    def _times(form: Linear, factor: Value, power: int) -> Linear:
        """Multiplies or divides. An unknown factor keeps the slopes' signs, and leaves no constant known."""
        if number := constant_of(factor):
            return _scaled(form, Fraction(int(number)) ** power)
        return _sum(*({factor if term == ONE else term: coefficient} for term, coefficient in form.items()))

    def _choices(self, term: Term) -> Values:
        """The values of which a term is one, if that differs between blocks."""
        if isinstance(term, Value) and term in self.program.varying:
            match term.op:
                case Elementwise("min" | "max", args):
                    return args
                case Select(_, if_true, if_false):
                    return if_true, if_false
        return ()

    def _split(self, count: Linear, start: Linear, chosen: dict[Term, Linear]) -> Iterator[tuple[Linear, Linear]]:
        """The pieces. A term that comes up again gets what was `chosen` for it before."""
        term = next((term for term in (*count, *start) if self._choices(term)), None)
        if term is None or (term not in chosen and len(chosen) == MOST_CHOICES):
            yield count, start
            return
        for choice in [chosen[term]] if term in chosen else map(self._linear, self._choices(term)):
            replaced = _replaced(count, term, choice), _replaced(start, term, choice)
            yield from self._split(*replaced, chosen | {term: choice})


def _term(term: Term) -> Linear:
    return {term: Fraction(1)}


def _scaled(form: Linear, factor: Fraction | int) -> Linear:
    return {term: coefficient * factor for term, coefficient in form.items() if factor}


def _sum(*forms: Linear) -> Linear:
    total: Linear = {}
    for form in forms:
        for term, coefficient in form.items():
            total[term] = total.get(term, 0) + coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _replaced(form: Linear, term: Term, replacement: Linear) -> Linear:
    coefficient = form.get(term, 0)
    return _sum(form, _scaled(_term(term), -coefficient), _scaled(replacement, coefficient))


def _moves(form: Linear) -> bool:
    return any(axis in form for axis in AXES)
