"""A transpose that moves the data."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import FLOATS, cdiv, check, check_axes, run, side
from tilewright.ops._tiles import Shape, read_matrix, write_matrix

_DTYPES = (*FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@ct.kernel
def swap_with_last(x, out, TILE: Shape):
    """From `[outer, middle, i, j]` to `[outer, middle, j, i]`, both of which are views."""
    across = ct.cdiv(x.shape[3], TILE[1])
    i, j, middle, outer = ct.bid(0) // across, ct.bid(0) % across, ct.bid(1), ct.bid(2)
    write_matrix(out, (outer, middle, j, i), ct.transpose(read_matrix(x, (outer, middle, i, j), TILE)))


@ct.kernel
def copy_rows(x, out, TILE: Shape):
    """Between views `[outer, middle, i, j, inner]`."""
    across = ct.cdiv(x.shape[4], TILE[1])
    at = ct.bid(2), ct.bid(1) // x.shape[2], ct.bid(1) % x.shape[2], ct.bid(0) // across, ct.bid(0) % across
    write_matrix(out, at, read_matrix(x, at, TILE))


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low: int, high: int) -> Tensor:
        ctx.axes = low, high
        runs = x.shape[:low], x.shape[low + 1 : high], x.shape[high + 1 :]
        (outer, middle, inner), rows, columns = map(math.prod, runs), x.shape[low], x.shape[high]
        out = x.new_empty(x.transpose(low, high).shape)
        source = x.reshape(outer, rows, middle, columns, inner).transpose(1, 2)
        target = out.view(outer, columns, middle, rows, inner).transpose(1, 2)
        if inner == 1:
            tile = side(rows, 64), side(columns, 64)
            grid = cdiv(rows, tile[0]) * cdiv(columns, tile[1]), middle, outer
            run(swap_with_last, grid, source[..., 0], target[..., 0], tile)
        else:
            tile = side(columns, 2048 // side(inner, 2048)), side(inner, 2048)
            grid = cdiv(columns, tile[0]) * cdiv(inner, tile[1]), middle * rows, outer
            run(copy_rows, grid, source, target.transpose(2, 3), tile)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return _Transpose.apply(d_out, *ctx.axes), None, None


def transpose(input: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    """`input.transpose(dim0, dim1)` as a new, contiguous tensor.

    >>> ops.transpose(torch.tensor([[1, 2, 3], [4, 5, 6]])).view(-1)
    tensor([1, 4, 2, 5, 3, 6])
    """
    check("transpose", _DTYPES, input=input)
    check_axes("transpose", input, dim0, dim1)
    low, high = sorted(dim % max(input.ndim, 1) for dim in (dim0, dim1))
    return _Transpose.apply(input, low, high) if low < high else input.clone(memory_format=torch.contiguous_format)
