"""What a TMA descriptor allows, and where a box's bytes lie."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.backends.base import Slots, map_numbers
from tilewright.backends.sim.faults import Fault
from tilewright.ir.numerics import Array
from tilewright.thread.kernel import TensorMap

CHUNK = 16  # the unit in which TMA and wgmma move bytes


def swizzled(addresses: Array, width: int) -> Array:
    """Address bits from 4 upward, XORed with as many from 7 upward as select a chunk among `width` bytes."""
    return addresses ^ (addresses >> 3 & (width - 1) & -CHUNK) if width else addresses


def check_box(tensor_map: TensorMap) -> None:
    box, swizzle = tensor_map.box, tensor_map.swizzle
    row = box[0] * tensor_map.dtype.bytes
    if not 1 <= len(box) <= 5:
        raise Fault(f"its rank is {len(box)}, and must be 1 to 5")
    if not all(1 <= side <= 256 for side in box):
        raise Fault(f"its box is {box}, and each side must be 1 to 256")
    if swizzle not in (0, 32, 64, 128):
        raise Fault(f"there is no {swizzle}-byte swizzle")
    if row % CHUNK or (swizzle and row != swizzle):
        raise Fault(f"its box's rows have {row} bytes, and must have {swizzle or 'a multiple of 16'}")


@dataclass(frozen=True)
class Footprint:
    """The chunks of a box that lie in the array."""

    chunks: Array  # their numbers in the box
    addresses: Array
    inside: Array  # how many bytes of each are before the end of its row


class Tensor:
    """A tensor map with one launch's numbers. Raises Fault if the driver would not encode it."""

    def __init__(self, tensor_map: TensorMap, slots: Slots) -> None:
        if (numbers := map_numbers(tensor_map, slots)) is None:
            raise Fault("it starts from an empty array, or the arrays of its list differ in a stride")
        self.base, self.extents, strides = numbers
        self.box, self.swizzle, self.element = tensor_map.box, tensor_map.swizzle, tensor_map.dtype.bytes
        self.dtype = tensor_map.dtype
        self.bytes = math.prod(self.box) * self.element
        self.strides = [  # a stride that is never taken is free
            CHUNK if extent == 1 else stride * self.element for extent, stride in zip(self.extents[1:], strides)
        ]
        if 0 in self.extents:
            return
        if not self.base:
            raise Fault("its address is 0, which TMA may touch for a box that is outside the array")
        if self.base % CHUNK:
            raise Fault(f"its address {self.base:#x} is not a multiple of 16")
        if not all(0 < extent <= 1 << 32 for extent in self.extents):
            raise Fault(f"its extents are {self.extents}, and must be 1 to 2**32")
        if not all(0 <= stride < 1 << 40 and stride % CHUNK == 0 for stride in self.strides):
            raise Fault(f"its strides are {self.strides} bytes, and must be multiples of 16 from 0 to 2**40")

    def shared_addresses(self, start: int) -> Array:
        """Where the chunks of a box go, in order."""
        if start % (alignment := max(128, 8 * self.swizzle)):
            raise Fault(f"misaligned access: this box's shared address {start:#x} must be a multiple of {alignment}")
        return swizzled(np.arange(start, start + self.bytes, CHUNK), self.swizzle)

    def footprint(self, coordinates: list[int]) -> Footprint:
        first = coordinates[0] * self.element
        if first % CHUNK:
            raise Fault(f"misaligned access: the innermost coordinate {coordinates[0]} is not 16-byte aligned")
        addresses = np.arange(first, first + self.box[0] * self.element, CHUNK)
        inside = np.minimum(self.extents[0] * self.element - addresses, CHUNK) * (addresses >= 0)
        for start, side, extent, stride in zip(coordinates[1:], self.box[1:], self.extents[1:], self.strides):
            index = np.arange(start, start + side)[:, None]
            addresses = (index * stride + addresses).ravel()
            inside = (((index >= 0) & (index < extent)) * inside).ravel()
        chunks = np.flatnonzero(inside > 0)
        return Footprint(chunks, addresses[chunks] + self.base, inside[chunks])
