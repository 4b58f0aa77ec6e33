"""Reductions and scans, one bit of the axis at a time.

The up-sweep combines the two halves that a bit tells apart: within a thread, or by a shuffle. A scan then sweeps down
the same way, as in Blelloch's algorithm, and hands each half the reduction of everything before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilewright.gpu.analysis.program import commutes
from tilewright.gpu.analysis.scratch import combined_bits
from tilewright.gpu.emit.arithmetic import body_on_registers
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.conversions import convert
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Value
from tilewright.layout import linear, reduction
from tilewright.layout.registers import Layout

Tiles = list[Value]
"""A vector of registers for each of the operation's sources."""
StepDown = Callable[[Tiles], Tiles]
"""From the prefixes of some parts of the axis to those of their halves."""


@rules(g.Reduce)
def reduce(e: Emitter, op: g.Reduce) -> Tiles:
    totals, _ = Sweeps(e, op, reverse=False).up()
    return totals


@rules(g.Scan)
def scan(e: Emitter, op: g.Scan) -> Tiles:
    sweeps = Sweeps(e, op, op.reverse)
    totals, way_down = sweeps.up()
    prefixes = [e.constant(identity, tile.dtype, vector(tile.size)) for identity, tile in zip(op.identities, totals)]
    for step_down in reversed(way_down):
        prefixes = step_down(prefixes)
    return sweeps.combine(prefixes, [e[source] for source in op.sources])


@dataclass
class Sweeps:
    e: Emitter
    op: g.Reduce | g.Scan
    reverse: bool

    def up(self) -> tuple[Tiles, list[StepDown]]:
        """The totals, and the steps back, to be taken last first."""
        e, scratch = self.e, Scratch(self.e, self.op.scratch)
        tiles, layout = [e[source] for source in self.op.sources], e.layout(self.op.sources[0])

        def converted(source: Layout, target: Layout, tiles: Tiles) -> Tiles:
            return [convert(e, tile, source, target, scratch) for tile in tiles]

        way_down: list[StepDown] = []
        steps, _ = reduction.steps(layout, combined_bits(self.op, layout))
        for step in steps:
            tiles = converted(step.arriving, step.layout, tiles)
            halve = self._within_threads if step.bit in step.layout.registers else self._between_lanes
            tiles, step_down = halve(tiles, step.layout, step.bit)
            way_down += [partial(converted, step.layout, step.arriving), step_down]
        return tiles, way_down

    def combine(self, earlier: Tiles, later: Tiles) -> Tiles:
        """The operation's body, on vectors."""
        return body_on_registers(self.e, self.op.body, earlier + later)

    def _within_threads(self, tiles: Tiles, layout: Layout, bit: int) -> tuple[Tiles, StepDown]:
        e, rest = self.e, linear.without(layout.registers, (bit,))
        order = (bit, 0) if self.reverse else (0, bit)
        earlier, later = ([e.arrange(tile, layout.registers, rest, at) for tile in tiles] for at in order)

        def step_down(prefixes: Tiles) -> Tiles:
            halves = zip(prefixes, self.combine(prefixes, earlier))
            joined = (e.concat(pair[::-1] if self.reverse else pair) for pair in halves)
            return [e.arrange(tile, (*rest, bit), layout.registers) for tile in joined]

        return self.combine(earlier, later), step_down

    def _between_lanes(self, tiles: Tiles, layout: Layout, bit: int) -> tuple[Tiles, StepDown]:
        e, mask = self.e, 1 << layout.lanes.index(bit)
        others = [e.shuffle("bfly", tile, e.int32(mask)) for tile in tiles]
        is_later = e.apply("eq" if self.reverse else "ne", e.apply("and", e.thread, mask), 0)

        def if_later(then: Tiles, otherwise: Tiles) -> Tiles:
            return [e.select(is_later, *pair) for pair in zip(then, otherwise)]

        def step_down(prefixes: Tiles) -> Tiles:
            return if_later(self.combine(prefixes, others), prefixes)

        if commutes(self.op):
            return self.combine(tiles, others), step_down
        return self.combine(if_later(others, tiles), if_later(tiles, others)), step_down
