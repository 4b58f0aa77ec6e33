"""Scaled dot-product attention: the choice of tiles, and autograd."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.ops import _flash
from tilewright.ops._host import (
    FLOATS,
    blank,
    cdiv,
    check,
    machine,
    needs_gradient,
    optional,
    refuse_gradient,
    run,
    shaped,
    side,
    wrong_shapes,
)

_NAME = "scaled_dot_product_attention"
_MOST_SHARES = 64
_MOST_FEATURES = 256
_TALLEST = 128  # tile of queries


class _Tiles(NamedTuple):
    """For each kernel, a tile's queries, its keys, and the features of the keys and of the values."""

    forward: tuple[int, ...]
    queries: tuple[int, ...]
    keys: tuple[int, ...]


def _tiles(q: Tensor, v: Tensor) -> _Tiles:
    return _choose(side(q.shape[2], 128), q.shape[3], v.shape[3], q.itemsize, machine(q).is_gpu)


@functools.lru_cache(1024)
def _choose(queries: int, key_features: int, value_features: int, item: int, on_gpu: bool) -> _Tiles:
    features = side(key_features, least=16), side(value_features, least=16)
    if not on_gpu:
        sides = (queries, 128), (64, 64), (64, 64)
    elif item == 4 or max(features) > 128:
        sides = (64, 64), (64, 32), (32, 64)
    elif max(features) <= 64:  # Small enough for several blocks to share a multiprocessor.
        sides = (64, 128), (64, 64), (64, 128)
    else:
        sides = (max(queries, 64), 128), (128, 64), (64, 128)
    return _Tiles(*(each + features for each in sides))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, keep: Tensor | None = None
) -> Tensor:
    """Fills `keep` with the logarithms of the totals, if the backward pass will need them."""
    (batch, heads, queries, _), tile = q.shape, _tiles(q, v).forward
    blocks, inputs = cdiv(queries, tile[0]), (q, k, v, optional(mask))
    out = q.new_empty(batch, heads, queries, v.shape[3])
    shares = min(machine(q).processors // max(blocks * heads * batch, 1), k.shape[2] // (4 * tile[1]), _MOST_SHARES)
    if shares < 2 or causal or keep is not None:
        run(_flash.attention_forward, (blocks, heads, batch), *inputs, out, optional(keep), scale, causal, False, tile)
        return out
    parts = q.new_empty((shares * batch, *out.shape[1:]), dtype=torch.float32)
    totals, rows = parts.new_empty(parts.shape[:3]), batch * heads * queries
    run(_flash.attention_forward, (blocks, heads, len(parts)), *inputs, parts, (totals,), scale, False, True, tile)
    merged = parts.view(shares, rows, v.shape[3]), totals.view(shares, rows), out.view(rows, v.shape[3])
    run(_flash.attention_merge, (rows,), *merged, side(shares, least=8), tile[3])
    return out


def _per_query(q: Tensor) -> Tensor:
    """A number for each query. The padding up to a whole tile is so large that it makes every weight zero."""
    batch, heads, queries, _ = q.shape
    numbers = q.new_empty(batch, heads, cdiv(queries, _TALLEST) * _TALLEST, dtype=torch.float32)
    return numbers.fill_(1e38) if queries % _TALLEST else numbers


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        log_totals = _per_query(q)
        out = _forward(q, k, v, mask, scale, causal, log_totals[..., : q.shape[2]])
        ctx.save_for_backward(q, k, v, mask, out, log_totals)
        ctx.options = scale, causal
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        q, k, v, mask, out, log_totals = ctx.saved_tensors
        d_q, d_k, d_v = blank(q), blank(k), blank(v)
        tiles, heads = _tiles(q, v), q.shape[1] // max(k.shape[1], 1)
        shared = q, k, v, optional(mask), log_totals, d_out.contiguous(), _per_query(q)
        grid = cdiv(q.shape[2], tiles.queries[0]), q.shape[1], len(q)
        run(_flash.attention_backward_queries, grid, *shared, out, d_q, *ctx.options, tiles.queries)
        grid = cdiv(k.shape[2], tiles.keys[1]), k.shape[1], len(k)
        run(_flash.attention_backward_keys, grid, *shared, d_k, d_v, *ctx.options, heads, tiles.keys)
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
    `enable_gqa`, each head of the keys and values serves several of the queries'. Batch axes broadcast,
    and so does a single head of keys and values.

    >>> zeros, values = torch.zeros(2, 4), torch.tensor([[2.0], [4.0]])
    >>> ops.scaled_dot_product_attention(zeros, zeros, values, is_causal=True)
    tensor([[2.],
            [3.]])
    """
    check(_NAME, query=query, key=key, value=value)
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        query, key, value = _same_batches(query, key, value)
    _check_shapes(query, key, value, enable_gqa)
    if dropout_p:
        raise NotImplementedError(f"{_NAME} has no dropout; `dropout_p` must be 0")
    q, k, v, rows = _four_axes(query), _four_axes(key), _four_axes(value), query.shape[:-1]
    mask = None if attn_mask is None else _mask(attn_mask, (*rows, k.shape[2]))
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # the kernel scales the greatest score, which takes a positive factor
        q, scale = q * scale, 1.0
    if q.shape[2] == 1 and mask is None and not is_causal:  # decoding: a group's heads share each read of the keys
        q = q.reshape(len(q), k.shape[1], q.shape[1] // max(k.shape[1], 1), q.shape[3])
    function = _Attention.apply if needs_gradient(q, k, v) else _forward
    return shaped(function(q, k, v, mask, scale, bool(is_causal)), (*rows, value.shape[-1]))


def _mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """As `[batch, head, query, key]` or `[batch, head, key]`. The kernels repeat it, since TMA takes no stride of 0."""
    check(_NAME, (torch.bool, *FLOATS), attn_mask=mask)
    refuse_gradient(f"{_NAME}'s mask", mask)
    shape = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if len(shape) > len(scores) or any(have not in (1, wanted) for have, wanted in zip(shape, scores)):
        raise wrong_shapes(_NAME, f"the mask must broadcast to {list(scores)}", attn_mask=mask)
    if len(shape) > 4 or shape[-1] != scores[-1]:
        return _four_axes(mask.expand(*scores[:-3], *shape[-3:-2], *scores[-2:]))
    batch, heads, queries, keys = (1, 1, *shape)[-4:]
    return mask.view(batch, heads, keys) if queries == 1 else mask.view(batch, heads, queries, keys)


def _four_axes(x: Tensor) -> Tensor:
    if x.ndim == 4:
        return x
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _same_batches(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    try:
        batches = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    except RuntimeError:
        raise wrong_shapes(_NAME, "the batch axes must broadcast", query=query, key=key, value=value) from None
    return [x.expand(*batches, *(1, 1, 1, *x.shape)[-3:]) for x in (query, key, value)]


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> None:
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if not 2 <= len(q) == len(k) == len(v) or k[:-1] != v[:-1] or q[-1] != k[-1]:
        rule = "the shapes must be [..., L, D], [..., S, D] and [..., S, E]"
    elif len(q) > 2 and k[-3] not in (q[-3], 1) and not (grouped and k[-3] and q[-3] % k[-3] == 0):
        rule = "the numbers of heads must be equal or, with `enable_gqa`, the queries' a multiple of the keys'"
    elif max(q[-1], v[-1]) > _MOST_FEATURES:
        rule = f"a head has at most {_MOST_FEATURES} features"
    else:
        return
    raise wrong_shapes(_NAME, rule, query=query, key=key, value=value)
