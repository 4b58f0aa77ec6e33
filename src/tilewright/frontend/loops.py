"""Run-time loops: which values they carry, and which operation they become."""

from collections.abc import Callable
from typing import Any

from tilewright.core import dtypes
from tilewright.core.errors import TileStepError, TileTypeError
from tilewright.core.extensions import Extension
from tilewright.frontend import strict
from tilewright.frontend.forks import Variables
from tilewright.frontend.frames import AGAIN, RESULT, RETURNED, Frame, Looping
from tilewright.frontend.values import (
    MAYBE_UNBOUND,
    UNBOUND,
    Range,
    Symbol,
    Unusable,
    assemble,
    computed,
    congruent,
    describe,
    identical,
    ir,
    is_numeric,
    known,
    leaves,
    lift,
    map_leaves,
    parts,
    type_of,
)
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Loop, Yield
from tilewright.ir.nodes import Block, Value, Values, types_of


def repeat(frame: Frame, assigned: tuple[str, ...], iteration: Callable[[], None]) -> None:
    """Emits a loop that runs until `iteration` breaks or returns."""
    body = _Body(frame, assigned, iteration, runs_once=True)
    body.finish(lambda builder: (ir(lift(body.again)), *body.updates()))
    builder = frame.session.builder
    body.leave(builder.emit(Loop(body.initial(), body.block), *types_of(body.block.args)))


def count(frame: Frame, bounds: Range, assigned: tuple[str, ...], iteration: Callable[[Symbol], None]) -> None:
    """Emits `for index in bounds`. It is a For unless `iteration` can break or return."""
    session, builder = frame.session, frame.session.builder
    first, last, stride = _typed_bounds(frame, bounds)
    start, stop, step = ir(first), ir(last), ir(stride)
    counter, constant_step = Value(start.type), known(stride)
    if (constant_step or 0) < 0:
        strict.extension(Extension.DESCENDING_RANGE)
    ascends = session.language.is_positive(step) if constant_step is None else constant_step > 0
    if ascends:
        body = _Body(frame, assigned, lambda: iteration(session.wrap(counter)), runs_once=False)
    else:
        origin, pitch, stop = start, step, _trips(builder, start, stop, step)
        start, step = builder.constant(0, start.dtype), builder.constant(1, start.dtype)

        def scaled() -> None:
            iteration(session.wrap(builder.apply("add", origin, builder.apply("mul", counter, pitch))))

        body = _Body(frame, assigned, scaled, runs_once=False)
    types, initial = types_of(body.block.args), body.initial()
    body.block.args = (counter, *body.block.args)
    if body.again is True:
        body.finish(lambda builder: body.updates())
        body.leave(builder.emit(For(start, stop, step, initial, body.block), *types))
        return

    def advance(builder: Builder) -> Values:
        unsigned = dtypes.unsigned(counter.dtype.bitwidth)  # the distance left may not fit the signed type
        distance = builder.cast(builder.apply("sub", stop, counter), unsigned)
        has_more = builder.apply("lt", builder.cast(step, unsigned), distance)
        again = builder.apply("and", has_more, ir(lift(body.again)))
        return (again, builder.apply("add", counter, step), *body.updates())

    def run() -> Values:
        return builder.emit(Loop((start, *initial), body.block), counter.type, *types)[1:]

    body.finish(advance)
    body.leave(builder.if_(builder.apply("lt", start, stop), run, lambda: initial))


def _typed_bounds(frame: Frame, bounds: Range) -> tuple[Symbol, ...]:
    for bound in (bounds.start, bounds.stop, bounds.step):
        if not is_numeric(bound) or type_of(lift(bound)).shape or not type_of(lift(bound)).dtype.is_integer:
            raise TileTypeError(f"range() takes integer scalars, not {describe(bound)}")
    if known(bounds.step) == 0:
        raise TileStepError("The step of a range cannot be zero")
    return frame.session.language.unify(bounds.start, bounds.stop, bounds.step)


def _trips(builder: Builder, start: Value, stop: Value, step: Value) -> Value:
    """The length of a range whose step may be negative."""
    apply, unsigned = builder.apply, dtypes.unsigned(start.dtype.bitwidth)
    descends = apply("lt", step, 0)
    low, high = builder.select(descends, stop, start), builder.select(descends, start, stop)
    distance = builder.cast(apply("sub", high, low), unsigned)
    trips = builder.cast(apply("cdiv", distance, builder.cast(apply("abs", step), unsigned)), start.dtype)
    moves = apply("and", apply("lt", low, high), apply("ne", step, 0))
    return builder.select(moves, trips, builder.constant(0, start.dtype))


def _with_constants(merged: Any, sources: list[Any]) -> Any:
    """`merged`, which is one of the sources, with a constant wherever they all have the same one."""
    if isinstance(merged, Unusable) or not all(congruent(merged, source) for source in sources):
        return merged
    if (items := parts(merged)) is None:
        is_constant = not computed(sources[0]) and all(identical(sources[0], source) for source in sources)
        return sources[0] if is_constant else merged
    by_source = [parts(source) or {} for source in sources]
    new = {key: _with_constants(item, [each[key] for each in by_source]) for key, item in items.items()}
    return merged if all(new[key] is items[key] for key in items) else assemble(type(merged), new)


