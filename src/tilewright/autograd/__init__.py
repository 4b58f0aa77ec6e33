"""Backward kernels, derived from the forward kernel.

```text
tile IR
  | lifting      named arrays in place of pointers; refuses what has no derivative
  | passes       while loops get counts, a softmax's maximum is held still, results to save are chosen
  | reverse      the adjoint of one block: sums run forwards again, recurrences backwards from tapes
  | schedule     which block of which kernel adds up each tile of each gradient
  | printer      tile Python, which is compiled like any other kernel
plan             run by `pytorch` or `jax`, or printed by `listing`
```

`derivation` has these steps in order. Which tiles each block reads is found by `analysis.inspector`, for one launch.
`scope` says which other launches the plan then serves.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tilewright.autograd.listing import listing
from tilewright.autograd.markers import custom_gradient, stop_gradient
from tilewright.autograd.planning import H100, Request, likely_grid, machine_of, standalone_plan
from tilewright.autograd.structure import NotDifferentiableError
from tilewright.autograd.tuned import known_configuration
from tilewright.runtime import arrays, tracing
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import checked_grid
from tilewright.runtime.tracing import Tuned

__all__ = ["NotDifferentiableError", "custom_gradient", "launch", "source", "stop_gradient"]


def launch(
    stream: Any,
    grid: Sequence[int] | None,
    kernel: Kernel | Tuned,
    kernel_args: Arguments,
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """`ct.launch`, recorded by PyTorch's autograd as an in-place write to the arrays that the kernel stores to.

    An autotuned kernel runs in its best configuration. It has its own grid, so `grid` is then None.

    >>> import torch
    >>> @ct.kernel
    ... def cube(x, out):
    ...     ct.store(out, 0, ct.load(x, 0, 4) ** 3)
    >>> x, out = torch.arange(3.0, requires_grad=True), torch.empty(3)
    >>> ct.autograd.launch(None, (1,), cube, (x, out))
    >>> out.sum().backward()
    >>> x.grad
    tensor([ 0.,  3., 12.])
    """
    if tracing.under_torch_compile():
        from tilewright.autograd.pytorch.dynamo import traced_launch

        return traced_launch(grid, kernel, kernel_args, programmatic_dependent_launch)
    _pytorch().launch(stream, grid, kernel, kernel_args, programmatic_dependent_launch)


@functools.cache
def _pytorch() -> ModuleType:
    """Imported late, since JAX's users need no PyTorch."""
    return importlib.import_module("tilewright.autograd.pytorch")


def source(kernel: Kernel | Tuned, args: Arguments, *, grid: Sequence[int] | None = None) -> str:
    """The backward kernels as a module of tile Python, with functions `forward` and `backward` that launch them.

    `args` are examples, and may be host arrays or meta tensors. The gradients are for the tensors that require one,
    or if none does, for every array of floats that the kernel loads. Which block sums which tile depends on the
    `grid`. By default that is the last differentiated launch's with these shapes, or else one with a block for each
    tile of the output. An autotuned kernel is shown in the configuration that is known to win, or else in the first.

    >>> @ct.kernel
    ... def double(x, out):
    ...     ct.store(out, ct.bid(0), 2 * ct.load(x, ct.bid(0), 4))
    >>> "def double_d_x(d_out, d_x):" in ct.autograd.source(double, (np.ones(8), np.ones(8)))
    True
    """
    if isinstance(kernel, Tuned):
        own_grid, kernel, args = known_configuration(kernel, args)
        grid = own_grid if grid is None else grid
    binding = bind(kernel, arrays.with_examples(args))
    blocks = likely_grid(kernel, binding) if grid is None else checked_grid(grid)
    if not all(blocks):
        raise ValueError(f"the grid {blocks} is empty, so there is nothing to differentiate")
    wanted = [
        number
        for number, argument in enumerate(binding.arguments)
        if any(getattr(buffer.owner, "requires_grad", False) for buffer in argument.buffers)
    ]
    usage = usage_for(kernel, binding.specs)
    machine = H100 if binding.device in (None, HOST) else machine_of(binding.device)
    request = Request(kernel, binding, blocks, wanted or usage.read, machine)
    return listing(kernel.__name__, standalone_plan(request), binding, blocks)
