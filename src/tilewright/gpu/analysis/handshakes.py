"""What the two ends of a pipeline must tell each other, besides its stages, for a load to run in the producer.

The producer repeats the arithmetic and the small loads that its addresses depend on, and otherwise runs as far ahead
as it has stages. Three things tie it to the consumer, each by a message at one place in the program:

- It needs a number that only the consumer has, such as the old value of an atomic. The consumer sends that.
- A load must follow an acquire, or a write to the same array. The consumer signals when it has got past that. This
  holds for arrays that the kernel only reads too, since another kernel or the host may be what released them.
- A load that it repeats must precede a release, after which others may overwrite it. The consumer waits for it there.

Both ends meet messages and stages in the same order, and each waits only for what the other does earlier in that
order. So neither can block the other for ever, whatever locks the consumer holds meanwhile.
"""

from dataclasses import dataclass
from itertools import takewhile

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.program import Program, acquires, inputs, releases
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders, joins
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Type
from tilewright.tile import ops
from tilewright.tile.aliasing import writes
from tilewright.tile.foreign import PerElement

MESSAGE_BYTES = 8  # the widest number
LARGEST_INDEX_TILE = 1024
"""Elements that the producer loads for its own addresses: eight for each thread, in its few registers."""


@dataclass(frozen=True)
class Handshakes:
    numbers: frozenset[Value] = frozenset()
    """What the consumer sends, as soon as it has it."""
    signals: frozenset[Op] = frozenset()
    """After each of these, the consumer lets the producer go on."""
    waits: frozenset[Op] = frozenset()
    """Before each of these, the consumer waits for the producer to have come as far."""

    def __or__(self, other: "Handshakes") -> "Handshakes":
        return Handshakes(self.numbers | other.numbers, self.signals | other.signals, self.waits | other.waits)

    @property
    def stops(self) -> frozenset[Op]:
        """Where the producer has to wait for the consumer."""
        return self.signals | {value.op for value in self.numbers if value.op}

    @property
    def places(self) -> frozenset[Op]:
        return self.stops | self.waits


class Producer:
    """What a producer can work out, if it makes the `atomics`. It never holds the tiles of the `staged` loads."""

    def __init__(self, program: Program, staged: set[g.Load], atomics: list[g.Atomic]) -> None:
        self.program = program
        self._unrepeatable = {op for op in program.ops if op in staged or not self._can_repeat(op)} - set(atomics)
        self.unknown = program.downstream(result for op in self._unrepeatable for result in op.results)
        """The values that depend on something that only the consumer has."""
        self._joins = {value: (op, sources) for op in program.ops for value, sources in joins(op)}
        self._joins |= {op.index: (op, ()) for op in program.all(For)}
        self._ordering = [op for op in program.all(g.Access) if op.order is not MemoryOrder.WEAK or writes(op)]

    def _can_repeat(self, op: Op) -> bool:
        """Whether it gets the same results as the consumer, given the same operands."""
        if isinstance(op, g.Load):
            is_steady = op.order is MemoryOrder.WEAK and self.program.aliasing.is_read_only(op)
            return is_steady and op.result.size <= LARGEST_INDEX_TILE
        if isinstance(op, PerElement):
            return op.pure
        return not isinstance(op, g.Atomic | ops.Mma)

    def must_follow(self, load: g.Load) -> list[g.Access]:
        """The acquires, and the writes to its array, that may come before `load`."""
        earlier = (op for op in self._ordering if self.program.may_precede(op, load))
        return [op for op in earlier if acquires(op) or (writes(op) and self.program.aliasing.may_overlap(op, load))]

    def handshakes(self, start: Op) -> Handshakes | None:
        """What it takes for the producer to run `start`. None if that needs a tile which only the consumer has."""
        numbers: set[Value] = set()
        signals: set[Op] = set()
        waits: set[Op] = set()
        pending: list[Value] = []

        def run(op: Op) -> None:
            pending.extend([*inputs(op), *self.program.controls(op)])
            if isinstance(op, g.Load):
                meet(signals, self.must_follow(op), op)
            if isinstance(op, g.Load) and op is not start:  # for `start` itself, the consumer waits for the stage
                later = (each for each in self._ordering if self.program.may_precede(op, each))
                meet(waits, list(filter(releases, later)), op)

        def meet(places: set[Op], accesses: list[g.Access], load: g.Load) -> None:
            for access in accesses:
                places.add(place := self._meeting_place(access, load))
                pending.extend(self.program.controls(place))

        run(start)
        seen: set[Value] = set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value.op and self._is_sent(value):
                numbers.add(value)
                pending += self.program.controls(value.op)
            elif value in self._joins:
                structure, sources = self._joins[value]
                assert isinstance(structure, If | For | Loop)
                pending += [*sources, *deciders(structure), *self.program.controls(structure)]
            elif value.op in self._unrepeatable:
                return None
            elif value.op:
                run(value.op)
        return Handshakes(frozenset(numbers), frozenset(signals), frozenset(waits))

    def _is_sent(self, value: Value) -> bool:
        """A number is sent as early as there is one: the producer does any scalar arithmetic on it for itself."""
        op = value.op
        if op is None or value not in self.unknown or type(value.type) is not Type or is_tile(value):
            return False
        from_tiles = any(is_tile(operand) and operand in self.unknown for operand in op.operands())
        return from_tiles or op in self._unrepeatable or isinstance(op, If | For | Loop)

    def _meeting_place(self, access: g.Access, load: g.Load) -> Op:
        """`access`, or what holds it and not `load`: a loop, or a branch that the producer could not follow alone."""
        around_load = set(self.program.enclosing(load))
        apart = takewhile(lambda outer: outer not in around_load, self.program.enclosing(access))
        return [access, *(op for op in apart if not isinstance(op, If) or op.condition in self.unknown)][-1]
