"""Rules for control flow. Lanes that disagree run one side after the other, under a mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.inflight import InFlight
from tilewright.backends.sim.machine import Coroutine, Step, Warp, spread
from tilewright.backends.sim.program import Program, rules, run
from tilewright.core.modes import MemoryOrder
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array
from tilewright.thread import ops

FUTILE_TRIPS = 64  # that change nothing, after which a loop counts as waiting


def _merged(lanes: Array, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    for value in (*chosen, *others):
        if isinstance(value, InFlight):
            raise value.misuse()
    return [a if a is b else np.where(lanes[:, None], a, b) for a, b in zip(chosen, others)]


def _narrow(warp: Warp, condition: Array) -> bool:
    """Switches off the lanes where `condition` is false, unless that is all. Returns whether any is left."""
    if len(condition) == 1:
        return bool(condition.item())
    lanes = warp.mask & condition[:, 0]
    left = np.count_nonzero(lanes)
    if left and left < np.count_nonzero(warp.mask):
        warp.mask = lanes
    return bool(left)


def _assign(values: list[Any], slots: list[int], new: Sequence[Any]) -> None:
    for slot, value in zip(slots, new):
        values[slot] = value


@rules(If)
def if_(program: Program, op: If) -> Step:
    then, otherwise = program.compile(op.then), program.compile(op.otherwise)
    from_then, from_otherwise = program.slots_of(op.then.yielded), program.slots_of(op.otherwise.yielded)
    condition, results = program.slot(op.condition), program.slots_of(op.results)

    def step(warp: Warp) -> Coroutine:
        values, entered = warp.values, warp.mask
        if not _narrow(warp, values[condition]):
            yield from run(otherwise, warp)
            _assign(values, results, [values[slot] for slot in from_otherwise])
            return
        taken = warp.mask
        yield from run(then, warp)
        outcome = [values[slot] for slot in from_then]
        if taken is not entered:
            warp.mask = entered & ~taken
            yield from run(otherwise, warp)
            warp.mask = entered
            outcome = _merged(taken, outcome, [values[slot] for slot in from_otherwise])
        _assign(values, results, outcome)

    return step


@rules(For)
def for_(program: Program, op: For) -> Step:
    body, bounds = program.compile(op.body), program.reader(op.start, op.stop, op.step)
    initial, carried, updated, results = map(program.slots_of, (op.initial, op.carried, op.updated, op.results))
    index = program.slot(op.index)

    def step(warp: Warp) -> Coroutine:
        values, entered = warp.values, warp.mask
        start, stop, stride = bounds(values)
        trips = _trips(warp, start, stop, stride)
        fewest, most = (trips, trips) if isinstance(trips, int) else (trips[entered].min(), trips[entered].max())
        state = [values[slot] for slot in initial]
        for trip in range(most):
            if trip >= fewest:
                warp.mask = entered & (trips > trip)
            values[index] = start
            start = start + stride
            _assign(values, carried, state)
            yield from run(body, warp)
            after = [values[slot] for slot in updated]
            state = after if trip < fewest else _merged(warp.mask, after, state)
        warp.mask = entered
        _assign(values, results, state)

    return step


def _trips(warp: Warp, *bounds: Array) -> Any:
    """The number of trips: an int if the bounds are the same in all lanes, and else one for each lane."""
    start, stop, stride = (warp.common(bound) for bound in bounds)
    if None not in (start, stop, stride):
        return _count(start, stop, stride)
    lanes = zip(warp.mask, *(spread(bound)[:, 0].tolist() for bound in bounds))
    return np.array([_count(*each) if active else 0 for active, *each in lanes])


def _count(start: int, stop: int, stride: int) -> int:
    if stride <= 0:
        raise Fault(f"a loop's step must be positive, but is {stride}")
    return max(-((start - stop) // stride), 0)


def _polls(op: Op) -> bool:
    """Whether it could be watching for another block's write."""
    return isinstance(op, ops.Atomic) or (isinstance(op, ops.Load) and op.order is not MemoryOrder.WEAK)


def _unchanged(before: Any, after: Any) -> bool:
    if before is after:
        return True
    return not isinstance(before, InFlight) and not isinstance(after, InFlight) and before.tobytes() == after.tobytes()


@rules(Loop)
def loop(program: Program, op: Loop) -> Step:
    body, again = program.compile(op.body), program.slot(op.body.yielded[0])
    initial, carried, updated, results = map(program.slots_of, (op.initial, op.carried, op.updated, op.results))
    polls = any(map(_polls, op.body.walk()))

    def step(warp: Warp) -> Coroutine:
        values, entered, launch = warp.values, warp.mask, warp.block.launch
        state = [values[slot] for slot in initial]
        futile, version = 0, launch.version
        while True:
            _assign(values, carried, state)
            yield from run(body, warp)
            before, after = state, [values[slot] for slot in updated]
            state = after if warp.mask is entered else _merged(warp.mask, after, before)
            if not _narrow(warp, values[again]):
                break
            futile = futile + 1 if version == launch.version and all(map(_unchanged, before, state)) else 0
            version = launch.version
            warp.spinning = (version, op) if futile > FUTILE_TRIPS else None
            launch.polls += polls
            yield None
        warp.mask, warp.spinning = entered, None
        _assign(values, results, state)

    return step
