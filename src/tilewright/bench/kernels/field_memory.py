"""The field set's work on rows, columns and grids."""

import math

from . import APPROX, F32, I32, RELAXED, ZERO, Int, ct, iota


@ct.kernel
def softmax(x, out, TN: Int):
    v = ct.load(x, (ct.bid(0), 0), (1, TN), padding_mode=ct.PaddingMode.NEG_INF).astype(F32)
    e = ct.exp(v - ct.max(v))
    ct.store(out, (ct.bid(0), 0), (e * (1.0 / ct.sum(e))).astype(out.dtype))


@ct.kernel
def cross_entropy(logits, targets, loss, TN: Int):
    row, peak, total = ct.bid(0), -1e30, 0.0
    for j in range(ct.cdiv(logits.shape[1], TN)):
        v = ct.load(logits, (row, j), (1, TN), padding_mode=ct.PaddingMode.NEG_INF).astype(F32)
        new_peak = ct.maximum(peak, ct.max(v))
        total = total * ct.exp(peak - new_peak) + ct.sum(ct.exp(v - new_peak))
        peak = new_peak
    picked = ct.load(logits, (row, ct.load(targets, (row,), ())), ()).astype(F32)
    ct.store(loss, (row,), peak + ct.log(total) - picked)


@ct.kernel
def rms_norm_backward(x, gain, dout, dx, dgain, TN: Int):
    w, dw = ct.load(gain, (0,), (TN,), padding_mode=ZERO).astype(F32)[None, :], ct.zeros((1, TN), F32)
    for row in range(ct.bid(0), x.shape[0], ct.num_blocks(0)):
        v = ct.load(x, (row, 0), (1, TN), padding_mode=ZERO).astype(F32)
        g = ct.load(dout, (row, 0), (1, TN), padding_mode=ZERO).astype(F32)
        scale = ct.rsqrt(ct.sum(v * v) / x.shape[1] + 1e-5)
        v = v * scale
        dw += g * v
        ct.store(dx, (row, 0), ((g * w - v * (ct.sum(g * w * v) / x.shape[1])) * scale).astype(dx.dtype))
    ct.store(dgain, (ct.bid(0), 0), dw)


