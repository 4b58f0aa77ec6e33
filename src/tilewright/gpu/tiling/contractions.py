"""Finds matmuls that are written as a broadcast and a reduction, over any functions: min-plus, or pairwise distances.

    min(acc, min(a[:, :, None] + b[None], axis=1))      becomes      contract a b acc (c, x, y) { min(c, x + y) }

The tile of M x K x N elements then never exists. As for a float32 matmul, each thread keeps a block of the result in
registers, and the operands arrive through a pipeline.
"""

import copy
import math
from dataclasses import dataclass

from tilewright.gpu.analysis.program import Program, Reindexing, commutes, origin
from tilewright.gpu.config import LARGEST_SCRATCH
from tilewright.gpu.instructions import LARGEST_ACCUMULATOR
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.ir.ops import in_place_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Constant, Elementwise, Select
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Shape, Type
from tilewright.tile import ops
from tilewright.tile.contraction import Contract
from tilewright.tile.function import Function
from tilewright.tile.passes.padding.reductions import real_source
from tilewright.tile.passes.shapes import simplify_shapes

SHORTEST_SIDE = 16
"""Of the result. With fewer rows or columns, a thread of a warpgroup would use hardly any element twice."""
SMALLEST_RESULT = 1024
"""Elements: a block of two by four for each thread of a warpgroup."""

NEUTRAL = {"add": -0.0, "min": math.nan, "max": math.nan}
"""The floats that these functions ignore altogether. Their usual identities would hide a -0.0 or a NaN."""


@dataclass(frozen=True)
class Term:
    """What a reduction combines: the result of some elementwise `steps` on two broadcast `operands`, and on scalars."""

    steps: list[Op]
    operands: Values


def find_contractions(function: Function, context: Context) -> None:
    program, has_changed = Program(function), False
    for op in program.all(ops.Reduce):
        if len(op.sources) > 1 or len(op.result.shape) < 3 or not (term := _term(program, op)):
            continue
        if not (axes := _axes(op, *term.operands)):
            continue
        if reason := _obstacle(op, term):
            context.explain(op, f"not blocked as a matmul: {reason}")
        elif context.allows("contractions", op):
            _contract(program, op, term, axes)
            context.explain(op, "blocked in registers, as a matmul is")
            program, has_changed = Program(function), True
    if has_changed:
        simplify_shapes(function.body)
        remove_dead(function.body)


def _term(program: Program, op: ops.Reduce) -> Term | None:
    """None unless the reduction alone uses those steps."""
    steps: set[Op] = set()
    operands: dict[Value, None] = {}
    pending = [real_source(op)[0]]
    while pending:
        match step := pending.pop().op:
            case ops.Broadcast(source) if source.shape:
                operands[source] = None
            case Constant() | ops.Broadcast():
                pass
            case Elementwise() | Cast() | Select():
                pending += step.operands() if step not in steps else ()
                steps.add(step)
            case _:
                return None
    readers = {op, op.sources[0].op, *steps}  # the second may be a mask of the padding
    is_private = all(user in readers for step in steps for user in program.users[step.result])
    if len(operands) != 2 or not is_private:
        return None
    return Term([each for each in program.ops if each in steps], tuple(operands))


@dataclass(frozen=True)
class Axes:
    """The axes of the reduced tile, by what they are to a matmul. `a` is the operand that has the `rows`."""

    a: Value
    b: Value
    batch: Shape
    rows: Shape
    columns: Shape
    depth: Shape


def _axes(op: ops.Reduce, one: Value, other: Value) -> Axes | None:
    """None unless both operands extend along the reduced axis, and each has enough elements to itself."""
    shape = op.result.shape
    kept = [axis for axis, side in enumerate(shape) if side > 1]
    batch = tuple(axis for axis in kept if one.shape[axis] == other.shape[axis] > 1)
    own = {tile: tuple(axis for axis in kept if tile.shape[axis] > 1 and axis not in batch) for tile in (one, other)}
    a, b = sorted(own, key=own.__getitem__)
    sides = [math.prod(shape[axis] for axis in axes) for axes in (batch, own[a], own[b])]
    if math.prod(sides) < op.result.size or not 1 < a.shape[op.axis] == b.shape[op.axis]:
        return None
    if min(sides[1:]) < SHORTEST_SIDE or op.result.size < SMALLEST_RESULT:
        return None
    return Axes(a, b, batch, own[a], own[b], (op.axis,))


def _obstacle(op: ops.Reduce, term: Term) -> str | None:
    a, b = term.operands
    if op.result.dtype.bitwidth < 32 or op.result.dtype.is_pointer:
        return f"it combines {op.result.dtype}, which is too narrow to accumulate in"
    if a.dtype is not b.dtype or a.dtype.bitwidth < 8 or a.dtype.is_pointer:
        return "its two tiles are not of one numeric type"
    if (a.size + b.size) * a.dtype.bytes > LARGEST_SCRATCH or op.result.size > LARGEST_ACCUMULATOR:
        return "its tiles are too large"
    return None


