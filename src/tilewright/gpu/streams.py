"""Finding the loads that a producer can run ahead of the computation, and the code that it needs for them."""

import enum
from dataclasses import dataclass

from tilewright.core.dtypes import float32, tfloat32
from tilewright.core.modes import MemoryOrder, PaddingMode, RoundingMode
from tilewright.gpu.boxes import Boxes, obstacle
from tilewright.gpu.plan import Plan
from tilewright.gpu.survey import Reindexing, Survey
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.flow import deciders
from tilewright.ir.nodes import Block, Effect, Op, Value, operation
from tilewright.ir.passes import remove_dead
from tilewright.layout import linear
from tilewright.layout.shared import SharedLayout
from tilewright.tile import ops
from tilewright.tile.foreign import PerBlock, PerElement
from tilewright.tile.function import Function

SMALLEST_STREAM = 256  # bytes


class Route(enum.Enum):
    TMA = "TMA"
    COPY = "cp.async"
    REGISTERS = "ordinary loads"


@dataclass(frozen=True, eq=False)
class Stream:
    """A load whose tile arrives in shared memory."""

    op: ops.Load | ops.Gather
    route: Route
    layout: SharedLayout
    rounding: Cast | None = None  # to tfloat32, which TMA does on the way
    width: int = 0  # the index bits that one cp.async covers


