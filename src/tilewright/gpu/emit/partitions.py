"""Which warps run which code, which of the grid's blocks they run, and how they wait for each other."""

from functools import partial

from tilewright.core.dtypes import int32, uint32, uint64
from tilewright.core.modes import MemoryScope
from tilewright.core.target import REGISTER_FILE, WARP_THREADS, WARPGROUP_THREADS
from tilewright.gpu.config import NEIGHBOURS, Schedule
from tilewright.gpu.emit.emitter import Cursor, Emitter, rules
from tilewright.gpu.emit.pipelines import await_releases
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Block, Value, Values
from tilewright.layout.linear import log2
from tilewright.thread import ops as t
from tilewright.tile import ops

FIRST_TURN_BARRIER = 4
"""Each warpgroup waits for its turn at a named barrier of its own. Lower ones are for `g.barrier`."""


@rules(g.Partition)
def partition(e: Emitter, op: g.Partition) -> None:
    """All partitions become one chain of branches, which ptxas needs to see for setmaxnreg to take effect."""
    if op is e.module.partitions[0]:
        _branch(e, e.module.partitions, first_warp=0)


def _branch(e: Emitter, partitions: list[g.Partition], first_warp: int) -> None:
    first, *others = partitions
    if not others:
        return _run_partition(e, first)
    end = first_warp + first.warps
    e.if_(e.apply("lt", e.warp, end), partial(_run_partition, e, first), partial(_branch, e, others, end))


def _run_partition(e: Emitter, op: g.Partition) -> None:
    def work() -> None:
        # A producer's first wait for each stage passes at once, since the parity before the first counts as complete.
        waits = (each for each in op.walk() if isinstance(each, g.Acquire | g.Wait | g.Send | g.Receive))
        parities = {each.pipe: int(isinstance(each, g.Acquire | g.Send)) for each in waits}
        e.cursors = {
            pipe: Cursor(e.variable(e.int32(0)), e.variable(e.int32(first))) for pipe, first in parities.items()
        }
        doubled = (each for each in op.walk() if isinstance(each, g.ToShared) and each.copies > 1)
        e.buffer_turns = {each: e.variable(e.int32(0)) for each in doubled}
        e.run(op.body)
        if e.config.paired and op is not e.module.partitions[0]:
            await_releases(e)

    e.partition = op
    if op.registers:
        threads = sum(each.warps for each in e.module.partitions) * WARP_THREADS
        e.emit(t.SetRegisters(op.registers, increase=op.registers * threads * e.config.occupancy > REGISTER_FILE))
    if op.threads is None:
        work()
    else:
        e.if_(e.apply("eq", e.warp, e.first_warp), lambda: e.if_(e.elect(), work))
    if e.config.tile_blocks > 1:  # No block may leave while another can still read its memory.
        e.emit(t.ClusterSync())


# ---- The grid


@rules(g.ForEachBlock)
def for_each_block(e: Emitter, op: g.ForEachBlock) -> None:
    if op.schedule is Schedule.LONGEST_FIRST:
        hardware, e.block_id = e.block_id, _longest_first_along(e, e.config.uneven_axis)
        e.run(op.body)
        e.block_id = hardware
    else:
        persist(e, op.body, e.special("ctaid.x"), end_of_work(e))


def _work_count(e: Emitter) -> Value:
    """Of a persistent kernel: the grid's blocks, times their parts."""
    (columns, rows, layers), parts = e.grid, e.config.parts * e.config.tile_blocks
    return e.apply("mul", e.apply("mul", columns, rows), e.apply("mul", layers, parts))


def end_of_work(e: Emitter) -> Value:
    """The same in whole clusters."""
    return e.apply("mul", e.apply("cdiv", _work_count(e), e.config.cluster), e.config.cluster)


def persist(e: Emitter, body: Block, start: Value, stop: Value) -> None:
    """Runs `body` for the work number `start`, and for this block's later ones that lie before `stop`."""
    config, (columns, rows, _), total = e.config, e.grid, _work_count(e)
    parts = config.parts * config.tile_blocks

    def place(number: Value) -> tuple[Values, Value]:
        """The block and its part. The odd block out of a pair goes along with its neighbour."""
        if config.paired:
            number = e.apply("min", number, e.apply("sub", total, 1))
        number, part = _divide(e, number, e.int32(parts))
        row, x = _divide(e, number, columns)
        z, y = _divide(e, row, rows)
        return (x, y, z), part

    def one(number: Value) -> None:
        e.has_own_block = e.apply("lt", number, total)
        e.block_id, e.part = place(number)
        e.neighbour = place(e.apply("xor", number, 1))
        e.run(body)

    e.for_(start, stop, e.special("nctaid.x"), (), one)


