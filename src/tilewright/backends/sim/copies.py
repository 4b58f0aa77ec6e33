"""Rules for cp.async and TMA.

Bytes bound for shared memory move at once, but stay stamped as unfinished, so that any access
before the right wait is a race. Bytes bound for global memory move as late as they may.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilewright.backends.sim.accesses import combiner, flat_addresses
from tilewright.backends.sim.clocks import NEVER, Role
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import LANE_IDS, Block, Step, Warp, spread
from tilewright.backends.sim.mbarriers import find
from tilewright.backends.sim.phases import Mbarrier
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.records import Access, Trait, unit_type
from tilewright.backends.sim.tensor_maps import CHUNK, Footprint, Tensor
from tilewright.backends.sim.timeline import Signal
from tilewright.core.dtypes import float32, tfloat32
from tilewright.core.target import Feature
from tilewright.ir.numerics import Array, cast, host_dtype
from tilewright.thread import ops

# ---- cp.async


@rules(ops.AsyncCopy)
def async_copy(program: Program, op: ops.AsyncCopy) -> Step:
    program.require(program.target.has_async_copy, op)
    program.require(op.bytes in (4, 8, 16), op, f"cp.async of {op.bytes} bytes")
    size, count = op.bytes, max(op.shared.size, op.addresses.size)
    operands, site = program.reader(op.shared, op.addresses, op.valid, op.when), program.site(op, 0, size)

    def step(warp: Warp) -> None:
        destinations, sources, valid, when = operands(warp.values)
        chosen, shared, memory = warp.chosen(when, count), warp.block.shared, warp.block.memory
        if not (threads := warp.threads(count, chosen)).size:
            return
        warp.copies.issued += 1
        agent, number = warp.agent + Role.COPIES, warp.copies.issued
        data = np.zeros(threads.size, unit_type(size))
        real = slice(None) if valid is None else spread(valid, count).ravel()[chosen]
        if (addresses := flat_addresses(sources, count, chosen)[real]).size:
            units = memory.units(addresses, size)
            data[real] = memory.read(warp.request(site, size, units, threads[real], agent, number))
        units = shared.units(flat_addresses(destinations, count, chosen), size)
        warp.block.launch.version += shared.write(warp.request(site, size, units, threads, agent, number, data))

        def finish(lanes: Array) -> None:
            warp.timeline.advance(agent, number, lanes)
            if number > warp.signalled_copies:  # Only the thread that waited knows of its bytes.
                waited = lanes[threads - warp.agent]
                shared.restamp(warp.access(site, size, units[waited], threads[waited]))

        warp.copies.add(op, warp.mask, finish)

    return step


@rules(ops.AsyncArrive)
def async_arrive(program: Program, op: ops.AsyncArrive) -> Step:
    """It announces the copies, and none of the threads' own accesses."""
    program.require(program.target.has_async_copy, op)
    barrier = program.slot(op.barrier)

    def step(warp: Warp) -> None:
        warp.signalled_copies = warp.copies.issued
        some_waited = len(warp.copies.unfinished) < warp.copies.issued  # which made those the threads' own
        clock = warp.timeline.release(warp.mask) if some_waited else warp.timeline.progress(warp.mask)
        signal = Signal(clock.advanced(warp.agent + Role.COPIES, warp.copies.issued))
        counts = Counter(warp.each(warp.values[barrier]))
        arrivals = [(find(warp, address), times) for address, times in counts.items()]

        def land() -> None:
            for mbarrier, times in arrivals:
                mbarrier.arrive(signal, times)

        warp.block.launch.later(warp, op, land)

    return step


@rules(ops.AsyncCommit)
def async_commit(program: Program, op: ops.AsyncCommit) -> Step:
    program.require(program.target.has(Feature.TMA) if op.bulk else program.target.has_async_copy, op)

    def step(warp: Warp) -> None:
        for groups in (warp.store_reads, warp.store_writes) if op.bulk else (warp.copies,):
            groups.commit(warp.mask)

    return step


@rules(ops.AsyncWait)
def async_wait(program: Program, op: ops.AsyncWait) -> Step:
    program.require(program.target.has(Feature.TMA) if op.bulk else program.target.has_async_copy, op)
    program.require(op.bulk or not op.reads, op, "wait for only the reads of cp.async")

    def step(warp: Warp) -> None:
        (warp.store_reads if op.bulk else warp.copies).wait(warp.mask, op.pending)
        if op.bulk and not op.reads:
            warp.store_writes.wait(warp.mask, op.pending)

    return step


# ---- TMA

_REDUCTIONS = {
    "add": ("u32", "i32", "u64", "f32", "f16", "bf16"),
    **dict.fromkeys(("min", "max"), ("u32", "i32", "u64", "i64", "f16", "bf16")),
    **dict.fromkeys(("and", "or", "xor"), ("u32", "i32", "u64", "i64")),
}
"""The types that the PTX ISA lists for each function of cp.reduce.async.bulk.tensor."""


def _issues(warp: Warp, slots: list[int]) -> Iterator[tuple[int, ...]]:
    """Each active lane issues an instruction of its own: its lane, then its operands."""
    return zip(LANE_IDS[warp.mask].tolist(), *(warp.each(warp.values[slot]) for slot in slots))


def _request(warp: Warp, lane: int, site: int, size: int, units: Array, agent: int, time: int) -> Access:
    return warp.request(site, size, units, np.full(units.size, warp.agent + lane), agent, time)


