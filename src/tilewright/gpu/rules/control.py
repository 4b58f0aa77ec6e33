"""Branches and loops. All threads of a team take the same path, since conditions are scalars."""

from tilewright.gpu.flight import Group
from tilewright.gpu.lowering import Lowering, statements
from tilewright.gpu.tiling import Unit
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.layout.registers import Layout


def run_to_end(lw: Lowering, block: Block, layouts: list[Layout]) -> list[Value]:
    """Lowers a block, and gives what it yields in these layouts, with nothing left in flight."""
    lw.run(block)
    with lw.step(block.ops[-1]):
        values = [lw.get(value, layout) for value, layout in zip(block.yielded, layouts)]
    lw.flight.settle()
    return values


def _pause(lw: Lowering) -> None:
    lw.flight.settle()
    lw.flight.give_turn()


@statements(If)
def if_(lw: Lowering, op: If) -> None:
    _pause(lw)
    layouts, entering = [lw.layout(result) for result in op.results], lw.ordering.unsynced
    leaving = set()

    def branch(block: Block) -> list[Value]:
        lw.ordering.unsynced = entering
        with lw.nested():
            values = run_to_end(lw, block, layouts)
        leaving.update(lw.ordering.unsynced)
        return values

    results = lw.b.if_(lw.get(op.condition), lambda: branch(op.then), lambda: branch(op.otherwise))
    lw.ordering.unsynced = leaving
    for result, value, layout in zip(op.results, results, layouts):
        lw.define(result, value, layout)


@statements(Loop)
def loop(lw: Lowering, op: Loop) -> None:
    _pause(lw)
    layouts = [lw.layout(value) for value in op.carried]
    initial = [lw.get(value, layout) for value, layout in zip(op.initial, layouts)]
    lw.ordering.enter_loop(op)

    def body(*args: Value) -> list[Value]:
        with lw.nested(loop=True):
            for carried, arg, layout in zip(op.carried, args, layouts):
                lw.define(carried, arg, layout)
            return run_to_end(lw, op.body, [lw.team.uniform, *layouts])

    for result, value, layout in zip(op.results, lw.b.loop(initial, body), layouts):
        lw.define(result, value, layout)


@statements(For)
def for_(lw: Lowering, op: For) -> None:
    """An accumulator that a trip ends with stays in flight into the next."""
    _pause(lw)
    b, lenders = lw.b, lw.lenders[op.body]
    flying = [_stays_in_flight(lw, op, value) for value in op.updated]
    layouts = [lw.layout(new if flies else old) for old, new, flies in zip(op.carried, op.updated, flying)]
    counts = [1 << len(lw.tilings[new.op].repeats) if flies and new.op else 1 for new, flies in zip(op.updated, flying)]
    turns = lw.turns if _alternates(lw, op) else None

    def receive(values: Values, registers: Values) -> Group:
        group, rest = Group({}, [(lender, None) for lender in lenders]), iter(registers)
        for value, layout, flies, count in zip(values, layouts, flying, counts):
            parts = tuple(next(rest) for _ in range(count))
            if flies:
                lw.layouts[value], group.accumulators[value] = layout, parts
            else:
                lw.define(value, parts[0], layout)
        lw.flight.groups += [group] * any(flying)
        return group

    def parts_of(value: Value, layout: Layout, count: int) -> list[Value]:
        return b.split(lw.get(value, layout), count)

    def body(index: Value, *args: Value) -> list[Value]:
        with lw.nested(loop=True):
            flight = lw.flight
            flight.turns, flight.has_turn = turns, turns is not None
            lw.define(op.index, index)
            previous = receive(op.carried, args)
            lw.run(op.body)
            with lw.step(op.body.ops[-1]):
                ready = {i: parts_of(op.updated[i], layouts[i], 1) for i, flies in enumerate(flying) if not flies}
            flight.settle(lambda group: group is previous or group.borrows_registers or not any(flying))
            for i, value in enumerate(op.updated):
                if flying[i]:
                    ready[i] = list(flight.claim(value) or parts_of(value, layouts[i], counts[i]))
            for lender, ticket in (loan for group in flight.groups for loan in group.loans):
                lender.postpone(ticket)
            flight.take_turn()
            return [part for i in sorted(ready) for part in ready[i]]

    bounds = [lw.get(bound) for bound in (op.start, op.stop, op.step)]
    initial = tuple(part for each in zip(op.initial, layouts, counts) for part in parts_of(*each))
    for lender in lenders:
        lender.postpone(None)
    lw.ordering.enter_loop(op)
    entering = lw.ordering.unsynced
    block = b.region(body, bounds[0].type, *types_of(initial))
    lw.ordering.unsynced = lw.ordering.unsynced | entering

    def repeat() -> list[Value]:
        if turns:  # Only now: conversions that the body hoisted have barriers.
            turns.take()
        results = b.emit(For(bounds[0], bounds[1], bounds[2], initial, block), *types_of(initial))
        if turns:
            turns.give()
        with lw.nested():
            receive(op.results, results)
            lw.flight.settle()
            return [lw.get(result, layout) for result, layout in zip(op.results, layouts)]

    def skip() -> list[Value]:
        return [lw.get(value, layout) for value, layout in zip(op.initial, layouts)]

    # ptxas serialises every wgmma if a path that skips the loop reaches the wait after it.
    results = b.if_(b.apply("lt", bounds[0], bounds[1]), repeat, skip) if any(flying) else repeat()
    for result, value, layout in zip(op.results, results, layouts):
        lw.define(result, value, layout)


def _is_wgmma(lw: Lowering, op: Op | None) -> bool:
    return op in lw.tilings and lw.tilings[op].unit is Unit.WGMMA


def _stays_in_flight(lw: Lowering, loop: For, value: Value) -> bool:
    product = value.op
    if product is None or not _is_wgmma(lw, product) or not lw.plan.allows("in_flight"):
        return False
    own = lw.layouts[value] == lw.tilings[product].layout("acc")
    return own and lw.survey.parents.get(product) is loop and len(lw.survey.users[value]) == 1


def has_turns(lw: Lowering) -> bool:
    return any(isinstance(op, For) and _alternates(lw, op) for op in lw.survey.ops)


def _alternates(lw: Lowering, loop: For) -> bool:
    """Whether a trip has vector work between two products."""
    products = [tiling.op for op, tiling in lw.tilings.items() if _is_wgmma(lw, op) and op in loop.body.ops]
    fed = lw.survey.downstream({op.result for op in products})
    return any(op.a in fed for op in products)
