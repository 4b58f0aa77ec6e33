"""Moving invariant work out of loops."""

from collections.abc import Callable

from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Effect, Op, Value


def hoist(block: Block, worthwhile: Callable[[Op], bool] = lambda op: True) -> None:
    """Moves effect-free operations without regions out of as many loops as their operands allow.

    Nothing leaves an If, but an operation does run even if the loop that held it makes no trip.
    """
    depths: dict[Value, int] = {}
    nest: list[Block] = []

    def visit(block: Block, floor: int) -> None:
        """Only loops lie between `nest[floor]` and this block."""
        depth = len(nest)
        nest.append(block)
        depths.update(dict.fromkeys(block.args, depth))
        pending, block.ops = block.ops, []
        for op in pending:
            home = depth
            if op.region_fields:
                for region in op.regions():
                    visit(region, floor if isinstance(op, For | Loop) else depth + 1)
            elif floor < depth and op.results and op.effect is Effect.NONE and worthwhile(op):
                home = max([floor, *(depths.get(operand, 0) for operand in op.operands())])
            nest[home].ops.append(op)
            for result in op.results:
                depths[result] = home
        nest.pop()

    visit(block, 0)
