"""Gives vectors to the loads and stores of rows that may start at any element.

Their footprints get a `segment`. Layouts then give each thread 16 consecutive bytes, which it shifts out of or into
aligned ones. That keeps more bytes under way and fills whole sectors, but takes more instructions than single elements
do. So it is for a producer, whose few threads could not otherwise have a whole tile under way, and for long rows with
little arithmetic.
"""

from dataclasses import replace
from functools import partial, reduce

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.intensity import issue_share
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.segments import Condition, Segment, segment_of
from tilewright.gpu.estimate.cards import card_for
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Op, Value
from tilewright.layout.linear import log2
from tilewright.layout.registers import LANE_BITS
from tilewright.layout.shared import CHUNK, WORD
from tilewright.tile import ops

Move = g.Load | g.Store

VECTOR_SLOTS = 50
"""The instructions that realign one vector of a long row, in a load or in a store."""
MOST_ISSUE_SHARE = 2 / 3
"""On an H200, kernels at about 0.6 gain 12% to 44%, and those over 0.9 lose about 20%."""


def realign_accesses(module: Module, context: Context) -> None:
    for partition in module.partitions:
        program, thread_bits = Program(module, partition), partition.thread_bits + module.config.block_bits
        if module.config.pipelined:
            _realign_operands(program, context, thread_bits)
        elif not program.has(g.Mma):
            _realign_rows(program, context, thread_bits)


def _realign_operands(program: Program, context: Context, thread_bits: int) -> None:
    for op in (fill.tile.op for fill in program.all(g.SharedStore)):
        if not isinstance(op, g.Load) or not isinstance(op.where, g.TileAt) or _width(op) >= WORD:
            continue
        segment = _segment(program, op, thread_bits)
        if segment and _is_allowed(context, op):
            _realign(program, op, segment)


def _realign_rows(program: Program, context: Context, thread_bits: int) -> None:
    """All large accesses of single elements, or none: one that stayed behind would want a layout of its own."""
    large = [op for op in program.all(g.Load, g.Store, g.Atomic) if op.at.size >> thread_bits > 1]
    segments: dict[Move, Segment] = {}
    for op in large:
        if not isinstance(op, Move):
            return
        if op.where.footprint.vector and _width(op) >= WORD:
            continue
        segment = _segment(program, op, thread_bits)
        if not segment or len(segment.bits) < _vector(op) + LANE_BITS:  # A warp must stay within one row.
            return
        segments[op] = segment
    if not segments:
        return

    if reason := _why_it_would_lose(program, context, list(segments)):
        context.explain(next(iter(segments)), f"not realigned: {reason}")
    elif all([_is_allowed(context, op) for op in segments]):
        for op, segment in segments.items():
            _realign(program, op, segment)


def _why_it_would_lose(program: Program, context: Context, accesses: list[Move]) -> str | None:
    if program.has(ops.Reduce):
        # Such a row usually has a tile to itself, of which up to half is padding. That costs as much to shift.
        return "beside a reduction, the shifts may cost more than they save"
    shifts: dict[Op, float] = {op: VECTOR_SLOTS * (op.at.size >> _vector(op)) for op in accesses}
    if issue_share(program, card_for(context.target), besides=shifts) > MOST_ISSUE_SHARE:
        return "with the shifts, instructions might limit the kernel sooner than memory does"
    return None


def _width(op: Move) -> int:
    """The bytes that one instruction can move without realigning."""
    return op.where.footprint.element << op.where.footprint.vector


def _vector(op: Move) -> int:
    """The number of index bits in a realigned vector."""
    return log2(CHUNK // op.where.footprint.element)


def _segment(program: Program, op: Move, thread_bits: int) -> Segment | None:
    """If the access is an ordinary one, of numbers that can travel in words, and every thread gets a whole vector."""
    dtype = op.at.dtype
    is_ordinary = op.order is MemoryOrder.WEAK and not op.array.multicast
    fits_words = 8 <= dtype.bitwidth <= 8 * WORD and (dtype.is_float or dtype.is_integer)
    if not (is_ordinary and fits_words and op.at.size >= 1 << _vector(op) << thread_bits):
        return None
    segment = segment_of(op.where, program.facts)
    return segment if segment and len(segment.bits) >= _vector(op) else None


def _is_allowed(context: Context, op: Move) -> bool:
    name = "realigned_loads" if isinstance(op, g.Load) else "realigned_stores"
    return context.allows("vectors", op) and context.allows(name, op)


def _realign(program: Program, op: Move, segment: Segment) -> None:
    where = op.where
    where.footprint = replace(where.footprint, vector=_vector(op), uniform=0, segment=len(segment.bits))
    if isinstance(where, g.ElementsAt):
        with before(program.blocks[where], where) as b:
            _split_mask(b, where, segment)


def _split_mask(b: Builder, where: g.ElementsAt, segment: Segment) -> None:
    """Into the conditions on whole segments, and the comparisons that cut them short."""

    def spread(tile: Value, condition: Condition) -> Value:
        for op in condition.spread:
            tile = b.value(type(op)(tile), tile.dtype, op.result.shape)
        return tile

    masks = []
    for condition in segment.conditions:
        if condition.relation and condition.limit:
            where.ramps += (spread(condition.tile, condition),)
            where.relations += (condition.relation,)
            where.limits += (spread(condition.limit, condition),)
        else:
            masks.append(spread(condition.tile, condition))
    where.mask = reduce(partial(b.apply, "and"), masks) if masks else None
    where.along = segment.axis
