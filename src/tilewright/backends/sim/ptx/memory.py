"""PTX's instructions on memory, and those by which threads cooperate."""

from collections.abc import Callable
from functools import partial

from tilewright.backends.sim.ptx.arithmetic import KINDS, kinds
from tilewright.backends.sim.ptx.lifter import (
    LOCAL_WINDOW,
    SHARED_WINDOW,
    TABLE_WINDOW,
    WINDOW_SHIFT,
    Lifter,
    number_of,
    rule,
)
from tilewright.backends.sim.ptx.syntax import Instruction, Unsupported, items
from tilewright.core.dtypes import DType, bool_, int32, uint8, uint32, uint64
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir.nodes import Value, Values
from tilewright.thread import ops, simt

_SPACES = {"shared": ops.Space.SHARED, "shared::cta": ops.Space.SHARED, "shared::cluster": ops.Space.CLUSTER}
_ORDERS = {**{order.value: order for order in MemoryOrder}, "volatile": MemoryOrder.RELAXED}
_SCOPES = {
    "cta": MemoryScope.BLOCK,
    "cluster": MemoryScope.CLUSTER,
    "gpu": MemoryScope.DEVICE,
    "sys": MemoryScope.SYS,
    "volatile": MemoryScope.SYS,
}
_ATOMICS = {"exch": "xchg", **{name: name for name in ("add", "min", "max", "and", "or", "xor", "inc", "dec", "cas")}}

# ---- Memory


def _access(at: Instruction) -> tuple[DType, int]:
    """The type and the number of the elements. Modifiers that only advise the caches need no looking at."""
    (kind,) = (KINDS[modifier] for modifier in at.modifiers if modifier in KINDS)
    if kind.count > 1 or "async" in at.modifiers:
        raise Unsupported
    return kind.dtype, next((int(modifier[1]) for modifier in at.modifiers if modifier in ("v2", "v4")), 1)


def _ordering(at: Instruction, default: MemoryOrder) -> tuple[MemoryOrder, MemoryScope]:
    order = next((_ORDERS[modifier] for modifier in at.modifiers if modifier in _ORDERS), default)
    scope = next((_SCOPES[modifier] for modifier in at.modifiers if modifier in _SCOPES), MemoryScope.DEVICE)
    return order, MemoryScope.NONE if order is MemoryOrder.WEAK else scope


def _wherever(
    b: Lifter,
    at: Instruction,
    operand: str,
    in_memory: Callable[[ops.Space, Value], Values],
    in_private: Callable[[int, Value], Values],
) -> Values:
    """Makes an access in the memory that the instruction names, or else that the address lies in."""
    address = b.read(at, operand[1:-1], uint64)
    offset, window = b.cast(address, int32), b.apply("shr", address, WINDOW_SHIFT)
    if space := next((_SPACES[modifier] for modifier in at.modifiers if modifier in _SPACES), None):
        return in_memory(space, offset)
    if "local" in at.modifiers:
        return in_private(LOCAL_WINDOW, offset)
    choices = {TABLE_WINDOW: partial(in_private, TABLE_WINDOW, offset)}
    if not {"global", "const"}.intersection(at.modifiers):
        choices[SHARED_WINDOW] = partial(in_memory, ops.Space.SHARED, offset)
        choices[LOCAL_WINDOW] = partial(in_private, LOCAL_WINDOW, offset)
    access = partial(in_memory, ops.Space.GLOBAL, address)
    for number, choice in choices.items():
        access = partial(b.if_, b.apply("eq", window, number), choice, access)
    return access()


def _refuse(b: Lifter, at: Instruction) -> None:
    b.emit(simt.Ptx(f"{at.opcode}, on memory that the foreign code itself declares"))


def _parameter_cells(b: Lifter, at: Instruction, operand: str, size: int, count: int) -> list[Value]:
    name, _, offset = operand[1:-1].partition("+")
    if (declared := b.lookup(at, name)).space != "param":
        raise Unsupported
    return [b.cell(declared, int(offset or 0) + size * n) for n in range(count)]


def _elements(text: str) -> list[str]:
    return items(text) if text.startswith("{") else [text]


