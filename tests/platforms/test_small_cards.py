"""The library's kernels fit Turing, Ampere and Ada: they compile, and ptxas spills nothing.

All the layers on all three cards take minutes, so they run only under `make test-all`.
"""

import importlib
import os
import pkgutil
import sys
from functools import partial

import pytest

import tilewright as ct

torch = pytest.importorskip("torch")
ops = importlib.import_module("tilewright.ops")
host = importlib.import_module("tilewright.ops._host")
projections = importlib.import_module("tilewright.ops._projections")
importlib.import_module("tilewright.autograd.pytorch")

LAUNCHERS = [
    (module, name)
    for path, module in list(sys.modules.items())
    if path.startswith("tilewright")
    for name, value in vars(module).items()
    if value is ct.launch
]
"""Every name under which Tilewright knows `ct.launch`. Derived backward kernels go through these too."""

CAPABILITIES = 75, 86, 89
PROCESSORS = 40  # a T4's
TOKENS, WIDTH, LONG_ROW = 2048, 1024, 1 << 16


def fixed(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def learnt(*shape, dtype=torch.float16):
    return fixed(*shape, dtype=dtype).requires_grad_()


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def norm(function, width, parameters):
    return function(learnt(256, width), (width,), *(learnt(width) for _ in range(parameters)))


def attention(features, queries=1024, dtype=torch.float16, make=learnt, **options):
    query, key, value = (make(1, heads, n, features, dtype=dtype) for heads, n in ((4, queries), (2, 4096), (2, 4096)))
    return ops.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)


def packed_attention():
    offsets = torch.tensor([0, 1000, TOKENS], dtype=torch.int32)
    return ops.varlen_attention(*(learnt(TOKENS, 4, 128) for _ in range(3)), offsets, offsets, is_causal=True)


def paged_attention():
    caches = (fixed(64, 16, 2, 128) for _ in range(2))
    return ops.paged_attention(fixed(4, 8, 1, 128), *caches, indices(4, 256), indices(4))


def linear(tokens, depth=WIDTH, dtype=torch.float16):
    x, weight, bias = (learnt(*shape, dtype=dtype) for shape in ((tokens, depth), (WIDTH, depth), (WIDTH,)))
    return ops.linear(x, weight, bias, activation="gelu")


