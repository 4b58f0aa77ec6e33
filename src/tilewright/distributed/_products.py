"""The two products of tensor parallelism. Shards go round a ring, and each transfer overlaps a product."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.ops._host import as_rows, check, wrong_shapes
from tilewright.ops._matmul import matmul, multiply
from tilewright.runtime.pytorch.functions import first_order


class _Ring:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")

    def behind(self, steps: int) -> int:
        return (self.rank - steps) % self.size

    @contextmanager
    def passing(self, outgoing: Tensor, incoming: Tensor) -> Iterator[None]:
        """Sends to the next rank and receives from the one before, while the block runs."""
        send = dist.P2POp(dist.isend, outgoing, group=self.group, group_peer=self.behind(-1))
        receive = dist.P2POp(dist.irecv, incoming, group=self.group, group_peer=self.behind(1))
        transfers = dist.batch_isend_irecv([send, receive])
        yield
        for transfer in transfers:
            transfer.wait()

    def gather_and_multiply(self, shard: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """All the ranks' rows, and their product with `other`."""
        rows, out = shard.new_empty(self.size, *shard.shape), shard.new_empty(self.size, len(shard), other.shape[1])

        def work(rank: int) -> None:
            multiply(rows[rank], other, out=out[rank])

        rows[self.rank] = shard
        for step in range(self.size - 1):
            with self.passing(rows[self.behind(step)], rows[self.behind(step + 1)]):
                work(self.behind(step))
        work(self.behind(-1))
        return rows.flatten(0, 1), out.flatten(0, 1)

    def multiply_and_scatter(self, rows: Tensor, other: Tensor) -> Tensor:
        """Each rank's sum starts at the rank after it, and gains a term at every stop on its way home."""
        shards = rows.unflatten(0, (self.size, len(rows) // self.size))
        total = matmul(shards[self.behind(1)], other)
        for step in range(2, self.size + 1):
            with self.passing(total, earlier := torch.empty_like(total)):
                term = matmul(shards[self.behind(step)], other)
            total = term.add_(earlier)
        return total


class _GatheredProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, other: Tensor, ring: _Ring) -> Tensor:
        rows, out = ring.gather_and_multiply(shard, other)
        ctx.save_for_backward(rows, other)
        ctx.ring = ring
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        (rows, other), wanted, d_out = ctx.saved_tensors, ctx.needs_input_grad, d_out.contiguous()
        d_shard = ctx.ring.multiply_and_scatter(d_out, other.T) if wanted[0] else None
        return d_shard, matmul(rows.T, d_out) if wanted[1] else None, None


class _ScatteredProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, other: Tensor, ring: _Ring) -> Tensor:
        ctx.save_for_backward(rows, other)
        ctx.ring = ring
        return ring.multiply_and_scatter(rows, other)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_shard: Tensor) -> tuple:
        rows, other = ctx.saved_tensors
        d_out, d_rows = ctx.ring.gather_and_multiply(d_shard, other.T)
        return d_rows, matmul(rows.T, d_out) if ctx.needs_input_grad[1] else None, None


def _check(name: str, input: Tensor, other: Tensor) -> None:
    check(name, input=input, other=other)
    if input.ndim < 2 or other.ndim != 2 or input.shape[-1] != len(other):
        raise wrong_shapes(name, "the shapes must be [M, ..., K] and [K, N]", input=input, other=other)


def all_gather_matmul(input: Tensor, other: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Joins the ranks' `input`s along the first axis, and multiplies them by this rank's `other`.

    `[M, ..., K]` and `[K, N]` give `[ranks * M, ..., N]`. Every rank's `input` has the same shape.
    """
    _check("all_gather_matmul", input, other)
    ring = _Ring(group)
    out = _GatheredProduct.apply(as_rows(input), other, ring)
    return out.view(ring.size * len(input), *input.shape[1:-1], other.shape[1])


def matmul_reduce_scatter(input: Tensor, other: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Sums `input @ other` over the ranks, and gives each its share of the first axis.

    `[ranks * M, ..., K]` and `[K, N]` give `[M, ..., N]`. Only K may differ between ranks.
    """
    _check("matmul_reduce_scatter", input, other)
    ring = _Ring(group)
    if len(input) % ring.size:
        raise wrong_shapes("matmul_reduce_scatter", f"the {ring.size} ranks must get equal shares", input=input)
    out = _ScatteredProduct.apply(as_rows(input), other, ring)
    return out.view(len(input) // ring.size, *input.shape[1:-1], other.shape[1])
