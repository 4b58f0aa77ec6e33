"""How a tile is spread over the registers of a partition's threads, and over the blocks of a cluster."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.layout.linear import Bases, compose, without

LANE_BITS = 5


@dataclass(frozen=True, slots=True)
class Layout:
    """For each bit of the number of a register, of a thread and of a cluster's block, the index bit that it sets.

    Every bit of the tile's index occurs once. A bit of a thread or block may also be 0: those hold replicas. `blocks`
    is empty if every block holds the whole tile.

    >>> rows_of_eight = Layout(registers=(1,), threads=(2, 4, 8, 16, 0))
    >>> rows_of_eight.count, rows_of_eight.replicas
    (2, 16)
    >>> print(rows_of_eight.without((1, 2, 4)))  # what is left of it once each row is summed
    registers [], lanes [0, 0, 8, 16, 0], warps []
    """

    registers: Bases
    threads: Bases
    blocks: Bases = ()

    @staticmethod
    def blocked(order: Bases, vector: int, thread_bits: int, warps_first: Bases = (), block_bits: int = 0) -> "Layout":
        """The layout that walks memory in `order`: `vector` bits within a thread, then lanes, then warps.

        Warps take the bits of `warps_first` before any others that the lanes leave. Blocks take the last bits, if
        the threads have enough without them.

        >>> print(Layout.blocked((1, 2, 4, 8, 16, 32, 64, 128, 256), vector=2, thread_bits=6))
        registers [1, 2, 256], lanes [4, 8, 16, 32, 64], warps [128]
        """
        spare = max(len(order) - thread_bits, 0)
        split = len(order) - min(block_bits, spare)
        order, blocks = order[:split], order[split:]
        vector = min(vector, spare - len(blocks))
        lanes, rest = order[vector : vector + LANE_BITS], order[vector + LANE_BITS :]
        threads = (*lanes, *sorted(rest, key=lambda bit: bit not in warps_first), *[0] * thread_bits)
        return Layout.around(threads[:thread_bits], order, blocks)

    @staticmethod
    def around(threads: Bases, bits: Iterable[int], blocks: Bases = ()) -> "Layout":
        """The layout with these threads and blocks, and the rest of `bits` in registers."""
        return Layout(without(bits, threads + blocks), threads, blocks)

    @staticmethod
    def uniform(thread_bits: int) -> "Layout":
        """The layout of one element, which every thread holds."""
        return Layout((), (0,) * thread_bits)

    @property
    def lanes(self) -> Bases:
        return self.threads[:LANE_BITS]

    @property
    def warps(self) -> Bases:
        return self.threads[LANE_BITS:]

    @property
    def bits(self) -> Bases:
        """The bits of the tile's index, from the nearest to the farthest: registers, lanes, warps, blocks."""
        return self.registers + without(self.threads + self.blocks, ())

    @property
    def count(self) -> int:
        """The number of elements in each thread."""
        return 1 << len(self.registers)

    @property
    def replicas(self) -> int:
        """The mask of the thread bits that change nothing."""
        return sum(1 << i for i, base in enumerate(self.threads) if not base)

    @property
    def local(self) -> "Layout":
        """The part that one block holds."""
        return Layout(self.registers, self.threads)

    def through(self, mapping: Bases) -> "Layout":
        """The same data, indexed as `mapping` says. Bits that it drops become replicas."""
        registers = without(compose(mapping, self.registers), ())
        return Layout(registers, compose(mapping, self.threads), _trimmed(compose(mapping, self.blocks)))

    def without(self, bits: Bases) -> "Layout":
        """The part in which `bits` are fixed."""
        threads, blocks = (tuple(0 if bit in bits else bit for bit in level) for level in (self.threads, self.blocks))
        return Layout(without(self.registers, bits), threads, _trimmed(blocks))

    def __str__(self) -> str:
        text = f"registers {list(self.registers)}, lanes {list(self.lanes)}, warps {list(self.warps)}"
        return f"{text}, blocks {list(self.blocks)}" if self.blocks else text


def _trimmed(blocks: Bases) -> Bases:
    """Without the replicas at the end, so that equal layouts compare equal."""
    while blocks and not blocks[-1]:
        blocks = blocks[:-1]
    return blocks
