"""`tilewright.ops` at the shapes of real models, beside the same calls in eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import ops
from tilewright.bench.inputs import random
from tilewright.bench.row import Row

_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def compare(
    ours: Callable, theirs: Callable | dict, *inputs: Tensor, backward: bool = False, exact: Any = None, flop: float = 0
) -> Row:
    """Times one call or, with `backward`, only the gradients of its inputs. `exact` runs in float32.

    Without `flop`, the work is the bytes of the inputs and the results.
    """
    library = theirs if isinstance(theirs, dict) else {"torch": theirs}

    def bind(function: Callable, values: Any = inputs) -> Callable[[], Any]:
        if not backward:
            return partial(function, *values)
        leaves = [value.detach().requires_grad_() for value in values]
        result = function(*leaves)
        torch.manual_seed(1)
        upstream = torch.randn(result.shape, device=result.device).bfloat16().to(result.dtype)
        return partial(torch.autograd.grad, result, leaves, upstream, retain_graph=True)

    expected = bind(exact or library["torch"], [value.float() for value in inputs])()
    calls = {name: bind(function) for name, function in library.items()}
    results = [expected] if isinstance(expected, Tensor) else expected
    gigabytes = sum(each.numel() for each in (*inputs, *results)) * inputs[0].element_size() / 1e9
    unit, work = ("TFLOP/s", flop / 1e12) if flop else ("GB/s", gigabytes)
    return Row(None, expected, 2e-2, unit, work, [], calls, operation=bind(ours))


def same(name: str, *shapes: tuple[int, ...], **options: Any) -> Row:
    """An operation that has PyTorch's name and arguments."""
    ours, theirs = (partial(getattr(module, name), **options) for module in (ops, F))
    return compare(ours, theirs, *(random(*shape) for shape in shapes))


def linear(backward: bool) -> Row:
    m, n, k = 4096, 14336, 4096
    return compare(
        ops.linear, F.linear, random(m, k), random(n, k), backward=backward, flop=2 * m * n * k * (1 + backward)
    )


def norm(name: str, parameters: int, backward: bool) -> Row:
    def of(module: Any) -> Callable:
        return lambda x, *weights: getattr(module, name)(x, (4096,), *weights, eps=1e-5)

    return compare(of(ops), of(F), random(16384, 4096), *(random(4096) for _ in range(parameters)), backward=backward)


def attention(batch: int, groups: int, queries: int, keys: int, d: int, causal: bool, backward: bool = False) -> Row:
    options: dict = {"is_causal": causal, "enable_gqa": groups < 32}

    def on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, **options)

    def exact(q: Tensor, *kv: Tensor) -> Tensor:
        k, v = (each.repeat_interleave(32 // groups, 1) for each in kv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    inputs = random(batch, 32, queries, d), random(batch, groups, keys, d), random(batch, groups, keys, d)
    flop = (10 if backward else 4) * batch * 32 * queries * keys * d / (1 + causal) if queries > 1 else 0
    library = {name: partial(on, backend) for name, backend in _BACKENDS.items()}
    return compare(
        partial(ops.scaled_dot_product_attention, **options),
        library,
        *inputs,
        backward=backward,
        exact=exact,
        flop=flop,
    )


def cross_entropy(backward: bool) -> Row:
    target = torch.randint(128256, (4096,), device="cuda")
    ours, theirs = (partial(module.cross_entropy, target=target) for module in (ops, F))
    return compare(ours, theirs, random(4096, 128256), backward=backward)


def linear_gelu() -> Row:
    inputs = random(8192, 1600) / 40, random(6400, 1600), random(6400)
    return compare(
        partial(ops.linear, activation="gelu_tanh"),
        lambda *x: F.gelu(F.linear(*x), approximate="tanh"),
        *inputs,
        flop=2 * 8192 * 1600 * 6400,
    )


def swiglu() -> Row:
    return compare(ops.swiglu, lambda gate, up: F.silu(gate) * up, *random(4096, 28672).chunk(2, -1))


def rotary() -> Row:
    def plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return compare(ops.rotary_embedding, plain, random(4, 32, 4096, 128), random(4096, 64), random(4096, 64))


def experts() -> Row:
    tokens, width, hidden, count = 4096, 4096, 14336, 8
    shares, ids = torch.rand(tokens, count, device="cuda").topk(2)

    def plain(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in range(count):
            token, choice = torch.where(ids == expert)
            rows = x[token]
            result = (F.silu(rows @ gate[expert].T) * (rows @ up[expert].T)) @ down[expert].T
            out.index_add_(0, token, result * shares[token, choice, None].to(x.dtype))
        return out

    weights = random(count, hidden, width), random(count, hidden, width), random(count, width, hidden)
    return compare(
        partial(ops.mixture_of_experts, topk_ids=ids, topk_weights=shares),
        plain,
        random(tokens, width) / 64,
        *weights,
        flop=6 * ids.numel() * width * hidden,
    )


def fft() -> Row:
    ours, theirs = (
        lambda x, module=module: torch.view_as_real(module.fft(torch.view_as_complex(x))) for module in (ops, torch.fft)
    )
    return compare(ours, theirs, random(4096, 4096, 2, dtype=torch.float32))


ROWS: dict[str, Callable[[], Row]] = {
    "gelu": partial(same, "gelu", (8192, 8192)),
    "swiglu": swiglu,
    "softmax": partial(same, "softmax", (16384, 4096), dim=-1),
    "layer_norm": partial(norm, "layer_norm", 2, False),
    "layer_norm_backward": partial(norm, "layer_norm", 2, True),
    "rms_norm": partial(norm, "rms_norm", 1, False),
    "rms_norm_backward": partial(norm, "rms_norm", 1, True),
    "linear": partial(linear, False),
    "linear_backward": partial(linear, True),
    "linear_gelu": linear_gelu,
    "linear_decode": partial(same, "linear", (16, 14336), (4096, 14336)),
    "attention": partial(attention, 4, 8, 4096, 4096, 128, True),
    "attention_backward": partial(attention, 4, 32, 4096, 4096, 128, True, backward=True),
    "attention_backward_d64": partial(attention, 8, 32, 2048, 2048, 64, False, backward=True),
    "attention_decode": partial(attention, 4, 8, 1, 16384, 128, False),
    "rotary_embedding": rotary,
    "cross_entropy": partial(cross_entropy, False),
    "cross_entropy_backward": partial(cross_entropy, True),
    "mixture_of_experts": experts,
    "transpose": lambda: compare(ops.transpose, lambda x: x.T.contiguous(), random(8192, 8192)),
    "fft": fft,
}
