"""Matrix products, and the layers that are made of them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.reference import BF16, F16, F32, assert_close, assert_matches, random

from tilewright import ops


@pytest.mark.parametrize(
    "left, right, dtype, layout",
    [
        ((130, 200), (200, 264), BF16, "dense"),
        ((67, 33), (33, 45), F32, "dense"),
        ((67, 33), (33, 45), F16, "strided"),
        ((2, 1, 40, 72), (3, 72, 48), F16, "transposed"),
        ((67, 33), (3, 33, 45), F32, "dense"),
        ((3, 67, 33), (1, 33, 45), F32, "dense"),
        ((33,), (3, 33, 45), F32, "dense"),
        ((3, 67, 33), (33,), F32, "dense"),
        ((33,), (33,), F32, "dense"),
        ((3, 9000), (9000, 40), BF16, "dense"),
        ((4, 0), (0, 5), F32, "dense"),
        ((0, 4), (4, 5), F32, "dense"),
    ],
)
def test_matmul(device, left, right, dtype, layout):
    a, b = (random(*shape, dtype=dtype, device=device, layout=layout) for shape in (left, right))
    assert_matches(ops.matmul, torch.matmul, a, b)


def test_small_terms_after_a_large_one_are_not_lost_on_the_cpu():
    """As in the gradient of a confident model's logits."""
    a = torch.full((67, 20000), 2e-8)
    a[:, 0] = 1
    assert_matches(ops.matmul, torch.matmul, a, torch.ones(20000, 45), gradients=False)


@pytest.mark.parametrize(
    "rows, inner, activation, plain, dtype",
    [
        (70, 96, "gelu_tanh", partial(F.gelu, approximate="tanh"), BF16),
        (1, 5000, "silu", F.silu, F32),
        (1, 768, None, lambda x: x, F16),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_linear(device, rows, inner, activation, plain, dtype, gradients):
    x, weight, bias = (random(*shape, dtype=dtype, device=device) for shape in ((2, rows, inner), (56, inner), (56,)))
    ours = partial(ops.linear, activation=activation)
    assert_matches(ours, lambda *x: plain(F.linear(*x)), x / inner**0.5, weight, bias, gradients=gradients)


@pytest.mark.parametrize(
    "block, square, dtype, scales",
    [(128, True, torch.float8_e4m3fn, F32), (32, False, torch.float8_e5m2, torch.float8_e8m0fnu)],
)
def test_scaled_matmul(device, block, square, dtype, scales):
    m, n, k = 70, 200, 304
    a, b = random(m, k, dtype=dtype), random(n, k, dtype=dtype).T
    blocks, sharing = -(-k // block), block if square else 1
    a_scale, b_scale = (torch.rand(shape).add(0.5).to(scales) for shape in ((m, blocks), (blocks, -(-n // sharing))))
    left = a.double() * a_scale.double().repeat_interleave(block, 1)[:, :k]
    right = b.double() * b_scale.double().repeat_interleave(block, 0).repeat_interleave(sharing, 1)[:k, :n]
    result = ops.scaled_matmul(*(x.to(device) for x in (a, b, a_scale, b_scale)), block=block, out_dtype=F16)
    assert_close(result, left @ right)


@pytest.mark.parametrize("tokens, dtype, layout", [(150, BF16, "dense"), (3, F32, "strided"), (0, F32, "dense")])
def test_mixture_of_experts(device, tokens, dtype, layout):
    make = partial(random, dtype=dtype, device=device, layout=layout)
    x, gate, up, down = make(tokens, 72) / 8, make(5, 136, 72), make(5, 136, 72), make(5, 72, 136)
    shares, ids = torch.rand(tokens, 4).topk(2)  # the last expert gets no token

    def plain(x, gate, up, down, shares):
        hidden = F.silu(torch.einsum("th,eih->tei", x, gate)) * torch.einsum("th,eih->tei", x, up)
        results = torch.einsum("tei,ehi->teh", hidden, down)
        return (results[torch.arange(tokens)[:, None], ids] * shares[..., None]).sum(1)

    def ours(x, gate, up, down, shares):
        return ops.mixture_of_experts(x, gate, up, down, ids.to(device), shares)

    assert_matches(ours, plain, x, gate, up, down, shares.to(device), gradients=False)
    if tokens:
        assert_matches(ours, plain, x, gate, up, down, shares.to(device, dtype))
