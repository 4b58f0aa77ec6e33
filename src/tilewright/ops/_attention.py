"""Scaled dot-product attention: the choice of tiles, and autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops import _flash
from tilewright.ops._host import (
    FLOATS,
    INDICES,
    Machine,
    blank,
    cdiv,
    check,
    check_devices,
    machine,
    needs_gradient,
    optional,
    run,
    run_derived,
    shaped,
    side,
    wrong_shapes,
)
from tilewright.ops._spans import Spans, packed_spans, window_spans
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order
from tilewright.runtime.tracing import cached

_NAME = "scaled_dot_product_attention"
MOST_SHARES = 64
MOST_FEATURES = 256
_DEPTH = 16  # features that one instruction multiplies
_TALLEST = 128  # tile of queries
_LONG = 4096  # queries, rounded up: so many that one large block on a multiprocessor is faster than two small ones


class _Tiles(NamedTuple):
    """For each kernel, a tile's queries, its keys, and the features of the keys and of the values."""

    forward: tuple[int, ...]
    queries: tuple[int, ...]
    keys: tuple[int, ...]


# Queries and keys for the three kernels, by the features of a head. With mma.sync, operands pass through registers
# too, and a block has fewer of them, so these are the largest with which ptxas spills nothing.
_MMA_SYNC_SIDES = {
    64: ((128, 64), (64, 64), (32, 128)),
    128: ((64, 64), (64, 32), (16, 64)),
    256: ((64, 16), (16, 32), (16, 32)),
}
_SIDES_WITHOUT_TENSOR_CORES = {
    64: ((32, 32), (16, 64), (16, 32)),
    128: ((32, 32), (32, 16), (16, 32)),
    256: ((16, 16), (16, 16), (16, 16)),
}


def _tiles(q: Tensor, v: Tensor) -> _Tiles:
    return _choose(side(q.shape[2], _LONG), q.shape[3], v.shape[3], q.dtype, machine(q))


@cached
def _choose(queries: int, key_features: int, value_features: int, dtype: torch.dtype, target: Machine) -> _Tiles:
    features = side(key_features, least=16), side(value_features, least=16)
    if not target.is_gpu:
        sides = (min(queries, _TALLEST), 128), (64, 64), (64, 64)
    elif not target.has_wgmma:
        table = _MMA_SYNC_SIDES if target.has_tensor_cores(dtype) else _SIDES_WITHOUT_TENSOR_CORES
        (tallest, keys), of_queries, of_keys = table[max(*features, 64)]
        sides = (16 if queries <= 16 else tallest, keys), of_queries, of_keys
    elif dtype == torch.float32 or max(features) > 128:
        sides = (64, 64), (64, 32), (32, 64)
    elif max(features) <= 64 and queries == _LONG:
        sides = (64, 128), (128, 128), (128, 128)
    elif max(features) <= 64:  # Small enough for several blocks to share a multiprocessor.
        sides = (64, 128), (64, 64), (64, 128)
    else:
        sides = (min(max(queries, 64), _TALLEST), 128), (128, 64), (64, 128)
    if not (target.is_gpu and target.has_wgmma) or dtype == torch.float32:
        return _Tiles(*(each + features for each in sides))

    # Heads of 80, 96 or 192 cost their own size. The backward pass shares wide heads out among warpgroups by halves.
    real = tuple(max(cdiv(count, _DEPTH), 1) * _DEPTH for count in (key_features, value_features))
    forward, of_queries, of_keys = sides
    if 128 < max(real) <= 192 and queries >= _TALLEST:
        forward = _TALLEST, 64
    backward = real if max(real) <= 128 else features
    return _Tiles(forward + real, of_queries + backward, of_keys + backward)


