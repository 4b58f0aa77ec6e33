"""The code that an H100 would get: its results in the simulator, and what ptxas makes of it."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.reference import BF16, F16, assert_matches, random

import tilewright as ct
from tilewright import ops
from tilewright.ops._host import MACHINES, Machine


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setitem(MACHINES, torch.device("cpu"), Machine(is_gpu=True, processors=4))
    with ct.backend("sim"):
        yield


def test_attention_and_its_gradients():
    ours, theirs = (partial(each.scaled_dot_product_attention, is_causal=True) for each in (ops, F))
    assert_matches(ours, theirs, *(random(1, 1, 200, 128, dtype=BF16) for _ in range(3)))


@pytest.mark.parametrize("features, causal", [(128, True), (64, False)])
def test_attention_is_pipelined_and_fits_the_registers(monkeypatch, features, causal):
    reports = []
    monkeypatch.setattr(
        ct, "launch", lambda stream, grid, kernel, args: reports.append(ct.explain(kernel, args, "sm_90"))
    )
    inputs = [torch.empty(1, 4, 1024, features, dtype=BF16, requires_grad=True) for _ in range(3)]
    out = ops.scaled_dot_product_attention(*inputs, is_causal=causal)
    torch.autograd.grad(out, inputs, torch.empty_like(out))
    assert len(reports) == 3
    for report in reports:
        assert "wgmma" in report.ptx and "loaded ahead by TMA" in str(report)
        assert report.spill_bytes == 0 and "ptxas:" not in str(report), report
    assert "ld.global" not in reports[-1].ptx


def test_the_gated_backward_pass_makes_only_wide_accesses(monkeypatch):
    reports = []

    def explain_one(stream, grid, kernel, args):
        if kernel.__name__ == "gated_backward":
            reports.append(ct.explain(kernel, args, "sm_90"))

    monkeypatch.setattr(ct, "launch", explain_one)
    out = mlp()
    out.backward(torch.empty_like(out))
    (report,) = reports
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", report.ptx)
    assert accesses and all(".v4." in access for access in accesses)
    assert report.spill_bytes == 0 and "m64n256" in report.ptx


def test_linear_and_its_gradients():
    assert_matches(ops.linear, F.linear, random(130, 72, dtype=F16), random(136, 72, dtype=F16), random(136, dtype=F16))


def test_layer_norm_and_its_gradients():
    ours, theirs = (lambda x, *rest, each=each: each.layer_norm(x, (200,), *rest) for each in (ops, F))
    assert_matches(ours, theirs, random(9, 200), random(200), random(200))


def test_fused_epilogues():
    target = torch.randint(136, (130,))

    def ours(x, gate, up, down):
        return ops.linear_cross_entropy(ops.gated_mlp(x, gate, up, down, residual=x), gate, target).to(x.dtype)

    def theirs(x, gate, up, down):
        hidden = x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
        return F.cross_entropy(F.linear(hidden, gate), target)

    x, gate, up, down = (random(*shape, dtype=BF16) / 8 for shape in ((130, 72), (136, 72), (136, 72), (72, 136)))
    assert_matches(ours, theirs, x, gate, up, down)


def empty(*shape):
    return torch.empty(shape, dtype=F16, requires_grad=True)


def causal_attention():
    query, key = empty(1, 4, 1024, 128), empty(1, 2, 1024, 128)
    return ops.scaled_dot_product_attention(query, key, empty(*key.shape), is_causal=True, enable_gqa=True)


def mlp():
    return ops.gated_mlp(empty(512, 512), empty(512, 512), empty(512, 512), empty(512, 512))


@pytest.mark.parametrize("capability, layer", [(75, causal_attention), (86, causal_attention), (89, mlp)])
def test_tiles_are_chosen_to_fit_the_card(monkeypatch, capability, layer):
    reports, gpu_code = [], f"sm_{capability}"
    monkeypatch.setitem(MACHINES, torch.device("cpu"), Machine(is_gpu=True, processors=4, capability=capability))
    monkeypatch.setattr(ct, "launch", lambda stream, grid, *call: reports.append(ct.explain(*call, gpu_code)))
    out = layer()
    out.backward(torch.empty_like(out))
    assert len(reports) >= 3
    for report in reports:
        assert report.spill_bytes == 0, report
