"""Attention in its variants."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.bench.inputs import device, is_miniature, multiprocessors, random, size
from tilewright.bench.row import Row, Trial, cdiv, flops, moved, workload

FP8 = torch.float8_e4m3fn
_TILES: tuple[tuple[int, int, dict[str, int]], ...] = (128, 128, {}), (128, 64, {}), (64, 64, {"occupancy": 2})


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH if is_miniature() else backend):
        return F.scaled_dot_product_attention(q, k, v, **options)


def exact_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return sdpa(SDPBackend.EFFICIENT_ATTENTION, q.float(), k.float(), v.float(), **options)


def query_tiles(length: int, heads: int, d: int, tried: tuple = _TILES) -> list[Trial]:
    """A block for each tile of queries of each head."""
    return [Trial((length // tm, heads), (d, tm, tn), hints, extended=d & (d - 1) > 0) for tm, tn, hints in tried]


def attention(d: int, length: int, heads: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    length, heads = size(length, 256), size(heads, 1)
    q, k, v = (random(1, heads, length, d, dtype=dtype) for _ in range(3))
    out = random(heads, length, d)
    values = v[0].mT.contiguous().mT if dtype == FP8 else v[0]
    padded = 1 << (d - 1).bit_length()
    trials = query_tiles(length, heads, padded) + (query_tiles(length, heads, d, _TILES[:2]) if padded > d else [])
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    return workload(
        "field_attention.attention",
        (q[0], k[0], values, out, d**-0.5),
        trials,
        out,
        lambda: exact_attention(q, k, v)[0],
        flops(4 * heads * length**2 * d),
        {name: partial(sdpa, backend, q.bfloat16(), k.bfloat16(), v.bfloat16()) for name, backend in backends.items()},
        tolerance=6e-2 if dtype == FP8 else 8e-3,
    )


def attention_bias() -> Row:
    batch, heads, length, d = size(4, 1), size(16, 1), size(2048, 256), 128
    q, k, v, out = (random(batch, heads, length, d) for _ in range(4))
    bias = random(heads, length, length)
    return workload(
        "field_attention.attention_bias",
        (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), bias, out.flatten(0, 1), d**-0.5),
        query_tiles(length, batch * heads, d),
        out,
        lambda: exact_attention(q, k, v, attn_mask=bias[None].float().expand(batch, -1, -1, -1)),
        flops(4 * batch * heads * length**2 * d),
        {"cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v, attn_mask=bias[None])},
    )


def attention_sparse() -> Row:
    heads, length, d = size(32, 1), size(8192, 512), 128
    q, k, v, out = (random(1, heads, length, d) for _ in range(4))
    kept = (torch.rand(length // 128, length // 128, device=device()) < 0.25).fill_diagonal_(True)
    counts, blocks = kept.sum(1).int(), kept.int().argsort(dim=1, descending=True, stable=True).int()
    mask = kept.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return workload(
        "field_attention.attention_sparse",
        (q[0], k[0], v[0], counts, blocks, out[0], d**-0.5),
        query_tiles(length, heads, d, ((128, 128, {}), (128, 128, {"occupancy": 2}))),
        out,
        lambda: exact_attention(q, k, v, attn_mask=mask),
        flops(4 * heads * int(mask.sum()) * d),
    )


def attention_varlen() -> Row:
    lengths = [70, 200] if is_miniature() else [3001, 517, 4096, 1290, 2222, 64, 3700, 1494]
    heads, d, longest = size(32, 1), 128, max(lengths)
    starts = torch.tensor([0, *lengths], device=device()).cumsum(0).int()
    q, k, v, out = (random(sum(lengths), heads, d) for _ in range(4))

    def expected() -> Tensor:
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)))
        return torch.cat([exact_attention(*each, is_causal=True) for each in sequences], 2)[0].transpose(0, 1)

    aten, packing = torch.ops.aten, (starts, starts, longest, longest)
    library = {
        "FlashAttention-2": lambda: aten._flash_attention_forward(q, k, v, *packing, 0.0, True, False),
        "cuDNN": lambda: aten._cudnn_attention_forward(q, k, v, None, *packing, False, 0.0, True, False),
    }
    return workload(
        "field_attention.attention_varlen",
        (q, k, v, starts, out, d**-0.5),
        [Trial((heads, len(lengths), cdiv(longest, tm)), (d, tm, tn), hints) for tm, tn, hints in _TILES],
        out,
        expected,
        flops(2 * heads * sum(length**2 for length in lengths) * d),
        library,
    )


def paged_decode(page: int) -> Row:
    batch, heads, group, d, length = size(66, 2), size(8, 2), 4, 128, size(4096, 256)
    pages, used = batch * length // page, length - 5
    q, out = random(batch, heads * group, d), random(batch, heads * group, d)
    k, v = random(pages, page, heads, d), random(pages, page, heads, d)
    table = torch.randperm(pages, device=device()).int().view(batch, -1)
    lengths = torch.full((batch,), used, device=device(), dtype=torch.int32)

    def expected() -> Tensor:
        keys, values = (x[table].flatten(1, 2)[:, :used].transpose(1, 2) for x in (k, v))
        return exact_attention(q.view(batch, heads, group, d), keys, values).flatten(1, 2)

    tried: list[tuple[int, dict[str, int]]] = [(64, {}), (128, {}), (64, {"occupancy": 2})]
    trials = [Trial((heads, batch), (d, group, page, tn), hints) for tn, hints in tried]
    arguments = q, k, v, table, lengths, out, d**-0.5
    return workload("field_attention.paged_decode", arguments, trials, out, expected, moved(k, v))


def log2_sum_exp(q: Tensor, k: Tensor) -> Tensor:
    """What a forward pass saves of each query's scores."""
    scale = q.shape[-1] ** -0.5
    return torch.stack([(a.float() @ b.float().T * scale).logsumexp(1) for a, b in zip(q, k)]) * math.log2(math.e)


