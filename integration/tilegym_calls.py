"""Small calls of the rest of tilegym, with ragged shapes where they are allowed. The results are not looked at."""

from collections.abc import Callable
from typing import Any

import torch
from tilegym import ops
from tilegym.suites import liger, unsloth
from tilegym.suites.flashinfer import ops as flashinfer
from torch import Tensor

F32, F8 = torch.float32, torch.float8_e4m3fn


def r(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def f(*shape: int) -> Tensor:
    return r(*shape, dtype=F32)


def ints(*values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cuda")


def below(limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(limit, shape, dtype=dtype, device="cuda")


def trained(function: Callable, *args: Any, **options: Any) -> None:
    """A forward pass and a backward one."""
    leaves = [a.requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    result = function(*(a.clone() if torch.is_tensor(a) else a for a in leaves), **options)
    results = [each for each in (result if isinstance(result, tuple) else [result]) if each is not None]
    results = [each for each in results if each.requires_grad]
    torch.autograd.backward(results, [torch.randn_like(each) for each in results])


def qkv(length: int = 200, d: int = 64) -> list[Tensor]:
    return [r(2, 2, length, d) for _ in range(3)]


def delta_rule(length: int) -> list[Tensor]:
    return [*(r(1, length, 2, 64) / 8 for _ in range(3)), -f(1, length, 2).abs(), r(1, length, 2).sigmoid()]


def mamba() -> list[Tensor]:
    x, b, c = (r(1, 128, 4, 64) / 4 for _ in range(3))
    return [x, -f(4).abs(), b, c, f(4), r(1, 128, 4).sigmoid(), f(1, 4, 64, 64)]


def expert_gradient() -> None:
    outputs = r(80, 256), torch.zeros(80, device="cuda"), None, None, r(80, 128)
    routing = f(80), ints(0, 30, 80), below(40, 80, dtype=torch.int32), ints(*range(80))
    ops.moe_actgrad_bwd(r(40, 128), r(80, 256), r(2, 128, 128), *outputs, *routing, "swiglu")


def paged() -> tuple[Tensor, Tensor]:
    """The lengths and the pages of two sequences."""
    return ints(250, 70), ints([3, 0, 7, 5], [1, 6, 2, 4])


def prefill(function: Callable, *cache: int) -> None:
    lengths, pages = paged()
    arrays = r(320, 4, 128), r(*cache, 2, 128), r(*cache, 2, 128)
    function(*arrays, lengths, lengths, ints(0, 250), pages, 0.1, 1.0, 2, 250)


def logs(rows: int = 6, width: int = 1000) -> Tensor:
    return f(rows, width).log_softmax(-1)


CALLS: dict[str, Callable[[], Any]] = {
    "ops.attention_ragged": lambda: trained(ops.cutile.attention.tile_fmha_with_backward, *qkv()),
    "ops.attention_bias": lambda: ops.fmha_variant(*qkv(), bias_type="matrix", bias=r(2, 2, 200, 200)),
    "ops.attention_variant": lambda: ops.fmha_variant(
        *qkv(), window_size=50, q_lens=ints(90, 200), kv_lens=ints(90, 200)
    ),
    "ops.attention_varlen": lambda: ops.fmha_varlen(*qkv(), q_lens=ints(90, 200), kv_lens=ints(130, 200)),
    "ops.attention_sink_decode": lambda: ops.attention_sink_decode(
        r(2, 1, 2, 8, 64), r(2, 300, 2, 64), r(2, 300, 2, 64), r(16), start_q=ints(299)
    ),
    "ops.sparse_mla": lambda: ops.sparse_mla(
        r(1, 16, 4, 128), r(1, 1, 256, 128), r(1, 1, 256, 128), below(4, 1, 4, 1, 128, dtype=torch.int32),
        r(1, 16, 4, 64), r(1, 1, 256, 64),
    ),
    "ops.recurrent_delta_rule": lambda: ops.recurrent_gated_delta_rule(*delta_rule(5), None, True, True),
    "ops.recurrent_delta_step": lambda: ops.recurrent_gated_delta_rule(*delta_rule(1), f(1, 2, 64, 64), True),
    "ops.chunk_delta_rule": lambda: ops.chunk_gated_delta_rule(*delta_rule(150), 64, None, True, True),
    "ops.mamba2": lambda: ops.mamba2_chunk_forward(*mamba()),
    "ops.mamba2_backward": lambda: ops.mamba2_chunk_backward(*mamba(), r(1, 128, 4, 64), f(1, 4, 64, 64)),
    "ops.moe_gradient": expert_gradient,
    "ops.mhc_gemm": lambda: ops.mhc_gemm_rms_scale(r(70, 1024), r(1024, 24), 4, 0.8, 1.1, 0.9, r(24)),
    "ops.mhc_residual": lambda: ops.mhc_apply_residual(r(5, 4 * 256), r(5, 256), f(5, 24), 4),
    "ops.mhc_sinkhorn": lambda: ops.mhc_sinkhorn(f(5, 24), 4),
    "ops.nvfp4": lambda: ops.nvfp4_quantize(r(128, 256)),
    "ops.dropout": lambda: ops.dropout(r(5000), 7, 0.3),
    "ops.layer_norm": lambda: ops.layer_norm(r(6, 300), 1, 2, r(300), r(300), 1e-5),
    "ops.rms_norm_cached": lambda: ops.rms_norm(r(6, 300), None, r(300), 1e-6, mode="multi_wave_cached"),
    "ops.softmax_tma": lambda: ops.softmax(r(6, 1000), use_tma=True),
    "ops.relu": lambda: ops.activation.relu(r(6, 300)),
    "ops.gelu": lambda: ops.activation.gelu(r(6, 300)),
    "ops.geglu": lambda: trained(ops.activation.geglu, r(6, 600)),
    "ops.silu_and_mul": lambda: trained(ops.silu_and_mul, r(6, 600)),
    "ops.matmul_tf32": lambda: ops.matmul(f(200, 100), f(100, 136)),
    "ops.bmm_plain": lambda: ops.bmm(r(2, 200, 96), r(2, 96, 136), static_persistent=False),
    "liger.jsd": lambda: trained(lambda x: liger.jsd(x, logs()), logs()),
    "liger.kl_div": lambda: trained(lambda x: liger.kl_div(x, logs().exp()), logs()),
    "liger.tvd": lambda: trained(lambda x: liger.tvd(x, logs().exp()), logs().exp()),
    "liger.cross_entropy": lambda: trained(liger.cross_entropy, r(6, 5000), below(5000, 6), -100, 0.1, softcap=30.0),
    "liger.grpo": lambda: trained(lambda x: liger.grpo_loss(x, None, None, below(512, 2, 3), f(2))[0], r(2, 4, 512)),
    "liger.poly_norm": lambda: trained(liger.poly_norm, r(6, 1000), r(3), r(1)),
    "liger.rms_norm": lambda: trained(liger.rms_norm, r(6, 1000), r(1000), 1e-6),
    "liger.add_rms_norm": lambda: trained(liger.fused_add_rms_norm, r(6, 1000), r(6, 1000), r(1000)),
    "liger.modulated_rms_norm": lambda: trained(liger.modulated_rms_norm, r(6, 1000), r(1000), r(1000), r(1000)),
    "liger.layer_norm": lambda: trained(liger.layer_norm, r(6, 1000), r(1000), r(1000)),
    "liger.group_norm": lambda: trained(liger.group_norm, r(2, 8, 100), 8, 2, r(8), r(8)),
    "liger.dyt": lambda: trained(liger.dyt, r(6, 1000), r(1), r(1000), r(1000)),
    "liger.geglu": lambda: trained(liger.geglu, r(6, 1000), r(6, 1000)),
    "liger.swiglu": lambda: trained(liger.swiglu, r(6, 1000), r(6, 1000)),
    "liger.relu_squared": lambda: trained(liger.relu_squared, r(6, 1000)),
    "liger.softmax": lambda: trained(liger.softmax, r(6, 1000)),
    "liger.softmax_long": lambda: trained(liger.softmax, r(2, 70000)),
    "liger.sparsemax": lambda: trained(liger.sparsemax, f(6, 1000)),
    "liger.rope": lambda: liger.rope(r(2, 6, 5, 64), r(2, 2, 5, 64), r(1, 5, 64), r(1, 5, 64)),
    "liger.llama4_rope": lambda: trained(lambda *x: liger.llama4_rope(*x, f(5, 64)), r(2, 5, 6, 64), r(2, 5, 2, 64)),
    "liger.mrope": lambda: liger.qwen2vl_mrope(
        r(2, 6, 5, 64), r(2, 2, 5, 64), r(3, 2, 5, 64), r(3, 2, 5, 64), [8, 12, 12]
    ),
    "liger.neighbourhood": lambda: trained(liger.fused_neighborhood_attention, *qkv(100)),
    "liger.multi_token": lambda: trained(liger.multi_token_attention, f(1, 2, 40, 40), f(2, 2, 3, 3), None, 1, 1),
    "unsloth.swiglu": lambda: (unsloth.swiglu_fg(*r(2, 2, 3, 300)), unsloth.swiglu_bwd(*r(3, 6, 300))),
    "unsloth.geglu": lambda: (
        unsloth.geglu_exact_forward(*r(2, 2, 3, 300)), unsloth.geglu_exact_backward(*r(3, 6, 300))
    ),
    "unsloth.geglu_tanh": lambda: (
        unsloth.geglu_approx_forward(*r(2, 2, 3, 300)), unsloth.geglu_approx_backward(*r(3, 6, 300))
    ),
    "unsloth.rms_norm": lambda: trained(unsloth.rms_layernorm, r(2, 3, 1000), r(1000)),
    "unsloth.layer_norm": lambda: trained(unsloth.layernorm, r(2, 3, 1000), r(1000), r(1000)),
    "unsloth.dequantise": lambda: unsloth.weight_dequant(r(200, 256, dtype=F8), f(2, 2)),
    "unsloth.quantise": lambda: unsloth.act_quant(r(6, 256)),
    "unsloth.fp8_matmul": lambda: unsloth.w8a8_block_fp8_matmul(
        r(70, 256, dtype=F8), r(256, 256, dtype=F8), f(70, 2), f(2, 2), [128, 128]
    ),
    "unsloth.rope": lambda: unsloth.rope_embedding(r(2, 5, 6, 64), r(5, 32), r(5, 32)),
    "unsloth.rope_qk": lambda: unsloth.rope_embedding_qk(r(2, 6, 5, 64), r(2, 2, 5, 64), r(5, 32), r(5, 32)),
    "unsloth.cross_entropy": lambda: trained(unsloth.cross_entropy_loss, r(1, 3, 5000), below(5000, 1, 3)),
    "unsloth.cross_entropy_long": lambda: trained(unsloth.cross_entropy_loss, r(1, 2, 70000), below(70000, 1, 2)),
    "unsloth.grouped_gemm": lambda: trained(unsloth.grouped_gemm, r(200, 128), r(2, 128, 128), ints(70, 130), 1),
    "flashinfer.gemm": lambda: flashinfer.gemm_alpha_beta(r(200, 96), r(136, 96), r(200, 136), alpha=2.0, beta=0.5),
    "flashinfer.masked_bmm": lambda: flashinfer.masked_bmm(r(2, 200, 128), r(2, 128, 128), ints(70, 200)),
    "flashinfer.ragged_bmm": lambda: flashinfer.ragged_bmm(r(384, 128), r(2, 128, 128), ints(0, 128, 384), 256),
    "flashinfer.scaled_bmm": lambda: flashinfer.ragged_block_scaled_bmm(
        r(384, 256, dtype=F8), r(2, 128, 256, dtype=F8), f(384, 2), f(2, 1, 2), ints(0, 128, 384), 256
    ),
    "flashinfer.rope_fp8": lambda: flashinfer.rope_quantize_fp8(
        r(5, 8, 64), r(5, 64), r(5, 8, 512), r(5, 512), f(20, 64), below(20, 5, dtype=torch.int32), is_neox=False
    ),
    "flashinfer.quantise": lambda: flashinfer.per_token_group_quant_8bit(r(6, 512), 128),
    "flashinfer.quantise_columns": lambda: flashinfer.per_token_group_quant_8bit(
        r(6, 512), 128, column_major_scales=True
    ),
    "flashinfer.decode": lambda: flashinfer.decode_attention_kv_paged(
        r(2, 16, 128), r(8, 64, 2, 128), r(8, 64, 2, 128), *paged(), 0.1, 1.0, 250
    ),
    "flashinfer.decode_split": lambda: flashinfer.decode_attention_kv_paged(
        r(2, 16, 128), r(8, 64, 2, 128), r(8, 64, 2, 128), *paged(), 0.1, 1.0, 250, force_split_kv=True
    ),
    "flashinfer.decode_mla": lambda: flashinfer.decode_mla_kv_paged(
        r(2, 32, 512), r(2, 32, 64), r(8, 64, 512), r(8, 64, 64), *paged(), 0.05, 1.0, 250
    ),
    "flashinfer.prefill_paged": lambda: prefill(flashinfer.prefill_attention_kv_paged, 8, 64),
    "flashinfer.prefill_ragged": lambda: prefill(flashinfer.prefill_attention_kv_ragged, 320),
}  # fmt: skip
