"""What flows into and out of matmuls."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard

from tilewright.core.target import Target
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.analysis.ranges import Rearranging
from tilewright.gpu.analysis.working_blocks import working_block
from tilewright.gpu.instructions import MOST_UNROLLED_FMAS, choose_tiling
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile, memory_layout_of
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Op, Value, Values
from tilewright.layout import linear
from tilewright.layout.mma import MmaTiling, Unit
from tilewright.layout.shared import SWIZZLE_ALIGNMENT, SharedLayout
from tilewright.tile import ops

Matmul = ops.Mma | g.Wgmma
Preparation = Reindexing | Cast | Bitcast | Elementwise | Select | ops.Cat | ops.Extract | g.Unpack

MINOR_SHARE = 4
"""A matmul is minor if another tile is over this many times larger than its own: memory then sets the pace."""


def matmuls(program: Program) -> list[Matmul]:
    return [op for op in program.ops if isinstance(op, Matmul)]


def waits_for_matmul(program: Program, op: Op, value: Value) -> bool:
    """Whether `value`, which `op` uses, needs the result of a matmul of the same iteration of the loop around `op`."""
    return value in _made_from(program, matmuls(program), program.loop_around(op))


def _made_from(program: Program, some: Iterable[Matmul], loop: For | Loop | None) -> set[Value]:
    """What needs the results of some matmuls, within one iteration."""
    results = [each.result for each in some if program.loop_around(each) is loop]
    return program.downstream(results, stopping_at=loop.carried + loop.results if loop else ())


def is_chained(program: Program, op: Matmul) -> bool:
    """Whether the left operand is made from another matmul's result, as attention's weights are from its scores.

    The tensor cores then idle during the arithmetic between the two, unless other warps have work for them.
    """
    return waits_for_matmul(program, op, op.a)


def feeds_matmul(program: Program, tile: Value) -> bool:
    """Whether `tile` reaches a left or right operand by steps that convert, unpack, cut or join its elements."""
    pending, seen = [tile], {tile}
    while pending:
        value = pending.pop()
        for op in program.users.get(value, ()):
            if isinstance(op, Matmul) and value in (op.a, op.b, *g.scales_of(op).values()):
                return True
            if isinstance(op, Preparation) and op.result not in seen:
                seen.add(op.result)
                pending.append(op.result)
    return False


def is_part_of_operand(program: Program, tile: Value) -> bool:
    """Whether a left or right operand depends on `tile`, as on its scales or zero points, and no address does."""
    later = program.downstream([tile])
    is_index = any(each.result in later for each in program.all(g.TileAt, g.ElementsAt))
    return not is_index and any(each.a in later or each.b in later for each in program.all(ops.Mma))


def major_matmuls(program: Program) -> list[Matmul]:
    """Those whose tiles are among the kernel's largest, so that the tensor cores' needs come first."""
    largest = largest_tile(program)
    return [op for op in matmuls(program) if MINOR_SHARE * max(op.a.size, op.b.size, op.result.size) >= largest]


def largest_tile(program: Program) -> int:
    return max((result.size for op in program.ops for result in op.results if is_tile(result)), default=1)


def tilings(program: Program, target: Target, thread_bits: int, wgmma: bool) -> dict[ops.Mma, MmaTiling]:
    """How each matmul is dealt out to warps."""
    reductions = program.all(ops.Reduce)
    reduced = program.downstream(result for op in reductions for result in op.results)
    row_users = {source for op in reductions for source in op.sources} | {op.a for op in program.all(ops.Mma)}

    def works_on_rows(op: ops.Mma) -> bool:
        """Whether what comes before or after it is cheaper if each row of the result stays within one warp."""
        later = program.downstream([op.result])
        return is_chained(program, op) or not later.isdisjoint(row_users) or not later.isdisjoint(reduced)

    return {op: choose_tiling(op, target, thread_bits, wgmma, works_on_rows(op)) for op in program.all(ops.Mma)}


def layout_in_memory(value: Value, known: Mapping[Value, SharedLayout]) -> SharedLayout | None:
    """How `value` lies in shared memory, if it is one of the `known` tiles, at most reshaped and permuted."""
    if value in known or not isinstance(value.op, Reindexing):
        return known.get(value)
    layout = layout_in_memory(value.op.source, known)
    if layout and isinstance(value.op, ops.Permute):
        return layout.behind(linear.unpermute(value.op.source.shape, value.op.axes))
    return layout


def reads_in_place(tiling: MmaTiling, operand: str, layout: SharedLayout | None) -> bool:
    """Whether a matmul's instructions can take an operand straight from shared memory, where it lies as `layout`."""
    if layout is None:
        return False
    if tiling.unit is Unit.FMA:
        return sum(tiling.columns) * len(tiling.real_steps) <= MOST_UNROLLED_FMAS
    return tiling.unit is Unit.MMA or tiling.descriptor(operand, layout) is not None


