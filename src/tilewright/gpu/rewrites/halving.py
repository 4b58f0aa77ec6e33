"""Running a block that is too large for the register file as two halves, one after the other.

Axes that operations tie together form a class. A class that nothing combines along, and that every
write has, can be halved in every tile at once. The kernel then runs in a loop of two trips, or
leaves it to the schedule to run the halves side by side.
"""

from collections.abc import Iterable, Iterator

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.footprint import Indexed, Tiled, tile_of
from tilewright.gpu.survey import Survey
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Block, Effect, Op, Value, operation
from tilewright.ir.types import Handle, Type
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.aliasing import writes
from tilewright.tile.facts import Progression
from tilewright.tile.function import Function

Axis = tuple[Value, int]
WHOLE: Axis = (Value(Type(int32)), 0)
"""Axes that are tied to this one cannot be halved."""


@operation("part")
class Part(Op):
    """An int32 bit of the number of the part of a block that is running."""

    bit: int


def halve(survey: Survey, bit: int | None = None, parts: int = 1) -> Function | None:
    """The function with its largest tiles halved, or None if no axis allows it.

    With a `bit`, it does only the half that this bit of the part's number names. The function's outermost
    loops may come from earlier halvings, and count that many `parts`.
    """
    accesses = list(survey.footprints)
    stores = [op for op in accesses if writes(op)]
    # The second half's accesses now follow all of the first's.
    clashes = [(op, to) for op in accesses for to in stores if to is not op and survey.aliasing.may_overlap(op, to)]
    if any(op.order is not MemoryOrder.WEAK for op in accesses) or not all(_tile_alike(survey, *c) for c in clashes):
        return None
    if any(Effect.OTHER in op.effect and not isinstance(op, Loop | ops.AwaitGrid) for op in survey.ops):
        return None

    repeated = [op for op in stores if survey.loop_depth(op) > linear.log2(parts)]

    def usable(axes: set[Axis]) -> bool:
        tiles = dict(axes)
        if WHOLE in axes or len(tiles) < len(axes) or any(tile_of(op) not in tiles for op in stores):
            return False
        if any(tiles.get(tile_of(op)) != tiles[tile_of(store)] for op, store in clashes):
            return False
        return all(_keeps_halves_apart(survey, op, tiles[tile_of(op)]) for op in repeated)

    def merit(axes: set[Axis]) -> tuple[int, int, int]:
        """The registers saved; then squarer products, or the outer axes, whose halves keep their rows whole."""
        held = {(tile.size, tile.shape[axis], axis - len(tile.shape)) for tile, axis in axes}
        size, side, axis = max(held)
        return size, side if survey.mmas else side * axis * axis, -axis

    best = max(filter(usable, classes(tie for op in survey.ops for tie in ties(op))), key=merit, default=None)
    return None if best is None else _rewrite(survey.function, dict(best), bit)


def _tile_alike(survey: Survey, one: ops.Access, other: ops.Access) -> bool:
    """Whether two accesses cut one array into the same tiles, so that an element is in the same half of both."""
    array = survey.whole_array(one)
    same = isinstance(one, Tiled) and isinstance(other, Tiled) and one.view is other.view and one.steps == other.steps
    return same and array is not None and not array.overlaps_itself


def _keeps_halves_apart(survey: Survey, op: ops.Access, axis: int) -> bool:
    """Whether no trip of a loop writes from one half of its tile where another trip writes from the other."""
    view = op.array
    counted = {arg for outer in survey.enclosing(op) if isinstance(outer, For | Loop) for arg in outer.body.args}
    slides = view.base in survey.downstream(counted) and not survey.aliasing.is_disjoint_item(view.base)
    if slides or survey.aliasing.may_overlap_itself(op):
        return False
    if not isinstance(op, Indexed):
        return True
    top = linear.axis_bits(tile_of(op).shape)[axis][-1]

    def tells(index: Progression) -> bool:
        """Whether one bit of the index is the half's number."""
        if (step := index.step(top) or 0) <= 0 or index.divisor % (2 * step):
            return False
        low = [other for other in index.steps if other and other % (2 * step)]
        return min(low) > 0 and sum(low) < 2 * step

    return any(tells(survey.facts[index]) for index in op.indices)


def classes(pairs: Iterable[tuple[Axis, Axis]]) -> Iterator[set[Axis]]:
    neighbours: dict[Axis, list[Axis]] = {}
    for one, other in pairs:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    while neighbours:
        pending = [next(iter(neighbours))]
        found = set(pending)
        while pending:
            pending += [axis for axis in neighbours.pop(pending.pop(), ()) if axis not in found]
            found.update(pending)
        yield found


