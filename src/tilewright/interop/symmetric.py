"""PyTorch's symmetric memory: one allocation on each rank's GPU, which all the ranks can address."""

from dataclasses import replace
from typing import Any

from tilewright.lang.multicast import MulticastArray
from tilewright.runtime import arrays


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
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    wholes = (handle.get_buffer(rank, (size,), tensor.dtype) for rank in range(handle.world_size))
    copies = tuple(
        tensor if rank == handle.rank else whole.as_strided(shape, strides, offset) for rank, whole in enumerate(wholes)
    )
    if not handle.multicast_ptr:
        return MulticastArray(copies)
    local = arrays.describe(tensor)
    assert local is not None
    return MulticastArray(copies, (replace(local, address=handle.multicast_ptr + offset * tensor.element_size()),))
