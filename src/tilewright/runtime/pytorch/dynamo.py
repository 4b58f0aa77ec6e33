"""Gets a launch past Dynamo, which only lets tensors, numbers, strings and tuples into a graph.

Dynamo traces `traced_launch`, which spells the arguments as tagged tuples of those. It does not look into
`_launch_in_graph`, which reads them back.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard

from tilewright.core import dtypes
from tilewright.lang.annotations import ByTarget
from tilewright.runtime import tracing
from tilewright.runtime.buffers import dtype_named
from tilewright.runtime.pytorch.recording import record
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.tracing import DEFINED, Hinted, substituted

_objects: dict[str, Any] = {}
"""The classes and functions that graphs refer to, by token."""


def traced_launch(grid: Sequence[int] | None, function: Any, args: Any, dependent: bool) -> None:
    """`function` is a kernel, or an autotuned one, which has its own grid."""
    hinted = function if isinstance(function, Hinted) else Hinted(function._token, {})
    _launch_in_graph(_spell((hinted.token, hinted.hints, grid, args, dependent)))


def _spell(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # PyTorch 2.11 cannot ask that of the class
        return "named", _token_of(type(value)), *[_spell(item) for item in value]
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple", *[_spell(item) for item in value])
    if isinstance(value, dict):
        return ("dict", *[_spell(pair) for pair in value.items()])
    if isinstance(value, dtypes.DType):
        return "dtype", value.name
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, ByTarget):
        return "by_target", _spell(value._values)
    if isinstance(value, enum.Enum):
        return "enum", _token_of(type(value)), value.name
    if isinstance(value, functools.partial):
        return "partial", _spell(value.func), _spell(value.args), _spell(value.keywords)
    if isinstance(value, FunctionType):
        _guard_on(value)
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return "object", _token_of(value)
    if value is not None and hasattr(type(value), "__dataclass_fields__"):
        fields = [_spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return "record", _token_of(type(value)), *fields
    return value


def _guard_on(function: FunctionType) -> None:
    """By itself, Dynamo guards only on a function's code, which closures over other values share."""
    comptime(_guard_on_identity)
    if f"{_origin(function, function)}" == "around a closure":  # a copy, since Dynamo cannot guard on the result itself
        torch._dynamo.graph_break(msg="a kernel's constant is a function, made in compiled code, that holds a closure")


def _guard_on_identity(context: Any) -> None:
    """Runs inside Dynamo. Only a function that comes from outside the compiled code has a source."""
    variable = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


@torch.compiler.assume_constant_result
def _origin(function: FunctionType, again: FunctionType) -> str:
    """Dynamo makes a function of the compiled code anew for each use, and guards on the plain values that it holds."""
    if function is again:
        return "outside"
    held: list[Any] = []
    parts = [cell.cell_contents for cell in function.__closure__ or ()], function.__defaults__, function.__kwdefaults__
    substituted(parts, (FunctionType, functools.partial), held.append)
    is_plain = all(isinstance(each, FunctionType) and not (each.__closure__ or each.__defaults__) for each in held)
    return "inside" if is_plain else "around a closure"


def _read(spelled: Any) -> Any:
    if not isinstance(spelled, tuple | list):
        return spelled
    tag, *parts = map(_read, spelled)
    match tag:
        case "tuple":
            return tuple(parts)
        case "list":
            return parts
        case "dict":
            return dict(parts)
        case "dtype":
            return dtype_named(parts[0].rstrip("_"))
        case "by_target":
            return ByTarget(**parts[0])
        case "enum":
            return _objects[parts[0]][parts[1]]
        case "partial":
            return functools.partial(parts[0], *parts[1], **parts[2])
        case "object":
            return _objects[parts[0]]
        case "named":
            return tuple.__new__(_objects[parts[0]], parts[1:])
    record = object.__new__(_objects[parts[0]])
    for field, part in zip(dataclasses.fields(record), parts[1:]):
        object.__setattr__(record, field.name, part)
    return record


@torch.compiler.assume_constant_result
def _token_of(value: Any) -> str:
    _objects[token := f"{value.__name__}@{id(value)}"] = value
    return token


@torch.compiler.allow_in_graph
def _launch_in_graph(spelled: tuple) -> None:
    """Runs with fake tensors while the graph is compiled, and with real ones if a back end runs it as it is."""
    token, hints, grid, args, dependent = _read(spelled)
    function = DEFINED[token].replace_hints(**hints) if hints else DEFINED[token]
    if tracing.is_active():
        record(grid, function, args, dependent, is_portable=torch.compiler.is_exporting())
    else:
        Recipe(function, grid, args, dependent).launch(None, ())