def _pieces(tensor: Tensor, footprint: Footprint) -> Iterator[tuple[int, Array, Array]]:
    """The array's bytes in a box, as whole chunks and then as the elements at ragged rows' ends.

    Gives the size of the units, their numbers in the box, and their numbers in global memory.
    """
    whole = footprint.inside == CHUNK
    if whole.any():
        yield CHUNK, footprint.chunks[whole], footprint.addresses[whole] // CHUNK
    if not whole.all():
        size = tensor.element
        elements = np.arange(footprint.inside[~whole][0] // size)
        in_box, in_memory = footprint.chunks[~whole] * CHUNK, footprint.addresses[~whole]
        yield (
            size,
            (in_box[:, None] // size + elements).ravel(),
            (in_memory[:, None] // size + elements).ravel(),
        )


@rules(ops.TensorLoad)
def tensor_load(program: Program, op: ops.TensorLoad) -> Step:
    program.require(program.target.has(Feature.TMA), op)
    slots, site = program.slots_of([op.shared, op.barrier, *op.coordinates]), program.site(op, Trait.ASYNC)
    ranks = [rank for rank in range(op.multicast.bit_length()) if op.multicast >> rank & 1]

    def issue(warp: Warp, lane: int, destination: int, barrier: int, *coordinates: int) -> None:
        own, launch = warp.block, warp.block.launch
        tensor = launch.tensors[op.map]
        units = own.shared.units(tensor.shared_addresses(destination), CHUNK)
        receivers = [own.cluster.peer(rank) for rank in ranks or [own.rank]]
        signalled = {block: find(warp, barrier, block) for block in receivers}
        witness = signalled.get(own, signalled[receivers[0]])

        box, reads = np.zeros(tensor.bytes, np.uint8), []
        for size, in_box, in_memory in _pieces(tensor, tensor.footprint(list(coordinates))):
            reads.append(_request(warp, lane, site, size, in_memory, witness.agent, NEVER))
            box.view(unit_type(size))[in_box] = own.memory.read(reads[-1])
        if tensor.dtype is tfloat32:
            box = cast(box.view(np.float32), float32, tfloat32)
        for block, mbarrier in signalled.items():
            write = _request(warp, lane, site, CHUNK, units, mbarrier.agent, NEVER)
            write.data = box.view(unit_type(CHUNK))
            launch.version += block.shared.write(write)
            deliver(warp, block, mbarrier, write, reads if mbarrier is witness else [])

    def deliver(warp: Warp, block: Block, mbarrier: Mbarrier, write: Access, reads: list[Access]) -> None:
        def land() -> None:
            for access in (write, *reads):
                access.time = mbarrier.time + 1
            block.shared.restamp(write)
            mbarrier.loads_in_flight -= 1
            mbarrier.last_load = (warp.place, op, write.time)
            mbarrier.expect(-CHUNK * write.units.size)

        mbarrier.loads_in_flight += 1
        mbarrier.last_load = (warp.place, op, NEVER)
        block.launch.later(warp, op, land)

    def step(warp: Warp) -> None:
        for operands in _issues(warp, slots):
            issue(warp, *operands)

    return step


@rules(ops.TensorStore)
def tensor_store(program: Program, op: ops.TensorStore) -> Step:
    program.require(program.target.has(Feature.TMA), op)
    slots, site = program.slots_of([op.shared, *op.coordinates]), program.site(op, Trait.ASYNC)
    dtype = program.kernel.tensor_maps[op.map].dtype
    if op.reduction:
        program.require(dtype.short in _REDUCTIONS.get(op.reduction, ()), op, f"TMA {op.reduction} of {dtype}")
    write_site = program.site(op, Trait.ASYNC | Trait.ATOMIC) if op.reduction else site

    def combined(old: Array, update: Array) -> Array:
        assert op.reduction is not None
        old, update = old.view(host_dtype(dtype)), update.view(host_dtype(dtype))
        return combiner(op.reduction, dtype)(old, update, old).view(unit_type(CHUNK))

    def issue(warp: Warp, lane: int, source: int, *coordinates: int) -> None:
        block, launch = warp.block, warp.block.launch
        if min(coordinates) < 0:
            raise Fault(f"a TMA store cannot start at the negative coordinates {coordinates}")
        tensor = launch.tensors[op.map]
        footprint = tensor.footprint(list(coordinates))
        if launch.space.exact and (excess := CHUNK - footprint.inside.min(initial=CHUNK)):
            raise Fault(f"out of bounds: TMA clips only to 16 bytes, so this overwrites {excess} past each row's end")

        warp.store_reads.issued += 1
        number, reader, writer = (
            warp.store_reads.issued,
            warp.agent + Role.STORE_READS,
            warp.agent + Role.STORE_WRITES,
        )
        units = block.shared.units(tensor.shared_addresses(source), CHUNK)
        data = block.shared.read(_request(warp, lane, site, CHUNK, units, reader, number))[footprint.chunks]
        write = _request(warp, lane, write_site, CHUNK, footprint.addresses // CHUNK, writer, number)
        write.data = data
        if data.size:
            for _ in launch.space.split(write.units, CHUNK):  # checks the bounds now, while there is a line to blame
                pass
            block.memory.record(write)

        def finish_reading(lanes: Array) -> None:
            warp.timeline.advance(reader, number, lanes)

        def finish_writing(lanes: Array) -> None:
            warp.timeline.advance(writer, number, lanes)
            if data.size:
                new = combined(launch.space.fetch(write.units, CHUNK), data) if op.reduction else data
                launch.version += launch.space.put(write.units, CHUNK, new)

        warp.store_reads.add(op, np.equal(LANE_IDS, lane), finish_reading)
        warp.store_writes.add(op, np.equal(LANE_IDS, lane), finish_writing)

    def step(warp: Warp) -> None:
        for operands in _issues(warp, slots):
            issue(warp, *operands)

    return step
