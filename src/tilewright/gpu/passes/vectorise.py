"""Chooses the instructions of ordinary loads and stores: how wide they are, and which may use the read-only cache."""

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import layout_of
from tilewright.gpu.options import Context
from tilewright.layout.shared import CHUNK


def vectorise(module: Module, context: Context) -> None:
    for partition in module.partitions:
        program = Program(module, partition)
        for op in program.ops:
            if isinstance(op, g.Atomic) and op.vector:
                op.vector = op.where.footprint.vector_in(layout_of(op.at, partition.thread_bits))
                context.explain(op, f"{op.where.footprint.element << len(op.vector)}-byte atomics")
            if not isinstance(op, g.Load | g.Store) or op.order is not MemoryOrder.WEAK:
                continue
            footprint = op.where.footprint
            layout = layout_of(op.at, partition.thread_bits)
            widest = footprint.vector_in(layout)
            if isinstance(op, g.Store) and footprint.segment and not footprint.can_store(layout):
                widest = ()
            if not widest or context.allows("vectors", op):
                op.vector = widest
                context.explain(op, f"{footprint.element << len(widest)}-byte accesses{_why_narrow(op)}")
            if isinstance(op, g.Load):
                # ptxas moves such a load across any fence, so there must be nobody to synchronise with.
                op.read_only = program.aliasing.is_read_only(op) and not program.synchronises


def _why_narrow(op: g.Load | g.Store) -> str:
    footprint = op.where.footprint
    if op.is_realigned:
        return ", each cut out of aligned ones" if isinstance(op, g.Load) else ", shifted between lanes to align them"
    if footprint.element << len(op.vector) >= CHUNK or op.at.size == 1:
        return ""
    if len(op.vector) < footprint.vector and not footprint.segment:
        return ": a thread holds no longer run"
    if footprint.vector < footprint.run or footprint.segment:
        return ": the address or a stride is not known to be a multiple of 16 bytes"
    return ": no longer run of elements is known to be consecutive"
