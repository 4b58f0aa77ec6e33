"""The benchmark's kernels are right under Triton, and its compilers for NVIDIA and AMD accept them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sampling import sample
from triton.backends.compiler import GPUTarget

import tilewright as ct
from tilewright.backends.triton.executable import compile_for
from tilewright.bench.kernels import classic as kernels

HOPPER, MI300 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)


def add(new):
    x, y, out = (new(3000, dtype=torch.float32) for _ in range(3))
    return kernels.add, (3,), (x, y, out, 1024), out, x + y


def bias_gelu(new):
    x, bias, out = new(10, 1600), new(1600), new(10, 1600)
    return kernels.bias_gelu, (2, 3), (x, bias, out, 4, 1024), out, F.gelu(x.float() + bias, approximate="tanh")


def softmax(new):
    x, out = new(5, 1531), new(5, 1531)
    return kernels.softmax, (5,), (x, out, 1, 2048), out, x.float().softmax(1)


def rms_norm(new):
    x, weight, out = new(5, 5120), new(5120), new(5, 5120)
    expected = F.rms_norm(x.float(), (5120,), weight.float(), 1e-5)
    return kernels.rms_norm, (3,), (x, weight, out, 1e-5, 2, 8192), out, expected


def transpose(new):
    x, out = new(200, 96), new(96, 200)
    return kernels.transpose, (4, 2), (x, out, 64, 64), out, x.T


def row_cumsum(new):
    x, out = (new(3, 4096, dtype=torch.float32) for _ in range(2))
    return kernels.row_cumsum, (3,), (x, out, 1, 4096), out, x.double().cumsum(1)


def embedding(new):
    table, out = new(100, 512), new(40, 512)
    ids = torch.randperm(100, dtype=torch.int32, device=table.device)[:40]
    return kernels.embedding, (3, 2), (table, ids, out, 16, 256), out, table[ids]


def matmul(new, dtype=torch.bfloat16, kernel=kernels.matmul, blocks=6):
    a, b = new(296, 400, dtype=dtype), new(400, 208, dtype=dtype)
    b = b if dtype.itemsize in (2, 8) else b.T.contiguous().T
    out = new(296, 208, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype)
    return kernel, (blocks,), (a, b, out, 128, 128, 128 // dtype.itemsize), out, a.double() @ b.double()


def gated_matmul(new):
    x, gate, up, out = new(256, 192) / 16, new(192, 128), new(192, 128), new(256, 128)
    expected = F.silu(x.double() @ gate.double()) * (x.double() @ up.double())
    return kernels.gated_matmul, (4,), (x, gate, up, out, 128, 64, 64), out, expected


def attention(new, d, causal):
    q, k, v, out = (new(2, 2, 256, d) for _ in range(4))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    return kernels.attention, (2, 2, 2), (q, k, v, out, d**-0.5, d, 128, 64, causal), out, expected


WORKLOADS = {
    **{each.__name__: each for each in (add, bias_gelu, softmax, rms_norm, transpose, row_cumsum, embedding)},
    "matmul": matmul,
    "matmul_persistent": partial(matmul, kernel=kernels.persistent_matmul, blocks=4),
    "matmul_fp8": partial(matmul, dtype=torch.float8_e4m3fn),
    "matmul_tf32": partial(matmul, dtype=torch.float32),
    "matmul_fp64": partial(matmul, dtype=torch.float64),
    "gated_matmul": gated_matmul,
    "attention": partial(attention, d=128, causal=False),
    "attention_causal": partial(attention, d=64, causal=True),
}
TOLERANCES = {torch.bfloat16: 6e-3, torch.float32: 1e-3, torch.float64: 1e-12}


def launch(name, device):
    def new(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    generator = torch.Generator().manual_seed(0)
    kernel, grid, args, out, expected = WORKLOADS[name](new)
    out.fill_(float("nan"))
    ct.launch(None, grid, kernel, args)
    return out, expected.double()


@pytest.mark.parametrize("name", sample(WORKLOADS, 2))
def test_result(name, device):
    out, expected = launch(name, device)
    assert (out.double() - expected).norm() / expected.norm() < TOLERANCES[out.dtype]


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [
        ("add", HOPPER, "ld.global.v4"),
        ("softmax", HOPPER, "shfl.sync"),
        ("matmul", HOPPER, "wgmma.mma_async"),
        ("attention_causal", HOPPER, "wgmma.mma_async"),
        ("bias_gelu", MI300, "global_load_dwordx4"),
        ("matmul", MI300, "v_mfma"),
    ],
    ids=lambda value: getattr(value, "backend", value),
)
def test_compiles_to_fast_instructions(name, target, instruction, sources):
    launch(name, "cpu")
    assembly = compile_for(sources[0], target).asm
    assert instruction in assembly["ptx" if target is HOPPER else "amdgcn"]
