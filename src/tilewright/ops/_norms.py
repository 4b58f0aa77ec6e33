"""Layer normalisation, and RMS normalisation, which is the same without subtracting the mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    blank,
    cdiv,
    check_parameters,
    given,
    machine,
    needs_gradient,
    optional,
    reshaped_result,
    row_tiling,
    run,
    run_derived,
    shaped,
    wrong_shapes,
)
from tilewright.ops._tiles import Flag, Shape, positions, read, read_matrix, row_reader, row_sums, write, write_matrix
from tilewright.runtime.pytorch.functions import first_order

_WIDEST_ROW = 16384
_WIDEST_BACKWARD = 8192
_TOTALS_TILE = (128, 16)  # narrow, so that many blocks share the columns


@ct.kernel
def norm_forward(x, weight, bias, out, saved, eps, CENTRED: Flag, TILE: Shape, WHOLE: Flag):
    """`saved` is empty, or has a matrix for each row's mean and scale."""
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
        write(saved[0], (block, 1), scale)


@ct.kernel
def norm_backward(x, weight, saved, d_out, d_skip, d_x, sums, CENTRED: Flag, TILE: Shape):
    """For rows that fit a tile. `sums[0]` and `sums[1]` get this block's terms of the weight's and bias's gradients.

    `d_skip` is an optional gradient that reaches x by another way, and is added to the result.
    """
    width, column = x.shape[1], (TILE[0], 1)
    d_weight, d_bias = ct.zeros(TILE, ct.float32), ct.zeros(TILE, ct.float32)
    for i in range(ct.bid(0), ct.num_tiles(x, 0, TILE), ct.num_blocks(0)):
        upstream, scale = read(d_out, (i, 0), TILE), read(saved, (i, 1), column)
        skipped = read(d_skip[0], (i, 0), TILE) if len(d_skip) else 0.0
        normal = (read(x, (i, 0), TILE) - (read(saved, (i, 0), column) if CENTRED else 0.0)) * scale
        d_weight += upstream * normal
        d_bias += upstream
        d_normal = upstream * read(weight[0], (0,), TILE[1:]) if len(weight) else upstream
        along = ct.sum(normal * d_normal, axis=1, keepdims=True) / width
        shift = ct.sum(d_normal, axis=1, keepdims=True) / width if CENTRED else 0.0
        write(d_x, (i, 0), (d_normal - normal * along - shift) * scale + skipped)
    write_matrix(sums, (0, ct.bid(0), 0), ct.sum(d_weight, axis=0, keepdims=True))
    if CENTRED:
        write_matrix(sums, (1, ct.bid(0), 0), ct.sum(d_bias, axis=0, keepdims=True))


@ct.kernel
def norm_backward_input(x, weight, saved, d_out, d_x, TILE: Shape):
    """For one row of a layer norm that takes several tiles."""
    row, width, count = ct.bid(0), x.shape[1], ct.num_tiles(x, 1, TILE)
    mean, scale = read(saved, (row, 0), ()), read(saved, (row, 1), ())

    def normal(j):
        return (read(x, (row, j), TILE) - mean) * scale

    def d_normal(j):
        return read(d_out, (row, j), TILE) * (read(weight[0], (j,), TILE[1:]) if len(weight) else 1.0)

    along = row_sums(lambda j: normal(j) * d_normal(j), count) / width
    shift = row_sums(d_normal, count) / width
    for j in range(count):
        write(d_x, (row, j), (d_normal(j) - normal(j) * along - shift) * scale)


@ct.kernel
def norm_backward_parameters(x, saved, d_out, sums, TILE: Shape):
    """Each row of blocks sums the gradients over its share of the rows."""
    j, share = ct.bid(0), ct.bid(1)
    d_weight, d_bias = ct.zeros(TILE, ct.float32), ct.zeros(TILE, ct.float32)
    for i in range(share, ct.num_tiles(x, 0, TILE), ct.num_blocks(1)):
        upstream = read(d_out, (i, j), TILE)
        mean, scale = read(saved, (i, 0), (TILE[0], 1)), read(saved, (i, 1), (TILE[0], 1))
        d_weight += upstream * (read(x, (i, j), TILE) - mean) * scale
        d_bias += upstream
    write_matrix(sums, (0, share, j), ct.sum(d_weight, axis=0, keepdims=True))
    write_matrix(sums, (1, share, j), ct.sum(d_bias, axis=0, keepdims=True))


@ct.kernel
def norm_backward_totals(sums, gradients, TILE: Shape):
    """Adds up the shares in `sums[i]`, to give `gradients[i]`."""
    j = ct.bid(0)
    for i in ct.static_iter(range(len(gradients))):
        total = ct.zeros(TILE, ct.float32)
        for share in range(ct.cdiv(sums.shape[1], TILE[0])):
            total += read_matrix(sums, (i, share, j), TILE)
        write(gradients[i], (j,), ct.sum(total, axis=0))


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    saved: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalises the last axis. The result has the type of x, unless a `dtype` is given.

    Without `saved` for the hand-written backward pass, any gradient is derived.
    """
    is_derived = needs_gradient(x, weight, bias)
    rows = as_rows(x)
    out = x.new_empty(rows.shape if is_derived else x.shape, dtype=dtype)
    grid, tile, whole = row_tiling(rows, _WIDEST_ROW, exact=True)
    parameters = optional(weight), optional(bias)
    launch = run_derived if is_derived else run
    launch(norm_forward, grid, rows, *parameters, as_rows(out), optional(saved), eps, centred, tile, whole)
    return reshaped_result(out, x.shape)


def _is_by_hand(centred: bool, x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether the hand-written backward pass is wanted. For a wide RMS norm, the derived one is faster."""
    return needs_gradient(x, *parameters) and (centred or x.shape[-1] <= _WIDEST_BACKWARD)


