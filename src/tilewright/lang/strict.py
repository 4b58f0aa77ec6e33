"""What a strict session refuses of the tile language.

The front end asks only about the user's own calls and operators, so the library is free to use
extensions inside the functions that cuTile has too.
"""

from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import DType, Kind, bool_
from tilewright.core.extensions import Extension
from tilewright.frontend.values import describe
from tilewright.lang.arrays import Array
from tilewright.lang.memory import Slice
from tilewright.lang.operands import adopt, as_tuple
from tilewright.lang.tiles import Tile
from tilewright.lang.views import RawArrayMemory, TiledView

FUNCTIONS = (
    "argsort", "clamp", "erf", "expm1", "eye", "flip", "fma", "full_like", "grid_barrier", "histogram", "log1p",
    "next_power_of_2", "ones_like", "per_block", "per_element", "random_bits", "random_normal", "random_uniform",
    "roll", "round", "sigmoid", "sort", "take_along_axis", "topk", "zeros_like",
)  # fmt: skip
"""Those that tile code can call here, and not in cuTile."""
_GRADIENT_MARKERS = {"stop_gradient": "stop_gradient", "_call_with_gradient": "custom_gradient"}
"""The functions through which a kernel reaches those of `ct.autograd`, and the names by which users know them."""


def check(name: str, /, *args: Any, **kwargs: Any) -> None:
    """`name` is that of a function, a method or an operator, or a dot and that of an attribute."""
    if name in FUNCTIONS:
        Extension.FUNCTION.refuse(f"{name}()")
    if name in _GRADIENT_MARKERS:
        Extension.FUNCTION.refuse(f"autograd.{_GRADIENT_MARKERS[name]}()")
    if name.startswith("atomic_") and args:
        _atomic(name, args[0], kwargs)
        if name.startswith("atomic_store_"):
            _tile_access(*args, **kwargs)
    elif name.startswith("."):
        _attribute(name[1:], *args)
    elif (rule := _RULES.get(name.removeprefix("bitwise_"))) and args:
        rule(*args, **kwargs)


def _dtypes_of(*values: Any) -> list[DType]:
    """Of those that have one: a Python number takes the type that it meets."""
    return [value.dtype for value in values if isinstance(value, Tile)]


def _attribute(name: str, owner: Any) -> None:
    if (name == "T" and isinstance(owner, Tile)) or isinstance(owner, Slice):
        Extension.ATTRIBUTE.refuse(f"`{name}` of {describe(owner)}")


def _atomic(name: str, target: Any, options: dict[str, Any]) -> None:
    if "mask" in options and isinstance(target, Array):
        Extension.ATOMIC_MASK.refuse()
    is_extremum = not {"min", "max"}.isdisjoint(name.split("_"))
    if is_extremum and isinstance(target, Array | TiledView | RawArrayMemory) and target.dtype.is_float:
        Extension.ATOMIC_FLOAT_EXTREMUM.refuse()


def _subscript(container: Any, key: Any) -> None:
    if isinstance(container, Array):
        Extension.ARRAY_SUBSCRIPT.refuse()
    if isinstance(container, Tile) and not all(map(_keeps_elements, as_tuple(key))):
        Extension.TILE_SUBSCRIPT.refuse()


def _keeps_elements(item: Any) -> bool:
    if isinstance(item, slice):
        return item.start is None and item.stop is None and item.step is None
    return item is None or item is ...


def _cat(tiles: Any, *rest: Any, **options: Any) -> None:
    if len(as_tuple(tiles)) > 2 or len({getattr(tile, "shape", ()) for tile in as_tuple(tiles)}) > 1:
        Extension.CAT.refuse()


def _astype(x: Any, dtype: Any = None, *, rounding_mode: Any = None, **options: Any) -> None:
    if rounding_mode is not None and getattr(adopt(dtype), "is_integer", None) is True:
        Extension.ROUNDED_TO_INTEGER.refuse()


def _bitwise(*operands: Any, **options: Any) -> None:
    if len(set(dtypes := _dtypes_of(*operands))) > 1:
        Extension.MIXED_BITWISE.refuse(" and ".join(map(str, dtypes)))


def _shift(*operands: Any, **options: Any) -> None:
    if bool_ in _dtypes_of(*operands) or any(isinstance(operand, bool) for operand in operands):
        Extension.MIXED_BITWISE.refuse()


def _divmod(*operands: Any, **options: Any) -> None:
    dtypes = _dtypes_of(*operands)
    if dtypes and (any(dtype.is_float for dtype in dtypes) or float in map(type, operands)):
        Extension.FLOAT_DIVMOD.refuse()


def _sign(*operands: Any) -> None:
    if any(dtype.is_storage_only for dtype in _dtypes_of(*operands)):
        Extension.NARROW_SIGN.refuse()


def _signed(*scalars: Any) -> None:
    if any(dtype.kind is Kind.UNSIGNED for dtype in _dtypes_of(*scalars)):
        Extension.UNSIGNED_INDEX.refuse()


def _tile_access(array: Any, index: Any = (), *rest: Any, **options: Any) -> None:
    if isinstance(array, Array | TiledView):
        _signed(*as_tuple(index))


def _part(tile: Any, index: Any = (), *rest: Any, **options: Any) -> None:
    _signed(*as_tuple(index))


_RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("and", "or", "xor"), _bitwise),
    **dict.fromkeys(("lshift", "rshift"), _shift),
    **dict.fromkeys(("neg", "pos"), _sign),
    **dict.fromkeys(("load", "store"), _tile_access),
    **dict.fromkeys(("extract", "insert"), _part),
    "astype": _astype,
    "cat": _cat,
    "divmod": _divmod,
    "getitem": _subscript,
    "range": _signed,
}
