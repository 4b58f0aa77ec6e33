"""The adjoints of arithmetic, of changes of shape and of matmuls."""

import math

from tilewright.autograd.analysis.activity import is_uniform
from tilewright.autograd.emitter import Emitter, with_side
from tilewright.autograd.ops import Custom, Known
from tilewright.autograd.reverse.functions import DERIVATIVES, NEVER_MULTIPLY, Term
from tilewright.autograd.reverse.sweep import Sweep, rule
from tilewright.autograd.structure import applies, refusal
from tilewright.core.dtypes import bfloat16, int32
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.nodes import Value
from tilewright.tile.ops import Broadcast, Cat, Extract, Insert, Iota, Mma, Permute, Reshape, Take

_MOST_COMPARISONS = 1 << 14
"""The size of the tile of comparisons by which an arbitrary Take is inverted, a part at a time."""


@rule(Elementwise)
def _elementwise(sweep: Sweep, op: Elementwise) -> None:
    if op.function not in DERIVATIVES:
        raise refusal(f"`{op.function}`", "give the helper that uses it a ct.autograd.custom_gradient", op.loc)
    division = op.rounding if op.rounding in (RoundingMode.APPROX, RoundingMode.FULL) else None
    values = [sweep.cotangent(op.result), *map(sweep.wide, (op.result, *op.args))]
    g, *terms = (Term(sweep.emitter, value, division) for value in values)
    for position, contribution in enumerate(DERIVATIVES[op.function](g, *terms)):
        if _needs_guard(sweep, op, position):
            contribution = g.equals(0.0).choose(0.0, contribution)
        sweep.add(op.args[position], contribution.value)


def _needs_guard(sweep: Sweep, op: Elementwise, position: int) -> bool:
    context = sweep.context
    if op.function in NEVER_MULTIPLY or op.result not in context.masked:
        return False
    if op.function == "mul":
        return op.args[1 - position] in context.wild
    if op.function == "div" and position == 0:
        return not is_uniform(op.args[1])
    return op.result in context.wild


@rule(Select)
def _select(sweep: Sweep, op: Select) -> None:
    g, condition, emitter = sweep.cotangent(op.result), sweep[op.condition], sweep.emitter
    is_redundant = op in sweep.context.vanishing
    sweep.add(op.if_true, g if is_redundant else emitter.where(condition, g, 0.0))
    sweep.add(op.if_false, g if is_redundant else emitter.where(condition, 0.0, g))


@rule(Cast, Known)
def _copy(sweep: Sweep, op: Cast | Known) -> None:
    """Rounding counts as the identity, as in PyTorch."""
    sweep.add(op.source, sweep.cotangent(op.result))


@rule(Custom)
def _custom(sweep: Sweep, op: Custom) -> None:
    cotangents = [sweep.emitter.cast(sweep.cotangent(result), result.dtype) for result in op.results]
    inner = sweep.nested(zip(op.rule.args, cotangents))
    inner.replay(op.rule)
    for value, gradient in zip(op.inputs, op.rule.yielded):
        sweep.add(value, inner[gradient])


@rule(Mma)
def _matmul(sweep: Sweep, op: Mma) -> None:
    """The cotangent is rounded to the operands' type, so that the backward matmuls run as the forward one does."""
    emitter, g = sweep.emitter, sweep.cotangent(op.result)
    dtype = bfloat16 if op.a.dtype.bitwidth < 16 else op.a.dtype  # fp8 has too few digits for a gradient
    rounded = emitter.cast(g, dtype)

    def transposed(operand: Value) -> Value:
        value = emitter.cast(sweep[operand], dtype)
        if op.result in sweep.context.masked and operand in sweep.context.wild:
            is_finite = emitter.apply("lt", emitter.apply("abs", emitter.cast(value, g.dtype)), math.inf)
            value = emitter.where(is_finite, value, 0.0)
        return emitter.transpose(value)

    sweep.add(op.acc, g)
    sweep.add(op.a, emitter.matmul(rounded, transposed(op.b), g.dtype))
    sweep.add(op.b, emitter.matmul(transposed(op.a), rounded, g.dtype))


# ---- Shapes


@rule(Reshape)
def _reshape(sweep: Sweep, op: Reshape) -> None:
    sweep.add(op.source, sweep.emitter.reshape(sweep.cotangent(op.result), op.source.shape))


@rule(Broadcast)
def _broadcast(sweep: Sweep, op: Broadcast) -> None:
    sweep.add(op.source, sweep.emitter.sum_to(sweep.cotangent(op.result), op.source.shape))


@rule(Permute)
def _permute(sweep: Sweep, op: Permute) -> None:
    inverse = [op.axes.index(axis) for axis in range(len(op.axes))]
    sweep.add(op.source, sweep.emitter.permute(sweep.cotangent(op.result), inverse))


