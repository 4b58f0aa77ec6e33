"""The workloads on a CPU: the same kernels in float32, beside NumPy's BLAS and PyTorch.

Fresh memory costs PyTorch more than these operations do, so it also gets to write into the output.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from tilewright.backends.cpu import machine, threads
from tilewright.bench import blas
from tilewright.bench.row import Config, Row, moved


def matmul() -> Row:
    n = 2048
    a, b, out = (torch.randn(n, n) for _ in range(3))
    sides = (128, 128, 128), (256, 256, 64), (256, 256, 128), (256, 256, 256), (512, 256, 128)
    configs = [Config("matmul", (n // tm * (n // tn),), (a, b, out), (tm, tn, tk)) for tm, tn, tk in sides]
    library: dict[str, Callable[[], object]] = {"NumPy": blas.Product(n, threads.wanted())}
    if machine.host().has("avx512vl"):
        library["NumPy, AVX-512"] = blas.Product(n, threads.wanted(), "SkylakeX")
    return Row(out, a.double() @ b.double(), 2e-3, "GFLOP/s", 2 * n**3 / 1e9, configs, library)


def softmax() -> Row:
    x, out = torch.randn(4096, 4096), torch.empty(4096, 4096)
    configs = [Config("softmax", (4096 // tm,), (x, out), (tm, 4096)) for tm in (1, 4)]
    library = {"torch": lambda: torch.softmax(x, 1, out=out)}
    return Row(out, x.double().softmax(1), 1e-5, *moved(x, out), configs, library)


def rms_norm() -> Row:
    x, weight, out = torch.randn(4096, 4096), torch.randn(4096), torch.empty(4096, 4096)
    configs = [Config("rms_norm", (4096 // tm,), (x, weight, out, 1e-5), (tm, 4096)) for tm in (1, 4)]

    def in_place() -> torch.Tensor:
        scale = torch.rsqrt(torch.linalg.vector_norm(x, dim=1, keepdim=True) ** 2 / 4096 + 1e-5)
        return torch.mul(x, scale, out=out).mul_(weight)

    library = {"torch": lambda: F.rms_norm(x, (4096,), weight, 1e-5), "torch, in place": in_place}
    expected = F.rms_norm(x.double(), (4096,), weight.double(), 1e-5)
    return Row(out, expected, 1e-5, *moved(x, out), configs, library)


def bias_gelu() -> Row:
    x, bias, out = torch.randn(4096, 4096), torch.randn(4096), torch.empty(4096, 4096)
    sides = (1, 4096), (4, 1024)
    configs = [Config("bias_gelu", (4096 // tn, 4096 // tm), (x, bias, out), (tm, tn)) for tm, tn in sides]
    library = {
        "torch": lambda: F.gelu(x + bias, approximate="tanh"),
        "torch, in place": lambda: torch.ops.aten.gelu_(torch.add(x, bias, out=out), approximate="tanh"),
    }
    return Row(out, F.gelu(x.double() + bias, approximate="tanh"), 1e-3, *moved(x, out), configs, library)


def attention() -> Row:
    heads, length, d = 8, 2048, 64
    q, k, v, out = (torch.randn(1, heads, length, d) for _ in range(4))
    configs = [
        Config("attention", (length // tm, heads, 1), (q, k, v, out, d**-0.5), (d, tm, tn, False))
        for tm, tn in ((64, 64), (128, 128), (256, 128), (256, 256))
    ]
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    library = {"torch": lambda: F.scaled_dot_product_attention(q, k, v)}
    return Row(out, expected, 1e-4, "GFLOP/s", 4 * heads * length**2 * d / 1e9, configs, library)


ROWS: dict[str, Callable[[], Row]] = {each.__name__: each for each in (matmul, softmax, rms_norm, bias_gelu, attention)}
