"""Encloses the work on a kernel's largest tiles in loops of one iteration, which strip-mining can then repeat.

    while work is left:                         while work is left:
        tile = atomic_add(queue, 1)                 tile = atomic_add(queue, 1)
        acc = matmul(tile)              to          for part in range(1):
        atomic_add(out[tile], acc)                      acc = matmul(tile)
        atomic_add(done, 1)                             atomic_add(out[tile], acc)
                                                    atomic_add(done, 1)

What must happen once, such as taking a tile from a queue or setting a flag, stays outside.
"""

from tilewright.core.dtypes import int32
from tilewright.gpu.analysis.matmuls import largest_tile
from tilewright.gpu.analysis.program import Program, inputs
from tilewright.gpu.ir.types import is_tile
from tilewright.gpu.tiling.index_tiles import index_operations, making
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.passes.dead import has_effect
from tilewright.tile.function import Function


def enclose_largest_tiles(function: Function) -> list[For]:
    """One loop for each piece of work on such a tile, but for those that leave a value behind for later."""
    program, loops = Program(function), list[For]()
    size, seen = largest_tile(program), set[Op]()
    while True:
        free = index_operations(program)
        seen.update(op for loop in loops for op in loop.walk())
        largest = (op for op in program.ops if any(is_tile(tile) and tile.size == size for tile in op.results))
        seed = next((op for op in largest if op not in seen and op not in free), None)
        if seed is None:
            remove_dead(function.body)
            return [loop for loop in loops if loop in function.body.walk()]  # and not copied into a later one
        work = _connected(program, seed, free)
        seen |= work
        if loop := _enclose(program, work, free):
            loops.append(loop)
            program = Program(function)


def _connected(program: Program, seed: Op, free: set[Op]) -> set[Op]:
    """The operations that tiles connect to `seed`. The `free` ones do not count, since each user can have a copy."""
    owners = {arg: op for op in program.ops for region in op.regions() for arg in region.args}
    found, pending = {seed}, [seed]
    while pending:
        op = pending.pop()
        defined = [*op.results, *(arg for region in op.regions() for arg in region.args)]
        used = [*op.operands(), *(value for region in op.regions() for value in region.yielded)]
        neighbours = {tile.op or owners[tile] for tile in used if is_tile(tile)}
        for user in (user for tile in defined if is_tile(tile) for user in program.users.get(tile, ())):
            neighbours.add(program.parents[user] if isinstance(user, Yield) else user)
        pending += neighbours - found - free
        found |= neighbours - free
    return found


def _enclose(program: Program, work: set[Op], free: set[Op]) -> For | None:
    """Copies all from the first operation of `work` to its last into a loop, and leaves the scalars for later users."""
    block = _common_block(program, work)
    positions = [program.position(op, block) for op in work]
    start, stop = min(positions), max(positions) + 1
    enclosed = block.ops[start:stop]
    inside = {inner for op in enclosed for inner in op.walk()}

    kept: list[Op] = []
    moved: set[Value] = set()
    has_written = False
    for op in enclosed:
        has_written |= any(map(has_effect, op.walk()))
        is_pinned = has_written and any(inner.effect for inner in op.walk())
        if is_pinned or not work.isdisjoint(op.walk()) or not moved.isdisjoint(inputs(op)):
            moved.update(op.results)
        else:
            kept.append(op)
    if not all(inside.issuperset(program.users.get(value, ())) for value in moved):
        return None

    copied = [*making(program, set().union(*map(inputs, enclosed)), free - inside), *enclosed]
    if any(is_tile(value) and value.op not in copied for op in copied for value in inputs(op)):
        return None

    b, copies = Builder(Block()), dict[Value, Value]()
    b.loc = enclosed[0].loc
    zero, one = b.constant(0, int32), b.constant(1, int32)
    b.for_(zero, one, one, (), lambda _: b.block.ops.extend(op.clone(copies) for op in copied))
    block.ops[start:stop] = [*kept, *b.block.ops]
    loop = b.block.ops[-1]
    assert isinstance(loop, For)
    return loop


def _common_block(program: Program, work: set[Op]) -> Block:
    """The innermost one that holds all these operations."""
    first, *others = ([program.blocks[each] for each in (op, *program.enclosing(op))] for op in work)
    return next(block for block in first if all(block in blocks for blocks in others))
