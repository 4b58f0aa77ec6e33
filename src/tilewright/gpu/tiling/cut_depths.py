"""Cuts a matmul along K where a part of its loaded operand is also another matmul's operand.

Latent attention multiplies by keys of 576 features, and then by their first 512 as values. Tensor cores read only
whole loads from shared memory, so the keys and the queries are each loaded as 512 and 64 features, and the first matmul
becomes two. The values are then the first of those loads.
"""

from dataclasses import dataclass, replace

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.matmuls import feeds_matmul
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.split_loads import SHORTEST_SIDE, load_of_part
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import with_side
from tilewright.layout.linear import log2
from tilewright.tile import ops
from tilewright.tile.function import Function

MOST_PARTS = 4
"""Each is a load and a matmul of its own."""


@dataclass(frozen=True)
class Axis:
    """Of a load that starts at 0 along it."""

    load: ops.Load
    number: int


def cut_depths(function: Function, context: Context) -> None:
    if not Program(function).has(ops.Extract):
        return
    for op in Program(function).all(ops.Mma):
        rank = len(op.acc.shape)
        if not ((left := _loaded_axis(op.a, rank - 1)) and (right := _loaded_axis(op.b, rank - 2))):
            continue
        program = Program(function)
        cuts = [each for each in program.all(ops.Extract) if _cut_axis(each) in (left, right)]
        if not cuts or not all(feeds_matmul(program, each.result) for each in cuts):
            continue
        parts = _parts(op.multiplied[-1], cuts[0].result.shape[_cut_side(cuts[0])])
        is_whole = all(axis.load.accessed[axis.number] == op.multiplied[-1] for axis in (left, right))
        is_private = all(program.readers(axis.load.result) <= {op, *cuts} for axis in (left, right))
        are_large = len(parts) <= MOST_PARTS and parts[-1][1] * op.a.dtype.bytes >= SHORTEST_SIDE
        are_wanted = all(_range_of(each) in parts for each in cuts)
        if is_whole and is_private and are_large and are_wanted and context.allows("split_loads", op):
            _cut(program, op, cuts, parts)
            remove_dead(function.body)
            context.explain(op, "cut along K, so that the part that another matmul takes is a load of its own")


def _loaded_axis(tile: Value, axis: int | None) -> Axis | None:
    while axis is not None and isinstance(op := tile.op, Reindexing):
        tile, axis = op.source, _source_axis(op, axis)
    if axis is None or not isinstance(load := tile.op, ops.Load):
        return None
    is_plain = load.order is MemoryOrder.WEAK and constant_of(load.index[axis]) == 0
    return Axis(load, axis) if is_plain else None


def _source_axis(op: Reindexing, axis: int) -> int | None:
    """Through a permutation, or a reshape that only adds or drops sides of 1."""
    if isinstance(op, ops.Permute):
        return op.axes[axis]
    own, theirs = ([i for i, side in enumerate(each.shape) if side > 1] for each in (op.result, op.source))
    keeps_sides = [op.result.shape[i] for i in own] == [op.source.shape[i] for i in theirs]
    return theirs[own.index(axis)] if keeps_sides and axis in own else None


def _cut_side(op: ops.Extract) -> int:
    return next(i for i, (part, whole) in enumerate(zip(op.result.shape, op.source.shape)) if part != whole)


def _cut_axis(op: ops.Extract) -> Axis | None:
    """The one axis along which `op` takes a constant part of a load."""
    differing = sum(part != whole for part, whole in zip(op.result.shape, op.source.shape))
    return _loaded_axis(op.source, _cut_side(op)) if differing == 1 and None not in map(constant_of, op.index) else None


def _range_of(op: ops.Extract) -> tuple[int, int]:
    axis = _cut_side(op)
    length = op.result.shape[axis]
    return int(constant_of(op.index[axis]) or 0) * length % op.source.shape[axis], length


def _parts(depth: int, longest: int) -> list[tuple[int, int]]:
    """Starts and lengths, which are powers of two.

    >>> _parts(576, 512)
    [(0, 512), (512, 64)]
    """
    parts, start = [], 0
    while start < depth:
        parts.append((start, min(longest, 1 << log2(depth - start))))
        start += parts[-1][1]
    return parts


def _cut(program: Program, op: ops.Mma, cuts: list[ops.Extract], parts: list[tuple[int, int]]) -> None:
    loads: dict[tuple[Axis, int], Value] = {}

    def part_of(b: Builder, tile: Value, side: int, start: int, length: int) -> Value:
        axis = _loaded_axis(tile, side)
        assert axis is not None
        if (axis, start) not in loads:
            load = axis.load
            shape = with_side(load.result.shape, axis.number, length)
            numbers = with_side((0,) * len(shape), axis.number, start // length)
            with after(program.blocks[load], load) as beside:
                loads[axis, start] = beside.value(load_of_part(beside, load, numbers, shape), tile.dtype, shape)
        return _reindexed_alike(b, tile, loads[axis, start], side, length)

    with before(program.blocks[op], op) as b:
        total, rank = op.acc, len(op.acc.shape)
        for start, length in parts:
            left, right = part_of(b, op.a, rank - 1, start, length), part_of(b, op.b, rank - 2, start, length)
            sides = None if op.multiplied[:-1] == total.shape else (*op.multiplied[:-1], length)
            (total,) = b.emit(replace(op, a=left, b=right, acc=total, sides=sides), total.type)
    replaced = {op.result: total}
    for cut in cuts:
        with before(program.blocks[cut], cut) as b:
            replaced[cut.result] = part_of(b, cut.source, _cut_side(cut), *_range_of(cut))
    for user in program.body.walk():
        user.substitute(replaced)


def _reindexed_alike(b: Builder, tile: Value, part: Value, side: int, length: int) -> Value:
    """Does to `part` what makes `tile` of the whole load."""
    if not isinstance(op := tile.op, Reindexing):
        return part
    source = _reindexed_alike(b, op.source, part, _source_axis(op, side) or 0, length)
    return b.value(replace(op, source=source), tile.dtype, with_side(tile.shape, side, length))
