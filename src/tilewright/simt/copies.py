"""Copies that go on while the thread does: TMA, cp.async and st.async."""

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import uint16, uint32, uint64
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.core.modes import MemoryScope
from tilewright.core.target import Feature
from tilewright.frontend.session import builder
from tilewright.frontend.values import computed, describe, ir, known
from tilewright.ir.nodes import Op, Values
from tilewright.lang import operands
from tilewright.lang.operands import as_member, as_tuple, constant_flag, constant_int, expected
from tilewright.simt.context import blackwell_only, context, require_ampere, require_feature
from tilewright.simt.enums import MemorySpace, SwizzleMode, TensorMapL2Promotion, TMALoadMode, TMAStoreMode
from tilewright.simt.mbarriers import own_mbarrier
from tilewright.simt.pointers import Array, Pointer, address_in, pointer_type
from tilewright.simt.values import adopt, emit, flag, integer, intrinsic, reinterpret
from tilewright.thread import kernel, ops, simt

_SHARED = (ops.Space.SHARED, ops.Space.CLUSTER)


def swizzle_bytes(swizzle: Any) -> int:
    if as_member(swizzle, SwizzleMode, "`swizzle`").value > SwizzleMode.SWIZZLE_128B.value:
        raise blackwell_only(swizzle)
    return swizzle.value and 16 << swizzle.value


# ---- TMA


@dataclass(eq=False)
class TensorMap:
    """A description of an array and of the boxes that TMA moves out of and into it. See `tensor_map_tiled`."""

    _number: int
    _description: kernel.TensorMap
    _is_reversed: bool  # whether the user's last axis is the innermost

    def get_transaction_bytes(self, *, mode: TMALoadMode = TMALoadMode.TILE) -> int:
        """What an mbarrier must expect for one box, even if the box leaves the array."""
        _check_mode(mode, TMALoadMode)
        return math.prod(self._description.box) * self._description.dtype.bytes

    def as_opaque_ptr(self) -> Pointer:
        """The descriptor's address, which can stand for the map."""
        return Pointer(emit(simt.TensorMapAddress(self._number), uint64), pointer_type(None, MemorySpace.GENERIC), self)

    def _coordinates(self, given: Any) -> Values:
        coordinates = tuple(integer(each, "A coordinate") for each in as_tuple(given))
        if len(coordinates) != len(self._description.box):
            raise TileTypeError(f"The tensor map takes {len(self._description.box)} coordinates, not {describe(given)}")
        return coordinates[::-1] if self._is_reversed else coordinates


def _at_launch(number: Any) -> kernel.Slot | int:
    if (constant := known(number)) is not None:
        return int(constant)
    if (value := computed(number)) not in context().slots:
        raise TileUnsupportedFeatureError(
            "A tensor map is made before the launch, so its array's address, shape and strides must be "
            "arguments of the kernel, or constants"
        )
    return kernel.Slot(context().slots.index(value))


