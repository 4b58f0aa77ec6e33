"""What fills a block's registers and shared memory, and so how many blocks a multiprocessor holds."""

from dataclasses import dataclass, replace

from tilewright.core.location import Location
from tilewright.core.target import MOST_REGISTERS, REGISTER_FILE, REGISTER_GRANULE, WARP_THREADS, Target
from tilewright.gpu.analysis.program import Program, Reindexing, defined_in
from tilewright.gpu.analysis.registers import Codeless
from tilewright.gpu.estimate.cards import SCHEDULERS
from tilewright.gpu.estimate.costs import Arithmetic
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Distributed, layout_of, memory_layout_of
from tilewright.ir.arith import Bitcast
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout.shared import WORD, aligned
from tilewright.tile import ops

OTHER_REGISTERS = 20
"""Beside a thread's tiles: addresses, counters and temporaries."""


@dataclass(frozen=True)
class Occupant:
    """Something that takes `size` of a thread's registers, or bytes of shared memory."""

    what: str
    loc: Location | None
    size: int


@dataclass(frozen=True)
class Pressure:
    """The tiles that are live `at` the operation where they take most registers, the largest first."""

    at: Op | None
    tiles: tuple[Occupant, ...]
    registers: int  # in all


def pressure(module: Module) -> Pressure:
    """ptxas works through a chain of elementwise steps a few elements at a time, so those make no peak.

    It loads whole tiles early if it can. If that would spill, it loads those that such a chain reads as it goes.
    """
    eager = _pressure(module, is_thrifty=False)
    limit = register_limit(module)
    if eager.registers <= limit:
        return eager
    thrifty = _pressure(module, is_thrifty=True)
    return thrifty if thrifty.registers > limit else replace(eager, registers=limit)


def _pressure(module: Module, is_thrifty: bool) -> Pressure:
    partition = module.partitions[0]
    program = Program(module, partition)

    def is_deferred(op: g.Load | g.SharedLoad) -> bool:
        readers = program.readers(op.result)
        return all(isinstance(each, Arithmetic) and program.blocks[each] is program.blocks[op] for each in readers)

    loads = [op for op in program.ops if isinstance(op, g.Load | g.SharedLoad)]
    deferred = {op.result for op in loads if is_thrifty and is_deferred(op)}

    def is_in_chain(op: Op) -> bool:
        is_spared = isinstance(op, Codeless | g.Unpack | g.Locate) or not deferred.isdisjoint(op.results)
        return isinstance(op, Arithmetic) or (is_thrifty and is_spared)

    def holder(value: Value) -> Value:
        while isinstance(value.op, Reindexing | ops.Broadcast | Bitcast):
            value = value.op.source
        unmasked = program.corners.unmasked(value)
        return value if unmasked is value else holder(unmasked)

    def held(op: Op) -> set[Value]:
        tiles = {holder(operand) for inner in op.walk() for operand in inner.operands()}
        return {tile for tile in tiles if isinstance(tile.type, Distributed)} - program.rematerialised - deferred

    def words(tile: Value) -> int:
        count = program.corners.count(tile, layout_of(tile, partition.thread_bits).registers)
        return -(-count * tile.dtype.bitwidth // (8 * WORD))

    most, where, tiles = 0, None, set[Value]()

    def visit(block: Block, live_after: set[Value]) -> None:
        nonlocal most, where, tiles
        live = set(live_after)
        for op in reversed(block.ops):
            is_structure = isinstance(op, For | Loop | If | g.ForEachBlock)
            if not (is_structure or is_in_chain(op)) and (now := sum(map(words, live))) >= most:
                most, where, tiles = now, op, set(live)
            live -= set(op.results)
            inside = defined_in(op)
            if is_structure:
                repeated = set().union(*map(held, op.regions()[0].ops)) - inside if not isinstance(op, If) else set()
                for region in op.regions():
                    visit(region, live | repeated)
            live |= held(op) - inside

    visit(program.body, set())
    occupants = (Occupant(_described(tile), tile.op.loc if tile.op else None, words(tile)) for tile in tiles)
    return Pressure(where, tuple(sorted(occupants, key=lambda each: (-each.size, each.what))), most + OTHER_REGISTERS)


def _described(tile: Value) -> str:
    return f"{tile.name} {tile.dtype.name}[{', '.join(map(str, tile.shape))}]".strip()


def register_limit(module: Module) -> int:
    """The most that a thread of the partition that computes may have."""
    return module.partitions[0].registers or _launch_limit(module)


def _launch_limit(module: Module) -> int:
    threads = block_warps(module) * WARP_THREADS * max(module.config.occupancy, 1)
    return min(REGISTER_FILE // threads // REGISTER_GRANULE * REGISTER_GRANULE, MOST_REGISTERS)


def launch_registers(module: Module, peak: Pressure) -> int:
    """What each thread starts with. Partitions that trade registers start with all that the block may have."""
    return _launch_limit(module) if module.partitions[0].registers else min(peak.registers, _launch_limit(module))


def spilled_registers(module: Module, peak: Pressure) -> int:
    return max(peak.registers - register_limit(module), 0)


def block_warps(module: Module) -> int:
    return sum(partition.warps for partition in module.partitions)


def room_for_blocks(target: Target, warps: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """How many blocks each resource of a multiprocessor has room for. Each scheduler has its own registers."""
    architecture = target.architecture
    reserved = architecture.reserved_bytes
    warp_registers = aligned(max(registers, 1), REGISTER_GRANULE) * WARP_THREADS
    return {
        "threads": architecture.resident_warps // warps,
        "blocks": architecture.resident_blocks,
        "registers": REGISTER_FILE // SCHEDULERS // warp_registers * SCHEDULERS // warps,
        "shared memory": (target.shared_bytes + reserved) // max(shared_bytes + reserved, 1),
    }


def resident_blocks(module: Module, peak: Pressure) -> int:
    """On one multiprocessor."""
    registers = launch_registers(module, peak)
    return max(min(room_for_blocks(module.target, block_warps(module), registers, module.shared_bytes).values()), 1)


def shared_occupants(module: Module) -> tuple[Occupant, ...]:
    """The largest first. Scratch is counted once, since operations take turns in it."""
    everything = list(module.body.walk())
    slots: dict[tuple[g.Pipeline, int], Occupant] = {}
    for op in everything:
        slot = getattr(op, "slot", None)
        if slot and isinstance(slot.op, g.Slot):
            pipeline = slot.op.holder.pipeline
            what = f"{pipeline.stages} stage{'s' * (pipeline.stages > 1)} of {_described(slot)}"
            size = pipeline.stages * memory_layout_of(slot).bytes
            slots.setdefault((pipeline, slot.op.offset), Occupant(what, op.loc, size))
    found = list(slots.values())
    users = {value.op: op for op in reversed(everything) for value in op.operands() if isinstance(value.op, g.Alloc)}
    temporaries = []
    for alloc, user in users.items():
        if alloc.temporary:
            temporaries.append(Occupant("scratch for trading elements between threads", user.loc, alloc.result.size))
        else:
            what = _described(user.result) if user.results else "staging for stores"
            found.append(Occupant(what, user.loc, alloc.result.size))
    found += sorted(temporaries, key=lambda each: each.size)[-1:]
    return tuple(sorted(found, key=lambda each: -each.size))
