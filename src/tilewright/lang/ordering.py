"""Sorting and counting within a tile. All of these are extensions."""

import math
from typing import Any

from tilewright.core import dtypes
from tilewright.core.dtypes import int32
from tilewright.core.errors import TileTypeError
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir
from tilewright.ir.nodes import Value
from tilewright.ir.types import next_power_of_two, with_side
from tilewright.lang.arithmetic import where
from tilewright.lang.creation import arange, bitcast
from tilewright.lang.elementwise import require
from tilewright.lang.operands import (
    as_axis,
    as_index,
    as_shape,
    as_tile,
    broadcast,
    constant,
    constant_flag,
    constant_int,
    convert,
    counted,
    expected,
    reshaped,
    wrap,
)
from tilewright.lang.reductions import fold, fold_with
from tilewright.lang.shapes import cat, insert, leading, positions
from tilewright.lang.tiles import Tile

_COMPARISONS_AT_ONCE = 8192
Entries = tuple[Tile, ...]
"""Keys, and perhaps the positions that they came from."""


def _mirrored(bits: Tile) -> Tile:
    """Between a float's bits and a signed integer in the same order; it is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.bitwidth - 1)) & bits.dtype.limits[1])


def _keys(x: Tile, descending: bool) -> Tile:
    """Integers that ascend in the order asked for. NaNs are the greatest floats."""
    if x.dtype.is_float:
        signed = dtypes.signed(x.dtype.bitwidth)
        x = where(x != x, signed.limits[1], _mirrored(bitcast(x, signed)))
    return ~x if descending else x


def _values(keys: Tile, dtype: dtypes.DType, descending: bool) -> Tile:
    keys = ~keys if descending else keys
    return bitcast(_mirrored(keys), dtype) if dtype.is_float else keys


def _filled(keys: Tile, axis: int) -> Tile:
    """Lengthened to a power of two, as the network needs, with keys that sort last."""
    missing = next_power_of_two(keys.shape[axis]) - keys.shape[axis]
    if not missing:
        return keys
    return cat((keys, constant(keys.dtype.limits[1], keys.dtype, with_side(keys.shape, axis, missing))), axis)


def _partner(x: Tile, axis: int, distance: int) -> Tile:
    """For each element, the one whose position differs in the bit `distance`."""
    pairs = reshaped(x, with_side(x.shape, axis, x.shape[axis] // (2 * distance), 2, distance))
    return reshaped(fold("xor", pairs, axis + 1) ^ pairs, x.shape)


def _precedes(keys: Tile, order: Tile, other_keys: Tile, other_order: Tile) -> Tile:
    return (keys < other_keys) | ((keys == other_keys) & (order < other_order))


def _merged(tiles: Entries, axis: int, stage: int) -> Entries:
    """Sorts bitonic runs of `2 ** stage` entries, up and down by turns."""
    at = positions(tiles[0].shape, axis)
    for bit in reversed(range(stage)):
        takes_greater = ((at >> stage) ^ (at >> bit)) & 1 == 1
        others = tuple(_partner(tile, axis, 1 << bit) for tile in tiles)
        swaps = (tiles[0] < others[0] if len(tiles) == 1 else _precedes(*tiles, *others)) == takes_greater
        tiles = tuple(where(swaps, other, tile) for tile, other in zip(tiles, others))
    return tiles


def _halved(tiles: Entries, axis: int, run: int) -> Entries:
    """For each run that goes up and the next, which goes down, a bitonic run of their lesser half."""

    def lesser(*scalars: Tile) -> list[Tile]:
        is_first = _precedes(*scalars)
        return [where(is_first, first, second) for first, second in zip(scalars[:2], scalars[2:])]

    shape = tiles[0].shape
    pairs = [reshaped(tile, with_side(shape, axis, shape[axis] // (2 * run), 2, run)) for tile in tiles]
    halves = fold_with(pairs, axis + 1, [tile.dtype.limits[1] for tile in tiles], lesser)
    return tuple(reshaped(half, with_side(shape, axis, shape[axis] // 2)) for half in halves)


def _sorted(name: str, x: Any, axis: Any, descending: Any, with_order: bool, count: int | None = None) -> Entries:
    """A bitonic network. It gives the first `count` values or all, and if asked, where each came from."""
    x, descending = as_tile(x), constant_flag(descending, "The direction")
    require(name, x.dtype, "iuf")
    axis = as_axis(axis, x.ndim)
    count = count or x.shape[axis]
    if count > x.shape[axis]:
        raise TileTypeError(f"`k` is {count}, but the axis has only {x.shape[axis]} elements")
    keys = _filled(_keys(x, descending), axis)
    tiles: Entries = (keys, broadcast(positions(keys.shape, axis), keys.shape)) if with_order else (keys,)
    run = next_power_of_two(count)
    stages = run.bit_length() - 1
    for stage in range(1, stages + 1):
        tiles = _merged(tiles, axis, stage)
    while tiles[0].shape[axis] > run:
        tiles = _merged(_halved(tiles, axis, run), axis, stages)
    tiles = tuple(leading(tile, axis, count) for tile in tiles)
    return _values(tiles[0], x.dtype, descending), *tiles[1:]


def sort(x: Any, /, axis: Any = -1, *, descending: bool = False) -> Tile:
    """The tile sorted along an axis. NaN is greater than any number, and -0.0 less than 0.0. An extension.

    >>> ct.sort(ct.astile((5, -1, 9, 2), dtype=ct.int32))
    [-1, 2, 5, 9]
    """
    return _sorted("sort", x, axis, descending, with_order=False)[0]


def argsort(x: Any, /, axis: Any = -1, *, descending: bool = False) -> Tile:
    """The int32 positions that `sort` takes its elements from; equal ones keep their order. An extension.

    >>> ct.argsort(ct.astile((5, -1, 5, 2), dtype=ct.int32))
    [1, 3, 0, 2]
    """
    return _sorted("argsort", x, axis, descending, with_order=True)[1]


def topk(x: Any, /, k: Any, axis: Any = -1, *, largest: bool = True) -> tuple[Tile, Tile]:
    """The `k` greatest (or least) elements along an axis, best first, and their positions. An extension.

    `k` is a constant. Of equal elements, the earlier wins.

    >>> ct.topk(ct.astile((5, -1, 9, 5), dtype=ct.int32), 2)
    ([9, 5], [2, 0])
    """
    (count,) = as_shape(constant_int(k, "`k`"))
    values, order = _sorted("topk", x, axis, largest, with_order=True, count=count)
    return values, order


def histogram(x: Any, /, bins: Any, *, mask: Any = None, weights: Any = None) -> Tile:
    """How often each of 0 to `bins - 1` occurs in a tile of integers, where the mask is true. An extension.

    `bins` is a constant, and the counts are int32. Other values are not counted.
    With `weights`, which are broadcast to the tile, each bin is their sum, in their type.

    >>> ct.histogram(ct.astile((3, 0, 3, 7), dtype=ct.int32), 4)
    [1, 0, 0, 2]
    """

    def count(group: Value, counts: Value) -> list[Value]:
        hits = row == (arange(width, dtype=int32) + wrap(group) * width)[:, None]
        terms = convert(hits, int32) if weights is None else where(hits, weights, 0)
        return [ir(insert(wrap(counts), wrap(group), reshaped(fold("add", terms, 1), (width,))))]

    x, (bins,) = as_tile(x), as_shape(constant_int(bins, "`bins`"))
    if not x.dtype.is_integer:
        raise expected("The operand of histogram()", "a tile of integers", x)
    x = as_index(x) if mask is None else where(broadcast(as_tile(mask, "The mask"), x.shape), as_index(x), -1)
    row = reshaped(x, (1, math.prod(x.shape)))
    if weights is not None:
        weights = reshaped(broadcast(counted(as_tile(weights, "The weights")), x.shape), row.shape)
        require("histogram", weights.dtype, "iuf")
    width = min(next_power_of_two(bins), max(_COMPARISONS_AT_ONCE // next_power_of_two(row.shape[1]), 1))
    groups = -(-bins // width)
    empty = constant(0, int32 if weights is None else weights.dtype, (groups * width,))
    start, stop, step = (builder().constant(bound, int32) for bound in (0, groups, 1))
    (counts,) = builder().for_(start, stop, step, [ir(empty)], count)
    return leading(wrap(counts), 0, bins)