def gradients(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Callable[[], Any]:
    """A call that runs the backward pass alone."""
    inputs = [x[None].detach().requires_grad_() for x in (q, k, v)]
    return partial(torch.autograd.grad, sdpa(backend, *inputs), inputs, dout[None], retain_graph=True)


def exact_gradients(*tensors: Tensor) -> Tensor:
    return torch.cat(gradients(SDPBackend.EFFICIENT_ATTENTION, *(x.float() for x in tensors))())


def attention_backward() -> Row:
    heads, length, d = size(64, 1), size(4096, 256), 128
    q, k, v, dout = (random(heads, length, d) for _ in range(4))
    grads = random(3, heads, length, d, dtype=torch.float32)
    delta = (exact_attention(q[None], k[None], v[None])[0] * dout).sum(2)
    return workload(
        "field_attention.attention_backward",
        (q, k, v, dout, log2_sum_exp(q, k), delta, *grads, d**-0.5),
        [Trial((length // tn, heads), (d, tm, tn)) for tm, tn in ((64, 128), (64, 64), (128, 128))],
        grads,
        partial(exact_gradients, q, k, v, dout),
        flops(10 * heads * length**2 * d),
        {"cuDNN": gradients(SDPBackend.CUDNN_ATTENTION, q, k, v, dout)},
        zeroed=grads[0],
        sums_atomically=True,
    )


def linear_attention() -> Row:
    heads, length, d, log_decay = size(multiprocessors(), 1), size(4096, 256), 128, -0.02
    q, k, v, out = (random(heads, length, d) for _ in range(4))

    def expected() -> Tensor:
        t = torch.arange(length, device=device())
        fade = torch.exp2((t[:, None] - t).clamp(min=0) * log_decay).tril()
        return torch.stack([(a.float() @ b.float().T * fade) @ c.float() for a, b, c in zip(q, k, v)])

    trials = [Trial((d // tv, heads), (d, chunk, tv)) for chunk, tv in ((64, 128), (64, 64), (128, 128))]
    arguments = q, k, v, out, log_decay
    return workload("field_attention.linear_attention", arguments, trials, out, expected, moved(q, k, v, out))


ROWS: dict[str, Callable[[], Row]] = {
    "attention_d256": partial(attention, 256, 8192, 16),
    "attention_d96": partial(attention, 96, 4096, 64),
    "attention_d192": partial(attention, 192, 4096, 32),
    "attention_short": partial(attention, 64, 256, 4096),
    "attention_fp8": partial(attention, 128, 8192, 32, FP8),
    "attention_bias": attention_bias,
    "attention_sparse": attention_sparse,
    "attention_varlen": attention_varlen,
    "decode_page16": partial(paged_decode, 16),
    "decode_page128": partial(paged_decode, 128),
    "attention_backward": attention_backward,
    "linear_attention": linear_attention,
}
