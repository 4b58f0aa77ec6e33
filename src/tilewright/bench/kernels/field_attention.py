"""The field set's attention."""

import math

from . import F32, LOG2_E, ZERO, Int, ct, iota


def no_keys_yet(TM, D):
    return ct.full((TM, 1), -1e30, F32), ct.zeros((TM, 1), F32), ct.zeros((TM, D), F32)


def scores(query, key):
    return ct.mma(query, key.transpose(), ct.zeros((query.shape[0], key.shape[0]), F32))


def absorb(peak, total, acc, score, value, scale):
    """One step of the online softmax."""
    new_peak = ct.maximum(peak, ct.max(score, axis=1, keepdims=True) * scale)
    weight = ct.exp2(score * scale - new_peak, flush_to_zero=True)
    decay = ct.exp2(peak - new_peak, flush_to_zero=True)
    total = total * decay + ct.sum(weight, axis=1, keepdims=True)
    return new_peak, total, ct.mma(weight.astype(value.dtype), value, acc * decay)


def rows_of(x, head, tile, T, D):
    return ct.load(x, (head, tile, 0), (1, T, D), padding_mode=ZERO).reshape((T, D))


def store_rows(x, head, tile, rows):
    ct.store(x, (head, tile, 0), rows.astype(x.dtype)[None])


@ct.kernel
def attention(q, k, v, out, scale: float, D: Int, TM: Int, TN: Int):
    m, head = ct.bid(0), ct.bid(1)
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(k.shape[1] // TN):
        score = scores(query, rows_of(k, head, n, TN, D))
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, head, n, TN, D), scale * LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))


@ct.kernel
def attention_bias(q, k, v, bias, out, scale: float, D: Int, TM: Int, TN: Int):
    m, head = ct.bid(0), ct.bid(1)
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(k.shape[1] // TN):
        extra = ct.load(bias, (head % bias.shape[0], m, n), (1, TM, TN)).reshape((TM, TN))
        score = scores(query, rows_of(k, head, n, TN, D)) * scale + extra.astype(F32)
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, head, n, TN, D), LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))


@ct.kernel
def attention_sparse(q, k, v, counts, blocks, out, scale: float, D: Int, TM: Int, TN: Int):
    """Each tile of queries attends to its own list of key tiles."""
    m, head = ct.bid(0), ct.bid(1)
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for i in range(ct.load(counts, (m,), ())):
        n = ct.load(blocks, (m, i), ())
        score = scores(query, rows_of(k, head, n, TN, D))
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, head, n, TN, D), scale * LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))


@ct.kernel
def attention_varlen(q, k, v, starts, out, scale: float, D: Int, TM: Int, TN: Int):
    """Causal attention over sequences packed as [token, head, D]."""
    head, sequence, m = ct.bid(0), ct.bid(1), ct.bid(2)
    start, stop = ct.load(starts, (sequence,), ()), ct.load(starts, (sequence + 1,), ())
    if m * TM >= stop - start:
        return
    keys, values = k.slice(0, start, stop), v.slice(0, start, stop)
    query = ct.load(q.slice(0, start, stop), (m, head, 0), (TM, 1, D), padding_mode=ZERO).reshape((TM, D))
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(ct.cdiv(min((m + 1) * TM, stop - start), TN)):
        score = scores(query, ct.load(keys, (n, head, 0), (TN, 1, D), padding_mode=ZERO).reshape((TN, D)))
        if n >= m * TM // TN:
            score = ct.where((m * TM + iota(TM))[:, None] >= (n * TN + iota(TN))[None, :], score, -math.inf)
        value = ct.load(values, (n, head, 0), (TN, 1, D), padding_mode=ZERO).reshape((TN, D))
        peak, total, acc = absorb(peak, total, acc, score, value, scale * LOG2_E)
    ct.store(out.slice(0, start, stop), (m, head, 0), (acc * (1.0 / total)).astype(out.dtype)[:, None, :])


