"""Turning tiny branches into selections."""

from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.control import If
from tilewright.ir.nodes import Block
from tilewright.ir.passes.folding import Folder
from tilewright.ir.passes.rewriter import Replacement
from tilewright.tile.ops import Advance, BlockId, NumBlocks

_MOST_OPERATIONS = 8
_HARMLESS = (Elementwise, Select, Cast, Bitcast, Advance, BlockId, NumBlocks)


def convert_ifs(block: Block) -> None:
    """Runs both sides of an If that only does a little scalar arithmetic, as `and` and `or` leave."""
    if any(isinstance(op, If) for op in block.walk()):
        IfConverter(block).run()


class IfConverter(Folder):
    def rewrite_If(self, op: If) -> Replacement:
        work = [inner for side in op.regions() for inner in side.ops[:-1] if not isinstance(inner, Constant)]
        tiny = len(work) <= _MOST_OPERATIONS and all(isinstance(inner, _HARMLESS) for inner in work)
        if not tiny or any(result.shape for inner in (op, *work) for result in inner.results):
            return super().rewrite_If(op)
        choices = zip(self.inline(op.then), self.inline(op.otherwise))
        return tuple(self.select(op.condition, *pair) for pair in choices)
