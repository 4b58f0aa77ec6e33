"""Functions as constants.

A `lambda` in a launch is a new object every time. So that it is not compiled every time, the first function that was
seen stands for all that have its code, its globals, and equal defaults and closure variables.
"""

import functools
from collections.abc import Hashable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from tilewright.core.signature import ConstantSpec
from tilewright.runtime.captures import is_literal

Callables = FunctionType | BuiltinFunctionType | MethodType | functools.partial

_MOST_REMEMBERED = 4096
_first_seen: dict[Hashable, Any] = {}


def representative(function: Any) -> Any:
    """The first function seen that means what this one does now."""
    meaning = _meaning(function, ())
    first = _first_seen.get(meaning)
    if first is function or (first is not None and _meaning(first, ()) == meaning):
        return first
    if len(_first_seen) >= _MOST_REMEMBERED:
        _first_seen.clear()
    _first_seen[meaning] = function
    return function


def _meaning(value: Any, within: tuple[Any, ...]) -> Hashable:
    """Equal for values that a kernel cannot tell apart. `within` has the functions that lead to this value."""

    def of_each(*parts: Any) -> Hashable:
        return type(value), *(_meaning(part, (*within, value)) for part in parts)

    if is_literal(value):
        return ConstantSpec(value)
    if type(value) is tuple:
        return of_each(*value)
    if any(value is outer for outer in within):
        return id(value)
    match value:
        case FunctionType():
            keywords = tuple((value.__kwdefaults__ or {}).items())
            cells = map(_contents, value.__closure__ or ())
            return of_each(value.__code__, value.__globals__, value.__defaults__, keywords, *cells)
        case MethodType():
            return of_each(value.__func__, value.__self__)
        case functools.partial():
            return of_each(value.func, value.args, tuple(value.keywords.items()))
    return id(value)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return cell
