"""PyTorch's symmetric memory: one allocation on each rank's GPU, which all the ranks can address."""

from dataclasses import replace
from typing import Any

from tilewright.lang.multicast import MulticastArray
from tilewright.runtime import arrays

_GRANULE = 2 << 20
"""An allocation and its multicast mapping both start at a multiple of this."""


def multicast_array_from_torch_symmetric_memory(tensor: Any, group: Any) -> MulticastArray:
    """Every rank's copy of a tensor from `torch.distributed._symmetric_memory.empty`. For the host only.

    `group` is a process group or its name. If the tensor has not been through `rendezvous`, every
    rank must make this call. Where the GPUs have no NVLink multicast, kernels write each copy in turn.
    """
    if not arrays.is_a(tensor, "torch", "Tensor") or not tensor.is_cuda:
        raise TypeError("a multicast array is made from a PyTorch tensor in a GPU's symmetric memory")
    from torch.distributed import _symmetric_memory

    handle = _symmetric_memory.rendezvous(tensor, group)
    if handle is None:
        raise ValueError("the tensor is not in symmetric memory; allocate it with _symmetric_memory.empty()")
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    itemsize = tensor.element_size()
    size = tensor.untyped_storage().nbytes() // itemsize
    start = getattr(handle, "offset", 0)  # a memory pool shares out one allocation among several tensors
    wholes = (handle.get_buffer(rank, (size,), tensor.dtype, start // itemsize) for rank in range(handle.world_size))
    copies = tuple(
        tensor if rank == handle.rank else whole.as_strided(shape, strides, offset) for rank, whole in enumerate(wholes)
    )
    if not (multicast := _multicast_address(handle, start)):
        return MulticastArray(copies)
    local = arrays.describe(tensor)
    assert local is not None
    return MulticastArray(copies, (replace(local, address=multicast + offset * itemsize),))


def _multicast_address(handle: Any, start: int) -> int | None:
    """The multicast address of the storage that lies `start` bytes into its allocation, if it can be known.

    Some versions of PyTorch add `start` to `multicast_ptr` and others do not, which its alignment tells.
    """
    if not handle.multicast_ptr or not start:
        return handle.multicast_ptr or None
    if start % _GRANULE == 0:
        return None
    added = (handle.multicast_ptr - handle.buffer_ptrs[handle.rank]) % _GRANULE
    return {0: handle.multicast_ptr + start, start % _GRANULE: handle.multicast_ptr}.get(added)
