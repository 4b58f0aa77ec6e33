"""Machine code with what its launch needs, and its stored form."""

import json
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.target import Target
from tilewright.thread.kernel import ListColumn, Slot, TensorMap

# A stored binary is this header, then a line of JSON with the small fields, the cubin and the PTX.
_HEADER = struct.Struct("<4sII")  # magic, version, the CRC-32 of the rest
_MAGIC = b"TWCU"
_VERSION = 2
_READABLE = (1, 2)
"""Version 2 only adds to version 1: tensor maps of slices, lists and reductions, and a target that imitates another."""


@dataclass(frozen=True)
class Binary:
    """The parameters are one for each of `arguments`, then the tensor maps by value.

    The fields that `thread.kernel.Kernel` also has mean the same here.
    """

    name: str
    symbol: str
    target: Target
    toolkit: tuple[int, int]  # NVRTC's version
    disabled: frozenset[str]  # the optimisations that it was compiled without
    cubin: bytes
    ptx: bytes
    arguments: tuple[DType, ...]
    tensor_maps: tuple[TensorMap, ...]
    threads: int
    shared_bytes: int
    cluster: int
    persistent: bool
    cooperative: bool
    parts: int = 1

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if not isinstance(value, bytes)}
        line = json.dumps(fields | {"cubin": len(self.cubin)}, default=_plain).encode()
        rest = line + b"\n" + self.cubin + self.ptx
        return _HEADER.pack(_MAGIC, _VERSION, zlib.crc32(rest)) + rest

    @staticmethod
    def from_bytes(data: bytes) -> "Binary":
        """Raises ValueError if `data` is damaged or of another version."""
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise ValueError("this is not a stored CUDA kernel")
        _, version, checksum = _HEADER.unpack_from(data)
        if version not in _READABLE:
            raise ValueError(f"the stored CUDA kernel has format version {version}, not {_VERSION}")
        rest = data[_HEADER.size :]
        if zlib.crc32(rest) != checksum:
            raise ValueError("the stored CUDA kernel is damaged")
        line, _, code = rest.partition(b"\n")
        fields = json.loads(line)
        fields.update(
            target=Target(**fields["target"]),
            toolkit=tuple(fields["toolkit"]),
            disabled=frozenset(fields["disabled"]),
            cubin=code[: fields["cubin"]],
            ptx=code[fields["cubin"] :],
            arguments=tuple(map(dtypes.named, fields["arguments"])),
            tensor_maps=tuple(_tensor_map(**stored) for stored in fields["tensor_maps"]),
        )
        return Binary(**fields)


def _plain(value: Any) -> Any:
    if isinstance(value, DType):
        return value.name
    return sorted(value) if isinstance(value, frozenset) else vars(value)


def _tensor_map(
    dtype: str, base: dict, extents: list, strides: list, box: list, swizzle: int, base_extents: Sequence = ()
) -> TensorMap:
    numbers = tuple(map(_number, extents)), tuple(map(_number, strides))
    return TensorMap(dtypes.named(dtype), _number(base), *numbers, (*box,), swizzle, tuple(map(_number, base_extents)))


def _number(stored: dict | int) -> Any:
    if isinstance(stored, int):
        return stored
    return ListColumn(**stored) if "column" in stored else Slot(**stored)
