"""The discrete Fourier transform, by Stockham's algorithm: one pass for each factor of the length."""

import functools
import math

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import as_rows, cdiv, check, refuse_gradient, run, side
from tilewright.ops._tiles import Shape, positions

_RADIX = 16


def gather_complex(array, *index):
    return ct.gather(array, (*index, 0)), ct.gather(array, (*index, 1))


@ct.kernel
def fourier_pass(x, roots, out, radix, done, gain, TILE: Shape):
    """Joins each `radix` transforms of length `done` into one, as a product with a small Fourier matrix.

    The signals are `[signal, sample, 2]`, and `roots` has the powers of the length's root of unity.
    """
    TC, TR = TILE
    span = x.shape[1] // radix
    butterfly = positions(ct.bid(0), TC)[:, None]
    signal, column = butterfly // span, butterfly % span
    phase, outputs = column % done, positions(ct.bid(1), TR)[None, :]
    real, imaginary = ct.zeros(TILE, ct.float32), ct.zeros(TILE, ct.float32)
    for step in range(ct.cdiv(radix, TR)):
        inputs = positions(step, TR)
        x_re, x_im = gather_complex(x, signal, column + inputs * span)
        w_re, w_im = gather_complex(roots, inputs * phase * (span // done))
        x_re, x_im = x_re * w_re - x_im * w_im, x_re * w_im + x_im * w_re
        turns = (inputs.astype(ct.int64)[:, None] * outputs % radix).astype(ct.int32)
        f_re, f_im = gather_complex(roots, turns * span)
        real = ct.mma(x_im, -f_im, ct.mma(x_re, f_re, real))
        imaginary = ct.mma(x_im, f_re, ct.mma(x_re, f_im, imaginary))
    sample = (column - phase) * radix + phase + outputs * done
    ct.scatter(out, (signal, sample, 0), real * gain, mask=outputs < radix)
    ct.scatter(out, (signal, sample, 1), imaginary * gain, mask=outputs < radix)


def _radices(length: int) -> list[int]:
    """Factors up to the usual radix where there are such, and then the larger primes."""
    if length == 1:
        return []
    small = (factor for factor in range(_RADIX, 1, -1) if length % factor == 0)
    large = (factor for factor in range(_RADIX, math.isqrt(length) + 1) if length % factor == 0)
    radix = next(small, None) or next(large, length)
    return [radix, *_radices(length // radix)]


@functools.lru_cache(32)
def _roots(length: int, sign: int, device: torch.device) -> Tensor:
    angles = torch.arange(length, dtype=torch.float64) * (sign * 2 * math.pi / length)
    return torch.stack([angles.cos(), angles.sin()], 1).float().to(device)


def _transform(name: str, input: Tensor, n: int | None, dim: int, norm: str | None, sign: int) -> Tensor:
    check(name, (torch.complex64, torch.float32), input=input)
    refuse_gradient(name, input)
    if norm not in (None, "backward", "forward", "ortho"):
        raise ValueError(f"{name}: `norm` must be 'backward', 'forward' or 'ortho', not {norm!r}")
    length = input.size(dim) if n is None else n
    if length < 1:
        raise ValueError(f"{name}: a signal needs at least one sample, not {length}")
    signals = input.transpose(dim, -1).to(torch.complex64).resolve_conj()
    if length != signals.shape[-1]:
        signals = torch.nn.functional.pad(signals, (0, length - signals.shape[-1]))
    gain = length**-0.5 if norm == "ortho" else 1 / length if (norm == "forward") == (sign < 0) else 1.0
    x, roots, done = torch.view_as_real(as_rows(signals)), _roots(length, sign, input.device), 1
    for radix in _radices(length) or [1]:
        out, tile = x.new_empty(x.shape), (128, side(radix, _RADIX))
        grid = cdiv(len(x) * length // radix, tile[0]), cdiv(radix, tile[1])
        run(fourier_pass, grid, x, roots, out, radix, done, gain, tile)
        x, done, gain = out, done * radix, 1.0
    return torch.view_as_complex(x).view(signals.shape).transpose(dim, -1)


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The Fourier transform along `dim`, of a signal that is first cut or padded to `n`. There is no gradient.

    >>> ops.fft(torch.tensor([3.0, 1.0])).real
    tensor([4., 2.])
    """
    return _transform("fft", input, n, dim, norm, -1)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`.

    >>> ops.ifft(torch.tensor([4.0, 2.0])).real
    tensor([3., 1.])
    """
    return _transform("ifft", input, n, dim, norm, 1)
