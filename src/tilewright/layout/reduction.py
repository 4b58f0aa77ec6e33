"""The steps of a reduction or scan, each of which combines the two halves that one bit of the index tells apart."""

from dataclasses import dataclass

from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout

MOST_READ_BY_EACH = 2
"""If at most this many bits cross between warps, each thread reads all four partial results and needs no shuffle."""


@dataclass(frozen=True)
class Step:
    """The tile arrives as `arriving`, and is converted to `layout`, where `bit` lies in registers or lanes."""

    bit: int
    arriving: Layout
    layout: Layout


def steps(layout: Layout, bits: Bases) -> tuple[list[Step], Layout]:
    """The steps that combine `bits` in this order, and the layout of what is left."""
    found = []
    for i, bit in enumerate(bits):
        near = _brought_near(layout, bits[i:]) if bit in layout.warps + layout.blocks else layout
        found.append(Step(bit, layout, near))
        layout = near.without((bit,))
    return found, layout


def _brought_near(layout: Layout, bits: Bases) -> Layout:
    """A layout that has `bits` in lanes that held replicas, or else in registers."""
    crossing = [bit for bit in bits if bit in layout.warps + layout.blocks]
    uses_lanes = len(crossing) > MOST_READ_BY_EACH or layout.count > 2
    waiting = (bit for bit in bits if uses_lanes and bit not in layout.lanes)
    lanes = tuple(bit or next(waiting, 0) for bit in layout.lanes)
    remaining = layout.without(bits)
    return Layout.around(lanes + remaining.warps, layout.bits, remaining.blocks)
