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

`derivation` has these steps in order. Which tiles each block reads is found by `analysis.inspector`.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.autograd.listing import listing
from tilewright.autograd.markers import custom_gradient, stop_gradient
from tilewright.autograd.planning import H100, Request, likely_grid, machine_of, new_plan
from tilewright.autograd.structure import NotDifferentiableError
from tilewright.runtime import arrays, tracing
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.pipeline import usage_for
from tilewright.runtime.prepared import checked_grid

__all__ = ["NotDifferentiableError", "custom_gradient", "launch", "source", "stop_gradient"]


def launch(
    stream: Any,
    grid: Sequence[int],
    kernel: Kernel,
    kernel_args: Arguments,
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """`ct.launch`, recorded by PyTorch's autograd as an in-place write to the arrays that the kernel stores to.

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
    _refuse_tuned(kernel)
    if tracing.under_torch_compile():
        from tilewright.autograd.pytorch.dynamo import traced_launch

        return traced_launch(grid, kernel, kernel_args, programmatic_dependent_launch)
    from tilewright.autograd import pytorch

    pytorch.launch(stream, grid, kernel, kernel_args, programmatic_dependent_launch)


def source(kernel: Kernel, args: Arguments, *, grid: Sequence[int] | None = None) -> str:
    """The backward kernels as a module of tile Python, with functions `forward` and `backward` that launch them.

    `args` are examples, and may be host arrays or meta tensors. The gradients are for the tensors that require one,
    or if none does, for every array of floats that the kernel loads. Which block sums which tile depends on the
    `grid`. By default that is the last differentiated launch's with these shapes, or else one with a block for each
    tile of the output.

    >>> @ct.kernel
    ... def double(x, out):
    ...     ct.store(out, ct.bid(0), 2 * ct.load(x, ct.bid(0), 4))
    >>> "def double_d_x(d_out, d_x):" in ct.autograd.source(double, (np.ones(8), np.ones(8)))
    True
    """
    _refuse_tuned(kernel)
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
    return listing(kernel.__name__, new_plan(request, is_standalone=True), binding, blocks)


def _refuse_tuned(kernel: Any) -> None:
    if hasattr(kernel, "configs"):
        raise TypeError(
            f"{kernel!r} is not a plain kernel, and its own launch records no gradient; "
            "take `best = tuned.best(stream, args)`, and pass `tuned.kernel` with the arguments `(*args, best)`"
        )
