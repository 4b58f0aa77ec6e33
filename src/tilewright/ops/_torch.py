"""How the operations meet PyTorch's autograd and autocast."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.ops._host import FLOATS


def first_order(backward: Callable) -> Callable:
    """Marks a backward pass that cannot itself be differentiated.

    PyTorch's `once_differentiable` does that by switching gradients off around every call, which costs the host as
    much as a launch. They are off already, unless the user asked for `create_graph`.
    """
    guarded = once_differentiable(backward)

    @functools.wraps(backward)
    def call(ctx: Any, *upstream: Tensor) -> Any:
        return (guarded if torch.is_grad_enabled() else backward)(ctx, *upstream)

    return call


def autocast_dtype(tensor: Any) -> torch.dtype | None:
    """The type of matmuls on this tensor's device, if `torch.autocast` is on there."""
    if not isinstance(tensor, Tensor):
        return None
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(*operands: Any) -> tuple[Any, ...]:
    """A matmul's operands, converted as `torch.autocast` would. What is not a tensor of floats is left for `check`."""
    dtype = autocast_dtype(operands[0])
    if dtype is None:
        return operands
    return tuple(each.to(dtype) if isinstance(each, Tensor) and each.dtype in FLOATS else each for each in operands)
