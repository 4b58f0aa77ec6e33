"""Triton kernels for the benchmark's main rows, with TMA descriptors where they help."""
# mypy: ignore-errors

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _add(x, y, out, n, T: tl.constexpr):
    at = tl.program_id(0) * T + tl.arange(0, T)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def add(x, y, out):
    n = x.numel()
    for t in (1024, 4096):
        yield f"{t}", lambda t=t: _add[(triton.cdiv(n, t),)](x, y, out, n, t)


@triton.jit
def _softmax(x, out, n, T: tl.constexpr):
    col = tl.arange(0, T)
    at = tl.program_id(0) * n + col
    v = tl.load(x + at, col < n, float("-inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, 0))
    tl.store(out + at, e * (1.0 / tl.sum(e, 0)), col < n)


def softmax(x, out):
    rows, n = x.shape
    t = triton.next_power_of_2(n)
    for w in (4, 8) if t <= 8192 else (16, 32):
        yield f"{w} warps", lambda w=w: _softmax[(rows,)](x, out, n, t, num_warps=w)


@triton.jit
def _rms_norm(x, weight, out, n, eps, T: tl.constexpr):
    col = tl.arange(0, T)
    at = tl.program_id(0) * n + col
    v = tl.load(x + at, col < n, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(v * v, 0) / n + eps)
    tl.store(out + at, v * scale * tl.load(weight + col, col < n).to(tl.float32), col < n)


def rms_norm(x, weight, out, eps):
    rows, n = x.shape
    t = triton.next_power_of_2(n)
    for w in (4, 8):
        yield f"{w} warps", lambda w=w: _rms_norm[(rows,)](x, weight, out, n, eps, t, num_warps=w)


@triton.jit
def _matmul(a, b, out, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, B_ROWS_ARE_N: tl.constexpr):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for block in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=True):
        first = block // (8 * cols) * 8
        height = tl.minimum(rows - first, 8)
        i = (first + block % (8 * cols) % height) * TM
        j = block % (8 * cols) // height * TN
        acc = tl.zeros((TM, TN), tl.float32)
        for step in range(tl.cdiv(k, TK)):
            right = b.load([j, step * TK]).T if B_ROWS_ARE_N else b.load([step * TK, j])
            acc = tl.dot(a.load([i, step * TK]), right, acc)
        out.store([i, j], acc.to(out.dtype))


def matmul(a, b, out, multiprocessors):
    (m, k), n = a.shape, b.shape[1]
    tk = 128 // a.element_size()
    flipped = not b.is_contiguous()
    for tm, tn, stages, warps in ((128, 256, 3, 8), (128, 128, 4, 8), (64, 128, 6, 4)):
        views = (
            TensorDescriptor.from_tensor(a, [tm, tk]),
            TensorDescriptor.from_tensor(*((b.T, [tn, tk]) if flipped else (b, [tk, tn]))),
            TensorDescriptor.from_tensor(out, [tm, tn]),
        )
        grid = (min(multiprocessors, triton.cdiv(m, tm) * triton.cdiv(n, tn)),)

        def call(views=views, grid=grid, tm=tm, tn=tn, stages=stages, warps=warps):
            _matmul[grid](*views, m, n, k, tm, tn, tk, flipped, num_stages=stages, num_warps=warps)

        yield f"{tm}x{tn}x{tk}", call


@triton.jit
def _attend(query, k, v, acc, peak, total, scale, base, row, start, stop, TN: tl.constexpr, MASKED: tl.constexpr):
    for n in tl.range(start, stop, TN):
        score = tl.dot(query, k.load([base + n, 0]).T)
        if MASKED:
            score = tl.where(row[:, None] >= n + tl.arange(0, TN)[None, :], score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        weight = tl.exp2(score * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, 1)
        acc = tl.dot(weight.to(query.dtype), v.load([base + n, 0]), acc * decay[:, None])
        peak = new_peak
    return acc, peak, total


@triton.jit
def _attention(q, k, v, out, scale, length, D: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, CAUSAL: tl.constexpr):
    m, base = tl.program_id(0) * TM, tl.program_id(1) * length
    query, row = q.load([base + m, 0]), m + tl.arange(0, TM)
    acc = tl.zeros((TM, D), tl.float32)
    peak, total = tl.full((TM,), float("-inf"), tl.float32), tl.zeros((TM,), tl.float32)
    stop = m if CAUSAL else length
    acc, peak, total = _attend(query, k, v, acc, peak, total, scale, base, row, 0, stop, TN, False)
    if CAUSAL:
        acc, peak, total = _attend(query, k, v, acc, peak, total, scale, base, row, m, m + TM, TN, True)
    out.store([base + m, 0], (acc / total[:, None]).to(out.dtype))


def attention(q, k, v, out, scale, causal):
    batch, heads, length, d = q.shape
    for tm, tn, stages, warps in ((128, 128, 3, 8), (128, 64, 3, 8), (64, 64, 3, 4)):
        views = [
            TensorDescriptor.from_tensor(t.view(-1, d), [rows, d]) for t, rows in ((q, tm), (k, tn), (v, tn), (out, tm))
        ]

        def call(views=views, tm=tm, tn=tn, stages=stages, warps=warps):
            _attention[(length // tm, batch * heads)](
                *views, scale * 1.4426950408889634, length, d, tm, tn, causal, num_stages=stages, num_warps=warps
            )

        yield f"{tm}x{tn}", call
