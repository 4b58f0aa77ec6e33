"""A launch that a framework is tracing: what it writes, what is compiled into it, and its recipe."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.errors import TileError, TileValueError
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, Spec, TupleSpec, field_names
from tilewright.core.target import Target
from tilewright.runtime import pipeline, recipes
from tilewright.runtime.arguments import Binding, arranged, bind
from tilewright.runtime.callables import Callables, representative
from tilewright.runtime.carried import generalised
from tilewright.runtime.choice import HOST_ARCH
from tilewright.runtime.naming import Arguments
from tilewright.runtime.prepared import check_stores, checked_grid
from tilewright.runtime.tracing import Call, Tuned, substituted
from tilewright.runtime.usage import Usage

_serials = itertools.count()


class Framework(Protocol):
    """What a trace needs to know of the values that a framework traces: its arrays and its symbolic numbers."""

    kinds: Any
    """Their classes."""

    def example(self, value: Any) -> Any:
        """A number that the value might be; or for an array, a `Buffer` without memory whose owner it is."""

    def pin(self, value: Any) -> None:
        """Makes the graph hold only while a symbolic number equals its example."""


@dataclass(frozen=True)
class _Candidate:
    """A call that compiles. `specs` leave out what only the examples suggest."""

    call: Call
    binding: Binding
    specs: tuple[Spec, ...]
    usage: Usage


class Trace:
    """Raises a launch's errors while it is traced, where they keep their class."""

    def __init__(self, framework: Framework, grid: Any, function: Any, args: Arguments, dependent: bool) -> None:
        self.framework, self.grid, self.function, self.dependent = framework, grid, function, dependent
        if grid is None and isinstance(function, Tuned):
            self.args: Any = args
            calls = function._calls(args)
        else:
            checked_grid(self._examples(grid))
            self.args = arranged(function, args)
            calls = [Call(function, self.args)]
        self._candidates: dict[int, _Candidate] = {}
        errors = []
        for number, call in enumerate(calls):
            try:
                self._candidates[number] = self._candidate(call)
            except TileError as error:
                errors.append(error)
        if not self._candidates:
            raise errors[0]

    @property
    def written(self) -> list[Any]:
        """The arrays that the kernel may store to, whichever configuration wins."""
        return [
            buffer.owner
            for candidate in self._candidates.values()
            for number in candidate.usage.written
            for buffer in candidate.binding.arguments[number].buffers
        ]

    def recipe(self, place: Callable[[Any], Any], is_portable: bool) -> str:
        """The recipe's text. `place` gives the `Operand`, or the plain number, that stands for a traced value."""
        chosen = self._likeliest() if is_portable else self._candidates[min(self._candidates)]
        function = chosen.call.function

        def placed(value: Any) -> Any:
            value = substituted(value, self.framework.kinds, place)
            return substituted(value, np.generic, lambda number: number.item())

        grid, args = placed((self.grid, self.args))
        recipe = recipes.Recipe(self.function, grid, args, self.dependent)
        parts = list(_run_time_parts(TupleSpec(chosen.specs), function._parameters.grouped(placed(chosen.call.args))))
        payload = None
        if is_portable and all(isinstance(buffer.owner, self.framework.kinds) for buffer in chosen.binding.buffers):
            code = pipeline.carried_code(function, chosen.specs, _target(chosen.binding))
            blocks = placed(self.function._grid_of(chosen.call)) if grid is None else grid
            payload = recipes.payload_of(code, blocks, parts, self.dependent)
            translated = function._current_code()
            watched = substituted(args, Callables, representative)  # the functions that the translation has read
            recipe = replace(recipe, args=watched, is_current=lambda: function._current_code() is translated)
        callables: list[Any] = []
        substituted(recipe.args, Callables, callables.append)
        return recipes.file(self._name(chosen, (grid, parts, callables, self.dependent, payload)), recipe, payload)

    def _name(self, chosen: _Candidate, rest: Any) -> str:
        """Equal only for launches that do the same. The specs tell the constants apart, and `rest` all else."""
        serial = pipeline.kept(chosen.call.function, ("serial", chosen.specs), lambda: [next(_serials)])[0]
        text = json.dumps(rest, default=lambda each: repr(each) if isinstance(each, recipes.Operand) else id(each))
        return f"{self.function._token}/{serial}/{hashlib.sha256(text.encode()).hexdigest()[:24]}"

    def _examples(self, value: Any) -> Any:
        return substituted(value, self.framework.kinds, self.framework.example)

    def _candidate(self, call: Call) -> _Candidate:
        function, declarations = call.function, call.function._parameters.declarations
        binding = bind(function, self._examples(call.args))
        for value in _compiled_in(TupleSpec(binding.specs), function._parameters.grouped(call.args)):
            substituted(value, self.framework.kinds, self.framework.pin)

        def attempt(keeps_unit_strides: bool) -> _Candidate:
            specs = tuple(generalised(*pair, keeps_unit_strides) for pair in zip(binding.specs, declarations))
            return _Candidate(call, binding, specs, pipeline.usage_for(function, specs))

        try:
            candidate = attempt(keeps_unit_strides=False)
        except TileError:  # perhaps the kernel uses a stride as a constant
            candidate = attempt(keeps_unit_strides=True)
        check_stores(binding, candidate.usage)
        return candidate

    def _likeliest(self) -> _Candidate:
        """The configuration to carry: the one that is known to win, or else the first that compiles."""
        if self.grid is not None:
            return self._candidates[0]
        examples = self._examples(self.args)
        for number in self.function._known_winner(examples), *self.function._remaining(examples):
            if number in self._candidates:
                return self._candidates[number]
        raise TileValueError("none of the configurations that `prune` leaves can be compiled")


def _target(binding: Binding) -> Target:
    arch, device = settings.current().arch, binding.device
    if arch is None and device is not None and device.kind == "cuda" and driver.available():
        return driver.device(device.ordinal).target
    return Target.parse(arch or HOST_ARCH)


def _leaves(spec: Spec, value: Any) -> Iterator[tuple[Spec, Any]]:
    """Each part of an argument that is not a tuple or a record, with its spec."""
    if not isinstance(spec, TupleSpec):
        yield spec, value
        return
    parts: Sequence[Any] = [getattr(value, name) for name in field_names(spec.cls)] if spec.cls else value
    for item, part in zip(spec.items, parts):
        yield from _leaves(item, part)


def _run_time_parts(spec: Spec, value: Any) -> Iterator[Any]:
    return (part for leaf, part in _leaves(spec, value) if not isinstance(leaf, ConstantSpec))


def _compiled_in(spec: Spec, value: Any) -> Iterator[Any]:
    """The constants, and the extents that are annotated as static. They may decide what is written."""
    for leaf, part in _leaves(spec, value):
        if isinstance(leaf, ConstantSpec):
            yield part
        elif isinstance(leaf, ArraySpec | ListSpec):
            array, first = (leaf.element, part[0]) if isinstance(leaf, ListSpec) else (leaf, part)
            yield [first.shape[axis] for axis, size in enumerate(array.extents) if size.constant is not None]
