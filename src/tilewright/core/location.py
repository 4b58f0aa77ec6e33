"""Places in the user's source."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line (columns count characters from 0), and the call that it was inlined into."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: "Location | None" = None

    def chain(self) -> Iterator["Location"]:
        """The kernel's own line first, this one last."""
        if self.caller is not None:
            yield from self.caller.chain()
        yield self

    def excerpt(self) -> str:
        """The place, its source line and a caret under the span."""
        heading = f"  {self}" + (f", in {self.function}" if self.function else "")
        line = linecache.getline(self.file, self.line).rstrip()
        text = line.lstrip()
        if not text:
            return heading
        start = max(self.column - (len(line) - len(text)), 0)
        carets = "^" * max(min(self.end_column - self.column, len(text) - start), 1)
        return f"{heading}\n    {text}\n    {' ' * start}{carets}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str


def listing(*places: Location | None) -> list[SourceLine]:
    """The lines of each function that has one of the places, from its `def` to the last of those."""
    functions: dict[tuple[str, str], list[int]] = {}
    for place in (each for loc in places if loc for each in loc.chain()):
        functions.setdefault((place.file, place.function), []).append(place.line)
    shown: dict[tuple[str, int], None] = {}
    for (file, name), lines in functions.items():
        headers = (line for line in range(min(lines), 0, -1) if f"def {name}(" in linecache.getline(file, line))
        shown |= dict.fromkeys((file, line) for line in range(next(headers, min(lines)), max(lines) + 1))
    return [SourceLine(file, line, linecache.getline(file, line).rstrip()) for file, line in shown]
