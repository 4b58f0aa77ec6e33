"""Kernels in forms that the benchmark's do not have."""

import math

from autograd.checking import F32, ZERO, Int

import tilewright as ct
from tilewright.bench.kernels import iota
from tilewright.bench.kernels.field_attention import absorb, no_keys_yet, rows_of, scores, store_rows

LOG2_E = math.log2(math.e)


@ct.kernel
def attention_in_two_loops(q, k, v, sinks, slopes, out, D: Int, T: Int):
    """Causal, with guards against empty rows, a learned sink and learned distance penalties. It also gives the log."""
    m, head = ct.bid(0), ct.bid(1)
    query, row, slope = rows_of(q, head, m, T, D) * 0.25, m * T + iota(T)[:, None], ct.load(slopes, head, ())

    def attend(state, first, stop, is_masked):
        peak, total, acc = state
        for n in range(first, stop):
            column = n * T + iota(T)[None, :]
            score = scores(query, rows_of(k, head, n, T, D)) + slope * (column - row)
            if is_masked:
                score = ct.where((row > column) & (row < q.shape[1]), score, -math.inf)
            higher = ct.maximum(peak, ct.max(score, 1))
            shift = ct.where(higher == -math.inf, 0.0, higher)
            weight, decay = ct.exp(score - shift[:, None]), ct.exp(peak - shift)
            peak, total = higher, decay * total + ct.sum(weight, 1)
            acc = acc * decay[:, None] + weight @ rows_of(v, head, n, T, D)
        return peak, total, acc

    state = ct.full((T,), -math.inf, F32), ct.zeros((T,), F32), ct.zeros((T, D), F32)
    peak, total, acc = attend(attend(state, 0, m, False), m, m + 1, True)
    total += ct.exp(ct.load(sinks, head, ()) - ct.where(peak == -math.inf, 0.0, peak))
    store_rows(out, head, m, acc / total[:, None])


@ct.kernel
def skipping_attention(q, k, v, out, D: Int, T: Int):
    """Every other tile of keys, with dropout, and a total that has a floor."""
    m, head = ct.bid(0), ct.bid(1)
    query = rows_of(q, head, m, T, D)
    peak, total, acc = no_keys_yet(T, D)
    for n in range(k.shape[1] // T):
        if (n + m) % 2 == 1:
            continue
        score = scores(query, rows_of(k, head, n, T, D))
        higher = ct.maximum(peak, ct.max(score, 1, keepdims=True))
        weight, decay = ct.exp(score - higher), ct.exp(peak - higher)
        is_kept = (m * T + iota(T)[:, None] + n * T + iota(T)[None, :]) % 3 != 0
        peak, total = higher, total * decay + ct.sum(weight, 1, keepdims=True)
        acc = ct.mma(ct.where(is_kept, weight * 1.5, 0.0), rows_of(v, head, n, T, D), acc * decay)
    store_rows(out, head, m, acc / (total + 1e-8))


@ct.kernel
def layer_norm_in_passes(x, weight, bias, out, TM: Int, TN: Int):
    row, width, count = ct.bid(0), x.shape[1], ct.cdiv(x.shape[1], TN)
    total = ct.zeros((TM, TN), F32)
    for j in range(count):
        total += ct.load(x, (row, j), (TM, TN), padding_mode=ZERO)
    mean = ct.sum(total, 1, keepdims=True) / width
    squares = ct.zeros((TM, TN), F32)
    for j in range(count):
        centred = ct.load(x, (row, j), (TM, TN), padding_mode=ZERO) - mean
        squares += ct.where(j * TN + iota(TN) < width, centred, 0.0) ** 2
    scale = 1 / ct.sqrt(ct.sum(squares, 1, keepdims=True) / width)
    for j in range(count):
        normal = (ct.load(x, (row, j), (TM, TN)) - mean) * scale
        ct.store(out, (row, j), normal * ct.load(weight, j, TN) + ct.load(bias, j, TN))


@ct.kernel
def softmax_through_its_output(x, out, TN: Int):
    """It parks the exponentials in the output, and scales them there."""
    row, total = ct.bid(0), 0.0
    for j in range(ct.cdiv(x.shape[1], TN)):
        weight = ct.exp(ct.load(x, (row, j), (1, TN), padding_mode=ct.PaddingMode.NEG_INF))
        total += ct.sum(weight)
        ct.store(out, (row, j), weight)
    for j in range(ct.cdiv(x.shape[1], TN)):
        ct.store(out, (row, j), ct.load(out, (row, j), (1, TN)) / total)


@ct.kernel
def projected_cross_entropy(x, weight, targets, loss, D: Int, TM: Int, TN: Int, TK: Int):
    """The logits are never stored, and each tile of them takes a loop of its own."""
    i = ct.bid(0)
    target = ct.load(targets, i, TM, padding_mode=ZERO)[:, None]
    peak, total, picked = ct.full((TM, 1), -math.inf, F32), ct.zeros((TM, 1), F32), ct.zeros((TM, 1), F32)
    for j in range(weight.shape[0] // TN):
        logits = ct.zeros((TM, TN), F32)
        for k in range(D // TK):
            left = ct.load(x, (i, k), (TM, TK), padding_mode=ZERO)
            logits = ct.mma(left, ct.load(weight, (j, k), (TN, TK)).transpose(), logits)
        higher = ct.maximum(peak, ct.max(logits, 1, keepdims=True))
        peak, total = higher, total * ct.exp(peak - higher) + ct.sum(ct.exp(logits - higher), 1, keepdims=True)
        picked += ct.sum(ct.where(j * TN + iota(TN) == target, logits, 0.0), 1, keepdims=True)
    ct.store(loss, i, (peak + ct.log(total) - picked).reshape((TM,)))


@ct.kernel
def elman(x, weight, out, B: Int, H: Int):
    state = ct.zeros((B, H), F32)
    for t in range(x.shape[0]):
        step = ct.load(x, (t, ct.bid(0), 0), (1, B, H), padding_mode=ZERO).reshape((B, H))
        state = ct.tanh(ct.mma(state, ct.load(weight, (0, 0), (H, H)), step))
        ct.store(out, (t, ct.bid(0), 0), state[None])


@ct.kernel
def chunked_cumsum(x, out, T: Int):
    """In the style of kernels that gather at offsets, and advance them."""
    at, carried = iota(T), 0.0
    for _ in range(ct.cdiv(x.shape[1], T)):
        tile = ct.gather(x, (ct.bid(0), at))
        ct.scatter(out, (ct.bid(0), at), carried + ct.cumsum(tile))
        at, carried = at + T, carried + ct.sum(tile)


@ct.kernel
def padded_attention(q, k, v, lengths, out, D: Int, TM: Int, TN: Int):
    """Each head has its own length, past which nothing is computed."""
    m, head = ct.bid(0), ct.bid(1)
    length = ct.load(lengths, head, ())
    if m * TM >= length:
        return
    query = rows_of(q, head, m, TM, D)
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(ct.cdiv(length, TN)):
        score = ct.where(n * TN + iota(TN) < length, scores(query, rows_of(k, head, n, TN, D)), -math.inf)
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, head, n, TN, D), LOG2_E)
    store_rows(out, head, m, ct.where(m * TM + iota(TM)[:, None] < length, acc / total, 0.0))
