"""mma.sync and wgmma, which are extensions, and the sharing out of registers.

Fragments are Vectors whose elements are in the order that the PTX ISA gives for each instruction.
"""

from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import DType, uint32, uint64
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.core.target import Feature
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, leaves, map_leaves
from tilewright.ir.nodes import Op, Value, types_of
from tilewright.lang.operands import as_dtype, as_tile, constant_flag, constant_int, expected
from tilewright.simt.context import context, require_feature
from tilewright.simt.copies import pending_groups, swizzle_bytes
from tilewright.simt.enums import SwizzleMode
from tilewright.simt.pointers import address_in
from tilewright.simt.values import Scalar, Vector, emit, flag, integer, intrinsic, reinterpret, wrap
from tilewright.thread import ops

_FP8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_INT8 = (dtypes.int8, dtypes.uint8)
_HALF_OR_SINGLE = (dtypes.float16, dtypes.float32)
# Factors that can be mixed, their accumulators, and for each (M, K) of mma.sync the first target that has it.
_FAMILIES = (
    ((dtypes.float16,), _HALF_OR_SINGLE, {(16, 8): 75, (16, 16): 80}),
    ((dtypes.bfloat16,), (dtypes.float32,), {(16, 8): 80, (16, 16): 80}),
    ((dtypes.tfloat32,), (dtypes.float32,), {(16, 4): 80, (16, 8): 80}),
    ((dtypes.float64,), (dtypes.float64,), {(8, 4): 80, (16, 4): 90, (16, 8): 90, (16, 16): 90}),
    (_INT8, (dtypes.int32,), {(8, 16): 75, (16, 16): 80, (16, 32): 80}),
    (_FP8, _HALF_OR_SINGLE, {(16, 16): 89, (16, 32): 89}),
)
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def _shapes(a: DType, b: DType, acc: DType) -> dict[tuple[int, int], int]:
    for factors, accumulators, shapes in _FAMILIES:
        if a in factors and b in factors and acc in accumulators:
            return shapes
    raise TileTypeError(f"Tensor cores cannot multiply {a} by {b} into {acc}")


