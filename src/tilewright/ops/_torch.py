"""How the operations meet PyTorch's autocast and `jit.trace`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops._host import FLOATS
from tilewright.runtime.pytorch.functions import first_order
from tilewright.runtime.pytorch.recording import hidden_from_jit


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


class Untraced(torch.autograd.Function):
    """Under `jit.trace`, which cannot hold a derived gradient, a node that calls the function again on each run."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        with hidden_from_jit(), torch.enable_grad():
            ctx.inputs = [each.detach().requires_grad_() for each in tensors]
            ctx.result = function(*ctx.inputs)
            result = ctx.result.detach()
        return result.detach()  # The tracer wants to have seen what a node returns.

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return None, *torch.autograd.grad(ctx.result, ctx.inputs, d_out, retain_graph=True)