def scaled_matmul():
    a, b = fixed(TOKENS, WIDTH, dtype=torch.float8_e4m3fn), fixed(WIDTH, WIDTH, dtype=torch.float8_e4m3fn).T
    return ops.scaled_matmul(a, b, torch.empty(TOKENS, WIDTH // 128), torch.empty(WIDTH // 128, WIDTH // 128))


def linear_4bit(tokens):
    return ops.linear_4bit(learnt(tokens, WIDTH), ops.quantize_4bit(torch.zeros(WIDTH, WIDTH, dtype=torch.float16)))


def fused_loss(make, dtype):
    return ops.linear_cross_entropy(make(TOKENS, WIDTH, dtype=dtype), make(8192, WIDTH, dtype=dtype), indices(TOKENS))


def experts(make):
    weights = (make(4, WIDTH, WIDTH) for _ in range(3))
    return ops.mixture_of_experts(make(512, WIDTH), *weights, indices(512, 2), make(512, 2))


def rotary_projections():
    weights, angles = [learnt(WIDTH, WIDTH) for _ in range(3)], fixed(1, TOKENS, 64)
    return sum(projections.rotary_projections(learnt(1, TOKENS, WIDTH), weights, [None] * 3, angles, angles))


LAYERS = {
    "gelu": lambda: ops.gelu(learnt(TOKENS, WIDTH)),
    "swiglu": lambda: ops.swiglu(learnt(TOKENS, WIDTH), learnt(TOKENS, WIDTH)),
    "softmax": lambda: ops.softmax(learnt(256, 4096)),
    "long_softmax": lambda: ops.softmax(learnt(256, LONG_ROW)),
    "cross_entropy": lambda: ops.cross_entropy(learnt(256, LONG_ROW), indices(256)),
    "evaluated_cross_entropy": lambda: ops.cross_entropy(fixed(256, LONG_ROW), indices(256)),
    "layer_norm": partial(norm, ops.layer_norm, 4096, 2),
    "long_layer_norm": partial(norm, ops.layer_norm, LONG_ROW, 2),
    "rms_norm": partial(norm, ops.rms_norm, 4096, 1),
    "linear": partial(linear, TOKENS),
    "float32_linear": partial(linear, TOKENS, dtype=torch.float32),
    "thin_linear": partial(linear, 8, depth=16384),
    "scaled_matmul": scaled_matmul,
    "linear_4bit": partial(linear_4bit, 8),
    "gated_mlp": lambda: ops.gated_mlp(learnt(TOKENS, WIDTH), *(learnt(WIDTH, WIDTH) for _ in range(3))),
    "linear_cross_entropy": partial(fused_loss, learnt, torch.bfloat16),
    "evaluated_loss": partial(fused_loss, fixed, torch.float16),
    "experts": partial(experts, learnt),
    "evaluated_experts": partial(experts, fixed),
    "attention_64": partial(attention, 64),
    "attention_128": partial(attention, 128, is_causal=True),
    "attention_256": partial(attention, 256, is_causal=True),
    "float32_attention_64": partial(attention, 64, dtype=torch.float32),
    "float32_attention_128": partial(attention, 128, dtype=torch.float32),
    "decoding": partial(attention, 128, queries=1, make=fixed),
    "packed_attention": packed_attention,
    "paged_attention": paged_attention,
    "rotary_embedding": lambda: ops.rotary_embedding(learnt(1, 8, TOKENS, 128), fixed(TOKENS, 64), fixed(TOKENS, 64)),
    "rotary_projections": rotary_projections,
    "transpose": lambda: ops.transpose(fixed(TOKENS, WIDTH)),
    "transposed_rows": lambda: ops.transpose(fixed(256, 8, 128), 0, 1),
    "fft": lambda: ops.fft(fixed(64, 1024, dtype=torch.complex64)),
    "long_fft": lambda: ops.fft(fixed(2, LONG_ROW, dtype=torch.complex64)),
}
SAMPLE = [("paged_attention", 75)]
EVERY_CASE = [(layer, capability) for layer in LAYERS for capability in CAPABILITIES]


def launches_of(layer, capability, monkeypatch):
    """The kernels and arguments of a layer and of its backward pass. None of them runs."""
    launches = []
    monkeypatch.setitem(host.MACHINES, torch.device("cpu"), host.Machine(True, PROCESSORS, capability))
    with monkeypatch.context() as patch:
        for module, name in LAUNCHERS:
            patch.setattr(module, name, lambda stream, grid, kernel, args, **_: launches.append((kernel, args)))
        out = LAYERS[layer]()
        if out.requires_grad:
            out.backward(torch.empty_like(out))
    return launches


@pytest.mark.parametrize(("layer", "capability"), EVERY_CASE if os.environ.get("CONFORMANCE") == "all" else SAMPLE)
def test_nothing_spills(layer, capability, monkeypatch):
    launches = launches_of(layer, capability, monkeypatch)
    reports = [(kernel.__name__, ct.explain(kernel, args, f"sm_{capability}")) for kernel, args in launches]
    spills = [(name, report.spill_bytes) for name, report in reports if report.spill_bytes != 0]
    assert not spills and reports


def test_the_layers_reach_every_kernel(monkeypatch):
    modules = [importlib.import_module(f"{ops.__name__}.{each.name}") for each in pkgutil.iter_modules(ops.__path__)]
    kernels = {value.__name__ for module in modules for value in vars(module).values() if isinstance(value, ct.kernel)}
    reached = {kernel.__name__ for layer in LAYERS for kernel, _ in launches_of(layer, 86, monkeypatch)}
    assert kernels and kernels <= reached, sorted(kernels - reached)
