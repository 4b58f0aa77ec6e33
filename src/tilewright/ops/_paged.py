"""Attention over a paged cache of keys and values, as vLLM's PagedAttention keeps it."""

import math

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._attention import MOST_SHARES, check_heads, check_window, merge, positive_scale
from tilewright.ops._flash import TINY, softmax_step
from tilewright.ops._host import INDICES, cdiv, check, check_devices, machine, refuse_gradient, run, side, wrong_shapes
from tilewright.ops._tiles import LOG2_E, LOWEST, Int, Shape, positions, read_matrix, write, write_matrix
from tilewright.ops._torch import autocast

_NAME = "paged_attention"
_RESIDENT = 2  # blocks on a multiprocessor, so that one's loads overlap another's start and end


@ct.kernel
def check_pages(table, lengths, pages, PAGE: Int, TILE: Int):
    batch = ct.bid(0)
    length = ct.load(lengths, (batch,), ())
    ct.assert_((length >= 0) & (length <= table.shape[1] * PAGE), "a length does not fit the table of pages")
    for j in range(ct.cdiv(table.shape[1], TILE)):
        page = read_matrix(table, (batch, j), (1, TILE))
        unused = positions(j, TILE) * PAGE >= length
        ct.assert_(unused | ((page >= 0) & (page < pages)), "the table names a page that the cache does not have")


@ct.kernel
def paged_forward(q, k, v, table, lengths, parts, log_totals, queries, window, scale, TILE: Shape, PAGE: Int):
    """The rows of q are a group's heads, with `queries` rows for each. The caches are `[page, slot, group, feature]`.

    Blocks share out each sequence's own keys, and `parts` has a run of batches for each share.
    """
    TM, TN, D, DV = TILE
    m, group = ct.bid(0), ct.bid(1)
    share, batch = divmod(ct.bid(2), q.shape[0])
    length = ct.load(lengths, (batch,), ()).astype(ct.int32)
    first_key = max(length - queries - window + 1, 0)
    start, stop = first_key // TN, ct.cdiv(length, TN)
    steps = ct.cdiv(stop - start, parts.shape[0] // q.shape[0])
    start += share * steps
    position = (length - queries + positions(m, TM) % queries)[:, None]

    query = read_matrix(q, (batch, group, m, 0), (TM, D))
    peak, total = ct.full((TM, 1), LOWEST, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, DV), ct.float32)
    for n in range(start, min(stop, start + steps)):
        key = positions(n, TN)
        # Slots that are not in use may hold anything, even NaN. A page of -1 reads as zeros.
        page = ct.gather(table, (batch, key // PAGE)).astype(ct.int32)
        slots = ct.where((first_key <= key) & (key < length), page, -1)[:, None], (key % PAGE)[:, None], group
        keys = ct.gather(k, (*slots, positions(0, D)[None, :]))
        scores = ct.mma(query, ct.transpose(keys), ct.zeros((TM, TN), ct.float32))
        distance = position - key[None, :]
        scores = ct.where((distance >= 0) & (distance < window), scores, -math.inf)
        weights, decay, peak, total = softmax_step(scores, scale * LOG2_E, peak, total)
        acc = ct.mma(weights.astype(v.dtype), ct.gather(v, (*slots, positions(0, DV)[None, :])), acc * decay)
    total = ct.maximum(total, TINY)
    write_matrix(parts, (ct.bid(2), group, m, 0), acc * (1.0 / total))
    write(log_totals, (ct.bid(2), group, m), (peak + ct.log2(total)).reshape((1, 1, TM)))


def _tile(rows: int, q: Tensor, v: Tensor) -> tuple[int, int, int, int]:
    features = side(q.shape[3], least=16), side(v.shape[3], least=16)
    if not machine(q).is_gpu:
        return side(rows, 64), 64, *features
    row_bytes = max(features) * q.itemsize
    return side(rows, 64 if row_bytes <= 256 else 16, 16), 64 if row_bytes <= 256 else 32, *features


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal attention of each sequence's last tokens, `[batch, head, token, feature]`, over a paged cache.

    The caches are `[page, slot, head, feature]`, and already hold those tokens. Sequence b has `lengths[b]` keys,
    in the pages `block_table[b]`. The queries may have a multiple of the keys' heads. There is no gradient.

    >>> keys, values = torch.zeros(3, 2, 1, 4), torch.arange(6.0).view(3, 2, 1, 1)
    >>> ops.paged_attention(torch.zeros(1, 1, 1, 4), keys, values, torch.tensor([[2, 0]]), torch.tensor([3]))
    tensor([[[[3.]]]])
    """
    (query,) = autocast(query)
    tensors = {"query": query, "key_cache": key_cache, "value_cache": value_cache}
    check(_NAME, **tensors)
    check(_NAME, INDICES, block_table=block_table)
    check(_NAME, INDICES, lengths=lengths)
    check_devices(_NAME, query=query, block_table=block_table, lengths=lengths)
    check_window(_NAME, window)
    refuse_gradient(_NAME, query, key_cache, value_cache)
    fits = query.ndim == key_cache.ndim == value_cache.ndim == 4 and key_cache.shape[:3] == value_cache.shape[:3]
    if not fits or not key_cache.shape[1]:
        raise wrong_shapes(_NAME, "the shapes must be [B, H, L, D], [P, S, G, D] and [P, S, G, E]", **tensors)
    check_heads(_NAME, -2, **tensors | {"query": query.transpose(1, 2)})
    if block_table.ndim != 2 or not block_table.shape[:1] == lengths.shape == query.shape[:1]:
        rule = "each sequence must have a row of pages and a length"
        raise wrong_shapes(_NAME, rule, query=query, block_table=block_table, lengths=lengths)

    (batch, heads, queries, features), (pages, page, groups, _) = query.shape, key_cache.shape
    rows, longest = heads // groups * queries, block_table.shape[1] * page
    q, scale = positive_scale(query.reshape(batch, groups, rows, features), scale)
    tile, reach = _tile(rows, q, value_cache), min(window or longest, longest)
    blocks = cdiv(rows, tile[0])
    wanted = cdiv(_RESIDENT * machine(q).processors, max(blocks * groups * batch, 1))
    shares = max(min(wanted, reach // (4 * tile[1]), MOST_SHARES), 1)
    parts = q.new_empty(shares * batch, groups, rows, value_cache.shape[3], dtype=torch.float32)
    totals = parts.new_empty(parts.shape[:3])
    run(check_pages, (batch,), block_table, lengths, pages, page, 256)
    arrays = q, key_cache, value_cache, block_table, lengths, parts, totals
    run(paged_forward, (blocks, groups, shares * batch), *arrays, queries, reach, scale, tile, page)
    return merge(parts, totals, shares, q.dtype).view(batch, heads, queries, value_cache.shape[3])
