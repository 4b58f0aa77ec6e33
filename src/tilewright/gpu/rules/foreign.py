"""Per-thread code inside a tile kernel."""

from collections.abc import Sequence

from tilewright.core.dtypes import int32
from tilewright.gpu.emitter import Emitter, vector
from tilewright.gpu.lowering import Lowering, statements
from tilewright.gpu.team import SharedTile
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.parser import parse_block
from tilewright.ir.types import Handle
from tilewright.layout import linear
from tilewright.layout.shared import CHUNK, SharedLayout
from tilewright.thread import ops as t
from tilewright.thread import simt  # noqa: F401 (declares operations)
from tilewright.tile.foreign import PerBlock, PerElement

MOST_COPIED = 4096
"""A routine is copied for each of a thread's elements while that makes no more operations than this."""


def _inline(b: Emitter, routine: Block, args: Sequence[Value], shared: Value | None = None) -> Values:
    copy = routine.clone({})
    mapping = dict(zip(copy.args, args, strict=True))
    if shared is not None:
        mapping |= {op.result: shared for op in copy.walk() if isinstance(op, t.SharedBase)}
    for op in copy.walk():
        op.substitute(mapping)
    b.block.ops += copy.ops[:-1]
    return copy.yielded


@statements(PerElement)
def per_element(lw: Lowering, op: PerElement) -> None:
    b, routine, layout = lw.b, parse_block(op.routine), lw.layout(op.results[0])
    count, args = layout.count, [lw.get(arg, layout) for arg in op.args]
    if count * sum(1 for _ in routine.walk()) <= MOST_COPIED:
        elements = [[b.value(t.Pick(arg, at, ()), arg.dtype) for arg in args] for at in range(count)]
        results = [b.concat(column) for column in zip(*(_inline(b, routine, each) for each in elements))]
    else:
        inputs = [b.variable(arg) for arg in args]
        outputs = [b.emit(t.Variable(), Handle(result.dtype, vector(count)))[0] for result in op.results]

        def one(at: Value) -> None:
            element = [b.value(t.Get(each, at if each.size > 1 else None), each.dtype) for each in inputs]
            for output, value in zip(outputs, _inline(b, routine, element)):
                b.emit(t.Set(output, value, at))

        b.for_(b.int32(0), b.int32(count), b.int32(1), (), one)
        results = [b.get(output) for output in outputs]
    for result, registers in zip(op.results, results):
        lw.define(result, registers, layout)


@statements(PerBlock)
def per_block(lw: Lowering, op: PerBlock) -> None:
    b, team = lw.b, lw.team
    tiles = [arg for arg in op.args if arg.shape]
    held = [(lw.get(arg, layout), layout) for arg in op.args for layout in [lw.current(arg)]]
    sizes = [-(-tile.size * tile.dtype.bytes // CHUNK) * CHUNK for tile in tiles]
    address = team.scratch(sum(sizes) + op.alignment - CHUNK + op.shared_bytes)

    args, copies, room = [], [], iter(sizes)
    for arg, (registers, layout) in zip(op.args, held):
        args.append(address if arg.shape else registers)
        if arg.shape:
            copies.append(
                SharedTile(address, SharedLayout.ordered(linear.index_bits(arg.shape), arg.dtype.bytes), arg.dtype)
            )
            team.write(copies[-1], registers, layout)
            address = b.add(address, next(room))
    team.sync()
    own = b.apply("and", b.add(address, op.alignment - 1), b.constant(-op.alignment, int32))
    _inline(b, parse_block(op.routine), args, own)
    team.sync()
    for result, copy in zip(op.results, copies):
        lw.define(result, team.read(copy, lw.layout(result)))
