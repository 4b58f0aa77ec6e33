"""Makes wgmma asynchronous, and waits for each as late as possible.

A wait comes only when something reads an accumulator, or needs memory that a wgmma reads. Groups finish in order, so
a wait retires the oldest. The release of a stage is deferred until the last group that reads it has been retired.

An accumulator that only the next iteration needs stays in flight into it, and the loop then carries the stage too:

    for ... (%acc: in_flight, %held: stage) {
      %full = g.wait %pipe
      %next = g.wgmma %a %b %acc
      g.wgmma_wait 1                  # the iteration before has finished
      g.release %pipe %held
      yield [%next, %full]
    }

The same goes for a `while` loop. If the wgmma lies under branches, their other arms hand both on as they are.
If its left operand is in registers, the wait comes before the last step that prepares the next one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.core.target import REGISTER_FILE, WARP_THREADS
from tilewright.gpu.analysis import matmuls, operand_buffers
from tilewright.gpu.analysis.operand_buffers import share_memory
from tilewright.gpu.analysis.operand_registers import LastStep, last_step
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.working_blocks import WorkingBlock, other_arm, working_block
from tilewright.gpu.config import FED_STAGES, Config
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import STAGE, InFlight, is_tile
from tilewright.gpu.options import Context
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Type
from tilewright.tile import ops


def schedule_waits(module: Module, context: Context) -> None:
    if not module.config.wgmma:
        return
    program = Program(module, module.partitions[0])
    matmul_ops = [op for op in program.all(g.Mma) if matmuls.is_wgmma(op)]
    overlapping = {
        op.result for op in matmul_ops if module.config.in_flight and matmuls.may_stay_in_flight(program, op)
    }
    _choose_buffers(program, module.config)
    unchained = {op for op in matmul_ops if is_tile(op.a) and not matmuls.is_chained(program, op)}
    for op in matmul_ops:
        if op.result in overlapping:
            if op not in unchained:
                context.explain(op, "stays in flight into the next iteration")
        elif (loop := program.loop_around(op)) and op not in working_block(loop).block.ops:
            context.explain(op, "waited for within its iteration: its loop also works on tiles outside its branch")
    for call in program.all(ops.Assert, ops.Print) if matmul_ops else ():
        context.explain(call, "ptxas waits for each wgmma by itself in a kernel that makes a call, as this does")
    last_steps = _last_steps(program, module, context, [op for op in matmul_ops if op in unchained])
    Scheduler(program.body, program.users, overlapping, unchained, last_steps).run()
    remove_dead(module.body)


def _last_steps(program: Program, module: Module, context: Context, unchained: list[g.Mma]) -> dict[g.Mma, LastStep]:
    """For the wgmmas that stay in flight although they read registers: at most the last of each loop."""
    found = {}
    for op in {program.blocks[op]: op for op in unchained}.values():
        if not (module.config.in_flight and matmuls.may_stay_in_flight(program, op)):
            continue
        step = last_step(program, op)
        if reason := _why_waited_for(module, op, step):
            context.explain(op, f"waited for within its iteration: {reason}")
        elif step and context.allows("late_operands", op):
            found[op] = step
            context.explain(op, "stays in flight while its next left operand is prepared")
    return found


def _why_waited_for(module: Module, op: g.Mma, step: LastStep | None) -> str | None:
    if step is None:
        return "the next left operand is loaded or moved straight into the registers that it reads"
    config, slot = module.config, g.underlying(op.b)
    threads = sum(partition.warps for partition in module.partitions) * WARP_THREADS * max(config.occupancy, 1)
    if config.registers + step.registers > (module.partitions[0].registers or REGISTER_FILE // threads):
        return "preparing the next left operand meanwhile would take too many registers"
    if not isinstance(slot, g.Slot) or slot.holder.pipeline.stages < FED_STAGES:
        return "its right operand has too few stages to hold one for longer"
    return None


def _choose_buffers(program: Program, config: Config) -> None:
    doubled = [op for op in program.all(g.ToShared) if config.in_flight and matmuls.needs_two_copies(program, op)]
    for number, writers in enumerate(operand_buffers.buffers(program, doubled, config.reused_buffers)):
        for op in writers:
            op.copies = 2 if op in doubled else 1
            op.buffer = number if len(writers) > 1 else None


@dataclass(eq=False)
class Group:
    """One commit group, or all that a loop's previous iteration left in flight."""

    accumulators: dict[Value, Value]
    """For each tile that will be readable after the wait, the value that stands for it until then."""
    reads: set[Value]
    """Stages, and the results of ToShared."""
    releases: list[g.Release] = field(default_factory=list)
    reads_registers: bool = False
    """Whether the next iteration would overwrite its left operand's registers without having waited for anything."""
    retired_by: Op | None = None


