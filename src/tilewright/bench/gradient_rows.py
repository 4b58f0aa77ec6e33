"""Backward passes that are derived from the other suites' forward kernels, beside the fastest written by hand."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tilewright import autograd, ops
from tilewright.bench.inputs import device, is_miniature, random, size
from tilewright.bench.kernels import classic, field_memory, windowed
from tilewright.bench.ops_rows import compare
from tilewright.bench.row import Row

_TILE = 128


def derived(kernel: Any, grid: tuple[int, ...], shape: Any, *rest: Any, dtype: Any = torch.bfloat16) -> Callable:
    """A function of the kernel's inputs, which gives its output."""

    def function(*inputs: Tensor) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device=device())
        autograd.launch(None, grid, kernel, (*inputs, out, *rest))
        return out

    return function


def attention(d: int, causal: bool) -> Row:
    batch, heads, length = shape = size(4, 1), size(2048 // d, 1), size(4096, 256)
    exact = partial(F.scaled_dot_product_attention, is_causal=causal)

    def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH if is_miniature() else SDPBackend.CUDNN_ATTENTION):
            return exact(q, k, v)

    ours = derived(classic.attention, (length // _TILE, heads, batch), (*shape, d), d**-0.5, d, _TILE, _TILE, causal)
    library = {"cuDNN": cudnn, "by hand": partial(ops.scaled_dot_product_attention, is_causal=causal)}
    flop = 10 * batch * heads * length**2 * d / (1 + causal)
    return compare(ours, library, *(random(*shape, d) for _ in "qkv"), backward=True, exact=exact, flop=flop)


def windowed_attention(window: int, length: int) -> Row:
    """The work counts only the scores inside the window."""
    heads, length, window, d, cap = size(2**18 // length, 1), size(length, 384), size(window, 256), 128, 50.0
    distance = torch.arange(length, device=device())[:, None] - torch.arange(length, device=device())
    is_hidden = (distance < 0) | (distance >= window)

    def one_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (cap * (q @ k.T * (d**-0.5 / cap)).tanh()).masked_fill(is_hidden, -math.inf).softmax(1) @ v

    def exact(*inputs: Tensor) -> Tensor:
        recomputed = partial(checkpoint, one_head, use_reentrant=False)
        return torch.stack([recomputed(*head) for head in zip(*inputs)])

    shape, constants = (heads, length, d), (d**-0.5, cap, window, d, _TILE, _TILE)
    ours = derived(windowed.windowed_attention, (length // _TILE, heads), shape, *constants)
    flop = 10 * heads * int((~is_hidden).sum()) * d
    return compare(ours, {}, *(random(*shape) for _ in "qkv"), backward=True, exact=exact, flop=flop)


def matmul(side: int) -> Row:
    side = size(side, 256)
    ours = derived(classic.matmul, (side // 128 * (side // 256),), (side, side), 128, 256, 64)
    inputs = random(side, side), random(side, side)
    return compare(ours, {"cuBLAS": torch.mm}, *inputs, backward=True, exact=torch.mm, flop=4 * side**3)


def gated_matmul() -> Row:
    m, n, k = size(4096, 128), size(14336, 256), size(4096, 128)

    def unfused(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(x @ gate) * (x @ up)

    ours = derived(classic.gated_matmul, (m // _TILE * (n // _TILE),), (m, n), _TILE, _TILE, 64)
    inputs = random(m, k) / 64, random(k, n), random(k, n)
    return compare(ours, {"cuBLAS": unfused}, *inputs, backward=True, exact=unfused, flop=8 * m * n * k)


def softmax(rows: int, width: int) -> Row:
    x = random(size(rows, 2), width)
    ours = derived(classic.softmax, (len(x),), x.shape, 1, 1 << (width - 1).bit_length())
    return compare(ours, {"by hand": ops.softmax}, x, backward=True, exact=partial(F.softmax, dim=1))


def rms_norm(width: int) -> Row:
    def of(module: Any) -> Callable:
        return lambda x, weight: module.rms_norm(x, (width,), weight, 1e-5)

    x = random(size(32768, 2), width)
    ours = derived(classic.rms_norm, (len(x),), x.shape, 1e-5, 1, 1 << (width - 1).bit_length())
    return compare(ours, {"by hand": of(ops)}, x, random(width), backward=True, exact=of(F))


def cross_entropy() -> Row:
    logits = random(size(4096, 2), size(128256, 5000))
    targets = torch.randint(logits.shape[1], (len(logits),), device=device())
    loss = derived(field_memory.cross_entropy, (len(logits),), len(logits), 4096, dtype=torch.float32)
    library, exact = (partial(module.cross_entropy, target=targets, reduction="none") for module in (ops, F))
    return compare(lambda x: loss(x, targets.int()), {"library": library}, logits, backward=True, exact=exact)


ROWS: dict[str, Callable[[], Row]] = {
    "attention": partial(attention, 128, False),
    "attention_causal": partial(attention, 128, True),
    "attention_d64": partial(attention, 64, True),
    "attention_window_1k": partial(windowed_attention, 1024, 4096),
    "attention_window_4k": partial(windowed_attention, 4096, 8192),
    "matmul_4k": partial(matmul, 4096),
    "matmul_8k": partial(matmul, 8192),
    "gated_matmul": gated_matmul,
    "softmax_4k": partial(softmax, 32768, 4096),
    "softmax_32k": partial(softmax, 4096, 32000),
    "softmax_odd": partial(softmax, 65536, 1531),
    "rms_norm_4k": partial(rms_norm, 4096),
    "rms_norm_5k": partial(rms_norm, 5120),
    "cross_entropy": cross_entropy,
}
