"""An autotuned kernel is differentiated in one of its configurations."""

from collections.abc import Sequence
from typing import Any

from tilewright.runtime import arrays
from tilewright.runtime.kernel import kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.tracing import Tuned

Configured = tuple[Sequence[int], kernel, Sequence[Any]]
"""A grid, a plain kernel and all its arguments."""


def is_tuned(function: Any) -> bool:
    """As `isinstance(function, Tuned)`, which would cost as much as a launch."""
    return hasattr(function, "configs")


def check_grid(function: Any, grid: Any) -> None:
    if grid is not None:
        raise TypeError(f"{function!r} has a grid for each configuration; pass None in place of {grid!r}")


def best_configuration(tuned: Tuned, stream: Any, args: Arguments) -> Configured:
    """After a search, if need be. That takes arrays with memory."""
    try:
        call = tuned._best_call(stream, args)
    except arrays.NoMemoryError:
        return known_configuration(tuned, args)
    return tuned._grid_of(call), call.function, call.args


def known_configuration(tuned: Tuned, args: Arguments) -> Configured:
    """The one that has won for arguments like these, or else the first."""
    examples = arrays.with_examples(args)
    winner = tuned._known_winner(examples)
    call = tuned._calls(args)[tuned._remaining(examples)[0] if winner is None else winner]
    return tuned._grid_of(call), call.function, call.args
