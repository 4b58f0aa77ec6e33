"""Sends the loads that can run ahead through pipelines in shared memory.

Each such load becomes a producer's half and a consumer's half, side by side, which `partition_warps` then separates:

    %t = g.load %at        becomes        %empty = g.acquire %pipe              # the producer's half
                                          g.tma_load %at (g.slot %empty)
                                          g.commit %pipe %empty
                                          %full = g.wait %pipe                  # the consumer's half
                                          %t = g.shared_load (g.slot %full)

These are the channels of Tawa (Chen and others, 2025), over the full and empty barriers of CUTLASS's pipelines.
`release_stages` adds the releases once it is known who reads the stages last.

Each handshake becomes a `g.send` and a `g.receive` side by side, on one channel for each direction.
"""

from itertools import accumulate

from tilewright.gpu.analysis import pipelining, tma
from tilewright.gpu.analysis.handshakes import MESSAGE_BYTES
from tilewright.gpu.analysis.pipelining import AsyncLoad, Plan, StageGroup
from tilewright.gpu.analysis.program import Program, Reindexing
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.gpu.ir.editing import after, before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import PIPE, STAGE, Shared
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.types import Type
from tilewright.layout.shared import aligned
from tilewright.tile import ops


def pipeline_loads(module: Module, context: Context) -> None:
    if not module.config.pipelined:
        return
    program, declarations = Program(module), Builder(Block())
    plan = pipelining.chosen_plan(module, context)
    pipelines = pipelining.pipelines(program, plan.groups, module.config.shared_stages)
    declarations.loc = module.loc
    _signal_producer(program, context, plan, declarations)
    _wait_for_producer(program, context, plan, declarations)
    for users in pipelines:
        hints = [load.op.where.latency for group in users for load in group.loads]
        latency = max(filter(None, hints)) if all(hints) else None
        declarations.loc = users[0].loads[0].op.loc
        pipeline = g.Pipeline(pipelining.stage_bytes(users), users[0].routes, latency=latency)
        pipeline.for_epilogue = users[0].in_epilogue
        (pipe,) = declarations.emit(pipeline, PIPE)
        pipe.name = "pipe"
        for group in users:
            Stager(program, module, pipe, group).run()
    module.body.ops[:0] = declarations.block.ops


def _signal_producer(program: Program, context: Context, plan: Plan, declarations: Builder) -> None:
    """TMA uses another proxy than the accesses that it must follow, so those are fenced before the signal."""
    handshakes = plan.handshakes
    if not handshakes.stops:
        return
    (channel,) = declarations.emit(g.Channel(MESSAGE_BYTES, ()), PIPE)
    channel.name = "to_producer"
    has_tma = any(Route.TMA in group.routes for group in plan.groups)
    for op in filter(handshakes.stops.__contains__, program.ops):
        numbers = [result for result in op.results if result in handshakes.numbers]
        with after(program.blocks[op], op) as b:
            if has_tma and op in handshakes.signals:
                b.emit(g.GlobalProxyFence())
            for number in numbers:
                b.emit(g.Send(channel, number))
                b.emit(g.Receive(channel), number.type)
            if not numbers:
                b.emit(g.Send(channel))
                b.emit(g.Receive(channel))
        reason = "their addresses or their number depend on it" if numbers else "they must follow it"
        context.explain(op, f"the producer waits for this before its next loads: {reason}")


def _wait_for_producer(program: Program, context: Context, plan: Plan, declarations: Builder) -> None:
    if not plan.handshakes.waits:
        return
    (channel,) = declarations.emit(g.Channel(MESSAGE_BYTES, (), sender="producer"), PIPE)
    channel.name = "to_consumer"
    for op in filter(plan.handshakes.waits.__contains__, program.ops):
        with before(program.blocks[op], op) as b:
            b.emit(g.Send(channel))
            b.emit(g.Receive(channel))
        context.explain(op, "this release waits until the producer has loaded its indices too")


