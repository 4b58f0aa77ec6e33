"""What the runtime asks of a back end."""

from collections.abc import Sequence
from typing import Protocol

from tilewright.thread.kernel import AtLaunch, ListColumn, Slot, TensorMap

Grid = tuple[int, int, int]
Slots = Sequence[bool | int | float]


class Table(int):
    """The slot that holds the address of a list's table. It keeps the `rows` too, where the host can read them."""

    rows: Sequence[Slots]

    def __new__(cls, address: int, rows: Sequence[Slots]) -> "Table":
        table = super().__new__(cls, address)
        table.rows = rows
        return table


def map_numbers(tensor_map: TensorMap, slots: Slots) -> tuple[int, tuple[int, ...], tuple[int, ...]] | None:
    """A tensor map's address, extents and strides in one launch.

    None if a list's arrays differ in a stride, or if a window's address is that of an empty array.
    """
    if not all(_number(extent, slots) for extent in tensor_map.base_extents):
        return None
    wanted, rank = (tensor_map.base, *tensor_map.extents, *tensor_map.strides), len(tensor_map.extents)
    found = tuple(number for each in wanted if (number := _number(each, slots)) is not None)
    return (found[0], found[1 : 1 + rank], found[1 + rank :]) if len(found) == len(wanted) else None


def _number(number: AtLaunch, slots: Slots) -> int | None:
    if isinstance(number, ListColumn):
        table = slots[number.table]
        rows = table.rows if isinstance(table, Table) else ()
        found = {int(row[number.column]) for row in (rows[:1] if number.first else rows)}
        return found.pop() if len(found) == 1 else None
    return int(slots[number.index]) if isinstance(number, Slot) else number


class Executable(Protocol):
    """A compiled kernel. Each back end's package has `build(function, target) -> Executable`.

    `build` takes a `tile.function.Function` and leaves it unchanged.
    """

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        """Runs a grid that is not empty. Host back ends finish before they return."""