def _contract(program: Program, op: ops.Reduce, term: Term, axes: Axes) -> None:
    """The contraction stands where the reduction did, or where its result is combined with a running total."""
    last, total = _accumulation(program, op) or (op, None)
    _, depth = real_source(op)
    result_axes = axes.batch, axes.rows, axes.columns
    with instead_of(program.blocks[last], last) as b:
        b.loc, dtype, shape = op.loc, op.result.dtype, op.result.shape
        left, right = _unconverted(b, axes.a, axes.b)
        operands = {axes.a: left, axes.b: right}
        start = b.value(ops.Reshape(total), dtype, shape) if total else b.constant(_neutral(op), dtype, shape)
        acc = _grouped(b, start, result_axes)

        def step(acc: Value, *elements: Value) -> Values:
            scalars = {tile: b.cast(element, tile.dtype) for tile, element in zip(operands, elements)}
            known = dict(zip(op.body.args, (acc, _on_scalars(b, term, scalars))))
            b.block.ops += [inner.clone(known) for inner in op.body.ops[:-1]]
            return tuple(known.get(value, value) for value in op.body.yielded)

        contraction = Contract(
            _grouped(b, left, (axes.batch, axes.rows, axes.depth)),
            _grouped(b, right, (axes.batch, axes.depth, axes.columns)),
            acc,
            sides=(*acc.shape, depth) if depth < op.sources[0].shape[op.axis] else None,
            body=b.region(step, Type(dtype), Type(left.dtype), Type(right.dtype)),
        )
        result = _ungrouped(b, b.emit(contraction, acc.type)[0], result_axes, shape)
        b.block.ops.append(in_place_of(last, ops.Reshape(result)))


def _accumulation(program: Program, op: ops.Reduce) -> tuple[Op, Value] | None:
    """The operation that combines the result with another tile by the reduction's own function, and that tile."""
    value, function = op.result, op.body.yielded[0].op
    while len(users := program.users.get(value, [])) == 1 and program.blocks[user := users[0]] is program.blocks[op]:
        if isinstance(user, ops.Reshape):
            value = user.result
            continue
        if not (
            commutes(op) and isinstance(user, Elementwise) and function and user.attributes() == function.attributes()
        ):
            return None
        return next(((user, other) for other in user.args if other is not value), None)
    return None


def _neutral(op: ops.Reduce) -> bool | int | float:
    function = op.body.yielded[0].op
    if op.result.dtype.is_float and commutes(op) and isinstance(function, Elementwise):
        return NEUTRAL.get(function.function, op.identities[0])
    return op.identities[0]


def _unconverted(b: Builder, *tiles: Value) -> Values:
    """The operands before their casts from one narrower float, which can then be read straight from their stages."""
    casts = [cast for tile in tiles if isinstance(cast := origin(tile).op, Cast) and cast.rounding is None]
    dtypes = {cast.source.dtype for cast in casts}
    if len(casts) < len(tiles) or len(dtypes) > 1 or not all(each.is_float and each.bitwidth == 16 for each in dtypes):
        return tiles

    def without_cast(tile: Value) -> Value:
        if not isinstance(tile.op, Reindexing):
            return next(tile.op.operands()) if tile.op else tile
        twin = copy.copy(tile.op)
        twin.source = without_cast(twin.source)
        return b.value(twin, twin.source.dtype, tile.shape)

    return tuple(map(without_cast, tiles))


def _on_scalars(b: Builder, term: Term, elements: dict[Value, Value]) -> Value:
    """The term, given an element of each operand."""
    known: dict[Value, Value] = {}

    def scalar(tile: Value) -> Value:
        match tile.op:
            case Constant(number):
                return b.constant(number, tile.dtype)
            case ops.Broadcast(source):
                return elements.get(source, source)
        return known[tile]

    for step in term.steps:
        twin = copy.copy(step)
        twin.substitute({tile: scalar(tile) for tile in step.operands()})
        known[step.result] = b.value(twin, step.result.dtype)
    return known[term.steps[-1].result]


def _grouped(b: Builder, tile: Value, groups: tuple[Shape, ...]) -> Value:
    """The tile with one axis for each group of its axes, and none for an empty batch."""
    order = [axis for group in groups for axis in group]
    long = sorted(order)
    squeezed = b.value(ops.Reshape(tile), tile.dtype, tuple(tile.shape[axis] for axis in long))
    permuted = b.value(
        ops.Permute(squeezed, tuple(map(long.index, order))), tile.dtype, tuple(tile.shape[i] for i in order)
    )
    sides = tuple(math.prod(tile.shape[axis] for axis in group) for group in groups if group)
    return b.value(ops.Reshape(permuted), tile.dtype, sides)


def _ungrouped(b: Builder, tile: Value, groups: tuple[Shape, ...], shape: Shape) -> Value:
    """The reverse, for a tile that had `shape`, but without its sides of length 1."""
    order = [axis for group in groups for axis in group]
    long = sorted(order)
    split = b.value(ops.Reshape(tile), tile.dtype, tuple(shape[axis] for axis in order))
    return b.value(ops.Permute(split, tuple(map(order.index, long))), tile.dtype, tuple(shape[axis] for axis in long))
