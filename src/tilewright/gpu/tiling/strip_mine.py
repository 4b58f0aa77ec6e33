"""Strip-mining: running a block whose tiles overflow the registers as two halves, as often as it takes.

A class of axes that nothing combines along, and that every write has, can be halved in every tile at once. The halves
then run one after the other in a loop, or side by side as blocks of their own. In a kernel with atomics, the loop
holds only the work on the large tiles, so that its counters, locks and flags are still met once.
"""

from tilewright.core.dtypes import int32
from tilewright.core.modes import MemoryOrder
from tilewright.core.signature import Parameter, ScalarSpec
from tilewright.gpu.analysis.axes import WHOLE, Axis, classes, ties
from tilewright.gpu.analysis.contiguity import Indexed, Tiled, tile_of
from tilewright.gpu.analysis.matmuls import largest_tile, major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import overflows, peak_words, resident_blocks
from tilewright.gpu.analysis.scaling import tiles_scaled_away
from tilewright.gpu.ir.editing import before
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.enclose import enclose_largest_tiles
from tilewright.gpu.tiling.fit_sides import fit_results
from tilewright.gpu.tiling.index_tiles import separate_ranges
from tilewright.gpu.tiling.parts import can_cut, real_side, take_part
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Effect, Op, Value
from tilewright.ir.types import Type
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.aliasing import writes
from tilewright.tile.facts import Progression
from tilewright.tile.function import Function

PART = "<part>"
"""Starts the name of a last parameter, 0 or 1, that `split_blocks` adds. The function must run for both values."""
MOST_KEPT = 7 / 8
"""Of the registers, by a halving that is worth it. An odd side cannot be halved, and may leave only small ones."""

Repeatable = Loop | ops.AwaitGrid | ops.Assert | ops.Access
"""Of the operations that are never dropped or moved, those of which each half may have its own."""


def split_blocks(function: Function, context: Context) -> None:
    """A matmul kernel that strides over its work has a grid `num_ctas` times smaller, so each block gets that many."""
    program, wanted = Program(function), function.hints.num_ctas or 1
    if wanted == 1 or not major_matmuls(program) or not resident_blocks(program):
        return
    if not (context.allows("strip_mining", function) and context.allows("persistence", function)):
        return
    for bit in range(linear.log2(wanted)):
        program = Program(function)
        axes = "it has atomics or ordered accesses" if _is_ordered(program) else _axes_to_halve(program, function.body)
        if isinstance(axes, str):
            context.explain(function, f"not strip-mined: {axes}")
            break
        half = Value(Type(int32), name="half")
        take_part(function.body, axes, half)
        fit_results(function, context)
        function.body.args += (half,)
        function.parameters += (Parameter(f"{PART}{bit}", ScalarSpec(int32)),)


def strip_mine(function: Function, context: Context) -> None:
    """Halves until the tiles fit in registers, and once more if ptxas has found that they do not."""
    program, parts, once_more = Program(function), 1, context.options.spilled
    while (too_large := overflows(program, tiles_scaled_away(program, context))) or once_more:
        if not context.allows("strip_mining", function):
            break
        twin = function.clone()
        separate_ranges(twin)
        if reason := _halve_largest_tiles(twin) if _is_ordered(program) else _halve_all(twin, parts):
            context.explain(function, f"not strip-mined{' further' if parts > 1 else ''}: {reason}")
            break
        fit_results(twin, context)
        if not _is_lighter(Program(twin), program):
            context.explain(function, "not strip-mined: the tiles that fill the registers cannot be halved")
            break
        function.body = twin.body
        program, parts, once_more = Program(function), 2 * parts, once_more and too_large
    if parts > 1:
        context.explain(None, f"each block runs in {parts} parts, since its tiles would not fit in registers")


def _is_ordered(program: Program) -> bool:
    return any(op.order is not MemoryOrder.WEAK for op in program.all(ops.Access))


def _halve_all(function: Function, parts: int) -> str | None:
    """Runs the whole function twice, or says why not. Its outermost loops already make that many `parts`."""
    axes = _axes_to_halve(Program(function), function.body, depth=linear.log2(parts))
    if isinstance(axes, str):
        return axes
    inner, half = function.body, Value(Type(int32), name="half")
    take_part(inner, axes, half)
    function.body, inner.args = Block(inner.args), (half,)
    b = Builder(function.body)
    b.loc = function.loc
    b.emit(For(b.constant(0, int32), b.constant(2, int32), b.constant(1, int32), (), inner))
    b.emit(Yield())
    return None


def _halve_largest_tiles(function: Function) -> str | None:
    """Runs twice only the work on the largest tiles, or says why not."""
    loops = enclose_largest_tiles(function)
    for loop in loops:
        program = Program(function)
        axes = _axes_to_halve(program, loop.body, depth=program.loop_depth(loop) + 1)
        if isinstance(axes, str):
            return axes
        take_part(loop.body, axes, loop.index)
        with before(program.blocks[loop], loop) as b:
            loop.stop = b.constant(2, int32)
    return None if loops else "it has atomics or ordered accesses, and the work on its tiles leaves a number for later"


