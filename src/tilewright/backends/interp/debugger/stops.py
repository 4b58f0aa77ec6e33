"""Where a block is, and whether it is to stop there."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.interp.memory import Window
from tilewright.backends.interp.state import Launch
from tilewright.core.location import Location
from tilewright.ir.numerics import host_dtype
from tilewright.tile.notes import Breakpoint, Statement

Line = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Call:
    """A function that a block is in, as it was when its current statement started."""

    statement: Statement
    loc: Location
    contents: list[Any]

    @property
    def line(self) -> Line:
        return self.loc.file, self.loc.line

    def variables(self) -> dict[str, Any]:
        return self.statement.scope.variables([_shown(content) for content in self.contents])

    def evaluate(self, expression: str) -> Any:
        return eval(expression, {"np": np, **self.statement.scope.globals, **self.variables()})

    def __str__(self) -> str:
        text = linecache.getline(*self.line).strip()
        return f"{self.loc.file}({self.loc.line}){self.loc.function}()\n-> {text}"


def _shown(content: Any) -> Any:
    """A tile is a copy, but an array is the memory itself."""
    if isinstance(content, Window):
        return content.array() if content.size else np.empty(content.extents, host_dtype(content.dtype))
    return np.array(content) if content.shape else content.item()


class Stops:
    """Breakpoints and stepping. While one block is followed, no other stops."""

    def __init__(self, launch: Launch) -> None:
        self.grid = launch.grid
        placed = [(op, (op.loc.file, op.loc.line)) for op in launch.function.body.walk() if op.loc]
        self.statements = {line for op, line in placed if isinstance(op, Statement)}
        self.written = {line for op, line in placed if isinstance(op, Breakpoint)}
        self.breakpoints = dict.fromkeys(sorted(self.written), "")  # with their conditions
        self.finished: set[Grid] = set()
        self.followed: Grid | None = None
        self.goal: Callable[[list[Call]], bool] | None = None
        self.latest: Call | None = None
        self.command = ""  # which an empty line repeats

    def reached(self, block: Grid, stack: list[Call], op: Statement | Breakpoint) -> bool:
        call = stack[-1]
        if self.followed not in (None, block) or call is self.latest:
            return False
        at_goal = isinstance(op, Statement) and self.goal is not None and self.goal(stack)
        is_its_turn = isinstance(op, Breakpoint) == (call.line in self.written)
        if not (at_goal or (is_its_turn and self._breaks(call))):
            return False
        self.followed, self.goal, self.latest = None, None, call
        return True

    def _breaks(self, call: Call) -> bool:
        if not (condition := self.breakpoints.get(call.line)):
            return condition is not None
        try:
            return bool(np.any(call.evaluate(condition)))
        except Exception as error:
            print(f"*** In the breakpoint's condition: {error!r}")
            return True

    def retire(self, block: Grid) -> None:
        self.finished.add(block)
        if self.followed == block:
            print(f"--Block {block} has finished--")
            self.followed = self.goal = None
