"""Rules for loads, stores and atomics."""

from collections.abc import Callable

import numpy as np

from tilewright.backends.sim.clocks import LANES
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.ledger import observes
from tilewright.backends.sim.machine import Step, Warp, spread
from tilewright.backends.sim.memory import GlobalMemory, SharedMemory
from tilewright.backends.sim.peers import ClusterMemory
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.records import Trait, unit_type
from tilewright.backends.sim.releases import Mailboxes, Reach
from tilewright.core.dtypes import DType, bool_
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.core.target import Feature
from tilewright.ir import numerics
from tilewright.ir.numerics import Array, bits_of, host_dtype
from tilewright.thread import ops

MemoryOp = ops.Load | ops.Store | ops.Atomic
UNDEFINED_BYTE = 0xFF  # a NaN, in every type that has one


def flat_addresses(addresses: Array, count: int, chosen: Array | slice) -> Array:
    return spread(addresses.astype(np.int64), count).ravel()[chosen]


def _mailboxes(warp: Warp, op: MemoryOp) -> Mailboxes:
    return warp.block.launch.mailboxes if op.space is ops.Space.GLOBAL else warp.block.cluster.mailboxes


def _receive(warp: Warp, op: ops.Load | ops.Atomic, addresses: Array, when: Array | None) -> None:
    """A strong read observes the releases that its addresses hold."""
    warp.timeline.receive(_mailboxes(warp, op).read(addresses), op.order, Reach.of(op.scope), warp.lanes(when))


def _send(warp: Warp, op: ops.Store | ops.Atomic, addresses: Array, when: Array | None) -> None:
    """An atomic adds to the releases at its addresses. A strong store replaces those of other warps."""
    timeline = warp.timeline
    message = timeline.send(op.order, Reach.of(op.scope), warp.lanes(when))
    _mailboxes(warp, op).write(addresses, message, kept=-1 if isinstance(op, ops.Atomic) else timeline.published)


def _memory(warp: Warp, op: MemoryOp) -> SharedMemory | GlobalMemory | ClusterMemory:
    if op.space is ops.Space.CLUSTER:
        return ClusterMemory(warp, op)
    return warp.block.shared if op.space is ops.Space.SHARED else warp.block.memory


def _site(program: Program, op: MemoryOp, size: int) -> int:
    program.require(size in (1, 2, 4, 8, 16), op, f"access of {size} bytes")
    traits = Trait.ATOMIC if isinstance(op, ops.Atomic) or op.order is not MemoryOrder.WEAK else 0
    if traits and op.scope is MemoryScope.BLOCK:
        traits |= Trait.NARROW
    return program.site(op, traits, 16 if op.space is ops.Space.GLOBAL else size)


def _as_units(values: Array, elements: int, size: int) -> Array:
    """A register value as a new flat array of units."""
    return spread(values, elements).flatten().view(unit_type(size))


def _as_elements(units: Array, dtype: DType) -> Array:
    elements = units.view(np.uint8) != 0 if dtype is bool_ else units.view(host_dtype(dtype))
    return elements.reshape(LANES, -1)


@rules(ops.Load)
def load(program: Program, op: ops.Load) -> Step:
    if op.needed:
        return _load_some_bytes(program, op)
    dtype, elements = op.result.dtype, op.result.size
    size, count = op.width * dtype.bytes, elements // op.width
    operands, out = program.reader(op.addresses, op.when, op.fill), program.slot(op.result)
    site = _site(program, op, size)

    def step(warp: Warp) -> None:
        addresses, when, fill = operands(warp.values)
        chosen, memory = warp.chosen(when, count), _memory(warp, op)
        data = np.zeros(LANES * count, unit_type(size)) if fill is None else _as_units(fill, elements, size)
        if (flat := flat_addresses(addresses, count, chosen)).size:
            data[chosen] = memory.read(warp.access(site, size, memory.units(flat, size), warp.threads(count, chosen)))
            if site & Trait.ATOMIC:
                _receive(warp, op, flat, when)
        warp.values[out] = _as_elements(data, dtype)

    return step


def _load_some_bytes(program: Program, op: ops.Load) -> Step:
    """The whole access must be aligned, and have a byte that is needed. Only such bytes are read, and checked."""
    dtype, elements = op.result.dtype, op.result.size
    size, count = op.width * dtype.bytes, elements // op.width
    operands, out = program.reader(op.addresses, op.when, op.fill, op.needed), program.slot(op.result)
    site, positions = _site(program, op, size), np.arange(size)

    def step(warp: Warp) -> None:
        addresses, when, fill, needed = operands(warp.values)
        chosen, memory = warp.chosen(when, count), _memory(warp, op)
        data = np.zeros(LANES * count, unit_type(size)) if fill is None else _as_units(fill, elements, size)
        if (flat := flat_addresses(addresses, count, chosen)).size:
            memory.units(flat, size)
            is_needed = spread(needed, count).ravel()[chosen][:, None] >> positions & 1 != 0
            if not is_needed.any(axis=1).all():
                raise Fault("a load needs none of its bytes, so nothing shows that its address is valid")
            threads = warp.threads(count, chosen).repeat(size)[is_needed.ravel()]
            loaded = np.full(is_needed.shape, UNDEFINED_BYTE, np.uint8)
            loaded[is_needed] = memory.read(warp.access(site, 1, (flat[:, None] + positions)[is_needed], threads))
            data[chosen] = loaded.ravel().view(unit_type(size))
        warp.values[out] = _as_elements(data, dtype)

    return step