class Scheduler(Builder):
    """Rebuilds one block. Nothing is in flight at its start or end, unless it is the body of an overlapping loop."""

    def __init__(
        self,
        block: Block,
        users: dict[Value, list[Op]],
        overlapping: set[Value],
        unchained: set[g.Mma],
        last_steps: dict[g.Mma, LastStep],
    ) -> None:
        super().__init__(block)
        self.users, self.overlapping, self.unchained = users, overlapping, unchained
        self.last_steps = last_steps
        self.groups: list[Group] = []
        self.previous: Group | None = None  # what the iteration before has left in flight
        self.prepared: set[g.Mma] = set()  # those whose left operand was written after a wait for that

    def nested(self, block: Block) -> "Scheduler":
        return Scheduler(block, self.users, self.overlapping, self.unchained, self.last_steps)

    def run(self) -> None:
        last = self._all_but_the_yield()
        self.retire_through(lambda group: True)
        self.block.ops.append(last)

    def _all_but_the_yield(self) -> Yield:
        (*body, last), self.block.ops = self.block.ops, []
        for op in body:
            self.loc = op.loc
            self.visit(op)
        assert isinstance(last, Yield)
        return last

    def visit(self, op: Op) -> None:
        if matmuls.is_wgmma(op) and isinstance(op, g.Mma):
            return self.issue(op)
        if isinstance(op, g.Release):
            readers = [group for group in self.groups if op.stage in group.reads]
            return (readers[-1].releases if readers else self.block.ops).append(op)
        if isinstance(op, If | For | Loop | g.ForEachBlock):
            self.retire_through(lambda group: True)
            if isinstance(op, For | Loop) and not self.overlapping.isdisjoint(working_block(op).block.yielded):
                return self.overlap(working_block(op))
            for region in op.regions():
                self.nested(region).run()
        elif isinstance(op, g.Wait):  # If operands take turns, the stage may be one that this iteration still holds.
            self.retire_through(lambda group: any(release.pipe is op.pipe for release in group.releases))
            if self._is_busy_without_previous():
                self.retire(1)
        elif isinstance(op, g.ToShared) and op.copies == 1:
            self.retire_through(lambda group: any(share_memory(op.result, read) for read in group.reads))
        self.make_readable(*(operand for inner in op.walk() for operand in inner.operands()))
        for matmul, step in self.last_steps.items():
            if step.op is op and self.previous in self.groups:
                op.substitute({step.tile: self.retire(1, step.tile)[0]})
                self.prepared.add(matmul)
        self.block.ops.append(op)

    def _is_busy_without_previous(self) -> bool:
        """Whether this iteration has issued a wgmma that dwarfs those still to come, whose stages it now waits for.

        Waiting for the iteration before then leaves no gap, and gives its stages back sooner. On an H100, that takes
        a matmul of 128 x 256 with 16 more columns beside it from 631 to 699 TFLOP/s.
        """
        if self.previous is None or self.groups[:-1] != [self.previous] or not self.previous.accumulators:
            return False
        issued, to_come = (sum(tile.size for tile in group.accumulators) for group in reversed(self.groups))
        return issued >= matmuls.MINOR_SHARE * to_come and not self._is_read_by_threads(self.previous)

    def issue(self, op: g.Mma) -> None:
        self.make_readable(op.a, op.b)
        acc: Value | None = None
        if constant_of(op.acc) == 0:
            self.retire(len(self.groups) - 1)  # frees their registers, while the newest keeps the tensor cores busy
        elif len(self.users[op.acc]) > 1 or not (acc := self.claim(op.acc, _in_flight(op))):
            self.make_readable(acc := op.acc)
        (pending,) = self.emit(g.Wgmma(op.a, op.b, acc, op.tiling), _in_flight(op))
        pending.name = op.result.name
        reads_registers = op in self.unchained and op not in self.prepared
        self.groups.append(Group({op.result: pending}, matmuls.memory_read_by(op), reads_registers=reads_registers))

    def claim(self, tile: Value, wanted: Type | None = None) -> Value | None:
        """Takes over the registers of `tile`, if it is in flight as `wanted`, for the one operation that uses it."""
        for group in self.groups:
            if tile in group.accumulators and wanted in (None, group.accumulators[tile].type):
                return group.accumulators.pop(tile)
        return None

    def make_readable(self, *tiles: Value) -> None:
        self.retire_through(lambda group: not group.accumulators.keys().isdisjoint(tiles))

    def _is_read_by_threads(self, group: Group) -> bool:
        return any(not matmuls.is_wgmma(user) for tile in group.accumulators for user in self.users.get(tile, ()))

    def retire_through(self, is_needed: Callable[[Group], bool]) -> None:
        self.retire(max((i + 1 for i, group in enumerate(self.groups) if is_needed(group)), default=0))

    def retire(self, count: int, *passing: Value) -> Values:
        """Waits for the oldest groups. Gives the tiles that are `passing` through that wait, as they are after it."""
        if count <= 0:
            return passing
        if self.previous is self.groups[0] and self._is_read_by_threads(self.previous):
            count = len(self.groups)  # ptxas counts no groups across a loop's end, and would serialise every wgmma
        finished, self.groups = self.groups[:count], self.groups[count:]
        tiles = {tile: pending for group in finished for tile, pending in group.accumulators.items()}
        wait = g.WgmmaWait(len(self.groups), (*tiles.values(), *passing), stays=self._reduces_meanwhile())
        passed = self.emit(wait, *types_of(passing))
        wait.results = (*tiles, *passed)
        for tile in tiles:
            tile.op = wait
        for group in finished:
            group.retired_by = wait
            self.block.ops += group.releases
        return passed

    def _reduces_meanwhile(self) -> bool:
        """Whether a tile as large as the last wgmma's left operand has been reduced since that was issued."""
        largest = 0
        for op in reversed(self.block.ops):
            if isinstance(op, g.Wgmma | g.WgmmaWait):
                return isinstance(op, g.Wgmma) and is_tile(op.a) and largest >= op.a.size
            if isinstance(op, g.Reduce):
                largest = max(largest, op.sources[0].size)
        return False

    # ---- Loops that leave wgmmas in flight

    def overlap(self, work: WorkingBlock) -> None:
        loop, rest = work.loop, work.rest
        arriving: dict[Value, Value] = {}
        for old in loop.carried:
            if (new := work.update_of(old)) and new in self.overlapping and isinstance(new.op, g.Mma):
                arriving[old] = Value(_in_flight(new.op), name=old.name)
                self.users[old] = [user for user in self.users.get(old, ()) if user not in rest]
        deferred, held = self.nested(work.block)._overlap_body(arriving)
        _hand_on_through_branches(work, arriving, held)
        loop.body.args = (*(arriving.get(arg, arg) for arg in loop.body.args), *held)
        if isinstance(loop, Loop):
            return self._run_and_wait(loop, deferred)

        # ptxas serialises every wgmma if a path that skips the loop reaches the wait after it. So both are guarded.
        initial, results = loop.initial, loop.results
        inside = loop.define(*types_of(results)).results

        def repeat() -> Values:
            inner = self.nested(self.block)
            inner.loc = loop.loc
            inner._run_and_wait(loop, deferred)
            return inside

        self.if_(self.apply("lt", loop.start, loop.stop), repeat, lambda: initial)
        guard = self.block.ops[-1]
        guard.results = results
        for result in results:
            result.op = guard

    def _run_and_wait(self, loop: For | Loop, deferred: list[g.Release]) -> None:
        """The loop starts without stages. Its results that are now in flight become those of the wait after it."""
        loop.initial += tuple(self.emit(g.NoStage(), STAGE)[0] for _ in deferred)
        pairs = zip(loop.results, loop.carried)
        pending = {result: Value(own.type, loop) for result, own in pairs if isinstance(own.type, InFlight)}
        stages = tuple(Value(STAGE, loop) for _ in deferred)
        loop.results = (*(pending.get(result, result) for result in loop.results), *stages)
        self.block.ops.append(loop)
        self.groups.append(Group(pending, set(), [_released_instead(*pair) for pair in zip(deferred, stages)]))
        self.retire(1)

    def _overlap_body(self, arriving: dict[Value, Value]) -> tuple[list[g.Release], Values]:
        """Gives the releases that are left to the next iteration, and the names that their stages have there."""
        staged = {op.result for op in self.block.ops if isinstance(op, g.ToShared)}
        previous = self.previous = Group(dict(arriving), staged)
        self.groups.append(previous)

        last = self._all_but_the_yield()
        self.make_readable(*(value for value in last.values if value not in self.overlapping))
        self.retire_through(lambda group: group is previous or group.reads_registers)
        deferred = [release for group in self.groups for release in group.releases]
        last.values = (*(self.claim(value) or value for value in last.values), *(op.stage for op in deferred))
        self.block.ops.append(last)

        held = tuple(Value(STAGE, name="held") for _ in deferred)
        assert previous.retired_by is not None
        with after(self.block, previous.retired_by) as b:
            b.block.ops += [_released_instead(*pair) for pair in zip(deferred, held)]
        return deferred, held


def _hand_on_through_branches(work: WorkingBlock, arriving: dict[Value, Value], held: Values) -> None:
    """The working block yields accumulators in flight and stages. An iteration that skips it yields those it got."""
    outer = work.loop.body
    for branch, arm in work.branches:
        skipping = other_arm(branch, arm).ops[-1]
        for result, old in zip(branch.results, skipping.operands()):
            result.type = arriving.get(old, result).type
        skipping.substitute(arriving)
        stages = tuple(Value(STAGE, branch) for _ in held)
        branch.results += stages
        for last, more in (skipping, held), (outer.ops[-1], stages):
            assert isinstance(last, Yield)
            last.values += more
        outer = arm


def _in_flight(op: g.Mma) -> InFlight:
    tiling = op.tiling
    lengths = tuple(columns // 2 for columns in tiling.columns) if tiling.sides else ()
    layout, parts = tiling.layout("acc"), len(tiling.columns)
    return InFlight(op.result.dtype, op.result.shape, layout=layout, parts=parts, lengths=lengths)


def _released_instead(release: g.Release, stage: Value) -> g.Release:
    return release.clone({release.stage: stage})
