"""Which loads a producer can run ahead of the computation, and which of them share a stage or a pipeline."""

from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from tilewright.core.dtypes import float32, tfloat32
from tilewright.core.modes import MemoryOrder, RoundingMode
from tilewright.gpu.analysis import tma
from tilewright.gpu.analysis.epilogues import epilogue_loads
from tilewright.gpu.analysis.handshakes import Handshakes, Producer
from tilewright.gpu.analysis.held_operands import held_operands
from tilewright.gpu.analysis.matmuls import feeds_matmul, is_part_of_operand, layout_in_memory
from tilewright.gpu.analysis.program import Program, origin, releases
from tilewright.gpu.analysis.work_queues import early_atomics
from tilewright.gpu.config import FED_STAGES
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.options import Context
from tilewright.ir.arith import Cast
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout import linear
from tilewright.layout.mma import CORE_ROWS
from tilewright.layout.shared import BANK_ROW, CHUNK, WORD, SharedLayout, aligned
from tilewright.tile import ops
from tilewright.tile.aliasing import writes
from tilewright.tile.foreign import PerBlock

PRODUCER_WARPS = 4  # a warpgroup, since only whole ones can give up registers
BARRIER_BYTES = 8
SMALLEST_LOAD = 256
"""Bytes. Less is two requests to L2, which a stage's two barriers would cost more than."""
SMALLEST_ROW = 32
"""Bytes: a sector. A row joins the stage of an operand, so it costs no barrier."""
WARP_ROWS = 16
"""Of an accumulator, in each instruction."""
EPILOGUE_RESERVE = 17 * 1024
"""Bytes that an epilogue's tiles leave free: a box for each of eight warps to store from, and the barriers."""
LIKE_SIZE = 2
"""The largest ratio of two tiles that take turns in the same stages. The smaller then fills at least half a stage."""


@dataclass(frozen=True, eq=False)
class AsyncLoad:
    """A load whose tile arrives in shared memory, or an atomic whose old value does."""

    op: g.Load | g.Atomic
    route: Route
    layout: SharedLayout
    rounding: Cast | None = None  # to tfloat32, which TMA does on the way

    @property
    def tile(self) -> Value:
        """What the rest of the program sees of it."""
        return (self.rounding or self.op).result

    @property
    def tile_layout(self) -> SharedLayout:
        """How that lies, which differs from `layout` if it is permuted before it is rounded."""
        seen = self.rounding.source if self.rounding else self.op.result
        return layout_in_memory(seen, {self.op.result: self.layout}) or self.layout


@dataclass(eq=False)
class StageGroup:
    """Loads that share a stage and its barriers. They must have landed before `first`, and are read until `last`."""

    block: Block
    first: Op
    last: Op
    loads: list[AsyncLoad] = field(default_factory=list)
    in_epilogue: bool = False

    @property
    def bytes(self) -> int:
        return sum(aligned(load.layout.bytes) for load in self.loads)

    @property
    def routes(self) -> tuple[Route, ...]:
        return tuple(route for route in Route if any(load.route is route for load in self.loads))


@dataclass(frozen=True)
class Plan:
    """What the producer loads, and what it and the consumer must tell each other for that."""

    groups: list[StageGroup] = field(default_factory=list)
    handshakes: Handshakes = field(default_factory=Handshakes)


def plan(program: Program, context: Context, side_tiles: bool) -> Plan:
    """The loads that are worth running ahead and can be, in groups. The report says why others cannot.

    Those are the operands of matmuls, and the side inputs of their loops, such as scales and biases: rows always, and
    tiles of several rows if there is room for `side_tiles`. So are the tiles of their epilogues, if there is room left.
    """
    side_inputs = [op for op in program.all(g.Load) if _is_side_input(program, context, op)]
    rows = [op for op in side_inputs if tma.is_row(op) and context.allows("pipelined_rows", op)]
    tiles = [op for op in side_inputs if side_tiles and not tma.is_row(op) and context.allows("pipelined_tiles", op)]
    candidates = [op for op in program.all(g.Load) if op in tiles or _is_operand(program, op)] + rows
    held = held_operands(program, context, candidates)
    candidates = [op for op in candidates if op not in held]
    if not candidates:
        return Plan()
    if reason := context.obstacle("pipeline") or _kernel_obstacle(program):
        for op in candidates:
            context.explain(op, f"not pipelined: {reason}")
        return Plan()

    atomics = early_atomics(program, context, candidates)
    producer = Producer(program, set(candidates), atomics)
    if any(not producer.unknown.isdisjoint([*op.operands(), *program.controls(op)]) for op in atomics):
        atomics, producer = [], Producer(program, set(candidates), [])
    needs = {op: producer.handshakes(op) for op in candidates}
    common = [producer.handshakes(op) or Handshakes() for op in (*atomics, *program.all(ops.AwaitGrid))]

    loads: dict[AsyncLoad, Handshakes] = {}
    for op, needed in needs.items():
        if reason := _load_obstacle(producer, context, op, needs, common):
            context.explain(op, f"not pipelined: {reason}")
        elif needed and (load := _as_row(op) if op in rows else _as_operand(program, context, op)):
            loads[load] = needed
    if not loads:
        return Plan()

    handshakes = reduce(or_, [*loads.values(), *common])
    groups: list[StageGroup] = []
    for load in loads:
        _join(program, groups, load, handshakes, is_row=load.op in rows)
    for group in groups:
        group.loads.sort(key=lambda load: program.ops.index(load.op))
    groups += [StageGroup(program.blocks[op], op, op, [_as_number(op)]) for op in atomics]
    late = epilogue_loads(program, context, producer, {load.tile for load in loads})
    groups += _epilogue_groups(program, context, late, Plan(groups, handshakes))
    return Plan(sorted(groups, key=lambda group: program.ops.index(group.first)), handshakes)


