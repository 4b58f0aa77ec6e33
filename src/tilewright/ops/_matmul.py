"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops import _activations
from tilewright.ops._activations import ACTIVATIONS, activate
from tilewright.ops._host import (
    FLOATS,
    Machine,
    as_rows,
    blank,
    cdiv,
    check,
    given,
    machine,
    needs_gradient,
    optional,
    refuse_gradient,
    run,
    shaped,
    side,
    wrong_shapes,
)
from tilewright.ops._tiles import Flag, Int, Name, Shape, grouped, operand, positions, read, read_matrix, write_matrix
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order
from tilewright.runtime.tracing import cached

_EIGHT_BIT = (torch.float8_e4m3fn, torch.float8_e5m2)
_FINISH_TILE = (4, 256)
_RUN = 2  # tiles along K in the first level of a two-level sum


def finish(acc, bias, addend, i, j, activation):
    """The epilogue. `bias` is an optional row, and `addend` an optional matrix."""
    if len(bias):
        acc += read(bias[0], (j,), acc.shape[1:])
    acc = activate(acc, activation)
    if len(addend):
        acc += read(addend[0], (i, j), acc.shape)
    return acc


@ct.kernel
def product(a, b, bias, addend, out, ACTIVATION: Name, TF32: Flag, TWO_LEVEL: Flag, TILE: Shape):
    """Each operand is a matrix or a batch. If only `out` is a batch, it gets the parts of a matmul split along K.

    With TWO_LEVEL, short runs along K are summed apart, so that many small terms are not lost beside a large sum.
    """
    TM, TN, TK = TILE
    i, j = grouped(ct.bid(0), ct.cdiv(out.shape[-2], TM), ct.cdiv(out.shape[-1], TN))
    batch, start, stop = ct.bid(1), 0, ct.cdiv(a.shape[-1], TK)
    if out.ndim > max(a.ndim, b.ndim):
        steps = ct.cdiv(stop, ct.num_blocks(1))
        start = steps * batch
        stop = min(stop, start + steps)

    def summed(first, last):
        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(first, last):
            acc = ct.mma(operand(a, (batch, i, k), (TM, TK), TF32), operand(b, (batch, k, j), (TK, TN), TF32), acc)
        return acc

    if TWO_LEVEL:
        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(start, stop, _RUN):
            acc += summed(k, min(k + _RUN, stop))
    else:
        acc = summed(start, stop)
    write_matrix(out, (batch, i, j), finish(acc, bias, addend, i, j, ACTIVATION))


@ct.kernel
def sum_of_parts(parts, bias, addend, out, ACTIVATION: Name, TILE: Shape):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros(TILE, ct.float32)
    for part in range(parts.shape[0]):
        acc += read_matrix(parts, (part, i, j), TILE)
    write_matrix(out, (i, j), finish(acc, bias, addend, i, j, ACTIVATION))


def _gpu_tiles(target: Machine) -> tuple[tuple[int, int], ...]:
    """The tiles of the result that fit the registers, largest first."""
    if target.has_wgmma:
        return (128, 256), (128, 128), (64, 256), (64, 128), (64, 64)
    return (128, 128), (64, 128), (64, 64)


