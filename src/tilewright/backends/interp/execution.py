"""Running one block, as a generator that pauses wherever the block may be waiting for another."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.interp import accesses
from tilewright.backends.interp.state import Frame
from tilewright.core.errors import TileValueError
from tilewright.ir import numerics
from tilewright.ir.arith import Constant
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Effect, Op, Value, Values
from tilewright.ir.rules import Rules
from tilewright.tile import ops
from tilewright.tile.function import Function

ITERATIONS_PER_TURN = 64
_SEVERAL_RESULTS = (ops.Reduce, ops.Scan, ops.ListItem)


@dataclass(frozen=True)
class Pause:
    """Why a block lets others run: a grid barrier, or a loop that may be waiting."""

    op: Op
    stuck_at: int | None = None
    """If the loop can only repeat itself until memory changes, the launch's count of changes."""


Run = Iterator[Pause]
control = Rules("the interpreter")


class Program:
    """A function, with what can be worked out before it runs."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.constants: dict[Value, Any] = {}
        self.steps: dict[Block, list[tuple[Op, Any, bool]]] = {}
        self.loop_states: dict[Loop, Values] = {}
        self._prepare(function.body)

    def _prepare(self, block: Block) -> None:
        self.steps[block] = []
        for op in block.ops[:-1]:
            if isinstance(op, Constant):
                number = numerics.constant(op.value, op.result.dtype)
                self.constants[op.result] = np.broadcast_to(number, op.result.shape) if op.result.shape else number
                continue
            may_pause = type(op) in control.table
            self.steps[block].append((op, (control if may_pause else accesses.rules)[op], may_pause))
            if isinstance(op, Loop):
                self.loop_states[op] = _steering(op)
            for region in op.regions():
                self._prepare(region)

    def run(self, block: Block, frame: Frame) -> Run:
        observers = frame.launch.observers
        for op, rule, may_pause in self.steps[block]:
            for observer in observers:
                observer.before(frame, op)
            if may_pause:
                yield from rule(op, frame, self)
                continue
            result = rule(op, frame)
            if isinstance(op, _SEVERAL_RESULTS):
                frame.update(zip(op.results, result))
            elif op.results:
                frame[op.results[0]] = result
            for observer in observers:
                observer.after(frame, op)


def _steering(loop: Loop) -> Values:
    """The carried values on which the loop's exit or its effects depend. A count of spins is not one."""
    sources: dict[Value, list[Value]] = {arg: [new] for arg, new in zip(loop.carried, loop.updated)}
    pending = [loop.body.yielded[0]]
    for op in loop.body.walk():
        if isinstance(op, If):
            pending.append(op.condition)
            sources.update((it, arms) for it, *arms in zip(op.results, op.then.yielded, op.otherwise.yielded))
        elif op.regions() or Effect.WRITE in op.effect or isinstance(op, ops.Assert):
            pending += [value for inner in op.walk() for value in inner.operands()]
        else:
            sources.update((result, list(op.operands())) for result in op.results)
    needed = set()
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += sources.get(value, ())
    return tuple(value for value in loop.carried if value in needed)


def _copy(frame: Frame, targets: Values, sources: Values) -> None:
    frame.update(zip(targets, [frame[source] for source in sources]))
    for observer in frame.launch.observers:
        observer.copy(frame, targets, sources)


def _decide(frame: Frame, op: Op, *deciders: Value) -> list[int]:
    for observer in frame.launch.observers:
        observer.branch(frame, op, deciders)
    return frame.integers(deciders)


@control(If)
def _if(op: If, frame: Frame, program: Program) -> Run:
    arm = op.then if _decide(frame, op, op.condition)[0] else op.otherwise
    yield from program.run(arm, frame)
    _copy(frame, op.results, arm.yielded)


@control(For)
def _for(op: For, frame: Frame, program: Program) -> Run:
    start, stop, step = _decide(frame, op, op.start, op.stop, op.step)
    if step <= 0 and start < stop:
        raise TileValueError(f"This loop's step must be positive, but it is {step} in {frame}", op.loc)
    index, carried, updated = op.index, op.carried, op.updated
    scalar = numerics.host_dtype(index.dtype).type
    _copy(frame, carried, op.initial)
    for number in range(start, stop, max(step, 1)):
        frame[index] = scalar(number)
        yield from program.run(op.body, frame)
        _copy(frame, carried, updated)
    _copy(frame, op.results, carried)


@control(Loop)
def _loop(op: Loop, frame: Frame, program: Program) -> Run:
    def state() -> tuple[int, list[bytes]]:
        return frame.launch.changes, [frame[value].tobytes() for value in program.loop_states[op]]

    again, updated = op.body.yielded[0], op.updated
    _copy(frame, op.carried, op.initial)
    for iteration in itertools.count(1):
        before = state()
        yield from program.run(op.body, frame)
        if not _decide(frame, op, again)[0]:
            break
        _copy(frame, op.carried, updated)
        if state() == before:
            yield Pause(op, stuck_at=frame.launch.changes)
        elif iteration % ITERATIONS_PER_TURN == 0:
            yield Pause(op)
    _copy(frame, op.results, updated)


@control(ops.GridBarrier)
def _grid_barrier(op: ops.GridBarrier, frame: Frame, program: Program) -> Run:
    yield Pause(op)
