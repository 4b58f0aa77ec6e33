"""What is known of integers at compile time: divisibility, and how a tile steps along its index.

This is what finds the contiguous, aligned runs in a gather of `row * stride + arange(n)`.
"""

import math
from dataclasses import dataclass

from tilewright.core.signature import ArraySpec, ListSpec, ScalarSpec
from tilewright.ir.arith import Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.types import Handle
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.function import Function

ANY = 1 << 20  # the greatest divisor that is tracked; zero has it

Steps = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class Progression:
    """Element i is a residue, plus `steps[b]` for each bit b of i whose step is known.

    The residue depends only on the other bits, and the power of two `divisor` divides it. For
    an integer this holds modulo the range of its type. For values that are not integers,
    only steps of 0 occur: those bits change nothing.
    """

    steps: Steps = ()
    divisor: int = 1

    @staticmethod
    def of(number: int, bits: int = 0) -> "Progression":
        return Progression((0,) * bits, math.gcd(number, ANY))

    def alignment(self, besides: linear.Bases = ()) -> int:
        """A divisor of every element in which the bits `besides` are clear."""
        return math.gcd(self.divisor, *(s or 0 for i, s in enumerate(self.steps) if 1 << i not in besides))

    def step(self, bit: int) -> int | None:
        return self.steps[linear.log2(bit)]

    def keeping(self, steps: Steps) -> "Progression":
        """With the steps that are None in `steps` forgotten."""
        lost = (old or 0 for old, new in zip(self.steps, steps) if new is None)
        return Progression(steps, math.gcd(self.divisor, *lost))

    def scaled(self, factor: int) -> "Progression":
        return Progression(tuple(s and s * factor for s in self.steps), math.gcd(self.divisor * factor, ANY))

    def __add__(self, other: "Progression") -> "Progression":
        steps = tuple(None if a is None or b is None else a + b for a, b in zip(self.steps, other.steps))
        return Progression(steps, min(self.keeping(steps).divisor, other.keeping(steps).divisor))

    def __mul__(self, other: "Progression") -> "Progression":
        return Progression(_unchanging(self, other), min(self.alignment() * other.alignment(), ANY))

    def meet(self, other: "Progression") -> "Progression":
        """What holds of either."""
        steps = tuple(a if a == b else None for a, b in zip(self.steps, other.steps))
        return Progression(steps, min(self.keeping(steps).divisor, other.keeping(steps).divisor))

    def within(self, bound: "Progression") -> tuple[Steps, int]:
        """The steps that never cross a multiple of `bound` (others are None), and the size of their runs."""
        run = min(self.divisor, bound.alignment())
        while True:
            small = [s for s in self.steps if s and s % run]
            if min(small, default=0) >= 0 and sum(small) < run:
                pairs = zip(self.steps, bound.steps)
                return tuple(s if b == 0 and s is not None and 0 <= s < run else None for s, b in pairs), run
            run //= 2

    def modulo(self, bound: "Progression") -> "Progression":
        """Of the remainder by a positive `bound`."""
        steps, run = self.within(bound)
        return Progression(steps, min(run, self.keeping(steps).divisor))

    def below(self, bound: "Progression") -> "Progression":
        """Of `self < bound`, and of the quotient by a positive `bound`."""
        return Progression(tuple(s if s is None else 0 for s in self.within(bound)[0]))


def _unchanging(*operands: Progression) -> Steps:
    return tuple(0 if all(s == 0 for s in steps) else None for steps in zip(*(o.steps for o in operands)))


