"""Rewrites a function into the forms that suit the target's instructions and registers."""

from dataclasses import replace

from tilewright.core import dtypes
from tilewright.core.target import Target
from tilewright.gpu.survey import Reindexing
from tilewright.gpu.tiling import warp_instruction
from tilewright.ir.arith import Cast
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.layout import linear
from tilewright.tile import ops
from tilewright.tile.function import Function

LARGEST_OPERANDS = 32 * 1024  # bytes, for a product that is done by ordinary arithmetic
LONGEST_CHAIN = 16  # of reshapes and permutes, which the lowering follows by recursion


def prepare(function: Function, target: Target) -> Function:
    twin = function.clone()
    _rewrite(twin.body, target, {})
    remove_dead(twin.body)
    _widen_late(twin.body)
    return twin


def _widen_late(block: Block) -> None:
    """Moves each widening cast down to its first use, so that the tile waits in fewer registers."""
    waiting: dict[Value, Op] = {}
    original, block.ops = block.ops, []

    def place(op: Op) -> None:
        for operand in (operand for inner in op.walk() for operand in inner.operands()):
            if operand in waiting:
                place(waiting.pop(operand))
        block.ops.append(op)

    for op in original:
        for region in op.regions():
            _widen_late(region)
        widens = isinstance(op, Cast) and op.result.size > 1 and op.result.dtype.bytes > op.source.dtype.bytes
        if widens or (isinstance(op, ops.Reshape | ops.Broadcast) and op.source in waiting):
            waiting[op.result] = op
        else:
            place(op)


def _rewrite(block: Block, target: Target, replaced: dict[Value, Value]) -> None:
    b, original = Builder(block), block.ops
    block.ops = []
    for op in original:
        op.substitute(replaced)
        for region in op.regions():
            _rewrite(region, target, replaced)
        if isinstance(op, ops.Mma):
            b.loc = op.loc
            replaced[op.result] = _product(b, op, target)
            replaced[op.result].name = op.result.name
        elif isinstance(op, ops.Permute) and len(chain := _reindexings(op)) > LONGEST_CHAIN:
            b.loc = op.loc
            replaced[op.result] = _at_once(b, chain)
        else:
            block.ops.append(op)


def _reindexings(op: Op | None) -> list[Reindexing]:
    """The reshapes and permutes that end in `op`, last first."""
    chain = []
    while isinstance(op, Reindexing):
        chain.append(op)
        op = op.source.op
    return chain


def _at_once(b: Builder, chain: list[Reindexing]) -> Value:
    """The same as one permutation of the index's bits."""
    source, result = chain[-1].source, chain[0].result
    bits = linear.index_bits(source.shape)
    origins = bits
    for op in chain:
        if isinstance(op, ops.Permute):
            origins = linear.compose(linear.unpermute(op.source.shape, op.axes), origins)
    cube = b.value(ops.Reshape(source), source.dtype, (2,) * len(bits))
    cube = b.value(ops.Permute(cube, tuple(map(bits[::-1].index, origins[::-1]))), source.dtype, cube.shape)
    return b.value(ops.Reshape(cube), source.dtype, result.shape)


def _product(b: Builder, op: ops.Mma, target: Target) -> Value:
    acc = op.acc
    if acc.dtype is dtypes.float16:
        return b.cast(_product(b, replace(op, acc=b.cast(acc, dtypes.float32)), target), acc.dtype)

    native = warp_instruction(op, target) is not None
    if op.a.dtype.is_float and op.a.dtype.bitwidth <= 8:
        if not native:
            return _product(b, replace(op, a=b.cast(op.a, dtypes.float16), b=b.cast(op.b, dtypes.float16)), target)
        if not op.fast:  # Tensor cores add fp8 products with about 14 bits, so each call starts from zero.
            alone = replace(op, acc=b.constant(0, acc.dtype, acc.shape), fast=True)
            return b.apply("add", acc, _product(b, alone, target))

    if not native and (op.a.size + op.b.size) * op.a.dtype.bytes > LARGEST_OPERANDS:
        if op.a.shape[-1] == 1:
            return _outer_product(b, op)
        for half in range(2):
            acc = _product(b, replace(op, a=_half(b, op.a, -1, half), b=_half(b, op.b, -2, half), acc=acc), target)
        return acc
    return b.emit(replace(op), acc.type)[0]


def _outer_product(b: Builder, op: ops.Mma) -> Value:
    acc = op.acc
    factors = [b.value(ops.Broadcast(b.cast(tile, acc.dtype)), acc.dtype, acc.shape) for tile in (op.a, op.b)]
    return b.apply("fma", *factors, acc) if acc.dtype.is_float else b.apply("add", acc, b.apply("mul", *factors))


def _half(b: Builder, tile: Value, axis: int, which: int) -> Value:
    halved = [i == len(tile.shape) + axis for i in range(len(tile.shape))]
    index = tuple(b.constant(which * here, dtypes.int32) for here in halved)
    return b.value(ops.Extract(tile, index), tile.dtype, tuple(side >> here for side, here in zip(tile.shape, halved)))
