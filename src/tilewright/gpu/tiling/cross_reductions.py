"""Strip-mining that crosses reductions: the work on tiles that no registers hold becomes loops over strips of them.

    row = load(x)                           for strip: peak = max(peak, max(load(x, strip)))
    e = exp(row - max(row))         to      for strip: total += sum(exp(load(x, strip) - peak))
    store(out, e / sum(e))                  for strip: store(out, strip, exp(load(x, strip) - peak) / total)

There is a loop for each level of reductions. No long tile is kept: each loop loads and computes again what it needs.
That reads memory several times, so it is for tiles that neither halving nor a cluster can hold.
"""

from collections import Counter
from dataclasses import replace

from tilewright.core.modes import RoundingMode
from tilewright.core.target import MOST_CLUSTER_BLOCKS, MOST_REGISTERS, MOST_THREADS, REGISTER_FILE
from tilewright.gpu.analysis.axes import WHOLE, classes, ties_across_strips
from tilewright.gpu.analysis.clusters import cluster_blocks, cluster_obstacle
from tilewright.gpu.analysis.matmuls import largest_tile, major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import MOST_TILE_WORDS, overflows, peak_words
from tilewright.gpu.analysis.strip_levels import levels
from tilewright.gpu.analysis.strips import NoStrips, Strips, most_strips
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.index_tiles import separate_ranges
from tilewright.gpu.tiling.strip_loop import StripLoop
from tilewright.ir.arith import FUNCTIONS, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.control import If, Yield
from tilewright.ir.nodes import Block, Op, Value, types_of
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.ir.passes.dead import has_effect
from tilewright.ir.types import next_power_of_two
from tilewright.layout.shared import WORD
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.shapes import simplify_shapes

# The words of live tiles in one strip. On an H100, hundreds of rows of 2^20 elements take the same time with any of
# these. Eight rows of a softmax take 231 us in one block each, and 40 us in clusters.
BLOCK_STRIP_WORDS = REGISTER_FILE // 2
CLUSTER_STRIP_WORDS = MOST_CLUSTER_BLOCKS * BLOCK_STRIP_WORDS
CAUTIOUS_STRIP_WORDS = BLOCK_STRIP_WORDS // 2
MOST_ELEMENTS = MOST_THREADS * MOST_REGISTERS
"""Of a tile that is never held whole, such as of indices. More for each thread go to local memory all the same."""
MOST_FORKS = 3
"""Each doubles the code that follows a branch."""


def cross_reductions(function: Function, context: Context) -> None:
    program = Program(function)
    is_retry = context.options.spilled and overflows(program)
    if major_matmuls(program) or not (is_retry or _spills(program, context)):
        return
    if not context.allows("strip_loops", function):
        return
    try:
        twin = _cut_largest_tile(_with_forks(function), context)
        while _spills(Program(twin), context):
            twin = _cut_largest_tile(twin, context)
    except NoStrips as reason:
        context.explain(function, f"no loops over strips: {reason}")
        return
    function.body = twin.body
    context.explain(None, "its tiles would not fit in registers, so loops take them in strips and load them again")


def _spills(program: Program, context: Context) -> bool:
    live = peak_words(program)
    blocks = cluster_blocks(program, context, live)
    if live > blocks * MOST_TILE_WORDS or largest_tile(program) > blocks * MOST_ELEMENTS:
        return True
    # A cluster's blocks share out the padded tile, so the first ones get none of its padding.
    return blocks > 1 and (tile := _largest(program)).size * tile.dtype.bytes > CLUSTER_STRIP_WORDS * WORD


def _largest(program: Program) -> Value:
    """Of those with the most elements, one that takes registers if there is one."""
    tiles = (tile for op in program.ops for tile in op.results if is_tile(tile))
    return max(tiles, key=lambda tile: (tile.size, tile not in program.lazy, tile.dtype.bytes))


def _strip_words(program: Program, context: Context) -> int:
    """The estimate is too low for scans, for lookups, for tiles that it does not count, and where ptxas has spilled."""
    if program.has(ops.Scan, ops.Take) or _largest(program) in program.lazy or context.options.spilled:
        return CAUTIOUS_STRIP_WORDS
    return BLOCK_STRIP_WORDS if cluster_obstacle(program, context) else CLUSTER_STRIP_WORDS


