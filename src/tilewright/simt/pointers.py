"""Pointers, and the arrays that are made of them."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core import modes
from tilewright.core.dtypes import DType, Kind, bool_, int32, int64, uint64, unsigned
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.core.modes import MemoryScope
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import describe, ir, known
from tilewright.ir.nodes import Value
from tilewright.lang import operands
from tilewright.lang.operands import as_dtype, as_integer, as_member, constant_int, convert, expected
from tilewright.lang.tiles import Tile
from tilewright.simt.enums import MemoryOrder, MemorySpace
from tilewright.simt.values import Vector, adopt, check_index, emit, join
from tilewright.thread import ops, simt

WIDEST_ACCESS = 16  # bytes
SCOPES = {MemoryScope.BLOCK: "cta", MemoryScope.CLUSTER: "cluster", MemoryScope.DEVICE: "gpu", MemoryScope.SYS: "sys"}

mbarrier = DType("mbarrier", "mbarrier", Kind.UNSIGNED, 64)
"""The elements of a shared array of mbarriers, which only the `mbarrier_*` functions can touch."""


@dataclass(frozen=True, eq=False, repr=False)
class PointerType(DType):
    space: MemorySpace = MemorySpace.GENERIC


@functools.cache
def pointer_type(pointee: DType | None, space: MemorySpace) -> PointerType:
    name = f"pointer[{pointee or 'opaque'}, {space.name}]"
    is_short = space in (MemorySpace.SHARED, MemorySpace.SHARED_CLUSTER)
    return PointerType(name, name, Kind.POINTER, 32 if is_short else 64, pointee, space)


@dataclass(eq=False)
class Local:
    """The registers of one local array. An address in it counts elements."""

    variable: Value


SPACES = {
    MemorySpace.GLOBAL: ops.Space.GLOBAL,
    MemorySpace.SHARED: ops.Space.SHARED,
    MemorySpace.SHARED_CLUSTER: ops.Space.CLUSTER,
}


def ordering(order: Any, scope: Any, allowed: str) -> tuple[modes.MemoryOrder, MemoryScope]:
    """An ordered access's attributes. For SEQ_CST it emits the fence that has to go first."""
    order = MemoryOrder(order.value) if isinstance(order, modes.MemoryOrder) else order
    if as_member(order, MemoryOrder, "`memory_order`").name not in (*allowed.split(), "RELAXED", "SEQ_CST"):
        raise TileValueError(f"The memory order must be RELAXED, {', '.join(allowed.split())} or SEQ_CST, not {order}")
    if as_member(scope, MemoryScope, "`memory_scope`") not in SCOPES:
        raise TileValueError("An ordered access needs a memory scope other than NONE")
    if order is MemoryOrder.SEQ_CST:
        builder().emit(ops.Fence(f"sc.{SCOPES[scope]}"))
        order = MemoryOrder[allowed.split()[-1]]
    return modes.MemoryOrder(order.value), scope


