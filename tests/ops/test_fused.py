"""The operations that do the work of several, 4-bit weights, and mixed precision."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.reference import BF16, F16, F32, assert_close, assert_matches, random

from tilewright import ops


def plain_mlp(x, gate, up, down, residual):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down) + residual


def our_mlp(*inputs):
    return ops.gated_mlp(*inputs[:4], residual=inputs[4])


def mlp_inputs(tokens, dtype, device):
    shapes = (2, tokens, 72), (136, 72), (136, 72), (40, 136), (2, tokens, 40)
    x, *others = (random(*shape, dtype=dtype, device=device) for shape in shapes)
    return x / 8, *others


@pytest.mark.parametrize("tokens, dtype", [(70, F16), (0, F16)])
def test_gated_mlp(device, tokens, dtype):
    assert_matches(our_mlp, plain_mlp, *mlp_inputs(tokens, dtype, device))


def check_loss(x, weight, target, *bias, gradients=True, chunk_size=128, **options):
    def ours(x, weight, *bias):
        loss = ops.linear_cross_entropy(x, weight, target, *bias, chunk_size=chunk_size, **options)
        assert loss.dtype == F32
        return loss.to(x.dtype)

    def theirs(*inputs):
        return F.cross_entropy(F.linear(*inputs), target.cpu(), **options)

    assert_matches(ours, theirs, x, weight, *bias, gradients=gradients)


def loss_inputs(tokens, dtype, device):
    target = torch.randint(300, (tokens,), device=device)
    target[::5] = -100
    return random(tokens, 40, dtype=dtype, device=device) / 4, random(300, 40, dtype=dtype, device=device), target


@pytest.mark.parametrize(
    "tokens, dtype, options",
    [
        (200, F32, {}),
        (0, F32, {"reduction": "sum"}),
        (200, F32, {"reduction": "none", "gradients": False}),
        (600, BF16, {"reduction": "sum"}),
        (200, F16, {"reduction": "none"}),
    ],
)
def test_linear_cross_entropy(device, tokens, dtype, options):
    check_loss(*loss_inputs(tokens, dtype, device), **options)


def test_linear_cross_entropy_with_bias_and_smoothing(device):
    check_loss(*loss_inputs(200, F32, device), random(300, device=device), label_smoothing=0.1)


def test_losses_far_too_large_to_exponentiate(device):
    x, weight, target = loss_inputs(200, F32, device)
    x[[130, 131]] *= 400  # one of the two is ignored
    assert F.cross_entropy(F.linear(x, weight), target, reduction="none").max() > 500
    check_loss(x, weight, target)


def test_tiny_losses_keep_their_precision(device):
    weight, target = torch.eye(300, 40, device=device), torch.arange(200, device=device) % 40
    check_loss(20 * weight[target], weight, target, reduction="sum")


@pytest.mark.parametrize("tokens, group, dtype", [(3, 32, F32), (20, 128, BF16), (70, 32, F32)])
def test_linear_4bit(device, tokens, group, dtype):
    weight, x, bias = (random(*shape, dtype=dtype, device=device) for shape in ((100, 1024), (tokens, 1024), (100,)))
    weight[0] = 3
    quantized = ops.quantize_4bit(weight, group)
    rounded = ops.dequantize_4bit(quantized)
    step = quantized.scales.T.repeat_interleave(group, 1)
    assert quantized.codes.shape == (100, 512) and ((rounded - weight).abs() <= 0.55 * step).all()
    assert_matches(
        lambda x, bias: ops.linear_4bit(x, quantized, bias),
        lambda x, bias: F.linear(x, rounded.cpu().double(), bias),
        x,
        bias,
    )


@pytest.mark.parametrize("name, parameters", [("rms_norm", 1), ("layer_norm", 2)])
def test_norms_take_float32_parameters(device, name, parameters):
    def of(module):
        return lambda x, *rest: getattr(module, name)(x, (200,), *rest, eps=1e-5)

    x = random(3, 5, 200, dtype=BF16, device=device)
    assert_matches(of(ops), of(F), x, *(random(200, device=device) for _ in range(parameters)))


@pytest.mark.parametrize(
    "ours, theirs, shapes",
    [
        (ops.linear, F.linear, [(9, 40), (24, 40), (24,)]),
        (ops.matmul, torch.matmul, [(9, 40), (40, 24)]),
        (ops.scaled_dot_product_attention, F.scaled_dot_product_attention, [(1, 2, 9, 16)] * 3),
    ],
)
def test_autocast_converts_as_it_does_for_pytorch(device, ours, theirs, shapes):
    inputs = [random(*shape, device=device).requires_grad_() for shape in shapes]
    with torch.autocast(device, BF16):
        actual, expected = ours(*inputs), theirs(*inputs)
    assert actual.dtype == expected.dtype == BF16
    assert_close(actual, expected.detach().float())
    gradients = partial(torch.autograd.grad, inputs=inputs, grad_outputs=torch.randn_like(actual))
    for gradient, wanted in zip(gradients(actual), gradients(expected)):
        assert gradient.dtype == F32
        assert_close(gradient, wanted, BF16)


def test_a_second_derivative_is_refused():
    x = random(9, 40).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.silu(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.functional.hessian(lambda x: ops.softmax(x)[0, 0], x)


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.softmax(torch.autograd.forward_ad.make_dual(random(9, 40), random(9, 40)))