def _divide(e: Emitter, number: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = e.cast(e.apply("div", e.cast(number, uint32), e.cast(divisor, uint32)), int32)
    return quotient, e.apply("sub", number, e.apply("mul", quotient, divisor))


def _longest_first_along(e: Emitter, axis: int) -> Values:
    """Takes the hardware's order for that of a grid whose first axis is `axis`."""
    if axis == 0:
        return _longest_first(e, e.block_id, e.num_blocks)
    order = (axis, *(other for other in range(3) if other != axis))
    (x, y, z), sides = ([e.cast(value, uint64) for value in values] for values in (e.block_id, e.num_blocks))
    number, position = e.add(x, e.apply("mul", sides[0], e.add(y, e.apply("mul", sides[1], z)))), []
    for each in order:
        position.append(e.cast(e.apply("rem", number, sides[each]), int32))
        number = e.apply("div", number, sides[each])
    renumbered = _longest_first(e, tuple(position), tuple(e.num_blocks[each] for each in order))
    return tuple(renumbered[order.index(each)] for each in range(3))


def _longest_first(e: Emitter, position: Values, grid: Values) -> Values:
    """Within each group of neighbouring rows of the grid, goes along x from the longest end, across the rows first."""
    row, rows = e.add(position[1], e.apply("mul", position[2], grid[1])), e.apply("mul", grid[1], grid[2])
    first_row = e.apply("and", row, -NEIGHBOURS)
    within_group = e.add(position[0], e.apply("mul", e.apply("sub", row, first_row), grid[0]))
    rank, offset = _divide(e, within_group, e.apply("min", e.apply("sub", rows, first_row), NEIGHBOURS))
    z, y = _divide(e, e.add(first_row, offset), grid[1])
    x = e.apply("sub", e.apply("sub", grid[0], 1), rank) if e.config.longest_last else rank
    return x, y, z


@rules(ops.BlockId)
def block_id(e: Emitter, op: ops.BlockId) -> Value:
    return e.block_id[op.axis]


@rules(ops.NumBlocks)
def num_blocks(e: Emitter, op: ops.NumBlocks) -> Value:
    return e.num_blocks[op.axis]


@rules(g.Part)
def part(e: Emitter, op: g.Part) -> Value:
    return e.part


@rules(g.NeighbourId)
def neighbour_id(e: Emitter, op: g.NeighbourId) -> Value:
    block, part = e.neighbour
    return part if op.axis is None else block[op.axis]


@rules(g.HasOwnBlock)
def has_own_block(e: Emitter, op: g.HasOwnBlock) -> Value:
    return e.has_own_block


# ---- Synchronisation


@rules(g.Barrier)
def barrier(e: Emitter, op: g.Barrier) -> None:
    e.barrier()


@rules(g.Fence)
def fence(e: Emitter, op: g.Fence) -> None:
    e.emit(t.Fence("acq_rel.sys" if op.scope is MemoryScope.SYS else "acq_rel.gpu"))


@rules(g.ProxyFence)
def proxy_fence(e: Emitter, op: g.ProxyFence) -> None:
    e.proxy_fence()


@rules(g.TakeTurn, g.GiveTurn)
def turn(e: Emitter, op: g.TakeTurn | g.GiveTurn) -> None:
    """A warpgroup waits at its own barrier, at which the one before it arrives."""
    own = e.apply("shr", e.warp, log2(WARPGROUP_THREADS // WARP_THREADS))
    last = e.config.threads // WARPGROUP_THREADS - 1
    takes = isinstance(op, g.TakeTurn)
    following = e.apply("sub", 1, own) if last == 1 else e.select(e.apply("eq", own, last), e.int32(0), e.add(own, 1))
    instruction = t.Barrier(e.add(own if takes else following, FIRST_TURN_BARRIER), 2 * WARPGROUP_THREADS, wait=takes)
    if applies := e.all(None if op.only is None else e.apply("eq", own, op.only), e.optional(op.when)):
        e.if_(applies, lambda: e.emit(instruction))
    else:
        e.emit(instruction)


@rules(ops.GridBarrier)
def grid_barrier(e: Emitter, op: ops.GridBarrier) -> None:
    e.emit(t.GridSync())


@rules(ops.AwaitGrid, ops.LaunchDependents)
def grid_dependency(e: Emitter, op: ops.AwaitGrid | ops.LaunchDependents) -> None:
    e.emit(t.GridDependency("wait" if isinstance(op, ops.AwaitGrid) else "launch_dependents"))
