"""Operations that work on elements or along rows."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.reference import BF16, F16, F32, assert_close, assert_matches, random

import tilewright as ct
from tilewright import ops


def both(name, **options):
    return partial(getattr(ops, name), **options), partial(getattr(F, name), **options)


@pytest.mark.parametrize(
    "name, options, shape, dtype, layout",
    [
        ("gelu", {}, (3, 1001), F32, "dense"),
        ("gelu", {"approximate": "tanh"}, (2, 5, 77), BF16, "strided"),
        ("gelu", {"approximate": "tanh"}, (4100,), F32, "dense"),
        ("silu", {}, (33, 70), F16, "transposed"),
        ("relu", {}, (), F32, "dense"),
        ("relu", {}, (0, 3), F32, "dense"),
    ],
)
def test_activation(device, name, options, shape, dtype, layout):
    assert_matches(*both(name, **options), random(*shape, dtype=dtype, device=device, layout=layout))


@pytest.mark.parametrize("name, options", [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("silu", {})])
def test_activation_far_from_zero(device, name, options):
    x = torch.tensor([-1e4, -100, -88, -20, -6, -1e-3, 0, 1e-3, 6, 20, 100, 1e4, math.nan], device=device)
    ours, theirs = both(name, **options)
    torch.testing.assert_close(ours(x), theirs(x), equal_nan=True)


def test_swiglu_on_the_halves_of_a_projection(device):
    def plain(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    assert_matches(lambda x: ops.swiglu(*x.chunk(2, -1)), plain, random(2, 9, 600, dtype=BF16, device=device))


@pytest.mark.parametrize(
    "shape, dim, dtype, layout",
    [
        ((37, 100), -1, F32, "dense"),
        ((3, 1531), 1, BF16, "strided"),
        ((3, 768), 1, BF16, "dense"),
        ((2, 40001), -1, F32, "dense"),
        ((4, 19, 6), 1, F16, "dense"),
        ((), 0, F32, "dense"),
        ((5, 0), -1, F32, "dense"),
    ],
)
def test_softmax(device, shape, dim, dtype, layout):
    assert_matches(*both("softmax", dim=dim), random(*shape, dtype=dtype, device=device, layout=layout))


@pytest.mark.parametrize("width", [100, 40001])
def test_softmax_of_masked_and_large_rows(device, width):
    x = 1000 * random(3, width, device=device)
    x[0, :-2] = x[1] = -math.inf
    assert_matches(*both("softmax", dim=-1), x, gradients=False)


@pytest.mark.parametrize(
    "name, shape, axes, parameters, dtype, layout",
    [
        ("layer_norm", (3, 41, 100), 1, 2, F32, "dense"),
        ("layer_norm", (70, 768), 1, 2, BF16, "strided"),
        ("layer_norm", (5, 6, 7), 2, 0, F32, "transposed"),
        ("layer_norm", (3, 17000), 1, 2, F32, "dense"),
        ("layer_norm", (0, 100), 1, 2, F32, "dense"),
        ("rms_norm", (1100, 1000), 1, 1, F16, "dense"),
        ("rms_norm", (2, 8200), 1, 1, F32, "dense"),
        ("rms_norm", (9, 33), 1, 1, F32, "transposed"),
    ],
)
def test_norm(device, name, shape, axes, parameters, dtype, layout):
    inputs = [
        random(*each, dtype=dtype, device=device, layout=layout) for each in [shape, *[shape[-axes:]] * parameters]
    ]

    def of(module):
        return lambda x, *rest: getattr(module, name)(x, shape[-axes:], *rest, eps=1e-5)

    assert_matches(of(ops), of(F), *inputs)


def test_layer_norm_with_a_large_mean_and_only_a_bias(device):
    x, bias = 1000 + random(4, 100, device=device), random(100, device=device)
    expected = F.layer_norm(x.double(), (100,), None, bias.double())
    assert_close(ops.layer_norm(x, 100, None, bias), expected, F16)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rms_norm_has_the_default_eps_of_pytorch(device, dtype):
    x = random(4, 64, dtype=dtype, device=device) / 4096
    torch.testing.assert_close(ops.rms_norm(x, (64,)), F.rms_norm(x, (64,)))


@pytest.mark.parametrize(
    "shape, options, dtype, layout",
    [
        ((37, 100), {}, F32, "dense"),
        ((37, 100), {"reduction": "none", "ignore_index": 3}, F32, "transposed"),
        ((5, 50257), {"reduction": "sum"}, BF16, "dense"),
        ((6, 5000), {"label_smoothing": 0.1}, F32, "strided"),
        ((2, 100, 3, 4), {}, F32, "dense"),
        ((100,), {}, F32, "dense"),
    ],
)
def test_cross_entropy(device, shape, options, dtype, layout):
    target = torch.randint(shape[min(len(shape) - 1, 1)], (shape[0], *shape[2:]) if len(shape) > 1 else ())
    if target.ndim:
        target[1] = options.get("ignore_index", -100)
    logits = random(*shape, dtype=dtype, device=device, layout=layout)
    assert_matches(*both("cross_entropy", **options), logits, target.to(device))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_weighted_classes(device, reduction):
    weight, target = torch.rand(50), torch.tensor([3, -100, 49, 3], device=device)

    def of(module):
        return lambda x, target: module.cross_entropy(x, target, weight.to(x), reduction=reduction)

    assert_matches(of(ops), of(F), random(4, 50, device=device), target)


def test_softmax_in_a_wider_type(device):
    x = random(3, 100, dtype=BF16, device=device)
    torch.testing.assert_close(ops.softmax(x, -1, dtype=F32), F.softmax(x, -1, dtype=F32))


def test_gradient_of_a_sum_is_broadcast(device):
    def of(module):
        return lambda x: module.layer_norm(module.gelu(x), (100,), x[0]).sum() + module.silu(x).sum()

    assert_matches(of(ops), of(F), random(6, 100, device=device))


@pytest.mark.parametrize(
    "pairs, interleaved, batched, dtype", [(32, False, False, BF16), (12, True, True, F32), (20, False, True, F32)]
)
def test_rotary_embedding(device, pairs, interleaved, batched, dtype):
    angles = random(*[2] * batched, 45, pairs)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def plain(x):
        turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        parts = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        z = torch.complex(*parts) * torch.complex(cos.double(), sin.double()).unsqueeze(-3)
        return torch.cat([torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2), rest], -1)

    ours = partial(ops.rotary_embedding, cos=cos.to(device), sin=sin.to(device), interleaved=interleaved)
    assert_matches(ours, plain, random(2, 45, 3, 64, dtype=dtype, device=device).transpose(1, 2))


@pytest.mark.parametrize(
    "shape, axes, dtype, layout",
    [
        ((130, 67), (0, 1), BF16, "dense"),
        ((2, 5, 3, 70), (1, 3), F32, "strided"),
        ((2, 9, 3, 5, 24), (3, 1), F16, "dense"),
        ((3, 4), (1, -1), F32, "transposed"),
        ((0, 4), (0, 1), F32, "dense"),
    ],
)
def test_transpose(device, shape, axes, dtype, layout):
    x = random(*shape, dtype=dtype, device=device, layout=layout)
    assert_matches(lambda x: ops.transpose(x, *axes), lambda x: x.transpose(*axes), x)
    result = ops.transpose(x, *axes)
    assert result.is_contiguous() and torch.equal(result, x.transpose(*axes))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_transpose_of_other_types(device, dtype):
    x = torch.randint(2, (9, 20), device=device).to(dtype)
    assert torch.equal(ops.transpose(x), x.T)


@pytest.mark.parametrize(
    "name, shape, options",
    [
        ("fft", (3, 4096), {}),
        ("ifft", (5, 256), {}),
        ("fft", (5, 2), {}),
        ("fft", (2, 32768), {"norm": "forward"}),
        ("fft", (2, 3, 360), {"norm": "ortho"}),
        ("ifft", (2 * 101, 3), {"dim": 0, "norm": "forward"}),
        ("fft", (2, 50), {"n": 64}),
        ("fft", (2, 50), {"n": 1}),
    ],
)
def test_fft(device, name, shape, options):
    x = torch.randn(shape, dtype=torch.complex64)
    expected = getattr(torch.fft, name)(x.to(torch.complex128), **options)
    assert_close(getattr(ops, name)(x.to(device), **options), expected, F32)


def test_fft_of_real_and_conjugated_signals(device):
    for x in random(3, 360), torch.randn(3, 360, dtype=torch.complex64).conj():
        assert_close(ops.fft(x.to(device)), torch.fft.fft(x.to(torch.complex128)), F32)


def test_relus_gradient_at_special_values():
    x = torch.tensor([-1.0, 0.0, math.inf, math.nan], requires_grad=True)
    ours, theirs = (torch.autograd.grad(relu(x), x, torch.ones(4))[0] for relu in (ops.relu, torch.relu))
    assert torch.equal(ours, theirs)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(40))

    def forward(self, x, target, library=ops):
        return library.cross_entropy(library.gelu(x * self.weight), target)


def labelled(rows):
    return torch.randn(rows, 40), torch.randint(40, (rows,))


def test_derived_gradients_leave_the_rows_dynamic():
    model = Classifier()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    with ct.backend("interp"), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in map(labelled, (100, 256, 71)):
            ours, theirs = (torch.autograd.grad(loss, model.weight) for loss in (compiled(*batch), model(*batch, F)))
            torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore")
def test_an_activation_keeps_its_gradient_under_jit_trace():
    x, y = (torch.randn(rows, 8, requires_grad=True) for rows in (2, 3))
    with ct.backend("interp"):
        traced = torch.jit.trace(lambda x: ops.silu(2 * x), x, check_trace=False)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), y) for out in (traced(y), F.silu(2 * y))))
