"""Operations of tilegym at the shapes of real models, each with its meaning in plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Case:
    call: Callable[[], Any]
    reference: Callable[[], Any]
    tolerance: float = 1e-2  # on norm(result - reference) / norm(reference), for each tensor


@dataclass
class Maker:
    """Makes the inputs. With `tiny` sizes the cases run on a CPU; `blank` tensors hold no data."""

    ops: Any
    device: str
    tiny: bool = False
    blank: bool = False

    def size(self, model: Any, tiny: Any) -> Any:
        return tiny if self.tiny else model

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1) -> Tensor:
        if self.blank:
            return torch.empty(shape, dtype=dtype)
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype)

    def positions(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)

    def causal(self, length: int, window: float = math.inf) -> Tensor:
        """Each position sees itself and those before it, `window` in all."""
        distance = self.positions(length)[:, None] - self.positions(length)
        return (distance >= 0) & (distance < window)

    def qkv(self, batch: int, heads: int, groups: int, queries: int, keys: int, d: int, **options: Any) -> list:
        shapes = (batch, heads, queries, d), (batch, groups, keys, d), (batch, groups, keys, d)
        return [self.random(*shape, **options) for shape in shapes]


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Any = None, cap: float = 0, sinks: Any = None) -> Tensor:
    """Attention in float32 over [batch, head, position, feature], one head of keys at a time."""
    results, share = [], q.shape[1] // k.shape[1]
    for group in range(k.shape[1]):
        heads = slice(group * share, (group + 1) * share)
        scores = torch.einsum("bhqd,bkd->bhqk", q[:, heads].float(), k[:, group].float()) / q.shape[-1] ** 0.5
        if cap:
            scores = cap * torch.tanh(scores / cap)
        if visible is not None:
            scores = scores.masked_fill(~visible, -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[heads, None, None].float())
        results.append(torch.einsum("bhqk,bkd->bhqd", (scores - total).exp(), v[:, group].float()))
    return torch.cat(results, 1)


def in_float32(function: Callable, *inputs: Tensor) -> Callable[[], Any]:
    return lambda: function(*(x.float() for x in inputs))


def trained(ours: Callable, plain: Callable, inputs: Sequence[Tensor], upstream: Tensor) -> Case:
    """A forward and a backward pass."""

    def gradients(function: Callable, *values: Tensor) -> tuple[Tensor, ...]:
        leaves = [value.detach().requires_grad_() for value in values]
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, upstream.to(result.dtype))

    return Case(partial(gradients, ours, *inputs), in_float32(partial(gradients, plain), *inputs), 2e-2)


# ---- Attention


def attention(m: Maker, causal: bool, d: int) -> Case:
    batch, heads, groups, length = m.size((2, 32, 8, 4096), (1, 2, 1, 256))
    q, k, v = m.qkv(batch, heads, groups, length, length, d)
    return Case(
        lambda: m.ops.fmha(q, k, v, is_causal=causal),
        lambda: attend(q, k, v, m.causal(length) | (not causal)),
    )


def attention_backward(m: Maker) -> Case:
    batch, heads, groups, length = m.size((2, 32, 8, 2048), (1, 2, 1, 256))
    inputs = m.qkv(batch, heads, groups, length, length, 128)
    plain = partial(attend, visible=m.causal(length))
    return trained(m.ops.cutile.attention.tile_fmha_with_backward, plain, inputs, m.random(*inputs[0].shape))


def attention_soft_cap(m: Maker) -> Case:
    batch, heads, groups, length, window = m.size((2, 32, 16, 4096, 1024), (1, 2, 1, 256, 128))
    q, k, v = m.qkv(batch, heads, groups, length, length, 128)
    return Case(
        lambda: m.ops.gemma_attention(q, k, v, window_size=window, soft_cap=50.0),
        lambda: attend(q, k, v, m.causal(length, window + 1), cap=50),
    )


def attention_window(m: Maker) -> Case:
    batch, heads, length, window = m.size((2, 32, 4096, 1024), (1, 2, 256, 128))
    q, k, v = m.qkv(batch, heads, heads, length, length, 128, dtype=torch.float16)
    return Case(lambda: m.ops.swa_attention(q, k, v, window), lambda: attend(q, k, v, m.causal(length, window)))


def attention_sink(m: Maker) -> Case:
    groups, share, length = m.size((8, 8, 4096), (1, 2, 256))
    q, k, v = (
        m.random(1, length, groups, share, 64),
        m.random(1, length, groups, 64),
        m.random(1, length, groups, 64),
    )
    sinks, start = m.random(groups * share), torch.zeros(1, dtype=torch.int32, device=m.device)

    def reference() -> Tensor:
        by_head = (x.transpose(1, 2) for x in (q.flatten(2, 3), k, v))
        return attend(*by_head, m.causal(length), sinks=sinks).transpose(1, 2).flatten(2)  # type: ignore

    return Case(lambda: m.ops.attention_sink(q, k, v, sinks, 0.125, None, start), reference)


def decode(m: Maker, batch: int, length: int) -> Case:
    batch, groups, length = m.size((batch, 8, length), (2, 2, 300))
    q, k, v = m.qkv(batch, 4 * groups, groups, 1, length, 128)
    return Case(lambda: m.ops.fmha_decode(q, k, v, 128**-0.5), lambda: attend(q, k, v))


def decode_soft_cap(m: Maker) -> Case:
    batch, groups, length = m.size((8, 16, 8192), (1, 2, 256))
    q, k, v = m.qkv(batch, 2 * groups, groups, 1, length, 128)
    return Case(lambda: m.ops.gemma_attention_decode(q, k, v, soft_cap=50.0), lambda: attend(q, k, v, cap=50))


def mla_prefill(m: Maker) -> Case:
    heads, length = m.size((32, 4096), (2, 256))
    q, k, v = m.qkv(1, heads, heads, length, length, 128)
    q_rotary, k_rotary = m.random(1, heads, length, 64), m.random(1, 1, length, 64)
    return Case(
        lambda: m.ops.mla(q, k, v, q_rotary, k_rotary, True, None),
        lambda: attend(
            torch.cat([q, q_rotary], -1),
            torch.cat([k, k_rotary.expand_as(q_rotary)], -1),
            v,
            m.causal(length),
        ),
    )


def mla_decode(m: Maker, split: bool) -> Case:
    batch, heads, length = m.size((8, 16, 16384) if split else (32, 128, 4096), (1, 16, 256))
    q, q_rotary = m.random(batch, heads, 512), m.random(batch, heads, 64)
    latent, k_rotary = m.random(batch, length, 512), m.random(batch, length, 64)
    inputs = q, q_rotary, latent, k_rotary, None

    def reference() -> Tensor:
        queries, keys = torch.cat([q, q_rotary], -1), torch.cat([latent, k_rotary], -1)
        return attend(queries[:, :, None], keys[:, None], latent[:, None])[:, :, 0]

    return Case(lambda: m.ops.mla_decoding_split_kv(*inputs) if split else m.ops.mla_decoding(*inputs)[0], reference)


# ---- Matrix products


def matmul(m: Maker, persistent: bool) -> Case:
    rows, columns, depth = m.size((4096, 14336, 4096), (256, 256, 128))
    a, b = m.random(rows, depth), m.random(depth, columns)
    return Case(lambda: m.ops.matmul(a, b, static_persistent=persistent), in_float32(torch.mm, a, b))


def bmm(m: Maker) -> Case:
    batch, side = m.size((16, 2048), (2, 128))
    a, b = m.random(batch, side, side), m.random(batch, side, side)
    return Case(lambda: m.ops.bmm(a, b), in_float32(torch.bmm, a, b))


def group_gemm(m: Maker) -> Case:
    rows, side = m.size(((512, 1024, 2048, 4096), 4096), ((128, 256), 128))
    left, right = [m.random(n, side) for n in rows], [m.random(side, side) for _ in rows]
    return Case(lambda: m.ops.group_gemm(left, right), lambda: [a.float() @ b.float() for a, b in zip(left, right)])


def matmul_fp8_blocks(m: Maker) -> Case:
    rows, columns, depth = m.size((4096, 7168, 2048), (128, 128, 256))
    a, b = (m.random(n, depth, dtype=torch.float8_e4m3fn) for n in (rows, columns))
    a_scale, b_scale = (m.random(n, depth // 128, dtype=torch.float32) for n in (rows, columns // 128))

    def reference() -> Tensor:
        wide = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a.float() * a_scale.repeat_interleave(128, 1)) @ (b.float() * wide).T

    return Case(lambda: m.ops.w8a8_block_fp8_matmul(a, b, a_scale, b_scale, output_dtype=torch.bfloat16), reference)


def gated_mlp(m: Maker) -> Case:
    tokens, width, hidden = m.size((2048, 4096, 14336), (128, 128, 256))
    gate, up = (m.random(hidden, width, scale=width**-0.5) for _ in range(2))
    inputs = m.random(tokens, width), gate, up, m.random(width, hidden)
    reference = in_float32(lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T, *inputs)
    return Case(lambda: m.ops.linear_gluact_linear(*inputs), reference)


def moe(m: Maker) -> Case:
    tokens, width, hidden, experts, chosen = m.size((4096, 2048, 1408, 64, 6), (64, 128, 64, 4, 2))
    x, down = m.random(tokens, width), m.random(experts, width, hidden)
    up = m.random(experts, 2 * hidden, width, scale=width**-0.5)
    weights, ids = torch.rand(tokens, experts, device=m.device).topk(chosen)

    def reference() -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(experts):
            token, rank = torch.where(ids == expert)
            gate, linear = (x[token].float() @ up[expert].float().T).chunk(2, -1)
            out[token] += weights[token, rank, None] * ((F.silu(gate) * linear) @ down[expert].float().T)
        return out

    return Case(lambda: m.ops.fused_moe(x, up, down, weights, ids), reference)


def cross_entropy(m: Maker) -> Case:
    tokens, width, vocabulary = m.size((4096, 768, 50304), (8, 64, 5000))
    x, weight = m.random(tokens, width), m.random(vocabulary, width, scale=width**-0.5)
    target = torch.randint(vocabulary, (tokens,), device=m.device)
    reference = in_float32(lambda x, weight: F.cross_entropy(x @ weight.T, target), x, weight)
    return Case(lambda: m.ops.fused_linear_cross_entropy(x, weight, target), reference, 2e-3)


# ---- Rows and elements


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm(m: Maker, mode: str) -> Case:
    rows, width = m.size((16384, 4096), (8, 256))
    x, weight = m.random(rows, width), m.random(width)
    return Case(lambda: m.ops.rms_norm(x, None, weight, 1e-6, mode=mode), in_float32(plain_rms_norm, x, weight))


def rms_norm_backward(m: Maker) -> Case:
    rows, width = m.size((16384, 4096), (8, 256))
    inputs = m.random(rows, width), m.random(width)
    return trained(lambda x, w: m.ops.rms_norm(x, None, w, 1e-6), plain_rms_norm, inputs, m.random(rows, width))


def layer_norm(m: Maker, persistent: bool) -> Case:
    rows, width = m.size((16384, 5120), (8, 320))
    x, weight, bias = m.random(rows, width), m.random(width), m.random(width)
    inputs = x, (width,), weight, bias, 1e-5
    return Case(
        lambda: m.ops.persistent_layer_norm(*inputs)[0] if persistent else m.ops.layer_norm_legacy(*inputs),
        in_float32(lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias), x, weight, bias),
    )


def softmax(m: Maker, width: int, **variant: bool) -> Case:
    x = m.random(*m.size((2**26 // width, width), (4, 300)))
    return Case(lambda: m.ops.softmax(x, **variant), in_float32(lambda x: x.softmax(-1), x))


def rope(m: Maker) -> Case:
    batch, length = m.size((4, 4096), (1, 4))
    q, k, _ = m.qkv(batch, 32, 8, length, length, 128)
    angles = (m.positions(length)[:, None] * 1e4 ** (-m.positions(64) / 64)).repeat(1, 1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rotated(x: Tensor) -> Tensor:
        return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin

    return Case(lambda: m.ops.apply_rope_base(q, k, cos, sin), in_float32(lambda *x: [*map(rotated, x)], q, k))


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu(m: Maker, backward: bool) -> Case:
    gate, up, upstream = (m.random(*m.size((4096, 14336), (4, 448))) for _ in range(3))
    if backward:
        return trained(m.ops.get_swiglu(), plain_swiglu, (gate, up), upstream)
    return Case(lambda: m.ops.get_swiglu()(gate, up), in_float32(plain_swiglu, gate, up))


def unary(m: Maker, name: str, plain: Callable, **options: Any) -> Case:
    x = m.random(*m.size((8192, 8192), (8, 256)))
    return Case(lambda: attrgetter(name)(m.ops)(x, **options), in_float32(plain, x))


def plain_geglu(x: Tensor) -> Tensor:
    linear, gate = x.chunk(2, -1)
    return linear * F.gelu(gate, approximate="tanh")


CASES: dict[str, Callable[[Maker], Case]] = {
    "attention_backward": attention_backward,
    "attention_causal": partial(attention, causal=True, d=128),
    "attention_d64": partial(attention, causal=False, d=64),
    "attention_soft_cap": attention_soft_cap,
    "attention_window": attention_window,
    "attention_sink": attention_sink,
    "mla_prefill": mla_prefill,
    "mla_decode": partial(mla_decode, split=False),
    "mla_decode_split": partial(mla_decode, split=True),
    "decode_batch": partial(decode, batch=16, length=4096),
    "decode_long": partial(decode, batch=1, length=65536),
    "decode_soft_cap": decode_soft_cap,
    "moe": moe,
    "matmul": partial(matmul, persistent=False),
    "matmul_persistent": partial(matmul, persistent=True),
    "matmul_fp8_blocks": matmul_fp8_blocks,
    "bmm": bmm,
    "group_gemm": group_gemm,
    "gated_mlp": gated_mlp,
    "cross_entropy": cross_entropy,
    "rms_norm_persistent": partial(rms_norm, mode="static_persistent"),
    "rms_norm_gather": partial(rms_norm, mode="multi_wave_reload"),
    "rms_norm_backward": rms_norm_backward,
    "layer_norm": partial(layer_norm, persistent=False),
    "layer_norm_persistent": partial(layer_norm, persistent=True),
    "softmax": partial(softmax, width=4096),
    "softmax_chunked": partial(softmax, width=32768, use_chunked=True),
    "rope": rope,
    "swiglu": partial(swiglu, backward=False),
    "swiglu_backward": partial(swiglu, backward=True),
    "silu_and_mul": partial(unary, name="silu_and_mul", plain=lambda x: plain_swiglu(*x.chunk(2, -1))),
    "geglu": partial(unary, name="activation.geglu", plain=plain_geglu, approximate="tanh"),
    "gelu": partial(unary, name="activation.gelu", plain=partial(F.gelu, approximate="tanh"), approximate="tanh"),
    "transpose": partial(unary, name="transpose", plain=torch.t),
}
