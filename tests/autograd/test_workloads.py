"""The benchmark's kernels and variants of them, unchanged, against PyTorch's gradients in float64."""

# ruff: noqa: E501 (a row of the table is a line)

import math

import pytest
from autograd import variants
from autograd.checking import assert_gradients, check, leaf, torch

import tilewright as ct
from tilewright.bench.kernels import classic, field_attention, field_matmuls, field_memory
from tilewright.bench.kernels.windowed import windowed_attention

F = torch.nn.functional
BF16 = torch.bfloat16


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def attend(q, k, v, scale, change=lambda scores: scores):
    return change(q @ k.mT * scale).softmax(-1) @ v


def distances(length):
    """Each query's position less each key's."""
    return torch.arange(length)[:, None] - torch.arange(length)


def causal(scores):
    return scores.masked_fill(distances(scores.shape[-1]) < 0, -math.inf)


def rms(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def recur(step, state, *sequences):
    states = [state := step(state, *items) for items in zip(*sequences)]
    return torch.stack(states)


def windowed(q, k, v):
    def capped(scores):
        return causal(5 * (scores / 5).tanh()).masked_fill(distances(40) >= 11, -math.inf)

    return attend(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), 0.5, capped)


def with_sinks(q, k, v, sinks, slopes):
    scores = (q @ k.mT / 4 - slopes[:, None, None] * distances(21)).masked_fill(distances(21) <= 0, -math.inf)
    return torch.cat([scores, sinks[:, None, None].expand(-1, 21, 1)], 2).softmax(2)[..., :-1] @ v


def skipping(q, k, v):
    at = torch.arange(32)
    weights = (q @ k.mT).masked_fill((at[:, None] // 8 + at // 8) % 2 == 1, -math.inf).softmax(2)
    return weights * ((at[:, None] + at) % 3 != 0) * 1.5 @ v


def padded(q, k, v, lengths):
    is_real = torch.arange(24) < lengths[:, None]
    return attend(q, k, v, 1, lambda scores: scores.masked_fill(~is_real[:, None], -math.inf)) * is_real[..., None]


def packed(q, k, v, starts):
    parts = zip(*(x.transpose(0, 1).split([5, 14], 1) for x in (q, k, v)))
    return torch.cat([attend(*part, 0.5, causal) for part in parts], 1).transpose(0, 1)


def paged(q, k, v, table, lengths):
    keys, values = (x[table].flatten(1, 2)[:, :13].transpose(1, 2) for x in (k, v))
    return attend(q.view(2, 2, 2, 8), keys, values, 0.5).flatten(1, 2)


def sparse(q, k, v, counts, blocks):
    is_seen = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]]).repeat_interleave(8, 0).repeat_interleave(8, 1)
    return attend(q, k, v, 0.5, lambda scores: scores.masked_fill(is_seen == 0, -math.inf))


def dequantised(a, codes, scales):
    weight = torch.cat([codes.view(8, 2, 64) & 15, codes.view(8, 2, 64) >> 4], 2) - 8.0
    return a @ (weight * scales.T[..., None]).flatten(1).T


def rotated(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], 3).flatten(2)


def laplacian(x):
    p = F.pad(x, (1, 1, 1, 1))
    return 0.25 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) - x


def forces(position):
    apart = position[:, None] - position[:, :, None]
    return (apart * (apart.square().sum(0) + 0.01) ** -1.5).sum(2)


def adam(weight, gradient, first, second):
    first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
    return torch.stack([weight - 1e-3 * first / (second.sqrt() + 1e-8), first, second])


def three(*shape, dtype=torch.float32):
    return [leaf(*shape, dtype=dtype) for _ in range(3)]


def convolved(x, w):
    return (
        F.conv2d(x.permute(0, 3, 1, 2), w.view(3, 3, 4, 8).permute(3, 2, 0, 1), padding=1)
        .permute(0, 2, 3, 1)
        .flatten(0, 2)
    )


