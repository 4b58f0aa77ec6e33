"""Turning what the front end has emitted into thread IR."""

from tilewright.core import dtypes
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.ir.arith import Cast, Constant, Elementwise
from tilewright.ir.control import If
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.ir.passes import fold, merge_common, remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Type
from tilewright.simt.context import Allocation
from tilewright.thread import ops as t
from tilewright.thread import simt
from tilewright.tile import ops

SHORT_BRANCH = 32  # operations
MOST_PRINTED = 32  # arguments of the device's printf


def finish(body: Block, allocations: dict[Value, Allocation]) -> int:
    """Returns the bytes of shared memory, up to where those that depend on the arguments start."""
    _Legaliser(body).run()
    remove_dead(body)
    size = _place(body, allocations)
    body.ops.insert(0, t.SharedBase().define(Type(dtypes.int32)))  # to be the only one, once they are merged
    for tidy in (fold, _speculate, merge_common, remove_dead):
        tidy(body)
    used = users(body)
    for op in body.walk():
        if isinstance(op, t.Atomic | simt.MbarrierSignal) and used.keys().isdisjoint(op.results):
            op.results = ()
    return size


def _speculate(block: Block) -> None:
    """Moves integer arithmetic out of short branches, so that guarded accesses can share their addresses' parts."""
    original, block.ops = block.ops, []
    for op in original:
        for region in op.regions():
            _speculate(region)
            if isinstance(op, If) and sum(1 for _ in region.walk()) <= SHORT_BRANCH:
                inner, region.ops = region.ops, []
                staying: set[Value] = set()
                for each in inner:
                    moves = _is_cheap(each) and staying.isdisjoint(each.operands())
                    (block if moves else region).ops.append(each)
                    staying.update(() if moves else each.results)
        block.ops.append(op)


def _is_cheap(op: Op) -> bool:
    is_simple = isinstance(op, Constant | Cast) or (
        isinstance(op, Elementwise) and op.function in ("add", "sub", "mul")
    )
    return is_simple and all(value.dtype.is_integer and not value.shape for value in (*op.operands(), op.result))


def _place(body: Block, allocations: dict[Value, Allocation]) -> int:
    """The most aligned arrays go first, which wastes the least."""
    wanted = [
        (op, allocations[op.result]) for op in body.walk() if isinstance(op, Constant) and op.result in allocations
    ]
    end = 0
    for offset, allocation in sorted(wanted, key=lambda pair: (pair[1].bytes is None, -pair[1].alignment)):
        offset.value = start = -(-end // allocation.alignment) * allocation.alignment
        end = start + (allocation.bytes or 0)
    return end


class _Legaliser(Rewriter):
    """Replaces the few tile operations that the functions in common with tile code emit."""

    def rewrite_Broadcast(self, op: ops.Broadcast) -> Replacement:
        size = op.result.size
        copies = t.Pick(op.source, 0, (0,) * (size.bit_length() - 1))
        return self.emit(copies if size.bit_count() == 1 else t.Concat((op.source,) * size), op.result.type)

    def rewrite_Assert(self, op: ops.Assert) -> Replacement:
        for holds in self.elements(op.condition):
            self.if_(self.apply("not", holds), lambda: self.emit(t.Fail(op.message)))
        return ()

    def rewrite_Print(self, op: ops.Print) -> Replacement:
        texts = [text.replace("%", "%%") for text in op.texts]
        template, numbers = texts[0], []
        for arg, conversion, text in zip(op.args, op.conversions, texts[1:]):
            if arg.dtype.is_integer and arg.dtype.bitwidth == 64:
                conversion = f"{conversion[:-1]}ll{conversion[-1]}"
            template += (f"[{', '.join([conversion] * arg.size)}]" if arg.shape else conversion) + text
            promoted = dtypes.float64 if arg.dtype.is_float else arg.dtype if arg.dtype.bytes >= 4 else dtypes.int32
            numbers += self.elements(self.cast(arg, promoted))
        if len(numbers) > MOST_PRINTED:
            raise TileUnsupportedFeatureError(f"A thread can print {MOST_PRINTED} numbers at once", op.loc)
        return self.emit(t.Printf(template, tuple(numbers)))

    def elements(self, value: Value) -> list[Value]:
        return [self.value(t.Pick(value, at, ()), value.dtype) for at in range(value.size)] if value.shape else [value]
