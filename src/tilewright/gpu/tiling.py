"""How a matrix product is cut into instructions and dealt out to warps.

The bits of the four dimensions have labels: `("m", 3)` is bit 3 of the row. A fragment is a list of
labels, and becomes a layout for any operand. A label that an operand lacks is a replica, which is
also how an instruction serves a tile with fewer rows or columns than it has.
"""

import enum
from dataclasses import dataclass
from functools import cached_property

from tilewright.core import dtypes
from tilewright.core.target import Target
from tilewright.layout import linear
from tilewright.layout.linear import Bases, log2
from tilewright.layout.registers import LANE_BITS, Layout
from tilewright.tile.ops import Mma

Label = tuple[str, int]
Labels = tuple[Label, ...]
Instruction = tuple[int, int, int]
NOWHERE: Label = ("", 0)
DIMENSIONS = {"a": "bmk", "b": "bkn", "acc": "bmn"}


class Unit(enum.Enum):
    WGMMA = "wgmma"
    MMA = "mma.sync"
    FMA = "ordinary arithmetic"


def labels(dimension: str, start: int, stop: int) -> Labels:
    return tuple((dimension, i) for i in range(start, stop))


def sides(op: Mma) -> dict[str, int]:
    """The number of bits in each dimension."""
    batch, m, n = (1, *op.acc.shape)[-3:]
    return {"b": log2(batch), "m": log2(m), "n": log2(n), "k": log2(op.a.shape[-1])}


def warp_instruction(op: Mma, target: Target) -> Instruction | None:
    """The shape of the mma.sync for these operands, if the target has one that K can fill."""
    dtype, depth, modern = op.a.dtype, op.a.shape[-1], target.has_async_copy
    shapes: list[Instruction] = []
    if dtype is dtypes.float16 or (dtype is dtypes.bfloat16 and modern):
        shapes = [(16, 8, 16)] * modern + [(16, 8, 8)]
    elif dtype is dtypes.tfloat32 and modern:
        shapes = [(16, 8, 8), (16, 8, 4)]
    elif dtype is dtypes.float64 and modern:
        shapes = [(16, 8, 8), (16, 8, 4)] if target.has_hopper else [(8, 8, 4)]
    elif dtype.is_integer:
        shapes = [(16, 8, 32), (16, 8, 16)] if modern else [(8, 8, 16)]
    elif dtype.bitwidth == 8 and target.has_fp8:
        shapes = [(16, 8, 32)]
    return next((shape for shape in shapes if shape[2] <= depth), None)


def suits_wgmma(op: Mma) -> bool:
    size, element = sides(op), op.a.dtype.bytes
    typed = op.a.dtype not in (dtypes.float32, dtypes.float64)
    return typed and not size["b"] and size["m"] >= 6 and size["n"] >= 3 and element << size["k"] >= 32


@dataclass(frozen=True)
class Tiling:
    op: Mma
    unit: Unit
    instruction: Instruction
    threads: Labels  # of the accumulator

    @staticmethod
    def choose(op: Mma, target: Target, thread_bits: int, wgmma: bool, by_rows: bool) -> "Tiling":
        """`by_rows` keeps each row within a warp where it can, for the sake of what follows the product."""
        size, count = sides(op), thread_bits - LANE_BITS
        quad = labels("n", 1, 3) + labels("m", 0, 3)
        if wgmma and suits_wgmma(op):
            warps = (*labels("m", 4, size["m"]), *labels("n", 6, size["n"])[::-1], *[NOWHERE] * count)[:count]
            width = min(256, 1 << size["n"] - sum(dimension == "n" for dimension, _ in warps))
            return Tiling(op, Unit.WGMMA, (64, width, 32 // op.a.dtype.bytes), quad + warps)
        if instruction := warp_instruction(op, target):
            return Tiling(op, Unit.MMA, instruction, quad + _deal(size, log2(instruction[0]), 3, count, by_rows))
        threads = _deal(size, 0, 0, thread_bits, False)
        return Tiling(op, Unit.FMA, (1, 1, 1), tuple(sorted(threads, key=lambda label: (label[0] != "n", label[1]))))

    def bits(self, operand: str, chosen: Labels) -> Bases:
        """The bits of an operand's index that have these labels."""
        axes = dict(zip(DIMENSIONS[operand][::-1], linear.axis_bits(getattr(self.op, operand).shape)[::-1]))
        return tuple(axes[d][i] if i < len(axes.get(d, ())) else 0 for d, i in chosen)

    def index(self, operand: str, chosen: Labels, number: int) -> int:
        """The index into an operand at which `chosen` counts `number`."""
        return linear.apply(self.bits(operand, chosen), number)

    @cached_property
    def _depth(self) -> Labels:
        """K's bits, in the order that fragments use them. Any order gives the same product."""
        depth = labels("k", 0, sides(self.op)["k"])
        wide = self.op.a.dtype is dtypes.float64 and len(depth) >= 4
        return depth[2:4] + depth[:2] + depth[4:] if wide else depth  # fewer bank conflicts

    def fragment(self, operand: str) -> Labels:
        """The registers of one instruction's operand, in PTX's order."""
        if self.unit is Unit.FMA:
            return ()
        m, n, k = map(log2, self.instruction)
        word, rows = log2(max(4 // self.op.a.dtype.bytes, 1)), labels("m", 3, min(m, 4))
        if operand == "acc":
            return labels("n", 0, 1) + rows + labels("n", 3, n)
        return self._depth[:word] + (rows if operand == "a" else ()) + self._depth[word + 2 : k]

    @property
    def steps(self) -> Labels:
        """What counts the instructions along K."""
        return self._depth[log2(self.instruction[2]) :]

    @cached_property
    def repeats(self) -> Labels:
        """What counts a warp's instructions within one step."""
        size, taken = sides(self.op), self.fragment("acc") + self.threads
        return tuple(label for d in "nmb" for label in labels(d, 0, size[d]) if label not in taken)

    def layout(self, operand: str, whole: bool = True) -> Layout:
        """An operand's layout: `whole`, or for one step."""
        threads = self.threads
        if operand != "acc" and self.unit is not Unit.FMA:
            word = log2(max(4 // self.op.a.dtype.bytes, 1))
            threads = self._depth[word : word + 2] + labels("m" if operand == "a" else "n", 0, 3) + threads[5:]
        registers = self.fragment(operand) + (self.steps if whole else ()) + self.repeats
        return Layout(linear.without(self.bits(operand, registers), ()), self.bits(operand, threads))


def _deal(size: dict[str, int], rows: int, columns: int, count: int, by_rows: bool) -> Labels:
    """Halves the accumulator `count` times: by batch, then so that the parts stay nearly square."""
    left, floor = dict(size), {"b": 0, "m": rows, "n": columns}
    dealt: list[Label] = []
    for _ in range(count):
        preferred = "bmn" if by_rows or left["m"] > left["n"] else "bnm"
        if dimension := next((d for d in preferred if left[d] > floor[d]), ""):
            left[dimension] -= 1
        dealt.append((dimension, left.get(dimension, 0)))
    return tuple(dealt)
