"""The names from outside that a kernel uses: globals, variables of enclosing functions, and helpers.

Their values are compiled in, so the code is stale once one of them is bound to something else.
"""

import dis
import functools
import inspect
import os
import sysconfig
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tilewright.core.signature import ConstantSpec

_UNBOUND = object()
_PACKAGE = __name__.partition(".")[0]


class Capture(NamedTuple):
    """The native launch path reads these too."""

    holder: dict[str, Any] | CellType
    name: str
    value: Any

    @property
    def is_current(self) -> bool:
        return _read(self.holder, self.name) is self.value


def captures_of(kernel: FunctionType) -> tuple[Capture, ...]:
    """What the kernel and its helpers name now, directly or as an attribute of a module."""
    found: dict[tuple[int, str], Capture] = {}
    functions = [kernel]
    for function in functions:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for path in _paths(function.__code__):
            for capture in _along(cells.get(path[0], function.__globals__), path):
                found[id(capture.holder), capture.name] = capture
                if (helper := helper_in(capture.value, kernel)) and helper not in functions:
                    functions.append(helper)
    return tuple(found.values())


def mean_the_same(first: Sequence[Capture], second: Sequence[Capture]) -> bool:
    """Whether each name has kept its object, or has an equal number or string in its place."""
    return len(first) == len(second) and all(
        a.value is b.value or (is_literal(a.value) and ConstantSpec(a.value) == ConstantSpec(b.value))
        for a, b in zip(first, second)
    )


def is_literal(value: Any) -> bool:
    return all(map(is_literal, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def helper_in(value: Any, kernel: FunctionType) -> FunctionType | None:
    """The function under any decorators, if it is of the kernel's package or the user's program, not a library's."""
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(function, FunctionType) or _package(function) == _PACKAGE:
        return None
    is_installed = function.__code__.co_filename.startswith(_library_folders())
    return None if is_installed and _package(function) != _package(kernel) else function


def _along(holder: dict[str, Any] | CellType, path: Sequence[str]) -> Iterator[Capture]:
    for name in path:
        if (value := _read(holder, name)) is _UNBOUND:
            return
        yield Capture(holder, name, value)
        if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] == _PACKAGE:
            return
        holder = vars(value)


def _read(holder: dict[str, Any] | CellType, name: str) -> Any:
    try:
        return holder[name] if isinstance(holder, dict) else holder.cell_contents
    except (KeyError, ValueError):
        return _UNBOUND


@functools.lru_cache(1024)
def _paths(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The dotted names that the code loads from outside itself, as in `("config", "SCALE")`."""
    paths: list[tuple[str, ...]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if is_open and kind in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (name,)
        elif kind != "EXTENDED_ARG" and (is_open := kind in ("LOAD_GLOBAL", "LOAD_DEREF")):
            paths.append((name,))
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        paths += _paths(inner)
    return tuple(dict.fromkeys(path for path in paths if path[0] not in code.co_cellvars))


def _package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
