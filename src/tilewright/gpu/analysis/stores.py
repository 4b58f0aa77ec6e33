"""The two ways in which a tile can leave for global memory."""

from dataclasses import dataclass, replace

from tilewright.core.target import Feature
from tilewright.gpu.analysis import tma
from tilewright.gpu.analysis.layouts import Layouts
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Box
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import layout_of
from tilewright.gpu.options import Context
from tilewright.layout.registers import Layout


@dataclass(frozen=True)
class StoreChoice:
    held: Layout
    by_threads: Layout
    """What the tile must be converted to for ordinary stores."""
    by_tma: Box | str | None
    """The box; or why there is none; or None where TMA would gain nothing."""


def store_choices(module: Module, context: Context) -> dict[g.Store | g.Atomic, StoreChoice]:
    """For each tiled store or atomic. TMA is for what comes from matmuls, which leave a thread only short runs."""
    partition = module.partitions[0]
    program = Program(module, partition)
    layouts = Layouts(program, partition.thread_bits, module.config.block_bits)
    from_matmuls = program.downstream(op.result for op in major_matmuls(program))
    choices: dict[g.Store | g.Atomic, StoreChoice] = {}
    for op in program.ops:
        if isinstance(op, g.Store | g.Atomic) and isinstance(op.where, g.TileAt):
            held = layout_of(op.tile, partition.thread_bits)
            by_threads = layouts.for_store(op, held, module.target.has(Feature.STMATRIX))
            by_tma = tma.store_box(program, context, op, held) if op.tile in from_matmuls else None
            choices[op] = StoreChoice(held, by_threads, by_tma)
    _keep_atomics_in_one_proxy(program, choices)
    return choices


def _keep_atomics_in_one_proxy(program: Program, choices: dict[g.Store | g.Atomic, StoreChoice]) -> None:
    """PTX makes two updates atomic with each other only if TMA makes both, or threads do."""
    atomics = program.all(g.Atomic)
    by_threads = [op for op in atomics if op not in choices or not isinstance(choices[op].by_tma, Box)]
    for other in by_threads:  # which grows meanwhile
        for op in atomics:
            if op not in by_threads and program.aliasing.may_overlap(op, other):
                choices[op] = replace(choices[op], by_tma="threads make other atomics on the array")
                by_threads.append(op)
