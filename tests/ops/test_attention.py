import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ops.reference import BF16, F16, F32, assert_close, assert_matches, random

from tilewright import ops
from tilewright.ops._host import MACHINES, Machine


def check(device, heads, queries, keys, features, dtype, layout="dense", mask=None, gradients=True, **options):
    """`heads` and `features` are pairs: of the queries and the keys, and of the keys and the values."""
    shapes = (heads[0], queries, features[0]), (heads[1], keys, features[0]), (heads[1], keys, features[1])
    inputs = [random(2, *shape, dtype=dtype, device=device, layout=layout) for shape in shapes]
    options["enable_gqa"] = heads[0] != heads[1]
    ours, theirs = (partial(module.scaled_dot_product_attention, **options) for module in (ops, F))
    if mask is not None:
        ours = partial(ours, attn_mask=mask.to(device))
        theirs = partial(theirs, attn_mask=mask.double() if mask.is_floating_point() else mask)
    assert_matches(ours, theirs, *inputs, gradients=gradients)


@pytest.mark.parametrize("queries, keys", [(300, 300), (150, 270), (270, 150)])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_queries(device, queries, keys, causal):
    check(device, (4, 2), queries, keys, (64, 64), F16, is_causal=causal)


def test_wide_heads(device):
    check(device, (2, 2), 384, 384, (128, 128), BF16, is_causal=True)


def test_odd_features_and_strides(device):
    check(device, (2, 2), 37, 75, (20, 9), F32, "strided", scale=-0.3)


@pytest.mark.parametrize("keys", [1, 77, 5000])
def test_decoding(device, keys):
    check(device, (4, 1), 1, keys, (64, 64), F16, gradients=False)


def test_decoding_splits_the_keys_among_blocks(device, monkeypatch):
    monkeypatch.setitem(MACHINES, torch.device("cpu"), Machine(is_gpu=False, processors=100))
    mask = torch.arange(3000) < torch.tensor([2900, 5]).view(2, 1, 1, 1)
    check(device, (4, 2), 1, 3000, (64, 64), F16, mask=mask, gradients=False)


def test_boolean_mask_that_hides_a_whole_row(device):
    mask = torch.rand(2, 1, 70, 140) < 0.7
    mask[0, 0, 3] = False
    check(device, (2, 2), 70, 140, (32, 32), F16, mask=mask)


@pytest.mark.parametrize("shape", [(1, 2, 1, 144), (2, 1, 70, 1)])
def test_masks_that_are_repeated(device, shape):
    check(device, (2, 2), 70, 144, (32, 32), F16, mask=20 + random(*shape))


def test_additive_mask(device):
    mask = random(70, 140)
    mask[:, :130:2], mask[5, :135] = -math.inf, torch.finfo(F32).min
    check(device, (2, 2), 70, 140, (32, 32), F32, mask=mask)


@pytest.mark.parametrize("shape, window", [((2, 150, 140), None), ((1, 1, 1, 140), 40)])
def test_a_mask_that_is_learned(device, shape, window):
    inputs = [random(2, 2, length, 16, device=device) for length in (150, 140, 140)]
    mask = random(*shape)
    mask[..., 3] = -math.inf
    is_hidden = (torch.arange(150)[:, None] - torch.arange(140)).abs() >= (window or 999)

    def plain(q, k, v, mask):
        return (q @ k.mT / 4 + mask).masked_fill(is_hidden, -math.inf).softmax(-1) @ v

    assert_matches(partial(ops.scaled_dot_product_attention, window=window), plain, *inputs, mask.to(device))


def test_a_row_that_is_masked_throughout_by_the_least_float_weighs_all_keys_alike(device):
    mask = torch.zeros(70, 140)
    mask[5] = torch.finfo(F32).min

    def plain(q, k, v):
        return (q @ k.mT / 32**0.5 + mask).softmax(-1) @ v

    inputs = [random(2, 2, length, 32, device=device) for length in (70, 140, 140)]
    assert_matches(partial(ops.scaled_dot_product_attention, attn_mask=mask.to(device)), plain, *inputs)


