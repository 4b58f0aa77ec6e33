"""What a kernel can say about its own derivative. In an ordinary launch it all does nothing."""

import builtins
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, cast

from tilewright import lang
from tilewright.autograd.ops import Custom, Known, StopGradient
from tilewright.core.errors import TileTypeError
from tilewright.frontend.calls import call
from tilewright.frontend.session import Language, builder
from tilewright.frontend.values import computed, describe, ir, is_numeric, leaves, map_leaves
from tilewright.ir.nodes import Value, types_of
from tilewright.lang.operands import broadcast, convert, emit, operand, wrap
from tilewright.lang.tiles import Tile
from tilewright.lang.translate import TILE_LANGUAGE

T = TypeVar("T")
Helper = TypeVar("Helper", bound=Callable[..., Any])


def stop_gradient(value: T, /) -> T:
    """Inside a kernel: the same tile, or tuple of tiles, through which no gradient flows."""
    return value


def custom_gradient(backward: Callable[..., Any], /) -> Callable[[Helper], Helper]:
    """Gives a helper a derivative of one's own, in place of the derived one.

    `backward(gradient, *args)` is tile code. It gets the gradient of the helper's result (a tuple, if that is one)
    and the helper's arguments, which are positional. It returns a gradient for each argument, or None where there
    is none; for a single argument, no tuple is needed.

    >>> @ct.autograd.custom_gradient(lambda gradient, x: gradient)
    ... def round_straight_through(x):
    ...     return ct.floor(x + 0.5)
    """
    if not callable(backward):
        raise TypeError(f"custom_gradient takes the function that computes the gradient, not {backward!r}")

    def decorate(helper: Helper) -> Helper:
        @functools.wraps(helper)
        def with_gradient(*args: Any) -> Any:
            return _call_with_gradient(helper, backward, args)

        return cast(Helper, with_gradient)

    return decorate


def _call_with_gradient(helper: Callable[..., Any], backward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return helper(*args)


# ---- Their meaning in a kernel that is being differentiated


def _is_float_tile(leaf: Any) -> bool:
    return isinstance(leaf, Tile) and leaf.dtype.is_float and computed(leaf) is not None


def _emit_stop_gradient(value: Any, /) -> Any:
    def stopped(leaf: Any) -> Any:
        return emit(StopGradient(ir(leaf)), leaf.dtype, leaf.shape) if _is_float_tile(leaf) else leaf

    return map_leaves(stopped, value)


def _emit_custom(helper: Callable[..., Any], backward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    detached = _emit_stop_gradient(args)
    result = call(helper, *detached)
    inputs, outputs = (tuple(ir(leaf) for leaf in leaves(each) if _is_float_tile(leaf)) for each in (args, result))

    def result_with(values: tuple[Value, ...]) -> Any:
        remaining = iter(values)
        return map_leaves(lambda leaf: wrap(next(remaining)) if _is_float_tile(leaf) else leaf, result)

    def rule(*cotangents: Value) -> list[Value]:
        given = call(backward, result_with(cotangents), *detached)
        is_bare = len(args) == 1 and not (isinstance(given, tuple) and len(given) == 1)
        return list(_gradients_for(args, (given,) if is_bare else given))

    region = builder().region(rule, *types_of(outputs))
    return result_with(builder().emit(Custom(inputs, outputs, region), *types_of(outputs)))


def _gradients_for(argument: Any, given: Any) -> Iterator[Value]:
    """What a custom rule returned, in the shapes of the float tiles of `argument`."""
    if isinstance(argument, tuple) and given is not None:
        if not isinstance(given, tuple) or len(given) != len(argument):
            raise TileTypeError(f"A custom gradient must be a tuple of {len(argument)} here, not {describe(given)}")
        for pair in zip(argument, given):
            yield from _gradients_for(*pair)
        return
    for tile in filter(_is_float_tile, leaves(argument)):
        if given is not None and not (is_numeric(given) and tile is argument):
            raise TileTypeError(f"The custom gradient of {describe(argument)} cannot be {describe(given)}")
        gradient = operand(0.0 if given is None else given)
        dtype = gradient.dtype if isinstance(gradient, Tile) and gradient.dtype.is_float else tile.dtype
        yield ir(broadcast(convert(gradient, dtype), tile.shape))


def _sort(x: Any, /, axis: Any = -1, *, descending: bool = False) -> Tile:
    """Sorting works on the floats' bits, so the values are taken again by their positions."""
    return lang.take_along_axis(x, lang.argsort(_emit_stop_gradient(x), axis, descending=descending), axis)


def _topk(x: Any, /, k: Any, axis: Any = -1, *, largest: bool = True) -> tuple[Tile, Tile]:
    _, positions = lang.topk(_emit_stop_gradient(x), k, axis, largest=largest)
    return lang.take_along_axis(x, positions, axis), positions


def _round(x: Any, /, ndigits: int | None = None) -> Tile:
    return lang.round(_emit_stop_gradient(x), ndigits)


def _clamp(x: Any, /, min: Any = None, max: Any = None) -> Tile:
    """As in PyTorch, `x` gets all of the gradient where it equals a bound."""
    clamped = lang.clamp(x, min, max)
    if not _is_float_tile(clamped):
        return clamped
    chosen = x if min is None else lang.where(x < min, min, x)
    chosen = broadcast(
        convert(operand(chosen if max is None else lang.where(chosen > max, max, chosen)), clamped.dtype), clamped.shape
    )
    return emit(Known(ir(chosen), ir(_emit_stop_gradient(clamped))), clamped.dtype, clamped.shape)


DIFFERENTIATED: Language = replace(
    TILE_LANGUAGE,
    substitutes={
        **TILE_LANGUAGE.substitutes,
        stop_gradient: _emit_stop_gradient,
        _call_with_gradient: _emit_custom,
        builtins.round: _round,
        lang.round: _round,
        lang.clamp: _clamp,
        lang.sort: _sort,
        lang.topk: _topk,
    },
)
"""The tile language as differentiation reads it."""
