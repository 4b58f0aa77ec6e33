"""Rules for operations that reach arrays element by element."""

from collections.abc import Callable

from tilewright.backends.cpu import arithmetic, nests
from tilewright.backends.cpu.lowering import Lowering, row_of, rules
from tilewright.backends.cpu.tiles import At, Tile, Uniform, log2
from tilewright.backends.cpu.vectors import Vec, mangled, type_name
from tilewright.core.dtypes import DType, bool_, int32, int64, uint8, unsigned
from tilewright.core.modes import MemoryOrder
from tilewright.ir.nodes import Value
from tilewright.tile import ops

Locator = Callable[[At], tuple[Vec, Vec, Vec]]
"""For a position, gives a pointer, the elements' offsets from it, and which of them are accessed."""

_ORDERINGS = {
    MemoryOrder.WEAK: "monotonic",
    MemoryOrder.RELAXED: "monotonic",
    MemoryOrder.ACQUIRE: "acquire",
    MemoryOrder.RELEASE: "release",
    MemoryOrder.ACQ_REL: "acq_rel",
}


@rules(ops.View)
def _view(op: ops.View, low: Lowering) -> None:
    """Accesses read its operands."""


@rules(ops.Advance)
def _advance(op: ops.Advance, low: Lowering) -> Tile:
    pointer, offset = low.scalars([op.pointer, op.offset])
    assert op.pointer.dtype.pointee is not None
    return Uniform(pointer.offset(offset, op.pointer.dtype.pointee))


def geometry(op: ops.Access, low: Lowering) -> tuple[Vec, list[Vec], list[Vec]]:
    """An array's address, extents and strides."""
    view = op.array
    extents, strides = ([value.to(int64) for value in low.scalars(values)] for values in (view.extents, view.strides))
    return low[view.base].read(()), extents, strides


def locator(
    op: ops.Access,
    low: Lowering,
    coordinates: Callable[[At], list[Vec]],
    checked: bool,
    mask: Tile | None = None,
) -> Locator:
    base, extents, strides = geometry(op, low)

    def locate(at: At) -> tuple[Vec, Vec, Vec]:
        pointer, terms, active = base, [], mask.read(at) if mask else low.code.constant(True, bool_)
        for coordinate, extent, stride in zip(coordinates(at), extents, strides):
            if coordinate.lanes == 1:
                pointer = pointer.offset(coordinate.to(int64) * stride, op.view.dtype)
            else:
                terms.append((coordinate, stride))
            if checked:
                limit = extent.at_least(0).at_most(1 << 31) if coordinate.dtype is int32 else extent.at_least(0)
                active &= coordinate.bits() < limit.to(coordinate.dtype).bits()
        if len(terms) == 1 and terms[0][1].known == 1:
            return pointer, terms[0][0], active  # which may stay 32 bits wide
        return pointer, sum((index.to(int64) * stride for index, stride in terms), low.code.int64(0)), active

    return locate


def _indexed(op: ops.Gather | ops.Scatter | ops.Atomic, low: Lowering) -> Locator:
    indices = [low.straight(index) for index in op.indices]
    mask = low.straight(op.mask) if op.mask else None
    return locator(op, low, lambda at: [index.read(at) for index in indices], op.checked, mask)


def _in_memory(value: Vec) -> Vec:
    """An element as the integer that memory holds."""
    return value.to(uint8) if value.dtype is bool_ else value.bits()


def _from_memory(word: Vec, dtype: DType) -> Vec:
    return word.ne(0) if dtype is bool_ else word.view(dtype)


def _is_one_run(offset: Vec, active: Vec) -> Vec:
    first = offset.lane(0)
    return (active & offset.eq(offset.code.vector(range(offset.lanes), offset.dtype) + first) & (offset >= first)).all()


def gather(base: Vec, offset: Vec, active: Vec, fill: Vec) -> Vec:
    code, dtype = base.code, fill.dtype
    offset, active, fill = offset.beside(active, fill)
    lanes = offset.lanes
    if lanes == 1:
        return code.if_(active, lambda: [code.load(base.offset(offset, dtype), dtype)], lambda: [fill])[0]

    def apart() -> list[Vec]:
        rest = _in_memory(fill)
        name = f"llvm.masked.gather.{mangled(rest.dtype, lanes)}.v{lanes}p0"
        call = code.call_text(rest.type, name, base.offset(offset, dtype), code.constant(1, int32), active, rest)
        return [_from_memory(code.emit(rest.dtype, lanes, call), dtype)]

    return code.if_(
        _is_one_run(offset, active),
        lambda: [code.load(base.offset(offset.lane(0), dtype), dtype, lanes)],
        lambda: code.if_(active.any(), apart, lambda: [fill]),
    )[0]