@ct.kernel
def column_sum(x, out, TM: Int, TN: Int):
    acc = ct.zeros((TN,), F32)
    for i in range(ct.bid(1), x.shape[0] // TM, ct.num_blocks(1)):
        acc += ct.sum(ct.load(x, (i, ct.bid(0)), (TM, TN)).astype(F32), axis=0)
    ct.atomic_add(out, ct.bid(0) * TN + iota(TN), acc)


@ct.kernel
def quantise(x, out, scales, TM: Int, GROUPS: Int):
    at = (ct.bid(1), ct.bid(0))
    v = ct.load(x, at, (TM, GROUPS * 128)).astype(F32).reshape((TM, GROUPS, 128))
    scale = ct.maximum(ct.max(ct.abs(v), axis=2, keepdims=True), 1e-6) / 448.0
    ct.store(out, at, (v / scale).astype(out.dtype).reshape((TM, GROUPS * 128)))
    ct.store(scales, at, scale.reshape((TM, GROUPS)))


@ct.kernel
def rotary_pairs(x, cos, sin, out, H: Int, D: Int):
    """Rotates neighbouring pairs, as GPT-J does."""
    token, heads = ct.bid(0), ct.bid(1)
    pairs = ct.load(x, (token, heads, 0), (1, H, D)).astype(F32).reshape((H, D // 2, 2))
    a, b = ct.extract(pairs, (0, 0, 0), (H, D // 2, 1)), ct.extract(pairs, (0, 0, 1), (H, D // 2, 1))
    c, s = ct.load(cos, (token, 0), (1, D // 2))[:, :, None], ct.load(sin, (token, 0), (1, D // 2))[:, :, None]
    ct.store(
        out, (token, heads, 0), ct.cat((a * c - b * s, a * s + b * c), axis=2).reshape((1, H, D)).astype(out.dtype)
    )


@ct.kernel
def stencil(x, out, TM: Int, TN: Int):
    i, j = ct.bid(1), ct.bid(0)
    r, c = (i * TM + iota(TM))[:, None], (j * TN + iota(TN))[None, :]
    around = ct.gather(x, (r - 1, c)) + ct.gather(x, (r + 1, c)) + ct.gather(x, (r, c - 1)) + ct.gather(x, (r, c + 1))
    ct.store(out, (i, j), 0.25 * around - ct.gather(x, (r, c)))


@ct.kernel
def causal_convolution(x, w, out, TC: Int, TL: Int):
    """Mamba's depthwise convolution of four taps along the contiguous axis, then SiLU."""
    i, j = ct.bid(1), ct.bid(0)
    channel, at = (i * TC + iota(TC))[:, None], (j * TL + iota(TL))[None, :]
    acc = ct.zeros((TC, TL), F32)
    for tap in ct.static_iter(range(4)):
        acc += ct.gather(x, (channel, at + tap - 3)).astype(F32) * ct.load(w, (i, tap), (TC, 1)).astype(F32)
    ct.store(out, (i, j), ct.truediv(acc, 1.0 + ct.exp(-acc), rounding_mode=APPROX).astype(out.dtype))


@ct.kernel
def recurrence(gate, x, out, TM: Int, TL: Int):
    """h[t] = gate[t] * h[t - 1] + x[t], a chunk at a time."""
    carry = ct.zeros((TM, 1), F32)
    for j in range(x.shape[1] // TL):
        pair = (ct.load(gate, (ct.bid(0), j), (TM, TL)).astype(F32), ct.load(x, (ct.bid(0), j), (TM, TL)).astype(F32))
        kept, h = ct.scan(pair, 1, lambda a0, b0, a1, b1: (a0 * a1, b0 * a1 + b1), (1.0, 0.0))
        h += kept * carry
        ct.store(out, (ct.bid(0), j), h.astype(out.dtype))
        carry = ct.extract(h, (0, TL - 1), (TM, 1))


@ct.kernel
def add_rows(table, ids, rows, TM: Int, TN: Int):
    """An embedding's backward pass."""
    i, j = ct.bid(1), ct.bid(0)
    where = (ct.load(ids, (i,), (TM,))[:, None], (j * TN + iota(TN))[None, :])
    ct.atomic_add(table, where, ct.load(rows, (i, j), (TM, TN)).astype(F32), memory_order=RELAXED)


@ct.kernel
def total(x, out, T: Int):
    ct.atomic_add(out, 0, ct.sum(ct.load(x, (ct.bid(0),), (T,))))


@ct.kernel
def route(logits, out, TM: Int, E: Int, K: Int):
    """The K best experts of each token."""
    v, chosen = ct.load(logits, (ct.bid(0), 0), (TM, E)), ct.zeros((TM, K), I32)
    for k in range(K):
        best = ct.argmax(v, axis=1, keepdims=True)
        chosen = ct.where(iota(K)[None, :] == k, best, chosen)
        v = ct.where(iota(E)[None, :] == best, -math.inf, v)
    ct.store(out, (ct.bid(0), 0), chosen)


@ct.kernel
def gravity(position, out, TM: Int, TN: Int):
    mine = tuple(ct.load(position, (a, ct.bid(0)), (1, TM)).reshape((TM, 1)) for a in ct.static_iter(range(3)))
    fx, fy, fz = ct.zeros((TM,), F32), ct.zeros((TM,), F32), ct.zeros((TM,), F32)
    for j in range(position.shape[1] // TN):
        dx, dy, dz = tuple(ct.load(position, (a, j), (1, TN)) - mine[a] for a in ct.static_iter(range(3)))
        near = ct.rsqrt(dx * dx + dy * dy + dz * dz + 0.01, flush_to_zero=True)
        pull = near * near * near
        fx, fy, fz = fx + ct.sum(dx * pull, axis=1), fy + ct.sum(dy * pull, axis=1), fz + ct.sum(dz * pull, axis=1)
    for a, force in ct.static_iter(enumerate((fx, fy, fz))):
        ct.store(out, (a, ct.bid(0)), force[None, :])


@ct.kernel
def adam(weight, grad, first, second, out, T: Int):
    at = (ct.bid(0),)
    g = ct.load(grad, at, (T,)).astype(F32)
    m, v = 0.9 * ct.load(first, at, (T,)) + 0.1 * g, 0.99 * ct.load(second, at, (T,)) + 0.01 * g * g
    w = ct.load(weight, at, (T,)) - 1e-3 * m / (ct.sqrt(v) + 1e-8)
    for k, x in ct.static_iter(enumerate((w, m, v))):
        ct.store(out, (k, ct.bid(0)), x[None, :])


@ct.kernel
def channels_last(x, out, TC: Int, TP: Int):
    """[image, channel, pixel] to [image, pixel, channel], where the pixels are an odd number."""
    p, c, image = ct.bid(0), ct.bid(1), ct.bid(2)
    ct.store(out, (image, p, c), ct.permute(ct.load(x, (image, c, p), (1, TC, TP)), (0, 2, 1)))
