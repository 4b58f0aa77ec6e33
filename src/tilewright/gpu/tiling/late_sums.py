"""Adds the result of a loop's last matmul to its sum in the next iteration, so that the matmul stays in flight.

A matmul that starts from zero, as those of float8 do, must finish before its result is added. In attention, that wait
and the sum would lie between an iteration's second matmul and the next one's first:

    for ...:                                  for ...:
        s = q k'                                  s = q k'
        p, decay = softmax(s)                     acc = acc * decay + part          # of the iteration before
        part = p v                                p, decay = softmax(s)
        acc = acc * decay + part                  part = p v
                                              acc = acc * decay + part

The loop starts with factors of 1 and a part of -0.0, which leave any sum as it is.
"""

from tilewright.core.target import WARPGROUP_THREADS
from tilewright.gpu.analysis.matmuls import is_chained
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.analysis.registers import MOST_TILE_WORDS, peak_words
from tilewright.gpu.instructions import wgmma_obstacle
from tilewright.gpu.ir.editing import after, before
from tilewright.gpu.options import Context
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, Yield
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.passes import remove_dead
from tilewright.tile import ops
from tilewright.tile.function import Function


def postpone_sums(function: Function, context: Context) -> None:
    if context.obstacle("wgmma") or context.obstacle("in_flight"):
        return
    for number, loop in enumerate(Program(function).all(For)):
        if sum(isinstance(op, ops.Mma) for op in loop.body.ops) < 2 or not (found := Sum.of(Program(function), loop)):
            continue
        if not _has_registers(function, context, number):
            context.explain(found.matmul, "its result is added within its iteration: it would take too many registers")
        elif context.allows("late_sums", found.matmul):
            found.postpone()
            context.explain(found.matmul, "its result is added in the next iteration")


def _has_registers(function: Function, context: Context, number: int) -> bool:
    """Only two warpgroups that have a multiprocessor to themselves hold a third accumulator for nothing."""
    twin = function.clone()
    program = Program(twin)
    found = Sum.of(program, program.all(For)[number])
    assert found is not None
    is_alone = found.matmul.result.shape[0] >= WARPGROUP_THREADS and (function.hints.occupancy or 1) == 1
    if not is_alone or context.options.spilled:
        return False
    found.postpone()
    return peak_words(Program(twin)) <= MOST_TILE_WORDS


class Sum:
    """A loop's update of the form `total * factor + part * factor`. Each factor is a broadcast, and may be absent."""

    def __init__(self, program: Program, loop: For, matmul: ops.Mma, total: Value, steps: list[Op]) -> None:
        self.program, self.loop, self.matmul, self.total, self.steps = program, loop, matmul, total, steps

    @staticmethod
    def of(program: Program, loop: For) -> "Sum | None":
        """The one that the loop's last matmul goes into, if that follows from an earlier matmul."""
        last = [op for op in loop.body.ops if isinstance(op, ops.Mma)][-1]
        if wgmma_obstacle(last) or last.sides or len(last.result.shape) != 2 or not last.result.dtype.is_float:
            return None
        if constant_of(last.acc) != 0 or not is_chained(program, last):
            return None
        for total, updated in zip(loop.carried, loop.updated):
            add = updated.op
            if not _is(add, "add") or program.users[updated] != loop.body.ops[-1:]:
                continue
            assert isinstance(add, Elementwise)
            terms = dict(_term(program, arg) for arg in add.args)
            if terms.keys() == {total, last.result} and all(len(program.users[tile]) == 1 for tile in terms):
                return Sum(program, loop, last, total, [*(op for steps in terms.values() for op in steps), add])
        return None

    def postpone(self) -> None:
        """The loop carries the part and the factors too. Its sum is then always one part behind."""
        loop, outer, end = self.loop, self.program.blocks[self.loop], self.loop.body.ops[-1]
        assert isinstance(end, Yield)
        factors = list(dict.fromkeys(op.source for op in self.steps if isinstance(op, ops.Broadcast)))
        inputs, position = (self.matmul.result, *factors), loop.carried.index(self.total)
        with before(outer, loop) as b:
            loop.initial += tuple(b.constant(1 if tile in factors else -0.0, tile.dtype, tile.shape) for tile in inputs)

        arriving = tuple(Value(tile.type) for tile in inputs)
        loop.body.args += arriving
        with after(loop.body, next(op for op in loop.body.ops if isinstance(op, ops.Mma))) as b:
            behind = self._repeat(b, (self.total, *inputs), (self.total, *arriving))
        end.values = (*end.values[:position], behind, *end.values[position + 1 :], *inputs)

        whole, left = loop.results[position], tuple(Value(tile.type, loop) for tile in (self.total, *inputs))
        loop.results = (*loop.results[:position], left[0], *loop.results[position + 1 :], *left[1:])
        with after(outer, loop) as b:
            self._repeat(b, (self.total, *inputs), left)
            b.block.ops[-1].results, whole.op = (whole,), b.block.ops[-1]
        remove_dead(self.program.body)

    def _repeat(self, b: Builder, old: Values, new: Values) -> Value:
        """The same steps on other values."""
        mapping = dict(zip(old, new))
        b.block.ops += [op.clone(mapping) for op in self.steps]
        return b.block.ops[-1].result


def _is(op: Op | None, function: str) -> bool:
    return isinstance(op, Elementwise) and op.function == function and not op.rounding and not op.flush


def _term(program: Program, value: Value) -> tuple[Value, list[Op]]:
    """The tile that `value` is a multiple of, and the steps that scale it."""
    op = value.op
    if isinstance(op, Elementwise) and _is(op, "mul") and len(program.users[value]) == 1:
        for tile, factor in op.args, op.args[::-1]:
            if isinstance(factor.op, ops.Broadcast):
                return tile, [factor.op, op]
    return value, []
