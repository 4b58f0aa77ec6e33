"""Whether a loop without matmuls gains from loading ahead into registers, and by how many iterations.

The registers cost resident blocks, and neither the grid nor the number of iterations is known. A long loop in a small
grid gains up to five times, and a loop of one iteration in a large grid loses up to half. So this goes by the loop's
kind. Recurrences and loops down the columns of an array tend to be the former, and the pieces of a row the latter.

The figures are an H200's.
"""

from tilewright.core.target import MOST_REGISTERS, REGISTER_FILE, WARP_THREADS
from tilewright.gpu.analysis.lookahead import Lookahead
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import NEAR_THE_LIMIT
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import is_tile, layout_of
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Value
from tilewright.layout.linear import log2
from tilewright.layout.shared import WORD
from tilewright.tile import ops

SHORTEST_BATCH = 2
"""Iterations. Loading only one ahead is up to 15% slower than asking L2 for it, which takes no registers."""
LONGEST_BATCH = 8
BATCH_WORDS = 16
"""In each thread. Twice as many cost large grids of four-warp blocks about 20%."""
SMALL_BLOCK_WORDS = 32
SMALL_BLOCK_THREADS = 2 * WARP_THREADS
"""Such blocks hardly fill a multiprocessor's registers, so down columns they take the longer batches."""
MOST_WORK = 2048
"""Operations on one element, by one thread in a batch. It bounds the code, and so much work hides a load anyway."""


def choose_batch(module: Module, program: Program, loop: For, ahead: Lookahead) -> int | str:
    """The number of iterations that are loaded together, or the reason to leave the loop as it is."""
    if program.polls or program.has(ops.GridBarrier):
        return "blocks may wait for each other, and fewer would be resident"
    if any(op.where.footprint.segment for op in ahead.loads):
        return "a realigned load shifts its bytes at once, and so would wait for them"
    descends = _runs_down_columns(program, loop, ahead)
    if not (descends or _is_recurrence(program, loop, ahead)):
        return "it may be short, being neither a recurrence nor an outermost loop down the block's own columns"

    words = _words(module, ahead)
    budget = SMALL_BLOCK_WORDS if descends and module.config.threads <= SMALL_BLOCK_THREADS else BATCH_WORDS
    work = sum(max((_count(module, each) for each in (*op.operands(), *op.results)), default=1) for op in loop.walk())
    indices = loop.constant_range
    limits = {
        "its tiles are too large": budget // words if module.config.tile_blocks == 1 else 0,
        "there are no registers for more tiles": (_spare_registers(module) // words + 1) // 2,
        "an iteration has too much work": MOST_WORK // work,
        "it is too short": LONGEST_BATCH if indices is None else len(indices[:LONGEST_BATCH]),
    }
    tightest = min(limits, key=limits.__getitem__)
    return tightest if limits[tightest] < SHORTEST_BATCH else 1 << log2(limits[tightest])


def added_registers(module: Module, ahead: Lookahead, batch: int) -> int:
    """Two batches are live, where one iteration's tiles were."""
    return (2 * batch - 1) * _words(module, ahead)


def _is_recurrence(program: Program, loop: For, ahead: Lookahead) -> bool:
    """Whether iterations store what depends on those before them, so that more blocks could not share the work."""
    state = program.downstream(set(loop.carried) - set(ahead.counters), stopping_at=loop.results)
    return any(isinstance(op, g.Store) and op.tile in state for op in loop.body.walk())


def _runs_down_columns(program: Program, loop: For, ahead: Lookahead) -> bool:
    """Whether a load goes from row to row of an array, in a loop that no other loop repeats.

    Rows that all blocks load do not count, nor do those of a window such as `bid + i`, since caches have them.
    """
    if program.loop_around(loop):
        return False
    moving = program.downstream(loop.body.args, stopping_at=loop.results)
    block_ids = (op.result for op in program.all(ops.BlockId))
    sliding = program.downstream(block_ids, stopping_at=[loop.index, *(op.result for op in program.all(g.Load))])

    def descends(load: g.Load) -> bool:
        where = load.where
        assert isinstance(where, g.TileAt | g.ElementsAt)
        indices = where.index if isinstance(where, g.TileAt) else where.indices
        steps = [(index, stride) for index, stride in zip(indices, load.array.strides) if index in moving]
        changes_row = bool(steps) and all(constant_of(stride) != 1 and index not in sliding for index, stride in steps)
        return changes_row and load.at in program.varying

    return any(map(descends, ahead.loads))


def _spare_registers(module: Module) -> int:
    """What a thread can have beyond its estimate and not spill, with as many blocks as the kernel asks for."""
    granted = min(REGISTER_FILE // (module.config.threads * (module.hints.occupancy or 1)), MOST_REGISTERS)
    return int(NEAR_THE_LIMIT * granted) - module.config.registers


def _words(module: Module, ahead: Lookahead) -> int:
    """That a thread loads in one iteration."""
    return sum(-(-_count(module, op.result) * op.result.dtype.bytes // WORD) for op in ahead.loads)


def _count(module: Module, value: Value) -> int:
    """The elements that each thread has."""
    return layout_of(value, module.config.thread_bits).count if is_tile(value) else 1
