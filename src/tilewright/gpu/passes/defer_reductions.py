"""Takes the part of a reduction that crosses threads out of the loop that accumulates it.

    for ...:                                  for ...:
        total += sum(tile, axis)     to           partial += sum of the thread's own elements
                                              total += sum(partial, axis)

It holds for any commutative function that both reduces and accumulates. The loop then has no shuffle and no barrier.
It runs once layouts are known, since they say which elements are a thread's own.
"""

from tilewright.gpu.analysis.program import Program, commutes, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Distributed, laid_out, layout_of
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Type
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.tile import ops


def defer_reductions(module: Module, context: Context) -> None:
    partition = module.partitions[0]
    program, deferred = Program(module, partition), False
    for op in program.all(g.Reduce):
        loop, layout = program.parents.get(op), layout_of(op.sources[0], partition.thread_bits)
        bits = linear.axis_bits(op.sources[0].shape)[op.axis]
        if not isinstance(loop, For) or set(bits) <= set(layout.registers):
            continue
        if (way := _way_into_a_total(program, context, loop, op)) and context.allows("deferred_reductions", op):
            _defer(program, loop, op, way, own=tuple(bit for bit in bits if bit in layout.registers))
            context.explain(op, "each thread accumulates its own part, and the parts are combined after the loop")
            program, deferred = Program(module, partition), True
    if deferred:
        remove_dead(partition.body)


def _way_into_a_total(program: Program, context: Context, loop: For, op: g.Reduce) -> list[Op] | None:
    """The reshapes and conversions that the result goes through, and then the step that adds it to a carried value."""
    if len(op.sources) > 1 or not commutes(op):
        return None
    way, value = [], op.result
    while len(users := program.users.get(value, [])) == 1 and isinstance(users[0], ops.Reshape | g.ConvertLayout):
        way.append(users[0])
        value = users[0].result
    step, combiner = users[0] if len(users) == 1 else None, op.body.yielded[0].op
    if not isinstance(step, Elementwise) or not isinstance(combiner, Elementwise) or step not in loop.body.ops:
        return None
    total = next((arg for arg in step.args if origin(arg) is not op.result), None)
    if total is None:
        return None
    is_carried = (total, step.result) in zip(loop.carried, loop.updated)
    is_private = len(program.users[total]) == len(program.users[step.result]) == 1
    is_same_function = step.attributes() == combiner.attributes() and step.rounding is None
    if is_carried and is_same_function and not is_private:
        context.explain(op, "reduced across threads in every iteration: the loop also reads the running total")
    return [*way, step] if is_carried and is_private and is_same_function else None


def _defer(program: Program, loop: For, op: g.Reduce, way: list[Op], own: Bases) -> None:
    step, outer, last = way[-1], program.blocks[loop], loop.body.ops[-1]
    assert isinstance(step, Elementwise) and isinstance(last, Yield)
    position = loop.updated.index(step.result)
    total, carried, start = loop.results[position], loop.carried[position], loop.initial[position]

    with instead_of(loop.body, op) as b:
        part = _within_threads(b, op, own)
        so_far, partial = Value(part.type, name="partial"), Value(part.type, loop)
        (updated,) = b.emit(Elementwise(step.function, (so_far, part), flush=step.flush), part.type)
    loop.body.ops = [each for each in loop.body.ops if each not in way]
    with before(outer, loop) as b:
        identity = b.constant(_identity(op, step), part.dtype, part.shape)
        identity.type = part.type

    def swapped(values: tuple[Value, ...], old: Value, new: Value) -> tuple[Value, ...]:
        return tuple(new if value is old else value for value in values)

    loop.initial = (*loop.initial[:position], identity, *loop.initial[position + 1 :])
    loop.body.args, loop.results = swapped(loop.body.args, carried, so_far), swapped(loop.results, total, partial)
    last.values = swapped(last.values, step.result, updated)

    op.sources = (partial,)
    step.substitute({carried: start})
    step.results, total.op = (total,), step
    with after(outer, loop) as b:
        b.block.ops += [op, *way]


def _identity(op: g.Reduce, step: Elementwise) -> bool | int | float:
    """One that keeps the total's bits if the loop never runs: a sum of -0.0, or an extreme that is a NaN."""
    exact = {"add": -0.0, "min": float("nan"), "max": float("nan")}
    return exact.get(step.function, op.identities[0]) if step.result.dtype.is_float else op.identities[0]


def _within_threads(b: Builder, op: g.Reduce, own: Bases) -> Value:
    """Reduces the index bits `own`, from the highest down. The axis halves each time."""
    (tile,) = op.sources
    for bit in sorted(own, reverse=True):
        assert isinstance(tile.type, Distributed)
        dtype, layout, shape = tile.dtype, tile.type.layout, tile.shape
        apart, halved = (
            (tile.size // (2 * bit), 2, bit),
            (*shape[: op.axis], shape[op.axis] // 2, *shape[op.axis + 1 :]),
        )
        rest = layout.through(linear.project(apart, (apart[0], 1, bit)))
        (tile,) = b.emit(ops.Reshape(tile), laid_out(Type(dtype, apart), layout))
        pairs = g.Reduce((tile,), 1, op.identities, op.body.clone({}))
        (tile,) = b.emit(pairs, laid_out(Type(dtype, (apart[0], 1, bit)), rest))
        (tile,) = b.emit(ops.Reshape(tile), laid_out(Type(dtype, halved), rest))
    return tile
