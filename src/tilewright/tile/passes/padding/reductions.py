"""Keeping the padding out of reductions and scans."""

import math

from tilewright.core.dtypes import bool_, int32
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Elementwise, Select, constant_of
from tilewright.ir.builder import Builder, Number
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type, with_side
from tilewright.tile.ops import Broadcast, Iota, Reduce, Reshape, Scan

_FLOAT_IDENTITIES = {
    "add": -0.0,  # 0.0 would turn a sum of -0.0 into 0.0
    "mul": 1.0,
    "min": math.nan,  # these pass over a NaN, and an infinity would replace a result of NaN
    "max": math.nan,
    "nan_min": math.inf,
    "nan_max": -math.inf,
}
_INTEGER_IDENTITIES = {"add": 0, "mul": 1, "and": -1, "or": 0, "xor": 0}


def leave_out(builder: Builder, op: Reduce | Scan, is_real: Value) -> None:
    """Makes `op` combine only the elements of its sources at which `is_real` holds."""
    identity = exact_identity(op.body)
    if identity is None:
        _carry_flag(op, is_real)
    else:
        (source,) = op.sources
        op.sources = (builder.select(is_real, source, builder.constant(identity, source.dtype, source.shape)),)


def real_source(op: Reduce) -> tuple[Value, int]:
    """The reverse, for a reduction of one tile: that tile without a mask of its padding, and its real side."""
    (source,) = op.sources
    match source.op:
        case Select(mask, kept, filler) if side := _side_below(mask, op.axis):
            identity = exact_identity(op.body)
            if identity is not None and repr(constant_of(filler)) == repr(identity):  # as -0.0 and NaN need
                return kept, side
    return source, source.shape[op.axis]


def _side_below(mask: Value, axis: int) -> int | None:
    """The side in a mask that `Mover.below` has made."""
    line = mask.op.source if isinstance(mask.op, Broadcast) else mask
    if line.shape != with_side((1,) * len(mask.shape), axis, mask.shape[axis]) or not isinstance(line.op, Reshape):
        return None
    match line.op.source.op:
        case Elementwise("lt", (index, bound)) if isinstance(index.op, Iota) and index.dtype is int32:
            side = constant_of(bound)
            return int(side) if side and 0 < side < index.size else None
    return None


def exact_identity(body: Block) -> Number | None:
    """If the body is one well-known function, the number that leaves every bit of its other operand alone."""
    only = body.ops[0]
    if not (isinstance(only, Elementwise) and body.yielded == only.results and set(only.args) == set(body.args)):
        return None
    function, dtype = only.function, only.result.dtype
    if dtype.is_float:
        rounds_down = function == "add" and only.rounding is RoundingMode.RM  # then 0.0 + -0.0 is -0.0
        return 0.0 if rounds_down else _FLOAT_IDENTITIES.get(function)
    if function in ("min", "max"):
        least, greatest = dtype.limits
        return greatest if function == "min" else least
    return _INTEGER_IDENTITIES.get(function)


def _carry_flag(op: Reduce | Scan, is_real: Value) -> None:
    """Adds `is_real` as one more source, and makes the body pass over an operand that is not real.

    A user's identity is not enough. Welford's variance, for one, divides 0 by 0 when both operands are the identity.
    """
    body, count = op.body, len(op.sources)
    earlier, later, combined = body.args[:count], body.args[count:], body.yielded
    has_earlier, has_later = Value(Type(bool_)), Value(Type(bool_))
    body.args = (*earlier, has_earlier, *later, has_later)
    body.ops.pop()

    builder = Builder(body)
    builder.loc = op.loc
    chosen = [
        builder.select(has_later, builder.select(has_earlier, both, second), first)
        for first, second, both in zip(earlier, later, combined)
    ]
    builder.emit(Yield((*chosen, builder.apply("or", has_earlier, has_later))))

    op.sources += (is_real,)
    op.identities += (False,)
    op.results += (Value(Type(bool_, op.results[0].shape), op),)
