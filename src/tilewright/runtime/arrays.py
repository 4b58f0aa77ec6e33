"""Finds the memory of NumPy, PyTorch and CuPy arrays, and of any with DLPack or the CUDA Array Interface."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.backends.cuda import driver
from tilewright.core.dtypes import DType
from tilewright.runtime import devices, dlpack
from tilewright.runtime.buffers import HOST, Buffer, Device, dtype_named, is_a, row_major
from tilewright.runtime.tracing import substituted

_UNMAPPED = 1 << 62  # above any real address


class NoMemoryError(TypeError):
    """The array is a fake or meta tensor, which has only a description."""


def describe(value: Any, stream: int | None = None) -> Buffer | None:
    """The memory of an array that will be used on `stream`, or None if `value` is not an array.

    Without a stream, it will be used on its device's current one.
    """
    if isinstance(value, np.ndarray):
        buffer = _strided(value.ctypes.data, value.dtype, value.shape, value.strides, HOST, value)
        buffer.read_only = not value.flags.writeable
    elif is_a(value, "torch", "Tensor"):
        buffer = _from_torch(value)
    elif is_a(value, "cupy", "ndarray"):
        device = Device("cuda", value.device.id)
        buffer = _strided(value.data.ptr, value.dtype, value.shape, value.strides, device, value)
    elif isinstance(value, Buffer):
        return value
    elif is_a(value, "jax.core", "Tracer"):
        raise TypeError("this array is being traced by JAX and has no memory yet; use ct.jax.cutile_call")
    elif hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        buffer = _from_dlpack(value, stream)
    elif hasattr(value, "__cuda_array_interface__"):
        buffer = _from_cuda_array_interface(value)
    else:
        return None
    if not buffer.address and buffer.size:
        raise TypeError(f"this {type(value).__name__} has no memory of its own; pass the array that holds its data")
    if buffer.address % buffer.dtype.bytes and buffer.size:
        raise ValueError(f"the array's address is not a multiple of its item size, {buffer.dtype.bytes}")
    return buffer


def is_abstract(tensor: Any) -> bool:
    """Whether a tensor is a fake or meta one, or a tracer's wrapper."""
    if tensor.is_meta:
        return True
    return type(tensor) is not sys.modules["torch"].Tensor and (
        is_a(tensor, "torch._subclasses.fake_tensor", "FakeTensor")
        or is_a(tensor, "torch._subclasses.functional_tensor", "FunctionalTensor")
    )


def example_of(tensor: Any, address: int = 0, number: Callable[[Any], int] = int) -> Buffer:
    """Describes a tensor without touching its memory. `number` gives an example of a size, which may be symbolic."""
    _check_is_dense(tensor)
    shape, strides = tuple(map(number, tensor.shape)), tuple(map(number, tensor.stride()))
    device = HOST if tensor.is_cpu or tensor.device.type == "meta" else torch_device(tensor)
    return Buffer(address, _torch_dtype(tensor.dtype), shape, strides, device, tensor)


def with_examples(args: Any, number: Callable[[Any], int] = int) -> Any:
    """The arguments with each fake or meta tensor described as if its storage were an allocation of its own."""
    starts: dict[int, int] = {}

    def described(tensor: Any) -> Any:
        if not is_abstract(tensor):
            return tensor
        start = starts.setdefault(tensor.untyped_storage()._cdata, _UNMAPPED + (len(starts) << 48))
        return example_of(tensor, start + number(tensor.storage_offset()) * tensor.element_size(), number)

    return substituted(args, sys.modules["torch"].Tensor, described) if "torch" in sys.modules else args


def is_example(buffer: Buffer) -> bool:
    """Whether an array is only described, and has no memory that could be read."""
    return buffer.owner is None or (is_a(buffer.owner, "torch", "Tensor") and is_abstract(buffer.owner))


def foreign_dtype(value: Any) -> DType | None:
    """The element type that a NumPy, PyTorch or JAX dtype stands for, or None if `value` is not one."""
    if is_a(value, "torch", "dtype"):
        return _torch_dtype(value)
    is_scalar_type = isinstance(value, type) and (
        issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    )
    return _numpy_dtype(np.dtype(value)) if is_scalar_type or isinstance(value, np.dtype) else None


def torch_device(tensor: Any) -> Device:
    """Where a tensor on a GPU lives. PyTorch's build for AMD calls its devices "cuda"."""
    kind = "rocm" if tensor.is_cuda and sys.modules["torch"].version.hip else tensor.device.type
    return Device(kind, tensor.device.index)


@functools.cache
def _numpy_dtype(dtype: np.dtype) -> DType:
    if not dtype.isnative:
        raise TypeError(f"the dtype {dtype.str} is not in this machine's byte order")
    return dtype_named(dtype.name)


@functools.cache
def _torch_dtype(dtype: Any) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."))


def _strided(
    address: int,
    kind: np.dtype,
    shape: Sequence[int],
    byte_strides: Sequence[int],
    device: Device,
    owner: Any,
) -> Buffer:
    dtype = _numpy_dtype(kind)
    if any(stride % dtype.bytes and extent > 1 for extent, stride in zip(shape, byte_strides)):
        raise ValueError(f"the strides {tuple(byte_strides)} are not multiples of the item size, {dtype.bytes}")
    return Buffer(address, dtype, tuple(shape), tuple(s // dtype.bytes for s in byte_strides), device, owner)


def _from_torch(tensor: Any) -> Buffer:
    if is_abstract(tensor):
        raise NoMemoryError("this needs tensors that hold data, not fake or meta ones")
    _check_is_dense(tensor)
    dtype = _torch_dtype(tensor.dtype)
    device = HOST if tensor.is_cpu else torch_device(tensor)
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * dtype.bytes:  # a view of storage that has been freed
        address = 0
    return Buffer(address, dtype, tuple(tensor.shape), tensor.stride(), device, tensor)


def _check_is_dense(tensor: Any) -> None:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError("only dense tensors that hold data are supported, not sparse or nested ones")
    if tensor.is_neg():
        raise ValueError("the tensor is a lazily negated view; call .resolve_neg() on it")


def _from_dlpack(array: Any, stream: int | None) -> Buffer:
    device = dlpack.device_of(array)
    if stream is None:
        stream = 0 if device.kind == "cpu" else devices.current_stream(device)
    buffer = dlpack.describe(array, stream)
    buffer.ready_on = stream
    return buffer


def _from_cuda_array_interface(array: Any) -> Buffer:
    interface = array.__cuda_array_interface__
    if interface.get("stream") == 0:
        raise ValueError("the CUDA Array Interface forbids stream 0; 1 is the default stream, and None is no stream")
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    (address, read_only), shape = interface["data"], interface["shape"]
    kind = _dtype_of_typestr(interface["typestr"])
    strides = interface.get("strides") or [kind.itemsize * stride for stride in row_major(shape)]
    ordinal = driver.device_of(address) if address else None  # an empty array has no address
    device = Device("cuda", driver.device().ordinal if ordinal is None else ordinal)
    buffer = _strided(address, kind, shape, strides, device, array)
    buffer.read_only = read_only
    buffer.producer = interface.get("stream")
    return buffer


def _dtype_of_typestr(typestr: str) -> np.dtype:
    """The CUDA Array Interface has no name for bfloat16, so PyTorch and CuPy call it two raw bytes."""
    if typestr != "<V2":
        return np.dtype(typestr)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