class Visibility(NamedTuple):
    """Which keys each query sees. Spans exclude `causal`, which they can express."""

    causal: bool = False
    mask: Tensor | None = None
    spans: Spans | None = None


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sees: Visibility, scale: float, by_position: bool, keep: tuple[Tensor, ...] = ()
) -> Tensor:
    """Fills `keep` with the logarithms of the totals, if the hand-written backward pass will need them.

    That pass has no gradient for the mask. If the mask needs one, all the gradients are derived instead.
    """
    (batch, heads, queries, _), tile = q.shape, _tiles(q, v).forward
    blocks = cdiv(queries, tile[0])
    inputs = q, k, v, optional(sees.mask), sees.spans.of_queries if sees.spans else ()
    shares = min(machine(q).processors // max(blocks * heads * batch, 1), k.shape[2] // (4 * tile[1]), MOST_SHARES)
    learns_mask = needs_gradient(sees.mask)
    if shares < 2 or sees.causal or sees.spans or keep or learns_mask:
        order = (0, 2, 1, 3) if by_position else (0, 1, 2, 3)
        out = torch.empty_permuted((batch, heads, queries, v.shape[3]), order, dtype=q.dtype, device=q.device)
        launch = run_derived if learns_mask else run
        launch(_flash.attention_forward, (blocks, heads, batch), *inputs, out, keep, scale, sees.causal, False, tile)
        return out
    parts = q.new_empty(shares * batch, heads, queries, v.shape[3], dtype=torch.float32)
    totals = parts.new_empty(parts.shape[:3])
    run(_flash.attention_forward, (blocks, heads, shares * batch), *inputs, parts, (totals,), scale, False, True, tile)
    return merge(parts, totals, shares, q.dtype)


def merge(parts: Tensor, log_totals: Tensor, shares: int, dtype: torch.dtype) -> Tensor:
    """Joins the results of blocks that shared out the keys. `parts` has a run of batches for each share."""
    out = parts.new_empty(parts.shape[0] // shares, *parts.shape[1:], dtype=dtype)
    rows, features = out.shape[:-1].numel(), out.shape[-1]
    arrays = parts.view(shares, rows, features), log_totals.view(shares, rows), out.view(rows, features)
    run(_flash.attention_merge, (rows,), *arrays, side(shares, least=8), side(features, least=16))
    return out


def _per_query(q: Tensor) -> Tensor:
    """A number for each query. The padding up to a whole tile is so large that it makes every weight zero."""
    batch, heads, queries, _ = q.shape
    numbers = q.new_empty(batch, heads, cdiv(queries, _TALLEST) * _TALLEST, dtype=torch.float32)
    return numbers.fill_(1e38) if queries % _TALLEST else numbers


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sees: Visibility, scale: float, by_position: bool) -> Tensor:
        additive = sees.mask is not None and sees.mask.is_floating_point()
        log_totals = [_per_query(q) for _ in range(1 + additive)]
        out = _forward(q, k, v, sees, scale, by_position, tuple(each[..., : q.shape[2]] for each in log_totals))
        ctx.save_for_backward(q, k, v, sees.mask, out, *log_totals)
        ctx.spans, ctx.options = sees.spans, (scale, sees.causal)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        q, k, v, mask, out, *log_totals = ctx.saved_tensors
        d_q, d_k, d_v = (torch.empty_like(each) if _has_rows(each) else blank(each) for each in (q, k, v))
        tiles, heads = _tiles(q, v), q.shape[1] // max(k.shape[1], 1)
        of_queries, of_keys = ctx.spans or ((), ())
        upstream = d_out if _has_rows(d_out) else d_out.contiguous()
        shared = q, k, v, optional(mask), tuple(log_totals), upstream, _per_query(q)
        grid = cdiv(q.shape[2], tiles.queries[0]), q.shape[1], q.shape[0]
        run(_flash.attention_backward_queries, grid, *shared, of_queries, out, d_q, *ctx.options, tiles.queries)
        grid = cdiv(k.shape[2], tiles.keys[1]), k.shape[1], k.shape[0]
        run(_flash.attention_backward_keys, grid, *shared, of_keys, d_k, d_v, *ctx.options, heads, tiles.keys)
        return d_q, d_k, d_v, None, None, None


def _has_rows(x: Tensor) -> bool:
    """Whether TMA can move its tiles: features lie side by side, and no axis is broadcast."""
    strides = x.stride()
    return strides[-1] == 1 and 0 not in strides


def positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels scale the greatest score, which takes a positive factor. Any other goes into the queries."""
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    return (q, scale) if scale > 0 else (q * scale, 1.0)


def attend(q: Tensor, k: Tensor, v: Tensor, sees: Visibility, scale: float | None, by_position: bool = False) -> Tensor:
    """Attention over checked arrays `[batch, head, position, feature]`.

    With `by_position`, the result may lie in memory as `[batch, position, head, feature]`, as a linear layer wants it.
    """
    q, scale = positive_scale(q, scale)
    function = _Attention.apply if needs_gradient(q, k, v) and not needs_gradient(sees.mask) else _forward
    batch, heads, queries, features = q.shape
    heads_are_alike = not sees.causal and not sees.spans and (sees.mask is None or sees.mask.shape[1] == 1)
    if queries == 1 and heads_are_alike:  # decoding: a group's heads share each read of the keys
        q = q.reshape(batch, k.shape[1], heads // max(k.shape[1], 1), features)
        return shaped(function(q, k, v, sees, scale, False), (batch, heads, 1, v.shape[3]))
    return function(q, k, v, sees, scale, by_position)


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
    window: int | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, over `[..., head, position, feature]`.

    A boolean mask is true where a query may look. With `is_causal`, query i sees keys 0 to i. With a
    `window`, it sees only keys j for which `abs(i - j) < window`. With `enable_gqa`, each head of the
    keys and values serves several of the queries'. Batch axes broadcast, and so does a single head of
    keys and values.

    >>> zeros, values = torch.zeros(2, 4), torch.tensor([[2.0], [4.0]])
    >>> ops.scaled_dot_product_attention(zeros, zeros, values, is_causal=True)
    tensor([[2.],
            [3.]])
    """
    query, key, value = autocast(query, key, value)
    check(_NAME, query=query, key=key, value=value)
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        query, key, value = _same_batches(query, key, value)
    _check_shapes(query, key, value, enable_gqa)
    check_window(_NAME, window)
    if dropout_p:
        raise NotImplementedError(f"{_NAME} has no dropout; `dropout_p` must be 0")
    q, k, v, rows = _four_axes(query), _four_axes(key), _four_axes(value), query.shape[:-1]
    mask = None if attn_mask is None else as_mask(attn_mask, (*rows, k.shape[2]))
    if window is None:
        sees = Visibility(bool(is_causal), mask)
    else:
        sees = Visibility(False, mask, window_spans(q.shape[2], k.shape[2], is_causal, window, q.device))
    return shaped(attend(q, k, v, sees, scale), (*rows, value.shape[-1]))


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    is_causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention within each of many sequences that are packed end to end, as `[token, head, feature]`.

    Sequence s has the queries from `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`, and likewise the keys, whose
    offsets are by default the same. Queries outside every sequence give zeros. A sequence's queries stand at its
    last keys' positions, for `is_causal` and `window`. The queries may have a multiple of the keys' heads.

    >>> zeros, values = torch.zeros(3, 1, 4), torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
    >>> ops.varlen_attention(zeros, zeros, values, torch.tensor([0, 2, 3])).flatten()
    tensor([3., 3., 9.])
    """
    name = "varlen_attention"
    query, key, value = autocast(query, key, value)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    check(name, query=query, key=key, value=value)
    check(name, INDICES, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    check_devices(name, query=query, cu_seqlens_q=cu_seqlens_q)
    check_window(name, window)
    if not (query.ndim == key.ndim == value.ndim == 3 and key.shape[:2] == value.shape[:2]):
        rule = "the shapes must be [T, H, D], [S, G, D] and [S, G, E]"
        raise wrong_shapes(name, rule, query=query, key=key, value=value)
    check_heads(name, 1, query=query, key=key, value=value)
    if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape != cu_seqlens_k.shape or not cu_seqlens_q.numel():
        rule = "the offsets must be vectors with one number more than there are sequences"
        raise wrong_shapes(name, rule, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    spans = packed_spans(cu_seqlens_q, cu_seqlens_k, query.shape[0], key.shape[0], is_causal, window)
    q, k, v = (each.transpose(0, 1).unsqueeze(0) for each in (query, key, value))
    return attend(q, k, v, Visibility(spans=spans), scale, by_position=True).squeeze(0).transpose(0, 1)


def check_window(name: str, window: int | None) -> None:
    if window is not None and (not isinstance(window, int) or window < 1):
        raise ValueError(f"{name}: `window` must be None or a positive integer, not {window!r}")


def check_heads(name: str, axis: int, **tensors: Tensor) -> None:
    """For the queries, keys and values, in that order, whose heads lie along `axis`."""
    q, k, v = (each.shape for each in tensors.values())
    if q[-1] != k[-1]:
        rule = "queries and keys must have the same features"
    elif not k[axis] or q[axis] % k[axis]:
        rule = "the queries' heads must be a multiple of the keys'"
    elif max(q[-1], v[-1]) > MOST_FEATURES:
        rule = f"a head has at most {MOST_FEATURES} features"
    else:
        return
    raise wrong_shapes(name, rule, **tensors)


def as_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """As `[batch, head, query, key]` or `[batch, head, key]`. The kernels repeat it, since TMA takes no stride of 0."""
    check(_NAME, (torch.bool, *FLOATS), attn_mask=mask)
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
    elif max(q[-1], v[-1]) > MOST_FEATURES:
        rule = f"a head has at most {MOST_FEATURES} features"
    else:
        return
    raise wrong_shapes(_NAME, rule, query=query, key=key, value=value)
