"""What a launch and each of its blocks hold while they run, and how tools watch them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backends.base import Grid, Slots
from tilewright.backends.interp.memory import Window
from tilewright.core.dtypes import int64
from tilewright.core.signature import ArraySpec, ListSpec
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.numerics import Array, constant
from tilewright.tile.function import Function


@dataclass(frozen=True, eq=False)
class Argument:
    """An array that the kernel was given."""

    name: str
    window: Window
    span: range

    def indices_at(self, addresses: Array) -> tuple[list[Array], Array]:
        """The index of the element that holds each byte, axis by axis, and whether there is one."""
        window = self.window
        rest = (addresses - self.span.start) // window.dtype.bytes
        index = [np.zeros_like(rest)] * len(window.extents)
        for axis in sorted(range(len(index)), key=lambda axis: -abs(window.strides[axis])):
            if stride := window.strides[axis]:
                steps = np.clip(rest // abs(stride), 0, window.extents[axis] - 1)
                rest = rest - steps * abs(stride)
                index[axis] = steps if stride > 0 else window.extents[axis] - 1 - steps
        return index, (rest == 0) & bool(window.size)


class Launch:
    """One run of a kernel over a grid."""

    def __init__(self, function: Function, grid: Grid, slots: Slots) -> None:
        self.function = function
        self.grid = grid
        self.slots = {arg: constant(slot, arg.dtype) for arg, slot in zip(function.body.args, slots, strict=True)}
        self.changes = 0  # counts the operations that may have changed memory
        self.observers: list[Observer] = []

    @functools.cached_property
    def arguments(self) -> list[Argument]:
        """Every array among the arguments, those in lists too."""
        windows = {}
        for parameter, values in self.function.slots():
            spec, slots = parameter.spec, [self.slots[value].item() for value in values]
            if isinstance(spec, ArraySpec):
                windows[parameter.name] = Window.from_slots(spec.dtype, slots)
            elif isinstance(spec, ListSpec) and slots[1]:
                width = len(spec.element.slots)
                table = Window(int64, slots[0], (slots[1], width), (width, 1)).array()
                for number, row in enumerate(table.tolist()):
                    windows[f"{parameter.name}[{number}]"] = Window.from_slots(spec.element.dtype, row)
        return [Argument(name, window, window.span) for name, window in windows.items()]

    def owner(self, window: Window) -> Argument | None:
        """The argument that `window` is, or else the largest that it starts in. Foreign memory has none."""
        holders = [it for it in self.arguments if window.address in it.span or it.window == window]
        return max(holders, key=lambda it: (it.window == window, len(it.span)), default=None)

    def describe(self, window: Window) -> str:
        """Words for an array in a message."""
        owner = self.owner(window)
        name = "a foreign array" if not owner else owner.name if owner.window == window else f"a view of {owner.name}"
        return f"{name}, whose shape is {window.extents}"

    def element_name(self, address: int, window: Window) -> str:
        """How a user would write the element at `address`, which was reached through `window`."""
        for argument in filter(None, [self.owner(window), *self.arguments]):
            index, exists = argument.indices_at(np.array(address))
            if exists:
                return f"{argument.name}{list(map(int, index)) or '[()]'}"
        return f"address {address:#x}"


class Frame(dict[Value, Any]):
    """One block of the grid: its values, which are arrays that never change, and Windows."""

    __slots__ = ("block", "launch")

    def __init__(self, launch: Launch, block: Grid, values: dict[Value, Any]) -> None:
        super().__init__(values)
        self.launch = launch
        self.block = block

    def integers(self, values: Sequence[Value]) -> list[int]:
        return [int(self[value]) for value in values]

    def __str__(self) -> str:
        return f"block {self.block}"


def first_position(flags: Any) -> tuple[int, ...]:
    """Where a tile is first non-zero."""
    return tuple(np.argwhere(flags)[0].tolist())


def at_position(position: tuple[int, ...]) -> str:
    """Words for a message, which are none for a scalar."""
    return f" at tile element {list(position)}" if position else ""


def excerpt(op: Op) -> str:
    """The lines of a message that show where `op` is in the source, each after a line break."""
    return "".join(f"\n{place.excerpt()}" for place in (op.loc.chain() if op.loc else ()))


class Observer:
    """Watches a launch: the sanitizer, the debugger and the tracer. Constants and yields are not shown."""

    def before(self, frame: Frame, op: Op) -> None:
        """`op` is about to run."""

    def after(self, frame: Frame, op: Op) -> None:
        """`op`, which is not control flow, has its results."""

    def branch(self, frame: Frame, op: Op, deciders: Values) -> None:
        """These values decide where control flow goes."""

    def copy(self, frame: Frame, targets: Values, sources: Values) -> None:
        """Values pass into or out of a region, all at once."""

    def barrier(self) -> None:
        """Every block has reached a grid barrier."""

    def retire(self, frame: Frame) -> None:
        """The block has finished."""

    def finish(self) -> None:
        """Every block has finished."""
