"""Kernels inside JAX programs. JAX itself is imported on first use."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.runtime.arguments import Binding, arranged, bind
from tilewright.runtime.buffers import HOST, Buffer, Device, dtype_named, row_major
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.prepared import checked_grid
from tilewright.runtime.recipes import Operand
from tilewright.runtime.traces import Trace
from tilewright.runtime.tracing import substituted
from tilewright.runtime.xla import shutdown
from tilewright.runtime.xla.ffi import DTYPE_NAMES

__all__ = ["InputOutput", "OutputPlaceholder", "cutile_call"]

_UNKNOWN_SIZE = 2  # an example for a symbolic size


@dataclass(frozen=True)
class OutputPlaceholder:
    """In `cutile_call`, an array that JAX allocates, the kernel fills and the call returns."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class InputOutput:
    """In `cutile_call`, an array that the kernel updates and the call returns. The original is kept."""

    array: Any


def cutile_call(grid: Sequence[int], kernel: Kernel, args: Arguments) -> Any:
    """Launches a kernel as one step of a JAX computation, under `jax.jit` or not, on XLA's own buffers.

    Each argument is a JAX array, which the kernel may only read; an `OutputPlaceholder`; an
    `InputOutput`; a Python value, which must be static under `jax.jit`; a symbolic size; or a tuple, list or
    dataclass of these. The result is the one output, or else a tuple of the outputs in order.
    `jax.grad` and `jax.vjp` work through it, with backward kernels that `ct.autograd` derives.

    >>> import jax
    >>> @ct.kernel
    ... def double(x, out):
    ...     ct.store(out, 0, 2 * ct.load(x, 0, 4))
    >>> x = jax.numpy.arange(3)
    >>> ct.jax.cutile_call((1,), double, (x, ct.jax.OutputPlaceholder(x.shape, x.dtype))).tolist()
    [0, 2, 4]
    """
    import jax

    from tilewright.runtime.xla.registration import TARGET

    operands = _Operands()
    grid = operands.gathered(substituted(grid, (jax.Array, np.ndarray), operator.index))
    args = operands.gathered(arranged(kernel, args))
    recipe = Trace(operands, grid, kernel, args, dependent=False).recipe(operands.place, is_portable=True)
    call = jax.ffi.ffi_call(
        TARGET,
        tuple(operands.outputs),
        has_side_effect=not operands.outputs,
        vmap_method="sequential",
        input_output_aliases=operands.aliases,
    )
    shutdown.wait_at_exit()

    def run(*inputs: Any) -> tuple:
        return tuple(call(*inputs, recipe=recipe))

    if operands.outputs and any(isinstance(each, jax.core.Tracer) for each in operands.inputs):
        from tilewright.autograd.jax import with_gradient

        results = with_gradient(run, kernel, lambda: operands.for_gradient(grid, kernel, args))(*operands.inputs)
    else:
        results = run(*operands.inputs)
    return results[0] if len(results) == 1 else results


class _Traced:
    """An input or an output of the custom call. If it has a `size`, it is only there to tell the host that."""

    def __init__(self, like: Any, number: int, is_output: bool, size: Any = None) -> None:
        self.like, self.number, self.is_output, self.size = like, number, is_output, size

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(n if isinstance(n, int) else _Traced(None, -1, False, n) for n in self.like.shape)


class _Operands:
    """JAX as a `traces.Framework`, and the operands of one call: its inputs, and after them its outputs."""

    kinds = _Traced

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.aliases: dict[int, int] = {}

    def gathered(self, value: Any) -> Any:
        """`value` with a `_Traced` for each array, output and symbolic size in it."""
        import jax.export  # which `import jax` leaves out in JAX 0.7

        (symbol,) = jax.export.symbolic_shape("n")
        return substituted(value, (jax.Array, np.ndarray, OutputPlaceholder, InputOutput, type(symbol)), self._add)

    def example(self, value: _Traced) -> int | Buffer:
        import jax

        if value.size is not None:
            return _UNKNOWN_SIZE
        name = value.like.dtype.name
        if name not in DTYPE_NAMES.values():
            raise TypeError(f"the dtype {name} is not supported; use one of {', '.join(DTYPE_NAMES.values())}")
        shape = tuple(n if isinstance(n, int) else _UNKNOWN_SIZE for n in value.like.shape)
        device = Device("cuda") if jax.default_backend() == "gpu" else HOST  # which only chooses among hints
        return Buffer(0, dtype_named(name), shape, row_major(shape), device, value, read_only=not value.is_output)

    def for_gradient(self, grid: Any, function: Kernel, args: Any) -> tuple[tuple[int, int, int], Binding]:
        """The launch with each array apart from the others, and owned by its place among the operands."""
        from tilewright.autograd.jax import Place

        originals = {output: number for number, output in self.aliases.items()}

        def described(value: _Traced) -> Buffer:
            buffer = self.example(value)
            if not isinstance(buffer, Buffer) or buffer.shape != tuple(value.like.shape):
                raise TypeError("a kernel's gradient is derived for one set of shapes, so no size may be symbolic")
            place = Place(originals.get(value.number), value.number) if value.is_output else Place(value.number, None)
            return replace(buffer, address=(1 + self.place(value).number) << 48, owner=place)

        grid, args = substituted((grid, args), _Traced, described)
        return checked_grid(grid), bind(function, args)

    def pin(self, value: _Traced) -> None:
        raise TypeError(f"the size {value.size} is symbolic, so it cannot be compiled into a kernel")

    def place(self, value: _Traced) -> Operand:
        number = len(self.inputs) + value.number if value.is_output else value.number
        return Operand(number, "itself" if value.size is None else "extent")

    def _add(self, value: Any) -> _Traced:
        import jax

        if isinstance(value, InputOutput):
            self.aliases[len(self.inputs)] = len(self.outputs)
            value = OutputPlaceholder((like := self._add(value.array).like).shape, like.dtype)
        if isinstance(value, OutputPlaceholder):
            self.outputs.append(jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype)))
            return _Traced(self.outputs[-1], len(self.outputs) - 1, is_output=True)
        size = value if jax.export.is_symbolic_dim(value) else None
        self.inputs.append(jax.numpy.asarray(value) if size is None else jax.numpy.zeros((0, size), np.int8))
        return _Traced(self.inputs[-1], len(self.inputs) - 1, is_output=False, size=size)
