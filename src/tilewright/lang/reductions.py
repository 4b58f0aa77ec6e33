"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

from tilewright.core.dtypes import DType
from tilewright.core.errors import TileCombinerError, TileTypeError
from tilewright.core.extensions import Extension
from tilewright.frontend import strict
from tilewright.frontend.calls import call
from tilewright.frontend.session import builder
from tilewright.frontend.values import describe, ir, known
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.builder import Number
from tilewright.ir.control import If, Yield
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.ir.types import Type, is_power_of_two, with_side
from tilewright.lang.arithmetic import Rounding, where
from tilewright.lang.elementwise import apply, modes, require
from tilewright.lang.operands import (
    as_axis,
    as_scalar,
    as_tile,
    as_tuple,
    broadcast,
    common_shape,
    constant_flag,
    convert,
    counted,
    expected,
    implicitly,
    reshaped,
    wrap,
)
from tilewright.lang.shapes import positions
from tilewright.lang.tiles import Tile
from tilewright.tile.notes import Statement
from tilewright.tile.ops import Reduce, Scan

Combine = Callable[..., Sequence[Tile]]
Tiles = tuple[Tile, ...]


def fold_with(
    tiles: Sequence[Tile],
    axis: int,
    identities: Sequence[Number],
    combine: Combine,
    reverse: bool | None = None,
) -> tuple[Tile, ...]:
    """A Reduce, or if `reverse` is given a Scan."""
    sources, scalars = tuple(map(ir, tiles)), [Type(tile.dtype) for tile in tiles]
    body = builder().region(lambda *args: [ir(tile) for tile in combine(*map(wrap, args))], *scalars, *scalars)
    _straighten(body)
    _hoist_others(body)
    shape = tiles[0].shape
    op: Op
    if reverse is None:
        op, shape = Reduce(sources, axis, tuple(identities), body), with_side(shape, axis, 1)
    else:
        op = Scan(sources, axis, tuple(identities), body, reverse)
    return tuple(map(wrap, builder().emit(op, *(Type(tile.dtype, shape) for tile in tiles))))


def _straighten(block: Block) -> None:
    """Removes the branches from a combining function, by computing both sides of each."""
    ops, block.ops, chosen = block.ops, [], dict[Value, Value]()
    for op in ops:
        for inner in op.walk():
            inner.substitute(chosen)
        if isinstance(op, If):
            for branch in op.regions():
                _straighten(branch)
                block.ops += branch.ops[:-1]
            with builder().inside(block):
                for result, first, second in zip(op.results, op.then.yielded, op.otherwise.yielded):
                    chosen[result] = builder().select(op.condition, first, second)
        elif not isinstance(op, Statement):  # a debugger's note: the function runs on all pairs at once
            block.ops.append(op)


def _is_scalar_arithmetic(op: Op) -> bool:
    is_arithmetic = isinstance(op, (Constant, Elementwise, Select, Cast, Bitcast, Yield))
    return is_arithmetic and not any(value.shape for value in (*op.operands(), *op.results))


def _hoist_others(block: Block) -> None:
    """Leaves only arithmetic on scalars. Anything else must not depend on the pair, and moves ahead of the fold."""
    if all(map(_is_scalar_arithmetic, block.ops)):
        return
    ops, block.ops, varying = block.ops, [], set(block.args)
    for op in ops:
        is_fixed = all(it.effect is Effect.NONE and varying.isdisjoint(it.operands()) for it in op.walk())
        if is_fixed and not isinstance(op, Yield):
            builder().block.ops.append(op)
        elif _is_scalar_arithmetic(op):
            block.ops.append(op)
            varying.update(op.results)
        else:
            raise TileCombinerError("A combining function can do only arithmetic on scalars", op.loc)


def _identity(function: str, dtype: DType) -> Number:
    if function.endswith(("min", "max")):
        least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        return greatest if function.endswith("min") else least
    return (float if dtype.is_float else int)(function == "mul")


def fold(function: str, x: Tile, axis: int, reverse: bool | None = None, **options: Any) -> Tile:
    """Reduces or scans by a row of the elementwise table. The axis stays."""
    if x.shape[axis] == 1:
        return x
    identity = _identity(function, x.dtype)
    return fold_with([x], axis, [identity], lambda a, b: [apply(function, a, b, **options)], reverse)[0]


