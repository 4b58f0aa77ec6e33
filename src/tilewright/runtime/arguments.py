"""Turns a launch's arguments into the specs that choose the code, and the slots that it runs on."""

import ctypes
import dataclasses
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core import settings
from tilewright.core.dtypes import DType, bool_, float64, int32
from tilewright.core.extensions import Extension
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, ScalarSpec, Spec, TupleSpec, is_named_tuple
from tilewright.frontend.reads import is_ours
from tilewright.runtime import arrays, specialise
from tilewright.runtime.buffers import Buffer, Device
from tilewright.runtime.callables import Callables, representative
from tilewright.runtime.kernel import kernel
from tilewright.runtime.naming import Arguments, in_order
from tilewright.runtime.parameters import Declaration, fields_of


@dataclass(slots=True)
class Argument:
    """An argument, or a part of one, that is passed at run time: a number, an array or a list of arrays."""

    name: str
    value: bool | int | float | Buffer | list[Buffer]

    @property
    def buffers(self) -> Sequence[Buffer]:
        if isinstance(self.value, Buffer):
            return (self.value,)
        return self.value if isinstance(self.value, list) else ()


@dataclass(slots=True)
class Binding:
    """`specs` has an entry for each Python parameter, `arguments` for each of the compiled function's."""

    specs: tuple[Spec, ...]
    arguments: list[Argument]
    device: Device | None
    """Where the arrays live, if there are any."""

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for argument in self.arguments for buffer in argument.buffers]


def arranged(function: kernel, values: Arguments) -> Sequence[Any]:
    """The arguments in the order of the kernel's parameters, with defaults for those that are left out."""
    if not isinstance(function, kernel):
        is_tuned = hasattr(function, "configs")
        advice = "call its own launch(stream, args)" if is_tuned else "decorate the function with @ct.kernel"
        raise TypeError(f"{function!r} is not a plain kernel; {advice}")
    ordered = in_order(values, function._parameters.names, function._pyfunc, function._parameters.variadic)
    if ordered is not values:
        _note_extension(function, Extension.NAMED_ARGUMENT)
    return ordered


def _note_extension(function: kernel, extension: Extension, name: str = "") -> None:
    if settings.current().strict and not is_ours(function._pyfunc):
        extension.refuse(f"`{name}` of kernel {function.__name__}" if name else f"in a launch of {function.__name__}")


def bind(function: kernel, values: Arguments, stream: int | None = None) -> Binding:
    """Checks and describes the arguments of one launch."""
    values, parameters = arranged(function, values), function._parameters
    binder = _Binder(stream)
    try:
        specs = tuple(map(binder.bind, parameters.names, parameters.grouped(values), parameters.declarations))
    except (TypeError, ValueError, OverflowError) as error:
        error.args = (f"argument `{binder.name}` of kernel {function.__name__}: {error}",)
        raise
    for extension, name in binder.extensions:
        _note_extension(function, extension, name)
    groups = specialise.alias_groups([argument.buffers for argument in binder.arguments])
    if any(group is not None for group in groups):
        remaining = iter(groups)
        specs = tuple(_grouped(spec, remaining) for spec in specs)
    return Binding(specs, binder.arguments, _common_device(binder.arguments))


