"""The gated feed-forward layer of Llama and its relatives, with SwiGLU in the epilogues of its matmuls.

The three arrays of the hidden width (gate, up, and their SwiGLU) are the largest in a transformer. No kernel here
only reads and writes them, and the backward pass keeps two, from which it recomputes the third.
"""

from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._activations import activate, sigmoid
from tilewright.ops._host import (
    as_rows,
    blank,
    check,
    check_devices,
    machine,
    needs_gradient,
    optional,
    run,
    wrong_shapes,
)
from tilewright.ops._matmul import choose_fused_tile, choose_tile, multiply, tile_count, uses_tf32, weight_gradient
from tilewright.ops._tiles import STRIP, Flag, Shape, matmul_tile, operand, own_output_tile, read_matrix, strips, write
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order

_NAME = "gated_mlp"


@ct.kernel
def gated_forward(x, gate_weight, up_weight, hidden, saved, TF32: Flag, TILE: Shape):
    """Multiplies each tile of x by both weights. `saved` is empty, or gets the two products."""
    TM, TN, TK = TILE
    i, j = own_output_tile(hidden.shape, TILE)
    gate, up = ct.zeros((TM, TN), ct.float32), ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(x.shape[1], TK)):
        rows = operand(x, (i, k), (TM, TK), TF32)
        gate = ct.mma(rows, operand(gate_weight, (k, j), (TK, TN), TF32), gate)
        up = ct.mma(rows, operand(up_weight, (k, j), (TK, TN), TF32), up)
    if len(saved):
        write(saved[0], (i, j), gate)
        write(saved[1], (i, j), up)
    write(hidden, (i, j), activate(gate, "silu") * up)


