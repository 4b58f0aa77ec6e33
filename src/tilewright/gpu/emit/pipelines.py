"""Pipelines, as mbarriers. Stage i has its *full* barrier and then its *empty* one, 2i barriers from the start.

A waiter names the parity of the phase that it waits out. That flips each time a partition's cursor wraps around.
"""

from functools import partial

from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.pipelining import BARRIER_BYTES
from tilewright.gpu.emit.builder import register_type
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.ir.nodes import Value
from tilewright.thread import ops as t
from tilewright.thread import simt

NO_STAGE = -1


def full_barrier(e: Emitter, pipeline: g.Pipeline, stage: Value) -> Value:
    assert pipeline.barriers is not None
    return e.add(e.shared_base, pipeline.barriers, e.apply("mul", stage, 2 * BARRIER_BYTES))


def _empty_barrier(e: Emitter, pipeline: g.Pipeline, stage: Value) -> Value:
    return e.add(full_barrier(e, pipeline, stage), BARRIER_BYTES)


def _stage_address(e: Emitter, pipeline: g.Pipeline, stage: Value, offset: int = 0) -> Value:
    assert pipeline.data is not None
    return e.add(e.shared_base, pipeline.data, e.apply("mul", stage, pipeline.stage_bytes), offset)


def _advance(e: Emitter, pipeline: g.Pipeline) -> tuple[Value, Value]:
    """Gives the partition's next stage and the parity to wait for, and moves its cursor on."""
    cursor = e.cursors[pipeline.result]
    stage, parity = e.get(cursor.stage), e.get(cursor.parity)
    following = e.add(stage, 1)
    wraps = e.apply("eq", following, pipeline.stages)
    e.emit(t.Set(cursor.stage, e.select(wraps, e.int32(0), following)))
    e.emit(t.Set(cursor.parity, e.select(wraps, e.apply("xor", parity, 1), parity)))
    return stage, parity


@rules(g.Pipeline, g.Channel)
def pipeline(e: Emitter, op: g.Pipeline) -> None:
    """Its users read its attributes."""


@rules(g.StartPipelines)
def start_pipelines(e: Emitter, op: g.StartPipelines) -> None:
    def initialise() -> None:
        for each in e.module.pipelines:
            for stage in map(e.int32, range(each.stages)):
                e.emit(t.MbarrierInit(full_barrier(e, each, stage), each.commits))
                e.emit(t.MbarrierInit(_empty_barrier(e, each, stage), each.releases))
        if any(Route.TMA in each.routes for each in e.module.pipelines):
            e.emit(t.Fence("mbarrier_init.release.cluster"))

    e.if_(e.apply("eq", e.thread, 0), initialise)
    threads = sum(partition.warps for partition in e.module.partitions) * WARP_THREADS
    if e.config.cluster > 1:  # The fence above has released the mbarriers, which is all that there is to release.
        e.emit(simt.ClusterArrive(releases=False))
        e.emit(simt.ClusterWait())
    else:
        e.emit(t.Barrier(e.int32(0), threads))


def await_releases(e: Emitter) -> None:
    """The producer waits until every stage is empty. After that, the other block of a pair signals this one no more."""
    assert e.partition.threads == 1, "a thread that has not waited for each stage may be a whole lap ahead"

    def await_next(pipeline: g.Pipeline, _: Value) -> None:
        stage, parity = _advance(e, pipeline)
        e.emit(t.MbarrierWait(_empty_barrier(e, pipeline, stage), parity))

    for each in e.module.pipelines:
        e.for_(e.int32(0), e.int32(each.stages), e.int32(1), (), partial(await_next, each))


@rules(g.Acquire)
def acquire(e: Emitter, op: g.Acquire) -> Value:
    (stage, parity), leader = _advance(e, op.pipeline), e.is_leader()
    wait = t.MbarrierWait(_empty_barrier(e, op.pipeline, stage), parity)
    # A thread that the stage does not wait for could fall a whole lap behind, so it does not wait either.
    if leader and op.pipeline.routes == (Route.TMA,):
        e.if_(leader, lambda: e.emit(wait))
    else:
        e.emit(wait)
    if op.bytes:
        e.emit(t.MbarrierArrive(full_barrier(e, op.pipeline, stage), leader, op.bytes))
    return stage


@rules(g.Commit)
def commit(e: Emitter, op: g.Commit) -> None:
    """TMA signals the barrier itself."""
    full = full_barrier(e, op.pipeline, e[op.stage])
    if Route.ASYNC_COPY in op.pipeline.routes:
        e.emit(t.AsyncArrive(full))
    if Route.THREADS in op.pipeline.routes:
        e.emit(t.MbarrierArrive(full))


@rules(g.Wait)
def wait(e: Emitter, op: g.Wait) -> Value:
    stage, parity = _advance(e, op.pipeline)
    e.emit(t.MbarrierWait(full_barrier(e, op.pipeline, stage), parity))
    return stage


@rules(g.Release)
def release(e: Emitter, op: g.Release) -> None:
    """Once all its lanes are done, lane i of each warp arrives in block i of the pair."""
    stage, lane = e[op.stage], e.apply("and", e.thread, WARP_THREADS - 1)
    blocks = 1 if op.pipeline.for_epilogue else e.config.cluster
    is_held = None if isinstance(op.stage.op, g.Wait) else e.apply("lt", NO_STAGE, stage)
    e.emit(t.WarpSync())
    when = e.all(e.apply("lt", lane, blocks), is_held)
    e.emit(t.MbarrierArrive(_empty_barrier(e, op.pipeline, stage), when, rank=lane if blocks > 1 else None))


@rules(g.Send)
def send(e: Emitter, op: g.Send) -> None:
    """Every thread arrives for itself, and so publishes what it has done."""
    stage, parity = _advance(e, op.pipeline)
    e.emit(t.MbarrierWait(_empty_barrier(e, op.pipeline, stage), parity))
    if op.number:
        e.emit(t.Store(t.Space.SHARED, _stage_address(e, op.pipeline, stage), e[op.number], 1, e.is_leader()))
    e.emit(t.MbarrierArrive(full_barrier(e, op.pipeline, stage)))


@rules(g.Receive)
def receive(e: Emitter, op: g.Receive) -> list[Value]:
    stage, parity = _advance(e, op.pipeline)
    e.emit(t.MbarrierWait(full_barrier(e, op.pipeline, stage), parity))
    address = _stage_address(e, op.pipeline, stage)
    numbers = [e.value(t.Load(t.Space.SHARED, address), register_type(result.dtype)) for result in op.results]
    e.emit(t.MbarrierArrive(_empty_barrier(e, op.pipeline, stage)))
    return numbers


@rules(g.NoStage)
def no_stage(e: Emitter, op: g.NoStage) -> Value:
    return e.int32(NO_STAGE)


@rules(g.Slot)
def slot(e: Emitter, op: g.Slot) -> Value:
    return _stage_address(e, op.holder.pipeline, e[op.stage], op.offset)
