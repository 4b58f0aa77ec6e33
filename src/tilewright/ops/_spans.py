"""Masks of attention in which each query sees one run of keys, and the runs move only forward.

Windows, packed sequences and padding all have that form, with or without causality. It takes two numbers for each
query instead of one for each score, and tells a kernel which tiles it can skip.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import cdiv, run
from tilewright.ops._tiles import Int, positions


class Spans(NamedTuple):
    """Each field is the starts and the stops of runs, as int32 `[batch or 1, position]`."""

    of_queries: tuple[Tensor, Tensor]  # the keys that each query sees
    of_keys: tuple[Tensor, Tensor]  # the queries that see each key


def _from_queries(starts: Tensor, stops: Tensor, keys: int) -> Spans:
    """A key is seen by the queries whose runs have started but not yet stopped."""
    starts, stops = starts.int(), stops.int()
    key = torch.arange(keys, dtype=torch.int32, device=starts.device).repeat(starts.shape[0], 1)
    stopped, started = (torch.searchsorted(each, key, right=True, out_int32=True) for each in (stops, starts))
    return Spans((starts, stops), (stopped, started))


def _around(position: Tensor, first: Tensor, end: Tensor, keys: int, causal: bool, window: int | None) -> Spans:
    """For queries that stand at `position`, in sequences whose keys go from `first` up to `end`."""
    reach = keys + position.shape[0]
    if window is not None:
        reach = min(reach, window)
    starts, stops = position - (reach - 1), position + (1 if causal else reach)
    return _from_queries(starts.clamp(first, end)[None], stops.clamp(first, end)[None], keys)


def window_spans(queries: int, keys: int, causal: bool, window: int, device: torch.device) -> Spans:
    position = torch.arange(queries, device=device)
    return _around(position, position.new_zeros(()), position.new_full((), keys), keys, causal, window)


@ct.kernel
def check_offsets(offsets, tokens, TILE: Int):
    at = positions(ct.bid(0), TILE)
    offset = ct.gather(offsets, at, padding_value=tokens)
    following = ct.gather(offsets, at + 1, padding_value=tokens)
    ct.assert_((offset >= 0) & (offset <= following), "the offsets must rise, from 0 to at most the number of tokens")


def packed_spans(
    query_offsets: Tensor, key_offsets: Tensor, queries: int, keys: int, causal: bool, window: int | None
) -> Spans:
    """The host reads no offset, so it never waits for the device."""
    for offsets, tokens in (query_offsets, queries), (key_offsets, keys):
        run(check_offsets, (cdiv(offsets.shape[0], 256),), offsets, tokens, 256)
    query = torch.arange(queries, dtype=query_offsets.dtype, device=query_offsets.device)
    following = torch.searchsorted(query_offsets.contiguous(), query, right=True)
    # Outside every sequence these two are equal, which leaves a query no keys.
    own, following = (following - 1).clamp(min=0), following.clamp(max=query_offsets.shape[0] - 1)
    first, end = key_offsets[own], key_offsets[following]
    return _around(query + (end - query_offsets[following]), first, end, keys, causal, window)


def mask_spans(mask: Tensor) -> Spans | None:
    """The spans of a boolean mask `[batch, query, key]`, if it has that form. The host waits for the answer."""
    keys = mask.shape[2]
    numbers = mask.view(torch.uint8)
    starts = numbers.argmax(2)
    stops = torch.where(mask.any(2), keys - numbers.flip(2).argmax(2), 0)
    starts, stops = starts.cummax(1).values, stops.cummax(1).values
    key = torch.arange(keys, device=mask.device)
    rebuilt = (starts[..., None] <= key).logical_and_(key < stops[..., None])
    return _from_queries(starts, stops, keys) if torch.equal(rebuilt, mask) else None
