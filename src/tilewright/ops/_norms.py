"""Layer normalisation, and RMS normalisation, which is the same without subtracting the mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    cdiv,
    check,
    given,
    machine,
    needs_gradient,
    optional,
    row_tiling,
    run,
    side,
    wrong_shapes,
)
from tilewright.ops._tiles import Flag, Shape, positions, read, row_reader, row_sums, write

_WIDEST_ROW = 16384


@ct.kernel
def norm_forward(x, weight, bias, out, saved, eps, CENTRED: Flag, TILE: Shape, WHOLE: Flag):
    """`saved` is empty, or has columns for each row's mean and scale."""
    block, width = ct.bid(0), x.shape[1]
    count = 1 if WHOLE else ct.num_tiles(x, 1, TILE)
    x_at = row_reader(x, TILE, WHOLE)
    mean = row_sums(x_at, count) / width if CENTRED else ct.zeros((TILE[0], 1), ct.float32)

    def deviation(j):
        return ct.where(positions(j, TILE[1]) < width, x_at(j) - mean, 0.0) if CENTRED else x_at(j)

    scale = ct.rsqrt(row_sums(lambda j: deviation(j) * deviation(j), count) / width + eps)
    for j in range(count):
        y = deviation(j) * scale
        if len(weight):
            y *= read(weight[0], (j,), TILE[1:])
        if len(bias):
            y += read(bias[0], (j,), TILE[1:])
        write(out, (block, j), y)
    if len(saved):
        write(saved[0], (block, 0), mean)
        write(saved[1], (block, 0), scale)


@ct.kernel
def norm_backward_input(x, weight, means, scales, d_out, d_x, CENTRED: Flag, TILE: Shape, WHOLE: Flag):
    block, width = ct.bid(0), x.shape[1]
    count = 1 if WHOLE else ct.num_tiles(x, 1, TILE)
    x_at, d_out_at = row_reader(x, TILE, WHOLE), row_reader(d_out, TILE, WHOLE)
    mean, scale = read(means, (block, 0), (TILE[0], 1)), read(scales, (block, 0), (TILE[0], 1))

    def normal(j):
        return (x_at(j) - mean) * scale

    def d_normal(j):
        return d_out_at(j) * read(weight[0], (j,), TILE[1:]) if len(weight) else d_out_at(j)

    along = row_sums(lambda j: normal(j) * d_normal(j), count) / width
    shift = row_sums(d_normal, count) / width if CENTRED else 0.0
    for j in range(count):
        write(d_x, (block, j), (d_normal(j) - normal(j) * along - shift) * scale)


@ct.kernel
def norm_backward_parameters(x, means, scales, d_out, d_weights, d_biases, TILE: Shape):
    """Each row of blocks sums the gradients over its share of the rows."""
    j, share = ct.bid(0), ct.bid(1)
    d_weight, d_bias = ct.zeros(TILE, ct.float32), ct.zeros(TILE, ct.float32)
    for i in range(share, ct.num_tiles(x, 0, TILE), ct.num_blocks(1)):
        upstream = read(d_out, (i, j), TILE)
        mean, scale = read(means, (i, 0), (TILE[0], 1)), read(scales, (i, 0), (TILE[0], 1))
        d_weight += upstream * (read(x, (i, j), TILE) - mean) * scale
        d_bias += upstream
    write(d_weights, (share, j), ct.sum(d_weight, axis=0, keepdims=True))
    write(d_biases, (share, j), ct.sum(d_bias, axis=0, keepdims=True))


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, saved: tuple = ()
) -> Tensor:
    out = x.new_empty(x.shape)
    grid, tile, whole = row_tiling(x, _WIDEST_ROW)
    run(norm_forward, grid, x, optional(weight), optional(bias), out, saved, eps, centred, tile, whole)
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        saved = x.new_empty((2, len(x), 1), dtype=torch.float32).unbind()
        ctx.save_for_backward(x, weight, *saved)
        ctx.centred = centred
        return _forward(x, weight, bias, eps, centred, saved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, weight, *saved = ctx.saved_tensors
        d_x = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            d_x = x.new_empty(x.shape)
            grid, tile, whole = row_tiling(x, _WIDEST_ROW // 2)
            run(norm_backward_input, grid, x, optional(weight), *saved, d_out, d_x, ctx.centred, tile, whole)
        if any(ctx.needs_input_grad[1:3]):
            width = side(x.shape[1], 256)
            height, across = 4096 // width, cdiv(x.shape[1], width)
            shares = min(cdiv(len(x), height), cdiv(8 * machine(x).processors, max(across, 1)))
            partial = x.new_empty((2, shares, x.shape[1]), dtype=torch.float32)
            run(norm_backward_parameters, (across, shares), x, *saved, d_out, *partial.unbind(), (height, width))
            sums = partial.sum(1).to(x.dtype)
            d_weight, d_bias = (sums[n] if ctx.needs_input_grad[n + 1] else None for n in range(2))
        return d_x, d_weight, d_bias, None, None


def _normalise(
    name: str, x: Tensor, shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    parameters = optional(weight) + optional(bias)
    if not shape or x.shape[-len(shape) :] != shape or any(each.shape != shape for each in parameters):
        rule = f"the parameters and the input's last axes must have the `normalized_shape` {list(shape)}"
        raise wrong_shapes(name, rule, input=x, weight=weight, bias=bias)
    weight, bias = (each if each is None else each.flatten() for each in (weight, bias))
    function = _Norm.apply if needs_gradient(x, *parameters) else _forward
    return function(as_rows(x, len(shape)), weight, bias, float(eps), name == "layer_norm").view(x.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes a mean of zero and a variance of one, then applies `weight` and `bias`.

    >>> ops.layer_norm(torch.tensor([1.0, 5.0]), (2,), eps=0)
    tensor([-1.,  1.])
    """
    check("layer_norm", input=input, **given(weight=weight, bias=bias))
    return _normalise("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides the last axes by their root mean square, then applies `weight`. `eps` defaults to float32's.

    >>> ops.rms_norm(torch.tensor([1.0, 7.0]), (2,))
    tensor([0.2000, 1.4000])
    """
    check("rms_norm", input=input, **given(weight=weight))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalise("rms_norm", input, normalized_shape, weight, None, eps)
