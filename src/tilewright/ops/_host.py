"""What the operations share on the host: checks, tile sizes and launches."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as ct
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.runtime.pytorch.functions import refuse_tangents
from tilewright.runtime.tracing import cached, under_torch_compile, untraced

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int64, torch.int32)


def run(kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
    """Launches on PyTorch's current stream. An empty grid needs no compiling."""
    if all(grid):
        ct.launch(None, grid, kernel, args)


def run_derived(kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
    """As `run`, but autograd records the launch, with backward kernels that are derived from this one."""
    ct.autograd.launch(None, grid, kernel, args)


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


def check_devices(operation: str, **tensors: Tensor) -> None:
    """Tensors of different types must still share a device."""
    (first, leader), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != leader.device:
            raise ValueError(f"{operation}: `{name}` is on {tensor.device}, but `{first}` is on {leader.device}")


def check_parameters(operation: str, input: Tensor, **parameters: Tensor) -> None:
    """Parameters that are applied in float32 may have that type, or else the input's."""
    if all(getattr(each, "dtype", None) == torch.float32 for each in parameters.values()):
        check(operation, input=input)
        check_devices(operation, input=input, **parameters)
    else:
        check(operation, input=input, **parameters)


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
    refuse_tangents(tensors)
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
    if axes == 1 and tensor.ndim >= 2:  # the usual case, by the call that costs the host least
        return tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    shape, split = tuple(tensor.shape), max(tensor.ndim - axes, 0)
    return tensor.reshape(math.prod(shape[:split]), math.prod(shape[split:]))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view costs the host half as much as a launch, so one that changes nothing is left out."""
    return tensor if tensor.shape == shape else tensor.view(shape)


def reshaped_result(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """As `shaped`, for a new tensor that nothing else holds. Autograd does not count the result as a view."""
    return tensor if tensor.shape == shape else torch.ops.aten._unsafe_view.default(tensor, shape)


def blank(tensor: Tensor) -> Tensor:
    """A contiguous tensor like this one, with nothing in it yet."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@cached
def side(extent: int, most: int = 1 << 30, least: int = 1) -> int:
    """The power of two that covers `extent`, kept between the bounds."""
    return min(max(1 << max(extent - 1, 0).bit_length(), least), most)


class Machine(NamedTuple):
    """What tile sizes are chosen for."""

    is_gpu: bool
    processors: int
    capability: int = 90  # of a GPU: 86 is sm_86

    @property
    def has_wgmma(self) -> bool:
        """Whether matmuls read their operands straight from shared memory, which leaves room for larger tiles."""
        return self.is_gpu and self.capability == 90

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or (dtype == torch.bfloat16 and self.capability >= 80)


MACHINES: dict[torch.device, Machine] = {}


def machine(tensor: Tensor) -> Machine:
    if under_torch_compile():
        return Machine(*_as_constants(tensor.device))
    return MACHINES.get(tensor.device) or _learn(tensor.device)


@untraced
def _as_constants(device: torch.device) -> tuple:
    return tuple(MACHINES.get(device) or _learn(device))


def _learn(device: torch.device) -> Machine:
    MACHINES[device] = _gpu(device) if device.type == "cuda" else Machine(False, os.cpu_count() or 1)
    return MACHINES[device]


def _gpu(device: torch.device) -> Machine:
    card, arch = torch.cuda.get_device_properties(device), settings.current().arch
    capability = Target.parse(arch).capability if arch else 10 * card.major + card.minor
    return Machine(True, card.multi_processor_count, capability)


_EXACT_WIDTHS = (768, 1280, 1536, 2560, 3072, 5120)
"""Rows of 3 or 5 x 2^k, which give each thread of a block that many vectors. Longer ones can lose by it."""


@cached
def _exact_side(extent: int, most: int) -> int:
    return extent if extent in _EXACT_WIDTHS and extent <= most else side(extent, most)


def row_tiling(matrix: Tensor, widest: int, exact: bool = False) -> tuple[tuple[int], tuple[int, int], bool]:
    """The grid and the tile for a kernel that works along rows, and whether a tile holds whole rows.

    The tile's width is a power of two, so that rows of like lengths share one compilation, unless it may be `exact`.
    """
    rows, columns = matrix.shape
    width = (_exact_side if exact else side)(columns, widest)
    height = max(1024 // width, 1)
    return (cdiv(rows, height),), (height, width), columns <= width
