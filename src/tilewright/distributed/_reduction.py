"""An all-reduce in one kernel, for the small tensors of decoding."""

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as ct
from tilewright.distributed._signals import signal, wait
from tilewright.distributed._symmetric import symmetric_zeros
from tilewright.ops._host import FLOATS, cdiv, check, refuse_gradient, run
from tilewright.ops._tiles import Int, read, write

_TILE = 2048
_GPU_BLOCKS = 32  # They wait for other ranks' blocks, so all must be resident at once.


@ct.kernel
def all_reduce(x, out, stages, counters, RANK: Int):
    """Each block publishes its tiles, meets the same block of every rank, and sums the tiles of all.

    A counter `[rank, block]` says how many rounds that block has published. A rank can be one round
    ahead of another but not two, so the rounds alternate between the two rows of a stage.
    """
    block, tiles = ct.bid(0), ct.num_tiles(x, 0, _TILE)
    round = ct.load(counters[RANK], (RANK, block), ()) + 1
    row = (round % 2).astype(ct.int32)
    for j in range(block, tiles, ct.num_blocks(0)):
        write(stages[RANK], (row, j), read(x, j, _TILE)[None, :])
    for theirs in ct.static_iter(counters):
        signal(theirs, (RANK, block))
    for rank in range(len(counters)):
        wait(counters[RANK], (rank, block), round)
    for j in range(block, tiles, ct.num_blocks(0)):
        total = ct.zeros((1, _TILE), ct.float32)
        for stage in ct.static_iter(stages):
            total += read(stage, (row, j), (1, _TILE))
        write(out, j, total.reshape((_TILE,)))


class AllReduce:
    """Sums tensors of up to `capacity` elements over the ranks of one node, with no call into NCCL or Gloo.

    Every rank makes one, and then calls it with the same shapes in the same order, on one stream.
    All get the same bits, since all add in float32 in the order of the ranks.
    """

    def __init__(
        self, capacity: int, dtype: torch.dtype, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> None:
        if dtype not in FLOATS:
            raise TypeError(f"AllReduce: `dtype` is {dtype}; use {' or '.join(map(str, FLOATS))}")
        self._capacity, tiles = capacity, cdiv(capacity, _TILE)
        self._blocks = min(tiles, _GPU_BLOCKS if torch.device(device).type == "cuda" else 1)
        self._stages = symmetric_zeros((2, tiles * _TILE), dtype, device, group)
        self._counters = symmetric_zeros((dist.get_world_size(group), self._blocks), torch.int64, device, group)

    def __call__(self, input: Tensor) -> Tensor:
        """The sum, as a new tensor. There is no gradient."""
        stages = self._stages
        check("AllReduce", (stages.local.dtype,), input=input)
        refuse_gradient("AllReduce", input)
        if input.numel() > self._capacity:
            raise ValueError(f"AllReduce: `input` has {input.numel()} elements, but the capacity is {self._capacity}")
        out = input.new_empty(input.shape)
        run(
            all_reduce,
            (self._blocks,),
            input.reshape(-1),
            out.view(-1),
            stages.copies,
            self._counters.copies,
            stages.rank,
        )
        return out