@ct.kernel
def paged_decode(q, k, v, table, lengths, out, scale: float, D: Int, G: Int, PAGE: Int, TN: Int):
    """One new token for each sequence; the cache is [page, position, head, D]."""
    head, sequence = ct.bid(0), ct.bid(1)
    length = ct.load(lengths, (sequence,), ())
    query = ct.load(q, (sequence, head, 0), (1, G, D)).reshape((G, D))
    peak, total, acc = no_keys_yet(G, D)
    for n in range(ct.cdiv(length, TN)):
        at = n * TN + iota(TN)
        if TN <= PAGE:
            where = (ct.load(table, (sequence, n * TN // PAGE), ()), n % (PAGE // TN), head, 0)
            key, value = ct.load(k, where, (1, TN, 1, D)), ct.load(v, where, (1, TN, 1, D))
        else:
            where = (ct.gather(table, (sequence, at // PAGE))[:, None], (at % PAGE)[:, None], head, iota(D)[None, :])
            key, value = ct.gather(k, where), ct.gather(v, where)
        score = ct.where(at[None, :] < length, scores(query, key.reshape((TN, D))), -math.inf)
        peak, total, acc = absorb(peak, total, acc, score, value.reshape((TN, D)), scale * LOG2_E)
    store_rows(out, sequence, head, acc / total)


@ct.kernel
def attention_backward(q, k, v, dout, lse, delta, dq, dk, dv, scale: float, D: Int, TM: Int, TN: Int):
    """FlashAttention-2's single pass: a block owns a tile of keys, and adds to dq atomically."""
    n, head = ct.bid(0), ct.bid(1)
    key, value = rows_of(k, head, n, TN, D), rows_of(v, head, n, TN, D)
    dkey, dvalue = ct.zeros((TN, D), F32), ct.zeros((TN, D), F32)
    for m in range(q.shape[1] // TM):
        query, grad = rows_of(q, head, m, TM, D), rows_of(dout, head, m, TM, D)
        weight = ct.exp2(scores(key, query) * (scale * LOG2_E) - ct.load(lse, (head, m), (1, TM)), flush_to_zero=True)
        dvalue = ct.mma(weight.astype(q.dtype), grad, dvalue)
        dscore = (weight * (scores(value, grad) - ct.load(delta, (head, m), (1, TM)))).astype(q.dtype)
        dkey = ct.mma(dscore, query, dkey)
        dquery = ct.mma(dscore.transpose(), key, ct.zeros((TM, D), F32))
        dq.tiled_view((1, TM, D)).atomic_store_add((head, m, 0), (dquery * scale)[None])
    store_rows(dk, head, n, dkey * scale)
    store_rows(dv, head, n, dvalue)


@ct.kernel
def linear_attention(q, k, v, out, log_decay: float, D: Int, C: Int, TV: Int):
    """Retention, a chunk at a time: a state is carried from one chunk's matmuls to the next."""
    part, head = ct.bid(0), ct.bid(1)
    t = iota(C).astype(F32)
    inside = ct.where(t[:, None] >= t[None, :], ct.exp2((t[:, None] - t[None, :]) * log_decay), 0.0)
    state = ct.zeros((D, TV), F32)
    for c in range(q.shape[1] // C):
        query, key = rows_of(q, head, c, C, D), rows_of(k, head, c, C, D)
        value = ct.load(v, (head, c, part), (1, C, TV)).reshape((C, TV))
        result = ct.mma(query, state.astype(q.dtype), ct.zeros((C, TV), F32)) * ct.exp2((t + 1) * log_decay)[:, None]
        result = ct.mma((scores(query, key) * inside).astype(q.dtype), value, result)
        ct.store(out, (head, c, part), result.astype(out.dtype)[None])
        faded = (value * ct.exp2((C - 1 - t) * log_decay)[:, None]).astype(q.dtype)
        state = ct.mma(key.transpose(), faded, state * ct.exp2(C * log_decay))
