"""Making arrays, casting pointers, and advising the caches."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tilewright import lang
from tilewright.core.dtypes import DType, float32, int32, int64, uint64
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.ir.types import Handle
from tilewright.lang import operands
from tilewright.lang.operands import as_dtype, as_integer, as_member, as_tuple, constant_flag, convert, expected
from tilewright.simt import pointers
from tilewright.simt.context import Allocation, context, require_ampere
from tilewright.simt.enums import CachePolicy, MemorySpace, PrefetchLevel
from tilewright.simt.pointers import Array, Local, Pointer, PointerType, address_in, as_alignment, as_pointer, dense
from tilewright.simt.values import Scalar, emit, integer, intrinsic, wrap
from tilewright.thread import ops, simt

MOST_ALIGNMENT = 1024  # of a block's shared memory itself
MOST_LOCAL_BYTES = 512 * 1024


def _element_type(dtype: Any) -> DType:
    if (element := as_dtype(dtype)).is_pointer:
        raise TileUnsupportedFeatureError("An array cannot hold pointers; bitcast() them to integers")
    return element


def _sizes(given: Any, what: str) -> tuple[Any, ...]:
    sizes = (operands.as_index(as_integer(size, f"Each of the {what}")) for size in as_tuple(given))
    return tuple(size if known(size) is None else int(size) for size in sizes)


def _extents(shape: Any) -> tuple[Any, ...]:
    extents = _sizes(shape, "extents")
    if any((known(extent) or 0) < 0 for extent in extents):
        raise expected("Every extent", "0 or more", shape)
    return extents


@intrinsic
def shared_array(shape: Any, dtype: Any, dynamic: bool = False, alignment: Any = None) -> Array:
    """An array in shared memory, which the threads of a block have in common. It starts undefined.

    If it is `dynamic`, its shape may be computed from the kernel's arguments and `thread_count`.
    """
    current, element, extents = context(), _element_type(dtype), _extents(shape)
    if (aligned := as_alignment(alignment, element.bytes)) > MOST_ALIGNMENT:
        raise TileValueError(f"Shared memory can be aligned to at most {MOST_ALIGNMENT} bytes, not {aligned}")
    if all(isinstance(extent, int) for extent in extents):
        offset = builder().constant(0, int32)
        current.allocations[offset] = Allocation(math.prod(extents) * element.bytes, aligned)
        start = wrap(offset)
    elif constant_flag(dynamic, "`dynamic`"):
        start = _allocate_at_launch(math.prod(convert(extent, int64) for extent in extents) * element.bytes, aligned)
    else:
        raise TileTypeError("A shared array's shape must be constant, unless it is made with dynamic=True")
    return dense(pointers.pointer_at(emit(ops.SharedBase(), int32) + start, element, MemorySpace.SHARED), extents)


def _allocate_at_launch(size: Any, alignment: int) -> Any:
    current = context()
    if current.nesting or current.target is None:
        raise TileUnsupportedFeatureError(
            "A shared array whose shape is not constant must be made in a SIMT kernel, "
            "before any run-time branch, loop or return"
        )
    offset, used = current.dynamic or (builder().constant(0, int32), builder().constant(0, int64))
    allocation = current.allocations.setdefault(offset, Allocation(None, alignment))
    allocation.alignment = max(allocation.alignment, alignment)
    start = (wrap(used) + (alignment - 1)) & -alignment
    current.dynamic = offset, ir(start + lang.maximum(size, 0))
    return wrap(offset) + convert(start, int32)


@dataclass(frozen=True)
class LocalArray:
    array: Array

    def __enter__(self) -> Array:
        return self.array

    def __exit__(self, *failure: Any) -> None:
        """Registers need no freeing."""


@intrinsic
def local_array(shape: Any, dtype: Any, alignment: Any = None) -> LocalArray:
    """For a `with` statement: an array of the thread's own, which starts undefined.

    It stays in registers if every index is constant once loops are unrolled.
    """
    element, extents = _element_type(dtype), operands.constant_ints(shape, "a local array's shape")
    as_alignment(alignment, 1)
    if min(extents, default=1) < 1 or math.prod(extents) * element.bytes > MOST_LOCAL_BYTES:
        raise TileValueError(f"A local array has 1 element to {MOST_LOCAL_BYTES} bytes, but its shape is {extents}")
    if element is pointers.mbarrier:
        raise TileTypeError("An mbarrier must be in shared memory")
    (variable,) = builder().emit(ops.Variable(), Handle(element, (math.prod(extents),)))
    base = Pointer(operands.constant(0, int32), pointers.pointer_type(element, MemorySpace.LOCAL), Local(variable))
    return LocalArray(dense(base, extents))


def _retyped(pointer: Pointer, pointee: DType | None) -> Pointer:
    if isinstance(pointer._home, Local) and pointee not in (None, pointer._home.variable.dtype):
        raise TileUnsupportedFeatureError("A local array cannot be seen as another dtype; bitcast() its elements")
    return replace(pointer, dtype=pointers.pointer_type(pointee, pointer.memory_space))


@intrinsic
def reinterpret_pointer_as_array(pointer: Any, dtype: Any, shape: Any, strides: Any = None) -> Array:
    """The array of `dtype` that starts at a pointer. Without `strides`, its last axis is the fastest."""
    base, extents = _retyped(as_pointer(pointer, "`pointer`"), _element_type(dtype)), _extents(shape)
    if strides is None:
        return dense(base, extents)
    if len(steps := _sizes(strides, "strides")) != len(extents):
        raise TileTypeError(f"An array with {len(extents)} extents needs as many strides, not {len(steps)}")
    return Array(base, extents, steps)


@intrinsic
def address_space_cast(value: Any, memory_space: MemorySpace) -> Pointer:
    """The same place as a GENERIC pointer, or as one of the space that it really is in."""
    pointer, space = as_pointer(value, "`value`"), as_member(memory_space, MemorySpace, "`memory_space`")
    home = pointer._home
    if space is not MemorySpace.GENERIC and not (space is MemorySpace.LOCAL and isinstance(home, Local)):
        shared, home = (ops.Space.SHARED, ops.Space.CLUSTER), pointers.SPACES.get(space)
        if home is not pointer._home and not (home in shared and pointer._home in shared):
            raise TileTypeError(f"{pointer!r} does not point into {space.name} memory")
    return Pointer(pointer._address, pointers.pointer_type(pointer.dtype.pointee, space), home)


@intrinsic
def bitcast(x: Any, /, dtype: Any) -> Any:
    """The same bits as another type of the same width. Pointers convert with each other and with integers."""
    dtype = as_dtype(dtype)
    if not isinstance(x, Pointer):
        return (
            pointers.from_bits(operands.as_tile(x), dtype) if isinstance(dtype, PointerType) else lang.bitcast(x, dtype)
        )
    if isinstance(dtype, PointerType):
        return address_space_cast(_retyped(x, dtype.pointee), dtype.space)
    return pointers.to_bits(x, dtype)


@intrinsic
def dtype_of(value: Any, /) -> DType:
    """The type of a number, a vector's or an array's elements, or a pointer."""
    return value.dtype if isinstance(value, Pointer | Array) else operands.as_tile(value).dtype


# ---- Caches


@intrinsic
def prefetch(address: Any, /, *, level: PrefetchLevel, eviction_priority: CachePolicy | None = None) -> None:
    """Brings the line of global memory at a pointer into a cache."""
    where = as_member(level, PrefetchLevel, "`level`").name
    if eviction_priority is not None:
        require_ampere("An eviction priority")
        kept = (CachePolicy.L2_EVICT_LAST, CachePolicy.L2_EVICT_NORMAL)
        if eviction_priority not in kept or level is not PrefetchLevel.L2:
            raise TileValueError("A prefetch's priority is L2_EVICT_LAST or L2_EVICT_NORMAL, at the level L2")
        where = eviction_priority.value
    builder().emit(simt.Ptx(f"prefetch.global.{where} [$0];", (address_in(address, "`address`", ops.Space.GLOBAL),)))


@intrinsic
def prefetch_uniform(address: Any, /) -> None:
    """Brings the line at a pointer into the uniform cache."""
    builder().emit(simt.Ptx("prefetchu.L1 [$0];", (address_in(address, "`address`", ops.Space.GLOBAL),)))


def _priorities(primary: Any, secondary: Any) -> str:
    require_ampere("A cache policy")
    if secondary not in (CachePolicy.L2_EVICT_FIRST, CachePolicy.L2_EVICT_UNCHANGED):
        raise expected("`secondary_policy`", "L2_EVICT_FIRST or L2_EVICT_UNCHANGED", secondary)
    return f"{as_member(primary, CachePolicy, '`primary_policy`').value}.{secondary.value}"


@intrinsic
def create_fractional_cache_policy(
    primary_policy: CachePolicy,
    /,
    *,
    fraction: Any = 1.0,
    secondary_policy: CachePolicy = CachePolicy.L2_EVICT_UNCHANGED,
) -> Scalar:
    """An L2 policy, as a uint64, under which a `fraction` of the accesses get the primary priority."""
    share = ir(convert(operands.as_scalar(fraction, "`fraction`"), float32))
    code = f"createpolicy.fractional.{_priorities(primary_policy, secondary_policy)}.b64 $0, $1;"
    return emit(simt.Ptx(code, (share,), pure=True), uint64)


@intrinsic
def create_range_cache_policy(
    base_address: Any,
    primary_size: Any,
    total_size: Any,
    primary_policy: CachePolicy,
    /,
    *,
    secondary_policy: CachePolicy = CachePolicy.L2_EVICT_UNCHANGED,
) -> Scalar:
    """An L2 policy, as a uint64, under which the first `primary_size` bytes get the primary priority."""
    base = address_in(base_address, "`base_address`", ops.Space.GLOBAL)
    sizes = integer(primary_size, "`primary_size`"), integer(total_size, "`total_size`")
    code = f"createpolicy.range.global.{_priorities(primary_policy, secondary_policy)}.b64 $0, [$1], $2, $3;"
    return emit(simt.Ptx(code, (base, *sizes), pure=True), uint64)
