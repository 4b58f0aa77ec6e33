"""Comparing a kernel's derived gradients with PyTorch's."""

import pytest

import tilewright as ct

torch = pytest.importorskip("torch")
Int, ZERO, F32 = ct.Constant[int], ct.PaddingMode.ZERO, ct.float32


def leaf(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def assert_gradients(got, want, inputs, tolerance=2e-5):
    """The outputs and their gradients agree in norm. It gives the derived gradients."""
    upstream = torch.randn(want.shape, device=want.device).to(got.dtype)
    derived = torch.autograd.grad(got, inputs, upstream)
    expected = torch.autograd.grad(want, inputs, upstream.to(want.dtype))
    for ours, theirs in zip((got, *derived), (want, *expected)):
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()
    return derived


def check(kernel, grid, inputs, rest, reference, tolerance=2e-5, dtype=None):
    """For a kernel whose arguments are the inputs, a zeroed output, and the rest."""
    want = reference(*(each.double() if each.is_floating_point() else each for each in inputs))
    out = torch.zeros(want.shape, dtype=dtype or inputs[0].dtype, device=want.device)
    ct.autograd.launch(None, grid, kernel, (*inputs, out, *rest))
    return assert_gradients(out, want, [each for each in inputs if each.requires_grad], tolerance)
