"""How a matmul is cut into instructions and dealt out to warps, and the layouts that follow for its operands.

The bits of the four dimensions (batch, M, N and K) have labels: `m3` is bit 3 of the row. A fragment is a list of
labels, and becomes a layout for any operand. A label that an operand lacks is a replica, which is also how an
instruction serves a tile with fewer rows or columns than it has.

PTX's accumulator fragment of 16 x 8 has the registers `n0 m3` and the lanes `n1 n2 m0 m1 m2`:

            column   0     1     2     3     4     5     6     7
    row 0          t0.0  t0.1  t1.0  t1.1  t2.0  t2.1  t3.0  t3.1        thread.register
    row 1          t4.0  t4.1  t5.0  t5.1  t6.0  t6.1  t7.0  t7.1
    ...
    row 8          t0.2  t0.3  t1.2  t1.3  t2.2  t2.3  t3.2  t3.3
"""

import enum
from dataclasses import dataclass
from functools import cached_property

from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.layout.shared import CHUNK, WORD, SharedLayout

Labels = tuple[str, ...]
NOWHERE = "_0"
"""The label of a thread bit that no dimension has left to give."""

DIMENSIONS = {"a": "bmk", "b": "bkn", "acc": "bmn", "a_scale": "bmk", "b_scale": "bkn"}
SCALES = "a_scale", "b_scale"
SIDES = {"a": "left", "b": "right"}
WARPGROUP_BITS = 7
CORE_ROWS = 8  # of a core matrix, the unit that wgmma's descriptors step by


class Unit(enum.Enum):
    WGMMA = "wgmma"
    MMA = "mma.sync"
    FMA = "fma"


def labels(dimension: str, start: int, stop: int) -> Labels:
    return tuple(f"{dimension}{bit}" for bit in range(start, stop))


ACCUMULATOR_LANES = labels("n", 1, 3) + labels("m", 0, 3)
WIDE_LANES = ("n2", "n1", "m0", "m2", "m1")
"""For operands of 8 bytes, which ldmatrix cannot load. An instruction does not care which row or column is which.

With these, and `k0 k2` within a quad, the 16 lanes that are served together vary bits 0 and 2 of both of an operand's
axes. Under the 128-byte swizzle they then meet in no bank, whichever axis is contiguous.
"""


@dataclass(frozen=True)
class Descriptor:
    """How wgmma steps through an operand in shared memory. The distances are in bytes."""

    transposed: bool  # its rows run along M or N, not along K
    leading: int
    stride: int


