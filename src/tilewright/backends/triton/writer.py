"""The text of one Triton function, and the names and types in it."""

import builtins
import keyword
import linecache
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, float32, int32, tfloat32
from tilewright.core.errors import TileUnsupportedFeatureError, located
from tilewright.core.location import Location
from tilewright.core.target import Target
from tilewright.ir import numerics
from tilewright.ir.arith import Bitcast, Constant, Elementwise
from tilewright.ir.nodes import Block, Op, Value, Values, users
from tilewright.ir.rules import Rules
from tilewright.ir.types import Handle, Shape
from tilewright.tile import ops
from tilewright.tile.aliasing import Aliasing
from tilewright.tile.function import Function

rules = Rules("the triton back end")
"""A rule takes the operation and the Writer, and gives an expression, one for each result, or None."""

MOST_ELEMENTS = 1 << 20
REDUCTIONS = {"add": "tl.sum", "min": "tl.min", "max": "tl.max"}
_INLINE_LENGTH = 60
_LINE_LENGTH = 100


def refusal(what: str) -> TileUnsupportedFeatureError:
    return TileUnsupportedFeatureError(f"Triton cannot express {what}")


def held_as(dtype: DType) -> DType:
    """Floats of up to 8 bits are held as their bits, since GPUs disagree on how to convert them."""
    return float32 if dtype is tfloat32 else dtypes.uint8 if dtype.is_float and dtype.bytes == 1 else dtype


def type_name(dtype: DType) -> str:
    if dtype.pointee:
        return f"tl.pointer_type({type_name(dtype.pointee)})"
    return "tl.int1" if dtype is bool_ else f"tl.{held_as(dtype).name}"


def operand(expression: str) -> str:
    """An expression that binds as tightly as a name."""
    flat = expression
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", flat)) != flat:
        flat = shorter
    return expression if re.fullmatch(r"[\w.]*", flat) else f"({expression})"


def cast(expression: str, dtype: DType) -> str:
    return f"{operand(expression)}.to({type_name(dtype)})"


def bitcast(expression: str, dtype: DType) -> str:
    return f"{operand(expression)}.to({type_name(dtype)}, bitcast=True)"


def constant(value: bool | int | float, dtype: DType, shape: Shape = ()) -> str:
    if not dtype.is_float:
        word = dtypes.uint64 if dtype.is_pointer else dtype
        text = f"tl.full({shape}, {int(value)}, {type_name(word)})"
        return text if word is dtype else cast(text, dtype)
    rounded = numerics.constant(value, dtype)
    number, bits = numerics.number_of(rounded, dtype), int(numerics.bits_of(rounded))
    if dtype.bytes == 1:
        return constant(bits, dtypes.uint8, shape)
    if math.isnan(number) or (number == 0 and bits):  # Triton would drop the sign of a zero.
        return bitcast(constant(bits, dtypes.unsigned(dtype.bitwidth), shape), dtype)
    text = f'float("{number}")' if math.isinf(number) else repr(number)
    if dtype.bytes == 2:
        return cast(f"tl.full({shape}, {text}, tl.float32)", dtype)
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def literal(value: bool | int | float, dtype: DType) -> str | None:
    """A Python number that Triton takes for the same value beside a tile of this type, if there is one."""
    if dtype is float32:
        number = float(numerics.constant(value, dtype))
        return repr(number) if 2.0**-126 <= abs(number) < math.inf else None
    return str(int(value)) if dtype is int32 else None


def reshape(expression: str, source: Shape, target: Shape) -> str:
    if source == target:
        return expression
    if not source:
        return f"tl.broadcast_to({expression}, {target})"
    return f"tl.reshape({expression}, {target})" if target else f"tl.reshape({expression}, (1,)).item()"


def counting(shape: Shape, axis: int) -> str:
    """0, 1, 2, ... along one axis, ready to be broadcast to `shape`."""
    spread = ", ".join(":" if other == axis else "None" for other in range(len(shape)))
    return f"tl.arange(0, {shape[axis]})" + (f"[{spread}]" if len(shape) > 1 else "")


def sole_function(op: ops.Reduce | ops.Scan) -> str | None:
    """The name of the elementwise function that is all of a fold's body, if there is one."""
    only = op.body.ops[0]
    if not isinstance(only, Elementwise) or only.rounding or only.flush:
        return None
    return only.function if op.body.yielded == only.results and set(only.args) == set(op.body.args) else None


def regroups(op: Op) -> bool:
    """Whether the operation is written with axes that are split or merged."""
    match op:
        case ops.Reshape(source) | Bitcast(source):
            return [side for side in source.shape if side > 1] != [side for side in op.result.shape if side > 1]
        case ops.Reduce():
            return sole_function(op) not in REDUCTIONS
        case ops.Mma():
            return op.a.shape[-1] < least_depth(op)
    return isinstance(op, ops.Cat | ops.Extract | ops.Insert)


