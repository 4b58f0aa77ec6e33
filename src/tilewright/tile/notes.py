"""Operations that tell the interpreter's tools about the source. No other back end is given them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ir.nodes import Effect, Op, Value, Values, operation
from tilewright.tile.function import Function


@operation("slice_bounds")
class SliceBounds(Op):
    """The kernel promises `0 <= start <= stop <= extent` of a slice along `axis`."""

    start: Value
    stop: Value
    extent: Value
    axis: int


@operation("row_bounds")
class RowBounds(Op):
    """Advanced indexing is about to access these elements. Each position along `axis` is a row."""

    view: Value
    indices: Values
    axis: int


@operation("undetermined")
class Undetermined(Op):
    """Zeros that stand for the undetermined padding of a Gather."""


class Scope(NamedTuple):
    """How to show a function's variables."""

    variables: Callable[[Sequence[Any]], dict[str, Any]]
    """Rebuilds them from what a Statement's values hold."""
    globals: Mapping[str, Any]
    lines: tuple[int, int]
    """The function's first and last."""


@operation("statement", Effect.OTHER)
class Statement(Op):
    """A statement of the source starts here. `values` are the run-time parts of its function's variables."""

    values: Values

    scope = Scope(lambda contents: {}, {}, (0, 0))  # like `loc`, no part of the operation's meaning


@operation("breakpoint", Effect.OTHER)
class Breakpoint(Op):
    """Stops in the debugger."""


def has_breakpoint(function: Function) -> bool:
    return any(isinstance(op, Breakpoint) for op in function.body.walk())
