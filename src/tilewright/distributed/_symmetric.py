"""Memory of which each rank has a copy that every rank's kernels can address."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as ct


@dataclass(frozen=True)
class Symmetric:
    """One tensor on each rank. `copies` has them in the order of the ranks, and `multicast` writes to all."""

    rank: int
    copies: tuple[Tensor, ...]
    multicast: ct.MulticastArray

    @property
    def local(self) -> Tensor:
        """This rank's copy."""
        return self.copies[self.rank]


def symmetric_zeros(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, group: dist.ProcessGroup | None = None
) -> Symmetric:
    """Allocates a tensor of zeros on each rank, all on one node. Every rank calls it, with the same shape and dtype.

    On GPUs this is PyTorch's symmetric memory, and on CPUs a file that every rank maps.
    """
    group, device = group or dist.group.WORLD, torch.device(device)
    if len(asked := set(_from_all((tuple(shape), dtype, device.type), group))) > 1:
        raise ValueError(f"symmetric_zeros: the ranks ask for different tensors: {sorted(asked, key=str)}")
    if math.prod(shape) < 1:
        raise ValueError(f"symmetric_zeros: a tensor of shape {list(shape)} has no elements")
    if device.type == "cpu":
        array = ct.MulticastArray(_mapped(shape, dtype, group))
    else:
        from torch.distributed import _symmetric_memory

        local = _symmetric_memory.empty(tuple(shape), dtype=dtype, device=device).zero_()
        array = ct.multicast_array_from_torch_symmetric_memory(local, group)
        torch.cuda.synchronize(device)
        dist.barrier(group)  # No rank may write to a copy that is still being cleared.
    return Symmetric(dist.get_rank(group), array._copies, array)


def _mapped(shape: Sequence[int], dtype: torch.dtype, group: dist.ProcessGroup | None) -> tuple[Tensor, ...]:
    size = math.prod(shape)
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="tilewright-", dir=folder) as file:
        file.truncate(size * dtype.itemsize)
        paths = _from_all(file.name, group)
        if not all(_from_all(all(map(os.path.exists, paths)), group)):
            raise RuntimeError("symmetric_zeros: the ranks must be on one node")
        copies = tuple(torch.from_file(path, shared=True, size=size, dtype=dtype).view(*shape) for path in paths)
        dist.barrier(group)  # A mapping outlives its file's name.
    return copies


def _from_all(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