def _statistics(x: Tensor) -> Tensor:
    """Room for each row's mean and scale."""
    return x.new_empty(math.prod(x.shape[:-1]), 2, dtype=torch.float32)


def _backward(
    x: Tensor, weight: Tensor | None, saved: Tensor, d_out: Tensor, d_skip: Tensor | None, centred: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and the shares of the parameters' gradients."""
    d_x = blank(x)
    x, d_out, skipped = as_rows(x), as_rows(d_out), () if d_skip is None else (as_rows(d_skip),)
    (rows, width), processors = x.shape, machine(x).processors
    arrays = x, optional(weight), saved, d_out
    (tiles,), tile, whole = row_tiling(x, _WIDEST_BACKWARD)
    if whole:
        shares = min(tiles, processors * _WIDEST_BACKWARD // (tile[0] * tile[1]))
        sums = x.new_empty((1 + centred, shares, width), dtype=torch.float32)
        run(norm_backward, (shares,), *arrays, skipped, as_rows(d_x), sums, centred, tile)
    else:
        run(norm_backward_input, (rows,), *arrays, as_rows(d_x), (1, 4096))
        across = cdiv(width, 256)
        shares = min(cdiv(rows, 16), cdiv(8 * processors, across))
        sums = x.new_empty((2, shares, width), dtype=torch.float32)
        run(norm_backward_parameters, (across, shares), x, saved, d_out, sums, (16, 256))
    return d_x, sums


def _totals(sums: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The gradients of the first `count` parameters."""
    width = sums.shape[2]
    gradients = tuple(sums.new_empty(width, dtype=dtype) for _ in range(count))
    run(norm_backward_totals, (cdiv(width, _TOTALS_TILE[1]),), sums, gradients, _TOTALS_TILE)
    return gradients


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        saved = _statistics(x)
        ctx.save_for_backward(x, weight, saved)
        ctx.centred = centred
        ctx.parameter_dtype = next(each.dtype for each in (weight, bias, x) if each is not None)
        return _forward(x, weight, bias, eps, centred, saved)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        _, wants_weight, wants_bias, _, _ = ctx.needs_input_grad
        x, weight, saved = ctx.saved_tensors
        d_x, sums = _backward(x, weight, saved, d_out, None, ctx.centred)
        totals = _totals(sums, 1 + wants_bias, ctx.parameter_dtype) if wants_weight or wants_bias else ()
        return d_x, totals[0] if wants_weight else None, totals[1] if wants_bias else None, None, None


class _PreNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        saved = _statistics(x)
        ctx.save_for_backward(x, weight, saved)
        return _forward(x, weight, None, eps, False, saved, dtype), x.view_as(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor, d_skip: Tensor) -> tuple:
        x, weight, saved = ctx.saved_tensors
        d_x, sums = _backward(x, weight, saved, d_out, d_skip, False)
        return d_x, _totals(sums, 1, weight.dtype)[0] if ctx.needs_input_grad[1] else None, None, None


def pre_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The start of a residual block: the RMS norm of x as `dtype`, and x itself for the skip connection.

    The gradients of both then arrive together, and the norm's backward kernel adds them up in passing.
    """
    check_parameters("rms_norm", x, weight=weight)
    if _is_by_hand(False, x, weight):
        return _PreNorm.apply(x, weight, eps, dtype)
    return _forward(x, weight, None, eps, False, None, dtype), x


def _normalise(
    name: str, x: Tensor, shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    axes, whole = len(shape), x.shape
    misfit = (weight is not None and weight.shape != shape) or (bias is not None and bias.shape != shape)
    if misfit or not axes or whole[-axes:] != shape:
        rule = f"the parameters and the input's last axes must have the `normalized_shape` {list(shape)}"
        raise wrong_shapes(name, rule, input=x, weight=weight, bias=bias)
    if axes > 1:
        x = as_rows(x, axes)
        weight, bias = (each if each is None else each.flatten() for each in (weight, bias))
    centred = name == "layer_norm"
    function = _Norm.apply if _is_by_hand(centred, x, weight, bias) else _forward
    return shaped(function(x, weight, bias, float(eps), centred), whole)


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
    check_parameters("layer_norm", input, **given(weight=weight, bias=bias))
    return _normalise("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides the last axes by their root mean square, then applies `weight`. `eps` defaults to float32's.

    >>> ops.rms_norm(torch.tensor([1.0, 7.0]), (2,))
    tensor([0.2000, 1.4000])
    """
    check_parameters("rms_norm", input, **given(weight=weight))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalise("rms_norm", input, normalized_shape, weight, None, eps)