def _axes(*tiles: Value) -> list[Axis]:
    real = (tile for tile in tiles if not isinstance(tile.type, Handle))
    return [(tile, axis) for tile in real for axis, side in enumerate(tile.shape) if side > 1]


def _in_step(first: Value, *others: Value) -> Iterator[tuple[Axis, Axis]]:
    """Ties the axes of `others` to the same axes of `first`."""
    return (((first, axis), (tile, axis)) for tile, axis in _axes(*others))


def ties(op: Op) -> Iterator[tuple[Axis, Axis]]:
    match op:
        case Constant() | ops.Iota() | Yield():
            pass
        case Elementwise() | Cast() | Select() | ops.Broadcast():
            yield from _in_step(op.result, *op.operands())
        case Bitcast(source) if source.shape == op.result.shape:
            yield from _in_step(op.result, source)
        case ops.Permute(source, axes):
            yield from (((op.result, i), (source, axes[i])) for _, i in _axes(op.result))
        case ops.Reshape(source):
            tops = [{linear.axis_bits(v.shape)[i][-1]: (v, i) for _, i in _axes(v)} for v in (source, op.result)]
            yield from ((tops[0].get(bit, WHOLE), tops[1].get(bit, WHOLE)) for bit in tops[0] | tops[1])
        case ops.Reduce(sources, axis) | ops.Scan(sources, axis):
            yield from _in_step(*sources, *op.results)
            yield (sources[0], axis), WHOLE
        case ops.Mma(a, b, acc):
            rows = len(acc.shape) - 2
            yield from _in_step(op.result, acc)
            yield from (((a, i), WHOLE if i > rows else (acc, i)) for _, i in _axes(a))
            yield from (((b, i), WHOLE if i == rows else (acc, i)) for _, i in _axes(b))
        case If() | For() | Loop():
            for value, sources in joins(op):
                yield from _in_step(value, *sources)
        case _ if isinstance(op, Tiled):
            yield from (
                (axis, axis if op.steps[axis[1]] == axis[0].shape[axis[1]] else WHOLE) for axis in _axes(tile_of(op))
            )
        case _ if isinstance(op, Indexed):
            yield from _in_step(tile_of(op), *op.operands())
        case _:
            yield from ((axis, WHOLE) for axis in _axes(*op.operands(), *op.results))


def _rewrite(function: Function, halved: dict[Value, int], bit: int | None) -> Function:
    mapping: dict[Value, Value] = {}
    inner = function.body.clone(mapping)
    b = Builder(Block(inner.args))
    half = Value(Type(int32), name="half") if bit is None else b.value(Part(bit), int32)
    take_half(inner, {mapping[tile]: axis for tile, axis in halved.items()}, half)
    if bit is None:
        inner.args = (half,)
        b.emit(For(b.constant(0, int32), b.constant(2, int32), b.constant(1, int32), (), inner))
        b.emit(Yield())
    else:
        b.block.ops += inner.ops
    return Function(function.name, function.parameters, b.block, function.hints, function.loc)


def take_half(body: Block, axes: dict[Value, int], half: Value) -> None:
    """Halves a class of axes in place. The scalar `half`, 0 or 1, says which half each tile then is."""
    for tile, axis in axes.items():
        tile.type = Type(tile.dtype, tuple(side >> (i == axis) for i, side in enumerate(tile.shape)))
    b = Builder(body)
    moved: dict[Value, Value] = {}

    def shift(block: Block) -> None:
        original, block.ops = block.ops, []
        with b.inside(block):
            for op in original:
                op.substitute(moved)
                for region in op.regions():
                    shift(region)
                b.loc = op.loc
                if isinstance(op, Tiled) and (axis := axes.get(tile_of(op))) is not None:
                    index = op.index[axis]  # Pulled in first, so that doubling cannot wrap it into the array.
                    index = b.apply("min", b.apply("max", index, -1), index.dtype.limits[1] // 2)
                    index = b.apply("add", b.apply("mul", index, 2), b.cast(half, index.dtype))
                    op.index = (*op.index[:axis], index, *op.index[axis + 1 :])
                    op.steps = tuple(step >> (i == axis) for i, step in enumerate(op.steps))
                block.ops.append(op)
                if isinstance(op, ops.Iota) and (tile := op.result) in axes:
                    start = b.cast(b.apply("mul", half, tile.size), tile.dtype)
                    moved[tile] = b.apply("add", tile, b.value(ops.Broadcast(start), tile.dtype, tile.shape))
                    axes[moved[tile]] = 0

    shift(body)