# The kernel, its grid, what makes its inputs, its arguments after the output, the reference, and perhaps a tolerance.
CASES = {
    "add": (classic.add, (3,), lambda: [leaf(20), leaf(20)], (8,), torch.add),
    "bias_gelu": (classic.bias_gelu, (2, 19), lambda: [leaf(37, 12), leaf(12)], (2, 8), lambda x, b: F.gelu(x + b, approximate="tanh"), 1e-3),
    "softmax": (classic.softmax, (3,), lambda: [leaf(5, 600)], (2, 1024), lambda x: x.softmax(1)),
    "rms_norm": (classic.rms_norm, (40,), lambda: [leaf(40, 600), leaf(600)], (1e-5, 1, 1024), rms),
    "transpose": (classic.transpose, (2, 3), lambda: [leaf(7, 20)], (4, 8), torch.t),
    "row_cumsum": (classic.row_cumsum, (3,), lambda: [leaf(5, 12)], (2, 16), lambda x: x.cumsum(1)),
    "embedding": (classic.embedding, (2, 2), lambda: [leaf(5, 12), integers(1, 4, 1, 1, 0)], (4, 8), lambda table, ids: table[ids]),
    "matmul": (classic.matmul, (6,), lambda: [leaf(40, 75, dtype=BF16), leaf(75, 50, dtype=BF16)], (16, 32, 16), torch.mm, 5e-3),
    "persistent_matmul": (classic.persistent_matmul, (4,), lambda: [leaf(40, 75), leaf(75, 50)], (16, 32, 16), torch.mm, 1e-3),
    "gated_matmul": (classic.gated_matmul, (4,), lambda: three(32, 32, dtype=BF16), (16, 16, 8), lambda x, g, u: F.silu(x @ g) * (x @ u), 1e-2),
    "attention": (classic.attention, (2, 2, 2), lambda: three(2, 2, 32, 8, dtype=torch.float16), (0.5, 8, 16, 8, False), lambda *x: attend(*x, 0.5), 2e-3),
    "causal": (classic.attention, (2, 1, 1), lambda: three(1, 1, 256, 128, dtype=BF16), (0.1, 128, 128, 128, True), lambda *x: attend(*x, 0.1, causal), 1e-2),
    "attention_bias": (field_attention.attention_bias, (2, 4), lambda: [*three(4, 16, 8), leaf(2, 16, 16)], (0.5, 8, 8, 4), lambda q, k, v, b: attend(q, k, v, 0.5, b.repeat(2, 1, 1).add)),
    "attention_sparse": (field_attention.attention_sparse, (3, 2), lambda: [*three(2, 24, 8), integers(2, 1, 3), integers((2, 0, 0), (1, 0, 0), (0, 1, 2))], (0.5, 8, 8, 8), sparse),
    "attention_varlen": (field_attention.attention_varlen, (2, 2, 2), lambda: [*three(19, 2, 8), integers(0, 5, 19)], (0.5, 8, 8, 4), packed),
    "paged_decode": (field_attention.paged_decode, (2, 2), lambda: [leaf(2, 4, 8), *three(8, 4, 2, 8)[:2], integers((3, 0, 6, 1), (2, 7, 3, 4)), integers(13, 13)], (0.5, 8, 2, 4, 8), paged),
    "linear_attention": (field_attention.linear_attention, (2, 2), lambda: three(2, 24, 8), (-0.2, 8, 8, 4), lambda q, k, v: q @ k.mT * (distances(24) * -0.2).exp2().tril() @ v),
    "matmul_residual": (field_matmuls.matmul_residual, (4,), lambda: [leaf(32, 8), leaf(8, 16), leaf(16), leaf(32, 16)], (16, 8, 4), lambda a, b, c, r: F.gelu(a @ b + c, approximate="tanh") + r, 1e-3),
    "matmul_normed": (field_matmuls.matmul_normed, (4,), lambda: [leaf(16, 12), leaf(12), leaf(12, 16)], (8, 8, 4), lambda a, g, b: rms(a, g) @ b),
    "matmul_int4": (field_matmuls.matmul_int4, (4,), lambda: [leaf(6, 256), torch.randint(256, (8, 128), dtype=torch.uint8), leaf(2, 8)], (4, 4), dequantised),
    "matmul_split": (field_matmuls.matmul_split, (4, 2), lambda: [leaf(16, 20), leaf(20, 16)], (8, 8, 4), torch.mm),
    "matmul_ported": (field_matmuls.matmul_ported, (4,), lambda: [leaf(13, 10), leaf(14, 10).T], (13, 14, 10, 10, 1, 1, 10, 8, 8, 4), torch.mm),
    "matmul_batch": (field_matmuls.matmul_batch, (2,), lambda: three(3, 4, 4)[:2], (2, 4), torch.bmm),
    "matmul_groups": (field_matmuls.matmul_groups, (2, 2, 2), lambda: [leaf(14, 8), leaf(2, 8, 8), integers(0, 3, 14)], (8, 4, 4), lambda a, w, _: torch.cat([a[:3] @ w[0], a[3:] @ w[1]])),
    "matmul_experts": (field_matmuls.matmul_experts, (4,), lambda: [leaf(9, 8), leaf(3, 8, 8), torch.randint(9, (256,)).int(), integers(2, 0)], (64, 8, 4), lambda x, w, order, e: (x[order].view(2, 128, 8) @ w[e]).flatten(0, 1)),
    "convolution": (field_matmuls.convolution, (2,), lambda: [leaf(2, 4, 4, 4), leaf(36, 8)], (4, 16, 8, 4), convolved),
    "matrix_vector": (field_matmuls.matrix_vector, (3,), lambda: [leaf(12, 32), leaf(32)], (4, 16), torch.mv),
    "cross_entropy": (field_memory.cross_entropy, (3,), lambda: [leaf(3, 21), integers(20, 0, 7)], (8,), lambda x, t: F.cross_entropy(x, t.long(), reduction="none")),
    "column_sum": (field_memory.column_sum, (2, 3), lambda: [leaf(20, 16)], (4, 8), lambda x: x.sum(0)),
    "rotary_pairs": (field_memory.rotary_pairs, (3, 2), lambda: [leaf(3, 4, 8), leaf(3, 4), leaf(3, 4)], (2, 8), rotated),
    "stencil": (field_memory.stencil, (3, 2), lambda: [leaf(7, 20)], (4, 8), laplacian),
    "causal_convolution": (field_memory.causal_convolution, (2, 2), lambda: [leaf(4, 16), leaf(4, 4)], (2, 8), lambda x, w: F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=4))),
    "recurrence": (field_memory.recurrence, (2,), lambda: [leaf(4, 24), leaf(4, 24)], (2, 8), lambda g, x: recur(lambda h, g, x: g * h + x, 0, g.T, x.T).T),
    "total": (field_memory.total, (3,), lambda: [leaf(24)], (8,), lambda x: x.sum()[None]),
    "gravity": (field_memory.gravity, (2,), lambda: [leaf(3, 16)], (8, 4), forces),
    "adam": (field_memory.adam, (2,), lambda: [*three(16), leaf(16).detach().abs().requires_grad_()], (8,), adam),
    "channels_last": (field_memory.channels_last, (2, 1, 2), lambda: [leaf(2, 4, 7)], (4, 4), lambda x: x.mT),
    "windowed": (windowed_attention, (5, 4), lambda: [leaf(4, 40, 8), *three(2, 40, 8)[:2]], (0.5, 5.0, 11, 8, 8, 4), windowed, 2e-3),
    "two_loops": (variants.attention_in_two_loops, (3, 2), lambda: [*three(2, 21, 4), leaf(2), leaf(2)], (4, 8), with_sinks),
    "skipping": (variants.skipping_attention, (4, 2), lambda: three(2, 32, 4), (4, 8), skipping),
    "padded": (variants.padded_attention, (3, 3), lambda: [*three(3, 24, 4), integers(24, 3, 10)], (4, 8, 4), padded),
    "layer_norm": (variants.layer_norm_in_passes, (10,), lambda: [leaf(19, 20), leaf(20), leaf(20)], (2, 8), lambda x, w, b: F.layer_norm(x, (20,), w, b, 0)),
    "parked_softmax": (variants.softmax_through_its_output, (3,), lambda: [leaf(3, 20)], (8,), lambda x: x.softmax(1)),
    "projected": (variants.projected_cross_entropy, (3,), lambda: [leaf(10, 8), leaf(24, 8), torch.randint(24, (10,)).int()], (8, 4, 8, 4), lambda x, w, t: F.cross_entropy(x @ w.T, t.long(), reduction="none")),
    "elman": (variants.elman, (3,), lambda: [leaf(5, 5, 4), leaf(4, 4)], (2, 4), lambda x, w: recur(lambda h, x: (h @ w + x).tanh(), 0 * x[0], x)),
    "chunked_cumsum": (variants.chunked_cumsum, (2,), lambda: [leaf(2, 21)], (8,), lambda x: x.cumsum(1)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    kernel, grid, inputs, *rest = CASES[name]
    check(kernel, grid, inputs(), *rest)


@pytest.mark.parametrize("name", ["gated_matmul", "rms_norm", "windowed", "recurrence", "convolution"])
def test_compiled_for_the_cpu(name):
    kernel, grid, inputs, *rest = CASES[name]
    with ct.backend("cpu"):
        check(kernel, grid, inputs(), *rest)


@pytest.mark.parametrize("name", ["causal", "matmul", "cross_entropy", "stencil", "layer_norm", "parked_softmax"])
def test_the_sanitizer_finds_nothing(name):
    kernel, grid, inputs, *rest = CASES[name]
    with ct.backend("check"):
        check(kernel, grid, inputs(), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    kernel, grid, inputs, rest, reference, *tolerance = CASES[name]
    given = [each.detach().cuda().requires_grad_(each.requires_grad) for each in inputs()]
    check(kernel, grid, given, rest, lambda *x: reference(*(each.cpu() for each in x)).cuda(), *tolerance)


def test_a_loop_too_long_to_list(monkeypatch):
    from tilewright.autograd.analysis import inspector
    from tilewright.autograd.schedule import guards

    for module in (inspector, guards):
        monkeypatch.setattr(module, "MOST_INSTANCES", 3)
    check(field_matmuls.matmul, (4,), [leaf(7, 9), leaf(9, 5)], (4, 4, 4), torch.mm)


def test_scales_of_an_integer_matmul():
    a, b = torch.randint(-9, 9, (2, 16, 16), dtype=torch.int8)
    inputs = a, b, leaf(16), leaf(16)
    check(
        field_matmuls.matmul_int8,
        (4,),
        inputs,
        (8, 8, 8),
        lambda a, b, r, c: a.double() @ b.double() * r[:, None] * c,
        dtype=torch.float32,
    )


def test_scales_of_an_fp8_matmul():
    a, b = torch.randn(8, 256).to(torch.float8_e4m3fn), torch.randn(256, 8).to(torch.float8_e4m3fn)

    def scaled(a, a_scale, b, b_scale):
        return (a * a_scale.repeat_interleave(128, 1)) @ (b * b_scale.repeat_interleave(128, 0))

    check(field_matmuls.matmul_fp8_blocks, (4,), (a, leaf(8, 2), b, leaf(2, 1)), (4, 4), scaled, dtype=torch.float32)


def test_rows_added_to_a_table():
    table, ids, rows = leaf(5, 8), integers(1, 4, 1, 1), leaf(4, 8)
    ct.autograd.launch(None, (2, 2), field_memory.add_rows, (out := table.clone(), ids, rows, 2, 4))
    assert_gradients(out, table.index_add(0, ids, rows), [table, rows])


def test_a_queue_of_tiles_is_refused():
    with pytest.raises(ct.autograd.NotDifferentiableError, match="a queue of work"):
        check(field_matmuls.matmul_queue, (2,), three(8, 8)[:2], (integers(0), 4, 4, 4), torch.mm)


def test_a_backward_kernel_has_a_gradient_too():
    x, gain, upstream, d_x, d_gain = leaf(5, 12), leaf(12), leaf(5, 12), torch.empty(5, 12), torch.empty(2, 12)
    ct.autograd.launch(None, (2,), field_memory.rms_norm_backward, (x, gain, upstream, d_x, d_gain, 16))
    want = torch.autograd.grad(rms(x, gain), (x, gain), upstream, create_graph=True)
    assert_gradients(d_x + d_gain.sum(0), want[0] + want[1], [x, gain, upstream])


def test_flash_attentions_backward_kernel_has_a_gradient_too():
    q, k, v, upstream, log, delta = *three(1, 16, 4), leaf(1, 16, 4), leaf(1, 16), leaf(1, 16)
    inputs, outputs = (q, k, v, upstream, log, delta), torch.zeros(3, 1, 16, 4)
    ct.autograd.launch(
        None, (2, 1), field_attention.attention_backward, (*inputs, outputs[0], outputs[1], outputs[2], 0.5, 4, 4, 8)
    )
    weights = (q @ k.mT * 0.5 - log[..., None] * math.log(2)).exp()
    d_scores = weights * (upstream @ v.mT - delta[..., None]) * 0.5
    assert_gradients(outputs, torch.stack([d_scores @ k, d_scores.mT @ q, weights.mT @ upstream]), inputs)


def test_outputs_without_gradients():
    ct.autograd.launch(
        None, (1,), field_memory.route, (logits := leaf(4, 8), chosen := integers(*[(0, 0)] * 4), 4, 8, 2)
    )
    assert torch.equal(chosen, logits.topk(2).indices.int())


@pytest.mark.parametrize("by_data", [False, True])
def test_atomic_sums_do_not_depend_on_their_order(by_data, monkeypatch):
    @ct.kernel
    def repeat(x, ids, out, BY_DATA: ct.Constant[bool]):
        at = ct.bid(0) * 8 + ct.arange(8, dtype=ct.int32)
        ct.store(out, ct.bid(0), ct.gather(x, ct.gather(ids, at) if BY_DATA else at % 2))

    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: by_data)
    x, out = leaf(2), torch.empty(256)
    ct.autograd.launch(None, (32,), repeat, (x, torch.arange(256) % 2, out, by_data))
    terms = torch.randn(128, 2) * (4 * torch.randn(128, 2)).exp()
    sums = [torch.autograd.grad(out, x, terms[torch.randperm(128)].flatten(), retain_graph=True)[0] for _ in range(4)]
    assert all(torch.equal(each, sums[0]) for each in sums)
    torch.testing.assert_close(sums[0], terms.double().sum(0).float())


def test_reproducible_atomics_beside_writes_that_are_undone_in_order(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    test_gradients("attention_varlen")
