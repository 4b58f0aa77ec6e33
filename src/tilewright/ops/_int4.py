"""Linear layers whose weights have four bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import (
    as_rows,
    cdiv,
    check,
    check_devices,
    given,
    machine,
    needs_gradient,
    refuse_gradient,
    run,
    shaped,
    side,
    wrong_shapes,
)
from tilewright.ops._matmul import add_parts, multiply, project
from tilewright.ops._tiles import Shape, read, read_matrix, write_matrix
from tilewright.ops._torch import autocast
from tilewright.runtime.pytorch.functions import first_order

_GROUP_SIZES = (32, 64, 128, 256)
_GREATEST_CODE = 15
_BITS_OF_SIXTEEN = 0x41800000
_FEW_TOKENS = 64  # up to here, reading the weights takes longer than multiplying by them
_RESIDENT = 4  # blocks on a multiprocessor, to keep enough of the weights in flight


class Weight4bit(NamedTuple):
    """A matrix `[N, K]` in which each group along a row is `codes * scale + offset`, for codes from 0 to 15.

    `codes` is uint8 `[N, K / 2]`. In a group of G weights, byte i has weight i in its low four bits and weight
    i + G / 2 in its high four. `scales` and `offsets` are `[K / G, N]`, of the type that the matrix had.

    >>> ops.Weight4bit(torch.full((1, 16), 0x31, dtype=torch.uint8), torch.ones(1, 1), torch.zeros(1, 1)).group_size
    32
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor

    @property
    def group_size(self) -> int:
        return 2 * self.codes.shape[1] // max(self.scales.shape[0], 1)


def sixteen_more(codes):
    """The low and the high four bits of each byte, plus 16, as float32.

    They become the top of the mantissa of 16.0. That takes two cheap instructions, where a conversion takes a slow one.
    """
    wide = codes.astype(ct.int32)
    return tuple(ct.bitcast((wide << shift) & (15 << 19) | _BITS_OF_SIXTEEN, ct.float32) for shift in (19, 15))


def group_halves(codes, scales, offsets, j, group, shape, dtype):
    """The two halves of one group of weights, for the j-th tile of rows."""
    scale = read(scales, (group, j), (1, shape[0])).reshape((shape[0], 1))
    offset = read(offsets, (group, j), (1, shape[0])).reshape((shape[0], 1)) - 16 * scale
    return tuple((half * scale + offset).astype(dtype) for half in sixteen_more(read_matrix(codes, (j, group), shape)))


@ct.kernel
def dequantize(codes, scales, offsets, out, TILE: Shape):
    j, group = ct.bid(0), ct.bid(1)
    low, high = group_halves(codes, scales, offsets, j, group, TILE, out.dtype)
    ct.store(out, (j, 2 * group), low)
    ct.store(out, (j, 2 * group + 1), high)


@ct.kernel
def quantized_product(x, codes, scales, offsets, parts, TILE: Shape):
    """Multiplies a few tokens by a share of the groups.

    As in vLLM's Machete, the matmul is transposed. The weights are then its left operand, which the tensor cores
    take from the registers where they were unpacked, and the tokens its narrow right one.
    """
    TM, TN, HALF = TILE
    j, share = ct.bid(0), ct.bid(1)
    steps = ct.cdiv(scales.shape[0], parts.shape[0])
    acc = ct.zeros((TN, TM), ct.float32)
    for group in range(share * steps, min((share + 1) * steps, scales.shape[0])):
        low, high = group_halves(codes, scales, offsets, j, group, (TN, HALF), x.dtype)
        acc = ct.mma(low, ct.transpose(read_matrix(x, (0, 2 * group), (TM, HALF))), acc)
        acc = ct.mma(high, ct.transpose(read_matrix(x, (0, 2 * group + 1), (TM, HALF))), acc)
    write_matrix(parts, (share, 0, j), ct.transpose(acc))


