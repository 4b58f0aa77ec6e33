"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import cdiv, check, needs_gradient, refuse_gradient, run, side, wrong_shapes
from tilewright.ops._tiles import Flag, Shape, read_matrix, write_matrix

_NAME = "rotary_embedding"


@ct.kernel
def rotate(x, y, cosines, sines, x_out, y_out, BACKWARDS: Flag, TILE: Shape):
    """Turns the points (x, y), which are `[batch, head, position, pair]`."""
    at, angle = (ct.bid(2), ct.bid(1), ct.bid(0), 0), (ct.bid(2), ct.bid(0), 0)
    first, second = read_matrix(x, at, TILE).astype(ct.float32), read_matrix(y, at, TILE).astype(ct.float32)
    cos = read_matrix(cosines, angle, TILE).astype(ct.float32)
    sin = read_matrix(sines, angle, TILE).astype(ct.float32) * (-1 if BACKWARDS else 1)
    write_matrix(x_out, at, first * cos - second * sin)
    write_matrix(y_out, at, second * cos + first * sin)


def rotate_into(
    out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, backwards: bool = False
) -> None:
    """Writes the turned pairs of x to `out`, and leaves its other features alone."""
    (batch, heads, length, _), pairs = x.shape, cos.shape[-1]
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    width = side(pairs)
    height = side(length, max(2048 // width, 1))
    angles = cos.expand(batch, length, pairs), sin.expand(batch, length, pairs)
    before, after = ([each[..., half] for half in halves] for each in (x, out))
    run(rotate, (cdiv(length, height), heads, batch), *before, *angles, *after, backwards, (height, width))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
    out = torch.empty_like(x) if 2 * cos.shape[-1] == x.shape[-1] else x.clone()
    rotate_into(out, x, cos, sin, interleaved, backwards)
    return out


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.options = interleaved, not backwards
        return _rotate(x, cos, sin, interleaved, backwards)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return _Rotary.apply(d_out, *ctx.saved_tensors, *ctx.options), None, None, None, None


def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns pairs of features of `[batch, head, position, feature]` by angles that depend on the position.

    `cos` and `sin` are `[position, P]` or `[batch, position, P]`. Feature i pairs with i + P, or if
    `interleaved`, 2i with 2i + 1. Features from 2P on stay as they are.

    >>> ops.rotary_embedding(torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 1), torch.ones(1, 1))
    tensor([[[[-2.,  1.]]]])
    """
    check(_NAME, input=input)
    check(_NAME, cos=cos, sin=sin)
    refuse_gradient(f"{_NAME}'s angle", cos, sin)
    if not (
        input.ndim == 4
        and cos.shape == sin.shape
        and cos.shape[:-1] in ((input.shape[2],), (1, input.shape[2]), (len(input), input.shape[2]))
        and 2 * cos.shape[-1] <= input.shape[3]
    ):
        rule = "the shapes must be [B, H, L, D], and [L, P] or [B, L, P] with 2 P at most D"
        raise wrong_shapes(_NAME, rule, input=input, cos=cos, sin=sin)
    return (_Rotary.apply if needs_gradient(input) else _rotate)(input, cos, sin, interleaved, False)
