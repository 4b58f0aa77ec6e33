"""PTX's instructions on registers."""

from functools import reduce
from typing import NamedTuple

from tilewright.backends.sim.ptx.lifter import Lifter, number_of, rule
from tilewright.backends.sim.ptx.syntax import Instruction, Unsupported
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, float32, int32, int64, uint8, uint32, uint64
from tilewright.core.modes import RoundingMode
from tilewright.ir.nodes import Value
from tilewright.thread import ops


class Kind(NamedTuple):
    dtype: DType
    count: int = 1  # type: ignore[assignment]


KINDS = {
    **{f"{letter}{bits}": Kind(dtypes.unsigned(bits)) for letter in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": Kind(dtypes.signed(bits)) for bits in (8, 16, 32, 64)},
    **{name: Kind(dtypes.named(name)) for name in ("f16", "bf16", "tf32", "f32", "f64")},
    **{f"{name}x2": Kind(dtypes.named(name), 2) for name in ("f16", "bf16", "e4m3", "e5m2")},
    "pred": Kind(bool_),
}
_ROUNDINGS = {"rn": RoundingMode.RN, "rz": RoundingMode.RZ, "rm": RoundingMode.RM, "rp": RoundingMode.RP}
_RENAMED = {"ex2": "exp2", "lg2": "log2"}
_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def kinds(at: Instruction, *allowed: str) -> list[Kind]:
    """The instruction's types. Any other modifier must be one that the caller deals with."""
    if unknown := set(at.modifiers) - KINDS.keys() - set(" ".join(allowed).split()):
        raise Unsupported(unknown)
    return [KINDS[modifier] for modifier in at.modifiers if modifier in KINDS]


def _inputs(b: Lifter, at: Instruction, *kinds: Kind | DType) -> list[Value]:
    """The operands after the first. The last type counts for all the rest."""
    each = [*kinds, *[kinds[-1]] * len(at.operands)]
    return [
        b.read(at, text, *(kind if isinstance(kind, Kind) else (kind,))) for text, kind in zip(at.operands[1:], each)
    ]


def _give(b: Lifter, at: Instruction, value: Value) -> None:
    b.write(at, at.operands[0], value)


def _clamped(b: Lifter, value: Value, low: float, high: float) -> Value:
    return b.apply("min", b.apply("max", value, low), high)


@rule("mov")
def _move(b: Lifter, at: Instruction) -> None:
    _give(b, at, *_inputs(b, at, *kinds(at)))


@rule("add sub mul mad fma div rem abs neg min max and or xor not rcp sqrt rsqrt ex2 lg2 sin cos tanh")
def _arithmetic(b: Lifter, at: Instruction) -> None:
    (kind,), modifiers = kinds(at, "rn rz rm rp approx full ftz sat lo hi wide NaN relu"), at.modifiers
    name, dtype = _RENAMED.get(at.name, at.name), kind.dtype
    if not dtype.is_float:
        if {"sat", "relu"}.intersection(modifiers):
            raise Unsupported
        return _give(b, at, _product(b, at, dtype) if name in ("mul", "mad") else b.apply(name, *_inputs(b, at, kind)))
    args = [1, *_inputs(b, at, kind)] if name == "rcp" else _inputs(b, at, kind)
    name = f"nan_{name}" if "NaN" in modifiers else {"rcp": "div", "mad": "fma"}.get(name, name)
    rounding = next((_ROUNDINGS[each] for each in modifiers if each in _ROUNDINGS), None)
    if name in ("min", "max") and len(args) == 3:
        args = [b.apply(name, *args[:2]), args[2]]
    result = b.apply(name, *args, rounding=rounding, flush="ftz" in modifiers and dtype is float32)  # type: ignore[arg-type]
    result = _clamped(b, result, 0, 1) if "sat" in modifiers else result
    _give(b, at, b.apply("nan_max", result, 0) if "relu" in modifiers else result)


def _product(b: Lifter, at: Instruction, dtype: DType) -> Value:
    x, y, *_ = _inputs(b, at, dtype)
    if "lo" in at.modifiers:
        product = b.apply("mul", x, y)
    elif dtype.bitwidth < 64:
        wide = (dtypes.signed if dtype.is_signed else dtypes.unsigned)(2 * dtype.bitwidth)
        product = b.apply("mul", b.cast(x, wide), b.cast(y, wide))
        product = product if "wide" in at.modifiers else b.cast(b.apply("shr", product, dtype.bitwidth), dtype)
    else:
        product = b.cast(b.apply("mulhi", b.cast(x, uint64), b.cast(y, uint64)), dtype)
        for factor, other in ((x, y), (y, x)) if dtype.is_signed else ():
            product = b.apply("sub", product, b.apply("and", b.apply("shr", factor, 63), other))
    return b.apply("add", product, b.read(at, at.operands[3], product.dtype)) if at.name == "mad" else product


@rule("dp4a")
def _dot_product(b: Lifter, at: Instruction) -> None:
    factors = [
        b.cast(b.read(at, text, dtypes.int8 if kind.dtype.is_signed else uint8, 4), int32)
        for text, kind in zip(at.operands[1:3], kinds(at))
    ]
    products, total = b.apply("mul", *factors), b.read(at, at.operands[3], int32)
    _give(b, at, reduce(lambda sum, n: b.apply("add", sum, b.value(ops.Pick(products, n, ()), int32)), range(4), total))


@rule("copysign")
def _copy_sign(b: Lifter, at: Instruction) -> None:
    (kind,) = kinds(at)
    _give(b, at, _with_sign(b, *_inputs(b, at, kind)))


def _with_sign(b: Lifter, model: Value, value: Value) -> Value:
    bits, sign = dtypes.unsigned(value.dtype.bitwidth), 1 << value.dtype.bitwidth - 1
    magnitude = b.apply("and", b.bitcast(value, bits), sign - 1)
    return b.bitcast(b.apply("or", magnitude, b.apply("and", b.bitcast(model, bits), sign)), value.dtype)


# ---- Comparing and choosing


@rule("setp")
def _compare(b: Lifter, at: Instruction) -> None:
    relation = _RELATIONS.get(at.modifiers[0], at.modifiers[0])
    (kind,) = kinds(at, at.modifiers[0], "and or xor ftz")
    x, y, *other = _inputs(b, at, kind.dtype, kind.dtype, bool_)
    if kind.count > 1:
        raise Unsupported
    unordered = b.apply("or", b.apply("ne", x, x), b.apply("ne", y, y))
    if relation in ("nan", "num"):
        holds = unordered if relation == "nan" else b.apply("not", unordered)
    else:
        name, flush = relation[:2], "ftz" in at.modifiers
        holds = b.apply(name.replace("g", "l"), *((y, x) if name[0] == "g" else (x, y)), flush=flush)
        holds = b.select(unordered, b.constant(relation.endswith("u"), bool_), holds)
    for text, value in zip(at.operands[0].split("|"), (holds, b.apply("not", holds))):
        b.write(at, text, b.apply(at.modifiers[1], value, *other) if other else value)


@rule("selp")
def _select(b: Lifter, at: Instruction) -> None:
    (kind,) = kinds(at)
    x, y, condition = _inputs(b, at, kind, kind, bool_)
    _give(b, at, b.select(condition, x, y))


# ---- Conversions


@rule("cvt")
def _convert(b: Lifter, at: Instruction) -> None:
    to, source = kinds(at, "rn rz rm rp rna rni rzi rmi rpi ftz sat satfinite relu")
    mode = next((each for each in at.modifiers if each[:2] in _ROUNDINGS), "")
    rounding = RoundingMode.RA if mode == "rna" else _ROUNDINGS.get(mode[:2])
    parts = _inputs(b, at, source)[::-1]
    value = parts[0] if len(parts) == 1 else b.value(ops.Concat(tuple(parts)), source.dtype, (2,))
    if "ftz" in at.modifiers and source.dtype is float32:
        value = b.apply("mul", value, 1, flush=True)
    if "relu" in at.modifiers:
        value = b.apply("nan_max", value, 0)
    if "satfinite" in at.modifiers and to.dtype.bitwidth > 8:
        raise Unsupported
    if "sat" in at.modifiers and not (source.dtype.is_float or to.dtype.is_float):
        (low, high), (least, most) = to.dtype.limits, source.dtype.limits
        value = _clamped(b, value, max(low, least), min(high, most))
    if mode.endswith("i") and to.dtype.is_float:
        whole = _with_sign(b, value, b.cast(b.cast(value, int64, rounding), value.dtype))
        value, rounding = b.select(b.apply("lt", b.apply("abs", value), 2.0**52), whole, value), None
    value = b.cast(value, to.dtype, rounding)
    _give(b, at, _clamped(b, value, 0, 1) if "sat" in at.modifiers and to.dtype.is_float else value)


# ---- Bits


def _shifted(b: Lifter, name: str, value: Value, amount: Value) -> Value:
    return b.apply(name, value, b.cast(b.apply("min", amount, value.dtype.bitwidth), value.dtype))


def _ones(b: Lifter, dtype: DType, start: Value, count: Value) -> Value:
    return _shifted(b, "shl", b.apply("sub", _shifted(b, "shl", b.constant(1, dtype), count), 1), start)


@rule("shl shr")
def _shift(b: Lifter, at: Instruction) -> None:
    _give(b, at, _shifted(b, at.name, *_inputs(b, at, *kinds(at), uint32)))


def _joined(b: Lifter, low: Value, high: Value) -> Value:
    return b.apply("or", b.cast(low, uint64), b.apply("shl", b.cast(high, uint64), 32))


def _limited(b: Lifter, at: Instruction, amount: Value) -> Value:
    return b.apply("min", amount, 32) if "clamp" in at.modifiers else b.apply("and", amount, 31)


@rule("shf")
def _funnel_shift(b: Lifter, at: Instruction) -> None:
    low, high, amount = _inputs(b, at, *kinds(at, "l r clamp wrap"))
    amount = _limited(b, at, amount)
    amount = b.apply("sub", 32, amount) if "l" in at.modifiers else amount
    _give(b, at, b.cast(_shifted(b, "shr", _joined(b, low, high), amount), uint32))


@rule("bmsk")
def _bit_mask(b: Lifter, at: Instruction) -> None:
    _give(b, at, _ones(b, uint32, *(_limited(b, at, each) for each in _inputs(b, at, *kinds(at, "clamp wrap")))))


@rule("bfe")
def _extract_field(b: Lifter, at: Instruction) -> None:
    value, *place = _inputs(b, at, *kinds(at), uint32)
    (start, length), width = (b.apply("and", each, 255) for each in place), value.dtype.bitwidth
    spare = b.apply("sub", width, b.apply("min", length, width))
    field = _shifted(b, "shr", _shifted(b, "shl", _shifted(b, "shr", value, start), spare), spare)
    _give(b, at, field)


@rule("bfi")
def _insert_field(b: Lifter, at: Instruction) -> None:
    (kind,) = kinds(at)
    field, into, *place = _inputs(b, at, kind, kind, uint32)
    start, length = (b.apply("and", each, 255) for each in place)
    change = b.apply("xor", into, _shifted(b, "shl", field, start))
    _give(b, at, b.apply("xor", into, b.apply("and", change, _ones(b, kind.dtype, start, length))))


def _alternating(width: int) -> list[tuple[int, int]]:
    """Each power of two below the width, with the mask of every other run of that many bits."""
    return [(1 << n, ((1 << width) - 1) // ((1 << (1 << n)) + 1)) for n in range(width.bit_length() - 1)]


def population(b: Lifter, value: Value) -> Value:
    for run, mask in _alternating(value.dtype.bitwidth):
        value = b.apply("add", b.apply("and", value, mask), b.apply("and", b.apply("shr", value, run), mask))
    return b.cast(value, uint32)


@rule("popc clz bfind brev")
def _count_bits(b: Lifter, at: Instruction) -> None:
    (value,) = _inputs(b, at, *kinds(at, "shiftamt"))
    width = value.dtype.bitwidth
    if value.dtype.is_signed:  # bfind looks for the first bit that is not the sign
        value = b.cast(b.apply("xor", value, b.apply("shr", value, width - 1)), dtypes.unsigned(width))
    for run, mask in _alternating(width) if at.name != "popc" else ():
        upper = b.apply("shr", value, run)
        if at.name == "brev":
            value = b.apply("or", b.apply("and", upper, mask), b.apply("shl", b.apply("and", value, mask), run))
        else:
            value = b.apply("or", value, upper)
    result = value if at.name == "brev" else population(b, value)
    if at.name == "clz":
        result = b.apply("sub", width, result)
    elif at.name == "bfind":
        found = b.apply("sub", width, result) if "shiftamt" in at.modifiers else b.apply("sub", result, 1)
        result = b.select(b.apply("eq", result, 0), b.constant(-1, uint32), found)
    _give(b, at, result)


@rule("prmt")
def _permute_bytes(b: Lifter, at: Instruction) -> None:
    low, high, selectors = _inputs(b, at, *kinds(at))
    both, octets = _joined(b, low, high), []
    for place in range(4):
        selector = b.apply("shr", selectors, 4 * place)
        octet = b.cast(_shifted(b, "shr", both, b.apply("mul", b.apply("and", selector, 7), 8)), dtypes.int8)
        octets.append(b.select(b.cast(b.apply("and", selector, 8), bool_), b.apply("shr", octet, 7), octet))
    _give(b, at, b.value(ops.Concat(tuple(octets)), dtypes.int8, (4,)))


@rule("lop3")
def _three_way_logic(b: Lifter, at: Instruction) -> None:
    *args, _ = _inputs(b, at, *kinds(at))
    if not isinstance(table := number_of(at.operands[4]), int):
        raise Unsupported
    result = b.constant(0, uint32)
    for row in (row for row in range(8) if table >> row & 1):
        literals = [arg if row & 4 >> n else b.apply("not", arg) for n, arg in enumerate(args)]
        result = b.apply("or", result, reduce(lambda x, y: b.apply("and", x, y), literals))
    _give(b, at, result)
