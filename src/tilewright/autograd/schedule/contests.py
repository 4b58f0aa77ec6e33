"""The kernels that find which updates of an atomic maximum or minimum won, ahead of all others."""

from collections.abc import Collection

from tilewright.autograd.ops import Array, array_of
from tilewright.autograd.passes.simplify import simplify
from tilewright.autograd.reverse import Contest
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.autograd.structure import has_side_effect, remove_ops
from tilewright.ir.nodes import Block, Op
from tilewright.tile.ops import Atomic


def hold_contests(adjoint: Block, contests: Collection[Contest], workspace: Workspace) -> None:
    """Every block must have made its updates before any looks at the outcome, so each step takes a launch."""
    if contests:
        bests, ties = zip(*contests)
        _split_off(adjoint, bests, "extrema", "Repeats the atomic extrema, on a copy of their array.", workspace)
        _split_off(adjoint, ties, "ties", "Counts the updates that are equal to the extremum.", workspace)
        simplify(adjoint)


def _split_off(adjoint: Block, arrays: Collection[Array], role: str, summary: str, workspace: Workspace) -> None:
    """Moves the atomic updates of these arrays to a new kernel."""

    def is_update(op: Op) -> bool:
        return isinstance(op, Atomic) and array_of(op) in arrays

    body = adjoint.clone({})
    remove_ops(body, lambda op: has_side_effect(op) and not is_update(op))
    simplify(body)
    workspace.plan.backward.launches.append(workspace.launch(role, summary, body))
    remove_ops(adjoint, is_update)