def _numbers(name: str, x: Any) -> Tile:
    tile = counted(as_tile(x))
    require(name, tile.dtype, "iuf")
    return tile


def _over(x: Tile, axis: Any, keepdims: Any, along: Callable[[Tile, int], Tile]) -> Tile:
    """Reduces the axes that the user chose, one at a time."""
    if axis is None:
        axes, result = list(range(x.ndim)), along(reshaped(x, (math.prod(x.shape),)), 0)
    else:
        axes, result = sorted(as_axis(each, x.ndim) for each in as_tuple(axis)), x
        if len(set(axes)) < len(axes):
            raise TileTypeError(f"An axis is repeated in {describe(axis)}")
        for each in reversed(axes):
            result = along(result, each)
    if constant_flag(keepdims, "`keepdims`"):
        return reshaped(result, tuple(1 if at in axes else side for at, side in enumerate(x.shape)))
    return reshaped(result, tuple(side for at, side in enumerate(x.shape) if at not in axes))


def _reduction(name: str, function: str, x: Any, axis: Any, keepdims: Any, rounding: Any, flush: Any) -> Tile:
    x = _numbers(name, x)
    options = modes(name, x.dtype, rounding, flush)
    if axis is None and not all(map(is_power_of_two, x.shape)):
        axis = tuple(range(x.ndim))  # flattening such a tile would move its elements
    return _over(x, axis, keepdims, lambda tile, each: fold(function, tile, each, **options))


def _extreme(name: str, x: Any, propagate_nan: Any) -> str:
    return f"nan_{name}" if constant_flag(propagate_nan, "`propagate_nan`") and as_tile(x).dtype.is_float else name


def sum(
    x: Any,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    rounding_mode: Rounding = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The sum along an axis, a tuple of axes, or by default all. With `keepdims` they stay, with length 1.

    The sum has the elements' type, except that bools are counted in int32.

    >>> ct.sum(ct.load(matrix, (0, 0), (2, 4)), 1)
    [6, 22]
    """
    return _reduction("sum", "add", x, axis, keepdims, rounding_mode, flush_to_zero)


def prod(
    x: Any,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    rounding_mode: Rounding = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The product, with the options of `sum`.

    >>> ct.prod(ct.arange(4, dtype=ct.int32, start=1))
    24
    """
    return _reduction("prod", "mul", x, axis, keepdims, rounding_mode, flush_to_zero)


def max(
    x: Any,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The greatest element, with the axes of `sum`. NaNs are passed over, unless `propagate_nan`.

    >>> ct.max(ct.load(matrix, (0, 0), (2, 4)), 1, keepdims=True)
    [[3], [7]]
    """
    return _reduction("max", _extreme("max", x, propagate_nan), x, axis, keepdims, None, flush_to_zero)


def min(
    x: Any,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The least element, with the options of `max`.

    >>> ct.min(ct.load(matrix, (1, 0), (2, 4)), 0)
    [8, 9, 10, 11]
    """
    return _reduction("min", _extreme("min", x, propagate_nan), x, axis, keepdims, None, flush_to_zero)


def _position(name: str, x: Any, axis: Any, keepdims: Any, propagate_nan: Any) -> Tile:
    function = _extreme(name, x, propagate_nan)

    def along(tile: Tile, each: int) -> Tile:
        is_best, side = tile == fold(function, tile, each), tile.shape[each]
        if function != name:
            is_best |= tile != tile
        first = fold("min", where(is_best, positions(tile.shape, each), side), each)
        return first & (side - 1) if is_power_of_two(side) else first % side  # among nothing but NaNs, it is 0

    if isinstance(axis, tuple):
        raise TileTypeError(f"arg{name}() takes one axis or None, not a tuple")
    return _over(_numbers(f"arg{name}", x), axis, keepdims, along)


def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False, propagate_nan: bool = False) -> Tile:
    """The int32 position of the first greatest element along an axis, or by default in the flattened tile.

    NaNs are passed over; with `propagate_nan` the first one wins.

    >>> ct.argmax(ct.astile((3, 9, 9, 1), dtype=ct.int32))
    1
    """
    return _position("max", x, axis, keepdims, propagate_nan)


def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False, propagate_nan: bool = False) -> Tile:
    """The position of the first least element, with the options of `argmax`.

    >>> ct.argmin(ct.astile((3, 9, 9, 1), dtype=ct.int32))
    3
    """
    return _position("min", x, axis, keepdims, propagate_nan)


