"""The three linear layers before attention, with the rotary embedding in the epilogues of their matmuls.

The backward pass turns the gradients back and lays them side by side in one matrix, so that one matmul gives the
input's gradient, with nothing left for autograd to add up.
"""

from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    check,
    given,
    machine,
    needs_gradient,
    optional,
    refuse_gradient,
    run,
    shaped,
    side,
)
from tilewright.ops._matmul import choose_fused_tile, multiply, project, tile_count, uses_tf32
from tilewright.ops._rotary import rotate_into
from tilewright.ops._tiles import Flag, Int, Shape, matmul_tile, own_output_tile, read, read_matrix, write
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order


@ct.kernel
def rotated_product(x, weight, bias, cosines, sines, out, HEAD: Int, TF32: Flag, TILE: Shape):
    """A tile holds whole heads. The angles have a row for each token, and a column for each pair of features."""
    i, j = own_output_tile(out.shape, TILE)
    half = TILE[0], HEAD // 2
    acc = matmul_tile(x, weight, i, j, TF32, TILE)
    if len(bias):
        acc += read(bias[0], (j,), TILE[1:2])
    cos, sin = read_matrix(cosines, (i, 0), half), read_matrix(sines, (i, 0), half)
    for head in ct.static_iter(range(TILE[1] // HEAD)):
        first, second = ct.extract(acc, (0, 2 * head), half), ct.extract(acc, (0, 2 * head + 1), half)
        acc = ct.insert(acc, (0, 2 * head), first * cos - second * sin)
        acc = ct.insert(acc, (0, 2 * head + 1), second * cos + first * sin)
    write(out, (i, j), acc)


def _heads(matrix: Tensor, tokens: torch.Size, head: int) -> Tensor:
    """Views `[token, feature]` as `[batch, head, position, feature]`."""
    return matrix.view(*tokens, matrix.shape[-1] // head, head).transpose(1, 2)


def _rotated(x: Tensor, weight: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
    rows, head = as_rows(x), 2 * cos.shape[-1]
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    matrix = as_rows(out)
    height, width, depth = choose_fused_tile(matrix.shape, rows.shape[1], x.dtype, machine(x))
    tile = height, max(width, head), depth
    arrays = rows, weight.T, optional(bias), as_rows(cos), as_rows(sin), matrix
    run(rotated_product, (tile_count(matrix.shape, tile),), *arrays, head, uses_tf32(x), tile)
    return out


def _forward(x: Tensor, cos: Tensor, sin: Tensor, *parameters: Any) -> tuple[Tensor, Tensor, Tensor]:
    q_weight, k_weight, v_weight, q_bias, k_bias, v_bias = parameters
    return (
        _rotated(x, q_weight, q_bias, cos, sin),
        _rotated(x, k_weight, k_bias, cos, sin),
        project(x, v_weight, v_bias),
    )


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, *parameters: Any) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(x, cos, sin, *parameters[:3])
        return _forward(x, cos, sin, *parameters)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple:
        x, cos, sin, *weights = ctx.saved_tensors
        wanted, tokens, head = ctx.needs_input_grad, x.shape[:-1], 2 * cos.shape[-1]
        widths = [weight.shape[0] for weight in weights]
        joined = x.new_empty(*tokens, sum(widths))
        q_part, k_part, v_part = joined.split(widths, -1)
        for gradient, part in (d_q, q_part), (d_k, k_part):
            rotate_into(_heads(part, tokens, head), _heads(gradient, tokens, head), cos, sin, backwards=True)
        v_part.copy_(d_v)

        d_rows, nothing = as_rows(joined), (None, None, None)
        d_x = shaped(multiply(d_rows, torch.cat(weights)), x.shape) if wanted[0] else None
        d_weights = multiply(d_rows.T, as_rows(x)).split(widths) if any(wanted[3:6]) else nothing
        d_biases = d_rows.sum(0).split(widths) if any(wanted[6:]) else nothing
        return d_x, None, None, *(each if wants else None for each, wants in zip((*d_weights, *d_biases), wanted[3:]))


def can_fuse(head: int) -> bool:
    """Whether whole heads of this many features fill a matmul's tile."""
    return head == side(head, 128, 16)


def rotary_projections(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...], cos: Tensor, sin: Tensor
) -> list[Tensor]:
    """The queries, keys and values of `[batch, position, H]`, as `[batch, head, position, feature]`.

    `cos` and `sin` are `[batch or 1, position, P]` for heads of 2 P features, of which i pairs with i + P.
    """
    x, *parameters = autocast(x, *weights, *biases)
    names = "q_weight", "k_weight", "v_weight", "q_bias", "k_bias", "v_bias"
    check("linear", input=x, **given(**dict(zip(names, parameters))))
    refuse_gradient("rotary_embedding's angle", cos, sin)
    tokens, head = x.shape[:-1], 2 * cos.shape[-1]
    cos, sin = (angles.expand(*tokens, -1).contiguous() for angles in (cos, sin))
    function = _Projections.apply if needs_gradient(x, *parameters) else _forward
    return [_heads(each, tokens, head) for each in function(x, cos, sin, *parameters)]