class _Binder:
    def __init__(self, stream: int | None) -> None:
        self.stream = stream
        self.arguments: list[Argument] = []
        self.extensions: list[tuple[Extension, str]] = []
        self.name = ""  # of the part in hand, for errors

    def bind(self, name: str, value: Any, declared: Declaration) -> Spec:
        self.name = name
        if isinstance(value, np.generic):
            value = value.item()
        if is_record(value):
            return self.record(name, value, declared)
        if isinstance(value, tuple):
            names = [f"{name}[{number}]" for number in range(len(value))]
            spec = TupleSpec(tuple(map(self.bind, names, value, declared.of_items(len(value)))))
            return _folded(spec) if declared.constant else spec
        if value is None and not declared.constant:
            self.extensions.append((Extension.ABSENT_ARGUMENT, name))
        if declared.constant or value is None:
            return ConstantSpec(_constant(value))
        if isinstance(value, bool | int | float):
            return self.number(value, declared)
        if isinstance(value, list):
            return self.array_list(value, declared)
        buffer, array = self.array(value, declared)
        self.arguments.append(Argument(name, buffer))
        return array

    def record(self, name: str, value: Any, declared: Declaration) -> TupleSpec:
        cls: Any = type(value)
        if not (is_named_tuple(cls) or cls.__dataclass_params__.frozen):
            raise TypeError(f"{cls.__name__} must be declared with @dataclass(frozen=True)")
        fields = fields_of(cls, declared).items()
        return TupleSpec(tuple(self.bind(f"{name}.{n}", getattr(value, n), field) for n, field in fields), cls)

    def number(self, value: bool | int | float, declared: Declaration) -> ScalarSpec:
        if isinstance(value, bool):
            spec = ScalarSpec(bool_)
        elif isinstance(value, float) or declared.integer is float64:
            spec = ScalarSpec(declared.real)
            if declared.real is float64:
                self.extensions.append((Extension.FLOAT64_ARGUMENT, self.name))
            value = float(value) if declared.real is float64 else ctypes.c_float(value).value
        else:
            dtype, value = declared.integer, int(value)
            if dtype.wrap(value) != value:
                advice = "; annotate the parameter with ct.ScalarInt64" if dtype is int32 else ""
                raise OverflowError(f"{value} does not fit in {dtype}{advice}")
            spec = specialise.integer_spec(dtype, value)
        self.arguments.append(Argument(self.name, value))
        return spec

    def array(self, value: Any, declared: Declaration) -> tuple[Buffer, ArraySpec]:
        buffer = arrays.describe(value, self.stream)
        if buffer is None:
            advice = "; annotate the parameter with ct.Constant" if _is_constant(value) else ""
            raise TypeError(f"expected an array or a number, not {type(value).__name__}{advice}")
        rank = len(buffer.shape)
        for axis in declared.array.static_shape_dims + declared.array.static_stride_dims:
            if not -rank <= axis < rank:
                raise ValueError(f"the annotation names axis {axis}, but the array has {rank} axes")
        return buffer, specialise.array_spec(buffer, declared.array)

    def array_list(self, values: list, declared: Declaration) -> ListSpec:
        if not values or any(isinstance(value, bool | int | float | tuple | list | None) for value in values):
            raise TypeError("a list must hold one or more arrays, and nothing else; pass other things in a tuple")
        buffers, specs = zip(*(self.array(value, declared) for value in values))
        if len(kinds := {f"{len(buffer.shape)}-D {buffer.dtype}" for buffer in buffers}) > 1:
            raise TypeError(f"a list's arrays must have one rank and dtype, not {' and '.join(sorted(kinds))}")
        common = specialise.common_spec(specs)
        static = [common.extents[axis] for axis in declared.array.static_shape_dims]
        static += [common.strides[axis] for axis in declared.array.static_stride_dims]
        if any(size.constant is None for size in static):
            raise ValueError("a list's arrays must agree in the extents and strides that are annotated as static")
        self.arguments.append(Argument(self.name, list(buffers)))
        return ListSpec(common)


def is_record(value: Any) -> bool:
    if isinstance(value, tuple):
        return is_named_tuple(type(value))
    if not dataclasses.is_dataclass(value) or isinstance(value, type | DType | Buffer):
        return False
    return not any(hasattr(type(value), name) for name in ("__dlpack__", "__cuda_array_interface__"))


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | enum.Enum | DType | Callables)


def _constant(value: Any) -> Any:
    if isinstance(value, Callables):
        return representative(value)
    if _is_constant(value):
        return value
    if dtype := arrays.foreign_dtype(value):
        return dtype
    raise TypeError(
        f"a {type(value).__name__} cannot be a constant; use a number, a string, None, an enum, a dtype, "
        "a function, or a tuple or frozen dataclass of these"
    )


def _folded(spec: TupleSpec) -> Spec:
    """A tuple of constants as one constant."""
    values = tuple(item.value for item in spec.items if isinstance(item, ConstantSpec))
    return ConstantSpec(values) if len(values) == len(spec.items) else spec


def _grouped(spec: Spec, groups: Iterator[int | None]) -> Spec:
    match spec:
        case ArraySpec():
            return replace(spec, alias_group=next(groups))
        case ListSpec(element=element):
            return ListSpec(replace(element, alias_group=next(groups)))
        case TupleSpec(items=items, cls=cls):
            return TupleSpec(tuple(_grouped(item, groups) for item in items), cls)
        case ScalarSpec():
            next(groups)
    return spec


def _common_device(arguments: Sequence[Argument]) -> Device | None:
    """An empty array may have no address that tells its GPU, so it counts only if all are empty."""
    named = [(buffer, argument.name) for argument in arguments for buffer in argument.buffers]
    found: dict[Device, str] = {}
    for buffer, name in [pair for pair in named if pair[0].size] or named[:1]:
        found.setdefault(buffer.device, name)
    if len(found) > 1:
        places = ", ".join(f"`{name}` is on {device}" for device, name in found.items())
        raise ValueError(f"a kernel's arrays must be on one device, but {places}")
    return next(iter(found), None)