@intrinsic
def tensor_map_tiled(
    array: Array,
    tile_shape: Any,
    *,
    order: Any = "C",
    swizzle: SwizzleMode = SwizzleMode.SWIZZLE_NONE,
    l2_promotion: TensorMapL2Promotion = TensorMapL2Promotion.NONE,
) -> TensorMap:
    """A tensor map for boxes of an argument. Loads give zeros outside the array, and stores are clipped.

    `order` is "C", "F" or a permutation, as for tile loads. `tile_shape` and coordinates list the
    axes in that order, of which the first or the last must have a stride of 1. Where a
    signature does not say which, it is the one that comes later in the array.
    """
    require_feature(Feature.TMA, "A tensor map")
    as_member(l2_promotion, TensorMapL2Promotion, "`l2_promotion`")
    if not isinstance(array, Array) or array._base._home is not ops.Space.GLOBAL or not 1 <= array.ndim <= 5:
        raise expected("`array`", "an array of 1 to 5 axes in global memory", array)
    named = {"C": tuple(range(array.ndim)), "F": tuple(reversed(range(array.ndim)))}
    axes = operands.as_permutation(named.get(order, order) if isinstance(order, str) else order, array.ndim)
    if len(box := operands.constant_ints(tile_shape, "`tile_shape`")) != array.ndim:
        raise TileTypeError(f"{array!r} needs a box of {array.ndim} sides, not {box}")
    ends = [end for end in (0, -1) if known(array.strides[axes[end]]) == 1]
    if not ends and not context().knows_unit_strides:  # the caller of exported code promises it
        ends = [end for end in (0, -1) if known(array.strides[axes[end]]) is None]
    if not ends:
        raise TileValueError("TMA needs an array whose first or last axis, in `order`, has a stride of 1")
    if is_reversed := max(ends, key=lambda end: axes[end]) == -1:
        axes, box = axes[::-1], box[::-1]

    width, row = swizzle_bytes(swizzle), box[0] * array.dtype.bytes
    if not all(1 <= side <= 256 for side in box):
        raise TileValueError(f"Each side of a box must be from 1 to 256, unlike in {describe(tile_shape)}")
    if row % 16 or (width and row != width):
        raise TileValueError(f"A row of this box has {row} bytes, and must have {width or 'a multiple of 16'}")
    if not isinstance(base := _at_launch(array._base._address), kernel.Slot):
        raise TileUnsupportedFeatureError("A tensor map's array must be an argument of the kernel")
    extents, strides = (tuple(_at_launch(sizes[axis]) for axis in axes) for sizes in (array.shape, array.strides))
    dtype = dtypes.float32 if array.dtype is dtypes.tfloat32 else array.dtype
    description, maps = kernel.TensorMap(dtype, base, extents, strides[1:], box, width), context().tensor_maps
    if description not in maps:
        maps.append(description)
    return TensorMap(maps.index(description), description, is_reversed)


def _as_map(value: Any) -> TensorMap:
    if not isinstance(found := value._home if isinstance(value, Pointer) else value, TensorMap):
        raise expected("The descriptor", "a tensor map", value)
    return found


def _check_mode(mode: Any, cls: Any) -> None:
    if as_member(mode, cls, "`mode`").name == "IM2COL":
        raise TileUnsupportedFeatureError(
            f"{mode} is unsupported: it needs a map that tensor_map_tiled() does not make"
        )
    if mode.name != "TILE":
        raise blackwell_only(mode)


def _emit_if(predicate: Any, op: Op) -> None:
    b = builder()
    if predicate is None:
        b.emit(op)
    else:
        b.if_(flag(predicate, "`predicate`"), lambda: b.emit(op))


@intrinsic
def prefetch_tensor_map(tensor_map: Any, /, *, predicate: Any = None) -> None:
    """Brings a descriptor into TMA's cache."""
    _emit_if(predicate, simt.Ptx("prefetch.tensormap [$0];", (ir(_as_map(tensor_map).as_opaque_ptr()._address),)))


@intrinsic
def copy_async_bulk_tensor_global_to_shared(
    src_tensor_map_descriptor: Any,
    src_coordinates: Any,
    dst_memory: Any,
    mbarrier: Any,
    /,
    *,
    im2col_offsets: Any = (),
    multicast_mask: Any = None,
    l2_cache_hint: Any = None,
    mode: TMALoadMode = TMALoadMode.TILE,
    cta_group: Any = None,
    predicate: Any = None,
) -> None:
    """Starts to load the box whose first element is at the coordinates. The mbarrier counts its bytes.

    With a `multicast_mask`, each block of the cluster that has a bit in it gets the box and the count.
    """
    _check_mode(mode, TMALoadMode)
    if cta_group is not None:
        raise blackwell_only("`cta_group`")
    if as_tuple(im2col_offsets):
        raise TileTypeError("`im2col_offsets` does not apply to the mode TILE")
    source = _as_map(src_tensor_map_descriptor)
    box = source._number, source._coordinates(src_coordinates)
    to = address_in(dst_memory, "`dst_memory`", *_SHARED), address_in(mbarrier, "`mbarrier`", *_SHARED)
    if multicast_mask is None or known(multicast_mask):
        _emit_if(predicate, ops.TensorLoad(*box, *to, uint16.wrap(constant_int(multicast_mask or 0, "The mask"))))
    else:
        _emit_if(predicate, simt.TensorMulticast(*box, *to, integer(multicast_mask, "The mask", uint16)))


