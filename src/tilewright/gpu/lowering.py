"""The state of translating one team's share of a kernel, and how its rules get at values."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.core.errors import located
from tilewright.gpu.assign import assign_layouts
from tilewright.gpu.convert import convert
from tilewright.gpu.flight import Flight, Lender, Turns
from tilewright.gpu.ordering import Ordering
from tilewright.gpu.plan import Plan
from tilewright.gpu.survey import Survey
from tilewright.gpu.team import SharedTile, Team
from tilewright.gpu.tiling import Tiling
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.rules import Rules
from tilewright.layout import linear
from tilewright.layout.registers import Layout
from tilewright.tile import ops

statements = Rules("the GPU back end")
"""`rule(lowering, op)` emits an operation and defines its results."""

expressions = Rules("the GPU back end")
"""`rule(lowering, op, layout)` gives an operation's one result in any layout."""


@dataclass
class Scope:
    """A block of thread IR that is being filled, and the forms of tiles that it has."""

    block: Block
    flight: Flight
    repeats: bool
    forms: dict[tuple[Value, object], Value] = field(default_factory=dict)


class Lowering:
    def __init__(self, plan: Plan, survey: Survey, team: Team, tilings: dict[Op, Tiling], slots: Values) -> None:
        self.plan, self.survey, self.team, self.tilings, self.b = plan, survey, team, tilings, team.b
        self.layouts = assign_layouts(survey, tilings, team.bits)
        self.ordering = Ordering(survey, team)
        self.block_id: Values = ()
        self.num_blocks: Values = ()
        self.part: Value | None = None

        # What a pipeline changes: loads that are not made here, and steps around the operations that read them.
        self.replaced: dict[Op, Callable[[], None]] = {}
        self.before: dict[Op, list[Callable[[], None]]] = defaultdict(list)
        self.after: dict[Op, list[Callable[[], None]]] = defaultdict(list)
        self.lenders: dict[Block, list[Lender]] = defaultdict(list)
        self.turns: Turns | None = None

        self._held: dict[Value, tuple[Value, Layout] | SharedTile] = {}
        self._homes: dict[Value, int] = {}
        self._scopes = [Scope(self.b.block, Flight(self.b, self._land), repeats=False)]
        team.before_sync = lambda: self.flight.give_turn()
        for argument, slot in zip(survey.function.body.args, slots):
            self.define(argument, slot)

    # ---- Scopes

    @property
    def flight(self) -> Flight:
        return self._scopes[-1].flight

    @contextmanager
    def _within(self, scopes: list[Scope]) -> Iterator[None]:
        outer, self._scopes = self._scopes, scopes
        self.team.repeats = scopes[-1].repeats
        with self.b.inside(scopes[-1].block):
            yield
        self._scopes, self.team.repeats = outer, outer[-1].repeats

    @contextmanager
    def nested(self, loop: bool = False) -> Iterator[None]:
        """A scope for the block that the emitter has just entered."""
        scope = Scope(self.b.block, Flight(self.b, self._land), loop or self.team.repeats)
        with self._within([*self._scopes, scope]):
            yield

    def is_local(self, tile: Value) -> bool:
        return self._homes.get(tile, len(self._scopes)) == len(self._scopes)

    def form(self, tile: Value, key: object, make: Callable[[], Value]) -> Value:
        """Makes a form of `tile` once, in the scope that defines the tile, so outside any loop that only uses it."""
        for scope in self._scopes:
            if (tile, key) in scope.forms:
                return scope.forms[tile, key]
        with self._within(self._scopes[: self._homes.get(tile)]):
            made = self._scopes[-1].forms[tile, key] = make()
        return made

    def variable(self, initial: int) -> Value:
        """An int32 that lasts as long as the team."""
        with self._within(self._scopes[:1]):
            return self.b.variable(self.b.int32(initial))

    # ---- Values

    def layout(self, value: Value) -> Layout:
        """The layout that is preferred for `value`."""
        if value.size == 1:
            return self.team.uniform
        return self.layouts.get(value) or Layout.blocked(linear.index_bits(value.shape), 2, self.team.bits)

    def current(self, value: Value) -> Layout:
        """The layout in which `value` is to be had without a conversion."""
        held = self._held.get(value)
        return held[1] if isinstance(held, tuple) else self.layout(value)

    def define(self, value: Value, registers: Value, layout: Layout | None = None) -> None:
        registers.name = registers.name or value.name
        self._held[value] = registers, layout or self.layout(value)
        self._homes[value] = len(self._scopes)

    def define_shared(self, value: Value, tile: SharedTile) -> None:
        self._held[value] = tile
        self._homes[value] = len(self._scopes)

    def _land(self, value: Value, parts: Values) -> None:
        self.define(value, self.b.concat(parts), self.layouts[value])

    def get(self, value: Value, layout: Layout | None = None) -> Value:
        """The registers of `value` in `layout`, which may be left out for a scalar."""
        wanted = layout or self.team.uniform
        self.flight.settle(lambda group: value in group.accumulators)
        match self._held.get(value):
            case (registers, held):
                if held == wanted:
                    return registers
                return self.form(value, wanted, lambda: convert(self.team, registers, held, wanted))
            case SharedTile() as tile:
                return self.form(value, wanted, lambda: self.team.read(tile, wanted))
        op = value.op
        assert op is not None and value in self.survey.lazy, f"{value} is used before it is lowered"
        return self.form(value, wanted, lambda: expressions[op](self, op, wanted))

    def shared(self, value: Value) -> SharedTile | None:
        """Where `value` is in shared memory, if it is."""
        op = value.op
        if isinstance(op, ops.Reshape):
            return self.shared(op.source)
        if isinstance(op, ops.Permute):
            tile = self.shared(op.source)
            return tile and tile.behind(linear.unpermute(op.source.shape, op.axes))
        held = self._held.get(value)
        return held if isinstance(held, SharedTile) else None

    # ---- Operations

    @contextmanager
    def step(self, op: Op) -> Iterator[None]:
        outer, self.b.loc = self.b.loc, op.loc or self.b.loc
        with located(op.loc):
            for action in self.before.get(op, ()):
                action()
            yield
            for action in self.after.get(op, ()):
                action()
        self.b.loc = outer

    def run(self, block: Block) -> None:
        """Lowers all of `block` but its Yield."""
        for op in block.ops[:-1]:
            with self.step(op):
                if op in self.replaced:
                    self.replaced[op]()
                elif type(op) not in expressions.table:
                    statements[op](self, op)
                elif op.result not in self.survey.lazy:
                    self.define(op.result, expressions[op](self, op, self.layout(op.result)))
