"""How a tile is spread over the registers of a team of threads."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.layout.linear import Bases, compose, without

LANE_BITS = 5


@dataclass(frozen=True, slots=True)
class Layout:
    """For each bit of a register's and of a thread's number, the bit of the tile's index that it sets.

    Every bit of the index occurs once. A thread bit may also be 0: those threads hold replicas.
    """

    registers: Bases
    threads: Bases

    @staticmethod
    def blocked(order: Bases, vector: int, thread_bits: int, warps_first: Bases = ()) -> "Layout":
        """The layout that walks memory in `order`: `vector` bits within a thread, then lanes, then warps.

        Warps take the bits of `warps_first` before any others that the lanes leave.
        """
        vector = min(vector, max(len(order) - thread_bits, 0))
        lanes, rest = order[vector : vector + LANE_BITS], order[vector + LANE_BITS :]
        threads = (*lanes, *sorted(rest, key=lambda bit: bit not in warps_first))
        return Layout.around((*threads, *[0] * thread_bits)[:thread_bits], order)

    @staticmethod
    def around(threads: Bases, bits: Iterable[int]) -> "Layout":
        """The layout with these threads, and the rest of `bits` in registers."""
        return Layout(without(bits, threads), threads)

    @property
    def lanes(self) -> Bases:
        return self.threads[:LANE_BITS]

    @property
    def warps(self) -> Bases:
        return self.threads[LANE_BITS:]

    @property
    def bits(self) -> Bases:
        return self.registers + without(self.threads, ())

    @property
    def count(self) -> int:
        """The number of elements in each thread."""
        return 1 << len(self.registers)

    @property
    def replicas(self) -> int:
        """The mask of the thread bits that change nothing."""
        return sum(1 << i for i, base in enumerate(self.threads) if not base)

    def through(self, mapping: Bases) -> "Layout":
        """The same data, indexed as `mapping` says. Bits that it drops become replicas."""
        return Layout(without(compose(mapping, self.registers), ()), compose(mapping, self.threads))

    def without(self, bits: Bases) -> "Layout":
        """The part in which `bits` are fixed."""
        return Layout(without(self.registers, bits), tuple(0 if b in bits else b for b in self.threads))

    def __str__(self) -> str:
        return f"registers {list(self.registers)}, lanes {list(self.lanes)}, warps {list(self.warps)}"
