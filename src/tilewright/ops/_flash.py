"""The kernels of flash attention. Arrays are `[batch, head, position, feature]`.

Scores are kept as exponents of two. `log_totals` holds, for each query, the base-2 logarithm of
its softmax's denominator, from which the backward kernels rebuild the weights. `TILE` is a tile's
queries, its keys, and the features of the keys and of the values.

Three things can hide a key from a query, each of which is optional: `CAUSAL`; a `mask`, which is read
for every score; and `spans`, which give each query a run of keys, so that other tiles are never visited.

A mask of floats can make a query's greatest score so large that the logarithm would be lost beside it.
`log_totals` then has a second array for that score, which the first leaves out.
"""

import math

import tilewright as ct
from tilewright.ops._tiles import LOG2_E, LOWEST, Flag, Int, Shape, positions, read, read_matrix, write, write_matrix

TINY = 1e-30  # the total of a query that sees nothing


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


def band(spans, batch, i, shape):
    """The tiles of scores that the i-th tile of rows must visit, and a function that hides what they may not see.

    Row r sees the columns from `starts[batch, r]` up to `stops[batch, r]`. Neither falls as r rises, so the
    first and the last row bound all the others.
    """
    (starts, stops), (height, width) = spans, shape
    batch = min(batch, starts.shape[0] - 1)
    top, bottom = (batch, i * height), (batch, min((i + 1) * height, starts.shape[1]) - 1)
    shared_start, shared_stop = ct.load(starts, bottom, ()), ct.load(stops, top, ())
    start = read_matrix(starts, (batch, i), (1, height)).reshape((height, 1))
    stop = read_matrix(stops, (batch, i), (1, height)).reshape((height, 1))

    def hide_outside(scores, j):
        if j * width < shared_start or (j + 1) * width > shared_stop:
            column = positions(j, width)[None, :]
            scores = ct.where((start <= column) & (column < stop), scores, -math.inf)
        return scores

    return ct.load(starts, top, ()) // width, ct.cdiv(ct.load(stops, bottom, ()), width), hide_outside


def visible_keys(spans, batch, m, length, causal, shape):
    """As `band`, for a tile of queries, with or without spans."""
    if len(spans):
        return band(spans, batch, m, shape)
    whole, stop = key_tiles(m, length, *shape, causal)
    return 0, stop, lambda scores, n: hide(scores, m, n, length, causal) if n >= whole else scores


def softmax_step(scores, factor, peak, total):
    """One step of the online softmax of `scores * factor`.

    It gives the tile's weights, the decay of what was summed before, and the new peak and total.
    """
    higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * factor)
    weights = ct.exp2(scores * factor - higher, flush_to_zero=True)
    decay = ct.exp2(peak - higher, flush_to_zero=True)
    return weights, decay, higher, total * decay + ct.sum(weights, axis=1, keepdims=True)


def masked_exponents(scaled_scores, bias, log_totals, index, shape):
    """The exponents of the weights under a mask, rounded as the forward pass rounded them."""
    exponents = scaled_scores + bias
    if len(log_totals) == 2:
        exponents = ct.minimum(exponents - per_query(log_totals[1], index, shape), 0.0)
    return exponents - per_query(log_totals[0], index, shape)


@ct.kernel
def attention_forward(q, k, v, mask, spans, out, log_totals, scale, CAUSAL: Flag, SPLIT: Flag, TILE: Shape):
    """With SPLIT, several blocks share a query's keys, and `out` has a run of batches for each share."""
    TM, TN, D, DV = TILE
    m, head, batch, length = ct.bid(0), ct.bid(1), ct.bid(2), k.shape[2]
    group = head // (q.shape[1] // k.shape[1])
    start, stop, hide_keys = visible_keys(spans, batch, m, length, CAUSAL, (TM, TN))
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
        weights, decay, peak, total = softmax_step(hide_keys(scores, n), factor, peak, total)
        acc = ct.mma(weights.astype(v.dtype), read_matrix(v, (batch, group, n, 0), (TN, DV)), acc * decay)
    total = ct.maximum(total, TINY)
    write_matrix(out, (ct.bid(2), head, m, 0), acc * (1.0 / total))
    logarithms = (ct.log2(total), peak) if len(log_totals) == 2 else (peak + ct.log2(total),)
    for array, logarithm in zip(log_totals, logarithms):
        write(array, (ct.bid(2), head, m), logarithm.reshape((1, 1, TM)))