@rules(ops.Store)
def store(program: Program, op: ops.Store) -> Step:
    size, count = op.width * op.values.dtype.bytes, max(op.addresses.size, op.values.size // op.width)
    operands, site = program.reader(op.addresses, op.values, op.when), _site(program, op, size)

    def step(warp: Warp) -> None:
        addresses, values, when = operands(warp.values)
        chosen, memory = warp.chosen(when, count), _memory(warp, op)
        if (flat := flat_addresses(addresses, count, chosen)).size:
            data = _as_units(values, count * op.width, size)[chosen]
            access = warp.access(site, size, memory.units(flat, size), warp.threads(count, chosen), data)
            warp.block.launch.version += memory.write(access)
            if site & Trait.ATOMIC:
                _send(warp, op, flat, when)

    return step


def combiner(function: str, dtype: DType) -> Callable[[Array, Array, Array], Array]:
    """From the old values, the updates and the expected values, to the new ones."""
    if function == "cas":
        return lambda old, update, expected: np.where(bits_of(old) == bits_of(expected), update, old)
    if function == "xchg":
        return lambda old, update, expected: update
    if function == "inc":
        return lambda old, update, expected: np.where(old >= update, 0, old + 1)
    if function == "dec":
        return lambda old, update, expected: np.where((old == 0) | (old > update), update, old - 1)
    compute = numerics.implementation(function, dtype)
    return lambda old, update, expected: compute(old, update)


def _turns(places: Array) -> list[Array]:
    """The positions in `places`, in rounds within which no place comes twice."""
    order = places.argsort(kind="stable")
    turn = np.arange(places.size) - places[order].searchsorted(places[order])
    return np.split(order[turn.argsort(kind="stable")], np.bincount(turn).cumsum()[:-1])


@rules(ops.Atomic)
def atomic(program: Program, op: ops.Atomic) -> Step:
    """A vector must be aligned as a whole, and is otherwise one atomic for each element."""
    program.require(op.width == 1 or program.target.has(Feature.VECTOR_ATOMICS), op, "atomic on a vector")
    dtype, count = op.update.dtype, max(op.addresses.size * op.width, op.update.size)
    size, host, combine = dtype.bytes, host_dtype(dtype), combiner(op.function, dtype)
    operands = program.reader(op.addresses, op.update, op.expected, op.when)
    site, results = _site(program, op, size), program.slots_of(op.results)

    def step(warp: Warp) -> None:
        addresses, update, expected, when = operands(warp.values)
        memory = _memory(warp, op)
        if op.width > 1:
            vectors = count // op.width
            memory.units(flat_addresses(addresses, vectors, warp.chosen(when, vectors)), size * op.width)
            offsets = np.tile(np.arange(op.width) * size, vectors)
            addresses = spread(addresses.astype(np.int64), vectors).repeat(op.width, axis=1) + offsets
            when = None if when is None else spread(when, vectors).repeat(op.width, axis=1)
        chosen = warp.chosen(when, count)
        result = np.zeros(LANES * count, host) if expected is None else spread(expected, count).flatten()
        if (flat := flat_addresses(addresses, count, chosen)).size:
            units, first, places = np.unique(memory.units(flat, size), return_index=True, return_inverse=True)
            threads, updates = warp.threads(count, chosen)[first], spread(update, count).ravel()[chosen]
            if observes(op):
                _receive(warp, op, flat, when)
            read = memory.read_for_update if isinstance(memory, GlobalMemory) else memory.read
            cells = read(warp.access(site, size, units, threads)).view(host)
            olds = result[chosen]
            for turn in _turns(places):
                old = cells[places[turn]]
                cells[places[turn]], olds[turn] = combine(old, updates[turn], olds[turn]), old
            result[chosen] = olds
            warp.block.launch.version += memory.write(warp.access(site, size, units, threads, bits_of(cells)))
            _send(warp, op, flat, when)
        for slot in results:
            warp.values[slot] = result.reshape(LANES, count)

    return step


@rules(ops.Prefetch)
def prefetch(program: Program, op: ops.Prefetch) -> Step:
    return lambda warp: None


# Eight lanes give the addresses of a matrix's rows, and lane l holds word l % 4 of row l / 4.


def _matrix_rows(warp: Warp, addresses: Array, op: ops.LoadMatrix | ops.StoreMatrix) -> Array:
    warp.require_whole()
    addresses = spread(addresses, op.addresses.size).astype(np.int64)
    if warp.block.launch.kernel.target.capability == 75:  # where even the unused addresses must be valid
        warp.block.shared.units(addresses.ravel(), 16)
    return warp.block.shared.units(addresses[: 8 * op.count].T.ravel(), 16)


def _transposed(matrices: Array) -> Array:
    return matrices.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel()


@rules(ops.LoadMatrix)
def load_matrix(program: Program, op: ops.LoadMatrix) -> Step:
    addresses, out, site = program.slot(op.addresses), program.slot(op.result), program.site(op)

    def step(warp: Warp) -> None:
        rows = warp.block.shared.read(warp.access(site, 16, _matrix_rows(warp, warp.values[addresses], op), None))
        warp.values[out] = (_transposed(rows) if op.transposed else rows).view(np.uint32).reshape(-1, LANES).T

    return step


@rules(ops.StoreMatrix)
def store_matrix(program: Program, op: ops.StoreMatrix) -> Step:
    program.require(program.target.has(Feature.STMATRIX), op)
    operands, site = program.reader(op.addresses, op.words), program.site(op)
    lanes = np.tile(np.arange(8 * op.count), op.addresses.size)

    def step(warp: Warp) -> None:
        addresses, words = operands(warp.values)
        rows = spread(words, op.addresses.size * op.count).T.flatten()
        data = (_transposed(rows) if op.transposed else rows).view(unit_type(16))
        access = warp.access(site, 16, _matrix_rows(warp, addresses, op), lanes + warp.agent, data)
        warp.block.launch.version += warp.block.shared.write(access)

    return step
