"""Scaled dot-product attention: the choice of tiles, and autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.ops import _flash
from tilewright.ops._host import (
    FLOATS,
    cdiv,
    check,
    machine,
    needs_gradient,
    optional,
    refuse_gradient,
    run,
    side,
    wrong_shapes,
)

_NAME = "scaled_dot_product_attention"
_MOST_SHARES = 64


def _features(q: Tensor, v: Tensor) -> tuple[tuple[int, int], bool]:
    """The tiles' sides along the features, and whether they leave room for large tiles."""
    sides = side(q.shape[3], 1 << 30, 16), side(v.shape[3], 1 << 30, 16)
    return sides, max(sides) * q.element_size() <= 256


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, keep: Tensor | None = None
) -> Tensor:
    """Fills `keep` with the logarithms of the totals, if the backward pass will need them."""
    batch, heads, queries, _ = q.shape
    features, roomy = _features(q, v)
    tm, tn = side(queries, 128 if roomy else 64, 64 if machine(q).is_gpu else 1), 128 if roomy else 64
    tile, blocks = (tm, tn, *features), cdiv(queries, tm)
    out = q.new_empty((batch, heads, queries, v.shape[3]))
    shares = min(machine(q).processors // max(blocks * heads * batch, 1), k.shape[2] // (4 * tn), _MOST_SHARES)
    if shares < 2 or causal or keep is not None:
        run(
            _flash.attention_forward,
            (blocks, heads, batch),
            q,
            k,
            v,
            optional(mask),
            out,
            optional(keep),
            scale,
            causal,
            False,
            tile,
        )
        return out
    parts = q.new_empty((shares * batch, *out.shape[1:]), dtype=torch.float32)
    totals, rows = parts.new_empty(parts.shape[:3]), batch * heads * queries
    run(
        _flash.attention_forward,
        (blocks, heads, shares * batch),
        q,
        k,
        v,
        optional(mask),
        parts,
        (totals,),
        scale,
        False,
        True,
        tile,
    )
    merged = parts.view(shares, rows, v.shape[3]), totals.view(shares, rows), out.view(rows, v.shape[3])
    run(_flash.attention_merge, (rows,), *merged, side(shares, _MOST_SHARES, 8), features[1])
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        log_totals = q.new_empty(q.shape[:3], dtype=torch.float32)
        out = _forward(q, k, v, mask, scale, causal, log_totals)
        ctx.save_for_backward(q, k, v, mask, out, log_totals)
        ctx.options = scale, causal
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        q, k, v, mask, out, log_totals = ctx.saved_tensors
        d_q, d_k, d_v, means = (each.new_empty(each.shape) for each in (q, k, v, log_totals))
        features, roomy = _features(q, v)
        own, streamed = (128, 64) if roomy else (64, 32)
        inputs, shared = (q, k, v, optional(mask)), (log_totals, d_out.contiguous(), means)
        grid, tile = (cdiv(q.shape[2], own), q.shape[1], len(q)), (own, streamed, *features)
        run(_flash.attention_backward_queries, grid, *inputs, out, *shared, d_q, *ctx.options, tile)
        grid, tile = (cdiv(k.shape[2], own), k.shape[1], len(k)), (streamed, own, *features)
        run(_flash.attention_backward_keys, grid, *inputs, *shared, d_k, d_v, *ctx.options, tile)
        return d_q, d_k, d_v, None, None, None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, over `[..., head, position, feature]`.

    A boolean mask is true where a query may look. With `is_causal`, query i sees keys 0 to i. With
    `enable_gqa`, each head of the keys and values serves several of the queries'.

    >>> zeros, values = torch.zeros(2, 4), torch.tensor([[2.0], [4.0]])
    >>> ops.scaled_dot_product_attention(zeros, zeros, values, is_causal=True)
    tensor([[2.],
            [3.]])
    """
    check(_NAME, query=query, key=key, value=value)
    _check_shapes(query, key, value, enable_gqa)
    if dropout_p:
        raise NotImplementedError(f"{_NAME} has no dropout; `dropout_p` must be 0")
    q, k, v, mask = _four_axes(query), _four_axes(key), _four_axes(value), None
    if attn_mask is not None:
        check(_NAME, (torch.bool, *FLOATS), attn_mask=attn_mask)
        refuse_gradient(f"{_NAME}'s mask", attn_mask)
        try:
            mask = _four_axes(attn_mask.expand(*query.shape[:-1], key.shape[-2]))
        except RuntimeError:
            rule = "the mask must broadcast to [..., queries, keys]"
            raise wrong_shapes(_NAME, rule, query=query, key=key, attn_mask=attn_mask) from None
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # the kernel scales the greatest score, which takes a positive factor
        q, scale = q * scale, 1.0
    if q.shape[2] == 1 and mask is None and not is_causal:  # decoding: a group's heads share each read of the keys
        q = q.reshape(len(q), k.shape[1], q.shape[1] // max(k.shape[1], 1), q.shape[3])
    function = _Attention.apply if needs_gradient(q, k, v) else _forward
    return function(q, k, v, mask, scale, bool(is_causal)).view(*query.shape[:-1], value.shape[-1])


def _four_axes(x: Tensor) -> Tensor:
    if x.ndim == 4:
        return x
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if not 2 <= len(q) == len(k) == len(v) or q[:-3] != k[:-3] or k[:-1] != v[:-1] or q[-1] != k[-1]:
        rule = "the shapes must be [..., L, D], [..., S, D] and [..., S, E]"
    elif len(q) > 2 and q[-3] != k[-3] and not (grouped and k[-3] and q[-3] % k[-3] == 0):
        rule = "the numbers of heads must be equal or, with `enable_gqa`, the queries' a multiple of the keys'"
    else:
        return
    raise wrong_shapes(_NAME, rule, query=query, key=key, value=value)
