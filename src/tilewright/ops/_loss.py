"""A linear layer and the cross-entropy of its logits, without ever holding all the logits.

Tokens are taken a chunk at a time. The gradient of a token's loss with respect to its logits is

    softmax(logits) - one_hot(target)  =  (exponentials - total * one_hot(target)) / total

where `exponentials = exp(logits - shift)` for any shift, and `total` is their sum. The division is by one number for
each row, so it commutes with the two matmuls that follow. The first matmul's epilogue can therefore store the
exponentials at once, and no other pass over them is needed, if a good shift is known beforehand.

The target's own logit is one: it is a dot product, and makes the total at least 1. It fails only where another logit
is far greater. Tiles of such rows are computed a second time, shifted by their greatest logit.

That takes float32's range of exponents, which bfloat16 has, and one upstream gradient for all tokens. Other calls take
the plain way, which computes each chunk's logits again in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import tilewright as ct
from tilewright.ops._host import (
    INDICES,
    as_rows,
    blank,
    cdiv,
    check,
    check_devices,
    given,
    machine,
    needs_gradient,
    row_tiling,
    run,
    side,
    wrong_shapes,
)
from tilewright.ops._matmul import choose_tile, linear, multiply, tile_count, uses_tf32
from tilewright.ops._softmax import check_loss_options, row_losses
from tilewright.ops._tiles import (
    LOG2_E,
    LOWEST,
    ZERO,
    Flag,
    Int,
    Shape,
    matmul_tile,
    own_output_tile,
    positions,
    read,
    write,
)
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order

_NAME = "linear_cross_entropy"
_CHUNK_BYTES = 1 << 30  # of logits
_GREATEST_EXPONENT = 64.0  # of two: half of float32's range, which leaves the other half to the matmuls' operands
_MOST_ROUNDED_SUMS = 4  # over more chunks than this, the weight's gradient is summed in float32


@ct.kernel
def target_logits(x, weight, targets, out, ignored: ct.ScalarInt64, WIDTH: Int):
    """Each token's logit for its own target, as an exponent of two."""
    row = ct.bid(0)
    target = ct.load(targets, (row,), ())
    ct.assert_((target == ignored) | ((target >= 0) & (target < weight.shape[0])), "a target is not one of the classes")
    target = ct.where(target == ignored, 0, target).astype(ct.int32)
    total = ct.zeros((1, WIDTH), ct.float32)
    for j in range(ct.cdiv(x.shape[1], WIDTH)):
        total += read(x, (row, j), (1, WIDTH)) * read(weight, (target, j), (1, WIDTH))
    write(out, (row,), ct.sum(total, axis=1) * LOG2_E)


@ct.kernel
def exponentiate(x, weight, targets, shifts, repeats, out, peaks, sums, TF32: Flag, TILE: Shape):
    """`out` is empty, or gets the exponentials. `peaks` and `sums` get a number for each tile of classes and token.

    The targets' are left out, so that a small sum of the others is not lost beside them.
    `repeats` is empty the first time. The second time, it marks the tiles of tokens that need it.
    """
    TM, TN, _ = TILE
    classes = weight.shape[1]
    i, j = own_output_tile((x.shape[0], classes), TILE)
    if len(repeats) and ct.load(repeats[0], (i,), ()) == 0:
        return
    shift = read(shifts, (i,), (TM,))[:, None]
    target = ct.load(targets, (i,), (TM,), padding_mode=ZERO).astype(ct.int32)[:, None]
    column = positions(0, TN)[None, :]
    exponents = matmul_tile(x, weight, i, j, TF32, TILE) * LOG2_E - shift
    exponents = ct.where(column == target - j * TN, LOWEST, exponents)
    if (j + 1) * TN > classes:
        exponents = ct.where(column < classes - j * TN, exponents, LOWEST)
    write(peaks, (j, i), ct.max(exponents, axis=1)[None, :])
    exponentials = ct.exp2(exponents, flush_to_zero=True)
    write(sums, (j, i), ct.sum(exponentials, axis=1)[None, :])
    if len(out):
        write(out[0], (i, j), exponentials)


