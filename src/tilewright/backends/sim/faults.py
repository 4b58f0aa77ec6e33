"""Reporting what went wrong, and where."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.ir.nodes import Op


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