class _Body:
    """A loop's body, translated with a block argument for each number that really changes."""

    def __init__(self, frame: Frame, assigned: tuple[str, ...], iteration: Callable[[], None], runs_once: bool) -> None:
        self.frame, self.session, self.runs_once = frame, frame.session, runs_once
        self.before, self.loc = frame.variables, frame.session.builder.loc
        self.entry = {name: self.before[name] for name in assigned} | {RETURNED: False}
        self._settle_types(assigned, iteration)
        self.again = self.exit[AGAIN]
        self.slots: dict[Value, tuple[Symbol, Symbol]] = {}
        """The initial and the next value of each block argument."""
        self.after = self._carry()
        self.block.args = tuple(self.slots)

    def _settle_types(self, assigned: tuple[str, ...], iteration: Callable[[], None]) -> None:
        """Translates the body until every variable that it can read keeps its type.

        A variable that changes its type is an error only if the body reads it, so the body is tried
        again without it. An enclosing loop's second try meets the same loops in the same order, and
        they remember what they found; else a nest would take time exponential in its depth.
        """
        self.session.loop_path[-1] += 1
        retyped = self.session.retyped.setdefault(tuple(self.session.loop_path), {})
        while True:
            self.entry |= {name: reason for name, reason in retyped.items() if name in self.entry}
            self.session.loop_path.append(0)
            self._translate(assigned, iteration)
            self.session.loop_path.pop()
            if not (changed := self._retyped()):
                return
            strict.extension(Extension.RETYPING, f"`{next(iter(changed))}`")
            retyped |= changed

    def _translate(self, assigned: tuple[str, ...], iteration: Callable[[], None]) -> None:
        def iterate() -> None:
            iteration()
            if frame.left is None:
                frame.continue_()

        frame, builder = self.frame, self.session.builder
        usable = {name: value for name, value in self.entry.items() if not isinstance(value, Unusable)}
        self.inside = {name: self._abstract(name, value) for name, value in usable.items()}
        earlier = {name: MAYBE_UNBOUND if value is UNBOUND else value for name, value in self.entry.items()}
        frame.variables, frame.left = self.before | earlier | self.inside, None
        outer = frame.loop, frame.unrolling
        frame.loop = self.looping = Looping(tuple(name for name in assigned if name in usable), assigned)
        frame.unrolling = False
        self.session.nest()
        with builder.inside(Block()) as self.block:
            self.exit: Variables = frame.settle(iterate).left or {}
        self.session.nesting -= 1
        frame.loop, frame.unrolling = outer
        builder.loc = self.loc

    def _abstract(self, name: str, value: Any) -> Any:
        def argument(leaf: Any) -> Any:
            return self.session.wrap(Value(type_of(lift(leaf)), name=name.lstrip("$")))

        return map_leaves(lambda leaf: argument(leaf) if is_numeric(leaf) else leaf, value)

    def _retyped(self) -> Variables:
        """The variables that an iteration does not hand on as it got them."""
        changed = {}
        for name, value in self.inside.items():
            final = self.exit.get(name, value)
            if isinstance(final, Unusable):
                changed[name] = final
            elif not congruent(value, final):
                changed[name] = Unusable.conflict(self.entry[name], final, "from one iteration to the next")
        return changed

    def _carry(self) -> Variables:
        """Fills the slots, and gives the variables after the loop in terms of the block's arguments."""
        invariant: dict[Value, Any] = {}
        for name, value in self.inside.items():
            final = self.exit.get(name, value)
            for first, leaf, last in zip(leaves(self.entry[name]), leaves(value), leaves(final)):
                if not (argument := computed(leaf)):
                    continue
                if identical(last, leaf) or identical(last, first):
                    invariant[argument] = first
                else:
                    self.slots[argument] = (lift(first), lift(last))
        self.invariant = {argument: ir(lift(first)) for argument, first in invariant.items()}
        after = {name: MAYBE_UNBOUND if value is UNBOUND else value for name, value in self.entry.items()}
        after |= map_leaves(lambda leaf: invariant.get(computed(leaf), leaf), self.inside)  # type: ignore[arg-type]
        for name, value in self.exit.items():
            is_new = name in self.entry and name not in self.inside
            if name == RESULT or (is_new and self.runs_once):
                after[name] = map_leaves(self._export, value)
        return after

    def _export(self, leaf: Any) -> Any:
        if not computed(leaf):
            return leaf
        argument = Value(type_of(leaf))
        self.slots[argument] = (type(leaf)(type_of(leaf), constant=0), leaf)
        return self.session.wrap(argument)

    def initial(self) -> Values:
        return tuple(ir(first) for first, _ in self.slots.values())

    def updates(self) -> Values:
        return tuple(ir(last) for _, last in self.slots.values())

    def finish(self, yielded: Callable[[Builder], Values]) -> None:
        builder = self.session.builder
        with builder.inside(self.block):
            builder.emit(Yield(yielded(builder)))
        if self.invariant:
            for op in self.block.walk():
                op.substitute(self.invariant)

    def leave(self, results: Values) -> None:
        """Goes on after the loop, whose results these are."""
        frame, final = self.frame, {}
        for argument, result in zip(self.slots, results, strict=True):
            result.name, final[argument] = argument.name, self.session.wrap(result)
        after = map_leaves(lambda leaf: final.get(computed(leaf), leaf), self.after)  # type: ignore[arg-type]
        if self.runs_once and self.looping.breaks:  # it ends only by `break`, so only their values come out
            for name in self.looping.assigned:
                after[name] = _with_constants(after[name], [variables[name] for variables in self.looping.breaks])
        returned, result = after.pop(RETURNED), after.pop(RESULT, None)
        frame.variables, frame.left = self.before | after, None
        if self.looping.returns:
            always = self.runs_once and not self.looping.breaks
            frame.branch(always or ir(returned), lambda: frame.return_(result), lambda: None)
