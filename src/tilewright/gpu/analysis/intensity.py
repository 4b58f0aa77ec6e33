"""How much of its time a kernel that streams through memory needs for its arithmetic."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.estimate.arithmetic import LANES, element_cost
from tilewright.gpu.estimate.cards import Card
from tilewright.gpu.estimate.resources import Resource
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.nodes import Op
from tilewright.tile import ops


def issue_share(program: Program, card: Card, besides: Mapping[Op, float]) -> float:
    """The share of the schedulers' slots that the busiest loop, or what is outside all, takes at memory's full speed.

    It needs no layouts, and leaves out the arithmetic of indices. `besides` has further slots for some operations.
    """
    by_loop: dict[Op | None, list[Op]] = defaultdict(list)
    for op in program.ops:
        by_loop[program.loop_around(op)].append(op)

    def share(neighbours: list[Op]) -> float:
        issuing = sum(_slots(program, op, card) + besides.get(op, 0) for op in neighbours) / LANES
        moving = _least_traffic(neighbours) * card.multiprocessors / card.memory_bytes
        return issuing and (issuing / moving if moving else math.inf)

    return max(map(share, by_loop.values()))


def _least_traffic(neighbours: list[Op]) -> int:
    """The bytes of the largest load and the largest store. Caches may serve the rest: a stencil's taps, or a bias."""
    return sum(
        max((op.at.size * op.at.dtype.bytes for op in neighbours if isinstance(op, kind)), default=0)
        for kind in (g.Load, g.Store)
    )


def _slots(program: Program, op: Op, card: Card) -> float:
    if isinstance(op, ops.Reduce | ops.Scan):
        return op.sources[0].size * sum(element_cost(step, card)[Resource.ARITHMETIC] for step in op.body.ops)
    tiles = filter(is_tile, op.results)
    computed = [tile for tile in tiles if tile.dtype.is_float or tile not in program.rematerialised]
    return computed[0].size * element_cost(op, card)[Resource.ARITHMETIC] if computed else 0
