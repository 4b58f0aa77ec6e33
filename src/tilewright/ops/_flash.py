"""The kernels of flash attention. Arrays are `[batch, head, position, feature]`.

Scores are kept as exponents of two. `log_totals` holds, for each query, the base-2 logarithm of
its softmax's denominator, from which the backward kernels rebuild the weights. `TILE` is a tile's
queries, its keys, and the features of the keys and of the values.
"""

import math

import tilewright as ct
from tilewright.ops._tiles import LOG2_E, LOWEST, Flag, Int, Shape, positions, read, read_matrix, write, write_matrix

_TINY = 1e-30  # the total of a query that sees nothing


def transposed_tile(array, index, rows, features):
    return ct.transpose(read_matrix(array, index, (rows, features)))


def per_query(array, index, shape):
    """A row or a column from `log_totals` or `means`, which are padded to whole tiles."""
    return ct.load(array, index, (1, 1, shape[0] * shape[1]), check_bounds=False).reshape(shape)


def mask_bias(mask, index, shape):
    """What a tile of the mask adds to the exponents. A mask without an axis of queries is the same for all."""
    batch, head, m, n = index
    outer = min(batch, mask.shape[0] - 1), min(head, mask.shape[1] - 1)
    if mask.ndim == 4:
        tile = read_matrix(mask, (*outer, m, n), shape)
    else:
        tile = read_matrix(mask, (*outer, n), (1, shape[1]))
    if mask.dtype == ct.bool_:
        return ct.where(tile, 0.0, -math.inf)
    bias = tile.astype(ct.float32)
    return ct.where(bias == -math.inf, bias, ct.maximum(bias, LOWEST / 4) * LOG2_E)


def key_tiles(m, length, TM, TN, causal):
    """How many tiles of keys a tile of queries sees whole, and how many it sees at all."""
    if causal:
        return min(m * TM, length) // TN, ct.cdiv(min((m + 1) * TM, length), TN)
    return length // TN, ct.cdiv(length, TN)


def hide(scores, m, n, length, causal):
    """Hides the keys past the end, and those after the query."""
    key = positions(n, scores.shape[1])[None, :]
    last = ct.minimum(positions(m, scores.shape[0])[:, None], length - 1) if causal else length - 1
    return ct.where(key <= last, scores, -math.inf)


@ct.kernel
def attention_forward(q, k, v, mask, out, log_totals, scale, CAUSAL: Flag, SPLIT: Flag, TILE: Shape):
    """With SPLIT, several blocks share a query's keys, and `out` has a run of batches for each share."""
    TM, TN, D, DV = TILE
    m, head, batch, length = ct.bid(0), ct.bid(1), ct.bid(2), k.shape[2]
    group = head // (q.shape[1] // k.shape[1])
    start, (whole, stop) = 0, key_tiles(m, length, TM, TN, CAUSAL)
    if SPLIT:
        steps = ct.cdiv(stop, out.shape[0] // q.shape[0])
        batch, start = batch % q.shape[0], batch // q.shape[0] * steps
        stop = min(stop, start + steps)
    scale *= LOG2_E
    query = read_matrix(q, (batch, head, m, 0), (TM, D))
    peak, total = ct.full((TM, 1), LOWEST, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, DV), ct.float32)
    for n in range(start, stop):
        scores = ct.mma(query, transposed_tile(k, (batch, group, n, 0), TN, D), ct.zeros((TM, TN), ct.float32))
        factor = scale
        if len(mask):
            scores, factor = scores * scale + mask_bias(mask[0], (batch, head, m, n), (TM, TN)), 1.0
        if n >= whole:
            scores = hide(scores, m, n, length, CAUSAL)
        higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * factor)
        weights = ct.exp2(scores * factor - higher, flush_to_zero=True)
        decay = ct.exp2(peak - higher, flush_to_zero=True)
        total = total * decay + ct.sum(weights, axis=1, keepdims=True)
        acc = ct.mma(weights.astype(v.dtype), read_matrix(v, (batch, group, n, 0), (TN, DV)), acc * decay)
        peak = higher
    total = ct.maximum(total, _TINY)
    write_matrix(out, (ct.bid(2), head, m, 0), acc * (1.0 / total))
    if len(log_totals):
        write(log_totals[0], (ct.bid(2), head, m), (peak + ct.log2(total)).reshape((1, 1, TM)))