@intrinsic
def mma_sync(a: Any, b: Any, acc: Vector, /) -> Vector:
    """`a @ b + acc` by one mma.sync of a whole warp. The fragments' lengths say which shape is meant.

    For M x 8 x K they have M * K / 32, K / 4 and M / 4 elements.
    """
    left, right, total = (ir(as_tile(each, "A fragment")) for each in (a, b, acc))
    shapes, m, k = _shapes(left.dtype, right.dtype, total.dtype), 4 * total.size, 4 * right.size
    if (m, k) not in shapes or left.size != m * k // 32:
        lengths = " or ".join(str((m * k // 32, k // 4, m // 4)) for m, k in shapes)
        raise TileTypeError(
            f"Fragments of {left.dtype} have {lengths} elements, not {left.size, right.size, total.size}"
        )
    if (target := context().target) and target.capability < shapes[m, k]:
        raise TileUnsupportedFeatureError(f"mma.m{m}n8k{k} of {left.dtype} needs sm_{shapes[m, k]}, not {target.name}")
    return emit(ops.Mma((m, 8, k), left, right, total), total.dtype, total.shape)


@intrinsic
def wgmma_descriptor(
    pointer: Any, /, *, swizzle: SwizzleMode, leading_bytes: Any = 16, stride_bytes: Any = None
) -> Scalar:
    """The uint64 by which `wgmma` finds a matrix in shared memory. Adding `n` moves it by `16 * n` bytes.

    `stride_bytes` is the distance between groups of 8 rows, by default of rows as wide as the
    swizzle. `leading_bytes` is that between a transposed matrix's panels, or without a swizzle,
    between the 16-byte columns.
    """
    require_feature(Feature.WGMMA, "wgmma")
    width, address = swizzle_bytes(swizzle), wrap(address_in(pointer, "`pointer`", ops.Space.SHARED))
    stride = 8 * (width or 16) if stride_bytes is None else stride_bytes
    leading, stride = (wrap(integer(each, "A distance in bytes", uint32)) >> 4 for each in (leading_bytes, stride))
    low, high = (address.astype(uint32) & 0x3FFFF) >> 4 | leading << 16, stride | _SWIZZLE_CODES[width] << 30
    return low.astype(uint64) | high.astype(uint64) << 32


def _descriptor(value: Any, what: str) -> Value:
    if not isinstance(value, Scalar) or value.dtype is not uint64:
        raise expected(what, "a descriptor from wgmma_descriptor()", value)
    return ir(value)


@intrinsic
def wgmma(
    a: Any,
    b: Scalar,
    acc: Vector,
    /,
    dtype: Any,
    *,
    accumulate: Any = True,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Vector:
    """Starts `a @ b + acc` on a warpgroup: 64 rows, `2 * len(acc)` columns, and 32 bytes along K.

    `b` is a descriptor, and `a` one too or a fragment of 16 bytes. `dtype` is that of their
    elements, or a pair. An operand is transposed if M or N, not K, runs along its rows in memory.
    The result can go to further calls, and can be read once it has come out of `wgmma_wait_group`.
    """
    require_feature(Feature.WGMMA, "wgmma")
    left, right = map(as_dtype, dtype if isinstance(dtype, tuple) else (dtype, dtype))
    if not isinstance(acc, Vector) or len(acc) not in range(4, 129, 4):
        raise expected("`acc`", "a vector whose length is a multiple of 4, up to 128", acc)
    _shapes(left, right, acc.dtype)
    transposes = constant_flag(transpose_a, "`transpose_a`"), constant_flag(transpose_b, "`transpose_b`")
    if left is dtypes.float64 or (any(transposes) and left.bytes != 2):
        raise TileTypeError(f"wgmma takes no {'transposed ' * any(transposes)}operands of {left}")
    if isinstance(a, Vector) and transposes[0]:
        raise TileTypeError("A fragment in registers cannot be transposed")
    first = ir(reinterpret(a, uint32, (4,))) if isinstance(a, Vector) else _descriptor(a, "`a`")
    operands = first, _descriptor(b, "`b`"), ir(acc), flag(accumulate, "`accumulate`")
    return emit(ops.Wgmma(*operands, left, right, *transposes), acc.dtype, acc.shape)


def _passed(op: Op, fragments: tuple[Any, ...]) -> Any:
    """Emits an operation that gives back its operands."""
    results = iter(builder().emit(op, *types_of(tuple(op.operands()))))
    passed = map_leaves(lambda fragment: wrap(next(results)), fragments)
    return passed[0] if len(passed) == 1 else passed or None


def _registers(fragments: tuple[Any, ...]) -> tuple[Value, ...]:
    require_feature(Feature.WGMMA, "wgmma")
    return tuple(ir(as_tile(leaf, "A fragment")) for leaf in leaves(fragments))


@intrinsic
def wgmma_fence(*fragments: Any) -> Any:
    """Must precede the first `wgmma`, and any whose registers other code has written: pass those through it."""
    return _passed(ops.WgmmaFence(_registers(fragments)), fragments)


@intrinsic
def wgmma_commit_group() -> None:
    """Makes a group of the calls of `wgmma` since the last one."""
    require_feature(Feature.WGMMA, "wgmma")
    builder().emit(ops.WgmmaCommit())


@intrinsic
def wgmma_wait_group(number_of_groups: Any, *accumulators: Any) -> Any:
    """Waits for all but this many of the newest groups, and gives back their accumulators, ready to be read."""
    return _passed(ops.WgmmaWait(pending_groups(number_of_groups), _registers(accumulators)), accumulators)


def _set_registers(count: Any, increase: bool) -> None:
    require_feature(Feature.REGISTER_REALLOCATION, "Changing the number of registers")
    if (number := constant_int(count, "The number of registers")) not in range(24, 257, 8):
        raise TileValueError(f"The number of registers must be a multiple of 8 from 24 to 256, not {number}")
    builder().emit(ops.SetRegisters(number, increase))


@intrinsic
def setmaxregister_increase(number_of_registers: Any) -> None:
    """Takes more registers for each thread of the warpgroup, and waits until others have given them up."""
    _set_registers(number_of_registers, increase=True)


@intrinsic
def setmaxregister_decrease(number_of_registers: Any) -> None:
    """Gives up the warpgroup's registers beyond this many for each thread."""
    _set_registers(number_of_registers, increase=False)
