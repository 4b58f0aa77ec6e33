"""Chooses how threads read a matmul's packed operand from its stage.

The instruction fixes which K each thread needs, and those seldom make whole words of the packed tile. Two freedoms
are left:

- A thread may read the 16 or 32 bits around its fields, and pick its own by a byte permutation that it needs anyway.
- Any row of a left operand in registers may stand for any row of the instruction, since the accumulator's rows then
  follow. Where neighbours in memory are of different rows, one thread takes them all, or ldmatrix transposes them.
  The same holds for the columns of mma.sync's right operand, which are called rows here too.

Machete and Marlin get such wide reads by repacking the weights beforehand.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.core import dtypes
from tilewright.gpu.analysis.bit_fields import BYTE
from tilewright.gpu.analysis.layouts import operand_layout, packed_layout
from tilewright.gpu.analysis.matmuls import is_chained, layout_in_memory
from tilewright.gpu.analysis.program import Program, Reindexing, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Shared, is_tile, memory_layout_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast, Elementwise
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.layout import linear, shared
from tilewright.layout.linear import Bases
from tilewright.layout.mma import MmaTiling, Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout
from tilewright.tile import ops

UNITS = dtypes.uint32, dtypes.uint16
"""What a thread may read: words, or the halves that ldmatrix transposes."""
MOST_ROWS_IN_A_WORD = 3
"""Bits of M. Eight rows of 4-bit numbers share a word."""


def read_packed(module: Module, context: Context) -> None:
    program = Program(module)
    if not program.has(g.Unpack):
        return
    reader = Reader(program)
    groups: dict[tuple[object, MmaTiling], list[g.Mma]] = {}
    for op in program.all(g.Mma):
        if op.tiling.unit is not Unit.FMA:
            groups.setdefault((program.blocks[op], op.tiling), []).append(op)
    for (_, tiling), group in groups.items():
        if reader.plan(group, tiling) and context.allows("packed_reads", group[0]):
            best = min(reader.tilings(group, tiling), key=lambda each: _cycles(reader.plan(group, each)))
            for op in group:
                op.tiling = best
            if best.order:
                context.explain(group[0], "its rows are dealt out so that each thread reads whole words of the operand")
            reader.rewrite(reader.plan(group, best))
    remove_dead(module.body)


@dataclass(frozen=True)
class Read:
    """One way to read the source of an Unpack: as a flat tile of `unit`, in the order of its memory."""

    unit: dtypes.DType
    memory: SharedLayout
    bits: Bases
    cycles: int


def _cycles(plan: dict[g.Unpack, Read]) -> int:
    return sum(read.cycles for read in plan.values())


class Reader:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._landed = {op.result: memory_layout_of(op.source) for op in program.all(g.SharedLoad)}
        self._words: dict[tuple[Value, dtypes.DType], Value] = {}

    def plan(self, group: list[g.Mma], tiling: MmaTiling) -> dict[g.Unpack, Read]:
        """The cheapest read for each Unpack behind the operands of these matmuls."""
        names = _in_registers(tiling)
        found = (
            each for op in group for name in names for each in self._behind(getattr(op, name), tiling.layout(name))
        )
        return {op: min(self._reads(op, layout), key=lambda read: read.cycles) for op, layout in found}

    def tilings(self, group: list[g.Mma], tiling: MmaTiling) -> Iterator[MmaTiling]:
        """`tiling`, and those whose registers and warps take the rows that lie nearest in memory."""
        yield tiling
        if tiling.sides or tiling.run or any(is_chained(self.program, op) for op in self.program.all(g.Mma)):
            return
        for name in _in_registers(tiling):
            if all(is_tile(getattr(op, name)) for op in group):
                yield from self._reordered(tiling, name, getattr(group[0], name))

    def _reordered(self, tiling: MmaTiling, name: str, operand: Value) -> Iterator[MmaTiling]:
        rows = tiling.all_of("m" if name == "a" else "n")
        behind = self._behind(operand, Layout((), tiling.bits(name, rows)))
        if not (largest := max(behind, key=lambda each: each[0].source.size, default=None)):
            return
        op, followed = largest
        distances = dict(zip(rows, linear.compose(self._positions(op), followed.threads)))
        nearest = sorted(rows, key=lambda row: distances[row] or math.inf)

        layout, labelled = tiling.layout(name), dict(zip(tiling.bits(name, rows), rows))
        levels = layout.registers, layout.lanes, layout.warps
        registers, lanes, warps = ([labelled[bit] for bit in level if bit in labelled] for level in levels)
        others = registers + warps
        for count in range(MOST_ROWS_IN_A_WORD + 1):
            chosen = dict(zip(others[:count] + lanes + others[count:], nearest))
            yield replace(tiling, order=tuple(chosen[row] for row in rows))

    def rewrite(self, plan: dict[g.Unpack, Read]) -> None:
        for op, read in plan.items():
            load = origin(op.source).op
            assert isinstance(load, g.SharedLoad)
            if (load.result, read.unit) not in self._words:
                shape = (read.memory.bytes // read.unit.bytes,)
                with after(self.program.blocks[load], load) as b:
                    (view,) = b.emit(g.SharedView(load.source), Shared(read.unit, shape, layout=read.memory))
                    self._words[load.result, read.unit] = b.value(g.SharedLoad(view), read.unit, shape)
            op.source, op.bits = self._words[load.result, read.unit], read.bits

    def _behind(self, tile: Value, layout: Layout) -> Iterator[tuple[g.Unpack, Layout]]:
        """The Unpacks of stages that a tile is computed from, with the layouts in which it needs their results."""
        pending, seen = [(tile, layout)], {tile}
        while pending:
            tile, layout = pending.pop()
            op = tile.op
            if isinstance(op, g.Unpack):
                memory = layout_in_memory(op.source, self._landed)
                if memory and not memory.trim and memory.bytes >= shared.CHUNK:
                    yield op, layout
            elif isinstance(op, Reindexing | ops.Cat | Cast | Elementwise):
                fresh = [operand for operand in op.operands() if operand not in seen]
                pending += [(operand, operand_layout(op, operand, layout)) for operand in fresh]
                seen.update(fresh)

    def _memory(self, op: g.Unpack) -> SharedLayout:
        memory = layout_in_memory(op.source, self._landed)
        assert memory is not None
        return memory

    def _positions(self, op: g.Unpack) -> Bases:
        """The `bits` of an Unpack, counted through shared memory without its swizzle."""
        unit, plain = op.source.dtype.bitwidth, self._memory(op).plain
        return tuple(bit % unit + BYTE * linear.apply(plain, bit // unit) for bit in op.bits)

    def _reads(self, op: g.Unpack, layout: Layout) -> Iterator[Read]:
        bits = self._positions(op)
        for unit in (unit for unit in UNITS if op.start < unit.bitwidth):
            memory = self._memory(op).flat(unit.bytes)
            held = packed_layout(layout, tuple(bit // unit.bitwidth for bit in bits), (1 << len(memory.plain),))
            if unit.bytes == shared.WORD or shared.transfer(held, memory, matrices=True).inner:
                yield Read(unit, memory, bits, shared.cycles(held, memory, matrices=True))


def _in_registers(tiling: MmaTiling) -> str:
    """The operands that the instruction can take from registers."""
    return "a" if tiling.unit is Unit.WGMMA else "ab"
