"""What `print` and `assert_` say when a kernel runs on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, float64
from tilewright.core.errors import TileAssertionError
from tilewright.ir import numerics
from tilewright.ir.numerics import Array
from tilewright.ir.types import Shape
from tilewright.tile import ops


def corner(sides: Shape) -> tuple[Any, ...]:
    """The subscript of a tile's leading corner. It leaves a scalar an array."""
    return (*map(slice, sides), ...)


def printed(op: ops.Print, tiles: Sequence[Array]) -> str:
    pieces = [op.texts[0]]
    corners = [tile[corner(sides)] for tile, sides in zip(tiles, op.shown)]
    for conversion, arg, tile, text in zip(op.conversions, op.args, corners, op.texts[1:]):
        elements = numerics.cast(tile, arg.dtype, float64) if arg.dtype.is_float else tile
        pieces += [_formatted(conversion, elements.tolist(), arg.dtype), text]
    return "".join(pieces)


def failed_assertion(op: ops.Assert, block: str, condition: Array) -> TileAssertionError:
    where = block + (f" at tile element {np.argwhere(~condition)[0].tolist()}" if condition.ndim else "")
    return TileAssertionError(f"Assertion failed in {where}" + (op.message and f": {op.message}"), op.loc)


def _formatted(conversion: str, elements: Any, dtype: DType) -> str:
    if isinstance(elements, list):
        return f"[{', '.join(_formatted(conversion, element, dtype) for element in elements)}]"
    if conversion[-1] in "aA":
        mantissa, _, exponent = float(elements).hex().partition("p")
        text = f"{mantissa.rstrip('0').rstrip('.')}p{exponent}" if exponent else mantissa
        return text.upper() if conversion[-1] == "A" else text
    if conversion[-1] in "ouxXp":
        elements = int(elements) % 2 ** max(dtype.bitwidth, 32)
    return conversion.replace("p", "#x") % elements
