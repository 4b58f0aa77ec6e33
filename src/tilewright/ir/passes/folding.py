"""Constant folding, and identities that hold bit for bit."""

import math

import numpy as np

from tilewright.core.dtypes import DType, bfloat16, bool_, float16, float32, float64
from tilewright.ir import numerics
from tilewright.ir.arith import FUNCTIONS, Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Type

_DIVISIONS = ("div", "rem", "mod", "floordiv", "cdiv")
_RIGHT_IDENTITY = {
    **dict.fromkeys(("add", "sub", "or", "xor", "shl", "shr"), 0),
    **dict.fromkeys(("mul", "div", "floordiv", "cdiv"), 1),
}
_FLOAT_RIGHT_IDENTITY = {"add": "-0.0", "sub": "0.0", "mul": "1.0", "div": "1.0"}
_GIVES_ZERO = {"mul": 0, "mulhi": 0, "and": 0, "rem": 1, "mod": 1}
_WITH_ITSELF = {"sub": 0, "xor": 0, "eq": 1, "le": 1, "ne": 0, "lt": 0}


def fold(block: Block) -> None:
    """Evaluates what is constant, and removes operations and control flow that change nothing."""
    Folder(block).run()


def _element(value: Value) -> numerics.Array:
    assert isinstance(value.op, Constant)
    return numerics.constant(value.op.value, value.dtype)


def _same(a: Value, b: Value) -> bool:
    return a is b or (isinstance(a.op, Constant) and repr(a.op.value) == repr(constant_of(b)))


def _holds_all(wide: DType, narrow: DType) -> bool:
    """Whether a cast to `wide` and back changes nothing."""
    if narrow.is_integer or narrow is bool_:
        return wide.is_integer and wide.bitwidth >= narrow.bitwidth
    return narrow in (float16, bfloat16, float32) and wide in (float32, float64)


def _negated(value: Value) -> Value | None:
    return value.op.args[0] if isinstance(value.op, Elementwise) and value.op.function == "not" else None


