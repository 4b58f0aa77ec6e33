"""Reporting what went wrong, and where."""

import functools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.backends.base import Grid
from tilewright.core.errors import TileCheckError
from tilewright.ir.nodes import Op
from tilewright.ir.printer import Printer
from tilewright.thread.kernel import Kernel


class Fault(Exception):
    """Something that the hardware forbids. Whoever runs the operation adds the place."""


@dataclass(slots=True)
class Wait:
    """What a blocked warp hands to the scheduler."""

    op: Op
    over: Callable[[], bool]
    reason: Callable[[], str]


def mention(op: Op) -> str:
    return f"`{op.mnemonic}`" + (f" at {op.loc}" if op.loc else "")


class Listing:
    """A kernel's text, which is printed only when there is something to report."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def cite(self, op: Op) -> str:
        """The operation as it stands in the text."""
        return textwrap.shorten(self._printer.heading(op), 200)

    @functools.cached_property
    def _printer(self) -> Printer:
        printer = Printer()
        printer.lines.append("")
        printer.region(self.kernel.body)
        return printer


@dataclass(frozen=True, eq=False, slots=True)
class Place:
    """Where a warp stands in its launch. It is what a record of the warp's deeds keeps of it."""

    listing: Listing
    position: Grid  # of its block
    cluster: int  # the number of its cluster, in the order in which they start
    rank: int  # of its block in the cluster
    warp: int
    agent: int  # of its first lane

    def __str__(self) -> str:
        return f"warp {self.warp} of block {self.position}"

    def error(self, op: Op, fault: Fault | str) -> TileCheckError:
        return TileCheckError(f"{fault}\n  in {self.listing.kernel.name}, {self}, at: {self.listing.cite(op)}", op.loc)
