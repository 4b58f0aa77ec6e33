"""The field set's matmuls."""

import math

from . import APPROX, F32, I32, RELAXED, ZERO, Int, ct, iota
from .classic import grouped
from .field_attention import scores


def my_tile(out, TM, TN):
    return grouped(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))


def partial_matmul(a, b, i, j, first, last, TM, TN, TK):
    acc = ct.zeros((TM, TN), I32 if a.dtype == ct.int8 else F32)
    for k in range(first, last):
        acc = ct.mma(
            ct.load(a, (i, k), (TM, TK), padding_mode=ZERO), ct.load(b, (k, j), (TK, TN), padding_mode=ZERO), acc
        )
    return acc


def whole_matmul(a, b, i, j, TM, TN, TK):
    return partial_matmul(a, b, i, j, 0, ct.cdiv(a.shape[1], TK), TM, TN, TK)


@ct.kernel
def matmul(a, b, out, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    ct.store(out, (i, j), whole_matmul(a, b, i, j, TM, TN, TK).astype(out.dtype))


@ct.kernel
def matmul_residual(a, b, bias, residual, out, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    x = whole_matmul(a, b, i, j, TM, TN, TK) + ct.load(bias, (j,), (TN,)).astype(F32)
    x = 0.5 * x * (1.0 + ct.tanh(0.7978845608 * (x + 0.044715 * x * x * x), rounding_mode=APPROX))
    ct.store(out, (i, j), (x + ct.load(residual, (i, j), (TM, TN)).astype(F32)).astype(out.dtype))


@ct.kernel
def matmul_normed(a, gain, b, out, TM: Int, TN: Int, TK: Int):
    """RMS norm and the projection after it."""
    i, j = my_tile(out, TM, TN)
    acc, squares = ct.zeros((TM, TN), F32), ct.zeros((TM, 1), F32)
    for k in range(a.shape[1] // TK):
        x = ct.load(a, (i, k), (TM, TK)).astype(F32)
        squares += ct.sum(x * x, axis=1, keepdims=True)
        left = (x * ct.load(gain, (k,), (TK,)).astype(F32)).astype(b.dtype)
        acc = ct.mma(left, ct.load(b, (k, j), (TK, TN)), acc)
    ct.store(out, (i, j), (acc * ct.rsqrt(squares / a.shape[1] + 1e-5)).astype(out.dtype))


@ct.kernel
def matmul_int8(a, b, row_scale, col_scale, out, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    scale = ct.load(row_scale, (i,), (TM,))[:, None] * ct.load(col_scale, (j,), (TN,))[None, :]
    ct.store(out, (i, j), (whole_matmul(a, b, i, j, TM, TN, TK).astype(F32) * scale).astype(out.dtype))


@ct.kernel
def matmul_int4(a, packed, scales, out, TM: Int, TN: Int):
    """Weights [N, K] of four bits, a scale for each 128; byte c of a group holds its values c and c + 64."""
    i, j = my_tile(out, TM, TN)
    acc = ct.zeros((TM, TN), F32)
    for k in range(a.shape[1] // 128):
        both = ct.load(packed, (j, k), (TN, 64))
        codes = ct.cat((both & 15, both >> 4), axis=1).astype(a.dtype) - 8
        weight = codes * ct.load(scales, (k, j), (1, TN)).reshape((TN, 1))
        acc = ct.mma(ct.load(a, (i, k), (TM, 128), padding_mode=ZERO), weight.transpose(), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def matmul_fp8_blocks(a, a_scale, b, b_scale, out, TM: Int, TN: Int):
    """DeepSeek's scaling: one for each 1x128 of the left operand and each 128x128 of the right."""
    i, j = my_tile(out, TM, TN)
    acc = ct.zeros((TM, TN), F32)
    for k in range(a.shape[1] // 128):
        part = ct.mma(
            ct.load(a, (i, k), (TM, 128)), ct.load(b, (k, j), (128, TN)), ct.zeros((TM, TN), F32), use_fast_acc=True
        )
        acc += part * (ct.load(a_scale, (i, k), (TM, 1)) * ct.load(b_scale, (k, j * TN // 128), ()))
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def matmul_split(a, b, out, TM: Int, TN: Int, TK: Int):
    i, j = my_tile(out, TM, TN)
    share = ct.cdiv(a.shape[1] // TK, ct.num_blocks(1))
    last = min((ct.bid(1) + 1) * share, a.shape[1] // TK)
    out.tiled_view((TM, TN)).atomic_store_add((i, j), partial_matmul(a, b, i, j, ct.bid(1) * share, last, TM, TN, TK))


@ct.kernel
def matmul_queue(a, b, out, next_tile, TM: Int, TN: Int, TK: Int):
    """Resident blocks take tiles from a counter."""
    rows, cols = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    tile = ct.atomic_add(next_tile, 0, 1, memory_order=RELAXED)
    while tile < rows * cols:
        i, j = grouped(tile, rows, cols)
        ct.store(out, (i, j), whole_matmul(a, b, i, j, TM, TN, TK).astype(out.dtype))
        tile = ct.atomic_add(next_tile, 0, 1, memory_order=RELAXED)


@ct.kernel
def matmul_ported(a, b, out, m, n, k, a_row, a_col, b_row, b_col, TM: Int, TN: Int, TK: Int):
    """In Triton's manner: strides as arguments, tiles of offsets that advance, and indices that wrap at the edge."""
    i, j = my_tile(out, TM, TN)
    left_at = ((i * TM + iota(TM)) % m)[:, None] * a_row + iota(TK)[None, :] * a_col
    right_at = iota(TK)[:, None] * b_row + ((j * TN + iota(TN)) % n)[None, :] * b_col
    acc = ct.zeros((TM, TN), F32)
    for step in range(ct.cdiv(k, TK)):
        inside = iota(TK) < k - step * TK
        left = a.get_raw_memory().load_offset(left_at, mask=inside[None, :])
        acc = ct.mma(left, b.get_raw_memory().load_offset(right_at, mask=inside[:, None]), acc)
        left_at, right_at = left_at + TK * a_col, right_at + TK * b_row
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def matmul_batch(a, b, out, B: Int, T: Int):
    at = (ct.bid(0), 0, 0)
    acc = ct.mma(ct.load(a, at, (B, T, T)), ct.load(b, at, (B, T, T)), ct.zeros((B, T, T), F32))
    ct.store(out, at, acc.astype(out.dtype))


@ct.kernel
def matmul_groups(a, weights, starts, out, TM: Int, TN: Int, TK: Int):
    """Runs of rows, each times its own matrix."""
    j, i, group = ct.bid(0), ct.bid(1), ct.bid(2)
    start, stop = ct.load(starts, (group,), ()), ct.load(starts, (group + 1,), ())
    if i * TM >= stop - start:
        return
    rows, acc = a.slice(0, start, stop), ct.zeros((TM, TN), F32)
    for k in range(a.shape[1] // TK):
        right = ct.load(weights, (group, k, j), (1, TK, TN)).reshape((TK, TN))
        acc = ct.mma(ct.load(rows, (i, k), (TM, TK), padding_mode=ZERO), right, acc)
    ct.store(out.slice(0, start, stop), (i, j), acc.astype(out.dtype))


@ct.kernel
def matmul_experts(tokens, weights, order, experts, out, TM: Int, TN: Int, TK: Int):
    """Row r of the result is token order[r] times the expert of its run of 128 rows."""
    i, j = my_tile(out, TM, TN)
    rows, expert = ct.load(order, (i,), (TM,)), ct.load(experts, (i * TM // 128,), ())
    acc = ct.zeros((TM, TN), F32)
    for k in range(tokens.shape[1] // TK):
        left = ct.gather(tokens, (rows[:, None], (k * TK + iota(TK))[None, :]))
        acc = ct.mma(left, ct.load(weights, (expert, k, j), (1, TK, TN)).reshape((TK, TN)), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def convolution(x, w, out, SIDE: Int, TM: Int, TN: Int, TK: Int):
    """3x3, channels last, as an implicit matmul; `out` is [pixel, channel]."""
    i, j = my_tile(out, TM, TN)
    pixel = (i * TM + iota(TM))[:, None]
    image, row, col = pixel // (SIDE * SIDE), pixel // SIDE % SIDE, pixel % SIDE
    depth, acc = x.shape[3] // TK, ct.zeros((TM, TN), F32)
    for k in range(9 * depth):
        tap = k // depth
        left = ct.gather(x, (image, row + tap // 3 - 1, col + tap % 3 - 1, (k % depth * TK + iota(TK))[None, :]))
        acc = ct.mma(left, ct.load(w, (k, j), (TK, TN)), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def nearest_centre(x, centres, norms, out, D: Int, TM: Int, TN: Int):
    points = ct.load(x, (ct.bid(0), 0), (TM, D))
    best, which = ct.full((TM,), math.inf, F32), ct.zeros((TM,), I32)
    for j in range(centres.shape[0] // TN):
        distance = ct.load(norms, (j,), (TN,))[None, :] - 2.0 * scores(points, ct.load(centres, (j, 0), (TN, D)))
        least = ct.min(distance, axis=1)
        which = ct.where(least < best, j * TN + ct.argmin(distance, axis=1), which)
        best = ct.minimum(best, least)
    ct.store(out, (ct.bid(0),), which)


@ct.kernel
def matrix_vector(w, x, out, TM: Int, TK: Int):
    acc = ct.zeros((TM,), F32)
    for k in range(w.shape[1] // TK):
        acc += ct.sum(ct.load(w, (ct.bid(0), k), (TM, TK)).astype(F32) * ct.load(x, (k,), (TK,)).astype(F32), axis=1)
    ct.store(out, (ct.bid(0),), acc.astype(out.dtype))
