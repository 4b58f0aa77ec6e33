"""Applying the IR's table of elementwise functions to tiles: checks, modes and constant folding."""

from collections.abc import Collection
from typing import Any

from tilewright.core.dtypes import DType, bool_, float32
from tilewright.core.errors import TileTypeError
from tilewright.core.modes import RoundingMode
from tilewright.frontend.session import builder
from tilewright.frontend.values import ir, known
from tilewright.ir.arith import FUNCTIONS
from tilewright.lang.operands import as_member, constant, constant_flag, convert, wrap
from tilewright.lang.tiles import Tile

DIRECTED = (RoundingMode.RN, RoundingMode.RZ, RoundingMode.RM, RoundingMode.RP)
APPROXIMATE = (RoundingMode.FULL, RoundingMode.APPROX)
_KINDS = {"b": "bools", "i": "integers", "f": "floats"}


def is_loose(*values: Any) -> bool:
    """Whether all are Python numbers, which are computed with as Python does."""
    return all(isinstance(value, (int, float)) for value in values)


def require(name: str, dtype: DType, kinds: str) -> None:
    """Refuses a dtype that is storage-only, or whose `Kind` is not among the letters."""
    if dtype.kind.value not in kinds:
        wanted = " or ".join(words for letter, words in _KINDS.items() if letter in kinds)
        raise TileTypeError(f"{name}() takes {wanted}, not {dtype}")
    if dtype.is_storage_only:
        raise TileTypeError(f"There is no arithmetic on {dtype}; convert it with astype() before {name}()")


def modes(
    name: str,
    dtype: DType,
    rounding_mode: Any,
    flush_to_zero: Any,
    allowed: Collection[RoundingMode] = DIRECTED,
) -> dict[str, Any]:
    """The user's options as keywords for `apply`."""
    if rounding_mode is not None:
        if as_member(rounding_mode, RoundingMode, "`rounding_mode`") not in allowed:
            choices = ", ".join(mode.name for mode in allowed)
            raise TileTypeError(f"{name}() takes the rounding modes {choices}, not {rounding_mode.name}")
        if not dtype.is_float or (rounding_mode in APPROXIMATE and dtype is not float32):
            raise TileTypeError(f"The rounding mode {rounding_mode.name} does not apply to {dtype}")
    flush = flush_to_zero is not False and constant_flag(flush_to_zero, "`flush_to_zero`")
    if flush and dtype is not float32:
        raise TileTypeError(f"`flush_to_zero` applies to float32, not to {dtype}")
    return {"rounding": rounding_mode, "flush": flush}


def apply(function: str, *tiles: Tile, rounding: RoundingMode | None = None, flush: bool = False) -> Tile:
    """A row of the table, on tiles of one type. Storage-only floats go through float32."""
    dtype, predicate = tiles[0].dtype, FUNCTIONS[function].predicate
    if dtype.is_storage_only:
        result = apply(function, *(convert(tile, float32) for tile in tiles))
        return result if predicate else convert(result, dtype)
    numbers = [number for tile in tiles if (number := known(tile)) is not None]
    if len(numbers) < len(tiles):
        return wrap(builder().apply(function, *map(ir, tiles), rounding=rounding, flush=flush))
    from tilewright.ir import numerics  # NumPy is slow to import

    elements = [numerics.constant(number, dtype) for number in numbers]
    folded = numerics.elementwise(function, elements, dtype, rounding, flush).item()
    return constant(folded, bool_ if predicate else dtype, tiles[0].shape)
