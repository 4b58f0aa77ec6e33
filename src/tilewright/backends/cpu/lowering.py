"""The state of one function's translation, and what all rules need."""

from collections.abc import Callable, Iterable, Sequence

from tilewright.backends.cpu import nests
from tilewright.backends.cpu.code import ADDRESS, Code, Module
from tilewright.backends.cpu.fusion import Plan
from tilewright.backends.cpu.prefetch import Prefetcher
from tilewright.backends.cpu.scratch import Scratch
from tilewright.backends.cpu.tiles import At, Formula, Stored, Tile, Uniform, log2
from tilewright.backends.cpu.upcalls import Upcalls
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import DType, int64
from tilewright.core.errors import located
from tilewright.core.modes import MemoryOrder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.rules import Rules
from tilewright.tile import ops
from tilewright.tile.aliasing import Aliasing
from tilewright.tile.function import Function

rules = Rules("the CPU back end")
"""A rule takes the operation and the Lowering, and gives a tile, several, or None."""


def row_of(value: Value) -> int:
    """How many bits of a position lie within a row."""
    return log2(next((side for side in reversed(value.shape) if side > 1), 1))


class Lowering:
    def __init__(self, function: Function, module: Module) -> None:
        self.code = Code(module, *[(ADDRESS, 1)] * 4, (int64, 1))
        self.arguments, self.counters, self._scratch_base, handler, fuel = self.code.args
        self.scratch = Scratch()
        self.upcalls = Upcalls(self.code, handler, fuel)
        self.block_id: list[Vec] = []
        self.grid: list[Vec] = []
        self.tiles: dict[Value, Tile] = {}
        self._aliasing = Aliasing(function)
        self._releases = any(isinstance(op, ops.Access) and op.order.releases for op in function.body.walk())
        gathers = (op for op in function.body.walk() if isinstance(op, ops.Gather))
        self.plan = Plan(function.body, pinned={op for op in gathers if not self.is_steady(op)})
        self.prefetcher = Prefetcher(self.code, function.body, self.plan)

    def __getitem__(self, value: Value) -> Tile:
        return self.tiles[value]

    def scalars(self, values: Iterable[Value]) -> list[Vec]:
        return [self[value].read(()) for value in values]

    def is_steady(self, op: ops.Access) -> bool:
        """Whether a read gives the same whenever it is done.

        A release may tell another kernel, or the host, that it is free to overwrite what this one only reads.
        """
        return op.order is MemoryOrder.WEAK and not self._releases and self._aliasing.is_read_only(op)

    def run(self, block: Block) -> None:
        """Translates a block, up to its Yield."""
        for op in block.ops[:-1]:
            self.scratch.now += 1
            with located(op.loc):
                made = rules[op](op, self)
            for result, tile in zip(op.results, [made] if isinstance(made, Tile) else made or ()):
                self.tiles[result] = self._settle(op, result, tile)
        self.scratch.now += 1

    def _settle(self, op: Op, value: Value, tile: Tile) -> Tile:
        if value.size == 1 and not isinstance(tile, Uniform):
            with self.code.region():
                return Uniform(tile.read(()))
        if isinstance(tile, Formula) and value not in self.plan.fused:
            return self.fill(self.room_for(value), self.prefetcher.carried_by(op, tile), row_of(value))
        return tile

    def formula(self, op: Op, compute: Callable[[At], Vec], light: bool = False) -> Formula:
        bits = log2(op.result.size)
        return Formula(self.code, op.result.dtype, bits, compute, range(bits), light)

    # ---- Memory for tiles

    def allocate(self, dtype: DType, order: Sequence[int]) -> Stored:
        """Room for a tile whose positions' bits, in this order, make up the address."""
        buffer = self.scratch.allocate(dtype.bytes << len(order))
        base = Vec(self.code, ADDRESS, 1, f"%buffer{len(self.scratch.buffers)}")
        return Stored(dtype, base, [(1, 1 << order.index(place)) for place in range(len(order))], buffer)

    def room_for(self, value: Value) -> Stored:
        if value not in self.plan.homes:
            return self.allocate(value.dtype, range(log2(value.size)))
        home = self[self.plan.homes[value]]
        assert isinstance(home, Stored)
        return home

    def fill(self, target: Stored, source: Tile, row: int = 0) -> Stored:
        if not source.light and len(target.grain) > 1 and target.grain[0] != source.grain[0]:
            source = self.copy_of(source, row, source.grain)
        nests.copy(self.code, target, source, row)
        return target

    def copy_of(self, tile: Tile, row: int = 0, order: Sequence[int] = ()) -> Stored:
        """A copy in fresh memory, row-major unless some places are to come first."""
        return self.fill(self.allocate(tile.dtype, list(dict.fromkeys([*order, *range(tile.bits)]))), tile, row)

    def straight(self, value: Value) -> Tile:
        """A tile that is cheap to read along its rows."""
        return self.copy_of(self[value], row_of(value)) if self[value].is_crooked else self[value]

    def finish(self, name: str) -> int:
        """Completes the function, and gives the bytes of scratch memory that it needs."""
        size = self.scratch.arrange()
        for count, buffer in enumerate(self.scratch.buffers, 1):
            self.code.prologue.append(f"%buffer{count} = getelementptr i8, {self._scratch_base}, i64 {buffer.offset}")
        self.code.finish(name, linkage="")
        return size