def readers_in_memory(program: Program, tile: Value) -> list[Op]:
    """The operations that read a Stage or a Shared tile, through any slots and views of it."""
    found = []
    for op in program.users.get(tile, ()):
        if isinstance(op, g.Slot | g.SharedView):
            found += readers_in_memory(program, op.result)
        elif not isinstance(op, g.Release | g.Commit):
            found.append(op)
    return found


def memory_read_by(op: g.Mma | g.Wgmma) -> set[Value]:
    """The stages, and the results of ToShared, in which a matmul's operands lie."""
    sources = map(g.underlying, (op.a, op.b))
    return {source.stage if isinstance(source, g.Slot) else source.result for source in sources if source}


def is_wgmma(op: Op | None) -> TypeGuard[g.Mma | g.Wgmma]:
    return isinstance(op, g.Mma | g.Wgmma) and op.tiling.unit is Unit.WGMMA


def needs_two_copies(program: Program, op: g.ToShared) -> bool:
    """Whether the next iteration would write an operand while a wgmma in flight still reads this iteration's."""
    block = program.blocks[op]
    readers = [each for each in readers_in_memory(program, op.result) if each in block.ops]
    if memory_layout_of(op.result).bytes < SWIZZLE_ALIGNMENT or not any(
        may_stay_in_flight(program, r) for r in readers
    ):
        return False
    # Whatever reads a wgmma's result before the write has waited for all of the previous iteration.
    results = {each.result for each in block.ops if is_wgmma(each)}
    earlier = block.ops[: block.ops.index(op) + 1]
    return all(is_wgmma(each) or results.isdisjoint(each.operands()) for each in earlier)


def may_stay_in_flight(program: Program, op: Op | None) -> bool:
    """Whether `op` is a wgmma whose result only the next iteration of its loop needs."""
    if not is_wgmma(op) or not (loop := program.loop_around(op)):
        return False
    if is_tile(op.a) and is_chained(program, op) and not _is_written_after_a_wait(program, op.a, loop):
        return False
    work = working_block(loop)
    is_only_yielded = program.users.get(op.result) == [work.block.ops[-1]]
    return is_only_yielded and any(work.update_of(old) is op.result for old in loop.carried)


def _is_written_after_a_wait(program: Program, operand: Value, loop: For | Loop) -> bool:
    """Whether every register of a chained left operand is computed from a wgmma of the same iteration.

    The wait for that one retires the iteration before too. Nothing else keeps those registers until it has read them.
    """
    behind_wait = _made_from(program, filter(is_wgmma, matmuls(program)), loop)
    pending, seen = [operand], {operand}
    while pending:
        if constant_of(tile := pending.pop()) is not None:
            continue
        if tile not in behind_wait:
            return False
        fresh = set(_may_be_copy_of(tile)) - seen
        pending += fresh
        seen |= fresh
    return True


def _may_be_copy_of(tile: Value) -> Values:
    """The tiles whose registers may serve as its own."""
    match op := tile.op:
        case Select():
            return op.if_true, op.if_false
        case If() | For() | Loop():
            return dict(joins(op))[tile]
        case ops.Extract(source):
            return (source,)
    return tuple(op.operands()) if isinstance(op, Rearranging | g.ConvertLayout | Cast | Bitcast) else ()
