"""Kernels that arrive as IR, launched as those in Python are."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from tilewright.backends.tileir.bytecode.tables import MAGIC
from tilewright.backends.tileir.reader import read
from tilewright.core.dtypes import DType, bool_, float32, float64, int32, int64
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.core.signature import (
    ArraySpec,
    ConstantSpec,
    ListSpec,
    Parameter,
    ScalarSpec,
    Size,
    Spec,
    TupleSpec,
)
from tilewright.core.target import Target
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.lang.tiles import MAX_ELEMENTS
from tilewright.runtime.kernel import kernel
from tilewright.runtime.parameters import Declaration, Parameters
from tilewright.tile.function import Function
from tilewright.tile.ops import Assert
from tilewright.tile.text import parse_function
from tilewright.tile.verifier import verify


def load_kernels(source: str | os.PathLike | bytes) -> dict[str, kernel]:
    """The kernels, by name, in Tile IR bytecode or in Tilewright's IR text, given as a path or as the bytes.

    They go to `ct.launch`, `ct.explain` and `export_kernel` as any kernel does. Constants are part of
    their code, so a launch passes only the other arguments. Raises a `TileError` if the data is damaged.

    >>> @ct.kernel
    ... def clear(x):
    ...     ct.store(x, 0, ct.zeros(4, x.dtype))
    >>> x = np.ones(3, np.float32)
    >>> (loaded,) = ct.compilation.load_kernels(ct.explain(clear, (x,)).tile_ir.encode()).values()
    >>> ct.launch(None, (1,), loaded, (x,))
    >>> x.tolist()
    [0.0, 0.0, 0.0]
    """
    return {function.name: kernel_of(function) for function in load_functions(source)}


def load_functions(source: str | os.PathLike | bytes, target: Target | None = None) -> list[Function]:
    if isinstance(source, bytes | bytearray | memoryview):
        data, file = bytes(source), "<text>"
    else:
        with open(file := os.fspath(source), "rb") as stream:
            data = stream.read()
    if data[:1] == MAGIC[:1]:
        return [_within_limits(function) for function in read(data, target)]
    try:
        return [_within_limits(parse_function(data.decode("utf-8-sig"), file))]
    except UnicodeDecodeError:
        raise TileValueError(f"{file} is neither Tile IR bytecode nor IR text in UTF-8") from None


def kernel_of(function: Function) -> kernel:
    """A kernel to pass to `ct.launch`, that runs a copy of `function`. Raises TileTypeError if that is not valid."""
    verify(function)
    return _IrKernel.of(_within_limits(function).clone())


def _within_limits(function: Function) -> Function:
    for op in function.body.walk():
        if (size := max((result.size for result in op.results), default=0)) > MAX_ELEMENTS:
            raise TileValueError(f"a tile of {size:,} elements is over the limit of {MAX_ELEMENTS:,}", op.loc)
    return function


class _IrKernel(kernel):
    """Its Python function only carries the IR, so that variants with other hints have it too."""

    @classmethod
    def of(cls, function: Function) -> "_IrKernel":
        def carrier(*arguments: Any) -> None: ...

        carrier.__name__ = carrier.__qualname__ = function.name
        vars(carrier)["ir"] = function
        made = object.__new__(cls)
        made._parameters = Parameters(("arguments",), (Declaration(each=_declaration(function)),), variadic=True)
        made._define(carrier, {})  # type: ignore[arg-type]
        return made

    def _translate(self, specs: Sequence[Spec], target: Target, checked: bool) -> Function:
        function: Function = vars(self._pyfunc)["ir"]
        replaced = {name: hint for name, hint in asdict(self._hints_for(target)).items() if name in self._hints}
        return replace(_adapted(function, list(_leaves(specs))), hints=replace(function.hints, **replaced))


def _declaration(function: Function) -> Declaration:
    """Integers arrive as int64, and floats as float64, if any parameter needs that."""
    scalars = [each.spec.dtype for each in function.parameters if isinstance(each.spec, ScalarSpec)]
    is_wide = any(dtype.is_integer and dtype.limits[1] >= 1 << 31 for dtype in scalars)
    return Declaration(integer=int64 if is_wide else int32, real=float64 if float64 in scalars else float32)


def _leaves(specs: Sequence[Spec]) -> Iterator[ScalarSpec | ArraySpec | ListSpec]:
    for spec in specs:
        if isinstance(spec, TupleSpec):
            yield from _leaves(spec.items)
        elif not isinstance(spec, ConstantSpec):
            yield spec


def _adapted(function: Function, specs: Sequence[ScalarSpec | ArraySpec | ListSpec]) -> Function:
    """`function` with a launch's own parameters, so that the compiler and the sanitizer know its arrays.

    An array stands for all its slots or, if only that makes the count right, gives a pointer its address alone.
    """
    names = [parameter.name for parameter in function.parameters]
    names = names if len(names) == len(specs) else [f"argument{number}" for number in range(len(specs))]
    slots = [[Value(Type(dtype), name=name) for dtype in spec.slots] for name, spec in zip(names, specs)]
    shares = [list(zip(values, _facts(spec))) for values, spec in zip(slots, specs)]
    wanted = function.body.args
    if sum(map(len, shares)) != len(wanted) and len(specs) == len(function.parameters):
        shares = [share[:1] if _is_address(each) else share for share, each in zip(shares, function.parameters)]
    if len(offered := [pair for share in shares for pair in share]) != len(wanted):
        raise TileTypeError(
            f"{function.name} takes ({', '.join(str(arg.type) for arg in wanted)}), but the arguments make "
            f"({', '.join(str(value.type) for value, _ in offered)}); an array is its address, extents and strides",
            function.loc,
        )
    _check_lists(function, specs)
    build = Builder(Block(tuple(value for values in slots for value in values)))
    build.loc = function.loc
    promised = [fact for parameter in function.parameters for fact in _facts(parameter.spec)]
    mapping = {}
    for number, ((value, known), arg, promise) in enumerate(zip(offered, wanted, promised)):
        role = f"parameter {number} of {function.name}, from `{value.name}`,"
        mapping[arg] = _converted(build, value, known, arg.dtype, role)
        _check_promise(build, mapping[arg], known, promise, role)
    build.block.ops += [op.clone(mapping) for op in function.body.ops]
    return replace(function, parameters=tuple(map(Parameter, names, specs)), body=build.block)


def _is_address(parameter: Parameter) -> bool:
    return isinstance(parameter.spec, ScalarSpec) and parameter.spec.dtype.is_pointer


def _facts(spec: ScalarSpec | ArraySpec | ListSpec) -> tuple[Size, ...]:
    """What is known of each slot."""
    if isinstance(spec, ArraySpec):
        return Size(divisor=spec.alignment), *spec.extents, *spec.strides
    return (Size(divisor=spec.divisor),) if isinstance(spec, ScalarSpec) else (Size(), Size())


def _check_lists(function: Function, specs: Sequence[Spec]) -> None:
    """The rows of a table are out of the prologue's sight."""
    declared = [each for each in function.parameters if isinstance(each.spec, ListSpec)]
    for parameter, given in zip(declared, (spec.element for spec in specs if isinstance(spec, ListSpec))):
        wanted = parameter.spec.element  # type: ignore[union-attr]
        alike = (given.dtype, given.ndim) == (wanted.dtype, wanted.ndim)
        if not alike or not all(map(_implies, _facts(given), _facts(wanted))):
            raise TileTypeError(f"the arrays of `{parameter.name}` must be like {wanted}, not {given}", function.loc)


