"""What the operations of `ir.arith` cost for one element in each thread of four warps: one on each scheduler."""

from tilewright.core.dtypes import DType, bfloat16, bool_, float16, float32, float64
from tilewright.core.modes import RoundingMode
from tilewright.gpu.estimate.cards import Card
from tilewright.gpu.estimate.resources import FREE, Cost, Resource
from tilewright.ir.arith import Cast, Elementwise, Select, constant_of
from tilewright.ir.nodes import Op

SIMPLE = Cost.of(arithmetic=1)  # 128 lanes
LOGIC = Cost.of(arithmetic=1, logic=2)  # 64 lanes
SPECIAL = Cost.of(arithmetic=1, special=8)  # 16 lanes
LANES = 128

# The figures below are those of `python -m tilewright.bench.card`, or of a function's nearest kin there.
# The slots that the exact functions of float32 take, of which one or two go to the special function unit.
FLOAT32_SLOTS = {
    **dict.fromkeys(("div", "floordiv"), 17),
    "sqrt": 11,
    "rsqrt": 4,
    **dict.fromkeys(("exp", "expm1"), 9),
    **dict.fromkeys(("log", "log2", "log1p"), 27),
    **dict.fromkeys(("tanh", "sinh", "cosh"), 18),
    "erf": 27,
    **dict.fromkeys(("sin", "cos", "tan"), 28),
    **dict.fromkeys(("pow", "atan2", "rem", "mod"), 46),
}
FLOAT64_FACTOR = 1.4
"""The float64 instructions of such a function, for each slot that it takes in float32."""

DIVISIONS = frozenset({"div", "rem", "floordiv", "cdiv", "mod"})
DIVISION_SLOTS = {False: 18, True: 8}
"""For 32-bit integers, by whether the divisor is a constant."""


def element_cost(op: Op, card: Card) -> Cost:
    match op:
        case Elementwise(_, args) if args[0].dtype.is_float:
            return _float_function(op, args[0].dtype, card)
        case Elementwise(_, args):
            return _integer_function(op) * (3 if args[0].dtype.bitwidth == 64 else 1)
        case Select():
            return LOGIC * (2 if op.result.dtype.bitwidth == 64 else 1)
        case Cast(source):
            return _cast(source.dtype, op.result.dtype)
    return FREE


def is_division(op: Op) -> bool:
    """Whether `op` divides integers by something that is not known in advance."""
    if not isinstance(op, Elementwise) or op.function not in DIVISIONS:
        return False
    return not op.result.dtype.is_float and constant_of(op.args[1]) is None


def _float_function(op: Elementwise, dtype: DType, card: Card) -> Cost:
    function = op.function
    if function in ("neg", "abs"):  # the next instruction applies them to its operand
        return FREE
    if dtype is float64:
        instructions = FLOAT32_SLOTS[function] * FLOAT64_FACTOR if function in FLOAT32_SLOTS else 1
        return SIMPLE * (instructions * LANES / card.float64_lanes)
    if dtype.bitwidth == 16 and function in ("add", "sub", "mul", "min", "max"):  # two at a time
        return SIMPLE * 0.5
    converting = FREE if dtype is float32 else _cast(dtype, float32) * len(op.args) + _cast(float32, dtype)
    return converting + _float32_function(op)


def _float32_function(op: Elementwise) -> Cost:
    function = op.function
    if function in ("add", "sub", "mul", "fma"):
        return SIMPLE
    if function in ("floor", "ceil"):
        return SPECIAL
    if function in ("exp2", "rsqrt") or (op.rounding is RoundingMode.APPROX and function in FLOAT32_SLOTS):
        scaling = 0 if op.flush else 3  # of subnormal numbers
        return SPECIAL + SIMPLE * (scaling + (function in ("exp", "log", "div")))
    if function in FLOAT32_SLOTS:
        return SPECIAL + SIMPLE * (FLOAT32_SLOTS[function] - SPECIAL[Resource.ARITHMETIC])
    return LOGIC


def _integer_function(op: Elementwise) -> Cost:
    if op.function in DIVISIONS:
        divisor = constant_of(op.args[1])
        if divisor is not None and int(divisor).bit_count() == 1:
            return LOGIC
        return SIMPLE * DIVISION_SLOTS[divisor is not None]
    if op.args[0].dtype is bool_:  # most are folded into a comparison
        return LOGIC * 0.5
    if op.args[0].dtype.bitwidth < 32 and op.function in ("and", "or", "xor", "not"):  # a word at a time
        return LOGIC * (op.args[0].dtype.bitwidth / 32)
    return SIMPLE if op.function in ("add", "sub", "mul") else LOGIC


def _cast(source: DType, target: DType) -> Cost:
    if source.is_float and target.is_float:
        if float64 in (source, target):
            return SPECIAL
        widening = FREE if source.bitwidth >= 32 else SIMPLE if source in (float16, bfloat16) else LOGIC * 1.5
        narrowing = FREE if target is float32 else LOGIC * 0.5  # two at a time
        return widening + narrowing
    if not target.is_float:
        return SPECIAL if source.is_float else LOGIC * (source.bitwidth != target.bitwidth)
    # Small integers go through the fraction of a float.
    return (LOGIC + SIMPLE if source.bitwidth <= 16 else LOGIC) + _cast(float32, target)
