"""The workloads that every compiler is tuned for."""

import math

from . import LOG2_E, ZERO, Flag, Int, ct


@ct.kernel
def add(x, y, out, T: Int):
    at = (ct.bid(0),)
    ct.store(out, at, ct.load(x, at, (T,)) + ct.load(y, at, (T,)))


@ct.kernel
def bias_gelu(x, bias, out, TM: Int, TN: Int):
    at = (ct.bid(1), ct.bid(0))
    v = ct.load(x, at, (TM, TN)).astype(ct.float32)
    v = v + ct.load(bias, (ct.bid(0),), (TN,)).astype(ct.float32)
    inner = 0.7978845608028654 * (v + 0.044715 * v * v * v)
    gate = ct.tanh(inner, rounding_mode=ct.RoundingMode.APPROX)
    ct.store(out, at, (0.5 * v * (1.0 + gate)).astype(out.dtype))


@ct.kernel
def softmax(x, out, TM: Int, TN: Int):
    at = (ct.bid(0), 0)
    v = ct.load(x, at, (TM, TN), padding_mode=ct.PaddingMode.NEG_INF).astype(ct.float32)
    e = ct.exp(v - ct.max(v, axis=1, keepdims=True))
    ct.store(out, at, (e * (1.0 / ct.sum(e, axis=1, keepdims=True))).astype(out.dtype))


@ct.kernel
def rms_norm(x, weight, out, eps: float, TM: Int, TN: Int):
    at = (ct.bid(0), 0)
    v = ct.load(x, at, (TM, TN), padding_mode=ZERO).astype(ct.float32)
    w = ct.load(weight, (0,), (TN,), padding_mode=ZERO).astype(ct.float32)
    scale = ct.rsqrt(ct.sum(v * v, axis=1, keepdims=True) / x.shape[1] + eps)
    ct.store(out, at, (v * scale * w).astype(out.dtype))


@ct.kernel
def transpose(x, out, TM: Int, TN: Int):
    i, j = ct.bid(0), ct.bid(1)
    ct.store(out, (j, i), ct.transpose(ct.load(x, (i, j), (TM, TN))))


@ct.kernel
def row_cumsum(x, out, TM: Int, TN: Int):
    at = (ct.bid(0), 0)
    ct.store(out, at, ct.cumsum(ct.load(x, at, (TM, TN), padding_mode=ZERO), axis=1))


@ct.kernel
def embedding(table, ids, out, TM: Int, TN: Int):
    rows = ct.load(ids, (ct.bid(0),), (TM,), padding_mode=ZERO)
    cols = ct.bid(1) * TN + ct.arange(TN, dtype=ct.int32)
    ct.store(out, (ct.bid(0), ct.bid(1)), ct.gather(table, (rows[:, None], cols[None, :])))


def grouped(block, rows, cols):
    """Maps a block number to a tile position, eight tile rows at a time, for L2 reuse."""
    first = block // (8 * cols) * 8
    height = min(rows - first, 8)
    within = block % (8 * cols)
    return first + within % height, within // height


def product_tile(a, b, i, j, TM, TN, TK):
    acc = ct.zeros((TM, TN), ct.float64 if a.dtype == ct.float64 else ct.float32)
    operand = ct.tfloat32 if a.dtype == ct.float32 else a.dtype
    for k in range(ct.num_tiles(a, 1, (TM, TK))):
        left = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO).astype(operand)
        right = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO).astype(operand)
        if a.dtype == ct.float8_e4m3fn:
            acc = ct.mma(left, right, acc, use_fast_acc=True)
        else:
            acc = ct.mma(left, right, acc)
    return acc


@ct.kernel
def matmul(a, b, out, TM: Int, TN: Int, TK: Int):
    i, j = grouped(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    ct.store(out, (i, j), product_tile(a, b, i, j, TM, TN, TK).astype(out.dtype))


@ct.kernel
def persistent_matmul(a, b, out, TM: Int, TN: Int, TK: Int):
    rows, cols = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    for block in range(ct.bid(0), rows * cols, ct.num_blocks(0)):
        i, j = grouped(block, rows, cols)
        ct.store(out, (i, j), product_tile(a, b, i, j, TM, TN, TK).astype(out.dtype))


@ct.kernel
def gated_matmul(x, w_gate, w_up, out, TM: Int, TN: Int, TK: Int):
    i, j = grouped(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    gate = ct.zeros((TM, TN), ct.float32)
    up = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.num_tiles(x, 1, (TM, TK))):
        left = ct.load(x, (i, k), (TM, TK), padding_mode=ZERO)
        gate = ct.mma(left, ct.load(w_gate, (k, j), (TK, TN), padding_mode=ZERO), gate)
        up = ct.mma(left, ct.load(w_up, (k, j), (TK, TN), padding_mode=ZERO), up)
    silu = ct.truediv(gate, 1.0 + ct.exp(-gate), rounding_mode=ct.RoundingMode.APPROX)
    ct.store(out, (i, j), (silu * up).astype(out.dtype))


@ct.kernel
def attention(q, k, v, out, scale: float, D: Int, TM: Int, TN: Int, CAUSAL: Flag):
    """Softmax(q k^T) v over [batch, head, position, D]; TN must divide the length."""
    m, head, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    scale = scale * LOG2_E
    query = ct.load(q, (batch, head, m, 0), (1, 1, TM, D)).reshape((TM, D))
    row = m * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    peak = ct.full((TM, 1), -math.inf, ct.float32)
    total = ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for n in range(ct.cdiv((m + 1) * TM if CAUSAL else k.shape[2], TN)):
        key = ct.load(k, (batch, head, 0, n), (1, 1, D, TN), order=(0, 1, 3, 2), latency=2)
        score = ct.mma(query, key.reshape((D, TN)), ct.zeros((TM, TN), ct.float32))
        if CAUSAL and n >= m * TM // TN:
            col = n * TN + ct.arange(TN, dtype=ct.int32)[None, :]
            score = ct.where(row >= col, score, -math.inf)
        new_peak = ct.maximum(peak, ct.max(score, axis=1, keepdims=True) * scale)
        weight = ct.exp2(score * scale - new_peak, flush_to_zero=True)
        decay = ct.exp2(peak - new_peak, flush_to_zero=True)
        total = total * decay + ct.sum(weight, axis=1, keepdims=True)
        value = ct.load(v, (batch, head, n, 0), (1, 1, TN, D), latency=4).reshape((TN, D))
        acc = ct.mma(weight.astype(v.dtype), value, acc * decay)
        peak = new_peak
    acc = ct.truediv(acc, total, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True)
    ct.store(out, (batch, head, m, 0), acc.reshape((1, 1, TM, D)).astype(out.dtype))
