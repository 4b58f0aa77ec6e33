"""The examples in the docstrings, and what bad arguments are told."""

import doctest
import re

import pytest
import torch
from torch import ones

import tilewright as ct
from tilewright import ops

attend = ops.scaled_dot_product_attention
FP8 = ones(4, 64).to(torch.float8_e4m3fn)
CLASSES = torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize("name", ops.__all__)
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder().find(getattr(ops, name), globs={"ops": ops, "torch": torch})
    with ct.backend("interp"):
        failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def moe(ids, width=8):
    return ops.mixture_of_experts(ones(1, width), ones(2, 4, 8), ones(2, 4, 8), ones(2, 8, 4), ids, ones(ids.shape))


def packed(offsets):
    return ops.varlen_attention(*ones(3, 4, 1, 8), torch.tensor(offsets))


def paged(pages, length):
    return ops.paged_attention(ones(1, 1, 1, 8), *ones(2, 3, 2, 1, 8), torch.tensor([pages]), torch.tensor([length]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ops.gelu([1.0]), TypeError, "gelu: `input` must be a torch.Tensor, not list"),
        (lambda: ops.gelu(ones(2).double()), TypeError, "`input` is torch.float64; use torch.float16 or"),
        (lambda: ops.gelu(ones(2), "erf"), ValueError, "must be 'none' or 'tanh', not 'erf'"),
        (lambda: ops.swiglu(ones(2), ones(3)), ValueError, "`gate` is [2], `up` is [3]"),
        (lambda: ops.swiglu(ones(2), None), TypeError, "`up` must be a torch.Tensor, not NoneType"),
        (lambda: ops.softmax(ones(2, 2), 2), IndexError, "softmax: a tensor with 2 axes has no axis 2"),
        (lambda: ops.layer_norm(ones(2, 3), (2,)), ValueError, "`normalized_shape` [2], but `input` is [2, 3]"),
        (lambda: ops.rms_norm(ones(2, 3), 3, ones(3).half()), TypeError, "`weight` is torch.float16, but `input`"),
        (lambda: ops.matmul(ones(2, 3), ones(2, 3)), ValueError, "the inner sizes must agree"),
        (lambda: ops.matmul(ones(2, 3, 3), ones(4, 3, 3)), ValueError, "the batch axes must broadcast"),
        (lambda: ops.matmul(ones(3, 3), ones(3, 3, device="meta")), ValueError, "`other` is on meta, but `input`"),
        (lambda: ops.matmul(ones(3, 3), ones(3, 3), activation="tanh"), ValueError, "not 'tanh'"),
        (lambda: ops.linear(ones(3), ones(2, 3), ones(3)), ValueError, "[..., K], [N, K] and [N]"),
        (lambda: ops.scaled_matmul(FP8, FP8.T, ones(4, 2), ones(1, 4)), ValueError, "the scales must be [4, 1]"),
        (lambda: attend(ones(4, 2, 8), ones(2, 2, 8), ones(2, 2, 8)), ValueError, "with `enable_gqa`"),
        (lambda: attend(ones(2, 8), ones(2, 4), ones(2, 8)), ValueError, "`key` is [2, 4]"),
        (lambda: attend(*ones(3, 2, 8), ones(3, 3)), ValueError, "the mask must broadcast"),
        (lambda: attend(*ones(3, 2, 1024)), ValueError, "at most 256 features"),
        (lambda: attend(*ones(3, 2, 8), dropout_p=0.1), NotImplementedError, "has no dropout"),
        (lambda: ops.rotary_embedding(ones(1, 1, 2, 4), *ones(2, 2, 4)), ValueError, "with 2 P at most D"),
        (lambda: ops.cross_entropy(ones(4, 3), ones(4)), TypeError, "`target` is torch.float32; use torch.int64"),
        (lambda: ops.cross_entropy(ones(5, 3), CLASSES), ValueError, "`input` is [5, 3], `target` is [4]"),
        (lambda: ops.cross_entropy(ones(4, 3), CLASSES + 3), ct.TileAssertionError, "not one of the classes"),
        (lambda: ops.cross_entropy(ones(4, 3), CLASSES, ones(4)), ValueError, "one factor for each class"),
        (lambda: ops.cross_entropy(ones(4, 3), CLASSES, ones(3), label_smoothing=0.1), NotImplementedError, "not both"),
        (lambda: attend(ones(2, 1, 2, 8), *ones(2, 3, 1, 2, 8)), ValueError, "the batch axes must broadcast"),
        (lambda: moe(torch.tensor([[0]]), 7), ValueError, "`input` is [1, 7]"),
        (lambda: moe(torch.tensor([[2]])), ct.TileAssertionError, "not the number of an expert"),
        (lambda: attend(*ones(3, 2, 8), window=0), ValueError, "`window` must be None or a positive integer, not 0"),
        (lambda: packed([0, 3, 2]), ct.TileAssertionError, "the offsets must rise"),
        (lambda: packed([0, 5]), ct.TileAssertionError, "at most the number of tokens"),
        (lambda: packed([[0, 4]]), ValueError, "`cu_seqlens_q` is [1, 2]"),
        (lambda: paged([0, 3], 4), ct.TileAssertionError, "a page that the cache does not have"),
        (lambda: paged([0, 1], 5), ct.TileAssertionError, "a length does not fit the table"),
        (lambda: ops.gated_mlp(ones(3), *ones(3, 2, 3)), ValueError, "`down` is [2, 3]"),
        (lambda: ops.gated_mlp(ones(3), *ones(3, 3, 3), residual=ones(4)), ValueError, "`residual` is [4]"),
        (lambda: ops.linear_cross_entropy(ones(4, 3), ones(5, 2), CLASSES), ValueError, "`weight` is [5, 2]"),
        (lambda: ops.linear_cross_entropy(*ones(2, 4, 3), CLASSES + 4), ct.TileAssertionError, "one of the classes"),
        (lambda: ops.linear_cross_entropy(*ones(2, 4, 3), CLASSES, chunk_size=2.5), ValueError, "integer, not 2.5"),
        (lambda: ops.quantize_4bit(ones(2, 48), 32), ValueError, "whole groups of 32, but `weight` is [2, 48]"),
        (lambda: ops.linear_4bit(ones(32), ones(2, 32)), TypeError, "must be a Weight4bit"),
        (lambda: ops.linear_4bit(ones(64), ops.quantize_4bit(ones(2, 32), 32)), ValueError, "`input` is [64]"),
        (lambda: ops.transpose(ones(3)), IndexError, "transpose: a tensor with 1 axes has no axis -2"),
        (lambda: ops.fft(ones(3), dim=1), IndexError, "fft: a tensor with 1 axes has no axis 1"),
        (lambda: ops.fft(ones(3, requires_grad=True)), NotImplementedError, "fft has no gradient"),
    ],
)
def test_bad_arguments(call, error, message):
    with ct.backend("interp"), pytest.raises(error, match=re.escape(message)):
        call()
