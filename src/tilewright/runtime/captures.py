"""Whether what a kernel's translations have read from outside still means what it did."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.core.signature import ConstantSpec
from tilewright.frontend.places import Access, Capture


def _are_current(captures: tuple[Capture, ...]) -> bool:
    return all(capture.is_current for capture in captures)


are_current: Callable[[tuple[Capture, ...]], bool] = _are_current
"""Whether each place holds the very object that it did. The C extension brings a faster function."""


def renewed(captures: Sequence[Capture]) -> tuple[Capture, ...] | None:
    """The places with what they hold now, if each has kept its object or has an equal literal in its stead."""
    now = tuple(capture.again() for capture in captures)
    return now if all(map(_means_the_same, captures, now)) else None


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _means_the_same(old: Capture, new: Capture) -> bool:
    if old.access is Access.CONTENTS:
        return len(old.value) == len(new.value) and all(map(_is_equivalent, old.value, new.value))
    return _is_equivalent(old.value, new.value)


def _is_equivalent(old: Any, new: Any) -> bool:
    return old is new or (is_literal(old) and is_literal(new) and ConstantSpec(old) == ConstantSpec(new))
