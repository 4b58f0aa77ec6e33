"""Proves that pipelines and asynchronous matmuls are used by their protocol, on every path.

- The producer acquires a pipeline's stages under the same control flow as the consumer waits for them.
- Whoever gets a stage hands it on exactly once, touches it only in between, and never holds all while asking for more.
- A stage is released only after the wgmmas that read it have been waited for.
- Nothing reads an accumulator, or overwrites an operand, while its wgmma is in flight.

The proof is an induction over the structure: each branch and each iteration must leave things as it found them, apart
from the stages and accumulators that a loop carries.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tilewright.gpu.analysis.matmuls import is_wgmma, memory_read_by
from tilewright.gpu.analysis.operand_buffers import share_memory
from tilewright.gpu.analysis.program import origin
from tilewright.gpu.analysis.working_blocks import working_block
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import STAGE, InFlight, Memory, Shared, is_tile, memory_layout_of
from tilewright.gpu.verify.faults import require
from tilewright.ir.arith import Constant, Elementwise
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import deciders
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops

# ---- Both ends keep in step


def check_in_step(module: Module) -> None:
    if not module.pipelines:
        return
    numbers = _number_values(module.body)
    for pipeline in module.pipelines:
        ends = [
            [found for each in module.partitions if (found := _skeleton(each.body, kind, pipeline.result, numbers))]
            for kind in ((g.Send, g.Receive) if isinstance(pipeline, g.Channel) else (g.Acquire, g.Wait))
        ]
        require(list(map(len, ends)) == [1, 1], pipeline, "one partition must fill it, and one read it")
        require(ends[0] == ends[1], pipeline, "its producer and its consumer do not go through its stages in step")


def _number_values(body: Block) -> dict[Value, int]:
    """The same number for values that are computed in the same way. What control flow hands on is not told apart."""
    numbers: dict[Value, int] = {arg: hash(("slot", i)) for i, arg in enumerate(body.args)}
    in_stages = {op.tile: op.slot for op in body.walk() if isinstance(op, g.SharedStore)}
    in_stages |= {op.result: op.source for op in body.walk() if isinstance(op, g.SharedLoad)}
    forwarded = {
        value: hash(slot.op.holder.pipe)
        for value, slot in in_stages.items()
        if value.size == 1 and isinstance(slot.op, g.Slot)
    }
    for op in body.walk():
        if isinstance(op, g.Send | g.Receive):
            messages = (op.number,) if isinstance(op, g.Send) else op.results
            forwarded |= {number: hash(op.pipe) for number in messages if number}
    for op in body.walk():
        operands = tuple(numbers.get(each, 0) for each in op.operands() if not isinstance(each.type, Memory))
        if isinstance(op, g.ConvertLayout):
            numbers[op.result] = operands[0]
        elif not isinstance(op, If | For | Loop | g.WgmmaWait):
            detail = (
                repr(op.attributes()) if isinstance(op, Constant | Elementwise | ops.BlockId | ops.NumBlocks) else ""
            )
            numbers.update((result, hash((op.mnemonic, detail, operands, i))) for i, result in enumerate(op.results))
        numbers.update((result, forwarded[result]) for result in op.results if result in forwarded)
    return numbers


def _skeleton(block: Block, kind: type[g.OnPipe], pipe: Value, numbers: dict[Value, int]) -> tuple[Hashable, ...]:
    """The operations of one `kind` on a pipe, within the control flow that leads to them."""
    found: list[Hashable] = []
    for op in block.ops:
        inner = tuple(_skeleton(region, kind, pipe, numbers) for region in op.regions())
        if isinstance(op, kind) and op.pipe is pipe:
            found.append("stage")
        elif any(inner) and _only_skips_an_empty_loop(op):
            found += inner[0]
        elif any(inner):
            conditions = deciders(op) if isinstance(op, If | For | Loop) else ()
            found.append((op.mnemonic, tuple(numbers.get(value, 0) for value in conditions), inner))
    return tuple(found)


def _only_skips_an_empty_loop(op: Op) -> bool:
    """Whether `op` is the guard that `schedule_waits` puts around a loop."""
    if not isinstance(op, If) or not isinstance(test := op.condition.op, Elementwise):
        return False
    controls = [
        inner for inner in op.then.ops + op.otherwise.ops if inner.regions() or isinstance(inner, g.Wait | g.Acquire)
    ]
    loop = controls[0] if len(controls) == 1 and controls[0] in op.then.ops else None
    carries_in_flight = isinstance(loop, For) and any(isinstance(each.type, InFlight) for each in loop.carried)
    return carries_in_flight and isinstance(loop, For) and (test.function, test.args) == ("lt", (loop.start, loop.stop))


# ---- Stages and accumulators


def check_stages(module: Module) -> None:
    for partition in module.partitions:
        Checker(module, held={}).run(partition.body)


@dataclass(eq=False)
class Group:
    """Wgmmas in flight: their accumulators, and the stages and staged operands that they read."""

    accumulators: set[Value]
    reads: set[Value]
    overwritten: list[g.ToShared] = field(default_factory=list)
    left: Value | None = None  # the tile whose registers a wgmma reads
    meanwhile: set[Value] = field(default_factory=set)  # what has been computed since the group was issued


class Checker:
    """Walks one block. The stages that are `held` at its start belong to the blocks around it."""

    def __init__(self, module: Module, held: dict[Value, Value | None]) -> None:
        self.module = module
        self.outer = set(held)
        self.held = dict(held)  # the pipe of each stage
        self.groups: list[Group] = []

    def run(self, block: Block) -> None:
        self._visit_all(block)
        last = block.ops[-1]
        require(not self.groups, last, "a wgmma is still in flight")
        require(self.held.keys() == self.outer, last, "a stage has not been handed on")
        require(not any(_is_linear(value) for value in last.operands()), last, "only a loop carries what is in use")

    def _visit_all(self, block: Block) -> None:
        for op in block.ops:
            if not isinstance(op, Yield):
                self._check_operands(op)
                self._visit(op)
                for group in self.groups:
                    group.meanwhile.update(op.results)

    def _check_operands(self, op: Op) -> None:
        for operand in op.operands():
            if isinstance(operand.type, Shared) and isinstance(slot := g.underlying(operand), g.Slot):
                require(slot.stage in self.held, op, "it touches a stage that has been handed on")
                is_shared = self.module.config.paired and not slot.holder.pipeline.for_epilogue
                is_ordered = not is_shared or isinstance(op, g.SharedView | g.Fill) or is_wgmma(op)
                require(is_ordered, op, "a release does not order a thread's loads before the other block's TMA")
            if isinstance(operand.type, InFlight):
                may_take_it = isinstance(op, g.WgmmaWait) or (isinstance(op, g.Wgmma) and operand is op.acc)
                require(may_take_it, op, "it reads an accumulator that is in flight")

    def _visit(self, op: Op) -> None:
        match op:
            case g.Acquire() | g.Wait():
                holding = sum(pipe is op.pipe for pipe in self.held.values())
                require(holding < op.pipeline.stages, op, "it waits for ever, since it holds every stage itself")
                is_stuck = isinstance(op, g.Acquire) and bool(self.held)
                require(not is_stuck, op, "the consumer may be waiting for an earlier stage, which is not committed")
                self.held[op.result] = op.pipe
            case g.Send() | g.Receive():
                is_filling = any(isinstance(stage.op, g.Acquire) for stage in self.held)
                require(not is_filling, op, "the consumer may be waiting for an earlier stage, which is not committed")
            case g.NoStage():
                self.held[op.result] = None
            case g.Commit() | g.Release():
                self._hand_on(op)
            case g.Wgmma():
                if op.acc and isinstance(op.acc.type, InFlight):
                    self._claim(op, op.acc, self.groups)
                self.groups.append(Group({op.result}, memory_read_by(op), left=origin(op.a) if is_tile(op.a) else None))
            case g.WgmmaWait():
                retired = len(self.groups) - op.pending
                require(retired > 0, op, "it retires nothing")
                for accumulator in filter(_is_linear, op.accumulators):
                    self._claim(op, accumulator, self.groups[:retired])
                del self.groups[:retired]
            case g.ToShared() if op.copies == 1:
                for group in self.groups:
                    is_read = any(share_memory(op.result, read) for read in group.reads)
                    require(not is_read, op, "a wgmma in flight still reads this memory")
                    group.overwritten.append(op)
            case If() | For() | Loop() | g.ForEachBlock():
                require(not self.groups, op, "a wgmma is in flight across it")
                if isinstance(op, For | Loop) and any(map(_is_linear, op.carried)):
                    return self._visit_overlapping(op)
                for region in op.regions():
                    Checker(self.module, self.held).run(region)

    def _hand_on(self, op: g.Commit | g.Release) -> None:
        require(op.stage in self.held and op.stage not in self.outer, op, "the stage is not this block's to hand on")
        require(self.held.pop(op.stage) in (op.pipe, None), op, "the stage is of another pipe")
        require(
            not any(op.stage in group.reads for group in self.groups), op, "a wgmma in flight still reads the stage"
        )
        source = op.stage.op
        require(isinstance(op, g.Commit) == isinstance(source, g.Acquire), op, "it is the other end's operation")
        if isinstance(source, g.Acquire):
            loads = (each for each in self.module.body.walk() if isinstance(each, g.TmaLoad))
            slots = [each.slot for each in loads if op.stage in each.slot.op.operands()]  # type: ignore[union-attr]
            brought = sum(memory_layout_of(slot).bytes for slot in slots)
            require(source.bytes == brought, source, f"TMA brings {brought} bytes")

    def _claim(self, op: Op, accumulator: Value, groups: list[Group]) -> None:
        owner = next((group for group in groups if accumulator in group.accumulators), None)
        require(owner, op, "an accumulator is still in flight after it, or was taken before")
        if owner:
            owner.accumulators.remove(accumulator)

    def _visit_overlapping(self, loop: For | Loop) -> None:
        """The working block starts with one group in flight, which reads the carried stages, and must end the same way.

        The rest of the loop touches no tile and no pipeline, and must hand both on as they are.
        """
        work, updated = working_block(loop), []
        for old, yielded in zip(loop.carried, loop.updated):
            new = work.update_of(old)
            require(new or not _is_linear(old), loop, "an iteration that skips its work must hand on what is in use")
            updated.append(new or yielded)
        positions = [i for i, value in enumerate(loop.carried) if value.type == STAGE]
        pipes = [getattr(updated[i].op, "pipe", None) for i in positions]
        for i in positions:
            require(loop.initial[i] in self.held.keys() - self.outer, loop, "it takes a stage that is not held")
            del self.held[loop.initial[i]]

        def arrive(checker: Checker, values: tuple[Value, ...]) -> Group:
            stages = [values[i] for i in positions]
            checker.held.update(zip(stages, pipes))
            checker.groups.append(Group({each for each in values if isinstance(each.type, InFlight)}, set(stages)))
            return checker.groups[-1]

        body, last = Checker(self.module, self.held), work.block.ops[-1]
        previous = arrive(body, loop.carried)
        body._visit_all(work.block)
        require(previous not in body.groups, last, "the iteration before has not been waited for")
        handed_on = [updated[i] for i in positions]
        require(sorted(map(id, body.held.keys() - body.outer)) == sorted(map(id, handed_on)), last, "a stage is lost")
        for new, old in zip(updated, loop.carried):
            if isinstance(new.type, InFlight):
                require(isinstance(old.type, InFlight), last, "it hands on an accumulator in flight as a readable one")
                body._claim(last, new, body.groups)
        is_early = any(group.left in previous.meanwhile for group in body.groups)
        require(not is_early, last, "a left operand is written while the iteration before may still read its registers")
        still_read = {memory for group in body.groups for memory in group.reads}
        for store in previous.overwritten:
            is_read = any(share_memory(store.result, read) for read in still_read)
            require(not is_read, store, "the iteration before may still be reading this memory")
        arrive(self, loop.results).reads |= still_read & self.held.keys()


def _is_linear(value: Value) -> bool:
    """Whether `value` must be used exactly once."""
    return value.type == STAGE or isinstance(value.type, InFlight)
