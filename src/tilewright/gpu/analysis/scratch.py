"""The shared memory that operations need for trading elements between threads, and how their needs are packed."""

from dataclasses import dataclass

from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import commutes
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Shared, layout_of
from tilewright.ir.nodes import Op, Value
from tilewright.layout import conversion, linear, reduction
from tilewright.layout.linear import Bases
from tilewright.layout.mma import Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import BANK_ROW, CHUNK, aligned
from tilewright.tile import foreign, ops

SMALL_SCRATCH = 512
"""Bytes. So small a scratch gets memory of its own, and needs no barrier to wait for the readers of the one before."""
SMALL_SLOTS = 8
"""Used in turn. Two would do for straight code; more keep the scratches of one loop's body apart."""
SIDE_BY_SIDE = 2048
"""Bytes: the smallest scratch that a Config ever has."""
PRINTF_ARGUMENTS = 32
"""The most that the device's printf takes. A larger tile is handed to it an element at a time."""


@dataclass(frozen=True)
class Scratch:
    """What the operations of one partition need."""

    module: Module
    thread_bits: int

    def bytes(self, op: Op) -> int:
        return _for_rounds(self._rounds(op))

    def conversion_bytes(self, value: Value, source: Layout, target: Layout) -> int:
        return _for_rounds(self._converted(value, source, target))

    def _converted(self, value: Value, source: Layout, target: Layout) -> list[int]:
        return conversion.round_sizes(source, target, value.dtype.bytes, self.limit, self.stmatrix)

    @property
    def limit(self) -> int:
        return self.module.config.scratch_bytes

    @property
    def stmatrix(self) -> bool:
        return self.module.target.has(Feature.STMATRIX)

    def _layout(self, value: Value) -> Layout:
        return layout_of(value, self.thread_bits)

    def _rounds(self, op: Op) -> list[int]:
        match op:
            case g.ConvertLayout(source):
                return self._converted(source, self._layout(source), self._layout(op.result))
            case g.Share(source):
                return self._exchanged(source, self._layout(source), self._layout(source))
            case g.Extract(source) if crosses_warps(op, self._layout(source)):
                part = self._layout(source).through(linear.project(source.shape, op.result.shape))
                return self._exchanged(source, part, self._layout(op.result))
            case g.Take(source):
                return conversion.in_rounds([conversion.Table.of(self._layout(source), source.dtype.bytes, self.limit)])
            case g.Reduce() | g.Scan():
                return self._combined(op)
            case g.Print(_, _, args):
                return [8 for arg in args if arg.size > PRINTF_ARGUMENTS]
            case g.Mma() if op.tiling.unit is Unit.FMA:
                return [fixed_bytes(op)]
            case g.PerBlock():
                return [fixed_bytes(op)]
        return []

    def _exchanged(self, value: Value, source: Layout, target: Layout) -> list[int]:
        return conversion.in_rounds(conversion.exchanges(source, target, value.dtype.bytes, self.limit, self.stmatrix))

    def _combined(self, op: g.Reduce | g.Scan) -> list[int]:
        layout = self._layout(op.sources[0])
        steps, _ = reduction.steps(layout, combined_bits(op, layout))
        moves = [(step.arriving, step.layout) for step in steps]
        if isinstance(op, g.Scan):
            moves += [(target, source) for source, target in reversed(moves)]
        return [size for move in moves for tile in op.sources for size in self._converted(tile, *move)]


def _for_rounds(sizes: list[int]) -> int:
    """Rounds that are small together lie side by side. Others reuse the same memory, behind a barrier."""
    rounds = [aligned(size, CHUNK) for size in sizes]
    return sum(rounds) if sum(rounds) <= SIDE_BY_SIDE else max(rounds)


def fixed_bytes(op: ops.Mma | foreign.PerBlock) -> int:
    """What an operation needs that cannot work in rounds: a matmul by ordinary arithmetic, or per-thread code."""
    operands = (op.a, op.b) if isinstance(op, ops.Mma) else op.args
    tiles = [tile for tile in operands if tile.shape and not isinstance(tile.type, Shared)]
    copies = sum(aligned(tile.size * tile.dtype.bytes, CHUNK) for tile in tiles)
    if isinstance(op, ops.Mma):
        return copies
    return max(copies + op.alignment - CHUNK + op.shared_bytes, CHUNK)


def combined_bits(op: ops.Reduce | ops.Scan, layout: Layout) -> Bases:
    """The bits of the axis in the order of their steps. If the order does not matter, the nearest come first."""
    bits = linear.axis_bits(op.sources[0].shape)[op.axis]
    if isinstance(op, ops.Reduce) and commutes(op):
        return tuple(bit for bit in layout.bits if bit in bits)
    return bits


def choosing_bits(whole: Value, part: Value) -> Bases:
    """The bits of a tile's index that tell its equal parts apart."""
    return linear.without(linear.index_bits(whole.shape), linear.embed(part.shape, whole.shape))


def crosses_warps(op: ops.Extract, layout: Layout) -> bool:
    """Whether only some warps hold the part that is extracted from a tile in `layout`."""
    return not set(layout.warps).isdisjoint(choosing_bits(op.source, op.result))


def pack(sizes: list[int]) -> tuple[list[int], int]:
    """The offsets of one partition's scratches, and the bytes that all take. The large ones share one place."""
    large = aligned(max((size for size in sizes if size > SMALL_SCRATCH), default=0), BANK_ROW)
    small = [size for size in sizes if size <= SMALL_SCRATCH]
    starts = [large]
    for slot in range(min(len(small), SMALL_SLOTS)):
        starts.append(starts[-1] + max(small[slot::SMALL_SLOTS]))
    turns = (starts[i % SMALL_SLOTS] for i in range(len(small)))
    return [next(turns) if size <= SMALL_SCRATCH else 0 for size in sizes], aligned(starts[-1], BANK_ROW)
