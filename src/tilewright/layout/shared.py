"""How a tile lies in shared memory, and which instructions move it to and from registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from tilewright.layout.linear import Bases, apply, compose, identity, log2, span, without
from tilewright.layout.registers import LANE_BITS, Layout

WORD = 4  # bytes: the width of a bank
BANKS = 32
CHUNK = 16  # bytes: the widest access, and the unit that swizzles move
BANK_ROW = WORD * BANKS  # bytes that the banks serve in one wavefront
BANK_GROUPS = (16, 32, 64)  # the offset bits that choose a chunk within a bank row
SWIZZLE_ALIGNMENT = 8 * BANK_ROW  # the pattern of the widest swizzle repeats after this many bytes


def aligned(size: int, alignment: int = SWIZZLE_ALIGNMENT) -> int:
    """`size`, rounded up."""
    return -(-size // alignment) * alignment


@dataclass(frozen=True, slots=True)
class Trim:
    """What is left of a padded tile's panels without the padding: the first `pitch` bytes of the first `panels`.

    A panel has `span` bytes in the linear map. In memory they follow each other without gaps. For 176 x 192 elements
    of two bytes, which are padded to four panels of 256 rows, that is `Trim(span=32768, pitch=22528, panels=3)`.
    """

    span: int
    pitch: int
    panels: int


@dataclass(frozen=True, slots=True)
class SharedLayout:
    """For each bit of the tile's index, a bit of the byte offset, and what the swizzle XORs into that.

    `width` is that of the hardware's swizzle (32, 64 or 128 bytes), if the layout has one. Under it, chunk c of row r
    lies at chunk c XOR r, so that a column of eight chunks covers all the banks. For 8 x 64 elements of two bytes:

    >>> SharedLayout.panels(inner=(1, 2, 4, 8, 16, 32), outer=(64, 128, 256), element=2).offsets
    (2, 4, 8, 16, 32, 64, 144, 288, 576)
    """

    element: int
    plain: Bases
    swizzle: Bases
    width: int = 0
    trim: Trim | None = None

    @staticmethod
    def ordered(order: Bases, element: int, width: int = 0) -> "SharedLayout":
        """Consecutive in `order`, under the hardware's swizzle of `width` bytes, if any."""
        offsets = dict(zip(order, identity(len(order), element)))
        plain = tuple(offsets.get(bit, 0) for bit in identity(max(order, default=0).bit_length()))
        swizzled_bits = max(width - CHUNK, 0)
        swizzle = tuple((offset // BANK_ROW * CHUNK) & swizzled_bits for offset in plain)
        return SharedLayout(element, plain, swizzle, width)

    @staticmethod
    def panels(inner: Bases, outer: Bases, element: int, widest: int = BANK_ROW) -> "SharedLayout":
        """Swizzled rows of up to 128 bytes of the `inner` bits, as TMA writes and wgmma reads them."""
        row = inner[: log2(widest // element)]
        width = element << len(row)
        return SharedLayout.ordered(row + outer + inner[len(row) :], element, width if width > CHUNK else 0)

    @property
    def offsets(self) -> Bases:
        return tuple(plain ^ swizzle for plain, swizzle in zip(self.plain, self.swizzle))

    @property
    def bytes(self) -> int:
        return self.trim.panels * self.trim.pitch if self.trim else self.element + sum(self.plain)

    def holds(self, index: int) -> bool:
        """Whether the element with this index has a place."""
        if not self.trim:
            return True
        panel, within = divmod(apply(self.plain, index), self.trim.span)
        return panel < self.trim.panels and within < self.trim.pitch

    def distance(self, index: int) -> int:
        """In bytes, from the first element to the one with this index, without the swizzle."""
        offset = apply(self.plain, index)
        return offset // self.trim.span * self.trim.pitch + offset % self.trim.span if self.trim else offset

    def distances(self, indices: Bases) -> Bases:
        return tuple(map(self.distance, indices))

    def behind(self, mapping: Bases) -> "SharedLayout":
        """The same memory, for a tile whose index `mapping` takes to this one's."""
        return replace(self, plain=compose(self.plain, mapping), swizzle=compose(self.swizzle, mapping))

    def reinterpreted(self, element: int) -> "SharedLayout | None":
        """The same bytes as elements of another size, if those that make one are neighbours in memory too."""
        parts = identity(abs(log2(element) - log2(self.element)), min(element, self.element))
        if element <= self.element:
            return replace(self, element=element, plain=parts + self.plain, swizzle=(0,) * len(parts) + self.swizzle)
        if self.plain[: len(parts)] != parts:
            return None
        return replace(self, element=element, plain=self.plain[len(parts) :], swizzle=self.swizzle[len(parts) :])

    def flat(self, element: int) -> "SharedLayout":
        """The same memory, as a row of elements of another size, in the order that they have without the swizzle."""
        swizzle, plain = dict(zip(self.plain, self.swizzle)), identity(log2(self.bytes // element), element)
        return SharedLayout(element, plain, tuple(swizzle.get(offset, 0) for offset in plain), self.width)


@dataclass(frozen=True, slots=True)
class Transfer:
    """One way to move a layout: an instruction that covers the `inner` registers, once per `outer` one."""

    inner: Bases
    outer: Bases
    threads: Bases  # what each bit of the thread's number adds to the index whose address it gives
    phase: Bases  # the bits that vary among the addresses that the banks serve together
    matrices: int = 0  # for ldmatrix and stmatrix, how many in one instruction
    transposed: bool = False

    def cycles(self, element: int, conflicts: int) -> int:
        """What it costs a warp, if the addresses of each phase fall `conflicts` deep on a bank."""
        words_per_thread = max((element << len(self.inner)) // WORD, 1)
        issue, wavefronts = 1, words_per_thread * conflicts
        instructions = 1 << len(self.outer)
        return (issue + wavefronts) * instructions


def transfer(layout: Layout, shared: SharedLayout, matrices: bool) -> Transfer:
    """The widest way to move `layout`: by vectors or, if `matrices` allows, by 8x8 matrices."""
    bit_at = dict(zip(shared.plain, identity(len(shared.plain))))
    chunk = tuple(bit_at.get(offset, 0) for offset in identity(log2(CHUNK // shared.element), shared.element))
    run = next((i for i, bit in enumerate(chunk) if bit not in layout.registers), len(chunk))
    if matrices and shared.element <= WORD and all(chunk) and (found := _by_matrices(layout, chunk, shared.element)):
        return found
    lane_bits_in_a_phase = min(LANE_BITS, log2(BANK_ROW // (shared.element << run)))
    vector = chunk[:run]
    return Transfer(vector, without(layout.registers, vector), layout.threads, layout.lanes[:lane_bits_in_a_phase])


def _by_matrices(layout: Layout, chunk: Bases, element: int) -> Transfer | None:
    """A matrix is eight chunks. Four neighbouring lanes share a chunk or, transposed, eight lanes four apart do."""
    word, words_of_chunk, lanes = chunk[:-2], chunk[-2:], layout.lanes
    if lanes[:2] == words_of_chunk and set(word) <= set(layout.registers):
        inner, rows, transposed = word, lanes[2:], False
    elif element == 2 and lanes[2:] == chunk and layout.registers:
        inner, rows, transposed = layout.registers[:1], (layout.registers[0], *lanes[:2]), True
    else:
        return None
    rest = without(layout.registers, inner)
    together, outer = rest[:2], rest[2:]  # one instruction moves up to four matrices
    matrix_of_lane = (*together, 0, 0)[:2]
    threads = (*rows, *matrix_of_lane, *layout.warps)
    return Transfer(inner + together, outer, threads, rows, 1 << len(together), transposed)


def cycles(layout: Layout, shared: SharedLayout, matrices: bool) -> int:
    """What it costs a warp to move `layout`, with its bank conflicts."""
    move = transfer(layout, shared, matrices)
    words = {offset // WORD for offset in span(compose(shared.offsets, move.phase))}
    banks = {word % BANKS for word in words}
    return move.cycles(shared.element, conflicts=len(words) // len(banks))


@cache
def carrier(source: SharedLayout, target: SharedLayout, thread_bits: int) -> Layout:
    """The cheapest layout in which to carry a tile from one place in shared memory to another."""
    bits, chunk = identity(len(source.plain)), log2(CHUNK // source.element)
    reading, writing = (tuple(sorted(bits, key=lambda bit: side.plain[log2(bit)])) for side in (source, target))
    register_bits = max(len(bits) - thread_bits, 0)

    def candidates() -> Iterator[Layout]:
        """A thread writes whole chunks and reads runs of any length. The lanes of a phase follow either side."""
        for run, leaders in product(range(chunk + 1), product((reading, writing), repeat=len(BANK_GROUPS))):
            registers = _distinct(reading[:run] + writing[:chunk])[:register_bits]
            order = registers
            for side in leaders:
                order += without(side, order)[:1]
            yield Layout.blocked(order + without(reading, order), len(registers), thread_bits)

    return min(candidates(), key=lambda layout: cycles(layout, source, True) + cycles(layout, target, True))


@cache
def between(source: Layout, target: Layout, element: int, stmatrix: bool) -> tuple[int, SharedLayout]:
    """The cheapest layout to write from `source` and read into `target`, with its cost in cycles.

    It tries several choices of the bits within a chunk. For each, the swizzle gives the bits that vary in one phase
    different banks, on both sides. Triton's generic swizzling works the same way.
    """
    word_bits, chunk_bits = log2(max(WORD // element, 1)), log2(CHUNK // element)
    common = tuple(bit for bit in source.registers if bit in target.registers)
    starts = [common + side.lanes for side in (source, target)]
    for side in (target, source):
        starts += [side.registers + side.lanes, side.registers[:word_bits] + side.lanes, side.lanes[2:]]

    def attempt(start: Bases) -> tuple[int, SharedLayout]:
        chunk = _distinct(start + source.bits)[:chunk_bits]
        trial = SharedLayout.ordered(chunk + without(source.bits, chunk), element)
        moves = transfer(source, trial, stmatrix), transfer(target, trial, True)
        written, read = (without(move.phase, chunk) for move in moves)
        across_chunks = without(_distinct(written + read + source.bits), chunk)
        shared = SharedLayout.ordered(chunk + across_chunks, element)

        # The bits of a read's phase that would not change the bank are XORed into bank bits that it leaves constant.
        unused_groups = [group for bit, group in zip(across_chunks, BANK_GROUPS) if bit not in read]
        swizzle = dict(zip(without(read, across_chunks[: len(BANK_GROUPS)]), unused_groups))
        conflicts = (1 << max(len(phase) - len(BANK_GROUPS), 0) for phase in (written, read))
        cost = sum(move.cycles(element, depth) for move, depth in zip(moves, conflicts))
        return cost, replace(shared, swizzle=tuple(swizzle.get(bit, 0) for bit in identity(len(shared.plain))))

    return min(map(attempt, starts), key=lambda found: found[0])


def _distinct(bits: Bases) -> Bases:
    return without(dict.fromkeys(bits), ())
