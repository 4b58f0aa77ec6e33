"""The debugger's commands. One that returns True lets the kernel go on."""

import bdb
import cmd
import linecache
import pprint
import re
import traceback
from collections.abc import Callable

from tilewright.backends.base import Grid
from tilewright.backends.interp.debugger.stops import Call, Line, Stops

_SHORT = {
    **{name[0]: name for name in ("break", "continue", "down", "help", "list", "next")},
    **{name[0]: name for name in ("quit", "return", "step", "up", "where")},
    **{"bt": "where", "cl": "clear", "cont": "continue", "exit": "quit", "ll": "longlist", "unt": "until"},
}


class Prompt(cmd.Cmd):
    """One stop."""

    def __init__(self, stops: Stops, block: Grid, stack: list[Call]) -> None:
        super().__init__()
        self.stops, self.block, self.stack = stops, block, stack
        self.depth = len(stack)  # of the selected call
        self.prompt = f"(block {','.join(map(str, block))}) "
        self.intro = f"> {self.call}"
        self.lastcmd = stops.command

    @property
    def call(self) -> Call:
        return self.stack[self.depth - 1]

    def parseline(self, line: str) -> tuple[str | None, str | None, str]:
        command, argument, line = super().parseline(line)
        return _SHORT.get(command or "", command), argument, line

    def onecmd(self, line: str) -> bool:
        self.stops.command = line or self.stops.command
        try:
            return super().onecmd(line)
        except bdb.BdbQuit:
            raise
        except Exception as error:
            print("***", traceback.format_exception_only(error)[-1].strip())
            return False

    # ---- Running

    def _run_until(self, goal: Callable[[list[Call]], bool]) -> bool:
        self.stops.followed, self.stops.goal = self.block, goal
        return True

    def do_step(self, argument: str) -> bool:
        """s(tep): run to this block's next statement, even if that is in a helper."""
        return self._run_until(lambda stack: True)

    def do_next(self, argument: str) -> bool:
        """n(ext): run to the next statement of this function."""
        return self._run_until(lambda stack: len(stack) <= self.depth)

    def do_until(self, argument: str) -> bool:
        """unt(il) [LINE]: run to a later line of this function, or to LINE."""
        depth, line = self.depth, int(argument or self.call.loc.line + 1)
        return self._run_until(lambda stack: len(stack) < depth or (len(stack) == depth and stack[-1].loc.line >= line))

    def do_return(self, argument: str) -> bool:
        """r(eturn): run until this function has returned."""
        return self._run_until(lambda stack: len(stack) < self.depth)

    def do_continue(self, argument: str) -> bool:
        """c(ont(inue)): run until any block reaches a breakpoint."""
        return True

    def do_block(self, argument: str) -> bool:
        """block X [Y [Z]]: run until that block reaches a breakpoint or this line. Alone: show the block."""
        if not argument:
            print(f"Block {self.block} of a grid of {self.stops.grid}")
            return False
        x, y, z, *extra = *map(int, re.split(r"[\s,]+", argument.strip("()[], "))), 0, 0
        if len(extra) > 2 or not all(0 <= at < size for at, size in zip((x, y, z), self.stops.grid)):
            raise ValueError(f"there is no block {argument} in a grid of {self.stops.grid}")
        if (x, y, z) in self.stops.finished:
            raise ValueError(f"block {(x, y, z)} has already finished")
        line = self.call.line
        self.stops.followed, self.stops.goal = (x, y, z), lambda stack: stack[-1].line == line
        return True

    def do_quit(self, argument: str) -> bool:
        """q(uit): abandon the launch."""
        raise bdb.BdbQuit

    def do_EOF(self, argument: str) -> bool:
        """At the end of the input, the launch runs to its end."""
        print()
        self.stops.breakpoints.clear()
        return True

    # ---- Breakpoints

    def _line(self, text: str) -> Line:
        file, _, number = text.strip().rpartition(":")
        for line in sorted(self.stops.statements):
            if line[1] == int(number) and line[0].endswith(file or self.call.loc.file):
                return line
        raise ValueError(f"no statement of this kernel starts at line {text}")

    def do_break(self, argument: str) -> None:
        """b(reak) [FILE:]LINE[, CONDITION]: stop there. Alone: list the breakpoints."""
        place, _, condition = argument.partition(",")
        shown = [self._line(place)] if place else list(self.stops.breakpoints)
        if place:
            self.stops.breakpoints[shown[0]] = condition.strip()
        for file, line in shown:
            condition = self.stops.breakpoints[file, line]
            print(f"Breakpoint at {file}:{line}" + (condition and f", if {condition}"))

    def do_clear(self, argument: str) -> None:
        """cl(ear) [[FILE:]LINE]: remove a breakpoint, or all, even breakpoint(), for this launch."""
        for line in [self._line(argument)] if argument else list(self.stops.breakpoints):
            self.stops.breakpoints.pop(line, None)

    # ---- Looking around

    def default(self, line: str) -> None:
        if (value := self.call.evaluate(line.removeprefix("!").strip())) is not None:
            print(repr(value))

    def do_p(self, argument: str) -> None:
        """p EXPRESSION: print it. Tiles and arrays are NumPy arrays, and `np` is NumPy."""
        print(repr(self.call.evaluate(argument)))

    def do_pp(self, argument: str) -> None:
        """pp EXPRESSION: print it, with line breaks."""
        pprint.pp(self.call.evaluate(argument))

    def do_locals(self, argument: str) -> None:
        """locals: list the variables."""
        for name, value in self.call.variables().items():
            print(name, "=", f"{value.dtype}{list(value.shape)}" if hasattr(value, "flat") else repr(value))

    def _list(self, first: int, last: int) -> None:
        file, current = self.call.line
        for number, text in list(enumerate(linecache.getlines(file), 1))[max(first - 1, 0) : last]:
            marks = "B" if (file, number) in self.stops.breakpoints else " "
            print(f"{number:4} {marks}{'->' if number == current else '  '} {text.rstrip()}")

    def do_list(self, argument: str) -> None:
        """l(ist) [LINE | FIRST, LAST]: show the source around the current line, or around LINE."""
        lines = [int(number) for number in argument.split(",")] if argument.strip(".") else [self.call.loc.line]
        self._list(*(lines if len(lines) > 1 else (lines[0] - 5, lines[0] + 5)))

    def do_longlist(self, argument: str) -> None:
        """longlist, ll: show the function's source."""
        self._list(*self.call.statement.scope.lines)

    def do_where(self, argument: str) -> None:
        """w(here): show the calls that lead here, the kernel first."""
        for call in self.stack:
            print(">" if call is self.call else " ", call)

    def _select(self, depth: int) -> None:
        self.depth = min(max(depth, 1), len(self.stack))
        print(">", self.call)

    def do_up(self, argument: str) -> None:
        """u(p) [COUNT]: select the caller."""
        self._select(self.depth - int(argument or 1))

    def do_down(self, argument: str) -> None:
        """d(own) [COUNT]: select the callee."""
        self._select(self.depth + int(argument or 1))

    def do_help(self, argument: str) -> None:
        """h(elp) [COMMAND]: describe the commands. Anything else, or anything after `!`, is an expression."""
        wanted = f"do_{_SHORT.get(argument, argument)}"
        for name, command in vars(Prompt).items():
            if name.startswith(wanted) and name != "do_EOF":
                print(command.__doc__)
