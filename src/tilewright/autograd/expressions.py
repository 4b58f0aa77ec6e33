"""The tile Python for each operation."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.ops import ArrayView, Scalar, Size, view_of
from tilewright.autograd.structure import refusal
from tilewright.core.dtypes import DType, float32, int32, uint8, unsigned
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.builder import Number
from tilewright.ir.nodes import Op, Value, Values
from tilewright.tile import ops

COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(9)
"""Python's precedences, from loosest to tightest."""

_OPERATORS = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floordiv": ("//", PRODUCT),
    "mod": ("%", PRODUCT),
    "and": ("&", AND),
    "or": ("|", OR),
    "xor": ("^", XOR),
    "shl": ("<<", SHIFT),
    "shr": (">>", SHIFT),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
}
_FUNCTIONS = {"div": "truediv", "min": "minimum", "max": "maximum"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "min", "max": "max", "nan_min": "min", "nan_max": "max"}
_SCANS = {"add": "cumsum", "mul": "cumprod"}
_CALLS: dict[type[Op], str] = {
    ops.AwaitGrid: "ct.grid_dependency_control_wait()",
    ops.LaunchDependents: "ct.grid_dependency_control_launch_dependents()",
}


class Expression(NamedTuple):
    text: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def tuple_text(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def literal(number: Number, dtype: DType) -> Expression:
    """The shortest text that gives this number in its type."""
    text = repr(number)
    if isinstance(number, float) and not math.isfinite(number):
        text = text.replace("inf", "math.inf").replace("nan", "math.nan")
    elif dtype is float32 and np.float32(float(short := str(np.float32(number)))) == np.float32(number):
        text = short
    return Expression(text, UNARY if text.startswith("-") else ATOM)


def _call(function: str, *args: object, **keywords: object) -> Expression:
    """Keywords that are None are left out."""
    options = [f"{name}={value}" for name, value in keywords.items() if value is not None]
    return Expression(f"{function}({', '.join([*map(str, args), *options])})")


def _member(member: object) -> str | None:
    return None if member is None else f"ct.{member}"


def _modes(op: Elementwise) -> dict[str, object]:
    return {
        "rounding_mode": _member(op.rounding),
        "flush_to_zero": op.flush or None,
        "propagate_nan": op.function.startswith("nan_") or None,
    }


class Expressions(dict[Value, Expression]):
    """How each value that has been printed so far is referred to."""

    def __init__(self, passed_sizes: set[str]) -> None:
        self.passed_sizes = passed_sizes
        self.functions: dict[Op, str] = {}
        """The names of the combining functions."""

    def of(self, op: Op) -> Expression:
        if type(op) in _CALLS:
            return Expression(_CALLS[type(op)])
        if not (method := getattr(self, f"print_{type(op).__name__}", None)):
            raise refusal(f"a kernel that uses `{op.mnemonic}`", "write it with other operations", op.loc)
        return method(op)

    def text(self, value: Value) -> str:
        return self[value].text

    def atom(self, value: Value) -> str:
        return self[value].within(ATOM)

    def bare(self, value: Value) -> str:
        """For a place where a Python number will do."""
        number = constant_of(value)
        return self.text(value) if number is None else literal(number, value.dtype).text

    def implicit(self, values: Values) -> list[Expression]:
        """Operands without the broadcasts and typed constants that the language supplies by itself."""
        cores = [value.op.source if isinstance(value.op, ops.Broadcast) else value for value in values]
        computed = [core for core in cores if constant_of(core) is None]
        if not computed or np.broadcast_shapes(*(core.shape for core in computed)) != values[0].shape:
            return [self[value] for value in values]
        numbers = map(constant_of, cores)
        return [self[core] if number is None else literal(number, core.dtype) for core, number in zip(cores, numbers)]

    # ---- Parameters and constants

    def print_Scalar(self, op: Scalar) -> Expression:
        return Expression(op.name)

    def print_Size(self, op: Size) -> Expression:
        if op.item is None and op.name in self.passed_sizes:
            return Expression(op.name)
        array = self._array(op)
        text = f"len({array})" if op.attribute == "length" else f"{array}.{op.attribute}[{op.axis}]"
        return Expression(text if op.item is None or op.result.dtype is int32 else f"ct.int64({text})")

    def _array(self, op: Size | ArrayView) -> str:
        return op.array.name + (f"[{self.bare(op.item)}]" if op.item else "")

    def print_ArrayView(self, op: ArrayView) -> Expression:
        cuts = zip(op.sliced, map(self.bare, op.starts), map(self.bare, op.stops))
        slices = "".join(f".slice({axis}, {start}, {stop})" for axis, start, stop in cuts)
        return Expression(self._array(op) + slices + ".get_raw_memory()" * op.raw)

    def print_Constant(self, op: Constant) -> Expression:
        shape, dtype = op.result.shape, op.result.dtype
        number = literal(op.value, dtype).text
        if not shape:
            return _call(f"ct.{dtype}", number)
        if number in ("0", "0.0"):
            return _call("ct.zeros", shape, f"ct.{dtype}")
        return _call("ct.full", shape, number, f"ct.{dtype}")

    def print_BlockId(self, op: ops.BlockId) -> Expression:
        return _call("ct.bid", op.axis)

    def print_NumBlocks(self, op: ops.NumBlocks) -> Expression:
        return _call("ct.num_blocks", op.axis)

    def print_Iota(self, op: ops.Iota) -> Expression:
        return _call("ct.arange", op.result.size, dtype=f"ct.{op.result.dtype}")

    def print_Assume(self, op: ops.Assume) -> Expression:
        return _call("ct.assume_divisible_by", self.text(op.source), op.divisor)

    # ---- Arithmetic

    def print_Elementwise(self, op: Elementwise) -> Expression:
        operands, modes = self.implicit(op.args), _modes(op)
        if op.function in ("neg", "not"):
            return Expression("-~"[op.function == "not"] + operands[0].within(ATOM), UNARY)
        if op.function == "mulhi":
            dtype = op.result.dtype
            wide = [f"{self.atom(each)}.astype(ct.{unsigned(2 * dtype.bitwidth)})" for each in op.args]
            return Expression(f"({wide[0]} * {wide[1]} >> {dtype.bitwidth}).astype(ct.{dtype})")
        if op.function in _OPERATORS and not any(modes.values()):
            symbol, precedence = _OPERATORS[op.function]
            least = SUM if precedence < SUM else precedence  # few readers know how bitwise operators bind
            return Expression(
                f"{operands[0].within(least)} {symbol} {operands[1].within(max(least, precedence + 1))}", precedence
            )
        function = op.function.removeprefix("nan_")
        return _call(f"ct.{_FUNCTIONS.get(function, function)}", *(each.text for each in operands), **modes)

    def print_Select(self, op: Select) -> Expression:
        condition, if_true, if_false = (each.text for each in self.implicit(tuple(op.operands())))
        number = constant_of(op.if_true)
        if number is not None and constant_of(op.if_false) is not None and if_true == self.bare(op.if_true):
            if_true = _call(f"ct.{op.result.dtype}", if_true).text
        return _call("ct.where", condition, if_true, if_false)

    def print_Cast(self, op: Cast) -> Expression:
        return _call(f"{self.atom(op.source)}.astype", f"ct.{op.result.dtype}", rounding_mode=_member(op.rounding))

    def print_Bitcast(self, op: Bitcast) -> Expression:
        source, dtype = self.text(op.source), op.result.dtype
        if op.source.dtype.bitwidth == dtype.bitwidth:
            return _call("ct.bitcast", source, f"ct.{dtype}")
        packed = source if op.source.dtype is uint8 else _call("ct.pack_to_bytes", source).text
        return Expression(packed) if dtype is uint8 else _call("ct.unpack_from_bytes", packed, f"ct.{dtype}")

    def print_Mma(self, op: ops.Mma) -> Expression:
        return _call("ct.mma", *map(self.text, op.operands()), use_fast_acc=op.fast or None)

    def is_built_in(self, op: ops.Reduce | ops.Scan) -> bool:
        return combining_function(op) in (_SCANS if isinstance(op, ops.Scan) else _REDUCTIONS)

    def print_Reduce(self, op: ops.Reduce | ops.Scan) -> Expression:
        is_scan = isinstance(op, ops.Scan)
        options: dict[str, object] = {"reverse": op.reverse or None} if isinstance(op, ops.Scan) else {"keepdims": True}
        if op not in self.functions:
            combined = op.body.yielded[0].op
            assert isinstance(combined, Elementwise)
            name = (_SCANS if is_scan else _REDUCTIONS)[combined.function]
            return _call(f"ct.{name}", self.text(op.sources[0]), axis=op.axis, **options, **_modes(combined))
        identities = [literal(number, source.dtype).text for number, source in zip(op.identities, op.sources)]
        sources, identity = (
            each[0] if len(each) == 1 else tuple_text(each) for each in ([*map(self.text, op.sources)], identities)
        )
        return _call("ct.scan" if is_scan else "ct.reduce", sources, op.axis, self.functions[op], identity, **options)

    print_Scan = print_Reduce

    # ---- Shapes

    def print_Reshape(self, op: ops.Reshape) -> Expression:
        source, shape = op.source, op.result.shape
        if source.shape == tuple(side for side in shape if side > 1) and source.shape:
            return Expression(f"{self.atom(source)}[{', '.join(':' if side > 1 else 'None' for side in shape)}]")
        return _call(f"{self.atom(source)}.reshape", shape) if shape else _call(f"{self.atom(source)}.item")

    def print_Broadcast(self, op: ops.Broadcast) -> Expression:
        return _call("ct.broadcast_to", self.text(op.source), op.result.shape)

    def print_Permute(self, op: ops.Permute) -> Expression:
        source = self.atom(op.source)
        return _call(f"{source}.transpose") if op.axes == (1, 0) else _call(f"{source}.permute", op.axes)

    def print_Cat(self, op: ops.Cat) -> Expression:
        return _call("ct.cat", tuple_text(map(self.text, op.operands())), op.axis)

    def print_Extract(self, op: ops.Extract) -> Expression:
        return _call("ct.extract", self.text(op.source), self._index(op.index), op.result.shape)

    def print_Insert(self, op: ops.Insert) -> Expression:
        return _call("ct.insert", self.text(op.source), self._index(op.index), self.text(op.part))

    def print_Take(self, op: ops.Take) -> Expression:
        return _call("ct.take_along_axis", self.text(op.source), self.text(op.indices), op.axis)

    # ---- Memory

    def _index(self, index: Values) -> str:
        return tuple_text(map(self.bare, index))

    def _window(self, op: ops.Load | ops.Store, shape: Sequence[int], **options: object) -> tuple[str, str, dict]:
        """What to call a load or a store on, its index, and its options."""
        order = view_of(op).order
        hints = {
            "check_bounds": None if op.checked else False,
            "latency": op.latency,
            "allow_tma": None if op.allow_tma else False,
        }
        if op.steps == tuple(shape):
            return (
                "",
                self._index(op.index),
                {"order": None if list(order) == sorted(order) else order, **options, **hints},
            )
        assert list(order) == sorted(order), "a tiled view has no order"
        return (
            _call(f"{self.text(op.view)}.tiled_view", shape, **options, traversal_steps=op.steps).text,
            self._index(op.index),
            hints,
        )

    def print_Load(self, op: ops.Load) -> Expression:
        padding = None if op.padding is PaddingMode.UNDETERMINED else _member(op.padding)
        padding = "ZERO" if op.padding is PaddingMode.ZERO else padding
        tiled, index, options = self._window(op, op.result.shape, padding_mode=padding)
        if tiled:
            return _call(f"{tiled}.load", index, **options)
        return _call("ct.load", self.text(op.view), index, op.result.shape, **options)

    print_Read = print_Load

    def print_Store(self, op: ops.Store) -> Expression:
        tiled, index, options = self._window(op, op.tile.shape)
        if tiled:
            return _call(f"{tiled}.store", index, self.text(op.tile), **options)
        return _call("ct.store", self.text(op.view), index, self.text(op.tile), **options)

    def _indices(self, op: ops.Gather | ops.Scatter | ops.Atomic) -> list[str]:
        """In the order of the array's own axes."""
        texts = [each.text for each in self.implicit(op.indices)] if op.indices else []
        return [text for _, text in sorted(zip(view_of(op).order, texts))]

    def _elements(self, op: ops.Gather | ops.Scatter, function: str, *args: str, **options: object) -> Expression:
        options = {"mask": op.mask and self.text(op.mask), **options, "latency": op.latency}
        if view_of(op).raw:
            method = "load_offset" if function == "gather" else "store_offset"
            return _call(f"{self.text(op.view)}.{method}", *self._indices(op), *args, **options)
        checks = None if op.checked else False
        return _call(
            f"ct.{function}", self.text(op.view), tuple_text(self._indices(op)), *args, **options, check_bounds=checks
        )

    def print_Gather(self, op: ops.Gather) -> Expression:
        is_default = repr(constant_of(op.fill)) in ("0", "0.0", "False")
        return self._elements(op, "gather", padding_value=None if is_default else self.text(op.fill))

    def print_Scatter(self, op: ops.Scatter) -> Expression:
        return self._elements(op, "scatter", self.text(op.tile))

    def print_Atomic(self, op: ops.Atomic) -> Expression:
        options = {
            "memory_order": None if op.order is MemoryOrder.ACQ_REL else _member(op.order),
            "memory_scope": None if op.scope is MemoryScope.DEVICE else _member(op.scope),
        }
        array, indices, update = self.text(op.view), self._indices(op), self.text(op.update)
        if view_of(op).raw:
            return _call(
                f"{array}.atomic_{op.function}_offset", *indices, update, mask=op.mask and self.text(op.mask), **options
            )
        if op.mask and not indices:
            update = f"ct.where({self.text(op.mask)}, {update}, 0)"
        elif op.mask:  # these functions take no mask, but skip an index that is out of bounds
            indices[0] = f"ct.where({self.text(op.mask)}, {indices[0]}, -1)"
        checks = None if op.checked or op.mask else False
        return _call(f"ct.atomic_{op.function}", array, tuple_text(indices), update, check_bounds=checks, **options)

    # ---- Talking to the user

    def print_Print(self, op: ops.Print) -> Expression:
        pieces = (text.replace("%", "%%") + conversion for text, conversion in zip(op.texts, (*op.conversions, "")))
        return _call("ct.printf", repr("".join(pieces)), *map(self.text, op.args))

    def print_Assert(self, op: ops.Assert) -> Expression:
        return _call("ct.assert_", self.text(op.condition), *[repr(op.message)] * bool(op.message))
