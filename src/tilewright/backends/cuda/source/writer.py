"""Collects a kernel's statements, and fuses consecutive elementwise operations into one loop."""

import linecache
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.backends.cuda.source.syntax import (
    Register,
    asm,
    c_type,
    comment,
    file_name,
    identifier,
    per_word,
)
from tilewright.backends.cuda.source.vectors import Array, Index, Uniform, Vector, scaled
from tilewright.core.dtypes import DType
from tilewright.core.location import Location
from tilewright.ir.arith import Constant
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.rules import Rules
from tilewright.thread.kernel import Kernel
from tilewright.thread.ops import Linear, Mma, Pick, ScaledMma, Wgmma

# Longer vectors than this live in local memory and get real loops, which compile in no time.
_LONGEST_UNROLLED = 256
# A kernel that has such vectors gains nothing by unrolling their masks and addresses, or their halves.
_LONGEST_UNROLLED_BESIDE = 32
# Nor does one that would have more statements than this: it spills anyway, and takes minutes to compile.
_MOST_UNROLLED = 40_000
# So many quotients share a branch. Twice as many gain up to 10% beside a matmul, and lose up to 16% elsewhere.
_DIVIDED_TOGETHER = 8


class Line(NamedTuple):
    depth: int
    text: str
    loc: Location | None


@dataclass
class _Fused:
    """One loop that computes several vectors of one size, by elements or else by words."""

    depth: int
    size: int
    step: int  # elements for each iteration
    head: str
    members: dict[Array, Line] = field(default_factory=dict)
    divides: bool = False  # whether a member calls `divide`

    def lines(self) -> Iterator[Line]:
        depth, first = self.depth, next(iter(self.members.values())).loc
        yield from (Line(depth, f"{array.declaration};", first) for array in self.members if array.read)
        yield from self._in_groups(first) if self.divides else self._loop(depth, self.head, first)

    def _in_groups(self, loc: Location | None) -> Iterator[Line]:
        """A group whose quick divisions fail is computed again. Only one group's operands are kept for that."""
        depth, head = self.depth, f"IN_GROUP(i, group, {_DIVIDED_TOGETHER})"
        yield Line(depth, f"UNROLLED(group, {self.size // _DIVIDED_TOGETHER}) {{", loc)
        yield Line(depth + 1, "QuickDivision divide;", loc)
        yield from self._loop(depth + 1, head, loc)
        yield Line(depth + 1, "if (__builtin_expect(divide.failed(), false)) {", loc)
        yield Line(depth + 2, "PlainDivision divide;", loc)
        yield from self._loop(depth + 2, head, loc)
        yield Line(depth + 1, "}", None)
        yield Line(depth, "}", None)

    def _loop(self, depth: int, head: str, first: Location | None) -> Iterator[Line]:
        yield Line(depth, f"{head} {{", first)
        for array, (_, formula, loc) in self.members.items():
            statements = []
            if array.chained:
                type = "u32" if self.step > 1 else c_type(array.dtype)
                statements.append(f"const {type} {array.current()} = {formula};")
                formula = array.current()
            if array.read:
                statements.append(f"{array.word('i')} = {formula};" if self.step > 1 else array.put("i", formula))
            if statements:
                yield Line(depth + 1, " ".join(statements), loc)
        yield Line(depth, "}", None)

    def operand(self, vector: Vector) -> str:
        if isinstance(vector, Array) and vector in self.members:
            return vector.current()
        return vector.word("i") if self.step > 1 else vector.element("i")


