"""Building thread IR: vectors of registers, and linear maps evaluated at run time."""

from collections.abc import Sequence
from functools import reduce

from tilewright.core.dtypes import DType, bool_, int32, uint64
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.types import Handle, Shape
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.thread import ops as t


def vector(count: int) -> Shape:
    """The shape of so many registers."""
    return (count,) if count > 1 else ()


def register_type(dtype: DType) -> DType:
    return uint64 if dtype.is_pointer else dtype


class ThreadBuilder(Builder):
    def int32(self, number: int) -> Value:
        return self.constant(number, int32)

    def special(self, name: str) -> Value:
        return self.value(t.Special(name), int32)

    def elect(self) -> Value:
        return self.value(t.Elect(), bool_)

    def variable(self, initial: Value) -> Value:
        (variable,) = self.emit(t.Variable(), Handle(initial.dtype, initial.shape))
        self.emit(t.Set(variable, initial))
        return variable

    def get(self, variable: Value) -> Value:
        return self.value(t.Get(variable), variable.dtype, variable.shape)

    def add(self, value: Value, *terms: Value | int) -> Value:
        for term in terms:
            value = value if term == 0 else self.apply("add", value, term)
        return value

    def all(self, *conditions: Value | None) -> Value | None:
        """The conjunction. None stands for true."""
        given = [condition for condition in conditions if condition is not None]
        return reduce(lambda one, other: self.apply("and", one, other), given) if given else None

    def every(self, conditions: Value) -> Value:
        """Whether all of a vector's elements are true."""
        while conditions.size > 1:
            conditions = self.apply("and", *self.split(conditions, 2))
        return conditions

    def test(self, value: Value, mask: int) -> Value:
        """Whether any bit of `mask` is set."""
        return self.apply("ne", self.apply("and", value, mask), 0)

    def linear(self, bases: Bases) -> Value:
        """The vector of a map's images."""
        if not any(bases):
            return self.constant(0, int32, vector(1 << len(bases)))
        return self.value(t.Linear(bases), int32, vector(1 << len(bases)))

    def image(self, value: Value, bases: Bases) -> Value:
        """A map's image of an int32 that is known only at run time. Bits that move alike move together."""
        masks: dict[int, int] = {}
        for source, base in enumerate(bases):
            for target in range(base.bit_length()):
                if base >> target & 1:
                    masks[target - source] = masks.get(target - source, 0) | 1 << source
        terms = [self._shift(self.apply("and", value, mask), distance) for distance, mask in masks.items()]
        if not terms:
            return self.constant(0, int32, value.shape)
        return reduce(lambda one, other: self.apply("xor", one, other), terms)

    def _shift(self, value: Value, distance: int) -> Value:
        return self.apply("shl" if distance > 0 else "shr", value, abs(distance)) if distance else value

    def arrange(self, value: Value, have: Bases, want: Bases, at: int = 0) -> Value:
        """Renames registers that count the index bits `have`, to count `want`.

        Wanted bits that it does not have repeat it. The bits that are not wanted are as in `at`.
        """
        if have == want:
            return value
        start = sum(1 << i for i, bit in enumerate(have) if bit & at)
        return self.value(t.Pick(value, start, linear.positions(have, want)), value.dtype, vector(1 << len(want)))

    def split(self, value: Value, count: int) -> list[Value]:
        """`count` equal, consecutive parts."""
        bits, each = linear.index_bits(value.shape), value.size // count
        return [self.arrange(value, bits, bits[: linear.log2(each)], i * each) for i in range(count)]

    def concat(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.value(t.Concat(tuple(parts)), parts[0].dtype, (sum(part.size for part in parts),))

    def head(self, value: Value, count: int) -> Value:
        """The first `count` registers of a vector, of which there are a power of two."""
        bits = linear.index_bits(value.shape)
        pieces = [piece for piece in reversed(linear.identity(count.bit_length())) if count & piece]
        return self.concat([self.arrange(value, bits, bits[: linear.log2(n)], count & -(2 * n)) for n in pieces])

    def choose(self, value: Value, have: Bases, bit: int, condition: Value) -> Value:
        """The half of the registers in which `bit` is as `condition` says."""
        rest = linear.without(have, (bit,))
        return self.select(condition, self.arrange(value, have, rest, bit), self.arrange(value, have, rest))

    def shuffle(self, mode: str, source: Value, lane: Value) -> Value:
        return self.value(t.Shuffle(mode, source, lane), source.dtype, source.shape)