def rejoined(tile):
    """The same tile, put together from its halves.

    A matmul's result is spread over threads as the tensor cores leave it, and so is all that it is combined with. A
    new tile takes the layout of the loads and stores around it instead, so one conversion widens all their accesses.
    """
    if tile.shape[1] == 1:
        return tile
    return ct.cat([half for _, half in strips(tile, 0, tile.shape[1] // 2)], 1)


@ct.kernel
def gated_backward(d_out, down_weight, gates, ups, d_gates, d_ups, hidden, TF32: Flag, TILE: Shape):
    """Takes the gradient back through the last matmul and SwiGLU. `hidden` is empty, or gets SwiGLU's result again."""
    i, j = own_output_tile(gates.shape, TILE)
    width = min(STRIP, TILE[1])

    def load_strip(column):
        return [read_matrix(array, (i, column), (TILE[0], width)) for array in (gates, ups)]

    # Each strip's loads start one step early, so the first are hidden by the matmul, and the others by arithmetic.
    loaded = load_strip(j * (TILE[1] // width))
    rounded = matmul_tile(d_out, down_weight, i, j, TF32, TILE).astype(gates.dtype)
    for column, strip in strips(rounded, j, width):
        gate, up = [tile.astype(ct.float32) for tile in loaded]
        loaded = load_strip(column + 1)
        at, d_hidden = (i, column), rejoined(strip).astype(ct.float32)
        opening = sigmoid(gate)
        silu = gate * opening
        write(d_gates, at, d_hidden * up * (opening + silu * (1 - opening)))
        write(d_ups, at, d_hidden * silu)
        if len(hidden):
            write(hidden[0], at, silu * up)


@ct.kernel
def gated_backward_input(d_gates, gate_weight, d_ups, up_weight, d_x, TF32: Flag, TILE: Shape):
    i, j = own_output_tile(d_x.shape, TILE)
    through_gate = matmul_tile(d_gates, gate_weight, i, j, TF32, TILE)
    write(d_x, (i, j), matmul_tile(d_ups, up_weight, i, j, TF32, TILE, through_gate))


def _tile(x: Tensor, width: int) -> tuple[int, int, int]:
    """Half as wide as a plain matmul's tile, since there are two accumulators."""
    rows, columns, depth = choose_tile(1, x.shape[0], 2 * width, x.shape[1], x.itemsize, machine(x))
    return rows, max(columns // 2, 16), depth


def _forward(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Tensor | None, saved: tuple[Tensor, ...] = ()
) -> Tensor:
    rows, width = as_rows(x), gate.shape[0]
    hidden, tile = rows.new_empty(rows.shape[0], width), _tile(rows, width)
    run(gated_forward, (tile_count(hidden.shape, tile),), rows, gate.T, up.T, hidden, saved, uses_tf32(x), tile)
    out = x.new_empty(*x.shape[:-1], down.shape[0]) if residual is None else blank(residual)
    multiply(hidden, down.T, out=as_rows(out), addend=None if residual is None else as_rows(residual))
    return out


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Tensor | None) -> Tensor:
        shape = x.shape[:-1].numel(), gate.shape[0]
        products = x.new_empty(shape), x.new_empty(shape)
        ctx.save_for_backward(x, gate, up, down, *products)
        return _forward(x, gate, up, down, residual, products)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, gate, up, down, gates, ups = ctx.saved_tensors
        wants_x, wants_gate, wants_up, wants_down, wants_residual = ctx.needs_input_grad
        rows, d_rows = as_rows(x), as_rows(d_out.to(x.dtype).contiguous())
        d_gates, d_ups = blank(gates), blank(ups)
        hidden = blank(gates) if wants_down else None
        tile = choose_fused_tile(gates.shape, d_rows.shape[1], x.dtype, machine(x))
        grid = (tile_count(gates.shape, tile),)
        run(gated_backward, grid, d_rows, down, gates, ups, d_gates, d_ups, optional(hidden), uses_tf32(x), tile)
        d_x = blank(x) if wants_x else None
        if d_x is not None:
            tile = choose_tile(1, rows.shape[0], rows.shape[1], gates.shape[1], x.itemsize, machine(x))
            arrays = d_gates, gate, d_ups, up, as_rows(d_x)
            run(gated_backward_input, (tile_count(rows.shape, tile),), *arrays, uses_tf32(x), tile)
        return (
            d_x,
            weight_gradient(d_gates, rows, gate) if wants_gate else None,
            weight_gradient(d_ups, rows, up) if wants_up else None,
            None if hidden is None else weight_gradient(d_rows, hidden, down),
            d_out if wants_residual else None,
        )


def gated_mlp(input: Tensor, gate: Tensor, up: Tensor, down: Tensor, *, residual: Tensor | None = None) -> Tensor:
    """`linear(silu(linear(input, gate)) * linear(input, up), down) + residual`.

    `gate` and `up` are `[I, H]`, and `down` is `[N, I]`. A residual has the result's shape, and gives it its type.

    >>> ones = torch.ones(1, 1)
    >>> ops.gated_mlp(torch.ones(1), ones, ones, 10 * ones, residual=torch.tensor([100.0]))
    tensor([107.3106])
    """
    input, gate, up, down = autocast(input, gate, up, down)
    check(_NAME, input=input, gate=gate, up=up, down=down)
    fits = gate.ndim == down.ndim == 2 and gate.shape == up.shape == (*down.shape[1:], *input.shape[-1:])
    if not fits:
        rule = "the shapes must be [..., H], [I, H], [I, H] and [N, I]"
        raise wrong_shapes(_NAME, rule, input=input, gate=gate, up=up, down=down)
    if residual is not None:
        check(_NAME, residual=residual)
        check_devices(_NAME, input=input, residual=residual)
        if residual.shape != (*input.shape[:-1], down.shape[0]):
            raise wrong_shapes(_NAME, "the residual must be [..., N]", input=input, down=down, residual=residual)
    function = _GatedMLP.apply if needs_gradient(input, gate, up, down, residual) else _forward
    return function(input, gate, up, down, residual)