def _epilogue_groups(program: Program, context: Context, loads: list[g.Load], rest: Plan) -> list[StageGroup]:
    """For as many of the `loads` as leave the loops the stages that keep them fed. Rows alone are not worth a stage."""
    if all(map(tma.is_row, loads)) or not context.allows("epilogue_loads", loads[-1]):
        return []
    deepest = max(program.loop_depth(group.first) for group in rest.groups)
    room = context.shared_bytes - EPILOGUE_RESERVE - _partial_results_bytes(program)
    for users in pipelines(program, rest.groups, shared_stages=False):
        room -= stage_bytes(users) * (FED_STAGES if program.loop_depth(users[0].first) == deepest else 1)

    groups: list[StageGroup] = []
    for op in loads:
        load = _as_row(op) if tma.is_row(op) else AsyncLoad(op, Route.TMA, _landing_layout(program, op))
        if aligned(load.layout.bytes) > room:
            context.explain(op, "not loaded ahead of the epilogue: it would leave the operands too few stages")
        else:
            room -= aligned(load.layout.bytes)
            _join(program, groups, load, rest.handshakes, is_row=True)
    for group in groups:
        group.loads.sort(key=lambda load: program.ops.index(load.op))
        group.in_epilogue = True
    return [] if all(tma.is_row(load.op) for group in groups for load in group.loads) else groups


