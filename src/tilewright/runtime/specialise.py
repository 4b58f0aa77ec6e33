"""What a compiled kernel is told about its arguments.

Each fact lets the compiler use wider accesses or drop a mask, and each costs a recompilation when
it changes, so the classes are few. The native launch path must tell apart all that these do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.dtypes import DType, int32, int64
from tilewright.core.signature import ArraySpec, ScalarSpec, Size
from tilewright.lang.annotations import ArrayAnnotation
from tilewright.runtime.buffers import Buffer

VECTOR_BYTES = 16
SECTOR_BYTES = 32
ROUND_COUNT = 16
INT32_ELEMENTS = 1 << 31


def integer_spec(dtype: DType, value: int) -> ScalarSpec:
    """A stride of 1 makes accesses contiguous. So does a round size, even as a modulus, if it is not negative."""
    if value == 1:
        return ScalarSpec(dtype, constant=1)
    if value >= 0 and value % ROUND_COUNT == 0:
        return ScalarSpec(dtype, ROUND_COUNT, nonnegative=True)
    return ScalarSpec(dtype)


def array_spec(array: Buffer, annotation: ArrayAnnotation) -> ArraySpec:
    """The facts about one array by itself. `alias_groups` tells how it lies among the others."""
    itemsize = array.dtype.bytes
    extents = [Size(divisor=_first_divisor(n, ROUND_COUNT, VECTOR_BYTES // itemsize)) for n in array.shape]
    strides = [_stride_class(stride, itemsize) for stride in array.strides]
    for axis in annotation.static_shape_dims:
        extents[axis] = Size(array.shape[axis])
    for axis in annotation.static_stride_dims:
        strides[axis] = Size(array.strides[axis])
    return ArraySpec(
        array.dtype,
        tuple(extents),
        tuple(strides),
        index_dtype=int64 if is_huge(array) else annotation.index_dtype,
        alignment=VECTOR_BYTES if array.address % VECTOR_BYTES == 0 else itemsize,
        overlaps_itself=_overlaps_itself(array),
    )


def common_spec(specs: Sequence[ArraySpec]) -> ArraySpec:
    """What holds for all the arrays of a list, which have one dtype and rank."""
    return replace(
        specs[0],
        extents=tuple(map(_common_size, zip(*(spec.extents for spec in specs)))),
        strides=tuple(map(_common_size, zip(*(spec.strides for spec in specs)))),
        index_dtype=int64 if any(spec.index_dtype is int64 for spec in specs) else int32,
        alignment=min(spec.alignment for spec in specs),
        overlaps_itself=any(spec.overlaps_itself for spec in specs),
    )


def alias_groups(parameters: Sequence[Sequence[Buffer]]) -> list[int | None]:
    """For each parameter, given as its arrays, the first parameter that a chain of overlaps joins it to.

    Arrays overlap if their ranges of addresses do. A parameter that overlaps nothing gets None.
    """
    groups: list[int | None] = [None] * len(parameters)
    ranges = sorted((*a.bounds, n) for n, arrays in enumerate(parameters) for a in arrays if a.size)
    reach, holder = 0, 0
    for start, stop, number in ranges:
        if start < reach:
            joined = {holder, number} | {g for g in (groups[holder], groups[number]) if g is not None}
            groups = [min(joined) if n in joined or g in joined else g for n, g in enumerate(groups)]
        if stop > reach:
            reach, holder = stop, number
    return groups


def _first_divisor(value: int, *candidates: int) -> int:
    return next((divisor for divisor in candidates if value % divisor == 0), 1)


def _stride_class(stride: int, itemsize: int) -> Size:
    """A negative stride is always unknown, so that code for aligned rows never meets one."""
    if stride == 1:
        return Size(1)
    if stride < 0:
        return Size()
    return Size(divisor=_first_divisor(stride, SECTOR_BYTES // itemsize, VECTOR_BYTES // itemsize))


def _common_size(sizes: Sequence[Size]) -> Size:
    if len(set(sizes)) == 1:
        return sizes[0]
    return Size(divisor=math.gcd(*(size.divisor for size in sizes)))


def is_huge(array: Buffer) -> bool:
    start, stop = array.bounds
    return max((stop - start) // array.dtype.bytes, *array.shape, *map(abs, array.strides), 0) >= INT32_ELEMENTS


def _overlaps_itself(array: Buffer) -> bool:
    """False if each axis steps over all that the axes with smaller strides cover."""
    covered = 1
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape)):
        if extent > 1 and stride < covered:
            return array.size > 0
        covered += stride * max(extent - 1, 0)
    return False
