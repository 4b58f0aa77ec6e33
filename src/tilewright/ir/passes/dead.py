"""Removing what no effect depends on."""

from collections.abc import Callable
from itertools import compress

from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import deciders, joins
from tilewright.ir.nodes import Block, Effect, Op, Value, Values

_DROPPABLE = (Effect.NONE, Effect.READ)


def has_effect(op: Op) -> bool:
    return op.effect not in _DROPPABLE


def remove_dead(block: Block, is_wanted: Callable[[Op], bool] = has_effect) -> None:
    """Removes unused operations, results of Ifs, and carried values, even those that feed each other.

    What stays is the backward slice of the operations that are wanted.
    """
    _sweep(block, _find_live(block, is_wanted))


def _find_live(top: Block, is_wanted: Callable[[Op], bool]) -> set[Op | Value]:
    parents: dict[Op, Op] = {}
    sources: dict[Value, Values] = {}
    pending: list[Op | Value | None] = list(top.yielded)

    def survey(block: Block, parent: Op | None) -> None:
        for op in block.ops:
            if parent is not None:
                parents[op] = parent
            if is_wanted(op):
                pending.append(op)
            if op.region_fields:
                sources.update(joins(op))
                for region in op.regions():
                    survey(region, op)

    survey(top, None)
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item is None or item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending.append(item.op)
            pending += sources.get(item, ())
            continue
        pending.append(parents.get(item))
        if isinstance(item, If | For | Loop):
            pending += deciders(item)
        else:
            pending += item.operands()
            for region in item.regions():
                pending += region.yielded
    return live


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live or isinstance(op, Yield)]
    for op in block.ops:
        if not op.region_fields:
            continue
        if isinstance(op, If):
            _keep_results(op, [result in live for result in op.results])
        elif isinstance(op, For | Loop):
            kept = [carried in live for carried in op.carried]
            op.initial = tuple(compress(op.initial, kept))
            op.body.args = _filter_tail(op.body.args, kept)
            _keep_results(op, kept)
        for region in op.regions():
            _sweep(region, live)


def _keep_results(op: Op, kept: list[bool]) -> None:
    op.results = tuple(compress(op.results, kept))
    for region in op.regions():
        last = region.ops[-1]
        assert isinstance(last, Yield)
        last.values = _filter_tail(last.values, kept)


def _filter_tail(values: Values, kept: list[bool]) -> Values:
    head = len(values) - len(kept)
    return (*values[:head], *compress(values[head:], kept))
