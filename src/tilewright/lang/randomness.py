"""Counter-based random numbers: Philox-4x32 with ten rounds. All of these are extensions."""

import math
from typing import Any

from tilewright.core.dtypes import float32, uint32, uint64
from tilewright.lang.elementwise import apply
from tilewright.lang.maths import cos, log, sqrt
from tilewright.lang.operands import as_tile, broadcast, common_shape, constant, convert, expected, unify
from tilewright.lang.tiles import Tile

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(value: Any, what: str) -> tuple[Tile, Tile]:
    """The low and the high half of a 64-bit integer."""
    if not (tile := as_tile(value, what)).dtype.is_integer:
        raise expected(what, "an integer or a tile of integers", value)
    wide = convert(tile, uint64)
    return convert(wide, uint32), convert(wide >> 32, uint32)


def _philox(seed: Any, counter: Any) -> tuple[Tile, ...]:
    keys, (low, high) = _words(seed, "The seed"), _words(counter, "The counter")
    shape = common_shape(keys[0].shape, low.shape)
    a, b, c, d = broadcast(low, shape), high, constant(0, uint32), constant(0, uint32)
    for _ in range(10):
        first, second = (apply("mulhi", *unify(word, factor)) for word, factor in zip((a, c), _MULTIPLIERS))
        a, b, c, d = second ^ b ^ keys[0], c * _MULTIPLIERS[1], first ^ d ^ keys[1], a * _MULTIPLIERS[0]
        keys = (keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1])
    return a, b, c, d


def _unit(bits: Tile) -> Tile:
    return convert(bits >> 8, float32) * 2.0**-24


def random_bits(seed: Any, counter: Any, /) -> Tile:
    """32 random bits, as uint32, for each pair of a seed and a counter. An extension.

    Both are integers of up to 64 bits, and they broadcast. A pair always gives the same bits, on
    every back end, so give each element its own counter, such as its offset in the array.

    >>> f"{ct.random_bits(0, 0):#x}"
    0x6627e8d5
    """
    return _philox(seed, counter)[0]


def random_uniform(seed: Any, counter: Any, /) -> Tile:
    """A float32 from 0 up to but not including 1, made of the top 24 of `random_bits`. An extension.

    >>> f"{ct.random_uniform(0, 0):.4f}"
    0.3990
    """
    return _unit(random_bits(seed, counter))


def random_normal(seed: Any, counter: Any, /) -> Tile:
    """A float32 from the standard normal distribution, for the arguments of `random_bits`. An extension.

    Back ends agree as closely as they do on `log` and `cos`.

    >>> f"{ct.random_normal(0, 0):.3f}"
    0.738
    """
    radius, angle, *_ = _philox(seed, counter)
    return sqrt(-2 * log(1 - _unit(radius))) * cos(math.tau * _unit(angle))
