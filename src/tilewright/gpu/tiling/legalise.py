"""Gives each matmul a form that the target has instructions for."""

from dataclasses import replace

from tilewright.core import dtypes
from tilewright.gpu.config import LARGEST_SCRATCH
from tilewright.gpu.instructions import is_oversized, mma_sync_shape
from tilewright.gpu.options import Context
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.ir.passes import remove_dead
from tilewright.ir.passes.rewriter import Replacement, Rewriter
from tilewright.ir.types import Shape
from tilewright.tile import ops
from tilewright.tile.function import Function

MOST_UNROLLED_SLICES = 8
"""A constant slice of K costs nothing where it lies in registers. More than these go into a loop, to compile fast."""


def legalise_matmuls(function: Function, context: Context) -> None:
    Legaliser(function, context).run()
    remove_dead(function.body)


class Legaliser(Rewriter):
    """Each step gives a matmul that is nearer to legal, which is rewritten in turn."""

    def __init__(self, function: Function, context: Context) -> None:
        super().__init__(function.body)
        self.context = context

    def rewrite_Mma(self, op: ops.Mma) -> Replacement:
        acc, has_instruction = op.acc, mma_sync_shape(op, self.context.target) is not None
        if acc.dtype is dtypes.float16:
            return self.cast(self._matmul(op, acc=self.cast(acc, dtypes.float32)), acc.dtype)

        if op.a.dtype.is_float and op.a.dtype.bitwidth <= 8:
            if not has_instruction:
                self.context.explain(op, f"multiplied as float16: no instruction takes these tiles of {op.a.dtype}")
                return self._matmul(op, a=self.cast(op.a, dtypes.float16), b=self.cast(op.b, dtypes.float16))
            # Tensor cores add fp8 products with about 14 bits, so each matmul starts from zero.
            if not op.fast and constant_of(acc) != 0:
                zero = self.constant(0, acc.dtype, acc.shape)
                return self.apply("add", acc, self._matmul(op, acc=zero, fast=True))

        operand_bytes = (op.a.size + op.b.size) * op.a.dtype.bytes
        if (is_oversized(op) or not has_instruction) and operand_bytes > LARGEST_SCRATCH:
            return self._outer_product(op) if op.a.shape[-1] == 1 else self._in_slices(op, operand_bytes)
        return None

    def _matmul(self, op: ops.Mma, **changes: Value | bool | Shape | None) -> Value:
        return self.emit(replace(op, **changes), changes.get("acc", op.acc).type)[0]  # type: ignore[arg-type,union-attr]

    def _outer_product(self, op: ops.Mma) -> Value:
        acc = op.acc
        a, b = (self.value(ops.Broadcast(self.cast(tile, acc.dtype)), acc.dtype, acc.shape) for tile in (op.a, op.b))
        return self.apply("fma", a, b, acc) if acc.dtype.is_float else self.apply("add", acc, self.apply("mul", a, b))

    def _in_slices(self, op: ops.Mma, operand_bytes: int) -> Value:
        """Ordinary arithmetic reads both operands from shared memory, so it takes as much of K at a time as fits."""
        depth = op.a.shape[-1]
        side = depth // min(1 << ((operand_bytes - 1) // LARGEST_SCRATCH).bit_length(), depth)
        count, rest = divmod(op.multiplied[-1], side)

        def add_slice(number: Value, acc: Value, real: int = side) -> list[Value]:
            a, b = self._slice(op.a, -1, number, side), self._slice(op.b, -2, number, side)
            return [self._matmul(op, a=a, b=b, acc=acc, sides=op.sides and (*op.sides[:-1], real))]

        acc = op.acc
        if count > MOST_UNROLLED_SLICES:
            start, stop, step = (self.constant(bound, dtypes.int32) for bound in (0, count, 1))
            (acc,) = self.for_(start, stop, step, [acc], add_slice)
        else:
            for number in range(count):
                (acc,) = add_slice(self.constant(number, dtypes.int32), acc)
        return add_slice(self.constant(count, dtypes.int32), acc, rest)[0] if rest else acc

    def _slice(self, tile: Value, axis: int, number: Value, side: int) -> Value:
        index, shape = [self.constant(0, dtypes.int32)] * len(tile.shape), list(tile.shape)
        index[axis], shape[axis] = number, side
        return self.value(ops.Extract(tile, tuple(index)), tile.dtype, tuple(shape))
