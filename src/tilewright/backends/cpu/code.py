"""Writing functions in LLVM assembly.

A pure instruction is written once, and outside every loop that it does not depend on. LLVM's own
optimiser would have nothing left to do, and is not run.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.backends.cpu.machine import Machine
from tilewright.backends.cpu.vectors import Number, Vec, literal, type_name
from tilewright.core.dtypes import DType, bool_, int64, pointer_to, uint8

ADDRESS = pointer_to(uint8)
Body = Callable[..., Sequence[Vec] | None]


@dataclass
class Module:
    machine: Machine
    symbols: dict[str, str] = field(default_factory=dict)  # each one's declaration or definition

    def __str__(self) -> str:
        return "\n".join(self.symbols.values())


@dataclass
class _Scope:
    label: str  # of the basic block that is being written
    floor: int  # the depth of the outermost scope that instructions may move to
    lines: list[str] = field(default_factory=list)
    memo: dict[Hashable, Vec] = field(default_factory=dict)


class Code:
    """One function that is being written."""

    def __init__(self, module: Module, *parameters: tuple[DType, int]) -> None:
        self.module = module
        self.machine = module.machine
        self.args = [Vec(self, dtype, lanes, f"%arg{n}") for n, (dtype, lanes) in enumerate(parameters)]
        self.prologue: list[str] = []
        self._scopes = [_Scope("entry", 0)]
        self._serials = itertools.count()

    def finish(self, name: str, result: Vec | None = None, linkage: str = "internal", traits: str = "") -> None:
        """Adds the function to its module."""
        signature = f"{result.type if result else 'void'} @{name}({', '.join(map(str, self.args))})"
        body = "\n".join(["entry:", *self.prologue, *self._scopes[0].lines, f"ret {result or 'void'}"])
        self.module.symbols[name] = f"define {linkage} {signature} nounwind {traits} {{\n{body}\n}}"

    # ---- Values

    def constant(self, value: Number, dtype: DType, lanes: int = 1) -> Vec:
        text = literal(value, dtype)
        return Vec(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", 0, value)

    def vector(self, values: Sequence[int], dtype: DType) -> Vec:
        """Constant integers, one to a lane."""
        if len(values) == 1:
            return self.constant(values[0], dtype)
        element = type_name(dtype)
        return Vec(self, dtype, len(values), f"<{', '.join([f'{element} {int(v)}' for v in values])}>")

    def undefined(self, dtype: DType, lanes: int) -> Vec:
        return Vec(self, dtype, lanes, "poison")

    def int64(self, value: Vec | int) -> Vec:
        return value.to(int64) if isinstance(value, Vec) else self.constant(value, int64)

    def fresh(self, dtype: DType, lanes: int = 1) -> Vec:
        """A name in the current scope, which the caller defines."""
        return Vec(self, dtype, lanes, f"%v{next(self._serials)}", len(self._scopes) - 1)

    def variable(self, initial: Vec | int) -> Vec:
        """The address of an int64 on the stack. It is made before any control flow."""
        address = self.emit(ADDRESS, 1, "alloca i64")
        self.store(address, self.int64(initial))
        return address

    # ---- Instructions

    def do(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def emit(self, dtype: DType, lanes: int, text: str) -> Vec:
        """An instruction that stays where it is written."""
        result = self.fresh(dtype, lanes)
        self.do(f"{result.text} = {text}")
        return result

    def pure(self, dtype: DType, lanes: int, text: str, *operands: Vec) -> Vec:
        """An instruction whose result depends on its operands alone."""
        scopes = self._scopes
        depth = min(max(scopes[-1].floor, *[operand.depth for operand in operands]), len(scopes) - 1)
        scope = scopes[depth]
        result = scope.memo.get((text, dtype))
        if result is None:
            result = scope.memo[text, dtype] = Vec(self, dtype, lanes, f"%v{next(self._serials)}", depth)
            scope.lines.append(f"{result.text} = {text}")
        return result

    def once(self, key: Hashable, compute: Callable[[], Vec]) -> Vec:
        """`compute()`, unless the current scope has already done it for `key`."""
        memo = self._scopes[-1].memo
        if key not in memo:
            memo[key] = compute()
        return memo[key]

    def call_text(self, result: str, name: str, *args: Vec | str) -> str:
        """A call, for `do`, `emit` or `pure`. A function that the module lacks is declared."""
        if name not in self.module.symbols:
            types = (arg.type if isinstance(arg, Vec) else arg.split()[0] for arg in args)
            self.module.symbols[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def load(self, pointer: Vec, dtype: DType, lanes: int = 1, steady: bool = False) -> Vec:
        """Reads memory. With `steady`, nothing changes it in the enclosing `region` before its last use."""
        if dtype is bool_:
            return self.load(pointer, uint8, lanes, steady).ne(0)
        text = f"load {type_name(dtype, lanes)}, {pointer}, align 1"
        return self.pure(dtype, lanes, text, pointer) if steady else self.emit(dtype, lanes, text)

    def store(self, pointer: Vec, value: Vec) -> None:
        self.do(f"store {value.to(uint8) if value.dtype is bool_ else value}, {pointer}, align 1")

    # ---- Control flow

    @contextmanager
    def region(self) -> Iterator[None]:
        """Straight-line code that no instruction moves out of."""
        with self._scope(self._scopes[-1].label) as inner:
            yield
        self._scopes[-1].lines += inner.lines
        self._scopes[-1].label = inner.label

    def if_(self, condition: Vec, then: Body, otherwise: Body | None = None) -> list[Vec]:
        """Branches on a scalar. Both branches give values of the same types."""
        yes, no, after = self._label(), self._label(), self._label()
        self.do(f"br {condition}, label %{yes}, label %{no}")
        ends = []
        for label, body in (yes, then), (no, otherwise):
            with self._scope(label) as inner:
                values = (body and body()) or ()
            self._scopes[-1].lines += [f"{label}:", *inner.lines, f"br label %{after}"]
            ends.append([(value, f"[{value.text}, %{inner.label}]") for value in values])
        self._begin(after)
        return [self.emit(a.dtype, a.lanes, f"phi {a.type} {x}, {y}") for (a, x), (_, y) in zip(*ends)]

    def loop(self, initial: Sequence[Vec], body: Callable[..., Sequence[Vec]]) -> list[Vec]:
        """Runs `body(*carried)` at least once. It gives whether to go on, then the next carried values."""
        outer, head, after = self._scopes[-1], self._label(), self._label()
        with self._scope(head, outer.floor) as inner:
            carried = [self.fresh(value.dtype, value.lanes) for value in initial]
            again, *updated = body(*carried)
            updated = [value.splat(phi.lanes) for value, phi in zip(updated, carried, strict=True)]
        outer.lines += [f"br label %{head}", f"{head}:"]
        for phi, first, last in zip(carried, initial, updated):
            self.do(f"{phi.text} = phi {phi.type} [{first.text}, %{outer.label}], [{last.text}, %{inner.label}]")
        outer.lines += [*inner.lines, f"br {again}, label %{head}, label %{after}"]
        self._begin(after)
        return [self.emit(last.dtype, last.lanes, f"phi {last.type} [{last.text}, %{inner.label}]") for last in updated]

    def repeat(self, count: Vec | int, body: Body, initial: Sequence[Vec] = ()) -> list[Vec]:
        """Runs `body(index, *carried)`, which gives the next carried values, `count` times: at least once."""
        if count == 1:
            return list(body(self.int64(0), *initial) or ())

        def step(index: Vec, *carried: Vec) -> list[Vec]:
            updated = body(index, *carried) or ()
            return [index + 1 < count, index + 1, *updated]

        return self.loop([self.int64(0), *initial], step)[1:]

    def leave_if(self, condition: Vec, label: str) -> None:
        """Jumps to a label that is yet to be `place`d."""
        after = self._label()
        self.do(f"br {condition}, label %{label}, label %{after}")
        self._begin(after)

    def place(self, label: str) -> None:
        self.do(f"br label %{label}")
        self._begin(label)

    @contextmanager
    def _scope(self, label: str, floor: int | None = None) -> Iterator[_Scope]:
        self._scopes.append(_Scope(label, len(self._scopes) if floor is None else floor))
        yield self._scopes[-1]
        self._scopes.pop()

    def _label(self) -> str:
        return f"b{next(self._serials)}"

    def _begin(self, label: str) -> None:
        self.do(f"{label}:")
        self._scopes[-1].label = label