def _cut_largest_tile(function: Function, context: Context) -> Function:
    """A copy that is cut along the axis which allows the most strips. Outer axes come first, and keep rows whole."""
    program = Program(function)
    largest = _largest(program)
    words = max(peak_words(program), largest.size)
    wanted = max(next_power_of_two(-(-words // _strip_words(program, context))), 2)
    reasons = []
    for axis in sorted(range(len(largest.shape)), key=lambda axis: -min(largest.shape[axis], wanted)):
        try:
            return in_strips(function, largest, axis, wanted)
        except NoStrips as reason:
            reasons.append(reason)
    raise reasons[0]


def in_strips(function: Function, tile: Value, axis: int, wanted: int) -> Function:
    """A copy in which an axis of a tile, with all that are tied to it, is cut into at most so many strips."""
    copies: dict[Value, Value] = {}
    twin = replace(function, body=function.body.clone(copies))
    _cut(_strips_along(Program(twin), copies[tile], axis, wanted))
    return twin


def _strips_along(program: Program, tile: Value, axis: int, wanted: int) -> Strips:
    tied = classes(tie for op in program.ops for tie in ties_across_strips(op))
    found = next((each for each in tied if (tile, axis) in each), {WHOLE})
    axes = dict(found)
    if WHOLE in found or len(axes) < len(found):
        raise NoStrips("an operation moves or needs all the elements of its largest tile")
    strips = Strips(program, axes, min(wanted, most_strips(program, axes)))
    strips.check()
    return strips


def _cut(strips: Strips) -> None:
    body = strips.program.body
    compared = _compared(strips)
    if compared:
        _keep_products_apart(strips.program)
    results: dict[Value, Value] = {}
    loops = _rewrite(strips, body, [], results)
    repeats = Counter(inner for loop in loops for op in loop.work for inner in op.walk())
    if any(repeats[op] > 1 and _depends_on_layout(op) for op in compared):
        raise NoStrips("it compares sums that two loops would each compute, and might round differently")
    for op in body.walk():
        op.substitute(results)
    for tidy in (remove_dead, simplify_shapes, merge_common, remove_dead):
        tidy(body)


def _rewrite(strips: Strips, block: Block, outside: list[Op], results: dict[Value, Value]) -> list[StripLoop]:
    """Puts the block's consumers into loops. It may repeat the producers `outside`, as if they stood at its start."""
    *own, last = block.ops
    if not any(map(strips.consumes, block.walk())):
        return []
    block.ops, b, loops = [], Builder(block), []
    for level in levels(strips, [*outside, *own]):
        for op in (op for op in level.short if op not in outside):
            block.ops.append(op)
            for region in op.regions():
                loops += _rewrite(strips, region, strips.producers([op]), results)
        if level.consumers:
            loops.append(StripLoop(b, strips, level.consumers))
            results.update(loops[-1].build())
    block.ops.append(last)
    return loops


# ---- The same bits in every loop


def _compared(strips: Strips) -> list[Op]:
    """The steps towards long tiles of floats that are compared, as in `x == max(x)`.

    All loops must agree on their bits. So no product may then fuse with a sum, as it might in only one of the loops.
    """
    tests = [op for op in strips.program.all(Elementwise) if FUNCTIONS[op.function].predicate]
    steps = strips.producers(op for op in tests if op.result in strips.axes and op.args[0].dtype.is_float)
    inner = (each for op in steps for each in op.walk())
    return [op for op in inner if any(tile in strips.axes and tile.dtype.is_float for tile in op.results)]


def _keep_products_apart(program: Program) -> None:
    """One that names its rounding fuses with no sum."""
    for op in program.all(Elementwise):
        if op.function == "mul" and op.result.dtype.is_float:
            op.rounding = op.rounding or RoundingMode.RN


def _depends_on_layout(op: Op) -> bool:
    """Whether it combines floats in an order that the layout decides, and that matters."""
    if not isinstance(op, ops.Reduce | ops.Scan):
        return False
    steps = op.body.ops[:-1]
    return not all(isinstance(step, Elementwise) and step.function.endswith(("min", "max")) for step in steps)


# ---- Branches


def _with_forks(function: Function) -> Function:
    """A copy in which a branch that reduces or writes, and also gives a long tile, holds all that follows it."""
    twin = function.clone()
    separate_ranges(twin)
    for _ in range(MOST_FORKS):
        program = Program(twin)
        size = largest_tile(program)
        branches = (op for op in program.all(If) if any(result.size >= size for result in op.results))
        if branch := next((op for op in branches if not all(map(_is_repeatable, op.walk()))), None):
            _fork(program.blocks[branch], branch)
    return twin


def _is_repeatable(op: Op) -> bool:
    return not has_effect(op) and not isinstance(op, ops.Reduce | ops.Scan | ops.Extract | ops.Take)


def _fork(block: Block, branch: If) -> None:
    start = block.ops.index(branch) + 1
    for region in branch.regions():
        copies = dict(zip(branch.results, region.yielded))
        region.ops[-1:] = [op.clone(copies) for op in block.ops[start:]]
    block.ops[start:] = [Yield(branch.define(*types_of(block.yielded)).results).define()]
