"""Softmax, and the cross-entropy of logits."""

from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    blank,
    check,
    check_axes,
    check_parameters,
    needs_gradient,
    row_tiling,
    run,
    run_derived,
    wrong_shapes,
)
from tilewright.ops._tiles import LOWEST, Flag, Shape, exp, positions, read, row_reader, row_sums, write
from tilewright.ops._torch import autocast_dtype
from tilewright.runtime.pytorch.functions import first_order

_NEG_INF = ct.PaddingMode.NEG_INF
_WIDEST_ROW = 32768
_STREAMED = 4096  # the tile's width where a row is too long to hold


def peak_and_total(tile_at, count):
    """For each row, its greatest element, and the sum of the exponentials less that, in one pass."""
    first = tile_at(0)
    peak = ct.maximum(ct.max(first, axis=1, keepdims=True), LOWEST)
    total = exp(first - peak)
    for j in range(1, count):
        tile = tile_at(j)
        higher = ct.maximum(peak, ct.max(tile, axis=1, keepdims=True))
        total = total * exp(peak - higher) + exp(tile - higher)
        peak = higher
    return peak, ct.sum(total, axis=1, keepdims=True)


@ct.kernel
def softmax_forward(x, out, TILE: Shape, WHOLE: Flag):
    count = 1 if WHOLE else ct.num_tiles(x, 1, TILE)
    x_at = row_reader(x, TILE, WHOLE, _NEG_INF)
    peak, total = peak_and_total(x_at, count)
    for j in range(count):
        write(out, (ct.bid(0), j), exp(x_at(j) - peak) * (1.0 / total))


@ct.kernel
def softmax_backward(y, d_y, d_x, TILE: Shape, WHOLE: Flag):
    count = 1 if WHOLE else ct.num_tiles(y, 1, TILE)
    y_at, d_y_at = row_reader(y, TILE, WHOLE), row_reader(d_y, TILE, WHOLE)
    mean = row_sums(lambda j: y_at(j) * d_y_at(j), count)
    for j in range(count):
        write(d_x, (ct.bid(0), j), y_at(j) * (d_y_at(j) - mean))


def _along_rows(kernel: Any, widest: int, *tensors: Tensor) -> Tensor:
    out = blank(tensors[0])
    matrices = [as_rows(each) for each in (*tensors, out)]
    grid, tile, whole = row_tiling(matrices[0], widest if matrices[0].shape[1] <= widest else _STREAMED, exact=True)
    run(kernel, grid, *matrices, tile, whole)
    return out


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := _along_rows(softmax_forward, _WIDEST_ROW, x))
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        return _along_rows(softmax_backward, _WIDEST_ROW // 2, *ctx.saved_tensors, d_y)


def softmax(input: Tensor, dim: int = -1, *, dtype: torch.dtype | None = None) -> Tensor:
    """Exponentials that sum to one along `dim`. With a `dtype`, the input is converted to it first.

    >>> ops.softmax(torch.tensor([1.0, 3.0]).log())
    tensor([0.2500, 0.7500])
    """
    if dtype is not None and isinstance(input, Tensor):
        input = input.to(dtype)
    check("softmax", input=input)
    check_axes("softmax", input, dim)
    if dim not in (-1, input.ndim - 1):
        return softmax(input.transpose(dim, -1)).transpose(dim, -1)
    return _Softmax.apply(input) if needs_gradient(input) else _along_rows(softmax_forward, _WIDEST_ROW, input)


@ct.kernel
def cross_entropy_rows(logits, targets, losses, ignored: ct.ScalarInt64, smoothing, TILE: Shape, SMOOTH: Flag):
    """Each logit is loaded once, so the derived backward kernel stores its gradient once, with a single rounding."""
    block, classes = ct.bid(0), logits.shape[1]
    target = ct.load(targets, (block, 0), (TILE[0], 1), padding_mode=ct.PaddingMode.ZERO)
    ct.assert_((target == ignored) | ((target >= 0) & (target < classes)), "a target is not one of the classes")
    column = positions(0, TILE[1])[None, :]
    peak = ct.full((TILE[0], 1), LOWEST, ct.float32)
    total, expected = ct.zeros(TILE, ct.float32), ct.zeros(TILE, ct.float32)
    for j in range(ct.num_tiles(logits, 1, TILE)):
        tile = read(logits, (block, j), TILE, _NEG_INF)
        higher = ct.maximum(peak, ct.max(tile, axis=1, keepdims=True))
        total = total * exp(peak - higher) + exp(tile - higher)
        peak = higher
        chosen = ct.where(column == target.astype(ct.int32) - j * TILE[1], tile, 0.0)
        if SMOOTH:
            every = ct.where(column < classes - j * TILE[1], tile, 0.0)
            chosen = (1 - smoothing) * chosen + smoothing / classes * every
        expected += chosen
    loss = peak + ct.log(ct.sum(total, axis=1, keepdims=True)) - ct.sum(expected, axis=1, keepdims=True)
    write(losses, (block, 0), ct.where(target == ignored, 0.0, loss))


def row_losses(logits: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    """The loss of each row. The logits are a matrix, and the targets and the result are columns."""
    losses = logits.new_empty(targets.shape, dtype=torch.float32)
    grid, tile, _ = row_tiling(logits, _STREAMED)
    launch = run_derived if needs_gradient(logits) else run
    launch(cross_entropy_rows, grid, logits, targets, losses, ignored, smoothing, tile, bool(smoothing > 0))
    return losses


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits `[C]`, `[N, C]` or `[N, C, ...]` against the numbers of the right classes.

    `weight` has a factor for each class. The mean is then over the targets' factors, not their count.

    >>> ops.cross_entropy(torch.zeros(3, 2), torch.tensor([0, 1, -100]))
    tensor(0.6931)
    """
    check("cross_entropy", input=input)
    check("cross_entropy", (torch.int64, torch.int32), target=target)
    check_loss_options("cross_entropy", reduction, label_smoothing)
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    if not input.ndim or logits.shape[:-1] != target.shape:
        rule = "`target` must have the shape of `input` without its axis of classes"
        raise wrong_shapes("cross_entropy", rule, input=input, target=target)
    if weight is not None:
        _check_weight(weight, input, logits.shape[-1], label_smoothing)
    dtype = input.dtype if autocast_dtype(input) is None else torch.float32
    targets = as_rows(target, 0)
    losses = row_losses(as_rows(logits), targets, ignore_index, float(label_smoothing))
    factors = None
    if weight is not None:
        counted = targets != ignore_index
        factors = weight[targets * counted].float() * counted
        losses = losses * factors
    if reduction == "none":
        return losses.view(target.shape).to(dtype)
    if reduction == "sum":
        return losses.sum().to(dtype)
    return (losses.sum() / (target != ignore_index if factors is None else factors).sum()).to(dtype)


def check_loss_options(name: str, reduction: str, smoothing: float) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{name}: `reduction` must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: `label_smoothing` must be from 0 to 1, not {smoothing}")


def _check_weight(weight: Tensor, input: Tensor, classes: int, smoothing: float) -> None:
    check_parameters("cross_entropy", input, weight=weight)
    if weight.shape != (classes,):
        raise wrong_shapes("cross_entropy", "`weight` must have one factor for each class", input=input, weight=weight)
    if smoothing:
        raise NotImplementedError("cross_entropy takes `weight` or `label_smoothing`, but not both")
