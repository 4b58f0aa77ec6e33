"""Printing a program as tile Python. What is printed is what runs: the backward kernels are compiled from it."""

import functools
import hashlib
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.autograd.expressions import Expression, Expressions
from tilewright.autograd.ops import Array, ArrayView, Scalar, Size, array_of
from tilewright.autograd.structure import Names, has_side_effect, homes_in
from tilewright.core.dtypes import float64, int32, int64
from tilewright.ir.arith import Cast, Constant, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Effect, Op, Value, Values, users
from tilewright.runtime.kernel import kernel
from tilewright.tile.ops import Access, BlockId, Broadcast, Iota, Load, Mma, Permute, Reduce, Reshape, Scan

PREAMBLE = "import math\n\nimport tilewright as ct\n"
DEFINITIONS = "ZERO = ct.PaddingMode.ZERO\n"
_LONGEST_INLINED = 72
_LINE_LENGTH = 120
_SCALAR_ANNOTATIONS = {int64: ": ct.ScalarInt64", float64: ": ct.ScalarFloat64"}


@dataclass(frozen=True, eq=False)
class Source:
    """One kernel's definition."""

    name: str
    text: str
    parameters: tuple[str, ...]
    written: frozenset[str]
    has_matmul: bool
    sizes: dict[str, Size]
    """The parameters that stand for an extent or a stride of an array which the kernel is not given."""

    @functools.cached_property
    def kernel(self) -> kernel:
        return _compiled(self.name, self.text)


@functools.lru_cache(maxsize=1024)
def _compiled(name: str, text: str) -> kernel:
    """The front end finds a function's source through `linecache`, as it does for a notebook's cell."""
    module = f"{PREAMBLE}\n{DEFINITIONS}\n\n{text}"
    file = f"<derived {name} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(module), None, module.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": "derived"}
    exec(compile(module, file, "exec"), scope)
    return scope[name]


def print_kernel(name: str, summary: str, body: Block, leading: Sequence[str]) -> Source:
    """The parameters are whatever the body mentions: first those among `leading`, in that order."""
    views = [op for op in body.walk() if isinstance(op, ArrayView) or (isinstance(op, Size) and op.item)]
    arrays = {op.array.name: op.array for op in views}
    sizes = {op.name: op for op in body.walk() if isinstance(op, Size) and _is_passed(op, arrays)}
    scalars = {op.name: op.result for op in body.walk() if isinstance(op, Scalar) or op in sizes.values()}  # type: ignore[attr-defined]
    annotations = {name: ": ct.IndexedWithInt64" * _is_wide(array) for name, array in arrays.items()}
    annotations |= {name: _SCALAR_ANNOTATIONS.get(value.dtype, "") for name, value in scalars.items()}
    parameters = sorted(annotations, key=lambda each: (each in scalars, [*leading, each].index(each)))

    printer = _Printer(body, Names([name, *parameters]), set(sizes))
    printer.block(body, depth=1)
    declared = [each + annotations[each] for each in parameters]
    header = f"def {name}({', '.join(declared)}):"
    if len(header) > _LINE_LENGTH:
        header = "\n".join([f"def {name}(", *_wrapped(declared), "):"])
    text = "\n".join(["@ct.kernel", header, f'    """{summary}"""', *printer.lines, ""])
    written = frozenset(array_of(op).name for op in body.walk() if isinstance(op, Access) and has_side_effect(op))
    return Source(name, text, tuple(parameters), written, any(isinstance(op, Mma) for op in body.walk()), sizes)


def _is_passed(size: Size, arrays: dict[str, Array]) -> bool:
    """Strides always are, since an array that was saved may be a copy with others."""
    return size.item is None and (size.attribute == "strides" or size.array.name not in arrays)


def _is_wide(array: Array) -> bool:
    return array.index_dtype is int64 and not array.is_list


def _wrapped(items: Sequence[str]) -> list[str]:
    lines = ["   "]
    for item in items:
        if len(lines[-1]) + len(item) + 2 > _LINE_LENGTH:
            lines.append("   ")
        lines[-1] += f" {item},"
    return lines


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _describe(value: Value) -> str:
    """A name for a value that the user gave none."""
    op = value.op
    while isinstance(op, Cast | Reshape | Permute | Broadcast):
        op = op.source.op
    if isinstance(op, Access):
        return array_of(op).name.removeprefix("stashed_").removeprefix("saved_") + (
            "_tile" if value.shape else "_entry"
        )
    if isinstance(op, BlockId):
        return f"block_{'xyz'[op.axis]}"
    if isinstance(op, Reduce | Scan | Mma):
        return {Reduce: "reduced", Scan: "running", Mma: "product"}[type(op)]
    return "tile" if value.shape else "factor" if value.dtype.is_float else "number"


