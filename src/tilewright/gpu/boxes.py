"""Whether TMA can make an access, and how it then sees the array."""

from dataclasses import dataclass

from tilewright.core.dtypes import DType, int32
from tilewright.core.modes import MemoryOrder
from tilewright.gpu.footprint import Tiled, tile_of
from tilewright.gpu.plan import Plan
from tilewright.gpu.survey import Survey
from tilewright.ir.arith import constant_of
from tilewright.ir.nodes import Value
from tilewright.layout import linear
from tilewright.layout.linear import Bases
from tilewright.thread.kernel import Slot, TensorMap

LONGEST_SIDE = 8  # bits


def obstacle(plan: Plan, survey: Survey, op: Tiled, swizzled: bool = True) -> str | None:
    """Why TMA cannot make this access."""
    view, facts, tile = op.array, survey.facts, tile_of(op)
    element, inner = tile.dtype.bytes, _inner_axis(op)
    if not plan.target.has_hopper:
        return f"the {plan.target.name} path has none"
    if not plan.allows("tma") or not op.allow_tma:
        return "it is switched off"
    if op.order is not MemoryOrder.WEAK:
        return "the access is ordered"
    if survey.whole_array(op) is None:
        return "the array is computed inside the kernel"
    if len(tile.shape) > 5 or view.extents[0].dtype is not int32:
        return "the array has over five axes, or 64-bit indices"
    if inner is None:
        return "no axis is known to be contiguous"
    if facts.divisor(view.base) % 16:
        return "the array's address is not a multiple of 16"
    if any(facts.divisor(stride) * element % 16 for i, stride in enumerate(view.strides) if i != inner):
        return "the distance between rows is not a multiple of 16 bytes"
    if tile.shape[inner] * element < 16 or op.steps[inner] * facts.divisor(op.index[inner]) * element % 16:
        return "the tile's rows are shorter than 16 bytes, or may start off a multiple of 16"
    if swizzled and tile.size < 8 * tile.shape[inner]:
        return "the tile has fewer than eight rows"
    return None


def _inner_axis(op: Tiled) -> int | None:
    contiguous = [axis for axis, stride in enumerate(op.array.strides) if constant_of(stride) == 1]
    return max(contiguous, key=lambda axis: tile_of(op).shape[axis], default=None)


@dataclass(frozen=True)
class Boxes:
    """An access without an obstacle. `axes` are in the tensor map's order, the contiguous one first."""

    op: Tiled
    axes: tuple[int, ...]

    @staticmethod
    def of(op: Tiled) -> "Boxes":
        inner = _inner_axis(op)
        assert inner is not None
        return Boxes(op, (inner, *(axis for axis in reversed(range(len(op.index))) if axis != inner)))

    @property
    def bits(self) -> list[Bases]:
        """The tile's index bits, for each axis of the map."""
        return [linear.axis_bits(tile_of(self.op).shape)[axis] for axis in self.axes]

    @property
    def rows(self) -> Bases:
        """The bits that count rows, as far as one box can cover them in order."""
        covered: Bases = ()
        for bits in self.bits[1:]:
            covered += bits[:LONGEST_SIDE]
            if len(bits) > LONGEST_SIDE:
                break
        return covered

    def tensor_map(self, survey: Survey, box: Bases, dtype: DType, swizzle: int) -> TensorMap:
        """The map whose box has the index bits `box`."""
        view, slots = self.op.array, survey.function.body.args

        def number(value: Value) -> Slot | int:
            return Slot(slots.index(value)) if value in slots else int(constant_of(value) or 0)

        extents = tuple(number(view.extents[axis]) for axis in self.axes)
        strides = tuple(number(view.strides[axis]) for axis in self.axes[1:])
        sides = tuple(1 << sum(bit in box for bit in bits) for bits in self.bits)
        return TensorMap(dtype, Slot(slots.index(view.base)), extents, strides, sides, swizzle)
