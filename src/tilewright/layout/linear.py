"""Linear maps over GF(2).

A vector is an integer's bits, and a map is the tuple of the images of 1, 2, 4, ... Since every
side of a tile is a power of two, each bit of an element's row-major index belongs to one axis, and
reshaping, permuting, broadcasting and slicing are all maps between such bits.
"""

from collections.abc import Iterable, Sequence
from functools import cache

Bases = tuple[int, ...]


def log2(power: int) -> int:
    return power.bit_length() - 1


def twos(number: int) -> int:
    """The k of odd x 2^k."""
    return log2(number & -number)


def identity(count: int, first: int = 1) -> Bases:
    """`count` successive bits, from `first` up."""
    return tuple(first << i for i in range(count))


def apply(bases: Bases, vector: int) -> int:
    image = 0
    while vector:
        bit = vector & -vector
        image ^= bases[log2(bit)]
        vector ^= bit
    return image


def compose(outer: Bases, inner: Iterable[int]) -> Bases:
    return tuple(apply(outer, base) for base in inner)


def span(bases: Bases) -> list[int]:
    """The images of 0, 1, 2, ... in order."""
    images = [0]
    for base in bases:
        images += [image ^ base for image in images]
    return images


def positions(bases: Sequence[int], bits: Iterable[int]) -> Bases:
    """Inverts a map whose bases are single bits: where each of `bits` stands, or 0 if it does not."""
    return tuple(1 << bases.index(bit) if bit and bit in bases else 0 for bit in bits)


def without(bases: Iterable[int], others: Iterable[int]) -> Bases:
    """The non-zero bases that are not among `others`."""
    dropped = {0, *others}
    return tuple(base for base in bases if base not in dropped)


@cache
def axis_bits(shape: tuple[int, ...]) -> tuple[Bases, ...]:
    """For each axis, the bits of the row-major index that count along it, lowest first."""
    axes: list[Bases] = []
    stride = 1
    for side in reversed(shape):
        axes.append(identity(log2(side), stride))
        stride *= side
    return tuple(reversed(axes))


def index_bits(shape: tuple[int, ...]) -> Bases:
    return identity(sum(map(log2, shape)))


def unpermute(shape: tuple[int, ...], axes: tuple[int, ...]) -> Bases:
    """From an index into a permuted tile to the index into its source, which has `shape`."""
    return tuple(bit for axis in reversed(axes) for bit in axis_bits(shape)[axis])


def permute(shape: tuple[int, ...], axes: tuple[int, ...]) -> Bases:
    """The inverse of `unpermute`."""
    return positions(unpermute(shape, axes), index_bits(shape))


def embed(small: tuple[int, ...], large: tuple[int, ...]) -> Bases:
    """From an index into a tile to the same coordinates in a larger one. A scalar fits any rank."""
    pairs = zip(reversed(small), reversed(axis_bits(large)))
    return tuple(bit for side, bits in pairs for bit in bits[: log2(side)])


def project(large: tuple[int, ...], small: tuple[int, ...]) -> Bases:
    """From an index into a tile to its coordinates modulo the sides of a smaller one."""
    return positions(embed(small, large), index_bits(large))


def coordinate(shape: tuple[int, ...], axis: int) -> Bases:
    """From an index to its coordinate along `axis`."""
    return positions(axis_bits(shape)[axis], index_bits(shape))
