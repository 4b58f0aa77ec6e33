"""Operations that run per-thread code. Only the back ends that go through the thread IR have them.

A `routine` is the text of a block of thread IR that uses nothing from outside, so no pass of the
tile IR looks into it.
"""

from tilewright.core.errors import TileValueError
from tilewright.ir.nodes import Effect, Op, Values, operation
from tilewright.tile.function import Function


@operation("per_element", Effect.OTHER)
class PerElement(Op):
    """Runs the routine, from scalars to scalars, on each element of `args`, which have the results' shape.

    If that has a side that is no power of two, the last of `args` is a guard: a tile of True. The routine
    does nothing where its guard is False, which is how it is kept off the padding.
    """

    routine: str
    args: Values
    pure: bool = True  # whether it is sure to end, and neither prints nor fails

    @property
    def effect(self) -> Effect:
        return Effect.NONE if self.pure else self.declared_effect


@operation("per_block", Effect.OTHER)
class PerBlock(Op):
    """Runs the routine in a block of exactly `threads` threads, and gives back the tiles among `args`.

    For each of those it gets the address of a row-major copy in shared memory, which it may
    change. Its own `t.shared_base` is the start of `shared_bytes` more.
    """

    routine: str
    args: Values
    threads: int
    shared_bytes: int = 0
    alignment: int = 16


def required_threads(function: Function) -> int | None:
    """The size of block that the function's routines are written for."""
    routines = [op for op in function.body.walk() if isinstance(op, PerBlock)]
    for op in routines:
        if op.threads != routines[0].threads:
            message = f"This routine needs a block of {op.threads} threads, and an earlier one of {routines[0].threads}"
            raise TileValueError(message, op.loc)
    return routines[0].threads if routines else None


def first_foreign(function: Function) -> Op | None:
    return next((op for op in function.body.walk() if isinstance(op, PerElement | PerBlock)), None)
