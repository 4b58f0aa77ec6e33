"""Activation functions, plain and gated."""

import math
from functools import partial

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    blank,
    cdiv,
    check,
    needs_gradient,
    optional,
    reshaped_result,
    run,
    run_derived,
    side,
    wrong_shapes,
)
from tilewright.ops._tiles import Name, Shape, exp, read, write
from tilewright.ops._torch import Untraced

ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh")

_ELEMENTS = 2048  # in a tile
_SQRT_HALF = math.sqrt(0.5)
_TANH_SCALE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def sigmoid(x):
    return ct.truediv(1.0, 1.0 + exp(-x), rounding_mode=ct.RoundingMode.APPROX)


def activate(x, name):
    if name is None:
        return x
    if name == "relu":
        return ct.where(x <= 0, 0.0, x)
    if name == "gelu":
        return x * (0.5 + 0.5 * ct.erf(_SQRT_HALF * x))
    if name == "silu":
        return x * sigmoid(x)
    return x * sigmoid(2 * _TANH_SCALE * (x + _CUBIC * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 u)


@ct.kernel
def activation(x, factor, out, NAME: Name, TILE: Shape):
    at = ct.bid(1), ct.bid(0)
    y = activate(read(x, at, TILE), NAME)
    if len(factor):
        y *= read(factor[0], at, TILE)
    write(out, at, y)


def apply(name: str, x: Tensor, factor: Tensor | None = None) -> Tensor:
    """Tensors that are all contiguous are taken as one long row."""
    is_trained = needs_gradient(x, factor)
    if is_trained and torch.jit.is_tracing():
        return Untraced.apply(partial(apply, name), x, *optional(factor))
    is_flat = x.is_contiguous() and (factor is None or factor.is_contiguous())
    axes = x.ndim if is_flat else 1
    matrix, factors = as_rows(x, axes), () if factor is None else (as_rows(factor, axes),)
    (rows, columns), out = matrix.shape, blank(matrix)
    width = _ELEMENTS if is_flat else side(columns, _ELEMENTS)
    height = _ELEMENTS // width
    launch = run_derived if is_trained else run
    launch(activation, (cdiv(columns, width), cdiv(rows, height)), matrix, factors, out, name, (height, width))
    return reshaped_result(out, x.shape)


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`.

    >>> ops.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    check("relu", input=input)
    return apply("relu", input)


def silu(input: Tensor) -> Tensor:
    """`input * sigmoid(input)`.

    >>> ops.silu(torch.tensor([0.0, 1.0]))
    tensor([0.0000, 0.7311])
    """
    check("silu", input=input)
    return apply("silu", input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution's CDF of it; with `approximate="tanh"`, the form in GPT-2.

    >>> ops.gelu(torch.tensor([-1.0, 1.0]))
    tensor([-0.1587,  0.8413])
    """
    check("gelu", input=input)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: `approximate` must be 'none' or 'tanh', not {approximate!r}")
    return apply("gelu" if approximate == "none" else "gelu_tanh", input)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape, such as the two halves of a projection.

    >>> ops.swiglu(*torch.tensor([1.0, 10.0]).chunk(2))
    tensor([7.3106])
    """
    check("swiglu", gate=gate, up=up)
    if gate.shape != up.shape:
        raise wrong_shapes("swiglu", "the shapes must be equal", gate=gate, up=up)
    return apply("silu", gate, up)
