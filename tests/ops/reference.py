"""Compares an operation, and its gradients, with PyTorch's in float64."""

import torch

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 2e-5, F16: 3e-3, BF16: 2e-2}


def random(*shape, dtype=F32, device="cpu", layout="dense"):
    """`strided` takes every other element from an odd address; `transposed` swaps the last two strides."""
    if layout == "strided":
        return torch.randn(*shape[:-1], 2 * shape[-1] + 1).to(device, dtype)[..., 1::2]
    if layout == "transposed" and len(shape) > 1:
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).to(device, dtype).mT
    return torch.randn(shape).to(device, dtype)


def assert_close(actual, expected, dtype=None):
    """Each element is within the type's tolerance of itself, or of the typical element."""
    tolerance = TOLERANCES[dtype or actual.dtype]
    finite = expected[expected.isfinite()]
    typical = finite.abs().square().mean().sqrt().item() if finite.numel() else 0.0
    actual = actual.detach().to(expected.device, expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=2 * tolerance * typical + 1e-7, equal_nan=True)


def assert_matches(ours, theirs, *inputs, gradients=True):
    leaves = [x.detach().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() if x.is_floating_point() else x.cpu() for x in inputs]
    actual, expected = ours(*leaves), theirs(*exact)
    assert (actual.dtype, actual.device) == (inputs[0].dtype, inputs[0].device)
    assert_close(actual, expected)
    if gradients:
        upstream = torch.randn_like(actual)
        actual.backward(upstream)
        expected.backward(upstream.cpu().double())
        for leaf, twin in zip(leaves, exact):
            if leaf.requires_grad:
                assert_close(leaf.grad, twin.grad)
