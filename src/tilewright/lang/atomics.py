"""Atomic updates of an array's elements."""

from typing import Any, Protocol

from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.lang.access import Elements
from tilewright.lang.arrays import memory_of
from tilewright.lang.tiles import Tile


def atomic_cas(
    array: Any,
    indices: Any,
    expected: Any,
    desired: Any,
    /,
    *,
    mask: Any = None,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Atomically writes `desired` to each element whose bits equal `expected`'s, and gives the old values.

    The indices are those of `gather`; where they are out of bounds or the mask is false, the result
    is `expected`. The array holds integers or floats of 32 or 64 bits. The mask is an extension.

    >>> ct.atomic_cas(vector, ct.arange(2, dtype=ct.int32), 1, 9), ct.load(vector, 0, 2)
    ([0, 1], [0, 9])
    """
    elements = Elements(memory_of(array), indices, mask, check_bounds)
    return elements.update("cas", desired, memory_order, memory_scope, expected)


class _Update(Protocol):
    def __call__(
        self,
        array: Any,
        indices: Any,
        update: Any,
        /,
        *,
        mask: Any = None,
        check_bounds: bool = True,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile: ...


def _atomic(function: str, action: str, types: str, example: int) -> _Update:
    def atomic(
        array: Any,
        indices: Any,
        update: Any,
        /,
        *,
        mask: Any = None,
        check_bounds: bool = True,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        elements = Elements(memory_of(array), indices, mask, check_bounds)
        return elements.update(function, update, memory_order, memory_scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{function}"
    atomic.__doc__ = f"""Atomically {action}, and gives the old values.

    The indices are those of `gather`. Elements are updated one by one in any order; where an index
    is out of bounds or the mask (an extension) is false, nothing is, and the result is zero.
    The array holds {types}.

    >>> ct.atomic_{function}(vector, 6, 3), ct.load(vector, 6, ())
    (6, {example})
    """
    return atomic


_INTEGERS = "integers of 32 or 64 bits"
_ORDERED = f"{_INTEGERS} or, as an extension, such floats; there a NaN loses, as in `maximum`"
atomic_add = _atomic("add", "adds `update` to each element", f"{_INTEGERS}, or floats of 16 or more", 9)
atomic_xchg = _atomic("xchg", "writes `update` to each element", "numbers of 32 or 64 bits", 3)
atomic_max = _atomic("max", "raises each element to at least `update`", _ORDERED, 6)
atomic_min = _atomic("min", "lowers each element to at most `update`", _ORDERED, 3)
atomic_and = _atomic("and", "applies `& update` to each element", _INTEGERS, 2)
atomic_or = _atomic("or", "applies `| update` to each element", _INTEGERS, 7)
atomic_xor = _atomic("xor", "applies `^ update` to each element", _INTEGERS, 5)