@dataclass(frozen=True, eq=False, repr=False)
class Pointer:
    """The address of an element. Adding an integer moves it by elements, and `p[i]` is `(p + i).load()`.

    The compiler always knows which memory a pointer leads to, even if its type says GENERIC.
    """

    _address: Any
    dtype: PointerType
    _home: Any  # an `ops.Space`, a Local or a TensorMap

    @property
    def opaque(self) -> bool:
        """Whether it has no pointee."""
        return self.dtype.pointee is None

    @property
    def pointee_dtype(self) -> DType:
        if self.dtype.pointee is None:
            raise TileTypeError("An opaque pointer has no elements; bitcast() it to a pointer_dtype()")
        return self.dtype.pointee

    @property
    def memory_space(self) -> MemorySpace:
        return self.dtype.space

    def load(self, *, count: Any = None, alignment: Any = None) -> Any:
        """The element, or a Vector of `count`. With a promise of `alignment` bytes, accesses get that wide."""
        length = 1 if count is None else constant_int(count, "`count`")
        if length < 1:
            raise expected("`count`", "positive", count)
        width = self._width(length, alignment)
        parts = [(self + start)._read(width) for start in range(0, length, width)]
        return parts[0] if count is None else join(parts)

    def store(self, value: Any, *, alignment: Any = None) -> None:
        """Writes a number or a Vector, converted to the pointee's type."""
        value = adopt(operands.fitted(operands.operand(value, "The stored value"), self._element))
        if not isinstance(value, Vector):
            return self._write(value)
        width = self._width(len(value), alignment)
        for start in range(0, len(value), width):
            (self + start)._write(value if width == len(value) else value[start : start + width])

    def atomic_load(
        self,
        *,
        memory_order: MemoryOrder = MemoryOrder.ACQUIRE,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
        mmio: bool = False,
        alignment: Any = None,
    ) -> Any:
        """Reads an element that other threads may be writing. With `mmio`, exactly once, as a device's register."""
        is_mmio = self._check_ordered(mmio, alignment)
        order, scope = ordering(memory_order, memory_scope, "ACQUIRE")
        return self._read_mmio(order) if is_mmio else self._read(1, order, scope)

    def atomic_store(
        self,
        value: Any,
        *,
        memory_order: MemoryOrder = MemoryOrder.RELEASE,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
        mmio: bool = False,
        alignment: Any = None,
    ) -> None:
        """Writes an element that other threads may be reading. With `mmio`, exactly once, and never merged."""
        is_mmio = self._check_ordered(mmio, alignment)
        element = operands.fitted(operands.as_scalar(value, "The stored value"), self._element)
        order, scope = ordering(memory_order, memory_scope, "RELEASE")
        return self._write_mmio(element, order) if is_mmio else self._write(element, order, scope)

    def __add__(self, count: Any) -> "Pointer":
        count = as_integer(count, "What is added to a pointer")
        if known(count) == 0:
            return self
        step = 1 if isinstance(self._home, Local) else self.pointee_dtype.bytes
        return replace(self, _address=self._address + convert(count, self._address.dtype) * step)

    def __radd__(self, count: Any) -> "Pointer":
        return self + count

    def __sub__(self, count: Any) -> "Pointer":
        return self + -operands.as_index(as_integer(count, "What is subtracted from a pointer"))

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, Pointer) and other._home is self._home and self._address == other._address

    def __hash__(self) -> int:
        return id(self)

    def __getitem__(self, index: Any) -> Any:
        return (self + index).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).store(value)

    def __repr__(self) -> str:
        return f"<{self.dtype}>"

    @property
    def _element(self) -> DType:
        if self.pointee_dtype is mbarrier:
            raise TileTypeError("An mbarrier cannot be read or written; pass its pointer to the mbarrier functions")
        return self.pointee_dtype

    def _width(self, count: int, alignment: Any) -> int:
        """How many elements one instruction moves."""
        promised = max(as_alignment(alignment, 1) // self._element.bytes, 1)
        return 1 if isinstance(self._home, Local) else math.gcd(count, promised, WIDEST_ACCESS // self._element.bytes)

    def _check_ordered(self, mmio: Any, alignment: Any) -> bool:
        """Gives whether the access is `mmio`."""
        as_alignment(alignment, 1)
        is_mmio = operands.constant_flag(mmio, "`mmio`")
        address_in(self, "An atomic access's pointer", *([ops.Space.GLOBAL] if is_mmio else ops.Space))
        return is_mmio

    def _read_mmio(self, order: modes.MemoryOrder) -> Any:
        """PTX has `mmio` only as relaxed and over the system, so a fence makes it an acquire."""
        word, register = _mmio_types(self._element)
        load = simt.Ptx(f"ld.mmio.relaxed.sys.global.{word.short} $0, [$1];", (ir(self._address),))
        bits = emit(load, register).astype(word)
        if order.acquires:
            builder().emit(ops.Fence("acq_rel.sys"))
        return bits != 0 if self._element is bool_ else bits.bitcast(self._element)

    def _write_mmio(self, value: Tile, order: modes.MemoryOrder) -> None:
        word, register = _mmio_types(self._element)
        bits = convert(value if value.dtype is bool_ else adopt(value).bitcast(word), register)
        if order.releases:
            builder().emit(ops.Fence("acq_rel.sys"))
        builder().emit(simt.Ptx(f"st.mmio.relaxed.sys.global.{word.short} [$0], $1;", (ir(self._address), ir(bits))))

    def _read(self, width: int, *order: Any) -> Any:
        if isinstance(self._home, Local):
            return emit(ops.Get(self._home.variable, ir(self._address)), self._element)
        load = ops.Load(self._home, address_in(self, "The pointer", *ops.Space), width, None, None, *order)
        return emit(load, self._element, (width,) if width > 1 else ())

    def _write(self, value: Tile, *order: Any) -> None:
        if isinstance(self._home, Local):
            builder().emit(ops.Set(self._home.variable, ir(value), ir(self._address)))
        else:
            address, data = address_in(self, "The pointer", *ops.Space), ir(value)
            builder().emit(ops.Store(self._home, address, data, data.size, None, *order))


def _mmio_types(element: DType) -> tuple[DType, DType]:
    """The unsigned type of an element in memory, and that of the register which holds it."""
    return unsigned(8 * element.bytes), unsigned(8 * max(element.bytes, 2))


def pointer_at(address: Any, pointee: DType | None, space: MemorySpace) -> Pointer:
    return Pointer(address, pointer_type(pointee, space), SPACES[space])


def as_pointer(value: Any, what: str) -> Pointer:
    """An array stands for its first element's address."""
    if isinstance(value, Array):
        return value._base
    if not isinstance(value, Pointer):
        raise expected(what, "a pointer", value)
    return value


def address_in(value: Any, what: str, *spaces: ops.Space) -> Value:
    """The address of a pointer into one of these memories."""
    if (pointer := as_pointer(value, what))._home not in spaces:
        names = " or ".join(dict.fromkeys("global" if each is ops.Space.GLOBAL else "shared" for each in spaces))
        own = " of this block" * (pointer._home is ops.Space.CLUSTER and ops.Space.SHARED in spaces)
        raise TileTypeError(f"{what} must point into {names} memory{own}, unlike {pointer!r}")
    return ir(pointer._address)


def as_alignment(value: Any, default: int) -> int:
    alignment = default if value is None else constant_int(value, "The alignment")
    if alignment < 1 or alignment.bit_count() != 1:
        raise TileValueError(f"An alignment must be a power of two, not {alignment}")
    return max(alignment, default)


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """Elements in memory, with a shape and strides. `a[i, j]` reads one, and can be assigned to.

    An index is not checked on a GPU, and is not counted from the end.
    """

    _base: Pointer
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @property
    def dtype(self) -> DType:
        return self._base.pointee_dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def get_base_pointer(self) -> Pointer:
        """The address of the first element."""
        return self._base

    def get_element_pointer(self, indices: Any) -> Pointer:
        """The address of an element, by one index for each axis. It may lie outside the array."""
        return self._pointer(self._indices(indices))

    def slice(self, axis: Any, start: Any, stop: Any) -> "Array":
        """The part from `start` up to `stop` along an axis, in the same memory. It must lie inside."""
        axis = operands.as_axis(axis, self.ndim)
        start, stop = operands.unify(*(operands.as_index(as_integer(n, "A bound of a slice")) for n in (start, stop)))
        extent = self.shape[axis]
        constants = [n for bound in (0, start, stop, extent) if (n := known(bound)) is not None]
        if constants != sorted(constants):
            raise TileTypeError(f"A slice needs 0 <= start <= stop <= {extent}, but they are {start} and {stop}")
        if session().is_checked:
            check_index(stop, extent + 1, axis)
            check_index(start, stop + 1, axis)
        length = adopt(stop - start)
        shape = (*self.shape[:axis], length if known(length) is None else int(length), *self.shape[axis + 1 :])
        first = self.get_element_pointer(tuple(start if each == axis else 0 for each in range(self.ndim)))
        return Array(first, shape, self.strides)

    def __len__(self) -> Any:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> Any:
        return self._checked(indices).load()

    def __setitem__(self, indices: Any, value: Any) -> None:
        self._checked(indices).store(operands.as_scalar(value, "An array's element"))

    def __repr__(self) -> str:
        sides = ", ".join(str("?" if known(side) is None else known(side)) for side in self.shape)
        return f"<array[{self.dtype}, ({sides}), {self._base.memory_space.name}]>"

    def _indices(self, given: Any) -> list[Tile]:
        indices = [as_integer(index, "An array's index") for index in operands.as_tuple(given)]
        if len(indices) != self.ndim:
            raise TileTypeError(f"{self!r} takes {self.ndim} indices, not {describe(given)}")
        sizes = [operands.as_tile(size) for size in (*self.shape, *self.strides)]
        dtype = int64 if any(each.dtype.bitwidth == 64 for each in (*indices, *sizes)) else int32
        return [convert(index, dtype) for index in indices]

    def _pointer(self, indices: list[Tile]) -> Pointer:
        return self._base + sum(index * convert(stride, index.dtype) for index, stride in zip(indices, self.strides))

    def _checked(self, given: Any) -> Pointer:
        indices = self._indices(given)
        for axis, (index, extent) in enumerate(zip(indices, self.shape)):
            check_index(index, extent, axis)
        return self._pointer(indices)


def dense(base: Pointer, shape: tuple[Any, ...]) -> Array:
    """The array whose last axis is the fastest."""
    return Array(base, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


# ---- Pointers' types


def pointer_dtype(pointee_dtype: Any, memory_space: MemorySpace = MemorySpace.GENERIC) -> DType:
    """The type of pointers to such elements, for `bitcast`. It also works on the host."""
    return pointer_type(as_dtype(pointee_dtype), as_member(memory_space, MemorySpace, "`memory_space`"))


def opaque_pointer_dtype(memory_space: MemorySpace = MemorySpace.GENERIC) -> DType:
    """The type of pointers to nothing in particular."""
    return pointer_type(None, as_member(memory_space, MemorySpace, "`memory_space`"))


def is_pointer_dtype(dtype: Any) -> bool:
    return isinstance(dtype, PointerType)


@dataclass(frozen=True)
class PointerInfo:
    """What a pointer's dtype says."""

    dtype: PointerType

    def __post_init__(self) -> None:
        if not is_pointer_dtype(self.dtype):
            raise expected("The argument of PointerInfo()", "a pointer's dtype", self.dtype)

    @property
    def opaque(self) -> bool:
        return self.dtype.pointee is None

    @property
    def pointee_dtype(self) -> DType | None:
        return self.dtype.pointee

    @property
    def memory_space(self) -> MemorySpace:
        return self.dtype.space


def to_bits(pointer: Pointer, dtype: DType) -> Tile:
    address_in(pointer, "A pointer that becomes a number", *ops.Space)
    if pointer._home is not ops.Space.GLOBAL and pointer.memory_space is MemorySpace.GENERIC:
        raise TileUnsupportedFeatureError("A generic pointer into shared memory has no number; cast it to SHARED first")
    if not dtype.is_integer or dtype.bitwidth != pointer.dtype.bitwidth:
        raise TileTypeError(f"{pointer!r} has {pointer.dtype.bitwidth} bits, and cannot be reinterpreted as {dtype}")
    return convert(pointer._address, dtype)


def from_bits(bits: Tile, dtype: PointerType) -> Pointer:
    """A generic pointer that is made of a number leads to global memory."""
    home = SPACES.get(MemorySpace.GLOBAL if dtype.space is MemorySpace.GENERIC else dtype.space)
    if home is None or bits.shape or not bits.dtype.is_integer or bits.dtype.bitwidth != dtype.bitwidth:
        raise TileTypeError(f"{bits!r} cannot be reinterpreted as {dtype}, which has {dtype.bitwidth} bits")
    return Pointer(convert(bits, uint64 if home is ops.Space.GLOBAL else int32), dtype, home)