def down_columns(matrix, reduction, combine, TILE):
    """Reduces this block's columns of a matrix. Rows past its end count as zeros."""
    partial = read(matrix, (0, ct.bid(0)), TILE)
    for i in range(1, ct.cdiv(matrix.shape[0], TILE[0])):
        partial = combine(partial, read(matrix, (i, ct.bid(0)), TILE))
    return reduction(partial, axis=0)


@ct.kernel
def correct_shifts(peaks, chosen, shifts, repeats, TILE: Shape):
    """Marks a tile of tokens if any of their exponentials is too large, and then shifts all to a peak of zero."""
    at = (ct.bid(0),)
    peak = ct.maximum(down_columns(peaks, ct.max, ct.maximum, TILE), 0.0)
    overflows = ct.max(peak) > _GREATEST_EXPONENT
    write(shifts, at, read(chosen, at, TILE[1:]) + ct.where(overflows, peak, 0.0))
    write(repeats, at, overflows.reshape((1,)))


@ct.kernel
def finish_rows(sums, chosen, shifts, targets, exponentials, losses, factors, ignored: ct.ScalarInt64, TILE: Shape):
    """Gives each token its loss, and puts minus the sum of the others in the place of its target's exponential.

    The token's exponentials, times its number in `factors`, are then the gradient of its logits.
    """
    at, shape = (ct.bid(0),), TILE[1:]
    others = down_columns(sums, ct.sum, ct.add, TILE)
    target = ct.load(targets, at, shape, padding_mode=ZERO)
    exponent = read(chosen, at, shape) - read(shifts, at, shape)
    counts = target != ignored
    total = others + ct.exp2(exponent)
    loss = ct.where(exponent == 0, ct.log1p(others), ct.log(total) - exponent / LOG2_E)
    write(losses, at, ct.where(counts, loss, 0.0))
    write(factors, at, ct.where(counts, 1.0 / total, 0.0))
    if len(exponentials):
        entry = positions(ct.bid(0), shape[0]), ct.where(counts, target, 0).astype(ct.int32)
        ct.scatter(exponentials[0], entry, (-others).astype(exponentials[0].dtype))


@ct.kernel
def scaled_rows(x, factors, out, TILE: Shape):
    factor = read(factors, (ct.bid(0),), TILE[:1])[:, None]
    for j in range(ct.num_tiles(x, 1, TILE)):
        write(out, (ct.bid(0), j), read(x, (ct.bid(0), j), TILE) * factor)