@ct.kernel
def attention_merge(parts, log_totals, out, SHARES: Int, DV: Int):
    """Joins one query's results from `[share, query, feature]`."""
    row = ct.bid(0)
    exponents = read(log_totals, (0, row), (SHARES, 1), ct.PaddingMode.NEG_INF)
    weights = ct.exp2(exponents - ct.max(exponents))
    values = read(parts, (0, row, 0), (SHARES, 1, DV)).reshape((SHARES, DV))
    write(out, (row, 0), ct.sum(values * weights, axis=0, keepdims=True) / ct.sum(weights))


@ct.kernel
def attention_backward_queries(
    q, k, v, mask, log_totals, d_out, means, spans, out, d_q, scale, CAUSAL: Flag, TILE: Shape
):
    """Also fills `means`: for each query, the weighted mean of its weights' gradients."""
    TM, TN, D, DV = TILE
    m, head, batch, length = ct.bid(0), ct.bid(1), ct.bid(2), k.shape[2]
    group, at = head // (q.shape[1] // k.shape[1]), (batch, head, m, 0)
    query, upstream = read_matrix(q, at, (TM, D)), read_matrix(d_out, at, (TM, DV))
    result = read_matrix(out, at, (TM, DV))
    mean = ct.sum(upstream.astype(ct.float32) * result.astype(ct.float32), axis=1, keepdims=True)
    log_total = per_query(log_totals[0], at[:3], (TM, 1))
    zeros, acc = ct.zeros((TM, TN), ct.float32), ct.zeros((TM, D), ct.float32)
    start, stop, hide_keys = visible_keys(spans, batch, m, length, CAUSAL, (TM, TN))
    for n in range(start, stop):
        key = read_matrix(k, (batch, group, n, 0), (TN, D))
        scores = ct.mma(query, ct.transpose(key), zeros)
        d_weights = ct.mma(upstream, transposed_tile(v, (batch, group, n, 0), TN, DV), zeros)
        if len(mask):
            bias = mask_bias(mask[0], (batch, head, m, n), (TM, TN))
            exponents = masked_exponents(scores * (scale * LOG2_E), bias, log_totals, at[:3], (TM, 1))
        else:
            exponents = scores * (scale * LOG2_E) - log_total
        d_scores = ct.exp2(hide_keys(exponents, n), flush_to_zero=True) * (d_weights - mean)
        acc = ct.mma(d_scores.astype(k.dtype), key, acc)
    write_matrix(d_q, at, acc * scale)
    write(means, at[:3], mean.reshape((1, 1, TM)))


@ct.kernel
def attention_backward_keys(
    q, k, v, mask, log_totals, d_out, means, spans, d_k, d_v, scale, CAUSAL: Flag, HEADS: Int, TILE: Shape
):
    """Works on transposed scores, so that they are the left operand of each matmul.

    HEADS share these keys. The spans here give each key its run of queries.
    """
    TM, TN, D, DV = TILE
    n, group, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    at = batch, group, n, 0
    key, value = read_matrix(k, at, (TN, D)), read_matrix(v, at, (TN, DV))
    zeros = ct.zeros((TN, TM), ct.float32)
    d_key, d_value = ct.zeros((TN, D), ct.float32), ct.zeros((TN, DV), ct.float32)
    if len(spans):
        first, stop, hide_queries = band(spans, batch, n, (TN, TM))
    else:
        first, stop = n * TN // TM if CAUSAL else 0, ct.cdiv(q.shape[2], TM)
    for step in range(first * HEADS, stop * HEADS):
        m, head = step // HEADS, group * HEADS + step % HEADS
        query = read_matrix(q, (batch, head, m, 0), (TM, D))
        upstream = read_matrix(d_out, (batch, head, m, 0), (TM, DV))
        scores = ct.mma(key, ct.transpose(query), zeros)
        d_weights = ct.mma(value, ct.transpose(upstream), zeros)
        mean = per_query(means, (batch, head, m), (1, TM))
        if len(mask):
            bias = ct.transpose(mask_bias(mask[0], (batch, head, m, n), (TM, TN)))
            exponents = masked_exponents(scores * (scale * LOG2_E), bias, log_totals, (batch, head, m), (1, TM))
        else:
            exponents = scores * (scale * LOG2_E) - per_query(log_totals[0], (batch, head, m), (1, TM))
        if len(spans):
            exponents = hide_queries(exponents, m)
        elif CAUSAL and step < ct.cdiv((n + 1) * TN, TM) * HEADS:
            exponents = ct.where(positions(n, TN)[:, None] <= positions(m, TM)[None, :], exponents, -math.inf)
        weights = ct.exp2(exponents, flush_to_zero=True)
        weights, d_scores = weights.astype(v.dtype), (weights * (d_weights - mean)).astype(k.dtype)
        d_value = ct.mma(weights, upstream, d_value)
        d_key = ct.mma(d_scores, query, d_key)
    write_matrix(d_k, at, d_key * scale)
    write_matrix(d_v, at, d_value)