@ct.kernel
def attention_merge(parts, log_totals, out, SHARES: Int, DV: Int):
    """Joins one query's results from `[share, query, feature]`."""
    row = ct.bid(0)
    exponents = read(log_totals, (0, row), (SHARES, 1), ct.PaddingMode.NEG_INF)
    weights = ct.exp2(exponents - ct.max(exponents))
    values = read(parts, (0, row, 0), (SHARES, 1, DV)).reshape((SHARES, DV))
    write(out, (row, 0), ct.sum(values * weights, axis=0, keepdims=True) / ct.sum(weights))


@ct.kernel
def attention_backward_queries(q, k, v, mask, log_totals, d_out, means, out, d_q, scale, CAUSAL: Flag, TILE: Shape):
    """Also fills `means`: for each query, the weighted mean of its weights' gradients."""
    TM, TN, D, DV = TILE
    m, head, batch, length = ct.bid(0), ct.bid(1), ct.bid(2), k.shape[2]
    group, at = head // (q.shape[1] // k.shape[1]), (batch, head, m, 0)
    query, upstream = read_matrix(q, at, (TM, D)), read_matrix(d_out, at, (TM, DV))
    result = read_matrix(out, at, (TM, DV))
    mean = ct.sum(upstream.astype(ct.float32) * result.astype(ct.float32), axis=1, keepdims=True)
    log_total = per_query(log_totals, at[:3], (TM, 1))
    zeros, acc = ct.zeros((TM, TN), ct.float32), ct.zeros((TM, D), ct.float32)
    whole, stop = key_tiles(m, length, TM, TN, CAUSAL)
    for n in range(stop):
        key = read_matrix(k, (batch, group, n, 0), (TN, D))
        scores = ct.mma(query, ct.transpose(key), zeros)
        d_weights = ct.mma(upstream, transposed_tile(v, (batch, group, n, 0), TN, DV), zeros)
        exponents = scores * (scale * LOG2_E) - log_total
        if len(mask):
            exponents += mask_bias(mask[0], (batch, head, m, n), (TM, TN))
        if n >= whole:
            exponents = hide(exponents, m, n, length, CAUSAL)
        d_scores = ct.exp2(exponents, flush_to_zero=True) * (d_weights - mean)
        acc = ct.mma(d_scores.astype(k.dtype), key, acc)
    write_matrix(d_q, at, acc * scale)
    write(means, at[:3], mean.reshape((1, 1, TM)))


@ct.kernel
def attention_backward_keys(
    q, k, v, mask, log_totals, d_out, means, d_k, d_v, scale, CAUSAL: Flag, HEADS: Int, TILE: Shape
):
    """Works on transposed scores, so that they are the left operand of each product. HEADS share these keys."""
    TM, TN, D, DV = TILE
    n, group, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    at = batch, group, n, 0
    key, value = read_matrix(k, at, (TN, D)), read_matrix(v, at, (TN, DV))
    zeros = ct.zeros((TN, TM), ct.float32)
    d_key, d_value = ct.zeros((TN, D), ct.float32), ct.zeros((TN, DV), ct.float32)
    first = n * TN // TM if CAUSAL else 0
    for step in range(first * HEADS, ct.cdiv(q.shape[2], TM) * HEADS):
        m, head = step // HEADS, group * HEADS + step % HEADS
        query = read_matrix(q, (batch, head, m, 0), (TM, D))
        upstream = read_matrix(d_out, (batch, head, m, 0), (TM, DV))
        scores = ct.mma(key, ct.transpose(query), zeros)
        d_weights = ct.mma(value, ct.transpose(upstream), zeros)
        log_total = per_query(log_totals, (batch, head, m), (1, TM))
        mean = per_query(means, (batch, head, m), (1, TM))
        exponents = scores * (scale * LOG2_E) - log_total
        if len(mask):
            exponents += ct.transpose(mask_bias(mask[0], (batch, head, m, n), (TM, TN)))
        if CAUSAL and step < ct.cdiv((n + 1) * TN, TM) * HEADS:
            exponents = ct.where(positions(n, TN)[:, None] <= positions(m, TM)[None, :], exponents, -math.inf)
        weights = ct.exp2(exponents, flush_to_zero=True)
        weights, d_scores = weights.astype(v.dtype), (weights * (d_weights - mean)).astype(k.dtype)
        d_value = ct.mma(weights, upstream, d_value)
        d_key = ct.mma(d_scores, query, d_key)
    write_matrix(d_k, at, d_key * scale)
    write_matrix(d_v, at, d_value)
