"""Gives every tile a layout, and converts each operand that is not in the one that its user needs.

It is free with conversions, and puts each right before its user. `remove_conversions` tidies up after it.
"""

from collections.abc import Sequence
from functools import singledispatchmethod

from tilewright.core.modes import MemoryOrder
from tilewright.core.target import Feature
from tilewright.gpu.analysis.layouts import Layouts, operand_layout
from tilewright.gpu.analysis.matmuls import layout_in_memory
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.scratch import PRINTF_ARGUMENTS, combined_bits, crosses_warps
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.ir.types import Shared, is_tile, laid_out, layout_of, memory_layout_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Bitcast
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout import linear, reduction
from tilewright.layout.mma import SIDES, Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import carrier

SMALL_OPERAND = 64
"""Bytes in each thread. Converting so small a left operand costs less than the two barriers of staging it."""


def assign_layouts(module: Module, context: Context) -> None:
    for partition in module.partitions:
        Assigner(module, partition, context).visit_block(partition.body)
    module.phase = Phase.DISTRIBUTED


class Assigner(Builder):
    """Each rule sets the types of an operation's results, and emits what its operands need."""

    def __init__(self, module: Module, partition: g.Partition, context: Context) -> None:
        super().__init__(partition.body)
        self.config, self.context, self.thread_bits = module.config, context, partition.thread_bits
        self.program = Program(module, partition)
        self.layouts = Layouts(self.program, self.thread_bits, self.config.block_bits)
        self._flooded = self.layouts.flood()
        self._landed = {op.result: memory_layout_of(op.source) for op in self.program.all(g.SharedLoad)}
        self._invariant = {op for op in self.program.all(g.Mma) if self.program.is_invariant(op, op.a)}
        self._fills = {op.tile for op in self.program.all(g.SharedStore)}

    def preferred(self, value: Value) -> Layout:
        return self._flooded.get(value) or self.layouts.default(value)

    def current(self, value: Value) -> Layout:
        return layout_of(value, self.thread_bits)

    def give(self, value: Value, layout: Layout) -> None:
        value.type = laid_out(value.type, layout)

    def converted(self, value: Value, layout: Layout) -> Value:
        if not is_tile(value) or self.current(value) == layout:
            return value
        return self.emit(g.ConvertLayout(value), laid_out(value.type, layout))[0]

    def convert_operands(self, op: Op, layout: Layout) -> None:
        tiles = dict.fromkeys(filter(is_tile, op.operands()))
        op.substitute({tile: self.converted(tile, operand_layout(op, tile, layout)) for tile in tiles})

    def visit_block(self, block: Block, yielding: Sequence[Layout] = ()) -> None:
        """What the block yields last goes into the layouts `yielding`."""
        (*body, last), block.ops = block.ops, []
        assert isinstance(last, Yield)
        with self.inside(block):
            for op in body:
                self.loc = op.loc
                if not isinstance(op, g.Locate):  # addresses wait for their user, who knows the layout
                    following = self.visit(op)
                    block.ops += [op, *(following or ())]
            kept = len(last.values) - len(yielding)
            last.values = (*last.values[:kept], *map(self.converted, last.values[kept:], yielding))
            block.ops.append(last)

    @singledispatchmethod
    def visit(self, op: Op) -> list[Op] | None:
        """Gives the operations that must follow `op`. Most operations can work in the layout that suits the result."""
        if tiles := list(filter(is_tile, op.results)):
            layout = self.preferred(tiles[0])
            self.convert_operands(op, layout)
            for tile in tiles:
                self.give(tile, layout)
        return None

    # ---- Control flow

    @visit.register
    def _(self, op: If) -> None:
        layouts = [self.preferred(result) for result in op.results]
        for branch in op.regions():
            self.visit_block(branch, layouts)
        for result, layout in zip(op.results, layouts):
            self.give(result, layout)

    @visit.register
    def _(self, op: For | Loop) -> None:
        layouts = [
            new.op.tiling.layout("acc") if isinstance(new.op, g.Mma) and new.size > 1 else self.preferred(old)
            for old, new in zip(op.carried, op.updated)
        ]
        op.initial = tuple(map(self.converted, op.initial, layouts))
        for carried, result, layout in zip(op.carried, op.results, layouts):
            self.give(carried, layout)
            self.give(result, layout)
        self.visit_block(op.body, layouts)

    @visit.register
    def _(self, op: g.ForEachBlock) -> None:
        self.visit_block(op.body)

    # ---- Operations whose result follows their operand

    @visit.register
    def _(self, op: g.Reduce) -> None:
        layout, shape = self.current(op.sources[0]), op.sources[0].shape
        op.sources = tuple(self.converted(source, layout) for source in op.sources)
        _, left = reduction.steps(layout, combined_bits(op, layout))
        for result in op.results:
            self.give(result, left.through(linear.project(shape, result.shape)))

    @visit.register
    def _(self, op: g.Extract) -> None:
        layout = self.current(op.source)
        part = layout.through(linear.project(op.source.shape, op.result.shape))
        self.give(op.result, self.preferred(op.result) if crosses_warps(op, layout) else part)

    @visit.register
    def _(self, op: Bitcast) -> None:
        """The narrow elements that make up a wide one must be neighbouring registers."""
        wide, narrow = sorted((op.source, op.result), key=lambda value: value.size)
        pieces = linear.identity(linear.log2(narrow.size // wide.size))
        if not pieces:
            coarse = self.preferred(op.result)
        elif wide is op.source:
            coarse = self.current(wide)
        else:
            coarse = self.current(narrow).through((0,) * len(pieces) + linear.index_bits(wide.shape))
        spread = coarse.through(linear.index_bits(narrow.shape)[len(pieces) :])
        fine = Layout(pieces + spread.registers, spread.threads, spread.blocks)
        source, result = (coarse, fine) if wide is op.source else (fine, coarse)
        op.source = self.converted(op.source, source)
        self.give(op.result, result)

    # ---- Operations that take tiles in any layout

    @visit.register
    def _(self, op: g.Take) -> None:
        op.indices = self.converted(op.indices, self.preferred(op.result))
        self.give(op.result, self.preferred(op.result))

    @visit.register
    def _(self, op: g.PerBlock) -> None:
        for result in op.results:
            self.give(result, self.preferred(result))

    @visit.register
    def _(self, op: g.Print) -> None:
        """A tile that fits in one printf goes whole to every thread."""
        op.args = tuple(
            self.converted(tile, Layout(linear.index_bits(tile.shape), (0,) * self.thread_bits))
            if tile.size <= PRINTF_ARGUMENTS
            else tile
            for tile in op.args
        )

    # ---- Global memory

    def locate(self, op: g.Access | g.Prefetch, layout: Layout | None) -> None:
        where = op.at.op
        assert where is not None
        if layout:
            self.convert_operands(where, layout)
            self.convert_operands(op, layout)
            self.give(op.at, layout)
        self.block.ops.append(where)

    @visit.register
    def _(self, op: g.Load | g.Atomic) -> list[Op] | None:
        if isinstance(op, g.Atomic) and isinstance(op.where, g.TileAt):  # as for a tiled store
            self.locate(op, self.current(op.update))
            return None
        layout = self.preferred(op.at)
        if not self._fills.isdisjoint(op.results) or not self.layouts.suits(op, layout):
            layout = self.layouts.coalesced(op)
        self.locate(op, layout)
        for result in op.results:
            self.give(result, layout)
        if op.order is MemoryOrder.WEAK or not op.results or not layout.replicas:
            return None
        # Replicas might see different values, so only one makes the access.
        own = Value(op.result.type, op)
        share = g.in_place_of(op, g.Share(own))
        op.results = (own,)
        return [share]

    @visit.register
    def _(self, op: g.Store) -> None:
        """A tiled store keeps its tile's layout, until `select_stores` has decided whether TMA makes it."""
        layout = self.layouts.coalesced(op) if op.tile in self.program.rematerialised else self.current(op.tile)
        if isinstance(op.where, g.ElementsAt):
            layout = self.layouts.for_store(op, layout, self.context.target.has(Feature.STMATRIX))
        self.locate(op, layout)

    @visit.register
    def _(self, op: g.TmaLoad) -> None:
        self.locate(op, None)

    @visit.register
    def _(self, op: g.AsyncCopy) -> None:
        self.locate(op, self.layouts.one_thread_each(op.at, op.vector))

    @visit.register
    def _(self, op: g.Prefetch) -> None:
        self.locate(op, self.layouts.one_thread_each(op.at, op.line))

    # ---- Matmuls

    @visit.register
    def _(self, op: g.Mma) -> None:
        tiling = op.tiling
        for name in "ab":
            tile = getattr(op, name)
            if tiling.unit is Unit.FMA or isinstance(tile.type, Shared):
                continue
            if tiling.unit is Unit.WGMMA and (reason := self._why_staged(op, name)):
                self.context.explain(op, f"the {SIDES[name]} operand goes from registers to shared memory: {reason}")
                setattr(op, name, self._staged(op, name))
            else:
                setattr(op, name, self.converted(tile, tiling.layout(name)))
        op.scales = tuple(self.converted(tile, tiling.layout(name)) for name, tile in g.scales_of(op).items())
        op.acc = self.converted(op.acc, tiling.layout("acc"))
        self.give(op.result, tiling.layout("acc"))

    def _why_staged(self, op: g.Mma, name: str) -> str | None:
        if name == "b":
            return "wgmma reads it from nowhere else"
        if op in self._invariant:
            return "it is the same in every iteration, and ptxas 13.0 may reuse such an operand's registers"
        wanted = op.tiling.layout("a")
        is_small = wanted.count * op.a.dtype.bytes <= SMALL_OPERAND
        is_at_hand = layout_in_memory(op.a, self._landed) or self.current(op.a).threads == wanted.threads
        if is_small or is_at_hand or not self.config.stages_left_operands:
            return None
        return "other threads hold it than those that need it"

    def _staged(self, op: g.Mma, name: str) -> Value:
        tile = getattr(op, name)
        layout = op.tiling.staging(name, self.current(tile))
        if source := layout_in_memory(tile, self._landed):
            tile = self.converted(tile, self.layouts.launched(carrier(source, layout, self.thread_bits)))
        return self.emit(g.ToShared(tile), Shared(tile.dtype, tile.shape, layout=layout))[0]
