"""Updating one element of global or shared memory indivisibly. Each function gives the old value."""

from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import uint32
from tilewright.core.errors import TileTypeError
from tilewright.core.modes import MemoryScope
from tilewright.frontend.values import ir
from tilewright.lang.elementwise import apply
from tilewright.lang.operands import as_scalar, fitted
from tilewright.simt.enums import MemoryOrder
from tilewright.simt.pointers import address_in, as_pointer, ordering
from tilewright.simt.values import Scalar, emit, intrinsic
from tilewright.thread import ops

_KINDS = {"and": "iu", "or": "iu", "xor": "iu"}


def _atomic(name: str, ptr: Any, val: Any, old: Any, order: MemoryOrder, scope: MemoryScope) -> Scalar:
    pointer = as_pointer(ptr, "`ptr`")
    dtype, address = pointer._element, address_in(pointer, "`ptr`", *ops.Space)
    wraps = name in ("inc", "dec")
    if dtype.kind.value not in _KINDS.get(name, "iuf") or dtype.is_storage_only or (wraps and dtype is not uint32):
        raise TileTypeError(f"atomic_{name}() does not take {dtype}" + "; it takes uint32" * wraps)
    update = fitted(as_scalar(val, "`val`"), dtype)
    if name == "sub":
        name, update = "add", apply("neg", update)
    expected = ir(fitted(as_scalar(old, "`old`"), dtype)) if name == "cas" else None
    ordered = ordering(order, scope, "ACQUIRE RELEASE ACQ_REL")
    return emit(ops.Atomic(name, pointer._home, address, ir(update), expected, None, *ordered), dtype)


def _updating(name: str, new: str) -> Callable[..., Scalar]:
    def atomic(
        ptr: Any,
        val: Any,
        /,
        *,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Scalar:
        return _atomic(name, ptr, val, None, memory_order, memory_scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{name}"
    atomic.__doc__ = f"Replaces the element `old` at a pointer by `{new}`, indivisibly, and gives `old`."
    return intrinsic(atomic)


atomic_add = _updating("add", "old + val")
atomic_sub = _updating("sub", "old - val")
atomic_and = _updating("and", "old & val")
atomic_or = _updating("or", "old | val")
atomic_xor = _updating("xor", "old ^ val")
atomic_min = _updating("min", "min(old, val)")
atomic_max = _updating("max", "max(old, val)")
atomic_inc = _updating("inc", "0 if old >= val else old + 1")
atomic_dec = _updating("dec", "val if old == 0 or old > val else old - 1")
atomic_xchg = _updating("xchg", "val")


@intrinsic
def atomic_cas(
    ptr: Any,
    old: Any,
    val: Any,
    /,
    *,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Scalar:
    """Stores `val` at a pointer if the bits there are those of `old`, and gives what was there."""
    return _atomic("cas", ptr, val, old, memory_order, memory_scope)
