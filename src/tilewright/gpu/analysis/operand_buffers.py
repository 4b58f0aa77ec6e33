"""Which of the operands that threads write to shared memory for wgmma can take turns in one buffer.

In a chain of matmuls, such as an unrolled Newton-Schulz iteration, each operand is needed by one or two of them. So
buffers are dealt out as a linear scan deals out registers, among operands of one size. Time is counted in matmuls,
which keep their order from `configure` to `allocate`: the first can therefore bound what the last will need.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from tilewright.gpu.analysis import matmuls
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import memory_layout_of
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout.shared import aligned

Operand = TypeVar("Operand", bound=Hashable)


class Need(NamedTuple):
    """Of so many bytes, from the matmul with the number `start` until before that with the number `stop`."""

    bytes: int
    start: int
    stop: int


def _need_of(program: Program, tile: Value, block: Block, users: Iterable[Op]) -> Need:
    """From the first to the last operation of `block` that is or holds one of the `users`."""
    positions = [program.position(op, block) for op in users]
    inside = {inner for op in block.ops[min(positions) : max(positions) + 1] for inner in op.walk()}
    numbers = [number for number, op in enumerate(matmuls.matmuls(program)) if op in inside]
    return Need(aligned(tile.size * tile.dtype.bytes), numbers[0], numbers[-1] + 1)


def _deal(needs: Mapping[Operand, Need]) -> list[list[Operand]]:
    """The operands of each buffer. No fewer buffers would do."""
    buffers: list[list[Operand]] = []
    for operand, need in sorted(needs.items(), key=lambda item: item[1].start):
        free = (each for each in buffers if (last := needs[each[-1]]).bytes == need.bytes and last.stop <= need.start)
        if buffer := min(free, key=lambda each: needs[each[-1]].stop, default=None):
            buffer.append(operand)
        else:
            buffers.append([operand])
    return buffers


def most_bytes(program: Program, tiles: list[Value], reuse: bool) -> int:
    """A bound of what buffers for these `tiles` take. Each is written in the block that defines it, when first used."""
    sizes = [aligned(tile.size * tile.dtype.bytes) for tile in tiles]
    if not reuse:
        return sum(sizes)
    everything = matmuls.matmuls(program)
    homes = {arg: region for op in program.ops for region in op.regions() for arg in region.args}
    needs = {}
    for number, tile in enumerate(map(origin, tiles)):
        if tile in program.rematerialised:  # its users may share a copy, made anywhere
            needs[number] = Need(sizes[number], 0, len(everything))
        else:
            users = [op for op in everything if tile in (origin(op.a), origin(op.b))]
            needs[number] = _need_of(program, tile, program.blocks[tile.op] if tile.op else homes[tile], users)
    return sum(sizes[first] for first, *_ in _deal(needs))


def buffers(program: Program, doubled: Iterable[g.ToShared], reuse: bool) -> list[list[g.ToShared]]:
    """The operations that write each buffer. Those that are `doubled` have their own."""
    staged, own = program.all(g.ToShared), set(doubled)
    needs = {
        op: _need_of(program, op.result, program.blocks[op], [op, *matmuls.readers_in_memory(program, op.result)])
        for op in staged
        if reuse and op not in own
    }
    return [[op] for op in staged if op not in needs] + _deal(needs)


def copy_bytes(writers: Iterable[g.ToShared]) -> int:
    return max(memory_layout_of(op.result).bytes for op in writers)


def share_memory(one: Value, other: Value) -> bool:
    """Of two stages or results of ToShared."""
    if isinstance(one.op, g.ToShared) and isinstance(other.op, g.ToShared) and one.op.buffer is not None:
        return one.op.buffer == other.op.buffer
    return one is other