def near(queries, keys, causal, window, shift=0):
    distance = torch.arange(queries)[:, None] + shift - torch.arange(keys)
    return (distance.abs() < (window or math.inf)) & ((distance >= 0) | (not causal))


@pytest.mark.parametrize("queries, keys, causal, window", [(400, 400, True, 210), (300, 150, False, 7)])
def test_windows(device, queries, keys, causal, window):
    ours = partial(ops.scaled_dot_product_attention, is_causal=causal, window=window, enable_gqa=True)
    theirs = partial(F.scaled_dot_product_attention, attn_mask=near(queries, keys, causal, window), enable_gqa=True)
    shapes = (4, queries), (2, keys), (2, keys)
    assert_matches(ours, theirs, *(random(2, *shape, 32, device=device) for shape in shapes))


@pytest.mark.parametrize("causal, window", [(True, None), (False, None), (True, 20)])
def test_packed_sequences(device, causal, window):
    """Some are empty, some have more queries than keys, and there are spare tokens at both ends."""
    lengths = [(200, 200), (0, 3), (1, 90), (40, 25), (4, 0), (70, 70)]
    offsets = (torch.tensor([(2, 1), *lengths]).cumsum(0).T).to(device)
    mask = torch.block_diag(*(near(q, k, causal, window, k - q) for q, k in lengths))
    mask = F.pad(mask, (1, 2, 2, 5))

    def theirs(*inputs):
        heads_first = (x.transpose(0, 1) for x in inputs)
        return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)

    def ours(*inputs):
        return ops.varlen_attention(*inputs, *offsets, is_causal=causal, window=window)

    shapes = (mask.shape[0], 4), (mask.shape[1], 2), (mask.shape[1], 2)
    assert_matches(ours, theirs, *(random(*shape, 32, device=device) for shape in shapes))


@pytest.mark.parametrize("queries, window, page", [(1, None, 16), (3, 50, 5)])
def test_paged_cache_whose_unused_slots_hold_nan(device, monkeypatch, queries, window, page):
    monkeypatch.setitem(MACHINES, torch.device("cpu"), Machine(is_gpu=False, processors=100))
    lengths, width = [700, 0, 37], 700 // page + 1
    table = torch.randperm(3 * width).view(3, width)
    query, caches = random(3, 6, queries, 24), torch.full((2, 3 * width, page, 2, 24), math.nan)
    expected = []
    for q, pages, length in zip(query, table, lengths):
        keys_and_values, at = random(2, length, 2, 24), torch.arange(length)
        caches[:, pages[at // page], at % page] = keys_and_values
        pages[-(-length // page) :] = -7
        mask = near(queries, length, True, window, length - queries)
        expected.append(F.scaled_dot_product_attention(q, *keys_and_values.transpose(1, 2), mask, enable_gqa=True))
    arguments = (x.to(device) for x in (query, *caches, table, torch.tensor(lengths)))
    assert_close(ops.paged_attention(*arguments, window=window), torch.stack(expected))


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3)])
def test_any_number_of_batch_axes(device, batch):
    inputs = [random(*batch, 37, 20, device=device) for _ in range(3)]
    mask = torch.rand(*batch[-1:], 37, 37, device=device) < 0.7
    assert_matches(ops.scaled_dot_product_attention, F.scaled_dot_product_attention, *inputs, mask, gradients=False)


@pytest.mark.parametrize("shared", [(1, 2), (2, 1), (2,)])
def test_keys_and_values_broadcast(device, shared):
    query, key, value = (random(*outer, 37, 20, device=device) for outer in ((2, 2), shared, shared))
    assert_matches(ops.scaled_dot_product_attention, F.scaled_dot_product_attention, query, key, value)


@pytest.mark.parametrize("queries, keys", [(0, 75), (37, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    check(device, (2, 2), queries, keys, (20, 9), F32)
