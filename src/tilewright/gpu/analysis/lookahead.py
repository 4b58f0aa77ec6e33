"""Which of a loop's loads the same threads may make in an earlier iteration, and what they must compute for that."""

from dataclasses import dataclass

from tilewright.core.modes import MemoryOrder
from tilewright.gpu.analysis.program import Program, acquires, releases
from tilewright.gpu.ir import ops as g
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, If
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.tile.aliasing import writes
from tilewright.tile.foreign import PerElement


@dataclass(frozen=True)
class Lookahead:
    """The part of a loop that can run without the rest: some `loads`, and the `steps` that lead to them.

    The steps are in program order, and include the loads. Of the loop's values they need only its index and the
    `counters`: carried numbers, such as an offset, which they update themselves.
    """

    loads: list[g.Load]
    steps: list[Op]
    counters: list[Value]


def lookahead(program: Program, loop: For) -> tuple[Lookahead, dict[g.Load, str]]:
    """For the loads that differ from one iteration to the next. Also gives the reason for each that must stay."""
    changing = program.downstream(loop.body.args, stopping_at=loop.results)
    loads: list[g.Load] = []
    obstacles: dict[g.Load, str] = {}
    needed: set[Op | Value] = set()
    for op in loop.body.walk():
        if not isinstance(op, g.Load) or op.at not in changing:
            continue
        try:
            needed |= _leading_to(program, loop, op)
            loads.append(op)
        except Obstacle as obstacle:
            obstacles[op] = str(obstacle)
    steps = [op for op in loop.body.ops if op in needed]
    return Lookahead(loads, steps, [value for value in loop.carried if value in needed]), obstacles


def loaded_ahead(body: Block) -> dict[Value, g.Load]:
    """The tiles that a branch in a loop's body loads only for the next iteration, each with its load."""
    branches = [op for op in body.ops if isinstance(op, If)] if body.args else []
    fetched = {
        result: tile.op
        for branch in branches
        for result, tile in zip(branch.results, branch.then.yielded)
        if isinstance(tile.op, g.Load) and tile.op in branch.then.ops and result in body.yielded
    }
    used = {value for op in body.ops[:-1] for inner in op.walk() for value in inner.operands()} if fetched else ()
    return {tile: load for tile, load in fetched.items() if tile not in used}


def batch_size(loop: For) -> int:
    """If a loop starts with blanks and its first round only loads, the iterations that each other round makes; or 0."""
    tiles = loaded_ahead(loop.body)
    blanks = [first for first, update in zip(loop.initial, loop.updated) if update in tiles]
    return int(constant_of(loop.step) or 0) if blanks and all(constant_of(each) == 0 for each in blanks) else 0


class Obstacle(Exception):
    """Says why a load must stay in its iteration."""


def _leading_to(program: Program, loop: For, load: g.Load) -> set[Op | Value]:
    """The operations and carried values of the loop that a load depends on, and the load itself."""
    if program.parents[load] is not loop:
        raise Obstacle("it is under a branch")
    if reason := _memory_obstacle(program, loop, load):
        raise Obstacle(reason)

    updates = dict(zip(loop.carried, loop.updated))
    found: set[Op | Value] = {load}
    pending = list(load.operands())
    while pending:
        value = pending.pop()
        if value in updates and value not in found:
            if value.size > 1:
                raise Obstacle("its address depends on a tile that the loop carries")
            found.add(value)
            pending.append(updates[value])
        elif value.op and value.op not in found and program.parents.get(value.op) is loop:
            if not _may_run_early(program, loop, value.op):
                raise Obstacle("its address depends on what the iteration computes")
            found.add(value.op)
            pending += value.op.operands()
    return found


def _may_run_early(program: Program, loop: For, op: Op) -> bool:
    """Whether a step towards an address is arithmetic, or a load of an index that may itself be made early."""
    if isinstance(op, g.Load):
        return _memory_obstacle(program, loop, op) is None
    return op.effect is Effect.NONE and not op.regions()


def _memory_obstacle(program: Program, loop: For, load: g.Load) -> str | None:
    """What in an earlier iteration the load would have to follow."""
    if load.order is not MemoryOrder.WEAK:
        return "the access is ordered"
    for op in loop.body.walk():
        if acquires(op) or releases(op):
            return "its loop acquires or releases"
        if isinstance(op, g.Access):
            if writes(op) and program.aliasing.may_overlap(op, load) and not _updates_in_place(program, loop, load, op):
                return "its own loop may write the same memory"
        elif isinstance(op, PerElement) and any(arg.dtype.is_pointer for arg in op.args):
            return "per-thread code may write the same memory"
        elif op.effect is not Effect.NONE and not isinstance(op, g.Prefetch):
            return f"it would overtake the loop's `{op.mnemonic.removeprefix('g.')}`"
    return None


def _updates_in_place(program: Program, loop: For, load: g.Load, store: g.Access) -> bool:
    """Whether each iteration stores only to the tile that it has loaded, and no other iteration loads any of that."""
    read, written = load.where, store.where
    if not (isinstance(read, g.TileAt) and isinstance(written, g.TileAt)) or read.view is not written.view:
        return False
    if loop in program.enclosing(read.array) or program.aliasing.may_overlap_itself(load):
        return False
    is_same_tile = read.steps == written.steps and read.accessed == written.accessed
    is_same_tile = is_same_tile and all(map(_are_equal, read.index, written.index))
    moves_on = any(i is loop.index and step >= side for i, step, side in zip(read.index, read.steps, read.accessed))
    return is_same_tile and moves_on and program.ops.index(load) < program.ops.index(store)


def _are_equal(one: Value, other: Value) -> bool:
    return one is other or (constant_of(one) is not None and constant_of(one) == constant_of(other))
