"""The rules for registers that a wgmma works on.

Only values that can flow from or to a wgmma are watched, so other kernels pay nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tilewright.backends.sim.faults import Fault, mention
from tilewright.backends.sim.machine import Step, Warp
from tilewright.core.dtypes import uint64
from tilewright.ir.arith import Bitcast
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.numerics import Array
from tilewright.thread import ops

_RENAMING = (ops.Pick, ops.Concat, Bitcast)
_HANDING_ON = (If, For, Loop, ops.WgmmaFence, ops.WgmmaWait)


@dataclass(slots=True)
class InFlight:
    """The result of a warp's wgmma `number`, until it passes through the wait that retires it."""

    op: Op
    number: int
    value: Array
    continued: bool = False  # whether another wgmma has taken over its registers

    def misuse(self) -> Fault:
        source = f"the result of {mention(self.op)}"
        if self.continued:
            return Fault(f"in-flight accumulator: {source} is used after another wgmma took its registers")
        return Fault(f"in-flight accumulator: {source} has not passed through a wait that retires it")


class Accumulators:
    def __init__(self, body: Block) -> None:
        everything = list(body.walk())
        wgmmas = [op for op in everything if isinstance(op, ops.Wgmma)]
        flows = [flow for op in everything for flow in _flows(op)] if wgmmas else []
        self.results = _reachable((op.result for op in wgmmas), flows)

        backwards = [(to, source) for source, to in flows if not isinstance(to.op, ops.WgmmaFence)]
        backwards += [(op.result, x) for op in everything if isinstance(op, _RENAMING) for x in op.operands()]
        registers = (value for op in wgmmas for value in (op.a, op.acc) if value.dtype is not uint64)
        self.operands = _reachable(registers, backwards)

    def guarded(self, op: Op, step: Step, slot: Callable[[Value], int]) -> Iterator[Step]:
        """`step`, between the checks that it needs."""
        if isinstance(op, _HANDING_ON):
            yield step
            return
        used = (op.a, op.b) if isinstance(op, ops.Wgmma) else op.operands()
        yield from (_check_retired(slot(value)) for value in used if value in self.results)
        yield step
        if not isinstance(op, ops.Wgmma) and not self.operands.isdisjoint(op.results):
            renamed = [slot(value) for value in op.operands()] if isinstance(op, _RENAMING) else None
            yield _mark_unfenced(slot(op.result), renamed)


def _check_retired(slot: int) -> Step:
    def check(warp: Warp) -> None:
        if isinstance(value := warp.values[slot], InFlight):
            raise value.misuse()

    return check


def _mark_unfenced(slot: int, renamed: list[int] | None) -> Step:
    def mark(warp: Warp) -> None:
        values, unfenced = warp.values, warp.unfenced
        if unfenced is not None and (renamed is None or any(id(values[each]) in unfenced for each in renamed)):
            unfenced[id(values[slot])] = values[slot]

    return mark


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """The pairs of values between which `op` hands something on unchanged."""
    if isinstance(op, If):
        for region in op.regions():
            yield from zip(region.yielded, op.results)
    elif isinstance(op, For | Loop):
        for sources in (op.initial, op.updated):
            yield from zip(sources, op.carried)
            yield from zip(sources, op.results)
    elif isinstance(op, ops.WgmmaFence | ops.WgmmaWait):
        yield from zip(op.values, op.results)


def _reachable(starts: Iterable[Value], edges: list[tuple[Value, Value]]) -> set[Value]:
    successors: dict[Value, list[Value]] = {}
    for source, to in edges:
        successors.setdefault(source, []).append(to)
    found: set[Value] = set()
    frontier = list(starts)
    while frontier:
        if (value := frontier.pop()) not in found:
            found.add(value)
            frontier += successors.get(value, ())
    return found
