"""Staggers two warpgroups at the end of a matmul loop, so that each one's epilogue runs beside the other's wgmmas.

Left alone, both finish a tile together, and the tensor cores idle until both have stored it. So the second warpgroup
stands aside for the last few iterations, whose stages have already landed:

    tensor cores       ... 0 1 0 1 0 0 0 1 1 1         0 0 0 1 1 1 0 1 ...
    first warpgroup                      |- epilogue -|
    second warpgroup                           |- epilogue -|

This hides epilogues as CUTLASS's ping-pong kernels do, but both warpgroups keep sharing one tile's stages, so the
tile need not be halved.
"""

from tilewright.core.target import WARPGROUP_THREADS
from tilewright.gpu.analysis.hazards import has_barrier
from tilewright.gpu.analysis.matmuls import Matmul
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import Schedule
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Effect, Op

LEAST_LEAD = 2
"""Iterations. On an H100, for a matmul of 16384 x 4096 x 1024 in four stages of 128 x 256 x 64, leads of 0 to 3 give
702, 722, 728 and 712 TFLOP/s: the longest leaves no stage on its way."""

Streaming = g.Wait | g.Release | g.Wgmma | g.WgmmaWait | g.SharedLoad | g.ProxyFence | g.Load | Yield
"""The operations with effects that wait for nothing but the producer, and so not for the other warpgroup."""


def stagger(module: Module, context: Context) -> None:
    if module.config.threads != 2 * WARPGROUP_THREADS or not module.pipelines:
        return
    program = Program(module, module.partitions[0])
    if program.has(g.TakeTurn):
        return
    for loop in dict.fromkeys(program.parents.get(op) for op in program.all(g.Wgmma)):
        if not isinstance(loop, For) or not _ends_a_tile(module, program, loop):
            continue
        if reason := _obstacle(program, loop):
            context.explain(loop, f"no epilogue runs beside its matmuls: {reason}")
        elif context.allows("staggered_epilogues", loop):
            _give_a_lead(program, loop)
            context.explain(loop, "the warpgroups finish in turn, so that each one's epilogue runs beside matmuls")


def _ends_a_tile(module: Module, program: Program, loop: For) -> bool:
    """Whether the loop's results are stored or used next, and then the same warps start on another tile."""
    outer = program.loop_around(loop)
    is_repeated = outer is not None or module.config.schedule is Schedule.PERSISTENT
    later = program.ops[program.ops.index(loop.body.ops[-1]) :]
    return is_repeated and not any(isinstance(op, Matmul) and program.loop_around(op) is outer for op in later)


def _obstacle(program: Program, loop: For) -> str | None:
    pipes = [op.pipe for op in loop.body.ops if isinstance(op, g.Wait)]
    if any(map(has_barrier, (program.loop_around(loop) or program.body).walk())):
        return "all warps meet at a barrier for each tile"
    if constant_of(loop.step) != 1 or not all(map(_is_streaming, loop.body.ops)):
        return "the loop does more than multiply consecutive tiles"
    if not pipes or len(set(pipes)) < len(pipes) or _stages(loop) <= LEAST_LEAD:
        return "its operands have too few stages"
    return None


def _is_streaming(op: Op) -> bool:
    return isinstance(op, Streaming) or all(inner.effect is Effect.NONE for inner in op.walk())


def _stages(loop: For) -> int:
    return min(op.pipeline.stages for op in loop.body.ops if isinstance(op, g.Wait))


def _give_a_lead(program: Program, loop: For) -> None:
    """The second warpgroup holds one stage while it pauses, so the lead must be less than their number.

    Only a loop of more iterations than stages is staggered. The first warpgroup cannot finish such a loop before the
    second has begun it, so it never gives a turn while the one before has not been taken.
    """
    stages = _stages(loop)
    lead = max(stages - 2, LEAST_LEAD)
    with before(program.blocks[loop], loop) as b:
        runs = b.apply("lt", loop.start, loop.stop)
        is_long = b.apply("and", runs, b.apply("lt", stages, b.apply("sub", loop.stop, loop.start)))
        pause = b.select(is_long, b.apply("sub", loop.stop, lead), loop.stop)
    with before(loop.body, loop.body.ops[0]) as b:
        b.emit(g.TakeTurn(only=1, when=b.apply("eq", loop.index, pause)))
    with after(program.blocks[loop], loop) as b:
        b.emit(g.GiveTurn(only=0, when=is_long))
