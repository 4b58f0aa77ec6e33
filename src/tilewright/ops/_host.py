"""What the operations share on the host: checks, tile sizes and launches."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as ct

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def run(kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
    """Launches on PyTorch's current stream. An empty grid needs no compiling."""
    if all(grid):
        ct.launch(None, grid, kernel, args)


def check(operation: str, dtypes: Sequence[torch.dtype] = FLOATS, /, **tensors: Tensor) -> None:
    """The tensors must share a device, and one of `dtypes`."""
    leader: Tensor | None = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operation}: `{name}` must be a torch.Tensor, not {type(tensor).__name__}")
        if leader is None:
            leader, first = tensor, name
            if tensor.dtype not in dtypes:
                raise TypeError(f"{operation}: `{name}` is {tensor.dtype}; use {' or '.join(map(str, dtypes))}")
        elif tensor.dtype != leader.dtype:
            raise TypeError(f"{operation}: `{name}` is {tensor.dtype}, but `{first}` is {leader.dtype}")
        elif tensor.device != leader.device:
            raise ValueError(f"{operation}: `{name}` is on {tensor.device}, but `{first}` is on {leader.device}")


def given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def check_axes(operation: str, tensor: Tensor, *axes: int) -> None:
    rank = max(tensor.ndim, 1)
    for axis in axes:
        if not -rank <= axis < rank:
            raise IndexError(f"{operation}: a tensor with {tensor.ndim} axes has no axis {axis}")


def wrong_shapes(operation: str, rule: str, **tensors: Tensor | None) -> ValueError:
    shapes = ", ".join(f"`{name}` is {list(each.shape)}" for name, each in tensors.items() if each is not None)
    return ValueError(f"{operation}: {rule}, but {shapes}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    for each in tensors:
        if each is not None and each.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_gradient(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise NotImplementedError(f"{what} has no gradient; detach the tensors, or use torch.no_grad()")


def optional(tensor: Tensor | None) -> tuple[Tensor, ...]:
    """A kernel's optional array is a tuple of one or none."""
    return () if tensor is None else (tensor,)


def as_rows(tensor: Tensor, axes: int = 1) -> Tensor:
    """A matrix whose rows are the last `axes` axes: a view, if there can be one."""
    if axes == 1 and tensor.ndim == 2:
        return tensor
    shape, split = tuple(tensor.shape), max(tensor.ndim - axes, 0)
    return tensor.reshape(math.prod(shape[:split]), math.prod(shape[split:]))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view costs the host half as much as a launch, so one that changes nothing is left out."""
    return tensor if tensor.shape == shape else tensor.view(shape)


def blank(tensor: Tensor) -> Tensor:
    """A contiguous tensor like this one, with nothing in it yet."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@functools.lru_cache(1024)
def side(extent: int, most: int = 1 << 30, least: int = 1) -> int:
    """The power of two that covers `extent`, kept between the bounds."""
    return min(max(1 << max(extent - 1, 0).bit_length(), least), most)


class Machine(NamedTuple):
    """What tile sizes are chosen for."""

    is_gpu: bool
    processors: int


MACHINES: dict[torch.device, Machine] = {}


def machine(tensor: Tensor) -> Machine:
    if (device := tensor.device) not in MACHINES:
        count = torch.cuda.get_device_properties(device).multi_processor_count if tensor.is_cuda else os.cpu_count()
        MACHINES[device] = Machine(tensor.is_cuda, count or 1)
    return MACHINES[device]


def row_tiling(matrix: Tensor, widest: int) -> tuple[tuple[int], tuple[int, int], bool]:
    """The grid and the tile for a kernel that works along rows, and whether a tile holds whole rows."""
    rows, columns = matrix.shape
    width = side(columns, widest)
    height = max(1024 // width, 1)
    return (cdiv(rows, height),), (height, width), columns <= width
