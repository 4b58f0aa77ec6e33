"""Which arguments a SIMT kernel reads and writes, by following their addresses."""

from collections import defaultdict
from collections.abc import Iterator

from tilewright.core.location import Location
from tilewright.core.signature import ListSpec, ScalarSpec
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Effect, Op, Value
from tilewright.runtime.usage import Usage
from tilewright.simt.translate import Translation
from tilewright.thread import ops, simt
from tilewright.thread.kernel import Kernel, Slot


def usage_of(translation: Translation) -> Usage:
    """An address that comes from no argument may be any array's."""
    origins = _origins(translation)
    parameters = enumerate(translation.signature.parameters)
    arrays = {number for number, parameter in parameters if not isinstance(parameter.spec, ScalarSpec)}
    read: set[int] = set()
    written: set[int] = set()
    stores: dict[int, Location | None] = {}
    for op, address, effect in _accesses(translation.kernel):
        is_foreign = isinstance(op, simt.Ptx | simt.Call)
        reached = origins[address] if origins[address] or is_foreign else arrays
        read |= reached if Effect.READ in effect else set()
        written |= reached if Effect.WRITE in effect else set()
        if Effect.WRITE in effect and len(origins[address]) == 1 and not is_foreign:
            stores.setdefault(min(reached), op.loc)
    return Usage(frozenset(read), frozenset(written), stores)


def reaches_anywhere(translation: Translation) -> bool:
    """Whether the kernel accesses global memory by an address that comes from none of its arrays."""
    origins, accesses = _origins(translation), _accesses(translation.kernel)
    return any(not origins[address] and not isinstance(op, simt.Ptx | simt.Call) for op, address, _ in accesses)


def _accesses(kernel: Kernel) -> Iterator[tuple[Op, Value, Effect]]:
    for op in kernel.body.walk():
        match op:
            case ops.Load() | ops.Store() | ops.Atomic() if op.space is ops.Space.GLOBAL:
                yield op, op.addresses, op.effect
            case ops.AsyncCopy():
                yield op, op.addresses, Effect.READ
            case ops.TensorLoad() | ops.TensorStore() | simt.TensorMulticast():
                slot = kernel.tensor_maps[op.map].base
                assert isinstance(slot, Slot)
                base = kernel.body.args[slot.index]
                yield op, base, Effect.WRITE if isinstance(op, ops.TensorStore) else Effect.READ
            case simt.Ptx() | simt.Call():
                yield from ((op, arg, op.effect) for arg in op.args)


def _origins(translation: Translation) -> dict[Value, set[int]]:
    """For each value, the array parameters whose addresses it is computed from."""
    body, slots = translation.kernel.body, iter(translation.kernel.body.args)
    tables: set[Value] = set()
    pending = []
    for number, parameter in enumerate(translation.signature.parameters):
        first, *_ = [next(slots) for _ in parameter.spec.slots]
        pending += [] if isinstance(parameter.spec, ScalarSpec) else [(first, number)]
        tables |= {first} if isinstance(parameter.spec, ListSpec) else set()

    flows: dict[Value, list[Value]] = defaultdict(list)
    for op in body.walk():
        links = joins(op) if op.regions() else ((result, tuple(op.operands())) for result in op.results)
        for value, sources in links:
            if isinstance(op, ops.Load | ops.Atomic):
                sources = () if op.addresses not in tables else sources
            elif not tables.isdisjoint(sources):
                tables.add(value)
            for source in sources:
                flows[source].append(value)

    origins: dict[Value, set[int]] = defaultdict(set)
    while pending:
        value, number = pending.pop()
        if number not in origins[value] and value.dtype.bitwidth == 64:
            origins[value].add(number)
            pending += [(follower, number) for follower in flows[value]]
    return origins