class Facts:
    """The Progression of every value in a function. A pointer's divisor is in bytes."""

    def __init__(self, function: Function) -> None:
        self._known: dict[Value, Progression] = {}
        self._lists: dict[Value, ArraySpec] = {}
        self._nonnegative: set[Value] = set()
        for parameter, slots in function.slots():
            match parameter.spec:
                case ScalarSpec(_, divisor, nonnegative):
                    self._known[slots[0]] = Progression.of(divisor)
                    self._nonnegative.update(slots if nonnegative else ())
                case ArraySpec() as array:
                    self._describe(array, slots)
                case ListSpec(element):
                    self._lists[slots[0]] = element
        self._visit(function.body)

    def __getitem__(self, value: Value) -> Progression:
        return self._known.get(value) or Progression((None,) * linear.log2(value.size))

    def divisor(self, value: Value) -> int:
        return self[value].alignment()

    def spread(self, scalar: Value, like: Value) -> Progression:
        """Of a scalar, broadcast to the shape of `like`."""
        return Progression.of(self.divisor(scalar), linear.log2(like.size))

    def _describe(self, array: ArraySpec, slots: Values) -> None:
        sizes = (size.divisor if size.constant is None else size.constant for size in array.extents + array.strides)
        self._known.update(zip(slots, map(Progression.of, (array.alignment, *sizes))))
        self._nonnegative.update(slots[1 : 1 + array.ndim])

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, If):
                self._visit(op.then)
                self._visit(op.otherwise)
                for result, one, other in zip(op.results, op.then.yielded, op.otherwise.yielded):
                    self._known[result] = self[one].meet(self[other])
            elif isinstance(op, For | Loop):
                self._iterate(op)
            elif isinstance(op, ops.ListItem) and op.table in self._lists:
                self._describe(self._lists[op.table], op.results)
            elif not op.results:
                for region in op.regions():
                    self._visit(region)
            elif len(op.results) == 1 and not isinstance(op.result.type, Handle):
                unknown = Progression((None,) * linear.log2(op.result.size))
                self._known[op.result] = self._derive(op) or unknown

    def _iterate(self, op: For | Loop) -> None:
        if isinstance(op, For):
            self._known[op.index] = self[op.start].meet(self[op.step])
        # An inner loop resumes from what the last visit found, or nested loops would take exponential time.
        entering = (self[value] for value in op.initial)
        state = [fact.meet(self._known.get(carried, fact)) for fact, carried in zip(entering, op.carried)]
        previous = None
        while state != previous:
            self._known.update(zip(op.carried, state))
            self._visit(op.body)
            state, previous = [old.meet(self[new]) for old, new in zip(state, op.updated)], state
        self._known.update(zip(op.results, state))

    def _derive(self, op: Op) -> Progression | None:
        result = op.result
        bits = linear.log2(result.size)
        match op:
            case Constant(value):
                return Progression.of(int(value) if result.dtype.is_integer else 1, bits)
            case ops.Iota() if result.size <= result.dtype.limits[1]:
                return Progression(linear.identity(bits), ANY)
            case ops.Assume(source, divisor):
                return Progression.of(math.lcm(self.divisor(source), divisor))
            case ops.Advance(pointer, offset) if pointee := pointer.dtype.pointee:
                return self[pointer] + self[offset].scaled(pointee.bytes)
            case ops.Reshape(source):
                return self[source]
            case ops.Broadcast(source):
                return self._moved(source, linear.project(result.shape, source.shape))
            case ops.Permute(source, axes):
                return self._moved(source, linear.unpermute(source.shape, axes))
            case Cast(source) if _is_index(source) and _is_index(result):
                known = self[source]
                if result.dtype.bitwidth <= source.dtype.bitwidth:
                    return known
                # Steps hold modulo the source's range. Those inside an aligned run cannot cross where it wraps.
                return known.keeping(known.within(Progression.of(0, bits))[0])
            case Cast(source):
                return Progression(_unchanging(self[source]))
            case Select(condition, one, other):
                either = self[one].meet(self[other])
                return either.keeping(tuple(s if c == 0 else None for s, c in zip(either.steps, self[condition].steps)))
            case Elementwise(function, args):
                exact = self._arithmetic(function, args) if _is_index(args[0]) else None
                return exact or Progression(_unchanging(*(self[arg] for arg in args)))
            case ops.Gather(_, indices, mask, fill) if op.order is ops.MemoryOrder.WEAK:
                return Progression(_unchanging(*(self[v] for v in (*indices, mask or fill, fill))))
        return None

    def _moved(self, source: Value, mapping: linear.Bases) -> Progression:
        known = self[source]
        return Progression(tuple(bit and known.step(bit) for bit in mapping), known.divisor)

    def _arithmetic(self, function: str, args: Values) -> Progression | None:
        x, y = self[args[0]], self[args[-1]]
        first, second = _splat(args[0]), _splat(args[-1])
        left, right = constant_of(first), constant_of(second)
        positive = second in self._nonnegative or (right or 0) > 0
        match function:
            case "add":
                return x + y
            case "sub":
                return x + y.scaled(-1)
            case "mul" if right is not None:
                return x.scaled(int(right))
            case "mul":
                return x * y if left is None else y.scaled(int(left))
            case "shl" if right is not None and 0 <= right < 31:
                return x.scaled(1 << int(right))
            case "shr" if right is not None and 0 <= right < 31:
                return x.below(Progression.of(1 << int(right), len(x.steps)))
            case "and" if right is not None and right > 0 and (int(right) + 1).bit_count() == 1:
                return x.modulo(Progression.of(int(right) + 1, len(x.steps)))
            case "min" | "max":
                return Progression(_unchanging(x, y), min(x.alignment(), y.alignment()))
            case "lt":
                return x.below(y)
            case "le":
                return y.below(x)
            case "floordiv" if positive:
                return x.below(y)
            case "mod" if positive:
                return x.modulo(y)
        return None


def _is_index(value: Value) -> bool:
    """Narrower integers wrap too soon for their steps to mean much."""
    return value.dtype.is_integer and value.dtype.bitwidth >= 32


def _splat(value: Value) -> Value:
    """What `value` repeats, if it is a broadcast."""
    while isinstance(value.op, ops.Broadcast | ops.Reshape | ops.Assume):
        value = value.op.source
    return value
