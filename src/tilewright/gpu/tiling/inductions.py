"""Has a loop carry one number where it carried a tile of offsets that all advance together, as Triton's kernels do.

    for k in ...:                           for k in ...:
        load(at)              becomes           load(start + moved)
        at += step                              moved += step

The tile is then rematerialised by whoever needs it, and takes none of the registers of the warps that compute.
"""

from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.options import Context
from tilewright.ir.arith import Constant, Elementwise
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Loop, Yield
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Type
from tilewright.tile import ops
from tilewright.tile.function import Function


def shrink_inductions(function: Function, context: Context) -> None:
    program, has_changed = Program(function), False
    for loop in (op for op in program.ops if isinstance(op, For | Loop)):
        for position, (tile, updated) in enumerate(zip(loop.carried, loop.updated)):
            is_offsets = tile.size > 1 and tile.dtype.is_integer and loop.initial[position] in program.rematerialised
            if is_offsets and (step := _step(tile, updated)) and context.allows("scalar_inductions", loop):
                _carry_a_scalar(program, loop, position, step)
                context.explain(loop, "it carries one number for a tile of offsets that advance together")
                has_changed = True
    if has_changed:
        remove_dead(function.body)


def _step(tile: Value, updated: Value) -> Value | None:
    """The tile of equal elements that an iteration adds to `tile`, or subtracts from it."""
    match updated.op:
        case Elementwise("add" | "sub", (first, step)) if first is tile and _is_uniform(step):
            return step
        case Elementwise("add", (step, second)) if second is tile and _is_uniform(step):
            return step
    return None


def _is_uniform(tile: Value) -> bool:
    return isinstance(tile.op, Constant) or (isinstance(tile.op, ops.Broadcast) and not tile.op.source.shape)


def _carry_a_scalar(program: Program, loop: For | Loop, position: int, step: Value) -> None:
    """The old tiles keep their users, and get new definitions."""
    body, outer, start = loop.body, program.blocks[loop], loop.initial[position]
    tile, result, update = loop.carried[position], loop.results[position], loop.updated[position].op
    moved, total = Value(Type(tile.dtype), name="moved"), Value(Type(tile.dtype), loop)
    last = body.ops[-1]
    assert isinstance(update, Elementwise) and isinstance(last, Yield)

    def define(b: Builder, old: Value, distance: Value) -> None:
        old.op = b.apply("add", start, b.value(ops.Broadcast(distance), old.dtype, old.shape)).op
        b.block.ops[-1].results = (old,)

    def with_replaced(values: tuple[Value, ...], new: Value) -> tuple[Value, ...]:
        """The carried values come last among a body's arguments, and among what it yields."""
        at = len(values) - len(loop.results) + position
        return (*values[:at], new, *values[at + 1 :])

    with before(outer, loop) as b:
        loop.initial = with_replaced(loop.initial, b.constant(0, tile.dtype))
    with before(body, body.ops[0]) as b:
        define(b, tile, moved)
    with before(body, last) as b:
        last.values = with_replaced(last.values, b.apply(update.function, moved, _scalar(b, step)))
    with after(outer, loop) as b:
        define(b, result, total)
    body.args, loop.results = with_replaced(body.args, moved), with_replaced(loop.results, total)


def _scalar(b: Builder, uniform: Value) -> Value:
    if isinstance(uniform.op, Constant):
        return b.constant(uniform.op.value, uniform.dtype)
    assert isinstance(uniform.op, ops.Broadcast)
    return uniform.op.source
