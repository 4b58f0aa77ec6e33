"""Gives wide loads to tiles of 8- and 16-bit elements whose rows may start at any address.

Their footprints get vectors that are not `aligned`. Layouts then give each thread 16 consecutive bytes, which it cuts
out of the two aligned chunks that hold them.
"""

from dataclasses import replace

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.layout.linear import axis_bits, log2
from tilewright.layout.shared import CHUNK, WORD


def realign_loads(module: Module, context: Context) -> None:
    for partition in module.partitions:
        program = Program(module, partition)
        for op in program.all(g.Load):
            where = op.where
            if not isinstance(where, g.TileAt) or op.order is not MemoryOrder.WEAK or not _is_narrow(op):
                continue
            vector = log2(CHUNK // where.footprint.element)
            if not _has_long_rows(where, vector, partition.thread_bits) or _feeds_narrow_store(program, op):
                continue
            if context.allows("vectors", op) and context.allows("realigned_loads", op):
                where.footprint = replace(where.footprint, vector=vector, uniform=0, aligned=False)


def _is_narrow(op: g.Access) -> bool:
    """Whether it would move less than a word at a time, only for want of alignment."""
    footprint = op.where.footprint
    return footprint.aligned and footprint.vector < footprint.run and footprint.element << footprint.vector < WORD


def _has_long_rows(where: g.TileAt, vector: int, thread_bits: int) -> bool:
    """Whether every thread would get a whole vector, within one row."""
    footprint, tile = where.footprint, where.result
    if footprint.rows is None or tile.dtype.bitwidth < 8 or not (tile.dtype.is_float or tile.dtype.is_integer):
        return False
    columns = axis_bits(tile.shape)[footprint.rows.axis]
    is_in_a_row = footprint.order[:vector] == columns[:vector] and len(columns) >= vector
    can_start_outside = where.accessed[footprint.rows.axis] > where.steps[footprint.rows.axis]
    return is_in_a_row and not can_start_outside and tile.size >= 1 << vector << thread_bits


def _feeds_narrow_store(program: Program, op: g.Load) -> bool:
    """Such a store wants neighbouring elements in neighbouring lanes, so the tile would have to be converted back."""
    later = program.downstream([op.result])
    stores = [each for each in program.all(g.Store) if each.tile in later and each.tile.size >= op.result.size]
    return any(each.where.footprint.run > each.where.footprint.vector == 0 for each in stores)
