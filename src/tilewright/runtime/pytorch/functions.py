"""What the library's autograd functions and those of derived gradients share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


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
