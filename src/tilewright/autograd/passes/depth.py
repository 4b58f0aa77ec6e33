"""Splitting the depth of a loop's matmuls: twice the iterations, each over half of the axis that they sum along.

A plain matmul needs that for its stages to fit in shared memory. In attention it halves the tiles of scores, which
would otherwise not fit in the registers beside the sums.
"""

import math
from collections.abc import Sequence

from tilewright.autograd.emitter import inserting
from tilewright.autograd.passes.relayout import Splitter
from tilewright.autograd.structure import applies, has_side_effect, homes_in, substitute
from tilewright.core.dtypes import int32
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import For
from tilewright.ir.nodes import Block, Value, users
from tilewright.tile.ops import Mma, Permute, Reshape

_STAGE_DEPTH_BYTES = 128
"""One swizzle atom. A stage of 128 x 256 that deep takes 48 KiB, so that four fit in shared memory."""
_MOST_LIVE = 256 * 208
"""Words of sums, products and operands in flight. Two consumer warpgroups have 232 to 240 registers a thread."""


def summed_matmuls(terms: Sequence[Value], block: Block) -> list[Mma]:
    """The matmuls of which these tiles are sums; or none, if one of them is anything else."""
    uses = users(block)

    def found_in(tile: Value) -> list[Mma] | None:
        op = tile.op
        if constant_of(tile) == 0:
            return []
        parts = applies(tile, "add")
        if isinstance(op, Reshape | Permute):
            parts = (op.source,)
        elif isinstance(op, Mma) and len(tile.shape) == 2:
            parts = (op.acc,)
        found = [found_in(part) for part in parts]
        if not parts or None in found or op not in block.ops or len(uses[tile]) > 1:
            return None
        return [*(matmul for each in found for matmul in each or ()), *([op] if isinstance(op, Mma) else [])]

    found = [found_in(term) for term in terms]
    return [] if None in found else [op for each in found for op in each or ()]


def parts_for(matmuls: list[Mma], block: Block) -> int:
    """Into how many parts to split the depth of a block's summed matmuls."""
    if not matmuls:
        return 1
    depth, operand = math.gcd(*(op.a.shape[1] for op in matmuls)), matmuls[0].a.dtype
    products = [op.result.size for op in block.walk() if isinstance(op, Mma) and op not in matmuls]
    shrinking = sum(products) + len(matmuls) * max(products, default=0) * operand.bytes // 4
    sums = sum(op.result.size for op in matmuls)
    parts = 1
    while depth % (2 * parts * _STAGE_DEPTH_BYTES // operand.bytes) == 0:
        if products and sums + shrinking // parts <= _MOST_LIVE:
            break
        parts *= 2
    return parts


def compute_part(matmuls: list[Mma], splitter: Splitter) -> None:
    for op in matmuls:
        op.a, op.b = splitter(op.a, 1), splitter(op.b, 0)


def split_loop(body: Block, loop: For, terms: Sequence[Value]) -> None:
    """For a loop that does nothing but add up these terms, and computes their operands by other matmuls."""
    matmuls = summed_matmuls(terms, loop.body)
    is_chain = any(isinstance(op, Mma) and op not in matmuls for op in loop.body.walk())
    parts = parts_for(matmuls, loop.body)
    is_plain = constant_of(loop.step) == 1 and loop.index.dtype.is_signed
    if parts == 1 or not is_chain or not is_plain or any(map(has_side_effect, loop.body.walk())):
        return
    home, ops = homes_in(body)[loop], list(loop.body.ops)
    start, stop = loop.start, loop.stop
    with inserting(home, home.ops.index(loop)) as emitter:
        loop.start, loop.stop = (emitter.apply("mul", bound, parts) for bound in (start, stop))
    with inserting(loop.body, 0) as emitter:
        whole, part = (emitter.apply(function, loop.index, parts) for function in ("floordiv", "mod"))
        part = emitter.cast(part, int32)
    whole.name, part.name, loop.index.name = loop.index.name, "part", f"{loop.index.name}_part"
    substitute(ops, {loop.index: whole})
    _compare_with_index(loop, whole, start, stop, parts)
    compute_part(matmuls, Splitter(body, part, parts))


def _compare_with_index(loop: For, whole: Value, start: Value, stop: Value, parts: int) -> None:
    """Rewrites `whole < bound` and the like as tests of the loop's index, at which the compiler can split the loop."""
    for op in list(loop.body.ops):
        if isinstance(op, Elementwise) and op.function in ("lt", "le") and op.args.count(whole) == 1:
            is_below = op.args[0] is whole
            bound = op.args[1] if is_below else op.args[0]
            with inserting(loop.body, loop.body.ops.index(op)) as emitter:
                within = emitter.apply("min", emitter.apply("max", bound, emitter.apply("sub", start, 1)), stop)
                first = emitter.apply("add", within, 1) if is_below == (op.function == "le") else within
                turn = emitter.apply("mul", first, parts)
            op.function, op.args = ("lt", (loop.index, turn)) if is_below else ("le", (turn, loop.index))
