"""Letting the tensor cores do the sum in `acc + a @ b`."""

from tilewright.core.dtypes import float32, int32
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.nodes import Block, Op, users
from tilewright.tile.ops import Mma


def mma_accumulate(block: Block) -> None:
    """Turns `acc + mma(a, b, zeros)` into `mma(a, b, acc)`, where the sum is the product's only use."""
    if not any(map(_starts_from_zero, block.walk())):
        return
    uses = users(block)
    for inner in [block, *(region for op in block.walk() for region in op.regions())]:
        products = {op.result: op for op in inner.ops if isinstance(op, Mma) and _starts_from_zero(op)}
        for position, op in enumerate(inner.ops):
            if not (isinstance(op, Elementwise) and op.function == "add") or op.rounding or op.flush:
                continue
            for addend, term in (op.args, op.args[::-1]):
                if (product := products.get(term)) and len(uses[term]) == 1:
                    fused = inner.ops[position] = Mma(product.a, product.b, addend, sides=product.sides)
                    fused.loc, fused.results = product.loc, op.results
                    fused.result.op = fused
                    break


def _starts_from_zero(op: Op) -> bool:
    """fp8 is left out: summing apart is how kernels keep its accumulation precise."""
    if not isinstance(op, Mma) or (op.a.dtype.is_float and op.a.dtype.bitwidth < 16):
        return False
    return op.acc.dtype in (float32, int32) and constant_of(op.acc) == 0
