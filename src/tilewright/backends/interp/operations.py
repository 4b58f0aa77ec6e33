"""What each operation on tiles computes. A rule gives the result, or a sequence if there may be several."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.backends.interp.state import Frame
from tilewright.backends.messages import corner, failed_assertion, printed
from tilewright.core.dtypes import DType, float32, float64
from tilewright.ir import numerics
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.nodes import Op, Value
from tilewright.ir.numerics import Array
from tilewright.ir.rules import Rules
from tilewright.tile import notes, ops
from tilewright.tile.contraction import Contract

rules = Rules("the interpreter")

_JUNK = 0x5A5A5A5A5A5A5A5A


def undefined(value: Value) -> Array:
    """A tile for `value` whose elements will be noticed if they reach a result."""
    dtype = value.dtype
    junk = math.nan if dtype.is_float else dtype.wrap(_JUNK) if dtype.is_integer else 1
    return np.full(value.shape, numerics.constant(junk, dtype))


# ---- Arithmetic. In the body of a fold, a scalar operand is a whole array.


@rules(Elementwise)
def _elementwise(op: Elementwise, frame: Frame) -> Array:
    compute = numerics.implementation(op.function, op.args[0].type.dtype, op.rounding, op.flush)
    return compute(*[frame[arg] for arg in op.args])


@rules(Select)
def _select(op: Select, frame: Frame) -> Array:
    return np.where(frame[op.condition], frame[op.if_true], frame[op.if_false])


@rules(Cast)
def _cast(op: Cast, frame: Frame) -> Array:
    return numerics.cast(frame[op.source], op.source.dtype, op.result.dtype, op.rounding)


@rules(Bitcast)
def _bitcast(op: Bitcast, frame: Frame) -> Array:
    result = numerics.bitcast(frame[op.source], op.source.dtype, op.result.dtype)
    return result if op.source.shape == op.result.shape else result.reshape(op.result.shape)


# ---- The grid


@rules(ops.BlockId)
def _block_id(op: ops.BlockId, frame: Frame) -> Array:
    return numerics.constant(frame.block[op.axis], op.result.dtype)


@rules(ops.NumBlocks)
def _num_blocks(op: ops.NumBlocks, frame: Frame) -> Array:
    return numerics.constant(frame.launch.grid[op.axis], op.result.dtype)


@rules(ops.AwaitGrid, ops.LaunchDependents)
def _order_launches(op: ops.AwaitGrid | ops.LaunchDependents, frame: Frame) -> None:
    """Launches on the host never overlap."""


# ---- Shapes


@rules(ops.Iota)
def _iota(op: ops.Iota, frame: Frame) -> Array:
    return np.arange(op.result.size).astype(numerics.host_dtype(op.result.dtype))


@rules(ops.Assume)
def _assume(op: ops.Assume, frame: Frame) -> Array:
    return frame[op.source]


@rules(ops.Reshape)
def _reshape(op: ops.Reshape, frame: Frame) -> Array:
    return frame[op.source].reshape(op.result.shape)


@rules(ops.Broadcast)
def _broadcast(op: ops.Broadcast, frame: Frame) -> Array:
    return np.broadcast_to(frame[op.source], op.result.shape)


@rules(ops.Permute)
def _permute(op: ops.Permute, frame: Frame) -> Array:
    return frame[op.source].transpose(op.axes)


@rules(ops.Cat)
def _cat(op: ops.Cat, frame: Frame) -> Array:
    return np.concatenate([frame[op.first], frame[op.second]], op.axis)


def _part(index: Sequence[int], whole: Sequence[int], part: Sequence[int]) -> tuple[slice, ...]:
    starts = [number % (extent // side) * side for number, extent, side in zip(index, whole, part)]
    return tuple(slice(start, start + side) for start, side in zip(starts, part))


@rules(ops.Extract)
def _extract(op: ops.Extract, frame: Frame) -> Array:
    return frame[op.source][_part(frame.integers(op.index), op.source.shape, op.result.shape)]


@rules(ops.Insert)
def _insert(op: ops.Insert, frame: Frame) -> Array:
    result = np.array(frame[op.source])
    result[_part(frame.integers(op.index), op.source.shape, op.part.shape)] = frame[op.part]
    return result


@rules(ops.Take)
def _take(op: ops.Take, frame: Frame) -> Array:
    return np.take_along_axis(frame[op.source], frame[op.indices] % op.source.shape[op.axis], op.axis)


# ---- Combining elements


def _combine(
    op: ops.Reduce | ops.Scan | Contract, frame: Frame, earlier: list[Array], later: list[Array]
) -> list[Array]:
    """Runs the body on every pair of elements at once."""
    frame.update(zip(op.body.args, earlier + later))
    for inner in op.body.ops[:-1]:
        if not isinstance(inner, Constant):
            frame[inner.result] = rules[inner](inner, frame)
    shape = later[0].shape
    results = [frame[value] for value in op.body.yielded]
    return [result if result.shape == shape else np.broadcast_to(result, shape) for result in results]


@rules(ops.Reduce)
def _reduce(op: ops.Reduce, frame: Frame) -> list[Array]:
    """A balanced tree of neighbours, which keeps the order and keeps rounding errors small."""
    tiles = [frame[source].swapaxes(0, op.axis) for source in op.sources]
    while len(tiles[0]) > 1:
        pairs = _combine(op, frame, [tile[:-1:2] for tile in tiles], [tile[1::2] for tile in tiles])
        if len(tiles[0]) % 2:  # the last has no neighbour yet
            pairs = [np.concatenate([combined, tile[-1:]]) for combined, tile in zip(pairs, tiles)]
        tiles = pairs
    return [tile.swapaxes(0, op.axis) for tile in tiles]


@rules(ops.Scan)
def _scan(op: ops.Scan, frame: Frame) -> list[Array]:
    direction = -1 if op.reverse else 1
    tiles = [frame[source].swapaxes(0, op.axis)[::direction] for source in op.sources]
    distance = 1
    while distance < len(tiles[0]):
        folded = _combine(op, frame, [tile[:-distance] for tile in tiles], [tile[distance:] for tile in tiles])
        tiles = [np.concatenate([tile[:distance], rest]) for tile, rest in zip(tiles, folded)]
        distance *= 2
    return [tile[::direction].swapaxes(0, op.axis) for tile in tiles]


@rules(ops.Mma)
def _mma(op: ops.Mma, frame: Frame) -> Array:
    a, b, acc = frame[op.a], frame[op.b], frame[op.acc]
    if op.sides is None:
        return _multiply_add(a, b, acc, op.acc.dtype)
    left, right, total = mma_corners(op)
    result = undefined(op.result)
    result[total] = _multiply_add(a[left], b[right], acc[total], op.acc.dtype)
    return result


@rules(Contract)
def _contract(op: Contract, frame: Frame) -> Array:
    a, b, acc = frame[op.a], frame[op.b], frame[op.acc]
    for k in range(op.multiplied[-1]):
        (acc,) = _combine(op, frame, [acc], list(np.broadcast_arrays(a[..., k, None], b[..., None, k, :])))
    return acc


def mma_corners(op: ops.Mma) -> list[tuple[Any, ...]]:
    """The subscripts of what is multiplied, in `a`, `b` and `acc`."""
    *batch, m, n, k = op.multiplied
    return [corner((*batch, *sides)) for sides in ((m, k), (k, n), (m, n))]


def _multiply_add(a: Array, b: Array, acc: Array, dtype: DType) -> Array:
    wide = float64 if dtype is float64 or dtype.is_integer else float32  # exact for 8-bit integers
    a, b = (np.ascontiguousarray(operand, numerics.host_dtype(wide)) for operand in (a, b))
    if dtype.is_integer:
        return (a @ b).astype(np.int64).astype(acc.dtype) + acc
    return numerics.cast(a @ b + numerics.cast(acc, dtype, wide), wide, dtype)


# ---- Talking to the user


@rules(ops.Print)
def _print(op: ops.Print, frame: Frame) -> None:
    sys.stdout.write(printed(op, [frame[arg] for arg in op.args]))


@rules(notes.RowBounds, notes.SliceBounds, notes.Statement, notes.Breakpoint)
def _note(op: Op, frame: Frame) -> None:
    """Only observers act on these."""


@rules(notes.Undetermined)
def _undetermined(op: notes.Undetermined, frame: Frame) -> Array:
    return np.broadcast_to(numerics.constant(0, op.result.dtype), op.result.shape)


@rules(ops.Assert)
def _assert(op: ops.Assert, frame: Frame) -> None:
    if not frame[op.condition].all():
        raise failed_assertion(op, str(frame), frame[op.condition])