def _converted(build: Builder, value: Value, known: Size, dtype: DType, role: str) -> Value:
    given = value.dtype
    if given.pointee and dtype.pointee:
        pair = given.pointee, dtype.pointee  # Tile IR's integers have no sign
        if given is dtype or all(each.is_integer and each.bitwidth == pair[0].bitwidth for each in pair):
            return build.bitcast(value, dtype)
    elif given.is_integer and dtype.is_integer:
        if known.constant is not None:
            value = build.constant(known.constant, given)
        converted = build.cast(value, dtype)
        if dtype.bitwidth < given.bitwidth:
            signed, unsigned = -(1 << dtype.bitwidth - 1), (1 << dtype.bitwidth) - 1
            fits = build.apply("and", build.apply("le", signed, value), build.apply("le", value, unsigned))
            build.emit(Assert(fits, f"{role} does not fit in {dtype.bitwidth} bits"))
        return converted
    elif given is dtype or (dtype.is_float and not given.is_pointer and given is not bool_):
        return build.cast(value, dtype)
    raise TileTypeError(f"{role} must be {dtype}, not {given}", build.loc)


def _implies(known: Size, promise: Size) -> bool:
    if promise.constant is not None:
        return known.constant == promise.constant
    return (known.divisor if known.constant is None else known.constant) % promise.divisor == 0


def _check_promise(build: Builder, value: Value, known: Size, promise: Size, role: str) -> None:
    """The body may have been simplified by what its own parameters promise."""
    if _implies(known, promise):
        return
    number = build.bitcast(value, int64) if value.dtype.is_pointer else value
    if promise.constant is not None:
        build.emit(Assert(build.apply("eq", number, promise.constant), f"{role} must be {promise.constant}"))
    else:
        rest = build.apply("rem", number, promise.divisor)
        build.emit(Assert(build.apply("eq", rest, 0), f"{role} must be divisible by {promise.divisor}"))
