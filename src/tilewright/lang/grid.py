"""The block's place in the grid, and what it may assume."""

from typing import Any

from tilewright.core.dtypes import int32
from tilewright.core.errors import TileTypeError
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.lang.operands import as_integer, constant_int, emit, expected
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Assume, AwaitGrid, BlockId, GridBarrier, LaunchDependents, NumBlocks


def _grid_axis(axis: Any) -> int:
    if (number := constant_int(axis, "The axis")) not in (0, 1, 2):
        raise expected("An axis of the grid", "0, 1 or 2", axis)
    return number


def bid(axis: Any) -> Tile:
    """This block's index along axis 0, 1 or 2 of the grid, as an int32.

    >>> ct.bid(0)
    0
    """
    return emit(BlockId(_grid_axis(axis)), int32)


def num_blocks(axis: Any) -> Tile:
    """The number of blocks along axis 0, 1 or 2 of the grid, as an int32.

    >>> ct.num_blocks(2)
    1
    """
    return emit(NumBlocks(_grid_axis(axis)), int32)


def grid_barrier() -> None:
    """Waits until every block has come here; then each sees what all wrote before. An extension.

    On a GPU the launch is cooperative, so the whole grid must fit on the device at once.

    >>> ct.atomic_add(vector, 0, 1)
    0
    >>> ct.grid_barrier()
    >>> ct.load(vector, 0, ()) == ct.num_blocks(0)
    1
    """
    builder().emit(GridBarrier())


def grid_dependency_control_wait() -> None:
    """Under a programmatic dependent launch, waits until the kernel before has finished its writes.

    >>> ct.grid_dependency_control_wait()
    >>> ct.load(vector, 0, 2)
    [0, 1]
    """
    builder().emit(AwaitGrid())


def grid_dependency_control_launch_dependents() -> None:
    """Lets a kernel that was launched as this one's dependent start. It must still wait for the results.

    >>> ct.grid_dependency_control_launch_dependents()
    """
    builder().emit(LaunchDependents())


def assume_divisible_by(x: Any, divisor: Any) -> Tile:
    """An integer scalar, with the promise that a constant divides it. That can widen memory accesses.

    >>> ct.assume_divisible_by(vector.shape[0], 4)
    8
    """
    scalar, divisor = as_integer(x, "`x`"), constant_int(divisor, "The divisor")
    if divisor < 1:
        raise expected("The divisor", "positive", divisor)
    if (number := known(scalar)) is None:
        return emit(Assume(ir(scalar), divisor), scalar.dtype)
    if number % divisor:
        raise TileTypeError(f"{number} is not divisible by {divisor}")
    return x
