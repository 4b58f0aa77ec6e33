"""Register pressure: how many words of tiles are live at once, and whether that is too many."""

from collections.abc import Set

from tilewright.core.target import REGISTER_FILE
from tilewright.gpu.analysis.matmuls import largest_tile, major_matmuls
from tilewright.gpu.analysis.program import Program, defined_in, is_load, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.arith import Cast, Constant, Elementwise, Select, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.layout.shared import WORD, aligned
from tilewright.tile import ops

Codeless = Constant | ops.Iota | ops.Broadcast | ops.Reshape | ops.Extract | ops.Cat
"""The operations that put no copy of a tile beside it."""

TILE_REGISTERS = 200
"""Of a thread's 232 to 255, those that tiles may fill before ptxas spills addresses and temporaries."""

NEAR_THE_LIMIT = 0.7
"""Among the benchmark's kernels, none spills whose estimate is a smaller share of its registers."""

MOST_TILE_WORDS = 256 * TILE_REGISTERS
"""In one block: two warpgroups already take the whole register file."""

MOST_REORDERED_WORDS = 256 * 208
"""For an order of operations that is only faster. Attention's backward pass for heads of 128 fits ptxas with these."""

# The registers of tiles that each thread of a single warpgroup may hold, before a second warpgroup shares them.
# With wgmma, that is a 64 x 256 accumulator and a little more. With mma.sync, two blocks must still fit.
LONE_WARPGROUP_REGISTERS = {True: 136, False: 80}

SMALL_SHARE = 16
"""A tile is small if another is so many times larger."""

STREAMING_BLOCKS = 4
"""A kernel that memory bounds wants this many blocks on a multiprocessor, so that some load while others compute."""

STREAMING_PIECES = 4
"""A thread that is short of registers has at least so many vectors of a tile, each of which is all padding or none."""


def peak_words(program: Program, absent: Set[Value] = frozenset(), passed: Set[Op] = frozenset()) -> int:
    """The most 32-bit words that tiles occupy at once. What only tensor cores read stays in shared memory.

    The `absent` tiles, which a later pass will remove, count for nothing. The `passed` operations make no peak.
    """
    around_matmuls = bool(major_matmuls(program))

    def elements(tile: Value) -> int:
        """Padding takes no registers. Away from matmuls it may lie in threads instead, and then saves none."""
        if around_matmuls:
            return program.corners.size(tile)
        return aligned(program.corners.size(tile), max(tile.size // STREAMING_PIECES, 1))

    def held(op: Op) -> set[Value]:
        tiles = {origin(operand) for inner in op.walk() for operand in inner.operands() if is_tile(operand)}
        tiles = {origin(program.corners.unmasked(tile)) for tile in tiles} - absent
        return {tile for tile in tiles if tile not in program.rematerialised and not _is_only_multiplied(program, tile)}

    def words(tiles: set[Value]) -> int:
        return sum(elements(tile) * tile.dtype.bytes for tile in tiles) // WORD

    def before_chains(tiles: set[Value], kept: set[Value]) -> set[Value]:
        """What elementwise steps make `tiles` from. A sum of squares needs its tile whole, but not the squares."""
        sources, pending, seen = set(), list(tiles), set(tiles)
        while pending:
            tile = pending.pop()
            if tile in kept or not isinstance(tile.op, Elementwise | Cast | Select):
                sources.add(tile)
            else:
                pending += (fresh := held(tile.op) - seen)
                seen |= fresh
        return sources

    def peak_in(block: Block, live_after: set[Value]) -> int:
        live, peak = set(live_after), 0
        for op in reversed(block.ops):
            live -= set(op.results)
            inside, is_passed = defined_in(op), op in passed or (around_matmuls and _is_step_of_chain(op))
            if isinstance(op, For | Loop):
                invariant = set().union(*map(held, op.body.ops)) - inside
                peak = max(peak, peak_in(op.body, live | invariant))
            elif not (is_passed or isinstance(op, ops.Reduce | ops.Scan)):
                peak = max([peak, *(peak_in(region, live) for region in op.regions())])
            later, live = live, live | held(op) - inside
            if around_matmuls and isinstance(op, ops.Reduce):
                peak = max(peak, min(words(live), words(later | before_chains(live - later, later))))
            elif not is_passed:
                peak = max(peak, words(live))
        return peak

    return peak_in(program.body, set())


def least_peak_words(program: Program) -> int:
    """If packed numbers are decoded a few at a time, even past small loads such as those of their scales."""
    if not program.has(g.Unpack):
        return peak_words(program)
    small = largest_tile(program) // SMALL_SHARE
    loading = (op for op in program.ops if isinstance(op, g.Locate | g.Load) and op.result.size <= small)
    return peak_words(program, passed={*loading, *program.all(g.Unpack)})


def overflows(program: Program, absent: Set[Value] = frozenset()) -> bool:
    """Whether the tiles leave too few registers for anything else, or where memory bounds, for enough other blocks."""
    blocks = 1 if major_matmuls(program) else resident_blocks(program) or STREAMING_BLOCKS
    return peak_words(program, absent) > min(REGISTER_FILE // blocks, MOST_TILE_WORDS)


def resident_blocks(program: Program) -> int | None:
    """How many blocks share a multiprocessor, in a kernel whose small grid strides over the work. Else None."""

    def strides(loop: For) -> bool:
        return loop.start in program.varying and loop.stop not in program.varying and constant_of(loop.step) != 1

    if any(map(strides, program.all(For))):
        return program.function.hints.occupancy or 1
    return None


def _is_step_of_chain(op: Op) -> bool:
    """Between matmuls, ptxas works through elementwise steps a few elements at a time, so their tiles are never whole.

    A `Codeless` step only names registers, and a branch around such steps, as a mask has, leaves them elementwise.
    """
    if isinstance(op, If):
        return all(_is_step_of_chain(inner) for region in op.regions() for inner in region.ops[:-1])
    return isinstance(op, Elementwise | Cast | Select | Codeless)


def _is_only_multiplied(program: Program, tile: Value) -> bool:
    """Whether `tile` comes from memory and goes, at most converted, into matmuls."""

    def is_multiplied(value: Value) -> bool:
        return all(
            (isinstance(op, ops.Mma) and origin(op.acc) is not value)
            or (isinstance(op, Cast) and is_multiplied(op.result))
            for op in program.readers(value)
        )

    source = origin(tile.op.source) if isinstance(tile.op, Cast) else tile
    return is_load(source.op) and is_multiplied(tile)
