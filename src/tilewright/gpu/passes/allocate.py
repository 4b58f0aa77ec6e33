"""Gives everything that lives in shared memory its place. What needs the widest alignment comes first."""

from collections.abc import Sequence

from tilewright.gpu.analysis.operand_buffers import copy_bytes
from tilewright.gpu.analysis.pipelining import BARRIER_BYTES
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.scratch import Scratch, pack
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import before
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.ir.types import Memory
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout.shared import aligned


def allocate(module: Module, context: Context) -> None:
    program, used = Program(module), 0
    channels = program.all(g.Channel)
    used = _place_stages([each for each in module.pipelines if each not in channels], used)

    buffers: dict[int | Op, list[g.ToShared]] = {}
    for op in program.all(g.ToShared):
        buffers.setdefault(op if op.buffer is None else op.buffer, []).append(op)
    for writers in buffers.values():
        first, size = writers[0], writers[0].copies * copy_bytes(writers)
        block = program.blocks[first] if len(writers) == 1 else module.partitions[0].body
        memory = _alloc(block, first if len(writers) == 1 else block.ops[0], g.Alloc(used), size)
        for op in writers:
            op.memory = memory
        used += aligned(size)

    if stores := program.all(g.TmaStore):
        consumer = module.partitions[0]
        size = consumer.warps * module.config.staging_bytes
        staging = _alloc(consumer.body, consumer.body.ops[0], g.Alloc(used), size)
        staging.name = "staging"
        for store in stores:
            store.staging = staging
        used += size

    for partition in module.partitions:
        scratch = Scratch(module, partition.thread_bits)
        sizes = {
            op: size for op in partition.body.walk() if isinstance(op, g.UsesScratch) and (size := scratch.bytes(op))
        }
        offsets, total = pack(list(sizes.values()))
        for (user, size), offset in zip(sizes.items(), offsets):
            user.scratch = _alloc(program.blocks[user], user, g.Alloc(used + offset, temporary=True), size)
            user.scratch.name = "scratch"
        used += total

    used = _place_stages(channels, used)
    for pipeline in module.pipelines:
        pipeline.barriers = used
        used += pipeline.stages * 2 * BARRIER_BYTES
    module.shared_bytes, module.phase = used, Phase.ALLOCATED


def _place_stages(pipelines: Sequence[g.Pipeline], used: int) -> int:
    for pipeline in pipelines:
        pipeline.data = used
        used += pipeline.stages * pipeline.stage_bytes
    return used


def _alloc(block: Block, user: Op, alloc: g.Alloc, size: int) -> Value:
    with before(block, user) as b:
        return b.emit(alloc, Memory.of(size))[0]
