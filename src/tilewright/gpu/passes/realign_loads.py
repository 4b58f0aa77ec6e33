"""Gives a producer wide loads for tiles of 8- and 16-bit elements whose rows may start at any address.

Their footprints get vectors that are not `aligned`. Layouts then give each thread 16 consecutive bytes, which it cuts
out of the aligned chunks that hold them. The producer's few threads could not otherwise have a whole tile under way.
A kernel that memory bounds has threads enough: on an H100 it gains nothing for bytes, and loses 5% for 16 bits.
"""

from dataclasses import replace

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.layout.linear import axis_bits, log2
from tilewright.layout.shared import CHUNK, WORD


def realign_loads(module: Module, context: Context) -> None:
    for partition in module.partitions:
        for op in (fill.tile.op for fill in Program(module, partition).all(g.SharedStore)):
            if not isinstance(op, g.Load) or not isinstance(where := op.where, g.TileAt):
                continue
            vector = log2(CHUNK // where.footprint.element)
            suits = _is_narrow(where) and _has_long_rows(where, vector, partition.thread_bits)
            if suits and context.allows("vectors", op) and context.allows("realigned_loads", op):
                where.footprint = replace(where.footprint, vector=vector, aligned=False)


def _is_narrow(where: g.TileAt) -> bool:
    """Whether it would move less than a word at a time, of numbers that can travel in words."""
    footprint, dtype = where.footprint, where.result.dtype
    return footprint.element << footprint.vector < WORD and dtype.bitwidth >= 8 and (dtype.is_float or dtype.is_integer)


def _has_long_rows(where: g.TileAt, vector: int, thread_bits: int) -> bool:
    """Whether every thread would get a whole vector of consecutive elements, within one row."""
    footprint, tile = where.footprint, where.result
    if footprint.rows is None or footprint.run < vector:
        return False
    columns = axis_bits(tile.shape)[footprint.rows.axis]
    return footprint.order[:vector] == columns[:vector] and tile.size >= 1 << vector << thread_bits
