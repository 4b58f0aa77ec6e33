"""Rules for the operations of `ir.arith`."""

import math

from tilewright.backends.triton.writer import (
    Writer,
    bitcast,
    cast,
    constant,
    counting,
    literal,
    operand,
    refusal,
    reshape,
    rules,
    type_name,
)
from tilewright.core.dtypes import DType, bool_, float32, float64, tfloat32, uint8, unsigned
from tilewright.core.modes import RoundingMode
from tilewright.ir import numerics
from tilewright.ir.arith import FUNCTIONS, Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.numerics.formats import format_of

_DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)
_INFIX = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_COMMON = {**{name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}, "min": "tl.minimum", "max": "tl.maximum"}
_LIBDEVICE = "pow atan2 exp exp2 expm1 log log2 log1p erf sin cos tan sinh cosh tanh rsqrt"

# A template, or the name of a function.
INTEGER = {
    **_COMMON,
    "neg": "-{}",
    "abs": "tl.abs",
    "mulhi": "high_product",
    "div": "divide",
    "rem": "remainder",
    "mod": "modulo",
    "floordiv": "floor_divide",
    "cdiv": "ceil_divide",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "shl": "shift_left",
    "shr": "shift_right",
}
FLOAT = {
    **_COMMON,
    **{name: f"tl.{name}" for name in ("abs", "fma", "floor", "ceil", "sqrt")},
    **{name: f"libdevice.{name}" for name in _LIBDEVICE.split()},
    "neg": "{} * -1.0",  # Triton's own minus subtracts from zero.
    "div": "{} / {}",
    "rem": "libdevice.fmod",
    "mod": "float_modulo",
    "nan_min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "nan_max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
}
_ROUNDED = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}  # For float32, the plain forms are approximate.


@rules(Constant)
def _constant(op: Constant, w: Writer) -> str:
    return constant(op.value, op.result.dtype, op.result.shape)


@rules(Elementwise)
def _elementwise(op: Elementwise, w: Writer) -> str:
    dtype, args = op.args[0].dtype, w.operands(op.args)
    if dtype.is_float and op.rounding in _DIRECTED:
        raise refusal(f"`{op.function}` with the rounding mode {op.rounding.name}")
    form = (FLOAT if dtype.is_float else INTEGER)[op.function]
    if dtype.is_float and dtype is not float64 and op.rounding not in (RoundingMode.APPROX, RoundingMode.FULL):
        form = _ROUNDED.get(op.function, form)
    if not form.startswith(("{} ", "tl.m")):  # Only these broadcast their operands.
        args = [w[arg] for arg in op.args]

    narrow, flushed = dtype.is_float and dtype.bitwidth < 32, op.flush and dtype is float32
    if narrow or (dtype is bool_ and op.function in ("lt", "le")):
        args = [cast(arg, float32 if narrow else uint8) for arg in args]
    elif flushed:
        args = [f"flush({arg})" for arg in args]
    elif form.startswith("{} ") and len(args) == 2:
        for side, number in reversed(list(enumerate(map(constant_of, op.args)))):
            if number is not None and (text := literal(number, dtype)):
                args[side], args[1 - side] = text, w[op.args[1 - side]]
                break

    text = form.format(*map(operand, args)) if "{" in form else f"{form}({', '.join(args)})"
    if FUNCTIONS[op.function].predicate:
        return text
    return cast(text, dtype) if narrow else f"flush({text})" if flushed else text


@rules(Select)
def _select(op: Select, w: Writer) -> str:
    return f"tl.where({', '.join(w.operands(tuple(op.operands())))})"


@rules(Cast)
def _cast(op: Cast, w: Writer) -> str:
    return converted(w[op.source], op.source.dtype, op.result.dtype, op.rounding)


def converted(x: str, source: DType, target: DType, rounding: RoundingMode | None = None) -> str:
    if source is target:
        return x
    if source.is_float and source is not float64:
        x = f"decode({x}, {_format(source)})" if source.bytes == 1 else cast(x, float32) if source.bytes == 2 else x
        source = float32
    if source is target:
        return x
    if target is bool_:
        return f"{operand(x)} != 0"
    if not target.is_float:
        return _to_integer(x, target, rounding) if source.is_float else cast(x, target)

    mode = RoundingMode.RZ if rounding is RoundingMode.RZI else rounding
    mode = mode if mode in (*_DIRECTED, RoundingMode.RA) else RoundingMode.RN
    if target is float64 and source.bitwidth == 64 and mode in _DIRECTED:
        raise refusal(f"a cast from {source} to float64 with the rounding mode {mode.name}")
    if target is float64 or (target is float32 and mode is RoundingMode.RN):
        return cast(x, target)
    if mode is RoundingMode.RN and target.bytes > 1 and (source is float32 or source.bitwidth <= 16):
        x = x if source is float32 else cast(x, float32)
        return f"round_to_tfloat32({x})" if target is tfloat32 else cast(x, target)

    x = x if source is float64 else f"to_odd({x})" if source.bitwidth == 64 else cast(x, float64)
    spare = 13 if target is tfloat32 else 0
    nan = _code(math.nan, target)
    bits = f'encode({x}, {_format(target)}, {nan}, {format_of(target).saturates}, "{mode.name}")'
    return bitcast(cast(f"{bits} << {spare}" if spare else bits, unsigned(8 * target.bytes)), target)


def _to_integer(x: str, target: DType, rounding: RoundingMode | None) -> str:
    whole = {RoundingMode.RM: "tl.floor", RoundingMode.RP: "tl.ceil", RoundingMode.RN: "libdevice.nearbyint"}
    whole[RoundingMode.RA] = "libdevice.round"
    x = f"{whole[rounding]}({x})" if rounding in whole else x
    return "to_integer({}, {}, {}, {})".format(x, type_name(target), *target.limits)


def _code(number: float, dtype: DType) -> int:
    return int(numerics.bits_of(numerics.constant(number, dtype))) >> (13 if dtype is tfloat32 else 0)


def _format(dtype: DType) -> str:
    """The arguments that describe a format to `encode` and `decode`."""
    form = format_of(dtype)
    sign = (19 if dtype is tfloat32 else dtype.bitwidth) - form.signed
    return f"{form.fraction_bits}, {form.least_exponent}, {_code(form.largest, dtype)}, {sign}"


@rules(Bitcast)
def _bitcast(op: Bitcast, w: Writer) -> str:
    source, target = op.source.dtype, op.result.dtype
    if source.is_pointer or target.is_pointer:
        return cast(w[op.source], target)
    if source.bitwidth == target.bitwidth:
        return bitcast(w[op.source], target)
    narrow, wide = sorted([source.bitwidth, target.bitwidth])
    shape = (min(op.source.size, op.result.size), wide // narrow)
    bits, word = bitcast(w[op.source], unsigned(8 * source.bytes)), unsigned(wide)
    shifts, mask = cast(f"{counting(shape, 1)} * {narrow}", word), (1 << narrow) - 1
    if source.bitwidth == wide:
        parts = w.let("parts", f"({reshape(bits, op.source.shape, (shape[0], 1))} >> {shifts}) & {mask}")
        text = reshape(parts, shape, op.result.shape)
    else:
        parts = w.let("parts", f"({cast(reshape(bits, op.source.shape, shape), word)} & {mask}) << {shifts}")
        text = reshape(f"tl.sum({w.reducible(parts, 1)}, 1)", shape[:1], op.result.shape)
    return bitcast(cast(text, unsigned(8 * target.bytes)), target)
