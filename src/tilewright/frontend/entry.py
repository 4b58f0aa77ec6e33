"""Entering a kernel's own function, whose arguments come in the order of its parameters."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from tilewright.core import settings
from tilewright.core.extensions import Extension
from tilewright.frontend import strict
from tilewright.frontend.calls import Closure
from tilewright.frontend.reads import is_ours, reads
from tilewright.frontend.session import session
from tilewright.frontend.source import Source


def parameter_names(source: Source) -> list[str]:
    """In the order of a launch's arguments. `*args` counts as one."""
    declared = source.node.args
    return [arg.arg for arg in (*declared.posonlyargs, *declared.args, declared.vararg, *declared.kwonlyargs) if arg]


def enter(kernel: FunctionType, values: Sequence[Any]) -> None:
    """Translates the kernel, with a value for each of its `parameter_names`."""
    session().is_strict = settings.current().strict and not is_ours(kernel)
    function = Closure.of(kernel)
    declared = function.source.node.args
    if declared.vararg:
        strict.extension(Extension.VARIADIC)
    for value in values:
        reads().came_from_outside(value)
        strict.argument(value)
    count = len(declared.posonlyargs) + len(declared.args)
    args, rest = list(values[:count]), list(values[count:])
    if declared.vararg:
        args += rest.pop(0)
    function(*args, **{parameter.arg: value for parameter, value in zip(declared.kwonlyargs, rest, strict=True)})