@rule("ld ldu")
def _load(b: Lifter, at: Instruction) -> None:
    (dtype, count), (target, source, *_) = _access(at), at.operands

    def in_memory(space: ops.Space, address: Value) -> Values:
        load = ops.Load(space, address, count, None, None, *_ordering(at, MemoryOrder.WEAK))
        return (b.value(load, dtype, (count,)),)

    def in_private(window: int, offset: Value) -> Values:
        places = (b.apply("add", offset, n) for n in range(count * dtype.bytes))
        octets = tuple(b.value(ops.Get(b.private[window].variable, place), uint8) for place in places)
        return (b.bitcast(b.value(ops.Concat(octets), uint8, (len(octets),)), dtype),)

    if any(modifier.startswith("param") for modifier in at.modifiers):
        values = [b.as_type(b.get(cell), dtype) for cell in _parameter_cells(b, at, source, dtype.bytes, count)]
    else:
        (loaded,) = _wherever(b, at, source, in_memory, in_private)
        values = [b.value(ops.Pick(loaded, n, ()), dtype) for n in range(count)]
    for name, value in zip(_elements(target), values, strict=True):
        b.write(at, name, value)


@rule("st")
def _store(b: Lifter, at: Instruction) -> None:
    (dtype, count), (target, source, *_) = _access(at), at.operands
    values = tuple(b.read(at, text, dtype) for text in _elements(source))
    data = b.value(ops.Concat(values), dtype, (count,))

    def in_memory(space: ops.Space, address: Value) -> Values:
        return b.emit(ops.Store(space, address, data, count, None, *_ordering(at, MemoryOrder.WEAK)))

    def in_private(window: int, offset: Value) -> Values:
        if window != LOCAL_WINDOW:
            _refuse(b, at)
        octets = b.bitcast(data, uint8)
        for n in range(octets.size):
            b.emit(
                ops.Set(b.private[window].variable, b.value(ops.Pick(octets, n, ()), uint8), b.apply("add", offset, n))
            )
        return ()

    if any(modifier.startswith("param") for modifier in at.modifiers):
        for cell, value in zip(_parameter_cells(b, at, target, dtype.bytes, count), values, strict=True):
            b.put(cell, value)
    else:
        _wherever(b, at, target, in_memory, in_private)


@rule("atom red")
def _atomic(b: Lifter, at: Instruction) -> None:
    (function,), (dtype, count) = (_ATOMICS[each] for each in at.modifiers if each in _ATOMICS), _access(at)
    target, address, *given = at.operands if at.name == "atom" else ["_", *at.operands]
    if count > 1:
        raise Unsupported
    update, *expected = [b.read(at, text, dtype) for text in given[: 1 + (function == "cas")]][::-1]

    def in_memory(space: ops.Space, address: Value) -> Values:
        ordering = _ordering(at, MemoryOrder.RELAXED)
        return (
            b.value(ops.Atomic(function, space, address, update, next(iter(expected), None), None, *ordering), dtype),
        )

    def in_private(window: int, offset: Value) -> Values:
        _refuse(b, at)
        return (update,)

    b.write(at, target, *_wherever(b, at, address, in_memory, in_private))


@rule("cvta")
def _convert_address(b: Lifter, at: Instruction) -> None:
    address = b.read(at, at.operands[1], uint64)
    if _SPACES.keys() & at.modifiers:
        address = b.cast(b.cast(address, uint32), uint64)
        address = address if "to" in at.modifiers else b.apply("or", address, SHARED_WINDOW << WINDOW_SHIFT)
    b.write(at, at.operands[0], address)


@rule("prefetch prefetchu nanosleep applypriority griddepcontrol")
def _advice(b: Lifter, at: Instruction) -> None:
    """It changes only how long things take."""


@rule("createpolicy")
def _create_policy(b: Lifter, at: Instruction) -> None:
    """A policy's bits are opaque, and nothing here looks at them."""
    b.write(at, at.operands[0], b.constant(0, uint64))


@rule("mbarrier")
def _invalidate(b: Lifter, at: Instruction) -> None:
    if at.modifiers[0] != "inval":
        raise Unsupported
    b.emit(ops.Store(ops.Space.SHARED, b.read(at, at.operands[0][1:-1], int32), b.constant(0, uint64)))


