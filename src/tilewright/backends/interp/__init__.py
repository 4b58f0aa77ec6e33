"""The NumPy interpreter, which defines what the tile IR means, and the tools that watch it run."""

import bdb

from tilewright.backends.base import Grid, Slots
from tilewright.backends.interp import sanitizer, trace
from tilewright.backends.interp.debugger import Debugger
from tilewright.backends.interp.execution import Program
from tilewright.backends.interp.scheduler import run_grid
from tilewright.backends.interp.state import Launch
from tilewright.core import settings
from tilewright.core.errors import TileError
from tilewright.core.target import Target
from tilewright.tile.function import Function
from tilewright.tile.notes import has_breakpoint


class Interpreter:
    """Runs a kernel's blocks one at a time, each operation on whole tiles."""

    def __init__(self, function: Function, check: bool) -> None:
        self.program = Program(function.clone())
        self.check = check
        self.has_breakpoint = has_breakpoint(function)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        launch = Launch(self.program.function, grid, slots)
        if self.check:
            launch.observers += sanitizer.observers(launch, settings.current().checks)
        launch.observers += trace.observers(launch)
        if self.has_breakpoint:
            launch.observers.insert(0, Debugger(launch))
        try:
            run_grid(self.program, launch)
        except (TileError, bdb.BdbQuit) as error:  # The interpreter's lines would bury the user's.
            raise error.with_traceback(None) from None


def build(function: Function, target: Target, check: bool = False) -> Interpreter:
    """An executable for host memory; with `check`, under the sanitizer. No result depends on `target`."""
    return Interpreter(function, check)
