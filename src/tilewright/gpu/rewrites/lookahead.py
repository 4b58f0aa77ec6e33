"""Asking L2 early for what a loop's next trip, or a later block, will load.

Many resident blocks hide each other's latency. This is for the kernels that cannot have many: those
that loop over a small grid, and those whose tiles fill the registers.
"""

from dataclasses import fields

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.survey import Survey
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Effect, Op, Value, operation
from tilewright.tile import ops

SMALLEST_TILE, LINE = 2048, 128  # bytes
MULTIPROCESSORS = 128  # roughly; it only sets how far ahead to look
LONGEST_FORECAST = 100  # operations in a chain


@operation("prefetch_load", Effect.OTHER)
class PrefetchLoad(ops.Load):
    """A Load whose result is not wanted yet."""


@operation("prefetch_gather", Effect.OTHER)
class PrefetchGather(ops.Gather):
    """A Gather whose result is not wanted yet."""


class Unforeseeable(Exception):
    """An address depends on something that is not known until later."""


def look_ahead(survey: Survey, alone: bool) -> list[Op]:
    """Adds prefetches to the survey's function, in place, and gives the loads that they serve.

    Loads outside loops are served only if a block is `alone` on its multiprocessor.
    """
    served: list[Op] = []
    own = survey.downstream({op.result for op in survey.ops if isinstance(op, ops.BlockId)})
    for op, footprint in survey.footprints.items():
        if not isinstance(op, ops.Load | ops.Gather) or op.order is not MemoryOrder.WEAK:
            continue
        if op.result.size * footprint.element < SMALLEST_TILE or footprint.element << footprint.run < LINE:
            continue
        if own.isdisjoint(op.operands()) or _rereads(survey, op):  # L2 has it already
            continue
        b = Builder(Block())
        b.loc = op.loc
        if loop := next((outer for outer in survey.enclosing(op) if isinstance(outer, For)), None):
            later = b.apply("add", loop.index, loop.step)
            changes, exists = {loop.index: later}, b.apply("lt", later, loop.stop)
            changing = survey.downstream({loop.index, *loop.carried})
        elif alone:
            later = b.apply("add", b.value(ops.BlockId(0), int32), MULTIPROCESSORS)
            changes = {each.result: later for each in survey.ops if isinstance(each, ops.BlockId) and each.axis == 0}
            exists, changing = b.apply("lt", later, b.value(ops.NumBlocks(0), int32)), survey.downstream(set(changes))
        else:
            continue
        if not changing.isdisjoint(op.operands()) and _prefetch(b, op, changes, changing, exists):
            block = survey.blocks[op]
            position = block.ops.index(op) + 1
            block.ops[position:position] = b.block.ops
            served.append(op)
    return served


def _rereads(survey: Survey, op: ops.Access) -> bool:
    """Whether `op` looks like a second pass: an earlier loop has read the same array."""
    around = set(survey.enclosing(op))
    return any(
        isinstance(earlier, ops.Load | ops.Gather)
        and earlier.array.base is op.array.base
        and any(isinstance(outer, For) and outer not in around for outer in survey.enclosing(earlier))
        for earlier in survey.ops[: survey.ops.index(op)]
    )


def _prefetch(
    b: Builder, op: ops.Load | ops.Gather, changes: dict[Value, Value], changing: set[Value], exists: Value
) -> bool:
    """Emits the prefetch of what `op` would load after `changes`. False if that takes more than arithmetic."""

    def foresee(value: Value, depth: int = 0) -> Value:
        if value in changing and value not in changes:
            if value.op is None or value.op.effect is not Effect.NONE or value.op.regions() or depth > LONGEST_FORECAST:
                raise Unforeseeable
            for operand in value.op.operands():
                foresee(operand, depth + 1)
            b.block.ops.append(value.op.clone(changes))
        return changes.get(value, value)

    def body() -> None:
        kind = PrefetchLoad if isinstance(op, ops.Load) else PrefetchGather
        twin = kind(*(getattr(op, field.name) for field in fields(op)))  # type: ignore[arg-type]
        twin.substitute({operand: foresee(operand) for operand in op.operands()})
        b.emit(twin, op.result.type)

    try:
        b.if_(exists, body)
    except Unforeseeable:
        return False
    return True
