"""Attention with a sliding window and a soft cap, whose backward pass no library has."""

import math

from . import LOG2_E, Int, ct, iota
from .field_attention import absorb, no_keys_yet, rows_of, scores, store_rows


@ct.kernel
def windowed_attention(q, k, v, out, scale: float, cap: float, WINDOW: Int, D: Int, TM: Int, TN: Int):
    """The keys may have fewer heads than the queries."""
    m, head = ct.bid(0), ct.bid(1)
    group = head // (q.shape[0] // k.shape[0])
    query, row = rows_of(q, head, m, TM, D), m * TM + iota(TM)[:, None]
    peak, total, acc = no_keys_yet(TM, D)
    for n in range(max(m * TM - WINDOW + 1, 0) // TN, ct.cdiv((m + 1) * TM, TN)):
        score = scores(query, rows_of(k, group, n, TN, D))
        score = cap * ct.tanh(score * (scale / cap), rounding_mode=ct.RoundingMode.APPROX)
        if (n + 1) * TN > m * TM or n * TN < (m + 1) * TM - WINDOW:
            column = n * TN + iota(TN)[None, :]
            score = ct.where((row >= column) & (row - column < WINDOW), score, -math.inf)
        peak, total, acc = absorb(peak, total, acc, score, rows_of(v, group, n, TN, D), LOG2_E)
    store_rows(out, head, m, acc * (1.0 / total))
