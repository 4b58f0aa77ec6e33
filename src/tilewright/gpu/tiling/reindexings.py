"""Replaces a long chain of reshapes and permutes by one permutation of the index's bits."""

from tilewright.gpu.analysis.program import Reindexing
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op
from tilewright.ir.passes import remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.function import Function

LONGEST_CHAIN = 16
"""Later passes follow such chains by recursion, for each of their users."""


def shorten_reindexings(function: Function, context: Context) -> None:
    Shortener(function.body).run()
    remove_dead(function.body)


class Shortener(Rewriter):
    def rewrite_Permute(self, op: ops.Permute) -> Replacement:
        chain = _chain_ending_in(op)
        if len(chain) <= LONGEST_CHAIN:
            return None
        source = chain[-1].source
        bits = origins = linear.index_bits(source.shape)
        for link in chain:
            if isinstance(link, ops.Permute):
                origins = linear.compose(linear.unpermute(link.source.shape, link.axes), origins)
        # As a cube with sides of two, the tile has an axis for each bit, the highest first.
        cube = self.value(ops.Reshape(source), source.dtype, (2,) * len(bits))
        axes = tuple(map(bits[::-1].index, origins[::-1]))
        cube = self.value(ops.Permute(cube, axes), source.dtype, cube.shape)
        return self.value(ops.Reshape(cube), source.dtype, op.result.shape)


def _chain_ending_in(op: Op | None) -> list[Reindexing]:
    """The last first."""
    chain = []
    while isinstance(op, Reindexing):
        chain.append(op)
        op = op.source.op
    return chain
