"""How a tile lies in shared memory, and which instructions move it to and from registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from tilewright.layout.linear import Bases, compose, identity, log2, span, without
from tilewright.layout.registers import Layout

CHUNK = 16  # bytes: the widest access, and the unit that swizzles move
BANK_GROUPS = (16, 32, 64)  # the offset bits that choose a chunk within the 128 bytes of the banks


@dataclass(frozen=True, slots=True)
class SharedLayout:
    """For each bit of the tile's index, a bit of the byte offset, and what the swizzle XORs into that.

    `width` is that of the hardware's swizzle (32, 64 or 128 bytes), if the layout has one.
    """

    element: int
    plain: Bases
    swizzle: Bases
    width: int = 0

    @staticmethod
    def ordered(order: Bases, element: int, width: int = 0) -> "SharedLayout":
        """Consecutive in `order`, under the hardware's swizzle of `width` bytes, if any."""
        offsets = dict(zip(order, identity(len(order), element)))
        plain = tuple(offsets.get(bit, 0) for bit in identity(max(order, default=0).bit_length()))
        return SharedLayout(element, plain, tuple(o >> 3 & max(width - CHUNK, 0) for o in plain), width)

    @staticmethod
    def panels(inner: Bases, outer: Bases, element: int) -> "SharedLayout":
        """Swizzled rows of up to 128 bytes of the `inner` bits, as TMA writes and wgmma reads them."""
        row = inner[: log2(128 // element)]
        width = element << len(row)
        return SharedLayout.ordered(row + outer + inner[len(row) :], element, width if width > CHUNK else 0)

    @property
    def offsets(self) -> Bases:
        return tuple(plain ^ swizzle for plain, swizzle in zip(self.plain, self.swizzle))

    @property
    def bytes(self) -> int:
        return self.element + sum(self.plain)

    def behind(self, mapping: Bases) -> "SharedLayout":
        """The same memory, for a tile whose index `mapping` takes to this one's."""
        return replace(self, plain=compose(self.plain, mapping), swizzle=compose(self.swizzle, mapping))


@dataclass(frozen=True, slots=True)
class Transfer:
    """One way to move a layout: an instruction that covers the `inner` registers, once per `outer` one."""

    inner: Bases
    outer: Bases
    threads: Bases  # what each bit of the thread's number adds to the index whose address it gives
    phase: Bases  # the bits that vary among the addresses that the banks serve together
    matrices: int = 0  # for ldmatrix and stmatrix, how many in one instruction
    transposed: bool = False


def transfer(layout: Layout, shared: SharedLayout, matrices: bool) -> Transfer:
    """The widest way to move `layout`: by vectors or, if `matrices` allows, by 8x8 matrices."""
    at = {offset: bit for bit, offset in zip(identity(len(shared.plain)), shared.plain)}
    chunk = tuple(at.get(offset, 0) for offset in identity(log2(CHUNK // shared.element), shared.element))
    run = next((i for i, bit in enumerate(chunk) if bit not in layout.registers), len(chunk))
    served = min(5, 7 - run - log2(shared.element))
    best = Transfer(chunk[:run], without(layout.registers, chunk[:run]), layout.threads, layout.lanes[:served])
    if not matrices or shared.element > 4 or not all(chunk):
        return best

    word, lanes = len(chunk) - 2, layout.lanes
    if run >= word and lanes[:2] == chunk[word:]:
        inner, rows, transposed = chunk[:word], lanes[2:], False
    elif shared.element == 2 and lanes[2:] == chunk and layout.registers:
        inner, rows, transposed = layout.registers[:1], (layout.registers[0], *lanes[:2]), True
    else:
        return best
    rest = without(layout.registers, inner)
    several = rest[:2]
    threads = (*rows, *(*several, 0, 0)[:2], *layout.warps)
    return Transfer(inner + several, rest[2:], threads, rows, 1 << len(several), transposed)


def cycles(layout: Layout, shared: SharedLayout, matrices: bool) -> int:
    """What it costs a warp to move `layout`, with its bank conflicts."""
    move = transfer(layout, shared, matrices)
    words = {offset // 4 for offset in span(compose(shared.offsets, move.phase))}
    conflicts = len(words) // len({word % 32 for word in words})
    return 1 + max(shared.element << len(move.inner), 4) // 4 * conflicts << len(move.outer)


@cache
def carrier(source: SharedLayout, target: SharedLayout, thread_bits: int) -> Layout:
    """The cheapest layout in which to carry a tile from one place in shared memory to another."""
    bits, chunk = identity(len(source.plain)), log2(CHUNK // source.element)
    reading, writing = (tuple(sorted(bits, key=lambda bit: side.plain[log2(bit)])) for side in (source, target))

    def candidates() -> Iterator[Layout]:
        for kept, turns in product(range(chunk + 1), product((reading, writing), repeat=3)):
            registers = without(dict.fromkeys(reading[:kept] + writing[:chunk]), ())[: max(len(bits) - thread_bits, 0)]
            order = registers
            for side in turns:  # the lanes that the banks serve together
                order += without(side, order)[:1]
            yield Layout.blocked(order + without(reading, order), len(registers), thread_bits)

    return min(candidates(), key=lambda layout: cycles(layout, source, True) + cycles(layout, target, True))


@cache
def between(source: Layout, target: Layout, element: int, stmatrix: bool) -> tuple[int, SharedLayout]:
    """The cheapest layout to write from `source` and read into `target`, with its cost in cycles.

    It tries several choices of the bits within a chunk. For each, the swizzle gives the bits that
    vary in one phase different banks, on both sides.
    """
    word, inside = max(log2(4 // element), 0), log2(CHUNK // element)
    common = tuple(bit for bit in source.registers if bit in target.registers)
    starts = [common + side.lanes for side in (source, target)]
    for side in (target, source):
        starts += [side.registers + side.lanes, side.registers[:word] + side.lanes, side.lanes[2:]]

    def attempt(start: Bases) -> tuple[int, SharedLayout]:
        chunk = without(dict.fromkeys(start + source.bits), ())[:inside]
        trial = SharedLayout.ordered(chunk + without(source.bits, chunk), element)
        moves = transfer(source, trial, stmatrix), transfer(target, trial, True)
        written, read = (without(move.phase, chunk) for move in moves)
        banked = without(dict.fromkeys(written + read + source.bits), chunk)
        shared = SharedLayout.ordered(chunk + banked, element)
        free = [group for bit, group in zip(banked, BANK_GROUPS) if bit not in read]
        swizzle = dict(zip(without(read, banked[:3]), free))
        cost = sum(
            (1 + (max(element << len(move.inner), 4) // 4 << max(len(spread) - 3, 0))) << len(move.outer)
            for move, spread in zip(moves, (written, read))
        )
        return cost, replace(shared, swizzle=tuple(swizzle.get(bit, 0) for bit in identity(len(shared.plain))))

    return min(map(attempt, starts), key=lambda found: found[0])
