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
from tilewright.ir.numerics import constant
from tilewright.tile.function import Function


@dataclass(frozen=True, eq=False)
class Argument:
    """An array that the kernel was given."""

    name: str
    window: Window
    span: range

    def index_at(self, address: int) -> tuple[int, ...] | None:
        """The element that holds this byte, if there is one."""
        window = self.window
        if address not in self.span:
            return None
        rest, index = (address - self.span.start) // window.dtype.bytes, [0] * len(window.extents)
        for axis in sorted(range(len(index)), key=lambda axis: -abs(window.strides[axis])):
            if stride := window.strides[axis]:
                steps = min(rest // abs(stride), window.extents[axis] - 1)
                rest -= steps * abs(stride)
                index[axis] = steps if stride > 0 else window.extents[axis] - 1 - steps
        return None if rest else tuple(index)


class Launch:
    """One run of a kernel over a grid."""

    def __init__(self, function: Function, grid: Grid, slots: Slots) -> None:
        self.function = function
        self.grid = grid
        self.slots = {
            arg: constant(slot, arg.dtype) for arg, slot in zip(function.body.args, slots, strict=True)
        }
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

    def element_name(self, address: int, window: Window) -> str:
        """How a user would write the element at `address`, which was reached through `window`."""
        for argument in [self.owner(window), *self.arguments]:
            if argument and (index := argument.index_at(address)) is not None:
                return f"{argument.name}{list(index) or '[()]'}"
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
