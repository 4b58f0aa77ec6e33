"""The NumPy interpreter, which defines what the tile IR means, and the tools that watch it run."""

from tilewright.backends.base import Grid, Slots
from tilewright.backends.interp.execution import Program
from tilewright.backends.interp.scheduler import run_grid
from tilewright.backends.interp.state import Launch
from tilewright.core.target import Target
from tilewright.tile.function import Function


class Interpreter:
    """Runs a kernel's blocks one at a time, each operation on whole tiles."""

    def __init__(self, function: Function, check: bool) -> None:
        self.program = Program(function.clone())
        self.check = check

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        run_grid(self.program, Launch(self.program.function, grid, slots))


def build(function: Function, target: Target, check: bool = False) -> Interpreter:
    """An executable for host memory; with `check`, under the sanitizer. No result depends on `target`."""
    return Interpreter(function, check)
