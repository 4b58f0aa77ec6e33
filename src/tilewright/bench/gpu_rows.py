"""The workloads on a GPU: their inputs, the work done, and the configurations that each entrant tries."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.bench.inputs import multiprocessors, random
from tilewright.bench.row import Candidates, Config, Row, cdiv, moved


def in_triton(name: str, *args: Any) -> Candidates:
    """Nothing, unless Triton is installed and the GPU has the TMA that its kernels here use."""
    if importlib.util.find_spec("triton") and torch.cuda.get_device_capability() >= (9, 0):
        yield from getattr(importlib.import_module("tilewright.bench.triton_kernels"), name)(*args)


def add() -> Row:
    x, y, out = (random(2**27, dtype=torch.float32) for _ in range(3))
    configs = [Config("add", (x.numel() // t,), (x, y, out), (t,), {}) for t in (1024, 4096)]
    return Row(
        out,
        x + y,
        0,
        *moved(x, y, out),
        configs,
        {"torch": lambda: torch.add(x, y, out=out)},
        in_triton("add", x, y, out),
    )


def bias_gelu() -> Row:
    x, bias, out = random(16384, 8192), random(8192), random(16384, 8192)
    configs = [
        Config("bias_gelu", (8192 // tn, 16384 // tm), (x, bias, out), (tm, tn), {})
        for tm, tn in ((1, 2048), (4, 1024), (32, 128))
    ]
    return Row(
        out,
        F.gelu(x.float() + bias.float(), approximate="tanh"),
        4e-3,
        *moved(x, out),
        configs,
        {"torch": lambda: F.gelu(x + bias, approximate="tanh")},
    )


def row_configs(kernel: str, arrays: tuple) -> list[Config]:
    rows, cols = arrays[0].shape
    width = 1 << (cols - 1).bit_length()
    tried: list[tuple[int, dict]] = [(1, {}), (1, {"occupancy": 2}), (1, {"num_worker_warps": 8})]
    tried += [(1, {"occupancy": 8}), (2, {})] if width <= 8192 else [(1, {"num_worker_warps": 16})]
    return [Config(kernel, (cdiv(rows, tm),), arrays, (tm, width), hints) for tm, hints in tried]


def softmax(rows: int, cols: int) -> Row:
    x, out = random(rows, cols), random(rows, cols)
    return Row(
        out,
        x.float().softmax(1),
        4e-3,
        *moved(x, out),
        row_configs("softmax", (x, out)),
        {"torch": lambda: x.softmax(1)},
        in_triton("softmax", x, out),
    )


def rms_norm() -> Row:
    x, weight, out = random(32768, 5120), random(5120), random(32768, 5120)
    return Row(
        out,
        F.rms_norm(x.float(), (5120,), weight.float(), 1e-5),
        4e-3,
        *moved(x, out),
        row_configs("rms_norm", (x, weight, out, 1e-5)),
        {"torch": lambda: F.rms_norm(x, (5120,), weight, 1e-5)},
        in_triton("rms_norm", x, weight, out, 1e-5),
    )


def transpose() -> Row:
    x, out = random(16384, 8192), random(8192, 16384)
    configs = [
        Config("transpose", (16384 // tm, 8192 // tn), (x, out), (tm, tn), {})
        for tm, tn in ((64, 64), (128, 64), (128, 128))
    ]
    return Row(out, x.T, 0, *moved(x, out), configs, {"torch": lambda: out.copy_(x.T)})


def row_cumsum() -> Row:
    x, out = (random(16384, 4096, dtype=torch.float32) for _ in range(2))
    return Row(
        out,
        x.double().cumsum(1),
        1e-5,
        *moved(x, out),
        row_configs("row_cumsum", (x, out)),
        {"torch": lambda: torch.cumsum(x, 1, out=out)},
    )


def embedding() -> Row:
    table, out = random(131072, 4096), random(32768, 4096)
    ids = torch.randperm(131072, device="cuda", dtype=torch.int32)[:32768]
    configs = [
        Config("embedding", (32768 // tm, 4096 // tn), (table, ids, out), (tm, tn), {})
        for tm, tn in ((1, 4096), (4, 1024), (16, 256))
    ]
    return Row(
        out, table[ids], 0, *moved(out, out), configs, {"torch": lambda: torch.index_select(table, 0, ids, out=out)}
    )


def matmul(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> Row:
    a, size = random(m, k, dtype=dtype), dtype.itemsize
    b = random(k, n, dtype=dtype) if size in (2, 8) else random(n, k, dtype=dtype).T
    out = random(m, n, dtype=torch.bfloat16 if size == 1 else dtype)
    tk, configs = 128 // size, []
    tried = [
        (128, 256, {}),
        (128, 256, {"num_ctas": 2}),
        (256, 256, {"num_ctas": 2}),
        (128, 128, {}),
        (128, 128, {"occupancy": 2}),
        (64, 128, {}),
    ]
    if size == 8:
        tried = [(128, 128, {}), (128, 64, {}), (64, 64, {}), (64, 64, {"occupancy": 2})]
    for tm, tn, hints in tried:
        tiles = cdiv(m, tm) * cdiv(n, tn)
        resident = multiprocessors() // hints.get("num_ctas", 1) * hints.get("occupancy", 1)
        for kernel, blocks in (("matmul", tiles), ("persistent_matmul", min(tiles, resident))):
            configs.append(Config(kernel, (blocks,), (a, b, out), (tm, tn, tk), hints))
    one = torch.ones((), device="cuda")
    cublas = (
        partial(torch.mm, a, b, out=out)
        if size > 1
        else partial(torch._scaled_mm, a, b, one, one, out_dtype=out.dtype, use_fast_accum=True)
    )
    return Row(
        out,
        a.double() @ b.double(),
        {1: 2e-2, 2: 4e-3, 4: 2e-3, 8: 1e-12}[size],
        "TFLOP/s",
        2 * m * n * k / 1e12,
        configs,
        {"cuBLAS": cublas},
        in_triton("matmul", a, b, out, multiprocessors()) if size < 8 else (),
    )


def gated_matmul() -> Row:
    m, n, k = 4096, 14336, 4096
    x, gate, up, out = random(m, k) / 64, random(k, n), random(k, n), random(m, n)
    tried = [
        (128, 128, {}),
        (128, 128, {"num_ctas": 2}),
        (256, 128, {"num_ctas": 2}),
        (128, 64, {}),
        (128, 64, {"occupancy": 2}),
    ]
    configs = [
        Config("gated_matmul", (m // tm * (n // tn),), (x, gate, up, out), (tm, tn, 64), hints)
        for tm, tn, hints in tried
    ]
    expected = F.silu(x.double() @ gate.double()) * (x.double() @ up.double())
    return Row(
        out, expected, 4e-3, "TFLOP/s", 4 * m * n * k / 1e12, configs, {"cuBLAS": lambda: F.silu(x @ gate) * (x @ up)}
    )


def attention(length: int, d: int, causal: bool) -> Row:
    batch, heads, scale = 16384 // length, 2048 // d, d**-0.5
    q, k, v, out = (random(batch, heads, length, d) for _ in range(4))
    tried = [
        (128, 128, {}),
        (128, 128, {"occupancy": 2}),
        (128, 64, {}),
        (128, 64, {"occupancy": 2}),
        (64, 64, {"occupancy": 2}),
        (64, 128, {"occupancy": 2}),
        (256, 64, {}),
        (256, 128, {}),
    ]
    configs = [
        Config("attention", (length // tm, heads, batch), (q, k, v, out, scale), (d, tm, tn, causal), hints)
        for tm, tn, hints in tried
    ]

    def sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    expected = sdpa(SDPBackend.EFFICIENT_ATTENTION, q.float(), k.float(), v.float())
    work = 4 * batch * heads * length**2 * d / (2 if causal else 1) / 1e12
    library = {
        "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v),
        "FlashAttention-2": partial(sdpa, SDPBackend.FLASH_ATTENTION, q, k, v),
    }
    return Row(
        out, expected, 6e-3, "TFLOP/s", work, configs, library, in_triton("attention", q, k, v, out, scale, causal)
    )


ROWS: dict[str, Callable[[], Row]] = {
    "add": add,
    "bias_gelu": bias_gelu,
    "softmax_4k": partial(softmax, 32768, 4096),
    "softmax_32k": partial(softmax, 4096, 32000),
    "softmax_odd": partial(softmax, 65536, 1531),
    "rms_norm": rms_norm,
    "transpose": transpose,
    "row_cumsum": row_cumsum,
    "embedding": embedding,
    "matmul_4k": partial(matmul, 4096, 4096, 4096),
    "matmul_8k": partial(matmul, 8192, 8192, 8192),
    "matmul_ragged": partial(matmul, 5000, 3000, 4104),
    "matmul_skinny": partial(matmul, 128, 14336, 4096),
    "matmul_fp8": partial(matmul, 8192, 8192, 8192, torch.float8_e4m3fn),
    "matmul_tf32": partial(matmul, 4096, 4096, 4096, torch.float32),
    "matmul_fp64": partial(matmul, 4096, 4096, 4096, torch.float64),
    "gated_matmul": gated_matmul,
    "attention_d128": partial(attention, 8192, 128, False),
    "attention_causal": partial(attention, 8192, 128, True),
    "attention_d64": partial(attention, 2048, 64, True),
}
