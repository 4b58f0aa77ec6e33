"""The wgmmas that have been issued and not yet waited for, within one block of code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tilewright.gpu.emitter import Emitter
from tilewright.ir.nodes import Value, Values, types_of
from tilewright.thread import ops as t

FIRST_TURN_BARRIER = 3  # and the one after it; 0 to 2 are the block's and the two teams'


class Lender(Protocol):
    """Shared memory that is on loan until the wgmmas that read it have finished."""

    def release(self, ticket: Value, maybe: bool = False) -> None:
        """Gives it back. If `maybe`, the ticket may be negative, which means that nothing is owed."""

    def postpone(self, ticket: Value | None) -> None:
        """Remembers a ticket, or that there is none, until the loop's next trip."""

    def postponed(self) -> Value: ...


@dataclass
class Group:
    """One commit group, or all that a loop's last trip left behind."""

    accumulators: dict[Value, Values]
    loans: list[tuple[Lender, Value | None]] = field(default_factory=list)  # None: the postponed ticket
    borrows_registers: bool = False  # it reads registers that the loop's next trip would overwrite at once


@dataclass
class Turns:
    """Two warpgroups pass a token, so that one does vector work while the other uses the tensor cores."""

    b: Emitter
    warpgroup: Value

    def take(self) -> None:
        self.b.emit(t.Barrier(self.b.add(self.warpgroup, FIRST_TURN_BARRIER), 256))

    def give(self) -> None:
        self.b.emit(t.Barrier(self.b.apply("sub", FIRST_TURN_BARRIER + 1, self.warpgroup), 256, wait=False))


@dataclass
class Flight:
    b: Emitter
    land: Callable[[Value, Values], None]  # is told of each accumulator that can be read again
    groups: list[Group] = field(default_factory=list)
    turns: Turns | None = None
    has_turn: bool = False

    def take_turn(self) -> None:
        if self.turns and not self.has_turn:
            self.turns.take()
            self.has_turn = True

    def give_turn(self) -> None:
        if self.turns and self.has_turn:
            self.turns.give()
            self.has_turn = False

    def claim(self, tile: Value) -> Values | None:
        """Takes over the registers of `tile`, if it is in flight, for the one operation that uses it."""
        return next((group.accumulators.pop(tile) for group in self.groups if tile in group.accumulators), None)

    def lend(self, lender: Lender, ticket: Value) -> None:
        """Releases once everything issued so far has finished."""
        if self.groups:
            self.groups[-1].loans.append((lender, ticket))
        else:
            lender.release(ticket)

    def settle(self, wanted: Callable[[Group], bool] = lambda group: True) -> None:
        """Waits for the last group that is `wanted`, and so for all before it."""
        count = max((i + 1 for i, group in enumerate(self.groups) if wanted(group)), default=0)
        if count:
            self.give_turn()
            self._retire(count)

    def make_room(self) -> None:
        """Frees the registers of all groups but the newest, which keeps the tensor cores busy meanwhile."""
        if len(self.groups) > 1:
            self._retire(len(self.groups) - 1)

    def _retire(self, count: int) -> None:
        finished, self.groups = self.groups[:count], self.groups[count:]
        tiles = {tile: parts for group in finished for tile, parts in group.accumulators.items()}
        registers = tuple(part for parts in tiles.values() for part in parts)
        ready = iter(self.b.emit(t.WgmmaWait(len(self.groups), registers), *types_of(registers)))
        for tile, parts in tiles.items():
            self.land(tile, tuple(next(ready) for _ in parts))
        for group in finished:
            for lender, ticket in group.loans:
                lender.release(ticket or lender.postponed(), maybe=ticket is None)