class Folder(Rewriter):
    def fill(self, op: Op, number: bool | int | float) -> Value:
        return self.constant(number, op.result.dtype, op.result.shape)

    def forward(self, op: Op, value: Value) -> Value | None:
        """`value` in place of the result, unless it is a scalar that stands for a vector."""
        if value.type == op.result.type:
            return value
        return self.fill(op, value.op.value) if isinstance(value.op, Constant) else None

    def widen(self, values: Values, models: Values) -> Values:
        """The values with the models' types. A selection repeats a scalar that stands for a vector."""
        return tuple(
            value
            if value.type == model.type
            else self.emit(Select(self.constant(True, bool_), value, value), model.type)[0]
            for value, model in zip(values, models, strict=True)
        )

    # ---- Arithmetic

    def rewrite_Elementwise(self, op: Elementwise) -> Replacement:
        known = [constant_of(arg) for arg in op.args]
        dtype = op.args[0].dtype
        if None not in known:
            if op.function in _DIVISIONS and known[1] == 0 and not dtype.is_float:
                return None
            elements = [_element(arg) for arg in op.args]
            number = numerics.elementwise(op.function, elements, dtype, op.rounding, op.flush).item()
            return None if math.isnan(number) else self.fill(op, number)
        if len(op.args) == 1:
            inner = op.function == "not" and _negated(op.args[0])
            return self.forward(op, inner) if inner else None
        left, right = op.args[:2]
        if known[0] is not None and FUNCTIONS[op.function].commutative:
            left, right = right, left
        if not dtype.is_float:
            return self.integer_identity(op, left, right)
        neutral = repr(constant_of(right)) == _FLOAT_RIGHT_IDENTITY.get(op.function)
        return self.forward(op, left) if neutral and not (op.rounding or op.flush) else None

    def integer_identity(self, op: Elementwise, left: Value, right: Value) -> Replacement:
        function, number = op.function, constant_of(right)
        if left is right:
            if function in ("and", "or", "min", "max"):
                return self.forward(op, left)
            return self.fill(op, _WITH_ITSELF[function]) if function in _WITH_ITSELF else None
        if number is None:
            return None
        if number == _RIGHT_IDENTITY.get(function):
            return self.forward(op, left)
        if number == _GIVES_ZERO.get(function):
            return self.fill(op, 0)
        if function in ("and", "or") and number == (left.dtype is bool_ or left.dtype.wrap(-1)):
            return self.forward(op, left if function == "and" else right)
        return None

    def rewrite_Select(self, op: Select) -> Replacement:
        condition, if_true, if_false = op.condition, op.if_true, op.if_false
        if isinstance(condition.op, Constant):
            return self.forward(op, if_true if condition.op.value else if_false)
        if _same(if_true, if_false):
            return self.forward(op, if_true)
        if op.result.dtype is bool_:
            if if_false is condition or constant_of(if_false) is False:
                return self.emit(Elementwise("and", (condition, if_true)), op.result.type)
            if if_true is condition or constant_of(if_true) is True:
                return self.emit(Elementwise("or", (condition, if_false)), op.result.type)
        if opposite := _negated(condition):
            return self.emit(Select(opposite, if_false, if_true), op.result.type)
        return None

    def rewrite_Cast(self, op: Cast) -> Replacement:
        source, dtype = op.source, op.result.dtype
        if source.dtype is dtype:
            return self.forward(op, source)
        if isinstance(source.op, Constant):
            element = numerics.cast(_element(source), source.dtype, dtype, op.rounding)
            return self.fill(op, numerics.number_of(element, dtype))
        if isinstance(source.op, Cast) and source.op.source.dtype is dtype and _holds_all(source.dtype, dtype):
            return self.forward(op, source.op.source)
        return None

    def rewrite_Bitcast(self, op: Bitcast) -> Replacement:
        source, result = op.source, op.result
        if source.dtype is result.dtype:
            return self.forward(op, source)
        if isinstance(source.op, Constant) and not result.dtype.is_pointer:
            return self.reinterpret(op)
        if isinstance(source.op, Bitcast) and _reinterprets(source.op.source.type, result.type):
            return self.emit(Bitcast(source.op.source), result.type)
        return None

    def reinterpret(self, op: Bitcast) -> Replacement:
        """The bits of a constant, if one constant of the new type has just those."""
        old, new = op.source.dtype, op.result.dtype
        elements = np.full(max(new.bitwidth // old.bitwidth, 1), _element(op.source))
        recast = numerics.bitcast(elements, old, new)
        number = numerics.number_of(recast[:1], new)
        exact = numerics.bits_of(numerics.constant(number, new)) == numerics.bits_of(recast)
        has_nan = math.isnan(number) or math.isnan(numerics.number_of(elements[:1], old))
        return self.fill(op, number) if exact.all() and not has_nan else None

    # ---- Control flow

    def rewrite_If(self, op: If) -> Replacement:
        if isinstance(op.condition.op, Constant):
            return self.widen(self.inline(op.then if op.condition.op.value else op.otherwise), op.results)
        if opposite := _negated(op.condition):
            op.condition, op.then, op.otherwise = opposite, op.otherwise, op.then
        for result, first, second in zip(op.results, op.then.yielded, op.otherwise.yielded):
            if first is second and first.type == result.type:
                self.replace(result, first)
            elif isinstance(first.op, Constant) and _same(first, second):
                self.replace(result, self.constant(first.op.value, result.dtype, result.shape))
        return None

    def rewrite_For(self, op: For) -> Replacement:
        start, stop, step = constant_of(op.start), constant_of(op.stop), constant_of(op.step)
        if start is not None and stop is not None:
            if start >= stop:
                return self.widen(op.initial, op.results)
            if step is not None and start + step >= stop:
                yielded = self.inline(op.body, self.widen((op.start, *op.initial), op.body.args))
                return self.widen(yielded, op.results)
        self.bypass_invariants(op)
        return None

    def rewrite_Loop(self, op: Loop) -> Replacement:
        if constant_of(op.body.yielded[0]) is False:
            return self.widen(self.inline(op.body, self.widen(op.initial, op.carried))[1:], op.results)
        self.bypass_invariants(op)
        return None

    def bypass_invariants(self, op: For | Loop) -> None:
        """Uses the initial value in place of a carried value that never changes."""
        found = False
        for initial, carried, updated, result in zip(op.initial, op.carried, op.updated, op.results):
            unchanged = updated is carried or _same(initial, updated)
            if unchanged and initial.type == carried.type == result.type:
                found |= carried not in self.replaced
                self.replace(carried, initial)
                self.replace(result, initial)
        if found:
            self.sweep(op.body)


def _reinterprets(source: Type, result: Type) -> bool:
    """Whether one Bitcast, which makes no pointer, leads from `source` to `result`."""
    if source.dtype.is_pointer or result.dtype.is_pointer:
        return source == result
    if source.dtype.bitwidth == result.dtype.bitwidth:
        return source.shape == result.shape
    same_bits = source.size * source.dtype.bitwidth == result.size * result.dtype.bitwidth
    return same_bits and len(source.shape) == len(result.shape) == 1
