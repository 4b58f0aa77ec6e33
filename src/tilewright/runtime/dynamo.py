"""A launch as `torch.compile` sees it: one operator, which mutates the tensors that the kernel stores to.

Dynamo traces `traced_launch`, which spells the arguments as tagged tuples. `_launch_in_graph` then
sees fake tensors and symbolic integers, and hands the operator those and a JSON recipe for the rest.
"""

import dataclasses
import enum
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.core import dtypes
from tilewright.core.errors import TileError
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, Spec, TupleSpec, field_names, is_named_tuple
from tilewright.lang.annotations import ByTarget
from tilewright.runtime import fastpath, pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST, Buffer, dtype_named
from tilewright.runtime.kernel import kernel
from tilewright.runtime.tracing import DEFINED, Hinted, substituted

_classes: dict[str, Any] = {}
_parse = functools.lru_cache(1024)(json.loads)


def traced_launch(grid: Sequence[int] | None, function: Any, args: Sequence[Any], dependent: bool) -> None:
    """`function` is a kernel, or an autotuned one, which has its own grid."""
    hinted = function if isinstance(function, Hinted) else Hinted(function._token, {})
    _launch_in_graph(_spell((hinted.token, tuple(hinted.hints.items()), grid, args, dependent)))


def _spell(value: Any) -> Any:
    if isinstance(value, tuple) and is_named_tuple(type(value)):
        return "named", _class_token(type(value)), *[_spell(item) for item in value]
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple", *[_spell(item) for item in value])
    if isinstance(value, dtypes.DType):
        return "dtype", value.name
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, ByTarget):
        return "by_target", _spell(tuple(value._values.items()))
    if isinstance(value, enum.Enum):
        return "enum", _class_token(type(value)), value.name
    if value is not None and hasattr(type(value), "__dataclass_fields__"):
        fields = [_spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return "record", _class_token(type(value)), *fields
    return value


def _read(spelled: Any, operands: dict[str, Sequence[Any]]) -> Any:
    if not isinstance(spelled, list):
        return spelled
    tag, *parts = (_read(part, operands) for part in spelled)
    match tag:
        case "tuple" | "list":
            return parts if tag == "list" else tuple(parts)
        case "dtype":
            return dtype_named(parts[0].rstrip("_"))
        case "by_target":
            return ByTarget(**dict(parts[0]))
        case "enum":
            return _classes[parts[0]][parts[1]]
        case "named":
            return tuple.__new__(_classes[parts[0]], parts[1:])
        case "record":
            record = object.__new__(_classes[parts[0]])
            for field, part in zip(dataclasses.fields(record), parts[1:]):
                object.__setattr__(record, field.name, part)
            return record
    return operands[tag][parts[0]]


@torch.compiler.assume_constant_result
def _class_token(cls: type) -> str:
    _classes[token := f"{cls.__name__}@{id(cls)}"] = cls
    return token


@torch.compiler.allow_in_graph
def _launch_in_graph(spelled: tuple) -> None:
    tensors: list[torch.Tensor] = []
    integers: list[Any] = []

    def operand(value: Any) -> Any:
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        tag, held = ("tensor", tensors) if isinstance(value, torch.Tensor) else ("integer", integers)
        if not any(each is value for each in held):
            held.append(value)
        return tag, [each is value for each in held].index(True)

    recipe = substituted(spelled, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool, operand)
    token, _, _, args, _ = _read(json.loads(json.dumps(recipe)), {"tensor": tensors, "integer": integers})
    # A view of something that is written has to see the writes, so it counts as written too.
    bases = {id(_base(tensor)) for tensor in _written_by_any(DEFINED[token], args)}
    mask = [id(_base(tensor)) in bases for tensor in tensors]
    written, read = ([t for t, flag in zip(tensors, mask) if flag is wanted] for wanted in (True, False))
    with torch.no_grad():
        _launch_operator(written, read, integers, json.dumps([recipe, mask]))


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _written_by_any(function: Any, args: Sequence[Any]) -> list[torch.Tensor]:
    """Which configuration of an autotuned kernel wins is not known yet."""
    if isinstance(function, kernel):
        return _written(function, args)
    written, errors = [], []
    for call in function._calls(args):
        try:
            written += _written(*call)
        except TileError as error:
            errors.append(error)
    if len(errors) == len(function.configs):
        raise errors[0]
    return written


def _written(function: kernel, args: Sequence[Any]) -> list[torch.Tensor]:
    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.node.hint if isinstance(value, torch.SymInt) else value
        shape, strides = tuple(map(example, value.shape)), tuple(map(example, value.stride()))
        return Buffer(0, dtype_named(str(value.dtype).removeprefix("torch.")), shape, strides, HOST, value)

    binding = bind(function, substituted(args, torch.Tensor | torch.SymInt, example))
    _pin(TupleSpec(binding.specs), function._parameters.grouped(args))
    written = pipeline.usage_for(function, binding.specs).written
    return [buffer.owner for number in written for buffer in binding.arguments[number].buffers]


def _pin(spec: Spec, value: Any) -> None:
    """Has Dynamo guard on the integers that are compiled in, as they may decide what is written."""
    match spec:
        case ConstantSpec():
            substituted(value, torch.SymInt, int)
        case ArraySpec(extents=extents):
            substituted([n for n, size in zip(value.shape, extents) if size.constant is not None], torch.SymInt, int)
        case ListSpec(element=element):
            _pin(element, value[0])
        case TupleSpec(items=items, cls=cls):
            parts = [getattr(value, name) for name in field_names(cls)] if cls else value
            for item, part in zip(items, parts):
                _pin(item, part)


@torch.library.custom_op("tilewright::launch", mutates_args=["written"])
def _launch_operator(written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int], recipe: str) -> None:
    spelled, mask = _parse(recipe)
    sources = iter(read), iter(written)
    tensors = [next(sources[flag]) for flag in mask]
    token, hints, grid, args, dependent = _read(spelled, {"tensor": tensors, "integer": integers})
    function = DEFINED[token].replace_hints(**dict(hints)) if hints else DEFINED[token]
    if isinstance(function, kernel):
        if not fastpath.launch(None, grid, function, args, dependent):
            fastpath.launch_and_teach(None, grid, function, args, dependent)
    else:
        function.launch(None, args, programmatic_dependent_launch=dependent)
