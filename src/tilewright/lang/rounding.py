"""Rounding floats to whole numbers. It takes only basic IEEE operations, so every back end gives the same bits."""

from tilewright.core import dtypes
from tilewright.core.dtypes import float32, float64
from tilewright.core.modes import RoundingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.lang.arithmetic import where
from tilewright.lang.elementwise import apply
from tilewright.lang.operands import constant, convert, wrap
from tilewright.lang.tiles import Tile

_FIRST_WITHOUT_FRACTION = {float32: 2.0**23, float64: 2.0**52}
"""From here up, a type's numbers lie 1 or more apart."""


def whole(x: Tile, mode: RoundingMode) -> Tile:
    """The whole number next to each float, as float32 or float64. The mode is RN, RA, RM or RP."""
    x = x if x.dtype is float64 else convert(x, float32)
    if (number := known(x)) is not None:
        from tilewright.ir.numerics import formats  # NumPy is slow to import

        return constant(float(formats.to_integral(formats.np.array(number), mode)), x.dtype, x.shape)
    if mode in (RoundingMode.RM, RoundingMode.RP):
        return apply("floor" if mode is RoundingMode.RM else "ceil", x)
    size = apply("abs", x)
    if mode is RoundingMode.RA:
        below = apply("floor", size)
        return _with_sign_of(x, where(size - below >= 0.5, below + 1, below))
    large = _FIRST_WITHOUT_FRACTION[x.dtype]
    return _with_sign_of(x, where(size < large, (size + large) - large, size))  # the sum itself rounds to even


def _with_sign_of(x: Tile, size: Tile) -> Tile:
    word = dtypes.unsigned(x.dtype.bitwidth)
    sign = wrap(builder().bitcast(ir(x), word)) & 1 << (word.bitwidth - 1)
    return wrap(builder().bitcast(ir(wrap(builder().bitcast(ir(size), word)) | sign), x.dtype))
