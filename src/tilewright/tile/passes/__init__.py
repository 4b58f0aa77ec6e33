"""The optimisations that every compiling back end shares."""

from collections.abc import Callable

from tilewright.ir.nodes import Block, Op
from tilewright.ir.passes import fold, hoist, merge_common, remove_dead
from tilewright.tile.function import Function
from tilewright.tile.ops import ListItem, View
from tilewright.tile.passes.accumulation import mma_accumulate
from tilewright.tile.passes.arguments import use_constant_arguments
from tilewright.tile.passes.branches import convert_ifs
from tilewright.tile.passes.padding import pad_sides
from tilewright.tile.passes.shapes import simplify_shapes
from tilewright.tile.passes.splitting import split_loops

__all__ = ["PASSES", "optimize"]


def _is_cheap_to_keep(op: Op) -> bool:
    """A hoisted tile would hold registers, and a list's index may be valid only inside the loop."""
    return isinstance(op, View) or not (isinstance(op, ListItem) or any(result.shape for result in op.results))


PASSES: list[tuple[str, Callable[[Block], None]]] = [
    ("pad_sides", pad_sides),
    ("simplify_shapes", simplify_shapes),
    ("convert_ifs", convert_ifs),
    ("hoist", lambda block: hoist(block, _is_cheap_to_keep)),
    ("merge_common", merge_common),
    ("fold", fold),
    ("remove_dead", remove_dead),
    ("mma_accumulate", mma_accumulate),
    ("split_loops", split_loops),
    ("remove_dead", remove_dead),
]
"""In order, by name. Each takes valid IR to valid IR, in place."""


def optimize(function: Function, disabled: frozenset[str] = frozenset()) -> Function:
    """An optimised copy of `function`, whose sides are powers of two whatever is `disabled`."""
    function = function.clone()
    use_constant_arguments(function)
    for name, run in PASSES:
        if name not in disabled or run is pad_sides:
            run(function.body)
    return function