class Stager:
    """Rewrites the loads of one group."""

    def __init__(self, program: Program, module: Module, pipe: Value, group: StageGroup) -> None:
        self.program, self.pipe, self.group = program, pipe, group
        sizes = (aligned(load.layout.bytes) for load in group.loads)
        self.offsets = dict(zip(group.loads, accumulate(sizes, initial=0)))

    def run(self) -> None:
        """Loads move down to where the stage is first needed, with their reshapes. A row may come later than that."""
        group, block = self.group, self.group.block
        if isinstance(group.loads[0].op, g.Atomic):
            return self._forward(group.loads[0])
        for load in group.loads:
            self._round_on_the_way(load)
        early = [load for load in group.loads if block.ops.index(load.op) < block.ops.index(group.first)]
        moved = _take_out(block, [load.op for load in early], until=group.first)

        with before(block, group.first) as b:
            b.loc = group.loads[0].op.loc
            by_tma = sum(load.layout.bytes for load in group.loads if load.route is Route.TMA)
            (empty,) = b.emit(g.Acquire(self.pipe, by_tma), STAGE)
            for load in early:
                self._fill(b, load, empty)
            (full,) = b.emit(g.Wait(self.pipe), STAGE)
            for load in early:
                self._read(b, load, full)
            b.block.ops += moved
        empty.name, full.name = "empty", "full"
        for load in group.loads[len(early) :]:
            with instead_of(block, load.op) as b:
                self._fill(b, load, empty)
                self._read(b, load, full)

    def _forward(self, load: AsyncLoad) -> None:
        """The producer makes an atomic, and sends its old value through a stage."""
        atomic = load.op
        with after(self.group.block, atomic) as b:
            (empty,) = b.emit(g.Acquire(self.pipe), STAGE)
            sent = Value(atomic.result.type, atomic)
            b.emit(g.SharedStore(sent, self._slot(b, load, empty)))
            b.emit(g.Commit(self.pipe, empty))
            (full,) = b.emit(g.Wait(self.pipe), STAGE)
            (received,) = b.emit(g.SharedLoad(self._slot(b, load, full)), sent.type)
            b.block.ops.append(g.in_place_of(atomic, g.Forward(sent, received)))
        atomic.results, empty.name, full.name = (sent,), "empty", "full"

    def _slot(self, b: Builder, load: AsyncLoad, stage: Value) -> Value:
        b.loc, tile = load.op.loc, load.op.result
        return b.emit(g.Slot(stage, self.offsets[load]), Shared(tile.dtype, tile.shape, layout=load.layout))[0]

    def _fill(self, b: Builder, load: AsyncLoad, stage: Value) -> None:
        op, slot = load.op, self._slot(b, load, stage)
        assert isinstance(op, g.Load)
        if load.route is Route.TMA:
            box = tma.load_box(self.program, op.where, load.layout, slot.dtype, paired=False)
            # A residual is read once, and would push the operands out of L2. On an H100 the hint gains 2%.
            b.emit(g.TmaLoad(op.at, slot, box, evict_first=self.group.in_epilogue and not tma.is_row(op)))
        elif load.route is Route.ASYNC_COPY:
            b.emit(g.AsyncCopy(op.at, slot, pipelining.copied_bits(op)))
        else:
            (tile,) = b.emit(g.Load(op.at, op.fill), op.result.type)
            b.emit(g.SharedStore(tile, slot))
        if load is self.group.loads[-1]:
            b.emit(g.Commit(self.pipe, stage))

    def _read(self, b: Builder, load: AsyncLoad, stage: Value) -> None:
        slot = self._slot(b, load, stage)
        slot.name = load.op.result.name
        b.block.ops.append(g.in_place_of(load.op, g.SharedLoad(slot)))

    def _round_on_the_way(self, load: AsyncLoad) -> None:
        """The tile has the cast's type from the start, so the cast is left as a reshape that changes nothing."""
        if cast := load.rounding:
            value = cast.source
            while True:
                value.type = Type(cast.result.dtype, value.shape)
                if not isinstance(value.op, Reindexing):
                    break
                value = value.op.source
            with instead_of(self.group.block, cast) as b:
                b.block.ops.append(g.in_place_of(cast, ops.Reshape(cast.source)))


def _take_out(block: Block, loads: list[Op], until: Op) -> list[Op]:
    """Removes the loads, and what uses them before `until`. Gives those users in order."""
    end = block.ops.index(until)
    moving, users, staying = {op.result for op in loads}, [], []
    for op in block.ops[:end]:
        if any(operand in moving for inner in op.walk() for operand in inner.operands()):
            moving.update(op.results)
            users.append(op)
        elif op not in loads:
            staying.append(op)
    block.ops[:end] = staying
    return users
