"""Tile IR's arithmetic and conversions."""

from tilewright.backends.tileir.bytecode.model import Node
from tilewright.backends.tileir.reader.lifter import Lifter, RuleTable, type_of
from tilewright.core.dtypes import bool_, float32, float64, unsigned
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import Bitcast
from tilewright.ir.nodes import Value
from tilewright.tile.ops import Broadcast, Mma, Reshape

rules = RuleTable()

_FLOAT = {
    **{f"{name}f": name for name in ("add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max")},
    **{name: name for name in ("fma", "atan2", "floor", "ceil", "sqrt", "rsqrt", "exp", "exp2", "log", "log2")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "fpowf": "pow",
}
_INTEGER = ("add", "sub", "mul", "neg", "abs", "min", "max", "rem", "shl", "shr", "div", "mulhi")
_DIVISIONS = {"negative_inf": "floordiv", "positive_inf": "cdiv"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_OPPOSITE = {"eq": "ne", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _operands(lift: Lifter, node: Node) -> list[Value]:
    return [lift.tile(node[name]) for name in "abc" if node[name]]


def _rounding(node: Node) -> RoundingMode | None:
    """Tile IR never fuses a product with a sum, but writes its usual rounding out, as we do not."""
    usual = (None, "nearest_even", "nearest_int_to_zero", "full")
    return None if node["rounding"] in usual else RoundingMode(node["rounding"])


@rules(*_FLOAT)
def _float(lift: Lifter, node: Node) -> Value:
    function = ("nan_" if node["nan"] else "") + _FLOAT[node.name]
    rounding = _rounding(node) or (RoundingMode.RN if function == "mul" else None)
    return lift.apply(function, *_operands(lift, node), rounding=rounding, flush=bool(node["flush"]))


@rules("fpowi")
def _integer_power(lift: Lifter, node: Node) -> Value:
    """The sign comes from the exponent itself, which a float may not hold exactly."""
    base, exponent = _operands(lift, node)
    exponent, dtype = lift.signed_as(exponent, None), float64 if base.dtype is float64 else float32
    wide = lift.cast(base, dtype)
    size = lift.apply("pow", lift.apply("abs", wide), lift.cast(exponent, dtype))
    negative = lift.apply("lt", lift.apply("min", wide, lift.apply("div", 1.0, wide)), 0.0)
    flips = lift.apply("and", negative, lift.truncated(exponent, bool_))
    return lift.cast(lift.select(flips, lift.apply("neg", size), size), base.dtype)


@rules(*(f"{name}i" for name in _INTEGER))
def _integer(lift: Lifter, node: Node) -> Value:
    function = _DIVISIONS.get(node["rounding"], node.name[:-1])
    sign = "unsigned" if function == "mulhi" else node["sign"]
    result = lift.apply(function, *(lift.signed_as(value, sign) for value in _operands(lift, node)))
    return lift.truncated(result, type_of(node.results[0]).dtype)


@rules("andi", "ori", "xori")
def _bitwise(lift: Lifter, node: Node) -> Value:
    return lift.apply(node.name[:-1], *_operands(lift, node))


def _compare(lift: Lifter, predicate: str, a: Value, b: Value) -> Value:
    return lift.apply(_MIRRORED[predicate], b, a) if predicate in _MIRRORED else lift.apply(predicate, a, b)


@rules("cmpi")
def _compare_integers(lift: Lifter, node: Node) -> Value:
    return _compare(lift, node["predicate"], *(lift.signed_as(v, node["sign"]) for v in _operands(lift, node)))


@rules("cmpf")
def _compare_floats(lift: Lifter, node: Node) -> Value:
    (a, b), predicate = _operands(lift, node), node["predicate"]
    ordered = node["ordering"] == "ordered"
    if ordered != (predicate == "ne"):
        return _compare(lift, predicate, a, b)
    if predicate in ("eq", "ne"):
        apart = lift.apply("or", lift.apply("lt", a, b), lift.apply("lt", b, a))
        return apart if ordered else lift.apply("not", apart)
    return lift.apply("not", _compare(lift, _OPPOSITE[predicate], a, b))


@rules("exti", "itof")
def _widen(lift: Lifter, node: Node) -> Value:
    source = lift.signed_as(lift.tile(node["a"]), node["sign"])
    return lift.cast(source, type_of(node.results[0]).dtype, _rounding(node))


@rules("trunci")
def _truncate(lift: Lifter, node: Node) -> Value:
    return lift.truncated(lift.tile(node["a"]), type_of(node.results[0]).dtype)


@rules("ftof", "ftoi")
def _from_float(lift: Lifter, node: Node) -> Value:
    source, dtype = lift.tile(node["a"]), type_of(node.results[0]).dtype
    if dtype is bool_:
        return lift.cast(source, bool_)
    target = unsigned(dtype.bitwidth) if node["sign"] == "unsigned" else dtype
    return lift.cast(lift.cast(source, target, _rounding(node)), dtype)


@rules("bitcast", "pack", "unpack")
def _bitcast(lift: Lifter, node: Node) -> Value:
    return lift.emit(Bitcast(lift.tile(node["a"])), type_of(node.results[0]))[0]


@rules("mmaf", "mmai")
def _mma(lift: Lifter, node: Node) -> Value:
    a, b, acc = _operands(lift, node)
    if node.name == "mmai":
        a, b = lift.signed_as(a, node["a_sign"]), lift.signed_as(b, node["b_sign"])
    return lift.emit(Mma(a, b, acc, bool(node["fast"])), acc.type)[0]


@rules("mmaf_scaled")
def _scaled_mma(lift: Lifter, node: Node) -> Value:
    def scaled(tile: Value, scales: Value, axis: int) -> Value:
        before, after = scales.shape[: axis + 1], scales.shape[axis + 1 :]
        factors = lift.value(Reshape(lift.cast(scales, float32)), float32, (*before, 1, *after))
        factors = lift.value(Broadcast(factors), float32, (*before, tile.size // scales.size, *after))
        return lift.apply("mul", lift.cast(tile, float32), lift.value(Reshape(factors), float32, tile.shape))

    a, b, acc = _operands(lift, node)
    rank = len(acc.shape)
    a, b = scaled(a, lift.tile(node["a_scale"]), rank - 1), scaled(b, lift.tile(node["b_scale"]), rank - 2)
    return lift.emit(Mma(a, b, acc), acc.type)[0]