def _dequantized(weight: Weight4bit, dtype: torch.dtype) -> Tensor:
    (rows, half_width), groups = weight.codes.shape, weight.scales.shape[0]
    out = weight.codes.new_empty(rows, 2 * half_width, dtype=dtype)
    run(dequantize, (cdiv(rows, 64), groups), *weight, out, (64, weight.group_size // 2))
    return out


def _forward(x: Tensor, weight: Weight4bit, bias: Tensor | None) -> Tensor:
    rows, target = as_rows(x), machine(x)
    tokens, (groups, width) = rows.shape[0], weight.scales.shape
    if not 0 < tokens <= _FEW_TOKENS or (target.is_gpu and not target.has_tensor_cores(x.dtype)):
        return project(x, _dequantized(weight, x.dtype), bias)
    tile = side(tokens, least=8 if target.is_gpu else 1), 64, weight.group_size // 2
    blocks = cdiv(width, tile[1])
    shares = max(min(_RESIDENT * target.processors // max(blocks, 1), groups // 4), 1)
    parts, out = x.new_empty(shares, tokens, width, dtype=torch.float32), x.new_empty(*x.shape[:-1], width)
    run(quantized_product, (blocks, shares), rows, *weight, parts, tile)
    add_parts(parts, as_rows(out), bias)
    return out


class _Linear4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight4bit, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(*weight)
        ctx.shape = x.shape
        return _forward(x, weight, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        wants_x, _, wants_bias = ctx.needs_input_grad
        d_rows, d_x = as_rows(d_out.contiguous()), None
        if wants_x:
            d_x = shaped(multiply(d_rows, _dequantized(Weight4bit(*ctx.saved_tensors), d_out.dtype)), ctx.shape)
        return d_x, None, d_rows.sum(0) if wants_bias else None


def _check_weight(name: str, weight: Weight4bit) -> None:
    if not isinstance(weight, Weight4bit):
        raise TypeError(f"{name}: `weight` must be a Weight4bit, as quantize_4bit makes, not {type(weight).__name__}")
    codes, scales, offsets = weight
    check(name, (torch.uint8,), codes=codes)
    check(name, scales=scales, offsets=offsets)
    check_devices(name, codes=codes, scales=scales)
    refuse_gradient(f"{name}'s weight", scales, offsets)
    fits = codes.ndim == scales.ndim == 2 and scales.shape == offsets.shape and scales.shape[1] == codes.shape[0]
    if not fits or weight.group_size not in _GROUP_SIZES or 2 * codes.shape[1] % scales.shape[0]:
        rule = f"the shapes must be [N, K / 2], [K / G, N] and [K / G, N], with G one of {_GROUP_SIZES}"
        raise wrong_shapes(name, rule, codes=codes, scales=scales, offsets=offsets)


def quantize_4bit(weight: Tensor, group_size: int = 128) -> Weight4bit:
    """Rounds each group along the rows of `[N, K]` to the nearest of 16 levels, from its least to its greatest weight.

    `group_size` is 32, 64, 128 or 256, and divides K.

    >>> ops.quantize_4bit(torch.linspace(0, 30, 32)[None], 32).scales
    tensor([[2.]])
    """
    check("quantize_4bit", weight=weight)
    if group_size not in _GROUP_SIZES:
        raise ValueError(f"quantize_4bit: `group_size` must be one of {_GROUP_SIZES}, not {group_size!r}")
    if weight.ndim != 2 or not weight.shape[1] or weight.shape[1] % group_size:
        raise wrong_shapes("quantize_4bit", f"the rows of a matrix must be whole groups of {group_size}", weight=weight)
    groups = weight.detach().float().unflatten(1, (-1, group_size))
    offsets, greatest = groups.aminmax(dim=2, keepdim=True)
    scales = ((greatest - offsets) / _GREATEST_CODE).to(weight.dtype)
    levels = ((groups - offsets) / scales).nan_to_num(0.0)  # a constant group has a scale of zero
    low, high = levels.round().clamp(0, _GREATEST_CODE).to(torch.uint8).chunk(2, dim=2)
    per_group = (each[..., 0].T.to(weight.dtype).contiguous() for each in (scales, offsets))
    return Weight4bit((low | high << 4).flatten(1), *per_group)


def dequantize_4bit(weight: Weight4bit) -> Tensor:
    """The matrix that `weight` stands for.

    >>> ops.dequantize_4bit(ops.quantize_4bit(torch.linspace(0, 30, 32)[None], 32))[0, :5]
    tensor([0., 0., 2., 2., 4.])
    """
    _check_weight("dequantize_4bit", weight)
    return _dequantized(weight, weight.scales.dtype)


def linear_4bit(input: Tensor, weight: Weight4bit, bias: Tensor | None = None) -> Tensor:
    """`linear(input, dequantize_4bit(weight), bias)`, in the input's type. The input and the bias have gradients.

    >>> ops.linear_4bit(torch.ones(32), ops.quantize_4bit(torch.full((2, 32), 0.5), 32))
    tensor([16., 16.])
    """
    name = "linear_4bit"
    input, bias = autocast(input, bias)
    check(name, input=input, **given(bias=bias))
    _check_weight(name, weight)
    check_devices(name, input=input, weight=weight.codes)
    rows, half_width = weight.codes.shape
    if input.shape[-1:] != (2 * half_width,) or (bias is not None and bias.shape != (rows,)):
        raise wrong_shapes(name, f"the shapes must be [..., {2 * half_width}] and [{rows}]", input=input, bias=bias)
    return (_Linear4bit.apply if needs_gradient(input, bias) else _forward)(input, weight, bias)
