"""The operations of `ir.arith`, on vectors."""

import operator
from collections.abc import Callable

from tilewright.backends.cpu import casts, transcendental
from tilewright.backends.cpu.code import Code
from tilewright.backends.cpu.vectors import Vec, mangled
from tilewright.core.dtypes import bool_, float32, float64, int32, uint64
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op


def compute(code: Code, op: Op, *args: Vec) -> Vec:
    """An operation in which each element of the result depends on the same element of the operands."""
    match op:
        case Constant():
            return casts.constant(code, op.value, op.result.dtype)
        case Elementwise():
            return apply(op.function, *args, rounding=op.rounding, flush=op.flush)
        case Select():
            return args[0].where(*args[1:])
        case Cast():
            return casts.cast(args[0], op.result.dtype, op.rounding)
    assert isinstance(op, Bitcast)
    return args[0].view(op.result.dtype)


def apply(function: str, *args: Vec, rounding: RoundingMode | None = None, flush: bool = False) -> Vec:
    dtype = args[0].dtype
    if not dtype.is_float:
        return INTEGER[function](*args)
    adapt = _flushed if flush and dtype is float32 else casts.widen
    args = tuple(map(adapt, args))
    if rounding in _DIRECTIONS and function in _INSTRUCTIONS:
        result = _directed(function, rounding, *args[0].beside(*args[1:]))
    elif rounding is RoundingMode.RN and function in ("add", "sub", "mul"):
        result = args[0].binary(_INSTRUCTIONS[function], args[1])  # never fused
    else:
        result, rounding = FLOAT[function](*args), None
    return result if result.dtype is bool_ else casts.cast(adapt(result), dtype, rounding)


def _flushed(x: Vec) -> Vec:
    return (x.bits() & 0x7F800000).eq(0).where(x.bits() & 0x80000000, x.bits()).view(float32)


_DIRECTIONS = {RoundingMode.RZ: 0, RoundingMode.RN: 1, RoundingMode.RP: 2, RoundingMode.RM: 3}
_NEAREST = _DIRECTIONS.pop(RoundingMode.RN)
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fma": "fma", "sqrt": "sqrt"}


def _directed(function: str, mode: RoundingMode, *args: Vec) -> Vec:
    """Calls a function that does one operation with the processor's rounding mode changed."""
    first = args[0]
    suffix = f"{_INSTRUCTIONS[function]}.{mangled(first.dtype, first.lanes)}"
    name = f"{mode.name}.{suffix}"
    if name not in first.code.module.symbols:
        code = Code(first.code.module, *[(first.dtype, first.lanes)] * len(args))

        def strict(result: str, intrinsic: str, *operands: Vec | str) -> str:
            return code.call_text(result, f"llvm.{intrinsic}", *operands) + " strictfp"

        code.do(strict("void", "set.rounding", code.constant(_DIRECTIONS[mode], int32)))
        terms = 'metadata !"round.dynamic"', 'metadata !"fpexcept.strict"'
        call = strict(first.type, f"experimental.constrained.{suffix}", *code.args, *terms)
        result = code.emit(first.dtype, first.lanes, call)
        code.do(strict("void", "set.rounding", code.constant(_NEAREST, int32)))
        code.finish(name, result, traits="noinline strictfp")
    return first.code.pure(first.dtype, first.lanes, first.code.call_text(first.type, name, *args), *args)


def _divide(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The truncated quotient and its remainder. Nothing traps, and dividing by zero gives zeros."""
    if b.known is not None and b.known > 0:
        quotient = a / b
        return quotient, a - quotient * b
    zero = b.eq(0)
    negates = b.eq(-1) if b.dtype.is_signed else zero
    divisor = (zero | negates).where(1, b)
    if max(a.lanes, b.lanes) > 1 and a.dtype.bitwidth <= 32:  # Only floats have a vector division.
        quotient = (a.to(float64) / divisor.to(float64)).to(a.dtype)
    else:
        quotient = a / divisor
    quotient = zero.where(0, negates.where(-a, quotient))
    return quotient, zero.where(0, a - quotient * b)


def _floored(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Python's `divmod`."""
    quotient, remainder = _divide(a, b)
    over = remainder.ne(0) & ((remainder ^ b) < 0)
    return quotient - over.to(a.dtype), over.where(remainder + b, remainder)


def _ceiling_quotient(a: Vec, b: Vec) -> Vec:
    quotient, remainder = _floored(a, b)
    return quotient + remainder.ne(0).to(a.dtype)


def _high_product(a: Vec, b: Vec) -> Vec:
    if a.dtype.bitwidth < 64:
        return (a.to(uint64) * b.to(uint64) >> a.dtype.bitwidth).to(a.dtype)
    low = 0xFFFFFFFF
    carried = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    middle = (a & low) * (b >> 32) + (carried & low)
    return (a >> 32) * (b >> 32) + (carried >> 32) + (middle >> 32)


def _shift_right(a: Vec, amount: Vec) -> Vec:
    width = a.dtype.bitwidth
    return (amount.bits() < width).where(a >> amount, a >> width - 1 if a.dtype.is_signed else 0)


def _float_modulo(a: Vec, b: Vec) -> Vec:
    remainder = transcendental.by_libm("fmod", a, b)
    moved = ((remainder < 0) ^ (b < 0)).where(remainder + b, remainder)
    return remainder.eq(0).where(remainder.intrinsic("copysign", b), moved)


def _extremum(greatest: bool, keeps_nan: bool) -> Callable[[Vec, Vec], Vec]:
    def choose(a: Vec, b: Vec) -> Vec:
        # Each order of comparing gives its second operand for a tie or a NaN. Merging the two settles zeros.
        x, y = ((p > q if greatest else p < q).where(p, q).bits() for p, q in ((a, b), (b, a)))
        merged = (x & y if greatest else x | y).view(a.dtype)
        if keeps_nan:
            return a.binary("fcmp uno", b).where(float("nan"), merged)
        return b.is_nan().where(a, a.is_nan().where(b, merged))

    return choose


def _intrinsic(name: str) -> Callable[..., Vec]:
    return lambda first, *others: first.intrinsic(name, *others)


_COMMON: dict[str, Callable[..., Vec]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    "eq": Vec.eq,
    "ne": Vec.ne,
}
INTEGER: dict[str, Callable[..., Vec]] = {
    **_COMMON,
    "mulhi": _high_product,
    "div": lambda a, b: _divide(a, b)[0],
    "rem": lambda a, b: _divide(a, b)[1],
    "floordiv": lambda a, b: _floored(a, b)[0],
    "mod": lambda a, b: _floored(a, b)[1],
    "cdiv": _ceiling_quotient,
    "min": Vec.at_most,
    "max": Vec.at_least,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda a, amount: (amount.bits() < a.dtype.bitwidth).where(a << amount, 0),
    "shr": _shift_right,
}
FLOAT: dict[str, Callable[..., Vec]] = {
    **_COMMON,
    **transcendental.FUNCTIONS,
    **{name: _intrinsic(name) for name in ("fma", "floor", "ceil", "sqrt")},
    "div": operator.truediv,
    "rem": lambda a, b: transcendental.by_libm("fmod", a, b),
    "mod": _float_modulo,
    "min": _extremum(greatest=False, keeps_nan=False),
    "max": _extremum(greatest=True, keeps_nan=False),
    "nan_min": _extremum(greatest=False, keeps_nan=True),
    "nan_max": _extremum(greatest=True, keeps_nan=True),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
}
