"""Adding contributions atomically, where no block can own their elements.

Float atomics land in any order, so their rounding differs from run to run. Unless the addresses come from data, the
sums are made reproducible by pre-rounding (Demmel and Nguyen, "Fast reproducible floating-point summation"): a first
pass finds the largest term of each element, and the second rounds every term to a fixed fraction of that. All partial
sums are then exact in float64, in any order.
"""

from tilewright.autograd.emitter import Emitter
from tilewright.autograd.ops import Array, Contribution
from tilewright.core.dtypes import float32, float64, int32

_EXPONENT_BITS = 0x7F800000
_LARGEST_FINITE_EXPONENT = 0x7F000000
_SPARE_BITS = {float32: 20, float64: 10}
"""Sums of up to 2 ** this many terms are exact. A term keeps 52 less this many bits below the largest one's first."""


def raise_bound(emitter: Emitter, site: Contribution, bounds: Array) -> None:
    """The first pass: each element's bound is the largest power of two that one of its terms reaches, as bits."""
    exponents = emitter.apply("and", emitter.bitcast(emitter.cast(site.tile, float32), int32), _EXPONENT_BITS)
    emitter.update_at(site, bounds, "max", emitter.apply("min", exponents, _LARGEST_FINITE_EXPONENT))


def add_rounded(emitter: Emitter, site: Contribution, bounds: Array, sums: Array) -> None:
    """The second pass. Adding and subtracting a large number drops the bits below its last one."""
    bound = emitter.cast(emitter.bitcast(emitter.load_at(site, bounds, constant=True), float32), float64)
    large = emitter.apply("mul", bound, 1.5 * 2.0 ** _SPARE_BITS[site.tile.dtype])
    term = emitter.apply("sub", emitter.apply("add", emitter.cast(site.tile, float64), large), large)
    emitter.update_at(site, sums, "add", term)
