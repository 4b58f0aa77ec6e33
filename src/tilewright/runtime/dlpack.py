"""Reads arrays through DLPack, both version 1 and the unversioned protocol before it."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from tilewright.core.dtypes import DType
from tilewright.runtime.buffers import HOST, Buffer, Device, dtype_named, row_major


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_READ_ONLY, _COPIED = 1, 2
_LEGACY_STREAM = 1
# 3 and 11 are pinned host memory, and 13 is managed memory.
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 11: "cpu", 13: "cuda", 14: "xpu"}
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def describe(array: Any, stream: int) -> Buffer:
    """The array's memory, which its library makes ready for work on `stream`.

    The capsule is borrowed, not consumed: it is the buffer's owner, and releases the array when it goes.
    """
    device = device_of(array)
    streams = {"cuda": stream or _LEGACY_STREAM, "rocm": stream}  # the protocol numbers no other device's
    options = {"stream": streams[device.kind]} if device.kind in streams else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 1), copy=False, **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    return Buffer(address, _dtype(tensor), shape, strides, device, capsule, bool(flags & (_READ_ONLY | _COPIED)))


def device_of(array: Any) -> Device:
    device_type, ordinal = array.__dlpack_device__()
    if device_type not in _DEVICE_KINDS:
        raise TypeError(f"DLPack device type {int(device_type)} is neither the CPU nor a CUDA, ROCm or oneAPI GPU")
    return HOST if (kind := _DEVICE_KINDS[device_type]) == "cpu" else Device(kind, ordinal)


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"DLPack version {managed.major} is not supported")
    return managed.tensor, managed.flags


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes == 1 and tensor.code in _SIZED_TYPES:
        return dtype_named(f"{_SIZED_TYPES[tensor.code]}{tensor.bits}")
    if tensor.lanes == 1 and tensor.bits == 8 and tensor.code in _BYTE_TYPES:
        return dtype_named(_BYTE_TYPES[tensor.code])
    raise TypeError(f"DLPack type {tensor.code} with {tensor.lanes} x {tensor.bits} bits is not supported")
