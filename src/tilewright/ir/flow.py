"""How values pass through control flow."""

from collections.abc import Iterator

from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Op, Value, Values


def joins(op: Op) -> Iterator[tuple[Value, Values]]:
    """Each value that an If, For or Loop hands on, with those that it may be a copy of."""
    if isinstance(op, If):
        yield from zip(op.results, zip(op.then.yielded, op.otherwise.yielded))
    elif isinstance(op, For | Loop):
        yield from zip(op.carried, zip(op.initial, op.updated))
        yield from zip(op.results, zip(op.carried))


def deciders(op: If | For | Loop) -> Values:
    """The values that say which regions run, and how often."""
    if isinstance(op, If):
        return (op.condition,)
    return (op.start, op.stop, op.step) if isinstance(op, For) else op.body.yielded[:1]