class _Printer:
    """Turns operations into statements. A value that has no name and one use becomes part of that use."""

    def __init__(self, body: Block, names: Names, passed_sizes: set[str]) -> None:
        self.names = names
        self.lines: list[str] = []
        self.expressions = Expressions(passed_sizes)
        self.uses, self.homes = users(body), homes_in(body)
        self.depth = 0
        self.destinations: dict[Value, str] = {}
        """The variable that a yielded value ends up in."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def text(self, value: Value) -> str:
        return self.expressions[value].text

    def variable_for(self, value: Value, wish: str) -> str:
        """A yielded value goes straight into its variable, if nothing needs what that holds any more."""
        if (variable := self.destinations.get(value)) and value.op:
            ops = self.homes[value.op].ops
            later = [
                operand for op in ops[ops.index(value.op) + 1 :] for inner in op.walk() for operand in inner.operands()
            ]
            inside = [operand for region in value.op.regions() for op in region.walk() for operand in op.operands()]
            if not any(variable in _words(self.text(each)) for each in later + inside if each in self.expressions):
                return variable
        return self.names.fresh(value.name or wish)

    def declare(self, value: Value, wish: str = "") -> str:
        name = self.variable_for(value, wish or _describe(value))
        self.expressions[value] = Expression(name)
        return name

    def block(self, block: Block, depth: int) -> None:
        outer, self.depth = self.depth, depth
        for op in block.ops[:-1]:
            if isinstance(op, If):
                self.branch(op)
            elif isinstance(op, For | Loop):
                self.loop(op)
            else:
                self.statement(op)
        self.depth = outer

    def statement(self, op: Op) -> None:
        if isinstance(op, Reduce | Scan) and not self.expressions.is_built_in(op):
            self.combining_function(op)
        expression = self.expressions.of(op)
        if not any(result in self.uses for result in op.results):
            self.line(expression.text)
        elif len(op.results) == 1 and self.is_inlined(op, expression):
            self.expressions[op.result] = expression
        else:
            self.line(f"{', '.join(self.declare(result) for result in op.results)} = {expression.text}")

    def is_inlined(self, op: Op, expression: Expression) -> bool:
        value = op.result
        if isinstance(op, Constant | Scalar | Broadcast) or (isinstance(op, ArrayView) and not op.sliced):
            return True
        if value.name or isinstance(op, Size | Iota) or not self.is_used_once(op):
            return not value.name and isinstance(op, Size | Iota)
        ops, user = self.homes[op].ops, self.uses[value][0]
        if isinstance(op, Load) and isinstance(user, Reshape | Cast):  # nothing can be stored in between
            return ops.index(user) == ops.index(op) + 1 and bool(user.result.name or len(self.uses[user.result]) > 1)
        is_overtaken = any(isinstance(each, Mma | If) for each in ops[ops.index(op) + 1 : ops.index(user)])
        if isinstance(op, Reshape) and isinstance(user, Broadcast) and any(isinstance(each, Mma) for each in ops):
            return False  # it would land in the middle of the arithmetic between two matmuls, and cut that in two
        if isinstance(op, Mma):
            return ops.index(user) == ops.index(op) + 1 and len(expression.text) <= _LONGEST_INLINED
        if is_overtaken and not isinstance(op, Permute | Reshape):  # its operands would hold registers meanwhile
            return False
        return op.effect is Effect.NONE and len(expression.text) <= _LONGEST_INLINED

    def is_used_once(self, op: Op) -> bool:
        """And in its own block. A broadcast is written out at each of its uses."""
        user, *others = self.uses[op.result]
        if others or self.homes[user] is not self.homes[op]:
            return False
        return not isinstance(user, Broadcast) or self.is_used_once(user)

    def assign(self, variables: Sequence[str], values: Values) -> None:
        """One at a time, unless a later value needs what an earlier variable held."""
        pairs = [(variable, self.text(value)) for variable, value in zip(variables, values)]
        pairs = [pair for pair in pairs if pair[0] != pair[1]]
        words = [_words(text) for _, text in pairs]
        if any(variable in later for at, (variable, _) in enumerate(pairs) for later in words[at + 1 :]):
            self.line(f"{', '.join(each for each, _ in pairs)} = {', '.join(text for _, text in pairs)}")
        else:
            for variable, text in pairs:
                self.line(f"{variable} = {text}")

    def suite(self, block: Block, variables: Sequence[str], values: Values) -> None:
        """An indented block that ends by assigning the values."""
        before = len(self.lines)
        self.destinations |= {value: to for value, to in zip(values, variables) if value.op in block.ops}
        self.block(block, self.depth + 1)
        self.depth += 1
        self.assign(variables, values)
        if len(self.lines) == before:
            self.line("pass")
        self.depth -= 1

    def branch(self, op: If) -> None:
        variables = [self.variable_for(result, "chosen") for result in op.results]
        self.line(f"if {self.text(op.condition)}:")
        self.suite(op.then, variables, op.then.yielded)
        if variables or len(op.otherwise.ops) > 1:
            self.line("else:")
            self.suite(op.otherwise, variables, op.otherwise.yielded)
        for result, variable in zip(op.results, variables):
            self.expressions[result] = Expression(variable)

    def loop(self, op: For | Loop) -> None:
        variables = [self.declare(carried, "carried") for carried in op.carried]
        self.assign(variables, op.initial)
        if isinstance(op, For):
            is_plain = op.index.dtype is int32
            bounds = [
                self.expressions.bare(each) if is_plain else self.text(each) for each in (op.start, op.stop, op.step)
            ]
            if constant_of(op.step) == 1:
                bounds = bounds[1:2] if constant_of(op.start) == 0 else bounds[:2]
            self.line(f"for {self.declare(op.index, 'i')} in range({', '.join(bounds)}):")
            self.suite(op.body, variables, op.updated)
        else:
            self.line("while True:")
            again = self.names.fresh("again")
            self.suite(op.body, [again, *variables], op.body.yielded)
            self.line(f"    if not {again}:")
            self.line("        break")
        for result, variable in zip(op.results, variables):
            self.expressions[result] = Expression(variable)

    def combining_function(self, op: Reduce | Scan) -> None:
        name = self.expressions.functions[op] = self.names.fresh("combine")
        self.line(f"def {name}({', '.join(self.declare(argument, 'x') for argument in op.body.args)}):")
        self.block(op.body, self.depth + 1)
        self.line(f"    return {', '.join(map(self.text, op.body.yielded))}")