def _scatter(base: Vec, offset: Vec, active: Vec, value: Vec) -> None:
    code = base.code
    offset, active, value = offset.beside(active, _in_memory(value))
    if value.lanes == 1:
        code.if_(active, lambda: code.store(base.offset(offset, value.dtype), value))
        return

    def apart() -> None:
        name = f"llvm.masked.scatter.{mangled(value.dtype, value.lanes)}.v{value.lanes}p0"
        code.do(code.call_text("void", name, value, base.offset(offset, value.dtype), code.constant(1, int32), active))

    code.if_(
        _is_one_run(offset, active),
        lambda: code.store(base.offset(offset.lane(0), value.dtype), value),
        lambda: code.if_(active.any(), apart),
    )


def _each_element(low: Lowering, model: Value, body: Callable[[At], object]) -> None:
    nests.sweep(low.code, log2(model.size), (), body, row_of(model))


def read_elements(op: ops.Load | ops.Gather, low: Lowering, locate: Locator, fill: Tile) -> Tile:
    code, dtype = low.code, op.result.dtype
    if op.order is MemoryOrder.WEAK:
        return low.formula(op, lambda at: gather(*locate(at), fill.read(at)))
    word, ordering = unsigned(8 * dtype.bytes), "acquire" if op.order.acquires else "monotonic"

    def load(pointer: Vec, at: At) -> Vec:
        return code.emit(word, 1, f"load atomic {type_name(word)}, {pointer} {ordering}, align {word.bytes}")

    return _exchange(op, low, locate, fill, load)


def write_elements(op: ops.Store | ops.Scatter, low: Lowering, locate: Locator) -> None:
    code, tile = low.code, low.straight(op.tile)
    if op.order is MemoryOrder.WEAK:
        lanes = range(min(tile.bits, log2(code.machine.lanes)))
        nests.sweep(code, tile.bits, lanes, lambda at: _scatter(*locate(at), tile.read(at)), row_of(op.tile))
        return
    ordering = "release" if op.order.releases else "monotonic"

    def store(at: At) -> None:
        (base, offset, active), word = locate(at), _in_memory(tile.read(at))
        text = f"store atomic {word}, {base.offset(offset, word.dtype)} {ordering}, align {word.dtype.bytes}"
        code.if_(active, lambda: code.do(text))

    _each_element(low, op.tile, store)


def _exchange(op: ops.Access, low: Lowering, locate: Locator, fill: Tile, access: Callable[[Vec, At], Vec]) -> Tile:
    """The words that `access(pointer, at)` gives for one element after another."""
    dtype, result = op.result.dtype, low.room_for(op.result)

    def one(at: At) -> None:
        base, offset, active = locate(at)
        (old,) = low.code.if_(
            active,
            lambda: [_from_memory(access(base.offset(offset, dtype), at), dtype)],
            lambda: [fill.read(at)],
        )
        result.write(at, old)

    _each_element(low, op.result, one)
    return result


@rules(ops.Gather)
def _gather(op: ops.Gather, low: Lowering) -> Tile:
    return read_elements(op, low, _indexed(op, low), low.straight(op.fill))


@rules(ops.Scatter)
def _scatter_rule(op: ops.Scatter, low: Lowering) -> None:
    write_elements(op, low, _indexed(op, low))


@rules(ops.Atomic)
def _atomic(op: ops.Atomic, low: Lowering) -> Tile:
    code, dtype, ordering = low.code, op.result.dtype, _ORDERINGS[op.order]
    fill = low[op.expected] if op.expected else Uniform(code.constant(0, dtype))

    def swap(pointer: Vec, expected: Vec, new: Vec) -> Vec:
        failing = "acquire" if op.order.acquires else "monotonic"
        pair = code.emit(new.dtype, 1, f"cmpxchg {pointer}, {expected}, {new} {ordering} {failing}")
        return code.emit(new.dtype, 1, f"extractvalue {{{new.type}, i1}} {pair.text}, 0")

    def update(pointer: Vec, at: At) -> Vec:
        operand = low[op.update].read(at)
        word = _in_memory(operand)
        if op.function == "cas":
            return swap(pointer, _in_memory(fill.read(at)), word)
        if op.function == "xchg" or not dtype.is_float:
            sign = "u" if op.function in ("min", "max") and not dtype.is_signed else ""
            return code.emit(word.dtype, 1, f"atomicrmw {sign}{op.function} {pointer}, {word} {ordering}")

        def attempt(seen: Vec) -> list[Vec]:
            found = swap(pointer, seen, arithmetic.apply(op.function, seen.view(dtype), operand).bits())
            return [found.ne(seen), found]

        first = code.emit(word.dtype, 1, f"load atomic {word.type}, {pointer} monotonic, align {dtype.bytes}")
        return code.loop([first], attempt)[0]

    return _exchange(op, low, _indexed(op, low), fill, update)
