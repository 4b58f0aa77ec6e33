"""Scaling the rows of a loop's matmul after it, and not those of its left operand before the loop.

Attention's gradient multiplies `d_out / total` by the values. As `(d_out @ values) / total`, the operand goes from
memory straight to the tensor cores, and takes no second buffer from the loop's stages. The factor costs nothing, as
it joins the subtraction that follows.
"""

from tilewright.autograd.emitter import inserting
from tilewright.autograd.ops import Read, cotangent_dtype
from tilewright.autograd.structure import applies, defined_in, substitute
from tilewright.ir.arith import Cast, constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value
from tilewright.tile.ops import Broadcast, Mma, Reshape


def postpone_row_factors(body: Block) -> bool:
    """Gives whether there were any."""
    found = False
    for loop in [op for op in body.ops if isinstance(op, For)]:
        inside = defined_in(loop.body)
        for op in list(loop.body.ops):
            if isinstance(op, Mma) and op.a not in inside and constant_of(op.acc) == 0:
                found |= _postpone(body, loop, op)
    return found


def _postpone(body: Block, loop: For, matmul: Mma) -> bool:
    rounding, result = matmul.a.op, matmul.result
    operands = applies(rounding.source, "mul") if isinstance(rounding, Cast) and len(result.shape) == 2 else ()
    for tile, factor in (operands, operands[::-1]) if operands else ():
        loaded = _loaded(tile)
        rows = factor.op.source if isinstance(factor.op, Broadcast) else factor
        if loaded and loaded.dtype is matmul.a.dtype and (rows.shape, rows.dtype) == ((tile.shape[0], 1), result.dtype):
            with inserting(body, body.ops.index(loop)) as emitter:
                matmul.a = emitter.reshape(loaded, tile.shape)
            position = loop.body.ops.index(matmul) + 1
            later = loop.body.ops[position:]
            with inserting(loop.body, position) as emitter:
                scaled = emitter.apply("mul", result, emitter.broadcast(rows, result.shape))
            substitute(later, {result: scaled})
            return True
    return False


def _loaded(tile: Value) -> Value | None:
    """The loaded tile of which this is a widened form."""
    while isinstance(tile.op, Reshape | Cast) and _is_exact(tile.op):
        tile = tile.op.source
    return tile if isinstance(tile.op, Read) else None


def _is_exact(op: Reshape | Cast) -> bool:
    return isinstance(op, Reshape) or op.result.dtype is cotangent_dtype(op.source.dtype)
