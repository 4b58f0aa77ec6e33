"""Has warpgroups take turns at the tensor cores, so that one does its arithmetic while another's matmuls run.

This is FlashAttention-3's ping-pong schedule, for any loop with arithmetic between two matmuls. A warpgroup holds the
turn while it issues wgmmas, from the last matmul of one iteration to the first of the next. It gives the turn up
before it waits for their results, and before anything else that could wait for another warpgroup.
"""

from tilewright.core.target import WARPGROUP_THREADS
from tilewright.gpu.analysis.hazards import has_barrier
from tilewright.gpu.analysis.matmuls import is_chained
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.working_blocks import working_block
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops


def pingpong(module: Module, context: Context) -> None:
    warpgroups = module.config.threads // WARPGROUP_THREADS
    if warpgroups < 2 or not module.pipelines:
        return
    program = Program(module, module.partitions[0])
    chained = [op for op in program.all(g.Wgmma) if is_chained(program, op)]
    loops: list[For | Loop] = []
    for op in chained:
        if (loop := program.loop_around(op)) is None or loop in loops:
            continue
        work = working_block(loop)
        if op not in work.block.ops or any(map(has_barrier, work.rest)):
            context.explain(op, "no turns at the tensor cores for it: its loop also works outside its branch")
        elif context.allows("pingpong", loop):
            loops.append(loop)
    for loop in loops:
        body = working_block(loop).block
        with before(program.blocks[loop], loop) as b:
            b.emit(g.TakeTurn())
        _pass_turns(body)
        with after(program.blocks[loop], loop) as b:
            b.emit(g.GiveTurn())
        context.explain(loop, "the warpgroups take turns at the tensor cores")

    if loops:  # The first warpgroup is given the turn at the start, and takes back the last one at the end.
        with before(program.body, program.body.ops[0]) as b:
            b.emit(g.GiveTurn(only=warpgroups - 1))
        with before(program.body, program.body.ops[-1]) as b:
            b.emit(g.TakeTurn(only=0))


def _pass_turns(body: Block) -> None:
    """An iteration starts and ends with the turn."""
    has_turn, original = True, list(body.ops)
    released: set[Value] = set()  # in this turn. The other warpgroups need theirs before those stages are refilled.
    for position, op in enumerate(original):
        wants_turn = isinstance(op, g.Wgmma | Yield)
        needs_the_others = isinstance(op, g.Wait) and op.pipe in released
        if has_turn != wants_turn and (wants_turn or needs_the_others or _blocks(op, original[position + 1 :])):
            with before(body, op) as b:
                b.emit(g.TakeTurn() if wants_turn else g.GiveTurn())
            has_turn, released = wants_turn, set()
        if isinstance(op, g.Release):
            released.add(op.pipe)


def _blocks(op: Op, following: list[Op]) -> bool:
    """Whether `op` may take long. A wait that only frees registers for the next wgmma does not.

    Nor does one after which the iteration only adds up. With a second turn in each iteration, all warpgroups would do
    their arithmetic at the same time. On an H100, attention in float8 then runs at 768 TFLOP/s, against 843.
    """
    if isinstance(op, g.WgmmaWait):
        if not op.pending and all(map(_only_adds_up, following)) and any(each.results for each in following):
            return False
        next_op = next(each for each in following if not isinstance(each, g.Release))
        return not (op.pending and isinstance(next_op, g.Wgmma))
    return has_barrier(op) or isinstance(op, If | For | Loop | g.Send | g.Receive | g.TakeTurn)


def _only_adds_up(op: Op) -> bool:
    if isinstance(op, Elementwise):
        return op.function in ("add", "mul", "fma")
    if isinstance(op, g.Release):  # The next iteration gets an only stage once the others have had their turn with it.
        return op.pipeline.stages > 1
    return isinstance(op, Yield | ops.Broadcast)