@rule("fence membar")
def _fence(b: Lifter, at: Instruction) -> None:
    """Memory has no aliases here, and descriptors no cache."""
    first, *rest = at.modifiers
    if at.name == "membar" and first != "proxy":
        b.emit(ops.Fence(f"sc.{'gpu' if first == 'gl' else first}"))
    elif first == "mbarrier_init" or rest[:1] == ["async"]:
        b.emit(ops.Fence(".".join(at.modifiers)))
    elif first != "proxy":  # Its scope and its semantics may come in either order.
        b.emit(ops.Fence(".".join(sorted(at.modifiers, key=lambda modifier: modifier in _SCOPES))))
    elif rest[0] == "async::generic":
        space = "shared::cta" if "sync_restrict::shared::cta" in rest else "shared::cluster"
        b.emit(ops.Fence(f"proxy.async.{space}"))


# ---- Warps and blocks


@rule("bar barrier")
def _barrier(b: Lifter, at: Instruction) -> None:
    kinds(at, "cta warp sync arrive aligned red popc and or")
    if "warp" in at.modifiers:
        b.emit(simt.LaneSync(b.read(at, at.operands[0], int32)))
        return
    counts = "red" in at.modifiers
    number, *size = at.operands[1:-1] if counts else at.operands
    if not counts:
        among = b.read(at, size[0], int32) if size else b.constant(-(-b.kernel.threads // 32) * 32, int32)
        b.emit(simt.BarrierAmong(b.read(at, number, int32), among, wait="arrive" not in at.modifiers))
        return
    if not isinstance(threads := number_of(size[0]) if size else b.kernel.threads, int):
        raise Unsupported
    count = b.value(simt.BarrierCount(b.read(at, number, int32), b.read(at, at.operands[-1], bool_), threads), int32)
    b.write(at, at.operands[0], b.apply("eq", count, threads) if "and" in at.modifiers else count)


@rule("shfl")
def _shuffle(b: Lifter, at: Instruction) -> None:
    kinds(at, "sync up down bfly idx")
    value, operand, packed, mask = (b.read(at, text, int32) for text in at.operands[1:])
    lane, operand, segments = (
        b.special("laneid"),
        b.apply("and", operand, 31),
        b.apply("and", b.apply("shr", packed, 8), 31),
    )

    def in_segment(within: Value) -> Value:
        return b.apply("or", b.apply("and", lane, segments), b.apply("and", within, b.apply("xor", segments, 31)))

    (mode,) = set(at.modifiers) & {"up", "down", "bfly", "idx"}
    steps = {"up": "sub", "down": "add", "bfly": "xor"}
    source, bound = in_segment(operand) if mode == "idx" else b.apply(steps[mode], lane, operand), in_segment(packed)
    exists = b.apply("le", bound, source) if mode == "up" else b.apply("le", source, bound)
    result = b.value(simt.LaneShuffle("idx", value, b.select(exists, source, lane), mask), int32)
    for name, each in zip(at.operands[0].split("|"), (result, exists)):
        b.write(at, name, each)


@rule("vote")
def _vote(b: Lifter, at: Instruction) -> None:
    kinds(at, "sync all any uni ballot")
    predicate, mask = b.read(at, at.operands[1], bool_), b.read(at, at.operands[2], int32)
    ayes, noes = (b.value(simt.Ballot(each, mask), int32) for each in (predicate, b.apply("not", predicate)))
    everyone, nobody = b.apply("eq", noes, 0), b.apply("eq", ayes, 0)
    results = {"ballot": ayes, "any": ayes, "all": everyone, "uni": b.apply("or", everyone, nobody)}
    b.write(at, at.operands[0], results[at.modifiers[1]])


@rule("redux")
def _reduce(b: Lifter, at: Instruction) -> None:
    (kind,) = kinds(at, "sync add min max and or xor")
    value, mask = b.read(at, at.operands[1], kind.dtype), b.read(at, at.operands[2], int32)
    members, total, started = (
        b.value(simt.Ballot(b.constant(True, bool_), mask), int32),
        value,
        b.constant(False, bool_),
    )
    for lane in range(32):
        theirs = b.value(simt.LaneShuffle("idx", value, b.constant(lane, int32), mask), kind.dtype)
        counts = b.cast(b.apply("and", members, 1 << lane), bool_)
        total = b.select(counts, b.select(started, b.apply(at.modifiers[1], total, theirs), theirs), total)
        started = b.apply("or", started, counts)
    b.write(at, at.operands[0], total)
