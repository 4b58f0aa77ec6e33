"""Classes of axes: those that a function's operations tie together, so that they can only be cut all at once."""

from collections.abc import Iterable, Iterator

from tilewright.core.dtypes import int32
from tilewright.gpu.analysis.contiguity import Indexed, Tiled, tile_of
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Handle, Type
from tilewright.layout import linear
from tilewright.tile import ops

Axis = tuple[Value, int]
Tie = tuple[Axis, Axis]

WHOLE: Axis = (Value(Type(int32)), 0)
"""An axis that is tied to this one cannot be cut: something combines or moves elements along it."""


def classes(pairs: Iterable[Tie]) -> Iterator[set[Axis]]:
    """The connected components."""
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


def ties(op: Op) -> Iterator[Tie]:
    """The pairs of axes that an operation of the tile IR needs to be cut alike."""
    match op:
        case Constant() | ops.Iota() | ops.Assert() | Yield():
            pass
        case Elementwise() | Cast() | Select() | ops.Broadcast():
            yield from _in_step(op.result, *op.operands())
        case Bitcast(source) if source.shape == op.result.shape:
            yield from _in_step(op.result, source)
        case ops.Permute(source, axes):
            yield from (((op.result, i), (source, axes[i])) for _, i in _axes(op.result))
        case ops.Reshape(source):
            before, after = _by_top_bit(source), _by_top_bit(op.result)
            yield from ((before.get(bit, WHOLE), after.get(bit, WHOLE)) for bit in before | after)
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
            for tile, i in _axes(tile_of(op)):
                yield (tile, i), (tile, i) if op.steps[i] == op.accessed[i] else WHOLE
        case _ if isinstance(op, Indexed):
            yield from _in_step(tile_of(op), *op.operands())
        case _:
            yield from ((axis, WHOLE) for axis in _axes(*op.operands(), *op.results))


def ties_across_strips(op: Op) -> Iterator[Tie]:
    """The same for loops over strips, which carry reductions, scans and lookups from one strip to the next."""
    match op:
        case ops.Reduce(sources) | ops.Scan(sources):
            yield from _in_step(sources[0], *sources, *op.results)
        case ops.Extract(source):
            for tile, i in _axes(op.result):
                yield (tile, i), (source, i) if tile.shape[i] == source.shape[i] else WHOLE
        case ops.Take(source, indices, axis):
            yield from _in_step(op.result, indices)
            yield from (tie for tie in _in_step(op.result, source) if tie[0][1] != axis)
        case ops.Cat(first, second, axis):
            for tile, i in _axes(first, second, op.result):
                yield (tile, i), WHOLE if i == axis else (op.result, i)
        case ops.Mma():
            yield from ((axis, WHOLE) for axis in _axes(*op.operands(), op.result))
        case _:
            yield from ties(op)


def _axes(*tiles: Value) -> list[Axis]:
    real = (tile for tile in tiles if not isinstance(tile.type, Handle))
    return [(tile, axis) for tile in real for axis, side in enumerate(tile.shape) if side > 1]


def _in_step(first: Value, *others: Value) -> Iterator[Tie]:
    """Ties the axes of `others` to the same axes of `first`."""
    return (((first, axis), (tile, axis)) for tile, axis in _axes(*others))


def _by_top_bit(tile: Value) -> dict[int, Axis]:
    """Each axis, by the bit of the row-major index that halves it. A reshape keeps that index."""
    return {linear.axis_bits(tile.shape)[axis][-1]: (tile, axis) for _, axis in _axes(tile)}
