"""Reads what the annotations of a kernel's parameters declare."""

import functools
import inspect
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FrameType, FunctionType, NoneType, UnionType
from typing import Annotated, Any

from tilewright.core.dtypes import DType, float32, int32
from tilewright.core.signature import field_names, is_named_tuple
from tilewright.lang.annotations import ArrayAnnotation, ConstantAnnotation, ListAnnotation, ScalarAnnotation


@dataclass(frozen=True)
class Declaration:
    """How an argument is passed. All but `items` holds for the parts of a tuple or a dataclass too.

    `integer` and `real` are the types in which Python's `int` and `float` are passed.
    """

    constant: bool = False
    integer: DType = int32
    array: ArrayAnnotation = ArrayAnnotation()  # noqa: RUF009 (frozen)
    items: tuple["Declaration", ...] | None = None
    """For `tuple[A, B]`, each item's own declaration."""
    each: "Declaration | None" = None
    """For `tuple[A, ...]`, the declaration of every item."""
    real: DType = float32

    def of_items(self, count: int) -> tuple["Declaration", ...]:
        """The declarations of a tuple's items."""
        if self.items is None:
            return (self.each or self,) * count
        if len(self.items) != count:
            raise TypeError(f"the annotation is for a tuple of {len(self.items)}, but this one has {count} items")
        return self.items


@dataclass(frozen=True)
class Parameters:
    """A kernel's parameters. If it is `variadic`, the last one is `*args`."""

    names: tuple[str, ...]
    declarations: tuple[Declaration, ...]
    variadic: bool

    def grouped(self, values: Sequence[Any]) -> Sequence[Any]:
        """One value for each parameter."""
        fixed = len(self.names) - 1
        return (*values[:fixed], tuple(values[fixed:])) if self.variadic else values


def parameters_of(function: FunctionType) -> Parameters:
    """To see local names in postponed annotations, call this while the defining scope is running."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    declarations, variadic = [], False
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD or variadic:
            raise TypeError(
                f"kernel {function.__name__} cannot take `{parameter.name}` by keyword only: "
                "a launch passes its arguments in order, so there is no `**kwargs`, and nothing after `*args`"
            )
        declaration = _declare(_evaluate(parameter, function), Declaration())
        variadic = parameter.kind is parameter.VAR_POSITIONAL
        declarations.append(Declaration(each=declaration) if variadic else declaration)
    return Parameters(tuple(parameter.name for parameter in parameters), tuple(declarations), variadic)


@functools.lru_cache(256)
def fields_of(cls: type, outer: Declaration) -> dict[str, Declaration]:
    """The declarations of a record's fields, in order."""
    try:
        annotations = typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise TypeError(f"cannot evaluate the annotations of {cls.__name__}: {error}") from None
    names = field_names(cls)
    given = outer.of_items(len(names)) if is_named_tuple(cls) else (outer,) * len(names)
    return {name: _declare(annotations.get(name), each) for name, each in zip(names, given)}


def _declare(annotation: Any, outer: Declaration) -> Declaration:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        for mark in arguments[1:]:
            match mark:
                case ConstantAnnotation():
                    outer = replace(outer, constant=True)
                case ScalarAnnotation(dtype=dtype):
                    outer = replace(outer, integer=dtype, real=dtype if dtype.is_float else outer.real)
                case ArrayAnnotation() as array:
                    outer = replace(outer, array=array)
                case ListAnnotation(element=array):
                    outer = replace(outer, array=array)
        return _declare(arguments[0], outer)
    if outer.constant or not arguments:
        return outer
    if origin in (typing.Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        return _declare(next(each for each in arguments if each is not NoneType), outer)
    if origin is tuple and arguments[-1] is ...:
        return replace(outer, each=_declare(arguments[0], outer))
    if origin is tuple:
        return replace(outer, items=tuple(_declare(item, outer) for item in arguments))
    return _declare(arguments[0], outer) if origin is list else outer


def _evaluate(parameter: inspect.Parameter, function: FunctionType) -> Any:
    annotation = parameter.annotation
    try:
        for _ in range(2):  # a quoted annotation that is also postponed has two layers
            if isinstance(annotation, str):
                annotation = eval(annotation, function.__globals__, _enclosing_names(function))
    except Exception as error:
        raise TypeError(
            f"cannot evaluate the annotation `{parameter}` of kernel {function.__name__}: {error}"
        ) from error
    return annotation


def _enclosing_names(function: FunctionType) -> dict[str, Any]:
    """The local names of the running functions and classes in which `function` is nested."""
    names: dict[str, Any] = {}
    code = function.__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is function.__globals__ and any(code is held for held in frame.f_code.co_consts):
            names, code = {**frame.f_locals, **names}, frame.f_code
        frame = frame.f_back
    return names