@rule(Cat)
def _cat(sweep: Sweep, op: Cat) -> None:
    emitter, g = sweep.emitter, sweep.cotangent(op.result)
    for part, start in ((op.first, 0), (op.second, op.first.shape[op.axis])):
        number, remainder = divmod(start, part.shape[op.axis])
        if remainder:
            piece = Take(g, emitter.apply("add", emitter.positions(part.shape, op.axis), start), op.axis)
            sweep.add(part, emitter.value(piece, g.dtype, part.shape))
        else:
            index = emitter.integers(with_side((0,) * len(part.shape), op.axis, number))
            sweep.add(part, emitter.value(Extract(g, index), g.dtype, part.shape))


@rule(Extract)
def _extract(sweep: Sweep, op: Extract) -> None:
    g, index = sweep.cotangent(op.result), tuple(map(sweep.__getitem__, op.index))
    sweep.add(op.source, sweep.emitter.value(Insert(sweep.zeros(op.source), index, g), g.dtype, op.source.shape))


@rule(Insert)
def _insert(sweep: Sweep, op: Insert) -> None:
    g, index = sweep.cotangent(op.result), tuple(map(sweep.__getitem__, op.index))
    sweep.add(op.part, sweep.emitter.value(Extract(g, index), g.dtype, op.part.shape))
    sweep.add(op.source, sweep.emitter.value(Insert(g, index, sweep.zeros(op.part)), g.dtype, g.shape))


@rule(Take)
def _take(sweep: Sweep, op: Take) -> None:
    emitter, g = sweep.emitter, sweep.cotangent(op.result)
    if inverse := _inverse_permutation(sweep, op):
        sweep.add(op.source, emitter.value(Take(g, inverse, op.axis), g.dtype, g.shape))
    else:
        sweep.add(op.source, _scattered(emitter, g, sweep[op.indices], op.axis, op.source.shape[op.axis]))


def _unbroadcast(value: Value) -> Value:
    return _unbroadcast(value.op.source) if isinstance(value.op, Broadcast) else value


def _inverse_permutation(sweep: Sweep, op: Take) -> Value | None:
    """The indices that undo a flip or a rotation."""
    shape, indices = op.result.shape, _unbroadcast(op.indices)
    side = shape[op.axis]

    def is_position(value: Value) -> bool:
        line = value.op.source if isinstance(value.op, Reshape) else value
        return isinstance(line.op, Iota) and value.shape == with_side((1,) * len(shape), op.axis, side)

    def is_number(value: Value) -> bool:
        return constant_of(value) is not None or _unbroadcast(value).size == 1

    operands = applies(indices, "add", "sub", "xor")
    if shape != op.source.shape or not operands:
        return None
    if applies(indices, "sub") and is_number(operands[0]) and is_position(operands[1]):
        return sweep[op.indices]
    if not (is_position(operands[0]) and is_number(operands[1])):
        return None
    if applies(indices, "xor"):
        return sweep[op.indices] if side & (side - 1) == 0 else None
    emitter = sweep.emitter
    undone = emitter.apply("sub" if applies(indices, "add") else "add", sweep[operands[0]], sweep[operands[1]])
    return emitter.broadcast(undone, shape)


def _scattered(emitter: Emitter, g: Value, indices: Value, axis: int, side: int) -> Value:
    """For each position up to `side`, the sum of the elements of `g` whose index is that position."""
    count, shape = g.shape[axis], with_side(g.shape, axis, side)
    room = max(_MOST_COMPARISONS // math.prod(shape), 1)
    run = max(length for length in range(1, min(room, count) + 1) if count % length == 0)
    part, column = with_side(g.shape, axis, run), (*g.shape[:axis], run, 1, *g.shape[axis + 1 :])
    pairs = with_side(column, axis + 1, side)
    indices = emitter.apply("mod", indices, side)

    def add_part(number: Value, total: Value) -> list[Value]:
        at = [number if each == axis else emitter.constant(0, int32) for each in range(len(shape))]
        terms, targets = (
            emitter.broadcast(emitter.reshape(emitter.value(Extract(tile, tuple(at)), tile.dtype, part), column), pairs)
            for tile in (g, indices)
        )
        hits = emitter.where(emitter.apply("eq", targets, emitter.positions(pairs, axis + 1)), terms, 0.0)
        return [emitter.apply("add", total, emitter.reshape(emitter.sum(hits, axis), shape))]

    start, stop, step = emitter.integers((0, count // run, 1))
    return emitter.for_(start, stop, step, [emitter.constant(0, g.dtype, shape)], add_part)[0]
