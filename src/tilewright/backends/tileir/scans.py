"""Scans as elementwise steps, for the layouts in which `tileiras` fails to compile its own."""

import math

from tilewright.backends.tileir.addressing import spread
from tilewright.core.dtypes import int32
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.passes.rewriter import Rewriter
from tilewright.ir.types import Type
from tilewright.tile.function import Function
from tilewright.tile.ops import Broadcast, Cat, Extract, Reshape, Scan


def without_scans(function: Function) -> Function:
    function = function.clone()
    _Unroller(function.body).run()
    return function


class _Unroller(Rewriter):
    def rewrite_Scan(self, op: Scan) -> Values:
        """Each step joins pairs of scanned runs, by folding the earlier run's total into all of the later one."""
        tiles, shape = op.sources, op.sources[0].shape
        inner = math.prod(shape[op.axis + 1 :])
        for run in (1 << step for step in range(shape[op.axis].bit_length() - 1)):
            paired = (tiles[0].size // (2 * run * inner), 2, run, inner)
            tiles = tuple(self.value(Reshape(tile), tile.dtype, paired) for tile in tiles)
            earlier, later = ([self.part(tile, 1, side) for tile in tiles] for side in (op.reverse, not op.reverse))
            totals = [self.part(tile, 2, 0 if op.reverse else run - 1) for tile in earlier]
            totals = [self.value(Broadcast(total), total.dtype, later[0].shape) for total in totals]
            halves = earlier, self.elementwise(op.body, (*totals, *later))
            pairs = zip(*(halves[::-1] if op.reverse else halves))
            tiles = tuple(self.value(Cat(first, second, 1), first.dtype, paired) for first, second in pairs)
        return tuple(self.value(Reshape(tile), tile.dtype, shape) for tile in tiles)

    def part(self, tile: Value, axis: int, position: int) -> Value:
        index = tuple(self.constant(position if at == axis else 0, int32) for at in range(len(tile.shape)))
        return self.value(Extract(tile, index), tile.dtype, (*tile.shape[:axis], 1, *tile.shape[axis + 1 :]))

    def elementwise(self, body: Block, args: Values) -> Values:
        """What a body that is written for scalars yields for tiles."""
        shape, tiles = args[0].shape, dict(zip(body.args, args))
        for op in body.ops:
            tiles |= {outer: spread(self, outer, shape) for outer in op.operands() if outer not in tiles}
            if op.results:
                (tiles[op.result],) = self.emit(op.clone(dict(tiles)), Type(op.result.dtype, shape))
        return tuple(tiles[value] for value in body.yielded)
