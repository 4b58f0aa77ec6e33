"""Kernels that a saved graph carries as IR, so that it runs in a process that never saw their Python.

The IR is translated for arguments of which nothing is known but their types. Each launch then supplies its own facts
about alignment and overlap, so the machine code is as good as the original kernel's.
"""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.dtypes import float64
from tilewright.core.errors import TileTypeError
from tilewright.core.signature import ArraySpec, ListSpec, Parameter, ScalarSpec, Size, Spec, TupleSpec
from tilewright.core.target import Target
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value
from tilewright.lang.annotations import ArrayAnnotation
from tilewright.runtime.kernel import kernel
from tilewright.runtime.parameters import Declaration, Parameters, fields_of
from tilewright.tile.function import Function
from tilewright.tile.text import parse_function

LANGUAGES = {"tile": __name__, "simt": "tilewright.simt.carried"}
"""The modules with a `revive` for the code that each language's `Compiler.carried` gives."""


def kernel_from(code: dict[str, str]) -> kernel:
    return importlib.import_module(LANGUAGES[code["language"]]).revive(code)


def revive(code: dict[str, str]) -> kernel:
    return Carried(parse_function(code["tile_ir"]))


def generalised(spec: Spec, declared: Declaration, keeps_unit_strides: bool) -> Spec:
    """A spec without the facts that only the example arguments suggested."""
    match spec:
        case ScalarSpec(dtype):
            return ScalarSpec(dtype)
        case ListSpec(element):
            return ListSpec(_general_array(element, declared.array, keeps_unit_strides))
        case ArraySpec():
            return _general_array(spec, declared.array, keeps_unit_strides)
        case TupleSpec(items, cls):
            parts = fields_of(cls, declared).values() if cls else declared.of_items(len(items))
            return TupleSpec(tuple(generalised(*pair, keeps_unit_strides) for pair in zip(items, parts)), cls)
    return spec


def _general_array(spec: ArraySpec, annotation: ArrayAnnotation, keeps_unit_strides: bool) -> ArraySpec:
    static = {axis % spec.ndim for axis in annotation.static_stride_dims}
    strides = tuple(
        Size(stride.constant if keeps_unit_strides or axis in static else None)
        for axis, stride in enumerate(spec.strides)
    )
    return ArraySpec(spec.dtype, tuple(Size(extent.constant) for extent in spec.extents), strides, spec.index_dtype)


class Carried(kernel):
    """Takes one argument for each of the parameters of `function`."""

    def __new__(cls, *parts: Any) -> Any:
        return object.__new__(cls)

    def __init__(self, function: Function) -> None:
        def placeholder(*arguments: Any) -> None: ...

        placeholder.__name__ = placeholder.__qualname__ = function.name
        self.function = function
        names = tuple(parameter.name for parameter in function.parameters)
        declarations = tuple(_declaration(parameter.spec) for parameter in function.parameters)
        self._parameters = Parameters(names, declarations, variadic=False)
        self._define(placeholder, {})  # type: ignore[arg-type]

    def parameters_for(self, specs: Sequence[Any]) -> tuple[Parameter, ...]:
        """The parameters with a launch's facts, which must include all that the IR was translated for."""
        for parameter, spec in zip(self.function.parameters, specs, strict=True):
            if (given := _essentials(spec, parameter.spec)) != (wanted := _essentials(parameter.spec, parameter.spec)):
                raise TileTypeError(
                    f"{self.__name__} was exported for `{parameter.name}` as {wanted}, but this is {given}",
                    self.function.loc,
                )
        return tuple(Parameter(parameter.name, spec) for parameter, spec in zip(self.function.parameters, specs))

    def _translate(self, specs: Sequence[Spec], target: Target, checked: bool) -> Function:
        slots = tuple(Value(arg.type, name=arg.name) for arg in self.function.body.args)
        function = replace(self.function, parameters=self.parameters_for(specs), body=Block(slots))
        builder = Builder(function.body)
        builder.loc = function.loc
        values: list[Value] = []
        for parameter, share in function.slots():
            values += [
                slot if size.constant is None else builder.constant(size.constant, slot.dtype)
                for slot, size in zip(share, _sizes(parameter.spec))
            ]
        mapping = dict(zip(self.function.body.args, values, strict=True))
        function.body.ops += [op.clone(mapping) for op in self.function.body.ops]
        return function


def _sizes(spec: ScalarSpec | ArraySpec | ListSpec) -> tuple[Size, ...]:
    """What is known of each slot."""
    return (Size(), *spec.extents, *spec.strides) if isinstance(spec, ArraySpec) else (Size(),) * len(spec.slots)


def _declaration(spec: ScalarSpec | ArraySpec | ListSpec) -> Declaration:
    if isinstance(spec, ScalarSpec):
        if spec.dtype is float64:
            return Declaration(integer=float64, real=float64)
        return Declaration(integer=spec.dtype) if spec.dtype.is_integer else Declaration()
    array = spec.element if isinstance(spec, ListSpec) else spec
    extents, strides = (
        tuple(axis for axis, size in enumerate(sizes) if size.constant is not None)
        for sizes in (array.extents, array.strides)
    )
    annotation = ArrayAnnotation(index_dtype=array.index_dtype, static_shape_dims=extents, static_stride_dims=strides)
    return Declaration(array=annotation)


def _essentials(spec: Any, exported: Any) -> str:
    """In words, as much of `spec` as code for `exported` depends on."""
    if isinstance(spec, ListSpec) and isinstance(exported, ListSpec):
        return f"a list, each {_essentials(spec.element, exported.element)}"
    if not (isinstance(spec, ArraySpec) and isinstance(exported, ArraySpec)):
        return f"a {spec.dtype}" if isinstance(spec, ScalarSpec) else type(spec).__name__
    words = f"a {spec.ndim}-D {spec.dtype} array with {spec.index_dtype} offsets"
    for kind, sizes, fixed in ("extent", spec.extents, exported.extents), ("stride", spec.strides, exported.strides):
        for axis, (size, promise) in enumerate(zip(sizes, fixed)):
            if promise.constant is not None:
                words += f", {kind} {size.constant} on axis {axis}"
    return words