@cached
def choose_tile(batch: int, m: int, n: int, k: int, item: int, target: Machine) -> tuple[int, int, int]:
    """The tile for a batch of matmuls `[m, k] @ [k, n]`, whose elements have `item` bytes."""

    def time(tile: tuple[int, int]) -> int:
        """Waves, times a wave's cost: its multiplications, or for a small tile its loads."""
        waves = cdiv(batch * tile_count((m, n), tile), target.processors)
        return waves * max(tile[0] * tile[1], 84 * (tile[0] + tile[1]))

    if not target.is_gpu:
        return side(m, 256), side(n, 256), side(k, 128)
    if m <= 16:  # Only the reading of `b` counts: many narrow blocks, each with much of it in flight.
        return 16, 32, side(k, 512 // item, 32)
    return *min(_gpu_tiles(target), key=time), 128 // item


def choose_fused_tile(shape: Sequence[int], k: int, dtype: torch.dtype, target: Machine) -> tuple[int, int, int]:
    """For a matmul whose epilogue loads tiles of its own, and so needs registers beside the accumulator's."""
    rows, columns, depth = choose_tile(1, shape[0], shape[1], k, dtype.itemsize, target)
    if target.is_gpu and not target.has_tensor_cores(dtype):
        return min(rows, 64), min(columns, 64), depth
    if target.is_gpu and not target.has_wgmma:
        return min(rows, 64), columns, depth
    return rows, columns, depth


def tile_count(shape: Sequence[int], tile: Sequence[int]) -> int:
    return cdiv(shape[0], tile[0]) * cdiv(shape[1], tile[1])


@cached
def _plan(left: torch.Size, n: int, item: int, target: Machine) -> tuple[tuple[int, ...], tuple[int, int], bool]:
    """The tile, the grid, and whether the grid's second axis splits K."""
    batch, (m, k) = math.prod(left[:-2]), left[-2:]
    tile = choose_tile(batch, m, n, k, item, target)
    tiles = tile_count((m, n), tile)
    resident = 3 if target.is_gpu and tile[:2] == (64, 64) else 1
    parts = min(resident * target.processors // max(tiles, 1), k // (16 * tile[2]))
    split = len(left) == 2 and tiles < target.processors and parts > 1
    return tile, (tiles, parts if split else batch), split


def uses_tf32(a: Tensor) -> bool:
    return a.dtype == torch.float32 and a.is_cuda and torch.backends.cuda.matmul.allow_tf32


def add_parts(
    parts: Tensor, out: Tensor, bias: Tensor | None, activation: str | None = None, addend: Tensor | None = None
) -> None:
    """Finishes a matmul that was split along K."""
    grid = cdiv(out.shape[0], _FINISH_TILE[0]), cdiv(out.shape[1], _FINISH_TILE[1])
    run(sum_of_parts, grid, parts, optional(bias), optional(addend), out, activation, _FINISH_TILE)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias) + addend`, for `[M, K]` and `[K, N]`. Either may be a batch, with one more axis."""
    left, n = b.shape[:1] + a.shape if b.ndim > a.ndim else a.shape, b.shape[-1]
    target = machine(a)
    tile, grid, split = _plan(left, n, a.itemsize, target)
    # A GPU has no registers for a second accumulator, and rounding to 16 bits would hide the gain.
    precision = uses_tf32(a), a.dtype == torch.float32 and not target.is_gpu
    if out is None:
        out = a.new_empty(*left[:-1], n)
    if split:
        parts = a.new_empty(grid[1], left[0], n, dtype=torch.float32)
        run(product, grid, a, b, (), (), parts, None, *precision, tile)
        add_parts(parts, out, bias, activation, addend)
    else:
        run(product, grid, a, b, optional(bias), optional(addend), out, activation, *precision, tile)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        return multiply(a, b, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        (a, b), wanted, d_out = ctx.saved_tensors, ctx.needs_input_grad, d_out.contiguous()
        d_a = multiply(d_out, b.mT) if wanted[0] else None
        d_b = None
        if wanted[1]:  # in the layout of b, which for a linear layer is transposed
            d_b = multiply(d_out.mT, a).mT if b.stride(-2) == 1 else multiply(a.mT, d_out)
        # Autograd sums over the batch for an operand that was a single matrix.
        return d_a, d_b, as_rows(d_out).sum(0) if wanted[2] else None


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """A linear layer's forward pass, over any number of leading axes."""
    out = x.new_empty(*x.shape[:-1], weight.shape[0]) if residual is None else blank(residual)
    addend = None if residual is None else as_rows(residual)
    multiply(as_rows(x), weight.T, bias, activation, as_rows(out), addend)
    return out


def weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer's, from two matrices. It has the weight's layout, which saves autograd a copy."""
    return multiply(x.T, d_out).T if weight.stride(0) == 1 else multiply(d_out.T, x)


class _Linear(torch.autograd.Function):
    """It reshapes and transposes its own operands, since each view outside it would be another node of the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return project(x, weight, bias, residual=residual)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        d_rows = as_rows(d_out.to(weight.dtype).contiguous())
        d_x = shaped(multiply(d_rows, weight), (*d_out.shape[:-1], weight.shape[1])) if wanted[0] else None
        d_weight = weight_gradient(d_rows, as_rows(x), weight) if wanted[1] else None
        return d_x, d_weight, d_rows.sum(0) if wanted[2] else None, d_out if wanted[3] else None


def _batch(x: Tensor, batch: Sequence[int]) -> Tensor:
    """With one axis for the batch, or none for a single matrix: TMA takes no stride of 0."""
    if math.prod(x.shape[:-2]) == 1:
        return x.reshape(x.shape[-2:])
    return x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])


def _check_activation(name: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"{name}: `activation` must be None or one of {ACTIVATIONS}, not {activation!r}")


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if b.ndim == 2:
        shape = (*a.shape[:-1], b.shape[1])
        left, right = as_rows(a), b
    else:
        left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
        try:
            batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        except RuntimeError:
            raise wrong_shapes("matmul", "the batch axes must broadcast", input=a, other=b) from None
        shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
        left, right = _batch(left, batch), _batch(right, batch)
    if not needs_gradient(a, b, bias):
        return shaped(multiply(left, right, bias, activation), shape)
    out = shaped(_Product.apply(left, right, bias), shape)
    return _activations.apply(activation, out) if activation else out


def matmul(input: Tensor, other: Tensor, *, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ other + bias)`, with PyTorch's rules for vectors and batches.

    `bias` has one value for each column. `activation` is "relu", "silu", "gelu" or "gelu_tanh".

    >>> ops.matmul(torch.ones(1, 3), torch.ones(3, 2), bias=torch.tensor([1.0, -4.0]), activation="relu")
    tensor([[4., 0.]])
    """
    input, other, bias = autocast(input, other, bias)
    check("matmul", input=input, other=other, **given(bias=bias))
    if not input.ndim or not other.ndim or input.shape[-1] != other.shape[-min(other.ndim, 2)]:
        raise wrong_shapes("matmul", "the inner sizes must agree", input=input, other=other)
    if bias is not None and (other.ndim < 2 or bias.shape != other.shape[-1:]):
        raise wrong_shapes("matmul", "`bias` must have one value for each column", other=other, bias=bias)
    _check_activation("matmul", activation)
    return _matmul(input, other, bias, activation)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`.

    >>> ops.linear(torch.ones(3), torch.ones(2, 3))
    tensor([3., 3.])
    """
    input, weight, bias = autocast(input, weight, bias)
    check("linear", input=input, weight=weight, **given(bias=bias))
    fits = weight.ndim == 2 and input.shape[-1:] == weight.shape[1:]
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        raise wrong_shapes(
            "linear", "the shapes must be [..., K], [N, K] and [N]", input=input, weight=weight, bias=bias
        )
    _check_activation("linear", activation)
    if not needs_gradient(input, weight, bias):
        return project(input, weight, bias, activation)
    out = _Linear.apply(input, weight, bias, None)
    return _activations.apply(activation, out) if activation else out


def linear_with_residual(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    """`residual + linear(input, weight, bias)` in one kernel. The result has the residual's type."""
    input, weight, bias = autocast(input, weight, bias)
    check("linear", input=input, weight=weight, **given(bias=bias))
    if not needs_gradient(input, weight, bias, residual):
        return project(input, weight, bias, residual=residual)
    return _Linear.apply(input, weight, bias, residual)


@ct.kernel
def scaled_product(a, b, a_scale, b_scale, out, COLUMNS_PER_SCALE: Int, TILE: Shape):
    TM, TN, TK = TILE
    i, j = grouped(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left, right = read_matrix(a, (i, k), (TM, TK)), read_matrix(b, (k, j), (TK, TN))
        block = ct.mma(left, right, ct.zeros((TM, TN), ct.float32))
        if COLUMNS_PER_SCALE >= TN:
            column_scale = read(b_scale, (k, j * TN // COLUMNS_PER_SCALE), (1, 1))
        else:
            column_scale = ct.gather(b_scale, (k, positions(j, TN) // COLUMNS_PER_SCALE)).astype(ct.float32)
        acc += block * (read(a_scale, (i, k), (TM, 1)) * column_scale)
    write_matrix(out, (i, j), acc)


def scaled_matmul(
    input: Tensor,
    other: Tensor,
    input_scale: Tensor,
    other_scale: Tensor,
    *,
    block: int = 128,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The product of 8-bit matrices `[M, K]` and `[K, N]` in which each `block` along K has a scale.

    With B = ceil(K / block), `input_scale` is `[M, B]`, and `other_scale` is `[B, N]` or, for square
    blocks, `[B, ceil(N / block)]`. Scales are float32 or float8_e8m0fnu. There is no gradient.

    >>> ones = torch.ones(1, 64).to(torch.float8_e4m3fn)
    >>> ops.scaled_matmul(ones, ones.T, torch.tensor([[1.0, 2.0]]), torch.ones(2, 1), block=32)
    tensor([[96.]], dtype=torch.bfloat16)
    """
    name = "scaled_matmul"
    check(name, _EIGHT_BIT, input=input, other=other)
    check(name, (torch.float32, torch.float8_e8m0fnu), input_scale=input_scale, other_scale=other_scale)
    refuse_gradient(name, input, other, input_scale, other_scale)
    if block not in (32, 64, 128, 256) or out_dtype not in FLOATS:
        raise ValueError(f"{name}: `block` must be 32, 64, 128 or 256, and `out_dtype` one of {FLOATS}")
    if input.ndim != 2 or other.ndim != 2 or input.shape[1] != other.shape[0]:
        raise wrong_shapes(name, "the shapes must be [M, K] and [K, N]", input=input, other=other)
    m, n, blocks = len(input), other.shape[1], cdiv(len(other), block)
    if input_scale.shape != (m, blocks) or other_scale.shape not in ((blocks, n), (blocks, cdiv(n, block))):
        rule = f"the scales must be {[m, blocks]}, and {[blocks, n]} or {[blocks, cdiv(n, block)]}"
        raise wrong_shapes(name, rule, input_scale=input_scale, other_scale=other_scale)
    out = input.new_empty((m, n), dtype=out_dtype)
    target = machine(input)
    tile = (64, 64, block) if target.is_gpu and not target.has_wgmma else (side(m, 128, 64), 128, block)
    sharing = 1 if other_scale.shape[1] == n else block
    run(
        scaled_product,
        (cdiv(m, tile[0]) * cdiv(n, tile[1]),),
        input,
        other,
        input_scale,
        other_scale,
        out,
        sharing,
        tile,
    )
    return out
