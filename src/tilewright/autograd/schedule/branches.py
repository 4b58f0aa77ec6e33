"""Turning a mask's branch in a loop of matmuls into a test of the loop's index, at which the loop can be split.

However the user wrote the condition, the inspector sees in which iterations it holds.
"""

from collections.abc import Sequence

import numpy as np

from tilewright.autograd.emitter import inserting
from tilewright.autograd.passes.peeling import peel_ends
from tilewright.autograd.schedule.worklists import ListReader, Lists
from tilewright.autograd.schedule.workspace import Workspace
from tilewright.core.dtypes import int32
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Value
from tilewright.tile.ops import BlockId, Mma


def split_at_branches(body: Block, workspace: Workspace) -> None:
    """For a kernel on the forward grid."""
    tests = [test for op in list(body.ops) if isinstance(op, For) for test in _retest(body, op, workspace)]
    peel_ends(body, tests)


def _retest(body: Block, loop: For, workspace: Workspace) -> Sequence[Value]:
    branch = next((op for op in loop.body.ops if isinstance(op, If)), None)
    is_plain = constant_of(loop.step) == 1 and loop.index.dtype is int32
    if branch is None or not is_plain or not any(isinstance(op, Mma) for op in loop.body.ops):
        return ()
    if isinstance(branch.condition.op, Elementwise) and loop.index in branch.condition.op.args:
        return ()
    blocks = workspace.inspector.instances(())
    iterations = blocks.entering(loop, loop.body)
    if not iterations.is_exact or not len(iterations) or iterations.column(branch.condition) is None:
        return ()
    lists = Lists(workspace.grid[::-1], np.arange(len(iterations)), np.bincount(iterations.rows, minlength=len(blocks)))
    if (switch := lists.switch(iterations.filled(branch.condition))) is None:
        return ()
    with inserting(body, body.ops.index(loop)) as emitter:
        reader = ListReader(emitter, lists, [emitter.value(BlockId(axis), int32) for axis in (2, 1, 0)], workspace)
        turns = [
            reader.per_list(blocks.filled(loop.start) + steps, f"turn_{loop.index.name}") for steps in switch.turns
        ]
    with inserting(loop.body, 0) as emitter:
        branch.condition, ends = switch.test(emitter, loop.index, turns)
    return ends