class Writer:
    """What the rules print with. A rule takes the writer and an operation, and returns the results."""

    def __init__(self, kernel: Kernel, rules: Rules, watchdog: bool) -> None:
        self.kernel, self.target, self.rules, self.watchdog = kernel, kernel.target, rules, watchdog
        self.values: dict[Value, Vector] = {}
        self.helpers: dict[str, str] = {}
        self.specials: dict[str, str] = {}  # what stands in for some special registers
        self.enclosing: list[Op] = []  # the operation being printed comes last
        self.kinds: set[type[Op]] = set()
        self.shuffles = 0  # that have been printed
        self._uses: Counter[Value] = Counter()
        sizes = [1]
        for op in kernel.body.walk():
            self.kinds.add(type(op))
            self._uses.update(op.operands())
            if op.results and not isinstance(op, Constant | Linear | Pick):
                sizes.append(op.results[0].size)
        large = max(sizes) > _LONGEST_UNROLLED or sum(sizes) > _MOST_UNROLLED
        in_memory = large and self.kinds.isdisjoint({Mma, ScaledMma, Wgmma})
        self._longest_unrolled = _LONGEST_UNROLLED_BESIDE if in_memory else _LONGEST_UNROLLED
        self._local: set[Value] = set()
        self._output: list[Line | _Fused] = []
        self._open: _Fused | None = None
        self._depth, self._names, self._hint = 1, 0, ""
        self._loc: Location | None = None

    # ---- Values

    def __getitem__(self, value: Value) -> Vector:
        return self.values[value]

    def scalar(self, value: Value) -> str:
        return self.values[value].element(0)

    def register(self, value: Value, index: Index = 0) -> Register:
        return Register(c_type(value.dtype), self.values[value].element(index))

    def condition(self, value: Value | None, index: Index = 0) -> str | None:
        """A `when`, or None if it always holds."""
        text = "true" if value is None else self.values[value].element(index)
        return None if text == "true" else text

    def fresh(self, hint: str = "") -> str:
        self._names += 1
        stem = identifier(hint or self._hint).lower()
        return f"{stem}_{self._names}" if stem else f"v{self._names}"

    def declare(self, dtype: DType, size: int, hint: str = "") -> Array | Uniform:
        """A new variable, which starts undefined."""
        if size == 1:
            scalar = Uniform(dtype, self.fresh(hint))
            self.line(f"{c_type(dtype)} {scalar.text};")
            return scalar
        array = Array(dtype, size, self.fresh(hint))
        self.line(f"{array.declaration};")
        return array

    def assign(self, target: Array | Uniform, source: Vector, offset: int = 0, count: int = 0) -> None:
        """Writes `count` elements from `offset` on, or else the whole target."""
        if isinstance(target, Uniform):
            return self.line(f"{target.text} = {source.element(0)};")
        count, step = count or target.size, per_word(target.dtype)
        if step > 1 and count % step == offset % step == 0:
            for i in self.each(count // step, target.size, braces=False):
                self.line(f"{target.word(scaled(i, 1, offset // step))} = {source.word(i)};")
        else:
            for i in self.each(count, target.size, braces=False):
                self.line(target.put(scaled(i, 1, offset), source.element(i)))

    def copy(self, source: Vector, size: int, hint: str = "") -> Array | Uniform:
        if size == 1:
            scalar = Uniform(source.dtype, self.fresh(hint))
            self.line(f"{c_type(source.dtype)} {scalar.text} = {source.element(0)};")
            return scalar
        array = self.declare(source.dtype, size, hint)
        self.assign(array, source)
        return array

    def take(self, value: Value, size: int, hint: str = "") -> Array | Uniform:
        """A variable that holds `value` and may be overwritten: its own array, if nothing else reads that."""
        held = self.values[value]
        if isinstance(held, Array) and value in self._local and self._uses[value] == 1:
            held.read = True
            return held
        return self.copy(held, size, hint)

    # ---- Elementwise computation

    def in_words(self, dtype: DType, size: int) -> bool:
        """Whether to compute a vector a word at a time. For a long one, that would only split its loop."""
        return per_word(dtype) > 1 and size % per_word(dtype) == 0 and size <= self._longest_unrolled

    def let(self, dtype: DType, formula: str) -> Uniform:
        """A scalar that reads only other scalars, so that it can precede the open loop."""
        name = self.fresh()
        self._output.append(Line(self._depth, f"const {c_type(dtype)} {name} = {formula};", self._loc))
        return Uniform(dtype, name)

    def extract(self, source: Vector, index: Index) -> Uniform:
        self._close()
        return self.let(source.dtype, source.element(index))

    def map(self, dtype: DType, formula: Callable[..., str], *operands: Vector) -> Vector:
        """The vector whose elements `formula` makes from those of the operands."""
        size = max(operand.size for operand in operands)
        if size == 1:
            return self.let(dtype, formula(*(operand.element(0) for operand in operands)))
        loop = self._join(size, 1, operands)
        return self._add(loop, dtype, formula(*map(loop.operand, operands)))

    def can_group_quotients(self, size: int) -> bool:
        """Whether `quotients` takes vectors of this size."""
        return size % _DIVIDED_TOGETHER == 0 and size <= self._longest_unrolled

    def quotients(self, dividends: Vector, divisors: Vector) -> Vector:
        """Of float32, rounded to nearest, with one branch for each group of them."""
        result = self.map(dividends.dtype, "divide({}, {})".format, dividends, divisors)
        assert self._open
        self._open.divides = True
        return result

    def map_words(self, dtype: DType, size: int, formula: Callable[..., str], *operands: Vector) -> Vector:
        """The packed vector whose words `formula` makes from those of the operands."""
        loop = self._join(size, per_word(dtype), operands)
        return self._add(loop, dtype, formula(*map(loop.operand, operands)))

    def generate_words(self, dtype: DType, size: int, formula: str) -> Vector:
        """The packed vector whose word `i` is `formula`, which may read anything."""
        self._close()
        return self._add(self._join(size, per_word(dtype), ()), dtype, formula)

    def _join(self, size: int, step: int, operands: Sequence[Vector]) -> _Fused:
        loop = self._open
        viewed = (each.root for each in operands if each.root is not each)
        if loop and (loop.size, loop.step) == (size, step) and loop.members.keys().isdisjoint(viewed):
            return loop
        self._close()
        self._open = _Fused(self._depth, size, step, self._loop_head(size // step, size))
        return self._open

    def _add(self, loop: _Fused, dtype: DType, formula: str) -> Array:
        array = Array(dtype, loop.size, self.fresh())
        loop.members[array] = Line(self._depth, formula, self._loc)
        return array

    def _close(self) -> None:
        if self._open:
            self._output.append(self._open)
            self._open = None

    def instruction(self, opcode: str, result: str, arguments: str, *args: str) -> str:
        """A call of one PTX instruction without effects. The types are those of C++."""
        name = opcode.replace(".", "_")
        if name not in self.helpers:
            inputs = [Register(arguments, letter) for letter in "abc"[: len(args)]]
            template = f"{opcode} {', '.join(f'${n}' for n in range(len(args) + 1))}"
            statement = asm(template, Register(result, "r", "="), *inputs, volatile=False)
            parameters = ", ".join(f"{arguments} {each.text}" for each in inputs)
            self.helpers[name] = f"DEVICE {result} {name}({parameters}) {{ {result} r; {statement} return r; }}"
        return f"{name}({', '.join(args)})"

    # ---- Statements

    def line(self, text: str) -> None:
        self._close()
        self._output.append(Line(self._depth, text, self._loc))

    @contextmanager
    def nested(self, head: str, braces: bool = True) -> Iterator[None]:
        self.line(f"{head} {{" if braces else head)
        self._depth += 1
        yield
        self._close()
        self._depth -= 1
        if braces:
            self._output.append(Line(self._depth, "}", None))

    def each(self, count: int, size: int = 0, braces: bool = True) -> Iterator[Index]:
        """Gives once the index of a loop, which is unrolled unless it is over a vector of great `size`."""
        if count == 1:
            yield 0
            return
        with self.nested(self._loop_head(count, size or count), braces):
            yield "i"

    def _loop_head(self, count: int, size: int) -> str:
        return f"{'UNROLLED' if size <= self._longest_unrolled else 'LOOP'}(i, {count})"

    def block(self, block: Block) -> None:
        """Prints all but the Yield."""
        outer = self._local, self._loc, self._hint
        self._local = set(block.args)
        for op in block.ops[:-1]:
            self._loc, self._hint = op.loc, op.results[0].name if op.results else ""
            self.enclosing.append(op)
            results = self.rules[op](self, op)
            self.enclosing.pop()
            if op.results:
                self.values.update(zip(op.results, [results] if isinstance(results, Vector) else results))
                self._local.update(op.results)
        self._close()
        self._local, self._loc, self._hint = outer

    def render(self, directives: bool) -> str:
        text, last = [], ("", 0)
        for item in self._output:
            for depth, code, loc in item.lines() if isinstance(item, _Fused) else [item]:
                indent = "    " * depth
                if loc and directives:
                    text.append(f"#line {max(loc.line, 1)}" + f" {file_name(loc.file)}" * (loc.file != last[0]))
                elif loc and (loc.file, loc.line) != last:
                    quoted = linecache.getline(loc.file, loc.line).strip()
                    text.append(indent + comment(f"{os.path.basename(loc.file)}:{loc.line}: {quoted}"))
                last = (loc.file, loc.line) if loc else last
                text.append(indent + code)
        return "".join(f"{line}\n" for line in text)
