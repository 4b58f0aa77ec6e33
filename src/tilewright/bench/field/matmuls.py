"""Matmuls of awkward shapes, with fused work, on quantised or gathered operands, and in other schedules."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench.inputs import device, integers, is_miniature, multiprocessors, random, sides, size
from tilewright.bench.row import Row, Trial, cdiv, flops, moved, workload

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
Shape = tuple[int, ...]


def _tile(out: Tensor, shape: Shape) -> Trial:
    blocks = cdiv(out.shape[0], shape[0]) * cdiv(out.shape[1], shape[1])
    return Trial((blocks,), shape, extended=any(side & (side - 1) for side in shape))


def tiles(out: Tensor, *shapes: Shape) -> list[Trial]:
    """A block for each tile of `out`. A wide tile is also tried on a pair of blocks, without which cuTile spills."""
    trials = [_tile(out, shape) for shape in shapes or ((128, 256, 64), (128, 128, 64), (64, 128, 64))]
    wide = [trial for trial in trials if trial.constants[0] * trial.constants[1] > 128 * 128]
    return trials + [trial._replace(hints={"num_ctas": 2}) for trial in wide]


def _plain(kernel: str, a: Tensor, b: Tensor, out: Tensor, trials: list[Trial], *more: object) -> Row:
    """`out = a @ b`, by a kernel that takes `more` arguments after those."""
    return workload(
        f"field_matmuls.{kernel}",
        (a, b, out, *more),
        trials,
        out,
        lambda: a.float() @ b.float(),
        flops(2 * a.numel() * b.shape[1]),
        {"cuBLAS": partial(torch.mm, a, b, out=out if out.dtype == a.dtype else None)},
    )


def matmul(
    m: int, n: int, k: int, *shapes: Shape, dtype: torch.dtype = BF16, transposed: bool = False, extended: tuple = ()
) -> Row:
    m, n, k = sides(m, n, k)
    a = random(k, m, dtype=dtype).T if transposed else random(m, k, dtype=dtype)
    b, out = random(k, n, dtype=dtype), random(m, n, dtype=dtype)
    return _plain("matmul", a, b, out, tiles(out, *shapes) + [_tile(out, shape) for shape in extended])


def matmul_residual() -> Row:
    m, n, k = sides(16384, 4096, 1024)
    a, b, bias, residual, out = random(m, k) / 32, random(k, n), random(n), random(m, n), random(m, n)
    return workload(
        "field_matmuls.matmul_residual",
        (a, b, bias, residual, out),
        tiles(out),
        out,
        lambda: F.gelu(a.float() @ b.float() + bias, approximate="tanh") + residual,
        flops(2 * m * n * k),
        {"cuBLAS, matmul alone": partial(torch.mm, a, b, out=out)},
    )


def matmul_normed() -> Row:
    m, n, k = sides(8192, 6144, 4096)
    a, gain, b, out = random(m, k), random(k), random(k, n), random(m, n)
    return workload(
        "field_matmuls.matmul_normed",
        (a, gain, b, out),
        tiles(out),
        out,
        lambda: F.rms_norm(a.float(), (k,), gain.float(), 1e-5) @ b.float(),
        flops(2 * m * n * k),
        {"cuBLAS after a norm": lambda: F.rms_norm(a, (k,), gain, 1e-5) @ b},
    )


def matmul_int8() -> Row:
    m, n, k = sides(8192, 8192, 4096)
    a, b = integers(-127, 128, m, k, dtype=torch.int8), integers(-127, 128, n, k, dtype=torch.int8).T
    row_scales, column_scales, out = random(m, dtype=F32), random(n, dtype=F32), random(m, n)
    return workload(
        "field_matmuls.matmul_int8",
        (a, b, row_scales, column_scales, out),
        tiles(out, (128, 256, 128), (128, 128, 128)),
        out,
        lambda: a.float() @ b.float() * row_scales[:, None] * column_scales,
        flops(2 * m * n * k),
        {"cuBLAS": partial(torch._int_mm, a, b)},
    )


def matmul_int4(m: int, *shapes: Shape) -> Row:
    m, n, k = sides(m, 28672, 8192)
    codes, scales = integers(0, 16, n, k // 128, 2, 64, dtype=torch.uint8), random(k // 128, n)
    a, packed, out = random(m, k), (codes[:, :, 0] | codes[:, :, 1] << 4).view(n, -1), random(m, n)
    weight = ((codes.to(BF16) - 8) * scales.T[:, :, None, None]).view(n, k)
    library = {"cuBLAS on bf16 weights": partial(torch.mm, a, weight.T, out=out)}
    decodes = m <= 64
    if decodes and not is_miniature():
        shuffled, scales_and_zeros = torch._convert_weight_to_int4pack(packed, 8), torch.stack([scales, scales * 0], 2)
        library["PyTorch's int4"] = partial(torch._weight_int4pack_mm, a, shuffled, 128, scales_and_zeros)
    return workload(
        "field_matmuls.matmul_int4",
        (a, packed, scales, out),
        tiles(out, *shapes),
        out,
        lambda: a.float() @ weight.float().T,
        moved(packed, scales) if decodes else flops(2 * m * n * k),
        library,
    )


def matmul_fp8_blocks() -> Row:
    m, n, k = sides(4096, 7168, 8192)
    a, b, out = random(m, k, dtype=FP8), random(n, k, dtype=FP8).T, random(m, n)
    a_scale, b_scale = random(k // 128, m, dtype=F32).T, random(n // 128, k // 128, dtype=F32).T

    def expected() -> Tensor:
        left = a.float() * a_scale.repeat_interleave(128, 1)
        return left @ (b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1))

    return workload(
        "field_matmuls.matmul_fp8_blocks",
        (a, a_scale, b, b_scale, out),
        tiles(out, (128, 128), (256, 128), (64, 128)),
        out,
        expected,
        flops(2 * m * n * k),
        {"cuBLAS": partial(torch._scaled_mm, a, b, a_scale, b_scale, out_dtype=BF16)},
    )


def matmul_split() -> Row:
    m, n, k = sides(1024, 1024, 65536)
    out = random(m, n, dtype=F32)
    trials = [trial._replace(grid=(*trial.grid, parts)) for trial, parts in zip(tiles(out), (4, 2, 2, 2))]
    row = _plain("matmul_split", random(m, k), random(k, n), out, trials)
    row.zeroed, row.sums_atomically = out, True
    return row


def matmul_queue() -> Row:
    m, n, k = sides(8192, 8192, 4096)
    counter, resident = integers(0, 1, 1), multiprocessors()
    trials = [
        Trial((resident,), (128, 256, 64)),
        Trial((resident,), (128, 128, 64)),
        Trial((2 * resident,), (128, 128, 64), {"occupancy": 2}),
    ]
    row = _plain("matmul_queue", random(m, k), random(k, n), random(m, n), trials, counter)
    row.zeroed = counter
    return row


def matmul_ported() -> Row:
    m, n, k = sides(4096, 4096, 4096)
    a, b, out = random(m, k), random(k, n), random(m, n)
    return _plain("matmul_ported", a, b, out, tiles(out), m, n, k, *a.stride(), *b.stride())


def matmul_batch() -> Row:
    a, b, out = (random(size(65536, 8), 32, 32) for _ in range(3))
    return workload(
        "field_matmuls.matmul_batch",
        (a, b, out),
        [Trial((len(a) // batch,), (batch, 32)) for batch in (1, 4, 8)],
        out,
        lambda: a.float() @ b.float(),
        moved(a, b, out),
        {"cuBLAS": partial(torch.bmm, a, b, out=out)},
    )


def matmul_groups() -> Row:
    counts = [70, 130] if is_miniature() else [2400, 1203, 3333, 777, 2048, 1500, 3075, 2048]
    m, (n, k) = sum(counts), sides(4096, 4096)
    a, weights, out = random(m, k), random(len(counts), k, n), random(m, n)
    starts = torch.tensor([0, *counts], device=device()).cumsum(0).int()
    ends = starts[1:].clone()

    def for_each_group(trial: Trial) -> Trial:
        tm, tn, _ = trial.constants
        return trial._replace(grid=(n // tn, cdiv(max(counts), tm), len(counts)))

    return workload(
        "field_matmuls.matmul_groups",
        (a, weights, starts, out),
        map(for_each_group, tiles(out)),
        out,
        lambda: torch.cat([rows.float() @ weight.float() for rows, weight in zip(a.split(counts), weights)]),
        flops(2 * m * n * k),
        {"CUTLASS": lambda: torch._grouped_mm(a, weights, ends)},
    )


def matmul_experts() -> Row:
    (m, n, k), count = sides(65536, 1536, 2048), size(64, 2)
    tokens, weights, out = random(m // 8, k), random(count, k, n), random(m, n)
    order = integers(0, m // 8, m)
    experts = torch.arange(count, device=device()).int().repeat_interleave(m // 128 // count)
    sorted_tokens = tokens[order].view(count, -1, k)
    return workload(
        "field_matmuls.matmul_experts",
        (tokens, weights, order, experts, out),
        tiles(out),
        out,
        lambda: (sorted_tokens.float() @ weights.float()).view(m, n),
        flops(2 * m * n * k),
        {"cuBLAS on sorted rows": partial(torch.bmm, sorted_tokens, weights)},
    )


def convolution() -> Row:
    images, side, channels = size(256, 2), size(28, 8), size(256, 64)
    x, w = random(images, side, side, channels), random(3, 3, channels, channels)
    out = random(images * side**2, channels)
    x_nchw, w_nchw = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return workload(
        "field_matmuls.convolution",
        (x, w.view(-1, channels), out),
        [trial._replace(constants=(side, *trial.constants)) for trial in tiles(out)],
        out,
        lambda: F.conv2d(x_nchw.float(), w_nchw.float(), padding=1).permute(0, 2, 3, 1).flatten(0, 2),
        flops(18 * out.numel() * channels),
        {"cuDNN": partial(F.conv2d, x_nchw, w_nchw, padding=1)},
    )


def nearest_centre() -> Row:
    m, n, d = size(2**18, 256), size(4096, 256), 128
    x, centres, out = random(m, d), random(n, d), integers(0, 1, m)
    norms = centres.float().square().sum(1)
    return workload(
        "field_matmuls.nearest_centre",
        (x, centres, norms, out),
        [Trial((m // tm,), (d, tm, tn)) for tm, tn in ((128, 128), (128, 64), (256, 64))],
        out,
        lambda: torch.addmm(norms, x.float(), centres.float().T, alpha=-2).argmin(1),
        flops(2 * m * n * d),
        tolerance=2e-2,
    )


def matrix_vector() -> Row:
    w = random(size(14336, 64), size(8192, 2048))
    x, out = random(w.shape[1]), random(len(w))
    return workload(
        "field_matmuls.matrix_vector",
        (w, x, out),
        [Trial((len(w) // tm,), (tm, tk)) for tm, tk in ((4, 2048), (8, 512), (32, 256))],
        out,
        lambda: w.float() @ x.float(),
        moved(w),
        {"cuBLAS": partial(torch.mv, w, x)},
    )


ROWS: dict[str, Callable[[], Row]] = {
    "matmul_weight_grad": partial(matmul, 4096, 4096, 16384, transposed=True),
    "matmul_odd_vocab": partial(matmul, 8192, 50257, 768),
    "matmul_1536": partial(matmul, 1536, 1536, 4096, extended=((128, 144, 64), (192, 96, 64), (128, 192, 64))),
    "matmul_shallow": partial(matmul, 65536, 1024, 256),
    "matmul_m16": partial(matmul, 16, 4096, 14336, (16, 32, 256), (16, 64, 128), (64, 32, 128)),
    "matmul_fp32": partial(matmul, 4096, 4096, 4096, (128, 128, 16), (128, 64, 32), (64, 64, 32), dtype=F32),
    "matmul_residual": matmul_residual,
    "matmul_normed": matmul_normed,
    "matmul_int8": matmul_int8,
    "int4_decode": partial(matmul_int4, 16, (16, 64), (16, 128), (16, 256)),
    "int4_prefill": partial(matmul_int4, 2048, (128, 128), (256, 128), (128, 64)),
    "matmul_fp8_blocks": matmul_fp8_blocks,
    "matmul_split": matmul_split,
    "matmul_queue": matmul_queue,
    "matmul_ported": matmul_ported,
    "matmul_batch": matmul_batch,
    "matmul_groups": matmul_groups,
    "matmul_experts": matmul_experts,
    "convolution": convolution,
    "nearest_centre": nearest_centre,
    "matrix_vector": matrix_vector,
}
