"""`jax.grad` through `cutile_call`. JAX's arrays never change, so each launch gives new ones in place of the old."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from tilewright.autograd.plan import Bindings, Launch, Plan, run_backward, run_forward
from tilewright.autograd.planning import Request, machine_of, plan_for
from tilewright.core.dtypes import DType
from tilewright.jax import InputOutput, OutputPlaceholder, cutile_call
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.kernel import kernel


@dataclass(frozen=True)
class Place:
    """Which of the call's inputs has an array's contents before the launch, and which of its outputs afterwards."""

    input: int | None
    output: int | None


def with_gradient(
    call: Callable[..., tuple], function: kernel, describe: Callable[[], tuple[tuple[int, int, int], Binding]]
) -> Callable[..., tuple]:
    """`call` maps inputs to outputs. `describe` gives its grid and arguments, with a Place as each array's owner.

    Nothing is derived until JAX asks for a gradient.
    """

    def forward(*inputs: Any) -> tuple[tuple, Any]:
        grid, binding = describe()
        values = [each.value for each in inputs]
        wanted = [
            number
            for number, argument in enumerate(binding.arguments)
            if any(
                buffer.owner.input is not None and inputs[buffer.owner.input].perturbed for buffer in argument.buffers
            )
        ]
        machine = replace(machine_of(binding.device), has_float64=bool(jax.config.read("jax_enable_x64")))
        plan = plan_for(Request(function, binding, grid, wanted, machine))
        bindings = {name: _given(argument.value, values) for name, argument in zip(plan.parameters, binding.arguments)}
        run_forward(plan, bindings, _Jax())
        places = {
            name: [buffer.owner for buffer in each.buffers] for name, each in zip(plan.parameters, binding.arguments)
        }
        written = {place.output: item for name in places for place, item in zip(places[name], _items(bindings[name]))}
        written.pop(None, None)
        outputs = tuple(_filled(written[at]) for at in range(len(written))) if plan.forward.launches else call(*values)
        numbers = {name: value for name, value in bindings.items() if isinstance(value, bool | int | float)}
        lists = {name for name, value in bindings.items() if isinstance(value, list)}
        saved = {name: _mapped(_filled, bindings[held]) for name, held in plan.saved.items()}
        return outputs, (_Static(plan, numbers, places, lists, [jnp.result_type(each) for each in values]), saved)

    def backward(residuals: Any, upstream: Sequence[Any]) -> tuple:
        static, saved = residuals
        given = {name: [upstream[place.output] for place in static.places[name]] for name in static.plan.upstream}
        used = [name for name, items in given.items() if not all(type(each) is SymbolicZero for each in items)]
        plan, bindings = static.plan.for_gradients_of(used), static.numbers | saved
        for name, held in plan.upstream.items():
            items = [*map(_filled, given[name])]
            bindings[held] = items if name in static.lists else items[0]
        run_backward(plan, bindings, _Jax())
        gradients: list[Any] = [None] * len(static.dtypes)
        for name, parts in plan.gradients.items():
            for item, place in enumerate(static.places[name] if parts else ()):
                terms = [bindings[p.name].sum(0) if p.is_stacked else _items(bindings[p.name])[item] for p in parts]
                if place.input is not None:
                    gradients[place.input] = functools.reduce(operator.add, terms).astype(static.dtypes[place.input])
        return tuple(gradients)

    differentiable = jax.custom_vjp(call)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return differentiable


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Static:
    """What the backward rule needs of the forward one, besides arrays."""

    plan: Plan
    numbers: Bindings
    places: dict[str, list[Place]]
    lists: set[str]
    dtypes: list[Any]
    """Of the call's inputs."""


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return [*map(function, value)] if isinstance(value, list) else function(value)


def _dtype(dtype: DType) -> Any:
    return jnp.dtype(getattr(jnp, dtype.name))


def _given(argument: Any, inputs: Sequence[Any]) -> Any:
    def array(buffer: Any) -> Any:
        if not isinstance(buffer, Buffer):
            return buffer
        place = buffer.owner
        return OutputPlaceholder(buffer.shape, _dtype(buffer.dtype)) if place.input is None else inputs[place.input]

    return _mapped(array, argument)


def _filled(array: Any) -> Any:
    """Zeros, for an array that nothing has written."""
    return jnp.zeros(array.shape, array.dtype) if isinstance(array, OutputPlaceholder | SymbolicZero) else array


class _Jax:
    """JAX as a `plan.Framework`. An array that is still to be written is an OutputPlaceholder."""

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> Any:
        return OutputPlaceholder(shape, _dtype(dtype))

    def allocate(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, is_zeroed: bool, copy_of: Any
    ) -> Any:
        if copy_of is not None:
            return _filled(copy_of).astype(_dtype(dtype))
        return jnp.zeros(shape, _dtype(dtype)) if is_zeroed else self.empty(dtype, shape)

    def tables(self, plan: Plan) -> Bindings:
        return dict(plan.tables)

    def launch(self, launch: Launch, bindings: Bindings) -> None:
        def updated(array: Any) -> Any:
            return array if isinstance(array, OutputPlaceholder) else InputOutput(array)

        source = launch.source
        args = tuple(
            _mapped(updated if name in source.written else _filled, bindings[name]) for name in source.parameters
        )
        results = cutile_call(launch.grid, launch.kernel, args)
        remaining = iter(results if isinstance(results, tuple) else (results,))
        for name in filter(source.written.__contains__, source.parameters):
            bindings[name] = _mapped(lambda _: next(remaining), bindings[name])

    def integers(self, array: Any) -> list[int]:
        if isinstance(array, jax.core.Tracer):
            raise RuntimeError(
                "this kernel's tape is as long as its data says, which cannot be known under jax.jit; "
                "differentiate it outside, or give the loop a fixed length and branch inside it"
            )
        return array.tolist()
