"""Branches and loops. All threads of a partition take the same path, since conditions are scalars."""

from collections.abc import Sequence

from tilewright.gpu.emit.emitter import Emitter, rules
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Value, Values


def _flattened(e: Emitter, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    return [part for value, model in zip(values, like, strict=True) for part in e.parts(value, model.type)]


@rules(If)
def if_(e: Emitter, op: If) -> Values:
    def branch(block: Block) -> list[Value]:
        e.run(block)
        return _flattened(e, block.yielded, op.results)

    return e.if_(e[op.condition], lambda: branch(op.then), lambda: branch(op.otherwise))


@rules(For)
def for_(e: Emitter, op: For) -> Values:
    def body(*args: Value) -> list[Value]:
        e.define(op.body.args, args)
        e.run(op.body)
        return _flattened(e, op.updated, op.carried)

    return e.for_(e[op.start], e[op.stop], e[op.step], _flattened(e, op.initial, op.carried), body)


@rules(Loop)
def loop(e: Emitter, op: Loop) -> Values:
    def body(*args: Value) -> list[Value]:
        e.define(op.carried, args)
        e.run(op.body)
        return [e[op.body.yielded[0]], *_flattened(e, op.updated, op.carried)]

    return e.loop(_flattened(e, op.initial, op.carried), body)
