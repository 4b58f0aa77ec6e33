"""The way from one layout in registers to another: by renaming, by shuffles, or through shared memory."""

import enum
from dataclasses import dataclass

from tilewright.layout import linear, shared
from tilewright.layout.linear import Bases
from tilewright.layout.registers import Layout
from tilewright.layout.shared import WORD, SharedLayout

# A shuffle moves one word for each lane, where a shared store and load move four. So shuffles win only for few
# registers, or where each is fetched at most twice and is a whole word.
FEW_REGISTER_BITS = 4
MOST_SHUFFLED_BITS = 7


class Method(enum.Enum):
    RENAME = "renames registers"
    SHUFFLE = "stays within warps"
    EXCHANGE = "goes through shared memory"
    CLUSTER = "goes through the shared memory of a cluster"


def method(source: Layout, target: Layout, element: int) -> Method:
    """The cheapest way to convert elements of `element` bytes."""
    if source.blocks != target.blocks:
        return Method.CLUSTER
    if source.threads == target.threads:
        return Method.RENAME
    if not holds(source.warps, target.warps):
        return Method.EXCHANGE
    if element == 1 and traded_bits(source, target):
        return Method.SHUFFLE
    choices = len(chosen_at_run_time(source, target))
    fetched = len(target.registers) + choices
    is_cheap = fetched <= FEW_REGISTER_BITS or (choices <= 1 and fetched <= MOST_SHUFFLED_BITS and element >= WORD)
    return Method.SHUFFLE if is_cheap or holds(source.lanes, target.lanes) else Method.EXCHANGE


def holds(have: Bases, want: Bases) -> bool:
    """Whether each lane (or warp) already has what it wants, since it holds the same elements or a replica of more."""
    return all(bit in (0, wanted) for bit, wanted in zip(have, want))


def chosen_at_run_time(source: Layout, target: Layout) -> Bases:
    """The bits that move from registers to threads. A thread fetches both of their values, and then chooses."""
    return tuple(bit for bit in source.registers if bit in target.threads)


def traded_bits(source: Layout, target: Layout) -> tuple[int, int] | None:
    """The bit that moves from registers to lanes and the one that moves back, if four elements stay together.

    That is the way from an accumulator to an 8-bit operand. Each word of four is then shuffled only once.
    """
    leaving, arriving = chosen_at_run_time(source, target), chosen_at_run_time(target, source)
    is_trade = len(leaving) == len(arriving) == 1 and source.warps == target.warps and all(source.lanes + target.lanes)
    return (leaving[0], arriving[0]) if is_trade and source.count >= 2 * WORD else None


@dataclass(frozen=True)
class Exchange:
    """A conversion through one block's shared memory. It takes a round for each value of the bits `rounds`."""

    source: Layout
    target: Layout
    rounds: Bases
    memory: SharedLayout  # of one round


def exchanges(source: Layout, target: Layout, element: int, limit: int, stmatrix: bool) -> list[Exchange]:
    """The exchanges that lead from `source` to `target` within `limit` bytes.

    Rounds count bits that both layouts keep in registers. If those are too few, the way leads through a layout in
    between, which differs from each end in fewer bits.
    """
    source, target = source.local, target.local
    room = linear.log2(limit // element)
    common = tuple(bit for bit in source.registers if bit in target.registers)
    excess = max(len(source.bits) - room, 0)
    if excess <= len(common):
        rounds = common[len(common) - excess :]
        _, memory = shared.between(source.without(rounds), target.without(rounds), element, stmatrix)
        return [Exchange(source, target, rounds, memory)]

    arriving = iter(linear.without(target.threads, source.threads)[: room - len(source.threads)])
    threads = tuple(bit if bit and bit in target.threads else next(arriving, bit) for bit in source.threads)
    halfway = Layout.around(threads, source.bits)
    return exchanges(source, halfway, element, limit, stmatrix) + exchanges(halfway, target, element, limit, stmatrix)


@dataclass(frozen=True)
class Table:
    """A tile in shared memory in which threads look up any elements: one part for each value of the bits `rounds`.

    Each block holds its own share of the tile.
    """

    rounds: Bases
    part: Layout
    memory: SharedLayout

    @staticmethod
    def of(source: Layout, element: int, limit: int) -> "Table":
        excess = max(len(source.local.bits) - linear.log2(limit // element), 0)
        rounds = source.registers[len(source.registers) - excess :]
        part = source.local.without(rounds)
        return Table(rounds, part, SharedLayout.ordered(tuple(sorted(part.bits)), element))


def in_rounds(steps: list[Exchange] | list[Table]) -> list[int]:
    """The bytes of shared memory that each successive round takes."""
    return [step.memory.bytes for step in steps for _ in linear.span(step.rounds)]


def round_sizes(source: Layout, target: Layout, element: int, limit: int, stmatrix: bool) -> list[int]:
    """The same for a conversion, by whichever method it takes."""
    match method(source, target, element):
        case Method.EXCHANGE:
            return in_rounds(exchanges(source, target, element, limit, stmatrix))
        case Method.CLUSTER:
            return in_rounds([Table.of(source, element, limit)])
    return []