@intrinsic
def copy_async_bulk_tensor_shared_to_global(
    src_memory: Any,
    dst_tensor_map_descriptor: Any,
    dst_coordinates: Any,
    /,
    *,
    l2_cache_hint: Any = None,
    mode: TMAStoreMode = TMAStoreMode.TILE,
    predicate: Any = None,
) -> None:
    """Starts to store a box. Ordinary writes to its source need a fence for the ASYNC proxy first."""
    _check_mode(mode, TMAStoreMode)
    target, source = _as_map(dst_tensor_map_descriptor), address_in(src_memory, "`src_memory`", ops.Space.SHARED)
    _emit_if(predicate, ops.TensorStore(target._number, target._coordinates(dst_coordinates), source))


def pending_groups(count: Any) -> int:
    if (number := constant_int(count, "The number of groups")) < 0:
        raise expected("The number of groups", "0 or more", count)
    return number


@intrinsic
def copy_async_bulk_commit_group() -> None:
    """Makes a group of the TMA stores that this thread has started since the last one."""
    require_feature(Feature.TMA, "TMA")
    builder().emit(ops.AsyncCommit(bulk=True))


@intrinsic
def copy_async_bulk_wait_group(number_of_groups: Any, *, read: bool = False) -> None:
    """Waits until all but this many of the newest groups are done, or with `read`, have read their sources."""
    require_feature(Feature.TMA, "TMA")
    builder().emit(ops.AsyncWait(pending_groups(number_of_groups), bulk=True, reads=constant_flag(read, "`read`")))


# ---- cp.async


@intrinsic
def copy_async(src: Any, dst: Any, bytes: Any, /, *, valid: Any = None) -> None:
    """cp.async: starts to copy 4, 8 or 16 aligned bytes from global to shared memory. An extension.

    Where `valid` is false, nothing is read and zeros are written.
    """
    require_ampere("copy_async()")
    if (size := constant_int(bytes, "`bytes`")) not in (4, 8, 16):
        raise expected("`bytes`", "4, 8 or 16", bytes)
    places = address_in(dst, "`dst`", ops.Space.SHARED), address_in(src, "`src`", ops.Space.GLOBAL)
    builder().emit(ops.AsyncCopy(*places, size, None if valid is None else flag(valid, "`valid`")))


@intrinsic
def copy_async_commit_group() -> None:
    """Makes a group of this thread's calls of `copy_async` since the last one. An extension."""
    require_ampere("copy_async_commit_group()")
    builder().emit(ops.AsyncCommit())


@intrinsic
def copy_async_wait_group(number_of_groups: Any) -> None:
    """Waits until all but this many of the thread's newest groups have landed. An extension."""
    require_ampere("copy_async_wait_group()")
    builder().emit(ops.AsyncWait(pending_groups(number_of_groups)))


@intrinsic
def copy_async_mbarrier_arrive(mbar: Any) -> None:
    """Arrives at an mbarrier once this thread's copies so far have landed. An extension."""
    builder().emit(ops.AsyncArrive(own_mbarrier(mbar)))


# ---- st.async


@intrinsic
def store_async_cluster(destination_address: Any, value: Any, mbarrier: Any, /) -> None:
    """Starts to store 4, 8 or 16 bytes in a block of the cluster, where an mbarrier of that block counts them."""
    require_feature(Feature.CLUSTERS, "store_async_cluster()")
    data = adopt(operands.as_tile(value, "`value`"))
    if (bits := ir(data).size * data.dtype.bitwidth) not in (32, 64, 128):
        raise expected("`value`", "of 4, 8 or 16 bytes", value)
    address, barrier = (address_in(each, "Each pointer", *_SHARED) for each in (destination_address, mbarrier))
    builder().emit(simt.AsyncStore(address, ir(reinterpret(data, uint32, (bits // 32,))), barrier))


@intrinsic
def store_async_global(
    destination_address: Any, value: Any, /, *, scope: MemoryScope = MemoryScope.DEVICE, is_multimem: bool = False
) -> None:
    """Unsupported: only Blackwell has it."""
    raise blackwell_only("store_async_global()")
