"""Activation functions, plain and gated."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import as_rows, blank, cdiv, check, needs_gradient, optional, run, side, wrong_shapes
from tilewright.ops._tiles import Name, Shape, exp, read, write
from tilewright.ops._torch import first_order

ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh")

_ELEMENTS = 2048  # in a tile
_SQRT_HALF = math.sqrt(0.5)
_TANH_SCALE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def gate_and_slope(x, name):
    """Each activation is x times a gate. This gives the gate and its derivative."""
    if name == "relu":
        return ct.where(x <= 0, 0.0, 1.0), 0.0
    if name == "gelu":
        return 0.5 + 0.5 * ct.erf(_SQRT_HALF * x), 0.5 * _TANH_SCALE * exp(-0.5 * x * x)
    if name == "silu":
        inner, inner_slope = x, 1.0
    else:  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        inner = 2 * _TANH_SCALE * (x + _CUBIC * x * x * x)
        inner_slope = 2 * _TANH_SCALE * (1 + 3 * _CUBIC * x * x)
    gate = ct.truediv(1.0, 1.0 + exp(-inner), rounding_mode=ct.RoundingMode.APPROX)
    return gate, gate * (1 - gate) * inner_slope


def activate(x, name):
    if name is None:
        return x
    if name == "relu":
        return ct.where(x < 0, 0.0, x)
    return x * gate_and_slope(x, name)[0]


def own_tile(matrix, shape):
    across = ct.num_tiles(matrix, 1, shape)
    return ct.bid(0) // across, ct.bid(0) % across


@ct.kernel
def activation_forward(x, factor, out, NAME: Name, TILE: Shape):
    at = own_tile(x, TILE)
    y = activate(read(x, at, TILE), NAME)
    if len(factor):
        y *= read(factor[0], at, TILE)
    write(out, at, y)


@ct.kernel
def activation_backward(x, factor, d_out, d_x, d_factor, NAME: Name, TILE: Shape):
    at = own_tile(x, TILE)
    value, upstream = read(x, at, TILE), read(d_out, at, TILE)
    gate, slope = gate_and_slope(value, NAME)
    derivative = gate if NAME == "relu" else gate + value * slope  # An infinity times its slope of 0 is NaN.
    if len(factor):
        derivative *= read(factor[0], at, TILE)
        write(d_factor[0], at, upstream * value * gate)
    write(d_x, at, upstream * derivative)


def _elementwise(kernel: Any, name: str, x: Tensor, *others: Tensor | tuple[Tensor, ...]) -> None:
    """Runs a kernel over tensors of one shape, as one long row if they are all contiguous."""
    tensors = [x, *(each for other in others for each in (other if isinstance(other, tuple) else (other,)))]
    axes = x.ndim if all(each.is_contiguous() for each in tensors) else 1
    matrix = as_rows(x, axes)
    rest = [tuple(as_rows(t, axes) for t in o) if isinstance(o, tuple) else as_rows(o, axes) for o in others]
    width = _ELEMENTS if axes == x.ndim else side(matrix.shape[1], _ELEMENTS)
    height = _ELEMENTS // width
    blocks = cdiv(matrix.shape[0], height) * cdiv(matrix.shape[1], width)
    run(kernel, (blocks,), matrix, *rest, name, (height, width))


def _forward(x: Tensor, factor: Tensor | None, name: str) -> Tensor:
    out = blank(x)
    _elementwise(activation_forward, name, x, optional(factor), out)
    return out


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | None, name: str) -> Tensor:
        ctx.save_for_backward(x, factor)
        ctx.activation = name
        return _forward(x, factor, name)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, factor = ctx.saved_tensors
        d_x, d_factor = blank(x), None if factor is None else blank(x)
        _elementwise(activation_backward, ctx.activation, x, optional(factor), d_out, d_x, optional(d_factor))
        return d_x, d_factor, None


def apply(name: str, x: Tensor, factor: Tensor | None = None) -> Tensor:
    return (_Activation.apply if needs_gradient(x, factor) else _forward)(x, factor, name)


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
