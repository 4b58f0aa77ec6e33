"""Matrix products."""

import math
from typing import Any

from tilewright.core.dtypes import (
    DType,
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e5m3fnu,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
)
from tilewright.core.errors import TileTypeError
from tilewright.frontend.values import ir
from tilewright.ir.types import Shape, with_side
from tilewright.lang.operands import (
    as_tile,
    broadcast,
    common_shape,
    constant,
    constant_flag,
    convert,
    emit,
    promoted,
    reshaped,
)
from tilewright.lang.tiles import Tile
from tilewright.tile.ops import Mma

_FP8 = (float8_e4m3fn, float8_e5m2)
_ACCUMULATORS = {
    **dict.fromkeys((float16, *_FP8), (float32, float16)),
    **dict.fromkeys((bfloat16, tfloat32, float32), (float32,)),
    **dict.fromkeys((int8, uint8), (int32,)),
    float64: (float64,),
}
_SCALE_BLOCKS = {
    **{(dtype, float8_e8m0fnu): (32,) for dtype in _FP8},
    (float4_e2m1fn, float8_e8m0fnu): (16, 32),
    (float4_e2m1fn, float8_e4m3fn): (16,),
    (float4_e2m1fn, float8_e5m3fnu): (16, 32),
}
"""For elements and scales of two types, the numbers of elements that may share a scale."""


def _accumulators(dtype: DType) -> tuple[DType, ...]:
    if dtype not in _ACCUMULATORS:
        raise TileTypeError(f"Matrices of {dtype} cannot be multiplied; use {', '.join(map(str, _ACCUMULATORS))}")
    return _ACCUMULATORS[dtype]


def _product_shape(x: Tile, y: Tile) -> Shape:
    if x.ndim < 2 or y.ndim < 2 or x.shape[-1] != y.shape[-2]:
        raise TileTypeError(f"Tiles of shapes {x.shape} and {y.shape} cannot be multiplied as matrices")
    return (*common_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])


def _multiply(x: Tile, y: Tile, acc: Tile, fast: bool = False) -> Tile:
    """Broadcasts the batch sides, and merges them into one."""
    batch = acc.shape[:-2]
    merged = (math.prod(batch),) if batch else ()
    a, b, c = (reshaped(broadcast(t, batch + t.shape[-2:]), merged + t.shape[-2:]) for t in (x, y, acc))
    return reshaped(emit(Mma(ir(a), ir(b), ir(c), fast), c.dtype, c.shape), acc.shape)


def mma(x: Any, y: Any, /, acc: Any, *, use_fast_acc: bool = False) -> Tile:
    """`x @ y + acc`, summed in the accumulator's type. Leading batch sides of `x` and `y` broadcast.

    float16 and fp8 operands accumulate in float32 or float16; bfloat16, tfloat32 and float32 in
    float32; float64 in itself; and 8-bit integers in int32. With `use_fast_acc`, fp8 products may
    be summed with less precision.

    >>> a = ct.load(matrix, (0, 0), (2, 2)).astype(ct.int8)
    >>> ct.mma(a, a, ct.full((2, 2), 100, ct.int32))
    [[104, 105], [120, 129]]
    """
    x, y, acc = as_tile(x), as_tile(y), as_tile(acc, "The accumulator")
    if acc.shape != (shape := _product_shape(x, y)):
        raise TileTypeError(f"The accumulator has shape {acc.shape}, but the product has shape {shape}")
    if x.dtype is not y.dtype and {x.dtype, y.dtype} != {int8, uint8}:
        raise TileTypeError(f"mma() needs operands of one dtype, not {x.dtype} and {y.dtype}")
    if acc.dtype not in (allowed := _accumulators(x.dtype)):
        raise TileTypeError(f"Products of {x.dtype} accumulate in {' or '.join(map(str, allowed))}, not {acc.dtype}")
    fast = constant_flag(use_fast_acc, "`use_fast_acc`")
    if fast and x.dtype not in _FP8:
        raise TileTypeError(f"`use_fast_acc` applies to fp8 operands, not to {x.dtype}")
    return _multiply(x, y, acc, fast)


def matmul(x: Any, y: Any, /) -> Tile:
    """`x @ y`, with NumPy's rules for vectors and batches. The result has the operands' common type.

    >>> ct.matmul(ct.load(matrix, (0, 0), (2, 4)), ct.ones(4, ct.float32))
    [6.000000, 22.000000]
    """
    x, y = as_tile(x), as_tile(y)
    dtype = promoted(x.dtype, y.dtype)
    left, right = x[None, :] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    shape = _product_shape(left, right)
    product = _multiply(convert(left, dtype), convert(right, dtype), constant(0, _accumulators(dtype)[0], shape))
    rows, columns = shape[-2:-1] if x.ndim > 1 else (), shape[-1:] if y.ndim > 1 else ()
    return reshaped(convert(product, dtype), shape[:-2] + rows + columns)


def _scaled(x: Tile, scale: Tile, axis: int) -> Tile:
    """The elements times their scales, in bfloat16, which has enough digits for every such product."""
    if (x.dtype, scale.dtype) not in _SCALE_BLOCKS:
        raise TileTypeError(f"mma_scaled() does not take elements of {x.dtype} with scales of {scale.dtype}")
    blocks = _SCALE_BLOCKS[x.dtype, scale.dtype]
    depth = x.shape[axis]
    fitting = [n for n in blocks if depth % n == 0 and scale.shape == with_side(x.shape, axis, depth // n)]
    if not fitting:
        raise TileTypeError(
            f"Scales of shape {scale.shape} do not fit a tile of shape {x.shape}: "
            f"there must be one for every {' or '.join(map(str, blocks))} elements along axis {axis}"
        )
    count = scale.shape[axis]
    grouped = reshaped(convert(x, float32), with_side(x.shape, axis, count, fitting[0]))
    factors = reshaped(convert(scale, float32), with_side(x.shape, axis, count, 1))
    return convert(reshaped(grouped * factors, x.shape), bfloat16)


def mma_scaled(x: Any, x_scale: Any, y: Any, y_scale: Any, /, acc: Any) -> Tile:
    """`mma` on fp8 or fp4 operands, of which each run of 16 or 32 along the shared side has a scale.

    For `x` of shape (M, K) and `y` of shape (K, N), the scales have shapes (M, K / run) and
    (K / run, N). fp8 takes float8_e8m0fnu scales in runs of 32. fp4 takes those in runs of 16 or
    32, or float8_e4m3fn scales in runs of 16. The accumulator is float32.

    >>> x, y = ct.ones((1, 32), ct.float8_e5m2), ct.ones((32, 1), ct.float8_e5m2)
    >>> half = ct.full((1, 1), 0.5, ct.float8_e8m0fnu)
    >>> ct.mma_scaled(x, half, y, half, ct.zeros((1, 1), ct.float32))
    [[8.000000]]
    """
    x, x_scale, y, y_scale = map(as_tile, (x, x_scale, y, y_scale))
    _product_shape(x, y)
    if (x.dtype, x_scale.dtype) != (y.dtype, y_scale.dtype):
        raise TileTypeError("mma_scaled() needs operands of one dtype, and scales of one dtype")
    return mma(_scaled(x, x_scale, x.ndim - 1), _scaled(y, y_scale, y.ndim - 2), acc)
