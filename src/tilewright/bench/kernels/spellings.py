"""Other spellings of fast kernels. The constant `HOW` picks between a spelling and its fast twin."""

import math

from . import APPROX, F32, LOG2_E, ZERO, Int, ct, iota
from .classic import grouped
from .field_attention import absorb, no_keys_yet, rows_of, scores, store_rows
from .field_matmuls import my_tile, partial_matmul, whole_matmul

How = ct.Constant[str]
ACQUIRE, RELEASE = ct.MemoryOrder.ACQUIRE, ct.MemoryOrder.RELEASE


def step(a, b, i, j, k, acc, TK):
    rows, columns = acc.shape
    left = ct.load(a, (i, k), (rows, TK), padding_mode=ZERO)
    return ct.mma(left, ct.load(b, (k, j), (TK, columns), padding_mode=ZERO), acc)


# ---- The loop over K


@ct.kernel
def loop(a, b, out, limit, HOW: How, TM: Int, TN: Int, TK: Int):
    """`limit` is never reached."""
    i, j = my_tile(out, TM, TN)
    steps, acc = a.shape[1] // TK, ct.zeros((TM, TN), F32)
    if HOW == "while":
        k = 0
        while k < steps:
            acc = step(a, b, i, j, k, acc, TK)
            k += 1
    else:
        if HOW == "assert":
            ct.assert_(steps < limit)
        for k in range(steps):
            if HOW == "break" and k == limit:
                break
            if HOW != "if" or k % limit != limit - 1:
                acc = step(a, b, i, j, k, acc, TK)
    if HOW == "accumulate":
        acc += ct.load(out, (i, j), (TM, TN)).astype(F32)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def loop_in_int64(a: ct.IndexedWithInt64, b: ct.IndexedWithInt64, out: ct.IndexedWithInt64, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    acc = ct.zeros((TM, TN), F32)
    for k in range(a.shape[1] // TK):
        acc = step(a, b, i, j, k, acc, TK)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def persistent(a, b, out, flags, HOW: How, TM: Int, TN: Int, TK: Int):
    """Each tile has a flag, which is 0 between launches."""
    rows, columns = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    for tile in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
        i, j = grouped(tile, rows, columns)
        acc = whole_matmul(a, b, i, j, TM, TN, TK)
        if HOW == "acquire":
            acc += ct.atomic_or(flags, tile, 0, memory_order=ACQUIRE)
        if HOW == "lock":
            while ct.atomic_cas(flags, tile, 0, 1, memory_order=ACQUIRE) != 0:
                pass
        ct.store(out, (i, j), acc.astype(out.dtype))
        if HOW == "lock":
            ct.atomic_xchg(flags, tile, 0, memory_order=RELEASE)


@ct.kernel
def stream_k(a, b, out, partials, flags, TM: Int, TN: Int, TK: Int):
    """Stream-K (Osama and others, 2023): the tiles of the last, partial wave are shared out by iterations.

    The block that starts a tile adds up what the others leave in `partials`. Each flag is 0 between launches.
    """
    rows, columns, steps = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN), ct.cdiv(a.shape[1], TK)
    me, blocks = ct.bid(0), ct.num_blocks(0)
    whole = rows * columns // blocks * blocks
    for tile in range(me, whole, blocks):
        i, j = grouped(tile, rows, columns)
        ct.store(out, (i, j), whole_matmul(a, b, i, j, TM, TN, TK).astype(out.dtype))

    work = (rows * columns - whole) * steps
    share = ct.cdiv(work, blocks)
    at, end = me * share, min((me + 1) * share, work)
    while at < end:
        first = at % steps
        last = min(steps, first + end - at)
        i, j = grouped(whole + at // steps, rows, columns)
        acc = partial_matmul(a, b, i, j, first, last, TM, TN, TK)
        if first > 0:
            ct.store(partials, (me, 0), acc)
            ct.atomic_xchg(flags, me, 1, memory_order=RELEASE)
        else:
            for other in range(me + 1, ct.cdiv(at + steps, share)):
                while ct.atomic_cas(flags, other, 1, 0, memory_order=ACQUIRE) == 0:
                    pass
                acc += ct.load(partials, (other, 0), (TM, TN))
            ct.store(out, (i, j), acc.astype(out.dtype))
        at += last - first


# ---- The operands


def right_operand(b, k, j, HOW, TK, TN):
    if HOW == "cat":
        return ct.cat((ct.load(b, (k, 2 * j), (TK, TN // 2)), ct.load(b, (k, 2 * j + 1), (TK, TN // 2))), axis=1)
    if HOW == "unpack":
        return ct.unpack_from_bytes(ct.load(b, (k, j), (TK, 2 * TN)).reshape((-1,)), ct.bfloat16).reshape((TK, TN))
    if HOW == "shift":
        return ct.load(b, (k, j), (TK, TN)) >> 4
    return ct.load(b, (k, j), (TK, TN))


@ct.kernel
def operand(a, b, out, HOW: How, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    acc = ct.zeros((TM, TN), ct.int32 if a.dtype == ct.int8 else F32)
    for k in range(a.shape[1] // TK):
        left, right = ct.load(a, (i, k), (TM, TK)), right_operand(b, k, j, HOW, TK, TN).astype(a.dtype)
        if HOW == "extract":
            for half in ct.static_iter(range(2)):
                upper = ct.extract(right, (half, 0), (TK // 2, TN))
                acc = ct.mma(ct.extract(left, (0, half), (TM, TK // 2)), upper, acc)
        else:
            acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def nibbles(words, order):
    """Each int32 of a row becomes eight columns, of which column c is its nibble `order[c]`."""
    rows, columns = words.shape
    return ((words[:, :, None] >> 4 * order[None, None, :]) & 15).reshape((rows, 8 * columns))


@ct.kernel
def int4_in_words(a, packed, zeros, scales, out, HOW: How, TM: Int, TN: Int):
    """Weights [K, N] of four bits, with a zero point and a scale for each 128 of K. Zero points are packed along N.

    GPTQ packs eight weights along K, in order. AWQ packs them along N, the even columns before the odd ones.
    """
    i, j = my_tile(out, TM, TN)
    acc = ct.zeros((TM, TN), F32)
    order = iota(8) if HOW == "gptq" else iota(8) // 2 + iota(8) % 2 * 4
    for k in range(a.shape[1] // 128):
        if HOW == "gptq":
            words = ct.load(packed, (k, j), (16, TN))
            codes = ((words[:, None, :] >> 4 * order[None, :, None]) & 15).reshape((128, TN))
        else:
            codes = nibbles(ct.load(packed, (k, j), (128, TN // 8)), order)
        zero = nibbles(ct.load(zeros, (k, j), (1, TN // 8)), order)
        weight = (codes - zero).astype(a.dtype) * ct.load(scales, (k, j), (1, TN))
        acc = ct.mma(ct.load(a, (i, k), (TM, 128), padding_mode=ZERO), weight, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def append(a, cache, other, out, HOW: How, TM: Int, TN: Int, TK: Int):
    """Multiplies by all of `cache` but its last TK rows. The first blocks write those, or the same rows of `other`."""
    i, j = my_tile(out, TM, TN)
    steps, acc = a.shape[1] // TK, ct.zeros((TM, TN), F32)
    if i == 0:
        ct.store(cache if HOW == "cache" else other, (steps, j), ct.full((TK, TN), 1, cache.dtype))
    for k in range(steps):
        acc = step(a, cache, i, j, k, acc, TK)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def low_rank(a, b, narrow, out, narrow_out, HOW: How, TM: Int, TN: Int, TK: Int):
    """With "both", also multiplies the left operand by 16 more columns, as a LoRA layer does."""
    i, j = my_tile(out, TM, TN)
    acc, small = ct.zeros((TM, TN), F32), ct.zeros((TM, 16), F32)
    for k in range(a.shape[1] // TK):
        left = ct.load(a, (i, k), (TM, TK))
        acc = ct.mma(left, ct.load(b, (k, j), (TK, TN)), acc)
        if HOW == "both":
            small = ct.mma(left, ct.load(narrow, (k, 0), (TK, 16)), small)
    ct.store(out, (i, j), acc.astype(out.dtype))
    if HOW == "both":
        ct.store(narrow_out, (i, j), small.astype(out.dtype))


@ct.kernel
def few_rows(a, b, out, HOW: How, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    if HOW == "swapped":
        acc = ct.zeros((TN, TM), F32)
        for k in range(a.shape[1] // TK):
            acc = ct.mma(ct.load(b, (k, j), (TK, TN)).transpose(), ct.load(a, (i, k), (TM, TK)).transpose(), acc)
        ct.store(out, (i, j), acc.transpose().astype(out.dtype))
    else:
        ct.store(out, (i, j), whole_matmul(a, b, i, j, TM, TN, TK).astype(out.dtype))


@ct.kernel
def batched(a, b, out, HOW: How, TM: Int, TN: Int, TK: Int):
    """With "axis", a block multiplies two matrices at once. Otherwise two blocks take one each."""
    count = 2 if HOW == "axis" else 1
    j, i, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    acc = ct.zeros((count, TM, TN) if HOW == "axis" else (TM, TN), F32)
    for k in range(a.shape[2] // TK):
        left, right = ct.load(a, (batch, i, k), (count, TM, TK)), ct.load(b, (batch, k, j), (count, TK, TN))
        acc = ct.mma(left.reshape((*acc.shape[:-1], TK)), right.reshape((*acc.shape[:-2], TK, TN)), acc)
    ct.store(out, (batch, i, j), acc.reshape((count, TM, TN)).astype(out.dtype))


@ct.kernel
def chain(x, factors, out, HOW: How, TM: Int, D: Int):
    """Multiplies rows by four matrices in turn, as a blocked triangular solve does."""
    m, batch = ct.bid(0), ct.bid(1)

    def times(rows, n):
        factor = ct.load(factors, (batch, n, 0), (1, D, D)).reshape((D, D))
        return ct.mma(rows, factor, ct.zeros((TM, D), F32)).astype(x.dtype)

    rows = rows_of(x, batch, m, TM, D)
    if HOW == "unrolled":
        for n in ct.static_iter(range(4)):
            rows = times(rows, n)
    else:
        for n in range(factors.shape[1] // D):
            rows = times(rows, n)
    store_rows(out, batch, m, rows)


@ct.kernel
def broadcast(a, b, out, HOW: How, TM: Int, TN: Int, TK: Int):
    """A matmul in float32, or its like over min and plus."""
    i, j = my_tile(out, TM, TN)
    acc = ct.full((TM, TN), math.inf if HOW == "min_plus" else 0.0, F32)
    for k in range(a.shape[1] // TK):
        left, right = ct.load(a, (i, k), (TM, TK)), ct.load(b, (k, j), (TK, TN))
        if HOW == "min_plus":
            acc = ct.minimum(acc, ct.min(left[:, :, None] + right[None], axis=1))
        elif HOW == "sum":
            acc += ct.sum(left[:, :, None] * right[None], axis=1)
        else:
            acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc)


# ---- Attention


@ct.kernel
def attention(q, k, v, out, scale: float, HOW: How, D: Int, TM: Int, TN: Int):
    m, head = ct.bid(0), ct.bid(1)
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(k.shape[1] // TN):
        score, value = scores(query, rows_of(k, head, n, TN, D)), rows_of(v, head, n, TN, D)
        if HOW == "textbook":
            score = score * scale
            new_peak = ct.maximum(peak, ct.max(score, axis=1, keepdims=True))
            weight, decay = ct.exp(score - new_peak), ct.exp(peak - new_peak)
            total = total * decay + ct.sum(weight, axis=1, keepdims=True)
            acc = acc * decay + ct.mma(weight.astype(v.dtype), value, ct.zeros((TM, D), F32))
            peak = new_peak
        else:
            peak, total, acc = absorb(peak, total, acc, score, value, scale * LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))


@ct.kernel
def attention_transposed(q, k, v, out, scale: float, D: Int, TM: Int, TN: Int):
    """Keys count the rows of the scores, so the weights are the right operand of the second matmul."""
    m, head = ct.bid(0), ct.bid(1)
    query, scale = rows_of(q, head, m, TM, D), scale * LOG2_E
    peak, total, acc = ct.full((1, TM), -1e30, F32), ct.zeros((1, TM), F32), ct.zeros((D, TM), F32)
    for n in range(k.shape[1] // TN):
        score = scores(rows_of(k, head, n, TN, D), query)
        new_peak = ct.maximum(peak, ct.max(score, axis=0, keepdims=True) * scale)
        weight = ct.exp2(score * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * decay + ct.sum(weight, axis=0, keepdims=True)
        acc = ct.mma(rows_of(v, head, n, TN, D).transpose(), weight.astype(v.dtype), acc * decay)
        peak = new_peak
    store_rows(out, head, m, (acc * (1.0 / total)).transpose())


@ct.kernel
def causal_attention(q, k, v, out, scale: float, AXIS: Int, D: Int, TM: Int, TN: Int):
    """The grid's AXIS counts the tiles of queries."""
    m, head = ct.bid(AXIS), ct.bid(1 - AXIS)
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(ct.cdiv((m + 1) * TM, TN)):
        score = scores(query, rows_of(k, head, n, TN, D))
        if n >= m * TM // TN:
            score = ct.where((m * TM + iota(TM))[:, None] >= (n * TN + iota(TN))[None, :], score, -math.inf)
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, head, n, TN, D), scale * LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))


@ct.kernel
def latent_attention(q, cache, out, scale: float, HOW: How, TM: Int, TN: Int):
    """DeepSeek's decoding: all heads share keys of 576 features, whose first 512 are also the values."""
    m, batch = ct.bid(0), ct.bid(1)

    def parts(x, tile, rows):
        if HOW == "whole":
            return (rows_of(x, batch, tile, rows, 576),)
        return rows_of(x, batch, tile, rows, 512), ct.load(x, (batch, tile, 8), (1, rows, 64)).reshape((rows, 64))

    queries = parts(q, m, TM)
    peak, total, acc = no_keys_yet(TM, 512)
    for n in range(cache.shape[1] // TN):
        keys, score = parts(cache, n, TN), ct.zeros((TM, TN), F32)
        for query, key in ct.static_iter(zip(queries, keys)):
            score = ct.mma(query, key.transpose(), score)
        peak, total, acc = absorb(peak, total, acc, score, keys[0][:, :512], scale * LOG2_E)
    store_rows(out, batch, m, acc * (1.0 / total))


@ct.kernel
def key_gradients(q, k, v, dout, lse, delta, readers, dk, dv, scale: float, HOW: How, D: Int, TM: Int, TN: Int):
    """With "derived", as differentiation gives it: queries count the rows, and come from a list of `readers`."""
    n, head = ct.bid(0), ct.bid(1)
    key, value = rows_of(k, head, n, TN, D), rows_of(v, head, n, TN, D)
    dkey, dvalue = ct.zeros((TN, D), F32), ct.zeros((TN, D), F32)
    for entry in range(q.shape[1] // TM):
        m = ct.load(readers, (entry,), ()) if HOW == "derived" else entry
        query, grad = rows_of(q, head, m, TM, D), rows_of(dout, head, m, TM, D)
        top, extra = ct.load(lse, (head, m), (1, TM)), ct.load(delta, (head, m), (1, TM))
        if HOW == "derived":
            score, dweight = scores(query, key), scores(grad, value)
            top, extra = top.transpose(), extra.transpose()
        else:
            score, dweight = scores(key, query), scores(value, grad)
        weight = ct.exp2(score * (scale * LOG2_E) - top, flush_to_zero=True)
        weight, dscore = weight.astype(q.dtype), (weight * (dweight - extra)).astype(q.dtype)
        if HOW == "derived":
            weight, dscore = weight.transpose(), dscore.transpose()
        dvalue, dkey = ct.mma(weight, grad, dvalue), ct.mma(dscore, query, dkey)
    store_rows(dk, head, n, dkey * scale)
    store_rows(dv, head, n, dvalue)


# ---- Kernels that memory limits


@ct.kernel
def mix_and_gate(x, mixing, out, HOW: How, TM: Int, TN: Int):
    """SiLU along rows. With "mma", the TM rows of each tile are first mixed by a small matrix."""
    for j in range(x.shape[1] // TN):
        tile = ct.load(x, (ct.bid(0), j), (TM, TN))
        if HOW == "mma":
            v = ct.mma(ct.load(mixing, (0, 0), (TM, TM)), tile, ct.zeros((TM, TN), F32))
        else:
            v = tile.astype(F32)
        ct.store(out, (ct.bid(0), j), ct.truediv(v, 1.0 + ct.exp(-v), rounding_mode=APPROX).astype(out.dtype))


@ct.kernel
def flat_copy(x, out, HOW: How, LOG2_WIDTH: Int, T: Int):
    """Works out each element's row and column from its number."""
    at, width = ct.bid(0) * T + iota(T), 1 << LOG2_WIDTH
    where = (at >> LOG2_WIDTH, at & (width - 1)) if HOW == "bits" else (at // width, at % width)
    ct.scatter(out, where, ct.gather(x, where))


@ct.kernel
def double_rows(x, out, TM: Int, TN: Int):
    at = (ct.bid(0), 0)
    ct.store(out, at, 2 * ct.load(x, at, (TM, TN)))


@ct.kernel
def delay(x, out, shift, HOW: How, T: Int):
    """With "samples", by any number of them. Otherwise by whole vectors of 16."""
    at = ct.bid(0) * T + iota(T) - (shift if HOW == "samples" else shift // 16 * 16)
    ct.store(out, (ct.bid(0),), ct.gather(x, at))