def _scale_rows(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    grid, tile, _ = row_tiling(x, 2048)
    run(scaled_rows, grid, x, factors, out, tile)
    return out


def _chunk_losses(
    x: Tensor, weight: Tensor, targets: Tensor, ignored: int, exponentials: tuple, losses: Tensor, factors: Tensor
) -> None:
    """Fills the last three arguments for one chunk of tokens."""
    (tokens, width), classes = x.shape, weight.shape[0]
    tile = choose_tile(1, tokens, classes, width, x.itemsize, machine(x))
    row_tiles, by_rows = cdiv(tokens, tile[0]), (32, tile[0])
    chosen, shifts = blank(losses), blank(losses)
    peaks, sums = (losses.new_empty(cdiv(classes, tile[1]), tokens) for _ in range(2))
    repeats = targets.new_empty(row_tiles, dtype=torch.int32)
    grid, results = (tile_count((tokens, classes), tile),), (exponentials, peaks, sums, uses_tf32(x), tile)
    run(target_logits, (tokens,), x, weight, targets, chosen, ignored, side(width, 2048))
    run(exponentiate, grid, x, weight.T, targets, chosen, (), *results)
    run(correct_shifts, (row_tiles,), peaks, chosen, shifts, repeats, by_rows)
    run(exponentiate, grid, x, weight.T, targets, shifts, (repeats,), *results)
    run(finish_rows, (row_tiles,), sums, chosen, shifts, targets, exponentials, losses, factors, ignored, by_rows)


def _fused(
    x: Tensor, weight: Tensor, targets: Tensor, ignored: int, chunk: int, wants_x: bool, wants_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each token's loss and factor; the gradient of x, but for those factors; and that of the weight."""
    tokens = x.shape[0]
    losses, factors = (x.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    d_x = blank(x) if wants_x else None
    summed_as = torch.float32 if tokens > _MOST_ROUNDED_SUMS * chunk else weight.dtype
    d_weight = weight.new_empty(weight.shape, dtype=summed_as) if wants_weight else None
    room = (x.new_empty(min(chunk, tokens), weight.shape[0]),) if wants_x or wants_weight else ()
    for start in range(0, max(tokens, 1), chunk):
        part = slice(start, start + chunk)
        rows = x[part]
        exponentials = tuple(each[: rows.shape[0]] for each in room)
        _chunk_losses(rows, weight, targets[part], ignored, exponentials, losses[part], factors[part])
        if d_x is not None:
            multiply(exponentials[0], weight, out=d_x[part])
        if d_weight is not None:
            scaled = _scale_rows(rows, factors[part], x.dtype)
            multiply(exponentials[0].T, scaled, out=d_weight, addend=d_weight if start else None)
    return losses, factors, d_x, d_weight


class _SummedLoss(torch.autograd.Function):
    """The forward pass computes the gradients too, while it has each chunk's exponentials."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, ignored: int, chunk: int) -> Tensor:
        losses, *gradients = _fused(x, weight, targets, ignored, chunk, *ctx.needs_input_grad[:2])
        ctx.save_for_backward(*gradients)
        ctx.dtype = x.dtype
        return losses.sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, d_loss: Tensor) -> tuple:
        factors, d_x, d_weight = ctx.saved_tensors
        if d_x is not None:
            d_x = _scale_rows(d_x, factors * d_loss, ctx.dtype)
        if d_weight is not None:
            d_weight = _scale_rows(d_weight, d_loss.expand(d_weight.shape[0]), ctx.dtype)
        return d_x, d_weight, None, None, None


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignored: int, smoothing: float, chunk: int
) -> Tensor:
    """Each token's loss, by the library's two separate operations."""

    def losses(rows: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor) -> Tensor:
        return row_losses(linear(rows, weight, bias), classes[:, None], ignored, smoothing)

    parts = [
        checkpoint(losses, rows, weight, bias, classes, use_reentrant=False, preserve_rng_state=False)
        for rows, classes in zip(x.split(chunk), targets.split(chunk))
    ]
    return torch.cat(parts)


def _chunk_size(tokens: int, weight: Tensor) -> int:
    """Shares the tokens evenly, in whole tiles, among the fewest chunks whose logits fit the limit."""
    chunks = max(cdiv(tokens * weight.shape[0] * weight.itemsize, _CHUNK_BYTES), 1)
    return max(cdiv(tokens, 128 * chunks), 1) * 128


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """The cross-entropy of `linear(input, weight, bias)`, in float32, for `[..., H]`, `[classes, H]` and `[...]`.

    Logits exist for only `chunk_size` tokens at a time: by default, for as many as fill about 1 GiB.

    >>> ops.linear_cross_entropy(torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0, 1, -100]))
    tensor(0.6931)
    """
    input, weight, bias = autocast(input, weight, bias)
    check(_NAME, input=input, weight=weight, **given(bias=bias))
    check(_NAME, INDICES, target=target)
    check_devices(_NAME, input=input, target=target)
    check_loss_options(_NAME, reduction, label_smoothing)
    fits = weight.ndim == 2 and weight.shape[0] > 0 and input.shape == (*target.shape, weight.shape[1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        rule = "the shapes must be [..., H], [C, H], [...] and [C], with at least one class"
        raise wrong_shapes(_NAME, rule, input=input, weight=weight, target=target, bias=bias)
    if chunk_size is not None and (not isinstance(chunk_size, int | torch.SymInt) or chunk_size < 1):
        raise ValueError(f"{_NAME}: `chunk_size` must be None or a positive integer, not {chunk_size!r}")

    x, targets = as_rows(input), target.reshape(-1)
    chunk = chunk_size or _chunk_size(x.shape[0], weight)
    fusable = bias is None and not label_smoothing
    if fusable and not needs_gradient(x, weight):
        losses = _fused(x, weight, targets, ignore_index, chunk, False, False)[0]
    elif fusable and reduction != "none" and x.dtype != torch.float16:
        losses = _SummedLoss.apply(x, weight, targets, ignore_index, chunk)
    else:
        losses = _plain(x, weight, bias, targets, ignore_index, float(label_smoothing), chunk)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (targets != ignore_index).sum()
