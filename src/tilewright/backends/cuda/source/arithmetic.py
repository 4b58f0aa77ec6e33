"""Rules for the elementwise functions, which compute what `ir.numerics.elementwise` does."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.backends.cuda.source.casts import convert
from tilewright.backends.cuda.source.syntax import c_type, literal, signed
from tilewright.backends.cuda.source.vectors import Uniform, Vector
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import DType, bfloat16, bool_, float32, int32
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Elementwise, Select, constant_of
from tilewright.ir.rules import Rules

rules = Rules(__name__)

_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_COMMON = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
}
# `a` and `b` are the first two operands with their signs, and `bits` is their width.
_INTEGER = {
    **_COMMON,
    **_BITWISE,
    "lt": "{a} < {b}",
    "le": "{a} <= {b}",
    "abs": "{a} < 0 ? -{0} : {0}",
    "min": "min({a}, {b})",
    "max": "max({a}, {b})",
    "div": "{a} / {b}",
    "rem": "{a} % {b}",
    "floordiv": "floor_divide({a}, {b})",
    "cdiv": "ceil_divide({a}, {b})",
    "mod": "floor_modulo({a}, {b})",
    "shl": "{1} < {bits} ? {0} << {1} : 0",
    "shr": "{1} < {bits} ? {a} >> {1} : {a} >> {bits} - 1 >> 1",
}
_BY_POWER_OF_TWO = {
    "floordiv": "{a} >> {log}",
    "mod": "{0} & {mask}",
    "cdiv": "({a} >> {log}) + (({0} & {mask}) != 0)",
}
_FLOAT = {**_COMMON, "div": "{0} / {1}", "mod": "float_modulo({0}, {1})"}
_LIBRARY_NAMES = {"abs": "fabs", "rem": "fmod", "min": "fmin", "max": "fmax"}
_ROUNDED = frozenset({"add", "sub", "mul", "div", "fma", "sqrt"})
_DIRECTED = (RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)
_EXTREMES = {"min": "min", "max": "max", "nan_min": "min.NaN", "nan_max": "max.NaN"}
_APPROXIMATE = {
    "div": "div",
    "sqrt": "sqrt",
    "rsqrt": "rsqrt",
    "exp2": "ex2",
    "log2": "lg2",
    "sin": "sin",
    "cos": "cos",
}
# sm_80 has only fma for pairs of bfloat16. The constants are pairs of 1, -1 and -0.
_AS_BFLOAT16_FMA = {
    "add": ("{0}", "0x3f803f80u", "{1}"),
    "sub": ("{1}", "0xbf80bf80u", "{0}"),
    "mul": ("{0}", "{1}", "0x80008000u"),
}
_LOG2_E, _LN_2 = "1.442695041f", "0.693147181f"

# Inlining these into an unrolled loop multiplies the time to compile and gains little.
_LONG = frozenset({"rem", "mod", "pow", "atan2", "sin", "cos", "tan"})
_LONG_IN_FLOAT64 = _LONG | {"exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "sinh", "cosh", "tanh"}
_MOST_INLINED = 8


@rules(Select)
def _select(out: Writer, op: Select) -> Vector:
    condition, *choices = (out[value] for value in op.operands())
    dtype, size = op.result.dtype, max(choice.size for choice in choices)
    if isinstance(condition, Uniform) and out.in_words(dtype, size):
        return out.map_words(dtype, size, lambda a, b: f"{condition.text} ? {a} : {b}", *choices)
    return out.map(dtype, "{} ? {} : {}".format, condition, *choices)


@rules(Elementwise)
def _elementwise(out: Writer, op: Elementwise) -> Vector:
    args, dtype = [out[arg] for arg in op.args], op.args[0].dtype
    size = max(arg.size for arg in args)
    if out.in_words(dtype, size) and (packed := _word_formula(out, op)):
        return out.map_words(dtype, size, packed, *args)
    if op.function in ("min", "max") and dtype is int32 and size > 1:
        return out.map(dtype, f"{op.function}_i32({{}}, {{}})".format, *args)
    if not dtype.is_float:
        return out.map(op.result.dtype, partial(integer_formula, op.function, dtype, constant_of(op.args[-1])), *args)

    half = dtype.bitwidth == 16
    wide = float32 if half else dtype
    formula = partial(float_formula, out, op.function, wide, op.rounding, op.flush and dtype is float32)
    is_long = op.function in (_LONG if wide is float32 else _LONG_IN_FLOAT64)
    if is_long and size > _MOST_INLINED and op.rounding is not RoundingMode.APPROX and not op.flush:
        formula = partial(_call_outlined, out, op.function, wide)
    if op.result.dtype is bool_:
        return out.map(bool_, formula, *(convert(out, arg, wide) for arg in args))
    if _is_exact_division(op, wide) and out.can_group_quotients(size):
        return convert(out, out.quotients(*(convert(out, arg, wide) for arg in args)), dtype)
    result = out.map(wide, formula, *(convert(out, arg, wide) for arg in args))
    directed = op.rounding in _DIRECTED and op.function in _ROUNDED
    return convert(out, result, dtype, op.rounding if directed else None)


def _is_exact_division(op: Elementwise, wide: DType) -> bool:
    """Of float32, to nearest. By a power of two, NVVM makes a multiplication of it."""
    if op.function != "div" or wide is not float32 or op.flush or op.rounding not in (None, RoundingMode.RN):
        return False
    return abs(math.frexp(constant_of(op.args[1]) or 0)[0]) != 0.5


def _word_formula(out: Writer, op: Elementwise) -> Callable[..., str] | None:
    """How to compute on all the elements of a word at once, if that gives the same bits."""
    function, dtype, capability = op.function, op.args[0].dtype, out.target.capability
    if not dtype.is_float:
        template = _BITWISE.get(function) or _packed_integers(function, dtype, constant_of(op.args[-1]))
        return template.format if template else None
    if function in ("neg", "abs"):
        return ("{} ^ 0x80008000" if function == "neg" else "{} & 0x7fff7fff").format
    if function in _EXTREMES and capability >= 80:
        return partial(out.instruction, f"{_EXTREMES[function]}.{dtype.short}x2", "u32", "u32")
    if function in ("add", "sub", "mul") and op.rounding not in _DIRECTED:
        opcode = f"{function}{'.rn' * (op.rounding is not None)}.{dtype.short}x2"
        if dtype is not bfloat16 or capability >= 90:
            return partial(out.instruction, opcode, "u32", "u32")
        if capability >= 80:
            fma = partial(out.instruction, "fma.rn.bf16x2", "u32", "u32")
            return lambda *words: fma(*(each.format(*words) for each in _AS_BFLOAT16_FMA[function]))
    return None


def _packed_integers(function: str, dtype: DType, last: float | None) -> str | None:
    """The template for a whole word. Masks keep shifts and carries from reaching the next element."""
    bits = dtype.bitwidth
    ones, sign = (1 << bits) - 1, 1 << bits - 1

    def each(number: int) -> str:
        return f"{sum((number & ones) << at for at in range(0, 32, bits)):#x}"

    if function in ("shl", "shr") and isinstance(last, int) and 0 <= last < bits:
        if function == "shl":
            return f"{{0}} << {last} & {each(ones << last)}" if bits == 8 else None
        shifted = f"{{0}} >> {last} & {each(ones >> last)}"
        if not dtype.is_signed:
            return shifted
        extended = f"({shifted}) + ({{0}} >> {last} & {each(sign >> last)}) * {(2 << last) - 2}"  # copies of the sign
        return extended if bits == 8 else None
    if function == "add" and bits == 8:
        return f"(({{0}} & {each(~sign)}) + ({{1}} & {each(~sign)})) ^ (({{0}} ^ {{1}}) & {each(sign)})"
    if function == "sub" and bits == 8:
        return f"(({{0}} | {each(sign)}) - ({{1}} & {each(~sign)})) ^ (({{0}} ^ ~{{1}}) & {each(sign)})"
    return None


def integer_formula(function: str, dtype: DType, last: float | None, *args: str) -> str:
    """`last` is the value of the last operand, if that is a constant."""
    bits, known = dtype.bitwidth, -1 if last is None else int(last)
    template = _INTEGER.get(function, "")
    if function in _BY_POWER_OF_TWO and known > 0 and known.bit_count() == 1:
        template = _BY_POWER_OF_TWO[function]
    elif function in ("shl", "shr") and 0 <= known < bits:
        template = "{0} << {1}" if function == "shl" else "{a} >> {1}"
    elif function == "mulhi":
        template = {32: "__umulhi({0}, {1})", 64: "__umul64hi({0}, {1})"}.get(bits, "(u32){0} * {1} >> {bits}")
    elif function == "not" and dtype is bool_:
        template = "!{0}"
    if bits < 32 and function in ("mul", "shl"):  # C++ would compute these in int, which must not overflow.
        args = (f"(u32){args[0]}", args[1])
    a, b = signed(dtype, args[0]), signed(dtype, args[-1])
    mask = literal(known - 1, dtype) if known > 0 else ""
    return template.format(*args, a=a, b=b, bits=bits, log=known.bit_length() - 1, mask=mask)


def float_formula(
    out: Writer, function: str, dtype: DType, rounding: RoundingMode | None, flush: bool, *args: str
) -> str:
    """A function of float32 or float64 operands."""
    single = dtype is float32

    def instruction(opcode: str, *operands: str, ftz: bool = flush) -> str:
        head, nan, _ = opcode.partition(".NaN")
        return out.instruction(f"{head}{'.ftz' * ftz}{nan}.{dtype.short}", dtype.short, dtype.short, *operands)

    if single and (rounding is RoundingMode.APPROX or function == "exp2"):
        if function in _APPROXIMATE:
            return instruction(f"{_APPROXIMATE[function]}.approx", *args)
        if function == "exp":
            return instruction("ex2.approx", f"{args[0]} * {_LOG2_E}")
        if function == "log":
            return f"{instruction('lg2.approx', *args)} * {_LN_2}"
        if function == "tanh":
            return instruction("tanh.approx", f"flushed({args[0]})" if flush else args[0], ftz=False)
    if single and function == "div" and rounding is RoundingMode.FULL:
        return instruction("div.full", *args)
    if function in _ROUNDED and (flush or rounding is RoundingMode.RN or rounding in _DIRECTED):
        if rounding is None and function in ("add", "sub", "mul"):  # ptxas may still fuse these
            return instruction(function, *args)
        return instruction(f"{function}.{rounding.name.lower() if rounding in _DIRECTED else 'rn'}", *args)
    if single and function in _EXTREMES and (out.target.capability >= 80 or "nan" not in function):
        return instruction(_EXTREMES[function], *args)
    if single and function == "rsqrt" and flush:
        return instruction("rsqrt.approx", *args)
    if flush:
        plain = float_formula(out, function, dtype, rounding, False, *(f"flushed({arg})" for arg in args))
        return plain if function in ("eq", "ne", "lt", "le") else f"flushed({plain})"
    if function.startswith("nan_"):
        return "{0} != {0} ? {0} : {1} != {1} ? {1} : f{2}({0}, {1})".format(*args, function[4:])
    if function in _FLOAT:
        return _FLOAT[function].format(*args)
    return f"{_LIBRARY_NAMES.get(function, function)}{'f' * single}({', '.join(args)})"


def _call_outlined(out: Writer, function: str, dtype: DType, *args: str) -> str:
    name, type, letters = f"call_{function}_{dtype.short}", c_type(dtype), "ab"[: len(args)]
    parameters = ", ".join(f"{type} {letter}" for letter in letters)
    body = float_formula(out, function, dtype, None, False, *letters)
    out.helpers[name] = f"static __device__ __noinline__ {type} {name}({parameters}) {{ return {body}; }}"
    return f"{name}({', '.join(args)})"
