"""Reductions and scans, one bit of the axis at a time.

Going up, the two halves that a bit tells apart are combined: within a thread, by a shuffle, or
after a trip through shared memory has moved the bit off the warps. A scan then comes down the same
way, handing each half the fold of everything before it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.gpu.convert import convert
from tilewright.gpu.emitter import vector
from tilewright.gpu.lowering import Lowering, statements
from tilewright.gpu.rules.elements import on_registers
from tilewright.gpu.survey import commutes
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.tile import ops

Tiles = list[Value]
Descent = Callable[[Tiles], Tiles]


@dataclass
class Fold:
    lw: Lowering
    op: ops.Reduce | ops.Scan

    @property
    def reverse(self) -> bool:
        return isinstance(self.op, ops.Scan) and self.op.reverse

    def combine(self, earlier: Tiles, later: Tiles) -> Tiles:
        lw, body, count = self.lw, self.op.body, earlier[0].size
        known = dict(zip(body.args, earlier + later))

        def find(value: Value) -> Value:
            return known.get(value) or lw.b.arrange(lw.get(value), (), (0,) * linear.log2(count))

        for op in body.ops[:-1]:
            known[op.result] = on_registers(lw, op, {operand: find(operand) for operand in op.operands()}, count)
        return [find(value) for value in body.yielded]

    def ascend(self, tiles: Tiles, layout: Layout, bits: Bases) -> tuple[Tiles, Layout, list[Descent]]:
        """Folds `bits` away in order. Also gives the steps back, to be taken last first."""
        descents: list[Descent] = []
        for i, bit in enumerate(bits):
            if bit in layout.warps:
                tiles, layout, descent = self._off_warps(tiles, layout, bits[i:])
                descents.append(descent)
            tiles, descent = (self._registers if bit in layout.registers else self._lanes)(tiles, layout, bit)
            descents.append(descent)
            layout = layout.without((bit,))
        return tiles, layout, descents

    def _registers(self, tiles: Tiles, layout: Layout, bit: int) -> tuple[Tiles, Descent]:
        b, rest = self.lw.b, linear.without(layout.registers, (bit,))
        order = (bit, 0) if self.reverse else (0, bit)
        earlier, later = ([b.arrange(tile, layout.registers, rest, at) for tile in tiles] for at in order)

        def descend(prefixes: Tiles) -> Tiles:
            halves = zip(prefixes, self.combine(prefixes, earlier))
            joined = (b.concat(pair[::-1] if self.reverse else pair) for pair in halves)
            return [b.arrange(tile, (*rest, bit), layout.registers) for tile in joined]

        return self.combine(earlier, later), descend

    def _lanes(self, tiles: Tiles, layout: Layout, bit: int) -> tuple[Tiles, Descent]:
        b, mask = self.lw.b, 1 << layout.lanes.index(bit)
        others = [b.shuffle("bfly", tile, b.int32(mask)) for tile in tiles]
        is_later = b.apply("eq" if self.reverse else "ne", b.apply("and", self.lw.team.thread, mask), 0)

        def if_later(then: Tiles, otherwise: Tiles) -> Tiles:
            return [b.select(is_later, *pair) for pair in zip(then, otherwise)]

        def descend(prefixes: Tiles) -> Tiles:
            return if_later(self.combine(prefixes, others), prefixes)

        if commutes(self.op):
            return self.combine(tiles, others), descend
        return self.combine(if_later(others, tiles), if_later(tiles, others)), descend

    def _off_warps(self, tiles: Tiles, layout: Layout, bits: Bases) -> tuple[Tiles, Layout, Descent]:
        """Moves the bits that are still to be folded to idle lanes, or else to registers."""
        team = self.lw.team
        crossing = [bit for bit in bits if bit in layout.warps]
        arriving = iter(bits if len(crossing) > 2 or layout.count > 2 else ())
        idle = (bit for bit in arriving if bit not in layout.lanes)
        lanes = tuple(bit or next(idle, 0) for bit in layout.lanes)
        moved = Layout.around(lanes + layout.without(bits).warps, layout.bits)
        return (
            [convert(team, tile, layout, moved) for tile in tiles],
            moved,
            lambda prefixes: [convert(team, tile, moved, layout) for tile in prefixes],
        )


@statements(ops.Reduce)
def reduce(lw: Lowering, op: ops.Reduce) -> None:
    fold, shape, layout = Fold(lw, op), op.sources[0].shape, lw.current(op.sources[0])
    bits = linear.axis_bits(shape)[op.axis]
    if commutes(op):
        bits = tuple(bit for bit in layout.bits if bit in bits)
    totals, layout, _ = fold.ascend([lw.get(source, layout) for source in op.sources], layout, bits)
    for result, total in zip(op.results, totals):
        lw.define(result, total, layout.through(linear.project(shape, result.shape)))


@statements(ops.Scan)
def scan(lw: Lowering, op: ops.Scan) -> None:
    fold, layout = Fold(lw, op), lw.layout(op.results[0])
    tiles = [lw.get(source, layout) for source in op.sources]
    _, top, descents = fold.ascend(tiles, layout, linear.axis_bits(op.sources[0].shape)[op.axis])
    prefixes = [lw.b.constant(zero, tile.dtype, vector(top.count)) for zero, tile in zip(op.identities, tiles)]
    for descend in reversed(descents):
        prefixes = descend(prefixes)
    for result, value in zip(op.results, fold.combine(prefixes, tiles)):
        lw.define(result, value, layout)
