"""Where tensor cores look for a matrix: in a warp's registers, or behind a descriptor.

These formulas are the PTX ISA's. They are kept apart from the compiler's layouts on purpose.
"""

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.backends.sim.clocks import LANES
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import LANE_IDS, spread
from tilewright.backends.sim.tensor_maps import CHUNK, swizzled
from tilewright.ir.numerics import Array

_GROUP, _MEMBER = LANE_IDS[:, None] // 4, LANE_IDS[:, None] % 4


class Fragment:
    """A matrix that is dealt out to lanes, from each element's row and column."""

    def __init__(self, shape: tuple[int, int], rows: Array, columns: Array) -> None:
        self.shape = shape
        self.positions = rows * shape[1] + columns
        self.holders = self.positions.ravel().argsort().reshape(shape)

    def gather(self, registers: Array) -> Array:
        return spread(registers, self.positions.shape[1]).take(self.holders)

    def deal(self, matrix: Array) -> Array:
        return matrix.take(self.positions)


@functools.cache
def left_operand(m: int, k: int, element_bytes: int) -> Fragment:
    packed = max(4 // element_bytes, 1)
    register, within = np.divmod(np.arange(m * k // LANES), packed)
    step, half = np.divmod(register, m // 8)
    return Fragment((m, k), _GROUP + 8 * half, packed * (4 * step + _MEMBER) + within)


@functools.cache
def right_operand(k: int, element_bytes: int) -> Fragment:
    packed = max(4 // element_bytes, 1)
    register, within = np.divmod(np.arange(k * 8 // LANES), packed)
    return Fragment((k, 8), packed * (4 * register + _MEMBER) + within, _GROUP)


@functools.cache
def accumulator(m: int, n: int) -> Fragment:
    pair, within = np.divmod(np.arange(m * n // LANES), 2)
    step, half = np.divmod(pair, m // 8)
    return Fragment((m, n), _GROUP + 8 * half, 8 * step + 2 * _MEMBER + within)


@functools.cache
def four_bit_operands() -> tuple[Fragment, Fragment]:
    """A and B of mma.m16n8k64."""
    i = np.arange(32)
    is_upper = (i < 8) | ((i >= 16) & (i < 24))
    left = Fragment((16, 64), np.where(is_upper, _GROUP, _GROUP + 8), 8 * _MEMBER + (i & 7) + 32 * (i >= 16))
    i = np.arange(16)
    return left, Fragment((64, 8), 8 * _MEMBER + (i & 7) + 32 * (i >= 8), _GROUP)


ROW_SCALE_LANES = np.array([4 * (row % 8) + row // 8 for row in range(16)])
"""With a thread selector of 0, the lanes whose number is 0 or 1 modulo 4 give A's scales.

That the second has the lower row is in a figure of the ISA, and in the `SFALayout` of CUTLASS's traits for sm_120.
"""
COLUMN_SCALE_LANES = np.array([4 * column for column in range(8)])


_FIELD = (1 << 14) - 1
_DEFINED_BITS = _FIELD | _FIELD << 16 | _FIELD << 32 | 7 << 49 | 3 << 62


@dataclass(frozen=True)
class Descriptor:
    start: int
    leading: int
    stride: int
    swizzle: int

    @staticmethod
    def decode(bits: int) -> "Descriptor":
        if bits & ~_DEFINED_BITS:
            raise Fault(f"the descriptor {bits:#018x} has reserved bits set")
        if bits >> 49 & 7:
            raise Fault(f"the descriptor {bits:#018x} has a base offset, which the simulator does not model")
        start, leading, stride = ((bits >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
        return Descriptor(start, leading, stride, (0, 128, 64, 32)[bits >> 62])

    def k_major(self, first: int, count: int) -> Array:
        """The addresses of the two chunks of each of `count` rows of M or N."""
        rows = np.arange(first, first + count)[:, None]
        along_k = np.arange(2) * (CHUNK if self.swizzle else self.leading)
        return self.start + rows // 8 * self.stride + rows % 8 * (self.swizzle or CHUNK) + along_k

    def mn_major(self, first: int, count: int) -> Array:
        """For each of 16 values of K, the addresses of the chunks that hold `count` elements of M or N."""
        k, offsets = np.arange(16)[:, None], np.arange(first // 8, (first + count) // 8) * CHUNK
        width = self.swizzle or CHUNK
        along_mn, along_k = (self.leading, self.stride) if self.swizzle else (self.stride, self.leading)
        return self.start + offsets // width * along_mn + offsets % width + k // 8 * along_k + k % 8 * width


@functools.lru_cache(maxsize=1024)
def operand_addresses(bits: int, first: int, count: int, transposed: bool) -> Array:
    """The chunks of a wgmma operand, from row `first` of M or N, in the order of their major axis."""
    descriptor = Descriptor.decode(bits)
    addresses = descriptor.mn_major(first, count) if transposed else descriptor.k_major(first, count)
    return swizzled(addresses, descriptor.swizzle).ravel()
