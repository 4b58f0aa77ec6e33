"""Strip-mining: running a block whose tiles overflow the registers as two halves, as often as it takes.

A class of axes that nothing combines along, and that every write has, can be halved in every tile at once. The halves
then run one after the other in a loop, or side by side as blocks of their own.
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
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.fit_sides import fit_results
from tilewright.gpu.tiling.parts import can_cut, take_part
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Loop, Yield
from tilewright.ir.nodes import Block, Effect, Value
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


def split_blocks(function: Function, context: Context) -> None:
    """A matmul kernel that strides over its work has a grid `num_ctas` times smaller, so each block gets that many."""
    program, wanted = Program(function), function.hints.num_ctas or 1
    if wanted == 1 or not major_matmuls(program) or not resident_blocks(program):
        return
    if not (context.allows("strip_mining", function) and context.allows("persistence", function)):
        return
    for bit in range(linear.log2(wanted)):
        axes = _axes_to_halve(Program(function), context, parts=1)
        if axes is None:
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
        if (axes := _axes_to_halve(Program(twin), context, parts)) is None:
            break
        _run_in_halves(twin, axes)
        fit_results(twin, context)
        if not _is_lighter(Program(twin), program):
            context.explain(function, "not strip-mined: the tiles that fill the registers cannot be halved")
            break
        function.body = twin.body
        program, parts, once_more = Program(function), 2 * parts, once_more and too_large
    if parts > 1:
        context.explain(None, f"each block runs in {parts} parts, since its tiles would not fit in registers")


def _run_in_halves(function: Function, axes: dict[Value, int]) -> None:
    inner, half = function.body, Value(Type(int32), name="half")
    take_part(inner, axes, half)
    function.body, inner.args = Block(inner.args), (half,)
    b = Builder(function.body)
    b.loc = function.loc
    b.emit(For(b.constant(0, int32), b.constant(2, int32), b.constant(1, int32), (), inner))
    b.emit(Yield())


def _is_lighter(halved: Program, whole: Program) -> bool:
    """Whether halving has helped. What it leaves whole is done again for each half, and still needs its registers."""
    weight = peak_words if major_matmuls(whole) else largest_tile
    return weight(halved) < weight(whole) * (MOST_KEPT if whole.corners.has_sides else 1)


def _axes_to_halve(program: Program, context: Context, parts: int) -> dict[Value, int] | None:
    """The best class of axes. The function's outermost loops may come from earlier halvings into that many `parts`."""
    accesses = program.all(ops.Access)
    stores = [op for op in accesses if writes(op)]
    # The second half's accesses will follow all of the first's.
    clashes = [(op, to) for op in accesses for to in stores if to is not op and program.aliasing.may_overlap(op, to)]
    repeated = [op for op in stores if program.loop_depth(op) > linear.log2(parts)]

    def is_usable(axes: set[Axis]) -> bool:
        tiles = dict(axes)
        if WHOLE in axes or len(tiles) < len(axes) or any(tile_of(op) not in tiles for op in stores):
            return False
        if not can_cut(program.ops, tiles):
            return False
        if any(tiles.get(tile_of(op)) != tiles[tile_of(store)] for op, store in clashes):
            return False
        return all(_keeps_halves_apart(program, op, tiles[tile_of(op)]) for op in repeated)

    def merit(axes: set[Axis]) -> tuple[int, int, int]:
        """The registers saved. Then squarer matmuls, or else the outer axes, whose halves keep their rows whole."""
        size, side, from_end = max((tile.size, tile.shape[axis], axis - len(tile.shape)) for tile, axis in axes)
        is_matmul = any(isinstance(tile.op, ops.Mma) for tile, _ in axes)
        return size, side if is_matmul else side * from_end**2, -from_end

    if any(op.order is not MemoryOrder.WEAK for op in accesses):
        reason = "it has atomics or ordered accesses"
    elif any(Effect.OTHER in op.effect and not isinstance(op, Loop | ops.AwaitGrid | ops.Assert) for op in program.ops):
        reason = "it prints or synchronises, which must happen once"
    elif not all(_are_tiled_alike(program, *clash) for clash in clashes):
        reason = "two of its accesses may overlap in ways that halves would reorder"
    elif usable := [axes for axes in classes(tie for op in program.ops for tie in ties(op)) if is_usable(axes)]:
        return dict(max(usable, key=merit))
    else:
        reason = "it has no axis that every store has and that nothing combines along"
    context.explain(program.function, f"not strip-mined{' further' if parts > 1 else ''}: {reason}")
    return None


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
