"""TMA descriptors, encoded from a launch's slots."""

import ctypes
import functools
from typing import NamedTuple

from tilewright.backends.base import Slots, map_numbers
from tilewright.backends.cuda import driver
from tilewright.core.dtypes import DType, bfloat16, float16, float32, int32, int64, tfloat32
from tilewright.thread.kernel import TensorMap

SIZE = 128

# The driver's numbers for an unsigned element of so many bytes, for the types that TMA computes with, and for
# a swizzle of so many.
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_TYPES = {int32: 3, int64: 5, float16: 6, float32: 7, bfloat16: 9, tfloat32: 11}
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
L2_PROMOTION = 2  # 128 bytes


class Geometry(NamedTuple):
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


def data_type(dtype: DType) -> int:
    """The type matters to reductions, and for tfloat32, to which TMA rounds the float32 that it loads."""
    return _TYPES.get(dtype, _UNSIGNED[dtype.bytes])


def geometry(tensor_map: TensorMap, slots: Slots) -> Geometry | None:
    """The array that the map describes in this launch, or None if TMA cannot address it."""
    if (numbers := map_numbers(tensor_map, slots)) is None:
        return None
    address, extents, in_elements = numbers
    strides = tuple(
        16 if extent == 1 else stride * tensor_map.dtype.bytes  # a stride that is never taken is free
        for extent, stride in zip(extents[1:], in_elements)
    )
    addressable = (
        address % 16 == 0
        and all(0 < extent < 1 << 31 for extent in extents)
        and all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in strides)
    )
    return Geometry(address, extents, strides) if addressable else None


def encode(tensor_map: TensorMap, slots: Slots) -> bytes | None:
    """The descriptor, or None if there can be none for these slots."""
    array = geometry(tensor_map, slots)
    return array and _encode(array, tensor_map.dtype, tensor_map.box, tensor_map.swizzle)


@functools.lru_cache(maxsize=4096)
def _encode(array: Geometry, dtype: DType, box: tuple[int, ...], swizzle: int) -> bytes | None:
    cu = driver.api()
    try:
        encoded = driver.call(
            "cuTensorMapEncodeTiled",
            cu.CUtensorMapDataType(data_type(dtype)),
            len(box),
            array.address,
            [cu.cuuint64_t(extent) for extent in array.extents],
            [cu.cuuint64_t(stride) for stride in array.strides or (16,)],  # the driver wants a list at rank 1
            [cu.cuuint32_t(side) for side in box],
            [cu.cuuint32_t(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(SWIZZLES[swizzle]),
            cu.CUtensorMapL2promotion(L2_PROMOTION),
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    except driver.DriverError as error:
        if error.code != "CUDA_ERROR_INVALID_VALUE":
            raise
        return None
    return ctypes.string_at(encoded.getPtr(), SIZE)
