"""One activation of a function: its variables, along the path that is being translated.

The IR has no jumps. When one branch of a run-time `if` leaves (by `return`, `break` or `continue`),
the other stays *open*: the statements that follow are emitted into it, and the If is closed where
the function or the loop body ends. Only a jump from deeper inside needs a flag, and so does a long
run of such branches, which would otherwise nest without bound.
"""

import ast
import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.errors import TileSyntaxError
from tilewright.core.location import Location
from tilewright.frontend.forks import Fork, Variables
from tilewright.frontend.session import session
from tilewright.frontend.source import Source
from tilewright.frontend.values import Unusable, ir, name_after
from tilewright.ir.nodes import Value

# What a path takes along when it leaves, besides variables.
RESULT, RETURNED, AGAIN = "$result", "$returned", "$again"
_MOST_OPEN = 12


@dataclass(frozen=True)
class Outcome:
    """How some statements end: by going on to the next, by leaving, or as `has_left` says at run time."""

    stayed: Variables | None
    left: Variables | None
    has_left: Any


@dataclass
class Looping:
    """The innermost run-time loop around a statement."""

    carried: tuple[str, ...]
    assigned: tuple[str, ...]
    breaks: list[Variables] = field(default_factory=list)
    """The assigned variables at each `break`."""
    returns: bool = False


class Frame:
    def __init__(
        self,
        source: Source,
        variables: Variables,
        outer: "Frame | Mapping[str, Any]",
        caller: Location | None,
    ) -> None:
        self.session = session()
        self.source = source
        self.variables = variables
        self.outer = outer
        """Where other names are found: the enclosing frame, or a host function's cells and globals."""
        self.caller = caller
        self.left: Variables | None = None
        """What the current path took along, once it has left."""
        self.loop: Looping | None = None
        self.unrolling = False
        self.is_captured = False
        self.is_guarded = False
        """Whether a run-time condition decides if the current part of an expression is evaluated."""
        self.on_yield: Callable[[Any], None] | None = None
        self._open: list[tuple[Fork, int, Outcome]] = []
        self._floor = 0
        """How many of the open branches lie outside the statements that are being settled."""

    def locate(self, node: ast.expr | ast.stmt) -> Location:
        return self.source.locate(node, self.caller)

    def at(self, node: ast.expr | ast.stmt) -> None:
        """Attributes the next operations to `node`."""
        self.session.step()
        self.session.builder.loc = self.locate(node)

    # ---- Names

    def find(self, name: str) -> Any:
        """What the name stands for, even if that is unusable. Raises KeyError if nothing does."""
        if name in self.variables:
            return self.variables[name]
        if isinstance(self.outer, Frame):
            return self.outer.find(name)
        return self.outer[name] if name in self.outer else vars(builtins)[name]

    def read(self, name: str) -> Any:
        try:
            value = self.find(name)
        except KeyError:
            raise TileSyntaxError(f"The name `{name}` is not defined") from None
        if isinstance(value, Unusable):
            raise value.error(f"`{name}`")
        return value if name in self.variables else self.session.language.adopt(value)

    def write(self, name: str, value: Any) -> None:
        name_after(name, value)
        self.variables[name] = value

    # ---- Jumps

    def return_(self, result: Any) -> None:
        self.left = {**self.variables, RESULT: result} if self.is_captured else {RESULT: result}
        if self.loop:
            self.loop.returns = True
            self.left |= {RETURNED: True, AGAIN: False}

    def break_(self) -> None:
        assert self.loop
        assigned = {name: self.variables[name] for name in self.loop.assigned}
        self.loop.breaks.append(assigned)
        self.left = assigned | {RETURNED: False, AGAIN: False}

    def continue_(self) -> None:
        assert self.loop
        self.left = {name: self.variables[name] for name in self.loop.carried} | {
            RETURNED: False,
            AGAIN: True,
        }

    # ---- Paths

    def branch(self, condition: bool | Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        fork, before, outcomes = Fork(condition, self.variables), self.variables, []
        for side, body in enumerate((then, otherwise)):
            fork.enter(side)
            self.variables, self.left = dict(before), None
            outcomes.append(self.settle(body))
        staying = [side for side in (0, 1) if outcomes[side].stayed is not None]
        if len(staying) == 1:
            self._keep_open(fork, staying[0], outcomes[1 - staying[0]])
            self.resume(outcomes[staying[0]])
        else:
            self.resume(_join(fork, *outcomes))

    def settle(self, body: Callable[[], None]) -> Outcome:
        """Runs `body`, and closes the branches that it leaves open."""
        outer, self._floor = self._floor, len(self._open)
        body()
        outcome, self._floor = self._close(), outer
        return outcome

    def flatten(self) -> None:
        """Between statements, replaces a long run of open branches by one."""
        if len(self._open) - self._floor > _MOST_OPEN:
            self.resume(self._close())

    def _close(self) -> Outcome:
        outcome = Outcome(self.variables, None, False) if self.left is None else Outcome(None, self.left, True)
        while len(self._open) > self._floor:
            fork, side, other = self._open.pop()
            outcome = _join(fork, other, outcome) if side else _join(fork, outcome, other)
        return outcome

    def resume(self, outcome: Outcome) -> None:
        """Goes on from an outcome, on the path that stayed if there is one."""
        if outcome.stayed is None:
            self.left = outcome.left
            return
        if outcome.left is not None:
            self._keep_open(Fork(ir(outcome.has_left), dict(outcome.stayed)), 1, Outcome(None, outcome.left, True))
        self.variables, self.left = outcome.stayed, None

    def _keep_open(self, fork: Fork, side: int, other: Outcome) -> None:
        self._open.append((fork, side, other))
        fork.enter(side)


def _join(fork: Fork, first: Outcome, second: Outcome) -> Outcome:
    stayed = fork.merge_variables(first.stayed, second.stayed)
    left = fork.merge_variables(first.left, second.left)
    has_left = fork.merge(first.has_left, second.has_left)
    fork.close()
    return Outcome(stayed, left, has_left)
