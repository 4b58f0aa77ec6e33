"""Doing without the attribute `sides`, for a back end that does not read it."""

import math
from dataclasses import replace

from tilewright.core.dtypes import int32
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.passes import merge_common, remove_dead
from tilewright.ir.types import Shape
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.passes.padding.legalise import is_padded, pad_sides
from tilewright.tile.passes.padding.moves import Mover
from tilewright.tile.passes.shapes import simplify_shapes

MOST_PRINTED = 32
"""So many elements go into one print, as into one printf on a GPU. A larger tile is printed by loops."""

Sided = ops.Load | ops.Store | ops.Mma | ops.Print


def remove_sides(function: Function, kept: tuple[type[Op], ...] = ()) -> Function:
    """A padded copy in which only operations of the classes `kept` have `sides`; or `function`, if it is that."""
    if is_padded(function.body) and not any(_must_go(op, kept) for op in function.body.walk()):
        return function
    function = function.clone()
    pad_sides(function.body)
    SideRemover(function.body, kept).sweep(function.body)
    for tidy in (simplify_shapes, merge_common, remove_dead):
        tidy(function.body)
    return function


def _must_go(op: Op, kept: tuple[type[Op], ...]) -> bool:
    return isinstance(op, Sided) and op.sides is not None and not isinstance(op, kept)


class SideRemover(Mover):
    def __init__(self, block: Block, kept: tuple[type[Op], ...]) -> None:
        super().__init__(block)
        self.kept = kept

    def visit(self, op: Op) -> None:
        if _must_go(op, self.kept):
            match op:
                case ops.Load():
                    self.clip(op, op.result.shape)
                case ops.Store():
                    self.clip(op, op.tile.shape)
                case ops.Mma():
                    self.zero_extra_depth(op)
                    op.sides = None  # Extra rows and columns stay in the padding.
                case ops.Print():
                    self.print_corners(op)
                    return
        self.block.ops.append(op)

    def clip(self, op: ops.Load | ops.Store, shape: Shape) -> None:
        """Ends the view where the real tile ends, so that the bounds check keeps the padding from memory."""
        extents = list(op.array.extents)
        for axis, side in enumerate(op.accessed):
            if side < shape[axis]:
                # This is min(start + side, extent), but cannot overflow. `start` can, if the tile is far
                # outside the array; the tile is then outside the shorter view too.
                start = self.apply("mul", op.index[axis], op.steps[axis])
                end = self.apply("add", self.apply("min", start, self.apply("sub", extents[axis], side)), side)
                extents[axis] = self.apply("max", end, 0)
        (op.view,) = self.emit(replace(op.array, extents=tuple(extents)), op.view.type)
        op.checked, op.sides = True, None

    # ---- Printing

    def print_corners(self, op: ops.Print) -> None:
        """Prints the elements of each padded tile as scalars, with its brackets as text."""
        message = _Message(self)
        for text, conversion, tile, sides in zip(op.texts, op.conversions, op.args, op.shown):
            message.write(text)
            if sides == tile.shape:
                message.show(conversion, tile)
            else:
                self.list_elements(message, conversion, tile, sides, ())
        message.write(op.texts[-1])
        message.flush()

    def list_elements(
        self, message: "_Message", conversion: str, tile: Value, sides: Shape, index: tuple[Value, ...]
    ) -> None:
        """Adds the nested lists of the elements whose coordinates start with `index`."""

        def item(position: Value) -> None:
            self.list_elements(message, conversion, tile, sides, (*index, position))

        def iteration(position: Value) -> None:
            self.if_(self.apply("ne", position, 0), lambda: self.emit(ops.Print((", ",), (), ())))
            item(position)
            message.flush()

        remaining = sides[len(index) :]
        if not remaining:
            element = self.value(ops.Extract(tile, index), tile.dtype, (1,) * len(sides))
            message.show(conversion, self.reshape(element, ()))
            return
        message.write("[")
        if math.prod(remaining) <= MOST_PRINTED:
            for position in range(remaining[0]):
                message.write(", " if position else "")
                item(self.constant(position, int32))
        else:
            message.flush()
            start, stop, step = (self.constant(bound, int32) for bound in (0, remaining[0], 1))
            self.for_(start, stop, step, (), iteration)
        message.write("]")


class _Message:
    """Gathers text and values into as few prints as it can, so that blocks seldom mix their output up."""

    def __init__(self, builder: Mover) -> None:
        self.builder = builder
        self.pending = ops.Print(("",), (), ())

    def write(self, text: str) -> None:
        *earlier, last = self.pending.texts
        self.pending.texts = (*earlier, last + text)

    def show(self, conversion: str, value: Value) -> None:
        self.pending.texts += ("",)
        self.pending.conversions += (conversion,)
        self.pending.args += (value,)

    def flush(self) -> None:
        if self.pending.texts != ("",):
            self.builder.emit(self.pending)
            self.pending = ops.Print(("",), (), ())
