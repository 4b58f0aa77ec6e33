"""Tells each load by TMA, in a pair of blocks, whether the other block wants the same tile.

Nothing is proved in advance. The producer repeats its index arithmetic for its neighbour, and compares at run time.
Each repeated operation stands beside its original, so a loop over K gains only a test of a flag.
"""

from functools import partial, reduce

from tilewright.core.dtypes import bool_, int32
from tilewright.gpu.analysis import tma
from tilewright.gpu.analysis.program import Program, inputs
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import memory_layout_of
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Effect, Op, Value
from tilewright.tile import ops


class NotRepeatable(Exception):
    """A value differs between blocks, and a loop carries it or counts it."""


def multicast_loads(module: Module, context: Context) -> None:
    if not module.config.paired:
        return
    program = Program(module, module.partitions[1])
    neighbour = Neighbour(program, has_same_block=module.config.parts % 2 == 0)
    for op in program.all(g.TmaLoad):
        assert isinstance(op.slot.op, g.Slot)
        box = tma.load_box(program, op.where, memory_layout_of(op.slot), op.slot.dtype, paired=True)
        if op.slot.op.holder.pipeline.for_epilogue or 1 << len(box.bits) == op.slot.size:
            continue
        try:
            pairs = [(number, neighbour[number]) for number in neighbour.numbers_behind(op.at)]
        except NotRepeatable:
            context.explain(op, "no multicast: its place differs between blocks, and its loop carries that along")
            continue
        op.shared_box = box
        with before(program.blocks[op], op) as b:
            equalities = [b.apply("eq", *pair) for pair in pairs]
            op.multicast = reduce(partial(b.apply, "and"), equalities) if pairs else b.constant(True, bool_)


class Neighbour:
    """What values are in the other block of the pair. Asking for one adds the operations that compute it."""

    def __init__(self, program: Program, has_same_block: bool) -> None:
        self.program = program
        differing: list[Op] = [*program.all(g.Part), *([] if has_same_block else program.all(ops.BlockId))]
        self.varying = program.downstream(op.result for op in differing)
        self.known: dict[Value, Value] = {}

    def numbers_behind(self, value: Value) -> list[Value]:
        """The integers that may differ between blocks and that fix some addresses, a view or a pointer."""
        if value not in self.varying:
            return []
        if isinstance(value.op, g.Locate | ops.View | ops.Advance | ops.ListItem | ops.Assume):
            return [number for operand in value.op.operands() for number in self.numbers_behind(operand)]
        if not value.dtype.is_integer:
            raise NotRepeatable
        return [value]

    def __getitem__(self, value: Value) -> Value:
        for op in self._leading_to(value):
            with after(self.program.blocks[op], op) as b:
                if isinstance(op, ops.BlockId | g.Part):
                    self.known[op.result] = b.value(g.NeighbourId(getattr(op, "axis", None)), int32)
                else:
                    b.block.ops.append(op.clone(self.known))
        return self.known[value]

    def _leading_to(self, value: Value) -> list[Op]:
        """The operations that are still to be repeated for `value`, in program order."""
        needed: set[Op] = set()
        pending = [value]
        while pending:
            value = pending.pop()
            if value in self.known or value not in self.varying or value.op in needed:
                continue
            if value.op is None or any(inner.effect not in (Effect.NONE, Effect.READ) for inner in value.op.walk()):
                raise NotRepeatable
            needed.add(value.op)
            pending += inputs(value.op)
        return [op for op in self.program.ops if op in needed]
