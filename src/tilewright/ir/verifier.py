"""The checks that both IRs share: dominance, control flow and arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tilewright.core.dtypes import DType, bool_
from tilewright.core.errors import TileTypeError
from tilewright.ir.arith import FUNCTIONS, Bitcast, Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value, types_of
from tilewright.ir.printer import Printer
from tilewright.ir.types import Handle, Type

BOOL = Type(bool_)


class Invalid(Exception):
    """A broken rule. The verifier adds the operation that broke it."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Invalid(complaint)


def result_of(op: Op) -> Value:
    require(len(op.results) == 1, "it must have one result")
    return op.results[0]


class Verifier:
    """Checks each operation with the method named after its class: `check_GridBarrier`."""

    dialect: ClassVar[str]
    handle_fields: ClassVar[tuple[str, ...]]  # the operands that are Handles
    handle_maker: ClassVar[type[Op]]

    def __init__(self) -> None:
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def fits(self, actual: Type, wanted: Type) -> bool:
        """Whether a value of type `actual` may stand where `wanted` is expected."""
        return actual == wanted

    def check_type(self, type: Type) -> None:
        """Refuses a type that this IR does not have."""

    def rule(self, op: Op) -> Callable[[Any], None]:
        own = type(op).__module__.split(".")[1] in ("ir", self.dialect)
        require(own, f"the {self.dialect} IR has no such operation")
        return getattr(self, f"check_{type(op).__name__}", lambda op: None)

    def expect(self, value: Value | None, wanted: Type, role: str) -> None:
        if value is not None and not self.fits(value.type, wanted):
            raise Invalid(f"{role} must be {wanted}, not {value.type}")

    def expect_all(self, values: Sequence[Value], wanted: Sequence[Type], role: str) -> None:
        require(len(values) == len(wanted), f"{role} must be {len(wanted)} values, not {len(values)}")
        for value, type in zip(values, wanted):
            self.expect(value, type, role)

    # ---- Structure

    def run(self, body: Block) -> None:
        try:
            self.block(body)
            require(not body.yielded, "the body must yield nothing")
        except Invalid as fault:
            raise TileTypeError(f"invalid {self.dialect} IR: {fault}") from None

    def define(self, values: Sequence[Value], op: Op | None) -> None:
        for value in values:
            require(value not in self.defined, f"{value} is defined twice")
            require(value.op is op, f"{value} does not point to its definition")
            if isinstance(value.type, Handle) != isinstance(op, self.handle_maker):
                raise Invalid(f"handles are the results of `{self.handle_maker.mnemonic}`, unlike {value}")
            if not isinstance(value.type, Handle):
                self.check_type(value.type)
            self.defined.add(value)
            self.visible.add(value)

    def block(self, block: Block) -> None:
        require(block.ops and isinstance(block.ops[-1], Yield), "a block must end with a yield")
        self.define(block.args, None)
        for op in block.ops:
            try:
                require(op is block.ops[-1] or not isinstance(op, Yield), "it must be last in its block")
                self.op(op)
            except Invalid as fault:
                printer = Printer()
                operands = tuple(value for value in op.operands() if isinstance(value, Value))
                lines = [f"invalid `{op.mnemonic}`: {fault}", f"  {printer.heading(op)}"]
                lines += [f"  where {printer.definitions(operands)}"] if operands else []
                raise TileTypeError("\n".join(lines), op.loc) from None
        self.visible.difference_update(block.args, *(op.results for op in block.ops))

    def op(self, op: Op) -> None:
        rule = self.rule(op)
        handles = [getattr(op, name) for name in self.handle_fields if name in op.operand_fields]
        for operand in op.operands():
            require(operand in self.visible, f"{operand} is not defined here")
        used = [operand for operand in op.operands() if isinstance(operand.type, Handle)]
        require(used == handles, "it has a handle in place of a value, or a value in place of a handle")
        for region in op.regions():
            self.block(region)
        self.define(op.results, op)
        rule(op)

    # ---- Control flow

    def check_Yield(self, op: Yield) -> None:
        require(not op.results, "it has no results")

    def check_If(self, op: If) -> None:
        self.expect(op.condition, BOOL, "the condition")
        for branch in op.regions():
            require(not branch.args, "a branch has no arguments")
            self.expect_all(branch.yielded, types_of(op.results), "what a branch yields")

    def check_For(self, op: For) -> None:
        require(op.body.args and op.index.dtype.is_integer, "the body's first argument is an integer")
        self.expect_all((op.index, op.start, op.stop, op.step), [Type(op.index.dtype)] * 4, "the bounds")
        step = constant_of(op.step)
        require(step is None or step > 0, "the step must be positive")
        self.check_carried(op)

    def check_Loop(self, op: Loop) -> None:
        self.expect_all(op.body.yielded[:1], [BOOL], "the first value that the body yields")
        self.check_carried(op)

    def check_carried(self, op: For | Loop) -> None:
        carried = types_of(op.carried)
        self.expect_all(op.initial, carried, "the initial values")
        self.expect_all(op.updated, carried, "the next values")
        self.expect_all(op.results, carried, "the results")

    # ---- Arithmetic

    def check_number(self, number: bool | int | float, dtype: DType) -> None:
        if dtype.is_integer:
            low, high = dtype.limits
            require(isinstance(number, int) and low <= number <= high, f"{number} is not an {dtype}")
        elif dtype.is_float:
            require(isinstance(number, float) or abs(number) < 2**1023, f"{number} is too large")
        elif dtype is bool_:
            require(number in (False, True), f"{number} is not a bool")
        else:
            require(isinstance(number, int) and 0 <= number < 2**64, f"{number} is not an address")

    def check_Constant(self, op: Constant) -> None:
        self.check_number(op.value, result_of(op).dtype)

    def check_Elementwise(self, op: Elementwise) -> None:
        require(op.function in FUNCTIONS, f"there is no function {op.function!r}")
        row, result = FUNCTIONS[op.function], result_of(op)
        require(len(op.args) == row.arity, f"{op.function} takes {row.arity} operands")
        dtype = op.args[0].dtype
        takes = dtype.kind.value in row.kinds and not dtype.is_storage_only
        require(takes, f"{op.function} does not take {dtype}")
        self.expect_all(op.args, [Type(dtype, result.shape)] * row.arity, "an operand")
        self.expect(result, Type(bool_ if row.predicate else dtype, result.shape), "the result")

    def check_Select(self, op: Select) -> None:
        result = result_of(op)
        self.expect(op.condition, Type(bool_, result.shape), "the condition")
        self.expect_all((op.if_true, op.if_false), [result.type] * 2, "a choice")

    def check_Cast(self, op: Cast) -> None:
        result = result_of(op)
        require(not (op.source.dtype.is_pointer or result.dtype.is_pointer), "pointers take a bitcast")
        self.expect(op.source, Type(op.source.dtype, result.shape), "the source")

    def check_Bitcast(self, op: Bitcast) -> None:
        source, result = op.source, result_of(op)
        require(bool_ not in (source.dtype, result.dtype), "a bool has no bits")
        if source.dtype.is_pointer or result.dtype.is_pointer:
            addresses = all(v.dtype.bitwidth == 64 and not v.dtype.is_float for v in (source, result))
            require(addresses, "pointers convert only with 64-bit integers")
        if source.dtype.bitwidth == result.dtype.bitwidth:
            self.expect(source, Type(source.dtype, result.shape), "the source")
        else:
            require(len(source.shape) <= 1 >= len(result.shape), "between widths, both sides are 1-D")
            bits = source.size * source.dtype.bitwidth, result.size * result.dtype.bitwidth
            require(bits[0] == bits[1], f"the source has {bits[0]} bits and the result {bits[1]}")
