"""The adjoints of branches and loops."""

from tilewright.autograd.analysis.sums import is_sum
from tilewright.autograd.ops import array_of
from tilewright.autograd.passes.loops import iteration_count
from tilewright.autograd.reverse.sweep import Sweep, rule
from tilewright.autograd.structure import free_in
from tilewright.autograd.tapes import iteration_of
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Value
from tilewright.tile.ops import Access


def _active_captures(sweep: Sweep, op: If | For) -> list[Value]:
    return [value for value in free_in(*op.regions()) if sweep.is_active(value)]


def _name_after(values: list[Value], cotangents: tuple[Value, ...]) -> None:
    for value, cotangent in zip(values, cotangents):
        cotangent.name = value.name and f"d_{value.name}"


@rule(If)
def _branch(sweep: Sweep, op: If) -> None:
    """Only the side that was taken is differentiated, so no NaN comes from the other."""
    captured = _active_captures(sweep, op)

    def side(block: Block) -> list[Value]:
        inner = sweep.nested()
        inner.run(block, zip(block.yielded, map(sweep.cotangents.get, op.results)))
        return [inner.cotangent(value) for value in captured]

    results = sweep.emitter.if_(sweep[op.condition], lambda: side(op.then), lambda: side(op.otherwise))
    for value, cotangent in zip(captured, results):
        sweep.add(value, cotangent)


@rule(For)
def _loop(sweep: Sweep, op: For) -> None:
    """A loop of sums runs forwards again. A recurrence runs backwards, and reads its carried values from tapes."""
    active = [at for at, carried in enumerate(op.carried) if sweep.is_active(carried)]
    sums = [at for at in active if is_sum(op, at)]
    recurrent = [at for at in active if at not in sums]
    is_ordered = any(isinstance(inner, Access) and array_of(inner) in sweep.context.in_order for inner in op.walk())
    seeds = [(op.updated[at], sweep.cotangents.get(op.results[at])) for at in sums]
    if recurrent or is_ordered:
        _backwards(sweep, op, seeds, recurrent)
    else:
        _forwards(sweep, op, seeds)
    for at in sums:
        if op.results[at] in sweep.cotangents:
            sweep.add(op.initial[at], sweep.cotangents[op.results[at]])


_Seeds = list[tuple[Value, Value | None]]


def _forwards(sweep: Sweep, op: For, seeds: _Seeds) -> None:
    emitter, captured = sweep.emitter, _active_captures(sweep, op)

    def body(index: Value, *carried: Value) -> list[Value]:
        index.name = op.index.name
        _name_after(captured, carried)
        for value, twin in zip(op.carried, carried[len(captured) :]):
            twin.name = value.name
        arguments = dict(zip(op.body.args, (index, *carried[len(captured) :])))
        inner = sweep.nested(arguments.items(), iteration_of(emitter, op, sweep.twins | arguments))
        inner.run(op.body, seeds)
        return [*_totals(inner, captured, carried), *map(inner.__getitem__, op.updated)]

    initial = [*map(sweep.zeros, captured), *map(sweep.__getitem__, op.initial)]
    results = emitter.for_(sweep[op.start], sweep[op.stop], sweep[op.step], initial, body)
    for value, total in zip(captured, results):
        sweep.add(value, total)


def _backwards(sweep: Sweep, op: For, seeds: _Seeds, recurrent: list[int]) -> None:
    emitter, primal, captured = sweep.emitter, sweep.context.primal, _active_captures(sweep, op)
    assert primal is not None
    start, step = sweep[op.start], sweep[op.step]
    count = iteration_count(emitter, start, sweep[op.stop], step)
    states = [op.carried[at] for at in recurrent]

    def body(done: Value, *carried: Value) -> list[Value]:
        done.name = "done"
        _name_after([*captured, *states], carried)
        remaining = emitter.apply("sub", emitter.apply("sub", count, 1), done)
        index = emitter.apply("add", start, emitter.apply("mul", remaining, step))
        index.name = op.index.name
        iterations = (*sweep.iterations, iteration_of(emitter, op, sweep.twins | {op.index: index}))
        recalled = {value: primal.tapes.load(emitter, primal.origin[value], iterations) for value in op.carried}
        for value, twin in recalled.items():
            twin.name = value.name
        inner = sweep.nested([(op.index, index), *recalled.items()], iterations[-1])
        inner.run(op.body, [*seeds, *zip((op.updated[at] for at in recurrent), carried[len(captured) :])])
        return [*_totals(inner, captured, carried), *map(inner.cotangent, states)]

    initial = [*map(sweep.zeros, captured), *(sweep.cotangent(op.results[at]) for at in recurrent)]
    results = emitter.for_(emitter.like(count, 0), count, emitter.like(count, 1), initial, body)
    for value, total in zip([*captured, *(op.initial[at] for at in recurrent)], results):
        sweep.add(value, total)


def _totals(inner: Sweep, captured: list[Value], carried: tuple[Value, ...]) -> list[Value]:
    """The captured values' cotangents so far, with this iteration's added."""
    return [inner.emitter.apply("add", total, inner.cotangent(value)) for value, total in zip(captured, carried)]
