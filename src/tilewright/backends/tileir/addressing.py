"""Tiled accesses as the positions of their elements."""

from collections.abc import Sequence

from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape
from tilewright.tile.ops import Broadcast, Iota, Reshape


def spread(build: Builder, value: Value, shape: Shape, axis: int = 0) -> Value:
    """A scalar, or a 1-D tile laid along `axis`, repeated to `shape`."""
    if value.shape:
        sides = tuple(side if at == axis else 1 for at, side in enumerate(shape))
        value = build.value(Reshape(value), value.dtype, sides)
    return value if value.shape == shape else build.value(Broadcast(value), value.dtype, shape)


def run_from(build: Builder, start: Value, shape: Shape, axis: int) -> Value:
    """`start` plus each element's position along `axis`."""
    steps = build.value(Iota(), start.dtype, (shape[axis],))
    return spread(build, build.apply("add", spread(build, start, steps.shape), steps), shape, axis)


def positions(build: Builder, index: Sequence[Value], steps: Sequence[int], shape: Shape) -> tuple[Value, ...]:
    """The indices with which a Gather reads what a Load would."""
    starts = [build.apply("mul", number, step) for number, step in zip(index, steps, strict=True)]
    return tuple(run_from(build, start, shape, axis) for axis, start in enumerate(starts))
