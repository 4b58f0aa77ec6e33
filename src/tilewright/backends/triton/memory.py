"""Rules for operations on memory."""

import math
from collections.abc import Sequence

from tilewright.backends.triton.writer import (
    Writer,
    bitcast,
    cast,
    constant,
    counting,
    operand,
    refusal,
    rules,
    type_name,
)
from tilewright.core.dtypes import DType, int64, pointer_to, unsigned
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.arith import constant_of
from tilewright.ir.types import Shape
from tilewright.tile import ops

_SCOPES = {MemoryScope.BLOCK: "cta", MemoryScope.SYS: "sys"}


@rules(ops.View)
def _view(op: ops.View, w: Writer) -> None:
    """Accesses read its operands, so these need names."""
    if op.multicast:
        raise TileUnsupportedFeatureError("only the cuda back end can write to an NVLink multicast address", op.loc)
    w.texts.update((value, w.named(value)) for value in op.operands() if constant_of(value) is None)


@rules(ops.Advance)
def _advance(op: ops.Advance, w: Writer) -> str:
    return f"{operand(w[op.pointer])} + {operand(w[op.offset])}"


@rules(ops.ListItem)
def _list_item(op: ops.ListItem, w: Writer) -> list[str]:
    row = w.let("row", f"{operand(w[op.table])} + {cast(w[op.index], int64)} * {len(op.results)}")
    return [cast(f"tl.load({row} + {n})", slot.dtype) for n, slot in enumerate(op.results)]


class _Elements:
    """The addresses that an access reaches, and a mask unless it reaches them all."""

    def __init__(
        self, op: ops.Access, w: Writer, shape: Shape, coordinates: Sequence[str], checked: bool, mask: str | None
    ) -> None:
        self.op, self.w, self.shape = op, w, shape
        terms, tests = [w[op.array.base]], [operand(mask)] if mask else []
        for coordinate, extent, stride in zip(coordinates, op.array.extents, op.array.strides):
            at = w.let("at", coordinate)
            size, step = (w[it] if constant_of(it) is None else constant_of(it) for it in (extent, stride))
            terms.append(at if step == 1 else f"{at} * {step}")
            tests += [f"inside({at}, {size})"] if checked else []
        address = " + ".join(terms)
        self.pointers = w.let(
            "pointers", f"tl.broadcast_to({address}, {shape})" if math.prod(shape) == 1 and shape else address
        )
        self.mask = w.let("mask", " & ".join(tests)) if tests else None
        # The threads of a program run freely, so program order has to be asked for.
        if any(isinstance(earlier, ops.Access) for earlier in w.aliasing.tokens[op]):
            w.line("tl.debug_barrier()")

    def _masked(self, call: str, *args: str) -> str:
        return f"tl.{call}({', '.join([*args, *([f'mask={self.mask}'] if self.mask else [])])})"

    def read(self, fill: str) -> str:
        if self.op.order is not MemoryOrder.WEAK:
            return self.update("or", constant(0, self.op.view.dtype, self.shape), fill)
        return f"tl.load({self.pointers}, mask={self.mask}, other={fill})" if self.mask else f"tl.load({self.pointers})"

    def write(self, tile: str) -> None:
        if self.op.order is MemoryOrder.WEAK:
            self.w.line(self._masked("store", self.pointers, tile))
        else:
            self.update("xchg", tile, constant(0, self.op.view.dtype, self.shape))

    def update(self, function: str, value: str, fill: str) -> str:
        """An atomic operation. For cas, `fill` is also what is expected."""
        op, w, dtype = self.op, self.w, self.op.view.dtype
        if dtype.bitwidth < (16 if dtype.is_float and function == "add" else 32):
            raise refusal(f"this atomic or ordered access to {dtype}")
        word = unsigned(dtype.bitwidth) if dtype.is_float and function != "add" else dtype
        pointers = self.pointers if word is dtype else cast(self.pointers, pointer_to(word))
        value, fill = (w.let("operand", x if word is dtype else bitcast(x, word)) for x in (value, fill))
        order = "relaxed" if op.order is MemoryOrder.WEAK else op.order.value
        terms = f'sem="{order}", scope="{_SCOPES.get(op.scope, "gpu")}"'
        if function == "cas":
            old = self._swap(pointers, word, fill, value, terms)
        else:
            old = w.let("old", self._masked(f"atomic_{function}", pointers, value, terms))
        old = f"tl.where({self.mask}, {old}, {fill})" if self.mask else old
        return old if word is dtype else bitcast(old, dtype)

    def _swap(self, pointers: str, word: DType, expected: str, new: str, terms: str) -> str:
        """Triton's has no mask. Idle positions go to an active one's element, where they change nothing."""
        w = self.w
        if not self.mask:
            return w.let("old", f"tl.atomic_cas({pointers}, {expected}, {new}, {terms})")
        active, old = self.mask, w.fresh("old")
        if self.shape:
            addresses = w.let("addresses", cast(pointers, int64))
            spare = w.let("spare", f"tl.max(tl.where({self.mask}, {addresses}, 0))")
            pointers = f"tl.where({self.mask}, {addresses}, {spare}).to(tl.pointer_type({type_name(word)}))"
            active, new = f"{spare} != 0", f"tl.where({self.mask}, {new}, {expected})"
        w.line(f"{old} = {expected}")
        with w.indented(f"if {active}:"):
            w.line(f"{old} = tl.atomic_cas({pointers}, {expected}, {new}, {terms})")
        return old


def _tiled(op: ops.Load | ops.Store, w: Writer, shape: Shape) -> _Elements:
    """Coordinates have 64 bits, so that a tile far outside the array does not wrap around into it."""
    coordinates = []
    for axis, (index, step) in enumerate(zip(op.index, op.steps)):
        if constant_of(index) == 0:
            coordinates.append(cast(counting(shape, axis), int64) if shape[axis] > 1 else constant(0, int64))
        else:
            start = cast(w[index], int64) + (f" * {step}" if step != 1 else "")
            coordinates.append(f"{start} + {counting(shape, axis)}" if shape[axis] > 1 else start)
    return _Elements(op, w, shape, coordinates, op.checked, None)


def _indexed(op: ops.Gather | ops.Scatter | ops.Atomic, w: Writer, shape: Shape) -> _Elements:
    if not op.indices and shape:
        raise refusal(f"a {op.mnemonic} of a tile on an array without axes")
    coordinates = [w[index] if index.dtype is int64 else cast(w[index], int64) for index in op.indices]
    return _Elements(op, w, shape, coordinates, op.checked, w[op.mask] if op.mask else None)


@rules(ops.Load)
def _load(op: ops.Load, w: Writer) -> str:
    return _tiled(op, w, op.result.shape).read(constant(op.padding.fill, op.result.dtype))


@rules(ops.Store)
def _store(op: ops.Store, w: Writer) -> None:
    _tiled(op, w, op.tile.shape).write(w[op.tile])


@rules(ops.Gather)
def _gather(op: ops.Gather, w: Writer) -> str:
    return _indexed(op, w, op.result.shape).read(w[op.fill])


@rules(ops.Scatter)
def _scatter(op: ops.Scatter, w: Writer) -> None:
    _indexed(op, w, op.tile.shape).write(w[op.tile])


@rules(ops.Atomic)
def _atomic(op: ops.Atomic, w: Writer) -> str:
    fill = w[op.expected] if op.expected else constant(0, op.result.dtype, op.result.shape)
    return _indexed(op, w, op.result.shape).update(op.function, w[op.update], fill)
