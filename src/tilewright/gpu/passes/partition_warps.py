"""Warp specialisation: gives the producer's half of each pipeline to warps of its own.

Both partitions start as copies of the whole program. The producer keeps what its halves depend on, which is the
control flow around them and the arithmetic of their addresses. The consumer keeps everything else.
"""

from collections.abc import Callable
from itertools import pairwise

from tilewright.core.target import WARP_THREADS
from tilewright.gpu.analysis.pipelining import PRODUCER_WARPS
from tilewright.gpu.config import Config
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.options import Context
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.passes.dead import has_effect
from tilewright.tile import ops


def partition_warps(module: Module, context: Context) -> None:
    pipelines, config = module.pipelines, module.config
    work = Block((), [op for op in module.body.ops if not isinstance(op, g.Pipeline)])
    partitions = [g.Partition("consumer" if pipelines else "compute", config.warps, work)]
    module.body.ops = list(pipelines)
    b = Builder(module.body)
    b.loc = module.loc

    if pipelines:
        partitions.append(producer := _producer(module, work.clone({})))
        early = {op.sent.op for op in work.walk() if isinstance(op, g.Forward)}
        _resolve_forwards(work, lambda op: op.received)
        remove_dead(work, lambda op: has_effect(op) and not _is_producers(op) and op not in early)
        for pipeline in pipelines:
            _count_arrivals(pipeline, config, producer)
        b.emit(g.StartPipelines(tuple(pipeline.result for pipeline in pipelines)))
        context.explain(None, f"warp-specialised: {config.warps} warps compute while {PRODUCER_WARPS} load ahead")

    for partition in partitions:
        b.emit(partition)
    b.emit(Yield())
    module.phase = Phase.PARTITIONED


def _is_producers(op: Op) -> bool:
    if isinstance(op, g.Send | g.Receive):
        assert isinstance(op.pipeline, g.Channel)
        return isinstance(op, g.Send) == (op.pipeline.sender == "producer")
    return isinstance(op, g.Acquire | g.Fill | g.Commit)


def _count_arrivals(pipeline: g.Pipeline, config: Config, producer: g.Partition) -> None:
    producing = producer.threads or producer.warps * WARP_THREADS
    if not isinstance(pipeline, g.Channel):
        # TMA's leader arrives once. For the other routes, each of the producer's threads does.
        pipeline.commits = sum(1 if route is Route.TMA else producing for route in pipeline.routes)
        pipeline.releases = config.warps * (1 if pipeline.for_epilogue else config.cluster)
    elif pipeline.sender == "producer":
        pipeline.commits, pipeline.releases = producing, config.threads
    else:
        pipeline.commits, pipeline.releases = config.threads, producing


def _producer(module: Module, body: Block) -> g.Partition:
    _resolve_forwards(body, lambda op: op.sent)
    _use_received_numbers(body)
    remove_dead(body, lambda op: _is_producers(op) or isinstance(op, ops.AwaitGrid))
    producer = g.Partition("producer", PRODUCER_WARPS, body)
    routes = {route for pipeline in module.pipelines for route in pipeline.routes}
    if routes == {Route.TMA} and not any(is_tile(result) for op in body.walk() for result in op.results):
        producer.threads = 1  # enough for coordinates
    if Route.ASYNC_COPY in routes:
        with before(body, body.ops[-1]) as b:
            b.emit(g.DrainCopies())
    return producer


def _use_received_numbers(body: Block) -> None:
    """Each `g.receive` stands right behind its `g.send`, and that behind the definition of its number."""
    neighbours = pairwise(body.walk())
    if received := {op.number: then.result for op, then in neighbours if isinstance(op, g.Send) and op.number}:
        for op in body.walk():
            op.substitute(received)


def _resolve_forwards(body: Block, own: Callable[[g.Forward], Value]) -> None:
    if values := {op.result: own(op) for op in body.walk() if isinstance(op, g.Forward)}:
        for op in body.walk():
            op.substitute(values)