def _is_lighter(halved: Program, whole: Program) -> bool:
    """Whether halving has helped. What it leaves whole is done again for each half, and still needs its registers."""
    weight = peak_words if major_matmuls(whole) else largest_tile
    return weight(halved) < weight(whole) * (MOST_KEPT if whole.corners.has_sides else 1)


def _axes_to_halve(program: Program, body: Block, depth: int = 0) -> dict[Value, int] | str:
    """The best class of axes in `body`, or why there is none. The `depth` outermost loops repeat no part's work."""
    work = list(body.walk())
    accesses = [op for op in work if isinstance(op, ops.Access)]
    stores = [op for op in accesses if writes(op)]
    # The second half's accesses will follow all of the first's.
    overlaps = [(op, to) for op in accesses for to in stores if to is not op and program.aliasing.may_overlap(op, to)]
    clashes = [pair for pair in overlaps if not _are_alternatives(program, *pair, depth)]
    repeated = [op for op in stores if program.loop_depth(op) > depth]

    def is_usable(axes: set[Axis]) -> bool:
        tiles = dict(axes)
        if WHOLE in axes or len(tiles) < len(axes) or any(tile_of(op) not in tiles for op in stores):
            return False
        if not can_cut(work, tiles):
            return False
        if any(tiles.get(tile_of(op)) != tiles[tile_of(store)] for op, store in clashes):
            return False
        if real_side(work, tiles) and any(isinstance(op, Indexed) for op in repeated):
            return False  # No bit of an index tells the halves of a padded side apart.
        return all(_keeps_halves_apart(program, op, tiles[tile_of(op)]) for op in repeated)

    def merit(axes: set[Axis]) -> tuple[int, int, int]:
        """The registers saved. Then squarer matmuls, or else the outer axes, whose halves keep their rows whole."""
        size, side, from_end = max((tile.size, tile.shape[axis], axis - len(tile.shape)) for tile, axis in axes)
        is_matmul = any(isinstance(tile.op, ops.Mma) for tile, _ in axes)
        return size, side if is_matmul else side * from_end**2, -from_end

    if any(op.order.releases and tile_of(op).size > 1 for op in stores):
        return "the first half would be released before the second has loaded. `RELAXED` atomics can run in halves"
    if not all(op.order is MemoryOrder.WEAK or (op.order is MemoryOrder.RELAXED and writes(op)) for op in accesses):
        return "it has ordered accesses amid the work on its tiles"
    if any(Effect.OTHER in op.effect and not isinstance(op, Repeatable) for op in work):
        return "it prints or synchronises, which must happen once"
    if not all(_are_tiled_alike(program, *clash) for clash in clashes):
        return "two of its accesses may overlap in ways that halves would reorder"
    if usable := [axes for axes in classes(tie for op in work for tie in ties(op)) if is_usable(axes)]:
        return dict(max(usable, key=merit))
    return "it has no axis that every store has and that nothing combines along"


def _are_alternatives(program: Program, one: Op, other: Op, depth: int) -> bool:
    """Whether they lie in the two branches of an `if` that each half meets once, and so decides alike."""
    shared = next((outer for outer in program.enclosing(one) if outer in program.enclosing(other)), None)
    if not isinstance(shared, If) or program.loop_depth(shared) > depth:
        return False
    return (one in shared.then.walk()) != (other in shared.then.walk())


def _are_tiled_alike(program: Program, one: ops.Access, other: ops.Access) -> bool:
    """Whether two accesses cut one array into the same tiles, so that an element is in the same half of both."""
    array = program.whole_array(one.array)
    same = isinstance(one, Tiled) and isinstance(other, Tiled) and one.view is other.view and one.steps == other.steps
    return same and array is not None and not array.overlaps_itself


def _keeps_halves_apart(program: Program, op: ops.Access, axis: int) -> bool:
    """Whether no iteration of a loop writes from one half of its tile where another writes from the other."""
    base, aliasing = op.array.base, program.aliasing
    changing = program.downstream(arg for loop in program.loops_around(op) for arg in loop.body.args)
    if (base in changing and not aliasing.is_disjoint_item(base)) or aliasing.may_overlap_itself(op):
        return False
    if not isinstance(op, Indexed):
        return True
    top = linear.axis_bits(tile_of(op).shape)[axis][-1]

    def tells_the_half(index: Progression) -> bool:
        """Whether one bit of the index is the half's number."""
        step = index.step(top) or 0
        if step <= 0 or index.divisor % (2 * step):
            return False
        low_steps = [other for other in index.steps if other and other % (2 * step)]
        return min(low_steps) > 0 and sum(low_steps) < 2 * step

    return any(tells_the_half(program.facts[index]) for index in op.indices)
