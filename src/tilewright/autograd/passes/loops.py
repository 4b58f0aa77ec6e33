"""Giving every loop a known count of iterations, and every counter a closed form."""

from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.primal import Primal
from tilewright.autograd.structure import applies, defined_in, homes_in, paths_in, set_yielded, substitute
from tilewright.autograd.tapes import iteration_of
from tilewright.core.dtypes import int32
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.tile.ops import Broadcast


def iteration_count(emitter: Emitter, start: Value, stop: Value, step: Value) -> Value:
    return emitter.apply("cdiv", emitter.apply("sub", emitter.apply("max", stop, start), start), step)


def count_iterations(body: Block) -> None:
    """Gives each `while` loop a last carried value that counts its iterations."""
    for loop, home in homes_in(body).items():
        if isinstance(loop, Loop):
            with inserting(home, home.ops.index(loop)) as emitter:
                loop.initial += (emitter.constant(0, int32),)
            loop.body.args += (Value(Type(int32), name="iteration"),)
            loop.results += (Value(Type(int32), loop, "iterations"),)
            with inserting(loop.body, len(loop.body.ops) - 1) as emitter:
                counted = emitter.apply("add", loop.carried[-1], 1)
            set_yielded(loop.body, (*loop.body.yielded, counted))


def replay_while_loops(primal: Primal) -> None:
    """Turns each `while` loop into a `for` loop of as many iterations as the forward kernel made."""
    for loop in [op for op in primal.executed() if isinstance(op, Loop)]:
        home = homes_in(primal.body)[loop]
        count = loop.results[-1]
        with inserting(home, home.ops.index(loop)) as emitter:
            stop = primal.recall(emitter, count, paths_in(primal.body)[loop])
            counted = For(emitter.constant(0, int32), stop, emitter.constant(1, int32), loop.initial[:-1], loop.body)
        set_yielded(loop.body, loop.updated[:-1])
        loop.body.args = (loop.carried[-1], *loop.carried[:-1])
        counted.loc, counted.results = loop.loc, loop.results[:-1]
        for result in counted.results:
            result.op = counted
        home.ops[home.ops.index(loop)] = counted


def close_inductions(body: Block) -> None:
    """Replaces an integer that each iteration advances by the same amount, so that the inspector can follow it."""
    for loop, home in homes_in(body).items():
        if not isinstance(loop, For):
            continue
        inside = defined_in(loop.body)
        for initial, carried, updated, result in zip(loop.initial, loop.carried, loop.updated, loop.results):
            terms = applies(updated, "add") or applies(updated, "sub")
            if not carried.dtype.is_integer or terms.count(carried) != 1:
                continue
            function = "add" if applies(updated, "add") else "sub"
            increment = terms[1] if terms[0] is carried else terms[0]
            increment = increment.op.source if isinstance(increment.op, Broadcast) else increment
            if increment in inside or (function == "sub" and terms[0] is not carried):
                continue
            users = list(loop.body.ops)
            with inserting(loop.body, 0) as emitter:
                current = _advanced(emitter, function, initial, increment, iteration_of(emitter, loop))
            current.name = carried.name
            substitute(users, {carried: current})
            with inserting(home, home.ops.index(loop) + 1) as emitter:
                count = iteration_count(emitter, loop.start, loop.stop, loop.step)
                final = _advanced(emitter, function, initial, increment, count)
            substitute(home.ops, {result: final})


def _advanced(emitter: Emitter, function: str, initial: Value, increment: Value, count: Value) -> Value:
    times = emitter.broadcast(emitter.cast(count, initial.dtype), initial.shape)
    return emitter.apply(function, initial, emitter.apply("mul", emitter.broadcast(increment, initial.shape), times))
