"""The discrete Fourier transform: in one pass for short powers of two, else one for each factor of the length."""

import functools
import math

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._host import as_rows, cdiv, check, check_axes, machine, refuse_gradient, run, side
from tilewright.ops._tiles import Int, Shape, positions, read, write
from tilewright.runtime.tracing import cached

_RADIX = 16
_LONGEST = 8192  # signal that one block transforms in its registers


def halves(tile, axis):
    shape = (*tile.shape[:axis], tile.shape[axis] // 2, *tile.shape[axis + 1 :])
    before, after = (0,) * axis, (0,) * (tile.ndim - axis - 1)
    return ct.extract(tile, (*before, 0, *after), shape), ct.extract(tile, (*before, 1, *after), shape)


def with_halves(tile, first, second):
    return ct.insert(ct.insert(tile, (0, 0, 0, 0), first), (0, 1, 0, 0), second)


def butterflies(real, imaginary, twiddles):
    """Splits transforms `[outer, half, sample, transform]` into those of their even and their odd frequencies."""
    (a_re, b_re), (a_im, b_im), samples = halves(real, 1), halves(imaginary, 1), real.shape[2]
    w_re, w_im = (ct.load(twiddles, (part, 1), (1, samples), check_bounds=False).transpose() for part in (0, 1))
    d_re, d_im = a_re - b_re, a_im - b_im
    odd_re, odd_im = d_re * w_re - d_im * w_im, d_re * w_im + d_im * w_re
    return with_halves(real, a_re + b_re, odd_re), with_halves(imaginary, a_im + b_im, odd_im)


@ct.kernel(occupancy=2)
def fourier_whole(x, twiddles, out, gain, BITS: Int, TS: Int):
    """Stockham's algorithm on TS signals of `2 ** BITS` samples, whose real and imaginary parts alternate.

    Each round splits the transforms three times in place, which a thread can do in its own registers.
    Then it moves the three new bits of the frequency from above the sample's number to below it.
    """
    N = 1 << BITS
    signals = read(x, (ct.bid(0), 0), (TS, 2 * N))
    for done in ct.static_iter(range(0, BITS, 3)):
        splits, transforms = min(3, BITS - done), 1 << done
        real, imaginary = halves(signals.reshape((TS * N, 2)), 1)
        for split in ct.static_iter(range(splits)):
            shape = TS << split, 2, N >> (done + split + 1), transforms
            real, imaginary = butterflies(real.reshape(shape), imaginary.reshape(shape), twiddles)
        bits = (TS, *(2,) * splits, N >> (done + splits), transforms, 1)
        order = ct.static_eval((0, splits + 1, *range(splits, 0, -1), splits + 2, splits + 3))
        signals = ct.cat((real.reshape(bits).permute(order), imaginary.reshape(bits).permute(order)), -1)
    write(out, (ct.bid(0), 0), gain * signals.reshape((TS, 2 * N)))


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


@functools.partial(cached, size=32)
def _roots(length: int, sign: int, device: torch.device) -> Tensor:
    angles = torch.arange(length, dtype=torch.float64) * (sign * 2 * math.pi / length)
    return torch.stack([angles.cos(), angles.sin()], 1).float().to(device)


@cached
def _twiddles(sign: int, device: torch.device) -> Tensor:
    """Real and imaginary parts. For each power of two n, columns n to 2 n hold the first half of the 2 n-th roots."""
    runs = (_roots(_LONGEST, sign, device)[: _LONGEST // 2 : 1 << bit] for bit in range(_LONGEST.bit_length() - 1))
    return torch.cat([torch.zeros(1, 2, device=device), *reversed(list(runs))]).T.contiguous()


def _in_one_pass(x: Tensor, sign: int, gain: float) -> Tensor:
    out, length = x.new_empty(x.shape), x.shape[1]
    height, twiddles = max(1024 // length, 1), _twiddles(sign, x.device)
    run(
        fourier_whole,
        (cdiv(len(x), height),),
        x.flatten(1),
        twiddles,
        out.flatten(1),
        gain,
        length.bit_length() - 1,
        height,
    )
    return out


def _by_factors(x: Tensor, sign: int, gain: float) -> Tensor:
    length, done = x.shape[1], 1
    roots, target = _roots(length, sign, x.device), machine(x)
    height = 8 if target.is_gpu and not target.has_wgmma else 32  # as many butterflies as the registers hold
    for radix in _radices(length) or [1]:
        out, tile = x.new_empty(x.shape), (height, side(radix, _RADIX))
        grid = cdiv(len(x) * length // radix, tile[0]), cdiv(radix, tile[1])
        run(fourier_pass, grid, x, roots, out, radix, done, gain, tile)
        x, done, gain = out, done * radix, 1.0
    return x


def _transform(name: str, input: Tensor, n: int | None, dim: int, norm: str | None, sign: int) -> Tensor:
    check(name, (torch.complex64, torch.float32), input=input)
    check_axes(name, input, dim)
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
    x = torch.view_as_real(as_rows(signals))
    x = (_in_one_pass if length == side(length, _LONGEST, 2) else _by_factors)(x, sign, gain)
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
