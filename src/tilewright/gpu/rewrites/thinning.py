"""Taking a loop of products in twice the trips of half the depth, so that more stages fit in shared memory."""

from collections.abc import Iterator

from tilewright.gpu.rewrites.halving import WHOLE, Axis, classes, take_half, ties
from tilewright.gpu.survey import Survey
from tilewright.ir.builder import Builder
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.tile import ops

SHALLOWEST = 32  # elements


def thin(survey: Survey, stage_bytes: int) -> list[Op]:
    """Rewrites, in place, the first loop that it can whose trips load more than `stage_bytes`."""
    for loop in survey.ops:
        if isinstance(loop, For) and (axes := _depth_axes(survey, loop)):
            loaded = (tile for tile in axes if isinstance(tile.op, ops.Access))
            if sum(tile.size * tile.dtype.bytes for tile in loaded) > stage_bytes:
                _double_trips(survey.blocks[loop], loop, axes)
                return [loop]
    return []


def _depth_axes(survey: Survey, loop: For) -> dict[Value, int] | None:
    """The axes that the products sum along, if the loop does nothing else and makes all the tiles that have them."""
    body, products = loop.body.ops, [op for op in loop.body.ops if isinstance(op, ops.Mma)]
    accumulates = [(op.acc, op.result) for op in products]
    if not products or loop.index.dtype.bitwidth < 32 or set(accumulates) != set(zip(loop.carried, loop.updated)):
        return None
    if any(len(survey.users[value]) > 1 for pair in accumulates for value in pair):
        return None
    if any(op.regions() or op.effect not in (Effect.NONE, Effect.READ) for op in body):
        return None
    depths = [(tile, len(tile.shape) - back) for op in products for tile, back in ((op.a, 1), (op.b, 2))]

    def tied(op: Op) -> Iterator[tuple[Axis, Axis]]:
        return (pair for pair in ties(op) if op not in products or pair[1] != WHOLE)

    pairs = [(depths[0], depth) for depth in depths] + [pair for op in body for pair in tied(op)]
    found = next(axes for axes in classes(pairs) if depths[0] in axes)
    local = all(tile.op in body and tile.shape[axis] > SHALLOWEST for tile, axis in found - {WHOLE})
    alone = not any(tile is op.result for tile, _ in found for op in products)
    return dict(found) if WHOLE not in found and local and alone and len(dict(found)) == len(found) else None


def _double_trips(outer: Block, loop: For, axes: dict[Value, int]) -> None:
    before, inside, trip = Builder(Block()), Builder(Block()), Value(loop.index.type, name="trip")
    before.loc = inside.loc = loop.loc
    trips = before.apply("cdiv", before.apply("sub", before.apply("max", loop.start, loop.stop), loop.start), loop.step)
    index = inside.apply("add", loop.start, inside.apply("mul", inside.apply("shr", trip, 1), loop.step))
    for op in loop.body.ops:
        op.substitute({loop.index: index})
    take_half(loop.body, axes, inside.apply("and", trip, 1))
    loop.body.args, loop.body.ops = (trip, *loop.carried), inside.block.ops + loop.body.ops
    loop.start, loop.step = (before.constant(number, trip.dtype) for number in (0, 1))
    loop.stop = before.apply("mul", trips, 2)
    position = outer.ops.index(loop)
    outer.ops[position:position] = before.block.ops
