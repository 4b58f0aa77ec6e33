"""What the runtime asks of a back end."""

from collections.abc import Sequence
from typing import Protocol

Grid = tuple[int, int, int]
Slots = Sequence[bool | int | float]


class Executable(Protocol):
    """A compiled kernel. Each back end's package has `build(function, target) -> Executable`.

    `build` takes a `tile.function.Function` and leaves it unchanged.
    """

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        """Runs a grid that is not empty. Host back ends finish before they return."""
