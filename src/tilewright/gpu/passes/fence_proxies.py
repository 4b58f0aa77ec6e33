"""Puts a proxy fence wherever shared memory passes from threads to TMA or wgmma.

Threads reach shared memory through the generic proxy, and so does cp.async. TMA and wgmma use the asynchronous one.
PTX orders an access through the first before one through the second only if a proxy fence lies on the path between
them, whether the first is a write or a read. The other way round, waiting for the asynchronous access is enough.
"""

from tilewright.gpu.analysis.matmuls import is_wgmma, readers_in_memory
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Route
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Block, Op


def fence_proxies(module: Module, context: Context) -> None:
    program = Program(module)
    read_by_wgmma = set()
    for wait in program.all(g.Wait):
        block, routes = program.blocks[wait], wait.pipeline.routes
        readers = readers_in_memory(program, wait.result)
        by_threads = [op for op in readers if not is_wgmma(op)]
        if len(by_threads) < len(readers):
            read_by_wgmma.add(wait.pipe)
            if Route.ASYNC_COPY in routes:  # the producer never learns when its copies land
                _fence_after(block, wait)
        if by_threads and Route.TMA in routes:
            _fence_after(block, block.ops[max(program.position(op, block) for op in by_threads)])

    for commit in program.all(g.Commit):
        if Route.THREADS in commit.pipeline.routes and commit.pipe in read_by_wgmma:
            with before(program.blocks[commit], commit) as b:
                b.emit(g.ProxyFence())

    for op in program.all(g.ToShared):
        block = program.blocks[op]
        first_read = min(program.position(reader, block) for reader in readers_in_memory(program, op.result))
        if not any(isinstance(later, g.ToShared) for later in block.ops[block.ops.index(op) + 1 : first_read]):
            _fence_after(block, op)
    module.phase = Phase.FENCED


def _fence_after(block: Block, op: Op) -> None:
    if not isinstance(block.ops[block.ops.index(op) + 1], g.ProxyFence):
        with after(block, op) as b:
            b.emit(g.ProxyFence())
