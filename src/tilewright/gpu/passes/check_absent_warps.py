"""Makes sure that three warpgroups hold every element that is needed.

Their layouts are those of four, of which the last is not launched. That suits an accumulator of 192 rows, and layouts
that are chosen freely leave it only replicas. But a layout spreads from an accumulator to the tiles around it, and one
of those may need all 256 rows. The kernel is then lowered again, for two warpgroups.
"""

from collections.abc import Iterator

from tilewright.core.target import Feature
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Addresses, Distributed
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Op, Value
from tilewright.layout import conversion, linear
from tilewright.layout.registers import Layout


class NeedsFourthWarpgroup(Exception):
    pass


def check_absent_warps(module: Module, context: Context) -> None:
    if not module.config.has_absent_warps:
        return
    program = Program(module, module.partitions[0])
    for op in program.ops:
        for tile, layout in _layouts(module, op):
            if _strands_elements(program, tile, layout):
                raise NeedsFourthWarpgroup


def _layouts(module: Module, op: Op) -> Iterator[tuple[Value, Layout]]:
    """Those that an operation reads, and that a conversion passes through. Reductions keep their warps."""
    for tile in op.operands():
        if isinstance(tile.type, Distributed | Addresses) and tile.type.layout:
            yield tile, tile.type.layout
    if isinstance(op, g.ConvertLayout):
        source, target = op.source.type, op.result.type
        assert isinstance(source, Distributed) and isinstance(target, Distributed)
        limit, stmatrix = module.config.scratch_bytes, module.target.has(Feature.STMATRIX)
        for step in conversion.exchanges(source.layout, target.layout, source.dtype.bytes, limit, stmatrix):
            yield op.result, step.target


def _strands_elements(program: Program, tile: Value, layout: Layout) -> bool:
    """Whether the fourth warpgroup alone would hold something needed. Its first element decides."""
    warpgroups = layout.threads[-2:]
    first = (linear.apply(linear.coordinate(tile.shape, axis), sum(warpgroups)) for axis in range(len(tile.shape)))
    return all(warpgroups) and all(at < side for at, side in zip(first, program.corners[tile]))