@dataclass(frozen=True)
class MmaTiling:
    unit: Unit
    shape: tuple[int, int, int, int]  # batch, M, N and K
    instruction: tuple[int, int, int]  # M, N and K
    element: int  # the bytes of an element of `a` and `b`
    threads: Labels  # of the accumulator
    sides: tuple[int, int, int, int] | None = None  # the leading corner of `shape` that the instructions cover
    run: int = 0  # how much of K shares a scale, if there are scales
    order: Labels = ()  # if given, the bits of M, or of N, that stand for its bits 0, 1, ... in the instructions

    def all_of(self, dimension: str) -> Labels:
        return labels(dimension, 0, log2(self.shape["bmnk".index(dimension)]))

    def room(self, dimension: str, chosen: Labels, number: int) -> int:
        """How much of a side lies at or beyond the place where `chosen` counts `number`."""
        start = linear.apply(linear.positions(self.all_of(dimension), chosen), number)  # type: ignore[arg-type]
        return max((self.sides or self.shape)["bmnk".index(dimension)] - start, 0)

    @property
    def real_steps(self) -> list[int]:
        """Those along K that start before its padding."""
        return [step for step in range(1 << len(self.steps)) if self.room("k", self.steps, step)]

    @cached_property
    def columns(self) -> tuple[int, ...]:
        """The N of each of a warp's instructions within a step. One that would give only padding has 0."""
        rooms = ([self.room(each, self.repeats, i) for each in "bmn"] for i in range(1 << len(self.repeats)))
        return tuple(min(n, self.instruction[1]) if batch and m else 0 for batch, m, n in rooms)

    @property
    def widest(self) -> int:
        """The N of the widest instruction."""
        return max(self.columns) if self.unit is Unit.WGMMA else self.instruction[1]

    def bits(self, operand: str, chosen: Labels) -> Bases:
        """The bits of an operand's index that have these labels."""
        return tuple(self._index_bits[operand].get(label, 0) for label in chosen)

    def index(self, operand: str, chosen: Labels, number: int) -> int:
        """The index into an operand at which `chosen` counts `number`."""
        return linear.apply(self.bits(operand, chosen), number)

    @cached_property
    def _index_bits(self) -> dict[str, dict[str, int]]:
        found, roles = {}, {label: f"{label[0]}{bit}" for bit, label in enumerate(self.order)}
        for operand, dimensions in DIMENSIONS.items():
            row_major = [roles.get(each, each) for dimension in reversed(dimensions) for each in self.all_of(dimension)]
            if operand in SCALES:
                row_major = [label for label in row_major if label not in labels("k", 0, log2(self.run))]
            found[operand] = dict(zip(row_major, linear.identity(len(row_major))))
        return found

    @cached_property
    def _depth(self) -> Labels:
        """K's bits, in the order that fragments use them. Any order gives the same sum."""
        depth = self.all_of("k")
        if self.element == 8 and len(depth) >= 3:  # see WIDE_LANES
            return "k0", "k2", "k1", *depth[3:]
        return depth

    @property
    def _word_bits(self) -> int:
        """How many of K's bits count the elements within a register."""
        return log2(max(WORD // self.element, 1))

    def fragment(self, operand: str) -> Labels:
        """The registers of one instruction's operand, in PTX's order."""
        if self.unit is Unit.FMA:
            return ()
        m, n, k = map(log2, self.instruction)
        lower_rows = labels("m", 3, min(m, 4))
        if operand == "acc":
            return labels("n", 0, 1) + lower_rows + labels("n", 3, n)
        if operand in SCALES:
            return labels("k", log2(self.run), k)
        within_word, beyond_quad = self._depth[: self._word_bits], self._depth[self._word_bits + 2 : k]
        return within_word + (lower_rows if operand == "a" else ()) + beyond_quad

    @property
    def steps(self) -> Labels:
        """What counts the instructions along K."""
        return self._depth[log2(self.instruction[2]) :]

    @cached_property
    def repeats(self) -> Labels:
        """What counts a warp's instructions within one step."""
        taken = self.fragment("acc") + self.threads
        return tuple(label for dimension in "nmb" for label in self.all_of(dimension) if label not in taken)

    def layout(self, operand: str, whole: bool = True) -> Layout:
        """An operand's layout: `whole`, or for one step."""
        threads = self.threads
        if operand in SCALES:  # The first lane of each four has a row's or a column's scales, and the second row 8's.
            lanes = ("m3", NOWHERE, *labels("m", 0, 3)) if operand == "a_scale" else (NOWHERE,) * 2 + labels("n", 0, 3)
            threads = lanes + threads[LANE_BITS:]
        elif operand != "acc" and self.unit is not Unit.FMA:
            quad = self._depth[self._word_bits : self._word_bits + 2]
            across = threads[2:LANE_BITS] if operand == "a" else ("n0", *threads[:2])
            threads = quad + across + threads[LANE_BITS:]
        registers = self.fragment(operand) + (self.steps if whole else ()) + self.repeats
        return Layout(linear.without(self.bits(operand, registers), ()), self.bits(operand, threads))

    def descriptor(self, operand: str, memory: SharedLayout) -> Descriptor | None:
        """How wgmma reads an operand that lies as `memory`, or None if it cannot."""
        if not memory.width or not self._lies_within(operand, memory):
            return None
        m, n, k = map(log2, self.instruction)
        across = labels("m", 0, m) if operand == "a" else labels("n", 0, n)
        depth, side = (memory.distances(self.bits(operand, part)) for part in (labels("k", 0, k), across))
        row = linear.identity(log2(memory.width // memory.element), memory.element)
        core_rows = linear.identity(log2(CORE_ROWS), memory.width)

        def distance(offsets: Bases) -> int:
            """Between the groups that `offsets` count, or 0 if it varies."""
            first = offsets[0] if offsets else CORE_ROWS * memory.width
            return first if offsets == linear.identity(len(offsets), first) else 0

        if depth == row[:k] and side[:3] == core_rows and (stride := distance(side[3:])):
            return Descriptor(transposed=False, leading=CHUNK, stride=stride)
        can_transpose = memory.element == 2 and side[: len(row)] == row and depth[:3] == core_rows
        if can_transpose and (leading := distance(side[len(row) :])):
            return Descriptor(transposed=True, leading=leading, stride=depth[3])
        return None

    def _lies_within(self, operand: str, memory: SharedLayout) -> bool:
        """Whether `memory` has all that the instructions read. The farthest element is so along both dimensions."""
        if not memory.trim:
            return True
        row = panel = 0
        for dimension in DIMENSIONS[operand]:
            bases = linear.compose(memory.plain, self.bits(operand, self.all_of(dimension)))
            offsets = linear.span(bases)[: self.room(dimension, (), 0)]
            row += max(offset % memory.trim.span for offset in offsets)
            panel += max(offset // memory.trim.span for offset in offsets)
        return row < memory.trim.pitch and panel < memory.trim.panels

    def staging(self, operand: str, held: Layout) -> SharedLayout:
        """A layout that wgmma can read, whose rows run the way that the registers of `held` do, if it may."""
        across = "m" if operand == "a" else "n"
        depth, side, batch = (self.bits(operand, self.all_of(dimension)) for dimension in ("k", across, "b"))
        if self.element == 2 and len(side) >= 4 and held.bits[0] in side:
            return SharedLayout.panels(side, depth + batch, self.element)
        return SharedLayout.panels(depth, side + batch, self.element)