@dataclass(eq=False)
class Ring:
    """Streams of one block of code that are first read by the same operation, and so share their barriers."""

    block: Block
    first: Op
    last: Op
    streams: list[Stream]

    def offset(self, stream: Stream | None = None) -> int:
        """Where a stream lies within a stage; without one, the size of a stage."""
        earlier = self.streams[: self.streams.index(stream) if stream else None]
        return sum(-(-each.layout.bytes // 1024) * 1024 for each in earlier)

    def uses(self, route: Route) -> bool:
        return any(stream.route is route for stream in self.streams)


@operation("send", Effect.OTHER)
class Send(Op):
    """In the producer's function, puts a loaded tile into a ring."""

    tile: Value
    ring: int
    stream: int


def find_rings(survey: Survey, plan: Plan) -> list[Ring]:
    rows = {op for op in survey.ops if plan.allows("row_streams") and _is_repeated_row(survey, plan, op)}
    loads = (op for op in survey.ops if isinstance(op, ops.Load | ops.Gather))
    candidates = [op for op in loads if op in rows or _feeds_product(survey, op.result)]
    if not candidates:
        plan.explain(None, "no TMA loads, pipeline or warp specialisation: no large load feeds a matrix product")
        return []
    if not plan.target.has_async_copy or not plan.allows("pipeline"):
        lack = "it is switched off" if plan.target.has_async_copy else f"{plan.target.name} has no asynchronous copies"
        plan.explain(candidates[0], f"not pipelined: {lack}")
        return []
    if survey.has(PerBlock) or survey.has(ops.GridBarrier):
        plan.explain(candidates[0], "not pipelined: per-thread code and grid barriers need the whole block")
        return []
    unknown = survey.downstream(
        {result for op in survey.ops if op in rows or not _is_foreseeable(survey, op) for result in op.results}
    )
    rings: dict[Op, Ring] = {}
    ring: Ring | None = None
    for op in candidates:
        if not _is_frozen(survey, op):
            plan.explain(op, "not pipelined: the memory may change while the kernel runs")
        elif not unknown.isdisjoint(_inputs(survey, op)):
            plan.explain(op, "not pipelined: where or whether it loads depends on computed tiles or changing memory")
        elif stream := _row_stream(op) if op in rows else _stream(survey, plan, op):
            block = survey.blocks[op]
            readers = survey.readers(op.result) | (survey.readers(stream.rounding.result) if stream.rounding else set())
            order = [
                other for other in block.ops if other is not stream.rounding and not readers.isdisjoint(other.walk())
            ]
            waiting = block.ops[block.ops.index(op) : block.ops.index(order[0])]
            if any(survey.releases(inner) for other in waiting for inner in other.walk()):
                plan.explain(op, "not pipelined: it must finish before a release that precedes its first use")
                continue
            # A row shares the barriers of the load before it, and so adds no wait.
            if not (op in rows and ring and ring.first in block.ops[: block.ops.index(order[0])]):
                ring = rings.setdefault(order[0], Ring(block, order[0], order[-1], []))
            ring.last = max(ring.last, order[-1], key=block.ops.index)
            ring.streams.append(stream)
    return list(rings.values())


def _is_repeated_row(survey: Survey, plan: Plan, op: Op) -> bool:
    """Whether each trip of a loop waits for one row, which it repeats across a product's operand."""
    if not isinstance(op, ops.Load) or not survey.in_loop(op) or not op.result.dtype.is_float:
        return False
    if op.padding not in (PaddingMode.ZERO, PaddingMode.UNDETERMINED) or obstacle(plan, survey, op, swizzled=False):
        return False
    is_row = op.result.size == 1 << len(Boxes.of(op).bits[0])
    return is_row and _feeds_product(survey, op.result, growing=True)


def _row_stream(op: ops.Load | ops.Gather) -> Stream:
    return Stream(op, Route.TMA, SharedLayout.ordered(linear.index_bits(op.result.shape), op.result.dtype.bytes))


def load_late(survey: Survey) -> Survey:
    """Moves each load that could be a stream down to its first reader, in place, so that fewer are held at once."""
    for op in survey.ops:
        if isinstance(op, ops.Load | ops.Gather) and _feeds_product(survey, op.result) and _is_frozen(survey, op):
            block, readers = survey.blocks[op], survey.readers(op.result)
            moved: list[Op] = [op]
            start, staying, values = block.ops.index(op), [], {op.result}
            for other in block.ops[start + 1 : -1]:
                if any(inner in readers or inner.effect not in (Effect.NONE, Effect.READ) for inner in other.walk()):
                    break
                if values.isdisjoint(operand for inner in other.walk() for operand in inner.operands()):
                    staying.append(other)
                else:  # a reshaped or broadcast form of the tile
                    moved.append(other)
                    values.update(other.results)
            block.ops[start : start + len(moved) + len(staying)] = staying + moved
    return Survey(survey.function)


def _feeds_product(survey: Survey, tile: Value, growing: bool = False) -> bool:
    """Whether `tile` reaches a product's left or right operand by elementwise steps: with a broadcast, or without."""
    pending, seen = [tile], {tile}
    steps = (Reindexing | Cast | Bitcast | Elementwise | Select, *[ops.Broadcast] * growing)
    while pending:
        value = pending.pop()
        for op in survey.users.get(value, ()):
            if isinstance(op, ops.Mma) and value in (op.a, op.b):
                return tile.size * tile.dtype.bytes >= SMALLEST_STREAM and growing == (value.size > tile.size)
            if isinstance(op, steps) and op.result not in seen:
                seen.add(op.result)
                pending.append(op.result)
    return False


def _is_frozen(survey: Survey, op: ops.Access) -> bool:
    """Whether a load gives the same whenever it runs."""
    outermost = [op, *survey.enclosing(op)][-1]
    earlier = survey.ops[: survey.ops.index(outermost)] + list(outermost.walk())
    steady = not any(map(survey.acquires, earlier))
    return steady and op.order is MemoryOrder.WEAK and survey.aliasing.is_read_only(op)


def _is_foreseeable(survey: Survey, op: Op) -> bool:
    """Whether the producer can repeat an operation, given its operands."""
    if isinstance(op, ops.Load | ops.Gather):
        return _is_frozen(survey, op) and op.result.size <= 1024 and not _feeds_product(survey, op.result)
    return op.pure if isinstance(op, PerElement) else not isinstance(op, ops.Atomic | ops.Mma)


def _stream(survey: Survey, plan: Plan, op: ops.Load | ops.Gather) -> Stream | None:
    footprint, tile = survey.footprints[op], op.result
    if isinstance(op, ops.Load):
        zero = op.padding in (PaddingMode.ZERO, PaddingMode.UNDETERMINED)
        reason = obstacle(plan, survey, op) if zero else "it pads only with zeros"
    else:
        zero, reason = repr(constant_of(op.fill)) in ("0", "0.0"), "it cannot gather"
    if reason is None:
        assert isinstance(op, ops.Load)
        boxes = Boxes.of(op)
        rows = boxes.rows + linear.without(linear.index_bits(tile.shape), boxes.bits[0] + boxes.rows)
        return Stream(
            op, Route.TMA, SharedLayout.panels(boxes.bits[0], rows, tile.dtype.bytes), _rounding(survey, tile)
        )

    plan.explain(op, f"no TMA: {reason}")
    if not survey.in_loop(op):
        return None
    inner = next(bits for bits in linear.axis_bits(tile.shape) if footprint.order[0] in bits)
    layout = SharedLayout.panels(inner, linear.without(linear.index_bits(tile.shape), inner), tile.dtype.bytes)
    width = min(footprint.uniform, len(inner))
    copies = zero and footprint.order[:width] == inner[:width] and tile.dtype.bytes << width >= 4
    return Stream(op, Route.COPY if copies else Route.REGISTERS, layout, width=width)


def _rounding(survey: Survey, tile: Value) -> Cast | None:
    """The cast to tfloat32 that is all that happens to a float32 tile."""
    (reader, *others) = survey.readers(tile)
    if others or not isinstance(reader, Cast) or reader.rounding not in (None, RoundingMode.RN):
        return None
    return reader if tile.dtype is float32 and reader.result.dtype is tfloat32 else None


def producer_function(function: Function, rings: list[Ring]) -> Function:
    """The function that computes nothing but where the streams load, and sends them."""
    mapping: dict[Value, Value] = {}
    twin = Function(function.name, function.parameters, function.body.clone(mapping), function.hints, function.loc)
    sends = {
        mapping[stream.op.result].op: Send(mapping[stream.op.result], i, j)
        for i, ring in enumerate(rings)
        for j, stream in enumerate(ring.streams)
    }

    # A `while` loop is never dead code, so those that no send needs are found here.
    survey = Survey(twin)
    needed = {v for op in sends if op for v in _inputs(survey, op)}
    idle = {
        op
        for op in survey.ops
        if isinstance(op, Loop)
        and sends.keys().isdisjoint(op.walk())
        and needed.isdisjoint(survey.downstream(set(op.results)))
    }

    def prune(block: Block) -> None:
        kept: list[Op] = []
        for op in block.ops:
            if op not in idle and (isinstance(op, ops.AwaitGrid | Loop) or op.effect in (Effect.NONE, Effect.READ)):
                kept.append(op)
                for region in op.regions():
                    prune(region)
            if op in sends:
                sends[op].loc = op.loc
                kept.append(sends[op])
        block.ops = kept

    prune(twin.body)
    remove_dead(twin.body)
    return twin


def _inputs(survey: Survey, op: Op) -> list[Value]:
    """What decides whether and where a load happens."""
    controls = (outer for outer in survey.enclosing(op) if isinstance(outer, If | For | Loop))
    return [*op.operands(), *(value for outer in controls for value in deciders(outer))]