def _running(name: str, function: str, x: Any, axis: Any, reverse: Any, rounding: Any, flush: Any) -> Tile:
    x = _numbers(name, x)
    options = modes(name, x.dtype, rounding, flush)
    return fold(function, x, as_axis(axis, x.ndim), constant_flag(reverse, "`reverse`"), **options)


def cumsum(
    x: Any,
    /,
    axis: Any = 0,
    *,
    reverse: bool = False,
    rounding_mode: Rounding = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running sum along an axis, up to and including each element; in `reverse`, from the far end.

    >>> ct.cumsum(ct.astile((5, 1, 0, 2), dtype=ct.int32))
    [5, 6, 6, 8]
    """
    return _running("cumsum", "add", x, axis, reverse, rounding_mode, flush_to_zero)


def cumprod(
    x: Any,
    /,
    axis: Any = 0,
    *,
    reverse: bool = False,
    rounding_mode: Rounding = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running product, with the options of `cumsum`.

    >>> ct.cumprod(ct.arange(4, dtype=ct.int32, start=1), reverse=True)
    [24, 24, 12, 4]
    """
    return _running("cumprod", "mul", x, axis, reverse, rounding_mode, flush_to_zero)


def _custom(x: Any, axis: Any, func: Any, identity: Any, reverse: bool | None) -> tuple[Tile, ...]:
    def combine(*scalars: Tile) -> list[Tile]:
        results = as_tuple(call(func, *scalars))
        if any(op.region_fields for op in builder().block.ops):
            strict.extension(Extension.COMBINER)
        if len(results) != len(tiles):
            raise TileTypeError(f"The combining function must return {len(tiles)} values, not {len(results)}")
        what = "The combining function's result"
        return [implicitly(as_scalar(result, what), tile.dtype, what) for result, tile in zip(results, tiles)]

    tiles, given = [as_tile(item) for item in as_tuple(x)], as_tuple(identity)
    if not tiles or len(given) != len(tiles):
        raise TileTypeError(f"There are {len(tiles)} tiles and {len(given)} identities")
    identities = []
    for item, tile in zip(given, tiles):
        if (number := known(convert(as_scalar(item, "The identity"), tile.dtype))) is None:
            raise expected("The identity", "a constant", item)
        identities.append(number)
    shape = common_shape(*(tile.shape for tile in tiles))
    return fold_with([broadcast(t, shape) for t in tiles], as_axis(axis, len(shape)), identities, combine, reverse)


@overload
def reduce(x: Tile, /, axis: Any, func: Callable[..., Any], identity: Any, *, keepdims: bool = False) -> Tile: ...
@overload
def reduce(x: Tiles, /, axis: Any, func: Callable[..., Any], identity: Any, *, keepdims: bool = False) -> Tiles: ...
def reduce(x: Any, /, axis: Any, func: Callable[..., Any], identity: Any, *, keepdims: bool = False) -> Any:
    """Reduces along an axis by an associative function of scalars, whose constant identity is given.

    For a tuple of tiles, the function takes one scalar of each and then one more of each, and
    returns a tuple; so does `reduce`.

    >>> ct.reduce(ct.astile((1, 2, 8, 2), dtype=ct.int32), 0, lambda a, b: a | b, 0)
    11
    """
    results = _custom(x, axis, func, identity, None)
    if not constant_flag(keepdims, "`keepdims`"):
        results = tuple(reshaped(tile, with_side(tile.shape, as_axis(axis, tile.ndim))) for tile in results)
    return results if isinstance(x, tuple) else results[0]


@overload
def scan(x: Tile, /, axis: Any, func: Callable[..., Any], identity: Any, *, reverse: bool = False) -> Tile: ...
@overload
def scan(x: Tiles, /, axis: Any, func: Callable[..., Any], identity: Any, *, reverse: bool = False) -> Tiles: ...
def scan(x: Any, /, axis: Any, func: Callable[..., Any], identity: Any, *, reverse: bool = False) -> Any:
    """The running form of `reduce`: each element is combined with all those before it.

    >>> ct.scan(ct.astile((1, 5, 2, 7), dtype=ct.int32), 0, max, 0)
    [1, 5, 5, 7]
    """
    results = _custom(x, axis, func, identity, constant_flag(reverse, "`reverse`"))
    return results if isinstance(x, tuple) else results[0]
