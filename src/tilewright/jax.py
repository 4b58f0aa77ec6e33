"""Kernels inside JAX programs. JAX itself is imported on first use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.runtime import dlpack
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST, Buffer, dtype_named, row_major
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import launch
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import check_stores, checked_grid
from tilewright.runtime.tracing import substituted

__all__ = ["InputOutput", "OutputPlaceholder", "cutile_call"]


@dataclass(frozen=True)
class OutputPlaceholder:
    """In `cutile_call`, an array that JAX allocates, the kernel fills and the call returns."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class InputOutput:
    """In `cutile_call`, an array that the kernel updates and the call returns. The original is kept."""

    array: Any


def cutile_call(grid: Sequence[int], kernel: Kernel, args: Sequence[Any]) -> Any:
    """Launches a kernel as one step of a JAX computation, under `jax.jit` or not, on XLA's own buffers.

    Each argument is a JAX array, which the kernel may only read; an `OutputPlaceholder`; an
    `InputOutput`; a Python value, which must be static under `jax.jit`; or a tuple, list or
    dataclass of these. The result is the one output, or else a tuple of the outputs in order.

    >>> import jax
    >>> @ct.kernel
    ... def double(x, out):
    ...     ct.store(out, 0, 2 * ct.load(x, 0, 4))
    >>> x = jax.numpy.arange(3)
    >>> ct.jax.cutile_call((1,), double, (x, ct.jax.OutputPlaceholder(x.shape, x.dtype))).tolist()
    [0, 2, 4]
    """
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    inputs: list[Any] = []
    outputs: list[Any] = []
    aliases: dict[int, int] = {}

    def place(value: Any) -> _Operand:
        if isinstance(value, InputOutput):
            aliases[len(inputs)] = len(outputs)
            like = inputs[place(value.array).number]
        elif isinstance(value, OutputPlaceholder):
            like = value
        else:
            inputs.append(jax.numpy.asarray(value))
            return _Operand(len(inputs) - 1, is_output=False)
        outputs.append(jax.ShapeDtypeStruct(like.shape, jax.dtypes.canonicalize_dtype(like.dtype)))
        return _Operand(len(outputs) - 1, is_output=True)

    blocks = checked_grid(grid)
    template = substituted(args, (jax.Array, np.ndarray, OutputPlaceholder, InputOutput), place)
    _check(kernel, _filled(template, *_examples(inputs, outputs)))

    def run(context: Any, results: Sequence[Any], *operands: Any) -> None:
        on_gpu = any(dlpack.device_of(buffer) != HOST for buffer in (*results, *operands))
        launch(context.stream if on_gpu else None, blocks, kernel, _filled(template, operands, results))

    call = buffer_callback(
        run,
        tuple(outputs),
        has_side_effect=not outputs,
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    results = call(*inputs)
    return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class _Operand:
    number: int
    is_output: bool


def _filled(template: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return substituted(template, _Operand, lambda each: (outputs if each.is_output else inputs)[each.number])


def _examples(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[list[Buffer]]:
    """Descriptions of the arrays, without memory."""

    def example(like: Any, read_only: bool) -> Buffer:
        return Buffer(0, dtype_named(like.dtype.name), like.shape, row_major(like.shape), HOST, None, read_only)

    return [[example(each, True) for each in inputs], [example(each, False) for each in outputs]]


def _check(kernel: Kernel, args: Sequence[Any]) -> None:
    """Raises a kernel's errors while JAX traces, where they keep their class, and not from inside XLA."""
    binding = bind(kernel, args)
    check_stores(binding, usage_for(kernel, binding.specs))