def least_depth(op: ops.Mma) -> int:
    """The shortest sum that `tl.dot` takes."""
    return 32 if op.a.dtype.bytes == 1 else 16


class Writer:
    def __init__(self, function: Function, target: Target, reserved: Sequence[str]) -> None:
        self.target = target
        self.aliasing = Aliasing(function)
        self._regroups = any(map(regroups, function.body.walk()))
        self.lines: list[str] = []
        self.functions: list[str] = []
        """Other functions that the kernel calls."""
        self.texts: dict[Value, str] = {}
        self._users = users(function.body)
        self._taken = {*reserved, *keyword.kwlist, *dir(builtins), "triton", "tl", "libdevice"}
        self._depth = 1
        self._commented: tuple[str, int] | None = None

    def __getitem__(self, value: Value) -> str:
        return self.texts[value]

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"t{stem}"
        serial = 1
        while name in self._taken:
            serial += 1
            name = f"{stem}_{serial}"
        self._taken.add(name)
        return name

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, hint: str, expression: str) -> str:
        """A variable that holds the expression's value."""
        if expression.isidentifier():
            return expression
        self.line(f"{(name := self.fresh(hint))} = {expression}")
        return name

    def named(self, value: Value) -> str:
        return self.let(value.name, self[value])

    def operands(self, values: Values) -> list[str]:
        """For an operator that broadcasts: what one operand's shape implies is left out of the others."""
        if all(isinstance(value.op, ops.Broadcast) for value in values):
            return [self[value] for value in values]
        return [self[value.op.source if isinstance(value.op, ops.Broadcast) else value] for value in values]

    def reducible(self, tile: str, axis: int) -> str:
        return f"tidy({tile}, {axis})" if self._regroups else tile

    def assign(self, names: Sequence[str], expressions: Sequence[str]) -> None:
        """All at once, since an expression may use another's name."""
        if pairs := [pair for pair in zip(names, expressions) if pair[0] != pair[1]]:
            self.line(" = ".join(", ".join(side) for side in zip(*pairs)))

    @contextmanager
    def indented(self, heading: str) -> Iterator[None]:
        self.line(heading)
        self._depth += 1
        start = len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[start:]):
            self.line("pass")
        self._depth -= 1

    @contextmanager
    def function(self, name: str, parameters: Sequence[str]) -> Iterator[None]:
        """A long list of parameters starts a line with each item, which may hold several."""
        heading = f"def {name}({', '.join(parameters)}):"
        if len(heading) > _LINE_LENGTH:
            lines = (line for item in parameters for line in _wrapped(item))
            heading = "\n".join([f"def {name}(", *lines, "):"])
        outer = self.lines, self._depth
        self.lines, self._depth = ["@triton.jit"], 0
        with self.indented(heading):
            yield
        self.functions.append("\n".join(self.lines))
        self.lines, self._depth = outer

    def run(self, block: Block) -> None:
        """Writes a block, up to its Yield. A short expression with one use nearby is written there."""
        members = set(block.ops)
        for op in block.ops[:-1]:
            with located(op.loc):
                if any(it.size > MOST_ELEMENTS for it in op.results if not isinstance(it.type, Handle)):
                    raise refusal(f"a tile of more than {MOST_ELEMENTS} elements")
                self._comment(op.loc)
                made = rules[op](op, self)
            for result, text in zip(op.results, [made] if isinstance(made, str) else made or ()):
                nearby = [user in members and _same_line(op, user) for user in self._users.get(result, ())]
                short = nearby == [True] and not result.name and len(text) <= _INLINE_LENGTH
                inline = not op.effect and (short or isinstance(op, Constant | ops.Broadcast))
                self.texts[result] = text if inline else self.let(result.name, text)

    def _comment(self, loc: Location | None) -> None:
        if loc is None or (loc.file, loc.line) == self._commented:
            return
        self._commented = loc.file, loc.line
        if self.lines and self.lines[-1].lstrip().startswith("#"):
            self.lines.pop()
        words = f"{os.path.basename(loc.file)}:{loc.line} {linecache.getline(loc.file, loc.line)}"
        self.line("# " + " ".join(words.encode("ascii", "replace").decode().replace("\0", "").split()))


def _wrapped(parameters: str) -> list[str]:
    names = parameters.split(", ")
    return [f"    {', '.join(names[start : start + 5])}," for start in range(0, len(names), 5)]


def _same_line(first: Op, second: Op) -> bool:
    return (first.loc and first.loc.line) == (second.loc and second.loc.line)
