"""Appending operations to blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.core.dtypes import DType, bool_
from tilewright.core.location import Location
from tilewright.core.modes import RoundingMode
from tilewright.ir.arith import FUNCTIONS, Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.types import Shape, Type

Number = bool | int | float
Body = Callable[..., Sequence[Value] | None]


class Builder:
    """Appends to `block`, and stamps each operation with `loc`."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.loc: Location | None = None

    def emit(self, op: Op, *types: Type) -> Values:
        """Appends `op` with results of these types."""
        op.loc = self.loc
        self.block.ops.append(op.define(*types))
        return op.results

    def value(self, op: Op, dtype: DType, shape: Shape = ()) -> Value:
        """Appends an operation with one result."""
        return self.emit(op, Type(dtype, shape))[0]

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def region(self, body: Body | None, *types: Type) -> Block:
        """A block with arguments of these types, which `body(*arguments)` fills; it yields what that returns."""
        with self.inside(Block(tuple(Value(type) for type in types))) as block:
            self.emit(Yield(tuple((body and body(*block.args)) or ())))
        return block

    def constant(self, value: Number, dtype: DType, shape: Shape = ()) -> Value:
        if dtype is bool_:
            value = bool(value)
        else:
            value = float(value) if dtype.is_float else dtype.wrap(int(value))
        return self.value(Constant(value), dtype, shape)

    def apply(
        self, function: str, *args: Value | Number, rounding: RoundingMode | None = None, flush: bool = False
    ) -> Value:
        """An elementwise function. Python numbers take the type of the other operands."""
        model = max((arg for arg in args if isinstance(arg, Value)), key=lambda arg: arg.shape)
        operands = tuple(a if isinstance(a, Value) else self.constant(a, model.dtype, model.shape) for a in args)
        dtype = bool_ if FUNCTIONS[function].predicate else model.dtype
        return self.value(Elementwise(function, operands, rounding, flush), dtype, model.shape)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        shape = max(condition.shape, if_true.shape, if_false.shape)
        return self.value(Select(condition, if_true, if_false), if_true.dtype, shape)

    def cast(self, source: Value, dtype: DType, rounding: RoundingMode | None = None) -> Value:
        return source if source.dtype is dtype else self.value(Cast(source, rounding), dtype, source.shape)

    def bitcast(self, source: Value, dtype: DType) -> Value:
        if source.dtype is dtype:
            return source
        count = source.size * source.dtype.bitwidth // dtype.bitwidth
        return self.value(Bitcast(source), dtype, source.shape if count == source.size else (count,))

    def if_(self, condition: Value, then: Body, otherwise: Body | None = None) -> Values:
        op = If(condition, self.region(then), self.region(otherwise))
        return self.emit(op, *types_of(op.then.yielded))

    def for_(self, start: Value, stop: Value, step: Value, initial: Sequence[Value], body: Body) -> Values:
        """`body(index, *carried)` returns the next carried values."""
        types = types_of(initial)
        return self.emit(For(start, stop, step, tuple(initial), self.region(body, start.type, *types)), *types)

    def loop(self, initial: Sequence[Value], body: Body) -> Values:
        """`body(*carried)` returns whether to go on, then the next carried values."""
        types = types_of(initial)
        return self.emit(Loop(tuple(initial), self.region(body, *types)), *types)
