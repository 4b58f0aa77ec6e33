"""What a kernel names in its text. A stored result is filed under this, which needs no translation.

The rule is part of the stored format: a change to it would orphan the results that users have.
"""

import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from tilewright.frontend import bytecode
from tilewright.frontend.places import ABSENT, Access, Capture


def named_by(kernel: FunctionType) -> tuple[list[FunctionType], list[tuple[str, Any]]]:
    """The kernel and its helpers; and each name that they use, directly or in a module, with its value."""
    functions = [kernel]
    bindings: list[tuple[str, Any]] = []
    for function in functions:
        for path in bytecode.paths(function.__code__):
            for name, value in _along(function, path):
                bindings.append((name, value))
                if (helper := _helper_in(value, kernel)) and helper not in functions:
                    functions.append(helper)
    return functions, bindings


def _along(function: FunctionType, path: bytecode.Path) -> Iterator[tuple[str, Any]]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    access, holder = (Access.CELL, cells[path[0]]) if path[0] in cells else (Access.ITEM, function.__globals__)
    for name in path:
        if (value := Capture.of(access, holder, name).value) is ABSENT:
            return
        yield name, value
        if not isinstance(value, ModuleType) or value.__name__.partition(".")[0] == bytecode.PACKAGE:
            return
        access, holder = Access.ITEM, vars(value)


def _helper_in(value: Any, kernel: FunctionType) -> FunctionType | None:
    """The function under any decorators, if it is of the kernel's package or the user's program, not a library's."""
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(function, FunctionType) or bytecode.package_of(function) == bytecode.PACKAGE:
        return None
    is_foreign = bytecode.is_installed(function) and bytecode.package_of(function) != bytecode.package_of(kernel)
    return None if is_foreign else function
