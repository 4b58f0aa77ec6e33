"""What the library's autograd functions and those of derived gradients share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.runtime.pytorch.recording import tensors_in


def refuse_tangents(args: Any) -> None:
    """A kernel would drop those of forward mode, and PyTorch would take them for zero."""
    if forward_ad._current_level < 0:
        return
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors_in(args)):
        raise NotImplementedError("a kernel has no forward-mode derivative; use torch.autograd.grad")


def first_order(backward: Callable) -> Callable:
    """Marks a backward pass that cannot itself be differentiated.

    Under `create_graph`, its results raise if they are differentiated by any leaf that they may depend on. PyTorch's
    `once_differentiable` looks only at the upstream gradients, and so takes the gradient of a sum for a constant.
    """

    @functools.wraps(backward)
    def call(ctx: Any, *upstream: Tensor | None) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, *upstream)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return _FirstOrder.apply(gradients, *upstream, *_leaves(ctx))

    return call


def _leaves(node: Any) -> Iterator[Tensor]:
    """Of the history of a node's inputs."""
    seen, pending = set(), [node]
    while pending:
        for earlier, _ in pending.pop().next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
                if isinstance(earlier, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                    yield earlier.variable


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor | None], *dependencies: Tensor | None) -> Any:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise RuntimeError("cannot differentiate twice through a kernel: its gradient has no derivative of its own")
