"""Per-thread code inside a tile kernel."""

from collections.abc import Sequence

from tilewright.core.dtypes import int32
from tilewright.gpu.emit.builder import vector
from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.gpu.emit.shared import Scratch, SharedTile
from tilewright.gpu.ir import ops as g
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.parser import parse_block
from tilewright.ir.types import Handle
from tilewright.layout import linear
from tilewright.layout.shared import SharedLayout
from tilewright.thread import ops as t
from tilewright.thread import simt  # noqa: F401 (declares operations)
from tilewright.tile.foreign import PerElement

MOST_COPIED = 4096
"""A routine is copied for each of a thread's elements while that makes no more operations than this. Else it loops."""


def _inline(e: Emitter, routine: Block, args: Sequence[Value], shared: Value | None = None) -> Values:
    copy = routine.clone({})
    mapping = dict(zip(copy.args, args, strict=True))
    if shared is not None:
        mapping |= {op.result: shared for op in copy.walk() if isinstance(op, t.SharedBase)}
    for op in copy.walk():
        op.substitute(mapping)
    e.block.ops += copy.ops[:-1]
    return copy.yielded


@rules(PerElement)
def per_element(e: Emitter, op: PerElement) -> list[Value]:
    routine, count, args = parse_block(op.routine), e.layout(op.results[0]).count, [e[arg] for arg in op.args]
    if count * sum(1 for _ in routine.walk()) <= MOST_COPIED:
        elements = [[e.value(t.Pick(arg, at, ()), arg.dtype) for arg in args] for at in range(count)]
        return [e.concat(column) for column in zip(*(_inline(e, routine, each) for each in elements))]

    inputs = [e.variable(arg) for arg in args]
    outputs = [e.emit(t.Variable(), Handle(result.dtype, vector(count)))[0] for result in op.results]

    def one(at: Value) -> None:
        element = [e.value(t.Get(each, at if each.size > 1 else None), each.dtype) for each in inputs]
        for output, value in zip(outputs, _inline(e, routine, element)):
            e.emit(t.Set(output, value, at))

    e.for_(e.int32(0), e.int32(count), e.int32(1), (), one)
    return [e.get(output) for output in outputs]


@rules(g.PerBlock)
def per_block(e: Emitter, op: g.PerBlock) -> list[Value]:
    """The scratch holds a row-major copy of each tile, and then the routine's own memory."""
    scratch, args, copies = Scratch(e, op.scratch), [], []
    for arg in op.args:
        if not arg.shape:
            args.append(e[arg])
            continue
        layout = SharedLayout.ordered(linear.index_bits(arg.shape), arg.dtype.bytes)
        copy = SharedTile(scratch.take(layout.bytes), layout, arg.dtype)
        copy.write(e, e[arg], e.layout(arg))
        copies.append(copy)
        args.append(copy.address)
    own = e.apply("and", e.add(scratch.take(0), op.alignment - 1), e.constant(-op.alignment, int32))
    e.barrier()
    _inline(e, parse_block(op.routine), args, own)
    e.barrier()
    return [copy.read(e, e.layout(result)) for copy, result in zip(copies, op.results)]