def _partial_results_bytes(program: Program) -> int:
    """Of the largest reduction down the columns of a matmul's result, for which each warp leaves a row in scratch."""
    products = program.downstream(op.result for op in program.all(ops.Mma))
    tiles = (op.sources[0] for op in program.all(ops.Reduce) if op.axis == 0)
    reduced = (tile for tile in tiles if tile in products and len(tile.shape) > 1)
    return max((tile.size // WARP_ROWS * tile.dtype.bytes for tile in reduced), default=0)


def chosen_plan(module: Module, context: Context) -> Plan:
    """The plan that `configure` has left. For a module that was read from text since, it is made again."""
    if not module.config.pipelined:
        return Plan()
    return context.plan or plan(Program(module), context, module.config.side_tiles)


def pipelines(program: Program, groups: list[StageGroup], shared_stages: bool) -> list[list[StageGroup]]:
    """The groups that use each pipeline.

    A loop carries on in the pipeline of an earlier loop, which the producer then fills without a gap. With
    `shared_stages`, groups of like size also take turns within an iteration.
    """

    def can_follow(group: StageGroup, earlier: StageGroup) -> bool:
        if group.routes != earlier.routes or group.in_epilogue or earlier.in_epilogue:
            return False
        if group.block is earlier.block:
            small, large = sorted((group.bytes, earlier.bytes))
            position = group.block.ops.index
            return shared_stages and large <= LIKE_SIZE * small and position(earlier.last) < position(group.first)
        is_nested = group.first in earlier.block.walk() or earlier.first in group.block.walk()
        return not is_nested and program.loop_depth(group.first) == program.loop_depth(earlier.first)

    found: list[list[StageGroup]] = []
    for group in groups:
        free = [users for users in found if all(can_follow(group, earlier) for earlier in users)]
        if free:
            min(free, key=lambda users: abs(stage_bytes(users) - group.bytes)).append(group)
        else:
            found.append([group])
    return found


def has_scalar_producer(program: Program, groups: list[StageGroup]) -> bool:
    """Whether the producer would hold no tile: it works out coordinates, and TMA does the rest."""
    loads = [load for group in groups for load in group.loads]
    needed = [load.op.at for load in loads]
    for op in (*(load.op for load in loads), *program.all(ops.AwaitGrid)):
        needed += program.controls(op)
    from_tiles = program.downstream(result for op in program.ops for result in op.results if is_tile(result))
    return from_tiles.isdisjoint(needed) and all(load.route is Route.TMA for load in loads)


def stage_bytes(users: list[StageGroup]) -> int:
    return max(group.bytes for group in users)


def _join(program: Program, groups: list[StageGroup], load: AsyncLoad, handshakes: Handshakes, is_row: bool) -> None:
    """Adds a load to the group that is needed at the same point. A row joins the group before it, and adds no wait."""
    block = program.blocks[load.op]
    position = block.ops.index
    read_at = [program.position(reader, block) for reader in program.readers(load.tile)]
    waiting = block.ops[position(load.op) : min(read_at)]
    first = next((op for op in waiting[1:] if _must_wait_for(program, op, load.op)), block.ops[min(read_at)])
    last = block.ops[max(read_at)]

    neighbours = [group for group in groups if group.block is block]
    earlier = [group for group in neighbours if position(group.first) <= position(first)]
    earlier.sort(key=lambda group: position(group.first))
    if is_row and earlier and not _has_stops_between(groups, handshakes, earlier[-1], load.op):
        group: StageGroup | None = earlier[-1]
    else:
        group = next((each for each in neighbours if each.first is first), None)
    if group is None:
        groups.append(group := StageGroup(block, first, last))
    group.last = max(group.last, last, key=position)
    group.loads.append(load)


def _must_wait_for(program: Program, op: Op, load: g.Access) -> bool:
    """Whether `op` releases or overwrites, so that `load` must have finished even if its tile is not needed yet."""
    accesses = (inner for inner in op.walk() if isinstance(inner, g.Access))
    return any(releases(each) or (writes(each) and program.aliasing.may_overlap(each, load)) for each in accesses)


def _has_stops_between(groups: list[StageGroup], handshakes: Handshakes, group: StageGroup, row: Op) -> bool:
    """Whether the producer may need the consumer on its way to the row, while the consumer already waits for that."""
    block = group.block.ops
    between = {inner for op in block[block.index(group.first) : block.index(row)] for inner in op.walk()}
    may_be_forwarded = any(isinstance(op, g.Atomic) and op.results for op in between)
    fills_others = any(other.first in between for other in groups if other is not group)
    return may_be_forwarded or fills_others or not between.isdisjoint(handshakes.places)


# ---- Which loads are worth it


def _is_large(op: g.Load) -> bool:
    return op.result.size * op.result.dtype.bytes >= SMALLEST_LOAD


def _is_operand(program: Program, op: g.Load) -> bool:
    return _is_large(op) and feeds_matmul(program, op.result)


def _is_side_input(program: Program, context: Context, op: g.Load) -> bool:
    """Whether each iteration of a matmul loop would wait for this load, which is no operand and suits TMA.

    Integers may be indices, which the producer must load for itself. They count only as part of an operand, as zero
    points are.
    """
    loop = program.loop_around(op)
    if loop is None or op.fill is not None or not (op.result.dtype.is_float or is_part_of_operand(program, op.result)):
        return False
    if not any(program.loop_around(each) is loop for each in program.all(ops.Mma)) or _is_operand(program, op):
        return False
    if tma.obstacle(program, context, op, swizzled=False):
        return False
    if tma.is_row(op):
        return op.result.size * op.result.dtype.bytes >= SMALLEST_ROW
    return _is_large(op) and tma.obstacle(program, context, op) is None


def is_side_tile(program: Program, context: Context, op: g.Load) -> bool:
    return _is_side_input(program, context, op) and not tma.is_row(op)


# ---- Which loads may run early


def _kernel_obstacle(program: Program) -> str | None:
    if program.has(PerBlock, ops.GridBarrier):
        return "per-thread code and grid barriers need the whole block"
    return None


def _load_obstacle(
    producer: Producer, context: Context, op: g.Load, needs: dict[g.Load, Handshakes | None], common: list[Handshakes]
) -> str | None:
    """`needs` has the handshakes of each load that is worth it, and `common` those that any producer would need."""
    program, needed = producer.program, needs[op]
    if op.order is not MemoryOrder.WEAK:
        return "the access is ordered"
    if needed is None:
        return "its indices are a tile that is computed, or that comes from memory which may change"
    if any(each.places for each in (needed, *common)) and (reason := context.obstacle("handshakes")):
        return f"it needs a handshake with the producer, but {reason}"

    loop = program.loop_around(op)
    overwriting = (each for each in producer.must_follow(op) if writes(each) and program.aliasing.may_overlap(each, op))
    if loop and any(program.loop_around(each) is loop for each in overwriting):
        return "its own loop may write the same memory"
    if any(_holds_up_others(program, stopped, needs) for stopped in _stopped_loops(program, needed)):
        return "it depends on what each iteration computes, and waiting for that would hold up the other operands"
    return None


def _holds_up_others(program: Program, loop: Op, needs: dict[g.Load, Handshakes | None]) -> bool:
    """Whether `loop` is an innermost one, with an operand that could be loaded iterations ahead."""
    inside = {op: needed for op, needed in needs.items() if loop in program.loops_around(op)}
    free = (op for op, needed in inside.items() if needed and loop not in _stopped_loops(program, needed))
    return all(program.loop_around(op) is loop for op in inside) and any(_is_operand(program, op) for op in free)


def _stopped_loops(program: Program, handshakes: Handshakes) -> set[Op]:
    """The loops in each iteration of which the producer would wait for the consumer."""
    return {loop for op in handshakes.stops if (loop := program.loop_around(op))}


# ---- How they travel


def _as_row(op: g.Load) -> AsyncLoad:
    """In panels, as TMA's boxes are, but without a swizzle."""
    (columns, rows), element = tma.columns_and_rows(op.where), op.result.dtype.bytes
    panel = columns[: linear.log2(BANK_ROW // element)]
    return AsyncLoad(op, Route.TMA, SharedLayout.ordered(panel + rows + columns[len(panel) :], element))


def _landing_layout(program: Program, op: g.Load) -> SharedLayout:
    return tma.landing_layout(op.where, program.corners[op.result])


def _as_number(op: g.Atomic) -> AsyncLoad:
    return AsyncLoad(op, Route.THREADS, SharedLayout.ordered((), op.result.dtype.bytes))


def _as_operand(program: Program, context: Context, op: g.Load) -> AsyncLoad | None:
    reason = tma.obstacle(program, context, op) or (op.fill and "it pads only with zeros")
    if not reason:
        return AsyncLoad(op, Route.TMA, _landing_layout(program, op), _rounding(program, op.result))
    context.explain(op, f"no TMA: {reason}")
    if not program.loop_around(op):
        context.explain(op, "not pipelined: without TMA, only the loads of a loop gain by it")
        return None

    footprint, shape = op.where.footprint, op.result.shape
    columns = next(bits for bits in linear.axis_bits(shape) if footprint.order[0] in bits)
    layout = SharedLayout.panels(columns, linear.without(linear.index_bits(shape), columns), footprint.element)
    vector = copied_bits(op)
    can_copy = op.fill is None and footprint.element << len(vector) >= WORD and vector == columns[: len(vector)]
    if can_copy and (trimmed := _without_padding(program, op, columns)):
        layout = trimmed
    return AsyncLoad(op, Route.ASYNC_COPY if can_copy else Route.THREADS, layout)


def _without_padding(program: Program, op: g.Load, columns: linear.Bases) -> SharedLayout | None:
    """cp.async copies only real elements, so a tile of swizzled rows can lie as TMA would leave it."""
    where = op.where
    if not (isinstance(where, g.TileAt) and where.sides and where.footprint.rows):
        return None
    has_panels = where.footprint.element << len(columns) >= CHUNK and op.result.size >= CORE_ROWS << len(columns)
    if not has_panels or columns != tma.columns_and_rows(where)[0]:
        return None
    return tma.landing_layout(where, tuple(map(max, where.sides, program.corners[op.result])))


def copied_bits(op: g.Access) -> linear.Bases:
    """The index bits that one cp.async would cover: they lie in one row, and are all in bounds or all out."""
    footprint = op.where.footprint
    columns = next(bits for bits in linear.axis_bits(op.result.shape) if footprint.order[0] in bits)
    return footprint.order[: min(footprint.uniform, len(columns))]


def _rounding(program: Program, tile: Value) -> Cast | None:
    """The cast to tfloat32, if that is all that happens to a float32 tile."""
    reader, *others = program.readers(tile)
    if others or not isinstance(reader, Cast) or origin(reader.source) is not tile:
        return None
    is_rounding = tile.dtype is float32 and reader.result.dtype is tfloat32
    in_same_block = program.blocks[reader] is program.blocks[tile.op] if tile.op else False
    return reader if is_rounding and in_same_block and reader.rounding in (None, RoundingMode.RN) else None
