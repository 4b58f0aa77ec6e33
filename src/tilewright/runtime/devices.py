"""What a launch needs of a GPU. NVIDIA's driver serves if it can be loaded, and PyTorch otherwise."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from tilewright.backends.cuda import driver, memory
from tilewright.backends.triton import devices as through_torch
from tilewright.runtime.buffers import Device, is_a


def using(device: Device) -> AbstractContextManager[Any]:
    """Makes the device this thread's current one."""
    return driver.using(device.ordinal) if _has_driver(device) else through_torch.using(*device)


def table(device: Device, data: bytes, stream: int) -> AbstractContextManager[int]:
    """The address of a copy of `data`, for the kernels that are launched on `stream` inside the block."""
    return memory.table(data, stream) if _has_driver(device) else through_torch.table(device.kind, data)


def current_stream(device: Device, array: Any = None) -> int:
    """CuPy's current stream if `array` is CuPy's, else PyTorch's if that is in use, else the default one."""
    if not _has_driver(device):
        return through_torch.current_stream(*device)
    if is_a(array, "cupy", "ndarray"):
        return sys.modules["cupy"].cuda.get_current_stream(device.ordinal).ptr
    torch = sys.modules.get("torch")
    return torch.cuda.current_stream(device.ordinal).cuda_stream if torch and torch.cuda.is_initialized() else 0


def explicit(device: Device, stream: int) -> int:
    """The stream's handle in a form that means the same to every caller of the driver."""
    return driver.LEGACY_STREAM if stream == 0 and _has_driver(device) else stream


def is_capturing(device: Device, stream: int) -> bool:
    """Whether work on the stream is being recorded into a graph."""
    return driver.is_capturing(stream) if _has_driver(device) else through_torch.is_capturing(device.kind)


def given_stream(stream: Any) -> int | None:
    """The handle of a launch's stream; or None, which leaves it to the arrays."""
    return None if stream is None else stream_handle(stream)


def stream_handle(stream: Any) -> int:
    """Beyond CUDA's own streams it takes those that PyTorch has for the CPU, for Intel GPUs and for any device."""
    if is_a(stream, "torch.cpu", "Stream"):
        return 0
    if is_a(stream, "torch", "Stream") and not hasattr(stream, "cuda_stream"):
        return stream.sycl_queue if hasattr(stream, "sycl_queue") else stream.native_handle
    return driver.stream_handle(stream)


def _has_driver(device: Device) -> bool:
    return device.kind == "cuda" and driver.available()
