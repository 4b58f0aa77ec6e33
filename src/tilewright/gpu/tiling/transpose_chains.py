"""Transposes the arithmetic between two matmuls, so that the second finds its operand in the first one's registers.

wgmma takes only its left operand from registers, and only as an accumulator holds it: row by row. Attention that is
written as on the left sends its weights through shared memory, and reduces them across warps. It becomes the right:

    s = k q';  p = softmax(s, axis=0)           s = q k';  p = softmax(s, axis=1)
    acc += v' p                                 acc += p v

A family is the tiles that elementwise steps, reductions and control flow make from the results of matmuls. It is
transposed as a whole or not at all. The transpositions at its edges move no data: they end up in layouts and
descriptors, or cancel the kernel's own.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.gpu.analysis.matmuls import waits_for_matmul
from tilewright.gpu.analysis.program import Program, is_load, origin
from tilewright.gpu.instructions import wgmma_obstacle
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.options import Context
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import joins
from tilewright.ir.nodes import Block, Op, Value, Values
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.ir.types import Type
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.shapes import simplify_shapes

Family = frozenset[Value]

Symmetric = Elementwise | Cast | Select | Bitcast | ops.Broadcast | ops.Reduce | ops.Scan
"""The operations that give the transposed result from transposed operands, once any axis is exchanged."""


def transpose_chains(function: Function, context: Context) -> None:
    program = Program(function)
    if context.obstacle("wgmma") or len(program.all(ops.Mma)) < 2:
        return
    families = families_of(program)
    votes = _votes(program, families)
    chosen = [op for op in program.all(ops.Mma) if op.result in families and votes[families[op.result]] > 0]
    if not chosen or not context.allows("transposed_chains", chosen[0]):
        return

    transpose_tiles(program, {tile for op in chosen for tile in families[op.result]})
    for op in chosen:
        context.explain(op, "computed transposed, so that a result stays in registers for the next matmul")


# ---- Which tiles to transpose


def families_of(program: Program) -> dict[Value, Family]:
    """The family of each tile that has one."""
    links = [link for op in program.ops for link in _links(op) if len(link[0].shape) == 2]
    members = _reached([op.result for op in program.all(ops.Mma) if len(op.result.shape) == 2], links)
    links = [link for link in links if link[0] in members]
    links += [(new, old) for old, new in links]
    families: dict[Value, Family] = {}
    for op in program.all(ops.Mma):
        if op.result in members and op.result not in families:
            family = _reached([op.result], links)
            families |= dict.fromkeys(family, family)
    return families


def _reached(seeds: list[Value], links: list[tuple[Value, Value]]) -> frozenset[Value]:
    followers = defaultdict(list)
    for old, new in links:
        followers[old].append(new)
    reached, pending = set(seeds), list(seeds)
    while pending:
        fresh = set(followers[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    return frozenset(reached)


def _links(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each tile that `op` takes, with those that it makes of it and that must have the same orientation."""
    if isinstance(op, Symmetric):
        yield from ((operand, result) for operand in op.operands() for result in op.results)
    elif isinstance(op, ops.Mma):
        yield op.acc, op.result
    else:
        yield from ((source, value) for value, sources in joins(op) for source in sources)


def _votes(program: Program, families: dict[Value, Family]) -> Counter[Family]:
    """How many more operands would come straight from registers, with each family transposed."""
    matmuls = [op for op in program.all(ops.Mma) if op.result in families]
    fixed = {families[op.result] for op in matmuls if wgmma_obstacle(transposed_matmul(Builder(Block()), op))}
    votes: Counter[Family] = Counter()
    for op in matmuls:
        own = families[op.result]
        for operand, is_right in (op.a, False), (op.b, True):
            if waits_for_matmul(program, op, operand):
                is_permuted = isinstance(operand.op, ops.Permute)
                maker = families.get(operand.op.source if isinstance(operand.op, ops.Permute) else operand)
                if maker and not (is_right and own in fixed):
                    votes[own] += 1 if is_right else -1
                    votes[maker] += 1 if is_right != is_permuted else -1
            elif not is_right and not is_load(origin(operand).op) and not program.is_invariant(op, operand):
                votes[own] -= 1
    return Counter({family: count for family, count in votes.items() if family not in fixed})


# ---- Transposing them


def transpose_tiles(program: Program, tiles: set[Value]) -> None:
    """Has the function compute the transposes of these tiles, which belong to families, in their place."""
    for op in program.ops:
        if not tiles.isdisjoint(op.results):
            _transpose(program.blocks[op], op, tiles)
    for clean_up in (simplify_shapes, merge_common, remove_dead):
        clean_up(program.body)


def transposed(b: Builder, tile: Value) -> Value:
    """With the last two axes swapped."""
    *batch, rows, columns = range(len(tile.shape))
    axes = (*batch, columns, rows)
    if isinstance(tile.op, ops.Permute) and tile.op.axes == axes:
        return tile.op.source
    return b.value(ops.Permute(tile, axes), tile.dtype, tuple(tile.shape[axis] for axis in axes))


def transposed_matmul(b: Builder, op: ops.Mma) -> ops.Mma:
    """(A B + C)' = B' A' + C'. The new operation is not yet in any block."""
    sides = op.sides and (op.sides[1], op.sides[0], op.sides[2])
    return replace(op, a=transposed(b, op.b), b=transposed(b, op.a), acc=transposed(b, op.acc), sides=sides)


def _transpose(block: Block, op: Op, tiles: set[Value]) -> None:
    """Has `op` make the transposes of its results that are among `tiles`, between transpositions that undo that."""
    if isinstance(op, If | For | Loop):
        transpose_joins(block, op, [result in tiles for result in op.results])
        return
    with before(block, op) as b:
        if isinstance(op, ops.Mma):
            new = transposed_matmul(b, op)
            op.a, op.b, op.acc, op.sides = new.a, new.b, new.acc, new.sides
        else:
            op.substitute({operand: transposed(b, operand) for operand in op.operands()})
    if isinstance(op, ops.Reduce | ops.Scan):
        op.axis = 1 - op.axis
    with after(block, op) as b:
        op.results = tuple(_stand_in(b, result) for result in op.results)


def transpose_joins(block: Block, op: If | For | Loop, chosen: list[bool]) -> None:
    """Has control flow hand on the transposes of some of its values, `chosen` in the order of its results."""

    def changed(change: Callable[[Builder, Value], Value], b: Builder, values: Values) -> Values:
        """An index or a flag may stand before the values that are handed on."""
        marks = [False] * (len(values) - len(chosen)) + chosen
        return tuple(change(b, value) if is_chosen else value for value, is_chosen in zip(values, marks))

    for region in op.regions():
        end = region.ops[-1]
        assert isinstance(end, Yield)
        with before(region, end) as b:
            end.values = changed(transposed, b, end.values)
    if not isinstance(op, If):
        with before(block, op) as b:
            op.initial = changed(transposed, b, op.initial)
        with before(op.body, op.body.ops[0]) as b:
            op.body.args = changed(_stand_in, b, op.body.args)
    with after(block, op) as b:
        op.results = changed(_stand_in, b, op.results)


def _stand_in(b: Builder, tile: Value) -> Value:
    """A new value in the place of `tile`, for its transpose. `tile` is made from that, so its users see no change."""
    new = Value(Type(tile.dtype, tile.shape[::-1]), tile.op, tile.name)
    tile.op = transposed(b, new).op
    assert tile.op
    tile.op.results = (tile,)
    return new
