"""A generated kernel as a tree of statements, and as the text of a case."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fuzz.arrays import Alternating, Array

Argument = Array | Alternating | list[Array] | int
Body = tuple["Statement", ...]


@dataclass(frozen=True, eq=False)
class Statement:
    """A line, with the suites under it if it opens any."""

    text: str
    defines: str = ""
    """The variable that it binds for the first time."""
    body: Body = ()
    otherwise: Body = ()
    simpler: tuple[str, ...] = ()
    """Lines that may stand in for this one, and keep the kernel valid."""
    probe: str = ""
    """A line that stores the variable."""

    def walk(self) -> Iterator["Statement"]:
        yield self
        for inner in self.body + self.otherwise:
            yield from inner.walk()

    def lines(self, indent: str) -> Iterator[str]:
        yield from (indent + line for line in self.text.split("\n"))
        if self.text.endswith(":") or self.body:
            yield from suite(self.body, indent + "    ")
        if self.otherwise:
            yield f"{indent}else:"
            yield from suite(self.otherwise, indent + "    ")


def suite(body: Body, indent: str) -> list[str]:
    return [line for statement in body for line in statement.lines(indent)] or [f"{indent}pass"]


def names_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


@dataclass(frozen=True)
class Program:
    grid: tuple[int, ...]
    hints: str
    arguments: dict[str, Argument]
    """By parameter. Those that the body does not name are left out of the case."""
    annotations: dict[str, str]
    body: Body
    """It runs once for each value of `b`, the number of a block."""
    blocks: int | None = None
    """If given, `b` counts this far, and the grid's blocks take its values in turn."""
    launches: int = 1
    dependent: bool = False
    """Whether each launch may start before the last has finished."""
    waits: bool = False
    """Whether the kernel begins by waiting for the last launch."""

    def statements(self) -> list[Statement]:
        return [inner for statement in self.body for inner in statement.walk()]

    def used_arguments(self) -> dict[str, Argument]:
        named = names_in(" ".join(statement.text for statement in self.statements()))
        return {name: argument for name, argument in self.arguments.items() if name in named}

    def __str__(self) -> str:
        """A case: Python that defines `kernel`, GRID and ARGS, and may define LAUNCHES and DEPENDENT."""
        arguments = self.used_arguments()
        annotated = [f"{name}: {self.annotations[name]}" if name in self.annotations else name for name in arguments]
        alternates = any(isinstance(argument, Alternating) for argument in arguments.values())
        lines = ["import tilewright as ct", f"from fuzz.arrays import {'Alternating, ' * alternates}Array", ""]
        lines += [f"GRID = {self.grid}"]
        if self.launches > 1:
            lines += [f"LAUNCHES = {self.launches}", f"DEPENDENT = {self.dependent}"]
        lines += ["ARGS = [", *(f"    {argument!r},  # {name}" for name, argument in arguments.items())]
        lines += ["]", "", "", "@ct.kernel" + (self.hints and f"({self.hints})")]
        lines += [f"def kernel({', '.join(annotated)}):"]
        if self.waits:
            lines += ["    ct.grid_dependency_control_wait()"]
        return "\n".join([*lines, *suite(self._numbered(), "    "), ""])

    def _numbered(self) -> Body:
        terms = [f"{math.prod(self.grid[:axis])} * ct.bid({axis})" for axis in range(1, len(self.grid))]
        first = " + ".join(["ct.bid(0)", *terms])
        if self.blocks is None:
            return Statement(f"b = {first}"), *self.body
        step = " * ".join(f"ct.num_blocks({axis})" for axis in range(len(self.grid)))
        return (Statement(f"for b in range({first}, {self.blocks}, {step}):", body=self.body),)
